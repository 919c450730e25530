"""The search for one curve's knots: for each count, free knots first, and then their places."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.jit import ZERO, Record, array_field, inlined, kernel
from posetok.codec.motion import constants as c
from posetok.codec.motion import vectors as v
from posetok.codec.motion.layout import Lattice
from posetok.codec.motion.vectors import Floats, Vector
from posetok.codec.pchip import end_slope, limited

# In squared tolerances, for each frame that leaves a child too little room: more than all else that
# a curve can cost. A frame that is itself beyond the bound costs more than all of those again.
MISS, OWN_MISS = 1e4, 1e4
# Free knots that miss the bound by more than this, as a share of its square, are not placed.
HOPELESS = 1.6
SWEEPS = 4
FARTHEST_HEIGHT = c.MAX_LIFT * c.HEIGHTS_A_LIFT  # from one knot to the next


class Goal(Record):
    """What a curve should do. A limit is 1 over the square of a bound, or 0 for no bound."""

    frames: int
    most_knots: int
    price: float  # of a token, in squared mm
    miss: float
    end_weight: float  # this and the next two are as in `Level`
    child_weight: float
    slip_price: float
    rounding: float  # what moving knots to places will cost, so that more must gain more than this
    polishes: bool  # whether nearby places are tried even where the bound is met
    most_radians: float  # by which a rotation may be off
    first_child_limit: float
    curve: int
    shape: int
    kind: int  # how it starts, as a window does
    radius: float
    slope: Floats = array_field("f8", 3)  # with which it arrived, per frame
    target: Floats = array_field("f8", MAX_WINDOW_FRAMES, 3)
    weights: Floats = array_field("f8", MAX_WINDOW_FRAMES)  # 0 where nothing is known
    limits: Floats = array_field("f8", MAX_WINDOW_FRAMES)
    # Bounds about other centres than the target: x, y, z and a limit. A finger's are its joints'.
    ball_count: int
    balls: Floats = array_field("f8", MAX_WINDOW_FRAMES, 3, 4)
    finger: Floats = array_field("f8", 2, 3)  # its two bones at rest
    # A child bone cannot mend the part of its parent's error that lies along it.
    children: int
    child_limit: float
    # A planted foot slides by its bone's move in a frame plus x and z, at the price in the middle.
    is_planted: bool
    slip: float  # the part of that cost which no knots can save
    drifts: Floats = array_field("f8", MAX_WINDOW_FRAMES, 3)


class Spline(Record):
    count: int
    penalty: float
    worst: float  # share of a bound, squared, if over 1
    knots: Floats = array_field("f8", MAX_WINDOW_FRAMES + 1, 3)  # the first is at frame -1
    places: NDArray[np.int64] = array_field("i8", MAX_WINDOW_FRAMES + 1)
    path: Floats = array_field("f8", MAX_WINDOW_FRAMES, 3)


class Bench(NamedTuple):
    goal: Goal
    spline: Spline  # the one that is being tried, and in the end the result
    best: Spline
    child_axes: Floats  # (children, W, 3)


@kernel
def finger_error(goal: Goal, frame: int, bend: float, spread: float, curl: float) -> float:
    """The squared distance of the worse of a finger's two outer joints, at this shape."""
    bend_sin, bend_cos = v.near_sin_cos(bend * (c.BEND_STEP / c.FINGER_MM))
    spread_sin, spread_cos = v.near_sin_cos(spread * (c.SPREAD_STEP / c.FINGER_MM))
    curl_sin, curl_cos = v.near_sin_cos(curl * (c.CURL_STEP / c.FINGER_MM))
    x, y, z, worst = goal.finger[0, 0], 0.0, 0.0, 0.0
    for joint in range(2):
        along, aside = x * spread_cos - z * spread_sin, x * spread_sin + z * spread_cos
        dx = along * bend_cos - y * bend_sin - goal.balls[frame, joint, 0]
        dy = along * bend_sin + y * bend_cos - goal.balls[frame, joint, 1]
        dz = aside - goal.balls[frame, joint, 2]
        worst = max(worst, (dx * dx + dy * dy + dz * dz) * goal.balls[frame, joint, 3])
        x += goal.finger[1, 0] * curl_cos - goal.finger[1, 1] * curl_sin
        y += goal.finger[1, 0] * curl_sin + goal.finger[1, 1] * curl_cos
        z += goal.finger[1, 2]
    return worst


@kernel
def fit_curve(lattice: Lattice, bench: Bench, row: NDArray[np.int32], kept: int) -> bool:
    """Choose the knots after the spline's first, and decode them. Returns whether the bound is met.

    `row` holds a first place and `kept` more, which stay if they meet it; with -1, none.
    """
    goal, spline = bench.goal, bench.spline
    _fill_unknown(goal)
    best, count, start = math.inf, 0, spline.places[0]
    if kept >= 0:
        spline.count, spline.penalty = kept, goal.miss
        for knot in range(0 if _is_free(goal) else 1, kept + 1):
            put(lattice, bench, knot, ZERO + row[knot])
        if _trace(bench, ZERO, kept, goal.miss) < goal.miss:
            best = 0.0
            _copy(spline, bench.best)
    while count <= goal.most_knots and goal.price * count + goal.rounding + goal.slip < best:
        put(lattice, bench, ZERO, start)
        spline.count = count
        score = _score(lattice, bench, best)
        if score < best or count == 0:
            best = min(best, score)
            _copy(spline, bench.best)
        if count == goal.most_knots:
            break
        count = min(count + 1 + count // (16 if goal.polishes else 8), goal.most_knots)
    _copy(bench.best, spline)
    _draw(goal, spline, ZERO, spline.count)
    return best < goal.miss * OWN_MISS


@inlined
def _is_free(goal: Goal) -> bool:
    """Whether it may start anywhere. After a gap, the leap has brought the path to its start."""
    return goal.kind == c.START or (goal.kind == c.RESUME and goal.shape != c.PLANE)


@inlined
def _copy(source: Spline, copy: Spline) -> None:
    copy.count = source.count
    for knot in range(source.count + 1):
        copy.places[knot] = source.places[knot]
        for axis in range(3):
            copy.knots[knot, axis] = source.knots[knot, axis]


@kernel
def _fill_unknown(goal: Goal) -> None:
    """Frames that count for nothing get a target on the line between their neighbours."""
    before = -1
    for after in range(goal.frames + 1):
        if after < goal.frames and goal.weights[after] == 0:
            continue
        for frame in range(before + 1, after):
            low = before if before >= 0 else after
            high = after if after < goal.frames else before
            share = (frame - before) / (after - before)
            for axis in range(3):
                if high < 0:
                    goal.target[frame, axis] = goal.radius if axis == 2 else 0.0
                else:
                    first = goal.target[low, axis]
                    goal.target[frame, axis] = first + share * (goal.target[high, axis] - first)
            goal.limits[frame] = 0.0
            for ball in range(goal.ball_count):
                for part in range(4):
                    goal.balls[frame, ball, part] = 0.0
        before = after


@inlined
def slope_at(goal: Goal, spline: Spline, knot: int, axis: int) -> float:
    """In mm per segment."""
    count, knots = spline.count, spline.knots
    if 0 < knot < count:
        before = knots[knot, axis] - knots[knot - 1, axis]
        after = knots[knot + 1, axis] - knots[knot, axis]
        return 2 * before * after / (before + after) if before * after > 0 else 0.0
    inward = 1 if knot == 0 else -1
    near = (knots[knot + inward, axis] - knots[knot, axis]) * inward
    if knot == 0 and goal.kind == c.PLAIN:
        return limited(goal.slope[axis] * goal.frames / count, near)
    if count == 1:
        return near
    far = (knots[knot + 2 * inward, axis] - knots[knot + inward, axis]) * inward
    return end_slope(1.0, 1.0, near, far)


@inlined
def _slopes_at(goal: Goal, spline: Spline, knot: int) -> Vector:
    x, y = slope_at(goal, spline, knot, ZERO), slope_at(goal, spline, knot, ZERO + 1)
    return x, y, slope_at(goal, spline, knot, ZERO + 2)


@kernel
def _draw(goal: Goal, spline: Spline, first: int, last: int) -> tuple[int, int]:
    """Decode the frames between two knots into the spline's path, and return their range."""
    frames, count, knots, radius = goal.frames, spline.count, spline.knots, goal.radius
    if count == 0:
        for frame in range(frames):
            v.store(spline.path, frame, v.at(knots, ZERO))
        return ZERO, frames
    sx, sy, sz = _slopes_at(goal, spline, first)
    frame = low = max(first * frames // count, 0) if first else 0
    rate, shortest = count / frames, min(1.0, radius / 50)
    for knot in range(max(first, 0), last):
        x, y, z = knots[knot, 0], knots[knot, 1], knots[knot, 2]
        dx, dy, dz = knots[knot + 1, 0] - x, knots[knot + 1, 1] - y, knots[knot + 1, 2] - z
        ex, ey, ez = _slopes_at(goal, spline, knot + 1)
        while (frame + 1) * count <= (knot + 1) * frames:
            u = (frame + 1) * rate - knot
            rise, start, end = u * u * (3 - 2 * u), u * (1 - u) * (1 - u), u * u * (u - 1)
            px = x + rise * dx + start * sx + end * ex
            py = y + rise * dy + start * sy + end * ey
            pz = z + rise * dz + start * sz + end * ez
            if radius:
                norm = math.sqrt(px * px + py * py + pz * pz)
                if norm < shortest:  # between opposite knots
                    px, py, pz, norm = 0.0, 0.0, 1.0, 1.0
                stretch = radius / norm
                px, py, pz = px * stretch, py * stretch, pz * stretch
            v.store(spline.path, np.uint64(frame), (px, py, pz))  # type: ignore[arg-type]
            frame += 1
        sx, sy, sz = ex, ey, ez
    return low, frame


@kernel
def _trace(bench: Bench, first: int, last: int, enough: float) -> float:
    """Draw the frames between two knots. Returns their cost, or inf once that is over `enough`."""
    goal, spline, axes = bench.goal, bench.spline, bench.child_axes
    (low, high), path, total, worst = _draw(goal, spline, first, last), spline.path, 0.0, 0.0
    if low == 0 and goal.kind <= c.KEY:  # a sudden change of speed at the seam
        for axis in range(3):
            jolt = path[0, axis] - spline.knots[0, axis] - goal.slope[axis]
            total += jolt * jolt
    for frame in range(np.uint32(low), np.uint32(high)):
        px, py, pz = v.at(path, frame)
        x, y, z = v.plus((px, py, pz), v.at(goal.target, frame), -1.0)
        square = x * x + y * y + z * z
        cost, own, share = square * goal.weights[frame], square * goal.limits[frame], 0.0
        if goal.shape == c.GRID:  # a finger's limit tells where it cannot miss
            own = finger_error(goal, ZERO + frame, px, py, pz) if own > 1 else own
        else:
            for ball in range(goal.ball_count):  # the last is about the joint's own place
                x, y, z = v.plus((px, py, pz), v.at(goal.balls[frame], ball), -1.0)
                own = max(own, (x * x + y * y + z * z) * goal.balls[frame, ball, 3])
        for child in range(goal.children):
            along = v.dot((x, y, z), v.at(axes[child], frame))
            cost += goal.child_weight * along * along
            share = max(share, along * along * goal.child_limit)
        total += cost * goal.end_weight if frame == goal.frames - 1 else cost
        if goal.is_planted and spline.penalty and goal.drifts[frame, 1]:
            x, z = px + goal.drifts[frame, 0], pz + goal.drifts[frame, 2]
            x, z = (x - path[frame - 1, 0], z - path[frame - 1, 2]) if frame else (x, z)
            total += goal.drifts[frame, 1] * math.sqrt(x * x + z * z)
        if max(own, share) > 1:
            worst = max(worst, own, share)
            total += spline.penalty * ((share > 1) * min(share, 10) + (own > 1) * OWN_MISS * own)
        if total > enough:
            return math.inf
    spline.worst = worst
    return total


@kernel
def _score(lattice: Lattice, bench: Bench, to_beat: float) -> float:
    """The cost and the price of as many good knots as the spline's count says."""
    goal, spline = bench.goal, bench.spline
    first, count = 0 if _is_free(goal) else 1, spline.count
    is_last = count == goal.most_knots
    enough = math.inf if is_last else to_beat - goal.price * count - goal.rounding / 2 - goal.slip
    if first <= count:
        _sample(goal, spline, first)
        spline.penalty = 0.0
        if count < goal.frames:
            _draw(goal, spline, ZERO, count)
            _relax(goal, spline, first)
        cost = _trace(bench, ZERO, count, enough)
        if not is_last and (cost == math.inf or spline.worst > HOPELESS):
            return math.inf
        if count < goal.frames:
            _relax(goal, spline, first)
        _snap(lattice, bench, first)
    spline.penalty = goal.miss
    cost = _trace(bench, ZERO, count, math.inf if count >= first else goal.miss * OWN_MISS)
    if goal.curve >= c.PATH_CURVES:
        if first <= count and (cost >= goal.miss or goal.polishes or goal.is_planted):
            cost = _descend(lattice, bench, first, cost)
    elif goal.kind == c.START and count < goal.most_knots:
        # The origin may lie anywhere, so make the first frame exact. The last resort cannot.
        for axis in range(3):
            if (axis == 1) == (goal.curve == c.HEIGHT):
                for knot in range(count + 1):
                    spline.knots[knot, axis] += goal.target[0, axis] - spline.path[0, axis]
        cost = _trace(bench, ZERO, count, math.inf)
    for knot in range(first, count + 1):
        cost += goal.price * (1 if goal.shape == c.LADDER else lattice.tokens[spline.places[knot]])
    return cost if first else cost - goal.price


@kernel
def _sample(goal: Goal, spline: Spline, first: int) -> None:
    """Put the knots on the target."""
    frames, count = goal.frames, spline.count
    for knot in range(first, count + 1):
        time = knot * frames / count - 1 if count else (frames - 1) / 2
        frame = min(max(int(time), 0), frames - 2)
        for axis in range(3):
            here = goal.target[frame, axis]
            spline.knots[knot, axis] = here + (time - frame) * (goal.target[frame + 1, axis] - here)
        _confine(goal, spline, knot)


@kernel
def _relax(goal: Goal, spline: Spline, first: int) -> None:
    """Move each knot by least squares on the path's errors, as if the curve were straight."""
    frames, count, path = goal.frames, spline.count, spline.path
    rate, span = count / frames, frames / max(count, 1) + 1e-9
    for knot in range(max(first, 0), count + 1):
        low, high = max(int((knot - 1) * span), 0), min(int((knot + 1) * span), frames)
        x = y = z = total = 0.0
        for frame in range(low, high):
            share = max(1 - abs((frame + 1) * rate - knot), 0.0)
            weight = share * (goal.end_weight if frame == frames - 1 else 1.0) * goal.weights[frame]
            x += weight * (goal.target[frame, 0] - path[frame, 0])
            y += weight * (goal.target[frame, 1] - path[frame, 1])
            z += weight * (goal.target[frame, 2] - path[frame, 2])
            total += weight * share
        if total < 0.1:
            continue
        x, y, z = x / total, y / total, z / total
        spline.knots[knot, 0] += x
        spline.knots[knot, 1] += y
        spline.knots[knot, 2] += z
        _confine(goal, spline, knot)
        for frame in range(max(int(knot * span), 0), high):  # those that the next knot reads
            share = max(1 - abs((frame + 1) * rate - knot), 0.0)
            path[frame, 0] += share * x
            path[frame, 1] += share * y
            path[frame, 2] += share * z


@inlined
def _confine(goal: Goal, spline: Spline, knot: int) -> None:
    """Back onto the line of heights, a sphere or a circle."""
    knots = spline.knots
    x, y, z = knots[knot, 0], knots[knot, 1], knots[knot, 2]
    if goal.shape == c.LADDER:
        knots[knot, 0] = 0.0
    elif goal.radius:
        stretch = goal.radius / max(math.sqrt(x * x + y * y + z * z), 1e-9)
        knots[knot, 0], knots[knot, 1], knots[knot, 2] = x * stretch, y * stretch, z * stretch


@kernel
def _snap(lattice: Lattice, bench: Bench, first: int) -> None:
    goal, spline, knots = bench.goal, bench.spline, bench.spline.knots
    for knot in range(max(first, 1) if goal.shape == c.PLANE else first, spline.count + 1):
        x, y, z = knots[knot, 0], knots[knot, 1], knots[knot, 2]
        if goal.shape == c.PLANE:
            x, z = x - knots[knot - 1, 0], z - knots[knot - 1, 2]
        if goal.shape == c.LADDER:  # any height will do that one move of the floor can reach
            last = spline.places[max(knot - 1, 0)] - FARTHEST_HEIGHT
            above = _steps(y / c.HEIGHT_MM + c.HEIGHTS_BELOW_FLOOR - last, 2 * FARTHEST_HEIGHT + 1)
            put(lattice, bench, knot, last + above)
        else:
            put(lattice, bench, knot, nearest(lattice, goal.curve, x, y, z))


@inlined
def put(lattice: Lattice, bench: Bench, knot: int, place: int) -> None:
    shape, knots = bench.goal.shape, bench.spline.knots
    bench.spline.places[knot] = place
    if shape == c.LADDER:
        knots[knot, 0] = knots[knot, 2] = 0.0
        knots[knot, 1] = c.HEIGHT_MM * (place - c.HEIGHTS_BELOW_FLOOR)
        return
    for axis in range(3):
        last = knots[knot - 1, axis] if shape == c.PLANE and knot else 0.0
        knots[knot, axis] = last + lattice.places[place, axis]


@kernel
def _descend(lattice: Lattice, bench: Bench, first: int, cost: float) -> float:
    """Move knots to nearby places while that is worth it. Each bends two segments either way."""
    goal, spline, count = bench.goal, bench.spline, bench.spline.count
    for sweep in range(SWEEPS):
        moved = False
        for knot in range(count, first - 1, -1):
            low, high = max(knot - 2, 0), min(knot + 2, count)
            centre = best = spline.places[knot]
            lowest = before = cost if high - low == count else _trace(bench, low, high, math.inf)
            for which in range(2 if goal.shape in (c.LINE, c.CIRCLE) else 6):
                place = _neighbour(lattice, goal.curve, centre, which)
                put(lattice, bench, knot, place)
                enough = lowest + goal.price * (lattice.tokens[best] - lattice.tokens[place])
                trial = _trace(bench, low, high, enough)
                if trial < enough:
                    best, lowest, moved = place, trial, True
            put(lattice, bench, knot, best)
            cost = lowest if high - low == count else cost + lowest - before
        if not moved or (cost < goal.miss and not goal.polishes and sweep >= goal.is_planted):
            break
    return cost if count <= 2 else _trace(bench, ZERO, count, math.inf)


@inlined
def _steps(steps: float, count: int) -> int:
    """The nearest whole number from 0 to `count` - 1."""
    return math.ceil(min(steps, count - 1) - 0.5) if steps > 0 else 0


@kernel
def nearest(lattice: Lattice, curve: int, x: float, y: float, z: float) -> int:
    """The place that lies nearest to a value, or to a direction."""
    shape, axes, places = lattice.shapes[curve], lattice.axes[curve], lattice.places
    first = lattice.curve_rings[curve]
    rings, start = lattice.curve_rings[curve + 1] - first, lattice.ring_starts[first]
    if shape == c.LINE:
        return start + _steps((x - places[start, 0]) / lattice.ring_steps[curve], rings)
    if shape == c.CIRCLE:
        size = lattice.ring_starts[first + 1] - start
        return start + _steps(v.angle_of(x, z) / (2 * math.pi) * size + size // 2, size)
    if shape == c.GRID:
        bend = _steps(x / c.FINGER_MM - c.LEAST_BEND, ZERO + c.BENDS)
        spread = _steps(y / c.FINGER_MM - c.LEAST_SPREAD, ZERO + c.SPREADS)
        curl = _steps(z / c.FINGER_MM - c.LEAST_CURL, ZERO + c.CURLS)
        return start + (bend * c.SPREADS + spread) * c.CURLS + curl
    a = x * axes[0, 0] + y * axes[0, 1] + z * axes[0, 2]
    b = x * axes[1, 0] + y * axes[1, 1] + z * axes[1, 2]
    outward = math.sqrt(a * a + b * b)
    if shape == c.SPHERE:
        outward = v.angle_of(outward, x * axes[2, 0] + y * axes[2, 1] + z * axes[2, 2])
    outward /= lattice.ring_steps[curve]
    inner = first + int(min(outward, rings - 2) if outward > 0 else 0)
    share = v.angle_of(b, a) / (2 * math.pi) + 0.5
    best, lowest = 0, math.inf
    for ring in range(inner, inner + 2):
        size = lattice.ring_starts[ring + 1] - lattice.ring_starts[ring]
        place = lattice.ring_starts[ring] + min(int(share * size) if share > 0 else 0, size - 1)
        px, py, pz = places[place, 0], places[place, 1], places[place, 2]
        distance = (px - x) * (px - x) + (py - y) * (py - y) + (pz - z) * (pz - z)
        if ring == inner or distance < lowest:
            best, lowest = place, distance
    return best


@inlined
def _neighbour(lattice: Lattice, curve: int, place: int, which: int) -> int:
    """One of the six places around a place: two on its own ring, and two on each ring beside."""
    starts, shape, sign = lattice.ring_starts, lattice.shapes[curve], 2 * (which % 2) - 1
    first, stop = lattice.curve_rings[curve], lattice.curve_rings[curve + 1]
    if shape in (c.LINE, c.GRID):
        moved = place + sign * (1 if which < 2 else c.CURLS if which < 4 else c.CURLS * c.SPREADS)
        return moved if starts[first] <= moved < starts[stop] else place
    ring = first + lattice.rings[place]
    start, size = starts[ring], starts[ring + 1] - starts[ring]
    if which < 2:
        return start + (place - start + sign) % size
    ring += 1 if which < 4 else -1
    if not first <= ring < stop:
        return place
    other = starts[ring + 1] - starts[ring]
    before = int((place - start + 0.5) / size * other + 0.5) - 1
    return starts[ring] + (before + which % 2) % other
