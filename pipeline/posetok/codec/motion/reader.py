"""Find `motion` windows in text, and follow them from record to record."""

import cmath
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from posetok.body.body import BODIES, FPS, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Body
from posetok.codec.grammar import AGENT_OPEN, Grammar, Parsed, TextReader
from posetok.codec.motion.constants import VERSION
from posetok.codec.motion.frames import Resolved, Restore, evaluate, read_restore
from posetok.codec.motion.playhead import NO_KEYFRAME, Playhead
from posetok.codec.motion.vocabulary import Role, header_name
from posetok.codec.text import TAG_OR_WORD, Fault, Passage, Section, shown, without_separator
from posetok.errors import DataError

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

Record = Mapping[str, Any]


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
        self._section = -1
        self._passage: Passage | None = None
        self._video: Any = None
        self._next_id: int | None = None  # the window_id that would continue the last window
        self._keyframe: tuple[Resolved, Restore] | None = None  # the last, if its record is known
        self._facts: Record = {}
        self._end: Any = None  # the frame at which the clip ends, if a record says

    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        return [list(self._read(section)) for section in sections]

    def _read(self, section: Section) -> Iterator[Parsed]:
        if section.number != self._section + 1 and self._playhead:
            self._playhead.lose()
        self._section = section.number
        is_new = section.passage is not self._passage
        self._passage = section.passage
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
            try:
                yield self._window(
                    lead, without_separator(match[0]), match.start(), record, missing
                )
            except DataError as error:
                raise DataError(f"{section.passage.label or 'the text'}: {error}") from error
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
        return (
            f"a record is missing or out of order: expected window_id {expected}, got {window_id}"
        )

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
        placed = []
        if faults:
            self._keyframe = None
            starts = [start] * len(lead) + [
                start + tag.start() for tag in TAG_OR_WORD.finditer(text)
            ]
            placed = [Fault(starts[min(at, len(tokens) - 1)], None, why) for at, why in faults]
        return Parsed(
            self.of(playhead.frames, playhead.body, playhead.mode.rotations),
            FPS,
            evaluate if any(valid) else None,
            resolved,
            valid,
            placed,
            start,
            opens_document=playhead.mark == Role.START and "window_id" not in record,
            real_frames=resolved and self._real_frames(resolved, playhead),
            facts=self._facts,
        )

    def _open(self, version: str, name: str, frames: str) -> str:
        """Take up a header's body and length, or say why not."""
        is_length = len(frames) < 4 and MIN_WINDOW_FRAMES <= int(frames) <= MAX_WINDOW_FRAMES
        bodies: dict[str, Body] = {header_name(b): b for b in (*BODIES.values(), *self.bodies)}
        is_header = version == str(VERSION) and is_length and frames[0] != "0"
        if not is_header or (name not in bodies and "." not in name):
            return "is no header that this posetok knows, such as <motion1_h36m17_w8>"
        if name not in bodies:
            given = ", ".join(known for known in bodies if "." in known)
            return (
                f"is of the body {name}, " + (f"not of {given}" if given else "which is not known")
            ) + ". Decode it in its run, or with the tokenizer that wrote it"
        last = self._playhead
        if not last or (last.body, last.frames) != (bodies[name], int(frames)):
            self._playhead = Playhead(bodies[name], int(frames))
        return ""

    def _has_strayed(self, window: Resolved | None, restore: Restore | None) -> bool:
        """A record that is lost before a gap looks like a longer gap, but shifts what follows."""
        if self.restore or not (window and restore and self._keyframe and self._playhead):
            return False
        (last, column), scale = self._keyframe, 1000 * restore.scale / self._playhead.body.size
        ours = _move(last.position, last.heading, window.position, window.heading, 1)
        start, end = (math.atan2(*each.facing) for each in (column, restore))
        theirs = _move(column.place, start, restore.place, end, scale)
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


def _move(
    start: Sequence[float], heading: float, end: Sequence[float], last_heading: float, mm: float
) -> tuple[float, float, float, float]:
    """The turn at a metre's distance, and the way ahead, aside and up. Mirror images agree."""
    step = complex(end[2] - start[2], end[0] - start[0]) * cmath.rect(mm, -heading)
    turn = 1000 * abs(math.remainder(last_heading - heading, math.tau))
    return turn, step.real, abs(step.imag), mm * (end[1] - start[1])
