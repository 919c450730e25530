"""PCHIP through many curves at once, as scipy's PchipInterpolator does it for one.

The order of the operations decides the last bit of every decoded pose, so it is fixed.
"""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import ZERO, entry, inlined, kernel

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
        own_times, own_values = times[first : last + 1], values[first : last + 1]
        for axis in range(3):
            _trace(own_times, own_values, axis, curve)
        first = last + 1


@kernel
def _trace(times: NDArray[np.intp], values: Floats, axis: int, curve: Floats) -> None:
    last = len(times) - 1
    arrival = slope_at(times, values, last, ZERO, axis)
    for knot in range(last):
        slope, arrival = arrival, slope_at(times, values, last, knot + 1, axis)
        width, secant = _segment(times, values, knot, axis)
        bend = (slope + arrival - 2 * secant) / width
        square, cube = (secant - slope) / width - bend, bend / width
        for step in range(times[knot + 1] - times[knot] + (knot == last - 1)):
            rise = ((cube * step + square) * step + slope) * step
            curve[times[knot] + step, axis] = rise + values[knot, axis]


@inlined
def slope_at(times: NDArray[np.intp], values: Floats, last: int, knot: int, axis: int) -> float:
    """At one of the knots from 0 to `last`."""
    # With two knots both segments are the same one, and the end rule gives a straight line.
    middle = max(min(knot, last - 1), 1)
    width_before, before = _segment(times, values, middle - 1, axis)
    width_after, after = _segment(times, values, min(middle, last - 1), axis)
    if knot == 0:
        return _end_slope(width_before, width_after, before, after)
    if knot == last:
        return _end_slope(width_after, width_before, after, before)
    first, second = 2 * width_after + width_before, width_after + 2 * width_before
    product = before * after
    return (first + second) * product / (first * after + second * before) if product > 0 else 0.0


@inlined
def _segment(times: NDArray[np.intp], values: Floats, knot: int, axis: int) -> tuple[float, float]:
    """The width and the secant from a knot to the next."""
    start, end = np.uint64(knot), np.uint64(knot + 1)  # spares numba the test for a negative index
    width = float(times[end] - times[start])
    return width, (values[end, axis] - values[start, axis]) / width


@kernel
def _end_slope(near_width: float, far_width: float, near: float, far: float) -> float:
    """At a curve's end, from the widths and secants of the two segments nearest to it."""
    slope = ((2 * near_width + far_width) * near - near_width * far) / (near_width + far_width)
    if slope * near <= 0:
        return 0.0
    return 3 * near if abs(slope) > 3 * abs(near) else slope  # so that it does not overshoot
