"""Holds each shard's receipt against the plan, its inputs and its outputs."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.errors import PosetokError
from posetok.readers.folder import take_of
from posetok.run import migrate
from posetok.run.dependencies import Finding, Review
from posetok.run.plan import (
    STATE_FORMAT,
    InputResult,
    Job,
    Output,
    Plan,
    PlannedInput,
    Receipt,
    Shard,
    id_key,
    looks_purged,
)
from posetok.run.quality import ErrorMeter, Quality
from posetok.run.stages import Stage
from posetok.run.state import ShardFiles, load_plan, names_in, read_sealed, run_holding
from posetok.store.atomic import despite_stale, file_checksum

log = logging.getLogger(__name__)

IN_THE_WAY = "was there before the run, and differs from what its input gives"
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


@dataclass(frozen=True)
class Failure:
    member: PlannedInput
    video: str  # "" if the file as a whole failed
    error: str
    log: str = ""
    kept: tuple[str, ...] = ()  # the videos that still have their earlier records

    @property
    def message(self) -> str:
        return self.error if self.video in ("", self.member.id) else f"{self.video}: {self.error}"

    @property
    def is_blocked(self) -> bool:
        return IN_THE_WAY in self.error


class RunTrack(NamedTuple):
    name: str  # the `video_id` of its records
    video: str  # what it shares with the other people of its video, and other copies of its take
    source: str


class Totals:
    """What is kept of a receipt once it is examined: little, as there may be a million inputs."""

    def __init__(self, out: Path, receipt: Receipt, members: list[PlannedInput]) -> None:
        self.counts, self.quality = receipt.counts, receipt.quality.copy()
        self.output_files = len(receipt.outputs)
        self.output_bytes = sum(output.size for output in receipt.outputs)
        self.has_records = bytes(bool(result.named("done")) for result in receipt.inputs)
        videos = (video for result in receipt.inputs for video in result.videos.values())
        self.videos = Counter("failed" if v.outcome == "kept" else v.outcome for v in videos)
        names = (name for result in receipt.inputs for name in result.named("done", "empty"))
        self.video_hashes: NDArray = np.fromiter((hash(id_key(name)) for name in names), np.int64)
        self.failures: list[Failure] = []
        self.warnings: list[tuple[str, str]] = []  # with the input's path
        task_log = receipt.log and str(out / receipt.log)
        for member, result in zip(members, receipt.inputs, strict=True):
            self.warnings += ((member.path, warning) for warning in result.warnings)
            for video, error in result.errors.items():
                kept = tuple(name for name in result.named("kept") if video in ("", name))
                self.failures.append(Failure(member, video, error, task_log, kept))


@dataclass(frozen=True)
class ShardState:
    shard: Shard
    inputs: Review = field(default_factory=Review)
    faults: list[Finding] = field(default_factory=list)  # of the receipt or the outputs
    read: Totals | None = None  # if the receipt is true of the inputs

    @property
    def receipt(self) -> Totals | None:
        """None unless nothing is known to have changed."""
        return None if self.faults else self.read

    @property
    def findings(self) -> list[Finding]:
        return self.inputs.changed + self.inputs.missing + self.faults

    @property
    def whole(self) -> bool:
        return bool(self.receipt and not self.receipt.failures and not self.inputs.missing)

    @property
    def held(self) -> bool:
        """Redoing it would lose records, since not all that they were made from is at hand."""
        return bool(self.inputs.missing or self.inputs.unseen)

    @property
    def to_do(self) -> bool:
        return not self.held and not self.whole


def examine(job: Job, shard: Shard, checksums: bool = False, remember: bool = False) -> ShardState:
    """Without `checksums`, only outputs whose modification time has changed are read.

    To `remember` is to store what had to be read, which is all that this ever writes.
    """
    members, files, faults = shard.members, ShardFiles(job.out, shard.index), []
    uncommitted = partial(Finding, "uncommitted", f"shard {shard.index}")
    is_there = files.receipt.exists()
    if (receipt := read_sealed(files.receipt, Receipt)) is None:
        if is_there and files.receipt.exists():
            return ShardState(shard, faults=[Finding("damaged_state", str(files.receipt))])
        receipt = files.last_receipt()
        faults = [uncommitted(f"no receipt for its {len(members)} inputs")]
    elif receipt.recipe != job.recipe or not receipt.covers(members):
        faults = [uncommitted("its inputs or settings changed after its commit")]

    # Even a receipt that no longer counts tells which inputs have records to lose.
    review = Review()
    for member, result in earlier_results(job, files, members, receipt):
        review.add(job, member, result, files.checksum)
    if faults:
        return ShardState(shard, replace(review, changed=[]), faults)
    for output in receipt.outputs:
        look = partial(damage, f"{job.out}/{output.name}", output, checksums, files.checksum)
        faults += filter(None, [despite_stale(look)])
    if remember:
        files.remember()
    totals = None if review.changed else Totals(job.out, receipt, members)
    return ShardState(shard, review, faults, totals)


def earlier_results(
    job: Job, files: ShardFiles, members: list[PlannedInput], receipt: Receipt | None
) -> Iterator[tuple[PlannedInput, InputResult]]:
    """What a receipt of this recipe says of those of the inputs that it knows."""
    if receipt is None or receipt.recipe != job.recipe:
        return
    results = {result.id: result for result in receipt.inputs}
    for member in members:
        if result := results.get(member.id):
            if receipt.format < STATE_FORMAT:
                migrate.update_needs(result, job, member, files.answer)
            yield member, result


def damage(
    path: str, output: Output, afresh: bool, remembered: Callable[[str], str] = file_checksum
) -> Finding | None:
    try:
        stat = os.stat(path)
        if stat.st_size != output.size:
            shorter = "truncated" if stat.st_size else "zero_byte"
            kind = shorter if stat.st_size < output.size else "altered"
            return Finding(kind, path, f"{stat.st_size:,} bytes, not {output.size:,}")
        suspect = afresh or stat.st_mtime_ns != output.mtime_ns
        if suspect and (file_checksum if afresh else remembered)(path) != output.checksum:
            return Finding("altered", path, "its checksum differs")
    except (FileNotFoundError, NotADirectoryError):
        return Finding("missing", path)
    return None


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
    def take(
        cls,
        out: Path,
        plan: Plan,
        shards: list[Shard] | None = None,
        checksums: bool = False,
        *,
        remember: bool = False,
        needs_inputs: bool = False,
        prune: bool = False,
    ) -> "Survey":
        """Unless it `needs_inputs`, a run that is away from all of them goes by its outputs."""
        here = (os.path.exists(member.path) for member in plan.members())
        job = replace(Job.of(out, plan), inputs_here=needs_inputs or any(here) or not plan.shards)
        look = partial(examine, checksums=checksums, remember=remember)
        states = [look(job, shard) for shard in (plan.shards if shards is None else shards)]
        if vanished := frozenset(path for s in states for path in s.inputs.vanished_sides):
            # Side files count as deleted by the rule that holds for inputs.
            videos = sum(s.read.videos.total() if s.read else len(s.shard.members) for s in states)
            is_lived_in = all(map(names_in, {Path(path).parent for path in vanished}))
            if prune or (is_lived_in and not looks_purged(len(vanished), videos)):
                job = replace(job, deleted_sides=vanished)
                states = [look(job, s.shard) if s.inputs.vanished_sides else s for s in states]
        if unseen := next((state.inputs.unseen for state in states if state.inputs.unseen), ""):
            log.warning("warning: changes to a side file cannot be seen: %s", unseen)
        return cls(job, plan, states, len(states) < len(plan.shards))

    @property
    def is_current(self) -> bool:
        """Every input is accounted for, though some may have failed or be out of reach by now."""
        is_fed = set(self.gaps.values()) <= {UPSTREAM_FAILED}
        return is_fed and all(state.receipt for state in self.states)

    @property
    def whole(self) -> bool:
        return self.is_current and not (self.failures or self.gaps or self.missing)

    @cached_property
    def upstreams(self) -> list["Survey"]:
        return list(survey_upstreams(self.plan.stage, (m.path for m in self.plan.members())))

    @cached_property
    def gaps(self) -> dict[str, str]:
        """The places that may have had other inputs than were found, then or now, and why."""
        return {} if self.is_partial else self.plan.gaps | upstream_gaps(self.upstreams)

    @cached_property
    def missing(self) -> list[Finding]:
        return list(dict.fromkeys(each for state in self.states for each in state.inputs.missing))

    def unfinished(self) -> list[Shard]:
        return [state.shard for state in self.states if state.to_do]

    def totals(self) -> list[Totals]:
        return [state.receipt for state in self.states if state.receipt]

    def receipts(self, damaged: bool = False) -> Iterator[tuple[list[PlannedInput], Receipt]]:
        """Read again one at a time, each after its inputs. With `damaged`, whatever the outputs."""
        for shard in (s.shard for s in self.states if (s.read if damaged else s.receipt)):
            receipt, members = ShardFiles(self.job.out, shard.index).last_receipt(), shard.members
            if receipt and receipt.covers(members):
                yield members, receipt

    def results(self, damaged: bool = False) -> Iterator[tuple[PlannedInput, InputResult]]:
        for members, receipt in self.receipts(damaged):
            yield from zip(members, receipt.inputs, strict=True)

    def outputs(self) -> list[Output]:
        return [output for _, receipt in self.receipts() for output in receipt.outputs]

    @cached_property
    def failures(self) -> list[Failure]:
        """Includes video ids that two shards met inside their files, which neither could know."""
        read = [state.read for state in self.states if state.read]
        failures = [failure for totals in read for failure in totals.failures]
        hashes = np.concatenate([np.zeros(0, np.int64), *(each.video_hashes for each in read)])
        owners: dict[str, str] = {}
        for member, result in self.results(True) if len(np.unique(hashes)) < len(hashes) else ():
            for name in result.named("done", "empty"):
                if (other := owners.setdefault(id_key(name), member.path)) != member.path:
                    error = f"the video id {name!r} is also in {other}. Rename one"
                    failures.append(Failure(member, name, error, kept=(name,)))
        return failures

    def inputs(self) -> dict[str, int]:
        """`total` is done + empty + failed + pending. Unverified inputs are among the failed."""
        failed = {failure.member.id for failure in self.failures}
        counts, split = Counter[str](), defaultdict[str, set[str]](set)
        for state in self.states:
            for place, member in enumerate(state.shard.members):
                outcome = "failed" if member.id in failed else "pending"
                if state.receipt and member.id not in failed:
                    outcome = "done" if state.receipt.has_records[place] else "empty"
                if member.portion:
                    split[member.id].add(outcome)
                else:
                    counts[outcome] += 1
        counts.update(min(outcomes, key=_OUTCOMES.index) for outcomes in split.values())
        listed = {name: counts[name] for name in ("done", "empty", "failed", "pending")}
        blocked = {failure.member.id for failure in self.failures if failure.is_blocked}
        return {"total": counts.total(), **listed, "unverified": len(blocked)}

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
        for totals in self.totals():
            counts.update(totals.counts)
        return counts

    @cached_property
    def errors(self) -> ErrorMeter:
        return ErrorMeter(msgspec.json.decode(t.quality, type=Quality) for t in self.totals())


def find_upstream(stage: Stage, folder: Path) -> tuple[Path, Plan] | None:
    """The run that wrote the inputs in this folder, if one did."""
    if stage.reads != "tracks" and (out := run_holding(folder)):
        with suppress(PosetokError, OSError):
            if (plan := load_plan(out)).stage.writes == stage.reads:
                return Path(os.path.realpath(out)), plan
    return None


def survey_upstreams(stage: Stage, paths: Iterable[str]) -> Iterator[Survey]:
    """Of each run that wrote some of these inputs."""
    folders = () if stage.reads == "tracks" else dict.fromkeys(map(os.path.dirname, paths))
    for out in dict.fromkeys(run_holding(Path(folder)) for folder in folders):
        if out and (found := find_upstream(stage, out)):
            yield Survey.take(*found)


def upstream_gaps(upstreams: Iterable[Survey]) -> dict[str, str]:
    return {
        str(survey.job.out): UPSTREAM_FAILED if survey.is_current else UPSTREAM_UNFINISHED
        for survey in upstreams
        if survey.failures or survey.gaps or not survey.is_current
    }
