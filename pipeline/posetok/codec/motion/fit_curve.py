"""The search for one curve's knots: for each count, free knots first, and then their places."""

import math
from typing import Any

from posetok.codec.jit import ZERO, inlined, kernel
from posetok.codec.motion import constants as c
from posetok.codec.motion import vectors as v
from posetok.codec.motion.job import LANES, Curve, Goal, Job
from posetok.codec.motion.vectors import Lanes, Vector, least, most, read, read_vector, sqrt, where

OWN_MISS = 1e4  # a frame beyond its own bound costs more than all of the goal's other misses
HOPELESS = 1.6  # free knots that miss by more than this share of the squared bound are not placed
SWEEPS = 4
PROMISING = 1.7  # placed knots are not moved if they cost this many times too much
SNAP_SQUARE = 42.0  # in squared mm: about what the lattice adds to a frame's error
FARTHEST_HEIGHT = c.MAX_LIFT * c.HEIGHTS_A_LIFT  # from one knot to the next


@inlined
def blocks(goal: Goal) -> range:
    return range(0, goal.extent, LANES)


@inlined
def is_real(goal: Goal, at: int) -> Lanes:
    return read(goal.times, at) < goal.frames + 1


@kernel
def begin(job: Job, number: int) -> Goal:
    """The goal, set up for a curve. One that had no value may start anywhere."""
    goal, curve, kind = job.goal, job.curves[number], job.window.kind
    goal.curve, goal.shape, goal.places[0] = number, curve.shape, max(curve.last, 0)
    goal.kind = c.RESUME if curve.last < 0 and kind <= c.KEY else kind
    # After a gap, the leap has brought the ground's curve to its start.
    goal.first = goal.kind <= c.KEY or (goal.kind == c.RESUME and number == c.GROUND)
    goal.radius, goal.ball_count, goal.bone_end, goal.is_planted, goal.slip = 0.0, 0, -1, False, 0.0
    v.store(goal.slope, v.of(curve.last_slope))
    return goal


@inlined
def aim_at(goal: Goal, at: int, target: Vector, weight: Lanes, limit: Lanes) -> None:
    """Frames in which the target or the weight is NaN count for nothing."""
    weight = most(weight + 0 * target[0], 0.0)
    v.write(goal.target, at, v.choose(weight > 0, target, (0.0, 0.0, 0.0)))
    v.write(goal.weights, at, (weight,))
    v.write(goal.limits, at, (limit,))


@kernel
def fit_curve(job: Job) -> bool:
    """Choose the goal's knots, and leave their path in it. Returns whether the bound is met."""
    goal, curve = job.goal, job.curves[job.goal.curve]
    _fill_unknown(goal)
    best, count, start = math.inf, 0, goal.places[0]
    if goal.keeps:
        goal.is_placed = True
        _set_count(goal, curve.count)
        for knot in range(curve.count + 1):
            _put(job, knot, start if knot < goal.first else curve.places[knot])
        if _trace(goal, job.joints, ZERO, goal.count, goal.miss) < goal.miss:
            best = 0.0
            _copy(goal, curve)
    rounding = min(0.45 * curve.price, SNAP_SQUARE * goal.frames)  # what placing knots will cost
    while curve.price * count + rounding + goal.slip < best:
        _put(job, ZERO, start)
        _set_count(goal, count)
        score = _score(job, best - curve.price * count - rounding / 2 - goal.slip)
        if score < best or count == 0:
            best = min(best, score)
            _copy(goal, curve)
        if count == goal.most_knots:
            break
        count = min(count + 1 + count // (16 if goal.polishes else 8), goal.most_knots)
    _copy(curve, goal)
    _set_count(goal, curve.count)
    for at in blocks(goal):
        point = _draw(goal, at)
        if goal.count and goal.extent > goal.frames:  # a curve that moves will go on following
            v.write(goal.path, at, v.choose(is_real(goal, at), point, read_vector(goal.target, at)))
    v.store(curve.slope, v.scaled(_slopes(goal, goal.count), goal.rate))
    return best < goal.miss * OWN_MISS


@inlined
def _set_count(goal: Goal, count: int) -> None:
    goal.count, goal.rate, goal.span = count, count / goal.frames, goal.frames / max(count, 1)


@inlined
def _copy(source: Goal | Curve, copy: Goal | Curve) -> None:
    copy.count = source.count
    for knot in range(source.count + 1):
        copy.places[knot] = source.places[knot]
        v.store(copy.knots[knot], v.of(source.knots[knot]))


@inlined
def _fill_unknown(goal: Goal) -> None:
    """Frames that count for nothing get a target on the line between their neighbours."""
    before = -1
    for after in range(goal.frames + 1):
        if after < goal.frames and goal.weights[after] == 0:
            continue
        for frame in range(before + 1, after):
            low, high = before if before >= 0 else after, after if after < goal.frames else before
            start, end = v.of(goal.target[:, low]), v.of(goal.target[:, high])
            between = v.plus(start, v.minus(end, start), (frame - before) / (after - before))
            v.store(goal.target[:, frame], between if high >= 0 else (0.0, 0.0, goal.radius))
        before = after


@inlined
def limited(slope: float, secant: float) -> Any:
    """The nearest slope with which a segment does not overshoot."""
    return least(most(slope, least(3 * secant, 0.0)), most(3 * secant, 0.0))


@inlined
def _inner_slope(before: float, after: float) -> Any:
    return 2 * most(before * after, 0.0) / (before + after + 1e-30)


@inlined
def _rise(goal: Goal, knot: int) -> Vector:
    return v.minus(v.of(goal.knots[knot + 1]), v.of(goal.knots[knot]))


@inlined
def _slopes(goal: Goal, knot: int) -> Vector:
    """In mm per segment."""
    count = goal.count
    if count == 0:
        return 0.0, 0.0, 0.0
    near = _rise(goal, max(knot - 1, 0))
    if 0 < knot < count:
        x, y, z = _rise(goal, knot)
        return _inner_slope(near[0], x), _inner_slope(near[1], y), _inner_slope(near[2], z)
    if knot == 0 and goal.kind == c.PLAIN:
        x, y, z = v.scaled(v.of(goal.slope), goal.span)
    else:
        far = _rise(goal, max(count - 2, 0) if knot else min(count - 1, 1))
        x, y, z = v.plus(near, v.minus(near, far), 0.5)
    return limited(x, near[0]), limited(y, near[1]), limited(z, near[2])


@inlined
def _after(goal: Goal, at: int, knot: int) -> Lanes:
    """How many segments after a knot these frames lie."""
    times = least(read(goal.times, at), goal.frames)
    return (times * goal.count - knot * goal.frames) * (1 / goal.frames)


@inlined
def _draw(goal: Goal, at: int) -> Vector:
    """Decode some frames into the goal's path. Each knot adds its share of a Hermite curve."""
    point, last = (0.0, 0.0, 0.0), min(int((at + LANES) * goal.rate) + 1, goal.count)
    for knot in range(min(int(at * goal.rate), last), last + 1):
        after = _after(goal, at, knot)
        near = most(1 - v.size(after), 0.0)
        point = v.plus(point, v.of(goal.knots[knot]), near * near * (3 - 2 * near))
        point = v.plus(point, _slopes(goal, knot), near * near * after)
    if goal.radius:
        norm = sqrt(v.square(point))
        vanishes = norm < min(1.0, goal.radius / 50)  # between opposite knots
        point = v.choose(vanishes, (0.0, 0.0, goal.radius), v.scaled(point, goal.radius / norm))
    v.write(goal.path, at, point)
    return point


@inlined
def _emphasis(goal: Goal, at: int) -> Lanes:
    """The last knot also starts the next window, for longer if knots are few."""
    later, reach = read(goal.times, at) - goal.frames, goal.span * (1 + (goal.count == 0))
    tuning, beyond = goal.tuning, 0.0
    if goal.extent > goal.frames:
        stride = goal.times[goal.frames] - goal.frames
        beyond = stride * most(1 - later / (tuning.foresight * reach), 0.0)
    last = tuning.end_weight + tuning.end_share * reach
    return where(later < 0, 1.0, where(later > 0, beyond, last))


@inlined
def _blocks_between(goal: Goal, first: int, last: int) -> range:
    """From the frame before one knot, to another."""
    stop = goal.extent if last == goal.count else int(last * goal.span) + 1
    return range(max(int(first * goal.span) - 1, 0) & -LANES, stop, LANES)


@kernel
def finger_error(goal: Goal, at: int, shape: Vector) -> Lanes:
    """The squared distance of the worse of a finger's two outer joints, times its limit."""
    bend_sin, bend_cos = v.sin_cos(shape[0] * (c.BEND_STEP / c.FINGER_MM))
    spread_sin, spread_cos = v.sin_cos(shape[1] * (c.SPREAD_STEP / c.FINGER_MM))
    curl_sin, curl_cos = v.sin_cos(shape[2] * (c.CURL_STEP / c.FINGER_MM))
    x, y, z, worst = goal.finger[0, 0], 0.0, 0.0, 0.0
    for joint in range(2):
        along, aside = x * spread_cos - z * spread_sin, x * spread_sin + z * spread_cos
        place = along * bend_cos - y * bend_sin, along * bend_sin + y * bend_cos, aside
        ball = v.read_turn(goal.balls[joint], at)
        worst = most(v.square(v.minus(place, ball[:3])) * ball[3], worst)
        x += goal.finger[1, 0] * curl_cos - goal.finger[1, 1] * curl_sin
        y += goal.finger[1, 0] * curl_sin + goal.finger[1, 1] * curl_cos
        z += goal.finger[1, 2]
    return worst


@kernel
def _trace(goal: Goal, joints: Any, first: int, last: int, enough: float) -> float:
    """Draw the frames between two knots. Returns their cost, or inf once that is over `enough`."""
    spent, worst, frames = 0.0, 0.0, _blocks_between(goal, first, last)
    last_x = last_z = math.nan if frames.start else 0.0
    for at in frames:
        point, weight = _draw(goal, at), read(goal.weights, at)
        error = v.minus(point, read_vector(goal.target, at))
        cost, own, share = v.square(error) * weight, v.square(error) * read(goal.limits, at), 0.0
        if goal.shape != c.GRID:
            for number in range(goal.ball_count):  # the last is about the joint's own place
                ball = v.read_turn(goal.balls[number], at)
                error = v.minus(point, ball[:3])
                own = most(v.square(error) * ball[3], own)
        elif v.is_any(own > 1):  # a finger's limit tells where it cannot miss
            own = where(own > 1, finger_error(goal, at, point), own)
        child = joints[goal.bone_end].child if goal.bone_end >= 0 else -1
        while child >= 0:
            below, end = joints[child], joints[goal.bone_end]
            if below.length and not (below.is_shaped or below.slide_count):
                bone = v.minus(read_vector(below.given, at), read_vector(end.given, at))
                along = v.dot(error, bone) * (1 / below.length)
                along = most(along * along, 0.0)
                cost += goal.tuning.child_weight * along
                share = most(along * goal.child_limit, share)
            child = below.sibling
        is_bound = (weight > 0) & is_real(goal, at)
        own, share = where(is_bound, own, 0.0), where(is_bound, share, 0.0)
        cost *= _emphasis(goal, at)
        worst = most(most(own, share), worst)
        if goal.is_placed:
            misses = where(share > 1, least(share, 10.0), 0.0) + where(own > 1, OWN_MISS * own, 0.0)
            cost += goal.miss * misses
        if goal.is_placed and goal.is_planted:
            x, price, z = read_vector(goal.strides, at)
            x = x + error[0] - v.delayed(last_x, error[0])
            z = z + error[2] - v.delayed(last_z, error[2])
            cost += most(price * sqrt(x * x + z * z), 0.0)
            last_x, _, last_z = error
        spent += v.total(cost)
        if at == 0 and goal.kind <= c.KEY:  # a sudden change of speed at the seam
            step = v.minus(v.of(goal.path[:, 0]), v.of(goal.knots[0]))
            spent += v.square(v.minus(step, v.of(goal.slope)))
        if spent > enough:
            return math.inf
    goal.is_hopeless = v.is_any(worst > HOPELESS)
    return spent


@kernel
def _score(job: Job, enough: float) -> float:
    """The cost and the price of as many good knots as the goal's count says."""
    goal, first, count = job.goal, job.goal.first, job.goal.count
    if count == goal.most_knots:
        enough = math.inf
    if first <= count:
        _sample(goal)
        goal.is_placed = False
        if goal.polishes and count < goal.frames:
            _trace(goal, job.joints, ZERO, count, math.inf)
            _relax(goal)
        cost = _trace(goal, job.joints, ZERO, count, enough)
        if count < goal.most_knots and (cost == math.inf or goal.is_hopeless):
            return math.inf
        if count < goal.frames:
            _relax(goal)
        _snap(job)
    goal.is_placed, price = True, job.curves[goal.curve].price
    beyond = math.inf if first <= count else goal.miss * OWN_MISS
    cost = _trace(goal, job.joints, ZERO, count, beyond)
    if goal.curve >= c.PATH_CURVES:
        is_near = cost < PROMISING * (enough + goal.slip)
        is_promising = is_near and (goal.polishes or goal.is_planted)
        if first <= count and (cost >= goal.miss or is_promising):
            cost = _descend(job, cost)
    elif goal.kind == c.START and count < goal.most_knots:
        # The origin may lie anywhere, so make the first frame exact. The last resort cannot.
        for axis in range(3):
            if (axis == 1) == (goal.curve == c.HEIGHT):
                for knot in range(count + 1):
                    goal.knots[knot, axis] += goal.target[axis, 0] - goal.path[axis, 0]
        cost = _trace(goal, job.joints, ZERO, count, math.inf)
    for knot in range(first, count + 1):
        cost += price * (goal.shape != c.LADDER and _is_rare(job, goal.places[knot]))
    return cost + price * count


@inlined
def _is_rare(job: Job, place: int) -> bool:
    return bool(job.places[place].ids[1] != c.NO_TOKEN)


@inlined
def _sample(goal: Goal) -> None:
    """Put the knots on the target."""
    frames, count = goal.frames, goal.count
    for knot in range(goal.first, count + 1):
        time = knot * goal.span - 1 if count else (frames - 1) / 2
        frame = min(max(int(time), 0), frames - 2)
        here, then = v.of(goal.target[:, frame]), v.of(goal.target[:, frame + 1])
        _move(goal, knot, v.plus(here, v.minus(then, here), time - frame))


@kernel
def _relax(goal: Goal) -> None:
    """Move each knot by least squares on the path's errors, as if the curve were straight."""
    for knot in range(goal.first, goal.count + 1):
        frames = _blocks_between(goal, knot - 1, min(knot + 1, goal.count))
        pull, stiffness = (0.0, 0.0, 0.0), 0.0
        for at in frames:
            share = most(1 - v.size(_after(goal, at, knot)), 0.0)
            weight = share * _emphasis(goal, at) * read(goal.weights, at)
            miss = v.minus(read_vector(goal.target, at), read_vector(goal.path, at))
            pull, stiffness = v.plus(pull, miss, weight), stiffness + weight * share
        if v.total(stiffness) < 0.1:
            continue
        pulled = v.total(pull[0]), v.total(pull[1]), v.total(pull[2])
        move = v.scaled(pulled, 1 / v.total(stiffness))
        _move(goal, knot, v.plus(v.of(goal.knots[knot]), move, 1.0))
        for at in frames if knot < goal.count else range(0):
            share = most(1 - v.size(_after(goal, at, knot)), 0.0)
            v.write(goal.path, at, v.plus(read_vector(goal.path, at), move, share))


@inlined
def _move(goal: Goal, knot: int, value: Vector) -> None:
    """To the nearest point on the line of heights, a sphere or a circle."""
    if goal.shape == c.LADDER:
        value = 0.0, value[1], 0.0
    elif goal.radius:
        value = v.scaled(value, goal.radius / most(sqrt(v.square(value)), 1e-9))
    v.store(goal.knots[knot], value)


@inlined
def _snap(job: Job) -> None:
    goal = job.goal
    for knot in range(1 if goal.shape == c.PLANE else goal.first, goal.count + 1):
        value = v.of(goal.knots[knot]) if goal.shape != c.PLANE else _rise(goal, knot - 1)
        if goal.shape == c.LADDER:  # any height will do that one move of the floor can reach
            lowest = goal.places[max(knot - 1, 0)] - FARTHEST_HEIGHT
            above = value[1] / c.HEIGHT_MM + c.HEIGHTS_BELOW_FLOOR - lowest
            _put(job, knot, lowest + _steps(above, 2 * FARTHEST_HEIGHT + 1))
        else:
            _put(job, knot, nearest(job, job.curves[goal.curve], value))


@inlined
def _put(job: Job, knot: int, place: int) -> None:
    goal = job.goal
    goal.places[knot] = place
    if goal.shape == c.LADDER:
        value = 0.0, c.HEIGHT_MM * (place - c.HEIGHTS_BELOW_FLOOR), 0.0
    elif goal.shape == c.PLANE and knot:
        value = v.plus(v.of(goal.knots[knot - 1]), v.of(job.places[place].value), 1.0)
    else:
        value = v.of(job.places[place].value)
    v.store(goal.knots[knot], value)


@kernel
def _descend(job: Job, cost: float) -> float:
    """Move knots to nearby places while that is worth it. Each bends two segments either way."""
    goal, curve, count = job.goal, job.curves[job.goal.curve], job.goal.count
    for sweep in range(SWEEPS):
        moved = False
        for knot in range(count, goal.first - 1, -1):
            low, high = max(knot - 2, 0), min(knot + 2, count)
            centre = best = goal.places[knot]
            is_whole = high - low == count
            lowest = before = cost if is_whole else _trace(goal, job.joints, low, high, math.inf)
            for which in range(2 if goal.shape in (c.LINE, c.CIRCLE) else 6):
                place = _neighbour(job, curve, centre, which)
                _put(job, knot, place)
                enough = lowest + curve.price * (_is_rare(job, best) - _is_rare(job, place))
                trial = _trace(goal, job.joints, low, high, enough)
                if trial < enough:
                    best, lowest, moved = place, trial, True
            _put(job, knot, best)
            cost = lowest if is_whole else cost + lowest - before
        if not moved or (cost < goal.miss and not goal.polishes and sweep >= goal.is_planted):
            break
    return cost if count <= 2 else _trace(goal, job.joints, ZERO, count, math.inf)


@inlined
def _steps(steps: float, count: int) -> int:
    """The nearest whole number from 0 to `count` - 1."""
    return int(least(most(steps, 0.0), count - 1.0) + 0.5)


@inlined
def nearest(job: Job, curve: Curve, value: Vector) -> int:
    """The place that lies nearest to a value, or to a direction."""
    (x, y, z), starts = value, job.ring_starts[curve.first_ring :]
    if curve.shape == c.LINE:
        steps = (x - job.places[starts[0]].value[0]) / curve.step
        return int(starts[0] + _steps(steps, curve.rings))
    if curve.shape == c.GRID:
        bend = _steps(x / c.FINGER_MM - c.LEAST_BEND, ZERO + c.BENDS)
        spread = _steps(y / c.FINGER_MM - c.LEAST_SPREAD, ZERO + c.SPREADS)
        curl = _steps(z / c.FINGER_MM - c.LEAST_CURL, ZERO + c.CURLS)
        return int(starts[bend] + spread * c.CURLS + curl)
    a, b = v.dot(value, v.of(curve.axes[0])), v.dot(value, v.of(curve.axes[1]))
    outward, share = sqrt(a * a + b * b), v.angle_of(b, a) * (0.5 / math.pi) + 0.5
    if curve.shape == c.SPHERE:
        outward = v.angle_of(outward, v.dot(value, v.of(curve.axes[2])))
    best, lowest = starts[0], math.inf
    inner = _steps(outward / curve.step - 0.5, max(curve.rings - 1, 1))
    for ring in range(inner, min(inner + 2, curve.rings)):  # a circle has only one
        size = starts[ring + 1] - starts[ring]
        place = starts[ring] + _steps(share * size - 0.5, size)
        distance = v.square(v.minus(v.of(job.places[place].value), value))
        best, lowest = place if distance < lowest else best, least(distance, lowest)
    return int(best)


@inlined
def _neighbour(job: Job, curve: Curve, place: int, which: int) -> int:
    """One of the six places around a place: two on its own ring, and two on each ring beside."""
    starts, sign = job.ring_starts[curve.first_ring :], 2 * (which % 2) - 1
    if curve.shape in (c.LINE, c.GRID):
        moved = place + sign * (1 if which < 2 else c.CURLS if which < 4 else c.CURLS * c.SPREADS)
        return moved if starts[0] <= moved < starts[curve.rings] else place
    ring = job.places[place].ring
    start, size = starts[ring], starts[ring + 1] - starts[ring]
    if which < 2:
        return int(start + (place - start + sign) % size)
    ring += 1 if which < 4 else -1
    if not 0 <= ring < curve.rings:
        return place
    other = starts[ring + 1] - starts[ring]
    before = int((place - start + 0.5) / size * other + 0.5) - 1
    return int(starts[ring] + (before + which % 2) % other)
