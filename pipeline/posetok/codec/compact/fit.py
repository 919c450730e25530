"""`--method compact`: choose each bone's knots on its grid of directions."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.codec.compact.grid import BONE_LENGTHS, GRID_RADIUS, GRID_SIZES, all_points, neighbours
from posetok.codec.compact.kernel import fit_bones
from posetok.codec.compact.knots import NO_KNOT, Directions
from posetok.codec.method import Fitted, Search, measure_windows, poses_of
from posetok.codec.search.curve import NEIGHBOURS, new_scratch
from posetok.pose.track import Windows


class CompactSearch(Search):
    def fit(self, batches: list[Windows]) -> Fitted:
        bound, most = self.settings.bound_mm or 0, self.settings.most_knots
        knots, is_timed = fit_directions(poses_of(batches), bound, most)
        return Fitted(
            *knots.token_ids(is_timed),
            knots.is_knot,
            lambda: measure_windows(knots.poses(), batches),
        )


def fit_directions(
    poses: NDArray[np.float32], tolerance_mm: float, most_knots: int
) -> tuple[Directions, NDArray[np.bool_]]:
    """The knots, and which of them need a time token."""
    frames = poses.shape[1]
    scratch = new_scratch(frames, tolerance_mm)
    scratch["grid"], scratch["grid_neighbours"] = _tables()
    # Keeps the mean error near a third of the tolerance.
    scratch["price"] = tolerance_mm * tolerance_mm / 21
    paths = 1000 * poses.swapaxes(1, 2).astype(np.float64, "C")
    points = np.full(paths.shape[:3], NO_KNOT, np.int16)
    is_timed = np.zeros(points.shape, np.bool_)
    fit_bones(scratch, paths, min(most_knots, frames), points, is_timed)
    return Directions(points), is_timed


@cache
def _tables() -> tuple[NDArray[np.float64], NDArray[np.int16]]:
    """Every grid point in millimetres from its bone's start, and the points around it."""
    steps = np.repeat(1000 * np.array(BONE_LENGTHS) / GRID_RADIUS, GRID_SIZES)
    around = [neighbours(size, NEIGHBOURS) for size in GRID_SIZES[1:]]
    return all_points() * steps[:, None], np.concatenate(around)
