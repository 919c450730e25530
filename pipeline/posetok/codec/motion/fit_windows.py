"""The search's outer loop: each window's heading, floor and path, and then its joints."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import ZERO, Record, array_field, entry, kernel
from posetok.codec.motion import constants as c
from posetok.codec.motion import vectors as v
from posetok.codec.motion.fit_curve import Bench, nearest
from posetok.codec.motion.fit_joints import Job, Knots, Pose, begin, finish, fit_joints, turn_frames
from posetok.codec.motion.layout import Ints, Lattice, Skeleton
from posetok.codec.motion.vectors import Floats
from posetok.codec.pchip import limited

# The floor follows when the lowest joint stays this far above it, or gets this far below it.
ABOVE_FLOOR_MM, BELOW_FLOOR_MM = 600.0, 300.0
FLOOR_WINDOWS = 4  # at a video's start, in which its floor is looked for
DEEPEST_FLOOR_MM = 5000.0  # below the root at a video's start
STEADY_RADIANS = math.radians(4)  # the heading stays while the body faces within this of it

Ids = NDArray[np.int32]
sin_cos = kernel(c.sin_cos)


class Window(Record):
    """What numpy can work out for all windows at once, and what the search decides beside knots."""

    first_facing: Floats = array_field("f8", 2)
    last_facing: Floats = array_field("f8", 2)  # zero where the body faces no way
    lowest: float
    travels: bool
    rotations: bool
    fingers: bool
    kind: int
    turn: int
    leap_turn: int
    leap_count: int
    leap: Ids = array_field("i4", c.MAX_LEAP_STEPS)
    # Where the decoder stands as the window starts, in the input's axes, on its last floor.
    position: Floats = array_field("f8", 3)
    facing: Floats = array_field("f8", 2)


class Course(Record):
    """Where the last window ended. The origin's facing and the position are in the input's axes."""

    path_bound: float
    in_world: bool
    heading: int
    last_turn: int
    height: int
    facing: Floats = array_field("f8", 2)
    position: Floats = array_field("f8", 3)  # with the floor's height in the middle


class Memory(NamedTuple):
    """What the search works in. Each of the first four is an array of one record."""

    course: Any
    goal: Any
    spline: Any
    best: Any
    child_axes: Floats
    pose: Pose
    headings: Floats  # (W, 2): each frame's facing
    last_places: Ints
    last_slopes: Floats
    slopes: Floats


class Batch(NamedTuple):
    """N windows. The search replaces poses and rotations by what its knots decode to."""

    windows: Any
    poses: Floats  # (N, W, J, 3) from the root, whose own row is its path
    turns: Floats  # (N, W, J, 4); W is 0 if no window has rotations or fingers
    path_weights: Floats  # (N, W)
    places: Ids  # (N, curves, W + 1)
    counts: Ids  # (N, curves); -1 where a curve has no value
    lifts: Ids  # (N, W + 1): of the floor, before each height
    wakes: NDArray[np.bool_]  # (N, curves): whether the first place is new
    errors: NDArray[np.float32]  # (N, 2, W, J): of places in mm, and of rotations in degrees


@entry
def fit_windows(
    lattice: Lattice, skeleton: Skeleton, memory: Memory, batch: Batch, keep: bool
) -> None:
    """With `keep`, the given turns and floors stay, and so do knots that meet their bounds."""
    course, slopes, last_places = memory.course[0], memory.last_slopes, memory.last_places
    bench = Bench(memory.goal[0], memory.spline[0], memory.best[0], memory.child_axes)
    for index in range(len(batch.windows)):
        window, pose, counts = batch.windows[index], batch.poses[index], batch.counts[index]
        if window.kind == c.RESUME and not _leap(lattice, course, window, pose):
            window.kind = c.START
        if window.kind == c.START:
            _start(course, batch, index)
        if not keep:
            window.turn = _turn_to(course, window.last_facing, STEADY_RADIANS)
        window.facing[0], window.facing[1] = _facing(course, course.heading * c.TURN_STEP)
        _headings(course, window, memory.headings)

        places = batch.places[index]
        knots = Knots(places, counts, last_places, slopes, memory.slopes, window.kind, keep)
        modes = window.rotations, window.fingers, window.travels, course.in_world
        job = Job(lattice, skeleton, bench, memory.pose, knots, *modes)
        for frame in range(len(pose)):
            for axis in range(3):
                memory.pose.root_errors[frame, axis] = 0.0
        if window.travels:
            _fit_ground(job, course, window, pose, batch.path_weights[index])
            _fit_height(job, course, window, pose, batch.lifts[index])
        turn_frames(job, memory.headings, pose, batch.turns[index], True)
        fit_joints(job)
        _measure(job, batch.errors[index])
        turn_frames(job, memory.headings, pose, batch.turns[index], False)

        for curve in range(len(counts)):
            batch.wakes[index, curve] = last_places[curve] < 0 and curve >= c.PATH_CURVES
            last_places[curve] = places[curve, counts[curve]] if counts[curve] >= 0 else -1
            for axis in range(3):
                slopes[curve, axis] = memory.slopes[curve, axis]
        sin, cos = sin_cos(window.turn * c.TURN_STEP)
        x, z = slopes[c.GROUND, 0], slopes[c.GROUND, 2]
        slopes[c.GROUND, 0], slopes[c.GROUND, 2] = x * cos - z * sin, x * sin + z * cos
        course.heading = (course.heading + window.turn) % (2 * c.MAX_TURN)
        course.last_turn = window.turn


@kernel
def _measure(job: Job, errors: NDArray[np.float32]) -> None:
    """A finger's are in its hand's frame. The root's place is left to the caller."""
    skeleton, pose = job.skeleton, job.pose
    for joint in range(len(skeleton.parents)):
        wrist = joint
        while skeleton.is_shaped[wrist]:
            wrist = skeleton.parents[wrist]
        for frame in range(errors.shape[1]):
            ours, theirs = v.at(pose.decoded[joint], frame), v.at(pose.given[joint], frame)
            back = v.inverse(v.turn_at(pose.given_turns[wrist], frame))
            turn = v.turn_at(pose.turns[wrist], frame)
            if wrist != joint:
                ours = v.plus(ours, v.at(pose.decoded[wrist], frame), -1.0)
                ours = v.rotate(v.inverse(turn), ours)
                theirs = v.rotate(back, v.plus(theirs, v.at(pose.given[wrist], frame), -1.0))
            elif job.rotations:
                x, y, z, w = v.multiply(back, turn)
                half = v.angle_of(math.sqrt(x * x + y * y + z * z), abs(w))
                errors[1, frame, joint] = w if math.isnan(w) else half * (360 / math.pi)
            error = v.plus(ours, theirs, -1.0)
            shifted = v.plus(error, v.at(pose.root_errors, frame), 1.0 * (wrist == joint))
            errors[0, frame, joint] = math.sqrt(max(v.dot(error, error), v.dot(shifted, shifted)))


@kernel
def _start(course: Course, batch: Batch, index: int) -> None:
    windows = batch.windows
    course.heading, floor = 0, windows[index].lowest
    course.facing[0], course.facing[1] = windows[index].first_facing
    for later in range(index + 1, min(index + FLOOR_WINDOWS, len(windows))):
        if windows[later].kind != c.PLAIN:
            break
        floor = min(floor, windows[later].lowest)
    floor = max(floor, batch.poses[index, 0, 0, 1] - DEEPEST_FLOOR_MM)
    course.position[0], course.position[1], course.position[2] = 0.0, floor, 0.0


@kernel
def _leap(lattice: Lattice, course: Course, window: Window, pose: Floats) -> bool:
    """Turn and step over a gap, to where the root is a frame before the window, if that is near."""
    window.leap_turn = _turn_to(course, window.first_facing, 0.0)
    course.heading = (course.heading + window.leap_turn) % (2 * c.MAX_TURN)
    if not window.travels:
        return True
    (sin, cos), position = _facing(course, course.heading * c.TURN_STEP), course.position
    for step in range(c.MAX_LEAP_STEPS):
        x = 2 * pose[0, 0, 0] - pose[1, 0, 0] - position[0]
        z = 2 * pose[0, 0, 2] - pose[1, 0, 2] - position[2]
        if math.sqrt(x * x + z * z) < 0.75 * lattice.ring_steps[c.GROUND]:
            window.leap_count = step
            return abs(pose[0, 0, 1] - position[1]) < c.MAX_LIFT * c.LIFT_MM
        place = nearest(lattice, ZERO + c.GROUND, x * cos - z * sin, 0.0, x * sin + z * cos)
        window.leap[step] = place
        position[0] += lattice.places[place, 0] * cos + lattice.places[place, 2] * sin
        position[2] += lattice.places[place, 2] * cos - lattice.places[place, 0] * sin
    return False


@kernel
def _facing(course: Course, heading: float) -> tuple[float, float]:
    """A heading's direction (x, z) in the input's axes."""
    (sin, cos), (x, z) = sin_cos(heading), course.facing
    return sin * z + cos * x, cos * z - sin * x


@kernel
def _turn_to(course: Course, facing: Floats, dead_zone: float) -> int:
    (sin, cos), (x, z) = _facing(course, course.heading * c.TURN_STEP), facing
    angle = v.angle_of(x * cos - z * sin, x * sin + z * cos)
    return round(angle / c.TURN_STEP) if abs(angle) > dead_zone else 0


@kernel
def _headings(course: Course, window: Window, headings: Floats) -> None:
    """The heading is a curve of one knot."""
    turn, frames = float(window.turn), len(headings)
    slope = limited(float(course.last_turn), turn) if window.kind == c.PLAIN else turn
    for frame in range(frames):
        if turn or frame == 0:
            u = (frame + 1) / frames
            steps = course.heading + turn * u + (slope - turn) * u * (1 - u) * (1 - u)
            headings[frame, 0], headings[frame, 1] = _facing(course, steps * c.TURN_STEP)
        else:
            headings[frame, 0], headings[frame, 1] = headings[0, 0], headings[0, 1]


@kernel
def _fit_ground(job: Job, course: Course, window: Window, pose: Floats, weights: Floats) -> None:
    """It leaves each frame's error in the goal's target, for the height to make room for."""
    goal, spline, position = begin(job, ZERO + c.GROUND), job.bench.spline, course.position
    goal.kind, (sin, cos) = window.kind, window.facing
    limit = 1 / (course.path_bound * course.path_bound - 0.3 * c.HEIGHT_MM * c.HEIGHT_MM)
    for frame in range(goal.frames):
        x, z = pose[frame, 0, 0] - position[0], pose[frame, 0, 2] - position[2]
        goal.target[frame, 0], goal.target[frame, 2] = x * cos - z * sin, x * sin + z * cos
        goal.target[frame, 1], goal.weights[frame], goal.limits[frame] = 0.0, weights[frame], limit
    spline.places[0] = job.lattice.ring_starts[job.lattice.curve_rings[c.GROUND]]
    finish(job)

    origin_x, origin_z, knots, count = position[0], position[2], spline.knots, spline.count
    window.position[0] = origin_x + knots[0, 0] * cos + knots[0, 2] * sin
    window.position[2] = origin_z + knots[0, 2] * cos - knots[0, 0] * sin
    position[0] += knots[count, 0] * cos + knots[count, 2] * sin
    position[2] += knots[count, 2] * cos - knots[count, 0] * sin
    for frame in range(goal.frames):
        x, z = spline.path[frame, 0], spline.path[frame, 2]
        decoded = origin_x + x * cos + z * sin, 0.0, origin_z + z * cos - x * sin
        for axis in (0, 2):
            error = (decoded[axis] - pose[frame, 0, axis]) * weights[frame]
            job.pose.root_errors[frame, axis] = error if job.in_world else 0.0
            pose[frame, 0, axis] = decoded[axis]
        x, z = x - goal.target[frame, 0], z - goal.target[frame, 2]
        goal.target[frame, 0], goal.target[frame, 2] = math.sqrt(x * x + z * z), 0.0


@kernel
def _fit_height(job: Job, course: Course, window: Window, pose: Floats, lifts: Ids) -> None:
    """Heights are fitted without end. The floor then moves as it must to keep them in range."""
    goal, spline, position = begin(job, ZERO + c.HEIGHT), job.bench.spline, course.position
    clearance, lift = window.lowest - position[1], 0
    if job.knots.keep:
        lift = round((window.position[1] - position[1]) / c.LIFT_MM)
    elif not -BELOW_FLOOR_MM < clearance < ABOVE_FLOOR_MM:
        lift = round(max(min(clearance / c.LIFT_MM, c.MAX_LIFT), -c.MAX_LIFT))
    position[1] += lift * c.LIFT_MM
    for frame in range(goal.frames):
        goal.target[frame, 1] = pose[frame, 0, 1] - position[1]
        goal.limits[frame] = 1 / (course.path_bound * course.path_bound)
    start = course.height if window.kind <= c.KEY else c.HEIGHTS // 2
    goal.kind, spline.places[0] = window.kind, start - lift * c.HEIGHTS_A_LIFT
    finish(job)
    for frame in range(goal.frames):
        error = (position[1] + spline.path[frame, 1] - pose[frame, 0, 1]) * goal.weights[frame]
        job.pose.root_errors[frame, 1] = error if job.in_world else 0.0
        pose[frame, 0, 1] = position[1] + spline.path[frame, 1]

    row, count, moved = job.knots.places[c.HEIGHT], spline.count, -lift
    position[1] += spline.knots[count, 1] - (row[count] - c.HEIGHTS_BELOW_FLOOR) * c.HEIGHT_MM
    for knot in range(1 if window.kind == c.PLAIN and count else 0, count + 1):
        highest = row[knot] // c.HEIGHTS_A_LIFT
        wanted = min(max(0, highest + 1 - c.HEIGHTS // c.HEIGHTS_A_LIFT), highest)
        lifts[knot] = min(max(wanted - moved, -c.MAX_LIFT), c.MAX_LIFT)
        moved += lifts[knot]
        row[knot] -= moved * c.HEIGHTS_A_LIFT
    course.height = row[count]
    window.position[1] = position[1] = position[1] + moved * c.LIFT_MM
