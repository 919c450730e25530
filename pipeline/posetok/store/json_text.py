"""The one way to parse JSON, and the one way to read JSON Lines, plain or compressed."""

import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic_core

from posetok.errors import DataError
from posetok.store.blocks import NOT_UTF8, damaged

MAX_LINE_BYTES = 16 << 20
CODECS = {".gz": "gzip", ".zst": "zstd"}
_CHUNK_BYTES = 1 << 18

SizeCheck = Callable[[int], None]


def parse_json(data: bytes, first_line: int = 1) -> Any:
    """JSON as Python writes it, which is with NaN and Infinity."""
    try:
        return pydantic_core.from_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise _not_json(data, str(error), first_line) from error


def _not_json(data: bytes, message: str, first_line: int) -> DataError:
    cause, *place = re.split(r" at line (\d+) column (\d+)$", message)
    line, column = (int(place[0]), int(place[1])) if place else (1, 1)
    if column == 0:  # it ran past the line's end
        line, column = max(1, line - 1), len(data.rstrip().rpartition(b"\n")[2])
    line += first_line - 1
    if b"\0" in data:
        return DataError(f"line {line} has zero bytes, so it is damaged or not UTF-8")
    if "unicode code point" in cause:
        return DataError(f"line {line}: {NOT_UTF8}")
    if cause == "trailing characters" and column == 1:
        return DataError("it has a record on each line. Rename it to end in .jsonl")
    return DataError(
        f"line {line}, column {column} is not valid JSON ({cause}). "
        "Correct it, or export the file again if it was cut short"
    )


def parse_record(line: bytes, number: int, *required: str) -> dict[str, Any]:
    """A line that must hold an object with these keys."""
    if line[:1] != b"{":  # such as a no-break space, which JSON does not count as a space
        line = _bytes(_text(line).lstrip())
    record = parse_json(line, number)
    if not isinstance(record, dict):
        raise line_error(number, "not a JSON object")
    for key in required:
        if key not in record:
            raise line_error(number, f"the record has no `{key}`; its keys are {list(record)[:10]}")
    return record


def line_error(number: int, cause: object) -> DataError:
    return DataError(f"line {number}: {cause}. Correct or remove that line")


def json_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    for batch in line_batches(path):
        yield from batch.items()


def line_batches(
    path: Path, longest: int = MAX_LINE_BYTES, check_size: SizeCheck = lambda size: None
) -> Iterator[dict[int, bytes]]:
    """The same lines, some at a time. `check_size` hears how many bytes have been unpacked."""
    with path.open("rb") as file:
        stream: Any = file
        if codec := CODECS.get(path.suffix.lower()):
            import pyarrow as pa

            stream = pa.CompressedInputStream(file, codec)
        # Bytes that are not UTF-8 pass through, so that the parser can name their line.
        text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        first, size = 1, 0
        try:
            while chunk := text.read(_CHUNK_BYTES):
                lines = io.BytesIO(_bytes(chunk)).readlines()  # several times as fast as `split`
                if not chunk.endswith("\n"):
                    lines[-1] += _bytes(text.readline(longest))
                check_size(size := size + len(chunk) + len(lines[-1]))
                if len(lines[-1]) > longest:
                    raise DataError(
                        f"line {first + len(lines) - 1} is over {longest >> 20} MiB, which is the "
                        "limit. Write one record on each line, or save it in smaller parts"
                    )
                if not lines[-1].endswith(b"\n"):
                    lines[-1] += b"\n"
                yield {
                    number: line
                    for number, line in enumerate(lines, first)
                    if line[:1] == b"{" or _text(line).strip()
                }
                first += len(lines)
        except OSError as error:
            if error.errno:  # the disk's fault, not the file's
                raise
            raise damaged(error) from error


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _text(line: bytes) -> str:
    return line.decode(errors="surrogateescape")
