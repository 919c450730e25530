"""The one way that output gets into place. It may be cut short at any line."""

import os
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from posetok.errors import DataError, PosetokError
from posetok.pose.track import Frames
from posetok.run import state
from posetok.run.dependencies import is_same_file
from posetok.run.plan import Job, Output, Receipt, Shard, digest
from posetok.store.atomic import file_checksum, sync
from posetok.store.blocks import Block, part_name
from posetok.store.jsonl import block_lines

# Each temporary file, and what it is to become.
Staged = dict[str, Output]
_SYNC_THREADS = 16


class JsonlSink:
    """Writes a temporary file for each video, in the attempt's folder."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._folder, self._out, self._suffix = folder, job.out, job.stage.suffix
        self._files: dict[str, tuple[str, xxhash.xxh3_64]] = {}
        self._records: Counter[str] = Counter()

    def write(self, block: Block) -> None:
        lines = block_lines(block, is_first=block.video_id not in self._files)
        count = len(block.frame_ids if isinstance(block, Frames) else block.window_ids)
        self._append(block.video_id, lines, count)

    def keep(self, videos: Collection[str]) -> set[str]:
        """Carry over these videos' earlier records. Returns those that have any."""
        for video in videos:
            if os.path.isfile(path := f"{self._out}/{video}{self._suffix}"):
                with open(path, "rb") as file:
                    while chunk := file.read(2**20):
                        self._append(video, chunk, chunk.count(b"\n"))
        return self._files.keys() & videos

    def _append(self, video_id: str, lines: bytes, count: int) -> None:
        if video_id not in self._files:
            self._files[video_id] = f"{self._folder}/{len(self._files)}.tmp", xxhash.xxh3_64()
        path, checksum = self._files[video_id]
        with open(path, "ab") as file:
            file.write(lines)
        checksum.update(lines)
        self._records[video_id] += count

    def close(self) -> Staged:
        return {
            path: _output(path, video + self._suffix, checksum.hexdigest(), self._records[video])
            for video, (path, checksum) in sorted(self._files.items())
        }


class ParquetSink:
    """Writes one temporary file for the shard."""

    def __init__(self, job: Job, folder: Path, index: int) -> None:
        from posetok.store.parquet import ParquetWriter

        self._path, self._target = folder / "part.tmp", job.out / part_name(index)
        self._writer = ParquetWriter(self._path)

    def write(self, block: Block) -> None:
        self._writer.write(block)

    def keep(self, videos: Collection[str]) -> set[str]:
        if videos and self._target.is_file():
            with suppress(DataError):  # A damaged part has nothing left to keep.
                return self._writer.copy(self._target, videos)
        return set()

    def close(self) -> Staged:
        self._writer.close()
        if not self._writer.rows:
            return {}
        path = str(self._path)
        return {path: _output(path, self._target.name, file_checksum(path), self._writer.rows)}


def _output(path: str, name: str, checksum: str, records: int) -> Output:
    stat = os.stat(path)
    return Output(name, stat.st_size, stat.st_mtime_ns, checksum, records)


def commit(job: Job, shard: Shard, attempt: Path, staged: Staged, receipt: Receipt) -> None:
    """Gives the receipt its outputs, and puts both in place."""
    out, files, draft = job.out, state.ShardFiles(job.out, shard.index), attempt / state.DRAFT
    for temporary, output in list(staged.items()):
        with suppress(OSError):  # A file that is right already is left as it is.
            stat = os.stat(path := f"{out}/{output.name}")
            if stat.st_size == output.size and file_checksum(path) == output.checksum:
                sync(path)  # Whoever wrote it may not have.
                output = msgspec.structs.replace(output, mtime_ns=stat.st_mtime_ns)
                del staged[temporary]
        receipt.outputs.append(output)
    # The draft is on disk before any rename, so the next attempt can find whatever this one placed.
    draft.write_bytes(state.seal(receipt))
    paths = [*staged, draft, attempt]
    shares = [paths[first::_SYNC_THREADS] for first in range(min(_SYNC_THREADS, len(paths)))]
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:  # A file system serves flushes together.
        list(pool.map(lambda share: list(map(sync, share)), shares))
    if not _still_wanted(job, shard, receipt):
        state.discard_attempts([attempt])
        raise PosetokError("its inputs or settings changed while it ran. Run the command again")

    # An overlapping attempt with the same bytes leaves the shard complete all through its commit.
    old, checksums = files.last_receipt(), {o.name: o.checksum for o in receipt.outputs}
    if old is None or {output.name: output.checksum for output in old.outputs} != checksums:
        files.withdraw()
    state.remove_outputs(out, _stale_outputs(job, shard, receipt, files.claimed_outputs()))
    folders = {out} | {(out / name).parent for name in checksums if "/" in name}
    try:
        for folder in (*folders, files.receipt.parent):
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

    os.replace(draft, files.receipt)
    sync(files.receipt.parent)
    files.withdrawn.unlink(missing_ok=True)
    state.discard_attempts(files.attempts())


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
