"""Find `compact` windows in text, and read each with `parse_window`."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES
from posetok.codec.compact.grid import JOINTS, PARENTS
from posetok.codec.compact.knots import NO_KNOT, Directions
from posetok.codec.compact.vocabulary import JOINT_ORDER, LAST_JOINT, header
from posetok.codec.compact.window import parse_window
from posetok.codec.grammar import Grammar
from posetok.codec.parsing.parsed import (
    TAG_OR_WORD,
    Fault,
    Parsed,
    Section,
    TextReader,
    shown,
    without_separator,
)

HEADER_START, END_START = "<compact", f"<{JOINTS[LAST_JOINT]}_end_"

TOKEN_PATTERN = rf"<(?:{'|'.join(JOINTS)})_(?:d|at|end)_[^<>\s]*>"
HEADER_PATTERN = rf"{HEADER_START}\d+_w\d+>"
_END = rf"{END_START}[^<>\s]*>"
_LAST_BONES = rf"<(?:{JOINTS[JOINT_ORDER[-2]]}|{JOINTS[LAST_JOINT]})_"
_TO_ANOTHER_END = rf"(?:\s*{_LAST_BONES}[^<>\s]*>)*?\s*{_END}"
# An end token with more of the window after it is a stray, which may stand where a knot was.
WINDOW_PATTERN = (
    rf"{HEADER_PATTERN}(?:[^<]++|(?!{_LAST_BONES}|{HEADER_PATTERN})<|{_END}(?=\s*{TOKEN_PATTERN}))*+"
    rf"(?:[^<]++|(?!{END_START}|{HEADER_PATTERN})<|{_END}(?={_TO_ANOTHER_END}))*+(?:{_END})?"
)

_TOKEN = re.compile(TOKEN_PATTERN)
_ALL_VALID = (True,) * len(JOINTS)
_FRAMES = {header(frames): frames for frames in range(MIN_WINDOW_FRAMES, MAX_WINDOW_FRAMES + 1)}


class CompactReader(TextReader):
    token = f"{TOKEN_PATTERN}|{HEADER_PATTERN}"
    mark = HEADER_START
    opening = HEADER_PATTERN
    boundary = f"(?={HEADER_PATTERN})"

    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        pieces = re.compile(f"{WINDOW_PATTERN}|{self.any_token.pattern}")
        return [list(self._windows(pieces.finditer(section.text))) for section in sections]

    def _windows(self, pieces: Iterator[re.Match[str]]) -> Iterator[Parsed]:
        in_headless = False
        for piece in pieces:
            text, start = piece[0], piece.start()
            if text.startswith(HEADER_START):
                yield self._window(without_separator(text), start)
            elif not in_headless:
                message = f"expected a header such as {header(8)}, got {shown(text)}"
                yield Parsed(faults=[Fault(start, None, message)])
            in_headless = not text.startswith((HEADER_START, END_START))

    def _window(self, text: str, start: int) -> Parsed:
        first, *tokens = TAG_OR_WORD.findall(text)
        if not (frames := _FRAMES.get(first)):
            known = f"{header(MIN_WINDOW_FRAMES)} to {header(MAX_WINDOW_FRAMES)}"
            return Parsed(faults=[Fault(start, None, f"{shown(first)} is not one of {known}")])
        while tokens and not _TOKEN.match(tokens[-1]):  # prose after a window that is cut short
            tokens.pop()
        points, faults = parse_window(tokens, frames)
        if not faults:
            return Parsed(self.of(frames), FPS, evaluate, points, _ALL_VALID, (), start)

        starts = [start + tag.start() for tag in TAG_OR_WORD.finditer(text)]
        placed = [Fault(starts[min(at + 1, len(tokens))], None, why) for at, why in faults]
        valid = [True]
        for joint in range(1, len(JOINTS)):
            valid.append(valid[PARENTS[joint]] and bool(points[joint, 0] != NO_KNOT))
        if sum(valid) == 1:  # the pelvis has no tokens, so alone it says nothing
            return Parsed(self.of(frames), FPS, faults=placed, start=start)
        return Parsed(self.of(frames), FPS, evaluate, points, valid, placed, start)


def evaluate(points: list[Any], _: Grammar) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    directions = Directions(np.stack(points))
    return directions.poses(), directions.is_knot
