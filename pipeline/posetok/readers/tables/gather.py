"""Collects each video's rows, in whatever order they come, without holding the file in memory."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.names import SKELETONS, skeletons_of
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.keys import flat_width
from posetok.readers.settings import SourceSettings, stated_rate
from posetok.readers.side_files import check_side_names
from posetok.readers.tables.columns import heed_hints, settle_marks
from posetok.readers.tables.points import HANDS, long_places
from posetok.readers.tables.table import Names, Stated

_IN_MEMORY_BYTES = 64 << 20
_FAR = 1e4  # from here on, float32 would round a position in metres by a millimetre
Owner = tuple[str | None, str | None, str | None]  # video id, person id and frame rate, as written
# By role and column name. The roles are frame, time (in seconds), presence and hint.
Marks = Mapping[tuple[str, str], NDArray]


@dataclass(frozen=True)
class Rows:
    """Frames of one or several videos; or, with `points`, one point of a frame in each row."""

    owners: Sequence[Owner]  # one for each row, or one for all
    marks: Marks
    poses: NDArray | None  # (n, points, 3 or 4); None if nobody is in any of them
    names: Names = None
    hands: NDArray | None = None  # (n, HANDS, 3 or 4)
    points: NDArray | None = None  # (n,) labels
    stated: Stated = field(default_factory=Stated)
    error: DataError | None = None  # why its owners fail

    def __len__(self) -> int:
        arrays = (self.poses, *self.marks.values())
        return next((len(array) for array in arrays if array is not None), len(self.owners))


@dataclass
class _Video:
    pieces: list[tuple[int, int]] = field(default_factory=list)  # place in the spool, and rows
    rows: int = 0
    shape: tuple[int, Names] | None = None  # how many points it has, and their names
    width: int = 3
    has_hands: bool = False
    rates: set[str] = field(default_factory=set)
    stated: Stated = field(default_factory=Stated)
    error: DataError | None = None


def gather(batches: Iterable[Rows], settings: SourceSettings) -> Iterator[Clip]:
    """One clip for each video and person. One that is bad fails alone."""
    videos: dict[tuple[str | None, str | None], _Video] = {}
    earliest: dict[str | None, float] = {}  # timestamp of each video
    codes: dict[str, int] = {}  # of the long form's points
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
        for rows in batches:
            if rows.points is not None:
                coded = [codes.setdefault(label, len(codes)) for label in rows.points]
                limits.check_limit(len(codes), limits.MAX_POINTS, "different points")
                rows = replace(rows, points=np.array(coded, np.int16))
            for (video_id, person, rate), chosen in _by_owner(rows.owners).items():
                video = videos.setdefault((video_id, person), _Video())
                video.rates.update(filter(None, [rate]))
                _put(spool, video, rows, chosen)
                if (times := _mark(rows.marks, "time")[1]) is not None:
                    before = earliest.get(video_id, np.nan)
                    earliest[video_id] = np.fmin.reduce(times[chosen], initial=before)
            limits.check_limit(len(videos), limits.MAX_VIDEOS, "videos")
        if len({video_id is None for video_id, _ in videos}) > 1:
            raise DataError("some rows have a video id and others none. Give each row its id")
        check_side_names((video_id for video_id, _ in videos if video_id), settings)
        people = Counter(video_id for video_id, person in videos if person is not None)
        for (video_id, person), video in (videos or {(None, None): _Video()}).items():
            suffix = f"_{person}" if person is not None and people[video_id] > 1 else ""
            if person is None and people[video_id]:
                if video.shape is None and not video.error:
                    continue
                cause = video.error or "some rows with a pose have no person id. Give each row one"
                suffix, video.error = "_?", DataError(cause)
            try:
                clip = _clip(spool, video, list(codes), earliest.get(video_id), settings)
            except DataError as error:
                clip = Clip.failed(error)
            yield replace(clip, video_id=video_id, suffix=suffix)


def narrowed(values: NDArray) -> NDArray:
    """As float32, unless that would lose the motion of a person on a map."""
    is_far = np.fmax.reduce(values, None, initial=0) > _FAR
    is_far = is_far or np.fmin.reduce(values, None, initial=0) < -_FAR
    return values if is_far else values.astype(np.float32, copy=False)


def _by_owner(owners: Sequence[Owner]) -> dict[Owner, list[int] | slice]:
    if len(set(owners)) == 1:
        return {owners[0]: slice(None)}
    groups: dict = {}
    for row, owner in enumerate(owners):
        groups.setdefault(owner, []).append(row)
    return groups


def _mark(marks: Marks, role: str) -> tuple[str | None, NDArray | None]:
    return next(((name, marks[own, name]) for own, name in marks if own == role), (None, None))


def _put(spool: IO[bytes], video: _Video, rows: Rows, chosen: list[int] | slice) -> None:
    video.error, video.stated = video.error or rows.error, rows.stated
    if video.error:
        return
    count = len(rows) if isinstance(chosen, slice) else len(chosen)
    video.rows += count
    most = limits.MAX_FRAMES if rows.points is None else limits.MAX_ELEMENTS // 10
    limits.check_limit(video.rows, most, "rows in one video")
    poses, hands = (_if_seen(array, chosen) for array in (rows.poses, rows.hands))
    if poses is not None:
        if video.shape not in (None, shape := (poses.shape[1], rows.names)):
            video.error = DataError(
                f"the joints change within a video: first {video.shape[1] or video.shape[0]}, "
                f"later {shape[1] or shape[0]}. Write null for a joint that is missing"
            )
        video.shape, video.width = shape, max(video.width, poses.shape[2])
    video.has_hands |= hands is not None
    video.pieces.append((spool.tell(), count))
    pickle.dump({key: values[chosen] for key, values in rows.marks.items()}, spool)
    pickle.dump((poses, hands if rows.points is None else rows.points[chosen]), spool, 5)


def _if_seen(points: NDArray | None, chosen: list[int] | slice) -> NDArray | None:
    if points is None or np.isnan(points[chosen][..., :3]).all():
        return None
    return narrowed(points[chosen])


def _stored(spool: IO[bytes], video: _Video, with_poses: bool) -> Iterator[tuple[int, Any]]:
    """Each piece's number of rows, and its marks or else its poses."""
    for offset, rows in video.pieces:
        spool.seek(offset)
        marks = pickle.load(spool)
        yield rows, pickle.load(spool) if with_poses else marks


def _clip(
    spool: IO[bytes],
    video: _Video,
    labels: list[str],
    earliest: float | None,
    settings: SourceSettings,
) -> Clip:
    if video.error:
        raise video.error
    marks = _joined(_stored(spool, video, with_poses=False), video.rows)
    pieces = _stored(spool, video, with_poses=True)
    count, names = video.shape or (flat_width(settings) // 3, None)
    frames, has_hands = video.rows, video.has_hands
    if labels and video.shape:
        places, count, names, has_hands = long_places(labels, settings)
        marks, frames, pieces = _widened(pieces, marks, labels, places, count, video.width)
    elif labels:
        marks, frames, pieces = {}, 0, iter(())
    if has_hands and not names:  # which can follow only points that have names
        fits = skeletons_of(count)
        skeleton = settings.skeleton or (fits[0] if len(fits) == 1 else None)
        names = SKELETONS[skeleton] if skeleton and skeleton in fits else None
    parts = [count, len(HANDS)] if has_hands and names else [count]
    (frame_column, numbers), (time_column, times) = _mark(marks, "frame"), _mark(marks, "time")
    clip = Clip(
        (frames, sum(parts), video.width),
        (_block(arrays, rows, parts, video.width) for rows, arrays in pieces),
        names=names and (*names, *HANDS)[: sum(parts)],
        frames=numbers,
        times=times,
        presence=_mark(marks, "presence")[1],
        units=video.stated.units,
        fps=_rate(video.rates, settings) or video.stated.fps,
        stated_frames=video.stated.frames,
        notes=video.stated.notes,
    )
    clip = settle_marks(clip, frame_column, time_column, settings, earliest)
    hints = {name: marks[role, name] for role, name in marks if role == "hint"}
    return heed_hints(clip, hints, settings)


def _rate(written: set[str], settings: SourceSettings) -> float | None:
    rates = sorted(filter(None, {stated_rate(rate, "its own fps", settings) for rate in written}))
    if rates[1:]:
        raise DataError(f"one video has two frame rates, {rates[0]:g} and {rates[1]:g}")
    return rates[0] if rates else None


def _joined(pieces: Iterable[tuple[int, Marks]], total: int) -> Marks:
    """The marks of all rows, without those that no row gives."""
    marks: dict[tuple[str, str], NDArray] = {}
    names: dict[str, str] = {}  # the first column with a role stands for it
    done = 0
    for rows, own in pieces:
        for (role, name), values in own.items():
            key = role, name if role == "hint" else names.setdefault(role, name)
            if key not in marks:
                marks[key] = np.full(total, None if role == "hint" else np.nan)
            marks[key][done : done + rows] = values
        done += rows
    return {key: v for key, v in marks.items() if key[0] == "hint" or not np.isnan(v).all()}


def _block(arrays: Sequence[NDArray | None], rows: int, parts: list[int], width: int) -> NDArray:
    """The body's points and then the hands', all `width` wide."""
    blocks: list[NDArray] = []
    for array, count in zip(arrays, parts, strict=False):
        if array is None:
            array = np.broadcast_to(np.float32("nan"), (rows, count, width))
        elif blocks and not np.nan_to_num(array[..., 3:]).any():
            array = array[..., :3]  # MediaPipe writes a visibility of 0 for all of a hand's points
        blocks.append(array[..., :width] if array.shape[2] >= width else np.insert(array, 3, 1, 2))
    return np.concatenate(blocks, axis=1) if blocks[1:] else blocks[0]


def _widened(
    pieces: Iterable[tuple[int, Any]],
    marks: Marks,
    labels: list[str],
    places: NDArray,
    count: int,
    width: int,
) -> tuple[Marks, int, Iterator[tuple[int, Any]]]:
    """From a row for each frame and point to a row for each frame: marks, frames and pieces."""
    stored = [(_block([poses], rows, [1], width)[:, 0], codes) for rows, (poses, codes) in pieces]
    values, codes = (np.concatenate(arrays) for arrays in zip(*stored, strict=True))
    what = "time" if _mark(marks, "frame")[1] is None else "frame"
    if (keys := _mark(marks, what)[1]) is None or not np.isfinite(keys).all():
        raise DataError(f"a row has no {what}. Fill it in or remove the row")
    kept = np.flatnonzero(places[codes] >= 0)
    kept = kept[np.lexsort((places[codes[kept]], keys[kept]))]
    place, is_first = places[codes[kept]], np.diff(keys[kept], prepend=-np.inf) > 0
    if (repeated := ~is_first[1:] & (np.diff(place) == 0)).any():
        row = kept[repeated.argmax()]
        raise DataError(
            f"point {labels[codes[row]]} occurs more than once in {what} {keys[row]:g}. If the "
            "rows are of several people or videos, name that column with "
            "--set source.person_key=… or source.video_key"
        )
    starts, frame = np.append(np.flatnonzero(is_first), len(kept)), np.cumsum(is_first) - 1
    frames, total = len(starts) - 1, count + len(HANDS)
    limits.check_limit(frames * count, limits.MAX_ELEMENTS // 4, "points in one video")

    def blocks() -> Iterator[tuple[int, Any]]:
        step = limits.BLOCK_VALUES // (4 * total) + 1
        for first in range(0, frames, step):
            rows = min(step, frames - first)
            own = slice(starts[first], starts[first + rows])
            poses = np.full((rows, total, width), np.nan, values.dtype)
            poses[frame[own] - first, place[own]] = values[kept[own]]
            yield rows, (poses[:, :count], poses[:, count:])

    return {key: column[kept[is_first]] for key, column in marks.items()}, frames, blocks()
