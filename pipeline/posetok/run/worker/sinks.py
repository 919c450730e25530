"""Writes a shard's records to temporary files in its attempt's folder."""

import os
from collections import ChainMap, Counter
from pathlib import Path

import xxhash

from posetok.errors import DataError
from posetok.pose.track import Frames
from posetok.run.state.files import STATE_FOLDER, file_checksum
from posetok.run.state.receipts import Output
from posetok.store.blocks import Block, part_name
from posetok.store.jsonl_writer import block_lines

# Each temporary file, and what it is to become.
Staged = dict[str, Output]


def check_file_name(video_id: str, suffix: str) -> None:
    parts = (video_id + suffix).split("/")
    if "\0" in video_id or {"", ".", "..", STATE_FOLDER} & set(parts):
        raise DataError(f"the video id {video_id!r} cannot be a file name. Rename the video")
    if max(len(part.encode()) for part in parts) > 255:
        raise DataError(f"the video id {video_id!r} is too long for a file name. Shorten it")


class JsonlSink:
    def __init__(self, folder: Path, out: Path, suffix: str) -> None:
        self._folder, self._out, self._suffix = folder, out, suffix
        self._is_folder: dict[str, bool] = {}  # of each name that the output is going to have
        self._files: dict[str, tuple[str, xxhash.xxh3_64]] = {}
        self._records: Counter[str] = Counter()

    def reserve(self, video_ids: list[str]) -> None:
        """Refuse ids whose file would have a folder's name, or whose folder a file's."""
        wanted = ChainMap({}, self._is_folder)
        for video_id in video_ids:
            name, as_folder = video_id + self._suffix, False
            while name and wanted.get(name) is not as_folder:
                path = f"{self._out}/{name}"
                if name in wanted or (os.path.lexists(path) and os.path.isdir(path) != as_folder):
                    need, has = ("folder", "file") if as_folder else ("file", "folder")
                    raise DataError(
                        f"the video id {video_id!r} needs the {need} {path}, which is the name "
                        f"of a {has}. Rename one of them"
                    )
                wanted[name] = as_folder
                name, as_folder = os.path.dirname(name), True
        self._is_folder |= wanted.maps[0]

    def write(self, block: Block) -> None:
        if block.video_id not in self._files:
            self._files[block.video_id] = f"{self._folder}/{len(self._files)}.tmp", xxhash.xxh3_64()
        path, checksum = self._files[block.video_id]
        lines = block_lines(block)
        with open(path, "ab") as file:
            file.write(lines)
        checksum.update(lines)
        self._records[block.video_id] += _record_count(block)

    def close(self) -> Staged:
        return {
            path: _output(path, video + self._suffix, checksum.hexdigest(), self._records[video])
            for video, (path, checksum) in self._files.items()
        }


class ParquetSink:
    def __init__(self, folder: Path, index: int) -> None:
        from posetok.store.parquet_writer import ParquetWriter

        self._path, self._name = folder / "part.tmp", part_name(index)
        self._writer = ParquetWriter(self._path)
        self._records = 0

    def reserve(self, video_ids: list[str]) -> None:
        """A part's name does not depend on them."""

    def write(self, block: Block) -> None:
        self._writer.write(block)
        self._records += _record_count(block)

    def close(self) -> Staged:
        self._writer.close()
        if not self._records:
            return {}
        path = str(self._path)
        return {path: _output(path, self._name, file_checksum(path), self._records)}


def _record_count(block: Block) -> int:
    return len(block.frame_ids if isinstance(block, Frames) else block.window_ids)


def _output(path: str, name: str, checksum: str, records: int) -> Output:
    stat = os.stat(path)
    return Output(name, stat.st_size, stat.st_mtime_ns, checksum, records)
