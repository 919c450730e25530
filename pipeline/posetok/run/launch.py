"""A run's entry: from a command to a plan, and from its unfinished shards to an executor."""

import logging
import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from posetok.codec.jit import share_between_hosts
from posetok.errors import DataError, PosetokError, UsageError, counted
from posetok.pose.track import Tally
from posetok.readers.read import require_declarations
from posetok.readers.side_files import check_side_names
from posetok.run import planning
from posetok.run.config import Config, dotted
from posetok.run.plan import Job, Plan, PlannedInput, Shard, Stage
from posetok.run.receipt import CHANGED
from posetok.run.state import ShardFiles, discard_attempts, is_in_flight, load_plan
from posetok.run.summary import under
from posetok.run.survey import Survey, find_upstream

log = logging.getLogger(__name__)

_SAMPLED_VIDEOS = 12
_LARGEST_SAMPLED_BYTES = 2**28


class ArrayShare(NamedTuple):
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


class Executor(Protocol):
    """What a run asks of the place where its work is done. Modules of executors/ answer."""

    def prepare(self, config: Config, out: Path, overwrite: bool = False) -> None:
        """Refuse what cannot run."""

    def preview(self, job: Job, shards: list[Shard]) -> list[str]:
        """What `run` would submit, as lines."""

    def run(self, before: Survey, shards: list[Shard]) -> Survey | str:
        """Do these shards and survey the result, or hand them over and say so."""

    def map_items(
        self, config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterable[Any]:
        """A `Mapper` for work on the run in `out`. An item may be done twice, and on any host."""


def start(
    stage: Stage, config: Config, executor: Executor, overwrite: bool = False, prune: bool = False
) -> Survey | str:
    request = _request(stage, config, overwrite, prune)
    out, found = request.out, request.listing
    executor.prepare(request.config, out, overwrite)
    may_share = config.run.executor == "local" and config.run.array_share
    share = ArrayShare.from_environment() if may_share else None
    if share and config.input.files:
        share = share._replace(rank=None)  # Each task may have been given files of its own.
    elif share and overwrite and share.rank is None:
        raise UsageError("--overwrite needs an array with evenly spaced ids, such as 0-63")
    plan = planning.update_plan(request._replace(array_tasks=share.tasks if share else 0))
    shards = share.select(plan.shards) if share else plan.shards
    named = {member.path for member in found.members} if overwrite or not found.folders else ()
    ours = {s.index for s in shards if named and any(m.path in named for m in s.members)}
    # A requeued task has cleared its share before.
    if overwrite and not (share and int(os.getenv("SLURM_RESTART_COUNT", "0"))):
        for index in ours:
            ShardFiles(out, index).erase()
    if not found.folders:
        # Other commands' shards are left to them, unless they hold records that may be stale.
        ours.update(files.index for files in ShardFiles.all_in(out) if files.claims())
        shards = [shard for shard in shards if shard.index in ours or not shard.members]
    del request, found
    before = Survey.of(Job.of(out, plan, prune), plan, shards, remember=True)
    # A command that names its files answers for them, and leaves the run's gaps to `status`.
    return _execute(replace(before, is_partial=True) if config.input.files else before, executor)


def retry_config(out: Path, given: Config) -> Config:
    """The run's own settings, with those that were given. Refuses any that it would not use."""
    plan = load_plan(out)
    stored, stage = plan.config, plan.stage
    config = given.inheriting(stored.changed({"run.wait": False}).model_dump())
    used: tuple[str, ...] = ("run.", "slurm.", "output.shard_mb", "input.exclude")
    used += ("source.",) if stage.reads == "tracks" else ()
    before, after = dotted(stored.model_dump()), dotted(config.model_dump())
    unused = [k for k in dotted(given.said) if before[k] != after[k] and not k.startswith(used)]
    if refused := plan.differences(stage, config) or unused:
        raise UsageError(
            f"retry cannot change {'; '.join(refused)}. Leave that out, or give it to "
            f"`posetok {stage.name}`, with --overwrite if it changes the output"
        )
    if "slurm" in given.said and config.run.executor != "slurm":
        log.warning("warning: the slurm settings have no effect without --executor slurm")
    return config.changed({"output.dir": out})


def retry(out: Path, config: Config, executor: Executor, prune: bool = False) -> Survey | str:
    """As the run's commands again, but with every output held against its checksum."""
    plan = load_plan(out)
    if config.all_sources != plan.config.all_sources:
        _check_sources(plan.stage, config, plan.inputs(), plan)
    found = planning.list_again(out, plan, config)
    plan = planning.update_plan(planning.Request(out, plan.stage, config, found, prune=prune))
    before = Survey.of(Job.of(out, plan, prune), plan, checksums=True, remember=True)
    if before.unfinished():
        _check_sources(plan.stage, config, plan.inputs(), plan)
        executor.prepare(config, out)
    return _execute(before, executor)


def dry_run(stage: Stage, config: Config, executor: Executor, overwrite: bool, prune: bool) -> str:
    request = _request(stage, config, overwrite, prune)
    job = Job.of(request.out, plan := planning.update_plan(request, store=False), prune)
    shards = plan.shards if overwrite else Survey.of(job, plan).unfinished()
    members = [member for shard in shards for member in shard.members]
    inputs, size_mib = {member.id for member in members}, sum(m.size for m in members) / 2**20
    text = (
        f"plan: {counted(len(plan.shards), 'shard')}, of which {len(shards)} to do "
        f"({counted(len(inputs), 'input')}, {size_mib:,.1f} MiB) into {job.out}"
    )
    return "\n".join([text, *(executor.preview(job, shards) if shards else ())])


def complete(stage: Stage, config: Config, named: list[str], stored: Plan | None = None) -> Config:
    """Fills in what the command leaves unsaid: from the stored run, or else from its inputs."""
    folder = Path(named[0]).parent if named else config.input.dir
    _, plan = (folder and find_upstream(stage, folder)) or (None, None)
    upstream = plan.config if plan else None
    if stored:
        config = config.inheriting(stored.config.model_dump(exclude={"run", "slurm"}))
    elif upstream:
        window = {"frames"} if stage.reads == "windows" else set()
        shared: Any = {"tokens": {"body"}, "body_table": True, "window": window}
        config = config.inheriting(upstream.model_dump(include=shared))
    has_presence = upstream and any(each.settings.presence_dir for each in upstream.all_sources)
    if stage.reads == "frames" and config.source.presence_dir and not has_presence:
        raise UsageError("presence scores travel with the frames. Give them to `posetok clean`")

    stride, recursive = config.window.stride, config.input.recursive
    is_continuous = stage.writes == "tokens" and config.tokenizer.grammar.continues
    if is_continuous or stage.reads != "windows":
        stride = stride or config.window.frames
    elif upstream:
        stride = stride or upstream.window.stride
    if recursive is None:
        recursive = stage.reads != "windows" or upstream is not None
    filled: dict[str, object] = {"window.stride": stride, "input.recursive": recursive}
    if is_continuous and upstream and upstream.clean.up:
        filled["source.up"] = upstream.clean.up  # --up described the tracks, not what came of them
    return config.changed(filled)


def _request(stage: Stage, said: Config, overwrite: bool, prune: bool) -> planning.Request:
    if said.output.dir is None:
        raise UsageError("no output folder. Give --output-dir, or output.dir in the config")
    out = Path(os.path.realpath(said.output.dir))
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a folder as --output-dir")
    named, stored = planning.named_paths(said.input), planning.stored_plan(out, overwrite)
    # --overwrite starts from the defaults, unless it redoes some files with the run's recipe.
    resumed = stored if stored and stored.stage == stage and (named or not overwrite) else None
    config = complete(stage, said, named, resumed)
    if resumed and overwrite and resumed.differences(stage, config):
        config = complete(stage, said, named)
    for key in said.said.get("tokens", {}).keys() - config.tokens.in_effect().keys() - {"body"}:
        log.warning("tokens.%s has no effect with --method %s", key, config.tokens.method)
    try:
        found = planning.list_inputs(stage, config, named)
    except planning.NoInputsError as error:
        # The run's own folder is then missing, as an unmounted one is, and not mistyped.
        folder = f"{os.path.realpath(config.input.dir or '')}/"
        paths = [m.path for m in stored.members() if m.path.startswith(folder)] if stored else []
        if overwrite or prune or not paths or any(map(os.path.exists, paths)):
            raise
        log.warning("%s", error)
        found = planning.Listing(planning.Members(), (folder,), from_command=False)
    known = None if overwrite else stored
    is_idle = known and known.config.all_sources == config.all_sources and not config.side_paths
    if not (known and is_idle) or found.members.beside(known)[0]:
        _check_sources(stage, config, found.members, known)
    return planning.Request(out, stage, config, found, overwrite, prune)


def _check_sources(
    stage: Stage, config: Config, members: Iterable[PlannedInput], stored: Plan | None
) -> None:
    """Refuse to start if the settings cannot read some source's inputs."""
    if stage.reads != "tracks":
        if stage.writes == "tokens" and config.tokenizer.grammar.continues and not stored:
            share_between_hosts(None)  # before the scanner is loaded
            _judge_up_axis(stage, config, list(islice(members, _SAMPLED_VIDEOS**2)))
        return
    judged = [source.table for source in stored.config.all_sources] if stored else []
    groups: dict[int, list[PlannedInput]] = {id(source): [] for source in config.all_sources}
    for member in members:
        groups[id(config.source_for(*member.names))].append(member)
    for source, own in zip(config.all_sources, groups.values(), strict=True):
        try:
            if own:
                require_declarations(source.settings, (Path(member.path) for member in own))
                check_side_names((member.id for member in own), source.settings)
            if source.table not in judged:
                _judge_up_axis(stage, config, own)
        except (DataError, UsageError) as error:
            pattern = source.table.get("pattern")
            which = f"the [[sources]] table for {pattern!r}" if pattern else "no [[sources]] table"
            error.args = (f"{own[0].path} matches {which}:\n" * bool(config.sources) + str(error),)
            raise


def _judge_up_axis(stage: Stage, config: Config, members: list[PlannedInput]) -> None:
    """One person may be lying down, but hardly three in four of a source's, along one axis."""
    axes, videos = Counter[str](), 0
    for member in members[:: len(members) // _SAMPLED_VIDEOS + 1]:
        is_light = member.size < _LARGEST_SAMPLED_BYTES or member.path.endswith(".parquet")
        if is_light and videos - axes.total() < 4:
            with suppress(DataError, OSError):  # Its worker reports that.
                items = stage.read(Path(member.path), member.id, config, tally := Tally())
                items = items if stage.reads == "tracks" else stage.apply(items, config, tally)
                sample = islice(items, _SAMPLED_VIDEOS // len(members) or 1)
                videos += len({item.video_id for item in sample})
                axes.update(under(tally.counts, "videos.doubtful_up"))
    for axis, count in axes.most_common(1):
        if count >= max(3, 0.75 * videos):
            raise DataError(
                f"in {count} of {videos} sampled videos the trunk points along {axis}, which is "
                f"not the declared up axis. Give --up {axis}; if they all lie down, add "
                "--set source.checks=false"
            )


def _execute(before: Survey, executor: Executor) -> Survey | str:
    out = before.job.out
    for state in before.states:
        files = ShardFiles(out, state.shard.index)
        if state.to_do and any(fault.kind != "uncommitted" for fault in state.faults):
            files.withdraw()
        elif state.whole:
            discard_attempts(folder for folder in files.attempts() if not is_in_flight(folder))
    if changed := [fault for fault in before.faults if fault.kind == CHANGED]:
        cause = f"{changed[0].subject}: {changed[0].detail or 'it changed'}"
        log.info("%s out of date, such as %s", counted(len(changed), "input"), cause)
    if not (shards := before.unfinished()):
        log.info("nothing to do" + " while an input is missing" * bool(before.missing))
    result = executor.run(before, shards) if shards else before
    if isinstance(result, str) or result.is_partial:
        for place, reason in before.plan.gaps.items():
            log.warning("warning: %s: %s", place, reason)
    elif result.whole:
        # Downstream code reads every output file in the folder, whoever wrote it.
        found = sum(map(result.plan.is_output_name, planning.walk(out)))
        if (others := found - result.counts["output.files"]) > 0:
            strangers = counted(others, "output file")
            log.warning("warning: `posetok check` names %s that this run did not write", strangers)
    if isinstance(result, str) and before.missing:
        raise PosetokError(
            f"what can be done is submitted, but {counted(len(before.missing), 'file')} "
            f"cannot be reached, such as {before.missing[0].subject}: {before.missing[0].detail}"
        )
    return result
