"""Collect each video's rows, in whatever order they come, without holding the file in memory."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.keys import flat_width
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.marks import settle_marks
from posetok.readers.tables.table import Stated

_IN_MEMORY_BYTES = 64 << 20
Owner = tuple[str | None, str | None, float | None]  # video id, person id, frame rate


@dataclass(frozen=True)
class Reading:
    """How some rows were read."""

    frame_column: str | None = None
    time_column: str | None = None
    stated: Stated = field(default_factory=Stated)
    since: int = 1  # as in Clip

    def joined(self, later: "Reading") -> "Reading":
        return Reading(
            self.frame_column or later.frame_column,
            self.time_column or later.time_column,
            later.stated,
            max(self.since, later.since),
        )


@dataclass(frozen=True)
class Rows:
    """Frames of one or several videos."""

    owners: Sequence[Owner]  # one for each frame, or one for all
    marks: NDArray[np.float64]  # (n, 3): frame number, seconds and presence; NaN if not given
    poses: NDArray[np.float32] | None  # (n, points, 3 or 4); None if nobody is in any of them
    names: tuple[str, ...] | None = None
    reading: Reading = Reading()


@dataclass
class _Video:
    pieces: list[tuple[int, int, int]] = field(default_factory=list)  # offset, frames, width
    frames: int = 0
    points: int = 0
    names: tuple[str, ...] | None = None
    fps: float | None = None
    reading: Reading = Reading()


def new_spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)


def read_spool(spool: IO[bytes], offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
    values = np.empty(shape, dtype)
    spool.seek(offset)
    spool.readinto(values)  # type: ignore[attr-defined]
    return values


def gather(batches: Iterable[Rows], settings: SourceSettings) -> Iterator[Clip]:
    """One clip for each video and person. The rows wait in a temporary file, as float32."""
    videos: dict[tuple[str | None, str | None], _Video] = {}
    earliest: dict[str | None, float] = {}  # timestamp of each video
    with new_spool() as spool:
        for rows in batches:
            for (video_id, person, fps), chosen in by_owner(rows.owners).items():
                video = videos.setdefault((video_id, person), _Video())
                if fps and video.fps not in (None, fps):
                    raise DataError(f"one video has two frame rates, {video.fps:g} and {fps:g}")
                video.fps = fps or video.fps
                _put(spool, video, rows, chosen)
                if rows.reading.time_column:
                    before = earliest.get(video_id, np.nan)
                    earliest[video_id] = np.fmin.reduce(rows.marks[chosen, 1], initial=before)
            limits.check_limit(len(videos), limits.MAX_VIDEOS, "videos")
        if len({video_id is None for video_id, _ in videos}) > 1:
            raise DataError("some rows have a video id and others none. Give each row its id")
        people = Counter(video_id for video_id, person in videos if person is not None)
        for (video_id, person), video in videos.items():
            if person is None and people[video_id]:
                if video.points:
                    raise DataError("some rows with a pose have no person id. Give each row one")
                continue
            suffix = f"_{person}" if people[video_id] > 1 else ""
            clip, reading = _clip(spool, video, video_id, suffix, settings), video.reading
            columns = reading.frame_column, reading.time_column
            yield settle_marks(clip, *columns, settings, earliest.get(video_id))
        if not videos:
            yield _clip(spool, _Video(), None, "", settings)


def by_owner(owners: Sequence[Owner]) -> dict[Owner, list[int] | slice]:
    if len(set(owners)) == 1:
        return {owners[0]: slice(None)}
    groups: dict = {}
    for row, owner in enumerate(owners):
        groups.setdefault(owner, []).append(row)
    return groups


def _put(spool: IO[bytes], video: _Video, rows: Rows, chosen: list[int] | slice) -> None:
    marks = rows.marks[chosen]
    poses = None if rows.poses is None else rows.poses[chosen]
    if poses is not None and np.isnan(poses[..., :3]).all():
        poses = None
    video.pieces.append((spool.tell(), len(marks), 0 if poses is None else poses.shape[2]))
    video.reading = video.reading.joined(rows.reading)
    video.frames += len(marks)
    limits.check_limit(video.frames, limits.MAX_FRAMES, "frames in one video")
    spool.write(marks.tobytes())
    if poses is not None:
        if video.points and (video.points, video.names) != (poses.shape[1], rows.names):
            raise DataError(
                f"the joints change within a video: first {video.names or video.points}, "
                f"later {rows.names or poses.shape[1]}. Write null for a joint that is missing"
            )
        video.points, video.names = poses.shape[1], rows.names
        spool.write(poses.tobytes())


def _clip(
    spool: IO[bytes], video: _Video, video_id: str | None, suffix: str, settings: SourceSettings
) -> Clip:
    points = video.points or flat_width(settings) // 3
    width = max([3, *(width for _, _, width in video.pieces)])

    read, stated = partial(read_spool, spool), video.reading.stated

    def blocks() -> Iterator[NDArray]:
        for offset, frames, stored in video.pieces:
            if not stored:
                yield np.broadcast_to(np.float32("nan"), (frames, points, width))
                continue
            block = read(offset + frames * 24, (frames, points, stored), np.float32)
            yield block if stored == width else np.insert(block, 3, 1, axis=2)

    marks = np.concatenate(
        [np.empty((0, 3)), *(read(offset, (n, 3), np.float64) for offset, n, _ in video.pieces)]
    )
    frames, times, presence = (None if np.isnan(column).all() else column for column in marks.T)
    return Clip(
        (video.frames, points, width),
        blocks(),
        video_id=video_id,
        suffix=suffix,
        names=video.names,
        frames=frames,
        times=times,
        presence=presence,
        units=stated.units,
        fps=video.fps or stated.fps,
        stated_frames=stated.frames,
        notes=stated.notes,
        warnings=stated.warnings,
        since=video.reading.since,
    )
