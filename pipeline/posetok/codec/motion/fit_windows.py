"""The search's outer loop: each window's heading, floor and path, its joints, and its ids."""

import math
from typing import Any

from posetok.codec.jit import NO, YES, ZERO, entry, inlined, kernel
from posetok.codec.motion import constants as c
from posetok.codec.motion import vectors as v
from posetok.codec.motion.fit_curve import begin, blocks, fit_curve, limited, nearest
from posetok.codec.motion.fit_joints import fit_joints
from posetok.codec.motion.job import LANES, Batch, Course, Floats, Goal, Job, Window

# The floor follows when the lowest joint stays this far above it, or gets this far below it.
ABOVE_FLOOR_MM, BELOW_FLOOR_MM = 600.0, 300.0
FLOOR_WINDOWS = 4  # at a video's start, in which its floor is looked for
DEEPEST_FLOOR_MM = 5000.0  # below the root at a video's start
STEADY_RADIANS = math.radians(4)  # the heading stays while the body faces within this of it


@entry
def fit_windows(goals: Any, courses: Any, tables: tuple[Any, ...], batch: Batch) -> None:
    """The first two are arrays of one record, and the tables are the rest of a job."""
    goal, course, end = goals[0], courses[0], 0
    for index, window in enumerate(batch.windows):
        job, poses = Job(goal, window, *tables), batch.poses[index]
        for number, curve in enumerate(job.curves):
            curve.count = batch.counts[index, number]
            for knot in range((curve.count + 1) * goal.keeps):
                curve.places[knot] = batch.kept[index, number, knot]
        if window.kind == c.RESUME and not _leap(job, course, poses):
            window.kind = c.START
        if window.kind == c.START:
            _start(course, batch.windows[index:], poses)
        if not goal.keeps:
            window.turn = _turn_to(course, window.last_facing, STEADY_RADIANS)
        window.facing[0], window.facing[1] = _facing(course)
        goal.extent, next_turn = goal.frames, 0
        if window.travels:
            _fit_ground(job, course, poses, batch.path_weights[index])
            _fit_height(job, course, poses)
        for later in batch.windows[index + 1 : index + 2]:
            if goal.tuning.foresight and later.kind == c.PLAIN:
                goal.extent += LANES
                next_turn = (_turn_to(course, later.last_facing, 0.0) or window.turn) - window.turn
        _headings(goal, course, window, next_turn)
        _take_joints(job, batch.poses[index:], batch.turns[index:])
        fit_joints(job)
        _give_joints(job, poses, batch.turns[index], batch.errors[:, index])

        window.end = end
        _write(job, course, batch.ids)
        for number, curve in enumerate(job.curves):
            batch.counts[index, number] = curve.count
            curve.last = curve.places[curve.count] if curve.count >= 0 else -1
            v.store(curve.last_slope, v.of(curve.slope))
        slope, (sin, cos) = job.curves[c.GROUND].last_slope, v.sin_cos(window.turn * c.TURN_STEP)
        v.store(slope, v.turned(v.of(slope), -sin, cos))
        course.heading = (course.heading + window.turn) % (2 * c.MAX_TURN)
        course.last_turn, end = window.turn, window.end


@kernel
def _take_joints(job: Job, poses: Floats, turns: Floats) -> None:
    """Bring the first window's joints, and any samples of the next, into the heading's frame."""
    goal = job.goal
    for column in range(goal.extent):
        window = int(column >= goal.frames)
        frame = int(goal.times[column]) - 1 - window * goal.frames
        for joint in job.joints[1:]:
            v.store(joint.given[:, column], v.of(poses[window, frame, joint.number]))
        for joint in job.joints[: len(job.joints) * (turns.shape[1] > 0)]:
            for part in range(4):
                joint.given_turn[part, column] = turns[window, frame, joint.number, part]
    for joint in job.joints:
        for frame in range(goal.frames * joint.is_foot):
            place = v.plus(v.of(poses[0, frame, joint.number]), v.of(poses[0, frame, 0]), 1.0)
            v.store(joint.strides[:, frame], v.minus(place, v.of(joint.last)))
            v.store(joint.last, place)
        _turn_rows(goal, joint.given, YES)
        if joint.is_foot:
            _turn_rows(goal, joint.strides, YES)
        if turns.shape[1]:
            _turn_rows(goal, joint.given_turn, YES)
    _turn_rows(goal, goal.root_errors, YES)


@kernel
def _give_joints(job: Job, poses: Floats, turns: Floats, errors: Any) -> None:
    """Bring the decoded joints out of the frame of the heading."""
    goal = job.goal
    for joint in job.joints:
        _turn_rows(goal, joint.decoded, NO)
        if len(turns):
            _turn_rows(goal, joint.turn, NO)
        for frame in range(goal.frames if joint.number else 0):
            v.store(poses[frame, joint.number], v.of(joint.decoded[:, frame]))
        for frame in range(goal.frames):
            errors[0, frame, joint.number] = joint.errors[0, frame]
        for frame in range(len(turns)):
            errors[1, frame, joint.number] = joint.errors[1, frame]
            for part in range(4):
                turns[frame, joint.number, part] = joint.turn[part, frame]
        v.store(joint.last, v.plus(v.of(poses[-1, joint.number]), v.of(poses[-1, 0]), 1.0))
    for at in blocks(goal):
        v.write(goal.root_errors, at, (0.0, 0.0, 0.0))


@inlined
def _turn_rows(goal: Goal, rows: Any, inward: bool) -> None:
    """Vectors or rotations, into the frame of the heading or out of it."""
    for at in blocks(goal):
        sin, cos = (1 - 2 * inward) * v.read(goal.headings[0], at), v.read(goal.headings[1], at)
        if len(rows) == 3:
            v.write(rows, at, v.turned(v.read_vector(rows, at), sin, cos))
        else:
            v.write(rows, at, v.multiply(v.about((0.0, 1.0, 0.0), sin, cos), v.read_turn(rows, at)))


@kernel
def _write(job: Job, course: Course, ids: Any) -> None:
    """All of a window's ids but its header, marks and changes of sight."""
    window, height = job.window, job.curves[c.HEIGHT]
    for knot in range(height.count + 1):
        lift, course.lifts[knot] = course.lifts[knot], 0
        if lift:
            _say(window, ids, course.lift_id + lift - (lift > 0))
        if knot == 0 and window.kind != c.PLAIN:
            for place in course.leap[: course.leap_count * (window.kind == c.RESUME)]:
                _say_place(job, ids, place)
            for curve in job.curves[c.PATH_CURVES :]:
                if curve.count >= 0 and curve.places[0] != curve.rest:
                    _say_place(job, ids, curve.places[0])
        if knot or window.kind != c.PLAIN:
            id_ = job.places[height.places[knot]].ids[0] if window.travels else course.no_travel_id
            _say(window, ids, id_)
    for curve in job.curves[c.GROUND :]:
        wakes = curve.last < 0 and window.kind == c.PLAIN
        for place in curve.places[1 - wakes : curve.count + 1]:
            _say_place(job, ids, place)
    _say(window, ids, course.turn_id + window.turn)


@inlined
def _say(window: Window, ids: Any, id_: int) -> None:
    ids[window.end] = id_
    window.end += id_ != c.NO_TOKEN


@inlined
def _say_place(job: Job, ids: Any, place: int) -> None:
    _say(job.window, ids, job.places[place].ids[0])
    _say(job.window, ids, job.places[place].ids[1])


@kernel
def _start(course: Course, windows: Any, poses: Floats) -> None:
    course.heading, floor = 0, windows[0].lowest
    course.facing[0], course.facing[1] = windows[0].first_facing
    for later in windows[1:FLOOR_WINDOWS]:
        if later.kind != c.PLAIN:
            break
        floor = min(floor, later.lowest)
    v.store(course.position, (0.0, max(floor, poses[0, 0, 1] - DEEPEST_FLOOR_MM), 0.0))


@kernel
def _leap(job: Job, course: Course, poses: Floats) -> bool:
    """Turn and step over a gap, to where the root is a frame before the window, if that is near."""
    window, ground, position = job.window, job.curves[c.GROUND], course.position
    window.leap_turn, course.leap_count = _turn_to(course, window.first_facing, 0.0), 0
    course.heading = (course.heading + window.leap_turn) % (2 * c.MAX_TURN)
    if not window.travels:
        return True
    sin, cos = _facing(course)
    start = v.minus(v.scaled(v.of(poses[0, 0]), 2.0), v.of(poses[1, 0]))
    for step in range(c.MAX_LEAP_STEPS):
        x, _, z = v.turned(v.minus(start, v.of(position)), -sin, cos)
        if math.sqrt(x * x + z * z) < 0.75 * ground.step:
            course.leap_count = step
            return bool(abs(poses[0, 0, 1] - position[1]) < c.MAX_LIFT * c.LIFT_MM)
        course.leap[step] = nearest(job, ground, (x, 0.0, z))
        move = v.turned(v.of(job.places[course.leap[step]].value), sin, cos)
        v.store(position, v.plus(v.of(position), move, 1.0))
    return False


@kernel
def _facing(course: Course) -> tuple[float, float]:
    """The heading's direction (x, z) in the input's axes."""
    (sin, cos), (x, z) = v.sin_cos(course.heading * c.TURN_STEP), course.facing
    return sin * z + cos * x, cos * z - sin * x


@kernel
def _turn_to(course: Course, facing: Floats, dead_zone: float) -> int:
    (sin, cos), (x, z) = _facing(course), facing
    angle = v.angle_of(x * cos - z * sin, x * sin + z * cos)
    return round(angle / c.TURN_STEP) if abs(angle) > dead_zone else 0


@kernel
def _headings(goal: Goal, course: Course, window: Window, next_turn: int) -> None:
    """The heading is a curve of one knot."""
    turn, (x, z) = float(window.turn), window.facing
    slope = limited(float(course.last_turn), turn) if window.kind == c.PLAIN else turn
    for at in blocks(goal):
        time = v.read(goal.times, at) / goal.frames
        u = v.least(time, 1.0)
        steps = turn * u + (slope - turn) * u * (1 - u) * (1 - u) + next_turn * (time - u)
        sin, cos = v.sin_cos(c.TURN_STEP * steps)
        v.write(goal.headings, at, (sin * z + cos * x, cos * z - sin * x))


@kernel
def _fit_ground(job: Job, course: Course, poses: Floats, weights: Floats) -> None:
    """It leaves each frame's error in the goal's target, for the height to make room for."""
    goal, (sin, cos) = begin(job, ZERO + c.GROUND), job.window.facing
    origin = course.position[0], 0.0, course.position[2]
    limit = 1 / (course.path_bound * course.path_bound - 0.3 * c.HEIGHT_MM * c.HEIGHT_MM)
    for frame in range(goal.frames):
        x, _, z = v.turned(v.minus(v.of(poses[frame, 0]), origin), -sin, cos)
        v.store(goal.target[:, frame], (x, 0.0, z))
        goal.weights[frame], goal.limits[frame] = weights[frame], limit
    goal.places[0] = job.ring_starts[job.curves[c.GROUND].first_ring]
    fit_curve(job)

    for position, knot in (job.window.position, 0), (course.position, goal.count):
        move = v.turned(v.of(goal.knots[knot]), sin, cos)
        position[0], _, position[2] = v.plus(origin, move, 1.0)
    for frame in range(goal.frames):
        decoded = v.plus(origin, v.turned(v.of(goal.path[:, frame]), sin, cos), 1.0)
        x, _, z = v.scaled(v.minus(decoded, v.of(poses[frame, 0])), weights[frame])
        v.store(goal.root_errors[:, frame], v.scaled((x, 0.0, z), 1.0 * goal.in_world))
        v.store(goal.target[:, frame], (math.sqrt(x * x + z * z), 0.0, 0.0))
        poses[frame, 0, 0], _, poses[frame, 0, 2] = decoded


@kernel
def _fit_height(job: Job, course: Course, poses: Floats) -> None:
    """Heights are fitted without end. The floor then moves as it must to keep them in range."""
    goal, window, position = begin(job, ZERO + c.HEIGHT), job.window, course.position
    clearance, lift = window.lowest - position[1], 0
    if goal.keeps:
        lift = round((window.position[1] - position[1]) / c.LIFT_MM)
    elif not -BELOW_FLOOR_MM < clearance < ABOVE_FLOOR_MM:
        lift = round(max(min(clearance / c.LIFT_MM, c.MAX_LIFT), -c.MAX_LIFT))
    position[1] += lift * c.LIFT_MM
    for frame in range(goal.frames):
        goal.target[1, frame] = poses[frame, 0, 1] - position[1]
        goal.limits[frame] = 1 / (course.path_bound * course.path_bound)
    start = course.height if window.kind <= c.KEY else c.HEIGHTS // 2
    goal.places[0] = start - lift * c.HEIGHTS_A_LIFT
    fit_curve(job)
    for frame in range(goal.frames):
        error = (position[1] + goal.path[1, frame] - poses[frame, 0, 1]) * goal.weights[frame]
        goal.root_errors[1, frame] = error * goal.in_world
        poses[frame, 0, 1] = position[1] + goal.path[1, frame]

    heights, count, moved = job.curves[c.HEIGHT].places, goal.count, -lift
    position[1] += goal.knots[count, 1] - (heights[count] - c.HEIGHTS_BELOW_FLOOR) * c.HEIGHT_MM
    for knot in range(1 if window.kind == c.PLAIN and count else 0, count + 1):
        highest = heights[knot] // c.HEIGHTS_A_LIFT
        wanted = min(max(0, highest + 1 - c.HEIGHTS // c.HEIGHTS_A_LIFT), highest)
        course.lifts[knot] = min(max(wanted - moved, -c.MAX_LIFT), c.MAX_LIFT)
        moved += course.lifts[knot]
        heights[knot] -= moved * c.HEIGHTS_A_LIFT
    course.height = heights[count]
    window.position[1] = position[1] = position[1] + moved * c.LIFT_MM
