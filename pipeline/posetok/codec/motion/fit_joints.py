"""One window of the joints, each fitted against its decoded parent, so that no error builds up.

Everything is in the frame of the heading, from the root. NaN stands for what is not known.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import ZERO, inlined, kernel
from posetok.codec.motion import constants as c
from posetok.codec.motion import vectors as v
from posetok.codec.motion.constants import NO_CURVE, NO_JOINT
from posetok.codec.motion.fit_curve import Bench, Goal, finger_error, fit_curve, put, slope_at
from posetok.codec.motion.layout import Ints, Lattice, Skeleton
from posetok.codec.motion.vectors import Floats, Turn, Vector

RETRIES = 5  # each with more room
TIGHTER = 0.75  # a retry's bound for the joints above one that missed
SWING_SHARE = 0.8  # of the bound on a rotation; the twist has the rest
HINGE_SHARE = 0.49  # of that bound, for a hinge's own angle
TURN_WEIGHT = 0.85  # of a rotation's error, against a place's
HELD_WEIGHT = 0.4  # of the places of the joints that a rotation holds
HINGE_ROOM = 0.03  # of a held joint's squared bound, for each hinge on the way to it
# A swing whose half angle has a smaller cosine turns its twist's zero fast, so the twist must keep
# within this share of the bound, or its error would leap from frame to frame.
NEAR_REVERSAL, REVERSAL_SHARE = 0.35, 0.3
PLANTED_MM = 32.0  # a frame; a slower foot counts as planted
KEPT_SLIP = 0.6  # of a planted foot's own speed, which more knots are not expected to take away
FINGER_WEIGHT = 1.5
FINGER_SLACK_MM = 5.0  # beyond the nearest shape, for a finger that has no shape within the bound


class Pose(NamedTuple):
    """A window's joints, as (J, W, ...)."""

    given: Floats
    decoded: Floats
    given_turns: Floats
    turns: Floats
    strides: Floats  # a foot's move in the world since the frame before
    last: Floats  # (J, 3) in the world, where the last window left each foot
    root_errors: Floats  # (W, 3); zero where only the pose about the root is bounded
    bounds: Floats  # (J,)
    shares: Floats  # of each bound, that the search allows itself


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
    travels: bool
    in_world: bool  # whether the bounds hold with the root's error too


@kernel
def begin(job: Job, curve: int) -> Goal:
    """The goal, set up for a curve. One that had no value may start anywhere."""
    goal, knots, lattice = job.bench.goal, job.knots, job.lattice
    goal.curve, goal.shape = curve, lattice.shapes[curve]
    goal.kind = c.RESUME if knots.last_places[curve] < 0 and knots.kind <= c.KEY else knots.kind
    goal.radius, goal.ball_count, goal.children, goal.is_planted, goal.slip = 0.0, 0, 0, False, 0.0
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
    is_met = fit_curve(job.lattice, job.bench, row, knots.counts[curve] if knots.keep else -1)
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
    joints, goal.child_limit = len(skeleton.parents), goal.first_child_limit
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
    return job.pose.bounds[joint] * job.pose.shares[joint]


@kernel
def _world_bound(job: Job, joint: int, frame: int, bound: float) -> float:
    """A tighter bound cannot take from the root's own error."""
    root = math.sqrt(v.dot(v.at(job.pose.root_errors, frame), v.at(job.pose.root_errors, frame)))
    return bound + root * (1 - min(bound / job.pose.bounds[joint], 1))


@inlined
def _error(pose: Pose, joint: int, frame: int) -> Vector:
    return v.plus(v.at(pose.decoded[joint], frame), v.at(pose.given[joint], frame), -1.0)


@inlined
def _given_bone(pose: Pose, start: int, end: int, frame: int) -> Vector:
    return v.plus(v.at(pose.given[end], frame), v.at(pose.given[start], frame), -1.0)


@inlined
def _ball(goal: Goal, frame: int, ball: int, centre: Vector, radius: float) -> None:
    is_known = not math.isnan(centre[0] + radius)
    x, y, z = centre if is_known else (0.0, 0.0, 0.0)
    v.store(goal.balls[frame], ball, (x, y, z, 1 / (radius * radius) if is_known else 0.0))


@kernel
def _check(job: Job) -> bool:
    """Whether every bound is met. Otherwise the joints above a miss must leave more room."""
    skeleton, pose, is_met = job.skeleton, job.pose, True
    least_cos = v.near_sin_cos(job.bench.goal.most_radians / 2)[1]
    for joint in range(len(skeleton.parents) - 1, -1, -1):
        parent, bound, misses = skeleton.parents[joint], pose.bounds[joint], False
        for frame in range(0 if skeleton.is_shaped[joint] else job.bench.goal.frames):
            error = _error(pose, joint, frame)
            shifted = v.plus(error, v.at(pose.root_errors, frame), 1.0)
            misses |= max(v.dot(error, error), v.dot(shifted, shifted)) > bound * bound
            if job.rotations:
                given = v.turn_at(pose.given_turns[joint], frame)
                turn = v.multiply(v.inverse(given), v.turn_at(pose.turns[joint], frame))
                misses |= abs(turn[3]) < least_cos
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
    if _turns(job, parent) and (skeleton.carried[joint] or skeleton.leads[parent] == joint):
        for frame in range(frames):
            bone = v.rotate(v.turn_at(pose.turns[parent], frame), v.at(skeleton.offsets, joint))
            v.store(
                pose.decoded[joint], frame, v.plus(v.at(pose.decoded[parent], frame), bone, 1.0)
            )
    else:
        has_bone = _is_awake(job, skeleton.bones[joint])
        is_met = not has_bone or _fit_bone(job, joint, 0.0)
        for frame in range(frames):
            bone = v.at(job.bench.spline.path, frame) if has_bone else (0.0, 0.0, 0.0)
            v.store(
                pose.decoded[joint], frame, v.plus(v.at(pose.decoded[parent], frame), bone, 1.0)
            )
    for slide in range(skeleton.slide_counts[joint] * _is_awake(job, skeleton.slides[joint])):
        _fit_slide(job, joint, skeleton.slides[joint] + slide)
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
        target = v.plus(v.at(pose.given[joint], frame), v.at(pose.decoded[parent], frame), -1.0)
        weight, goal.limits[frame] = 1.0, 0.0 if goal.ball_count else 1 / (bound * bound)
        if goal.ball_count:
            _ball(goal, frame, goal.ball_count - 1, target, bound)
        if job.in_world:
            root_error = v.at(pose.root_errors, frame)
            wider = _world_bound(job, joint, frame, bound)
            _ball(goal, frame, goal.ball_count - 2, v.plus(target, root_error, -1.0), wider)
            target = v.plus(target, root_error, -0.5)
        if finest:
            true = v.rotate(
                v.turn_at(pose.given_turns[parent], frame), v.at(skeleton.offsets, joint)
            )
            radius = length * _cone(job, parent, frame, finest)
            _ball(goal, frame, ZERO, true, radius)
            aside = v.plus(target, true, -v.dot(target, true) / (length * length))
            share = min(1 / (1 + pull), 0.6 * radius / math.sqrt(v.dot(aside, aside) + 1e-9))
            if not math.isnan(true[0]):
                target = true if math.isnan(aside[0]) else v.plus(true, aside, share)
                weight += pull
        v.store(goal.target, frame, target)
        goal.weights[frame] = 0.0 if math.isnan(target[0]) else weight
    for child in skeleton.children[skeleton.child_starts[joint] : skeleton.child_starts[joint + 1]]:
        if skeleton.lengths[child] and not skeleton.is_shaped[child]:
            for frame in range(goal.frames):
                axis = v.times(_given_bone(pose, joint, child, frame), 1 / skeleton.lengths[child])
                is_free = math.isnan(axis[0]) or skeleton.slide_counts[child] > 0
                v.store(axes[goal.children], frame, (0.0, 0.0, 0.0) if is_free else axis)
            goal.children += 1
    if skeleton.is_foot[joint] and job.travels and not job.knots.keep:
        _plant(goal, pose.strides[joint], pose.given[joint], pose.decoded[parent])
    return finish(job)


@kernel
def _plant(goal: Goal, strides: Floats, given: Floats, parent: Floats) -> None:
    """A foot that is slow over the ground pays for each move, so it mends the errors above."""
    before = 0.0, 0.0, 0.0
    for frame in range(goal.frames):
        bone = v.plus(v.at(given, frame), v.at(parent, frame), -1.0)
        x, _, z = v.at(strides, max(frame, 1))  # the first holds the last window's error too
        speed = math.sqrt(x * x + z * z)
        is_slow = speed < PLANTED_MM and (frame > 0 or goal.kind <= c.KEY)
        x, _, z = v.plus(v.plus(v.at(strides, frame), bone, -1.0), before, 1.0)
        is_slow &= not math.isnan(x)
        v.store(goal.drifts, frame, (x, goal.slip_price * is_slow, z))
        goal.slip += KEPT_SLIP * goal.slip_price * speed if is_slow else 0.0
        goal.is_planted, before = goal.is_planted or is_slow, bone


@kernel
def _cone(job: Job, joint: int, frame: int, finest: float) -> float:
    """The radians by which a joint may point amiss."""
    skeleton, pose = job.skeleton, job.pose
    cone, error = SWING_SHARE * job.bench.goal.most_radians, _error(pose, joint, frame)
    for at in range(skeleton.held_starts[joint], skeleton.held_starts[joint + 1]):
        held = skeleton.held[at]
        arm, bound = _given_bone(pose, joint, held, frame), _bound(job, held)
        if held != skeleton.leads[joint] and v.dot(arm, arm) > 0:
            bound *= SWING_SHARE * math.sqrt(1 - HINGE_ROOM * skeleton.held_hinges[at])
            cone = min(
                cone, math.sqrt(max(bound * bound - v.dot(error, error), 0) / v.dot(arm, arm))
            )
    return max(cone, finest * pose.shares[joint])


@kernel
def _turn(job: Job, joint: int) -> None:
    """A joint's rotation is its parent's, swung to where it points, and then turned about that."""
    skeleton, pose, lattice, path = job.skeleton, job.pose, job.lattice, job.bench.spline.path
    parent, lead, axis = skeleton.parents[joint], skeleton.leads[joint], v.at(skeleton.axes, joint)
    frames, turns, bone = job.bench.goal.frames, pose.turns[joint], skeleton.bones[joint]
    for frame in range(frames):
        above = 0.0, 0.0, 0.0, 1.0
        if joint and job.rotations:
            above = v.turn_at(pose.turns[parent], frame)
        elif _is_awake(job, bone):  # a hand on an arm whose twist is not known
            usual = v.at(lattice.axes[bone], ZERO + 2)
            points = v.plus(
                v.at(pose.decoded[joint], frame), v.at(pose.decoded[parent], frame), -1.0
            )
            above = v.multiply(v.swing(usual, points), v.swing(axis, usual))
        v.store(turns, frame, above)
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
            above, points = v.turn_at(turns, frame), v.at(path, frame)
            points = points if lead == NO_JOINT else v.rotate(v.inverse(above), points)
            v.store(turns, frame, v.multiply(above, v.swing(axis, points)))
    _fit_angle(job, joint)
    for frame in range(frames):
        sin, cos = path[frame, 0] / c.ARM_MM, path[frame, 2] / c.ARM_MM
        if job.bench.goal.shape == c.LINE:
            sin, cos = v.near_sin_cos(v.wrapped(sin))
        v.store(turns, frame, v.multiply(v.turn_at(turns, frame), v.about(axis, sin, cos)))


@kernel
def _fit_aim(job: Job, joint: int, finest: float) -> None:
    pose, goal = job.pose, begin(job, job.skeleton.aims[joint])
    goal.radius, axis = c.ARM_MM, v.times(v.at(job.skeleton.axes, joint), c.ARM_MM)
    for frame in range(goal.frames):
        above, given = (
            v.turn_at(pose.turns[joint], frame),
            v.turn_at(pose.given_turns[joint], frame),
        )
        v.store(goal.target, frame, v.rotate(v.multiply(v.inverse(above), given), axis))
        cone = _cone(job, joint, frame, finest)
        goal.limits[frame] = 1 / (c.ARM_MM * cone) ** 2
        weight = TURN_WEIGHT * SWING_SHARE * goal.most_radians / cone
        goal.weights[frame] = 0.0 if math.isnan(given[0]) else weight
    finish(job)


@kernel
def _fit_angle(job: Job, joint: int) -> None:
    """Each bound leaves an arc of angles. The curve must keep to what they have in common."""
    skeleton, pose, parent = job.skeleton, job.pose, job.skeleton.parents[joint]
    goal, axis = begin(job, skeleton.angles[joint]), v.at(skeleton.axes, joint)
    goal.radius, goal.ball_count = c.ARM_MM if goal.shape == c.CIRCLE else 0.0, 1
    least, most, finest = v.times(_extent(job.lattice, goal.curve), 1 / c.ARM_MM)
    limit = goal.most_radians
    for frame in range(goal.frames):
        base, given = v.turn_at(pose.turns[joint], frame), v.turn_at(pose.given_turns[joint], frame)
        goal.weights[frame] = goal.limits[frame] = 0.0
        if math.isnan(given[0]):
            continue
        left = v.multiply(v.inverse(base), given)
        along = v.dot(left[:3], axis)
        angle = best = 2 * v.angle_of(along, left[3])
        swing = 4.05 * max(1 - along * along - left[3] * left[3], 0)
        high = math.sqrt(max(0.99 * limit * limit - swing, 0))
        above = v.turn_at(pose.turns[parent], frame) if joint else (0.0, 0.0, 0.0, 1.0)
        if job.rotations and abs(v.multiply(v.inverse(above), base)[3]) < NEAR_REVERSAL:
            high = min(high, REVERSAL_SHARE * limit)
        low = -high
        if skeleton.is_hinge[joint]:
            own = v.multiply(v.inverse(v.turn_at(pose.given_turns[parent], frame)), given)
            angle = 2 * v.angle_of(v.dot(own[:3], axis), own[3])
            ahead = v.wrapped(best - angle)
            low = max(ahead + low, -HINGE_SHARE * limit)
            high = min(ahead + high, HINGE_SHARE * limit)
        sin, cos = v.near_sin_cos(v.wrapped(angle))
        turn = v.multiply(base, v.about(axis, sin, cos))
        low, high, step, weight = _held_arc(job, joint, frame, turn, low, high)
        middle, half = (low + high) / 2, max((high - low) / 2, finest)
        step = min(max(step, middle - 0.6 * half), middle + 0.6 * half)
        if goal.shape == c.LINE:
            angle = (least + most) / 2 + v.wrapped(angle - (least + most) / 2)
            middle = min(max(angle + middle, least), most) - angle
        v.store(goal.target, frame, _angle_place(goal, angle + step))
        _ball(goal, frame, ZERO, _angle_place(goal, angle + middle), 0.995 * c.ARM_MM * half)
        goal.weights[frame] = weight
    finish(job)


@inlined
def _extent(lattice: Lattice, curve: int) -> Vector:
    """Of a line: its ends, and the least distance within which it has a place near any point."""
    first, stop = lattice.ring_starts[lattice.curve_rings[curve]], lattice.curve_rings[curve + 1]
    last = lattice.ring_starts[stop] - 1
    return lattice.places[first, 0], lattice.places[last, 0], 0.55 * lattice.ring_steps[curve]


@kernel
def _angle_place(goal: Goal, angle: float) -> Vector:
    if goal.shape == c.LINE:
        return c.ARM_MM * angle, 0.0, 0.0
    sin, cos = v.near_sin_cos(v.wrapped(angle))
    return c.ARM_MM * sin, 0.0, c.ARM_MM * cos


@kernel
def _held_arc(
    job: Job, joint: int, frame: int, turn: Turn, low: float, high: float
) -> tuple[float, float, float, float]:
    """Narrow an arc of further turns to those that keep the held joints within their bounds.

    Also returns the best further turn by least squares, and its weight.
    """
    skeleton, pose = job.skeleton, job.pose
    axis, error = v.rotate(turn, v.at(skeleton.axes, joint)), _error(pose, joint, frame)
    amiss = v.multiply(turn, v.inverse(v.turn_at(pose.given_turns[joint], frame)))
    first, stop = skeleton.held_starts[joint], skeleton.held_starts[joint + 1]
    pull, weight, share = 0.0, TURN_WEIGHT * c.ARM_MM * c.ARM_MM, HELD_WEIGHT / max(stop - first, 1)
    for at in range(stop - 1, first - 1, -1):  # the farthest have the first say
        held = skeleton.held[at]
        given = _given_bone(pose, joint, held, frame)
        arm = v.rotate(amiss, given)
        tangent = v.cross(axis, arm)
        if not v.dot(tangent, tangent) > 1:
            continue
        off, radial = v.plus(v.plus(error, arm, 1.0), given, -1.0), v.cross(tangent, axis)
        bound = 0.98 * _bound(job, held) * math.sqrt(1 - HINGE_ROOM * skeleton.held_hinges[at])
        for _ in range(1 + job.in_world):
            pull -= share * v.dot(off, tangent) / (1 + job.in_world)
            # The squared error is a quadratic in the tangent of half the angle.
            square = v.dot(off, off) - bound * bound
            a = square + 4 * (v.dot(radial, radial) - v.dot(off, radial))
            b = 2 * v.dot(off, tangent)
            if a > 0 and b * b > a * square:
                root = math.sqrt(b * b - a * square)
                start, end = 2 * v.angle_of(-b - root, a), 2 * v.angle_of(-b + root, a)
                if start < high and end > low:
                    low, high = max(low, start), min(high, end)
            off = v.plus(off, v.at(pose.root_errors, frame), 1.0)
            bound = _world_bound(job, held, frame, bound)
        weight += share * v.dot(tangent, tangent)
    return low, high, pull / weight, weight / (c.ARM_MM * c.ARM_MM)


@kernel
def _fit_slide(job: Job, joint: int, curve: int) -> None:
    pose, goal, parent = job.pose, begin(job, curve), job.skeleton.parents[joint]
    (least, most, finest), axes = _extent(job.lattice, curve), job.bench.child_axes[0]
    bound, decoded = max(0.5 * _bound(job, joint), finest), pose.decoded[joint]
    for frame in range(goal.frames):
        axis, above = v.at(job.lattice.axes[curve], ZERO), v.turn_at(pose.turns[parent], frame)
        v.store(axes, frame, v.rotate(above, axis) if _turns(job, parent) else axis)
        error = v.plus(_error(pose, joint, frame), v.at(pose.root_errors, frame), 0.5)
        along = -v.dot(error, v.at(axes, frame))
        goal.weights[frame], goal.limits[frame] = 1 - math.isnan(along), 1 / (bound * bound)
        v.store(goal.target, frame, (min(max(along, least), most), 0.0, 0.0))
    finish(job)
    for frame, moved in enumerate(job.bench.spline.path[: goal.frames, 0]):
        v.store(decoded, frame, v.plus(v.at(decoded, frame), v.at(axes, frame), moved))


@kernel
def _fit_finger(job: Job, knuckle: int) -> None:
    """In the given hand's frame, along the axes of the finger's chart."""
    skeleton, pose, goal = job.skeleton, job.pose, begin(job, job.skeleton.fingers[knuckle])
    axes, wrist, joint = job.lattice.axes[goal.curve], skeleton.parents[knuckle], knuckle
    goal.ball_count = 2
    for bone in range(2):
        joint = skeleton.children[skeleton.child_starts[joint]]
        v.store(goal.finger, bone, _along(axes, v.at(skeleton.offsets, joint)))
        for frame in range(goal.frames):
            back = v.inverse(v.turn_at(pose.given_turns[wrist], frame))
            place = v.rotate(back, _given_bone(pose, wrist, joint, frame))
            place = v.plus(place, v.at(skeleton.offsets, knuckle), -1.0)
            _ball(goal, frame, bone, _along(axes, place), 1.0)
    length, rest = goal.finger[0, 0], v.at(goal.finger, ZERO + 1)
    tip = math.sqrt(v.dot(rest, rest))  # a step in all three angles moves a joint by √lever at most
    lever = (length + tip) ** 2 * (c.BEND_STEP**2 + c.SPREAD_STEP**2) + (tip * c.CURL_STEP) ** 2
    for frame in range(goal.frames):
        x, y, z = v.at(goal.balls[frame], ZERO)
        bend, spread, curl = v.angle_of(y, x), v.angle_of(z, math.sqrt(x * x + y * y)), 0.0
        if goal.balls[frame, 1, 3]:  # curls lie around 1 radian, so they wrap opposite to that
            (x, y, z), (sin, cos) = v.at(goal.balls[frame], ZERO + 1), v.near_sin_cos(bend)
            x, y = x * cos + y * sin, y * cos - x * sin
            sin, cos = v.near_sin_cos(spread)
            x, z = x * cos + z * sin, z * cos - x * sin
            curl = 1 + v.wrapped(v.angle_of(y, x - length) - v.angle_of(rest[1], rest[0]) - 1)
            spread += (z - rest[2]) * x / (length * length + x * x)  # the knuckle mends a sway
        bend = min(max(bend / c.BEND_STEP, c.LEAST_BEND), c.LEAST_BEND + c.BENDS - 1)
        spread = min(max(spread / c.SPREAD_STEP, c.LEAST_SPREAD), c.LEAST_SPREAD + c.SPREADS - 1)
        curl = min(max(curl / c.CURL_STEP, c.LEAST_CURL), c.LEAST_CURL + c.CURLS - 1)
        x, y, z = v.times((bend, spread, curl), c.FINGER_MM)
        v.store(goal.target, frame, (x, y, z))
        goal.weights[frame] = FINGER_WEIGHT * goal.balls[frame, 0, 3]
        nearest, bound = math.sqrt(finger_error(goal, frame, x, y, z)), pose.bounds[joint]
        bound = bound if nearest < bound - 1 else nearest + FINGER_SLACK_MM
        goal.limits[frame] = lever / (c.FINGER_MM * (bound - nearest)) ** 2
        for bone in range(2):
            goal.balls[frame, bone, 3] /= bound * bound
    finish(job)
    _shape_finger(skeleton, pose, knuckle, axes, job.bench.spline.path[: goal.frames])


@inlined
def _shape_finger(skeleton: Skeleton, pose: Pose, knuckle: int, axes: Floats, path: Floats) -> None:
    bends = v.cross(v.at(axes, ZERO), v.at(axes, ZERO + 1))
    spreads = v.cross(v.at(axes, ZERO), v.at(axes, ZERO + 2))
    for frame in range(len(path)):
        bend, spread, curl = v.times(v.at(path, frame), 1 / c.FINGER_MM)
        step = v.multiply(v.by(bends, bend * c.BEND_STEP), v.by(spreads, spread * c.SPREAD_STEP))
        parent, joint = skeleton.parents[knuckle], knuckle
        for bone in range(3):
            if bone:
                parent, joint = joint, skeleton.children[skeleton.child_starts[joint]]
                step = v.by(bends, curl * c.CURL_STEP * (c.LAST_CURL if bone > 1 else 1.0))
            above, start = v.turn_at(pose.turns[parent], frame), v.at(pose.decoded[parent], frame)
            offset = v.rotate(above, v.at(skeleton.offsets, joint))
            v.store(pose.decoded[joint], frame, v.plus(start, offset, 1.0))
            v.store(pose.turns[joint], frame, v.multiply(above, step))


@inlined
def _along(axes: Floats, vector: Vector) -> Vector:
    x, y = v.dot(v.at(axes, ZERO), vector), v.dot(v.at(axes, ZERO + 1), vector)
    return x, y, v.dot(v.at(axes, ZERO + 2), vector)


@kernel
def turn_frames(job: Job, headings: Floats, poses: Floats, turns: Floats, inward: bool) -> None:
    """Bring the given joints into the frame of the heading, or the decoded ones out of it."""
    own = job.pose
    for frame in range(len(headings)):
        sin, cos = -headings[frame, 0] if inward else headings[frame, 0], headings[frame, 1]
        v.store(own.root_errors, frame, v.turned(v.at(own.root_errors, frame), sin, cos))
        for joint in range(1, poses.shape[1]):
            if inward:
                v.store(own.given[joint], frame, v.turned(v.at(poses[frame], joint), sin, cos))
            else:
                v.store(poses[frame], joint, v.turned(v.at(own.decoded[joint], frame), sin, cos))
            if job.skeleton.is_foot[joint]:
                place = v.plus(v.at(poses[frame], joint), v.at(poses[frame], ZERO), 1.0)
                stride = v.turned(v.plus(place, v.at(own.last, joint), -1.0), sin, cos)
                v.store(own.strides[joint], frame, stride)
                v.store(own.last, joint, place)
        for joint in range(poses.shape[1] if job.rotations or job.fingers else 0):
            turn = v.turn_at(turns[frame], joint) if inward else v.turn_at(own.turns[joint], frame)
            turn = v.multiply(v.about((0.0, 1.0, 0.0), sin, cos), turn)
            v.store(
                own.given_turns[joint] if inward else turns[frame], frame if inward else joint, turn
            )
