"""Tokens back to poses, from records or from whatever a language model wrote."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, Body
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN, Evaluator, Grammar, Parsed, TextReader
from posetok.codec.registry import METHODS
from posetok.codec.text import Fault, Passage, Section, Sources, passage_batches
from posetok.errors import DataError

USUAL_FRAMES = 8  # the shape of a result whose tokens give no length
VOTERS = 1000  # windows that decide the shape in lenient mode
FRAMES_PER_BATCH = 1 << 12  # keeps the interpolation's arrays in the CPU's cache

Window = tuple[Section, Parsed]

_WORDS = re.compile(r"\w")
_WRAPPER = re.compile(f"{AGENT_OPEN}|{AGENT_CLOSE}")
_NOTHING = Parsed(faults=[Fault(0, None, "the text holds no window of pose tokens")])
_EMPTY = Parsed(faults=[Fault(0, None, f"{AGENT_OPEN} holds no window of pose tokens")])


@dataclass(frozen=True, slots=True)
class Problem:
    window: int  # row in the result
    joint: str | None  # None if it is not about one joint
    place: str  # the record or text, line and column
    message: str

    def __str__(self) -> str:
        parts = (f"window {self.window}", self.joint, self.place and f"at {self.place}")
        return f"{', '.join(filter(None, parts))}: {self.message}"


class Decoded(np.ndarray):
    """Float32 poses (N, W, J, 3) in metres, NaN where a joint is not `valid` or was not seen.

    Poses that are restored to a place kilometres from the origin are float64.
    The attributes describe these N windows, so slices and results of arithmetic are plain arrays.
    """

    valid: NDArray[np.bool_]  # (N, J)
    is_knot: NDArray[np.bool_]  # (N, J, W)
    fps: NDArray[np.int64]  # (N,), 0 where the tokens do not say
    sources: NDArray[np.int64]  # (N,), the index of the text or record that held the window
    documents: NDArray[np.int64]  # (N,), equal for the windows of one motion
    real_frames: NDArray[np.int64]  # (N,); the other frames pad the end of a clip
    channels: dict[str, NDArray[np.floating]]  # `seen` (N, W, J), `rotations` (N, W, J, 4)
    facts: list[Mapping[str, Any]]  # for each window, what restoring told of its source
    problems: list[Problem]
    grammar: Grammar  # of the first window of this shape

    @classmethod
    def joined(cls, parts: Sequence["Decoded"]) -> "Decoded":
        whole = np.concatenate([part.poses for part in parts]).view(cls)
        for name in ("valid", "is_knot", "fps", "sources", "documents", "real_frames"):
            setattr(whole, name, np.concatenate([getattr(part, name) for part in parts]))
        whole.problems = [problem for part in parts for problem in part.problems]
        whole.facts = [facts for part in parts for facts in part.facts]
        whole.grammar, whole.channels, start = parts[0].grammar, {}, 0
        for part in parts:
            whole.set_channels(slice(start, start := start + len(part)), part.channels)
        return whole

    def set_channels(self, rows: Any, channels: Mapping[str, NDArray[Any]]) -> None:
        """The other windows have seen all, and have no other channel."""
        for name, values in channels.items():
            if name not in self.channels:
                shape, absent = (len(self), *values.shape[1:]), 1 if name == "seen" else np.nan
                self.channels[name] = np.full(shape, absent, np.float32)
            if values.dtype == np.float64 == self.dtype:
                self.channels[name] = self.channels[name].astype(np.float64, copy=False)
            self.channels[name][rows] = values

    @property
    def body(self) -> Body:
        return self.grammar.body

    @property
    def poses(self) -> NDArray[np.float32]:
        """The same memory, as a plain array."""
        return self.view(np.ndarray)

    @property
    def valid_rate(self) -> float:
        """The share of windows in which every joint is valid."""
        return float(self.valid.all(axis=1).mean()) if len(self) else 0.0

    def copy(self, order: Any = "C") -> Any:
        # A view, such as a reshaped one, has the class but not the attributes.
        return Decoded.joined([self]) if vars(self) else self.poses.copy("K")

    __copy__ = __deepcopy__ = copy

    def __getitem__(self, index: Any) -> Any:
        return self.poses[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray.view, (self.poses, Decoded), vars(self) or None

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


def decode_text(
    sources: Sources,
    strict: bool = True,
    window_frames: int | None = None,
    restore: bool = False,
    bodies: Iterable[Body] = (),
) -> Decoded:
    """Every window of a text, a record or an iterable of them. Strict raises DataError."""
    return Decoder(strict, window_frames, restore, bodies).decode(sources)


class Decoder:
    """Each call continues the last one, and must end between windows.

    `bodies` are those that the tokens may be of, beside the built-in ones.
    """

    def __init__(
        self,
        strict: bool = True,
        window_frames: int | None = None,
        restore: bool = False,
        bodies: Iterable[Body] = (),
    ) -> None:
        bodies, kinds = (*bodies, H36M17), dict.fromkeys(row.grammar for row in METHODS.values())
        self._strict, self._frames = strict, window_frames
        fallback = next(kind for kind in kinds if kind.holds_any_body or bodies[0] == H36M17)
        frames = USUAL_FRAMES if window_frames is None else window_frames
        # The grammar gives the shape of every result. The first windows choose it.
        self._grammar, self._is_chosen = fallback(frames, bodies[0]), False
        # A match's group is named after its grammar.
        tokens = "|".join(f"(?P<{kind.name}>{kind.reader.token})" for kind in kinds)
        self._token = re.compile(f"(?=<)(?:{tokens})")
        self._opening = re.compile("|".join(f"(?P<{k.name}>{k.reader.opening})" for k in kinds))
        self._boundary = re.compile("|".join([AGENT_CLOSE, *(k.reader.boundary for k in kinds)]))
        self._readers = {kind.name: kind.reader(kind, self._token, restore) for kind in kinds}
        for reader in self._readers.values():
            reader.bodies = bodies
        self._sections, self._done, self._document = count(), 0, -1
        self._on_line = 0  # windows so far in this line, text or record
        self._passage: Passage | None = None  # of the last window

    def decode(self, sources: Sources) -> Decoded:
        return Decoded.joined(list(self.batches(sources)) or [_evaluated([], self._grammar)])

    def batches(self, sources: Sources) -> Iterator[Decoded]:
        """Some windows at a time. All batches have one shape."""
        windows = self._windows(sources)
        if not self._is_chosen:
            self._choose_grammar(voters := list(islice(windows, 1 if self._strict else VOTERS)))
            windows = chain(voters, windows)
        while batch := list(islice(windows, FRAMES_PER_BATCH // self._grammar.window_frames)):
            problems = _problems(batch, self._grammar, self._done)
            if self._strict and (first := next(problems, None)):
                raise DataError(f"{first}. Decoding with --lenient or strict=False keeps the rest")
            decoded = _evaluated(batch, self._grammar)
            decoded.problems += problems
            decoded.documents[:] = list(starmap(self._document_of, batch))
            self._done += len(batch)
            yield decoded

    def _choose_grammar(self, windows: list[Window]) -> None:
        """That of the shape that most valid joints have; of equals, the first."""
        votes: Counter[Grammar] = Counter()
        firsts: dict[object, Grammar] = {}
        for _, window in windows:
            if (own := window.grammar) and self._frames in (None, own.window_frames):
                votes[firsts.setdefault(_shape(own), own)] += sum(window.valid)
        self._grammar = max(votes, key=votes.__getitem__, default=self._grammar)
        self._is_chosen = True

    def _windows(self, sources: Sources) -> Iterator[Window]:
        """A text without any counts as one window with no valid joint."""
        latest_source = -1
        for passages in passage_batches(sources, self._boundary):
            sections: list[tuple[TextReader | Parsed, Section]] = []
            for passage in passages:
                found = list(self._stretches(passage.text))
                if not found and passage.is_last and passage.source != latest_source:
                    found = [(_NOTHING, -1, 0)]
                for reader, start, end in found:
                    text, latest_source = passage.text[start:end].rstrip(), passage.source
                    sections.append((reader, Section(text, passage, start, next(self._sections))))
            results = {}
            for reader in self._readers.values():
                if share := [section for owner, section in sections if owner is reader]:
                    if reader.restore and not reader.restores:
                        raise DataError(
                            "these tokens have no side columns that say where the source was, so "
                            "they cannot be restored. Use --method motion, or leave out --restore"
                        )
                    results[reader] = iter(reader.read(share))
            for owner, section in sections:
                for parsed in next(results[owner]) if isinstance(owner, TextReader) else [owner]:
                    yield section, parsed

    def _stretches(self, text: str) -> Iterator[tuple[TextReader | Parsed, int, int]]:
        """Who reads from where to where. A wrapper without tokens is read already."""
        start, opened = 0, False
        for wrapper in _WRAPPER.finditer(text) if AGENT_OPEN[1:] in text else ():
            found = list(self._by_grammar(text, start, wrapper.start()))
            if not found and opened and wrapper[0] == AGENT_CLOSE:
                yield _EMPTY, start - len(AGENT_OPEN), start
            yield from found
            start, opened = wrapper.end(), wrapper[0] == AGENT_OPEN
        yield from self._by_grammar(text, start, len(text))

    def _by_grammar(self, text: str, start: int, end: int) -> Iterator[tuple[TextReader, int, int]]:
        """The first token decides. Another grammar's tokens are strays until it opens a window."""
        if not (first := self._token.search(text, start, end)):
            return
        reader, start = self._readers[str(first.lastgroup)], first.start()
        marks = (other.mark for other in self._readers.values() if other is not reader)
        if any(text.find(mark, start, end) >= 0 for mark in marks):
            for opening in self._opening.finditer(text, start, end):
                if (other := self._readers[str(opening.lastgroup)]) is not reader:
                    yield reader, start, opening.start()
                    reader, start = other, opening.start()
        yield reader, start, end

    def _document_of(self, section: Section, parsed: Parsed) -> int:
        """A number that rises where one motion ends and the next begins."""
        passage, last = section.passage, self._passage
        record = passage.record or {}
        is_new = last is None or (last is not passage and last.is_last)
        opens = last is None or parsed.opens_document
        if is_new and last:
            last_video = (last.record or {}).get("video_id")
            opens |= "text" in record or record.get("video_id") != last_video
        if parsed.grammar and not parsed.grammar.continues and "window_id" not in record:
            # Windows that stand alone have no mark of a start, but a caption or a line of its own.
            start = section.start + parsed.start
            before = passage.text[max(start - 200, 0) : start]
            gap = before.replace(AGENT_OPEN, "").rpartition(">")[2]
            if is_new or "\n" in gap:
                opens, self._on_line = opens or self._on_line > 1, 0
            opens |= _WORDS.search(gap) is not None
        self._document += opens
        self._on_line, self._passage = self._on_line + 1, passage
        return self._document


def _shape(grammar: Grammar) -> tuple[object, ...]:
    return grammar.window_frames, grammar.body


def _problems(windows: list[Window], usual: Grammar, first_row: int) -> Iterator[Problem]:
    for row, (section, window) in enumerate(windows, first_row):
        faults, own = window.faults, window.grammar or usual
        if _shape(own) != _shape(usual):
            has, holds = f"{own.window_frames} frames", str(usual.window_frames)
            if own.body != usual.body:
                has, holds = f"the body {own.body.name}", usual.body.name
            message = f"it has {has}, but this result holds windows of {holds}"
            faults = [*faults, Fault(window.start, None, message)]
        for at, joint, message in faults:
            place = section.passage.place(section.start + at)
            yield Problem(row, None if joint is None else own.body.joints[joint], place, message)


def _evaluated(windows: list[Window], grammar: Grammar) -> Decoded:
    """A window of another shape than the grammar's has no valid joint."""
    parsed = [window for _, window in windows]
    frames, joints = grammar.window_frames, len(grammar.body.joints)
    valid, real_frames = np.zeros((len(parsed), joints), np.bool_), np.full(len(parsed), frames)
    alike: dict[tuple[Evaluator, bool], list[int]] = defaultdict(list)
    for row, window in enumerate(parsed):
        if window.evaluator and window.grammar and _shape(window.grammar) == _shape(grammar):
            alike[window.evaluator, window.grammar.rotations].append(row)
            valid[row] = window.valid if window.faults else True
            if window.real_frames is not None:
                real_frames[row] = window.real_frames
    results = [
        (rows, evaluate([parsed[row].knots for row in rows], parsed[rows[0]].grammar))
        for (evaluate, _), rows in alike.items()
    ]
    dtype = np.result_type(np.float32, *(result.poses for _, result in results))
    decoded = np.full((len(parsed), frames, joints, 3), np.nan, dtype).view(Decoded)
    decoded.is_knot = np.zeros((*valid.shape, frames), np.bool_)
    decoded.valid, decoded.real_frames, decoded.grammar = valid, real_frames, grammar
    decoded.fps = np.array([window.fps for window in parsed], np.int64)
    decoded.sources = np.array([section.passage.source for section, _ in windows], np.int64)
    decoded.facts, decoded.documents = [window.facts for window in parsed], 0 * decoded.sources
    decoded.channels, decoded.problems = {}, []
    for rows, (poses, is_knot, channels) in results:
        decoded.poses[rows], decoded.is_knot[rows] = poses, is_knot
        decoded.set_channels(rows, channels)
    decoded.poses.swapaxes(1, 2)[~valid], decoded.is_knot[~valid] = np.nan, False
    if "rotations" in decoded.channels:
        decoded.channels["rotations"].swapaxes(1, 2)[~valid] = np.nan
    return decoded
