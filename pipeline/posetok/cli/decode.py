"""`posetok decode`."""

from pathlib import Path
from typing import Any

import click

from posetok.cli.options import debug_option, overrides_from

_OUTPUTS, _ANIMATIONS = (".npy", ".bvh", ".trc", ".glb", ".npz", ".csv"), (".gif", ".mp4")
_WITHOUT_TIMELINE = (".npy", ".gif")
_EXISTING = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("file", type=click.Path(exists=True, allow_dash=True, path_type=Path))
@click.option("--output", type=Path, help=f"the {', '.join(_OUTPUTS)} or folder to write")
@click.option(
    "--format",
    "format_",
    type=click.Choice([suffix[1:] for suffix in _OUTPUTS]),
    help="of the files in an --output folder  [default: npy]",
)
@click.option(
    "--animate", type=click.Path(dir_okay=False, path_type=Path), help="a .gif or .mp4 to write"
)
@click.option("--overwrite", is_flag=True, help="replace files that decode did not write")
@click.option("--timeline", is_flag=True, help="put each window at its time in its video")
@click.option("--fps", metavar="RATE", help="resample the timeline to this rate  [default: 30]")
@click.option(
    "--gaps",
    type=click.Choice(["hold", "split"]),
    help="at a gap, --output repeats the last pose or starts a new file",
)
@click.option("--units", type=click.Choice(["m", "cm", "mm"]), help="of a .bvh or .trc")
@click.option("--onto", type=_EXISTING, help="put the motion on the rigged character in this .glb")
@click.option(
    "--restore", is_flag=True, help="give `motion` the source's place, heading, scale and bones"
)
@click.option(
    "--restore-from",
    type=_EXISTING,
    help="put the motion on the person in this token file or track file",
)
@click.option("--source", "source_preset", metavar="NAME", help="the tool that wrote that track")
@click.option(
    "--set", "assignments", multiple=True, metavar="source.KEY=VALUE", help="how to read that track"
)
@click.option(
    "--tokenizer",
    type=_EXISTING,
    help="a run or saved Tokenizer that has the tokens' body  [default: the run that holds FILE]",
)
@click.option("--body", metavar="FILE.toml", help="the tokens' body, in place of --tokenizer")
@click.option("--lenient", is_flag=True, help="keep going: joints that cannot be read become NaN")
@click.option(
    "--window-frames",
    type=click.IntRange(2, 256),
    help="the window length to expect; by default it is read from the tokens",
)
@click.option(
    "--up",
    type=click.Choice([sign + axis for axis in "xyz" for sign in "+-"]),
    help="the tokens' up axis, for --timeline and --animate  [default: their run's, or +y]",
)
@debug_option
def decode(file: Path, output: Path | None, animate: Path | None, **flags: Any) -> None:
    """Turn tokens back into motion: an array, BVH, glTF, SMPL, TRC, joint angles or video.

    FILE holds token records, as JSONL or Parquet, or any text, or is a run's folder. `-` is
    standard input. Without --output or --animate, the tokens are only checked.

    A .npy holds a row for each window, (N, W, J, 3). With --timeline it holds a row for each
    frame of the video, (T, J, 3), and each video or document gets its own file. A folder, and
    every format but .npy and .gif, implies --timeline.
    """
    from posetok.body.body import find_body
    from posetok.decoding.api import known_bodies
    from posetok.decoding.files import Destination, write_stack, write_timelines
    from posetok.decoding.timeline import Decoding, person_in
    from posetok.run.audit import source_files, stated_up

    settings = _source_settings(flags)
    destinations = []
    if output:
        suffix, is_folder = _kind(file, output, flags)
        options = {key: flags[key] for key in ("gaps", "units", "onto")}
        quaternion = settings.get("source.quaternion")
        destinations.append(
            Destination(output, suffix, is_folder, **options, quaternion=quaternion)
        )
    elif flags["onto"] or flags["units"]:
        raise click.UsageError("--onto and --units need --output")
    if animate:
        destinations.append(Destination(animate, _suffix(animate, _ANIMATIONS, "--animate")))
    timeline = flags["timeline"] or any(
        to.is_folder or to.suffix not in _WITHOUT_TIMELINE for to in destinations
    )
    if not timeline and (flags["fps"] or flags["gaps"]):
        raise click.UsageError("--fps and --gaps need --timeline")

    person = flags["restore_from"] and person_in(flags["restore_from"], settings)
    bodies = (
        (find_body(flags["body"]),) if flags["body"] else known_bodies(file, flags["tokenizer"])
    )
    is_turned = timeline or animate or person
    stated = stated_up(file) if is_turned else None
    strict, up, fps = not flags["lenient"], flags["up"] or stated or "+y", _rate(flags["fps"])
    how = Decoding(strict, flags["window_frames"], flags["restore"], up, fps, person, bodies)
    sources = {path.resolve() for path in (file, flags["onto"], flags["restore_from"]) if path}
    sources |= source_files(file) if destinations else set()
    if timeline:
        summary = write_timelines(file, how, destinations, flags["overwrite"], sources)
    else:
        summary = write_stack(file, how, output, animate, flags["overwrite"], sources)
    if is_turned and not person and up != stated:
        summary.doubt_up(up)
    for line in summary.warnings():
        click.echo(line, err=True)
    click.echo(summary)
    for written in summary.written:
        click.echo(f"wrote {written}")


def _kind(file: Path, output: Path, flags: dict[str, Any]) -> tuple[str, bool]:
    """The suffix of the files that --output stands for, and whether it is a folder of them."""
    format_ = flags["format_"] or ("glb" if flags["onto"] and not output.suffix else None)
    if (flags["timeline"] or format_ or file.is_dir()) and (output.is_dir() or not output.suffix):
        return f".{format_ or 'npy'}", True
    if output.is_dir():
        raise click.BadParameter("a folder needs --timeline", param_hint="--output")
    return _suffix(output, (f".{format_}",) if format_ else _OUTPUTS, "--output"), False


def _source_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """How to read --restore-from, and the order of a quaternion's parts in a .csv."""
    own = {key: flags[key] for key in ("source_preset", "assignments")}
    settings = dict(overrides_from(own)) if any(own.values()) else {}
    keys = settings.keys() - {"source.quaternion"}
    if keys and not (flags["restore_from"] and all(key.startswith("source.") for key in keys)):
        raise click.UsageError("--source and --set source.KEY say how to read --restore-from")
    return settings


def _suffix(path: Path, allowed: tuple[str, ...], flag: str) -> str:
    if (suffix := path.suffix.lower()) not in allowed:
        raise click.BadParameter(f"the name must end in {' or '.join(allowed)}", param_hint=flag)
    return suffix


def _rate(text: str | None) -> float:
    from posetok.body.body import FPS
    from posetok.readers.settings import parse_rate

    try:
        return FPS if text is None else parse_rate(text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--fps") from error
