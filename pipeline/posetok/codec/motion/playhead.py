"""What a decoder carries from one window to the next, and what a damaged window leaves of it."""

import math
from collections.abc import Sequence

from posetok.codec.grammar import Grammar
from posetok.codec.motion.constants import (
    FIRST_BONE,
    GROUND,
    HEIGHT,
    HEIGHTS_A_LIFT,
    HEIGHTS_BELOW_FLOOR,
    LIFT_MM,
    MAX_LEAP_STEPS,
    TURN_STEP,
)
from posetok.codec.motion.curves import Curves, Resolved
from posetok.codec.motion.restoring import Restore
from posetok.codec.motion.vocabulary import Meaning, Role, vocabulary
from posetok.codec.motion.window import Knots, read_knots
from posetok.codec.text import shown

UNKNOWN = -(10**6)  # a place that damage has hidden; no height sinks this low

Faults = list[tuple[int, str]]  # by the token's index


class Playhead:
    NO_KEYFRAME = (
        "it continues a pose that is not known. Motion tokens decode from a keyframe, which "
        "begins with a header such as <motion1_h36m17_w8>"
    )

    def __init__(self, grammar: Grammar) -> None:
        self.grammar, self._words = grammar, vocabulary(grammar.body)
        self._no_step = self._words.lattice.first_place(GROUND)
        self._all_valid = (True,) * len(grammar.body.joints)
        self._ends: list[int] | None = None  # each curve's last place; None until a keyframe
        self._before: Curves | None = None
        self._has_begun = self.travels = False
        self._last_turn = 0
        self._heading = self._x = self._floor = self._z = 0.0
        self._restore: Restore | None = None

    def lose(self) -> None:
        """Nothing decodes until the next keyframe, from which the path runs on."""
        self._ends = None

    def advance(
        self, tokens: list[str], is_keyframe: bool, restore: Restore | None
    ) -> tuple[Resolved | None, Sequence[bool], Faults]:
        """A window's knots, which of its joints are valid, and its faults."""
        faults: Faults = []
        turn = self._words.by_token.get(tokens[-1])
        if not turn or turn.role != Role.TURN:
            self.lose()
            cut = "the window is cut short: it has no <pelvis_turn_N>"
            is_turn = tokens[-1].startswith("<pelvis_turn_")
            return (
                None,
                (),
                [(len(tokens), f"{shown(tokens[-1])} is not a turn" if is_turn else cut)],
            )
        first = self._keyframe(tokens, faults) if is_keyframe else 0
        if self._ends is None:
            return None, (), faults or [(0, self.NO_KEYFRAME)]

        knots = read_knots(self._words, tokens, first, len(tokens) - 1)
        self._check_counts(knots, first)
        faults += knots.faults
        if (self.travels and not knots.keeps_the_path) or len(knots.spoiled) == len(knots.places):
            self.lose()
            return None, (), faults
        if self.travels:
            self._floor += knots.lift * LIFT_MM
            self._ends[HEIGHT] -= knots.lift * HEIGHTS_A_LIFT
        if restore:
            self._x, self._floor, self._z = (1000 * restore.scale * each for each in restore.place)
            self._heading, self._restore = math.atan2(*restore.facing), restore
        for curve in knots.spoiled - {HEIGHT, GROUND}:
            knots.places[curve] = [UNKNOWN]

        curves = [[end, *places] for end, places in zip(self._ends, knots.places, strict=True)]
        position = self._x, self._floor, self._z
        resolved = Resolved(
            curves,
            self._before,
            turn.value,
            self._last_turn,
            self._heading,
            position,
            self._restore,
        )
        valid = self._valid(curves)
        if valid is not self._all_valid and not faults:
            lost = self.grammar.body.joints[valid.index(False)]
            faults.append((0, f"{lost} continues from a damaged window"))
        self._walk(knots.places[GROUND])
        self._heading += turn.value * TURN_STEP
        self._ends = [curve[-1] for curve in curves]
        self._ends[GROUND] = self._no_step
        self._before, self._last_turn = curves, turn.value
        return resolved, valid, faults

    def _keyframe(self, tokens: list[str], faults: Faults) -> int:
        """Take up the pose that it states, and return where the window's own tokens begin."""
        self.lose()
        meanings = list(map(self._words.by_token.get, tokens))
        stop = next((at for at, each in enumerate(meanings) if _ends_keyframe(each)), None)
        if stop is None:
            faults.append((0, "the keyframe ends with neither a height nor <pelvis_no_travel>"))
            return 0
        mark, last = meanings[1], meanings[stop]
        assert last
        role = mark.role if mark else None
        knots = read_knots(self._words, tokens, 1 + (role in (Role.START, Role.RESUME)), stop)
        faults += knots.faults
        leap = knots.places[GROUND]
        if len(leap) > (MAX_LEAP_STEPS if role == Role.RESUME else 0):
            faults.append((1, "the keyframe has steps that are no leap over a gap"))
            return 0

        if role == Role.START:
            self._heading = self._x = self._floor = self._z = 0.0
        elif self._has_begun:
            self._heading += mark.value * TURN_STEP if mark and role == Role.RESUME else 0
            self._floor += knots.lift * LIFT_MM
            self._walk(leap)
        self._has_begun, self._before = True, None
        self.travels = last.role != Role.NO_TRAVEL
        self._ends = [last.value if self.travels else HEIGHTS_BELOW_FLOOR, self._no_step]
        for curve, joint in enumerate(self.grammar.body.bones, FIRST_BONE):
            places = knots.places[curve]
            if len(places) != 1 and curve not in knots.spoiled:
                faults.append((0, f"the keyframe states {joint} {len(places)} times, not once"))
            is_sound = len(places) == 1 and curve not in knots.spoiled
            self._ends.append(places[0] if is_sound else UNKNOWN)
        return stop + 1

    def _check_counts(self, knots: Knots, first: int) -> None:
        if not self.travels and (knots.lift or knots.places[HEIGHT] or knots.places[GROUND]):
            knots.faults.append(
                (first, "the pelvis moves, but the keyframe says <pelvis_no_travel>")
            )
            knots.places[HEIGHT], knots.places[GROUND] = [], []
        frames = self.grammar.window_frames
        if max(map(len, knots.places)) > frames:
            for curve, joint in enumerate(("pelvis", *self.grammar.body.joints)):
                if len(knots.places[curve]) > frames:
                    knots.faults.append((first, f"{joint} has more knots than {frames} frames"))
                    knots.spoiled.add(curve)

    def _valid(self, curves: Curves) -> Sequence[bool]:
        """A bone needs its start, its knots, and if it moves, the slope with which it arrived."""
        before = self._before or curves
        if not any(UNKNOWN in curve for each in (curves, before) for curve in each):
            return self._all_valid
        valid = [True]
        for curve, parent in enumerate(self.grammar.body.parents[1:], FIRST_BONE):
            needed = curves[curve] + (before[curve][-3:] if len(curves[curve]) > 1 else [])
            valid.append(valid[parent] and UNKNOWN not in needed)
        return self._all_valid if all(valid) else valid

    def _walk(self, steps: list[int]) -> None:
        sin, cos = math.sin(self._heading), math.cos(self._heading)
        for step in steps:
            x, _, z = self._words.lattice.places[step].tolist()
            self._x, self._z = self._x + x * cos + z * sin, self._z + z * cos - x * sin


def _ends_keyframe(meaning: Meaning | None) -> bool:
    return meaning is not None and (meaning.curve == HEIGHT or meaning.role == Role.NO_TRAVEL)
