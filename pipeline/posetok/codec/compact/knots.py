"""The `compact` grammar: a knot is one token, the direction of a bone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec.compact.grid import (
    BONE_LENGTHS,
    GRID_STARTS,
    JOINT_COUNT,
    PARENTS,
    all_points,
)
from posetok.codec.compact.vocabulary import (
    FIRST_END_ID,
    FIRST_KNOT_ID,
    JOINT_ORDER,
    header_id,
    time_id,
)
from posetok.codec.pchip import interpolate

NO_KNOT = -1


@dataclass(frozen=True)
class Directions:
    """The knots of a batch of windows."""

    # (N, 17, W): a point of the joint's grid, or NO_KNOT. The pelvis has none, nor has a bone
    # that could not be read. A still bone has one, at frame 0; any other has one at each end.
    points: NDArray[np.int16]

    @property
    def is_knot(self) -> NDArray[np.bool_]:
        return self.points != NO_KNOT

    def poses(self) -> NDArray[np.float32]:
        """What a decoder gets: (N, W, 17, 3), NaN at and below a bone without knots."""
        count, _, frames = self.points.shape
        points = self.points[:, 1:].copy()
        missing = points[..., 0] == NO_KNOT
        points[missing, 0] = 0
        points[..., -1] = np.where(points[..., -1] == NO_KNOT, points[..., 0], points[..., -1])
        is_knot = points != NO_KNOT
        rows = (points + np.array(GRID_STARTS[1:])[:, None])[is_knot]
        curves = interpolate(is_knot.reshape(-1, frames), all_points()[rows])
        bones = _unit(curves).reshape(count, JOINT_COUNT - 1, frames, 3)
        bones[missing] = np.nan

        joints = np.zeros((count, JOINT_COUNT, frames, 3))
        for joint in range(1, JOINT_COUNT):
            joints[:, joint] = joints[:, PARENTS[joint]] + BONE_LENGTHS[joint] * bones[:, joint - 1]
        return joints.swapaxes(1, 2).astype(np.float32, "C")

    def token_ids(self, is_timed: NDArray[np.bool_]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All the windows' ids in a row, and the (N + 1) offsets at which windows start.

        `is_timed`, shaped like `points`, marks the knots that need a time token.
        """
        count, _, frames = self.points.shape
        window, place, time = np.nonzero(self.is_knot[:, JOINT_ORDER])
        joint: Any = np.array(JOINT_ORDER)[place]
        points, timed = self.points[window, joint, time], is_timed[window, joint, time]
        at = np.cumsum(1 + timed) + window
        last = np.searchsorted(window, np.arange(count), side="right") - 1
        offsets = np.concatenate([[0], at[last] + 1])

        ids = np.empty(offsets[-1], np.int32)
        ids[offsets[:-1]] = header_id(frames)
        ids[at] = FIRST_KNOT_ID + np.array(GRID_STARTS)[joint] + points
        ids[at[last]] = FIRST_END_ID + points[last].astype(np.int32)
        ids[at[timed] - 1] = time_id(joint[timed], time[timed])
        return ids, offsets


def _unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    squares = vectors * vectors
    lengths = np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
    # Between opposite knots, which a model may write, a curve can pass through the origin.
    vanishes = lengths < 1
    vectors[vanishes], lengths[vanishes] = (0, 0, 1), 1
    return vectors / lengths[..., None]
