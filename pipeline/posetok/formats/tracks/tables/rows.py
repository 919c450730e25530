"""What the rows of a table mean: a frame each or a video each, and which column is what."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.tracks import limits
from posetok.formats.tracks.arrays.keys import (
    FEWEST_POINTS,
    check_pose_shape,
    choose_pose_key,
    flat_width,
    listing,
    pose_like,
)
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings, parse_rate
from posetok.formats.tracks.tables.columns import (
    FRAME_MARKS,
    column_choices,
    has_role,
    ticks_per_second,
)
from posetok.formats.tracks.tables.gather import Owner, Rows, gather
from posetok.formats.tracks.tables.lookalikes import Lookalikes
from posetok.formats.tracks.tables.table import Table
from posetok.formats.tracks.tables.wide import Wide, find_wide
from posetok.formats.tracks.text import simple_name

_POSE_NAME = re.compile("joint|keypoint|landmark|pose|position", re.IGNORECASE)
_NO_NUMBERS = re.compile(r"(?:[][, ]|None)*+")


def table_clips(tables: Iterable[Table], settings: SourceSettings) -> Iterator[Clip]:
    return gather(_all_rows(tables, settings), settings)


def describe_table(tables: Iterable[Table]) -> list[str]:
    """The columns of the first rows."""
    for table in tables:
        wide = find_wide(tuple(table.columns))
        of_points = set(chain(*wide.columns)) if wide else ()
        lines = [
            f"{n}: {table.shape(n) or 'one value'} a row"
            for n in table.columns
            if n not in of_points
        ]
        if wide:
            names = ", ".join(wide.names or ["numbered"])
            lines.append(f"{len(wide.columns)} points in columns: {names}")
        return lines
    return ["no rows"]


def _all_rows(tables: Iterable[Table], settings: SourceSettings) -> Iterator[Rows]:
    tables = iter(tables)
    source: str | Wide | None = None
    shapes: dict[str, tuple[int, ...]] = {}
    seen: list[Table] = []  # a video may well begin with nobody in it
    nobody = True
    for table in tables:
        shapes |= {name: table.shape(name) for name in table.columns}
        if (source := _pose_source(shapes, settings)) is not None:
            seen.append(table)
            break
        nobody = nobody and _has_only_empty_poses(table, settings)
        kept = {name: column for name, column in table.columns.items() if has_role(name, settings)}
        seen.append(replace(table, columns=kept))
        limits.check_limit(table.places[-1], limits.MAX_FRAMES, "rows before the first pose")
    if source is None and not nobody:
        choose_pose_key(shapes, settings.key, dimensions=2)  # it may have a better reason
        raise DataError(f"found no joint positions among {listing(shapes)}")
    if isinstance(source, str) and _holds_videos(seen[-1], source):
        for table in chain(seen, tables):
            yield from (_video_row(table.row(i), source, settings) for i in range(len(table)))
    else:
        lookalikes = Lookalikes(settings)
        for table in chain(seen, tables):
            rows = _frame_rows(table, source, settings)
            if np.isnan(rows.marks[:, :2]).all():
                lookalikes.check(table, rows.owners)
            yield rows


def _pose_source(shapes: dict[str, tuple[int, ...]], settings: SourceSettings) -> str | Wide | None:
    if settings.key is not None:
        return settings.key if shapes.get(settings.key) else None
    planar = (
        shape[-1] == 2 and shape[-2] >= FEWEST_POINTS for shape in shapes.values() if shape[1:]
    )
    if any(map(pose_like, shapes.values())) or any(planar):
        return choose_pose_key(shapes, None, dimensions=2)
    flat = [name for name, shape in shapes.items() if shape == (flat_width(settings),)]
    if len(flat) == 1 and "betas" not in shapes:
        return flat[0]
    return find_wide(tuple(shapes))


def _has_only_empty_poses(table: Table, settings: SourceSettings) -> bool:
    names = [settings.key] if settings.key else filter(_POSE_NAME.search, table.columns)
    return any(name in table.columns and _has_no_numbers(table, name) for name in names)


def _has_no_numbers(table: Table, name: str) -> bool:
    return not table.shape(name) and all(_NO_NUMBERS.fullmatch(v or "") for v in table.labels(name))


def _holds_videos(table: Table, key: str) -> bool:
    """Lists of poses are videos, but for a list of one beside a frame number: that is a person."""
    if len(table.shape(key)) < 3:
        return False
    marks = (name for name in table.columns if simple_name(name) in FRAME_MARKS)
    return table.shape(key)[0] > 1 or all(table.shape(name) for name in marks)


def _column(table: Table, role: str, settings: SourceSettings, depth: int = 0) -> str | None:
    """The column with this role, whose values are lists nested `depth` deep."""
    choices = column_choices(table.columns, role, settings)
    return next((name for name in choices if len(table.shape(name)) == depth), None)


def _frame_rows(table: Table, source: str | Wide | None, settings: SourceSettings) -> Rows:
    poses, names = None, None
    if isinstance(source, Wide):
        poses, names = source.poses(table), source.names
    elif source is not None and source in table.columns and not _has_no_numbers(table, source):
        poses, names = table.dense(source)
        if poses.shape[1:] == (flat_width(settings),):
            poses = poses.reshape(len(table), -1, 3)
        elif poses.ndim == 4 and poses.shape[1] == 1:
            poses = poses[:, 0]
    if poses is not None:
        name = _column(table, "confidence", settings, depth=1)
        scores = table.dense(name)[0] if name else None
        poses = _with_confidence(poses, scores, table, source, settings)
    columns = [_column(table, role, settings) for role in ("frame", "time", "presence")]
    marks = [table.numbers(name) if name else None for name in columns]
    owners = _owners(table, _column(table, "video", settings), settings)
    return Rows(owners, _marks(len(table), marks, columns[1], settings), poses, names)


def _video_row(row: Table, key: str, settings: SourceSettings) -> Rows:
    poses, names = None, None
    frames = 0
    if key in row.columns and not _has_no_numbers(row, key):
        values, names = row.dense(key)
        poses = values[0]
        name = _column(row, "confidence", settings, depth=2)
        scores = row.dense(name)[0][0] if name else None
        poses = _with_confidence(poses, scores, row, key, settings)
        frames = len(poses)
    if (name := _column(row, "frame", settings)) and simple_name(name) == "frame":
        raise DataError(
            f"{row.where(0, key)} has {frames} poses for one frame. "
            "Save a row for each person and frame, with a person_id"
        )
    columns = [_column(row, role, settings, depth=1) for role in ("frame", "time", "presence")]
    marks = [row.dense(name, np.float64)[0][0] if name and frames else None for name in columns]
    for name, given in zip(columns, marks, strict=True):
        if given is not None and given.shape != (frames,):
            raise DataError(f"{row.where(0, str(name))} has shape {given.shape} for {frames} poses")
    if marks[0] is None:  # so that a second row with this id is refused, not appended
        marks[0] = np.arange(frames) + settings.first_frame
    video = _column(row, "video", settings) or _column(row, "row", settings)
    owners = _owners(row, video, settings)
    return Rows(owners, _marks(frames, marks, columns[1], settings), poses, names)


def _with_confidence(
    poses: NDArray, scores: NDArray | None, table: Table, source: object, settings: SourceSettings
) -> NDArray:
    where = table.where(0, source) if isinstance(source, str) else "the table"
    seen = f"{where} has poses of shape {poses.shape[1:]}"
    if poses.ndim != 3:
        raise DataError(f"{seen}, but expected (joint, xyz). Choose another column with --key")
    check_pose_shape(poses.shape, seen, settings)
    if scores is None:
        return poses
    if scores.shape != poses.shape[:2]:
        raise DataError(
            f"{seen} but confidence of shape {scores.shape[1:]}; see source.confidence_key"
        )
    return np.concatenate([poses[..., :3], scores[..., None]], axis=2)


def _marks(
    count: int, values: list[NDArray | None], time_column: str | None, settings: SourceSettings
) -> NDArray[np.float64]:
    marks = np.stack([np.full(count, np.nan) if v is None else v for v in values], axis=1)
    marks[:, 0] -= settings.first_frame
    marks[:, 1] /= ticks_per_second(time_column or "", settings)
    return marks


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
