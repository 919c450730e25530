"""From one track's windows and captions to documents that each stand alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN, Grammar
from posetok.errors import UsageError
from posetok.export.corpus.template import Template, with_sides_swapped
from posetok.export.token_run import TrackTokens
from posetok.readers.captions import Caption

Span = tuple[int, int]  # of windows: the first, and the one after the last
_FAR_TIMES, _FAR_SECONDS = 2, 2  # a range may well outlast the tokens by a little


class Document(NamedTuple):
    video_id: str
    start: float
    end: float
    caption: str
    before: str
    motion: str  # tags, with one space between each two
    after: str
    windows: int

    @property
    def text(self) -> str:
        return self.before + self.motion + self.after


@dataclass(frozen=True)
class Cutter:
    grammar: Grammar
    unbroken_steps: frozenset[int]
    template: Template
    agent_tags: bool
    mirror: bool
    max_tokens: int | None
    count_prose: Callable[[str, str], int]  # the tokens of the text before and after a motion

    def runs(self, track: TrackTokens) -> list[Span]:
        """The track's stretches without a gap."""
        steps = np.diff(track.window_ids)
        breaks = np.logical_and.reduce([steps != step for step in self.unbroken_steps])
        return list(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(track.texts)]))

    def covered(self, track: TrackTokens, caption: Caption) -> NDArray[np.bool_]:
        """The windows whose middle lies in the caption's range, made at least a window long."""
        frames = self.grammar.window_frames
        first, last = caption.start * FPS, caption.end * FPS
        if (first, last) == (0, math.inf):
            return np.ones(len(track.texts), np.bool_)
        short_by = max(frames - (last - first), 0) if last > first else 0
        middles = track.window_ids + frames / 2
        return (middles >= first - short_by / 2) & (middles < last + short_by / 2)

    def ends_far_beyond(self, track: TrackTokens, caption: Caption) -> bool:
        """As a range in frames or milliseconds does."""
        seconds = (int(track.window_ids[-1]) + self.grammar.window_frames) / FPS
        return _FAR_TIMES * seconds + _FAR_SECONDS < caption.end < math.inf

    def documents(
        self, track: TrackTokens, runs: Sequence[Span], caption: str, covered: NDArray[np.bool_]
    ) -> Iterator[Document]:
        """For the covered windows of each run. A mirror image follows its original."""
        captions = [caption, with_sides_swapped(caption)] if self.mirror else [caption]
        surroundings = [self.template.around(each) for each in captions]
        prose = max(self.count_prose(*each) for each in surroundings) if self.max_tokens else 0
        rows = np.flatnonzero(covered)
        is_touched = np.logical_or.reduceat(covered, [first for first, _ in runs])
        for offset, run_stop in compress(runs, is_touched.tolist()):
            inside = rows[rows.searchsorted(offset) : rows.searchsorted(run_stop)] - offset
            texts = track.texts[offset:run_stop]
            start = offset + int(inside[0])
            for windows in self._pieces(track.name, texts, (inside[0], inside[-1] + 1), prose):
                first, last = track.window_ids[[start, start + len(windows) - 1]].tolist()
                seconds = first / FPS, (last + self.grammar.window_frames) / FPS
                images = [windows, self.grammar.mirrored(windows)] if self.mirror else [windows]
                for each, (before, after), image in zip(
                    captions, surroundings, images, strict=True
                ):
                    motion = self._joined(image)
                    yield Document(track.name, *seconds, each, before, motion, after, len(image))
                start += len(windows)

    def _pieces(self, name: str, texts: list[str], span: Span, prose: int) -> Iterator[list[str]]:
        """The span's windows, in pieces that each take as many as fit."""
        start, stop = map(int, span)
        if self.max_tokens is None:
            yield self.grammar.excerpt(texts, start, stop)
            return
        room = self.max_tokens - prose - 1  # a trainer adds an end token
        while start < stop:
            end, size = start + 1, self._size(texts[start])
            while end < stop and (size := size + self._size(texts[end])) <= room:
                end += 1
            windows = self.grammar.excerpt(texts, start, end)
            size = sum(map(self._size, windows))  # more, if the first became a keyframe
            while size > room and len(windows) > 1:
                size -= self._size(windows.pop())
            if size > room:
                raise UsageError(
                    f"a document of {name!r} takes {size + prose + 1} tokens with only one window, "
                    f"which is over --max-tokens {self.max_tokens}. Give a higher limit"
                )
            yield windows
            start += len(windows)

    def _size(self, window: str) -> int:
        return window.count("<") + 2 * self.agent_tags

    def _joined(self, windows: list[str]) -> str:
        if not self.agent_tags:
            return " ".join(windows)
        return f"{AGENT_OPEN} {f' {AGENT_CLOSE} {AGENT_OPEN} '.join(windows)} {AGENT_CLOSE}"


def count_words(before: str, after: str) -> int:
    """Stands in for a tokenizer."""
    return len(before.split()) + len(after.split())
