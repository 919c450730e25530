"""The `motion` grammar's tokens and their ids. Trained embeddings depend on this order."""

import re
from collections.abc import Iterable
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from posetok.body.body import MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Body
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.codec.motion import constants as c
from posetok.codec.motion.constants import NO_CURVE, NO_JOINT, NO_TOKEN
from posetok.codec.motion.layout import Chart, Ints, layout_of, ring_members
from posetok.errors import UsageError

_MIRROR_MM = 16.0  # by which a body's sides may differ, for its tokens to have a mirror image
_NUMBER = re.compile(r"(?<=[_.][a-z])-?\d+")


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
        self.first_ids: dict[Role, int] = {}
        # A table's tokens carry its name, so that several bodies can share a model.
        self.stems = [f"{j}_" if body.is_built_in else f"{body.name}.{j}." for j in body.joints]
        self.mark = self.stems[0] if body.is_built_in else f"{body.name}."

        turns = range(-c.MAX_TURN, c.MAX_TURN + 1)
        self._add_marks(Role.START, Role.NO_TRAVEL)
        self._add_numbered(Role.RESUME, f"<{self.mark}resume_", turns)
        self._add_numbered(Role.TURN, f"<{self.mark}turn_", turns)
        lifts = filter(None, range(-c.MAX_LIFT, c.MAX_LIFT + 1))
        self._add_numbered(Role.LIFT, f"<{self.mark}floor_", lifts)
        self._add_curves(layout.bone_count)
        lengths = range(MIN_WINDOW_FRAMES, MAX_WINDOW_FRAMES + 1)
        self._add_numbered(Role.HEADER, f"<motion{c.VERSION}_{header_name(body)}_w", lengths)

        self._add_numbered(Role.FRAME, f"<{self.mark}frame_", range(1, MAX_WINDOW_FRAMES))
        for role in SIGHT:
            names = [f"<{stem}{role.name.lower()}>" for stem in self.stems]
            self._add(role, NO_CURVE, range(len(names)), names)
        self._add_marks(*[Role.NO_FINGERS] * bool(layout.hands))
        self._add_curves(layout.curve_count(rotations=False))
        self.plain_size = len(self.tokens)
        self._add_marks(*[Role.ROTATIONS, Role.NO_ROTATIONS] * (not layout.always_rotates))
        self._add_curves(len(layout.curves))
        self.sight_changes = lru_cache(4096)(self._sight_changes)
        self.rare_places = cache(self._rare_places)
        self.mirror_images = cache(self._mirror_images)

    def _add(self, role: Role, curve: int, values: Iterable[int], names: list[str]) -> Ints:
        self.first_ids.setdefault(role, len(self.tokens))
        self.tokens += names
        self.meanings += [Meaning(role, curve, value) for value in values]
        return np.arange(len(self.tokens) - len(names), len(self.tokens))

    def _add_marks(self, *roles: Role) -> None:
        for role in roles:
            self._add(role, NO_CURVE, [0], [f"<{self.mark}{role.name.lower()}>"])

    def _add_numbered(self, role: Role, opening: str, values: Iterable[int]) -> None:
        values = list(values)
        self._add(role, NO_CURVE, values, [f"{opening}{value}>" for value in values])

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
            knots = self._add(Role.KNOT, curve, (first + usual).tolist(), names)
            self.spellings[first + usual, 0] = knots
            parts = (Role.RING, ring_name, rings), (Role.AROUND, around_name, arounds)
            for column, (part, name, numbers) in enumerate(parts):
                values, which = np.unique(numbers[rare], return_inverse=True)
                names = [f"{stem}{name[value]}>" for value in values.tolist()]
                ids = self._add(part, curve, values.tolist(), names)
                self.spellings[first + rare, column] = ids[which]
            self.curve_ids.append(range(first_id, len(self.tokens)))

    def id_of(self, role: Role, value: int = 0) -> int:
        """Of a token that is no part of a knot."""
        first = self.first_ids[role]
        return first + value - self.meanings[first].value - (role == Role.LIFT and value > 0)

    @cached_property
    def by_token(self) -> dict[str, Meaning]:
        return dict(zip(self.tokens[2:], self.meanings[2:], strict=True))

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
                options.append(
                    own + [x for k in self.body.children[joint] for x in fewest[k][said]]
                )
            limbs = [(joint, Role.LIMB_SEEN), *options[1]], [(joint, Role.LIMB_UNSEEN), *options[2]]
            fewest[joint] = [min(option, *limbs, key=len) for option in options]
        return tuple(self.id_of(role, joint) for joint, role in sorted(fewest[0][0]))

    def _mirror_images(self, rotations: bool) -> dict[str, tuple[str, Meaning]]:
        images = ((self.tokens[id_], self.meanings[id_]) for id_ in self.mirror_ids(rotations))
        return dict(zip(self.tokens, images, strict=False))

    def mirror_ids(self, rotations: bool) -> list[int]:
        """The id of each token's mirror image."""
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
        return list(ids.tolist())

    def _mirror_places(self, curve: int, rotations: bool) -> Ints | None:
        layout, body, flip = self.layout, self.body, np.array([-1, 1, 1])
        role, joint, chart = layout.curves[curve]
        twin, lead = body.mirror[joint], layout.leads[joint]
        own, twins = (
            [at for at, each in enumerate(layout.curves) if each[:2] == (role, owner)]
            for owner in (joint, twin)
        )
        if len(own) != len(twins) or body.parents[twin] != body.mirror[body.parents[joint]]:
            return None
        other = layout.curves[image := twins[own.index(curve)]].chart
        is_turning = role > c.BONE and role != c.SLIDE
        if is_turning or (rotations and role == c.BONE):
            # A fixed tip, such as a camera, moves nothing else, and stays on its side.
            children = [
                k for k in body.children[joint] if body.kinds[k] != "fixed" or body.children[k]
            ]
            joints = [joint] if role == c.BONE else [joint, *children]
            apart = layout.offsets[joints] * flip - layout.offsets[[body.mirror[j] for j in joints]]
            leads_agree = layout.leads[twin] == (lead if lead == NO_JOINT else body.mirror[lead])
            if np.abs(apart).max() > _MIRROR_MM or not leads_agree:
                return None
        if not np.array_equal(chart.sizes, other.sizes):
            return None

        order, signs = np.arange(len(chart.places)), flip
        if chart.shape in (c.LINE, c.CIRCLE):
            # A mirror reverses a turn about an axis, but not a move along it.
            sign = (chart.axes[2] * flip) @ other.axes[2] * (1 if role == c.SLIDE else -1)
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
    names = [
        f"s{c.LEAST_SPREAD + s}_c{c.LEAST_CURL + k}" for s, k in np.ndindex(c.SPREADS, c.CURLS)
    ]
    return {r: f"b{c.LEAST_BEND + r}" for r in rings}, dict(zip(arounds, names, strict=True))
