"""How `curvature`, `fit` and `compact` choose their knots."""

import math
from abc import abstractmethod
from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec import compact, knots
from posetok.codec.grammar import Errors, Fitted, Floats, Search
from posetok.codec.jit import NO, ONE, TWO, YES, ZERO, Record, array_field, entry, kernel
from posetok.codec.knots import NEIGHBOURS, Curve, Vector, minus, row, store, worst_error
from posetok.codec.lexicon import JOINT_COUNT
from posetok.codec.xyz import LEVELS, RANGE_M, Knots, quantize
from posetok.pose.track import Windows

Paths = NDArray[np.float64]

_LARGEST = np.finfo(np.float32).max
_WINNER = ONE  # a slot for `save`
_RADII = 1000 * np.array(compact.BONE_LENGTHS)
_SIZES, _STARTS, _PARENTS = np.array([compact.GRID_SIZES, compact.GRID_STARTS, compact.PARENTS])


class KnotSearch(Search):
    @abstractmethod
    def knots(self, poses: Floats) -> Knots | compact.Directions: ...

    def fit(self, batches: list[Windows]) -> Fitted:
        chosen = self.knots(np.concatenate([batch.poses for batch in batches]))

        def measure() -> Errors:
            decoded, windows = chosen.poses(), Windows.joined(batches)
            errors = _distances_mm(decoded, windows.poses)
            if (source := windows.channels.get("source")) is None:
                return errors, None
            # These windows hold no travel, so the source is centred.
            return errors, _distances_mm(decoded - decoded[:, :, :1], source - source[:, :, :1])

        return Fitted(*chosen.token_ids(), chosen.is_knot, measure)


def _distances_mm(decoded: NDArray[np.floating], poses: NDArray[np.floating]) -> Floats:
    squares = np.square(decoded.astype(np.float64) - poses)
    metres = np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
    return (1000 * metres).clip(max=1e30).astype(np.float32)


class Curvature(KnotSearch):
    """Puts knots where a joint accelerates most."""

    def knots(self, poses: Floats) -> Knots:
        (count, frames, joints, _), settings = poses.shape, self.settings
        is_knot = np.zeros((count, joints, frames), np.bool_)
        samples, scratch = np.empty((is_knot.size, 3), np.float32), np.empty(frames, np.float32)
        limits = float(settings.tau_low), float(settings.tau_high), settings.most_knots - 2
        choose_knots(np.ascontiguousarray(poses), *limits, scratch, is_knot, samples)
        return Knots(is_knot, quantize(samples[: np.count_nonzero(is_knot)]))


@entry
def choose_knots(
    poses: NDArray[np.float32],
    tau_low: float,
    tau_high: float,
    most_inner: int,
    curvature: NDArray[np.float32],
    is_knot: NDArray[np.bool_],
    samples: NDArray[np.float32],
) -> None:
    """Set the knots of (N, W, J, 3) poses in (N, J, W), and list the poses' values at them."""
    frames, listed = poses.shape[1], 0
    for window in range(len(poses)):
        for joint in range(poses.shape[2]):
            pose, chosen, peak = poses[window], is_knot[window, joint], 0.0
            for frame in range(1, frames - 1):
                curvature[frame] = _curvature(pose, frame, joint)
                peak = max(peak, curvature[frame])
            wanted = 0 if peak < tau_low else min(2, most_inner) if peak < tau_high else most_inner
            chosen[0] = chosen[frames - 1] = True
            for _ in range(min(wanted, frames - 2)):
                sharpest, most = 0, np.float32(0)
                for frame in range(1, frames - 1):
                    if curvature[frame] >= most:  # of two equal frames, the later
                        sharpest, most = frame, curvature[frame]
                chosen[sharpest], curvature[sharpest] = True, -1
            for frame in range(frames):
                for axis in range(3):
                    samples[listed, axis] = pose[frame, joint, axis]
                listed += chosen[frame]


@kernel
def _curvature(pose: NDArray[np.float32], frame: int, joint: int) -> np.float32:
    """In float32. What overflows ranks above all else, and NaN above that."""
    total = np.float32(0)
    for axis in range(3):
        here = pose[frame, joint, axis]
        change = (pose[frame + 1, joint, axis] - here) - (here - pose[frame - 1, joint, axis])
        total += change * change
    return min(np.sqrt(total), _LARGEST) if total == total else np.float32(np.inf)


class Fit(KnotSearch):
    """Finds the fewest knots that keep every frame within a tolerance, for each joint alone."""

    def knots(self, poses: Floats) -> Knots:
        count, frames, joints, _ = poses.shape
        tolerance, step = self.settings.bound_mm or 0, 2000 * RANGE_M / (LEVELS - 1)
        scratch = knots.new_scratch(frames, tolerance, step=step)
        # What is out of range is fitted as clipped: no number of knots would reach it.
        inside = poses.swapaxes(1, 2).astype(np.float64, "C").clip(-RANGE_M, RANGE_M)
        paths = 1000 * (inside.reshape(-1, frames, 3) + RANGE_M)
        points = np.full((count, joints, frames), -1, np.int32)
        fit_paths(scratch, paths, min(self.settings.most_knots, frames), points.reshape(-1, frames))
        is_knot = points >= 0
        return Knots(is_knot, (points[is_knot][:, None] >> [0, 8, 16] & 255).astype(np.uint8))


@entry
def fit_paths(scratch: NDArray[np.void], paths: Paths, most: int, points: NDArray) -> None:
    """Write the knots of (curves, W, 3) paths, in mm from level 0, into (curves, W) points."""
    c: Curve = scratch[0]
    for path in range(len(paths)):
        for frame in range(c.frames):
            store(c.target, frame, row(paths[path], frame))
        knots.find_nearest_points(c, ZERO)
        knots.fewest_knots(c, most)
        for knot in range(c.count):
            points[path, c.times[knot]] = c.points[knot]


class Pose(Record):
    """One window's joints, in millimetres."""

    truth: Paths = array_field("f8", JOINT_COUNT, MAX_WINDOW_FRAMES, 3)
    decoded: Paths = array_field("f8", JOINT_COUNT, MAX_WINDOW_FRAMES, 3)
    price: float  # the error that a token is worth
    looks_ahead: bool  # whether a curve must leave room for the joints below


class Compact(KnotSearch):
    """Goes bone by bone, and fits each against its decoded parent.

    Of the curves that meet the tolerance, a bone gets the one with the best score: its tokens, plus
    its summed error at a price in millimetres per token.
    """

    def knots(self, poses: Floats) -> compact.Directions:
        frames, tolerance = poses.shape[1], self.settings.bound_mm or 0
        scratch = knots.new_scratch(frames, tolerance, **_grids())
        window = Pose.new(price=tolerance * tolerance / 21)  # The mean error is then near a third.
        paths = 1000 * poses.swapaxes(1, 2).astype(np.float64, "C")
        points, is_timed = np.full(paths.shape[:3], -1, np.int16), np.zeros(paths.shape[:3], bool)
        fit_bones(scratch, window, paths, min(self.settings.most_knots, frames), points, is_timed)
        return compact.Directions(points, is_timed)


@cache
def _grids() -> dict[str, NDArray[np.number]]:
    """Every grid point in millimetres from its bone's start, and the points around it."""
    points = compact.all_points() * np.repeat(_RADII / compact.GRID_RADIUS, _SIZES)[:, None]
    around = [compact.neighbours(size, NEIGHBOURS) for size in compact.GRID_SIZES[1:]]
    return {"grid": points, "grid_neighbours": np.concatenate(around)}


@entry
def fit_bones(
    scratch: NDArray, joints: NDArray, paths: Paths, most: int, points: NDArray, timed: NDArray
) -> None:
    """Write the knots of (N, 17, W, 3) paths, in mm, into the two (N, 17, W) arrays."""
    c: Curve = scratch[0]
    pose: Pose = joints[0]
    for window in range(len(paths)):
        for joint in range(JOINT_COUNT):
            for frame in range(c.frames):
                store(pose.truth[joint], frame, row(paths[window, joint], frame))
        joint, pose.looks_ahead = ONE, NO
        while joint < JOINT_COUNT:
            _fit_bone(c, pose, joint, most)
            # A narrow miss may be the parent's doing. Looking ahead is slow and seldom needed,
            # so the first pass goes without.
            if not pose.looks_ahead and c.tolerance < worst_error(c) < 1.5 * c.tolerance:
                joint, pose.looks_ahead = ONE, YES
                continue
            for frame in range(c.frames):
                points[window, joint, frame], timed[window, joint, frame] = compact.NO_KNOT, False
                store(pose.decoded[joint], frame, _traced(c, pose, joint, frame))
            for knot in range(c.count - _is_still(c)):
                points[window, joint, c.times[knot]] = c.points[knot]
            knot = _next_anchor(c, ZERO)
            while knot < c.count - 1:
                timed[window, joint, c.times[knot]], knot = True, _next_anchor(c, knot)
            joint += 1


@kernel
def _fit_bone(c: Curve, pose: Pose, joint: int, most: int) -> None:
    """Leave the best curve traced."""
    truth, above = pose.truth[joint], pose.decoded[_PARENTS[joint]]
    for frame in range(c.frames):
        store(c.target, frame, minus(row(truth, frame), row(above, frame)))
    knots.find_nearest_points(c, _use_bone(c, joint, c.target[0, 2]))
    # What more knots could gain is limited by the grid. A curve between its points can beat it
    # a little, but a bone that holds still is not given knots for that alone.
    rounding = 0.0
    for frame in range(c.frames):
        nearest = knots.position(c, c.nearest[frame])
        rounding += math.sqrt(knots.squared_distance(nearest, row(c.target, frame)))
    floor = 0.8 * rounding / pose.price
    _hold_still(c)
    best = _contend(c, pose, joint, math.inf)
    if best < math.inf and knots.summed_error(c) <= 1.05 * rounding + 0.1 * c.frames:
        return

    # Evenly spread knots need no time tokens. From 24 on, not every count is worth a try.
    count = TWO
    while count <= most and count + floor < best:
        knots.spread(c, count)
        knots.trace_all(c)
        if worst_error(c) < 2 * c.tolerance and knots.meets_tolerance(c, NO):
            knots.lower_mean(c, NO)
            best = _contend(c, pose, joint, best)
        count = count + 1 if count == most else min(count + 1 + count // 24, most)

    knots.spread(c, TWO)
    knots.trace_all(c)
    pruned = False
    # Then knots at times of their own. One more costs two tokens, and must promise to save one.
    while c.count < most and _tokens(c) + 3 + floor < best:
        if knots.grow(c):
            if c.count > 8 and not pruned:
                knots.prune(c)
            pruned = True
            knots.lower_mean(c, YES)
            best = _contend(c, pose, joint, best)

    if best < math.inf:
        knots.restore(c, _WINNER)
    elif most < c.frames:
        knots.lower_worst(c)
    else:  # A knot in every frame meets the tolerance whenever the parent left room.
        c.count = c.frames
        for frame in range(c.frames):
            point = _safe_point(c, pose, joint, frame, row(above, frame))
            _use_bone(c, joint, 0.0)
            knots.place(c, frame, frame, point if point >= 0 else c.nearest[frame])
        knots.trace_all(c)


@kernel
def _contend(c: Curve, pose: Pose, joint: int, best: float) -> float:
    """Keep the traced curve if it is the best so far; return the best score."""
    score = _tokens(c) + knots.summed_error(c) / pose.price
    is_best = score < best and worst_error(c) <= c.tolerance
    for child in range(joint + 1, JOINT_COUNT if pose.looks_ahead else 0):
        for frame in range(c.frames if _PARENTS[child] == joint else 0):
            start = _traced(c, pose, joint, frame)
            is_best = is_best and _safe_point(c, pose, child, frame, start) >= 0
    _use_bone(c, joint, 0.0)
    if is_best:
        knots.save(c, _WINNER)
    return score if is_best else best


@kernel
def _hold_still(c: Curve) -> None:
    """The best single knot, as two that are alike."""
    total = 0.0, 0.0, 0.0
    for frame in range(c.frames):
        total = knots.plus(total, row(c.target, frame), 1.0)
    centre = knots.nearest(c, knots.scaled(total, 1 / c.frames), c.nearest[c.frames // 2])
    c.count, c.power = 2, knots.MEAN
    best, budget = centre, math.inf
    for which in range(-1, NEIGHBOURS):
        point = centre if which < 0 else knots.neighbour(c, centre, which)
        knots.place(c, ZERO, ZERO, point)
        knots.place(c, ONE, c.frames - 1, point)
        if knots.trace(c, ZERO, ONE, budget):
            best, budget = point, knots.GAIN * knots.cost_between(c, ZERO, ONE)
            if worst_error(c) > 2 * c.tolerance:
                break
    knots.place(c, ZERO, ZERO, best)
    knots.place(c, ONE, c.frames - 1, best)


@kernel
def _traced(c: Curve, pose: Pose, joint: int, frame: int) -> Vector:
    """Where the traced curve puts the joint."""
    return minus(row(pose.truth[joint], frame), row(c.misses, frame))


@kernel
def _is_still(c: Curve) -> bool:
    return c.count == 2 and c.points[0] == c.points[1]


@kernel
def _next_anchor(c: Curve, first: int) -> int:
    """The furthest knot such that those before it are evenly spread, and so need no time."""
    for last in range(c.count - 1, first + 1, -1):
        start, end, steps = c.times[first], c.times[last], last - first
        for step in range(1, steps):
            if c.times[first + step] != knots.spread_time(start, end, step, steps):
                break
        else:
            return last
    return first + 1


@kernel
def _tokens(c: Curve) -> int:
    tokens, knot = c.count - _is_still(c), _next_anchor(c, ZERO)
    while knot < c.count - 1:
        tokens, knot = tokens + 1, _next_anchor(c, knot)
    return tokens


@kernel
def _use_bone(c: Curve, joint: int, z: float) -> int:
    """Take up its lattice. Returns a point from which the walk to anything at height z is short."""
    c.radius, c.first_row = _RADII[joint], _STARTS[joint]
    return min(max(int((1 - z / c.radius) / 2 * _SIZES[joint]), 0), _SIZES[joint] - 1)


@kernel
def _safe_point(c: Curve, pose: Pose, joint: int, frame: int, start: Vector) -> int:
    """With the parent at `start`: a point that lets this joint and all below be met, or -1.

    A bone cannot stretch, so it cannot undo the part of its parent's error that lies along it.
    This leaves the lattice of some bone below in use.
    """
    truth = row(pose.truth[joint], frame)
    closest = knots.nearest(c, minus(truth, start), _use_bone(c, joint, truth[2] - start[2]))
    for which in range(-1, NEIGHBOURS):
        _use_bone(c, joint, 0.0)
        point = closest if which < 0 else knots.neighbour(c, closest, which)
        bone = knots.position(c, point)
        end = knots.plus(start, bone, c.radius / math.sqrt(knots.dot(bone, bone)))
        is_safe = math.sqrt(knots.squared_distance(end, truth)) <= c.tolerance
        for child in range(joint + 1, JOINT_COUNT):
            if is_safe and _PARENTS[child] == joint:
                is_safe = _safe_point(c, pose, child, frame, end) >= 0
        if is_safe:
            return point
    return -1
