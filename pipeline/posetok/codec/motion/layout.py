"""A body's curves, and the places that their knots can take. Both are part of the format.

Most places lie on evenly spaced rings, and evenly around each ring. A bone's rings circle its usual
direction, and the ground's circle the last knot. A height is a ring of one place.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.body.rotations import Array, cross, dot, normalized
from posetok.codec.motion import constants as c
from posetok.codec.motion.constants import NO_CURVE, NO_JOINT, NO_PLACE, sin_cos

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]

_FEWEST_RINGS = 24  # so that even the shortest bone turns in small steps
_MOST_RINGS, _MOST_AIM_RINGS = 400, 180
_USUAL_RINGS, _USUAL_AIM_RINGS, _USUAL_AIM_DEGREES = 32, 20, 70
# The spacing and the rings of steps. A table's root must leave room for its other joints' errors.
_GROUND, _TABLE_GROUND = (20.0, 66), (14.0, 94)
# The usual steps fill an ellipse: how far ahead its centre lies, and its half length and width.
_USUAL_STEPS_MM = 400, 760, 200
_HELD_MM = 16.0  # how far one step of a rotation may move the joints that it holds
_FEWEST_TWISTS, _FEWEST_HINGE_STEPS, _MOST_STEPS = 60, 120, 360  # in a whole turn
_MOST_SLIDE_STEPS = 2000
_LONGEST_HELD = 1.6  # a bone leads its joint only if nothing that it swings is this much longer
_SMALL_RING = 6  # places, which are never thinned
_FEW_PLACES = 600  # nor is a curve with so few usual ones, where it would save little
_FARTHEST_HINGE = 12  # the search looks no further down a chain


class Mode(NamedTuple):
    """What a keyframe says that its windows hold."""

    rotations: bool
    fingers: bool


class Chart(NamedTuple):
    """The places of one curve."""

    shape: int
    axes: Array  # rows: towards angle 0, towards a quarter turn, and the pole or the axis
    step: float  # from ring to ring: in radians on a sphere, else in mm
    sizes: Ints  # of the rings
    places: Array
    is_usual: Mask  # whether one token names it, rather than two


class Curve(NamedTuple):
    role: int
    joint: int  # after which its tokens are named
    chart: Chart


class Layout:
    """Which curves a body has. A list by joint gives a curve's number, or NO_CURVE."""

    def __init__(self, body: Body) -> None:
        self.body, joints = body, range(len(body.joints))
        self.lengths = 1000 * np.array(body.lengths) / body.size
        self.offsets = 1000 * body.offsets / body.size
        self.always_rotates = bool(body.axes.any())  # so that every pose is one that it can take
        self.hands = [hand for hand in body.hands if all(map(self._is_simple_finger, hand.fingers))]
        self.wrists = [hand.wrist for hand in self.hands]
        self.knuckles = [finger[0] for hand in self.hands for finger in hand.fingers]
        self.finger_joints = [joint for at in self.knuckles for joint in body.below(at)]
        self.kinds = ["shaped" if j in self.finger_joints else body.kinds[j] for j in joints]
        # The child whose bone gives a joint's direction. A joint without one has an aim.
        self.leads = [self._lead(joint) for joint in joints]
        self.axes = np.array([self._axis(joint) for joint in joints])

        ground = _ground_chart(*(_GROUND if body.is_built_in else _TABLE_GROUND))
        self.curves = [Curve(c.HEIGHT, 0, _height_chart()), Curve(c.GROUND, 0, ground)]
        self.curves += [
            Curve(c.BONE, joint, self._bone_chart(joint))
            for joint in joints
            if self.lengths[joint] and self.kinds[joint] != "shaped"
            if not (self.always_rotates and self._is_carried(joint))
        ]
        self.bone_count = len(self.curves)
        early = [j for j in joints if self.always_rotates or j in self.wrists]
        self.curves += [curve for joint in early for curve in self._rotation_curves(joint)]
        self.curves += [curve for joint in joints for curve in self._slide_curves(joint)]
        self.curves += [Curve(c.FINGER, at, self._finger_chart(at)) for at in self.knuckles]
        self._plain_count = len(self.curves)
        late = [joint for joint in joints if joint not in early]
        self.curves += [curve for joint in late for curve in self._rotation_curves(joint)]

        self.bones, self.aims = self._numbers(c.BONE), self._numbers(c.AIM)
        self.angles, self.fingers = self._numbers(c.TWIST, c.HINGE), self._numbers(c.FINGER)
        self.slides = self._numbers(c.SLIDE)  # the first of each joint's
        self.slide_counts = [self._slide_count(joint) for joint in joints]
        self.places = np.concatenate([curve.chart.places for curve in self.curves])
        self.first_places = [0, *accumulate(len(curve.chart.places) for curve in self.curves)]
        # A keyframe leaves out an aim or a twist that is at this place, as it is at rest.
        self.rests = [
            {c.AIM: first, c.TWIST: first + len(chart.places) // 2}.get(role, NO_PLACE)
            for first, (role, _, chart) in zip(self.first_places, self.curves, strict=False)
        ]
        # Sets of joints are the bits of a number.
        self.limbs = [sum(1 << below for below in body.below(joint)) for joint in joints]
        self.finger_bits = sum(1 << joint for joint in self.finger_joints)
        self.awake = lru_cache(4096)(self._awake)
        self.wakers = cache(self._wakers)
        self.thinned = cache(self._thinned)

    def _thinned(self, thinning: int) -> tuple[list[Ints], Ints]:
        """With fewer places around some rings: each curve's ring sizes, and the places kept."""
        all_sizes, numbers = [], []
        for first, (role, joint, chart) in zip(self.first_places, self.curves, strict=False):
            sizes = whole = chart.sizes
            is_tip = role in (c.GROUND, c.AIM) or (role == c.BONE and not self.body.children[joint])
            if thinning > 1 and is_tip and chart.is_usual.sum() > _FEW_PLACES:
                sizes = np.where(whole > _SMALL_RING, whole // thinning, whole)
                sizes += sizes % 2 > whole % 2  # only an odd ring has a place on the mirror's line
            rings, steps = ring_members(sizes)
            steps, half = steps * whole[rings] / sizes[rings], (1 - whole[rings] % 2) / 2
            steps = np.sign(steps) * (np.floor(np.abs(steps) + 0.5 - half) + half)
            all_sizes.append(sizes)
            numbers.append(first + (np.cumsum(whole) - (whole + 1) / 2)[rings] + steps)
        return all_sizes, np.concatenate(numbers).astype(np.int64)

    def curve_count(self, rotations: bool) -> int:
        """The curves that only rotations need come last."""
        return len(self.curves) if rotations else self._plain_count

    def _is_carried(self, joint: int) -> bool:
        """Whether its parent's rotation, where that is given, takes the place of its bone."""
        return self.body.rides[joint] and self.leads[self.body.parents[joint]] != joint

    def turning(self, mode: Mode) -> list[bool]:
        """The joints whose rotation the curves give. These carry their children."""
        hands = [*self.wrists, *self.finger_joints] if mode.fingers else []
        return [mode.rotations or joint in hands for joint in range(len(self.leads))]

    def needed(self, seen: Mask) -> Mask:
        """(..., J): the joints that are seen, or that carry one that is."""
        needed = seen.copy()
        for joint in range(len(self.leads) - 1, 0, -1):
            needed[..., self.body.parents[joint]] |= needed[..., joint]
        return needed

    def _wakers(self, mode: Mode) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """(J, curves) and (J, J): a 1 where a needed joint calls for a curve, or a rotation."""
        body, turning = self.body, self.turning(mode)
        turns = np.zeros((len(turning), len(turning)), np.float32)
        for joint in np.flatnonzero(turning).tolist():
            is_told_below = self.leads[joint] != NO_JOINT or joint in self.knuckles
            is_told_below |= not mode.rotations and joint in self.wrists
            turns[list(body.children[joint]) if is_told_below else joint, joint] = 1
        curves = np.zeros((len(turning), self.curve_count(mode.rotations)), np.float32)
        for column, (role, joint, _) in zip(curves.T, self.curves, strict=False):
            parent = body.parents[joint]
            if role == c.BONE and turning[parent] and body.rides[joint]:
                column[:] = turns[:, parent] * (self.leads[parent] == joint)
            elif role in (c.HEIGHT, c.GROUND, c.BONE, c.SLIDE):
                column[joint] = 1
            else:
                column[:] = turns[:, joint]
        return curves, turns

    def _awake(self, mode: Mode, hidden: int) -> tuple[bool, ...]:
        """The curves that have a value in a window throughout which these joints are unseen."""
        needed = np.array([limb & ~hidden != 0 for limb in self.limbs])
        return (True, True, *(needed @ self.wakers(mode)[0] > 0).tolist()[c.PATH_CURVES :])

    def held(self, joint: int) -> Iterator[tuple[int, float, int]]:
        """Those that this joint's rotation moves with no bone's curve to mend it.

        Each comes with its distance along the bones, and the number of hinges on the way.
        """
        waiting = [(child, 0.0, 0) for child in self.body.children[joint]]
        for below, distance, hinges in waiting:
            kind = self.kinds[below]
            if kind == "shaped" or self._slide_count(below) > 1 or not self.body.rides[below]:
                continue
            yield below, (distance := distance + self.lengths[below]), hinges
            if not self._is_ball(below) and hinges < _FARTHEST_HINGE:
                hinges += kind == "hinge"
                waiting += [(child, distance, hinges) for child in self.body.children[below]]

    def _numbers(self, *roles: int) -> list[int]:
        numbers = [NO_CURVE] * len(self.leads)
        for number, curve in reversed(list(enumerate(self.curves))):
            if curve.role in roles:
                numbers[curve.joint] = number
        return numbers

    def _is_simple_finger(self, joints: tuple[int, ...]) -> bool:
        is_chain = [self.body.parents[joint] for joint in joints[1:]] == list(joints[:2])
        return is_chain and all(self.lengths[joint] for joint in joints)

    def _slide_count(self, joint: int) -> int:
        return 0 if self.kinds[joint] != "slide" else 1 if self.body.axes[joint].any() else 3

    def _is_ball(self, joint: int) -> bool:
        return self.kinds[joint] in ("ball", "finger") or self._slide_count(joint) == 3

    def _reach(self, joint: int, without: int = NO_JOINT) -> float:
        return max((mm for below, mm, _ in self.held(joint) if below != without), default=0.0)

    def _lead(self, joint: int) -> int:
        body = self.body
        children = [
            child
            for child in body.children[joint]
            if self.lengths[child] and self.kinds[child] != "slide" and body.rides[child]
            if body.mirror[child] == child or body.mirror[child] not in body.children[joint]
        ]
        if not children or not self._is_ball(joint) or joint in self.wrists:
            return NO_JOINT
        child = max(children, key=self.lengths.__getitem__)
        return child if self._reach(joint) <= _LONGEST_HELD * self.lengths[child] else NO_JOINT

    def _axis(self, joint: int) -> Array:
        """At rest: what a joint points, and turns about."""
        if self.kinds[joint] == "hinge":
            return np.asarray(self.body.axes[joint])
        bone = joint if self.leads[joint] == NO_JOINT else self.leads[joint]
        return np.asarray(self.body.rest_directions[bone] if self.lengths[bone] else (0.0, 1, 0))

    def _bone_chart(self, joint: int) -> Chart:
        body, radius = self.body, self.lengths[joint]
        rings = round(np.pi * radius / (body.spacings_mm[joint] / body.size))
        rings = min(max(rings, _FEWEST_RINGS), _MOST_RINGS)
        spread = np.minimum(body.spread[joint], _USUAL_RINGS * 180 / rings)
        return _sphere(radius, rings, body.usual[joint], spread, body.sides[joint])

    def _rotation_curves(self, joint: int) -> Iterator[Curve]:
        axes = np.array([(0, 0, 1), (1, 0, 0), self.axes[joint]])
        steps = 2 * np.pi * self._reach(joint, self.leads[joint]) / _HELD_MM
        if self.kinds[joint] == "hinge":
            steps = min(max(1.5 * steps, _FEWEST_HINGE_STEPS), _MOST_STEPS)
            low, high = (c.ARM_MM * limit for limit in self.body.limits[joint])
            turn = 2 * np.pi * c.ARM_MM
            is_free = high - low >= turn
            chart = _circle(steps, axes) if is_free else _line(low, high, turn / steps, axes)
            yield Curve(c.HINGE, joint, chart)
        elif self._is_ball(joint):
            if self.leads[joint] == NO_JOINT:
                rings = min(max(round(steps / 2), _FEWEST_RINGS), _MOST_AIM_RINGS)
                spread = [min(_USUAL_AIM_DEGREES, _USUAL_AIM_RINGS * 180 / rings)] * 2
                side = self.body.sides[joint]
                yield Curve(c.AIM, joint, _sphere(c.ARM_MM, rings, axes[2], spread, side))
            yield Curve(c.TWIST, joint, _circle(min(max(steps, _FEWEST_TWISTS), _MOST_STEPS), axes))

    def _slide_curves(self, joint: int) -> Iterator[Curve]:
        if not (count := self._slide_count(joint)):
            return
        body = self.body
        low, high = (1000 * limit / body.size for limit in body.limits[joint])
        if count > 1:  # without rotations its axes are the heading's, so it may lie any way
            low = -(high := math.sqrt(3) * max(-low, high))
        step = max(
            min(body.spacings_mm[joint] / body.size, _HELD_MM), (high - low) / _MOST_SLIDE_STEPS
        )
        for axis in np.eye(3) if count > 1 else [body.axes[joint]]:
            yield Curve(c.SLIDE, joint, _line(low, high, step, np.array([axis] * 3)))

    def _finger_chart(self, knuckle: int) -> Chart:
        """Its axes lie along the finger, the way that it bends, and the way that it spreads."""
        body = self.body
        along = body.rest_directions[body.children[knuckle][0]]
        inward = cross(body.bends[knuckle], along) if body.bends[knuckle].any() else (0.0, -1, 0)
        inward = np.nan_to_num(normalized(inward - along * dot(inward, along)))
        inward = inward if inward.any() else np.array([0.0, 0, 1])
        axes = np.array([along, inward, cross(along, inward) * (body.sides[knuckle] or 1)])
        steps = np.array(list(np.ndindex(c.BENDS, c.SPREADS, c.CURLS)))
        steps += (c.LEAST_BEND, c.LEAST_SPREAD, c.LEAST_CURL)
        is_usual = np.asarray(((steps >= (-2, -2, 0)) & (steps <= (8, 2, 7))).all(axis=1))
        sizes = np.full(c.BENDS, c.SPREADS * c.CURLS)
        return Chart(c.GRID, axes, c.FINGER_MM, sizes, c.FINGER_MM * steps, is_usual)


layout_of = cache(Layout)


def ring_members(sizes: Ints) -> tuple[Ints, Array]:
    """Each place's ring, and its steps from angle 0: halves, on a ring of even size."""
    rings = np.repeat(np.arange(len(sizes)), sizes)
    middles = np.cumsum(sizes) - (sizes + 1) / 2
    return rings, np.arange(len(rings)) - middles[rings]


def _height_chart() -> Chart:
    places = np.zeros((c.HEIGHTS, 3))
    places[:, 1] = c.HEIGHT_MM * (np.arange(c.HEIGHTS) - c.HEIGHTS_BELOW_FLOOR)
    sizes = np.ones(c.HEIGHTS, np.int64)
    return Chart(c.LADDER, np.eye(3), c.HEIGHT_MM, sizes, places, sizes > 0)


def _ground_chart(spacing: float, count: int) -> Chart:
    sizes = _ring_sizes(np.arange(count))
    rings, ahead, left = _on_rings(sizes)
    ahead, left = spacing * rings * ahead, spacing * rings * left
    centre, length, width = _USUAL_STEPS_MM
    is_usual = _in_ellipse(ahead - centre, left, length, width)
    axes = np.array([(0, 0, 1), (1, 0, 0), (0, 1, 0)], float)
    return Chart(c.PLANE, axes, spacing, sizes, np.stack([left, 0 * left, ahead], 1), is_usual)


def _sphere(radius: float, last: int, usual: Any, spread: Any, side: int) -> Chart:
    step = np.pi / last
    sin, cos = sin_cos(np.arange(last + 1) * step)
    sizes = _ring_sizes(sin / step)
    rings, first, second = _on_rings(sizes)

    # Angle 0 lies ahead, or above for a bone that usually points ahead.
    pole = normalized(np.array(usual, np.float64))
    axis = 1 if abs(pole[2]) > 0.7 else 2
    towards = normalized(np.eye(3)[axis] - pole[axis] * pole)
    axes = np.array([towards, cross(pole, towards) * (side or 1), pole])
    parts = sin[rings] * first, sin[rings] * second, cos[rings]
    x, y, z = (part[:, None] * axis for part, axis in zip(parts, axes, strict=True))
    degrees = rings * (180 / last)
    is_usual = _in_ellipse(degrees * first, degrees * second, *spread)
    return Chart(c.SPHERE, axes, step, sizes, radius * (x + y + z), is_usual)


def _circle(steps: float, axes: Array) -> Chart:
    """An angle is a point on a circle, so that nothing happens where it passes a half turn."""
    sizes = np.array([round(steps) // 2 * 2 + 1])
    _, cos, sin = _on_rings(sizes)
    places = c.ARM_MM * np.stack([sin, 0 * sin, cos], axis=1)
    return Chart(c.CIRCLE, axes, 2 * np.pi * c.ARM_MM / sizes[0], sizes, places, np.isfinite(sin))


def _line(low: float, high: float, longest_step: float, axes: Array) -> Chart:
    count = math.ceil((high - low) / longest_step)
    places, sizes = np.zeros((count + 1, 3)), np.ones(count + 1, np.int64)
    step = (high - low) / count if count else longest_step
    places[:, 0] = low + step * np.arange(count + 1)
    return Chart(c.LINE, axes, step, sizes, places, sizes > 0)


def _ring_sizes(radii: Array) -> Ints:
    """Places lie as far apart along a ring as the rings do. `radii` are in that distance."""
    return np.maximum(np.rint(2 * np.pi * radii), 1).astype(np.int64)


def _on_rings(sizes: Ints) -> tuple[Array, Array, Array]:
    """Each place's ring, and the cosine and sine of its angle."""
    rings, steps = ring_members(sizes)
    sin, cos = sin_cos(2 * np.pi * steps / sizes[rings])
    return rings, cos, sin


def _in_ellipse(a: Array, b: Array, length: float, width: float) -> Mask:
    # The margin keeps places that lie exactly on the edge inside, however they are computed.
    return np.asarray(np.square(a / length) + np.square(b / width) <= 1 + 1e-9)
