"""JSON Lines, plain or compressed with gzip or zstd."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pyarrow as pa

from posetok.formats.tracks import limits
from posetok.formats.tracks.arrays.stored import damaged
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.tables.rows import describe_table, table_clips
from posetok.formats.tracks.tables.table import Table
from posetok.formats.tracks.text import parse_json

_CODECS = {".gz": "gzip", ".zst": "zstd"}
_CHUNK_BYTES = 1 << 18
_LONG_LINE_BYTES = 1 << 20
_BATCH_ITEMS = 1024
_TEXT_OR_NOT_FINITE = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    return table_clips(_tables(path), settings)


def contents(path: Path) -> list[str]:
    return describe_table(_tables(path))


def _tables(path: Path) -> Iterator[Table]:
    first = 1
    for chunk in _whole_lines(path):
        lines = [] if chunk.isspace() else chunk.splitlines()
        if lines and len(lines[0]) > _LONG_LINE_BYTES and (table := _long_line(lines[0], first)):
            lines[0] = b""
            yield table
        records = {n: parse_json(line, n) for n, line in enumerate(lines, first) if line.strip()}
        first += chunk.count(b"\n")
        if records:
            yield Table.of_records(list(records.values()), list(records), "line")


def _long_line(line: bytes, number: int) -> Table | None:
    """A whole video's line, without a Python object for each number. None if it is irregular."""
    if b"NaN" in line or b"Infinity" in line:
        line = _TEXT_OR_NOT_FINITE.sub(lambda match: match[1] or b"null", line)
    try:
        fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
        return Table({name: _column(value) for name, value in fields.items()}, [number])
    except (ValueError, pa.ArrowException, OverflowError, RecursionError):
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


def _whole_lines(path: Path) -> Iterator[bytes]:
    codec, file_bytes = _CODECS.get(path.suffix.lower()), path.stat().st_size
    if codec and not file_bytes:
        raise damaged("it has no bytes")
    unfinished, total = bytearray(), 0
    with path.open("rb") as file:
        stream = pa.CompressedInputStream(file, codec) if codec else file
        while True:
            try:
                chunk = stream.read(_CHUNK_BYTES)
            except OSError as error:
                if error.errno:  # the disk's fault, not the file's
                    raise
                raise damaged(error) from error
            total += len(chunk)
            limits.check_expansion(total, file_bytes)
            end = chunk.rfind(b"\n") + 1
            if end or not chunk:
                yield b"".join((unfinished, chunk[:end]))
                unfinished.clear()
            if not chunk:
                return
            unfinished += chunk[end:]
            limits.check_limit(len(unfinished), limits.MAX_JSON_BYTES, "bytes in a line")
