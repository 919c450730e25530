"""JSON Lines, plain or compressed with gzip or zstd."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from posetok.formats.tracks import limits
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.rows import describe_table, table_clips
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.stored import damaged
from posetok.formats.tracks.table import Table
from posetok.formats.tracks.text import parse_json

_CODECS = {".gz": "gzip", ".zst": "zstd"}
_CHUNK_BYTES = 1 << 18


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    return table_clips(_tables(path), settings)


def contents(path: Path) -> list[str]:
    return describe_table(_tables(path))


def _tables(path: Path) -> Iterator[Table]:
    first = 1
    for chunk in _whole_lines(path):
        lines = enumerate(() if chunk.isspace() else chunk.splitlines(), first)
        records = {number: parse_json(line, number) for number, line in lines if line.strip()}
        first += chunk.count(b"\n")
        if records:
            yield Table.of_records(list(records.values()), list(records), "line")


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
