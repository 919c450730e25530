"""Find `compact` windows in text, for `compact_parser` to read."""

import re
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec.compact.knots import NO_KNOT, Directions
from posetok.codec.compact.vocabulary import JOINT_ORDER, LAST_JOINT, header
from posetok.codec.compact.window import parse_window
from posetok.codec.parsing.parsed import ALL_VALID, Fault, Parsed, shown
from posetok.pose.body import FPS, JOINTS, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, PARENTS

HEADER_START, END_START = "<compact", f"<{JOINTS[LAST_JOINT]}_end_"

TOKEN_PATTERN = rf"<(?:{'|'.join(JOINTS)})_(?:d|at|end)_[^<>\s]*>"
HEADER_PATTERN = rf"{HEADER_START}\d+_w\d+>"
_NEXT_WINDOW = rf"{HEADER_PATTERN}|</?agent>|<fps_\d+>\s*<pelvis>"
_END = rf"{END_START}[^<>\s]*>"
_LAST_BONES = rf"<(?:{JOINTS[JOINT_ORDER[-2]]}|{JOINTS[LAST_JOINT]})_"
_TO_ANOTHER_END = rf"(?:\s*{_LAST_BONES}[^<>\s]*>)*?\s*{_END}"
# An end token with more of the window after it is a stray, which may stand where a knot was.
WINDOW_PATTERN = (
    rf"{HEADER_PATTERN}(?:[^<]++|(?!{_LAST_BONES}|{_NEXT_WINDOW})<|{_END}(?=\s*{TOKEN_PATTERN}))*+"
    rf"(?:[^<]++|(?!{END_START}|{_NEXT_WINDOW})<|{_END}(?={_TO_ANOTHER_END}))*+(?:{_END})?"
)

_TOKEN = re.compile(TOKEN_PATTERN)
# Times are implied, so any text or other tag may stand where a knot was: it cannot be skipped.
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\S[^<]*")
_FRAMES = {header(frames): frames for frames in range(MIN_WINDOW_FRAMES, MAX_WINDOW_FRAMES + 1)}


def parse(text: str) -> Parsed:
    """Read a match of `WINDOW_PATTERN`."""
    text = _without_separator(text)
    first, *tokens = _TAG_OR_WORD.findall(text)
    if not (frames := _FRAMES.get(first)):
        known = f"{header(MIN_WINDOW_FRAMES)} to {header(MAX_WINDOW_FRAMES)}"
        return Parsed(faults=[Fault(0, None, f"{shown(first)} is not one of {known}")])
    while tokens and not _TOKEN.match(tokens[-1]):  # prose after a window that is cut short
        tokens.pop()
    points, faults = parse_window(tokens, frames)
    if not faults:
        return Parsed(frames, FPS, evaluate, points, ALL_VALID)

    starts = [match.start() for match in islice(_TAG_OR_WORD.finditer(text), len(tokens) + 1)]
    placed = [Fault(0, None, why, starts[min(at + 1, len(tokens))]) for at, why in faults]
    valid = [True]
    for joint in range(1, len(JOINTS)):
        valid.append(valid[PARENTS[joint]] and bool(points[joint, 0] != NO_KNOT))
    if sum(valid) == 1:  # the pelvis has no tokens, so alone it says nothing
        return Parsed(frames, FPS, faults=placed)
    return Parsed(frames, FPS, evaluate, points, valid, placed)


def _without_separator(text: str) -> str:
    """Blank out what stands between every two tags alike, such as a comma: it hides no knot."""
    gap = text[text.find(">") + 1 : text.find("<", 1)]
    if gap.strip() and text.count(f">{gap}<") == text.count("<") - 1:
        return text.replace(f">{gap}<", f">{' ' * len(gap)}<")
    return text


def parse_headless(tag: str) -> Parsed | None:
    """The window that starts with this tag, if that is a compact token and so lacks a header."""
    if not _TOKEN.match(tag):
        return None
    message = f"expected a header such as {header(8)}, got {shown(tag)}"
    return Parsed(faults=[Fault(0, None, message)])


def evaluate(points: list[Any], frames: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    directions = Directions(np.stack(points))
    return directions.poses(), directions.is_knot
