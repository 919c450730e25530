"""The commands that show things: `inspect`, `report`, `evaluate` and `demo`."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from posetok.cli.options import config_from, debug_option, overrides_from, settings_options

_FILE, _TOKENS = click.Path(dir_okay=False, path_type=Path), click.Path(exists=True, path_type=Path)
_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace a file of your own.")


@click.command()
@click.argument("file", type=Path, required=False)
@click.option("--video", metavar="ID", help="Which video of the file; the first by default.")
@click.option("--window", type=int, metavar="N", help="Print the tokens of this window_id.")
@click.option("--plot", type=_FILE, help="Draw the timeline and joint curves: a .png or .svg.")
@click.option("--animate", type=_FILE, help="Draw the input and decoded skeletons: a .gif.")
@click.option("--run", type=Path, metavar="OUT", help="Use the settings of the run in OUT.")
@click.option("--output", type=_FILE, help="For a folder: write the config here, not print it.")
@_overwrite_option
@settings_options("source", "clean", "window", "tokens")
@debug_option
def inspect(file: Path | None, run: Path | None, output: Path | None, **options: Any) -> None:
    """Show what one file holds, and what each step does to it.

    FILE holds tracks, clean frames, windows or tokens. Nothing is written unless asked for.
    With --run and --video, FILE may be left out. Given a folder, it groups the files by kind and
    gives a config that tokenizes them all.
    """
    from posetok.decoding.sources import named
    from posetok.readers.suggest import folder_config
    from posetok.run.planning import walk
    from posetok.run.state import load_plan
    from posetok.view.inspect import input_with, inspect_file

    video, overwrite = options["video"], options["overwrite"]
    if run and (options.get("config") or "source.preset" in overrides_from(options)):
        raise click.UsageError("--run gives all the settings. Leave out --config and --source")
    plan = load_plan(run) if run else None
    config = plan.config.changed(overrides_from(options)) if plan else config_from(options)
    if file is None:
        if not (run and plan and video):
            raise click.UsageError("name a FILE or a folder, or give --run and --video")
        file = input_with(video, run.absolute(), plan)
    if file.is_dir():
        with named(file):
            text = folder_config(file, list(walk(file)), config.body)
        if output:
            _write(output, text, "inspect", overwrite)
            text = f"wrote {output}. Questions in it to answer: {text.count('# QUESTION')}\n"
        return click.echo(text, nl=False)
    if output:
        raise click.UsageError("--output takes a folder's config. For a file, use --plot")
    window, plot, animate = options["window"], options["plot"], options["animate"]
    for line in inspect_file(file, config, plan, video, window, plot, animate, overwrite):
        click.echo(line)


def _write(path: Path, text: str, command: str, overwrite: bool) -> None:
    from posetok.store.output import writing

    with writing(path, command, overwrite) as temporary:
        temporary.write_text(text, encoding="utf-8")


@click.command()
@click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--output", type=_FILE, help="The page; OUT/.posetok/report.html by default.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; a page only with --output.")
@_overwrite_option
@debug_option
def report(out: Path, output: Path | None, as_json: bool, overwrite: bool) -> None:
    """Write a page on the yield and quality of the run in OUT."""
    from posetok.run.state import load_plan, state_path
    from posetok.run.survey import Survey
    from posetok.view.report import notices, report_figures, report_page

    if output and output.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter("the name must end in .html", param_hint="--output")
    survey = Survey.take(out.absolute(), load_plan(out))
    figures = report_figures(survey)
    for notice in notices(figures):
        click.echo(notice, err=True)
    if output or not as_json:
        page = output or state_path(out, "report.html")
        text = report_page(figures, survey)
        try:
            _write(page, text, "report", overwrite or not output)
        except OSError as error:
            raise click.FileError(str(page), f"{error.strerror}. Give another --output") from error
        click.echo(f"wrote {page}", err=as_json)
    if as_json:
        click.echo(json.dumps(figures, indent=2))


@click.command()
@click.argument("generated", type=_TOKENS)
@click.option("--real", required=True, multiple=True, type=_TOKENS, help="Runs of real motion.")
@click.argument("more", nargs=-1, type=_TOKENS, metavar="[RUN]...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@debug_option
def evaluate(
    generated: Path, real: tuple[Path, ...], more: tuple[Path, ...], as_json: bool
) -> None:
    """Score generated tokens, beside the same scores of real motion.

    GENERATED is text with a clip on each line, JSONL with a clip in each row's `text`, or token
    records.
    """
    from posetok.view.evaluate import comparison, table_lines

    result = comparison(generated, real + more)
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(table_lines(result)))


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def demo(folder: Path) -> None:
    """Write synthetic sample tracks, with gaps and a person switch, into DIR."""
    from posetok.demo import DEMO_FLAGS, write_demo

    names = ", ".join(path.name for path in write_demo(folder))
    click.echo(f"{folder} holds {names}. To tokenize them:")
    source, output = shlex.quote(str(folder)), shlex.quote(f"{folder.resolve()}_tokens")
    click.echo(f"  posetok run --input-dir {source} --output-dir {output} {DEMO_FLAGS}")
