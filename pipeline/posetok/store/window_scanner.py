"""Parses window lines: their `states` with a compiled scanner, and all else as any JSON."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from posetok.errors import DataError
from posetok.store.json_text import line_batches, parse_record
from posetok.store.scan_kernel import GAVE_UP, PADDING, scan_states

_KEY = b'"states"'
# Stands in for the scanned numbers, and shows that they were the record's own `states`.
_MARK = uuid.uuid4().hex
_MARKED = f':"{_MARK}"'.encode()


def prepare_scanner() -> None:
    """Load it, or compile and store it, before workers fork or tasks start."""
    list(scanned_records({1: b'{"window_id": 0, "states": [[[0, 0, 0]]]}'}, (1, 1, 3)))


def window_records(path: Path, shape: tuple[int, int, int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and record. Plain `states` of this shape come as a float32 array."""
    for batch in line_batches(path):
        yield from zip(batch, scanned_records(batch, shape), strict=True)


def scanned_records(lines: dict[int, bytes], shape: tuple[int, int, int]) -> Iterator[dict]:
    # A number takes two bytes at least, so short lines need no room in the array.
    least_bytes = 2 * shape[0] * shape[1] * shape[2]
    spots: dict[int, tuple[int, int, int]] = {}  # by line: its row, its start, its key's end
    parts, start = [b"\0"], 1
    for number, line in lines.items():
        if len(line) > least_bytes and (key := line.find(_KEY)) >= 0:
            spots[number] = len(spots), start, key + len(_KEY)
            parts.append(line)
            start += len(line)
    places = np.array([start + key_end for _, start, key_end in spots.values()], np.int64)
    poses = np.empty((len(spots), *shape), np.float32)
    if spots:
        scan_states(np.frombuffer(b"".join([*parts, bytes(PADDING)]), np.uint8), places, poses)
    ends = places.tolist()
    for number, line in lines.items():
        if number in spots:
            row, start, key_end = spots[number]
            if ends[row] != GAVE_UP:
                record = _rest(line[:key_end] + _MARKED + line[ends[row] - start :], number)
                if record.get("states") == _MARK:
                    record["states"] = poses[row]
                    yield record
                    continue
        yield parse_record(line, number, "window_id")


def _rest(line: bytes, number: int) -> dict[str, Any]:
    try:
        return parse_record(line, number, "window_id")
    except DataError:
        return {}  # The whole line's error has the right column.
