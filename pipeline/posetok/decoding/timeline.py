"""Decoded windows, each put at its place in its video."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral, Real
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.decoder import Decoded, Problem, Sources, decode_batches
from posetok.decoding.animation.motion import Motion
from posetok.decoding.person import Person, put_on
from posetok.decoding.resampling import resampled
from posetok.decoding.sources import named
from posetok.decoding.upright import upright
from posetok.errors import DataError, UsageError
from posetok.pose.geometry import Floats
from posetok.pose.track import MAX_SOURCE_FPS, MAX_TRACK_FRAMES, MIN_SOURCE_FPS, Axis


@dataclass(frozen=True)
class Decoding:
    """How tokens become motion."""

    strict: bool = True
    window_frames: int | None = None
    restore: bool = False
    up: Axis = "+y"  # of the tokens
    fps: float = FPS
    person: Person | None = None  # whose body the motion is put on, in place of `restore`

    def __post_init__(self) -> None:
        checked_rate(self.fps)
        if self.up not in get_args(Axis):
            raise UsageError(f"up must be one of {', '.join(get_args(Axis))}, got {self.up!r}")

    def batches(self, sources: Sources) -> Iterator[Decoded]:
        restore = self.restore and not self.person
        batches = decode_batches(sources, self.strict, self.window_frames, restore)
        return put_on(batches, self.person, self.up) if self.person else batches

    def upright(self, poses: Floats) -> Floats:
        """(T, J, 3) poses from those batches, with +y up."""
        return poses if self.person else upright(poses, self.up)


def checked_rate(fps: float) -> float:
    if not (isinstance(fps, Real) and MIN_SOURCE_FPS <= float(fps) <= MAX_SOURCE_FPS):
        raise UsageError(f"fps must be from {MIN_SOURCE_FPS} to {MAX_SOURCE_FPS}, got {fps!r}")
    return float(fps)


class _Frames(NamedTuple):
    ids: NDArray[np.int64]
    poses: Floats
    weights: Floats  # (n, J); 0 where a joint is missing


def motions(
    sources: Sources, how: Decoding, note: Callable[[Decoded, str | None], object] | None = None
) -> Iterator[tuple[str | None, Motion]]:
    """Each video's id, if its records have one, and its motion. `note` sees every batch."""
    seen = set()
    for video_id, own in _videos(sources):
        with named(None if video_id is None else f"video {video_id!r}"):
            if video_id in seen:
                raise DataError("its records are not together. Sort them by video_id and window_id")
            seen.add(video_id)
            placer = _Placer(how)
            for batch in how.batches(own if _is_single(own) else placer.watched(own)):
                placer.add(batch)
                if note:
                    note(batch, video_id)
            motion = placer.motion()
        yield video_id, motion


def _is_single(sources: object) -> bool:
    """Whether it is one text, or something that the decoder will refuse."""
    return isinstance(sources, str | bytes | io.IOBase) or not isinstance(sources, Iterable)


def _videos(sources: Any) -> Iterable[tuple[str | None, Any]]:
    def video_id(source: object) -> str | None:
        found = source.get("video_id") if isinstance(source, Mapping) else None
        return None if found is None else str(found)

    if _is_single(sources):
        return [(None, sources)]
    return groupby([sources] if isinstance(sources, Mapping) else sources, video_id)


class _Placer:
    """A record's first window starts at its `window_id`. Any other follows the one before it."""

    def __init__(self, how: Decoding) -> None:
        self._how = how
        self._stated: dict[int, int] = {}  # the window_id of each record that is not yet decoded
        self._parts: list[_Frames] = []
        self._windows = self._next = self._end = 0

    def watched(self, sources: Iterable[Any]) -> Iterator[Any]:
        for index, source in enumerate(sources):
            start = source.get("window_id") if isinstance(source, Mapping) else None
            if start is not None:
                is_whole = isinstance(start, Integral) or (type(start) is float and start % 1 == 0)
                if not is_whole or not 0 <= start < MAX_TRACK_FRAMES:
                    raise DataError(
                        f"record {index} has the window_id {start!r:.40}, but a timeline needs the "
                        f"window's first frame, from 0 to {MAX_TRACK_FRAMES - 1:,}"
                    )
                self._stated[index] = int(start)
            yield source

    def add(self, batch: Decoded) -> None:
        self._drop_other_rates(batch)
        self._body, length = batch.body, batch.shape[1]
        starts = []
        for source in batch.sources.tolist():
            starts.append(self._stated.pop(source, self._next))
            self._next = starts[-1] + length
        self._end = max(self._end, max(starts) + length)
        if self._end > MAX_TRACK_FRAMES:
            raise DataError(f"the timeline is over the limit of {MAX_TRACK_FRAMES:,} frames")
        # A window counts most in its middle, so that one fades into the next.
        frames = np.arange(length)
        ramp = np.minimum(frames + 1, length - frames).astype(np.float32)
        weights = (ramp[:, None] * batch.valid[:, None]).reshape(-1, batch.shape[2])
        ids, poses = np.add.outer(starts, frames).ravel(), batch.poses.reshape(*weights.shape, 3)
        is_seen = weights.any(axis=1)
        poses = self._how.upright(poses[is_seen])
        self._parts.append(_blended(_Frames(ids[is_seen], poses, weights[is_seen])))
        self._windows += len(batch)

    def motion(self) -> Motion:
        joined = _Frames(*map(np.concatenate, zip(*self._parts, strict=True)))
        self._parts.clear()
        ids, poses, _ = _blended(joined)
        return resampled(Motion(self._body, FPS, self._end, ids, poses), self._how.fps)

    def _drop_other_rates(self, batch: Decoded) -> None:
        for row in np.flatnonzero(~np.isin(batch.fps, (0, FPS))).tolist():
            message = f"it is at {batch.fps[row]} fps, but a timeline takes windows at {FPS}"
            problem = Problem(self._windows + row, None, "", message)
            if self._how.strict:
                raise DataError(f"{problem}. Decoding with --lenient or strict=False leaves a gap")
            batch.problems.append(problem)
            batch.valid[row], batch.fps[row] = False, 0


def _blended(frames: _Frames) -> _Frames:
    """Each frame once and in order, as the weighted mean of the windows that have its joints."""
    if (np.diff(frames.ids) > 0).all():
        return frames
    order = np.argsort(frames.ids, kind="stable")
    ids, firsts = np.unique(frames.ids[order], return_index=True)
    weights = np.add.reduceat(frames.weights[order], firsts)
    weighted = np.nan_to_num(frames.poses[order]) * frames.weights[order, :, None].astype(float)
    with np.errstate(invalid="ignore"):
        poses = np.add.reduceat(weighted, firsts) / weights[..., None]
    return _Frames(ids, poses.astype(np.float32), weights)
