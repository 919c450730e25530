"""The poses, marks and owners in a table whose layout is known."""

import re
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers.keys import check_pose_shape, flat_width
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.tables.columns import column_choices, is_loose, ticks_per_second
from posetok.readers.tables.gather import Owner, Reading, Rows
from posetok.readers.tables.points import numbered_order
from posetok.readers.tables.table import Grid, Table
from posetok.readers.tables.wide import Wide
from posetok.readers.text import simple_name

_NO_NUMBERS = re.compile(r"(?:[][, ]|None)*+")
_MARKS = ("frame", "time", "presence")
# Where the poses are: in one column, in a column for each axis, or in one for each point.
Source = str | Wide | tuple[str, ...] | None


def has_no_numbers(table: Table, name: str) -> bool:
    return not table.shape(name) and all(_NO_NUMBERS.fullmatch(v or "") for v in table.labels(name))


def frame_rows(table: Table, source: Source, settings: SourceSettings) -> Rows:
    """A row is a frame. Without a source, only its marks and owner are read."""
    grid = None
    if isinstance(source, tuple):
        table, source = _with_one_pose_column(table, source), "pose"
    if isinstance(source, Wide):
        grid = Grid(source.poses(table), source.names, False)
    elif source is not None and source in table.columns and not has_no_numbers(table, source):
        grid = table.dense(source)
        if grid.values.shape[1:] == (flat_width(settings),):
            grid = grid._replace(values=grid.values.reshape(len(table), -1, 3))
        elif grid.values.ndim == 4 and grid.values.shape[1] == 1:
            grid = grid._replace(values=grid.values[:, 0])
    if grid is not None:
        name = _column(table, "confidence", settings, depth=1)
        grid = _poses(grid, table.dense(name) if name else None, table, source, settings)
    columns = [_column(table, role, settings) for role in _MARKS]
    marks = np.full((len(table), 3), np.nan)
    for index, name in enumerate(columns):
        with _unless_loose(name, settings):
            if name and _MARKS[index] == "time":
                marks[:, index] = table.seconds(name, ticks_per_second(name, settings))
            elif name:
                marks[:, index] = table.numbers(name)
    marks[:, 0] -= settings.first_frame or table.stated.first_frame or 0
    return _rows(table, _column(table, "video", settings), marks, columns, grid, settings)


def video_row(row: Table, key: str, settings: SourceSettings) -> Rows:
    """A row is a whole video."""
    grid, frames = None, 0
    if key in row.columns and not has_no_numbers(row, key):
        name = _column(row, "confidence", settings, depth=2)
        grid = _poses(_only(row, key), _only(row, name) if name else None, row, key, settings)
        frames = len(grid.values)
    if (name := _column(row, "frame", settings)) and simple_name(name) == "frame":
        raise DataError(
            f"{row.where(0, key)} has {frames} poses for one frame. "
            "Save a row for each person and frame, with a person_id"
        )
    columns = [_column(row, role, settings, depth=1) for role in _MARKS]
    marks = np.full((frames, 3), np.nan)
    # Numbered, so that a second row with this id is refused, not appended.
    marks[:, 0] = np.arange(frames) + settings.first_frame
    for index, name in enumerate(columns):
        with _unless_loose(name, settings):
            if name and frames:
                given = row.dense(name, np.float64).values[0]
                if given.shape != (frames,):
                    raise DataError(
                        f"{row.where(0, name)} has shape {given.shape} for {frames} poses"
                    )
                marks[:, index] = given
    marks[:, 0] -= settings.first_frame
    marks[:, 1] /= ticks_per_second(columns[1] or "", settings)
    video = _column(row, "video", settings) or _column(row, "row", settings)
    return _rows(row, video, marks, columns, grid, settings)


def _with_one_pose_column(table: Table, points: tuple[str, ...]) -> Table:
    cells = (table.columns.get(name, [None] * len(table)) for name in points)
    values = (column.to_pylist() if isinstance(column, pa.Array) else column for column in cells)
    poses = [dict(zip(points, row, strict=True)) for row in zip(*values, strict=True)]
    return replace(table, columns={**table.columns, "pose": poses})


def _column(table: Table, role: str, settings: SourceSettings, depth: int = 0) -> str | None:
    """The column with this role, whose values are lists nested `depth` deep."""
    choices = column_choices(table.columns, role, settings)
    return next((name for name in choices if len(table.shape(name)) == depth), None)


def _unless_loose(name: str | None, settings: SourceSettings) -> AbstractContextManager:
    """A column that only looks the part may hold anything, such as the names of images."""
    return suppress(DataError) if is_loose(name, settings) else nullcontext()


def _only(row: Table, name: str) -> Grid:
    grid = row.dense(name)
    return grid._replace(values=grid.values[0])


def _poses(
    grid: Grid, scores: Grid | None, table: Table, source: object, settings: SourceSettings
) -> Grid:
    """(frames, points, 3), or 4 with confidence."""
    poses, names, by_number = grid
    where = table.where(0, source) if isinstance(source, str) else "the table"
    seen = f"{where} has poses of shape {poses.shape[1:]}"
    if poses.ndim != 3:
        raise DataError(f"{seen}, but expected (joint, xyz). Choose another column with --key")
    check_pose_shape(poses.shape, seen, settings)
    if scores is not None:
        if scores.values.shape != poses.shape[:2]:
            raise DataError(
                f"{seen} but confidence of shape {scores.values.shape[1:]}; "
                "see source.confidence_key"
            )
        poses = np.concatenate([poses[..., :3], scores.values[..., None]], axis=2)
        by_number |= scores.by_number
    is_object = isinstance(source, str)
    if names and is_object and not _names_any(settings, names) and (order := numbered_order(names)):
        return Grid(poses[:, [names.index(name) for name in order]], None, True)
    return Grid(poses, names, by_number)


def _names_any(settings: SourceSettings, names: tuple[str, ...]) -> bool:
    """Whether the user's own mapping calls some point by its name."""
    rules = (rule if isinstance(rule, list | dict) else [rule] for rule in settings.joints.values())
    used = {simple_name(str(point)) for rule in rules for point in rule}
    return not used.isdisjoint(map(simple_name, names))


def _rows(
    table: Table,
    video: str | None,
    marks: NDArray[np.float64],
    columns: list[str | None],
    grid: Grid | None,
    settings: SourceSettings,
) -> Rows:
    poses, names, by_number = grid or (None, None, False)
    reading = Reading(columns[0], columns[1], table.stated, since=2 if by_number else 1)
    return Rows(_owners(table, video, settings), marks, poses, names, reading)


def _owners(table: Table, video: str | None, settings: SourceSettings) -> list[Owner]:
    person, fps = (_column(table, role, settings) for role in ("person", "fps"))
    videos, people, rates = (table.labels(name) for name in (video, person, fps))
    if video and None in videos:
        raise DataError(f"{table.where(videos.index(None), video)} is empty. Give each row its id")
    # One empty cell makes a data frame write its whole column of ids as 1.0, 2.0.
    people = [who and who.removesuffix(".0") for who in people]
    parsed: dict[str | None, float | None] = {None: None}
    for rate in dict.fromkeys(filter(None, rates)):
        try:
            parsed[rate] = parse_rate(rate)
        except ValueError as error:
            raise DataError(f"{table.where(rates.index(rate), str(fps))}: {error}") from error
    return list(zip(videos, people, map(parsed.get, rates), strict=True))
