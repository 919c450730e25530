"""`--method compact`: bone by bone, each fitted against its decoded parent.

Of the curves that meet the tolerance, a bone gets the one with the best score: its tokens, plus
its summed error at a price in millimetres per token.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.compact import (
    BONE_LENGTHS,
    GRID_RADIUS,
    GRID_SIZES,
    GRID_STARTS,
    JOINT_COUNT,
    NO_KNOT,
    PARENTS,
    Directions,
    all_points,
    neighbours,
)
from posetok.codec.curve import (
    MEAN,
    NEIGHBOURS,
    Curve,
    cost_between,
    find_nearest_points,
    nearest,
    neighbour,
    new_scratch,
    place,
    position,
    summed_error,
    trace,
    trace_all,
    worst_error,
)
from posetok.codec.grammar import Fitted, Search, measure_windows, poses_of
from posetok.codec.jit import NO, ONE, TWO, YES, ZERO, Record, array_field, entry, kernel
from posetok.codec.knots import (
    GAIN,
    grow,
    lower_mean,
    lower_worst,
    meets_tolerance,
    prune,
    restore,
    save,
    spread,
    spread_time,
)
from posetok.pose.track import Windows

_WINNER = ONE  # a slot for `save`
_RADII = 1000 * np.array(BONE_LENGTHS)
_SIZES, _STARTS, PARENT_OF = np.array(GRID_SIZES), np.array(GRID_STARTS), np.array(PARENTS)


class Pose(Record):
    """One window's joints, in millimetres."""

    truth: NDArray[np.float64] = array_field("f8", JOINT_COUNT, MAX_WINDOW_FRAMES, 3)
    decoded: NDArray[np.float64] = array_field("f8", JOINT_COUNT, MAX_WINDOW_FRAMES, 3)
    price: float  # the error that a token is worth


class CompactSearch(Search):
    def fit(self, batches: list[Windows]) -> Fitted:
        bound, most = self.settings.bound_mm or 0, self.settings.most_knots
        knots, is_timed = fit_directions(poses_of(batches), bound, most)
        return Fitted(
            *knots.token_ids(is_timed),
            knots.is_knot,
            lambda: measure_windows(knots.poses(), batches),
        )


def fit_directions(
    poses: NDArray[np.float32], tolerance_mm: float, most_knots: int
) -> tuple[Directions, NDArray[np.bool_]]:
    """The knots, and which of them need a time token."""
    frames = poses.shape[1]
    scratch = new_scratch(frames, tolerance_mm, **_tables())
    # This price keeps the mean error near a third of the tolerance.
    window = Pose.new(price=tolerance_mm * tolerance_mm / 21)
    paths = 1000 * poses.swapaxes(1, 2).astype(np.float64, "C")
    points = np.full(paths.shape[:3], NO_KNOT, np.int16)
    is_timed = np.zeros(points.shape, np.bool_)
    fit_bones(scratch, window, paths, min(most_knots, frames), points, is_timed)
    return Directions(points), is_timed


@cache
def _tables() -> dict[str, NDArray[np.number]]:
    """Every grid point in millimetres from its bone's start, and the points around it."""
    steps = np.repeat(1000 * np.array(BONE_LENGTHS) / GRID_RADIUS, GRID_SIZES)
    around = [neighbours(size, NEIGHBOURS) for size in GRID_SIZES[1:]]
    return {"grid": all_points() * steps[:, None], "grid_neighbours": np.concatenate(around)}


@entry
def fit_bones(
    scratch: NDArray[np.void],
    joints: NDArray[np.void],
    paths: NDArray[np.float64],
    most: int,
    points: NDArray[np.int16],
    is_timed: NDArray[np.bool_],
) -> None:
    """Write the knots of (N, 17, W, 3) paths, in mm, into the two (N, 17, W) arrays."""
    c: Curve = scratch[0]
    pose: Pose = joints[0]
    for window in range(len(paths)):
        for joint in range(JOINT_COUNT):
            for frame in range(c.frames):
                for axis in range(3):
                    pose.truth[joint, frame, axis] = paths[window, joint, frame, axis]
        joint, look_ahead = ONE, NO
        while joint < JOINT_COUNT:
            _fit_bone(c, pose, joint, most, look_ahead)
            # A narrow miss may be the parent's doing. Looking ahead is slow and seldom needed,
            # so the first pass goes without.
            if not look_ahead and c.tolerance < worst_error(c) < 1.5 * c.tolerance:
                joint, look_ahead = ONE, YES
                continue
            for frame in range(c.frames):
                points[window, joint, frame], is_timed[window, joint, frame] = -1, False
                for axis in range(3):
                    miss = c.misses[frame, axis]
                    pose.decoded[joint, frame, axis] = pose.truth[joint, frame, axis] - miss
            for knot in range(1 if _is_still(c) else c.count):
                points[window, joint, c.times[knot]] = c.points[knot]
            knot = _next_anchor(c, ZERO)
            while knot < c.count - 1:
                is_timed[window, joint, c.times[knot]] = True
                knot = _next_anchor(c, knot)
            joint += 1


@kernel
def _fit_bone(c: Curve, pose: Pose, joint: int, most: int, look_ahead: bool) -> None:
    """Leave the best curve traced."""
    target, parent = c.target, PARENT_OF[joint]
    for frame in range(c.frames):
        for axis in range(3):
            target[frame, axis] = pose.truth[joint, frame, axis] - pose.decoded[parent, frame, axis]
    use_bone(c, joint)
    find_nearest_points(c, point_at_height(c, joint, target[0, 2]))
    # What more knots could gain is limited by the grid. A curve between its points can beat it
    # a little, but a bone that holds still is not given knots for that alone.
    rounding = _rounding_error(c)
    floor = 0.8 * rounding / pose.price
    _hold_still(c)
    best = _contend(c, pose, joint, math.inf, look_ahead)
    if best < math.inf and summed_error(c) <= 1.05 * rounding + 0.1 * c.frames:
        return

    # Evenly spread knots need no time tokens. From 24 on, not every count is worth a try.
    count = TWO
    while count <= most and count + floor < best:
        spread(c, count)
        trace_all(c)
        if worst_error(c) < 2 * c.tolerance and meets_tolerance(c, NO):
            lower_mean(c, NO)
            best = _contend(c, pose, joint, best, look_ahead)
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
            best = _contend(c, pose, joint, best, look_ahead)

    if best < math.inf:
        restore(c, _WINNER)
    elif most < c.frames:
        lower_worst(c)
    else:
        _knot_every_frame(c, pose, joint)


@kernel
def _contend(c: Curve, pose: Pose, joint: int, best: float, look_ahead: bool) -> float:
    """Keep the traced curve if it is the best so far; return the best score."""
    score = _tokens(c) + summed_error(c) / pose.price
    if score >= best or worst_error(c) > c.tolerance:
        return best
    if look_ahead and not curve_is_safe(c, pose, joint):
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
def _knot_every_frame(c: Curve, pose: Pose, joint: int) -> None:
    """This meets the tolerance whenever the parent's curve was safe."""
    c.count, above = c.frames, pose.decoded[PARENT_OF[joint]]
    for frame in range(c.frames):
        point = safe_point(c, pose, joint, frame, above[frame, 0], above[frame, 1], above[frame, 2])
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


@kernel
def use_bone(c: Curve, joint: int) -> None:
    c.radius, c.first_row = _RADII[joint], _STARTS[joint]


@kernel
def point_at_height(c: Curve, joint: int, z: float) -> int:
    """A point from which the walk to anything at this height is short."""
    return min(max(int((1 - z / c.radius) / 2 * _SIZES[joint]), 0), _SIZES[joint] - 1)


@kernel
def safe_point(
    c: Curve, pose: Pose, joint: int, frame: int, px: float, py: float, pz: float
) -> int:
    """With the parent at p: a point that lets this joint and all below meet the tolerance, or -1.

    A bone cannot stretch, so it cannot undo the part of its parent's error that lies along it.
    This leaves the lattice of some bone below in use.
    """
    truth = pose.truth
    x, y, z = truth[joint, frame, 0], truth[joint, frame, 1], truth[joint, frame, 2]
    use_bone(c, joint)
    closest = nearest(c, x - px, y - py, z - pz, point_at_height(c, joint, z - pz))
    for which in range(-1, NEIGHBOURS):
        use_bone(c, joint)
        point = closest if which < 0 else neighbour(c, closest, which)
        qx, qy, qz = position(c, point)
        scale = c.radius / math.sqrt(qx * qx + qy * qy + qz * qz)
        qx, qy, qz = px + scale * qx, py + scale * qy, pz + scale * qz
        error = math.sqrt((qx - x) * (qx - x) + (qy - y) * (qy - y) + (qz - z) * (qz - z))
        safe = error <= c.tolerance
        for child in range(joint + 1, JOINT_COUNT):
            if safe and PARENT_OF[child] == joint:
                safe = safe_point(c, pose, child, frame, qx, qy, qz) >= 0
        if safe:
            return point
    return -1


@kernel
def curve_is_safe(c: Curve, pose: Pose, joint: int) -> bool:
    """Whether the joints below can meet the tolerance in every frame of the traced curve."""
    truth, misses, safe = pose.truth, c.misses, True
    for child in range(joint + 1, JOINT_COUNT):
        for frame in range(c.frames):
            if safe and PARENT_OF[child] == joint:
                x = truth[joint, frame, 0] - misses[frame, 0]
                y = truth[joint, frame, 1] - misses[frame, 1]
                z = truth[joint, frame, 2] - misses[frame, 2]
                safe = safe_point(c, pose, child, frame, x, y, z) >= 0
    use_bone(c, joint)
    return safe
