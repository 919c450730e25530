"""PCHIP through many curves at once, as scipy's PchipInterpolator does it for one.

The order of the operations decides the last bit of every decoded pose, so it is fixed.
"""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import entry, kernel

Floats = NDArray[np.float64]


def interpolate(is_knot: NDArray[np.bool_], values: Floats) -> Floats:
    """Evaluate curves at every frame.

    `is_knot` is (curves, W), true at each curve's first and last frame; `values` is (knots, 3),
    curve by curve in time order. The result is (curves, W, 3).
    """
    frames = is_knot.shape[1]
    times = np.flatnonzero(is_knot) % frames
    if values.shape != (len(times), 3) or frames < 2 or not is_knot[:, [0, -1]].all():
        raise ValueError("each curve needs a knot at both ends, and each knot three values")
    curves = np.empty((*is_knot.shape, 3))
    _evaluate(times, np.ascontiguousarray(values, np.float64), curves)
    return curves


@entry
def _evaluate(times: NDArray[np.intp], values: Floats, curves: Floats) -> None:
    first = 0
    for curve in curves:
        last = first + 1
        while times[last] < len(curve) - 1:
            last += 1
        for axis in range(3):
            _trace(times[first : last + 1], values[first : last + 1, axis], curve[:, axis])
        first = last + 1


@kernel
def _trace(times: NDArray[np.intp], values: Floats, path: Floats) -> None:
    last = len(times) - 1
    width, secant = _segment(times, values, 0)
    # With two knots both segments are the same one, and the end rule gives a straight line.
    other_width, other = _segment(times, values, min(1, last - 1))
    slope = end_slope(width, other_width, secant, other)
    for knot in range(last):
        is_last = knot == last - 1
        other_width, other = _segment(times, values, max(knot - 1, 0) if is_last else knot + 1)
        if is_last:
            arrival = end_slope(width, other_width, secant, other)
        else:
            arrival = inner_slope(width, other_width, secant, other)
        bend = (slope + arrival - 2 * secant) / width
        square, cube = (secant - slope) / width - bend, bend / width
        for step in range(times[knot + 1] - times[knot] + is_last):
            path[times[knot] + step] = ((cube * step + square) * step + slope) * step + values[knot]
        width, secant, slope = other_width, other, arrival


@kernel
def _segment(times: NDArray[np.intp], values: Floats, knot: int) -> tuple[float, float]:
    """The width and the secant from a knot to the next."""
    width = float(times[knot + 1] - times[knot])
    return width, (values[knot + 1] - values[knot]) / width


@kernel
def inner_slope(width_before: float, width_after: float, before: float, after: float) -> float:
    first, second = 2 * width_after + width_before, width_after + 2 * width_before
    product = before * after
    mean = (first + second) * product / (first * after + second * before)
    return mean if product > 0 else 0.0


@kernel
def end_slope(near_width: float, far_width: float, near: float, far: float) -> float:
    """At a curve's end, from the widths and secants of the two segments nearest to it."""
    slope = ((2 * near_width + far_width) * near - near_width * far) / (near_width + far_width)
    return limited(slope, near)


@kernel
def limited(slope: float, secant: float) -> float:
    """The nearest slope with which a segment does not overshoot."""
    if slope * secant <= 0:
        return 0.0
    return 3 * secant if abs(slope) > 3 * abs(secant) else slope
