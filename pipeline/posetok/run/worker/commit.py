"""The one way that output gets into place. It may be cut short at any line."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from posetok.errors import PosetokError
from posetok.run.job import Job
from posetok.run.recipe import digest
from posetok.run.state.attempts import DRAFT, attempt_folders, discard_attempts
from posetok.run.state.files import DamagedStateError, file_checksum, read_sealed, seal
from posetok.run.state.plan import Shard, load_plan, newest_generation
from posetok.run.state.receipts import (
    Output,
    Receipt,
    claimed_outputs,
    receipt_path,
    remove_outputs,
    shards_with_state,
    withdraw,
    withdrawn_path,
)
from posetok.run.worker.sinks import Staged
from posetok.store.atomic import sync
from posetok.store.blocks import part_name

_SYNC_THREADS = 16


def commit(job: Job, shard: Shard, attempt: Path, staged: Staged, receipt: Receipt) -> None:
    out = job.out
    # The draft is on disk before any rename, so the next attempt can find whatever this one placed.
    (attempt / DRAFT).write_bytes(seal(receipt))
    _sync_all([*staged, str(attempt / DRAFT), str(attempt)])
    if not _still_wanted(job, shard, receipt):
        discard_attempts([attempt])
        raise PosetokError("its inputs or settings changed while it ran. Run the command again")

    if not _vouches_for_same(receipt_path(out, shard.index), receipt):
        withdraw(out, shard.index)
    names = {output.name for output in receipt.outputs}
    remove_outputs(out, _stale_outputs(job, shard, receipt))
    folders = {out} | {(out / name).parent for name in names if "/" in name}
    try:
        for folder in (*folders, receipt_path(out, shard.index).parent):
            folder.mkdir(parents=True, exist_ok=True)
        for temporary, output in staged.items():
            os.replace(temporary, f"{out}/{output.name}")
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise PosetokError(
            f"a file and a folder would both be {error.filename2 or error.filename}. "
            "Rename the video, or move what is in the way"
        ) from error
    for folder in folders:
        sync(folder)

    os.replace(attempt / DRAFT, receipt_path(out, shard.index))
    sync(receipt_path(out, shard.index).parent)
    withdrawn_path(out, shard.index).unlink(missing_ok=True)
    discard_attempts(attempt_folders(out, shard.index))


def spare_unchanged(out: Path, staged: Staged) -> list[Output]:
    """All of the outputs. Those that are in place already are taken out of `staged`."""
    outputs = []
    for temporary, output in list(staged.items()):
        with suppress(OSError):
            if file_checksum(out / output.name) == output.checksum:
                output = replace(output, mtime_ns=(out / output.name).stat().st_mtime_ns)
                del staged[temporary]
        outputs.append(output)
    return outputs


def _sync_all(paths: list[str]) -> None:
    """From several threads, since a file system serves simultaneous flushes together."""
    shares = [paths[first::_SYNC_THREADS] for first in range(min(_SYNC_THREADS, len(paths)))]
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(lambda share: list(map(sync, share)), shares))


def _stale_outputs(job: Job, shard: Shard, receipt: Receipt) -> set[str]:
    stale = claimed_outputs(job.out, shard.index)
    if job.config.output.format == "jsonl":
        # A video with no record has no file, even if --overwrite found one that has no receipt.
        stale |= {video + job.suffix for result in receipt.inputs for video in result.videos}
    stale -= {output.name for output in receipt.outputs} | job.foreign
    stale = {name for name in stale if os.path.isfile(job.out / name)}
    if stale - {part_name(shard.index), *(member.id + job.suffix for member in shard.members)}:
        # A video may have moved from one file of many videos to another shard's.
        for other in shards_with_state(job.out) - {shard.index}:
            stale -= claimed_outputs(job.out, other)
    return stale


def _still_wanted(job: Job, shard: Shard, receipt: Receipt) -> bool:
    """An attempt on a lost node can wake up after the user has moved on."""
    if newest_generation(job.out) != job.generation:
        plan = load_plan(job.out)
        if digest(plan.recipe) != job.recipe or shard not in plan.shards[shard.index :][:1]:
            return False
    with suppress(OSError):
        return all(
            result.fingerprint is None or result.fingerprint.matches(member.path, member.portion)
            for member, result in zip(shard.members, receipt.inputs, strict=True)
        )
    return False


def _vouches_for_same(path: Path, receipt: Receipt) -> bool:
    """If so, an overlapping attempt leaves the shard complete all through its own commit."""
    with suppress(FileNotFoundError, DamagedStateError):
        old, new = read_sealed(path, Receipt).outputs, receipt.outputs
        return [(o.name, o.checksum) for o in old] == [(o.name, o.checksum) for o in new]
    return False
