"""Find few knots whose curve stays within a tolerance in mm, by nudging their values and times.

A knot is a point of a lattice. On the cube of `xyz` levels that is the number x + 256 y + 65536 z,
and on a bone's sphere in `compact` it is an index.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.jit import ONE, TWO, YES, ZERO, Record, array_field, inlined, kernel
from posetok.codec.lexicon import Floats, slope_at
from posetok.codec.triples import Vector, dot, minus, plus, scaled

NEIGHBOURS = 8
_FRAMES = MAX_WINDOW_FRAMES
_GRID_ROWS = 50_000
_TOP_LEVEL = 255
COST = 3  # the column of `misses` and `trial`
MEAN = 1  # at this power, a frame past the tolerance costs more than any curve within it
GAIN = 1 - 1e-6  # A move must gain more than rounding can, or moves could go round in a circle.
NEAR = 1.6  # tolerances: a curve that is further off will not get within by nudging
_BEST = ZERO  # a slot for `save`
_MOST_RESTARTS = 16
_MARGIN_MM = 0.002  # covers the decoder's other order of operations, and its rounding to float32

at: Any = np.uint64  # An unsigned index spares numba the test for a negative one.


class Curve(Record):
    # The problem
    frames: int
    target: Floats = array_field("f8", _FRAMES, 3)
    nearest: NDArray[np.int64] = array_field("i8", _FRAMES)  # the point nearest to each target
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
    # Knots put aside, in two slots
    saved_count: NDArray[np.int64] = array_field("i8", 2)
    saved: NDArray[np.int64] = array_field("i8", 2, _FRAMES, 2)


def new_scratch(frames: int, tolerance_mm: float, **lattice: Any) -> NDArray[np.void]:
    return Curve.new(frames=frames, tolerance=tolerance_mm - _MARGIN_MM, **lattice)


@inlined
def row(rows: Floats, index: int) -> Vector:
    return rows[at(index), 0], rows[at(index), 1], rows[at(index), 2]


@inlined
def store(rows: Floats, index: int, vector: Vector) -> None:
    rows[at(index), 0], rows[at(index), 1], rows[at(index), 2] = vector


@inlined
def squared_distance(a: Vector, b: Vector) -> float:
    return dot(minus(a, b), minus(a, b))


@inlined
def _slopes(c: Curve, knot: int) -> Vector:
    times, values, last = c.times, c.values, c.count - 1
    if last == 1:  # the commonest case, which needs just one division
        return scaled(minus(row(values, ONE), row(values, ZERO)), 1 / (times[1] - times[0]))
    x, y = slope_at(times, values, last, knot, ZERO), slope_at(times, values, last, knot, ONE)
    return x, y, slope_at(times, values, last, knot, TWO)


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
    total, arrival, radius, tolerance = 0.0, _slopes(c, first), c.radius, c.tolerance
    for knot in range(first, last):
        slope, arrival = arrival, _slopes(c, knot + 1)
        start, end, origin = c.times[at(knot)], c.times[at(knot + 1)], row(c.values, knot)
        per_width = 1 / (end - start)
        secant = scaled(minus(row(c.values, knot + 1), origin), per_width)
        bend = scaled(plus(plus(slope, arrival, 1.0), secant, -2.0), per_width)
        square = minus(scaled(minus(secant, slope), per_width), bend)
        cube, elapsed = scaled(bend, per_width), 0.0
        for frame in range(start, end + (knot == last - 1)):
            point = plus(origin, plus(slope, plus(square, cube, elapsed), elapsed), elapsed)
            elapsed += 1
            if radius > 0:
                # Next to the centre the direction is unstable, so that counts as far off.
                length = math.sqrt(dot(point, point))
                point = scaled(point, radius / length) if length > 1 else (1e5, 0.0, 0.0)
            miss = minus(row(c.target, frame), point)
            cost = _frame_cost(dot(miss, miss), power, tolerance)
            total += cost
            if total >= budget:
                return False
            store(c.trial, frame, miss)
            c.trial[at(frame), COST] = cost
    for frame in range(at(c.times[first]), at(c.times[last] + 1)):
        for column in range(4):
            c.misses[frame, column] = c.trial[frame, column]
    return True


@kernel
def trace_all(c: Curve) -> None:
    trace(c, ZERO, c.count - 1, math.inf)


@kernel
def cost_between(c: Curve, first: int, last: int) -> float:
    total = 0.0
    for frame in range(at(c.times[first]), at(c.times[last] + 1)):
        total += c.misses[frame, COST]
    return total


@kernel
def squared_error(c: Curve, frame: int) -> float:
    miss = row(c.misses, frame)
    return dot(miss, miss)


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
def position(c: Curve, point: int) -> Vector:
    if c.radius > 0:
        return row(c.grid, c.first_row + point)
    return (point & 255) * c.step, (point >> 8 & 255) * c.step, (point >> 16) * c.step


@kernel
def place(c: Curve, knot: int, time: int, point: int) -> None:
    c.times[at(knot)], c.points[at(knot)] = time, point
    store(c.values, knot, position(c, point))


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
def nearest(c: Curve, goal: Vector, start: int) -> int:
    """The point nearest to a position. On a sphere, walk there from `start`."""
    if c.radius == 0:
        point = 0
        for millimetres in (goal[2], goal[1], goal[0]):
            point = 256 * point + min(max(int(millimetres / c.step + 0.5), 0), _TOP_LEVEL)
        return point
    best, least = start, squared_distance(position(c, start), goal)
    while True:
        for which in range(NEIGHBOURS):
            point = neighbour(c, start, which)
            distance = squared_distance(position(c, point), goal)
            best, least = point if distance < least else best, min(least, distance)
        if best == start:
            return best
        start = best


@kernel
def find_nearest_points(c: Curve, start: int) -> None:
    for frame in range(c.frames):
        start = c.nearest[frame] = nearest(c, row(c.target, frame), start)


@kernel
def spread_time(start: int, end: int, step: int, steps: int) -> int:
    return start + (2 * step * (end - start) + steps) // (2 * steps)


@kernel
def spread(c: Curve, count: int) -> None:
    """Start again, from evenly spread samples."""
    c.count = count
    for knot in range(count):
        time = spread_time(ZERO, c.frames - 1, knot, count - 1)
        place(c, knot, time, c.nearest[time])
        c.unsettled[knot] = True


@kernel
def unsettle(c: Curve, first: int, last: int) -> None:
    for knot in range(max(first, 0), min(last + 1, c.count)):
        c.unsettled[knot] = True


@kernel
def insert_at_worst(c: Curve) -> int:
    """Split the worst segment that has a frame to spare, at the worst such frame, and return it."""
    most, time, new = -1.0, 0, 0
    for knot in range(1, c.count):
        start, end = c.times[knot - 1], c.times[knot]
        total, worst, worst_frame = 0.0, -1.0, 0
        for frame in range(start, end + 1):
            square = squared_error(c, frame)
            total += square * square * (1e3 if square > c.tolerance * c.tolerance else 1.0)
            if start < frame < end and square > worst:
                worst, worst_frame = square, frame
        if worst_frame and total > most:
            most, time, new = total, worst_frame, knot
    for knot in range(c.count, new, -1):
        place(c, knot, c.times[knot - 1], c.points[knot - 1])
    place(c, new, time, c.nearest[time])
    c.unsettled[c.count] = False
    c.count += 1
    unsettle(c, new - 1, new + 1)
    return time


@kernel
def remove(c: Curve, old: int) -> None:
    c.count -= 1
    for knot in range(old, c.count):
        place(c, knot, c.times[knot + 1], c.points[knot + 1])
    unsettle(c, old - 1, old)


@kernel
def save(c: Curve, slot: int) -> None:
    c.saved_count[slot] = c.count
    for knot in range(c.count):
        c.saved[slot, knot, 0], c.saved[slot, knot, 1] = c.times[knot], c.points[knot]


@kernel
def restore(c: Curve, slot: int) -> None:
    c.count = c.saved_count[slot]
    for knot in range(c.count):
        place(c, knot, c.saved[slot, knot, 0], c.saved[slot, knot, 1])
        c.unsettled[knot] = False
    trace_all(c)


@kernel
def settle(c: Curve, move_times: bool) -> None:
    """Nudge the unsettled knots, and those next to any that moves, until none gains."""
    trace_all(c)
    moved, sweeps = True, 0
    while moved:
        # Give up on a curve that needs another knot anyway.
        if sweeps and c.power == 2 and worst_error(c) > (NEAR + 0.6 / sweeps) * c.tolerance:
            return
        moved, sweeps = False, sweeps + 1
        for knot in range(c.count):
            if c.unsettled[knot]:
                c.unsettled[knot] = False
                if _nudge_value(c, knot) or (move_times and _nudge_time(c, knot)):
                    moved = True
                    unsettle(c, knot - 1, knot + 1)


@kernel
def _try_move(c: Curve, knot: int, time: int, point: int) -> bool:
    # A knot sets its neighbours' slopes, so it shapes two segments on each side.
    first, last = max(knot - 2, 0), min(knot + 2, c.count - 1)
    old_time, old_point = c.times[at(knot)], c.points[at(knot)]
    budget = GAIN * cost_between(c, first, last)
    place(c, knot, time, point)
    if trace(c, first, last, budget):
        return True
    place(c, knot, old_time, old_point)
    return False


@kernel
def _pull(c: Curve, knot: int) -> Vector:
    """Roughly where the knot wants to go: a weighted least-squares step, were the curve linear."""
    time, pull, stiffness = c.times[knot], (0.0, 0.0, 0.0), 1e-300
    start = c.times[knot - 1] if knot else time - 1
    end = c.times[knot + 1] if knot < c.count - 1 else time + 1
    for frame in range(start + 1, end):
        share = (frame - start) / (time - start) if frame < time else (end - frame) / (end - time)
        weight = share * c.misses[at(frame), COST] / (squared_error(c, frame) + 1e-6)
        pull = plus(pull, row(c.misses, frame), weight)
        stiffness += weight * share
    return pull[0] / stiffness, pull[1] / stiffness, pull[2] / stiffness


@kernel
def _nudge_value(c: Curve, knot: int) -> bool:
    time, here, pull = c.times[at(knot)], c.points[at(knot)], _pull(c, knot)
    origin = position(c, here)
    leap = nearest(c, plus(origin, pull, 1.0), here)
    if leap != here and _try_move(c, knot, time, leap):
        return True
    # Only a step that the pull takes a quarter of the way is worth a try.
    if c.radius == 0 and max(abs(pull[0]), abs(pull[1]), abs(pull[2])) < 0.25 * c.step:
        return False
    for which in range(NEIGHBOURS):
        point = neighbour(c, here, which)
        step = minus(position(c, point), origin)
        promising = dot(pull, step) > 0.25 * dot(step, step)
        if promising and point != leap and _try_move(c, knot, time, point):
            return True
    return False


@kernel
def _nudge_time(c: Curve, knot: int) -> bool:
    now = c.times[knot]
    for time in (now - 1, now + 1):
        if 0 < knot < c.count - 1 and c.times[knot - 1] < time < c.times[knot + 1]:
            # The knot keeps its offset from the path.
            point = nearest(c, minus(row(c.target, time), row(c.misses, now)), c.nearest[time])
            if _try_move(c, knot, time, point):
                return True
            if point != c.nearest[time] and _try_move(c, knot, time, c.nearest[time]):
                return True
    return False


@kernel
def tilt_segments(c: Curve) -> bool:
    """On the cube, step two knots opposite ways where neither gains alone. True if any moved."""
    moved = False
    for knot in range(0 if c.radius else c.count - 1):
        first, last = max(knot - 2, 0), min(knot + 3, c.count - 1)
        pull, next_pull = _pull(c, knot), _pull(c, knot + 1)
        for axis in range(3):
            which = 2 * axis + (pull[axis] > next_pull[axis])
            point, next_point = c.points[knot], c.points[knot + 1]
            budget = GAIN * cost_between(c, first, last)
            place(c, knot, c.times[knot], neighbour(c, point, which))
            place(c, knot + 1, c.times[knot + 1], neighbour(c, next_point, which ^ 1))
            if trace(c, first, last, budget):
                moved = True
                unsettle(c, knot - 1, knot + 2)
            else:
                place(c, knot, c.times[knot], point)
                place(c, knot + 1, c.times[knot + 1], next_point)
    return moved


@kernel
def fewest_knots(c: Curve, most: int) -> None:
    """Meet the tolerance with `most` knots or fewer, at any times, or come as close as can be."""
    spread(c, TWO)
    met = meets_tolerance(c, YES)
    while not met and c.count < most:
        met = grow(c)
    if not met and c.count == c.frames:
        spread(c, c.frames)  # Rounded samples always do.
    elif not met:
        lower_worst(c)
        if worst_error(c) > c.tolerance:
            return
    if c.count > 3:
        prune(c)
    lower_mean(c, YES)


@kernel
def grow(c: Curve) -> bool:
    """Add a knot, and say whether the curve now meets the tolerance."""
    frame = insert_at_worst(c)
    error_before = squared_error(c, frame)
    save(c, _BEST)
    if meets_tolerance(c, YES):
        return True
    # Least squares pulls a lone knot off a narrow spike. Leave it there until others join it.
    if squared_error(c, frame) > max(0.7 * error_before, c.tolerance * c.tolerance):
        restore(c, _BEST)
    return worst_error(c) <= c.tolerance


@kernel
def meets_tolerance(c: Curve, move_times: bool) -> bool:
    """Settle the knots by least squares and, if they come close, squeeze the worst frames in."""
    c.power = 2
    settle(c, move_times)
    worst, tolerance = worst_error(c), c.tolerance
    if not tolerance < worst < NEAR * tolerance:
        return worst <= tolerance
    # Squeezing a curve that is far off all along would leave every frame at the tolerance.
    if c.count > 2 and summed_error(c) > c.frames * (10 + 0.15 * tolerance):
        return False
    for power in (4, 32):
        c.power = power
        for knot in range(c.count - 1):
            for frame in range(c.times[knot], c.times[knot + 1] + 1):
                if c.misses[frame, COST] > 1:
                    unsettle(c, knot - 1, knot + 2)
        settle(c, move_times)
        if worst_error(c) > tolerance and tilt_segments(c):
            settle(c, move_times)
        worst = worst_error(c)
        if not tolerance < worst < 1.2 * tolerance:
            break
    return worst <= tolerance


@kernel
def lower_mean(c: Curve, move_times: bool) -> None:
    """Lower the mean error of a curve that is within the tolerance, and keep it within."""
    c.power = MEAN
    unsettle(c, ZERO, c.count)
    settle(c, move_times)
    if tilt_segments(c):
        settle(c, move_times)


@kernel
def lower_worst(c: Curve) -> None:
    """For a curve that has all the knots that it may have: lower the worst error, then the mean."""
    count, least, tolerance = c.count, worst_error(c), c.tolerance
    save(c, _BEST)
    # Start from the knots as they grew, from even ones, then with one moved to the worst frame.
    restarts = min(count - 1, _MOST_RESTARTS)
    for restart in range(-1, restarts):
        if restart == 0:
            spread(c, count)
        elif restart > 0:
            restore(c, _BEST)
            insert_at_worst(c)
            remove(c, restart * count // restarts)
        for power in (4, 16, 32):
            c.power = power
            unsettle(c, ZERO, count)
            settle(c, YES)
            worst = worst_error(c)
            if worst < least:
                least = worst
                save(c, _BEST)
            elif worst > 1.3 * least:
                break
        if least <= tolerance:
            break
    restore(c, _BEST)
    c.tolerance = max(least, tolerance)
    lower_mean(c, YES)
    c.tolerance = tolerance


@kernel
def prune(c: Curve) -> None:
    """Drop the knots that later ones made needless."""
    save(c, _BEST)
    knot = ONE
    while knot < c.count - 1:
        remove(c, knot)
        trace_all(c)
        if worst_error(c) < 2.2 * c.tolerance and meets_tolerance(c, YES):
            save(c, _BEST)
        else:
            restore(c, _BEST)
            knot += 1
