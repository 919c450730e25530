"""A finished run as the source of an export."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17
from posetok.errors import PosetokError, UsageError
from posetok.export.layout import Layout
from posetok.pose.track import TrackId
from posetok.run.bridges import finished_run


class TokenShard(NamedTuple):
    paths: list[Path]
    tracks: list[TrackId]  # with those that gave no window


class TrackTokens(NamedTuple):
    name: str
    window_ids: NDArray[np.int64]
    texts: list[str]


@dataclass(frozen=True)
class TokenRun:
    out: Path
    recipe: dict[str, Any]
    shards: list[TokenShard]
    inputs: list[tuple[Path, str]]  # each with the video id that its path gives
    windows: int

    @classmethod
    def open(cls, out: Path) -> "TokenRun":
        survey = finished_run(out)
        if "tokens" not in survey.plan.recipe:
            raise UsageError(
                f"{out} holds the output of `posetok {survey.plan.stage.name}`, not tokens. "
                "Give the folder of `posetok run` or `posetok tokenize`"
            )
        if not (windows := sum(output.records for output in survey.outputs())):
            raise PosetokError(f"the run in {out} gave no window, so there is nothing to export")
        people = survey.people
        shards = [
            TokenShard(
                [out.absolute() / output.name for output in receipt.outputs()],
                [_track_id(name, people) for names in receipt.video_ids() for name in names],
            )
            for receipt in survey.receipts()
        ]
        inputs = [(Path(member.path), member.id) for member in survey.plan.inputs()]
        return cls(out, survey.plan.recipe, shards, inputs, windows)

    @property
    def paths(self) -> list[Path]:
        return [path for shard in self.shards for path in shard.paths]

    @property
    def layout(self) -> Layout:
        tokens = self.recipe["tokens"]
        body = tokens.get("body", H36M17.name)
        return Layout(tokens["method"], self.recipe["window"]["frames"], body)

    @property
    def unbroken_steps(self) -> frozenset[int]:
        """The steps in `window_id` from a window to one that continues it."""
        window = self.recipe["window"]
        steps = frozenset({window["stride"] or window["frames"]})
        if self.layout.grammar.continues:
            return frozenset({window["frames"]})
        # The stride of `tokenize` only filters: 24-frame windows end to end pass its default of 8.
        return steps | {window["frames"]} if self.recipe["stage"] == "tokenize" else steps


def _track_id(name: str, people: dict[str, str]) -> TrackId:
    video = people.get(name, name)
    return TrackId(video, name.removeprefix(video))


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
