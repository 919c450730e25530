"""What the rows of a table mean: a point each, a frame each or a video each."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.keys import (
    FEWEST_POINTS,
    choose_pose_key,
    flat_width,
    listing,
    pose_like,
    refuse_rotations,
)
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import (
    FRAME_MARKS,
    has_role,
    is_loose,
)
from posetok.readers.tables.gather import Rows, gather
from posetok.readers.tables.long import Long, find_long, widen
from posetok.readers.tables.lookalikes import Lookalikes
from posetok.readers.tables.row_values import Source, frame_rows, has_no_numbers, video_row
from posetok.readers.tables.skips import Skips
from posetok.readers.tables.table import Table
from posetok.readers.tables.wide import Wide, find_wide, maps_by_hand
from posetok.readers.text import simple_name
from posetok.store.own_text import unused_text_notes

_POSE_NAME = re.compile("joint|keypoint|landmark|pose|position", re.IGNORECASE)


def table_clips(tables: Iterable[Table], settings: SourceSettings) -> Iterator[Clip]:
    notes: dict[str, None] = {}

    def watched() -> Iterator[Table]:
        for table in tables:
            notes.update(dict.fromkeys(unused_text_notes(table.columns)))
            yield table

    for clip in gather(_all_rows(watched(), settings, notes), settings):
        yield replace(clip, warnings=(*clip.warnings, *notes))
        notes.clear()  # once for the file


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
        elif long := find_long(tuple(table.columns)):
            lines.append(f"a row for each frame and point, which {long.point!r} tells apart")
        return lines
    return ["no rows"]


def _all_rows(
    tables: Iterable[Table], settings: SourceSettings, notes: dict[str, None]
) -> Iterator[Rows]:
    tables = iter(tables)
    source: Source | Long = None
    shapes: dict[str, tuple[int, ...]] = {}
    seen: list[Table] = []  # a video may well begin with nobody in it
    nobody = True
    for table in tables:
        shapes |= {name: table.shape(name) for name in table.columns}
        source = _pose_source(shapes, settings)
        if isinstance(source, Long) and _has_only_empty_poses(table, settings):
            source = None  # its x, y and z are of something else
        if source is not None:
            seen.append(table)
            break
        nobody = nobody and _has_only_empty_poses(table, settings)
        kept = {name: column for name, column in table.columns.items() if has_role(name, settings)}
        seen.append(replace(table, columns=kept))
        limits.check_limit(table.places[-1], limits.MAX_FRAMES, "rows before the first pose")
    if source is None and not nobody:
        choose_pose_key(shapes, settings.key, dimensions=2)  # it may have a better reason
        raise DataError(f"found no joint positions among {listing(shapes)}")
    if isinstance(source, Long):
        batches = ((table, frame_rows(table, None, settings)) for table in chain(seen, tables))
        yield from widen(source, batches, settings)
    elif isinstance(source, str) and _holds_videos(seen[-1], source):
        for table in chain(seen, tables):
            yield from (video_row(table.row(i), source, settings) for i in range(len(table)))
    elif isinstance(source, Wide) and not settings.joints and (subjects := source.by_subject()):
        for table in chain(seen, tables):
            for subject, own in subjects.items():
                rows = frame_rows(table, own, settings)
                yield replace(rows, owners=[(video, subject, fps) for video, _, fps in rows.owners])
    else:
        lookalikes, skips = Lookalikes(settings), Skips(settings)
        for table in chain(seen, tables):
            rows = frame_rows(table, source, settings)
            if not _are_placed(rows, settings):
                lookalikes.check(table, rows.owners)
                notes.update(dict.fromkeys(skips.warnings(table, rows.owners)))
            yield rows


def _are_placed(rows: Rows, settings: SourceSettings) -> bool:
    """Whether the rows say which frames they are."""
    columns = rows.reading.frame_column, rows.reading.time_column
    return any(
        not np.isnan(marks).all() and not (is_loose(name, settings) and (marks == marks[0]).all())
        for name, marks in zip(columns, rows.marks.T, strict=False)
    )


def _pose_source(shapes: dict[str, tuple[int, ...]], settings: SourceSettings) -> Source | Long:
    if settings.key is not None:
        if not (shape := shapes.get(settings.key)):
            return None
        refuse_rotations(settings.key, shape)
        return settings.key
    planar = (
        shape[-1] == 2 and shape[-2] >= FEWEST_POINTS for shape in shapes.values() if shape[1:]
    )
    if any(map(pose_like, shapes.values())) or any(planar):
        return choose_pose_key(shapes, None, dimensions=2)
    flat = [name for name, shape in shapes.items() if shape == (flat_width(settings),)]
    if len(flat) == 1 and "betas" not in shapes:
        return flat[0]
    points = tuple(name for name, shape in shapes.items() if shape in ((3,), (4,)))
    return find_columns(tuple(shapes), settings) or (
        points if len(points) >= FEWEST_POINTS else None
    )


def find_columns(header: tuple[str, ...], settings: SourceSettings) -> Wide | Long | None:
    """The poses of a table with one number in each cell."""
    numbered_by_user = bool(settings.frame_key or settings.time_key)
    return find_wide(header, maps_by_hand(settings)) or find_long(header, numbered_by_user)


def _has_only_empty_poses(table: Table, settings: SourceSettings) -> bool:
    names = [settings.key] if settings.key else filter(_POSE_NAME.search, table.columns)
    return any(name in table.columns and has_no_numbers(table, name) for name in names)


def _holds_videos(table: Table, key: str) -> bool:
    """Lists of poses are videos, but for a list of one beside a frame number: that is a person."""
    if len(table.shape(key)) < 3:
        return False
    marks = (name for name in table.columns if simple_name(name) in FRAME_MARKS)
    return table.shape(key)[0] > 1 or all(table.shape(name) for name in marks)
