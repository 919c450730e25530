"""From a command to a plan, and from its unfinished shards to an executor."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from posetok.errors import PosetokError, UsageError
from posetok.executors.cpus import usable_cpus
from posetok.executors.local import run_shards
from posetok.executors.slurm.scheduler import SchedulerError
from posetok.executors.slurm.submissions import Queue
from posetok.formats.tracks.read import require_declarations
from posetok.run.audit.survey import Survey
from posetok.run.config import Config, load_config
from posetok.run.defaults import complete
from posetok.run.job import Job
from posetok.run.planning.array_share import ArrayShare
from posetok.run.planning.listing import Listing, list_again, list_inputs, named_paths, walk
from posetok.run.planning.update import input_size, update_plan
from posetok.run.recipe import make_recipe
from posetok.run.stages import Stage
from posetok.run.state.attempts import (
    attempt_folders,
    discard_attempts,
    is_in_flight,
    shards_with_attempts,
)
from posetok.run.state.plan import Member, load_plan
from posetok.run.state.receipts import erase_shard, shards_with_records, withdraw
from posetok.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submitted:
    out: Path
    job_id: str | None  # None if live jobs already hold every unfinished shard
    live_job_ids: str


def start(
    stage: Stage, config: Config, overwrite: bool = False, prune: bool = False
) -> Survey | Submitted:
    out, config, listing = _prepare(stage, config)
    share = None
    if config.run.executor == "slurm":
        from posetok.executors.slurm import submit as slurm

        slurm.preflight(config.slurm, out)
    elif config.run.array_share:
        share = ArrayShare.from_environment()
    if share and config.input.files:
        share = replace(share, rank=None)  # Each task may have been given files of its own.
    elif share and overwrite and share.rank is None:
        raise UsageError("--overwrite needs an array with evenly spaced ids, such as 0-63")
    if overwrite:
        _refuse_while_alive(out)
    tasks = share.tasks if share else 0
    plan = update_plan(
        out, stage, config, listing, overwrite=overwrite, prune=prune, array_tasks=tasks
    )
    shards = share.select(plan.shards) if share else plan.shards
    named = {member.path for member in listing.members}
    ours = {shard.index for shard in shards if any(m.path in named for m in shard.members)}
    # A requeued task has cleared its share before.
    if overwrite and not (share and int(os.getenv("SLURM_RESTART_COUNT", "0"))):
        for index in ours:
            erase_shard(out, index)
    if not listing.folders:
        # Other commands' shards are left to them, unless they hold records that may be stale.
        ours.update(shards_with_records(out))
        shards = [shard for shard in shards if shard.index in ours or not shard.members]
    return _execute(Survey.take(out, plan, shards))


def retry(out: Path, config_file: Path | None, overrides: dict[str, object]) -> Survey | Submitted:
    """As the run's commands again, but with every output held against its checksum."""
    plan = load_plan(out)
    # Of a config file, only the resources apply.
    given = load_config(config_file, {}).model_dump(include={"run", "slurm"}, exclude_unset=True)
    config = plan.config.changed({"output.dir": out, "run.wait": False}).changed(given | overrides)
    if make_recipe(plan.stage, config) != make_recipe(plan.stage, plan.config):
        raise UsageError("retry keeps the recipe. To change it, run the command with --overwrite")
    _require_declarations(plan.stage, config, plan.members())
    plan = update_plan(out, plan.stage, config, list_again(out, plan))
    return _execute(Survey.take(out, plan, checksums=True))


def dry_run(stage: Stage, config: Config, overwrite: bool, prune: bool) -> str:
    out, config, listing = _prepare(stage, config)
    plan = update_plan(out, stage, config, listing, overwrite=overwrite, prune=prune, store=False)
    shards = plan.shards if overwrite else Survey.take(out, plan).unfinished()
    members = [member for shard in shards for member in shard.members]
    size_mib = sum(map(input_size, members)) / 2**20
    text = (
        f"plan: {counted(len(plan.shards), 'shard')}, of which {len(shards)} to do "
        f"({counted(len(members), 'input')}, {size_mib:,.1f} MiB) into {out}"
    )
    if config.run.executor == "slurm" and shards:
        from posetok.executors.slurm import submit as slurm

        text += "\n" + slurm.preview(Job.of(out, plan), shards)
    return text


def _prepare(stage: Stage, config: Config) -> tuple[Path, Config, Listing]:
    named = named_paths(config.input)
    config = complete(stage, config, named)
    assert config.output.dir
    out = config.output.dir.resolve()
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a folder as --output-dir")
    listing = list_inputs(stage, config, named)
    _require_declarations(stage, config, listing.members)
    return out, config, listing


def _require_declarations(stage: Stage, config: Config, members: Iterable[Member]) -> None:
    if stage.reads == "tracks":
        require_declarations(config.source, (Path(member.path) for member in members))


def _refuse_while_alive(out: Path) -> None:
    try:
        alive = Queue.look(out).job_ids()
    except SchedulerError:
        return  # A task that outlives this finds the new plan, and commits nothing.
    if alive:
        raise PosetokError(f"job {alive} is working on {out}. Run `posetok cancel {out}` first")


def _execute(before: Survey) -> Survey | Submitted:
    job, plan, shards = before.job, before.plan, before.unfinished()
    _tidy(before)
    if not shards:
        log.info("nothing to do")
        return _warn_of_strangers(before)
    if job.config.run.executor == "slurm":
        from posetok.executors.slurm import submit as slurm
        from posetok.executors.slurm import waiting

        slurm.preflight(job.config.slurm, job.out)
        submitted = Submitted(job.out, slurm.submit(job, shards), Queue.look(job.out).job_ids())
        if not job.config.run.wait:
            return submitted
        log.info(
            "waiting for job %s; Ctrl-C leaves it running",
            submitted.job_id or submitted.live_job_ids,
        )
        return _warn_of_strangers(waiting.wait_for(job.out, plan))

    workers = min(job.config.run.workers or usable_cpus(), len(shards))
    log.info(
        "%s of %d to do, on %s",
        counted(len(shards), "shard"),
        len(before.states),
        counted(workers, "worker"),
    )
    run_shards(job, shards, workers)
    return _warn_of_strangers(Survey.take(job.out, plan, (state.shard for state in before.states)))


def _tidy(survey: Survey) -> None:
    out, with_attempts = survey.job.out, set(shards_with_attempts(survey.job.out))
    for state in survey.states:
        index = state.shard.index
        if any(finding.kind != "uncommitted" for finding in state.findings):
            withdraw(out, index)
        elif state.whole and index in with_attempts:
            discard_attempts(f for f in attempt_folders(out, index) if not is_in_flight(f))


def _warn_of_strangers(survey: Survey) -> Survey:
    """Downstream code reads every output file in the folder, whoever wrote it."""
    if survey.whole and len(survey.states) == len(survey.plan.shards):
        known = {output.name for output in survey.outputs()} | survey.job.foreign
        names = sorted(
            n for n in walk(survey.job.out) if survey.plan.is_output_name(n) and n not in known
        )
        if names:
            log.warning(
                "warning: the folder also has %s that this run did not write, such as %s",
                counted(len(names), "output file"),
                names[0],
            )
    return survey
