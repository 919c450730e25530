"""A body's curves, the places that their knots can take, and the tokens that name those.

Most places lie on evenly spaced rings, and evenly around each ring. A bone's rings circle its usual
direction, and the ground's circle the last knot. A height is a ring of one place. All of it is part
of the format: trained embeddings depend on the order of the ids.
"""

import math
import re
from collections.abc import Container, Iterator
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Body
from posetok.body.rotations import MIRROR, Array, cross, dot, normalized
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.codec.motion import constants as c
from posetok.codec.motion.constants import NO_CURVE, NO_JOINT, NO_PLACE, NO_TOKEN, sin_cos
from posetok.errors import UsageError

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
_MIRROR_MM = 16.0  # by which a body's sides may differ, for its tokens to have a mirror image
_NUMBER = re.compile(r"(?<=[_.][a-z])-?\d+")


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
        self.slide_counts = np.equal(self.kinds, "slide") * np.where(body.axes.any(axis=1), 1, 3)
        self._is_ball = np.isin(self.kinds, ("ball", "finger")) | np.equal(self.slide_counts, 3)
        # The child whose bone gives a joint's direction. A joint without one has an aim.
        self.leads = [self._lead(joint) for joint in joints]
        self.axes = np.array([self._axis(joint) for joint in joints])

        # Where its parent's rotation is given, that takes the place of such a joint's bone.
        is_carried = [body.rides[j] and self.leads[body.parents[j]] != j for j in joints]
        ground = _ground_chart(*(_GROUND if body.is_built_in else _TABLE_GROUND))
        self.curves = [Curve(c.HEIGHT, 0, _height_chart()), Curve(c.GROUND, 0, ground)]
        self.curves += [
            Curve(c.BONE, joint, self._bone_chart(joint))
            for joint in joints
            if self.lengths[joint] and self.kinds[joint] != "shaped"
            if not (self.always_rotates and is_carried[joint])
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

    def turning(self, mode: Mode) -> list[bool]:
        """The joints whose rotation the curves give. These carry their children."""
        hands = [*self.wrists, *self.finger_joints] if mode.fingers else []
        return [mode.rotations or joint in hands for joint in range(len(self.leads))]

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
        hidden |= 0 if mode.fingers else self.finger_bits
        needed = np.array([limb & ~hidden != 0 for limb in self.limbs])
        return (True, True, *(needed @ self.wakers(mode)[0] > 0).tolist()[c.PATH_CURVES :])

    def held(self, joint: int) -> Iterator[tuple[int, float, int]]:
        """Those that this joint's rotation moves with no bone's curve to mend it.

        Each comes with its distance along the bones, and the number of hinges on the way.
        """
        waiting = [(child, 0.0, 0) for child in self.body.children[joint]]
        for below, distance, hinges in waiting:
            kind = self.kinds[below]
            if kind == "shaped" or self.slide_counts[below] > 1 or not self.body.rides[below]:
                continue
            yield below, (distance := distance + self.lengths[below]), hinges
            if not self._is_ball[below] and hinges < _FARTHEST_HINGE:
                hinges += kind == "hinge"
                waiting += [(child, distance, hinges) for child in self.body.children[below]]

    def _numbers(self, *roles: int) -> list[int]:
        firsts = {k.joint: at for at, k in reversed([*enumerate(self.curves)]) if k.role in roles}
        return [firsts.get(joint, NO_CURVE) for joint in range(len(self.leads))]

    def _is_simple_finger(self, joints: tuple[int, ...]) -> bool:
        is_chain = [self.body.parents[joint] for joint in joints[1:]] == list(joints[:2])
        return is_chain and all(self.lengths[joint] for joint in joints)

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
        if not children or not self._is_ball[joint] or joint in self.wrists:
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
        elif self._is_ball[joint]:
            if self.leads[joint] == NO_JOINT:
                rings = min(max(round(steps / 2), _FEWEST_RINGS), _MOST_AIM_RINGS)
                spread = [min(_USUAL_AIM_DEGREES, _USUAL_AIM_RINGS * 180 / rings)] * 2
                side = self.body.sides[joint]
                yield Curve(c.AIM, joint, _sphere(c.ARM_MM, rings, axes[2], spread, side))
            yield Curve(c.TWIST, joint, _circle(min(max(steps, _FEWEST_TWISTS), _MOST_STEPS), axes))

    def _slide_curves(self, joint: int) -> Iterator[Curve]:
        if not (count := self.slide_counts[joint]):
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
    low = -c.HEIGHT_MM * c.HEIGHTS_BELOW_FLOOR
    line = _line(low, low + c.HEIGHT_MM * (c.HEIGHTS - 1), c.HEIGHT_MM, np.eye(3))
    return line._replace(shape=c.LADDER, places=np.roll(line.places, 1, axis=1))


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


class Role(IntEnum):
    WRAPPER, START, NO_TRAVEL, RESUME, TURN, LIFT, KNOT, RING, AROUND, HEADER = range(10)
    FRAME, LIMB_UNSEEN, LIMB_SEEN, UNSEEN, SEEN, NO_FINGERS, ROTATIONS, NO_ROTATIONS = range(10, 18)


SIGHT = (Role.LIMB_UNSEEN, Role.LIMB_SEEN, Role.UNSEEN, Role.SEEN)


class Meaning(NamedTuple):
    role: Role
    curve: int  # NO_CURVE for a token that is no part of a knot
    value: int  # a place, a ring, a position around it, a joint, or the number in the token

    @property
    def rank(self) -> int:
        """A frame's changes of sight are in this order, so a joint's overrules its limb's."""
        return 2 * self.value + (self.role >= Role.UNSEEN)

    @property
    def ends_keyframe(self) -> bool:
        return self.curve == c.HEIGHT or self.role == Role.NO_TRAVEL


FOREIGN = Meaning(Role.WRAPPER, NO_CURVE, 0)  # of any text that is no token


def header_name(body: Body) -> str:
    return body.name if body.is_built_in else f"{body.name}.{body.digest}"


class Vocabulary:
    """All of a body's tokens. Those that only rotations need come last."""

    def __init__(self, body: Body) -> None:
        self.body, self.layout = body, (layout := layout_of(body))
        self.tokens = [AGENT_OPEN, AGENT_CLOSE]
        self.meanings = [Meaning(Role.WRAPPER, NO_CURVE, value) for value in range(2)]
        # Each place's ids, of which the second may be NO_TOKEN; and each curve's.
        self.spellings = np.full((len(layout.places), 2), NO_TOKEN, np.int32)
        self.curve_ids: list[range] = []
        self.spans = dict.fromkeys(Role, slice(0))  # the ids of each role that is no knot's
        # A table's tokens carry its name, so that several bodies can share a model.
        self.stems = [f"{j}_" if body.is_built_in else f"{body.name}.{j}." for j in body.joints]
        self.mark = self.stems[0] if body.is_built_in else f"{body.name}."

        turns = range(-c.MAX_TURN, c.MAX_TURN + 1)
        self._add_marks(Role.START, Role.NO_TRAVEL)
        self._add(Role.RESUME, {steps: f"<{self.mark}resume_{steps}>" for steps in turns})
        self._add(Role.TURN, {steps: f"<{self.mark}turn_{steps}>" for steps in turns})
        lifts = range(-c.MAX_LIFT, c.MAX_LIFT + 1)
        self._add(Role.LIFT, {lift: f"<{self.mark}floor_{lift}>" for lift in lifts if lift})
        self._add_curves(layout.bone_count)
        lengths, name = range(MIN_WINDOW_FRAMES, MAX_WINDOW_FRAMES + 1), header_name(body)
        self._add(Role.HEADER, {n: f"<motion{c.VERSION}_{name}_w{n}>" for n in lengths})

        self._add(Role.FRAME, {n: f"<{self.mark}frame_{n}>" for n in range(1, MAX_WINDOW_FRAMES)})
        for role in SIGHT:
            self._add(role, dict(enumerate(f"<{stem}{role.name.lower()}>" for stem in self.stems)))
        self._add_marks(*[Role.NO_FINGERS] * bool(layout.hands))
        self._add_curves(layout.curve_count(rotations=False))
        self.plain_size = len(self.tokens)
        self._add_marks(*[Role.ROTATIONS, Role.NO_ROTATIONS] * (not layout.always_rotates))
        self._add_curves(len(layout.curves))
        self.sight_changes = lru_cache(4096)(self._sight_changes)
        self.rare_places = cache(self._rare_places)
        self.after_ring = cache(lambda ring: self.spellings[self.spellings[:, 0] == ring, 1])
        self.mirror_images = cache(self._mirror_images)

    def _add(self, role: Role, names: dict[int, str], curve: int = NO_CURVE) -> Ints:
        """Tokens by their values. Returns their ids."""
        self.spans[role] = span = slice(len(self.tokens), len(self.tokens) + len(names))
        self.tokens += names.values()
        self.meanings += [Meaning(role, curve, value) for value in names]
        return np.arange(span.start, span.stop)

    def _add_marks(self, *roles: Role) -> None:
        for role in roles:
            self._add(role, {0: f"<{self.mark}{role.name.lower()}>"})

    def _add_curves(self, stop: int) -> None:
        for curve in range(len(self.curve_ids), stop):
            role, joint, chart = self.layout.curves[curve]
            first, first_id = self.layout.first_places[curve], len(self.tokens)
            stem = self.mark if curve < c.PATH_CURVES else self.stems[joint]
            stem = f"<{stem}{'aim_' * (role == c.AIM)}"
            rings, arounds = _coordinates(chart)
            usual, rare = np.flatnonzero(chart.is_usual), np.flatnonzero(~chart.is_usual)
            ring_name, around_name = _part_names(chart)
            if chart.shape in (c.LADDER, c.LINE, c.CIRCLE):
                letter = {c.HEIGHT: "h", c.TWIST: "t", c.HINGE: "q"}.get(role)
                letter = letter or "xyz"[curve - self.layout.slides[joint]]
                names = [f"{stem}{letter}{number}>" for number in (rings + arounds).tolist()]
            else:
                pairs = zip(rings[usual].tolist(), arounds[usual].tolist(), strict=True)
                names = [f"{stem}{ring_name[r]}_{around_name[a]}>" for r, a in pairs]
            knots = dict(zip((first + usual).tolist(), names, strict=True))
            self.spellings[first + usual, 0] = self._add(Role.KNOT, knots, curve)
            parts = (Role.RING, ring_name, rings), (Role.AROUND, around_name, arounds)
            for column, (part, name, numbers) in enumerate(parts):
                values, which = np.unique(numbers[rare], return_inverse=True)
                ids = self._add(part, {n: f"{stem}{name[n]}>" for n in values.tolist()}, curve)
                self.spellings[first + rare, column] = ids[which]
            self.curve_ids.append(range(first_id, len(self.tokens)))

    def id_of(self, role: Role, value: int = 0) -> int:
        """Of a token that is no part of a knot."""
        first: int = self.spans[role].start
        return first + value - self.meanings[first].value - (role == Role.LIFT and value > 0)

    @cached_property
    def by_token(self) -> dict[str, Meaning]:
        return dict(zip(self.tokens[2:], self.meanings[2:], strict=True))

    @cached_property
    def columns(self) -> Ints:
        """(3, V): the tokens' roles, curves and values."""
        return np.array(self.meanings).T

    def mode(self, marks: Container[Role]) -> Mode:
        """Of a keyframe with these marks."""
        fingers = bool(self.layout.hands) and Role.NO_FINGERS not in marks
        return Mode(self.layout.always_rotates or Role.ROTATIONS in marks, fingers)

    def _rare_places(self, curve: int, ring: int) -> dict[int, int]:
        """The places that two tokens can name on a ring, by their position around it."""
        rings, arounds = _coordinates(self.layout.curves[curve].chart)
        places = self.layout.first_places[curve] + np.flatnonzero(rings == ring)
        return dict(zip(arounds[rings == ring].tolist(), places.tolist(), strict=True))

    def is_spelled_like(self, token: str, curve: int) -> bool:
        """Whether it would be one of this curve's tokens, with other numbers."""
        ids = self.curve_ids[curve]
        form = _NUMBER.sub("", token)
        return any(_NUMBER.sub("", self.tokens[id_]) == form for id_ in (ids[0], ids[-1]))

    def hidden_after(self, hidden: int, change: Meaning) -> int:
        is_limb = change.role < Role.UNSEEN
        joints = self.layout.limbs[change.value] if is_limb else 1 << change.value
        is_seen = change.role in (Role.SEEN, Role.LIMB_SEEN)
        return hidden & ~joints if is_seen else hidden | joints

    def _sight_changes(self, before: int, after: int, any_way: int) -> tuple[int, ...]:
        """The fewest tokens that lead from one set of unseen joints to another."""
        # By joint, for each thing that a limb above it may have said: nothing, seen, or unseen.
        fewest: dict[int, list[list[tuple[int, Role]]]] = {}
        for joint in reversed(range(len(self.stems))):
            is_hidden, options = after >> joint & 1, []
            for said, state in enumerate((before >> joint & 1, 0, 1)):
                is_right = state == is_hidden or any_way >> joint & 1
                own = [] if is_right else [(joint, Role.UNSEEN if is_hidden else Role.SEEN)]
                options.append(sum((fewest[k][said] for k in self.body.children[joint]), own))
            limbs = [(joint, Role.LIMB_SEEN), *options[1]], [(joint, Role.LIMB_UNSEEN), *options[2]]
            fewest[joint] = [min(option, *limbs, key=len) for option in options]
        return tuple(self.id_of(role, joint) for joint, role in sorted(fewest[0][0]))

    def _mirror_images(self, rotations: bool) -> dict[str, str]:
        ids = np.arange(len(self.tokens) if rotations else self.plain_size)
        for id_, (role, _, value) in enumerate(self.meanings[: len(ids)]):
            if role in (Role.TURN, Role.RESUME):
                ids[id_] = self.id_of(role, -value)
            elif role in SIGHT:
                ids[id_] = self.id_of(role, self.body.mirror[value])
        for curve in range(self.layout.curve_count(rotations)):
            own = self.spellings[slice(*self.layout.first_places[curve : curve + 2])]
            images = self._mirror_places(curve, rotations)
            if images is None or ((own < 0) != (self.spellings[images] < 0)).any():
                joint = self.body.joints[self.layout.curves[curve].joint]
                raise UsageError(
                    f"the tokens of {self.body.name} have no mirror image, since its two sides "
                    f"differ at {joint}. Make its table symmetric, or do without mirroring"
                )
            ids[own[own >= 0]] = self.spellings[images][own >= 0]
        return {self.tokens[id_]: self.tokens[image] for id_, image in enumerate(ids.tolist())}

    def _mirror_places(self, curve: int, rotations: bool) -> Ints | None:
        layout, body = self.layout, self.body
        role, joint, chart = layout.curves[curve]
        twin, lead = body.mirror[joint], layout.leads[joint]
        own, twins = (
            [at for at, each in enumerate(layout.curves) if each[:2] == (role, owner)]
            for owner in (joint, twin)
        )
        if len(own) != len(twins) or body.parents[twin] != body.mirror[body.parents[joint]]:
            return None
        other = layout.curves[image := twins[own.index(curve)]].chart
        if role in (c.AIM, c.TWIST, c.HINGE, c.FINGER) or (rotations and role == c.BONE):
            # A fixed tip, such as a camera, moves nothing else, and stays on its side.
            below = () if role == c.BONE else body.children[joint]
            joints = [joint, *(k for k in below if body.kinds[k] != "fixed" or body.children[k])]
            apart = layout.offsets[joints] * MIRROR - layout.offsets[np.take(body.mirror, joints)]
            leads_agree = layout.leads[twin] == (lead if lead == NO_JOINT else body.mirror[lead])
            if np.abs(apart).max() > _MIRROR_MM or not leads_agree:
                return None
        if not np.array_equal(chart.sizes, other.sizes):
            return None

        order, signs = np.arange(len(chart.places)), MIRROR
        if chart.shape in (c.LINE, c.CIRCLE):
            # A mirror reverses a turn about an axis, but not a move along it.
            sign = (chart.axes[2] * MIRROR) @ other.axes[2] * (1 if role == c.SLIDE else -1)
            order, signs = order[:: -1 if sign < 0 else 1], np.array([sign, 1, 1])
        elif chart.shape == c.GRID:
            signs = np.ones(3, np.int64)
        elif twin == joint:
            order = order - (2 * ring_members(chart.sizes)[1]).astype(np.int64)
        is_image = np.abs(chart.places * signs - other.places[order]).max() <= _MIRROR_MM
        return layout.first_places[image] + order if is_image else None


vocabulary_of = cache(Vocabulary)


def _coordinates(chart: Chart) -> tuple[Ints, Ints]:
    """Each place's ring, and its position around that."""
    rings, steps = ring_members(chart.sizes)
    return rings, (np.sign(steps) * np.ceil(np.abs(steps))).astype(np.int64)


def _part_names(chart: Chart) -> tuple[dict[int, str], dict[int, str]]:
    """How tokens spell each ring, and each position."""
    rings, arounds = range(len(chart.sizes)), sorted(set(_coordinates(chart)[1].tolist()))
    if chart.shape != c.GRID:
        return {ring: f"r{ring}" for ring in rings}, {around: f"a{around}" for around in arounds}
    shapes = np.ndindex(c.SPREADS, c.CURLS)
    names = [f"s{c.LEAST_SPREAD + spread}_c{c.LEAST_CURL + curl}" for spread, curl in shapes]
    return {r: f"b{c.LEAST_BEND + r}" for r in rings}, dict(zip(arounds, names, strict=True))
