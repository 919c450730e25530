"""Holds receipts against the plan and the disk, to tell what is whole."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from posetok.errors import PosetokError
from posetok.run.job import Job
from posetok.run.state.files import DamagedStateError, file_checksum, read_sealed
from posetok.run.state.plan import Member, Plan, Shard, load_plan
from posetok.run.state.quality import ErrorMeter
from posetok.run.state.receipts import InputResult, Output, Receipt, receipt_path

log = logging.getLogger(__name__)

INPUTS_AWAY = "none of the run's inputs is here, so changes to them cannot be seen"


@dataclass(frozen=True)
class Finding:
    kind: str
    subject: str  # a path, or a shard
    detail: str = ""


@dataclass(frozen=True)
class ShardState:
    shard: Shard
    receipt: Receipt | None = None  # None unless it describes the inputs and outputs as they are
    findings: list[Finding] = field(default_factory=list)  # why there is none
    damaged_receipt: Receipt | None = None  # true of the inputs, but not of the outputs

    @property
    def whole(self) -> bool:
        return bool(self.receipt and all(r.outcome != "failed" for r in self.receipt.inputs))


@dataclass(frozen=True)
class Failure:
    member: Member
    error: str
    log: str


def examine(job: Job, shard: Shard, *, checksums: bool = False) -> ShardState:
    """Without `checksums`, only outputs whose modification time has changed are read."""
    name, path = f"shard {shard.index}", receipt_path(job.out, shard.index)
    try:
        receipt = read_sealed(path, Receipt)
    except FileNotFoundError:
        detail = f"no receipt for its {len(shard.members)} inputs"
        return ShardState(shard, None, [Finding("uncommitted", name, detail)])
    except DamagedStateError:
        return ShardState(shard, None, [Finding("damaged_state", str(path))])
    same_members = [result.id for result in receipt.inputs] == [m.id for m in shard.members]
    if receipt.recipe != job.recipe or not same_members:
        detail = "its inputs or settings changed after its commit"
        return ShardState(shard, None, [Finding("uncommitted", name, detail)])

    findings = [
        finding
        for member, result in zip(shard.members, receipt.inputs, strict=True)
        if (finding := _input_finding(job, member, result))
    ]
    damage = [
        finding
        for output in receipt.outputs
        if (finding := _damage(f"{job.out}/{output.name}", output, checksums))
    ]
    if findings or damage:
        return ShardState(shard, None, findings + damage, None if findings else receipt)
    return ShardState(shard, receipt)


def _input_finding(job: Job, member: Member, result: InputResult) -> Finding | None:
    if result.outcome == "unverified":
        kept = {video + job.suffix for video in result.videos} & job.foreign
        if not kept or not all((job.out / name).exists() for name in kept):
            return Finding("missing", f"{job.out}/{member.id}{job.suffix}")
    if result.fingerprint is None or not job.inputs_here:
        return None
    if not result.fingerprint.matches(member.path):
        detail = "" if os.path.exists(member.path) else "it is gone"
        return Finding("changed_input", member.path, detail)
    if any(job.side_fingerprint(video) != side for video, side in result.videos.items()):
        return Finding("changed_input", member.path, "its frame rate or presence file changed")
    return None


def _damage(path: str, output: Output, checksums: bool) -> Finding | None:
    try:
        stat = os.stat(path)
        if stat.st_size != output.size:
            shorter = "truncated" if stat.st_size else "zero_byte"
            kind = shorter if stat.st_size < output.size else "altered"
            return Finding(kind, path, f"{stat.st_size:,} bytes, not {output.size:,}")
        suspect = checksums or stat.st_mtime_ns != output.mtime_ns
        if suspect and file_checksum(path) != output.checksum:
            return Finding("altered", path, "its checksum differs")
    except (FileNotFoundError, NotADirectoryError):
        return Finding("missing", path)
    return None


@dataclass(frozen=True)
class Survey:
    job: Job
    plan: Plan
    states: list[ShardState]

    @classmethod
    def take(
        cls, out: Path, plan: Plan, shards: Iterable[Shard] | None = None, checksums: bool = False
    ) -> "Survey":
        job = Job.of(out, plan)
        here = (os.path.exists(member.path) for member in plan.members())
        job = replace(job, inputs_here=any(here) or not plan.shards)
        chosen = plan.shards if shards is None else shards
        return cls(job, plan, [examine(job, shard, checksums=checksums) for shard in chosen])

    @property
    def whole(self) -> bool:
        return not self.failures and all(state.receipt for state in self.states)

    def unfinished(self) -> list[Shard]:
        return [state.shard for state in self.states if not state.whole]

    def receipts(self) -> list[Receipt]:
        return [state.receipt for state in self.states if state.receipt]

    def results(self) -> Iterator[tuple[Member, InputResult, Receipt]]:
        for state in self.states:
            if receipt := state.receipt:
                for member, result in zip(state.shard.members, receipt.inputs, strict=True):
                    yield member, result, receipt

    @cached_property
    def failures(self) -> list[Failure]:
        """Includes video ids that two shards met inside their files, which neither could know."""
        failures, owners = [], dict[str, Member]()
        for state in self.states:
            if not (receipt := state.receipt or state.damaged_receipt):
                continue
            task_log = receipt.log and str(self.job.out / receipt.log)
            for member, result in zip(state.shard.members, receipt.inputs, strict=True):
                error = result.error
                for video in result.videos:
                    if (owner := owners.setdefault(video, member)) is not member:
                        error = f"the video id {video!r} is also in {owner.path}. Rename one"
                if error:
                    failures.append(Failure(member, error, task_log))
        return failures

    def inputs(self) -> dict[str, int]:
        """`total` is done + empty + failed + pending. Unverified inputs are among the done."""
        failed = {failure.member.id for failure in self.failures}
        outcomes = Counter(r.outcome for _, r, _ in self.results() if r.id not in failed)
        total = sum(len(state.shard.members) for state in self.states)
        return {
            "total": total,
            "done": outcomes["done"] + outcomes["unverified"],
            "empty": outcomes["empty"],
            "failed": len(failed),
            "pending": total - len(failed) - outcomes.total(),
            "unverified": outcomes["unverified"],
        }

    def videos(self) -> dict[str, int]:
        """Differs from `inputs` when a file holds many videos."""
        total = sum(len(result.videos) for _, result, _ in self.results())
        empty = sum(result.empty_videos for _, result, _ in self.results())
        return {"done": total - empty, "empty": empty}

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
        return [output for receipt in self.receipts() for output in receipt.outputs]

    def output_paths(self) -> list[Path]:
        return [self.job.out / output.name for output in self.outputs()]


def finished_run(out: Path) -> Survey:
    """The run in `out`, if every input is accounted for and every output has its checksum."""
    survey = Survey.take(out, load_plan(out), checksums=True)
    inputs = survey.inputs()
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
