"""The `xyz` grammar: a knot is a time token and three quantised coordinates."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.pchip import interpolate
from posetok.codec.xyz.kernel_curvature import write_knots
from posetok.codec.xyz.vocabulary import (
    CLOSE_IDS,
    JOINT_COUNT,
    LEVEL_ZERO_IDS,
    LEVELS,
    OPEN_IDS,
    TIME_IDS,
    TOKEN_IDS,
)

RANGE_M = 2.0


def quantize(metres: NDArray[np.float32]) -> NDArray[np.uint8]:
    # The order of these float32 operations decides values on a boundary, so it is fixed.
    inside = np.clip(metres, -RANGE_M, RANGE_M)
    return np.rint((inside + RANGE_M) / (2 * RANGE_M) * (LEVELS - 1)).astype(np.uint8)


def dequantize(levels: NDArray[np.integer]) -> NDArray[np.float64]:
    return levels / (LEVELS - 1) * (2 * RANGE_M) - RANGE_M


@dataclass(frozen=True)
class Knots:
    """The knots of a batch of windows."""

    is_knot: NDArray[np.bool_]  # (N, 17, W), true at the first and last frame
    levels: NDArray[np.uint8]  # (knots, 3), in the order of `np.nonzero(is_knot)`

    def poses(self) -> NDArray[np.float32]:
        """What a decoder gets: (N, W, 17, 3)."""
        frames = self.is_knot.shape[2]
        curves = interpolate(self.is_knot.reshape(-1, frames), dequantize(self.levels))
        return curves.reshape(-1, JOINT_COUNT, frames, 3).swapaxes(1, 2).astype(np.float32, "C")

    def token_ids(self) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All the windows' ids in a row, and the (N + 1) offsets at which windows start."""
        is_knot, levels = np.ascontiguousarray(self.is_knot), self.levels.astype(np.uint8, "C")
        count, knots = len(is_knot), np.count_nonzero(is_knot)
        ids = np.empty(count * (1 + 2 * JOINT_COUNT) + 4 * knots, np.int32)
        offsets = np.zeros(count + 1, np.int64)
        tables = (
            TOKEN_IDS[f"<fps_{FPS}>"],
            np.stack([OPEN_IDS, CLOSE_IDS]),
            LEVEL_ZERO_IDS,
            TIME_IDS,
        )
        write_knots(is_knot, levels.reshape(knots, 3), *tables, ids, offsets)
        return ids, offsets
