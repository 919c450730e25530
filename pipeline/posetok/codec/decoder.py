"""Tokens back to poses, from records or from whatever a language model wrote."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from posetok.codec.decoded import Decoded, Problem
from posetok.codec.grammar import Grammar, check_window_frames
from posetok.codec.parsing.parsed import Evaluator, Fault
from posetok.codec.parsing.passages import Source
from posetok.codec.parsing.sections import Window, WindowFinder
from posetok.codec.registry import grammars
from posetok.errors import DataError

USUAL_FRAMES = 8  # the shape of a result whose tokens give no length
VOTERS = 1000  # windows that decide the shape in lenient mode
FRAMES_AT_ONCE = 1 << 12  # keeps the interpolation's arrays in the CPU's cache
FRAMES_PER_BATCH = 1 << 16

Sources = Source | Iterable[Source]


def decode_text(
    sources: Sources, strict: bool = True, window_frames: int | None = None, restore: bool = False
) -> Decoded:
    """Every window of a text, a record or an iterable of them. Strict raises DataError."""
    return Decoder(strict, window_frames, restore).decode(sources)


def decode_batches(
    sources: Sources, strict: bool = True, window_frames: int | None = None, restore: bool = False
) -> Iterator[Decoded]:
    """The same, a few megabytes at a time. All batches have one shape."""
    return Decoder(strict, window_frames, restore).batches(sources)


class Decoder:
    """Each call continues the last one, and must end between windows."""

    def __init__(
        self, strict: bool = True, window_frames: int | None = None, restore: bool = False
    ) -> None:
        if window_frames is not None:
            check_window_frames(window_frames)
        self._strict, self._frames, self._finder = strict, window_frames, WindowFinder(restore)
        self._grammar: Grammar | None = None  # it gives the shape of every result
        self._done = 0

    def decode(self, sources: Sources) -> Decoded:
        parts = list(self.batches(sources))
        return Decoded.joined(parts or [Decoded.blank(0, self._usual_grammar([]))])

    def batches(self, sources: Sources) -> Iterator[Decoded]:
        batches = self._finder.find(sources)
        voters = 1 if self._strict else VOTERS
        ahead: list[Window] = []
        while not self._grammar and len(ahead) < voters and (batch := next(batches, None)):
            ahead += batch
        self._grammar = grammar = self._usual_grammar(ahead[:voters])
        step = FRAMES_PER_BATCH // grammar.window_frames
        for batch in chain([ahead], batches):
            for start in range(0, len(batch), step):
                windows = batch[start : start + step]
                problems = _problems(windows, grammar, self._done)
                if self._strict and (first := next(problems, None)):
                    raise DataError(
                        f"{first}. Decoding with --lenient or strict=False keeps the rest"
                    )
                decoded = _decode(windows, grammar)
                decoded.problems += problems
                self._done += len(windows)
                yield decoded

    def _usual_grammar(self, windows: list[Window]) -> Grammar:
        """That of the shape that most valid joints have; of equals, the first."""
        votes: Counter[tuple[object, ...]] = Counter()
        firsts: dict[tuple[object, ...], Grammar] = {}
        for _, window in windows:
            if window.grammar and self._frames in (None, window.grammar.window_frames):
                votes[_shape(window.grammar)] += sum(window.valid)
                firsts.setdefault(_shape(window.grammar), window.grammar)
        if votes:
            return firsts[votes.most_common(1)[0][0]]
        return self._grammar or grammars()[0](self._frames or USUAL_FRAMES)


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


def _decode(windows: list[Window], grammar: Grammar) -> Decoded:
    decoded = Decoded.blank(len(windows), grammar)
    decoded.fps[:] = [window.parsed.fps for window in windows]
    decoded.sources[:] = [window.section.passage.source for window in windows]
    rows_by_evaluator: dict[Evaluator, list[int]] = defaultdict(list)
    for row, (_, window) in enumerate(windows):
        if window.evaluator and window.grammar and _shape(window.grammar) == _shape(grammar):
            rows_by_evaluator[window.evaluator].append(row)
            decoded.valid[row] = window.valid if window.faults else True
    step = FRAMES_AT_ONCE // grammar.window_frames
    for evaluate, all_rows in rows_by_evaluator.items():
        for start in range(0, len(all_rows), step):
            rows = all_rows[start : start + step]
            knots = [windows[row].parsed.knots for row in rows]
            own = windows[rows[0]].parsed.grammar
            decoded.poses[rows], decoded.is_knot[rows] = evaluate(knots, own)
    decoded.poses.swapaxes(1, 2)[~decoded.valid] = np.nan
    decoded.is_knot[~decoded.valid] = False
    return decoded
