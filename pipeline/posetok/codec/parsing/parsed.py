"""What a grammar's reader is given, and what it gives."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from posetok.codec.grammar import Grammar
    from posetok.codec.parsing.passages import Passage

# (the knots of some windows, their grammar) -> poses (N, W, J, 3) and is_knot (N, J, W)
Evaluator = Callable[[list[Any], Any], tuple[NDArray[np.float32], NDArray[np.bool_]]]

# Where times are implied, any text or other tag may stand where a knot was: it cannot be skipped.
TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\S[^<]*")


class Section(NamedTuple):
    """A stretch of a passage that is in one grammar. It starts with a token."""

    text: str
    passage: "Passage"
    start: int  # in the passage's text
    number: int  # a step of more than 1 means that something else came between


class Fault(NamedTuple):
    at: int  # characters from the start of the section
    joint: int | None
    message: str


class Parsed(NamedTuple):
    """A window, as far as it could be read. Without faults it is well formed."""

    grammar: "Grammar | None" = None  # None if its tokens do not give its length
    fps: int = 0  # likewise
    evaluator: Evaluator | None = None  # None if no joint is valid
    knots: Any = None  # in the form that the evaluator takes
    valid: Sequence[bool] = ()  # for each joint; empty if none is
    faults: Sequence[Fault] = ()
    start: int = 0  # as `Fault.at`


class TextReader(ABC):
    """Reads a grammar's sections in the order of the text. It may remember where it was."""

    token: ClassVar[str]  # matches its tokens, also with wrong numbers, which are then reported
    mark: ClassVar[str]  # the text with which `opening` begins
    opening: ClassVar[str]  # matches where it takes over from another grammar
    boundary: ClassVar[str]  # a long text may be cut at the end of a match
    restores: ClassVar[bool] = False  # whether its records say where the source was

    def __init__(self, kind: "type[Grammar]", any_token: re.Pattern[str], restore: bool) -> None:
        self.of = cache(kind)  # the grammar for a window length and a body
        self.any_token, self.restore = any_token, restore

    @abstractmethod
    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        """Each section's windows."""


def shown(tag: str) -> str:
    """A tag for a message: a model may write a number of any length."""
    return tag if len(tag) <= 40 else f"{tag[:30]}...>"


def without_separator(text: str) -> str:
    """Blank out what stands between every two tags alike, such as a comma: it hides no knot."""
    gap = text[text.find(">") + 1 : text.find("<", 1)]
    if gap.strip() and text.count(f">{gap}<") == text.count("<") - 1:
        return text.replace(f">{gap}<", f">{' ' * len(gap)}<")
    return text


def longest_in_order(places: dict[int, int]) -> list[int]:
    """As many of the keys as can stay with their places never falling."""
    if (values := list(places.values())) == sorted(values):
        return list(places)
    lowest_ends: list[int] = []  # of the chains of each length
    lengths = {}
    for index, place in places.items():
        lengths[index] = length = bisect_right(lowest_ends, place)
        lowest_ends[length : length + 1] = [place]
    kept: list[int] = []
    for index in reversed(places):
        if lengths[index] == len(lowest_ends) - 1 - len(kept):
            kept.append(index)
    return kept[::-1]
