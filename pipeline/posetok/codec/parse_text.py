"""Find the windows in any text, and say where their faults are."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from posetok.codec import parse_xyz
from posetok.codec.parse import UNKNOWN, Fault, Grammar, Ids
from posetok.codec.vocabulary import AGENT_CLOSE, AGENT_OPEN, TOKEN_IDS
from posetok.errors import DataError
from posetok.pose.body import JOINT_COUNT, JOINTS

Source = str | Mapping[str, Any] | io.TextIOBase

BATCH_CHARS = 1 << 20

# Also matches misspelt numbers, so that they are reported rather than skipped as other tags.
_TAG = re.compile(
    r"<(?:(?:{0})_[txyz]_[^<>\s]*|fps_[^<>\s]*|/?(?:{0}|agent))>".format("|".join(JOINTS))
)
_WINDOW_END = re.compile(rf"{AGENT_CLOSE}|</{JOINTS[-1]}>(?=[^<]*<fps_\d+>)")
_AGENT_IDS = TOKEN_IDS[AGENT_OPEN], TOKEN_IDS[AGENT_CLOSE]
_ALL_VALID, _NONE_VALID = (True,) * JOINT_COUNT, (False,) * JOINT_COUNT


@dataclass
class Passage:
    """A text, or a part of a long one that ends between windows."""

    text: str
    source: int  # index of the text or record
    label: str = ""
    line: int = 1  # where the part starts
    column: int = 1
    is_last: bool = True

    def place(self, token: int) -> str:
        start = self._tag_starts[token]
        newlines = bisect_right(self._line_starts, start)
        column = start - self._line_starts[newlines - 1] + 1 if newlines else start + self.column
        position = f"line {self.line + newlines}, column {column}"
        return f"{self.label}, {position}" if self.label else position

    @cached_property
    def _tag_starts(self) -> list[int]:
        return [match.start() for match in _TAG.finditer(self.text)]

    @cached_property
    def _line_starts(self) -> list[int]:
        return [match.end() for match in re.finditer("\n", self.text)]


class Window(NamedTuple):
    passage: Passage
    origin: int | None  # the tag of the passage from which the faults' indices count
    grammar: Grammar
    frames: int
    fps: int
    ids: Ids | Sequence[int]
    valid: Sequence[bool] = _ALL_VALID
    faults: Sequence[Fault] = ()
    start: int = 0  # its first tag, counted as the faults are


def find_windows(sources: Source | Iterable[Source]) -> Iterator[list[Window]]:
    """Batches of windows. A text without a pose token counts as one window, with nothing valid."""
    latest_source = -1
    for passages in _batches(_passages(sources)):
        batch = []
        for passage, windows in zip(passages, _parse(passages), strict=True):
            if not windows and passage.is_last and passage.source != latest_source:
                nothing = [Fault(0, None, "no pose tokens, such as <fps_30> <pelvis>, were found")]
                windows = [Window(passage, None, parse_xyz.XYZ, 0, 0, (), _NONE_VALID, nothing)]
            if windows:
                latest_source = passage.source
                batch += windows
        if batch:
            yield batch


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    size = 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.text) + 100
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _passages(sources: Source | Iterable[Source]) -> Iterator[Passage]:
    alone = isinstance(sources, str | bytes | Mapping | io.IOBase) or not isinstance(
        sources, Iterable
    )
    each: Iterable[Any] = [sources] if alone else sources
    for index, source in enumerate(each):
        label = "" if alone else f"text {index}"
        if isinstance(source, Mapping):
            keys = [f"{key} {source[key]!r}" for key in ("video_id", "window_id") if key in source]
            label = f"record {index}" + (f" ({', '.join(keys)})" if keys else "")
            source = source.get("token_str")
            if not isinstance(source, str):
                raise DataError(f"{label} has no text under token_str")
        if isinstance(source, str) and len(source) <= BATCH_CHARS:
            yield Passage(source, index, label)
        elif isinstance(source, str):
            starts = range(0, len(source), BATCH_CHARS)
            yield from _parts((source[at : at + BATCH_CHARS] for at in starts), index, label)
        elif isinstance(source, io.TextIOBase):
            yield from _parts(_chunks(source), index, label)
        else:
            raise DataError(
                f"expected text, a token record or an open text file, got {type(source).__name__}. "
                "Turn token ids into text first, with the tokenizer's decode"
            )


def _chunks(file: io.TextIOBase) -> Iterator[str]:
    while chunk := file.read(BATCH_CHARS):
        yield chunk


def _parts(chunks: Iterable[str], source: int, label: str) -> Iterator[Passage]:
    held: list[str] = []
    line = column = 1
    for chunk in chunks:
        cut = max((match.end() for match in _WINDOW_END.finditer(chunk)), default=0)
        if cut:
            text = "".join([*held, chunk[:cut]])
            yield Passage(text, source, label, line, column, is_last=False)
            line += text.count("\n")
            column = len(text) - text.rfind("\n") if "\n" in text else column + len(text)
            held = []
        held.append(chunk[cut:])
    yield Passage("".join(held), source, label, line, column)


def _tags(text: str) -> tuple[list[str], list[int]]:
    tags = text.split(" ")
    try:  # as we write them, which is twice as quick to read
        return tags, list(map(TOKEN_IDS.__getitem__, tags))
    except KeyError:
        tags = _TAG.findall(text)
        return tags, list(map(TOKEN_IDS.get, tags, repeat(UNKNOWN)))


def _parse(passages: list[Passage]) -> list[list[Window]]:
    """Each passage's windows."""
    tags, id_lists = zip(*(_tags(passage.text) for passage in passages), strict=True)
    firsts = np.cumsum([0, *map(len, id_lists)])
    ids = np.fromiter(chain.from_iterable(id_lists), np.int32, firsts[-1])
    begins = np.append(parse_xyz.begins_window(ids), True)
    begins[firsts] = True
    for at in np.flatnonzero(ids == UNKNOWN).tolist():
        owner = bisect_right(firsts, at) - 1
        begins[at] |= tags[owner][at - firsts[owner]].startswith("<fps_")
    is_agent = np.isin(ids, _AGENT_IDS)
    begins[:-1] |= is_agent
    begins[1:] |= is_agent

    offsets = np.flatnonzero(begins)
    found: list[list[Window]] = [[] for _ in passages]
    if not len(ids):
        return found
    grammar = parse_xyz.XYZ
    lengths, rates = grammar.measure(ids, offsets)
    owners = np.searchsorted(firsts, offsets[:-1], "right") - 1
    columns = (offsets[:-1], offsets[1:], owners, firsts[owners], lengths, rates)
    for start, end, owner, first, frames, fps in zip(*(c.tolist() for c in columns), strict=True):
        passage, at = passages[owner], start - first
        if frames:
            found[owner].append(Window(passage, at, grammar, frames, fps, ids[start:end]))
        elif not is_agent[start]:
            found[owner] += [
                Window(passage, at, grammar, *salvaged)
                for salvaged in grammar.salvage(tags[owner][at : end - first])
            ]
    return found
