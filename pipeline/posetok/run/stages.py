"""What each command makes of one input, short of encoding and writing it."""

import pickle
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO

from posetok.codec.encoder import check_encodable
from posetok.formats.records.read import read_frames, read_windows
from posetok.formats.tracks.read import read_tracks
from posetok.pose.cleaning.clean import clean_track
from posetok.pose.track import Frames, Tally, Windows
from posetok.pose.window import cut_windows
from posetok.run.config import Config, Stage
from posetok.run.state.plan import Member

_HELD_BYTES = 48 * 2**20


def read_blocks(
    stage: Stage, config: Config, member: Member, tally: Tally, videos: set[str]
) -> Iterator[Frames | Windows]:
    """Adds to `videos` the id of each video that it meets, whether or not that yields a block."""
    path = Path(member.path)

    def frames() -> Iterator[Frames]:
        if stage == "window":
            for block in read_frames(path, member.id):
                videos.add(block.video_id)
                yield block
            return
        for track in read_tracks(path, member.id, config.source, tally):
            videos.add(track.video_id)
            yield from clean_track(track, config.cleaning, tally)
            del track  # before the next one is loaded

    def windows() -> Iterator[Windows]:
        if stage == "tokenize":
            yield from read_windows(path, member.id, config.window, tally)
            return
        for _, blocks in groupby(frames(), lambda block: block.video_id):
            yield from cut_windows(blocks, config.window, tally)

    if stage == "clean":
        yield from frames()
        return
    for batch in windows():
        if stage != "window":
            check_encodable(batch.poses, config.tokens)
        videos.add(batch.video_id)
        tally.counts["windows.kept"] += len(batch.poses)
        yield batch


class Spool:
    """Holds an input's blocks until all of it has proved sound, on disk if they are many."""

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
        self._held_bytes += block.poses.nbytes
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
