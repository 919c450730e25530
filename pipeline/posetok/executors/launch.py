"""From a command to a plan, and from its unfinished shards to an executor."""

import logging
from dataclasses import dataclass
from pathlib import Path

from posetok.errors import PosetokError, UsageError
from posetok.executors.array_share import ArrayShare
from posetok.executors.cpus import usable_cpus
from posetok.executors.local import run_shards
from posetok.executors.scheduler import SchedulerError
from posetok.executors.submissions import Queue
from posetok.formats.tracks.read import require_declarations
from posetok.run.attempts import (
    attempt_folders,
    discard_attempts,
    is_in_flight,
    shards_with_attempts,
)
from posetok.run.config import Config, Stage, load_config
from posetok.run.defaults import complete
from posetok.run.job import Job
from posetok.run.listing import list_inputs, walk
from posetok.run.plan import Member, load_plan
from posetok.run.planning import input_size, update_plan
from posetok.run.receipts import erase_shard, withdraw
from posetok.run.recipe import INPUT_KINDS, make_recipe
from posetok.run.survey import Survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submitted:
    out: Path
    job_id: str | None  # None if live jobs already hold every unfinished shard
    live_job_ids: str


def start(stage: Stage, config: Config, overwrite: bool) -> Survey | Submitted:
    out, config, listed = _prepare(stage, config)
    on_slurm = config.run.executor == "slurm"
    share = ArrayShare.from_environment() if config.run.array_share and not on_slurm else None
    if overwrite:
        _refuse_while_alive(out)
    plan = update_plan(
        out, stage, config, listed, overwrite=overwrite, array_tasks=share.tasks if share else 0
    )
    shards = share.select(plan.shards) if share else plan.shards
    if overwrite and share:
        if share.rank is None:
            raise UsageError("--overwrite needs an array with evenly spaced ids, such as 0-63")
        for shard in shards:
            erase_shard(out, shard.index)
    return _execute(Survey.take(out, plan, shards))


def retry(out: Path, config_file: Path | None, overrides: dict[str, object]) -> Survey | Submitted:
    """As the last command again, but with every output held against its checksum."""
    plan = load_plan(out)
    # Of a config file, only the resources apply.
    given = load_config(config_file, {}).model_dump(include={"run", "slurm"}, exclude_unset=True)
    config = plan.config.changed({"output.dir": out, "run.wait": False}).changed(given | overrides)
    if make_recipe(plan.stage, config) != make_recipe(plan.stage, plan.config):
        raise UsageError("retry keeps the recipe. To change it, run the command with --overwrite")
    source = config.input.file_list or config.input.dir
    listed = list_inputs(plan.stage, config) if source and source.exists() else []
    _preflight(plan.stage, config, out, listed or list(plan.members()))
    return _execute(Survey.take(out, update_plan(out, plan.stage, config, listed), checksums=True))


def dry_run(stage: Stage, config: Config, overwrite: bool) -> str:
    out, config, listed = _prepare(stage, config, check_cluster=False)
    plan = update_plan(out, stage, config, listed, overwrite=overwrite, store=False)
    shards = plan.shards if overwrite else Survey.take(out, plan).unfinished()
    members = [member for shard in shards for member in shard.members]
    text = (
        f"plan: {len(plan.shards)} shards, of which {len(shards)} to do "
        f"({len(members)} inputs, {sum(map(input_size, members)) / 2**20:,.1f} MiB) into {out}"
    )
    if config.run.executor == "slurm" and shards:
        from posetok.executors import slurm

        text += "\n" + slurm.preview(Job.of(out, plan), shards)
    return text


def _prepare(
    stage: Stage, config: Config, check_cluster: bool = True
) -> tuple[Path, Config, list[Member]]:
    config = complete(stage, config)
    assert config.output.dir
    out = config.output.dir.resolve()
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a folder as --output-dir")
    listed = list_inputs(stage, config)
    _preflight(stage, config, out, listed, check_cluster)
    return out, config, listed


def _preflight(
    stage: Stage, config: Config, out: Path, members: list[Member], check_cluster: bool = True
) -> None:
    if stage not in INPUT_KINDS:
        require_declarations(config.source, (Path(member.path) for member in members))
    if config.run.executor == "slurm" and check_cluster:
        from posetok.executors import slurm

        slurm.preflight(config.slurm, out)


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
        from posetok.executors import slurm, waiting

        submitted = Submitted(job.out, slurm.submit(job, shards), Queue.look(job.out).job_ids())
        if not job.config.run.wait:
            return submitted
        log.info(
            "waiting for job %s; Ctrl-C leaves it running",
            submitted.job_id or submitted.live_job_ids,
        )
        return _warn_of_strangers(waiting.wait_for(job.out, plan))

    workers = min(job.config.run.workers or usable_cpus(), len(shards))
    log.info("%d of %d shards to do, on %d workers", len(shards), len(before.states), workers)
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
                "%d files, such as %s, are not this run's; see `posetok check`",
                len(names),
                names[0],
            )
    return survey
