"""The state of all of a run's shards, and what follows from it."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path

from posetok.errors import PosetokError
from posetok.run.audit.findings import INPUTS_AWAY, Finding
from posetok.run.audit.receipt_summary import ReceiptSummary
from posetok.run.audit.shard_state import ShardState, examine
from posetok.run.job import Job
from posetok.run.state.files import names_in
from posetok.run.state.plan import Plan, PlannedInput, Shard, id_key, load_plan, looks_purged
from posetok.run.state.quality import ErrorMeter
from posetok.run.state.receipts import Output

log = logging.getLogger(__name__)

# To try a corrected reader on more input than this is left to the workers.
_COMPARED_HERE_BYTES = 2**29
# An input that is split among shards has the first of its portions' outcomes.
_OUTCOMES = ("failed", "pending", "unverified", "done", "empty")


@dataclass(frozen=True)
class Failure:
    member: PlannedInput
    error: str
    log: str


@dataclass(frozen=True)
class Survey:
    job: Job
    plan: Plan
    states: list[ShardState]

    @classmethod
    def take(
        cls,
        out: Path,
        plan: Plan,
        shards: Iterable[Shard] | None = None,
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

        # Two things can be decided only when all of the shards have been seen.
        if any(state.inputs.vanished_sides for state in states):
            everything = states if shards is None else [look(job, s) for s in plan.shards]
            job = replace(job, deleted_sides=_deleted_sides(everything, prune))
        if 0 < sum(state.inputs.uncompared_bytes for state in states) <= _COMPARED_HERE_BYTES:
            job = replace(job, compares_readers=True)
        states = [
            look(job, state.shard)
            if state.inputs.vanished_sides
            or (state.inputs.uncompared_bytes and job.compares_readers)
            else state
            for state in states
        ]
        if unseen := next((state.inputs.unseen for state in states if state.inputs.unseen), ""):
            log.warning("warning: changes to a side file cannot be seen: %s", unseen)
        if not needs_inputs and any(state.inputs.uncompared_bytes for state in states):
            log.warning(
                "warning: a reader was corrected after this run read its inputs. "
                "`posetok retry %s` finds and redoes those that it reads differently",
                out,
            )
        return cls(job, plan, states)

    @property
    def finished(self) -> bool:
        """Every input is accounted for, though some may be out of reach by now."""
        return not (self.failures or self.gaps) and all(state.receipt for state in self.states)

    @property
    def whole(self) -> bool:
        return self.finished and not self.missing

    @property
    def gaps(self) -> dict[str, str]:
        """They are the run's, so a task that has only a share of it does not answer for them."""
        return self.plan.gaps if len(self.states) == len(self.plan.shards) else {}

    @cached_property
    def missing(self) -> list[Finding]:
        return list(dict.fromkeys(each for state in self.states for each in state.inputs.missing))

    def unfinished(self) -> list[Shard]:
        return [state.shard for state in self.states if state.to_do]

    def receipts(self) -> list[ReceiptSummary]:
        return [state.receipt for state in self.states if state.receipt]

    @cached_property
    def failures(self) -> list[Failure]:
        """Includes video ids that two shards met inside their files, which neither could know."""
        failures, owners = list[Failure](), dict[str, tuple[ShardState, int]]()
        for state in self.states:
            if not (receipt := state.receipt or state.damaged_receipt):
                continue
            errors = {member: result.error for member, result in receipt.failed}
            for position, videos in enumerate(receipt.video_ids()):
                own = state, position
                for video in videos:
                    if (owner := owners.setdefault(id_key(video), own)) is not own:
                        other = owner[0].shard.members[owner[1]].path
                        member = state.shard.members[position]
                        errors[member] = f"the video id {video!r} is also in {other}. Rename one"
            task_log = receipt.log and str(self.job.out / receipt.log)
            failures += (Failure(member, error, task_log) for member, error in errors.items())
        return failures

    def inputs(self) -> dict[str, int]:
        """`total` is done + empty + failed + pending. Unverified inputs are among the done."""
        failed = {failure.member.id for failure in self.failures}
        counts, split = Counter[str](), defaultdict[str, set[str]](set)
        for state in self.states:
            outcomes = state.receipt.outcomes if state.receipt else repeat("pending")
            for member, outcome in zip(state.shard.members, outcomes, strict=False):
                outcome = "failed" if member.id in failed else outcome
                if member.portion:
                    split[member.id].add(outcome)
                else:
                    counts[outcome] += 1
        counts.update(min(outcomes, key=_OUTCOMES.index) for outcomes in split.values())
        listed = {name: counts[name] for name in ("empty", "failed", "pending", "unverified")}
        return {"total": counts.total(), "done": counts["done"] + counts["unverified"], **listed}

    def input_of(self, video_id: str) -> PlannedInput:
        return next(
            state.shard.members[position]
            for state in self.states
            for position, videos in enumerate(state.receipt.video_ids() if state.receipt else ())
            if video_id in videos
        )

    def videos(self) -> dict[str, int]:
        """Differs from `inputs` when a file holds many videos."""
        empty = sum(receipt.empty_videos for receipt in self.receipts())
        return {"done": sum(receipt.videos for receipt in self.receipts()) - empty, "empty": empty}

    @cached_property
    def people(self) -> dict[str, str]:
        """The video of each track that is one of several people or samples in it."""
        own = (pair for receipt in self.receipts() for pair in receipt.people.items())
        return self.plan.people | dict(own)

    @cached_property
    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for receipt in self.receipts():
            counts.update(receipt.counts)
        return counts

    @cached_property
    def errors(self) -> ErrorMeter:
        return ErrorMeter(receipt.quality for receipt in self.receipts())

    def outputs(self) -> list[Output]:
        return [output for receipt in self.receipts() for output in receipt.outputs()]

    def output_paths(self) -> list[Path]:
        return [self.job.out / output.name for output in self.outputs()]


def _deleted_sides(states: list[ShardState], prune: bool) -> frozenset[str]:
    """The vanished side files that count as deleted, by the rule that holds for inputs."""
    vanished = frozenset(path for state in states for path in state.inputs.vanished_sides)
    if prune:
        return vanished
    videos = sum(s.receipt.videos if s.receipt else len(s.shard.members) for s in states)
    if looks_purged(len(vanished), videos):
        return frozenset()
    lived_in = {
        folder
        for folder in {os.path.dirname(path) for path in vanished}
        if any(not name.startswith(".") for name in names_in(Path(folder)))
    }
    return frozenset(path for path in vanished if os.path.dirname(path) in lived_in)


def finished_run(out: Path) -> Survey:
    """The run in `out`, if every input is accounted for and every output has its checksum."""
    survey = Survey.take(out, load_plan(out), checksums=True, remember=True)
    inputs = survey.inputs()
    for path, reason in survey.gaps.items():
        raise PosetokError(f"the run in {out} may lack records: {path}: {reason}")
    for first in survey.missing:
        raise PosetokError(f"the run in {out} misses {first.subject}: {first.detail}")
    if not survey.whole:
        raise PosetokError(
            f"the run in {out} is unfinished or damaged ({inputs['pending']} inputs pending, "
            f"{inputs['failed']} failed). See `posetok check`, then run `posetok retry`"
        )
    if inputs["unverified"]:
        raise PosetokError(
            f"{inputs['unverified']} token files in {out} have no receipt. "
            "Run the original command with --overwrite"
        )
    if not survey.job.inputs_here:
        log.warning("warning: %s", INPUTS_AWAY)
    return survey
