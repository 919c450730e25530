"""--workers and --executor, for commands that work through a finished run."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli.options import Command

if TYPE_CHECKING:
    from posetok.run.executor import Mapper


def executor_options(command: Command) -> Command:
    """The command gets `workers`, `executor` and `assignments`, to pass to `mapper_for`."""
    workers = click.option(
        "--workers",
        type=click.IntRange(1, 4096),
        metavar="N",
        help="worker processes; one per CPU that the process may use",
    )
    executor = click.option(
        "--executor",
        type=click.Choice(["local", "slurm"]),
        default="local",
        show_default=True,
        help="where the work runs; slurm uses the run's [slurm] settings, and waits",
    )
    assignments = click.option(
        "--set", "assignments", multiple=True, metavar="slurm.KEY=VALUE", help="a SLURM setting"
    )
    return workers(executor(assignments(command)))


def mapper_for(
    out: Path, workers: int | None, executor: str, assignments: Sequence[str]
) -> "Mapper":
    from posetok.executors.choose import executor_for
    from posetok.run.config import load_config, parse_assignment
    from posetok.run.state.plan import load_plan

    overrides = dict(map(parse_assignment, assignments))
    if others := [key for key in overrides if not key.startswith("slurm.")]:
        raise click.UsageError(f"--set takes only slurm settings here, not {others[0]}")
    overrides |= {"run.workers": workers, "run.executor": executor}
    asked = load_config(None, overrides)

    def mapper(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        config = asked if executor == "local" else load_plan(out).config.changed(overrides)
        return executor_for(config).map(config, out.resolve(), function, items)

    return mapper
