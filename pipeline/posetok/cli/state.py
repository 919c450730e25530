"""status, check and cancel."""

import json
import shlex
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from posetok.cli.options import executor_options, mapper_for, out_argument
from posetok.cli.printing import capped, readable_size, summary_lines
from posetok.wording import counted

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_RETRY_LEAVES = {"unaccounted", "unverified", "in_flight", "missing_state", "incomplete_inputs"}


@click.command()
@out_argument
@_json_option
def status(out: Path, as_json: bool) -> None:
    """Show a run's progress, yield and failures. Exits 1 until it is finished."""
    from posetok.executors.queue import status

    report = status(out)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(summary_lines(report)))
    sys.exit(0 if report["whole"] else 1)


@click.command()
@out_argument
@click.option("--deep", is_flag=True, help="Also test every checksum and decode every record.")
@executor_options
@_json_option
def check(out: Path, deep: bool, as_json: bool, **where: Any) -> None:
    """Prove the output whole, or list what is wrong. Changes nothing."""
    from posetok.run.audit import check

    audit = check(out, deep, mapper_for(out, **where))
    if as_json:
        click.echo(json.dumps({"whole": not audit.findings} | asdict(audit), indent=2))
        sys.exit(1 if audit.findings else 0)
    for kind, totals in audit.inventory.items():
        click.echo(f"{kind:<11}{totals['files']:>9,} files {readable_size(totals['bytes']):>11}")
    for kind, group in groupby(sorted(audit.findings, key=lambda f: f.kind), lambda f: f.kind):
        label = kind.replace("_", "-" if kind == "zero_byte" else " ")
        lines = [f"{label}: {f.subject}{f.detail and f' ({f.detail})'}" for f in group]
        click.echo("\n".join(capped(lines, "--json")))
    if not audit.findings:
        click.echo(f"All is whole: {counted(audit.inputs['total'], 'input')} accounted for.")
    elif audit.inputs and (kinds := {finding.kind for finding in audit.findings} - _RETRY_LEAVES):
        first = "Once no job is running"
        if "failed_input" in kinds:
            first = "Mend what failed, or list it in input.exclude. Then"
        click.echo(f"Not whole. {first}: posetok retry {shlex.quote(str(out))}")
    sys.exit(1 if audit.findings else 0)


@click.command()
@out_argument
def cancel(out: Path) -> None:
    """Stop a run's SLURM jobs. Finished shards are kept."""
    from posetok.executors.queue import cancel

    jobs = cancel(out).job_ids()
    click.echo(f"Cancelled job {jobs}" if jobs else "No job of this run is alive")
