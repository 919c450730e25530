"""run, clean, window, tokenize and retry."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli.options import config_from, executor_for, out_argument, settings_options
from posetok.cli.printing import summary_lines

if TYPE_CHECKING:
    from posetok.run.launch import Submitted
    from posetok.run.survey import Survey


def _processing_command(name: str, help_text: str) -> click.Command:
    # Every command takes every flag, so that one set of flags serves a chain of stages.
    @click.command(name, help=f"{help_text}\n\nRunning the same command again resumes.")
    @click.argument("files", nargs=-1)
    @settings_options("input", "output", "source", "clean", "window", "tokens", "run")
    @click.option("--overwrite", is_flag=True, help="Redo everything, also with other settings.")
    @click.option(
        "--prune", is_flag=True, help="Remove the records of inputs not named now, or missing."
    )
    @click.option("--dry-run", is_flag=True, help="Print the plan and batch script; do nothing.")
    def command(overwrite: bool, prune: bool, dry_run: bool, **options: Any) -> None:
        from posetok.run import launch
        from posetok.run.stages import STAGES

        stage, config = STAGES[name], config_from(options)
        if dry_run:
            click.echo(launch.dry_run(stage, config, executor_for(config), overwrite, prune))
        else:
            _finish(launch.start(stage, config, executor_for(config), overwrite, prune))

    return command


run = _processing_command("run", "Clean, window and tokenize pose tracks.")
clean = _processing_command("clean", "Turn pose tracks into clean 30 fps frames.")
window = _processing_command("window", "Cut clean frames into windows.")
tokenize = _processing_command("tokenize", "Turn windows into token records.")


@click.command()
@out_argument
@settings_options("run")
@click.option("--prune", is_flag=True, help="Remove the records of inputs that are missing.")
def retry(out: Path, prune: bool, **options: Any) -> None:
    """Redo what failed, is missing or is damaged."""
    from posetok.run import launch

    config = launch.retry_config(out, config_from(options))
    _finish(launch.retry(out, config, executor_for(config), prune))


def _finish(result: "Survey | Submitted") -> None:
    from posetok.run.summary import summarize
    from posetok.run.survey import Survey

    if isinstance(result, Survey):
        click.echo("\n".join(summary_lines(summarize(result))))
        sys.exit(0 if result.whole else 1)
    if result.job_id:
        click.echo(f"Submitted job {result.job_id}")
    else:
        click.echo(
            f"Nothing submitted: job {result.live_job_ids} already has the unfinished shards"
        )
    for command in ("status", "check", "retry", "cancel"):
        click.echo(f"  posetok {command} {shlex.quote(str(result.out))}")
