"""Frames, windows and tokens from JSON lines."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, TextIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.own_text import TEXT_COLUMNS
from posetok.formats.records import channels
from posetok.formats.records.blocks import refuse_other_body
from posetok.formats.records.window_sieve import WindowSieve
from posetok.pose.body import Body
from posetok.pose.track import Frames, Windows

MAX_LINE_CHARS = 16 * 2**20
_BATCH_LINES = 2048
_BATCH_FRAMES = 2048
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]


def read_windows(path: Path, video_id: str, sieve: WindowSieve) -> Iterator[Windows]:
    frames, joints, _ = sieve.shape
    decode = _strict_window_decoder(frames, joints).decode
    rows: list[tuple[int, NDArray, Any]] = []
    for number, line in _lines(path):
        try:
            window = decode(line)
        except (msgspec.DecodeError, RecursionError):
            # NaN, null, a wrong shape or broken JSON: the slow parser tells which.
            with _at_line(number):
                record = _record(line, "window_id")
                window_id = _whole_number(record, "window_id")
                poses = sieve.array(window_id, record.get("states", "absent"))
        else:
            record, window_id = msgspec.structs.asdict(window), window.window_id
            poses = _flattened(window.states)
        if texts := [name for name in TEXT_COLUMNS if record.get(name)]:
            sieve.see_columns(texts)
        if poses is not None:
            rows.append((window_id, poses, record.get(channels.COLUMN)))
        if len(rows) * frames >= _BATCH_FRAMES:
            yield from sieve.sift(_windows(video_id, rows))
            rows = []
    if rows:
        yield from sieve.sift(_windows(video_id, rows))


def read_frames(path: Path, video_id: str, body: Body) -> Iterator[Frames]:
    rows: list[tuple[int, Any, Any, Any]] = []
    for number, line in _lines(path):
        with _at_line(number):
            record = _record(line, "frame", "joints")
        joints = None
        try:
            joints = np.array(record["joints"], np.float32)
            joints = joints.reshape(len(body.joints), 3)
            presence = np.float32(record.get("presence"))
        except (ValueError, TypeError) as error:
            refuse_other_body("frames", np.shape(joints), body)
            with _at_line(number):
                raise DataError(f"`joints` is not {len(body.joints)} by 3 numbers") from error
        with _at_line(number):
            frame = _whole_number(record, "frame")
        rows.append((frame, joints, presence, record.get(channels.COLUMN)))
        if len(rows) == _BATCH_LINES:
            yield _frames(video_id, rows)
            rows = []
    if rows:
        yield _frames(video_id, rows)


def read_tokens(path: Path) -> Iterator[list[dict[str, Any]]]:
    records = []
    for number, line in _lines(path):
        with _at_line(number):
            records.append(_record(line, "token_str"))
        if len(records) == _BATCH_LINES:
            yield records
            records = []
    if records:
        yield records


def first_keys(path: Path) -> list[str]:
    return next((list(_record(line)) for _, line in _lines(path)), [])


def _frames(video_id: str, rows: list[tuple[int, Any, Any, Any]]) -> Frames:
    frame_ids, poses, presence, stored = zip(*rows, strict=True)
    found = dict(channels.stacked_channels(stored))
    if not np.isnan(presence).all():
        found["presence"] = np.array(presence)
    return Frames(video_id, np.array(frame_ids), np.array(poses), found)


def _windows(video_id: str, rows: list[tuple[int, NDArray, Any]]) -> Windows:
    ids, poses, stored = zip(*rows, strict=True)
    with np.errstate(over="ignore"):
        array = np.array(poses, np.float32)
    found = channels.stacked_channels(stored, array.shape[1])
    return Windows(video_id, np.array(ids, np.int64), array, found)


def _flattened(frames: tuple) -> NDArray[np.float64]:
    """MessagePack lays nested floats out evenly, four times as fast as Python can flatten them."""
    packed, joints = msgspec.msgpack.encode(frames), len(frames[0])
    step = 3 + 28 * joints  # a list of 16 or more has 3 header bytes; a joint, 1; a float, 1
    start = len(packed) - len(frames) * step + 5
    return np.ndarray((len(frames), joints, 3), ">f8", packed, start, (step, 28, 9))


@cache
def _strict_window_decoder(frames: int, joints: int) -> "msgspec.json.Decoder[Any]":
    frame = GenericAlias(tuple, (tuple[float, float, float],) * joints)
    fields: list[Any] = [("window_id", _Int64), ("states", GenericAlias(tuple, (frame,) * frames))]
    fields += [(name, Any, None) for name in (channels.COLUMN, *TEXT_COLUMNS)]
    return msgspec.json.Decoder(msgspec.defstruct("Window", fields, gc=False))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    with _open(path) as file:
        # The default is less than a window's line, which more than doubles the cost of reading.
        file._CHUNK_SIZE = 2**17  # type: ignore[attr-defined]
        try:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARS), ""), 1):
                if len(line) == MAX_LINE_CHARS:
                    raise DataError(f"line {number} is over 16 MiB. Write one record on each line")
                if not line.isspace():
                    yield number, line
        except UnicodeDecodeError as error:
            number += 1 + error.object.count(b"\n", 0, error.start)
            raise DataError(f"line {number} is not UTF-8 text. Save the file as UTF-8") from error


def _open(path: Path) -> TextIO:
    if path.suffix not in (".gz", ".zst"):
        return path.open(encoding="utf-8-sig")
    import pyarrow as pa

    return io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig")


@contextmanager
def _at_line(number: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"line {number}: {error}. Correct or remove that line") from error


def _record(line: str, *required: str) -> dict[str, Any]:
    try:
        record = json.loads(line.strip())
    except (ValueError, RecursionError) as error:
        if "\0" in line:
            raise DataError("it has zero bytes, so it is damaged or not UTF-8") from error
        cause = str(error).replace("line 1 ", "")
        raise DataError(f"not one whole JSON record ({cause})") from error
    if not isinstance(record, dict):
        raise DataError("not a JSON object")
    if missing := [key for key in required if key not in record]:
        raise DataError(f"the record has no `{missing[0]}`; its keys are {list(record)[:10]}")
    return record


def _whole_number(record: dict[str, Any], key: str) -> int:
    try:
        value = record[key]
        return msgspec.convert(
            int(value) if isinstance(value, str) else value, _Int64, strict=False
        )
    except ValueError as error:
        raise DataError(f"`{key}` is {record[key]!r:.40}, not a whole number") from error
