"""JSON Lines, plain or compressed with gzip or zstd."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa

from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.rows import describe_table, table_clips
from posetok.readers.tables.table import Table
from posetok.store.damage import damaged
from posetok.store.json_text import CODECS, line_batches, parse_json

_LONG_LINE_BYTES = 1 << 20
_BATCH_ITEMS = 1024
_TEXT_OR_NOT_FINITE = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    return table_clips(_tables(path), settings)


def contents(path: Path) -> list[str]:
    return describe_table(_tables(path))


def _tables(path: Path) -> Iterator[Table]:
    file_bytes = path.stat().st_size
    if path.suffix.lower() in CODECS and not file_bytes:
        raise damaged("it has no bytes")
    check_size = partial(limits.check_expansion, file_bytes=file_bytes)
    for lines in line_batches(path, limits.MAX_JSON_BYTES, check_size):
        for number in list(lines)[:1]:  # only a batch's first line can be long
            if len(lines[number]) > _LONG_LINE_BYTES and (
                table := _long_line(lines[number], number)
            ):
                del lines[number]
                yield table
        if lines:
            yield Table.of_records(
                list(map(parse_json, lines.values(), lines)), list(lines), "line"
            )


def _long_line(line: bytes, number: int) -> Table | None:
    """A whole video's line, without a Python object for each number. None if it is irregular."""
    if b"NaN" in line or b"Infinity" in line:
        line = _TEXT_OR_NOT_FINITE.sub(lambda match: match[1] or b"null", line)
    try:
        fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
        return Table({name: _column(value) for name, value in fields.items()}, [number])
    except (msgspec.DecodeError, ValueError, pa.ArrowException, OverflowError, RecursionError):
        return None


def _column(value: msgspec.Raw) -> pa.Array | list:
    if len(value) < _LONG_LINE_BYTES or memoryview(value)[:1] != b"[":
        return [msgspec.json.decode(value)]
    items = msgspec.json.decode(value, type=list[msgspec.Raw])
    parts = [
        pa.table({"items": list(map(msgspec.json.decode, items[start : start + _BATCH_ITEMS]))})
        for start in range(0, len(items) + 1, _BATCH_ITEMS)
    ]
    values = pa.concat_tables(parts, promote_options="permissive")["items"].combine_chunks()
    return pa.ListArray.from_arrays([0, len(items)], values)
