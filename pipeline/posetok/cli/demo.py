"""`posetok demo`."""

import shlex
from pathlib import Path

import click


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def demo(folder: Path) -> None:
    """Write synthetic sample tracks, with gaps and a person switch, into DIR."""
    from posetok.demo import DEMO_FLAGS, write_demo

    names = ", ".join(path.name for path in write_demo(folder))
    click.echo(f"{folder} holds {names}. To tokenize them:")
    source, output = shlex.quote(str(folder)), shlex.quote(f"{folder.resolve()}_tokens")
    click.echo(f"  posetok run --input-dir {source} --output-dir {output} {DEMO_FLAGS}")
