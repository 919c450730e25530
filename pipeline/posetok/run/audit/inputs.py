"""How a shard's inputs and side files compare with those that its receipt was made from."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from posetok.readers.read import reads_differently
from posetok.readers.side_fingerprint import SideChange, side_change
from posetok.run.audit.findings import CORRECTED, Finding
from posetok.run.job import Job
from posetok.run.state.fingerprints import Memo
from posetok.run.state.plan import PlannedInput
from posetok.run.state.receipts import InputResult, Receipt
from posetok.store.atomic import despite_stale


@dataclass
class InputReview:
    changed: list[Finding] = field(default_factory=list)
    missing: list[Finding] = field(default_factory=list)  # out of reach, so nothing is known
    vanished_sides: set[str] = field(
        default_factory=set
    )  # those of the missing that may be deleted
    unseen: str = ""  # why the fps table or a whole folder of side files cannot be read
    uncompared_bytes: int = 0  # of inputs whose reader was corrected after they were read

    @classmethod
    def of(
        cls, job: Job, members: list[PlannedInput], receipt: Receipt, memo: Memo, only_missing: bool
    ) -> "InputReview":
        review, results = cls(), {result.id: result for result in receipt.inputs}
        pairs = [(member, results[member.id]) for member in members if member.id in results]
        has_sides = bool(job.side_paths)
        for member, result in pairs:
            if result.outcome == "unverified":
                review._look_for_unverified(job, result)
            same = job.inputs_here and review._is_same_file(member, result, memo)
            if same and (has_sides or any(result.videos.values())):
                review._compare_sides(job, member, result, memo)
        if only_missing:
            review.changed = []
        elif job.inputs_here and not (review.changed or review.missing or review.unseen):
            for member, result in pairs:
                if result.fingerprint and result.reader < job.stage.reader_version(member.path):
                    review._compare_readers(job, member, result, memo)
        return review

    def _look_for_unverified(self, job: Job, result: InputResult) -> None:
        kept = {video + job.suffix for video in result.videos} & job.foreign
        if not kept or not all((job.out / name).exists() for name in kept):
            self.changed.append(Finding("missing", f"{job.out}/{result.id}{job.suffix}"))

    def _is_same_file(self, member: PlannedInput, result: InputResult, memo: Memo) -> bool:
        if (stored := result.fingerprint) is None:
            return False
        try:
            if despite_stale(lambda: stored.matches(member.path, member.portion, memo.checksum)):
                return True
            self.changed.append(Finding("changed_input", member.path))
        except OSError as error:
            gone = isinstance(error, FileNotFoundError)
            self._miss(
                member.path, "it is gone" if gone else f"it cannot be read: {error.strerror}"
            )
        return False

    def _compare_sides(
        self, job: Job, member: PlannedInput, result: InputResult, memo: Memo
    ) -> None:
        if job.stage.reads != "tracks":
            return
        changes = [
            side_change(stored, name, job.config.source, memo.checksum, result.warnings)
            for name, stored in result.videos.items()
        ]
        details = [self._take_side_change(job, change) for change in changes if change]
        if detail := next(filter(None, details), None):
            self.changed.append(Finding("changed_input", member.path, detail))

    def _take_side_change(self, job: Job, change: SideChange) -> str | None:
        """Returns what has changed, unless something is only out of reach."""
        if change.kind == "changed" or change.path in job.deleted_sides:
            return change.detail
        if change.path in job.side_paths and not os.access(f"{change.path}/", os.X_OK):
            self.unseen = change.detail
            return None
        self._miss(change.path, change.detail)
        if change.kind == "missing":
            self.vanished_sides.add(change.path)
        return None

    def _compare_readers(
        self, job: Job, member: PlannedInput, result: InputResult, memo: Memo
    ) -> None:
        def compare() -> str:
            path, source = Path(member.path), job.config.source
            return CORRECTED if reads_differently(path, member.id, source, result.reader) else ""

        question = f"readers {result.reader}-{job.stage.reader_version(member.path)} {job.recipe}"
        try:
            if job.compares_readers:
                verdict: str | None = memo.answer(question, member.path, compare)
            else:
                verdict = memo.recall(question, member.path)
        except OSError as error:
            self._miss(member.path, f"it cannot be read: {error.strerror}")
            return
        if verdict is None:
            self.uncompared_bytes += member.size + 1
        elif verdict:
            self.changed.append(Finding("changed_input", member.path, verdict))

    def _miss(self, path: str, cause: str) -> None:
        kept = "the records are kept until it is restored, or --prune is given"
        self.missing.append(Finding("changed_input", path, f"{cause}; {kept}"))
