"""`posetok inspect`."""

from pathlib import Path
from typing import Any

import click

from posetok.cli.options import config_from, debug_option, overrides_from, settings_options

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("file", type=_FILE)
@click.option("--video", metavar="ID", help="Which video of the file; the first by default.")
@click.option("--window", type=int, metavar="N", help="Print the tokens of this window_id.")
@click.option("--plot", type=_FILE, help="Draw the timeline and joint curves: a .png or .svg.")
@click.option("--animate", type=_FILE, help="Draw the input and decoded skeletons: a .gif.")
@click.option("--run", type=Path, metavar="OUT", help="Use the settings of the run in OUT.")
@settings_options("source", "clean", "window", "tokens")
@debug_option
def inspect(
    file: Path,
    video: str | None,
    window: int | None,
    plot: Path | None,
    animate: Path | None,
    run: Path | None,
    **options: Any,
) -> None:
    """Show what one file holds, and what each step does to it.

    FILE holds tracks, clean frames, windows or tokens. Nothing is written unless asked for.
    """
    from posetok.run.state.plan import load_plan
    from posetok.view.inspection.inspect_file import inspect_file

    if run and (options.get("config") or "source.preset" in overrides_from(options)):
        raise click.UsageError("--run gives all the settings. Leave out --config and --source")
    plan = load_plan(run) if run else None
    config = plan.config.changed(overrides_from(options)) if plan else config_from(options)
    for line in inspect_file(file, config, plan, video, window, plot, animate):
        click.echo(line)
