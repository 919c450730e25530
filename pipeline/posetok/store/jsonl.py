"""The one way to parse JSON and to read JSON Lines; and frames, windows and tokens as those."""

import io
import json
import math
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pydantic_core
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.codec.jit import entry, kernel
from posetok.errors import DataError
from posetok.store import blocks
from posetok.store.blocks import CHANNELS, FACTS, NOT_UTF8, Block, Rows, Tokens, damaged

MAX_LINE_BYTES = 16 << 20
CODECS = {".gz": "gzip", ".zst": "zstd"}
_CHUNK_BYTES = 1 << 18
_BATCH_RECORDS = 2048

_KEY = b'"states"'
# Stands in for the scanned numbers, and shows that they were the record's own `states`.
_MARK = uuid.uuid4().hex
_MARKED = f':"{_MARK}"'.encode()
# Bytes that are not UTF-8 pass through, so that the parser can name their line.
_bytes = partial(str.encode, errors="surrogateescape")
_text = partial(bytes.decode, errors="surrogateescape")
# The reference script's spaces, which only the standard library writes.
_spaced = json.JSONEncoder(ensure_ascii=False).encode

# For the scanner, which reads `states` straight into an array, and gives up on anything unusual
Text = NDArray[np.uint8]
_GAVE_UP = 0  # in place of a position, so the text must begin with a spare zero byte
_PADDING = 8  # bytes that may be read past the end of the last line
_SPACE, _TAB, _COLON, _COMMA, _OPEN, _CLOSE, _POINT, _MINUS, _PLUS, _ZERO, _E = b" \t:,[].-+0e"
_MOST_POWER = 64
_POWERS_OF_TEN = np.array([float(f"1e{n}") for n in range(-_MOST_POWER, _MOST_POWER + 1)])
# More than the relative error of a value here: three roundings, and the digits past the 18th.
_DOUBT = 2.0**-50
_EACH_BYTE = 0x0101010101010101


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
    path: Path,
    longest: int = MAX_LINE_BYTES,
    check_size: Callable[[int], object] = lambda size: None,
) -> Iterator[dict[int, bytes]]:
    """The same lines, some at a time. `check_size` hears how many bytes have been unpacked."""
    with path.open("rb") as file:
        stream: Any = file
        if codec := CODECS.get(path.suffix.lower()):
            import pyarrow as pa

            stream = pa.CompressedInputStream(file, codec)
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


def token_line(record: Mapping[str, Any]) -> bytes:
    """One token record, in the bytes that `block_lines` gives it."""
    return _spaced(record).encode() + b"\n"


def compact_json(value: Any) -> bytes:
    """Only orjson writes a float32 in the fewest digits that read back the same. NaN is null."""
    return orjson.dumps(value, default=np.ndarray.copy, option=orjson.OPT_SERIALIZE_NUMPY)


def block_lines(block: Block, is_first: bool = True) -> bytes:
    if isinstance(block, Tokens):
        return _token_lines(block)
    columns = blocks.columns_of(block, is_first)
    for name, values in columns.get(CHANNELS, {}).items():
        if (is_infinite := np.isinf(values)).any():  # JSON has no infinity, so that goes as text
            texts = np.where(is_infinite, values.astype(str), values.astype(object))
            columns[CHANNELS][name] = texts.tolist()
    return b"\n".join([*map(compact_json, blocks.records_of(columns)), b""])


def _token_lines(block: Tokens) -> bytes:
    """Filling in a format is several times as fast as `token_line`."""
    video, line = _spaced(block.video_id).encode(), _line_format(block.body)
    sides = [b""] * len(block.texts)
    for name, values in block.side_columns.items():
        for row, value in enumerate(values):
            if value is not None:
                text = repr(value) if isinstance(value, float) else _spaced(value)
                sides[row] += f', "{name}": {text}'.encode()
    ids, knot_counts = block.window_ids.tolist(), block.knot_counts.tolist()
    rows = zip(ids, block.texts, knot_counts, sides, strict=True)
    return b"".join([line % (video, id_, text, *counts, side) for id_, text, counts, side in rows])


@cache
def _line_format(body: Body) -> bytes:
    counts = ", ".join(f'"{joint}": %d' for joint in body.joints)
    return (
        f'{{"video_id": %b, "window_id": %d, "fps": {FPS}, "token_str": "%b", '
        f'"cp_counts": {{{counts}}}%b}}\n'
    ).encode()


def pose_rows(
    path: Path, video_id: str, keys: tuple[str, str], shape: tuple, _: None
) -> Iterator[Rows]:
    """`keys` name the ids and the poses, of which those with this `shape` are read fastest."""
    (id_key, poses_key), facts = keys, dict[str, Any]()
    frames = shape[0] if poses_key == "states" else 1
    for batch in _batched(_pose_records(path, poses_key, shape), _BATCH_RECORDS // frames):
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


def _pose_records(path: Path, key: str, shape: tuple) -> Iterator[tuple[int, dict[str, Any]]]:
    for lines in line_batches(path):
        if key == "states":
            yield from zip(lines, scanned_records(lines, shape), strict=True)
            continue
        for number, line in lines.items():
            record = parse_record(line, number, "frame", key)
            record[key] = blocks.as_floats(record[key])  # held as lists, they cost twice the time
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


def prepare_scanner() -> None:
    """Load it, or compile and store it, before workers fork or tasks start."""
    list(scanned_records({1: b'{"window_id": 0, "states": [[[0, 0, 0]]]}'}, (1, 1, 3)))


def scanned_records(lines: dict[int, bytes], shape: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    """Each line's record. Plain `states` of this shape come as a float32 array."""
    # A number takes two bytes at least, so short lines need no room in the array.
    least_bytes = 2 * math.prod(shape)
    long = {number: line for number, line in lines.items() if len(line) > least_bytes}
    text = np.frombuffer(b"".join([b"\0", *long.values(), bytes(_PADDING)]), np.uint8)
    starts = np.cumsum([1, *map(len, long.values())])[:-1]
    keys = [line.find(_KEY) + len(_KEY) for line in long.values()]
    places, poses = starts + np.array(keys, np.int64), np.empty((len(long), *shape), np.float32)
    scan_states(text, places, poses)
    found = zip(keys, (places - starts).tolist(), poses, strict=True)
    scanned = dict(zip(long, found, strict=True))
    for number, line in lines.items():
        key, end, states = scanned.get(number, (0, _GAVE_UP, None))
        try:
            rest = parse_json(line[:key] + _MARKED + line[end:]) if end > _GAVE_UP else None
        except DataError:
            rest = None  # The whole line's error has the right column.
        if isinstance(rest, dict) and rest.get("states") == _MARK and "window_id" in rest:
            yield rest | {"states": states}
        else:
            yield parse_record(line, number, "window_id", "states")


@entry
def scan_states(text: Text, places: NDArray[np.int64], poses: NDArray[np.float32]) -> None:
    """Fill (N, W, J, 3) poses from the `: [[[…]]]` at each place, and move the place to its end."""
    for row in range(len(places)):
        at, pose = _after(text, places[row], _COLON), poses[row]
        for frame in range(pose.shape[0]):
            at = _after(text, at, _COMMA if frame else _OPEN)
            for joint in range(pose.shape[1]):
                at = _after(text, at, _COMMA if joint else _OPEN)
                for axis in range(3):
                    at = _after(text, at, _COMMA if axis else _OPEN)
                    if at != _GAVE_UP:
                        at, pose[frame, joint, axis] = _number(text, _past_spaces(text, at))
                at = _after(text, at, _CLOSE)
            at = _after(text, at, _CLOSE)
        places[row] = _after(text, at, _CLOSE)


@kernel
def _number(text: Text, at: int) -> tuple[int, np.float32]:
    """The float32 nearest to the float64 nearest to a JSON number, as the general parser gives."""
    is_negative = _byte(text, at) == _MINUS
    start = at + is_negative
    at, digits, kept = _digits(text, start, 0)
    is_valid = kept == at - start and (kept == 1 or (kept > 1 and _byte(text, start) != _ZERO))
    whole_end, power = at, 0
    if _byte(text, at) == _POINT:
        at += 1
        while digits < 10**10:
            eight = _eight_digits(text, at)
            if eight < 0:
                break
            digits, power, at = 10**8 * digits + eight, power - 8, at + 8
        at, digits, kept = _digits(text, at, digits)
        power -= kept
        is_valid &= at > whole_end + 1
    if _byte(text, at) | 0x20 == _E:  # in either case
        sign = _byte(text, at + 1)
        at, exponent, kept = _digits(text, at + 1 + (sign in (_MINUS, _PLUS)), 0)
        power += -exponent if sign == _MINUS else exponent
        is_valid &= 0 < kept < 18
    if not is_valid or abs(power) > _MOST_POWER:
        return _GAVE_UP, np.float32(0)
    # A whole number has no negative zero.
    is_negative &= (digits != 0) | (at != whole_end)
    value = digits * _POWERS_OF_TEN[np.uint64(power + _MOST_POWER)] * (1 - 2 * is_negative)
    # Only a value almost halfway between two float32s needs its exact float64.
    low, high = np.float32(value * (1 - _DOUBT)), np.float32(value * (1 + _DOUBT))
    return (at if low == high else _GAVE_UP), low


@kernel
def _digits(text: Text, at: int, value: int) -> tuple[int, int, int]:
    """Where a run of digits ends, the value with those appended that fit, and how many did."""
    kept = 0
    while _ZERO <= _byte(text, at) <= _ZERO + 9:
        if value < 10**17:
            value, kept = 10 * value + _byte(text, at) - _ZERO, kept + 1
        at += 1
    return at, value, kept


@kernel
def _eight_digits(text: Text, at: int) -> int:
    """Their value, from one 64-bit word; -1 if any of the next eight bytes is no digit."""
    word = 0
    for index in range(8):
        word |= _byte(text, at + index) << 8 * index
    word ^= _ZERO * _EACH_BYTE
    if word & ~(0x0F * _EACH_BYTE) or (word + 6 * _EACH_BYTE) & (0x10 * _EACH_BYTE):
        return -1
    pairs = (10 * word + (word >> 8)) & 0x00FF00FF00FF00FF
    fours = (100 * pairs + (pairs >> 16)) & 0x0000FFFF0000FFFF
    return (10_000 * fours + (fours >> 32)) & 0xFFFFFFFF


@kernel
def _after(text: Text, at: int, mark: int) -> int:
    """Past a mark that must come next. Having given up, it stays so: the first byte is no mark."""
    if _byte(text, at) == mark:
        return at + 1
    at = _past_spaces(text, at)
    return at + 1 if _byte(text, at) == mark else _GAVE_UP


@kernel
def _past_spaces(text: Text, at: int) -> int:
    while _byte(text, at) == _SPACE or _byte(text, at) == _TAB:
        at += 1
    return at


@kernel
def _byte(text: Text, at: int) -> int:
    # An unsigned index spares numba the test for a negative one.
    return np.int64(text[np.uint64(at)])  # type: ignore[return-value]
