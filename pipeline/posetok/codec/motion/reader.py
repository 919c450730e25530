"""Find `motion` windows in text, and follow the pose, the heading and the path through them."""

import re
from collections.abc import Iterator
from typing import Any

from posetok.body.body import BODIES, FPS, H36M17, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES
from posetok.codec.grammar import AGENT_OPEN, Grammar, Parsed, TextReader
from posetok.codec.motion.constants import VERSION
from posetok.codec.motion.curves import evaluate
from posetok.codec.motion.playhead import Playhead
from posetok.codec.motion.restoring import read_restore
from posetok.codec.motion.vocabulary import Role, header, vocabulary
from posetok.codec.text import TAG_OR_WORD, Fault, Passage, Section, shown, without_separator
from posetok.errors import DataError

_JOINT = "|".join(dict.fromkeys(joint for body in BODIES.values() for joint in body.joints))
_HEADER = r"<motion(\d+)_([a-z\d]+)_w(\d+)>"
_ANY_HEADER = _HEADER.replace("(", "(?:")
_TURN = r"<pelvis_turn_[^<>\s]*>"
_MARKS = r"<pelvis_(?:start|no_travel|(?:turn|resume|floor)_[^<>\s]*)>"
_TOKEN = rf"{_ANY_HEADER}|{_MARKS}|<(?:{_JOINT})_(?:[hr]\d|a-?\d)[^<>\s]*>"
_REST_OF_WINDOW = rf"(?:[^<]++|(?!{_TURN}|{_ANY_HEADER})<)*+(?:{_TURN})?"
_LOOK_BACK = 200
_ALMOST_A_TOKEN = re.compile(rf"<(?:{_JOINT})_[^<\s]*(?=\s*$)")


def _spoiled_start(before: str, is_record: bool) -> list[str]:
    """What may have been a window's first token. In plain text, anything else may stand there."""
    before = before.rpartition(AGENT_OPEN)[2]
    return (TAG_OR_WORD if is_record else _ALMOST_A_TOKEN).findall(before)[-1:]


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
            lead = _spoiled_start(before, "window_id" in record)
            try:
                yield self._window(
                    lead, without_separator(match[0]), match.start(), record, missing
                )
            except DataError as error:
                raise DataError(f"{section.passage.label or 'the text'}: {error}") from error
            if self._next_id is not None and self._playhead:
                self._next_id += self._playhead.grammar.window_frames
            record, missing = {}, ""

    def _follow(self, record: Any) -> str:
        """Why this record does not continue the last one, if it names its place and does not."""
        if record.get("video_id", self._video) != self._video:
            self._video, self._next_id = record["video_id"], None
            self._playhead = self._playhead and Playhead(self._playhead.grammar)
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

    def _window(self, lead: list[str], text: str, start: int, record: Any, missing: str) -> Parsed:
        tokens = TAG_OR_WORD.findall(text)
        while not self.any_token.match(tokens[-1]):  # prose after a window that is cut short
            tokens.pop()
        if is_keyframe := re.fullmatch(_HEADER, tokens[0]):
            if not (grammar := self._grammar(*is_keyframe.groups())):
                self._playhead = None
                example = header(H36M17, 8)
                message = (
                    f"{shown(tokens[0])} is no header that this posetok knows, such as {example}"
                )
                return Parsed(faults=[Fault(start, None, message)])
            if not self._playhead or self._playhead.grammar != grammar:
                self._playhead = Playhead(grammar)
        if not (playhead := self._playhead):
            message = f"{missing}. " * bool(missing) + Playhead.NO_KEYFRAME
            return Parsed(faults=[Fault(start, None, message)])

        grammar, restore = playhead.grammar, None
        if is_keyframe and self.restore:
            restore = read_restore(record.get("restore"), grammar.body)
        lead = [] if is_keyframe else lead
        tokens = lead + tokens
        resolved, valid, faults = playhead.advance(tokens, bool(is_keyframe), restore)
        mark = (
            vocabulary(grammar.body).by_token.get(tokens[1]) if is_keyframe and tokens[1:] else None
        )
        if missing and not (mark and mark.role in (Role.START, Role.RESUME)):
            faults.insert(0, (0, missing))
        placed = []
        if faults:
            starts = [start] * len(lead) + [
                start + tag.start() for tag in TAG_OR_WORD.finditer(text)
            ]
            placed = [Fault(starts[min(at, len(tokens) - 1)], None, why) for at, why in faults]
        return Parsed(
            grammar, FPS, evaluate if any(valid) else None, resolved, valid, placed, start
        )

    def _grammar(self, version: str, body: str, frames: str) -> Grammar | None:
        is_length = len(frames) < 4 and MIN_WINDOW_FRAMES <= int(frames) <= MAX_WINDOW_FRAMES
        if version == str(VERSION) and body in BODIES and is_length and frames[0] != "0":
            return self.of(int(frames), BODIES[body])
        return None
