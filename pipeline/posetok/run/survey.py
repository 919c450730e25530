"""Holds each shard's receipt against the plan, its inputs and its outputs."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from posetok.codec.decoder import Decoder
from posetok.errors import DataError, PosetokError
from posetok.pose.track import Tally
from posetok.readers.registry import take_of
from posetok.run import migrate
from posetok.run import receipt as receipts
from posetok.run.plan import STAGES, Job, Mapper, Plan, PlannedInput, Shard, Stage, id_key
from posetok.run.receipt import CHANGED, ErrorMeter, Finding, InputResult, Output, Receipt
from posetok.run.state import ShardFiles, load_plan, read_sealed, run_holding
from posetok.store.output import despite_stale, file_checksum
from posetok.store.read import read_tokens

log = logging.getLogger(__name__)

UPSTREAM_FAILED = (
    "some inputs failed in this run, which wrote the inputs. "
    "Mend them and finish it, then run the later command again"
)
UPSTREAM_UNFINISHED = (
    "this run, which wrote the inputs, was unfinished, damaged or out of date. "
    "Finish it, then run the later command again"
)
# An input that is split among shards has the first of its portions' outcomes.
_OUTCOMES = ("failed", "pending", "done", "empty")


class Failure(NamedTuple):
    member: PlannedInput
    video: str  # "" if the file as a whole failed
    error: str
    log: str = ""
    kept: tuple[str, ...] = ()  # the videos that still have their earlier records

    @property
    def message(self) -> str:
        return self.error if self.video in ("", self.member.id) else f"{self.video}: {self.error}"


class RunTrack(NamedTuple):
    name: str  # the `video_id` of its records
    video: str  # what it shares with the other people of its video, and other copies of its take
    source: str


@dataclass
class ShardState:
    """What is kept of a receipt once it is examined: little, as there may be a million inputs."""

    shard: Shard
    outcomes: list[str]  # of each member
    faults: list[Finding] = field(default_factory=list)  # why the receipt no longer holds
    missing: list[Finding] = field(default_factory=list)
    unseen: str = ""
    # Of the inputs that have not changed:
    failures: list[Failure] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)  # with the input's path
    videos: Counter[str] = field(default_factory=Counter)  # by outcome
    video_hashes: bytearray = field(default_factory=bytearray)
    # If the receipt holds:
    counts: dict[str, int] = field(default_factory=dict)
    quality: bytes = b"{}"

    @property
    def whole(self) -> bool:
        return not (self.faults or self.failures or self.missing)

    @property
    def to_do(self) -> bool:
        """Not if that would lose records, as some of what they were made from is out of reach."""
        return not (self.whole or self.missing or self.unseen)

    def add(self, member: PlannedInput, result: InputResult, task_log: str) -> None:
        self.warnings += ((member.path, warning) for warning in result.warnings)
        for name, video in result.videos.items():
            self.videos["failed" if video.outcome == "kept" else video.outcome] += 1
            self.video_hashes += _hash(name) if video.outcome in ("done", "empty") else b""
        for name, error in result.errors.items():
            kept = tuple(each for each in result.named("kept") if name in ("", each))
            self.failures.append(Failure(member, name, error, task_log, kept))


def examine(
    job: Job, shard: Shard, checksums: bool = False, decode: bool = False, remember: bool = False
) -> ShardState:
    """Without `checksums`, only outputs whose modification time has changed are read.

    To `remember` is to store what had to be read, which is all that this ever writes.
    """
    members, files = shard.members, ShardFiles(job.out, shard.index)
    state, subject = ShardState(shard, ["pending"] * len(members)), f"shard {shard.index}"
    was_there = files.receipt.exists()
    if (receipt := read_sealed(files.receipt, Receipt)) is None:
        if was_there and files.receipt.exists():
            return replace(state, faults=[Finding("damaged_state", str(files.receipt))])
        # Even a withdrawn receipt tells which inputs have records to lose.
        receipt = files.last_receipt()
        state.faults += [Finding("uncommitted", subject, f"no receipt for {len(members)} inputs")]
    elif receipt.recipe != job.recipe or not receipt.covers(members):
        state.faults += [Finding("uncommitted", subject, "its inputs or settings have changed")]
    if receipt is None:
        return state

    look = partial(_damage, job.out, checksums, file_checksum if checksums else files.checksum)
    damage = {output.name: despite_stale(partial(look, output)) for output in receipt.outputs}
    earlier, found = earlier_results(job, files, members, receipt), list[Finding]()
    task_log = receipt.log and str(job.out / receipt.log)
    for place, member in enumerate(members):
        if result := earlier.get(member):
            found += (own := list(receipts.changes(job, member, result, files.checksum)))
            if result.rows == member.rows and all(each.kind != CHANGED for each in own):
                state.add(member, result, task_log)
                state.outcomes[place] = _outcome(job, result, damage)
    state.missing = [each for each in found if each.kind == receipts.MISSING]
    state.unseen = next((each.detail for each in found if each.kind == receipts.UNSEEN), "")
    changed = (each for each in found if each.kind == CHANGED)
    state.faults = state.faults or [*changed, *filter(None, damage.values())]
    if not state.faults:
        size = sum(output.size for output in receipt.outputs)
        state.counts = receipt.counts | {"output.files": len(damage), "output.bytes": size}
        state.quality = bytes(receipt.quality)
        state.faults += _undecodable(job, receipt.outputs) if decode else ()
    if remember:
        files.remember()
    return state


def earlier_results(
    job: Job, files: ShardFiles, members: list[PlannedInput], receipt: Receipt
) -> dict[PlannedInput, InputResult]:
    """What a receipt of this recipe says of those of the inputs that it knows."""
    results = {result.id: result for result in receipt.inputs if receipt.recipe == job.recipe}
    known = {member: results[member.id] for member in members if member.id in results}
    for member, result in known.items() if receipt.format < receipts.STATE_FORMAT else ():
        migrate.update_needs(result, job, member, files.answer)
    return known


def _outcome(job: Job, result: InputResult, damage: dict[str, Finding | None]) -> str:
    if result.errors:
        return "failed"
    if not (done := result.named("done")):
        return "empty"
    is_part = job.config.output.format == "parquet"
    names = damage if is_part else (video + job.stage.suffix for video in done)
    return "pending" if any(damage.get(name, True) for name in names) else "done"


def _damage(
    out: Path, always: bool, checksum: Callable[[str], str], output: Output
) -> Finding | None:
    try:
        stat = os.stat(path := f"{out}/{output.name}")
        if stat.st_size != output.size:
            shorter = "truncated" if stat.st_size else "zero_byte"
            kind = shorter if stat.st_size < output.size else "altered"
            return Finding(kind, path, f"{stat.st_size:,} bytes, not {output.size:,}")
        if (always or stat.st_mtime_ns != output.mtime_ns) and checksum(path) != output.checksum:
            return Finding("altered", path, "its checksum differs")
    except (FileNotFoundError, NotADirectoryError):
        return Finding("missing", path)
    return None


def _undecodable(job: Job, outputs: list[Output]) -> Iterator[Finding]:
    config, kind = job.config, job.stage.writes
    for output in outputs:
        path = job.out / output.name
        try:
            if kind == "tokens":
                # One stream, since a window may continue the one before it.
                records = chain.from_iterable(read_tokens(path))
                count = sum(map(len, Decoder(bodies=[config.body]).batches(records)))
            else:
                reader = next(stage for stage in STAGES.values() if stage.reads == kind)
                blocks: Iterator[Any] = reader.read(path, "", config, Tally())
                count = sum(len(block.poses) for block in blocks)
            if count != output.records:
                raise DataError(f"{count} records, not {output.records}")
        except (DataError, OSError) as error:
            yield Finding("undecodable", str(path), str(error))


def _hash(video_id: str) -> bytes:
    return xxhash.xxh3_64_digest(id_key(video_id).encode())


@dataclass(frozen=True)
class Survey:
    """The state of a run's shards, and what follows from it."""

    job: Job
    plan: Plan
    states: list[ShardState]
    # A task that has only a share of the run, or a command that names its files, does not answer
    # for the places that may hold more inputs.
    is_partial: bool = False

    @classmethod
    def take(cls, out: Path, plan: Plan, **how: Any) -> "Survey":
        """For those who only read a run. One that is away from its inputs goes by its outputs."""
        is_here = not plan.shards or any(os.path.exists(m.path) for m in plan.members())
        return cls.of(replace(Job.of(out, plan), inputs_here=is_here), plan, **how)

    @classmethod
    def of(
        cls, job: Job, plan: Plan, only: list[Shard] | None = None, mapper: Mapper = map, **how: Any
    ) -> "Survey":
        """`how` is as for `examine`."""
        states = list(mapper(partial(examine, job, **how), plan.shards if only is None else only))
        if unseen := next((state.unseen for state in states if state.unseen), ""):
            log.warning("warning: changes to a side file cannot be seen: %s", unseen)
        return cls(job, plan, states, len(states) < len(plan.shards))

    @property
    def faults(self) -> list[Finding]:
        return [fault for state in self.states for fault in state.faults]

    @property
    def whole(self) -> bool:
        return not (self.faults or self.failures or self.gaps or self.missing)

    @cached_property
    def upstreams(self) -> list["Survey"]:
        return survey_upstreams(self.plan.stage, self.plan.members())

    @cached_property
    def gaps(self) -> dict[str, str]:
        """The places that may have had other inputs than were found, then or now, and why."""
        return {} if self.is_partial else self.plan.gaps | upstream_gaps(self.upstreams)

    @cached_property
    def missing(self) -> list[Finding]:
        return list(dict.fromkeys(each for state in self.states for each in state.missing))

    def unfinished(self) -> list[Shard]:
        return [state.shard for state in self.states if state.to_do]

    def receipts(self, faulty: bool = False) -> Iterator[tuple[list[PlannedInput], Receipt]]:
        """Those that hold, or also `faulty` ones, read one at a time, each after its inputs."""
        for shard in (state.shard for state in self.states if faulty or not state.faults):
            receipt, members = ShardFiles(self.job.out, shard.index).last_receipt(), shard.members
            if receipt and receipt.covers(members):
                yield members, receipt

    def results(self, faulty: bool = False) -> Iterator[tuple[PlannedInput, InputResult]]:
        for members, receipt in self.receipts(faulty):
            yield from zip(members, receipt.inputs, strict=True)

    def outputs(self) -> list[Output]:
        return [output for _, receipt in self.receipts() for output in receipt.outputs]

    @cached_property
    def failures(self) -> list[Failure]:
        """Includes video ids that two shards met inside their files, which neither could know."""
        failures = [failure for state in self.states for failure in state.failures]
        hashes = np.sort(np.frombuffer(b"".join(s.video_hashes for s in self.states), np.int64))
        twice = {each.tobytes() for each in hashes[1:][hashes[1:] == hashes[:-1]]}
        owners: dict[str, str] = {}
        for member, result in self.results(faulty=True) if twice else ():
            for name in (name for name in result.named("done", "empty") if _hash(name) in twice):
                if (other := owners.setdefault(id_key(name), member.path)) != member.path:
                    error = f"the video id {name!r} is also in {other}. Rename one"
                    failures.append(Failure(member, name, error, kept=(name,)))
        return failures

    def inputs(self) -> dict[str, int]:
        """`total` is done + empty + failed + pending. Unverified inputs are among the failed."""
        failed = {failure.member.id for failure in self.failures}
        blocked = {each.member.id for each in self.failures if receipts.IN_THE_WAY in each.error}
        counts, split = Counter(dict.fromkeys(_OUTCOMES, 0)), dict[str, str]()
        for state in self.states:
            for member, own in zip(state.shard.members, state.outcomes, strict=True):
                outcome = "failed" if member.id in failed else own
                if member.portion:
                    split[member.id] = min(outcome, split.get(member.id, own), key=_OUTCOMES.index)
                else:
                    counts[outcome] += 1
        counts.update(split.values())
        return {"total": counts.total(), **counts, "unverified": len(blocked)}

    def input_of(self, video_id: str) -> PlannedInput:
        return next(member for member, result in self.results() if video_id in result.videos)

    def tracks(self, member: PlannedInput, result: InputResult) -> Iterator[RunTrack]:
        """Those of an input that were read, with or without records to show for it."""
        for track, video in zip(result.tracks(), result.videos.values(), strict=True):
            if video.outcome in ("done", "empty"):
                take = self.plan.people.get(track.name) or take_of(track.video, member.path)
                yield RunTrack(track.name, take, video.source or self.job.source_name(member))

    @cached_property
    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for state in self.states:
            counts.update(state.counts)
        return counts

    @cached_property
    def errors(self) -> ErrorMeter:
        meter = ErrorMeter()
        for state in self.states:
            meter.merge(msgspec.json.decode(state.quality, type=ErrorMeter))
        return meter


def find_upstream(stage: Stage, folder: Path) -> tuple[Path, Plan] | None:
    """The run that wrote the inputs in this folder, if one did."""
    if stage.reads != "tracks" and (out := run_holding(folder)):
        with suppress(PosetokError, OSError):
            if (plan := load_plan(out)).stage.writes == stage.reads:
                return Path(os.path.realpath(out)), plan
    return None


def survey_upstreams(stage: Stage, members: Iterable[PlannedInput]) -> list[Survey]:
    """Of each run that wrote some of these inputs."""
    folders = set() if stage.reads == "tracks" else {os.path.dirname(m.path) for m in members}
    runs = sorted(filter(None, {run_holding(Path(folder)) for folder in folders}))
    return [Survey.take(*found) for out in runs if (found := find_upstream(stage, out))]


def upstream_gaps(upstreams: Iterable[Survey]) -> dict[str, str]:
    gaps = {}
    for survey in (each for each in upstreams if each.failures or each.gaps or each.faults):
        is_unfinished = survey.faults or set(survey.gaps.values()) - {UPSTREAM_FAILED}
        gaps[str(survey.job.out)] = UPSTREAM_UNFINISHED if is_unfinished else UPSTREAM_FAILED
    return gaps
