"""One joint's path, the knots that stand for it, and what their PCHIP curve costs, in millimetres.

A knot is a point of a lattice. On the cube of `xyz` levels that is the number x + 256 y + 65536 z,
and on a bone's sphere in `compact` it is an index.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.jit import ONE, TWO, ZERO, Record, array_field, inlined, kernel
from posetok.codec.pchip import Floats, end_slope

NEIGHBOURS = 8
SLOTS = 2
_FRAMES = MAX_WINDOW_FRAMES
_GRID_ROWS = 50_000
_TOP_LEVEL = 255


class Curve(Record):
    # The problem
    frames: int
    target: Floats = array_field("f8", _FRAMES, 3)
    nearest: NDArray[np.int64] = array_field(
        "i8", _FRAMES
    )  # the lattice point nearest to each frame's target
    tolerance: float
    power: int  # a frame costs its error to this power: MEAN, 2, 4, 16 or 32
    # The lattice: a cube if the radius is 0, or else a bone's sphere
    radius: float
    step: float  # millimetres in one unit of the cube
    first_row: int  # of this bone, in the next two
    grid: Floats = array_field("f8", _GRID_ROWS, 3)
    grid_neighbours: NDArray[np.int64] = array_field("u2", _GRID_ROWS, NEIGHBOURS)
    # The knots
    count: int
    times: NDArray[np.int64] = array_field("i8", _FRAMES)
    points: NDArray[np.int64] = array_field("i8", _FRAMES)
    values: Floats = array_field("f8", _FRAMES, 3)
    unsettled: NDArray[np.uint8] = array_field("u1", _FRAMES)
    # By frame: target minus curve, and its cost; then the same for a move on trial
    misses: Floats = array_field("f8", _FRAMES, 4)
    trial: Floats = array_field("f8", _FRAMES, 4)
    # Knots put aside
    saved_count: NDArray[np.int64] = array_field("i8", SLOTS)
    saved: NDArray[np.int64] = array_field("i8", SLOTS, _FRAMES, 2)


COST = 3  # the column of `misses` and `trial`
MEAN = 1  # at this power, a frame past the tolerance costs more than any curve within it

# Covers the decoder's other order of operations, and its rounding to float32.
_MARGIN_MM = 0.002


def new_scratch(frames: int, tolerance_mm: float, **lattice: Any) -> NDArray[np.void]:
    return Curve.new(frames=frames, tolerance=tolerance_mm - _MARGIN_MM, **lattice)


@kernel
def at(index: int) -> Any:
    """An unsigned index spares numba the test for a negative one."""
    return np.uint64(index)


@kernel
def between(start: int, stop: int) -> range:
    return range(at(start), at(stop))


@kernel
def _inner_slope(before: float, after: float, width_before: float, width_after: float) -> float:
    """From the rises, not the secants, which leaves one division."""
    product = before * after
    first = (2 * width_after + width_before) * width_before
    second = (width_after + 2 * width_before) * width_after
    slope = 3 * (width_before + width_after) * product / (first * after + second * before)
    return slope if product > 0 else 0.0


@kernel
def _end_slope(near: float, far: float, near_width: float, far_width: float) -> float:
    return end_slope(near_width, far_width, near / near_width, far / far_width)


@inlined
def _slopes(c: Curve, knot: int) -> tuple[float, float, float]:
    values, times, last = c.values, c.times, c.count - 1
    middle = max(min(knot, last - 1), 1)
    before, here, after = at(middle - 1), at(middle), at(middle + 1)
    width = float(times[here] - times[before])
    x = values[here, 0] - values[before, 0]
    y = values[here, 1] - values[before, 1]
    z = values[here, 2] - values[before, 2]
    if last == 1:
        return x / width, y / width, z / width
    width2 = float(times[after] - times[here])
    x2 = values[after, 0] - values[here, 0]
    y2 = values[after, 1] - values[here, 1]
    z2 = values[after, 2] - values[here, 2]
    if knot == middle:
        return (
            _inner_slope(x, x2, width, width2),
            _inner_slope(y, y2, width, width2),
            _inner_slope(z, z2, width, width2),
        )
    if knot == last:
        x, y, z, width, x2, y2, z2, width2 = x2, y2, z2, width2, x, y, z, width
    return (
        _end_slope(x, x2, width, width2),
        _end_slope(y, y2, width, width2),
        _end_slope(z, z2, width, width2),
    )


@kernel
def _cubic(rise: float, slope: float, arrival: float, per_width: float) -> tuple[float, float]:
    """A segment's coefficients of time squared and time cubed."""
    secant = rise * per_width
    bend = (slope + arrival - 2 * secant) * per_width
    return (secant - slope) * per_width - bend, bend * per_width


@kernel
def _frame_cost(square: float, power: int, tolerance: float) -> float:
    if power == MEAN:
        error = math.sqrt(square)
        return error if error <= tolerance else 1e6 * error
    cost = square * (1 / (tolerance * tolerance))
    if power == 2:
        return cost
    cost *= cost
    if power >= 16:
        cost *= cost
        cost *= cost
    return cost * cost if power == 32 else cost


@kernel
def trace(c: Curve, first: int, last: int, budget: float) -> bool:
    """Whether the frames from one knot to another cost less than the budget. If so, keep them."""
    # The commonest powers get a copy of the loop each, with no test of the power in it.
    if c.power == 2:
        return _trace(c, first, last, budget, TWO)
    if c.power == MEAN:
        return _trace(c, first, last, budget, ONE)
    return _trace(c, first, last, budget, c.power)


@inlined
def _trace(c: Curve, first: int, last: int, budget: float, power: int) -> bool:
    values, times, target, trial = c.values, c.times, c.target, c.trial
    radius, tolerance = c.radius, c.tolerance
    total = 0.0
    end_slopes = _slopes(c, first)
    for knot in range(first, last):
        slopes, end_slopes = end_slopes, _slopes(c, knot + 1)
        left, right = at(knot), at(knot + 1)
        start, end = times[left], times[right]
        per_width = 1 / (end - start)
        x0, y0, z0 = values[left, 0], values[left, 1], values[left, 2]
        x2, x3 = _cubic(values[right, 0] - x0, slopes[0], end_slopes[0], per_width)
        y2, y3 = _cubic(values[right, 1] - y0, slopes[1], end_slopes[1], per_width)
        z2, z3 = _cubic(values[right, 2] - z0, slopes[2], end_slopes[2], per_width)
        elapsed = 0.0
        for frame in between(start, end + (knot == last - 1)):
            x = x0 + elapsed * (slopes[0] + elapsed * (x2 + elapsed * x3))
            y = y0 + elapsed * (slopes[1] + elapsed * (y2 + elapsed * y3))
            z = z0 + elapsed * (slopes[2] + elapsed * (z2 + elapsed * z3))
            elapsed += 1
            if radius > 0:
                length = math.sqrt(x * x + y * y + z * z)
                if length <= 1:
                    # Next to the centre the direction is unstable, so that counts as far off.
                    x, y, z, length = 1e5, 0.0, 0.0, radius
                scale = radius / length
                x, y, z = x * scale, y * scale, z * scale
            x, y, z = target[frame, 0] - x, target[frame, 1] - y, target[frame, 2] - z
            cost = _frame_cost(x * x + y * y + z * z, power, tolerance)
            total += cost
            if total >= budget:
                return False
            trial[frame, 0], trial[frame, 1], trial[frame, 2], trial[frame, COST] = x, y, z, cost
    misses = c.misses
    for frame in between(c.times[at(first)], c.times[at(last)] + 1):
        for column in range(4):
            misses[frame, column] = trial[frame, column]
    return True


@kernel
def trace_all(c: Curve) -> None:
    trace(c, ZERO, c.count - 1, math.inf)


@kernel
def cost_between(c: Curve, first: int, last: int) -> float:
    total = 0.0
    for frame in between(c.times[at(first)], c.times[at(last)] + 1):
        total += c.misses[frame, COST]
    return total


@kernel
def squared_error(c: Curve, frame: int) -> float:
    misses, row = c.misses, at(frame)
    x, y, z = misses[row, 0], misses[row, 1], misses[row, 2]
    return x * x + y * y + z * z


@kernel
def worst_error(c: Curve) -> float:
    worst = 0.0
    for frame in range(c.frames):
        worst = max(worst, squared_error(c, frame))
    return math.sqrt(worst)


@kernel
def summed_error(c: Curve) -> float:
    total = 0.0
    for frame in range(c.frames):
        total += math.sqrt(squared_error(c, frame))
    return total


@kernel
def position(c: Curve, point: int) -> tuple[float, float, float]:
    if c.radius > 0:
        grid, row = c.grid, at(c.first_row + point)
        return grid[row, 0], grid[row, 1], grid[row, 2]
    step = c.step
    return (point & 255) * step, (point >> 8 & 255) * step, (point >> 16) * step


@kernel
def place(c: Curve, knot: int, time: int, point: int) -> None:
    values, row = c.values, at(knot)
    c.times[row], c.points[row] = time, point
    values[row, 0], values[row, 1], values[row, 2] = position(c, point)


@kernel
def neighbour(c: Curve, point: int, which: int) -> int:
    """One of NEIGHBOURS points next to this one, or itself where there is none."""
    if c.radius > 0:
        return np.int64(c.grid_neighbours[at(c.first_row + point), at(which)])  # type: ignore[return-value]
    if which >= 6:
        return point
    shift, direction = 8 * (which >> 1), 2 * (which & 1) - 1
    inside = 0 <= (point >> shift & 255) + direction <= _TOP_LEVEL
    return point + (direction << shift) if inside else point


@kernel
def nearest(c: Curve, x: float, y: float, z: float, start: int) -> int:
    """The point nearest to a position. On a sphere, walk there from `start`."""
    if c.radius == 0:
        point = 0
        for millimetres in (z, y, x):
            point = 256 * point + min(max(int(millimetres / c.step + 0.5), 0), _TOP_LEVEL)
        return point
    px, py, pz = position(c, start)
    best, least = start, (px - x) * (px - x) + (py - y) * (py - y) + (pz - z) * (pz - z)
    while True:
        for which in range(NEIGHBOURS):
            point = neighbour(c, start, which)
            px, py, pz = position(c, point)
            distance = (px - x) * (px - x) + (py - y) * (py - y) + (pz - z) * (pz - z)
            best, least = point if distance < least else best, min(least, distance)
        if best == start:
            return best
        start = best


@kernel
def find_nearest_points(c: Curve, start: int) -> None:
    target = c.target
    for frame in range(c.frames):
        start = nearest(c, target[frame, 0], target[frame, 1], target[frame, 2], start)
        c.nearest[frame] = start
