"""One joint's path, the knots that stand for it, and what their PCHIP curve costs.

Everything is in millimetres. The whole state is one record, which kernels pass as one pointer.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.compact.grid import GRID_SIZES, JOINT_COUNT
from posetok.codec.search.jit import ONE, TWO, ZERO, inlined, kernel

NEIGHBOURS = 8
SLOTS = 2
_FRAMES = MAX_WINDOW_FRAMES

Curve = Any  # a record of CURVE
CURVE = np.dtype(
    [
        # The problem
        ("frames", "i8"),
        ("target", "f8", (_FRAMES, 3)),
        ("nearest", "i8", _FRAMES),  # the lattice point nearest to each frame's target
        ("tolerance", "f8"),
        ("power", "i8"),  # a frame costs its error to this power: MEAN, 2, 4, 16 or 32
        # The lattice: a cube if the radius is 0, or else a bone's sphere
        ("radius", "f8"),
        ("step", "f8"),  # millimetres in one unit of the cube
        ("first_row", "i8"),  # of this bone, in the next two
        ("grid", "f8", (sum(GRID_SIZES), 3)),
        ("grid_neighbours", "u2", (sum(GRID_SIZES), NEIGHBOURS)),
        # The knots
        ("count", "i8"),
        ("times", "i8", _FRAMES),
        ("points", "i8", _FRAMES),
        ("values", "f8", (_FRAMES, 3)),
        ("unsettled", "u1", _FRAMES),
        # By frame: target minus curve, and its cost; then the same for a move on trial
        ("misses", "f8", (_FRAMES, 4)),
        ("trial", "f8", (_FRAMES, 4)),
        # Knots put aside
        ("saved_count", "i8", SLOTS),
        ("saved", "i8", (SLOTS, _FRAMES, 2)),
        # For `compact`: the window's joints, and the millimetres of error that a token is worth
        ("truth", "f8", (JOINT_COUNT, _FRAMES, 3)),
        ("decoded", "f8", (JOINT_COUNT, _FRAMES, 3)),
        ("price", "f8"),
    ],
    align=True,
)

COST = 3  # the column of `misses` and `trial`
MEAN = 1  # at this power, a frame past the tolerance costs more than any curve within it

# Covers the decoder's other order of operations, and its rounding to float32.
_MARGIN_MM = 0.002


def new_scratch(frames: int, tolerance_mm: float) -> NDArray[np.void]:
    """An array of one record."""
    scratch = np.zeros(1, CURVE)
    scratch["frames"], scratch["tolerance"] = frames, tolerance_mm - _MARGIN_MM
    return scratch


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
    near, far = near / near_width, far / far_width
    slope = ((2 * near_width + far_width) * near - near_width * far) / (near_width + far_width)
    if slope * near <= 0:
        return 0.0
    return 3 * near if abs(slope) > 3 * abs(near) else slope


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
def _cubic(rise: float, slope: float, end_slope: float, per_width: float) -> tuple[float, float]:
    """A segment's coefficients of time squared and time cubed."""
    secant = rise * per_width
    bend = (slope + end_slope - 2 * secant) * per_width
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
