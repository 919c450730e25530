"""The scores in a detector's file, however it is laid out: of a person, or of each joint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers.containers import open_arrays
from posetok.readers.keys import FEWEST_POINTS, listing
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import (
    COLUMNS,
    CONFIDENCE_NAMES,
    COUNTERS,
    column_choices,
    marks_frames,
    ticks_per_second,
)
from posetok.readers.tables.csv import numeric_header
from posetok.readers.tables.delimited import (
    INDEX,
    csv_numbers,
    csv_tables,
    named_header,
    no_header,
    numbered_lines,
)
from posetok.readers.tables.points import body_points, numbered_order, point_and_part
from posetok.readers.tables.table import Table
from posetok.readers.text import parse_numbers, read_json, simple_name, text_lines

_PRESENCE_KEYS = ("presence", "score", "scores", "confidence", "conf")
_SCORE_KEYS = (*COLUMNS["confidence"], "keypointscore")
_KEYPOINT_KEYS = ("keypoints", "keypoints2d", "posekeypoints2d", "landmarks")


@dataclass(frozen=True)
class JointScores:
    scores: NDArray  # (rows, points)
    pixels: NDArray | None = None  # (rows, points, 2), which show the points' order
    names: tuple[str, ...] | None = None
    frames: NDArray | None = None  # (rows,) numbers, counted from 0


def read_presence(
    path: Path, frames: int, fps: float, settings: SourceSettings
) -> tuple[NDArray | None, NDArray]:
    """Frame numbers, if the file has them, and scores."""
    if path.suffix == ".npy":
        with open_arrays(path) as named:
            arrays = list(named.values())
            if len(arrays) != 1 or arrays[0].shape[1:] not in ((), (1,)) or not arrays[0].shape:
                raise DataError(f"expected one score a frame, got {', '.join(map(str, arrays))}")
            return None, arrays[0].read(np.float32).ravel()
    if path.suffix == ".json":
        document = read_json(path)
        if isinstance(document, dict):
            document = next((document[n] for n in _PRESENCE_KEYS if n in document), document)
        if not isinstance(document, list):
            raise DataError("expected a list of scores, one a frame")
        return None, parse_numbers(document, lambda index: f"item {index + 1}")
    lines = [line.strip() for line in "".join(text_lines(path)).rstrip().splitlines()]
    if any(mark in line for line in lines[:50] for mark in ",;\t"):
        return _presence_columns(path, fps, settings)
    if "" in lines:
        raise DataError(f"line {lines.index('') + 1} is blank. Remove it, or write 0 for nobody")
    header = bool(lines) and simple_name(lines[0]) in _PRESENCE_KEYS
    # pandas heads a column that has no name with 0, which would delay every score by a frame.
    header |= len(lines) == frames + 1 and lines[0] == "0" and "0" not in lines[1:]
    return None, parse_numbers(lines[header:], lambda index: f"line {index + header + 1}")


def _presence_columns(
    path: Path, fps: float, settings: SourceSettings
) -> tuple[NDArray | None, NDArray]:
    if not (header := named_header(path, lambda cells: _key(cells, _PRESENCE_KEYS))):
        raise DataError(no_header(path, "a column named score, and perhaps frame"))
    score, frame, time = (
        _key(header.names, names) for names in (_PRESENCE_KEYS, COLUMNS["frame"], COLUMNS["time"])
    )
    loose = column_choices(header.names, "frame", SourceSettings())
    counter = next(iter(loose), _key(header.names, COUNTERS))
    parts = [np.empty((2, 0))]
    for table in csv_tables(numbered_lines(path), header):
        if time and not frame:
            marks = np.round(table.seconds(time, ticks_per_second(time, settings)) * fps)
        else:
            marks = table.numbers(frame or counter or "") - settings.first_frame
        parts.append(np.stack([marks, table.numbers(str(score))]))
    marks, scores = np.concatenate(parts, axis=1)
    if counter and not (frame or time) and (np.diff(marks) != 1).any():
        raise DataError(
            f"its index skips or repeats numbers. If {counter!r} holds frames, name it frame"
        )
    return marks if frame or time else None, scores


def read_joint_scores(path: Path, settings: SourceSettings) -> JointScores:
    if path.suffix == ".json":
        found = _of_json(read_json(path), settings)
    elif path.suffix in (".npy", ".npz"):
        with open_arrays(path) as arrays:
            found = _of_arrays(arrays, settings)
    else:
        found = _of_csv(path, settings)
    if found.frames is not None and found.frames.shape != found.scores.shape[:1]:
        raise DataError(f"it has {found.frames.size} frame numbers for {len(found.scores)} rows")
    if ((found.scores < -0.05) & (found.scores != -1)).any():  # -1 is a usual "not found"
        raise DataError(
            "it has negative values where the scores should be, as 3D positions do. "
            "Give the 2D detector's output"
        )
    return found


def _of_grid(values: NDArray, is_flat: bool = False) -> JointScores:
    shape = values.shape
    if values.ndim == 4 or (values.ndim == 3 and shape[2] >= FEWEST_POINTS):
        if 1 not in shape[:2]:
            raise DataError(
                f"shape {shape} seems to hold several people. Save a file for each, named as "
                "their tracks are"
            )
        values = values[0] if shape[0] == 1 else values[:, 0]
    if is_flat and values.ndim == 2 and values.shape[1] % 3 == 0:
        values = values.reshape(len(values), -1, 3)
    if values.ndim == 2:
        return JointScores(values)
    if values.ndim == 3 and values.shape[2] in (1, 3, 4):
        return JointScores(values[..., -1], values[..., :2] if values.shape[2] > 1 else None)
    raise DataError(
        f"expected scores of shape (time, joint), or (time, joint, 3) with x, y and score, "
        f"got {shape}"
    )


def _of_arrays(arrays: Mapping[str, Any], settings: SourceSettings) -> JointScores:
    grids = {key: array for key, array in arrays.items() if len(array.shape) >= 2}
    scores, points = (_key(grids, names) for names in (_SCORE_KEYS, _KEYPOINT_KEYS))
    if (key := scores or points or (next(iter(grids)) if len(grids) == 1 else None)) is None:
        shapes = listing({key: array.shape for key, array in arrays.items()})
        raise DataError(f"expected one array, or one named scores or keypoints, got {shapes}")
    found = _of_grid(grids[key].read(np.float32))
    if scores and points:
        found = _with_pixels(found, grids[points].read(np.float32))
    if frame := _key(arrays, COLUMNS["frame"]):
        found = replace(found, frames=arrays[frame].read().ravel() - settings.first_frame)
    return found


def _of_json(document: Any, settings: SourceSettings) -> JointScores:
    """A nested list, an object of such lists, or a record for each frame."""
    by_frame = isinstance(document, list) and any(isinstance(row, dict) for row in document[:1])
    whole = document if isinstance(document, dict) else {"scores": document}
    records = document if by_frame else [whole]
    table = Table.of_records(records, range(1, len(records) + 1), "record")

    def values(name: str) -> NDArray:
        grid = table.dense(name)[0]
        return grid if by_frame else grid[0]

    nested = [name for name in table.columns if table.shape(name)]
    scores, points = (_key(nested, names) for names in (_SCORE_KEYS, _KEYPOINT_KEYS))
    if (key := scores or points) is None:
        raise DataError(
            f"expected a list named scores or keypoints, got {list(table.columns)[:30]}"
        )
    found = replace(_of_grid(values(key), is_flat=not scores), names=table.dense(key)[1])
    if scores and points:
        found = _with_pixels(found, values(points))
    if frame := _key(table.columns, COLUMNS["frame"]):
        found = replace(found, frames=values(frame) - settings.first_frame)
    return found


def _of_csv(path: Path, settings: SourceSettings) -> JointScores:
    """A column for each joint: under its name, beside its x and y, or under no header."""
    header = numeric_header(path, FEWEST_POINTS)
    spelled = {name: point_and_part(name) for name in header.names}
    columns = {s[0]: name for name, s in spelled.items() if s and s[1] in CONFIDENCE_NAMES}
    if len(columns) < FEWEST_POINTS:
        if sum(bool(s and s[1] == "y") for s in spelled.values()) >= FEWEST_POINTS:
            raise DataError("it has positions but no scores, in columns such as nose_score")
        columns = {n: n for n in header.names if n not in ("", INDEX) and not marks_frames(n)}
    points = body_points(list(columns))
    order = numbered_order(list(points))
    frame = _key(header.names, COLUMNS["frame"]) or (INDEX if INDEX in header.names else None)
    wanted = [columns[point] for point in order or points] + ([frame] if frame else [])
    values = csv_numbers(path, header, wanted)
    first_frame = 0 if frame == INDEX else settings.first_frame
    return JointScores(
        values[:, :-1] if frame else values,
        names=None if order else tuple(points.values()),
        frames=values[:, -1] - first_frame if frame else None,
    )


def _with_pixels(found: JointScores, points: NDArray) -> JointScores:
    if points.shape[-1] not in (2, 3) or points.size != found.scores.size * points.shape[-1]:
        return found
    return replace(found, pixels=points.reshape(*found.scores.shape, -1)[..., :2])


def _key(keys: Iterable[str], names: tuple[str, ...]) -> str | None:
    simple = {simple_name(key.rpartition(".")[2]): key for key in keys}
    return next((simple[name] for name in names if name in simple), None)
