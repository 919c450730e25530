"""Frames, windows and tokens as JSON lines."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from posetok.body.body import FPS, Body
from posetok.store.blocks import (
    CHANNELS,
    FACTS,
    Block,
    Rows,
    Tokens,
    as_floats,
    columns_of,
    records_of,
)
from posetok.store.json_text import json_lines, line_error, parse_record
from posetok.store.scanner import window_records

_BATCH_RECORDS = 2048

# The reference script's spaces, which only the standard library writes.
_spaced = json.JSONEncoder(ensure_ascii=False).encode


def token_line(record: Mapping[str, Any]) -> bytes:
    """One token record, in the bytes that `block_lines` gives it."""
    return _spaced(record).encode() + b"\n"


def compact_json(value: Any) -> bytes:
    """Only orjson writes a float32 in the fewest digits that read back the same. NaN is null."""
    return orjson.dumps(value, default=np.ndarray.copy, option=orjson.OPT_SERIALIZE_NUMPY)


def block_lines(block: Block, is_first: bool = True) -> bytes:
    if isinstance(block, Tokens):
        return _token_lines(block)
    columns = columns_of(block, is_first)
    for name, values in columns.get(CHANNELS, {}).items():
        if (is_infinite := np.isinf(values)).any():  # JSON has no infinity, so that goes as text
            texts = np.where(is_infinite, values.astype(str), values.astype(object))
            columns[CHANNELS][name] = texts.tolist()
    return b"\n".join([*map(compact_json, records_of(columns)), b""])


def _token_lines(block: Tokens) -> bytes:
    """Filling in a format is several times as fast as `token_line`."""
    video_id, line = _spaced(block.video_id).encode(), _line_format(block.body)
    sides = [b""] * len(block.texts)
    for name, values in block.side_columns.items():
        for row, value in enumerate(values):
            if value is not None:
                text = repr(value) if isinstance(value, float) else _spaced(value)
                sides[row] += f', "{name}": {text}'.encode()
    rows = zip(
        block.window_ids.tolist(), block.texts, block.knot_counts.tolist(), sides, strict=True
    )
    return b"".join(
        [line % (video_id, id_, text, *counts, side) for id_, text, counts, side in rows]
    )


@cache
def _line_format(body: Body) -> bytes:
    counts = ", ".join(f'"{joint}": %d' for joint in body.joints)
    return (
        f'{{"video_id": %b, "window_id": %d, "fps": {FPS}, "token_str": "%b", '
        f'"cp_counts": {{{counts}}}%b}}\n'
    ).encode()


def pose_rows(path: Path, video_id: str, keys: tuple[str, str], shape: tuple) -> Iterator[Rows]:
    """`keys` name the ids and the poses, of which those with this `shape` are read fastest."""
    (id_key, poses_key), facts = keys, dict[str, Any]()
    is_windows = poses_key == "states"
    numbered = window_records(path, shape) if is_windows else _frame_records(path)
    for batch in _batched(numbered, _BATCH_RECORDS // (shape[0] if is_windows else 1)):
        lines, records = zip(*batch, strict=True)
        ids = np.array([_whole_number(record, id_key, number) for number, record in batch])
        columns = _columns(records)
        facts = facts or next((own for own in columns.get(FACTS, ()) if isinstance(own, dict)), {})
        channels = _columns([r if isinstance(r, dict) else {} for r in columns.get(CHANNELS, ())])
        poses, presence = columns[poses_key], columns.get("presence")
        yield Rows(video_id, ids, poses, channels, facts, presence, columns, lines)


def token_batches(path: Path) -> Iterator[list[dict[str, Any]]]:
    records = (parse_record(line, number, "token_str") for number, line in json_lines(path))
    return _batched(records, _BATCH_RECORDS)


def first_keys(path: Path) -> list[str]:
    return next((list(parse_record(line, number)) for number, line in json_lines(path)), [])


def _frame_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in json_lines(path):
        record = parse_record(line, number, "frame", "joints")
        record["joints"] = as_floats(record["joints"])  # held as lists, they cost twice the time
        yield number, record


def _columns(records: Any) -> dict[str, list[Any]]:
    names = dict.fromkeys(chain.from_iterable(records))
    return {name: [record.get(name) for record in records] for name in names}


def _whole_number(record: dict[str, Any], key: str, number: int) -> int:
    value = record[key]
    try:
        if abs(whole := int(value)) <= 2**62 and (whole == value or isinstance(value, str)):
            return whole
    except (ValueError, TypeError, OverflowError):
        pass
    raise line_error(number, f"`{key}` is {value!r:.40}, not a whole number")


def _batched(rows: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rows = iter(rows)
    while batch := list(islice(rows, size)):
        yield batch
