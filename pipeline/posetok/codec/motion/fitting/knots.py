"""The search for one curve's knots: for each count, free knots first, and then their places."""

import math

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import ZERO, kernel
from posetok.codec.motion.constants import FIRST_BONE, GROUND, HEIGHT, NO_KNOT, RESUME, START
from posetok.codec.motion.fitting.curve import (
    END_WEIGHT,
    MISS,
    OWN_MISS,
    Tables,
    Work,
    nearest,
    neighbour,
    slope_at,
    trace,
)

# Free knots that miss the bound by more than this, as a share of its square, are not placed.
HOPELESS = 1.6
SWEEPS = 4


@kernel
def fit_curve(t: Tables, w: Work, row: NDArray[np.int32], keep: bool) -> bool:
    """Choose the knots after `w.knots[0]`, write their places to `row`, and decode them.

    With `keep`, the places that `row` holds stay if they meet the bound. Returns whether it is met.
    """
    miss = MISS * w.tolerance * w.tolerance
    best, best_count, count = math.inf, 0, 0
    start_x, start_y, start_z, start = w.knots[0, 0], w.knots[0, 1], w.knots[0, 2], w.places[0]
    if keep:
        w.count = 0
        while w.count < w.frames and row[w.count + 1] != NO_KNOT:
            w.count += 1
            _put(t, w, w.count, ZERO + row[w.count])
        w.penalty = miss
        if trace(w, ZERO, w.count) < miss:
            best, best_count = 0.0, _remember(w)
    while count <= w.most_knots and w.price * count < best:
        w.knots[0, 0], w.knots[0, 1], w.knots[0, 2], w.places[0] = start_x, start_y, start_z, start
        w.count = count
        score = _score(t, w, best, miss)
        if score < best:
            best, best_count = score, _remember(w)
        if count == w.most_knots:
            break
        count = min(count + 1 + count // 8, w.most_knots)

    w.count = best_count
    for knot in range(len(row)):
        row[knot] = w.best_places[knot] if knot <= best_count else NO_KNOT
    for knot in range(best_count + 1):
        for axis in range(3):
            w.knots[knot, axis] = w.best_knots[knot, axis]
    trace(w, ZERO, best_count)
    for axis in range(3):
        slope = slope_at(w, best_count, axis) * best_count / w.frames if best_count else 0.0
        w.next_slopes[w.curve, axis] = slope
    return best < miss * OWN_MISS


@kernel
def _remember(w: Work) -> int:
    for knot in range(w.count + 1):
        w.best_places[knot] = w.places[knot]
        for axis in range(3):
            w.best_knots[knot, axis] = w.knots[knot, axis]
    return w.count


@kernel
def _score(t: Tables, w: Work, to_beat: float, miss: float) -> float:
    """The cost and the price of `w.count` good knots."""
    # After a gap, the leap has brought the path to its start.
    is_free = w.kind == START or (w.kind == RESUME and w.curve != GROUND)
    first, count = 0 if is_free else 1, w.count
    if first <= count:
        _sample(w, first)
        w.penalty = 0.0
        if count < w.frames:
            trace(w, ZERO, count)
            _relax(w, first)
        cost = trace(w, ZERO, count)
        if count < w.most_knots and (w.worst > HOPELESS or cost + w.price * count >= to_beat):
            return math.inf
        if count < w.frames:
            _relax(w, first)
        _snap(t, w, first)
    w.penalty = miss
    cost = trace(w, ZERO, count)
    if w.curve >= FIRST_BONE:
        if first <= count and cost >= miss:
            cost = _descend(t, w, first, cost, miss)
    elif w.kind == START and count < w.most_knots:
        # The origin may lie anywhere, so make the first frame exact. The last resort cannot.
        for axis in range(3):
            if (axis == 1) == (w.curve == HEIGHT):
                for knot in range(count + 1):
                    w.knots[knot, axis] += w.target[0, axis] - w.path[0, axis]
        cost = trace(w, ZERO, count)
    for knot in range(first, count + 1):
        cost += w.price * t.tokens[w.places[knot]]
    return cost - w.price if is_free else cost


@kernel
def _sample(w: Work, first: int) -> None:
    """Put the knots on the target. Knot 0 lies a frame before the window."""
    for knot in range(first, w.count + 1):
        time = knot * w.frames / w.count - 1 if w.count else (w.frames - 1) / 2
        frame = min(max(int(time), 0), w.frames - 2)
        for axis in range(3):
            here = w.target[frame, axis]
            w.knots[knot, axis] = here + (time - frame) * (w.target[frame + 1, axis] - here)
        _confine(w, knot)


@kernel
def _relax(w: Work, first: int) -> None:
    """Move each knot by least squares on the errors in `path`, as if the curve were straight."""
    frames, count = w.frames, w.count
    for knot in range(first, count + 1):
        low = max((knot - 1) * frames // count, 0) if count else 0
        high = min((knot + 1) * frames // count, frames) if count else frames
        x = y = z = total = 0.0
        for frame in range(low, high):
            share = _share(w, knot, frame)
            weight = share * (END_WEIGHT if frame == frames - 1 else 1.0)
            x += weight * (w.target[frame, 0] - w.path[frame, 0])
            y += weight * (w.target[frame, 1] - w.path[frame, 1])
            z += weight * (w.target[frame, 2] - w.path[frame, 2])
            total += weight * share
        if total < 0.1:
            continue
        x, y, z = x / total, y / total, z / total
        w.knots[knot, 0] += x
        w.knots[knot, 1] += y
        w.knots[knot, 2] += z
        _confine(w, knot)
        for frame in range(low, high):
            share = _share(w, knot, frame)
            w.path[frame, 0] += share * x
            w.path[frame, 1] += share * y
            w.path[frame, 2] += share * z


@kernel
def _share(w: Work, knot: int, frame: int) -> float:
    return max(1 - abs((frame + 1) * w.count / w.frames - knot), 0.0)


@kernel
def _confine(w: Work, knot: int) -> None:
    """Back onto the line of heights, or a bone's sphere."""
    x, y, z = w.knots[knot, 0], w.knots[knot, 1], w.knots[knot, 2]
    if w.curve == HEIGHT:
        w.knots[knot, 0] = 0.0
    elif w.curve >= FIRST_BONE:
        stretch = w.length / max(math.sqrt(x * x + y * y + z * z), 1e-9)
        w.knots[knot, 0], w.knots[knot, 1], w.knots[knot, 2] = x * stretch, y * stretch, z * stretch


@kernel
def _snap(t: Tables, w: Work, first: int) -> None:
    for knot in range(max(first, 1) if w.curve == GROUND else first, w.count + 1):
        x, y, z = w.knots[knot, 0], w.knots[knot, 1], w.knots[knot, 2]
        if w.curve == GROUND:
            x, z = x - w.knots[knot - 1, 0], z - w.knots[knot - 1, 2]
        _put(t, w, knot, nearest(t, w.curve, x, y, z))


@kernel
def _put(t: Tables, w: Work, knot: int, place: int) -> None:
    w.places[knot] = place
    for axis in range(3):
        last = w.knots[knot - 1, axis] if w.curve == GROUND else 0.0
        w.knots[knot, axis] = last + t.places[place, axis]


@kernel
def _descend(t: Tables, w: Work, first: int, cost: float, miss: float) -> float:
    """Move knots to nearby places until the bound is met. Each bends two segments either way."""
    for _ in range(SWEEPS):
        moved = False
        for knot in range(w.count, first - 1, -1):
            low, high = max(knot - 2, 0), min(knot + 2, w.count)
            centre = best = w.places[knot]
            before = cost if high - low == w.count else trace(w, low, high)
            lowest = before
            for which in range(6):
                place = neighbour(t, w.curve, centre, which)
                _put(t, w, knot, place)
                trial = trace(w, low, high)
                if trial + w.price * t.tokens[place] < lowest + w.price * t.tokens[best]:
                    best, lowest, moved = place, trial, True
            _put(t, w, knot, best)
            cost = lowest if high - low == w.count else cost + lowest - before
        if not moved or cost < miss:
            break
    return trace(w, ZERO, w.count)
