"""What the search has to beat: every choice of knot times, with rounded samples and scipy."""

from itertools import combinations

import numpy as np
from scipy.interpolate import PchipInterpolator


def least_worst_errors_mm(paths, knots):
    """For (curves, W, 3) paths: the worst error of the best choice of this many knots."""
    frames = paths.shape[1]
    rounded = np.rint((paths.astype(np.float64) + 2) / 4 * 255) / 255 * 4 - 2
    worst = []
    for inner in combinations(range(1, frames - 1), knots - 2):
        times = [0, *inner, frames - 1]
        curves = PchipInterpolator(times, rounded[:, times], axis=1)(range(frames))
        worst.append(np.linalg.norm(curves - paths, axis=2).max(axis=1))
    return 1000 * np.min(worst, axis=0)


def fewest_knots(paths, tolerance_mm):
    counts = range(2, paths.shape[1] + 1)
    return 2 + np.argmax([least_worst_errors_mm(paths, n) <= tolerance_mm for n in counts], axis=0)
