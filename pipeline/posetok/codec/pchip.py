"""PCHIP through many curves at once, as scipy's PchipInterpolator does it for one."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def interpolate(is_knot: NDArray[np.bool_], values: Floats) -> Floats:
    """Evaluate curves at every frame.

    `is_knot` is (curves, W), true at each curve's first and last frame; `values` is (knots, 3),
    curve by curve in time order. The result is (curves, W, 3).
    """
    frames = is_knot.shape[1]
    times = np.nonzero(is_knot)[1]
    # Rows that straddle two curves hold nonsense, which no frame ever reads.
    widths = np.diff(times).astype(np.float64)[:, None]
    secants = np.diff(values, axis=0) / widths
    slopes = _slopes(times, widths, secants, frames)
    bends = (slopes[:-1] + slopes[1:] - 2 * secants) / widths
    squares = (secants - slopes[:-1]) / widths - bends

    left = np.cumsum(is_knot.ravel()).reshape(is_knot.shape) - 1
    left[:, -1] -= 1
    elapsed = (np.arange(frames, dtype=np.float64) - times[left]).repeat(3).reshape(-1, frames, 3)
    curves = (bends / widths).take(left, axis=0)
    for coefficients in (squares, slopes, values):
        curves *= elapsed
        curves += coefficients.take(left, axis=0)
    return curves


def _slopes(times: NDArray[np.intp], widths: Floats, secants: Floats, frames: int) -> Floats:
    slopes = np.zeros((len(times), 3))
    before, after = secants[:-1], secants[1:]
    weight_before, weight_after = 2 * widths[1:] + widths[:-1], widths[1:] + 2 * widths[:-1]
    product = before * after
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = (weight_before + weight_after) * product
        mean /= weight_before * after + weight_after * before
    slopes[1:-1] = np.where(product > 0, mean, 0)

    first, last = np.flatnonzero(times == 0), np.flatnonzero(times == frames - 1)
    # With two knots both segments are the same one, and the end rule gives a straight line.
    inward = (last - first > 1).astype(np.intp)
    for knot, near, far in ((first, first, first + inward), (last, last - 1, last - 1 - inward)):
        slopes[knot] = _end_slope(widths[near], widths[far], secants[near], secants[far])
    return slopes


def _end_slope(near_width: Floats, far_width: Floats, near: Floats, far: Floats) -> Floats:
    slope = ((2 * near_width + far_width) * near - near_width * far) / (near_width + far_width)
    overshoots = (np.sign(near) != np.sign(far)) & (np.abs(slope) > 3 * np.abs(near))
    return np.where(np.sign(slope) != np.sign(near), 0, np.where(overshoots, 3 * near, slope))
