"""Finds `motion` windows in text, follows them, and keeps of a damaged one what is sound."""

import cmath
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import reduce
from itertools import compress, pairwise
from operator import and_
from typing import Any

from posetok.body.body import BODIES, FPS, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Body
from posetok.codec.grammar import AGENT_OPEN, Grammar, Parsed, TextReader
from posetok.codec.motion import constants as c
from posetok.codec.motion.constants import GROUND, HEIGHT, NO_PLACE, PATH_CURVES
from posetok.codec.motion.frames import Curves, Resolved, Restore, evaluate, read_restore
from posetok.codec.motion.layout import FOREIGN, SIGHT, Meaning, Role, header_name, vocabulary_of
from posetok.codec.text import (
    TAG_OR_WORD,
    Fault,
    Section,
    longest_in_order,
    shown,
    without_separator,
)
from posetok.errors import named

_JOINT = "|".join(dict.fromkeys(joint for body in BODIES.values() for joint in body.joints))
_ROOT = "|".join(dict.fromkeys(body.joints[0] for body in BODIES.values()))
_NAME = r"[a-z][a-z\d_]*+"
_HEADER = r"<motion(\d+)_([a-z][a-z\d_]*(?:\.[a-f\d]+)?)_w(\d+)>"
_ANY_HEADER = re.sub(r"\((?!\?)", "(?:", _HEADER)
_MARK = rf"<(?:(?:{_ROOT})_|{_NAME}\.)"
_TURN = rf"{_MARK}turn_[^<>\s.]*>"
_MARKS = (
    rf"{_MARK}(?:start|no_travel|no_fingers|(?:no_)?rotations"
    r"|(?:turn|resume|floor|frame)_[^<>\s]*|(?:[hr]|a-?)\d[^<>\s]*)>"
)
_KNOT = r"(?:(?:aim_)?(?:r|a-?)|[bs]-?)\d[^<>\s]*|(?:limb_)?(?:un)?seen|t-?\d+"
_TOKEN = (
    rf"{_ANY_HEADER}|{_MARKS}|<(?:{_JOINT})_(?:{_KNOT})>"
    rf"|<{_NAME}\.{_NAME}\.(?:{_KNOT}|[qxyz]-?\d+)>"
)
_REST_OF_WINDOW = rf"(?:[^<]++|(?!{_TURN}|{_ANY_HEADER})<)*+(?:{_TURN})?"
_LOOK_BACK = 200
_ALMOST_A_TOKEN = re.compile(rf"<(?:(?:{_JOINT})_|{_NAME}\.{_NAME}\.)[^<\s]*(?=\s*$)")
_SHIFT_MM = 20  # by which a path may miss the place that a keyframe's record gives
UNKNOWN = -(10**9)  # a place that damage has hidden; no height sinks this low
# With more tokens than this out of order, a turn token is probably lost, and two windows are one.
MOST_OUT_OF_ORDER = 2
NO_KEYFRAME = (
    "it continues a pose that is not known. Motion tokens decode from a keyframe, which "
    "begins with a header such as <motion1_h36m17_w8>"
)
_OPENING = (Role.START, Role.RESUME), (Role.ROTATIONS, Role.NO_ROTATIONS), (Role.NO_FINGERS,)

Record = Mapping[str, Any]
Faults = list[tuple[int, str]]  # by the token's index


class Playhead:
    """What a decoder carries from one window to the next."""

    def __init__(self, body: Body, frames: int) -> None:
        self.body, self.frames, self._words = body, frames, vocabulary_of(body)
        self._layout = self._words.layout
        self._no_step = self._layout.first_places[GROUND]
        self._all_valid = (True,) * len(body.joints)
        self._ends: Curves | None = None  # each curve's last place, if any; None until a keyframe
        self.now = Resolved(self._words.mode(()))
        self._has_begun, self._hidden = False, 0
        self.mark: Role | None = None  # what follows the header of the window just read, if any
        # Of the window that is being read.
        self._tokens: list[str] = []
        self._meanings: list[Meaning] = []
        self._faults: Faults = []
        self._spoiled: set[int] = set()  # curves that may have lost a knot

    def lose(self) -> None:
        """Nothing decodes until the next keyframe, from which the path runs on."""
        self._ends = None

    def advance(
        self, tokens: list[str], restore: Restore | None = None
    ) -> tuple[Resolved | None, Sequence[bool], Faults]:
        """A window's knots, which of its joints are valid, and its faults."""
        self._tokens, self._faults, self.mark = tokens, [], None
        by_token, faults, now = self._words.by_token, self._faults, self.now
        self._meanings = meanings = [by_token.get(token, FOREIGN) for token in tokens]
        if meanings[-1].role != Role.TURN:
            self.lose()
            turn = f"<{self._words.mark}turn_"
            why = f"the window is cut short: it has no {turn}N>"
            why = f"{shown(tokens[-1])} is not a turn" if tokens[-1].startswith(turn) else why
            return None, (), [(len(tokens), why)]
        first = self._keyframe() if meanings[0].role == Role.HEADER else self._sight(0)
        if self._ends is None:
            return None, (), faults or [(0, NO_KEYFRAME)]

        knots, lift = self._knots(first, len(tokens) - 1)
        if not now.travels and (lift or knots[HEIGHT] or knots[GROUND]):
            why = f"moves, but the keyframe says <{self._words.mark}no_travel>"
            faults.append((first, f"the {self.body.joints[0]} {why}"))
            lift, knots[HEIGHT], knots[GROUND] = 0, [], []
        self._check_counts(knots, self._ends, first)
        if (now.travels and self._spoiled & {HEIGHT, GROUND}) or len(self._spoiled) == len(knots):
            self.lose()
            return None, (), faults
        self._walk([], lift)
        self._ends[HEIGHT] = [self._ends[HEIGHT][0] - lift * c.HEIGHTS_A_LIFT]
        if restore:
            scale = 1000 * restore.scale / self.body.size
            now.position = tuple(scale * metres for metres in restore.place)
            now.heading, now.restore = math.atan2(*restore.facing), restore

        now.curves = [end + places for end, places in zip(self._ends, knots, strict=True)]
        now.turn = meanings[-1].value
        resolved, valid = copy(now), self._valid()
        if valid is not self._all_valid and not faults:
            lost = self.body.joints[valid.index(False)]
            faults.append((0, f"{lost} continues from a damaged window"))
        self._walk(knots[GROUND], 0)
        now.heading += now.turn * c.TURN_STEP
        self._ends = [curve[-1:] for curve in now.curves]
        self._ends[GROUND] = [self._no_step]
        now.before, now.last_turn = now.curves, now.turn
        return resolved, valid, faults

    def _sight(self, at: int) -> int:
        """Take up what the tokens from here say is unseen. Returns where they end."""
        absent = 0 if self.now.mode.fingers else self._layout.finger_bits
        sight = [(0, self._hidden | absent)]
        while Role.FRAME <= (meaning := self._meanings[at]).role <= Role.SEEN:
            if meaning.role in SIGHT:
                self._hidden = self._words.hidden_after(self._hidden, meaning)
                sight[-1] = sight[-1][0], self._hidden | absent
            elif sight[-1][0] < meaning.value < self.frames:
                sight.append((meaning.value, sight[-1][1]))
            else:
                why = f"must name a later frame of the {self.frames} that the window has"
                self._faults.append((at, f"{self._tokens[at]} {why}"))
                self.lose()
            at += 1
        self.now.sight = tuple(sight)
        return at

    def _awake(self) -> tuple[bool, ...]:
        return self._layout.awake(self.now.mode, reduce(and_, dict(self.now.sight).values()))

    def _keyframe(self) -> int:
        """Take up the pose that it states. Returns where its window begins."""
        self.lose()
        meanings, faults, now, at = self._meanings, self._faults, self.now, 1
        for roles in _OPENING:
            at += meanings[at].role in roles
        now.mode = self._words.mode([meaning.role for meaning in meanings[:at]])
        self.mark, self._hidden = meanings[1].role, 0
        at = self._sight(at)
        if not (stop := next((i for i, m in enumerate(meanings) if m.ends_keyframe), 0)):
            no_travel = f"<{self._words.mark}no_travel>"
            faults.append((0, f"the keyframe ends with neither a height nor {no_travel}"))
        if faults:
            return 0
        knots, lift = self._knots(at, stop)
        if len(knots[GROUND]) > (c.MAX_LEAP_STEPS if self.mark == Role.RESUME else 0):
            faults.append((1, "the keyframe has steps that are no leap over a gap"))
            return 0

        if self.mark == Role.START:
            now.heading, now.position = 0.0, (0.0, 0.0, 0.0)
        elif self._has_begun:
            now.heading += meanings[1].value * c.TURN_STEP if self.mark == Role.RESUME else 0
            self._walk(knots[GROUND], lift)
        self._has_begun, now.before, now.travels = True, None, meanings[stop].role != Role.NO_TRAVEL
        height = meanings[stop].value if now.travels else c.HEIGHTS_BELOW_FLOOR
        self._ends = [[height], [self._no_step]]
        for curve, is_awake in list(enumerate(self._awake()))[PATH_CURVES:]:
            places, rest = knots[curve], self._layout.rests[curve]
            places = [rest] if is_awake and not places and rest != NO_PLACE else places
            if len(places) != is_awake:
                wanted = "not once" if is_awake else "though it has no use for it"
                times = f"{len(places)} times, {wanted}"
                self._spoil(curve, 0, f"the keyframe states {self._name(curve)} {times}")
            self._ends.append(([UNKNOWN] if curve in self._spoiled else places) if is_awake else [])
        return stop + 1

    def _spoil(self, curve: int, at: int, message: str) -> None:
        if curve not in self._spoiled:  # what follows a bad knot is noise
            self._faults.append((at, message))
        self._spoiled.add(curve)

    def _name(self, curve: int) -> str:
        role, joint, _ = self._layout.curves[curve]
        part = {c.AIM: "the aim of ", c.TWIST: "the twist of ", c.SLIDE: "a slide of "}
        return part.get(role, "") + self.body.joints[joint]

    def _knots(self, first: int, stop: int) -> tuple[Curves, int]:
        """These tokens should be the curves' knots in order, with lifts among the heights."""
        meanings, tokens, spoil = self._meanings, self._tokens, self._spoil
        count, lift, self._spoiled = self._layout.curve_count(self.now.mode.rotations), 0, set()
        knots: Curves = [[] for _ in range(count)]
        curves = {
            at: max(meaning.curve, HEIGHT)
            for at, meaning in enumerate(meanings[first:stop], first)
            if 0 <= meaning.curve < count or meaning.role == Role.LIFT
        }
        kept = longest_in_order(curves)
        if len(kept) < stop - first:
            self._blame(curves, [first - 1, *kept, stop], count - 1)
        ring: Meaning | None = None
        for at in kept:
            role, curve, value = meanings[at]
            if ring and (role != Role.AROUND or curve != ring.curve):
                spoil(ring.curve, at, f"expected a place on the last ring, got {tokens[at]}")
            if role == Role.KNOT:
                knots[curve].append(value)
            elif role == Role.LIFT:  # heights are counted from the last floor
                lift += value
                knots[HEIGHT] = [height - value * c.HEIGHTS_A_LIFT for height in knots[HEIGHT]]
            elif role == Role.AROUND:
                if not ring or curve != ring.curve:
                    spoil(curve, at, f"{tokens[at]} does not follow a ring")
                elif value in (places := self._words.rare_places(curve, ring.value)):
                    knots[curve].append(places[value])
                else:
                    spoil(curve, at, f"{tokens[at]} lies beyond the ends of its ring")
            ring = meanings[at] if role == Role.RING else None
        if ring:
            spoil(ring.curve, kept[-1], f"{tokens[kept[-1]]} lacks a place on its ring")
        return knots, lift

    def _blame(self, curves: dict[int, int], kept: list[int], last: int) -> None:
        """A fault for each token that was not kept, and the curves that it may have robbed."""
        if len(curves) - (len(kept) - 2) > MOST_OUT_OF_ORDER:
            self._spoiled.update(range(last + 1))
        for rank, (before, after) in enumerate(pairwise(kept)):
            low, high = curves.get(before, 0), curves.get(after, last)
            for at in range(before + 1, after):
                token, is_ours = self._tokens[at], self._meanings[at] is not FOREIGN
                why = "is out of place" if is_ours else "is not a token of this grammar"
                self._faults.append((at, f"{shown(token)} {why}"))
                if self._meanings[at].role >= Role.FRAME:  # what is seen is in doubt
                    low, high = 0, last
                near = () if is_ours else range(max(low, PATH_CURVES), high + 1)
                if alike := [curve for curve in near if self._words.is_spelled_like(token, curve)]:
                    self._spoiled.update(alike)  # only its numbers are wrong
                    continue
                # Of two tokens that disagree about the order, the one that was kept may be wrong.
                earlier = curves.get(kept[max(rank - 1, 0)], 0)
                later = curves.get(kept[min(rank + 2, len(kept) - 1)], last)
                if at in curves and earlier <= curves[at] <= later:
                    low, high = min(low, curves[at]), max(high, curves[at])
                self._spoiled.update(range(low, high + 1))

    def _check_counts(self, places: Curves, ends: Curves, at: int) -> None:
        """A curve that gains a value needs a place to start from, and one without has no knots."""
        awake = self._awake()

        def spoil(curve: int, message: str) -> None:
            self._spoil(curve, at, f"{self._name(curve)} {message}")

        if awake != tuple(map(bool, ends)) or not all(compress(awake, places)):
            for curve, is_awake in enumerate(awake):
                if is_awake and not ends[curve]:
                    if not places[curve]:
                        spoil(curve, "is seen again, but has no place to start from")
                    ends[curve], places[curve] = places[curve][:1] or [UNKNOWN], places[curve][1:]
                elif not is_awake:
                    if places[curve]:
                        spoil(curve, "has knots, though it is unseen or carried")
                    ends[curve], places[curve] = [], []
        if max(map(len, places)) > self.frames:
            for curve, own in enumerate(places):
                if len(own) > self.frames:
                    spoil(curve, f"has more knots than {self.frames} frames")
        for curve in self._spoiled:
            places[curve] = [UNKNOWN] if curve >= PATH_CURVES and awake[curve] else []

    def _valid(self) -> Sequence[bool]:
        """A curve needs its start, its knots, and if it moves, the slope with which it arrived."""
        curves, before = self.now.curves, self.now.before or self.now.curves
        if not any(UNKNOWN in curve for each in (curves, before) for curve in each):
            return self._all_valid
        parents, valid = self.body.parents, list(self._all_valid)
        for curve, last, (role, joint, _) in zip(curves, before, self._layout.curves, strict=False):
            if UNKNOWN in curve + (last[-3:] if len(curve) > 1 else []):
                leads = self.now.mode.rotations and self._layout.leads[parents[joint]] == joint
                valid[parents[joint] if leads and role == c.BONE else joint] = False
        for joint, parent in enumerate(parents):
            valid[joint] &= valid[parent]
        return self._all_valid if all(valid) else valid

    def _walk(self, steps: list[int], lift: int) -> None:
        (x, floor, z), heading = self.now.position, self.now.heading
        sin, cos = math.sin(heading), math.cos(heading)
        for step in steps:
            left, _, ahead = self._layout.places[step].tolist()
            x, z = x + left * cos + ahead * sin, z + ahead * cos - left * sin
        self.now.position = x, floor + lift * c.LIFT_MM, z


class MotionReader(TextReader):
    token = _TOKEN
    mark = "<motion"
    opening = _ANY_HEADER
    boundary = _TURN
    restores = True

    def __init__(self, kind: type[Grammar], any_token: re.Pattern[str], restore: bool) -> None:
        super().__init__(kind, any_token, restore)
        self._windows = re.compile(f"{_TURN}|(?:{any_token.pattern}){_REST_OF_WINDOW}")
        self._playhead: Playhead | None = None
        self._last: Section | None = None
        self._video: Any = None
        self._next_id: int | None = None  # the window_id that would continue the last window
        self._keyframe: tuple[Resolved, Restore] | None = None  # the last, if its record is known
        self._facts: Record = {}
        self._end: Any = None  # the frame at which the clip ends, if a record says

    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        return [list(self._read(section)) for section in sections]

    def _read(self, section: Section) -> Iterator[Parsed]:
        last, self._last = self._last, section
        if last and self._playhead and section.number != last.number + 1:
            self._playhead.lose()
        is_new = not last or section.passage is not last.passage
        record = (section.passage.record or {}) if is_new else {}
        missing = self._follow(record)
        text, start = section.passage.text, section.start
        end = 0 if is_new else start
        for match in self._windows.finditer(section.text):
            before = text[max(end, start + match.start() - _LOOK_BACK) : start + match.start()]
            end = start + match.end()
            # This may have been the window's first token. In plain text, anything else may stand.
            spoiled = TAG_OR_WORD if "window_id" in record else _ALMOST_A_TOKEN
            lead = spoiled.findall(before.rpartition(AGENT_OPEN)[2])[-1:]
            with named(section.passage.label or "the text"):
                own = without_separator(match[0])
                yield self._window(lead, own, match.start(), record, missing)
            if self._next_id is not None and self._playhead:
                self._next_id += self._playhead.frames
            record, missing = {}, ""

    def _follow(self, record: Record) -> str:
        """Why this record does not continue the last one, if it names its place and does not."""
        if record.get("video_id", self._video) != self._video:
            self._video, self._next_id, self._keyframe = record["video_id"], None, None
            self._playhead = self._playhead and Playhead(self._playhead.body, self._playhead.frames)
        expected, window_id = self._next_id, record.get("window_id")
        if type(window_id) is not int:
            return ""
        self._next_id = window_id
        if expected in (None, window_id):
            return ""
        if self._playhead:
            self._playhead.lose()
        why = f"expected window_id {expected}, got {window_id}"
        return f"a record is missing or out of order: {why}"

    def _window(
        self, lead: list[str], text: str, start: int, record: Record, missing: str
    ) -> Parsed:
        tokens = TAG_OR_WORD.findall(text)
        while not self.any_token.match(tokens[-1]):  # prose after a window that is cut short
            tokens.pop()
        if (header := re.fullmatch(_HEADER, tokens[0])) and (why := self._open(*header.groups())):
            self._playhead = None
            return Parsed(faults=[Fault(start, None, f"{shown(tokens[0])} {why}")])
        if not (playhead := self._playhead):
            return Parsed(faults=[Fault(start, None, f"{missing}. " * bool(missing) + NO_KEYFRAME)])

        lead, restore = [] if header else lead, None
        if header and (self.restore or record.get("restore") is not None):
            restore = read_restore(record.get("restore"), playhead.body)
        tokens = lead + tokens
        resolved, valid, faults = playhead.advance(tokens, restore if self.restore else None)
        if missing and playhead.mark not in (Role.START, Role.RESUME):
            faults.insert(0, (0, missing))
        elif missing and playhead.mark == Role.RESUME and self._has_strayed(resolved, restore):
            why = "the path does not lead to where this keyframe's `restore` column says"
            faults.insert(0, (0, f"a record before window_id {self._next_id} is missing: {why}"))
        if header:
            self._keyframe = (resolved, restore) if resolved and restore else None
            facts = (restore.facts or {}) if restore else {}
            self._end, travels = facts.get("frames"), not resolved or resolved.travels
            self._facts = {**(facts if self.restore else {}), "travels": travels}
        starts = [start] * len(lead)
        if faults:
            self._keyframe = None
            starts += (start + tag.start() for tag in TAG_OR_WORD.finditer(text))
        return Parsed(
            self.of(playhead.frames, playhead.body, playhead.now.mode.rotations),
            FPS,
            evaluate if any(valid) else None,
            resolved,
            valid,
            [Fault(starts[min(at, len(tokens) - 1)], None, why) for at, why in faults],
            start,
            opens_document=playhead.mark == Role.START and "window_id" not in record,
            real_frames=self._real_frames(resolved, playhead) if resolved else None,
            facts=self._facts,
        )

    def _open(self, version: str, name: str, frames: str) -> str:
        """Take up a header's body and length, or say why not."""
        is_length = len(frames) < 4 and MIN_WINDOW_FRAMES <= int(frames) <= MAX_WINDOW_FRAMES
        bodies: dict[str, Body] = {header_name(b): b for b in (*BODIES.values(), *self.bodies)}
        is_header = version == str(c.VERSION) and is_length and frames[0] != "0"
        if not is_header or (name not in bodies and "." not in name):
            return "is no header that this posetok knows, such as <motion1_h36m17_w8>"
        if name not in bodies:
            given = ", ".join(known for known in bodies if "." in known)
            why = f"of the body {name}, " + (f"not of {given}" if given else "which is not known")
            return f"is {why}. Decode it in its run, or with the tokenizer that wrote it"
        last = self._playhead
        if not last or (last.body, last.frames) != (bodies[name], int(frames)):
            self._playhead = Playhead(bodies[name], int(frames))
        return ""

    def _has_strayed(self, window: Resolved | None, restore: Restore | None) -> bool:
        """A record that is lost before a gap looks like a longer gap, but shifts what follows."""
        if self.restore or not (window and restore and self._keyframe and self._playhead):
            return False
        (last, column), scale = self._keyframe, 1000 * restore.scale / self._playhead.body.size
        ours = _move([(each.position, each.heading) for each in (last, window)], 1)
        theirs = _move([(own.place, math.atan2(*own.facing)) for own in (column, restore)], scale)
        compared = 4 if window.travels and last.travels else 1
        return math.dist(ours[:compared], theirs[:compared]) > _SHIFT_MM

    def _real_frames(self, window: Resolved, playhead: Playhead) -> int | None:
        """Up to the last that shows anything, or to the clip's end if the record gives that."""
        frame, hidden = window.sight[-1]
        if hidden.bit_count() < len(playhead.body.joints):
            return None
        if type(self._end) is int and self._next_id is not None:
            return min(max(self._end - self._next_id, frame), playhead.frames)
        return frame


def _move(stands: Sequence[tuple[Sequence[float], float]], mm: float) -> tuple[float, ...]:
    """The turn at a metre's distance, and the way ahead, aside and up. Mirror images agree."""
    (start, heading), (end, last_heading) = stands
    step = complex(end[2] - start[2], end[0] - start[0]) * cmath.rect(mm, -heading)
    turn = 1000 * abs(math.remainder(last_heading - heading, math.tau))
    return turn, step.real, abs(step.imag), mm * (end[1] - start[1])
