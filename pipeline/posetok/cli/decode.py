"""`posetok decode`."""

from pathlib import Path
from typing import Any

import click

from posetok.cli.options import debug_option, overrides_from

_OUTPUTS, _ANIMATIONS = (".npy", ".bvh", ".trc", ".glb", ".npz", ".csv"), (".gif", ".mp4")
_WITHOUT_TIMELINE = (".npy", ".gif")
_FORMATS = click.Choice([suffix[1:] for suffix in _OUTPUTS])
_EXISTING = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("file", type=click.Path(exists=True, allow_dash=True, path_type=Path))
@click.option("--output", type=Path, help=f"the {', '.join(_OUTPUTS)} or folder to write")
@click.option("--format", type=_FORMATS, help="of the files in an --output folder  [default: npy]")
@click.option("--animate", type=Path, help="a .gif or .mp4 to write")
@click.option("--overwrite", is_flag=True, help="replace files that decode did not write")
@click.option("--timeline", is_flag=True, help="put each window at its time in its video")
@click.option("--fps", metavar="RATE", help="resample the timeline to this rate  [default: 30]")
@click.option("--gaps", metavar="hold|split", help="repeat the last pose, or start a new file")
@click.option("--units", metavar="m|cm|mm", help="of a .bvh or .trc")
@click.option("--onto", type=_EXISTING, help="put the motion on the rigged character in this .glb")
@click.option("--restore", is_flag=True, help="give `motion` the source's place, heading and bones")
@click.option("--restore-from", type=_EXISTING, help="or those of the first person in this file")
@click.option("--source", "source_preset", metavar="NAME", help="the tool that wrote that track")
@click.option("--set", "assignments", multiple=True, metavar="source.KEY=VALUE", help="to read it")
@click.option("--tokenizer", type=_EXISTING, help="a run or saved Tokenizer with the tokens' body")
@click.option("--body", metavar="FILE.toml", help="the tokens' body, in place of --tokenizer")
@click.option("--lenient", is_flag=True, help="keep going: joints that cannot be read become NaN")
@click.option("--window-frames", type=int, help="the length to expect  [default: the tokens' own]")
@click.option("--up", metavar="AXIS", help="the tokens' up axis  [default: their run's, or +y]")
@debug_option
def decode(file: Path, output: Path | None, animate: Path | None, **flags: Any) -> None:
    """Turn tokens back into motion: an array, BVH, glTF, SMPL, TRC, joint angles or video.

    FILE holds token records, as JSONL or Parquet, or any text, or is a run's folder. `-` is
    standard input. Without --output or --animate, the tokens are only checked.

    A .npy holds a row for each window, (N, W, J, 3). With --timeline it holds a row for each
    frame of the video, (T, J, 3), and each video or document gets its own file. A folder, and
    every format but .npy and .gif, implies --timeline.
    """
    from posetok.body.body import FPS, find_body
    from posetok.decoding.files import Destination, write_stack, write_timelines
    from posetok.decoding.timeline import Decoding, known_bodies
    from posetok.readers.settings import parse_rate
    from posetok.run.audit import source_files, stated_up

    person, onto, body = flags["restore_from"], flags["onto"], flags["body"]
    settings = overrides_from({key: flags[key] for key in ("source_preset", "assignments")})
    keys, destinations = settings.keys() - {"source.quaternion"}, []
    if keys and not (person and all(key.startswith("source.") for key in keys)):
        raise click.UsageError("--source and --set source.KEY say how to read --restore-from")
    if output:
        options: Any = flags["gaps"], flags["units"], onto, settings.get("source.quaternion")
        destinations.append(Destination(output, *_kind(file, output, flags), *options))
    elif onto or flags["units"]:
        raise click.UsageError("--onto and --units need --output")
    if animate:
        destinations.append(Destination(animate, _suffix(animate, _ANIMATIONS, "--animate")))
    is_timed = any(to.is_folder or to.suffix not in _WITHOUT_TIMELINE for to in destinations)
    if not (timeline := flags["timeline"] or is_timed) and (flags["fps"] or flags["gaps"]):
        raise click.UsageError("--fps and --gaps need --timeline")
    try:
        fps = FPS if flags["fps"] is None else parse_rate(flags["fps"])
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--fps") from error

    bodies = (find_body(body),) if body else known_bodies(file, flags["tokenizer"])
    is_turned = timeline or animate or person
    stated = stated_up(file) if is_turned else None
    strict, frames, up = not flags["lenient"], flags["window_frames"], flags["up"] or stated or "+y"
    how = Decoding(strict, frames, flags["restore"], up, fps, bodies, person, settings)
    sources = {path.resolve() for path in (file, onto, person) if path}
    sources |= source_files(file) if destinations else set()
    if timeline:
        summary = write_timelines(file, how, destinations, flags["overwrite"], sources)
    else:
        summary = write_stack(file, how, output, animate, flags["overwrite"], sources)
    if is_turned and not person and up != stated:
        summary.doubt_up(up)
    for line in summary.warnings():
        click.echo(line, err=True)
    click.echo("\nwrote ".join([str(summary), *summary.written]))


def _kind(file: Path, output: Path, flags: dict[str, Any]) -> tuple[str, bool]:
    """The suffix of the files that --output stands for, and whether it is a folder of them."""
    format_ = flags["format"] or ("glb" if flags["onto"] and not output.suffix else None)
    if (flags["timeline"] or format_ or file.is_dir()) and (output.is_dir() or not output.suffix):
        return f".{format_ or 'npy'}", True
    if output.is_dir():
        raise click.BadParameter("a folder needs --timeline", param_hint="--output")
    return _suffix(output, (f".{format_}",) if format_ else _OUTPUTS, "--output"), False


def _suffix(path: Path, allowed: tuple[str, ...], flag: str) -> str:
    if (suffix := path.suffix.lower()) not in allowed:
        raise click.BadParameter(f"the name must end in {' or '.join(allowed)}", param_hint=flag)
    return suffix
