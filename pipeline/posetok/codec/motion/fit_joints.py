"""One window of the joints, each fitted against its decoded parent, so that no error builds up."""

import math

from posetok.codec.jit import ZERO, inlined, kernel
from posetok.codec.motion import constants as c
from posetok.codec.motion import vectors as v
from posetok.codec.motion.fit_curve import aim_at, begin, blocks, finger_error, fit_curve, is_real
from posetok.codec.motion.job import Curve, Goal, Job, Joint
from posetok.codec.motion.vectors import Lanes, Vector, least, most, read_turn, read_vector, where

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


@kernel
def fit_joints(job: Job) -> None:
    goal, window = job.goal, job.window
    goal.child_limit = goal.first_child_limit
    for joint in job.joints:
        is_hand = window.fingers and joint.is_wrist
        joint.share, joint.turns = 1.0, (window.rotations or is_hand) and not joint.is_shaped
    for _ in range(RETRIES):
        is_met = True
        for joint in job.joints:
            if _is_awake(job, joint.finger):
                _fit_finger(job, joint)
            if joint.number and not joint.is_shaped:
                is_met &= _place(job, joint)
            if joint.turns:
                _turn(job, joint)
            _measure(job, joint)
        if window.rotations or goal.in_world:
            is_met = _check(job)
        if is_met or goal.most_knots < goal.frames:
            break
        goal.child_limit *= 2


@inlined
def _is_awake(job: Job, curve: int) -> bool:
    return 0 <= curve < len(job.curves) and job.curves[curve].count >= 0


@inlined
def _error(joint: Joint, at: int) -> Vector:
    return v.minus(read_vector(joint.decoded, at), read_vector(joint.given, at))


@inlined
def _given_bone(start: Joint, end: Joint, at: int) -> Vector:
    return v.minus(read_vector(end.given, at), read_vector(start.given, at))


@inlined
def _follow(parent: Joint, joint: Joint, at: int, bone: Vector) -> None:
    v.write(joint.decoded, at, v.plus(read_vector(parent.decoded, at), bone, 1.0))


@inlined
def _ball(goal: Goal, at: int, ball: int, centre: Vector, radius: Lanes) -> None:
    v.write(goal.balls[ball], at, (centre[0], centre[1], centre[2], 1 / (radius * radius)))


@inlined
def _world_bound(goal: Goal, joint: Joint, at: int, bound: float) -> Lanes:
    """A tighter bound cannot take from the root's own error."""
    root = v.sqrt(v.square(read_vector(goal.root_errors, at)))
    return bound + root * (1 - min(bound / joint.bound, 1))


@inlined
def _measure(job: Job, joint: Joint) -> None:
    """A finger's error is in its hand's frame. The root's place is left to the caller."""
    wrist = joint
    while wrist.is_shaped:
        wrist = job.joints[wrist.parent]
    for at in blocks(job.goal):
        error, radians = _error(joint, at), math.nan
        shifted = v.plus(error, read_vector(job.goal.root_errors, at), 1.0)
        if joint.is_shaped or job.window.rotations:
            turn, given = read_turn(wrist.turn, at), read_turn(wrist.given_turn, at)
            amiss = v.multiply(turn, v.inverse(given))
            if joint.is_shaped:
                bone = v.minus(read_vector(joint.decoded, at), read_vector(wrist.decoded, at))
                error = shifted = v.minus(bone, v.rotate(amiss, _given_bone(wrist, joint, at)))
            else:
                radians = 2 * v.angle_of(v.sqrt(v.square(amiss[:3])), v.size(amiss[3]))
        v.write(joint.errors, at, (v.sqrt(most(v.square(shifted), v.square(error))), radians))


@kernel
def _check(job: Job) -> bool:
    """Whether every bound is met. Otherwise the joints above a miss must leave more room."""
    is_met = True
    for joint in job.joints[::-1]:
        misses = False
        for at in blocks(job.goal):
            is_off = v.read(joint.errors[0], at) > joint.bound
            is_off = is_off | (v.read(joint.errors[1], at) > job.goal.most_radians)
            misses |= v.is_any(is_off & is_real(job.goal, at))
        if (misses and not joint.is_shaped) or joint.is_blamed:
            parent = job.joints[joint.parent]
            is_carried = job.window.rotations and joint.rides and parent.lead != joint.number
            if joint.is_blamed or is_carried:
                joint.share *= TIGHTER
            is_met, parent.is_blamed, joint.is_blamed = False, True, False
    return is_met


@inlined
def _place(job: Job, joint: Joint) -> bool:
    """Put a joint at the end of its bone, which may be carried, and then slide it."""
    goal, parent, is_met = job.goal, job.joints[joint.parent], True
    if parent.turns and joint.rides:
        for at in blocks(goal):
            _follow(parent, joint, at, v.rotate(read_turn(parent.turn, at), v.of(joint.offset)))
    else:
        has_bone = _is_awake(job, joint.bone)
        is_met = not has_bone or _fit_bone(job, joint, 0.0)
        for at in blocks(goal):
            _follow(parent, joint, at, read_vector(goal.path, at) if has_bone else (0.0, 0.0, 0.0))
    for slide in range(joint.slide_count * _is_awake(job, joint.slide)):
        _fit_slide(job, joint, joint.slide + slide)
    return is_met


@kernel
def _fit_bone(job: Job, joint: Joint, finest: float) -> bool:
    """A bone that leads its parent's rotation is given the `finest` angle that it can keep to."""
    goal, parent, length = begin(job, joint.bone), job.joints[joint.parent], joint.length
    goal.radius, goal.bone_end = length, joint.number
    bound = math.inf if joint.slide_count else joint.bound * joint.share
    if job.window.rotations and joint.held > 1:
        bound *= SWING_SHARE  # its error is also that of the joints which it carries
    goal.ball_count = 1 + goal.in_world + (finest > 0) if finest or goal.in_world else 0
    for at in blocks(goal):
        target, weight = v.minus(read_vector(joint.given, at), read_vector(parent.decoded, at)), 1.0
        if goal.ball_count:
            _ball(goal, at, goal.ball_count - 1, target, bound)
        if goal.in_world:
            root_error = read_vector(goal.root_errors, at)
            wider = _world_bound(goal, joint, at, bound)
            _ball(goal, at, goal.ball_count - 2, v.minus(target, root_error), wider)
            target = v.plus(target, root_error, -0.5)
        if finest:
            true = v.rotate(read_turn(parent.given_turn, at), v.of(joint.offset))
            radius = length * _cone(job, parent, at, finest)
            _ball(goal, at, ZERO, true, radius)
            pull = TURN_WEIGHT * c.ARM_MM * c.ARM_MM / (length * length)
            aside = v.plus(target, true, v.dot(target, true) / -(length * length))
            share = least(0.6 * radius / v.sqrt(v.square(aside)), 1 / (1 + pull))
            between = v.choose(aside[0] == aside[0], v.plus(true, aside, share), true)
            is_told = true[0] == true[0]
            target, weight = v.choose(is_told, between, target), where(is_told, 1 + pull, 1.0)
        aim_at(goal, at, target, weight, 0.0 if goal.ball_count else 1 / (bound * bound))
    if joint.is_foot and job.window.travels and not goal.keeps:
        _plant(goal, joint)
    return fit_curve(job)


@inlined
def _plant(goal: Goal, foot: Joint) -> None:
    """A foot that is slow over the ground pays for each move, so it mends the errors above."""
    for frame in range(goal.frames):
        x, _, z = v.of(foot.strides[:, max(frame, 1)])  # the first holds the last window's error
        speed, (x, _, z) = math.sqrt(x * x + z * z), v.of(foot.strides[:, frame])
        is_slow = speed < PLANTED_MM and (frame > 0 or goal.kind <= c.KEY) and not math.isnan(x)
        v.store(goal.strides[:, frame], (x, goal.tuning.slip_price * is_slow, z))
        goal.slip += KEPT_SLIP * goal.tuning.slip_price * speed if is_slow else 0.0
        goal.is_planted |= is_slow


@kernel
def _cone(job: Job, joint: Joint, at: int, finest: float) -> Lanes:
    """The radians by which a joint may point amiss."""
    cone, error = SWING_SHARE * job.goal.most_radians, _error(joint, at)
    for row in range(joint.first_held, joint.first_held + joint.held):
        held, hinges = job.joints[job.held[row, 0]], job.held[row, 1]
        if held.number != joint.lead:
            bound = SWING_SHARE * held.bound * held.share * v.sqrt(1 - HINGE_ROOM * hinges)
            room = most(0.0, bound * bound - v.square(error))
            cone = least(v.sqrt(room / v.square(_given_bone(joint, held, at))), cone)
    return most(cone, finest * joint.share)


@inlined
def _above(job: Job, joint: Joint, at: int) -> v.Turn:
    """The rotation from which a joint's own starts."""
    parent = job.joints[joint.parent]
    if job.window.rotations and joint.number:
        return read_turn(parent.turn, at)
    if not _is_awake(job, joint.bone):
        return 0.0, 0.0, 0.0, 1.0
    # A hand on an arm whose twist is not known.
    usual = v.of(job.curves[joint.bone].axes[2])
    points = v.minus(read_vector(joint.decoded, at), read_vector(parent.decoded, at))
    return v.multiply(v.swing(usual, points), v.swing(v.of(joint.axis), usual))


@kernel
def _turn(job: Job, joint: Joint) -> None:
    """A joint's rotation is its parent's, swung to where it points, and then turned about that."""
    goal, axis = job.goal, v.of(joint.axis)
    for at in blocks(goal):
        v.write(joint.turn, at, _above(job, joint, at))
    if not _is_awake(job, joint.angle):
        return
    if not joint.is_hinge:
        if joint.lead == c.NO_JOINT:
            _fit_aim(job, joint, 0.75 * job.curves[joint.aim].step)
        else:
            lead = job.joints[joint.lead]
            _fit_bone(job, lead, 0.75 * job.curves[lead.bone].step)
        for at in blocks(goal):
            above, points = read_turn(joint.turn, at), read_vector(goal.path, at)
            points = points if joint.lead == c.NO_JOINT else v.rotate(v.inverse(above), points)
            v.write(joint.turn, at, v.multiply(above, v.swing(axis, points)))
    _fit_angle(job, joint)
    for at in blocks(goal):
        sin, _, cos = v.scaled(read_vector(goal.path, at), 1 / c.ARM_MM)
        if goal.shape == c.LINE:
            sin, cos = v.sin_cos(v.wrapped(sin))
        v.write(joint.turn, at, v.multiply(read_turn(joint.turn, at), v.about(axis, sin, cos)))


@inlined
def _fit_aim(job: Job, joint: Joint, finest: float) -> None:
    goal, axis = begin(job, joint.aim), v.scaled(v.of(joint.axis), c.ARM_MM)
    goal.radius = c.ARM_MM
    for at in blocks(goal):
        left = v.multiply(v.inverse(read_turn(joint.turn, at)), read_turn(joint.given_turn, at))
        cone = _cone(job, joint, at, finest)
        weight = TURN_WEIGHT * SWING_SHARE * goal.most_radians / cone
        aim_at(goal, at, v.rotate(left, axis), weight, 1 / (c.ARM_MM * c.ARM_MM * cone * cone))
    fit_curve(job)


@inlined
def _fit_angle(job: Job, joint: Joint) -> None:
    """Each bound leaves an arc of angles. The curve must keep to what they have in common."""
    goal, axis, limit = begin(job, joint.angle), v.of(joint.axis), job.goal.most_radians
    goal.radius, goal.ball_count = c.ARM_MM if goal.shape == c.CIRCLE else 0.0, 1
    lowest, highest, finest = v.scaled(_extent(job, job.curves[joint.angle]), 1 / c.ARM_MM)
    for at in blocks(goal):
        base, given = read_turn(joint.turn, at), read_turn(joint.given_turn, at)
        left = v.multiply(v.inverse(base), given)
        along = v.dot(left[:3], axis)
        angle = best = 2 * v.angle_of(along, left[3])
        swing = 4.05 * most(1 - along * along - left[3] * left[3], 0.0)
        high = v.sqrt(most(0.99 * limit * limit - swing, 0.0))
        if job.window.rotations:
            cos = v.size(v.multiply(v.inverse(_above(job, joint, at)), base)[3])
            high = where(cos < NEAR_REVERSAL, least(high, REVERSAL_SHARE * limit), high)
        low = 0.0 - high
        if joint.is_hinge:
            own = v.multiply(v.inverse(read_turn(job.joints[joint.parent].given_turn, at)), given)
            angle = 2 * v.angle_of(v.dot(own[:3], axis), own[3])
            ahead = v.wrapped(best - angle)
            low = most(ahead + low, -HINGE_SHARE * limit)
            high = least(ahead + high, HINGE_SHARE * limit)
        turn = v.multiply(base, v.by(axis, angle))
        low, high, step, weight = _held_arc(job, joint, at, turn, low, high)
        middle, half = (low + high) / 2, most((high - low) / 2, finest)
        step = least(most(step, middle - 0.6 * half), middle + 0.6 * half)
        if goal.shape == c.LINE:
            angle = (lowest + highest) / 2 + v.wrapped(angle - (lowest + highest) / 2)
            middle = least(most(angle + middle, lowest), highest) - angle
        aim_at(goal, at, _angle_place(goal, angle + step), weight + 0 * along, 0.0)
        _ball(goal, at, ZERO, _angle_place(goal, angle + middle), 0.995 * c.ARM_MM * half)
    fit_curve(job)


@inlined
def _extent(job: Job, line: Curve) -> Vector:
    """Its ends, and the least distance within which it has a place near any point."""
    first = job.places[job.ring_starts[line.first_ring]].value[0]
    return first, first + line.step * (line.rings - 1), 0.55 * line.step


@kernel
def _angle_place(goal: Goal, angle: Lanes) -> Vector:
    if goal.shape == c.LINE:
        return c.ARM_MM * angle, 0.0, 0.0
    sin, cos = v.sin_cos(v.wrapped(angle))
    return c.ARM_MM * sin, 0.0, c.ARM_MM * cos


@inlined
def _held_arc(
    job: Job, joint: Joint, at: int, turn: v.Turn, low: Lanes, high: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Narrow an arc of further turns to those that keep the held joints within their bounds.

    Also returns the best further turn by least squares, and its weight.
    """
    goal, axis = job.goal, v.rotate(turn, v.of(joint.axis))
    amiss = v.multiply(turn, v.inverse(read_turn(joint.given_turn, at)))
    pull, weight, share = 0.0, TURN_WEIGHT * c.ARM_MM * c.ARM_MM, HELD_WEIGHT / max(joint.held, 1)
    for row in range(joint.first_held + joint.held - 1, joint.first_held - 1, -1):  # farthest first
        held, hinges = job.joints[job.held[row, 0]], job.held[row, 1]
        given = _given_bone(joint, held, at)
        arm = v.rotate(amiss, given)
        off, tangent = v.plus(_error(joint, at), v.minus(arm, given), 1.0), v.cross(axis, arm)
        radial, moves = v.cross(tangent, axis), v.square(tangent) > 1
        own = 0.98 * held.bound * held.share * v.sqrt(1 - HINGE_ROOM * hinges)
        for side in range(1 + goal.in_world):
            bound = _world_bound(goal, held, at, own) if side else own
            pull -= where(moves, share / (1 + goal.in_world) * v.dot(off, tangent), 0.0)
            # The squared error is a quadratic in the tangent of half the angle.
            beyond = v.square(off) - bound * bound
            a, b = beyond + 4 * (v.square(radial) - v.dot(off, radial)), -2 * v.dot(off, tangent)
            root = v.sqrt(b * b - a * beyond)
            start, end = 2 * v.angle_of(b - root, a), 2 * v.angle_of(b + root, a)
            narrows = moves & (a > 0) & (root > 0) & (start < high) & (end > low)
            low = where(narrows, most(low, start), low)
            high = where(narrows, least(high, end), high)
            off = v.plus(off, read_vector(goal.root_errors, at), 1.0)
        weight += where(moves, share * v.square(tangent), 0.0)
    return low, high, pull / weight, weight / (c.ARM_MM * c.ARM_MM)


@kernel
def _fit_slide(job: Job, joint: Joint, number: int) -> None:
    goal, parent, curve = begin(job, number), job.joints[joint.parent], job.curves[number]
    lowest, highest, finest = _extent(job, curve)
    bound, axes = max(0.5 * joint.bound * joint.share, finest), goal.balls[0]  # which is spare
    for at in blocks(goal):
        axis = v.of(curve.axes[0])
        v.write(axes, at, v.rotate(read_turn(parent.turn, at), axis) if parent.turns else axis)
        error = v.plus(_error(joint, at), read_vector(goal.root_errors, at), 0.5)
        along = 0.0 - v.dot(error, read_vector(axes, at))
        aim_at(goal, at, (least(highest, most(lowest, along)), 0.0, 0.0), 1.0, 1 / (bound * bound))
    fit_curve(job)
    for at in blocks(goal):
        _follow(joint, joint, at, v.scaled(read_vector(axes, at), v.read(goal.path, at)))


@kernel
def _fit_finger(job: Job, knuckle: Joint) -> None:
    """In the given hand's frame, along the axes of the finger's chart."""
    goal, curve = begin(job, knuckle.finger), job.curves[knuckle.finger]
    wrist, middle = job.joints[knuckle.parent], job.joints[knuckle.child]
    outer = job.joints[middle.child]
    length, rest = middle.length, _along(curve, v.of(outer.offset))
    goal.finger[0, 0] = length
    v.store(goal.finger[1], rest)
    # A step in all three angles moves a joint by √lever at most.
    lever = (length + outer.length) ** 2 * (c.BEND_STEP**2 + c.SPREAD_STEP**2)
    lever += (outer.length * c.CURL_STEP) ** 2
    for at in blocks(goal):
        back = v.inverse(read_turn(wrist.given_turn, at))
        for ball, joint in enumerate((middle, outer)):
            place = v.minus(v.rotate(back, _given_bone(wrist, joint, at)), v.of(knuckle.offset))
            _ball(goal, at, ball, _along(curve, place), 1.0)
        x, y, z = first = read_vector(goal.balls[0], at)
        bend, spread = v.angle_of(y, x), v.angle_of(z, v.sqrt(x * x + y * y))
        (x, y, z), (sin, cos) = read_vector(goal.balls[1], at), v.sin_cos(bend)
        x, y = x * cos + y * sin, y * cos - x * sin
        sin, cos = v.sin_cos(spread)
        x, z = x * cos + z * sin, z * cos - x * sin
        # Curls lie around 1 radian, so they wrap opposite to that.
        curl = 1 + v.wrapped(v.angle_of(y, x - length) - v.angle_of(rest[1], rest[0]) - 1)
        sway = (z - rest[2]) * x / (length * length + x * x)  # which the knuckle mends
        shape = (
            _within(bend / c.BEND_STEP, c.LEAST_BEND, c.BENDS),
            _within((spread + where(x == x, sway, 0.0)) / c.SPREAD_STEP, c.LEAST_SPREAD, c.SPREADS),
            _within(where(x == x, curl, 0.0) / c.CURL_STEP, c.LEAST_CURL, c.CURLS),
        )
        nearest = v.sqrt(finger_error(goal, at, shape))
        bound = where(nearest < outer.bound - 1, outer.bound, nearest + FINGER_SLACK_MM)
        room = c.FINGER_MM * (bound - nearest)
        aim_at(goal, at, shape, FINGER_WEIGHT + 0 * first[0], lever / (room * room))
        for ball in range(2):
            _ball(goal, at, ball, read_vector(goal.balls[ball], at), bound)
    fit_curve(job)

    along = v.of(curve.axes[0])
    bends, spreads = v.cross(along, v.of(curve.axes[1])), v.cross(along, v.of(curve.axes[2]))
    for at in blocks(goal):
        bend, spread, curl = v.scaled(read_vector(goal.path, at), 1 / c.FINGER_MM)
        turn = read_turn(wrist.turn, at)
        _follow(wrist, knuckle, at, v.rotate(turn, v.of(knuckle.offset)))
        turn = v.multiply(turn, v.by(bends, bend * c.BEND_STEP))
        turn = v.multiply(turn, v.by(spreads, spread * c.SPREAD_STEP))
        v.write(knuckle.turn, at, turn)
        for parent, joint, share in (knuckle, middle, 1.0), (middle, outer, c.LAST_CURL):
            _follow(parent, joint, at, v.rotate(turn, v.of(joint.offset)))
            turn = v.multiply(turn, v.by(bends, curl * (c.CURL_STEP * share)))
            v.write(joint.turn, at, turn)


@inlined
def _within(steps: Lanes, first: int, count: int) -> Lanes:
    return c.FINGER_MM * least(most(steps, first + 0.0), first + count - 1.0)


@inlined
def _along(curve: Curve, vector: Vector) -> Vector:
    x, y = v.dot(v.of(curve.axes[0]), vector), v.dot(v.of(curve.axes[1]), vector)
    return x, y, v.dot(v.of(curve.axes[2]), vector)
