"""Find few knots whose curve stays within the tolerance, by nudging their values and times."""

from posetok.codec.curve import (
    COST,
    MEAN,
    NEIGHBOURS,
    Curve,
    at,
    cost_between,
    nearest,
    neighbour,
    place,
    position,
    squared_error,
    summed_error,
    trace,
    trace_all,
    worst_error,
)
from posetok.codec.jit import ONE, TWO, YES, ZERO, kernel

# A move must gain more than rounding can, or moves could go round in a circle.
GAIN = 1 - 1e-6
NEAR = 1.6  # tolerances: a curve that is further off will not get within by nudging
_BEST = ZERO  # a slot for `save`
_MOST_RESTARTS = 16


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
def _pull(c: Curve, knot: int) -> tuple[float, float, float]:
    """Roughly where the knot wants to go: a weighted least-squares step, were the curve linear."""
    misses, time = c.misses, c.times[knot]
    start = c.times[knot - 1] if knot else time - 1
    end = c.times[knot + 1] if knot < c.count - 1 else time + 1
    x = y = z = 0.0
    stiffness = 1e-300
    for frame in range(start + 1, end):
        share = (frame - start) / (time - start) if frame < time else (end - frame) / (end - time)
        row = at(frame)
        weight = share * misses[row, COST] / (squared_error(c, frame) + 1e-6)
        x += weight * misses[row, 0]
        y += weight * misses[row, 1]
        z += weight * misses[row, 2]
        stiffness += weight * share
    return x / stiffness, y / stiffness, z / stiffness


@kernel
def _nudge_value(c: Curve, knot: int) -> bool:
    time, here = c.times[at(knot)], c.points[at(knot)]
    x, y, z = position(c, here)
    pull_x, pull_y, pull_z = _pull(c, knot)
    leap = nearest(c, x + pull_x, y + pull_y, z + pull_z, here)
    if leap != here and _try_move(c, knot, time, leap):
        return True
    # Only a step that the pull takes a quarter of the way is worth a try.
    if c.radius == 0 and max(abs(pull_x), abs(pull_y), abs(pull_z)) < 0.25 * c.step:
        return False
    for which in range(NEIGHBOURS):
        point = neighbour(c, here, which)
        dx, dy, dz = position(c, point)
        dx, dy, dz = dx - x, dy - y, dz - z
        along = pull_x * dx + pull_y * dy + pull_z * dz
        promising = along > 0.25 * (dx * dx + dy * dy + dz * dz)
        if promising and point != leap and _try_move(c, knot, time, point):
            return True
    return False


@kernel
def _nudge_time(c: Curve, knot: int) -> bool:
    if knot == 0 or knot == c.count - 1:
        return False
    target, misses, now = c.target, c.misses, c.times[knot]
    for time in (now - 1, now + 1):
        if c.times[knot - 1] < time < c.times[knot + 1]:
            # The knot keeps its offset from the path.
            x = target[time, 0] - misses[now, 0]
            y = target[time, 1] - misses[now, 1]
            z = target[time, 2] - misses[now, 2]
            point = nearest(c, x, y, z, c.nearest[time])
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
    while not met:
        if c.count == c.frames:
            # Rounded samples always do.
            spread(c, c.frames)
            break
        if c.count == most:
            lower_worst(c)
            if worst_error(c) > c.tolerance:
                return
            break
        met = grow(c)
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
        _unsettle_misses(c)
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
def _unsettle_misses(c: Curve) -> None:
    for knot in range(c.count - 1):
        for frame in range(c.times[knot], c.times[knot + 1] + 1):
            if c.misses[frame, COST] > 1:
                unsettle(c, knot - 1, knot + 2)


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
