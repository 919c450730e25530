"""Find few knots whose curve stays within the tolerance."""

from posetok.codec.search.curve import (
    COST,
    MEAN,
    Curve,
    squared_error,
    summed_error,
    trace_all,
    worst_error,
)
from posetok.codec.search.jit import ONE, TWO, YES, ZERO, kernel
from posetok.codec.search.moves import (
    NEAR,
    insert_at_worst,
    remove,
    restore,
    save,
    settle,
    spread,
    tilt_segments,
    unsettle,
)

_BEST = ZERO  # a slot for `save`
_MOST_RESTARTS = 16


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
