"""`--method fit`: the fewest `xyz` knots that keep every frame within a tolerance."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.method import Fitted, Search, measure_windows, poses_of
from posetok.codec.search.curve import new_scratch
from posetok.codec.xyz.kernel import fit_paths
from posetok.codec.xyz.knots import RANGE_M, Knots
from posetok.codec.xyz.vocabulary import LEVELS
from posetok.pose.track import Windows


class FitSearch(Search):
    def fit(self, batches: list[Windows]) -> Fitted:
        knots = fit_knots(poses_of(batches), self.settings.bound_mm or 0, self.settings.most_knots)
        return Fitted(
            *knots.token_ids(), knots.is_knot, lambda: measure_windows(knots.poses(), batches)
        )


def fit_knots(poses: NDArray[np.float32], tolerance_mm: float, most_knots: int) -> Knots:
    count, frames, joints, _ = poses.shape
    scratch, paths = cube_problem(poses, tolerance_mm)
    points = np.full((count, joints, frames), -1, np.int32)
    fit_paths(scratch, paths, min(most_knots, frames), points.reshape(-1, frames))
    is_knot = points >= 0
    return Knots(is_knot, (points[is_knot][:, None] >> [0, 8, 16] & 255).astype(np.uint8))


def cube_problem(
    poses: NDArray[np.float32], tolerance_mm: float
) -> tuple[NDArray[np.void], NDArray[np.float64]]:
    """The search's scratch record, and every joint's (W, 3) path in millimetres from level 0."""
    frames = poses.shape[1]
    scratch = new_scratch(frames, tolerance_mm)
    scratch["step"] = 2000 * RANGE_M / (LEVELS - 1)
    # What is out of range is fitted as clipped: no number of knots would reach it.
    paths = poses.swapaxes(1, 2).astype(np.float64, "C").clip(-RANGE_M, RANGE_M)
    return scratch, 1000 * (paths.reshape(-1, frames, 3) + RANGE_M)
