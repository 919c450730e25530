"""A run's entry: from a command to a plan, and from its unfinished shards to an executor."""

import logging
import os
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from posetok.errors import PosetokError, UsageError
from posetok.readers.read import require_declarations
from posetok.readers.side_files import check_side_names
from posetok.run.config import Config, Tables, dotted
from posetok.run.dependencies import CORRECTED
from posetok.run.listing import (
    Listing,
    NoInputsError,
    by_source,
    list_again,
    list_inputs,
    named_paths,
    walk,
)
from posetok.run.plan import Job, Plan, PlannedInput, Shard
from posetok.run.planning import Request, stored_plan, update_plan
from posetok.run.stages import Stage, differences
from posetok.run.state import (
    attempt_folders,
    discard_attempts,
    erase_shard,
    is_in_flight,
    load_plan,
    shards_with_attempts,
    shards_with_records,
    state_path,
    withdraw,
)
from posetok.run.survey import Survey, find_upstream
from posetok.store.atomic import replacing
from posetok.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArrayShare:
    """This process's share of the work, when it is one task of a plain sbatch array."""

    task_id: int
    tasks: int
    rank: int | None  # None if the environment does not tell this task's place among the others

    @classmethod
    def from_environment(cls) -> "ArrayShare | None":
        task_id, tasks, low, high, step = map(_variable, ("ID", "COUNT", "MIN", "MAX", "STEP"))
        if task_id is None or tasks is None or tasks < 2:
            return None
        step = step or 1
        if low is None:
            # Any unbroken range of ids has one id of each remainder.
            known = task_id // step <= tasks
            return cls(task_id, tasks, task_id // step % tasks if known else None)
        evenly_spaced = high is None or (high - low) // step + 1 == tasks
        return cls(task_id, tasks, (task_id - low) // step if evenly_spaced else None)

    def select(self, shards: list[Shard]) -> list[Shard]:
        if self.rank is not None:
            log.info("array task %d of %d: taking its share", self.rank + 1, self.tasks)
            return [shard for shard in shards if shard.lane % self.tasks == self.rank]
        # Workers skip finished shards, and overlap is safe, so this only costs some double work.
        log.info("array task without a fixed share: taking whichever shards are unfinished")
        return random.Random(self.task_id).sample(shards, len(shards))


def _variable(name: str) -> int | None:
    value = os.getenv(f"SLURM_ARRAY_TASK_{name}")
    if value and not value.strip().isdecimal():
        raise UsageError(f"SLURM_ARRAY_TASK_{name} is {value!r}, not a whole number")
    return int(value) if value else None


@dataclass(frozen=True)
class Submitted:
    out: Path
    job_id: str | None  # None if live jobs already hold every unfinished shard
    live_job_ids: str


class Executor(Protocol):
    """What a run asks of the place where its work is done. executors/ holds the answers."""

    def prepare(self, config: Config, out: Path) -> ArrayShare | None:
        """Refuse what cannot run. Returns this process's share, if it has only part of the work."""

    def preview(self, job: Job, shards: list[Shard]) -> str:
        """What `run` would submit, if anything."""

    def run(self, before: Survey, shards: list[Shard]) -> Survey | Submitted:
        """Do these shards and survey the result, or hand them over and return."""

    def map(
        self, config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterable[Any]:
        """A `Mapper` for work on the run in `out`. An item may be done twice, and on any host."""

    def live_jobs(self, out: Path) -> str:
        """The ids of the jobs that are known to be working on `out`."""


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
    if overwrite or not listing.folders:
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
    del request, listing
    before = Survey.take(out, plan, shards, remember=True, needs_inputs=True, prune=prune)
    if config.input.files:
        # Such a command answers for its own files, and leaves the run's gaps to `status`.
        _warn_of_gaps(plan.gaps)
        before = replace(before, is_partial=True)
    return _execute(before, executor)


def retry_config(out: Path, given: Config) -> Config:
    """The run's own settings, with those that were given. Refuses any that it would not use."""
    plan = load_plan(out)
    stored, stage = plan.config, plan.stage
    config = given.inheriting(stored.changed({"run.wait": False}).model_dump())
    if changes := differences(stage.recipe(stored), stage.recipe(config)):
        raise UsageError(
            f"retry keeps the recipe, but you gave {'; '.join(changes)}. "
            "To change it, run the original command with --overwrite"
        )
    used = ["run.", "slurm.", "output.shard_mb", "input.exclude"]
    used += ["source."] if stage.reads == "tracks" else []
    before, after = dict(dotted(stored.model_dump())), dict(dotted(config.model_dump()))
    for key, _ in dotted(given.said):
        if before[key] != after[key] and not key.startswith(tuple(used)):
            raise UsageError(f"{key} has no effect on a retry of this `{stage}` run. Leave it out")
    if "slurm" in given.said and config.run.executor != "slurm":
        log.warning("warning: the slurm settings have no effect without --executor slurm")
    return config.changed({"output.dir": out})


def retry(out: Path, config: Config, executor: Executor, prune: bool = False) -> Survey | Submitted:
    """As the run's commands again, but with every output held against its checksum."""
    plan = load_plan(out)
    if config.all_sources != plan.config.all_sources:
        _check_sources(plan.stage, config, list(plan.inputs()))
    plan = update_plan(Request(out, plan.stage, config, list_again(out, plan, config), prune=prune))
    before = Survey.take(out, plan, checksums=True, remember=True, needs_inputs=True, prune=prune)
    if before.unfinished():
        _check_sources(plan.stage, config, list(plan.inputs()))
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


def complete(stage: Stage, config: Config, named: list[str]) -> Config:
    """Fills in the settings whose default depends on the command or on its inputs."""
    folder = Path(named[0]).parent if named else config.input.dir
    _, upstream = (folder and find_upstream(stage, folder)) or (None, None)
    has_presence = upstream and upstream.config.source.presence_dir
    if stage.reads == "frames" and config.source.presence_dir and not has_presence:
        raise UsageError("presence scores travel with the frames. Give them to `posetok clean`")

    filled: dict[str, object] = {}
    is_continuous = stage.writes == "tokens" and config.tokenizer.grammar.continues
    if config.window.stride is None and upstream and not is_continuous:
        filled["window.stride"] = upstream.recipe.get("window", {}).get("stride")
    if config.window.stride is None and (is_continuous or stage.reads != "windows"):
        filled["window.stride"] = config.window.frames
    if is_continuous and upstream and upstream.config.clean.up:
        # --up described the tracks, not what came of them.
        filled["source.up"] = upstream.config.clean.up
    if config.input.recursive is None:
        filled["input.recursive"] = stage.reads != "windows" or upstream is not None
    return config.changed(filled)


def _unsaid(stage: Stage, config: Config, named: list[str]) -> Tables:
    """What a new run takes from the run that wrote its inputs: their body and window."""
    folder = Path(named[0]).parent if named else config.input.dir
    if not (found := folder and find_upstream(stage, folder)):
        return {}
    earlier = found[1].config
    window = {"frames": earlier.window.frames} if stage.reads == "windows" else {}
    tokens = {"body": earlier.tokens.body}
    return {"tokens": tokens, "body_table": earlier.body_table, "window": window}


def _settled(
    stage: Stage, config: Config, named: list[str], stored: Plan | None, overwrite: bool
) -> Config:
    """What the command leaves unsaid comes from the stored run, unless it starts that afresh."""
    if stored and stored.stage == stage and (named or not overwrite):
        earlier = stored.config
        resumed = config.inheriting(earlier.model_dump(exclude={"run", "slurm"}))
        if not overwrite:
            return complete(stage, resumed, named)
        with suppress(UsageError):
            resumed = complete(stage, resumed, named)
            if not differences(stage.recipe(earlier), stage.recipe(resumed)):
                return resumed
    unsaid = _unsaid(stage, config, named)
    return complete(stage, config.inheriting(unsaid) if unsaid else config, named)


def _request(stage: Stage, config: Config, overwrite: bool, prune: bool) -> Request:
    if config.output.dir is None:
        raise UsageError("no output folder. Give --output-dir, or output.dir in the config")
    out = Path(os.path.realpath(config.output.dir))
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a folder as --output-dir")
    named, stored = named_paths(config.input), stored_plan(out, overwrite)
    config = _settled(stage, config, named, stored, overwrite)
    tokens = config.tokens
    for key in sorted(config.said.get("tokens", {}).keys() - tokens.in_effect().keys() - {"body"}):
        log.warning("tokens.%s has no effect with --method %s", key, tokens.method)
    try:
        listing = list_inputs(stage, config, named)
    except NoInputsError as error:
        # The run's own folder is then missing, as an unmounted one is, and not mistyped.
        folder = f"{os.path.realpath(config.input.dir or '')}/"
        paths = [m.path for m in stored.members() if m.path.startswith(folder)] if stored else []
        if overwrite or prune or not paths or any(map(os.path.exists, paths)):
            raise
        log.warning("%s", error)
        listing = Listing([], (folder,), from_command=False)
    _check_sources(stage, config, listing.members)
    return Request(out, stage, config, listing, overwrite, prune)


def _check_sources(stage: Stage, config: Config, members: list[PlannedInput]) -> None:
    if stage.reads != "tracks":
        return
    said = [table.get("pattern") for table in config.said.get("sources", ())]
    for source, own in by_source(members, config):
        pattern = source.table.get("pattern")
        if not own and pattern in said and not config.input.files:
            log.warning("warning: no input is left for the [[sources]] table for %r", pattern)
        try:
            if own:
                require_declarations(source.settings, (Path(member.path) for member in own))
                check_side_names((member.id for member in own), source.settings)
        except UsageError as error:
            if not config.sources:
                raise
            which = f"the [[sources]] table for {pattern!r}" if pattern else "no [[sources]] table"
            raise UsageError(f"{own[0].path} matches {which}:\n{error}") from error


def _execute(before: Survey, executor: Executor) -> Survey | Submitted:
    misread = [f for state in before.states for f in state.findings if f.detail == CORRECTED]
    if misread:
        log.warning(
            "redoing %s that a corrected reader reads differently, such as %s",
            counted(len(misread), "input"),
            misread[0].subject,
        )
    _tidy(before)
    _store_tokenizer(before.job)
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


def _store_tokenizer(job: Job) -> None:
    path = state_path(job.out, "tokenizer.json")
    if job.stage.writes != "tokens":
        path.unlink(missing_ok=True)
        return
    text = job.config.tokenizer.to_json().encode()
    if not path.exists() or path.read_bytes() != text:
        with replacing(path) as temporary:
            temporary.write_bytes(text)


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
    if survey.is_partial or not survey.whole:
        return
    found = sum(map(survey.plan.is_output_name, walk(survey.job.out)))
    if found > sum(totals.output_files for totals in survey.totals()):
        known = {output.name for output in survey.outputs()}
        names = sorted(filter(survey.plan.is_output_name, set(walk(survey.job.out)) - known))
        log.warning(
            "warning: the folder also has %s that this run did not write, such as %s",
            counted(len(names), "output file"),
            ", ".join(names[:1]),
        )
