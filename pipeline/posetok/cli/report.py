"""`posetok report`."""

from pathlib import Path

import click

from posetok.cli.options import debug_option


@click.command()
@click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="the page to write; OUT/.posetok/report.html by default",
)
@click.option(
    "--json", "as_json", is_flag=True, help="print the figures; a page only with --output"
)
@debug_option
def report(out: Path, output: Path | None, as_json: bool) -> None:
    """Write a page on the yield and quality of the run in OUT."""
    import json

    from posetok.run.audit.survey import Survey
    from posetok.run.state.files import state_path
    from posetok.run.state.plan import load_plan
    from posetok.store.atomic import replacing
    from posetok.view.report.figures import report_figures
    from posetok.view.report.page import notices, report_page
    from posetok.view.report.preview import preview

    if output and output.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter("the name must end in .html", param_hint="--output")
    survey = Survey.take(out.absolute(), load_plan(out))
    figures = report_figures(survey)
    for notice in notices(figures):
        click.echo(notice, err=True)
    if output or not as_json:
        page = output or state_path(out, "report.html")
        text = report_page(figures, preview(survey))
        try:
            with replacing(page) as temporary:
                temporary.write_text(text, encoding="utf-8")
        except OSError as error:
            raise click.FileError(str(page), f"{error.strerror}. Give another --output") from error
        click.echo(f"wrote {page}", err=as_json)
    if as_json:
        click.echo(json.dumps(figures, indent=2))
