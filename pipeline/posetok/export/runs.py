"""Finished runs as the source of an export: their tracks, and how to read their tokens."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.errors import PosetokError, UsageError
from posetok.export.vocabulary import described, origin_of
from posetok.run.audit import FinishedRun, open_run
from posetok.run.state import run_holding
from posetok.store.output import ValidationFailed
from posetok.tokenizer import Tokenizer


class Listed(NamedTuple):
    """A track in an export. Where two runs have a video's id, its names begin with its run's."""

    name: str
    video: str
    source: str
    take: str  # the video's id in its run, by which it is split


class Shard(NamedTuple):
    paths: list[Path]
    tracks: dict[str, Listed]  # by the records' `video_id`, with those that gave no window
    unbroken_steps: frozenset[int]  # in `window_id`, from a window to one that continues it


@dataclass(frozen=True)
class Runs:
    """One or more runs whose tokenizers agree."""

    runs: list[FinishedRun]
    labels: list[str]  # what each run's names begin with, where they need it
    shards: list[Shard]

    @property
    def tokenizer(self) -> Tokenizer:
        """The newest grammar holds the tokens of the older ones too."""
        return self.newest.tokenizer

    @property
    def newest(self) -> FinishedRun:
        return max(self.runs, key=lambda run: run.tokenizer.tokens.grammar_version)

    def require_all(self, windows_read: int) -> None:
        if windows_read != (windows := sum(run.windows for run in self.runs)):
            raise ValidationFailed(f"{windows_read} windows were read; the run has {windows}")

    @property
    def left_out(self) -> list[dict[str, Any]]:
        """The failed inputs and videos that were skipped."""
        return [
            {"input": each.member.id, "video_id": each.video, "error": each.message}
            for run in self.runs
            for each in run.left_out
        ]

    def description(self, export: str) -> dict[str, Any]:
        first, *others = (run.recipe for run in self.runs)
        recipes = {"recipe": first} | ({"other_recipes": others} if others else {})
        return described(export, self.tokenizer) | recipes | {"left_out": self.left_out}

    def origin(self, folder: Path, *choices: object) -> str:
        """It stays as runs grow, and as they move together with the export in `folder`."""
        places = sorted(os.path.relpath(run.out.resolve(), folder.resolve()) for run in self.runs)
        return origin_of(self.tokenizer.grammar, places, choices)


def open_runs(folders: Sequence[Path], skip_failed: bool = False) -> Runs:
    """Refuses runs that are unfinished, damaged or stale, and tokenizers that disagree."""
    places = [folder.resolve() for folder in folders]
    if len(set(places)) < len(places):
        raise UsageError(f"the run in {max(places, key=places.count)} is given twice. Give it once")
    runs = [open_run(folder, skip_failed) for folder in folders]
    for run in runs[1:]:
        if found := runs[0].tokenizer.disagreements(run.tokenizer):
            raise UsageError(
                f"the tokenizers of {runs[0].out} and {run.out} disagree in {'; '.join(found)}. "
                "Take each run alone, or tokenize them with the same settings"
            )
    if not any(run.windows for run in runs):
        names = " and ".join(map(str, folders))
        raise PosetokError(f"the run in {names} gave no window, so there is nothing to take")

    uses = Counter(name for run in runs for name in _ids(run))
    shards = []
    labels = [f"{os.path.relpath(place, os.path.commonpath(places))}/" for place in places]
    for run, label in zip(runs, labels, strict=True):
        for shard in run.shards:
            tracks = {}
            for name, video, source in shard.tracks:
                lead = label if max(uses[name], uses[video]) > 1 else ""
                tracks[name] = Listed(lead + name, lead + video, source, video)
            shards.append(Shard(list(shard.paths), tracks, _unbroken_steps(run)))
    return Runs(runs, labels, shards)


def _ids(run: FinishedRun) -> set[str]:
    return {id_ for shard in run.shards for each in shard.tracks for id_ in (each.name, each.video)}


def _unbroken_steps(run: FinishedRun) -> frozenset[int]:
    window = run.tokenizer.window
    steps = frozenset({window.stride or window.frames})
    # The stride of `tokenize` only filters: 24-frame windows end to end pass a stride of 8.
    return steps | {window.frames} if run.stage.reads == "windows" else steps


def require_outside_runs(folder: Path) -> None:
    """Inside a run, an export's JSONL would be read as more of its records."""
    if run_holding(folder.resolve()):
        raise UsageError(f"{folder} is in the folder of a run. Give another --output-dir")


class TrackTokens(NamedTuple):
    name: str
    window_ids: NDArray[np.int64]
    texts: list[str]


class _Record(msgspec.Struct, gc=False):
    video_id: str
    window_id: int
    token_str: str


def read_tracks_tokens(paths: Iterable[Path]) -> Iterator[TrackTokens]:
    """A track at a time. The files have passed their checksums, so no record is checked."""
    for path in paths:
        batches = (_parquet_records if path.suffix == ".parquet" else _jsonl_records)(path)
        for name, group in groupby(chain.from_iterable(batches), attrgetter("video_id")):
            track = list(group)
            window_ids = np.array([record.window_id for record in track], np.int64)
            yield TrackTokens(name, window_ids, [record.token_str for record in track])


def _jsonl_records(path: Path) -> Iterator[list[_Record]]:
    # Going through `json_lines` adds a sixth to the time of a whole Megatron export.
    decoder = msgspec.json.Decoder(_Record)
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            yield decoder.decode_lines(chunk + file.readline())


def _parquet_records(path: Path) -> Iterator[Iterable[_Record]]:
    from posetok.store.parquet import open_parquet, row_batches

    with open_parquet(path) as file:
        for rows in row_batches(file, 1024, columns=_Record.__struct_fields__):
            yield map(_Record, *(column.to_pylist() for column in rows.columns))
