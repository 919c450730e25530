"""Keeps an input's blocks out of the output until all of the input has proved sound."""

import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from posetok.pose.track import Frames, Windows

_HELD_BYTES = 48 * 2**20


class Spool:
    """Holds blocks in memory, or on disk if they are many."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: list[Frames | Windows] = []
        self._held_bytes = 0
        self._file: IO[bytes] | None = None
        self._spills = 0
        self.videos: set[str] = set()

    def add(self, block: Frames | Windows) -> None:
        if not len(block.poses):
            return
        self.videos.add(block.video_id)
        self._held.append(block)
        self._held_bytes += sum(each.nbytes for each in (block.poses, *block.channels.values()))
        if self._held_bytes > _HELD_BYTES:
            # Nameless, so only this process can ever read what it unpickles.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            pickle.dump(self._held, self._file, protocol=5)
            self._held, self._held_bytes = [], 0
            self._spills += 1

    def __iter__(self) -> Iterator[Frames | Windows]:
        if self._file:
            self._file.seek(0)
            for _ in range(self._spills):
                yield from pickle.load(self._file)
        yield from self._held

    def close(self) -> None:
        if self._file:
            self._file.close()
