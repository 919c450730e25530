"""`posetok decode`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli.options import debug_option, overrides_from

if TYPE_CHECKING:
    from posetok.decoding.animation.save import Gaps
    from posetok.decoding.person import Person
    from posetok.decoding.timeline_files import Destination

_OUTPUTS, _ANIMATIONS = (".npy", ".bvh", ".trc"), (".gif", ".mp4")
_WITHOUT_TIMELINE = (".npy", ".gif")


@click.command()
@click.argument("file", type=click.Path(exists=True, allow_dash=True, path_type=Path))
@click.option("--output", type=Path, help="the .npy, .bvh or .trc to write, or a folder")
@click.option(
    "--format",
    "format_",
    type=click.Choice([suffix[1:] for suffix in _OUTPUTS]),
    help="of the files in an --output folder  [default: npy]",
)
@click.option(
    "--animate", type=click.Path(dir_okay=False, path_type=Path), help="a .gif or .mp4 to write"
)
@click.option("--timeline", is_flag=True, help="put each window at its time in its video")
@click.option("--fps", metavar="RATE", help="resample the timeline to this rate  [default: 30]")
@click.option(
    "--gaps",
    type=click.Choice(["hold", "split"]),
    help="at a gap, --output repeats the last pose or starts a new file  [default: hold in .bvh]",
)
@click.option(
    "--restore", is_flag=True, help="give `motion` the source's place, heading, scale and bones"
)
@click.option(
    "--restore-from",
    type=click.Path(exists=True, path_type=Path),
    help="put the motion on the person in this token file or track file",
)
@click.option("--source", "source_preset", metavar="NAME", help="the tool that wrote that track")
@click.option(
    "--set", "assignments", multiple=True, metavar="source.KEY=VALUE", help="how to read that track"
)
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
    """Turn tokens back into motion: an array, BVH, TRC or video.

    FILE holds token records, as JSONL or Parquet, or any text, or is a run's folder. `-` is
    standard input. Without --output or --animate, the tokens are only checked.

    A .npy holds a row for each window, (N, W, J, 3). With --timeline it holds a row for each
    frame of the video, (T, J, 3), and each video gets its own file. A .bvh, a .trc, an .mp4 or a
    folder implies --timeline.
    """
    from posetok.decoding.stack_file import write_stack
    from posetok.decoding.timeline import Decoding
    from posetok.decoding.timeline_files import Destination, write_timelines
    from posetok.decoding.upright import stated_up

    destinations = []
    if output:
        allows_folder = flags["timeline"] or bool(flags["format_"]) or file.is_dir()
        destinations.append(_output(output, flags["format_"], flags["gaps"], allows_folder))
    if animate:
        destinations.append(Destination(animate, _suffix(animate, _ANIMATIONS, "--animate")))
    timeline = flags["timeline"] or any(
        to.is_folder or to.suffix not in _WITHOUT_TIMELINE for to in destinations
    )
    if not timeline and (flags["fps"] or flags["gaps"]):
        raise click.UsageError("--fps and --gaps need --timeline")
    person = _person(flags)
    up = flags["up"] or (stated_up(file) if timeline or animate or person else None) or "+y"
    strict, fps = not flags["lenient"], _rate(flags["fps"])
    how = Decoding(strict, flags["window_frames"], flags["restore"], up, fps, person)
    if timeline:
        summary = write_timelines(file, how, destinations)
    else:
        summary = write_stack(file, how, output, animate)
    for line in summary.warnings():
        click.echo(line, err=True)
    click.echo(summary)
    for written in summary.written:
        click.echo(f"wrote {written}")


def _output(
    path: Path, format_: str | None, gaps: "Gaps | None", allows_folder: bool
) -> "Destination":
    from posetok.decoding.timeline_files import Destination

    if allows_folder and (path.is_dir() or not path.suffix):
        return Destination(path, f".{format_ or 'npy'}", True, gaps)
    if path.is_dir():
        raise click.BadParameter("a folder needs --timeline", param_hint="--output")
    suffixes = (f".{format_}",) if format_ else _OUTPUTS
    return Destination(path, _suffix(path, suffixes, "--output"), False, gaps)


def _person(flags: dict[str, Any]) -> "Person | None":
    from posetok.decoding.person import person_in

    settings = overrides_from(flags) if flags["source_preset"] or flags["assignments"] else {}
    if settings and not (flags["restore_from"] and all(k.startswith("source.") for k in settings)):
        raise click.UsageError("--source and --set source.KEY say how to read --restore-from")
    return flags["restore_from"] and person_in(flags["restore_from"], settings)


def _suffix(path: Path, allowed: tuple[str, ...], flag: str) -> str:
    if (suffix := path.suffix.lower()) not in allowed:
        raise click.BadParameter(f"the name must end in {' or '.join(allowed)}", param_hint=flag)
    return suffix


def _rate(text: str | None) -> float:
    from posetok.body.body import FPS

    if text is None:
        return FPS
    from posetok.readers.settings import parse_rate

    try:
        return parse_rate(text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--fps") from error
