"""`posetok decode`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from posetok.cli.options import debug_option

if TYPE_CHECKING:
    from posetok.pose.track import Axis


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="the .npy to write")
@click.option("--lenient", is_flag=True, help="keep going: joints that cannot be read become NaN")
@click.option(
    "--window-frames",
    type=click.IntRange(2, 256),
    help="the window length to expect; by default it is read from the tokens",
)
@click.option(
    "--animate", type=click.Path(dir_okay=False, path_type=Path), help="a .gif of the motion"
)
@click.option(
    "--up",
    type=click.Choice([sign + axis for axis in "xyz" for sign in "+-"]),
    default="+y",
    show_default=True,
    help="the tokens' up axis, for --animate",
)
@debug_option
def decode(
    file: str,
    output: Path | None,
    lenient: bool,
    window_frames: int | None,
    animate: Path | None,
    up: "Axis",
) -> None:
    """Turn tokens into a float32 array of poses, (N, W, 17, 3).

    FILE holds token records, as JSONL or Parquet, or any text. `-` is standard input.
    Without --output or --animate, the tokens are only checked.
    """
    from posetok.decoding.files import decode_file

    for path, flag, suffix in (output, "--output", ".npy"), (animate, "--animate", ".gif"):
        if path and path.suffix.lower() != suffix:
            raise click.BadParameter(f"the name must end in {suffix}", param_hint=flag)
    summary = decode_file(file, output, animate, up, not lenient, window_frames)
    for line in summary.problem_lines() + summary.rate_lines():
        click.echo(line, err=True)
    click.echo(summary)
    if output:
        click.echo(f"wrote {output}")
    if animate:
        click.echo(f"wrote {animate}, with the first {summary.animated_frames} frames")
