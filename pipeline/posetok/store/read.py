"""Reads posetok's own kinds of record, from JSONL or Parquet."""

from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from posetok.body.body import H36M17, Body
from posetok.errors import DataError
from posetok.pose.settings import WindowSettings
from posetok.pose.track import Frames, Tally, Windows
from posetok.store import jsonl
from posetok.store.blocks import Kind, WindowSieve, record_stem


def read_frames(
    path: Path, video_id: str, body: Body = H36M17, rows: range | None = None
) -> Iterator[Frames]:
    """Blocks of clean frames. A Parquet file's own `video_id` column wins over the argument.

    Here and below, `rows` reads only a piece of a Parquet file.
    """
    last_frames: dict[str, int] = {}
    current = None
    for block in _reader(path).frame_blocks(path, video_id, body, *_piece(rows)):
        apart = block.video_id != current and block.video_id in last_frames
        steps = np.diff(block.frame_ids, prepend=last_frames.get(block.video_id, -1))
        if apart or (steps <= 0).any():
            raise DataError(
                f"the frames of {block.video_id!r} repeat or are out of order. "
                "Sort the rows by video and frame"
            )
        if np.isinf(block.poses).any():
            raise DataError(f"{block.video_id!r} has infinite values. Run `posetok clean` first")
        current = block.video_id
        last_frames[current] = block.frame_ids[-1]
        yield block


def read_windows(
    path: Path,
    video_id: str,
    settings: WindowSettings,
    tally: Tally,
    body: Body = H36M17,
    rows: range | None = None,
) -> Iterator[Windows]:
    """Batches of the usable windows. A Parquet file's own `video_id` column wins."""
    sieve = WindowSieve(settings, body, tally)
    for block in _reader(path).window_blocks(path, video_id, sieve, *_piece(rows)):
        yield from sieve.sift(block)
    sieve.finish()


def read_tokens(path: Path) -> Iterator[list[dict[str, Any]]]:
    yield from _reader(path).token_batches(path)


def record_kind(path: Path) -> Kind | None:
    """Which of posetok's records the file holds, if any."""
    if not {".jsonl", ".parquet"} & set(path.suffixes[-2:]):
        return None
    try:
        keys = _reader(path).first_keys(path)
    except DataError:
        keys = []
    if "token_str" in keys:
        return "tokens"
    if "states" in keys:
        return "windows"
    # Other tools' tracks have these columns too, so the name must also be ours.
    if {"frame", "joints"} <= set(keys) and record_stem(path.name, "frames") is not None:
        return "frames"
    if not keys and path.suffix != ".parquet":
        kinds: tuple[Kind, ...] = ("tokens", "windows", "frames")
        return next((kind for kind in kinds if record_stem(path.name, kind) is not None), None)
    return None


def _piece(rows: range | None) -> list[range]:
    return [] if rows is None else [rows]


def _reader(path: Path) -> ModuleType:
    if path.suffix != ".parquet":
        return jsonl
    from posetok.store import parquet

    return parquet
