"""Frames, windows and tokens as JSON lines.

Writing takes two libraries: the standard one for the spaces in token records, and orjson for
float32 numbers in frames and windows, which the others would write with a float64's digits.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.errors import DataError
from posetok.pose.track import Frames, Windows
from posetok.store.blocks import (
    CHANNELS,
    FACTS,
    Block,
    Tokens,
    WindowSieve,
    nested_channels,
    refuse_other_body,
    stacked_channels,
)
from posetok.store.json_text import json_lines, line_error, parse_record
from posetok.store.scanner import window_records

_BATCH_LINES = 2048
_BATCH_FRAMES = 2048
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
_Row = TypeVar("_Row")


def token_line(record: Mapping[str, Any]) -> bytes:
    """One token record, in the bytes that `block_lines` gives it."""
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


def block_lines(block: Block, is_first: bool = True) -> bytes:
    """A video's first block has its facts."""
    if isinstance(block, Tokens):
        return _token_lines(block)
    is_frames = isinstance(block, Frames)
    ids = block.frame_ids if isinstance(block, Frames) else block.window_ids
    id_key, poses_key = ("frame", "joints") if is_frames else ("window_id", "states")
    rows: list[dict[str, Any]] = [
        {"video_id": block.video_id, id_key: id_, poses_key: poses}
        for id_, poses in zip(ids.tolist(), block.poses, strict=True)
    ]
    if is_frames and "presence" in block.channels:
        for row, score in zip(rows, block.channels["presence"], strict=True):
            row["presence"] = score
    for name, values in nested_channels(block).items():
        for row, value in zip(rows, _json_values(values), strict=True):
            row.setdefault(CHANNELS, {})[name] = value
    if is_first and block.facts:
        rows[0][FACTS] = dict(block.facts)
    # orjson writes NaN as null, and a float32 in the fewest digits that read back the same.
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return b"".join([orjson.dumps(row, default=lambda a: a.copy(), option=options) for row in rows])


def _json_values(values: NDArray) -> Any:
    """JSON has no infinity, so that goes as text."""
    values = values.astype(np.float32, copy=False)
    if not np.isinf(values).any():
        return values
    return np.where(np.isinf(values), values.astype(str), values.astype(object)).tolist()


def _token_lines(block: Tokens) -> bytes:
    video_id = json.dumps(block.video_id, ensure_ascii=False).encode()
    if block.max_errors_mm is None:
        extras = [b""] * len(block.texts)
    else:
        extras = [b', "max_error_mm": %r' % error for error in block.max_errors_mm.tolist()]
    for name, values in block.side_columns.items():
        extras = [
            extra if value is None else b"%b, %b" % (extra, token_line({name: value})[1:-2])
            for extra, value in zip(extras, values, strict=True)
        ]
    line = _line_format(block.body)
    rows = zip(
        block.window_ids.tolist(), block.texts, block.knot_counts.tolist(), extras, strict=True
    )
    return b"".join(
        [line % (video_id, id_, text, *counts, extra) for id_, text, counts, extra in rows]
    )


@cache
def _line_format(body: Body) -> bytes:
    counts = ", ".join(f'"{joint}": %d' for joint in body.joints)
    return (
        f'{{"video_id": %b, "window_id": %d, "fps": {FPS}, "token_str": "%b", '
        f'"cp_counts": {{{counts}}}%b}}\n'
    ).encode()


def window_blocks(path: Path, video_id: str, sieve: WindowSieve) -> Iterator[Windows]:
    frames = sieve.shape[0]
    facts: dict[str, Any] = {}
    for batch in _batched(_window_rows(path, sieve, facts), -(-_BATCH_FRAMES // frames)):
        ids, states, stored = zip(*batch, strict=True)
        found = stacked_channels(stored, frames)
        yield Windows(video_id, np.array(ids, np.int64), np.array(states), found, facts)


def frame_blocks(path: Path, video_id: str, body: Body) -> Iterator[Frames]:
    facts: dict[str, Any] = {}
    for batch in _batched(_frame_rows(path, body, facts), _BATCH_LINES):
        ids, poses, presence, stored = zip(*batch, strict=True)
        found = dict(stacked_channels(stored))
        if not np.isnan(presence).all():
            found["presence"] = np.array(presence)
        yield Frames(video_id, np.array(ids), np.array(poses), found, facts)


def token_batches(path: Path) -> Iterator[list[dict[str, Any]]]:
    records = (parse_record(line, number, "token_str") for number, line in json_lines(path))
    return _batched(records, _BATCH_LINES)


def first_keys(path: Path) -> list[str]:
    return next((list(parse_record(line, number)) for number, line in json_lines(path)), [])


def _window_rows(
    path: Path, sieve: WindowSieve, facts: dict[str, Any]
) -> Iterator[tuple[int, NDArray, Any]]:
    seen: set[str] = set()
    for number, record in window_records(path, sieve.shape):
        window_id = _whole_number(record, "window_id", number)
        try:
            poses = sieve.admitted(record.get("states", "absent"))
        except DataError as error:
            raise line_error(number, error) from error
        if not record.keys() <= seen:
            seen = set(record)
            sieve.see_columns(record)
            _take_facts(record, facts)
        if poses is not None:
            yield window_id, poses, record.get(CHANNELS)


def _frame_rows(
    path: Path, body: Body, facts: dict[str, Any]
) -> Iterator[tuple[int, NDArray, np.float32, Any]]:
    for number, line in json_lines(path):
        record, joints = parse_record(line, number, "frame", "joints"), np.empty(0)
        try:
            joints = np.array(record["joints"], np.float32)
            pose, presence = joints.reshape(len(body.joints), 3), np.float32(record.get("presence"))
        except (ValueError, TypeError, OverflowError) as error:
            refuse_other_body("frames", joints.shape, body)
            raise line_error(number, f"`joints` is not {len(body.joints)} by 3 numbers") from error
        _take_facts(record, facts)
        yield _whole_number(record, "frame", number), pose, presence, record.get(CHANNELS)


def _take_facts(record: dict[str, Any], facts: dict[str, Any]) -> None:
    if not facts and isinstance(record.get(FACTS), dict):
        facts.update(record[FACTS])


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
