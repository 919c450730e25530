"""The two methods that write the `xyz` grammar: `curvature` and `fit`."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.curve import Curve, find_nearest_points, new_scratch
from posetok.codec.grammar import Fitted, Limits, Search, measure_windows, poses_of
from posetok.codec.jit import ZERO, entry, kernel
from posetok.codec.knots import fewest_knots
from posetok.codec.xyz import LEVELS, RANGE_M, Knots, quantize
from posetok.pose.track import Windows

_LARGEST = np.finfo(np.float32).max


class CurvatureSearch(Search):
    """Puts knots where a joint accelerates most."""

    def fit(self, batches: list[Windows]) -> Fitted:
        knots = curvature_knots(poses_of(batches), self.settings)
        return Fitted(
            *knots.token_ids(), knots.is_knot, lambda: measure_windows(knots.poses(), batches)
        )


def curvature_knots(poses: NDArray[np.float32], settings: Limits) -> Knots:
    count, frames, joints, _ = poses.shape
    is_knot = np.zeros((count, joints, frames), np.bool_)
    samples, scratch = np.empty((is_knot.size, 3), np.float32), np.empty(frames, np.float32)
    limits = float(settings.tau_low), float(settings.tau_high), settings.most_knots - 2
    choose_knots(np.ascontiguousarray(poses), *limits, scratch, is_knot, samples)
    return Knots(is_knot, quantize(samples[: np.count_nonzero(is_knot)]))


@entry
def choose_knots(
    poses: NDArray[np.float32],
    tau_low: float,
    tau_high: float,
    most_inner: int,
    curvature: NDArray[np.float32],
    is_knot: NDArray[np.bool_],
    samples: NDArray[np.float32],
) -> None:
    """Set the knots of (N, W, J, 3) poses in (N, J, W), and list the poses' values at them."""
    frames, listed = poses.shape[1], 0
    for window in range(len(poses)):
        for joint in range(poses.shape[2]):
            pose, chosen, peak = poses[window], is_knot[window, joint], 0.0
            for frame in range(1, frames - 1):
                curvature[frame] = _curvature(pose, frame, joint)
                peak = max(peak, curvature[frame])
            wanted = 0 if peak < tau_low else min(2, most_inner) if peak < tau_high else most_inner
            chosen[0] = chosen[frames - 1] = True
            for _ in range(min(wanted, frames - 2)):
                sharpest, most = 0, np.float32(0)
                for frame in range(1, frames - 1):
                    if curvature[frame] >= most:  # of two equal frames, the later
                        sharpest, most = frame, curvature[frame]
                chosen[sharpest], curvature[sharpest] = True, -1
            for frame in range(frames):
                for axis in range(3):
                    samples[listed, axis] = pose[frame, joint, axis]
                listed += chosen[frame]


@kernel
def _curvature(pose: NDArray[np.float32], frame: int, joint: int) -> np.float32:
    """In float32. What overflows ranks above all else, and NaN above that."""
    total = np.float32(0)
    for axis in range(3):
        here = pose[frame, joint, axis]
        change = (pose[frame + 1, joint, axis] - here) - (here - pose[frame - 1, joint, axis])
        total += change * change
    return min(np.sqrt(total), _LARGEST) if total == total else np.float32(np.inf)


class FitSearch(Search):
    """Finds the fewest knots that keep every frame within a tolerance, for each joint alone."""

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
    scratch = new_scratch(frames, tolerance_mm, step=2000 * RANGE_M / (LEVELS - 1))
    # What is out of range is fitted as clipped: no number of knots would reach it.
    paths = poses.swapaxes(1, 2).astype(np.float64, "C").clip(-RANGE_M, RANGE_M)
    return scratch, 1000 * (paths.reshape(-1, frames, 3) + RANGE_M)


@entry
def fit_paths(
    scratch: NDArray[np.void], paths: NDArray[np.float64], most: int, points: NDArray[np.int32]
) -> None:
    """Write the knots of (curves, W, 3) paths, in mm from level 0, into (curves, W) points."""
    c: Curve = scratch[0]
    for path in range(len(paths)):
        for frame in range(c.frames):
            for axis in range(3):
                c.target[frame, axis] = paths[path, frame, axis]
        find_nearest_points(c, ZERO)
        fewest_knots(c, most)
        for knot in range(c.count):
            points[path, c.times[knot]] = c.points[knot]
