"""The one way that output gets into place. It may be cut short at any line."""

import os
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from posetok.errors import DataError, PosetokError
from posetok.pose.track import Frames
from posetok.run import state
from posetok.run.plan import Job, Shard, digest
from posetok.run.receipt import IN_THE_WAY, Output, Receipt, is_same_file
from posetok.store.blocks import Block, part_name
from posetok.store.jsonl import block_lines
from posetok.store.output import file_checksum, sync

# By the name that each is to have: a temporary file, and its number of records.
Staged = dict[str, tuple[str, int]]
_SYNC_THREADS = 16


class JsonlSink:
    """Writes a temporary file for each video, in the attempt's folder."""

    def __init__(self, job: Job, shard: Shard, folder: Path) -> None:
        self._folder, self._out, self._suffix = folder, job.out, job.stage.suffix
        self._paths, self._records = dict[str, str](), Counter[str]()

    def write(self, block: Block) -> None:
        lines = block_lines(block, is_first=block.video_id not in self._paths)
        count = len(block.frame_ids if isinstance(block, Frames) else block.window_ids)
        self._append(block.video_id, lines, count)

    def keep(self, videos: Collection[str]) -> set[str]:
        """Carry over these videos' earlier records. Returns those that have any."""
        for video in videos:
            if os.path.isfile(path := f"{self._out}/{video}{self._suffix}"):
                with open(path, "rb") as file:
                    while chunk := file.read(2**20):
                        self._append(video, chunk, chunk.count(b"\n"))
        return self._paths.keys() & videos

    def _append(self, video: str, lines: bytes, count: int) -> None:
        path = self._paths.setdefault(video, f"{self._folder}/{len(self._paths)}.tmp")
        with open(path, "ab") as file:
            file.write(lines)
        self._records[video] += count

    def close(self) -> Staged:
        return {v + self._suffix: (self._paths[v], self._records[v]) for v in sorted(self._paths)}


class ParquetSink:
    """Writes one temporary file for the shard."""

    def __init__(self, job: Job, shard: Shard, folder: Path) -> None:
        from posetok.store.parquet import ParquetWriter

        self._path, self._target = folder / "part.tmp", job.out / part_name(shard.index)
        self._writer = ParquetWriter(self._path)
        self.write = self._writer.write

    def keep(self, videos: Collection[str]) -> set[str]:
        if videos and self._target.is_file():
            with suppress(DataError):  # A damaged part has nothing left to keep.
                return self._writer.copy(self._target, videos)
        return set()

    def close(self) -> Staged:
        self._writer.close()
        return {self._target.name: (str(self._path), rows)} if (rows := self._writer.rows) else {}


def commit(job: Job, shard: Shard, attempt: Path, staged: Staged, receipt: Receipt) -> None:
    """Gives the receipt its outputs, and puts both in place."""
    out, files, draft = job.out, state.ShardFiles(job.out, shard.index), attempt / state.DRAFT
    foreign, paths = job.foreign and job.foreign - files.claimed_outputs(), {}
    for name, (path, records) in staged.items():
        target, checksum = f"{out}/{name}", file_checksum(path)
        if name in foreign and not _is_start_of(target, path):
            video = name.removesuffix(job.stage.suffix)
            blocked = next(each.videos[video] for each in receipt.inputs if video in each.videos)
            blocked.outcome = "failed"
            blocked.error = f"{target} {IN_THE_WAY}. Delete it, or replace it with --overwrite"
            continue
        with suppress(OSError):  # A file that is right already is left as it is.
            is_as_long = os.path.getsize(target) == os.path.getsize(path)
            path = target if is_as_long and file_checksum(target) == checksum else path
        stat, paths[name] = os.stat(path), path
        receipt.outputs.append(Output(name, stat.st_size, stat.st_mtime_ns, checksum, records))
    # The draft is on disk before any rename, so the next attempt can find whatever this one placed.
    draft.write_bytes(state.seal(receipt))
    unflushed = [*paths.values(), draft, attempt]
    shares = [unflushed[first::_SYNC_THREADS] for first in range(_SYNC_THREADS)]
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:  # A file system serves flushes together.
        list(pool.map(lambda share: list(map(sync, share)), filter(None, shares)))
    if not _still_wanted(job, shard, receipt):
        state.discard_attempts([attempt])
        raise PosetokError("its inputs or settings changed while it ran. Run the command again")

    # An overlapping attempt with the same bytes leaves the shard complete all through its commit.
    old, checksums = files.last_receipt(), {o.name: o.checksum for o in receipt.outputs}
    if old is None or {output.name: output.checksum for output in old.outputs} != checksums:
        files.withdraw()
    state.remove_outputs(out, _stale_outputs(job, shard, receipt, files.claimed_outputs()))
    folders = {out} | {(out / name).parent for name in paths if "/" in name}
    for folder in (*folders, files.receipt.parent):
        folder.mkdir(parents=True, exist_ok=True)
    for name, path in paths.items():
        os.replace(path, f"{out}/{name}")  # Onto itself, this does nothing.
    for folder in folders:
        sync(folder)

    os.replace(draft, files.receipt)
    sync(files.receipt.parent)
    files.withdrawn.unlink(missing_ok=True)
    state.discard_attempts(files.attempts())


def _is_start_of(found: str, ours: str) -> bool:
    """A file from before the run is taken over only if it is what we wrote, or a cut copy."""
    if not os.path.isfile(found):
        return True
    return file_checksum(found) == file_checksum(ours, 0, os.path.getsize(found))


def _stale_outputs(job: Job, shard: Shard, receipt: Receipt, stale: set[str]) -> set[str]:
    if job.config.output.format == "jsonl":
        # A video with no record has no file, even if --overwrite found one that has no receipt.
        videos = (name for result in receipt.inputs for name in result.named("empty", "excluded"))
        stale |= {video + job.stage.suffix for video in videos} - job.foreign
    stale -= {output.name for output in receipt.outputs}
    stale = {name for name in stale if os.path.isfile(job.out / name)}
    if stale - {part_name(shard.index), *(m.id + job.stage.suffix for m in shard.members)}:
        # A video may have moved from one file of many videos to another shard's.
        for other in state.ShardFiles.all_in(job.out):
            stale -= other.claimed_outputs() if other.index != shard.index else set()
    return stale


def _still_wanted(job: Job, shard: Shard, receipt: Receipt) -> bool:
    """An attempt on a lost node can wake up after the user has moved on."""
    if state.newest_generation(job.out) != job.generation:
        plan = state.load_plan(job.out)
        if digest(plan.recipe) != job.recipe or shard not in plan.shards[shard.index :][:1]:
            return False
    with suppress(OSError):
        return all(
            is_same_file(need, member.path, member.portion)
            for member, result in zip(shard.members, receipt.inputs, strict=True)
            for need in result.needs
            if need.kind == "input"
        )
    return False
