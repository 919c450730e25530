"""JSON Lines, plain or compressed, and one JSON document: rows, or a tool's results."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import COLUMNS, marks_frames
from posetok.readers.tables.rows import describe_table, table_clips
from posetok.readers.tables.table import Table
from posetok.readers.text import read_json, simple_name
from posetok.store.blocks import damaged
from posetok.store.json_text import CODECS, line_batches, parse_json

_BATCH_ROWS = 1024
_LONG_LINE_BYTES = 1 << 20
_TEXT_OR_NOT_FINITE = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')
_OF_A_VIDEO = {*COLUMNS["video"], *COLUMNS["person"], *COLUMNS["fps"]}
_LANDMARKS = ("worldlandmarks", "poseworldlandmarks", "landmarks", "poselandmarks")
_MOST_PEOPLE = 7  # a longer list of poses is a video


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    is_document = path.suffix.lower() == ".json"
    tables = _tables(read_json(path)) if is_document else line_tables(path)
    return table_clips(_people_apart(tables), settings)


def contents(path: Path) -> list[str]:
    if path.suffix.lower() != ".json":
        return describe_table(line_tables(path))
    document = read_json(path)
    kind = [] if _mmpose_frames(document) is None else ["MMPose results"]
    return kind + describe_table(_tables(document))


def line_tables(path: Path) -> Iterator[Table]:
    file_bytes = path.stat().st_size
    if path.suffix.lower() in CODECS and not file_bytes:
        raise damaged("it has no bytes")
    check_size = partial(limits.check_expansion, file_bytes=file_bytes)
    for lines in line_batches(path, limits.MAX_JSON_BYTES, check_size):
        last = max(lines, default=0)  # only a batch's last line can be long
        video = _long_line(lines[last]) if len(lines.get(last, b"")) > _LONG_LINE_BYTES else None
        if numbers := list(lines)[: -1 if video else None]:
            yield Table.of_records([parse_json(lines[n], n) for n in numbers], numbers, "line")
        if video:
            yield Table(video, [last])


def _long_line(line: bytes) -> dict[str, pa.Array | list] | None:
    """A whole video's columns, parsed in parts to spare an object for each number, if regular."""
    if b"NaN" in line or b"Infinity" in line:
        line = _TEXT_OR_NOT_FINITE.sub(lambda match: match[1] or b"null", line)
    with suppress(
        msgspec.DecodeError, ValueError, pa.ArrowException, OverflowError, RecursionError
    ):
        fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
        return {name: _column(value) for name, value in fields.items()}
    return None


def _column(value: msgspec.Raw) -> pa.Array | list:
    if len(value) < _LONG_LINE_BYTES or memoryview(value)[:1] != b"[":
        return [parse_json(bytes(value))]
    items = msgspec.json.decode(value, type=list[msgspec.Raw])
    parts = [
        pa.table({"items": parse_json(b"[%b]" % b",".join(items[start : start + _BATCH_ROWS]))})
        for start in range(0, len(items) + 1, _BATCH_ROWS)
    ]
    values = pa.concat_tables(parts, promote_options="permissive")["items"].combine_chunks()
    return pa.ListArray.from_arrays([0, len(items)], values)


def _people_apart(tables: Iterator[Table]) -> Iterator[Table]:
    """MediaPipe's Tasks give a result for each frame, with a list of the people in it."""
    first: list[Table] = []  # up to the first in which somebody is seen
    key: str | None = None
    shape: tuple[int, ...] = ()
    for table in tables:
        first.append(table)
        key = _landmarks_key(table.columns)
        if key is None or (shape := table.shape(key)):
            break
    if key is None or len(shape) != 3 or shape[0] > _MOST_PEOPLE:
        yield from chain(first, tables)
        return
    done = 0
    for table in chain(first, tables):
        people = [cell if isinstance(cell, list) and cell else [None] for cell in table.values(key)]
        rows = [row for row, poses in enumerate(people) for _ in poses]
        columns = {
            name: [values[row] for row in rows]
            for name in table.columns
            if simple_name(name) not in _LANDMARKS and (values := table.values(name))
        }
        if not any(map(marks_frames, columns)):
            columns["frame"] = [done + row for row in rows]
        columns[key] = list(chain(*people))
        columns["person"] = [who if pose else None for p in people for who, pose in enumerate(p)]
        yield Table(columns, [table.places[row] for row in rows], table.place_name)
        done += len(table)


def _landmarks_key(names: Iterable[str]) -> str | None:
    """None too where ids tell the people apart, or a row may be a short video."""
    simple = {simple_name(name): name for name in names}
    videos = () if any(map(marks_frames, simple)) else (*COLUMNS["video"], *COLUMNS["row"])
    if simple.keys().isdisjoint((*COLUMNS["person"], *videos)):
        return next((simple[name] for name in _LANDMARKS if name in simple), None)
    return None


def _tables(document: object) -> Iterator[Table]:
    records: list
    if (frames := _mmpose_frames(document)) is not None:
        records = list(_mmpose_rows(frames, from_demo=isinstance(document, dict)))
    elif isinstance(document, list) and not any(isinstance(item, list) for item in document):
        records = document
    elif isinstance(document, dict):
        records = _rows_of_object(document)
    else:
        records = [{"joints": document} if isinstance(document, list) else document]
    for start in range(0, len(records), _BATCH_ROWS):
        batch = records[start : start + _BATCH_ROWS]
        yield Table.of_records(batch, range(start + 1, start + 1 + len(batch)), "record")


def _rows_of_object(document: dict) -> list:
    """The object as one row, unless it wraps a list of frames."""
    lists = [
        value
        for value in document.values()
        if isinstance(value, list)
        and value
        and all(isinstance(row, dict) for row in value)
        and (any(map(marks_frames, value[0])) or _landmarks_key(value[0]))
        and any(isinstance(cell, list | dict) for row in value for cell in row.values())
    ]
    if len(lists) == 1:
        shared = {name: v for name, v in document.items() if simple_name(name) in _OF_A_VIDEO}
        return [shared | row for row in lists[0]]
    if (
        document.keys() >= {"columns", "data"}
        or (_is_numbered(document) and all(isinstance(v, dict) for v in document.values()))
        or (document and all(map(_is_numbered, document.values())))
    ):
        raise DataError(
            "expected a list of rows, not an object of columns or of numbered rows. "
            'From pandas, save it with to_json(orient="records")'
        )
    return [document]


def _is_numbered(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(name.isdecimal() for name in value)


def _mmpose_frames(document: Any) -> list | None:
    """The demo script wraps the frames in `instance_info`; the inferencer saves them bare."""
    if isinstance(document, dict):
        return document.get("instance_info")
    first = document[0] if isinstance(document, list) and document else None
    return document if isinstance(first, dict) and "instances" in first else None


def _mmpose_rows(frames: list, from_demo: bool) -> Iterator[dict]:
    """A row for each instance. MMPose saves no track ids, but sorts a frame's instances by them."""
    try:
        # The demo script counts frames from 1, and the inferencer from 0.
        first = int(from_demo and all(frame["frame_id"] > 0 for frame in frames))
        for frame in frames:
            for place, instance in enumerate(frame["instances"] or [{"keypoints": None}]):
                yield {
                    "frame": frame["frame_id"] - first,
                    "person_id": instance.get("track_id", place) if frame["instances"] else None,
                    "keypoints": instance["keypoints"],
                    "keypoint_scores": instance.get("keypoint_scores"),
                }
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(
            "expected MMPose's results for a video, where each frame has a frame_id and "
            f"instances with keypoints ({type(error).__name__}: {error})"
        ) from error
