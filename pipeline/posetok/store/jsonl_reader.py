"""Frames, windows and tokens from JSON lines."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.errors import DataError
from posetok.pose.track import Frames, Windows
from posetok.store import channels
from posetok.store.blocks import refuse_other_body
from posetok.store.json_text import json_lines, line_error, parse_record
from posetok.store.window_scanner import window_records
from posetok.store.window_sieve import WindowSieve

_BATCH_LINES = 2048
_BATCH_FRAMES = 2048
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
_Row = TypeVar("_Row")


def read_windows(path: Path, video_id: str, sieve: WindowSieve) -> Iterator[Windows]:
    frames = sieve.shape[0]
    for batch in _batched(_window_rows(path, sieve), -(-_BATCH_FRAMES // frames)):
        ids, states, stored = zip(*batch, strict=True)
        found = channels.stacked_channels(stored, frames)
        yield from sieve.sift(Windows(video_id, np.array(ids, np.int64), np.array(states), found))


def read_frames(path: Path, video_id: str, body: Body) -> Iterator[Frames]:
    rows = (_frame_row(line, number, body) for number, line in json_lines(path))
    for batch in _batched(rows, _BATCH_LINES):
        ids, poses, presence, stored = zip(*batch, strict=True)
        found = dict(channels.stacked_channels(stored))
        if not np.isnan(presence).all():
            found["presence"] = np.array(presence)
        yield Frames(video_id, np.array(ids), np.array(poses), found)


def read_tokens(path: Path) -> Iterator[list[dict[str, Any]]]:
    records = (parse_record(line, number, "token_str") for number, line in json_lines(path))
    return _batched(records, _BATCH_LINES)


def first_keys(path: Path) -> list[str]:
    return next((list(parse_record(line, number)) for number, line in json_lines(path)), [])


def _window_rows(path: Path, sieve: WindowSieve) -> Iterator[tuple[int, NDArray, Any]]:
    seen: set[str] = set()
    for number, record in window_records(path, sieve.shape):
        window_id = _whole_number(record, "window_id", number)
        try:
            poses = sieve.admitted(window_id, record.get("states", "absent"))
        except DataError as error:
            raise line_error(number, error) from error
        if not record.keys() <= seen:
            seen = set(record)
            sieve.see_columns(record)
        if poses is not None:
            yield window_id, poses, record.get(channels.COLUMN)


def _frame_row(line: bytes, number: int, body: Body) -> tuple[int, NDArray, np.float32, Any]:
    record, joints = parse_record(line, number, "frame", "joints"), np.empty(0)
    try:
        joints = np.array(record["joints"], np.float32)
        pose, presence = joints.reshape(len(body.joints), 3), np.float32(record.get("presence"))
    except (ValueError, TypeError, OverflowError) as error:
        refuse_other_body("frames", joints.shape, body)
        raise line_error(number, f"`joints` is not {len(body.joints)} by 3 numbers") from error
    return _whole_number(record, "frame", number), pose, presence, record.get(channels.COLUMN)


def _whole_number(record: dict[str, Any], key: str, number: int) -> int:
    value = record[key]
    if type(value) is int and abs(value) <= 2**62:
        return value
    try:
        return msgspec.convert(
            int(value) if isinstance(value, str) else value, _Int64, strict=False
        )
    except (msgspec.ValidationError, ValueError) as error:
        raise line_error(number, f"`{key}` is {value!r:.40}, not a whole number") from error


def _batched(rows: Iterable[_Row], size: int) -> Iterator[list[_Row]]:
    rows = iter(rows)
    while batch := list(islice(rows, size)):
        yield batch
