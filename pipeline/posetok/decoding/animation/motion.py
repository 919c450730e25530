"""One person's motion on a timeline. Only frames with a pose are stored, so gaps cost nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.errors import DataError
from posetok.pose.geometry import Floats

BLOCK_FRAMES = 4096


@dataclass(frozen=True)
class Motion:
    body: Body
    fps: float
    frames: int  # the timeline's length; frame t is at t / fps seconds
    frame_ids: NDArray[np.int64]  # (n,) rising
    poses: Floats  # (n, J, 3) in metres, +y up; NaN where a joint is missing
    holds: bool = False  # a frame that is not stored repeats the last one that is

    def rows_at(self, frame_ids: NDArray[np.int64]) -> NDArray[np.intp]:
        """The stored row that each frame shows, or -1."""
        rows = np.searchsorted(self.frame_ids, frame_ids, "right") - 1
        if self.holds:
            return rows.clip(0)
        return np.where(self.frame_ids[rows] == frame_ids, rows, -1) if len(self.poses) else rows

    def at(self, frame_ids: NDArray[np.int64]) -> Floats:
        rows = self.rows_at(frame_ids)
        poses = np.full((len(rows), *self.poses.shape[1:]), np.nan, np.float32)
        poses[rows >= 0] = self.poses[rows[rows >= 0]]
        return poses

    def array(self) -> Floats:
        """The whole timeline, (T, J, 3)."""
        poses = np.empty((self.frames, *self.poses.shape[1:]), np.float32)
        for ids in self.blocks():
            poses[ids] = self.at(ids)
        return poses

    def blocks(self) -> Iterator[NDArray[np.int64]]:
        """Every frame id of the timeline, a few thousand at a time."""
        for start in range(0, self.frames, BLOCK_FRAMES):
            yield np.arange(start, min(start + BLOCK_FRAMES, self.frames))

    def stretches(self) -> list[slice]:
        """The runs of stored rows that have no gap between them."""
        breaks = np.flatnonzero(np.diff(self.frame_ids) > 1) + 1
        edges = [0, *breaks.tolist(), len(self.poses)]
        return [slice(start, stop) for start, stop in pairwise(edges) if stop]

    def is_whole(self) -> NDArray[np.bool_]:
        """Which stored rows have every joint."""
        return np.isfinite(self.poses.sum(axis=(1, 2)))

    def without_empty_rows(self) -> "Motion":
        return self._only(np.isfinite(self.poses[..., 0]).sum(axis=1) > 0)

    def held(self) -> "Motion":
        """Each frame that lacks a joint shows the last whole pose, or else the first."""
        return replace(self._whole_frames(), holds=True)

    def split(self) -> Iterator[tuple[int, "Motion"]]:
        """Each unbroken stretch of whole poses, with the frame at which it starts."""
        whole = self._whole_frames()
        for rows in whole.stretches():
            ids, poses = whole.frame_ids[rows], whole.poses[rows]
            yield int(ids[0]), Motion(self.body, self.fps, len(ids), ids - ids[0], poses)

    def _whole_frames(self) -> "Motion":
        if not (is_whole := self.is_whole()).any():
            raise DataError(
                "no frame has every joint, so there is no pose to hold or split at. "
                "A .npy or .trc keeps the joints that there are"
            )
        return self._only(is_whole)

    def _only(self, is_kept: NDArray[np.bool_]) -> "Motion":
        """The other stored rows become gaps."""
        if is_kept.all():
            return self
        return replace(self, frame_ids=self.frame_ids[is_kept], poses=self.poses[is_kept])
