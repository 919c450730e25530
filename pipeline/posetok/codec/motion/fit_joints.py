"""One window of the joints, each fitted against its decoded parent, so that no error builds up.

Everything is in the frame of the heading, from the root. NaN stands for what is not known.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import ZERO, inlined, kernel
from posetok.codec.motion import constants as c
from posetok.codec.motion.constants import NO_CURVE, NO_JOINT
from posetok.codec.motion.fit_curve import (
    Bench,
    Floats,
    Goal,
    Vector,
    angle_of,
    finger_error,
    fit_curve,
    near_sin_cos,
    put,
    slope_at,
)
from posetok.codec.motion.layout import Ints, Lattice, Mask

Turn = tuple[float, float, float, float]  # a quaternion, xyzw

RETRIES = 5  # each with more room
TIGHTER = 0.75  # a retry's bound for the joints above one that missed
SWING_SHARE = 0.8  # of the bound on a rotation; the twist has the rest
HINGE_SHARE = 0.49  # of that bound, for a hinge's own angle
TURN_WEIGHT = 0.85  # of a rotation's error, against a place's
FINGER_WEIGHT = 1.5
FINGER_SLACK_MM = 5.0  # beyond the nearest shape, for a finger that has no shape within the bound


class Skeleton(NamedTuple):
    """A `Layout` and its bounds, by joint."""

    parents: Ints
    offsets: Floats
    lengths: Floats
    axes: Floats
    bounds: Floats
    most_radians: float
    child_limit: float
    leads: Ints
    carried: Mask
    bones: Ints  # this and the next five are curves
    aims: Ints
    angles: Ints
    slides: Ints
    fingers: Ints
    is_hinge: Mask
    slide_counts: Ints
    is_wrist: Mask
    is_shaped: Mask  # a finger's joint
    child_starts: Ints
    children: Ints
    held_starts: Ints
    held: Ints
    held_shares: Floats  # of a held joint's bound; the hinges on the way need the rest


class Pose(NamedTuple):
    """A window's joints, as (J, W, ...)."""

    given: Floats
    decoded: Floats
    given_turns: Floats
    turns: Floats
    root_errors: Floats  # (W, 3); zero where only the pose about the root is bounded
    shares: Floats  # (J,) of each bound, that the search allows itself


class Knots(NamedTuple):
    """A window's curves, and what the last one left."""

    places: NDArray[np.int32]  # (curves, W + 1)
    counts: NDArray[np.int32]  # -1 while a curve has no value
    last_places: Ints  # likewise
    last_slopes: Floats  # per frame
    slopes: Floats
    kind: int
    keep: bool


class Job(NamedTuple):
    lattice: Lattice
    skeleton: Skeleton
    bench: Bench
    pose: Pose
    knots: Knots
    rotations: bool
    fingers: bool
    in_world: bool  # whether the bounds hold with the root's error too


@inlined
def _at(rows: Floats, row: int) -> Vector:
    return rows[row, 0], rows[row, 1], rows[row, 2]


@inlined
def _turn_at(rows: Floats, row: int) -> Turn:
    return rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3]


@inlined
def _set(rows: Floats, row: int, values: tuple[float, ...]) -> None:
    for part in range(len(values)):
        rows[row, part] = values[part]


@inlined
def _plus(a: Vector, b: Vector, times: float) -> Vector:
    return a[0] + times * b[0], a[1] + times * b[1], a[2] + times * b[2]


@inlined
def _times(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@kernel
def multiply(a: Turn, b: Turn) -> Turn:
    x, y, z = _plus(_plus(_cross(a[:3], b[:3]), a[:3], b[3]), b[:3], a[3])
    return x, y, z, a[3] * b[3] - _dot(a[:3], b[:3])


@inlined
def _inverse(a: Turn) -> Turn:
    return -a[0], -a[1], -a[2], a[3]


@kernel
def _rotate(turn: Turn, vector: Vector) -> Vector:
    twice = _times(_cross(turn[:3], vector), 2.0)
    return _plus(_plus(vector, twice, turn[3]), _cross(turn[:3], twice), 1.0)


@kernel
def _unit_turn(axis: Vector, sin: float, cos: float) -> Turn:
    shrink = 1 / math.sqrt(_dot(axis, axis) * sin * sin + cos * cos)
    return axis[0] * sin * shrink, axis[1] * sin * shrink, axis[2] * sin * shrink, cos * shrink


@kernel
def about(axis: Vector, sin: float, cos: float) -> Turn:
    """The turn whose whole angle has this sine and cosine."""
    return _unit_turn(axis, sin, 1 + cos) if cos > 0 else _unit_turn(axis, 1 - cos, sin)


@kernel
def _swing(start: Vector, end: Vector) -> Turn:
    """As `swing_between`, from a unit vector."""
    end = _times(end, 1 / math.sqrt(_dot(end, end)))
    if 1 + _dot(start, end) >= 1e-12:
        return _unit_turn(_cross(start, end), 1.0, 1 + _dot(start, end))
    x, y, z = abs(start[0]), abs(start[1]), abs(start[2])
    least = 0 if x <= min(y, z) else 1 if y <= z else 2
    other = 1.0 * (least == 0), 1.0 * (least == 1), 1.0 * (least == 2)
    return _unit_turn(_cross(start, other), 1.0, 0.0)


@kernel
def begin(job: Job, curve: int) -> Goal:
    """The goal, set up for a curve. One that had no value may start anywhere."""
    goal, knots, lattice = job.bench.goal, job.knots, job.lattice
    goal.curve, goal.shape = curve, lattice.shapes[curve]
    goal.kind = c.RESUME if knots.last_places[curve] < 0 and knots.kind <= c.KEY else knots.kind
    goal.radius, goal.ball_count, goal.children = 0.0, 0, 0
    for axis in range(3):
        goal.slope[axis] = knots.last_slopes[curve, axis]
    job.bench.spline.places[0] = max(knots.last_places[curve], 0)
    return goal


@kernel
def finish(job: Job) -> bool:
    """Fit the goal, and note the knots. Returns whether its bounds are met."""
    goal, spline, knots = job.bench.goal, job.bench.spline, job.knots
    curve, row = goal.curve, knots.places[goal.curve]
    put(job.lattice, job.bench, ZERO, spline.places[0])
    is_met = fit_curve(
        job.lattice, job.bench, row, ZERO + knots.counts[curve] if knots.keep else -1
    )
    knots.counts[curve] = count = spline.count
    for knot in range(count + 1):
        row[knot] = spline.places[knot]
    for axis in range(3):
        slope = slope_at(goal, spline, count, axis) * count / goal.frames if count else 0.0
        knots.slopes[curve, axis] = slope
    return is_met


@kernel
def fit_joints(job: Job) -> None:
    skeleton, pose, goal = job.skeleton, job.pose, job.bench.goal
    joints, goal.child_limit = len(skeleton.parents), skeleton.child_limit
    for joint in range(joints):
        pose.shares[joint] = 1.0
    for _ in range(RETRIES):
        is_met = True
        for joint in range(joints):
            if skeleton.fingers[joint] != NO_CURVE and _is_awake(job, skeleton.fingers[joint]):
                _fit_finger(job, joint)
            if joint and not skeleton.is_shaped[joint]:
                is_met &= _place(job, joint)
            if _turns(job, joint):
                _turn(job, joint)
        if job.rotations or job.in_world:
            is_met = _check(job)
        if is_met or goal.most_knots < goal.frames:
            break
        goal.child_limit *= 2


@inlined
def _is_awake(job: Job, curve: int) -> bool:
    return 0 <= curve < len(job.knots.counts) and job.knots.counts[curve] >= 0


@inlined
def _turns(job: Job, joint: int) -> bool:
    is_hand = job.fingers and job.skeleton.is_wrist[joint]
    return (job.rotations or is_hand) and not job.skeleton.is_shaped[joint]


@inlined
def _bound(job: Job, joint: int) -> float:
    return job.skeleton.bounds[joint] * job.pose.shares[joint]


@kernel
def _world_bound(job: Job, joint: int, frame: int, bound: float) -> float:
    """A tighter bound cannot take from the root's own error."""
    root = math.sqrt(_dot(_at(job.pose.root_errors, frame), _at(job.pose.root_errors, frame)))
    return bound + root * (1 - min(bound / job.skeleton.bounds[joint], 1))


@inlined
def _error(pose: Pose, joint: int, frame: int) -> Vector:
    return _plus(_at(pose.decoded[joint], frame), _at(pose.given[joint], frame), -1.0)


@inlined
def _given_bone(pose: Pose, start: int, end: int, frame: int) -> Vector:
    return _plus(_at(pose.given[end], frame), _at(pose.given[start], frame), -1.0)


@inlined
def _ball(goal: Goal, frame: int, ball: int, centre: Vector, radius: float) -> None:
    is_known = not math.isnan(centre[0] + radius)
    x, y, z = centre if is_known else (0.0, 0.0, 0.0)
    _set(goal.balls[frame], ball, (x, y, z, 1 / (radius * radius) if is_known else 0.0))


@kernel
def _check(job: Job) -> bool:
    """Whether every bound is met. Otherwise the joints above a miss must leave more room."""
    skeleton, pose, is_met = job.skeleton, job.pose, True
    least_cos = near_sin_cos(skeleton.most_radians / 2)[1]
    for joint in range(len(skeleton.parents) - 1, -1, -1):
        parent, bound, misses = skeleton.parents[joint], skeleton.bounds[joint], False
        for frame in range(0 if skeleton.is_shaped[joint] else job.bench.goal.frames):
            error = _error(pose, joint, frame)
            shifted = _plus(error, _at(pose.root_errors, frame), 1.0)
            is_off = max(_dot(error, error), _dot(shifted, shifted)) > bound * bound
            if job.rotations:
                given = _turn_at(pose.given_turns[joint], frame)
                turn = multiply(_inverse(given), _turn_at(pose.turns[joint], frame))
                misses |= abs(turn[3]) < least_cos
            if is_off and job.rotations and skeleton.carried[joint]:
                # No search can help a joint that the input does not keep where its parent puts it.
                turn = _turn_at(pose.given_turns[parent], frame)
                carried = _rotate(turn, _at(skeleton.offsets, joint))
                apart = _plus(_given_bone(pose, parent, joint, frame), carried, -1.0)
                is_off = skeleton.slide_counts[joint] > 0 or _dot(apart, apart) < bound * bound / 2
            misses |= is_off
        is_blamed = pose.shares[joint] < 0  # the sign is a child's mark
        if misses or is_blamed:
            is_met, pose.shares[parent] = False, -abs(pose.shares[parent])
            is_tightened = is_blamed or (job.rotations and skeleton.carried[joint])
            pose.shares[joint] = abs(pose.shares[joint]) * (TIGHTER if is_tightened else 1.0)
    return is_met


@kernel
def _place(job: Job, joint: int) -> bool:
    """Put a joint at the end of its bone, which may be carried, and then slide it."""
    skeleton, pose, frames = job.skeleton, job.pose, job.bench.goal.frames
    parent, is_met = skeleton.parents[joint], True
    is_turned = _turns(job, parent)
    if is_turned and (skeleton.carried[joint] or skeleton.leads[parent] == joint):
        for frame in range(frames):
            bone = _rotate(_turn_at(pose.turns[parent], frame), _at(skeleton.offsets, joint))
            _set(pose.decoded[joint], frame, _plus(_at(pose.decoded[parent], frame), bone, 1.0))
    else:
        has_bone = _is_awake(job, skeleton.bones[joint])
        is_met = not has_bone or _fit_bone(job, joint, 0.0)
        for frame in range(frames):
            bone = _at(job.bench.spline.path, frame) if has_bone else (0.0, 0.0, 0.0)
            _set(pose.decoded[joint], frame, _plus(_at(pose.decoded[parent], frame), bone, 1.0))
    for curve in range(
        skeleton.slides[joint], skeleton.slides[joint] + skeleton.slide_counts[joint]
    ):
        if _is_awake(job, curve):
            _fit_slide(job, joint, curve)
    return is_met


@kernel
def _fit_bone(job: Job, joint: int, finest: float) -> bool:
    """A bone that leads its parent's rotation is given the `finest` angle that it can keep to."""
    skeleton, pose, axes = job.skeleton, job.pose, job.bench.child_axes
    goal, parent = begin(job, skeleton.bones[joint]), skeleton.parents[joint]
    goal.radius = length = skeleton.lengths[joint]
    bound = math.inf if skeleton.slide_counts[joint] else _bound(job, joint)
    if job.rotations and skeleton.held_starts[joint + 1] - skeleton.held_starts[joint] > 1:
        bound *= SWING_SHARE  # its error is also that of the joints which it carries
    goal.ball_count = 1 + job.in_world + (finest > 0) if finest or job.in_world else 0
    pull = TURN_WEIGHT * c.ARM_MM * c.ARM_MM / (length * length)
    for frame in range(goal.frames):
        target = _plus(_at(pose.given[joint], frame), _at(pose.decoded[parent], frame), -1.0)
        weight, goal.limits[frame] = 1.0, 0.0 if goal.ball_count else 1 / (bound * bound)
        if goal.ball_count:
            _ball(goal, frame, goal.ball_count - 1, target, bound)
        if job.in_world:
            root_error = _at(pose.root_errors, frame)
            wider = _world_bound(job, joint, frame, bound)
            _ball(goal, frame, goal.ball_count - 2, _plus(target, root_error, -1.0), wider)
            target = _plus(target, root_error, -0.5)
        if finest:
            true = _rotate(_turn_at(pose.given_turns[parent], frame), _at(skeleton.offsets, joint))
            radius = length * _cone(job, parent, frame, finest)
            _ball(goal, frame, ZERO, true, radius)
            aside = _plus(target, true, -_dot(target, true) / (length * length))
            share = min(1 / (1 + pull), 0.6 * radius / math.sqrt(_dot(aside, aside) + 1e-9))
            if not math.isnan(true[0]):
                target = true if math.isnan(aside[0]) else _plus(true, aside, share)
                weight += pull
        _set(goal.target, frame, target)
        goal.weights[frame] = 0.0 if math.isnan(target[0]) else weight
    for child in skeleton.children[skeleton.child_starts[joint] : skeleton.child_starts[joint + 1]]:
        if skeleton.lengths[child] and not skeleton.is_shaped[child]:
            for frame in range(goal.frames):
                axis = _times(_given_bone(pose, joint, child, frame), 1 / skeleton.lengths[child])
                is_free = math.isnan(axis[0]) or skeleton.slide_counts[child] > 0
                _set(axes[goal.children], frame, (0.0, 0.0, 0.0) if is_free else axis)
            goal.children += 1
    return finish(job)


@kernel
def _cone(job: Job, joint: int, frame: int, finest: float) -> float:
    """The radians by which a joint may point amiss."""
    skeleton, pose = job.skeleton, job.pose
    cone, error = SWING_SHARE * skeleton.most_radians, _error(pose, joint, frame)
    for at in range(skeleton.held_starts[joint], skeleton.held_starts[joint + 1]):
        held = skeleton.held[at]
        arm, bound = _given_bone(pose, joint, held, frame), _bound(job, held)
        if held != skeleton.leads[joint] and _dot(arm, arm) > 0:
            bound *= SWING_SHARE * skeleton.held_shares[at]
            cone = min(cone, math.sqrt(max(bound * bound - _dot(error, error), 0) / _dot(arm, arm)))
    return max(cone, finest * pose.shares[joint])


@kernel
def _turn(job: Job, joint: int) -> None:
    """A joint's rotation is its parent's, swung to where it points, and then turned about that."""
    skeleton, pose, lattice, path = job.skeleton, job.pose, job.lattice, job.bench.spline.path
    parent, lead, axis = skeleton.parents[joint], skeleton.leads[joint], _at(skeleton.axes, joint)
    frames, turns, bone = job.bench.goal.frames, pose.turns[joint], skeleton.bones[joint]
    for frame in range(frames):
        above = 0.0, 0.0, 0.0, 1.0
        if joint and job.rotations:
            above = _turn_at(pose.turns[parent], frame)
        elif _is_awake(job, bone):  # a hand on an arm whose twist is not known
            usual = _at(lattice.axes[bone], ZERO + 2)
            points = _plus(_at(pose.decoded[joint], frame), _at(pose.decoded[parent], frame), -1.0)
            above = multiply(_swing(usual, points), _swing(axis, usual))
        _set(turns, frame, above)
    if not _is_awake(job, skeleton.angles[joint]):
        return
    if not skeleton.is_hinge[joint]:
        curve = skeleton.aims[joint] if lead == NO_JOINT else skeleton.bones[lead]
        finest = 0.75 * lattice.ring_steps[curve]
        if lead == NO_JOINT:
            _fit_aim(job, joint, finest)
        else:
            _fit_bone(job, lead, finest)
        for frame in range(frames):
            above, points = _turn_at(turns, frame), _at(path, frame)
            points = points if lead == NO_JOINT else _rotate(_inverse(above), points)
            _set(turns, frame, multiply(above, _swing(axis, points)))
    _fit_angle(job, joint)
    for frame in range(frames):
        sin, cos = path[frame, 0] / c.ARM_MM, path[frame, 2] / c.ARM_MM
        if job.bench.goal.shape == c.LINE:
            sin, cos = near_sin_cos(sin - 2 * math.pi * round(sin / (2 * math.pi)))
        _set(turns, frame, multiply(_turn_at(turns, frame), about(axis, sin, cos)))


@kernel
def _fit_aim(job: Job, joint: int, finest: float) -> None:
    pose, goal = job.pose, begin(job, job.skeleton.aims[joint])
    goal.radius, axis = c.ARM_MM, _times(_at(job.skeleton.axes, joint), c.ARM_MM)
    for frame in range(goal.frames):
        above, given = _turn_at(pose.turns[joint], frame), _turn_at(pose.given_turns[joint], frame)
        _set(goal.target, frame, _rotate(multiply(_inverse(above), given), axis))
        cone = _cone(job, joint, frame, finest)
        goal.limits[frame] = 1 / (c.ARM_MM * cone) ** 2
        weight = TURN_WEIGHT * SWING_SHARE * job.skeleton.most_radians / cone
        goal.weights[frame] = 0.0 if math.isnan(given[0]) else weight
    finish(job)


@kernel
def _fit_angle(job: Job, joint: int) -> None:
    """Each bound leaves an arc of angles. The curve must keep to what they have in common."""
    skeleton, pose, lattice = job.skeleton, job.pose, job.lattice
    goal, axis = begin(job, skeleton.angles[joint]), _at(skeleton.axes, joint)
    goal.radius, goal.ball_count = c.ARM_MM if goal.shape == c.CIRCLE else 0.0, 1
    first = lattice.ring_starts[lattice.curve_rings[goal.curve]]
    last = lattice.ring_starts[lattice.curve_rings[goal.curve + 1]] - 1
    least, most = lattice.places[first, 0] / c.ARM_MM, lattice.places[last, 0] / c.ARM_MM
    finest, limit = 0.55 * lattice.ring_steps[goal.curve] / c.ARM_MM, skeleton.most_radians
    for frame in range(goal.frames):
        base, given = _turn_at(pose.turns[joint], frame), _turn_at(pose.given_turns[joint], frame)
        goal.weights[frame] = goal.limits[frame] = 0.0
        if math.isnan(given[0]):
            continue
        left = multiply(_inverse(base), given)
        along = _dot(left[:3], axis)
        angle = best = 2 * angle_of(along, left[3])
        swing = 4.05 * max(1 - along * along - left[3] * left[3], 0)
        high = math.sqrt(max(0.99 * limit * limit - swing, 0))
        low = -high
        if skeleton.is_hinge[joint]:
            above = _turn_at(pose.given_turns[skeleton.parents[joint]], frame)
            own = multiply(_inverse(above), given)
            angle = 2 * angle_of(_dot(own[:3], axis), own[3])
            ahead = _wrapped(best - angle)
            low = max(ahead + low, -HINGE_SHARE * limit)
            high = min(ahead + high, HINGE_SHARE * limit)
        sin, cos = near_sin_cos(_wrapped(angle))
        turn = multiply(base, about(axis, sin, cos))
        low, high, step, weight = _held_arc(job, joint, frame, turn, low, high)
        middle, half = (low + high) / 2, max((high - low) / 2, finest)
        step = min(max(step, middle - 0.6 * half), middle + 0.6 * half)
        if goal.shape == c.LINE:
            angle = (least + most) / 2 + _wrapped(angle - (least + most) / 2)
            middle = min(max(angle + middle, least), most) - angle
        _set(goal.target, frame, _angle_place(goal, angle + step))
        _ball(goal, frame, ZERO, _angle_place(goal, angle + middle), 0.995 * c.ARM_MM * half)
        goal.weights[frame] = weight
    finish(job)


@inlined
def _wrapped(angle: float) -> float:
    return angle - 2 * math.pi * round(angle / (2 * math.pi))


@kernel
def _angle_place(goal: Goal, angle: float) -> Vector:
    if goal.shape == c.LINE:
        return c.ARM_MM * angle, 0.0, 0.0
    sin, cos = near_sin_cos(_wrapped(angle))
    return c.ARM_MM * sin, 0.0, c.ARM_MM * cos


@kernel
def _held_arc(
    job: Job, joint: int, frame: int, turn: Turn, low: float, high: float
) -> tuple[float, float, float, float]:
    """Narrow an arc of further turns to those that keep the held joints within their bounds.

    Also returns the best further turn by least squares, and its weight.
    """
    skeleton, pose = job.skeleton, job.pose
    axis, error = _rotate(turn, _at(skeleton.axes, joint)), _error(pose, joint, frame)
    amiss = multiply(turn, _inverse(_turn_at(pose.given_turns[joint], frame)))
    first, stop = skeleton.held_starts[joint], skeleton.held_starts[joint + 1]
    pull, weight = 0.0, TURN_WEIGHT * c.ARM_MM * c.ARM_MM
    for at in range(stop - 1, first - 1, -1):  # the farthest have the first say
        held = skeleton.held[at]
        given = _given_bone(pose, joint, held, frame)
        arm = _rotate(amiss, given)
        tangent = _cross(axis, arm)
        if not _dot(tangent, tangent) > 1:
            continue
        off, radial = _plus(_plus(error, arm, 1.0), given, -1.0), _cross(tangent, axis)
        bound = 0.98 * _bound(job, held) * skeleton.held_shares[at]
        for _ in range(1 + job.in_world):
            pull -= _dot(off, tangent) / (stop - first) / (1 + job.in_world)
            # The squared error is a quadratic in the tangent of half the angle.
            square = _dot(off, off) - bound * bound
            a = square + 4 * (_dot(radial, radial) - _dot(off, radial))
            b = 2 * _dot(off, tangent)
            if a > 0 and b * b > a * square:
                root = math.sqrt(b * b - a * square)
                start, end = 2 * angle_of(-b - root, a), 2 * angle_of(-b + root, a)
                if start < high and end > low:
                    low, high = max(low, start), min(high, end)
            off = _plus(off, _at(pose.root_errors, frame), 1.0)
            bound = _world_bound(job, held, frame, bound)
        weight += _dot(tangent, tangent) / (stop - first)
    return low, high, pull / weight, weight / (c.ARM_MM * c.ARM_MM)


@kernel
def _fit_slide(job: Job, joint: int, curve: int) -> None:
    pose, goal, parent = job.pose, begin(job, curve), job.skeleton.parents[joint]
    bound = max(0.5 * _bound(job, joint), 0.55 * job.lattice.ring_steps[curve])
    first = job.lattice.ring_starts[job.lattice.curve_rings[curve]]
    last = job.lattice.ring_starts[job.lattice.curve_rings[curve + 1]] - 1
    for has_fitted in (False, True):
        for frame in range(goal.frames):
            axis = _at(job.lattice.axes[curve], ZERO)
            axis = (
                _rotate(_turn_at(pose.turns[parent], frame), axis) if _turns(job, parent) else axis
            )
            if has_fitted:
                moved = _plus(
                    _at(pose.decoded[joint], frame), axis, job.bench.spline.path[frame, 0]
                )
                _set(pose.decoded[joint], frame, moved)
                continue
            along = -_dot(
                _plus(_error(pose, joint, frame), _at(pose.root_errors, frame), 0.5), axis
            )
            goal.weights[frame] = 0.0 if math.isnan(along) else 1.0
            along = min(max(along, job.lattice.places[first, 0]), job.lattice.places[last, 0])
            _set(goal.target, frame, (along, 0.0, 0.0))
            goal.limits[frame] = 1 / (bound * bound)
        if not has_fitted:
            finish(job)


@kernel
def _fit_finger(job: Job, knuckle: int) -> None:
    """In the given hand's frame, along the axes of the finger's chart."""
    skeleton, pose, goal = job.skeleton, job.pose, begin(job, job.skeleton.fingers[knuckle])
    axes, wrist, joint = job.lattice.axes[goal.curve], skeleton.parents[knuckle], knuckle
    goal.ball_count = 2
    for bone in range(2):
        joint = skeleton.children[skeleton.child_starts[joint]]
        _set(goal.finger, bone, _along(axes, _at(skeleton.offsets, joint)))
        for frame in range(goal.frames):
            back = _inverse(_turn_at(pose.given_turns[wrist], frame))
            place = _rotate(back, _given_bone(pose, wrist, joint, frame))
            _ball(
                goal,
                frame,
                bone,
                _along(axes, _plus(place, _at(skeleton.offsets, knuckle), -1.0)),
                1.0,
            )
    length, rest = goal.finger[0, 0], _at(goal.finger, ZERO + 1)
    for frame in range(goal.frames):
        x, y, z = _at(goal.balls[frame], ZERO)
        bend, spread, curl = angle_of(y, x), angle_of(z, math.sqrt(x * x + y * y)), 0.0
        if goal.balls[frame, 1, 3]:
            (x, y, z), (sin, cos) = _at(goal.balls[frame], ZERO + 1), near_sin_cos(bend)
            x, y = x * cos + y * sin, y * cos - x * sin
            sin, cos = near_sin_cos(spread)
            x, z = x * cos + z * sin, z * cos - x * sin
            curl = _wrapped(angle_of(y, x - length) - angle_of(rest[1], rest[0]))
            spread += (z - rest[2]) * x / (length * length + x * x)  # the knuckle mends a sway
        bend = min(max(bend / c.BEND_STEP, c.LEAST_BEND), c.LEAST_BEND + c.BENDS - 1)
        spread = min(max(spread / c.SPREAD_STEP, c.LEAST_SPREAD), c.LEAST_SPREAD + c.SPREADS - 1)
        curl = min(max(curl / c.CURL_STEP, c.LEAST_CURL), c.LEAST_CURL + c.CURLS - 1)
        x, y, z = _times((bend, spread, curl), c.FINGER_MM)
        _set(goal.target, frame, (x, y, z))
        goal.weights[frame], goal.limits[frame] = FINGER_WEIGHT * goal.balls[frame, 0, 3], 0.0
        nearest, bound = math.sqrt(finger_error(goal, frame, x, y, z)), skeleton.bounds[joint]
        bound = bound if nearest < bound - 1 else nearest + FINGER_SLACK_MM
        for bone in range(2):
            goal.balls[frame, bone, 3] /= bound * bound
    finish(job)
    for frame in range(goal.frames):  # the caller makes the joints from the shape
        _set(pose.decoded[knuckle], frame, _at(job.bench.spline.path, frame))


@inlined
def _along(axes: Floats, vector: Vector) -> Vector:
    x, y = _dot(_at(axes, ZERO), vector), _dot(_at(axes, ZERO + 1), vector)
    return x, y, _dot(_at(axes, ZERO + 2), vector)
