"""Texts, records and files as pieces that know where they came from, and helps for readers."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from posetok.errors import DataError

Source = str | Mapping[str, Any] | io.TextIOBase
Sources = Source | Iterable[Source]

BATCH_CHARS = 1 << 20
# Where times are implied, any text or other tag may stand where a knot was: it cannot be skipped.
TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\S[^<]*")


@dataclass
class Passage:
    """A text, or a part of a long one that ends between windows."""

    text: str
    source: int  # index of the text or record
    label: str = ""
    line: int = 1  # where the part starts
    column: int = 1
    is_last: bool = True
    record: Mapping[str, Any] | None = None  # that held the text

    def place(self, start: int) -> str:
        """Where a character is. -1 stands for the whole text."""
        if start < 0:
            return self.label
        newlines = bisect_right(self._line_starts, start)
        column = start - self._line_starts[newlines - 1] + 1 if newlines else start + self.column
        position = f"line {self.line + newlines}, column {column}"
        return f"{self.label}, {position}" if self.label else position

    @cached_property
    def _line_starts(self) -> list[int]:
        return [match.end() for match in re.finditer("\n", self.text)]


def passage_batches(sources: Sources, boundary: re.Pattern[str]) -> Iterator[list[Passage]]:
    """A long text is cut only at the end of a match of `boundary`."""
    batch: list[Passage] = []
    size = 0
    for passage in _passages(sources, boundary):
        batch.append(passage)
        size += len(passage.text) + 100  # an empty text takes room too
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def _passages(sources: Sources, boundary: re.Pattern[str]) -> Iterator[Passage]:
    is_one = isinstance(sources, str | bytes | Mapping | io.IOBase)
    alone = is_one or not isinstance(sources, Iterable)
    each: Iterable[Any] = [sources] if alone else sources
    for index, source in enumerate(each):
        label = "" if alone else f"text {index}"
        record = source if isinstance(source, Mapping) else None
        if isinstance(source, Mapping):
            keys = [f"{key} {source[key]!r}" for key in ("video_id", "window_id") if key in source]
            label = f"record {index}" + (f" ({', '.join(keys)})" if keys else "")
            source = source.get("token_str")
            if not isinstance(source, str):
                raise DataError(f"{label} has no text under token_str")
        if isinstance(source, str) and len(source) <= BATCH_CHARS:
            yield Passage(source, index, label, record=record)
        elif isinstance(source, str | io.TextIOBase):
            yield from _parts(source, index, label, boundary)
        else:
            raise DataError(
                f"expected text, a token record or an open text file, got {type(source).__name__}. "
                "Turn token ids into text first, with the tokenizer's decode"
            )


def _parts(whole: Any, source: int, label: str, boundary: re.Pattern[str]) -> Iterator[Passage]:
    held: list[str] = []
    line = column = 1
    for at in count(0, BATCH_CHARS):
        chunk = whole[at : at + BATCH_CHARS] if isinstance(whole, str) else whole.read(BATCH_CHARS)
        if not chunk:
            break
        cut = max((match.end() for match in boundary.finditer(chunk)), default=0)
        if cut:
            text = "".join([*held, chunk[:cut]])
            yield Passage(text, source, label, line, column, is_last=False)
            line += text.count("\n")
            column = len(text) - text.rfind("\n") if "\n" in text else column + len(text)
            held = []
        held.append(chunk[cut:])
    yield Passage("".join(held), source, label, line, column)


class Section(NamedTuple):
    """A stretch of a passage that is in one grammar. It starts with a token."""

    text: str
    passage: Passage
    start: int  # in the passage's text
    number: int  # a step of more than 1 means that something else came between


class Fault(NamedTuple):
    at: int  # characters from the start of the section
    joint: int | None
    message: str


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
