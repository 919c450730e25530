"""The `posetok` command, and those of its commands that make, watch and repair a run."""

import atexit
import errno
import gc
import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli import body, export, view
from posetok.cli.options import (
    config_from,
    executor_for,
    executor_options,
    mapper_for,
    settings_options,
)
from posetok.errors import PosetokError

if TYPE_CHECKING:
    from posetok.run.survey import Survey


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        debug = "--debug" in ctx.args
        try:
            return super().invoke(ctx)
        except (PosetokError, OSError, MemoryError) as error:
            if debug or isinstance(error, BrokenPipeError):  # at which click ends quietly
                raise
            message = str(error)
            if isinstance(error, MemoryError):
                message = "out of memory. Run it where there is more, as in a job"
            elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                message += ". Free some space for the output, then run the command again"
            click.echo(f"posetok: {message}", err=True)
            ctx.exit(getattr(error, "exit_code", 1))


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="posetok")
def cli() -> None:
    """Turn 3D human motion into tokens for language models."""


_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_out_argument = click.argument(
    "out", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)


def _processing_command(name: str, help_text: str) -> None:
    # Every command takes every flag, so that one set of flags serves a chain of stages.
    @cli.command(name, help=f"{help_text}\n\nRunning the same command again resumes.")
    @click.argument("files", nargs=-1)
    @settings_options("input", "output", "source", "clean", "window", "tokens", "run")
    @click.option("--overwrite", is_flag=True, help="Redo everything, also with other settings.")
    @click.option("--prune", is_flag=True, help="Remove the records of unnamed or missing inputs.")
    @click.option("--dry-run", is_flag=True, help="Print the plan and batch script; do nothing.")
    def command(overwrite: bool, prune: bool, dry_run: bool, **options: Any) -> None:
        from posetok.run import launch, plan

        config, start = config_from(options), launch.dry_run if dry_run else launch.start
        _finish(start(plan.STAGES[name], config, executor_for(config), overwrite, prune))


_processing_command("run", "Clean, window and tokenize pose tracks.")
_processing_command("clean", "Turn pose tracks into clean 30 fps frames.")
_processing_command("window", "Cut clean frames into windows.")
_processing_command("tokenize", "Turn windows into token records.")


@cli.command()
@_out_argument
@settings_options("run")
@click.option("--prune", is_flag=True, help="Remove the records of inputs that are missing.")
def retry(out: Path, prune: bool, **options: Any) -> None:
    """Redo what failed, is missing or is damaged."""
    from posetok.run import launch

    config = launch.retry_config(out, config_from(options))
    _finish(launch.retry(out, config, executor_for(config), prune))


def _finish(result: "Survey | str") -> None:
    from posetok.run.summary import summarize, summary_lines

    click.echo(result if isinstance(result, str) else "\n".join(summary_lines(summarize(result))))
    sys.exit(0 if isinstance(result, str) or result.whole else 1)


@cli.command()
@_out_argument
@_json_option
def status(out: Path, as_json: bool) -> None:
    """Show a run's progress, yield and failures. Exits 1 until it is finished."""
    from posetok.executors.queue import status
    from posetok.run.summary import summary_lines

    report = status(out)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(summary_lines(report)))
    sys.exit(0 if report["whole"] else 1)


@cli.command()
@_out_argument
@click.option("--deep", is_flag=True, help="Also test every checksum and decode every record.")
@executor_options
@_json_option
def check(out: Path, deep: bool, as_json: bool, **where: Any) -> None:
    """Prove the output whole, or list what is wrong. Changes nothing."""
    from msgspec import to_builtins

    from posetok.run.audit import check
    from posetok.run.summary import audit_lines

    audit = to_builtins(check(out, deep, mapper_for(out, **where)))
    click.echo(json.dumps(audit, indent=2) if as_json else "\n".join(audit_lines(audit, out)))
    sys.exit(0 if audit["whole"] else 1)


@cli.command()
@_out_argument
def cancel(out: Path) -> None:
    """Stop a run's SLURM jobs. Finished shards are kept."""
    from posetok.executors.queue import cancel

    click.echo(f"Cancelled job {jobs}" if (jobs := cancel(out)) else "No job of this run is alive")


@cli.command("output-dir", hidden=True)
@click.argument("config", type=Path)
def output_dir(**options: Any) -> None:
    """Print a config's output folder, for `make status CONFIG=...` and its like."""
    click.echo(config_from(options).output.dir or sys.exit("no output.dir; give OUT="))


for command in (view.inspect, view.decode, view.report, view.evaluate, export.export, body.body):
    cli.add_command(command)
cli.add_command(view.demo)


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":
        # Ids are UTF-8 in file names as in records, and Python settles that when it starts.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # Workers are processes; a BLAS pool in each would only cost start-up time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # It scans every installed package.
    logging.getLogger("posetok").addHandler(logging.StreamHandler())
    logging.getLogger("posetok").setLevel(logging.INFO)
    # As an exception, so that workers are stopped and temporary files removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    atexit.register(gc.freeze)  # A last collection would only cost time.
    cli(prog_name="posetok")
