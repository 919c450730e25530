"""A run's entry: from a command to a plan, and from its unfinished shards to an executor."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from posetok.errors import PosetokError, UsageError
from posetok.readers.read import require_declarations
from posetok.run.audit.findings import CORRECTED
from posetok.run.audit.survey import Survey
from posetok.run.config import Config, load_config
from posetok.run.defaults import complete
from posetok.run.executor import Executor, Submitted
from posetok.run.job import Job
from posetok.run.planning.file_list import NoInputsError, named_paths
from posetok.run.planning.listing import Listing, list_again, list_inputs
from posetok.run.planning.update import Request, update_plan
from posetok.run.planning.walk import walk
from posetok.run.recipe import make_recipe
from posetok.run.stages import Stage
from posetok.run.state.attempts import (
    attempt_folders,
    discard_attempts,
    is_in_flight,
    shards_with_attempts,
)
from posetok.run.state.plan import NoRunError, PlannedInput, load_plan
from posetok.run.state.receipts import erase_shard, shards_with_records, withdraw
from posetok.wording import counted

log = logging.getLogger(__name__)


def start(
    stage: Stage, config: Config, executor: Executor, overwrite: bool = False, prune: bool = False
) -> Survey | Submitted:
    request = _request(stage, config, overwrite, prune)
    out, listing = request.out, request.listing
    share = executor.prepare(request.config, out)
    if share and config.input.files:
        share = replace(share, rank=None)  # Each task may have been given files of its own.
    elif share and overwrite and share.rank is None:
        raise UsageError("--overwrite needs an array with evenly spaced ids, such as 0-63")
    if overwrite and (alive := executor.live_jobs(out)):
        raise PosetokError(f"job {alive} is working on {out}. Run `posetok cancel {out}` first")
    plan = update_plan(replace(request, array_tasks=share.tasks if share else 0))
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
    if config.input.files:
        # Such a command answers for its own files, and leaves the run's gaps to `status`.
        _warn_of_gaps(plan.gaps)
        plan = msgspec.structs.replace(plan, gaps={})
    before = Survey.take(out, plan, shards, remember=True, needs_inputs=True, prune=prune)
    return _execute(before, executor)


def retry_config(out: Path, config_file: Path | None, overrides: dict[str, object]) -> Config:
    """The run's own settings, with other resources. Of a config file, only those apply."""
    plan = load_plan(out)
    given = load_config(config_file, {}).model_dump(include={"run", "slurm"}, exclude_unset=True)
    config = plan.config.changed({"output.dir": out, "run.wait": False}).changed(given | overrides)
    if make_recipe(plan.stage, config) != make_recipe(plan.stage, plan.config):
        raise UsageError("retry keeps the recipe. To change it, run the command with --overwrite")
    return config


def retry(out: Path, config: Config, executor: Executor, prune: bool = False) -> Survey | Submitted:
    """As the run's commands again, but with every output held against its checksum."""
    plan = load_plan(out)
    plan = update_plan(Request(out, plan.stage, config, list_again(out, plan), prune=prune))
    before = Survey.take(out, plan, checksums=True, remember=True, needs_inputs=True, prune=prune)
    if before.unfinished():
        _require_declarations(plan.stage, config, plan.members())
        executor.prepare(config, out)
    return _execute(before, executor)


def dry_run(stage: Stage, config: Config, executor: Executor, overwrite: bool, prune: bool) -> str:
    request = _request(stage, config, overwrite, prune)
    out, plan = request.out, update_plan(request, store=False)
    shards = plan.shards
    if not overwrite:
        shards = Survey.take(out, plan, needs_inputs=True, prune=prune).unfinished()
    members = [member for shard in shards for member in shard.members]
    inputs, size_mib = {member.id for member in members}, sum(m.size for m in members) / 2**20
    text = (
        f"plan: {counted(len(plan.shards), 'shard')}, of which {len(shards)} to do "
        f"({counted(len(inputs), 'input')}, {size_mib:,.1f} MiB) into {out}"
    )
    preview = executor.preview(Job.of(out, plan), shards) if shards else ""
    return f"{text}\n{preview}" if preview else text


def _request(stage: Stage, config: Config, overwrite: bool, prune: bool) -> Request:
    named = named_paths(config.input)
    config = complete(stage, config, named)
    assert config.output.dir
    out = Path(os.path.realpath(config.output.dir))
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a folder as --output-dir")
    try:
        listing = list_inputs(stage, config, named)
    except NoInputsError as error:
        # The run's own folder is then missing, as an unmounted one is, and not mistyped.
        folder = f"{os.path.realpath(config.input.dir or '')}/"
        if overwrite or prune or not _has_inputs_in(out, folder):
            raise
        log.warning("%s", error)
        listing = Listing([], (folder,), from_command=False)
    _require_declarations(stage, config, listing.members)
    return Request(out, stage, config, listing, overwrite, prune)


def _has_inputs_in(out: Path, folder: str) -> bool:
    """Whether the run has inputs there, and none of them can be reached."""
    with suppress(NoRunError):
        paths = [m.path for m in load_plan(out).members() if m.path.startswith(folder)]
        return bool(paths) and not any(map(os.path.exists, paths))
    return False


def _require_declarations(stage: Stage, config: Config, members: Iterable[PlannedInput]) -> None:
    if stage.reads == "tracks":
        require_declarations(config.source, (Path(member.path) for member in members))


def _execute(before: Survey, executor: Executor) -> Survey | Submitted:
    misread = [f for state in before.states for f in state.findings if f.detail == CORRECTED]
    if misread:
        log.warning(
            "redoing %s that a corrected reader reads differently, such as %s",
            counted(len(misread), "input"),
            misread[0].subject,
        )
    _tidy(before)
    if shards := before.unfinished():
        result = executor.run(before, shards)
    else:
        log.info("nothing to do")
        result = before
    if isinstance(result, Survey):
        _warn_of_strangers(result)
        return result
    for finding in before.missing[:1]:
        raise PosetokError(
            f"job {result.job_id or result.live_job_ids} has the shards that can be done, but "
            f"{counted(len(before.missing), 'file')} cannot be reached, such as "
            f"{finding.subject}: {finding.detail}"
        )
    _warn_of_gaps(before.gaps)
    return result


def _warn_of_gaps(gaps: dict[str, str]) -> None:
    for path, reason in gaps.items():
        log.warning("warning: %s: %s", path, reason)


def _tidy(survey: Survey) -> None:
    out, with_attempts = survey.job.out, set(shards_with_attempts(survey.job.out))
    for state in survey.states:
        index = state.shard.index
        if state.to_do and any(finding.kind != "uncommitted" for finding in state.findings):
            withdraw(out, index)
        elif state.whole and index in with_attempts:
            discard_attempts(f for f in attempt_folders(out, index) if not is_in_flight(f))


def _warn_of_strangers(survey: Survey) -> None:
    """Downstream code reads every output file in the folder, whoever wrote it."""
    if not survey.whole or len(survey.states) != len(survey.plan.shards):
        return
    known = {output.name for output in survey.outputs()} | survey.job.foreign
    found = (name for name in walk(survey.job.out) if name not in known)
    if names := sorted(filter(survey.plan.is_output_name, found)):
        log.warning(
            "warning: the folder also has %s that this run did not write, such as %s",
            counted(len(names), "output file"),
            names[0],
        )
