"""From one track's windows and captions to documents that each stand alone."""

import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from string import Formatter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN, Grammar
from posetok.errors import UsageError
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Listed, TrackTokens
from posetok.readers.captions import Caption

_ANGLES = str.maketrans("<>", "\u2039\u203a")
# The special tokens of BERT, Mistral and GLM, such as [SEP] and [/INST].
_SQUARE_TAG = re.compile(r"\[(/?[gs]?[A-Z][A-Z_\d]+|unused\d+|control_\d+)\]")
_SIDE = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"  # a word's start, in turn_left and TurnLeft too
    r"(?i:(left|right|(?:(?:counter|anti)[- ]?)?clockwise)(?:wards?|most|hand(?:ed)?|side)?)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
)
_OTHER_SIDE = {"left": "right", "right": "left", "clockwise": "counterclockwise"}
_FAR_TIMES, _FAR_SECONDS = 2, 2  # a range may well outlast the tokens by a little

Span = tuple[int, int]  # of windows: the first, and the one after the last


@dataclass(frozen=True)
class Template:
    # The text on each side of the motion, cut where the caption goes.
    before: tuple[str, ...]
    after: tuple[str, ...]

    @classmethod
    def parse(cls, template: str, pose_tokens: Container[str]) -> "Template":
        def refusal(cause: str) -> UsageError:
            return UsageError(
                f"--template {template!r} {cause}. Give {{motion}} once and {{caption}} where it "
                "belongs, as in '{caption} {motion}'. Write a brace of your own twice"
            )

        try:
            parts = list(Formatter().parse(template.replace(r"\n", "\n").replace(r"\t", "\t")))
        except ValueError as error:
            raise refusal("has a brace without its partner") from error
        sides = [[""]]
        for literal, name, format_spec, conversion in parts:
            sides[-1][-1] += literal
            if format_spec or conversion or name not in (None, "caption", "motion"):
                raise refusal("has a field other than {caption} and {motion}")
            if name == "caption":
                sides[-1].append("")
            elif name == "motion":
                sides.append([""])
        if len(sides) != 2:
            raise refusal("does not place the motion once")
        if any(tag in pose_tokens for tag in re.findall(r"<[^<>]*>", template)):
            raise refusal("holds a pose token")
        if re.search(r"<[^<>\s]*\{caption\}", template):
            raise refusal("puts the caption inside a tag, which could make it a pose token")
        return cls(tuple(sides[0]), tuple(sides[1]))

    @property
    def has_caption(self) -> bool:
        return len(self.before) + len(self.after) > 2

    def around(self, caption: str, special: re.Pattern[str] | None = None) -> tuple[str, str]:
        """The text before the motion, and the text after it."""
        plain = without_tags(caption, special)
        return plain.join(self.before), plain.join(self.after)


def without_tags(caption: str, special: re.Pattern[str] | None) -> str:
    """Changed wherever a tokenizer could see a tag, ours or its own. `special` matches its own."""
    words = re.split(r"(\s)", _SQUARE_TAG.sub(r"(\1)", caption))
    plain = "".join(w.translate(_ANGLES) if "<" in w and ">" in w else w for w in words)
    return special.sub(lambda token: " ".join(token[0]), plain) if special else plain


def with_sides_swapped(caption: str) -> str:
    def swap(match: re.Match[str]) -> str:
        side = match[1]
        other = _OTHER_SIDE.get(side.lower(), "clockwise")
        cased = other.upper() if side.isupper() else other.title() if side[0].isupper() else other
        return cased + match[0][len(side) :]

    return _SIDE.sub(swap, caption)


class Document(NamedTuple):
    video_id: str
    start: float
    end: float
    source: str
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
    keyframe_every: int
    template: Template
    agent_tags: bool
    mirror: bool
    max_tokens: int | None
    ids: TokenizerIds | None  # without it, a word counts as a token

    def runs(self, track: TrackTokens, unbroken_steps: frozenset[int]) -> list[Span]:
        """The track's stretches without a gap."""
        steps = np.diff(track.window_ids)
        breaks = np.logical_and.reduce([steps != step for step in unbroken_steps])
        return list(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(track.texts)]))

    def covered(
        self, track: TrackTokens, runs: Sequence[Span], caption: Caption
    ) -> NDArray[np.bool_]:
        """The windows whose seen middle is in the caption's range, made at least a window long."""
        frames = self.grammar.window_frames
        first, last = caption.start * FPS, caption.end * FPS
        if (first, last) == (0, math.inf):
            return np.ones(len(track.texts), np.bool_)
        short_by = max(frames - (last - first), 0) if last > first else 0
        middles = track.window_ids + frames / 2
        for start, stop in runs:
            lead, trail = self.grammar.unseen_ends(track.texts[start:stop])
            middles[start] += lead / 2
            middles[stop - 1] -= trail / 2
        return (middles >= first - short_by / 2) & (middles < last + short_by / 2)

    def ends_far_beyond(self, track: TrackTokens, caption: Caption) -> bool:
        """As a range in frames or milliseconds does."""
        seconds = (int(track.window_ids[-1]) + self.grammar.window_frames) / FPS
        return _FAR_TIMES * seconds + _FAR_SECONDS < caption.end < math.inf

    def documents(
        self,
        track: TrackTokens,
        listed: Listed,
        runs: Sequence[Span],
        caption: str,
        covered: NDArray[np.bool_],
    ) -> Iterator[Document]:
        """For the covered windows of each run. A mirror image follows its original."""
        captions = [caption, with_sides_swapped(caption)] if self.mirror else [caption]
        surroundings = [
            self.template.around(each, self.ids and self.ids.special) for each in captions
        ]
        prose = max(self._count_prose(*each) for each in surroundings) if self.max_tokens else 0
        rows = np.flatnonzero(covered)
        is_touched = np.logical_or.reduceat(covered, [first for first, _ in runs])
        for offset, run_stop in compress(runs, is_touched.tolist()):
            inside = rows[rows.searchsorted(offset) : rows.searchsorted(run_stop)] - offset
            texts = track.texts[offset:run_stop]
            start = offset + int(inside[0])
            for windows in self._pieces(listed.name, texts, (inside[0], inside[-1] + 1), prose):
                first, last = track.window_ids[[start, start + len(windows) - 1]].tolist()
                lead, trail = self.grammar.unseen_ends(windows)
                seconds = (first + lead) / FPS, (last + self.grammar.window_frames - trail) / FPS
                about = (listed.name, *seconds, listed.source)
                images = [windows, self.grammar.mirrored(windows)] if self.mirror else [windows]
                for each, (before, after), image in zip(
                    captions, surroundings, images, strict=True
                ):
                    motion = self._joined(image)
                    yield Document(*about, each, before, motion, after, len(image))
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
            first = max(start - self.keyframe_every, 0)
            windows = self.grammar.excerpt(texts[first:end], start - first, end - first)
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

    def _count_prose(self, before: str, after: str) -> int:
        sides = self.ids.prose_ids(before, after) if self.ids else (before.split(), after.split())
        return sum(map(len, sides))

    def _size(self, window: str) -> int:
        return window.count("<") + 2 * self.agent_tags

    def _joined(self, windows: list[str]) -> str:
        if not self.agent_tags:
            return " ".join(windows)
        return f"{AGENT_OPEN} {f' {AGENT_CLOSE} {AGENT_OPEN} '.join(windows)} {AGENT_CLOSE}"
