"""The scores in a 2D detector's file, however it is laid out."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.keys import FEWEST_POINTS, listing
from posetok.readers.delimited.bare import counts_columns, number_rows
from posetok.readers.delimited.body import csv_tables
from posetok.readers.delimited.header import (
    INDEX,
    Header,
    first_lines,
    named_header,
    no_header,
    numbered_lines,
)
from posetok.readers.readers import npy, npz
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import COLUMNS, CONFIDENCE_NAMES, marks_frames
from posetok.readers.tables.points import body_points, numbered_order
from posetok.readers.tables.table import Table
from posetok.readers.tables.wide import point_and_part
from posetok.readers.text import is_text, read_json, simple_name

_SCORE_KEYS = (*COLUMNS["confidence"], "keypointscore")
_KEYPOINT_KEYS = ("keypoints", "keypoints2d", "posekeypoints2d", "landmarks")


@dataclass(frozen=True)
class JointScores:
    scores: NDArray  # (rows, points)
    pixels: NDArray | None = None  # (rows, points, 2), which show the points' order
    names: tuple[str, ...] | None = None
    frames: NDArray | None = None  # (rows,) numbers, counted from 0


def read_joint_scores(path: Path, settings: SourceSettings) -> JointScores:
    if path.suffix == ".json":
        found = _of_json(read_json(path), settings)
    elif path.suffix == ".npy":
        found = _of_arrays(npy.open_arrays(path), settings)
    elif path.suffix == ".npz":
        with npz.open_arrays(path) as arrays:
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


def _of_arrays(arrays: Any, settings: SourceSettings) -> JointScores:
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

    def values(name: str, dtype: type = np.float32) -> NDArray:
        grid = table.dense(name, dtype).values
        return grid if by_frame else grid[0]

    nested = [name for name in table.columns if table.shape(name)]
    scores, points = (_key(nested, names) for names in (_SCORE_KEYS, _KEYPOINT_KEYS))
    if (key := scores or points) is None:
        raise DataError(
            f"expected a list named scores or keypoints, got {list(table.columns)[:30]}"
        )
    found = replace(_of_grid(values(key), is_flat=not scores), names=table.dense(key).names)
    if scores and points:
        found = _with_pixels(found, values(points))
    if frame := _key(table.columns, COLUMNS["frame"]):
        found = replace(found, frames=values(frame, np.float64) - settings.first_frame)
    return found


def _of_csv(path: Path, settings: SourceSettings) -> JointScores:
    """A column for each joint: under its name, beside its x and y, or under no header."""
    header = named_header(path, lambda cells: sum(map(is_text, cells)) >= FEWEST_POINTS)
    if header is None:
        if not (rows := number_rows(first_lines(numbered_lines(path)), FEWEST_POINTS)):
            raise no_header(path, "a column for each joint")
        first, counted = rows[0], counts_columns(rows[0])
        names = [f"joint_{n}" if c or not counted else "" for n, c in enumerate(first.cells)]
        header = Header(first.number - 1 + counted, first.delimiter, tuple(names))
    spelled = {name: point_and_part(name) for name in header.names}
    columns = {s[0]: name for name, s in spelled.items() if s and s[1] in CONFIDENCE_NAMES}
    if len(columns) < FEWEST_POINTS:
        if sum(bool(s and s[1] == "y") for s in spelled.values()) >= FEWEST_POINTS:
            raise DataError("it has positions but no scores, in columns such as nose_score")
        columns = {n: n for n in header.names if n not in ("", INDEX) and not marks_frames(n)}
    points = body_points(list(columns))
    order = numbered_order(list(points))
    frame = _key(header.names, COLUMNS["frame"]) or (INDEX if INDEX in header.names else None)
    wanted = list(chain((columns[point] for point in order or points), [frame] if frame else []))
    blocks = [np.empty((0, len(wanted)))]
    for table in csv_tables(path, header):
        blocks.append(np.stack([table.numbers(name) for name in wanted], axis=1))
        limits.check_limit(table.places[-1], limits.MAX_FRAMES, "frames")
    values = np.concatenate(blocks)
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


def _key(keys: Any, names: tuple[str, ...]) -> str | None:
    simple = {simple_name(key.rpartition(".")[2]): key for key in keys}
    return next((simple[name] for name in names if name in simple), None)
