"""`posetok evaluate`."""

from pathlib import Path

import click

from posetok.cli.options import debug_option

_TOKENS = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("generated", type=_TOKENS)
@click.option("--real", required=True, type=_TOKENS, metavar="RUN", help="a run of real motion")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@debug_option
def evaluate(generated: Path, real: Path, as_json: bool) -> None:
    """Score generated tokens, beside the same scores of real motion.

    GENERATED is text with a clip on each line, JSONL with a clip in each row's `text`, or token
    records.
    """
    import json

    from posetok.view.evaluation import compare

    result = compare.evaluate(generated, real)
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(compare.table_lines(result)))
