"""The search for `--method compact`: bone by bone, each fitted against its decoded parent.

Of the curves that meet the tolerance, a bone gets the one with the best score: its tokens, plus
its summed error at a price in millimetres per token.
"""

import math

import numpy as np
from numpy.typing import NDArray

from posetok.codec.compact.grid import JOINT_COUNT
from posetok.codec.search.curve import (
    MEAN,
    NEIGHBOURS,
    Curve,
    cost_between,
    summed_error,
    trace,
    trace_all,
    worst_error,
)
from posetok.codec.search.jit import NO, ONE, TWO, YES, ZERO, entry, kernel
from posetok.codec.search.knots import grow, lower_mean, lower_worst, meets_tolerance, prune
from posetok.codec.search.lattice import find_nearest_points, nearest, neighbour, place, position
from posetok.codec.search.moves import GAIN, restore, save, spread, spread_time
from posetok.codec.search.reach import (
    PARENT_OF,
    curve_is_safe,
    point_at_height,
    safe_point,
    use_bone,
)

_WINNER = ONE  # a slot for `save`


@entry
def fit_bones(
    scratch: NDArray[np.void],
    paths: NDArray[np.float64],
    most: int,
    points: NDArray[np.int16],
    is_timed: NDArray[np.bool_],
) -> None:
    """Write the knots of (N, 17, W, 3) paths, in mm, into the two (N, 17, W) arrays."""
    c = scratch[0]
    for window in range(len(paths)):
        for joint in range(JOINT_COUNT):
            for frame in range(c.frames):
                for axis in range(3):
                    c.truth[joint, frame, axis] = paths[window, joint, frame, axis]
        joint, look_ahead = ONE, NO
        while joint < JOINT_COUNT:
            _fit_bone(c, joint, most, look_ahead)
            # A narrow miss may be the parent's doing. Looking ahead is slow and seldom needed,
            # so the first pass goes without.
            if not look_ahead and c.tolerance < worst_error(c) < 1.5 * c.tolerance:
                joint, look_ahead = ONE, YES
                continue
            for frame in range(c.frames):
                points[window, joint, frame], is_timed[window, joint, frame] = -1, False
                for axis in range(3):
                    miss = c.misses[frame, axis]
                    c.decoded[joint, frame, axis] = c.truth[joint, frame, axis] - miss
            for knot in range(1 if _is_still(c) else c.count):
                points[window, joint, c.times[knot]] = c.points[knot]
            knot = _next_anchor(c, ZERO)
            while knot < c.count - 1:
                is_timed[window, joint, c.times[knot]] = True
                knot = _next_anchor(c, knot)
            joint += 1


@kernel
def _fit_bone(c: Curve, joint: int, most: int, look_ahead: bool) -> None:
    """Leave the best curve traced."""
    target, parent = c.target, PARENT_OF[joint]
    for frame in range(c.frames):
        for axis in range(3):
            target[frame, axis] = c.truth[joint, frame, axis] - c.decoded[parent, frame, axis]
    use_bone(c, joint)
    find_nearest_points(c, point_at_height(c, joint, target[0, 2]))
    # What more knots could gain is limited by the grid. A curve between its points can beat it
    # a little, but a bone that holds still is not given knots for that alone.
    rounding = _rounding_error(c)
    floor = 0.8 * rounding / c.price
    _hold_still(c)
    best = _contend(c, joint, math.inf, look_ahead)
    if best < math.inf and summed_error(c) <= 1.05 * rounding + 0.1 * c.frames:
        return

    # Evenly spread knots need no time tokens. From 24 on, not every count is worth a try.
    count = TWO
    while count <= most and count + floor < best:
        spread(c, count)
        trace_all(c)
        if worst_error(c) < 2 * c.tolerance and meets_tolerance(c, NO):
            lower_mean(c, NO)
            best = _contend(c, joint, best, look_ahead)
        count = count + 1 if count == most else min(count + 1 + count // 24, most)

    spread(c, TWO)
    trace_all(c)
    pruned = False
    # Then knots at times of their own. One more costs two tokens, and must promise to save one.
    while c.count < most and _tokens(c) + 3 + floor < best:
        if grow(c):
            if c.count > 8 and not pruned:
                prune(c)
            pruned = True
            lower_mean(c, YES)
            best = _contend(c, joint, best, look_ahead)

    if best < math.inf:
        restore(c, _WINNER)
    elif most < c.frames:
        lower_worst(c)
    else:
        _knot_every_frame(c, joint)


@kernel
def _contend(c: Curve, joint: int, best: float, look_ahead: bool) -> float:
    """Keep the traced curve if it is the best so far; return the best score."""
    score = _tokens(c) + summed_error(c) / c.price
    if score >= best or worst_error(c) > c.tolerance:
        return best
    if look_ahead and not curve_is_safe(c, joint):
        return best
    save(c, _WINNER)
    return score


@kernel
def _hold_still(c: Curve) -> None:
    """The best single knot, as two that are alike."""
    x = y = z = 0.0
    for frame in range(c.frames):
        x, y, z = x + c.target[frame, 0], y + c.target[frame, 1], z + c.target[frame, 2]
    centre = nearest(c, x / c.frames, y / c.frames, z / c.frames, c.nearest[c.frames // 2])
    c.count, c.power = 2, MEAN
    best, budget = centre, math.inf
    for which in range(-1, NEIGHBOURS):
        point = centre if which < 0 else neighbour(c, centre, which)
        place(c, ZERO, ZERO, point)
        place(c, ONE, c.frames - 1, point)
        if trace(c, ZERO, ONE, budget):
            best, budget = point, GAIN * cost_between(c, ZERO, ONE)
            if worst_error(c) > 2 * c.tolerance:
                break
    place(c, ZERO, ZERO, best)
    place(c, ONE, c.frames - 1, best)


@kernel
def _knot_every_frame(c: Curve, joint: int) -> None:
    """This meets the tolerance whenever the parent's curve was safe."""
    c.count, above = c.frames, c.decoded[PARENT_OF[joint]]
    for frame in range(c.frames):
        point = safe_point(c, joint, frame, above[frame, 0], above[frame, 1], above[frame, 2])
        use_bone(c, joint)
        place(c, frame, frame, point if point >= 0 else c.nearest[frame])
    trace_all(c)


@kernel
def _rounding_error(c: Curve) -> float:
    total = 0.0
    for frame in range(c.frames):
        x, y, z = position(c, c.nearest[frame])
        x, y, z = x - c.target[frame, 0], y - c.target[frame, 1], z - c.target[frame, 2]
        total += math.sqrt(x * x + y * y + z * z)
    return total


@kernel
def _is_still(c: Curve) -> bool:
    return c.count == 2 and c.points[0] == c.points[1]


@kernel
def _next_anchor(c: Curve, first: int) -> int:
    """The furthest knot such that those before it are evenly spread, and so need no time."""
    times = c.times
    for last in range(c.count - 1, first + 1, -1):
        step, steps = ONE, last - first
        while step < steps and times[first + step] == spread_time(
            times[first], times[last], step, steps
        ):
            step += 1
        if step == steps:
            return last
    return first + 1


@kernel
def _tokens(c: Curve) -> int:
    tokens, knot = c.count - _is_still(c), _next_anchor(c, ZERO)
    while knot < c.count - 1:
        tokens, knot = tokens + 1, _next_anchor(c, knot)
    return tokens
