"""Holds one shard's receipt against the plan, its inputs and its outputs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from posetok.run.audit.findings import Finding
from posetok.run.audit.inputs import InputReview
from posetok.run.audit.receipt_summary import ReceiptSummary
from posetok.run.job import Job
from posetok.run.state.files import DamagedStateError, file_checksum, read_sealed
from posetok.run.state.fingerprints import Memo
from posetok.run.state.plan import Shard
from posetok.run.state.receipts import Output, Receipt, receipt_path, withdrawn_receipt
from posetok.store.atomic import despite_stale


@dataclass(frozen=True)
class ShardState:
    shard: Shard
    inputs: InputReview = field(default_factory=InputReview)
    faults: list[Finding] = field(default_factory=list)  # of the receipt or the outputs
    receipt: ReceiptSummary | None = None  # None unless nothing is known to have changed
    damaged_receipt: ReceiptSummary | None = None  # true of the inputs, but not of the outputs

    @property
    def findings(self) -> list[Finding]:
        return self.inputs.changed + self.inputs.missing + self.faults

    @property
    def whole(self) -> bool:
        return bool(self.receipt and not self.receipt.failed and not self.inputs.missing)

    @property
    def held(self) -> bool:
        """Redoing it would lose records, since not all that they were made from is at hand."""
        return bool(self.inputs.missing or self.inputs.unseen)

    @property
    def to_do(self) -> bool:
        return not self.held and (not self.whole or bool(self.inputs.uncompared_bytes))


def examine(
    job: Job, shard: Shard, *, checksums: bool = False, remember: bool = False
) -> ShardState:
    """Without `checksums`, only outputs whose modification time has changed are read.

    To `remember` is to store what had to be read, which is all that this ever writes.
    """
    members, path = shard.members, receipt_path(job.out, shard.index)
    uncommitted = partial(Finding, "uncommitted", f"shard {shard.index}")
    receipt: Receipt | None
    try:
        receipt, faults = read_sealed(path, Receipt), []
    except FileNotFoundError:
        receipt = withdrawn_receipt(job.out, shard.index)
        faults = [uncommitted(f"no receipt for its {len(members)} inputs")]
    except DamagedStateError:
        receipt, faults = None, [Finding("damaged_state", str(path))]
    if receipt and not faults and not (receipt.recipe == job.recipe and receipt.covers(members)):
        faults = [uncommitted("its inputs or settings changed after its commit")]
    if receipt is None or receipt.recipe != job.recipe:
        return ShardState(shard, faults=faults)

    # Even a receipt that no longer counts tells which inputs have records to lose.
    memo = Memo(job.out, shard.index)
    inputs = InputReview.of(job, members, receipt, memo, only_missing=bool(faults))
    summary = None if faults or inputs.changed else ReceiptSummary.of(receipt, members)
    for output in () if faults else receipt.outputs:
        look = partial(_damage, f"{job.out}/{output.name}", output, checksums, memo.checksum)
        if damage := despite_stale(look):
            faults.append(damage)
    if remember:
        memo.save()
    if faults:
        return ShardState(shard, inputs, faults, damaged_receipt=summary)
    return ShardState(shard, inputs, receipt=summary)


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
