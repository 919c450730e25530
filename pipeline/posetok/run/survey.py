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
from posetok.run.quality import ErrorMeter
from posetok.run.stages import Stage
from posetok.run.state import (
    Memo,
    last_receipt,
    load_plan,
    names_in,
    read_receipt,
    receipt_path,
    run_holding,
)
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


@dataclass(frozen=True)
class Totals:
    """What is kept of a receipt once it is examined: little, as there may be a million inputs."""

    has_records: bytes  # for each input
    failures: list[Failure]
    warnings: list[tuple[str, str]]  # with the input's path
    videos: Counter[str]  # by outcome
    video_hashes: NDArray[np.int64]
    output_files: int
    output_bytes: int
    counts: dict[str, int]
    sources: dict[str, dict[str, int]]
    quality: msgspec.Raw

    @classmethod
    def of(cls, out: Path, receipt: Receipt, members: list[PlannedInput]) -> "Totals":
        results, task_log = receipt.inputs, receipt.log and str(out / receipt.log)
        pairs = list(zip(members, results, strict=True))
        failures = []
        for member, result in pairs:
            for video, error in result.errors.items():
                kept = tuple(name for name in result.named("kept") if video in ("", name))
                failures.append(Failure(member, video, error, task_log, kept))
        names = (name for result in results for name in result.named("done", "empty"))
        return cls(
            bytes(bool(result.named("done")) for result in results),
            failures,
            [(member.path, warning) for member, result in pairs for warning in result.warnings],
            Counter(video.outcome for result in results for video in result.videos.values()),
            np.fromiter((hash(id_key(name)) for name in names), np.int64),
            len(receipt.outputs),
            sum(output.size for output in receipt.outputs),
            receipt.counts,
            receipt.sources,
            receipt.quality.copy(),
        )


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


def examine(
    job: Job, shard: Shard, *, checksums: bool = False, remember: bool = False
) -> ShardState:
    """Without `checksums`, only outputs whose modification time has changed are read.

    To `remember` is to store what had to be read, which is all that this ever writes.
    """
    members, path, faults = shard.members, receipt_path(job.out, shard.index), []
    uncommitted = partial(Finding, "uncommitted", f"shard {shard.index}")
    if (receipt := read_receipt(path)) is None:
        if path.exists() and not read_receipt(path):
            return ShardState(shard, faults=[Finding("damaged_state", str(path))])
        receipt = last_receipt(job.out, shard.index)
        faults = [uncommitted(f"no receipt for its {len(members)} inputs")]
    elif receipt.recipe != job.recipe or not receipt.covers(members):
        faults = [uncommitted("its inputs or settings changed after its commit")]
    if receipt is None or receipt.recipe != job.recipe:
        return ShardState(shard, faults=faults)

    # Even a receipt that no longer counts tells which inputs have records to lose.
    memo, review = Memo(job.out, shard.index), Review()
    if receipt.format < STATE_FORMAT:
        migrate.with_todays_needs(receipt, job, members, memo.answer)
    results = {result.id: result for result in receipt.inputs}
    for member in members:
        if member.id in results:
            review.add(job, member, results[member.id], memo.checksum)
    if faults:
        review.changed = []
    totals = None if faults or review.changed else Totals.of(job.out, receipt, members)
    for output in () if faults else receipt.outputs:
        look = partial(_damage, f"{job.out}/{output.name}", output, checksums, memo.checksum)
        if damage := despite_stale(look):
            faults.append(damage)
    if remember:
        memo.save()
    return ShardState(shard, review, faults, totals)


def still_true(job: Job, shard: Shard) -> dict[str, InputResult]:
    """The last results of the inputs that have not changed, and whose JSONL files are intact."""
    receipt, members = last_receipt(job.out, shard.index), shard.members
    if receipt is None or receipt.recipe != job.recipe:
        return {}
    memo, standing = Memo(job.out, shard.index), {}
    if receipt.format < STATE_FORMAT:
        migrate.with_todays_needs(receipt, job, members, memo.answer)
    results = {(result.id, result.rows): result for result in receipt.inputs if not result.errors}
    intact = {
        output.name
        for output in receipt.outputs
        if not _damage(f"{job.out}/{output.name}", output, True, memo.checksum)
    }
    for member in members:
        if result := results.get((member.id, member.rows)):
            review = Review()
            review.add(job, member, result, memo.checksum)
            if (
                review == Review()
                and {name + job.suffix for name in result.named("done")} <= intact
            ):
                standing[member.id] = result
    return standing


def _damage(
    path: str, output: Output, afresh: bool, remembered: Callable[[str], str]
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


class RunTrack(NamedTuple):
    name: str  # the `video_id` of its records
    video: str  # what it shares with the other people of its video, and other copies of its take
    source: str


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
        if any(state.inputs.vanished_sides for state in states):
            everything = states if shards is None else [look(job, s) for s in plan.shards]
            job = replace(job, deleted_sides=_deleted_sides(everything, prune))
            states = [look(job, s.shard) if s.inputs.vanished_sides else s for s in states]
        if unseen := next((state.inputs.unseen for state in states if state.inputs.unseen), ""):
            log.warning("warning: changes to a side file cannot be seen: %s", unseen)
        return cls(job, plan, states, len(states) < len(plan.shards))

    def again(self) -> "Survey":
        survey = Survey.take(self.job.out, self.plan, [state.shard for state in self.states])
        return replace(survey, is_partial=self.is_partial)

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

    def receipts(self) -> Iterator[tuple[list[PlannedInput], Receipt]]:
        """Those that hold, read again one at a time, each after its shard's inputs."""
        return self._receipts(state for state in self.states if state.receipt)

    def _receipts(
        self, states: Iterable[ShardState]
    ) -> Iterator[tuple[list[PlannedInput], Receipt]]:
        for state in states:
            receipt, members = last_receipt(self.job.out, state.shard.index), state.shard.members
            if receipt and receipt.covers(members):
                yield members, receipt

    def results(self) -> Iterator[tuple[PlannedInput, InputResult]]:
        for members, receipt in self.receipts():
            yield from zip(members, receipt.inputs, strict=True)

    def outputs(self) -> list[Output]:
        return [output for _, receipt in self.receipts() for output in receipt.outputs]

    @cached_property
    def failures(self) -> list[Failure]:
        """Includes video ids that two shards met inside their files, which neither could know."""
        read = [state.read for state in self.states if state.read]
        failures = [failure for totals in read for failure in totals.failures]
        hashes = np.sort(np.concatenate([np.zeros(0, np.int64), *(t.video_hashes for t in read)]))
        repeated, owners = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()), dict[str, str]()
        for members, receipt in self._receipts(s for s in self.states if s.read and repeated):
            for member, result in zip(members, receipt.inputs, strict=True):
                for name in (
                    n for n in result.named("done", "empty") if hash(id_key(n)) in repeated
                ):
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

    def videos(self) -> dict[str, int]:
        """Differs from `inputs` when a file holds many videos."""
        counts = sum((totals.videos for totals in self.totals()), Counter[str]())
        counts["failed"] += counts["kept"]
        rare = {name: counts[name] for name in ("failed", "excluded") if counts[name]}
        return {"done": counts["done"], "empty": counts["empty"], **rare}

    def input_of(self, video_id: str) -> PlannedInput:
        return next(member for member, result in self.results() if video_id in result.videos)

    def tracks(self, member: PlannedInput, result: InputResult) -> Iterator[RunTrack]:
        """Those of an input that were read, with or without records to show for it."""
        for track, video in zip(result.tracks(), result.videos.values(), strict=True):
            if video.outcome in ("done", "empty"):
                take = self.plan.people.get(track.name) or take_of(track.video, member.path)
                source = video.source or source_name(self.job, member)
                yield RunTrack(track.name, take, source)

    @cached_property
    def people(self) -> dict[str, str]:
        """The video of each track whose name is not its video's."""
        tracks = (track for pair in self.results() for track in self.tracks(*pair))
        return {track.name: track.video for track in tracks if track.name != track.video}

    @cached_property
    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for totals in self.totals():
            counts.update(totals.counts)
        return counts

    @cached_property
    def sources(self) -> dict[str, Counter[str]]:
        """The main counts of each source."""
        sources = defaultdict[str, Counter[str]](Counter)
        for totals in self.totals():
            for name, counts in totals.sources.items():
                sources[name].update(counts)
        return dict(sorted(sources.items()))

    @cached_property
    def errors(self) -> ErrorMeter:
        return ErrorMeter(totals.quality for totals in self.totals())


def source_name(job: Job, member: PlannedInput) -> str:
    """Its [[sources]] table's name or pattern, else its preset, else its kind of file."""
    if job.stage.reads != "tracks":
        return job.stage.reads
    return job.source_of(member).name or os.path.splitext(member.path)[1][1:].lower()


def _deleted_sides(states: list[ShardState], prune: bool) -> frozenset[str]:
    """The vanished side files that count as deleted, by the rule that holds for inputs."""
    vanished = frozenset(path for state in states for path in state.inputs.vanished_sides)
    if prune:
        return vanished
    videos = sum(s.read.videos.total() if s.read else len(s.shard.members) for s in states)
    if looks_purged(len(vanished), videos):
        return frozenset()
    lived_in = {
        folder
        for folder in {os.path.dirname(path) for path in vanished}
        if any(not name.startswith(".") for name in names_in(Path(folder)))
    }
    return frozenset(path for path in vanished if os.path.dirname(path) in lived_in)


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
