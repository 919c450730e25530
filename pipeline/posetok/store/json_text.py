"""The one way to parse JSON, and the one way to read JSON Lines, plain or compressed."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from posetok.errors import DataError
from posetok.store.damage import NOT_UTF8, damaged

MAX_LINE_BYTES = 16 << 20
CODECS = {".gz": "gzip", ".zst": "zstd"}
_CHUNK_BYTES = 1 << 18

SizeCheck = Callable[[int], None]


def parse_json(data: bytes, first_line: int = 1) -> Any:
    """JSON as Python writes it, which is with NaN and Infinity."""
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass  # The standard parser is slower, but it takes those two and says where a fault is.
    try:
        return json.loads(data.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise DataError(f"line {line}: {NOT_UTF8}") from error
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        if b"\0" in data:
            raise DataError(f"line {line} has zero bytes, so it is damaged or not UTF-8") from error
        if error.msg == "Extra data" and error.colno == 1:
            raise DataError("it has a record on each line. Rename it to end in .jsonl") from error
        raise DataError(
            f"line {line}, column {error.colno} is not valid JSON "
            f"({error.msg}). Correct it, or export the file again if it was cut short"
        ) from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"line {first_line} cannot be read as JSON: {error}") from error


def parse_record(line: bytes, number: int, *required: str) -> dict[str, Any]:
    """A line that must hold an object with these keys."""
    if line[:1] != b"{":  # such as a no-break space, which JSON does not count as a space
        line = _text(line).lstrip().encode(errors="surrogateescape")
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
    first, unfinished = 1, bytearray()
    for chunk in _chunks(path, check_size):
        if not unfinished and chunk.isspace():
            first += chunk.count(b"\n")
            continue
        lines = io.BytesIO(chunk).readlines()  # several times as fast as `split`
        rest = b"" if chunk.endswith(b"\n") else lines.pop()
        if len(unfinished) + len(lines[0] if lines else rest) > longest:
            raise DataError(
                f"line {first} is over {longest >> 20} MiB, which is the limit. "
                "Write one record on each line, or save it in smaller parts"
            )
        if lines:
            lines[0] = b"".join((unfinished, lines[0]))
            unfinished.clear()
            yield {
                number: line
                for number, line in enumerate(lines, first)
                if line[:1] == b"{" or _text(line).strip()
            }
            first += len(lines)
        unfinished += rest


def _chunks(path: Path, check_size: SizeCheck) -> Iterator[bytes]:
    """The unpacked bytes, with every line, the last one too, ending in a line feed."""
    with path.open("rb", buffering=0) as file:
        stream: Any = file
        if codec := CODECS.get(path.suffix.lower()):
            import pyarrow as pa

            stream = pa.CompressedInputStream(file, codec)
        size, after_return = 0, False
        try:
            while chunk := stream.read(_CHUNK_BYTES):
                skip = b"\n" if after_return else b"" if size else codecs.BOM_UTF8
                size, after_return = size + len(chunk), chunk.endswith(b"\r")
                check_size(size)
                chunk = chunk.removeprefix(skip)
                if b"\r" in chunk:
                    chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                if chunk:
                    yield chunk
        except OSError as error:
            if error.errno:  # the disk's fault, not the file's
                raise
            raise damaged(error) from error
    yield b"\n"


def _text(line: bytes) -> str:
    return line.decode(errors="surrogateescape")
