"""One JSON document: MMPose's results, a list of rows as in JSONL, or one such row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from posetok.errors import DataError
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import COLUMNS, marks_frames
from posetok.readers.tables.rows import describe_table, table_clips
from posetok.readers.tables.table import Table
from posetok.readers.text import read_json, simple_name

_BATCH_ROWS = 1024
_OF_A_VIDEO = {*COLUMNS["video"], *COLUMNS["person"], *COLUMNS["fps"]}


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    return table_clips(_tables(read_json(path)), settings)


def contents(path: Path) -> list[str]:
    document = read_json(path)
    kind = [] if _mmpose_frames(document) is None else ["MMPose results"]
    return kind + describe_table(_tables(document))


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
    """The object as one row, unless it wraps a list of numbered frames."""
    lists = [
        value
        for value in document.values()
        if isinstance(value, list)
        and value
        and all(isinstance(row, dict) for row in value)
        and any(map(marks_frames, value[0]))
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
