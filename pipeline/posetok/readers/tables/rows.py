"""What the rows of a table mean, and how they become a clip for each video and person.

A row is a point, a frame or a video. Rows come in any order, and wait in a temporary file.
"""

import pickle
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.names import SKELETONS, skeletons_of
from posetok.errors import DataError
from posetok.readers import keys, limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.keys import Marks, with_marks
from posetok.readers.settings import SourceSettings, stated_rate
from posetok.readers.side_files import check_side_names
from posetok.readers.tables import columns
from posetok.readers.tables.columns import HAND_POINTS, HANDS, Layout, Names, Points, Table
from posetok.readers.text import simple_name
from posetok.store.blocks import unused_text_notes

_POSE_NAME = re.compile("joint|keypoint|landmark|pose|position", re.IGNORECASE)
_HAND_COLUMN = re.compile("(?:hand(l|r)(?:eft|ight)|(l|r)(?:eft|ight)?hand)(?!pose|rot).*")
_NO_NUMBERS = re.compile(r"(?:[][, ]|None)*+")
_IN_MEMORY_BYTES = 64 << 20
_FAR = 1e4  # from here on, float32 would round a position in metres by a millimetre
_MOST_PEOPLE = 7  # a longer list of poses is a video
# Where the poses are: in one column, in a column for each point, or in a cell for each number.
Source = str | tuple[str, ...] | Layout | None
Owner = tuple[str | None, str | None, str | None]  # video id, person id and frame rate, as written


class Rows(NamedTuple):
    """Frames of one or several videos; or, with a `point` among the marks, a point in each row."""

    owners: Sequence[Owner]  # one for each row, or one for all
    marks: Marks
    poses: NDArray  # (rows, points, 3 or 4), with no points if nobody is in any of them
    names: Names = None
    hands: int = 0  # as in Points
    error: DataError | None = None  # why its owners fail


def describe_table(tables: Iterable[Table]) -> list[str]:
    """The columns of the first rows."""
    if (table := next(iter(tables), None)) is None:
        return ["no rows"]
    shapes = {name: table.shape(name) for name in table.columns}
    lines = [f"{table.place_name}s of {keys.listing(shapes)}"]
    if (layout := columns.find_layout(tuple(shapes), SourceSettings())) and layout.names:
        lines.append(f"{len(layout.names)} points in columns: {', '.join(layout.names)}")
    return lines


def _all_rows(tables: Iterator[Table], settings: SourceSettings, stated: dict) -> Iterator[Rows]:
    source: Source = None
    shapes: dict[str, tuple[int, ...]] = {}
    seen: list[Table] = []  # a video may well begin with nobody in it
    nobody = True
    for table in tables:
        shapes |= {name: table.shape(name) for name in table.columns}
        names = [settings.key] if settings.key else filter(_POSE_NAME.search, table.columns)
        is_empty = any(name in table.columns and not _has_numbers(table, name) for name in names)
        source = _pose_source(shapes, settings)
        if isinstance(source, Layout) and source.point and is_empty:
            source = None  # its x, y and z are of something else
        if source is not None:
            seen.append(table)
            break
        nobody = nobody and is_empty
        kept = {n: column for n, column in table.columns.items() if keys.has_role(n, settings)}
        seen.append(replace(table, columns=kept))
        limits.check_limit(table.places[-1], limits.MAX_FRAMES, "rows before the first pose")
    if source is None and not nobody:
        problem = f"found no joint positions among {keys.listing(shapes)}"
        if settings.key or any(_POSE_NAME.search(name) or "betas" in name for name in shapes):
            keys.choose_pose_key(shapes, settings.key, dimensions=2)  # it may have a better reason
            raise DataError(problem)
        raise NoMotionError(problem)

    tables, shape = chain(seen, tables), shapes[source] if isinstance(source, str) else ()
    if len(shape) == 3 and shape[0] <= _MOST_PEOPLE and _lists_people(seen[-1], str(source)):
        tables, shape = _people_apart(tables, str(source)), ()
    # Lists of poses are videos, but for a list of one beside a frame number: that is a person.
    marks = keys.named(shapes, "frame", "time")
    holds_videos = len(shape) > 2 and (shape[0] > 1 or all(map(shapes.get, marks)))
    read = partial(_frames, source, settings)
    read = partial(_video, str(source), settings) if holds_videos else read
    for table in tables:
        if notes := unused_text_notes(table.columns):
            stated["warnings"] = tuple(notes)
        owners = _owners(table, settings, holds_videos)
        step = 1 if holds_videos else len(table)
        for row in range(0, len(table), step):
            yield from _each_alone(table.part(row, row + step), owners[row : row + step], read)


def _lists_people(table: Table, key: str) -> bool:
    """MediaPipe's Tasks give a result for each frame, with a list of the people in it."""
    videos = () if any(map(keys.marks_frames, table.columns)) else ("video", "row")
    is_json = isinstance(table.columns[key], list) and keys.named([key], "landmarks")
    return bool(is_json) and not keys.named(table.columns, "person", *videos)


def _people_apart(tables: Iterator[Table], key: str) -> Iterator[Table]:
    done = 0
    for table in tables:
        people = [cell if isinstance(cell, list) and cell else [None] for cell in table.values(key)]
        rows = [row for row, poses in enumerate(people) for _ in poses]
        own = {name: [values[row] for row in rows] for name, values in table.columns.items()}
        if not any(map(keys.marks_frames, own)):
            own["frame"] = [done + row for row in rows]
        own[key] = list(chain(*people))
        own["person"] = [who if pose else None for p in people for who, pose in enumerate(p)]
        yield Table(own, [table.places[row] for row in rows], table.place_name)
        done += len(table)


def _each_alone(table: Table, owners: list[Owner], read: Callable[[Table], Rows]) -> Iterator[Rows]:
    """The table's rows. A fault is that of the video in whose rows it lies."""
    try:
        yield read(table)._replace(owners=owners)
    except DataError as error:
        if owners[0][0] is None and len(table) > 1:  # the file is one video
            raise
        if len(set(owners)) == 1:
            yield Rows(owners, {}, np.empty((0, 0, 3)), error=error)
            return
        start = 0
        for own in (list(run) for _, run in groupby(owners)):
            yield from _each_alone(table.part(start, start := start + len(own)), own, read)


def _pose_source(shapes: dict[str, tuple[int, ...]], settings: SourceSettings) -> Source:
    if settings.key is not None:
        if shape := shapes.get(settings.key):
            keys.refuse_rotations(settings.key, shape)
        return settings.key if shape else None
    if shapes.keys() >= {"window_id", "states"}:
        raise DataError("it holds windows, not tracks. Give it to `posetok tokenize`")
    layout = columns.find_layout(tuple(shapes), settings)
    shapes = {name: shape for name, shape in shapes.items() if not _hand_side(name, shape)}
    grids = {name: shape for name, shape in shapes.items() if shape[1:]}
    is_planar = any(shape[-1] == 2 and shape[-2] >= keys.FEWEST_POINTS for shape in grids.values())
    if is_planar or any(map(keys.pose_like, shapes.values())):
        return keys.choose_pose_key(shapes, None, dimensions=2)
    flat = [name for name, shape in shapes.items() if shape == (keys.flat_width(settings),)]
    if len(flat) == 1 and "betas" not in shapes:
        return flat[0]
    few = [
        name for name, shape in grids.items() if shape[-2] >= keys.FEWEST_NAMED and shape[-1] > 2
    ]
    if len(few) == 1 and _POSE_NAME.search(few[0]) and not layout:
        return few[0]
    single = tuple(name for name, shape in shapes.items() if shape in ((3,), (4,)))
    return layout or (single if len(single) >= keys.FEWEST_NAMED else None)


def _hand_side(name: str, shape: tuple[int, ...]) -> str | None:
    """l or r, for a column with the landmarks of one hand."""
    match = _HAND_COLUMN.fullmatch(simple_name(name))
    return match[1] or match[2] if match and shape[-2:-1] == (HAND_POINTS,) else None


def _has_numbers(table: Table, name: str) -> bool:
    return bool(table.shape(name)) or not all(
        _NO_NUMBERS.fullmatch(label or "") for label in table.labels(name)
    )


def _column(table: Table, role: str, settings: SourceSettings, depth: int = 0) -> str | None:
    """The column with this role, whose values are lists nested `depth` deep."""
    choices = keys.column_choices(table.columns, role, settings)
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


def _video(key: str, settings: SourceSettings, row: Table) -> Rows:
    """A row is a whole video. Its lists are the columns of a table of frames."""
    if not _has_numbers(row, key):
        return Rows([], {}, np.empty((0, 0, 3)))
    if len(row.shape(key)) != 3:
        raise DataError(f"{row.where(0, key)} has shape {row.shape(key)}, so it is no video")
    count = len(row.items(key))
    if (name := _column(row, "frame", settings)) and simple_name(name) == "frame":
        raise DataError(
            f"{row.where(0, key)} has {count} poses for one frame. "
            "Save a row for each person and frame, with a person_id"
        )
    # A column that the user chose may be null in this row.
    chosen = (settings.frame_key, settings.time_key, settings.confidence_key)
    frames = {name: [None] * count for name in chosen if name}
    frames |= {n: row.items(n) for n in row.columns if n == key or row.shape(n)[:1] == (count,)}
    for role, depth in (("frame", 1), ("time", 1), ("presence", 1), ("confidence", 2)):
        if (name := _column(row, role, settings, depth)) and not keys.is_loose(name, settings):
            frames[name] = items = row.items(name)
            if len(items) != count:
                raise DataError(f"{row.where(0, name)} has {len(items)} items for {count} poses")
    rows = _frames(key, settings, Table(frames, [row.places[0]] * count, row.place_name))
    if "frame" not in rows.marks:  # so that a second row with this id is refused, not appended
        rows.marks["frame"] = "frame", np.arange(count, dtype=np.float64)
    return rows


def _frames(source: Source, settings: SourceSettings, table: Table) -> Rows:
    """A row is a frame, or in the long form one point of a frame."""
    marks: Marks = {}
    for role in ("frame", "time", "presence"):
        name = _column(table, role, settings) or ""
        # A column with a loose name may hold anything, such as the names of images.
        with suppress(DataError) if keys.is_loose(name, settings) else nullcontext():
            if name and role == "time":
                marks[role] = name, table.seconds(name, keys.ticks_per_second(name, settings))
            elif name:
                marks[role] = name, table.numbers(name) - settings.first_frame * (role == "frame")
    if isinstance(source, Layout) and source.point:
        poses, labels = source.poses(table), source.labels(table)
        if (unnamed := (labels == "") & np.isfinite(poses[:, 0, 0])).any():
            where = table.where(int(unnamed.argmax()), source.point)
            raise DataError(f"{where} is empty. Give each row its point")
        return Rows([], marks | {"point": (source.point, labels)}, poses)

    of_points = set(chain(*source.columns)) if isinstance(source, Layout) else ()
    others = [name for name in table.columns if name not in of_points and not table.shape(name)]
    for name in keys.hint_columns(others, settings):
        marks[f"hint {name}"] = name, np.array(table.labels(name), object)
    if isinstance(source, Layout):
        poses = _scored(source.poses(table), source.hands, table, "the table", settings)
        return Rows([], marks, poses, source.names, source.hands)
    if isinstance(source, tuple):
        cells = zip(*map(table.values, source), strict=True)
        objects = [dict(zip(source, row, strict=True)) for row in cells]
        table, source = replace(table, columns={**table.columns, "pose": objects}), "pose"
    if source is None or not _has_numbers(table, source):
        return Rows([], marks, np.empty((len(table), 0, 3)))
    return Rows([], marks, *_nested(table, source, settings))


def _dense(table: Table, name: str) -> tuple[NDArray, Names]:
    """Without the list of one person that some tools put around a pose."""
    values, names = table.dense(name)
    return values[:, 0] if values.ndim == 4 and values.shape[1] == 1 else values, names


def _nested(table: Table, key: str, settings: SourceSettings) -> tuple[NDArray, Names, int]:
    """Poses that lie in one column, as lists or objects, and the hands in columns beside it."""
    poses, names = _dense(table, key)
    if poses.shape[1:] == (keys.flat_width(settings),):
        poses = poses.reshape(len(table), -1, 3)
    poses = _scored(poses, 0, table, table.where(0, key), settings)
    # Numbered names give the order, unless the user's own mapping calls points by them.
    rules = (rule if isinstance(rule, list | dict) else [rule] for rule in settings.joints.values())
    called = {simple_name(str(point)) for rule in rules for point in rule}
    is_free = names and called.isdisjoint(map(simple_name, names))
    if names and is_free and (order := columns.numbered_order(names)):
        poses, names = poses[:, [names.index(name) for name in order]], None
    count = poses.shape[1]
    for name in table.columns:
        # Hands in the image's own units would not fit a body in the world's.
        is_beside = name != key and ("world" in name.lower()) == ("world" in key.lower())
        if is_beside and (side := _hand_side(name, table.shape(name))):
            hand, own_names = _dense(table, name)
            if hand.shape[1] == HAND_POINTS and hand.shape[2] > 2 and not own_names:
                poses = _padded(poses, count + len(HANDS), poses.shape[2], count)
                poses[:, count + HAND_POINTS * (side == "r") :][:, :HAND_POINTS, :3] = hand[..., :3]
    return poses, names, poses.shape[1] - count


def _scored(
    poses: NDArray, hands: int, table: Table, where: str, settings: SourceSettings
) -> NDArray:
    """(frames, points, 3), or 4 with confidence, which may have a column of its own."""
    seen = f"{where} has poses of shape {poses.shape[1:]}"
    if poses.ndim != 3:
        raise DataError(f"{seen}, but expected (joint, xyz). Choose another column with --key")
    keys.check_pose_shape(poses.shape, seen, settings)
    if name := _column(table, "confidence", settings, depth=1):
        scores, count = _dense(table, name)[0], poses.shape[1] - hands
        if scores.shape[1:] != (count,):
            raise DataError(f"{seen} but scores of {scores.shape[1:]}; see source.confidence_key")
        poses = _padded(poses, poses.shape[1], 4, count)
        poses[:, :count, 3] = scores
    return poses


def _padded(poses: NDArray, total: int, width: int, body: int) -> NDArray:
    """With `total` points, each `width` wide. Those after the `body`'s are the hands'."""
    own, padded = poses[:, :total, :width], np.full((len(poses), total, width), np.nan, poses.dtype)
    padded[:, : own.shape[1], 3:] = 1
    padded[:, : own.shape[1], : own.shape[2]] = own
    hands = padded[:, body:]
    if not (hands[..., 3:][np.isfinite(hands[..., 0])] > 0).any():
        hands[..., 3:] = 1  # MediaPipe writes a visibility of 0 for all of a hand's points
    return padded


def narrowed(values: NDArray) -> NDArray:
    """As float32, unless that would lose the motion of a person on a map."""
    is_far = np.fmax.reduce(np.abs(values), None, initial=0) > _FAR
    return values if is_far else values.astype(np.float32, copy=False)


def table_clips(
    tables: Iterator[Table], settings: SourceSettings, stated: dict[str, Any]
) -> Iterator[Clip]:
    """One clip for each video and person. One that is bad fails alone.

    `stated` has the fields of Clip that the file gives for all its rows.
    """
    # Where each of its pieces lies in the spool, and how many rows that has.
    videos: dict[tuple[str | None, str | None], dict[int, int]] = defaultdict(dict)
    earliest: dict[str | None, float] = defaultdict(lambda: np.nan)  # timestamp of each video
    labels: dict[str, None] = {}  # of the long form's points
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
        for piece in chain.from_iterable(map(_by_owner, _all_rows(tables, settings, stated))):
            video, person, _ = piece.owners[0]
            videos[video, person][spool.tell()] = len(piece.poses)
            pickle.dump(piece, spool, 5)
            if "time" in piece.marks:
                earliest[video] = np.fmin.reduce(piece.marks["time"][1], initial=earliest[video])
            if "point" in piece.marks:
                labels |= dict.fromkeys(filter(None, piece.marks["point"][1]))
            limits.check_limit(len(labels), limits.MAX_POINTS, "different points")
            limits.check_limit(len(videos), limits.MAX_VIDEOS, "videos")
        if len({video is None for video, _ in videos}) > 1:
            raise DataError("some rows have a video id and others none. Give each row its id")
        check_side_names((video for video, _ in videos if video), settings)
        people = Counter(video for video, person in videos if person is not None)
        long = columns.long_points(list(labels), settings) if labels else None
        for (video, person), pieces in (videos or {(None, None): {}}).items():
            suffix = f"_{person}" if person is not None and people[video] > 1 else ""
            try:
                if person is None and people[video]:
                    suffix = "_?"
                    if all(np.isnan(p.poses[..., :3]).all() for p in _loaded(spool, pieces)):
                        continue
                    raise DataError("some rows with a pose have no person id. Give each row one")
                clip, marks = _clip(spool, pieces, long, stated, settings)
                clip = with_marks(clip, marks, settings, earliest[video])
            except DataError as error:
                clip = Clip.failed(error)
            clip = replace(clip, video_id=video, suffix=suffix)
            yield from [clip] if settings.joints else columns.by_subject(clip)
            stated.pop("warnings", None)  # once for the file


def _by_owner(rows: Rows) -> Iterator[Rows]:
    groups = defaultdict(list)
    for row, owner in enumerate(rows.owners):
        groups[owner].append(row)
    for owner, own in groups.items():
        chosen = own if len(groups) > 1 else slice(None)
        marks = {role: (name, values[chosen]) for role, (name, values) in rows.marks.items()}
        yield rows._replace(owners=[owner], marks=marks, poses=narrowed(rows.poses[chosen]))


def _loaded(spool: IO[bytes], offsets: Iterable[int]) -> Iterator[Rows]:
    for offset in offsets:
        spool.seek(offset)
        if (piece := pickle.load(spool)).error:
            raise piece.error
        yield piece


def _clip(
    spool: IO[bytes],
    pieces: dict[int, int],
    long: Points | None,
    stated: dict[str, Any],
    settings: SourceSettings,
) -> tuple[Clip, Marks]:
    """One person's rows. The pieces are read twice, so that the poses are never all in memory."""
    frames, most = sum(pieces.values()), limits.MAX_ELEMENTS // 10 if long else limits.MAX_FRAMES
    limits.check_limit(frames, most, "rows in one video")
    marks: Marks = {}
    bodies: dict[tuple[int, Names], None] = {}  # how many points, and their names
    written, width, has_hands, done = set(), 3, False, 0
    for piece in _loaded(spool, pieces):
        written.add(piece.owners[0][2])
        rows = slice(done, done := done + len(piece.poses))
        for role, (name, values) in piece.marks.items():
            if role not in marks:
                marks[role] = name, np.full(frames, None if values.dtype == object else np.nan)
            marks[role][1][rows] = values
        if not np.isnan(piece.poses[..., :3]).all():
            count, width = piece.poses.shape[1] - piece.hands, max(width, piece.poses.shape[2])
            bodies[count, piece.names] = None
            has_hands |= not np.isnan(piece.poses[:, count:, :3]).all()
    marks = {r: (n, v) for r, (n, v) in marks.items() if v.dtype == object or not np.isnan(v).all()}
    (count, names), *later = bodies or [(keys.flat_width(settings) // 3, None)]
    if later:
        raise DataError(
            f"the joints change within a video: first {names or count}, "
            f"later {later[0][1] or later[0][0]}. Write null for a joint that is missing"
        )
    rates = sorted(filter(None, {stated_rate(rate, "its own fps", settings) for rate in written}))
    if rates[1:]:
        raise DataError(f"one video has two frame rates, {rates[0]:g} and {rates[1]:g}")

    blocks: Iterable[NDArray] = (piece.poses for piece in _loaded(spool, pieces))
    if long and bodies:
        values = np.concatenate([_padded(block, 1, width, 1)[:, 0] for block in blocks])
        poses, marks = _widened(values, marks, long.labels)
        count, names, has_hands = len(long.labels) - long.hands, long.names, bool(long.hands)
        frames, blocks = len(poses), [poses]
    elif long:
        frames, marks, blocks = 0, {}, []
    if has_hands and not names:  # hands can follow only points that have names
        fits = skeletons_of(count)
        skeleton = settings.skeleton or (fits[0] if len(fits) == 1 else None)
        names = SKELETONS[skeleton] if skeleton and skeleton in fits else None
    names = (*names, *HANDS) if names and has_hands else names
    shape = frames, len(names) if names else count, width
    blocks = (_padded(block, shape[1], width, count) for block in blocks)
    clip = Clip(shape, blocks, names=names, **stated)
    return replace(clip, fps=rates[0]) if rates else clip, marks


def _widened(values: NDArray, marks: Marks, order: list[str]) -> tuple[NDArray, Marks]:
    """From a row for each frame and point to a row for each frame."""
    what, labels = "frame" if "frame" in marks else "time", marks.pop("point")[1]
    if what not in marks or not np.isfinite(when := marks[what][1]).all():
        raise DataError(f"a row has no {what}. Fill it in or remove the row")
    by_label = {label: place for place, label in enumerate(order) if label}
    places = np.array([by_label.get(label, -1) for label in labels])
    kept = np.flatnonzero(places >= 0)
    _, firsts, frames = np.unique(when[kept], return_index=True, return_inverse=True)
    limits.check_limit(len(firsts) * len(order), limits.MAX_ELEMENTS // 4, "points in one video")
    cells = frames * len(order) + places[kept]
    if (repeated := kept[np.bincount(cells)[cells] > 1]).size:
        raise DataError(
            f"point {labels[repeated[0]]} occurs more than once in {what} {when[repeated[0]]:g}. "
            "If the rows are of several people or videos, name that column with "
            "--set source.person_key=… or source.video_key"
        )
    poses = np.full((len(firsts), len(order), values.shape[1]), np.nan, values.dtype)
    poses[frames, places[kept]] = values[kept]
    return poses, {role: (name, column[kept[firsts]]) for role, (name, column) in marks.items()}
