"""What the rows of a table mean: a point each, a frame each or a video each."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.keys import (
    FEWEST_POINTS,
    check_pose_shape,
    choose_pose_key,
    flat_width,
    listing,
    pose_like,
    refuse_rotations,
)
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import (
    FRAME_MARKS,
    column_choices,
    has_role,
    hint_columns,
    is_loose,
    ticks_per_second,
)
from posetok.readers.tables.gather import Marks, Owner, Rows, gather
from posetok.readers.tables.points import (
    FEWEST_NAMED,
    HAND_POINTS,
    HANDS,
    Long,
    Wide,
    find_layout,
    numbered_order,
)
from posetok.readers.tables.table import Names, Table
from posetok.readers.text import simple_name
from posetok.store.blocks import unused_text_notes

_POSE_NAME = re.compile("joint|keypoint|landmark|pose|position", re.IGNORECASE)
_HAND_COLUMN = re.compile("(?:hand(l|r)(?:eft|ight)|(l|r)(?:eft|ight)?hand)(?!pose|rot).*")
_NO_NUMBERS = re.compile(r"(?:[][, ]|None)*+")
_MARKS = ("frame", "time", "presence")
# Where the poses are: in one column, in a column for each point, or in a cell for each number.
Source = str | tuple[str, ...] | Wide | Long | None


def table_clips(tables: Iterable[Table], settings: SourceSettings) -> Iterator[Clip]:
    notes: dict[str, None] = {}

    def watched() -> Iterator[Table]:
        for table in tables:
            notes.update(dict.fromkeys(unused_text_notes(table.columns)))
            yield table

    for clip in gather(_all_rows(watched(), settings), settings):
        yield replace(clip, warnings=(*clip.warnings, *notes))
        notes.clear()  # once for the file


def describe_table(tables: Iterable[Table]) -> list[str]:
    """The columns of the first rows."""
    if (table := next(iter(tables), None)) is None:
        return ["no rows"]
    layout = find_layout(tuple(table.columns), SourceSettings())
    of_points = set(chain(*layout.columns)) if isinstance(layout, Wide) else ()
    others = (name for name in table.columns if name not in of_points)
    lines = [f"{name}: {table.shape(name) or 'one value'} a row" for name in others]
    if isinstance(layout, Wide):
        names = ", ".join(layout.names or ["numbered"]) + ", and the hands" * layout.has_hands
        lines.append(f"{len(layout.columns)} points in columns: {names}")
    elif layout:
        lines.append(f"a row for each frame and point, which {layout.point!r} tells apart")
    return lines


def _all_rows(tables: Iterator[Table], settings: SourceSettings) -> Iterator[Rows]:
    source: Source = None
    shapes: dict[str, tuple[int, ...]] = {}
    seen: list[Table] = []  # a video may well begin with nobody in it
    nobody = True
    for table in tables:
        shapes |= {name: table.shape(name) for name in table.columns}
        names = [settings.key] if settings.key else filter(_POSE_NAME.search, table.columns)
        is_empty = any(name in table.columns and not _has_numbers(table, name) for name in names)
        source = _pose_source(shapes, settings)
        if isinstance(source, Long) and is_empty:
            source = None  # its x, y and z are of something else
        if source is not None:
            seen.append(table)
            break
        nobody = nobody and is_empty
        kept = {name: column for name, column in table.columns.items() if has_role(name, settings)}
        seen.append(replace(table, columns=kept))
        limits.check_limit(table.places[-1], limits.MAX_FRAMES, "rows before the first pose")
    if source is None and not nobody:
        if settings.key or any(_POSE_NAME.search(name) or "betas" in name for name in shapes):
            choose_pose_key(shapes, settings.key, dimensions=2)  # it may have a better reason
            raise DataError(f"found no joint positions among {listing(shapes)}")
        raise NoMotionError(f"found no joint positions among {listing(shapes)}")

    holds_videos = isinstance(source, str) and _holds_videos(seen[-1], source)
    subjects = source.by_subject() if isinstance(source, Wide) and not settings.joints else {}
    for table in chain(seen, tables):
        owners = _owners(table, settings, holds_videos)
        if holds_videos:
            yield from _each_alone(table, owners, partial(_video, str(source), settings), each=True)
            continue
        for subject, own in subjects.items() or [("", source)]:
            theirs = [(video, subject or person, fps) for video, person, fps in owners]
            yield from _each_alone(table, theirs, partial(_frames, own, settings))


def _each_alone(
    table: Table, owners: list[Owner], read: Callable[[Table], Rows], each: bool = False
) -> Iterator[Rows]:
    """The table's rows, or `each` row apart. A fault is that of the video in whose rows it lies."""
    if not each:
        try:
            yield replace(read(table), owners=owners, stated=table.stated)
            return
        except DataError:
            if owners[0][0] is None:  # the file is one video
                raise
    start = 0
    for _, run in groupby(enumerate(owners), lambda pair: pair if each else pair[1]):
        stop = start + len(list(run))
        try:
            rows = read(table.part(start, stop))
        except DataError as error:
            rows = Rows([], {}, None, error=error)
        yield replace(rows, owners=owners[start:stop], stated=table.stated)
        start = stop


def _pose_source(shapes: dict[str, tuple[int, ...]], settings: SourceSettings) -> Source:
    if settings.key is not None:
        if not (shape := shapes.get(settings.key)):
            return None
        refuse_rotations(settings.key, shape)
        return settings.key
    if shapes.keys() >= {"window_id", "states"}:
        raise DataError("it holds windows, not tracks. Give it to `posetok tokenize`")
    layout = find_layout(tuple(shapes), settings)
    shapes = {name: shape for name, shape in shapes.items() if not _hand_side(name, shape)}
    grids = {name: shape for name, shape in shapes.items() if shape[1:]}
    is_planar = any(shape[-1] == 2 and shape[-2] >= FEWEST_POINTS for shape in grids.values())
    if is_planar or any(map(pose_like, shapes.values())):
        return choose_pose_key(shapes, None, dimensions=2)
    flat = [name for name, shape in shapes.items() if shape == (flat_width(settings),)]
    if len(flat) == 1 and "betas" not in shapes:
        return flat[0]
    few = [name for name, shape in grids.items() if shape[-2] >= FEWEST_NAMED and shape[-1] > 2]
    if len(few) == 1 and _POSE_NAME.search(few[0]) and not layout:
        return few[0]
    points = tuple(name for name, shape in shapes.items() if shape in ((3,), (4,)))
    return layout or (points if len(points) >= FEWEST_NAMED else None)


def _hand_side(name: str, shape: tuple[int, ...]) -> str | None:
    """l or r, for a column with the landmarks of one hand."""
    match = _HAND_COLUMN.fullmatch(simple_name(name))
    return match[1] or match[2] if match and shape[-2:-1] == (HAND_POINTS,) else None


def _has_numbers(table: Table, name: str) -> bool:
    return bool(table.shape(name)) or not all(
        _NO_NUMBERS.fullmatch(label or "") for label in table.labels(name)
    )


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


def _owners(table: Table, settings: SourceSettings, holds_videos: bool) -> list[Owner]:
    video, person, fps = (_column(table, role, settings) for role in ("video", "person", "fps"))
    video = video or (_column(table, "row", settings) if holds_videos else None)
    videos, people, rates = (table.labels(name) for name in (video, person, fps))
    if video and None in videos:
        raise DataError(f"{table.where(videos.index(None), video)} is empty. Give each row its id")
    # One empty cell makes a data frame write its whole column of ids as 1.0, 2.0.
    people = [who and who.removesuffix(".0") for who in people]
    return list(zip(videos, people, rates, strict=True))


def _marks(
    table: Table, settings: SourceSettings, read: Callable[[str, float], NDArray], depth: int
) -> dict[tuple[str, str], NDArray]:
    """`read` gives a column's values, from its name and, for a time, its ticks in a second."""
    marks = {}
    for role in _MARKS:
        if name := _column(table, role, settings, depth):
            try:
                values = read(name, ticks_per_second(name, settings) if role == "time" else 0)
            except DataError:
                if is_loose(name, settings):  # it may hold anything, such as the names of images
                    continue
                raise
            first = settings.first_frame or table.stated.first_frame or 0
            marks[role, name] = values - first if role == "frame" else values
    return marks


def _frames(source: Source, settings: SourceSettings, table: Table) -> Rows:
    """A row is a frame, or in the long form one point of a frame."""

    def read(name: str, ticks: float) -> NDArray:
        return table.seconds(name, ticks) if ticks else table.numbers(name)

    marks = _marks(table, settings, read, depth=0)
    if isinstance(source, Long):
        return _points(source, table, marks)
    of_points = set(chain(*source.columns)) if isinstance(source, Wide) else set()
    others = [n for n in table.columns if n not in of_points and not table.shape(n)]
    for name in hint_columns(others, settings):
        marks["hint", name] = np.array(table.labels(name), object)
    if isinstance(source, tuple):
        cells = zip(*map(table.values, source), strict=True)
        poses = [dict(zip(source, row, strict=True)) for row in cells]
        table, source = replace(table, columns={**table.columns, "pose": poses}), "pose"
    if isinstance(source, Wide):
        values, names, hands = source.poses(table), source.names, None
        if source.has_hands:
            values, hands = values[:, : -len(HANDS)], values[:, -len(HANDS) :]
        return Rows([], marks, _scored(values, table, "", 1, settings), names, hands)
    if source is None or not _has_numbers(table, source):
        return Rows([], marks, None)
    return _nested(table, source, marks, settings, depth=1)


def _points(long: Long, table: Table, marks: Marks) -> Rows:
    values = np.stack([table.numbers(name) for name in long.values], axis=1)
    labels = long.labels(table)
    if None in labels:
        unnamed = np.array([label is None for label in labels]) & np.isfinite(values[:, 0])
        if unnamed.any():
            where = table.where(int(unnamed.argmax()), long.point)
            raise DataError(f"{where} is empty. Give each row its point")
    return Rows([], marks, values[:, None], points=np.array([label or "" for label in labels], "O"))


def _video(key: str, settings: SourceSettings, row: Table) -> Rows:
    """A row is a whole video."""
    if not _has_numbers(row, key):
        return Rows([], {("frame", "frame"): np.empty(0)}, None)
    rows = _nested(row, key, {}, settings, depth=2)
    if (name := _column(row, "frame", settings)) and simple_name(name) == "frame":
        raise DataError(
            f"{row.where(0, key)} has {len(rows)} poses for one frame. "
            "Save a row for each person and frame, with a person_id"
        )

    def read(name: str, ticks: float) -> NDArray:
        if (given := row.dense(name)[0][0]).shape != (len(rows),):
            raise DataError(f"{row.where(0, name)} has shape {given.shape} for {len(rows)} poses")
        return given / (ticks or 1)

    marks = _marks(row, settings, read, depth=1)
    if not any(role == "frame" for role, _ in marks):
        # Numbered, so that a second row with this id is refused, not appended.
        marks["frame", "frame"] = np.arange(len(rows), dtype=np.float64)
    for name in hint_columns([n for n in row.columns if row.shape(n) == (len(rows),)], settings):
        marks["hint", name] = np.array(row.values(name)[0], object)
    return replace(rows, marks=marks)


def _dense(table: Table, name: str, depth: int) -> tuple[NDArray, Names]:
    """A column with a row for each frame. At a `depth` of 2, the table's one row holds them all."""
    values, names = table.dense(name)
    if depth == 2:
        return values[0], names
    return values[:, 0] if values.ndim == 4 and values.shape[1] == 1 else values, names


def _nested(table: Table, key: str, marks: Marks, settings: SourceSettings, depth: int) -> Rows:
    """Poses that lie in one column, as lists or objects, and the hands in columns beside it."""
    poses, names = _dense(table, key, depth)
    if depth == 1 and poses.shape[1:] == (flat_width(settings),):
        poses = poses.reshape(len(table), -1, 3)
    poses = _scored(poses, table, key, depth, settings)
    if names and not _names_any(settings, names) and (order := numbered_order(names)):
        poses, names = poses[:, [names.index(name) for name in order]], None
    hands = None
    for name in table.columns:
        # Hands in the image's own units would not fit a body in the world's.
        is_beside = name != key and ("world" in name.lower()) == ("world" in key.lower())
        if is_beside and (side := _hand_side(name, table.shape(name))):
            hand, own_names = _dense(table, name, depth)
            if hand.shape[:2] == (len(poses), HAND_POINTS) and hand.shape[2] > 2 and not own_names:
                hands = np.full((len(poses), len(HANDS), 3), np.nan) if hands is None else hands
                hands[:, HAND_POINTS * (side == "r") :][:, :HAND_POINTS] = hand[..., :3]
    return Rows([], marks, poses, names, hands)


def _scored(
    poses: NDArray, table: Table, key: str, depth: int, settings: SourceSettings
) -> NDArray:
    """(frames, points, 3), or 4 with confidence, which may have a column of its own."""
    seen = f"{table.where(0, key) if key else 'the table'} has poses of shape {poses.shape[1:]}"
    if poses.ndim != 3:
        raise DataError(f"{seen}, but expected (joint, xyz). Choose another column with --key")
    check_pose_shape(poses.shape, seen, settings)
    if not (name := _column(table, "confidence", settings, depth)):
        return poses
    if (scores := _dense(table, name, depth)[0]).shape != poses.shape[:2]:
        raise DataError(
            f"{seen} but confidence of shape {scores.shape[1:]}; see source.confidence_key"
        )
    return np.concatenate([poses[..., :3], scores[..., None]], axis=2)


def _names_any(settings: SourceSettings, names: tuple[str, ...]) -> bool:
    """Whether the user's own mapping calls some point by its name."""
    rules = (rule if isinstance(rule, list | dict) else [rule] for rule in settings.joints.values())
    used = {simple_name(str(point)) for rule in rules for point in rule}
    return not used.isdisjoint(map(simple_name, names))
