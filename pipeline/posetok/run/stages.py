"""The processing commands as a table: what each reads, does, writes and depends on."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from posetok.pose.cleaning import clean_track
from posetok.pose.track import Frames, Tally, Track, Windows
from posetok.pose.windows import cut_windows
from posetok.readers.read import read_tracks
from posetok.readers.registry import reader_for, track_suffix
from posetok.run.config import Config
from posetok.run.worker.tokenizing import prepared_windows
from posetok.store.blocks import Kind
from posetok.store.read import read_frames, read_windows

Step = Callable[[Iterable[Any], Config, Tally], Iterator[Any]]


@dataclass(frozen=True)
class Stage:
    name: str
    reads: Kind | Literal["tracks"]
    writes: Kind
    settings: tuple[str, ...]  # the tables, or single `table.key`s, that decide its output
    steps: tuple[Step, ...] = field(compare=False)
    travel_settings: tuple[str, ...] = ()  # those that count too if the grammar writes travel

    def __str__(self) -> str:
        return self.name

    def read(
        self,
        path: Path,
        video_id: str,
        config: Config,
        tally: Tally,
        rows: tuple[int, int] | None = None,
    ) -> Iterator[Track | Frames | Windows]:
        span = range(*rows) if rows else None
        if self.reads == "tracks":
            return read_tracks(path, video_id, config.source, tally, config.body, rows=span)
        if self.reads == "frames":
            return read_frames(path, video_id, config.body, rows=span)
        return read_windows(path, video_id, config.window, tally, config.body, rows=span)

    def reader_version(self, path: str) -> int:
        is_track = self.reads == "tracks" and track_suffix(name := os.path.basename(path))
        return reader_for(name).version if is_track else 1

    def apply(self, items: Iterable[Any], config: Config, tally: Tally) -> Iterator[Any]:
        """From what it reads to its Frames or Windows, short of encoding and writing them."""
        for step in self.steps:
            items = step(items, config, tally)
        return iter(items)


def _cleaned(
    tracks: Iterable[Track], config: Config, tally: Tally, with_source: bool = False
) -> Iterator[Frames]:
    for track in tracks:
        yield from clean_track(track, config.cleaning, tally, with_source=with_source)
        del track  # before the next one is loaded


def _windowed(frames: Iterable[Frames], config: Config, tally: Tally) -> Iterator[Windows]:
    for _, blocks in groupby(frames, lambda block: block.video_id):
        yield from cut_windows(blocks, config.window, tally)


def _counted(windows: Iterable[Windows], config: Config, tally: Tally) -> Iterator[Windows]:
    for batch in windows:
        tally.counts["windows.kept"] += len(batch.poses)
        yield batch


STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            "run",
            "tracks",
            "tokens",
            ("source", "clean", "window", "tokens"),
            (
                partial(_cleaned, with_source=True),
                _windowed,
                partial(prepared_windows, stored=False),
                _counted,
            ),
        ),
        Stage("clean", "tracks", "frames", ("source", "clean", "tokens.body"), (_cleaned,)),
        Stage("window", "frames", "windows", ("window", "tokens.body"), (_windowed, _counted)),
        Stage(
            "tokenize",
            "windows",
            "tokens",
            ("window.frames", "window.stride", "tokens"),
            (partial(prepared_windows, stored=True), _counted),
            travel_settings=("source.up", "source.travel", "clean.travel"),
        ),
    )
}
