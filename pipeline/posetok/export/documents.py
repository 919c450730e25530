"""From one track's windows and captions to documents that each stand alone."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from string import Formatter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.errors import UsageError
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Listed, TrackTokens
from posetok.readers.captions import Caption
from posetok.tokenizer import Tokenizer

_ANGLES = str.maketrans("<>", "\u2039\u203a")
# The special tokens of BERT, Mistral and GLM, such as [SEP] and [/INST].
_SQUARE_TAG = re.compile(r"\[(/?[gs]?[A-Z][A-Z_\d]+|unused\d+|control_\d+)\]")
_SIDE = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"  # a word's start, in turn_left and TurnLeft too
    r"(?i:(left|right|(?:(?:counter|anti)[- ]?)?clockwise)(?:wards?|most|hand(?:ed)?|side)?)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
)
_OTHER_SIDE = {"left": "right", "right": "left", "clockwise": "counterclockwise"}


@dataclass(frozen=True)
class CorpusOptions:
    """What the user asks of the documents."""

    captions: Path | None = None
    template: str = "{caption} {motion}"
    agent_tags: bool = True
    mirror: bool = False
    max_tokens: int | None = None
    splits: tuple[str, ...] = ()
    val_fraction: float = 0.0
    test_fraction: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.splits and (self.val_fraction or self.test_fraction):
            raise UsageError("give --splits or fractions, not both")
        if not self.val_fraction + self.test_fraction < 1:
            raise UsageError("--val-fraction and --test-fraction must add up to less than 1")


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


class Cutter(NamedTuple):
    """All that decides how tracks are cut."""

    tokenizer: Tokenizer
    options: CorpusOptions
    template: Template
    ids: TokenizerIds | None  # without it, a word counts as a token


class Cuts:
    """The documents of one track."""

    def __init__(
        self, cutter: Cutter, track: TrackTokens, listed: Listed, unbroken_steps: frozenset[int]
    ) -> None:
        self._tokenizer, self._options, self._template, self._ids = cutter
        self._grammar, self._texts, self._listed = cutter.tokenizer.grammar, track.texts, listed
        is_break = ~np.isin(np.diff(track.window_ids), list(unbroken_steps))
        self._stretches = np.append(0, is_break.cumsum())
        # The frames that each window shows, which are fewer at the ends of a stretch.
        self.starts = track.window_ids.copy()
        self.ends = track.window_ids + self._grammar.window_frames
        for start, stop in pairwise([0, *np.flatnonzero(is_break) + 1, len(track.texts)]):
            lead, trail = self._grammar.unseen_ends(track.texts[start:stop])
            self.starts[start] += lead
            self.ends[stop - 1] -= trail

    def covered(self, caption: Caption) -> NDArray[np.intp]:
        """The windows whose middle is in the caption's range, made at least a window long."""
        first, last, middles = caption.start * FPS, caption.end * FPS, (self.starts + self.ends) / 2
        short_by = max(self._grammar.window_frames - (last - first), 0) if last > first else 0
        return np.flatnonzero((middles >= first - short_by / 2) & (middles < last + short_by / 2))

    def documents(self, caption: str, rows: NDArray[np.intp]) -> Iterator[Document]:
        """For each unbroken stretch of these windows. A mirror image follows its original."""
        captions = [caption, with_sides_swapped(caption)] if self._options.mirror else [caption]
        special = self._ids.special if self._ids else None
        sides = [self._template.around(each, special) for each in captions]
        prose = max(self._count_prose(*each) for each in sides) if self._options.max_tokens else 0
        for stretch in np.split(rows, np.flatnonzero(np.diff(self._stretches[rows])) + 1):
            start, stop = int(stretch[0]), int(stretch[-1]) + 1
            while start < stop:
                windows = self._piece(start, stop, prose)
                first, last = self.starts[start], self.ends[start + len(windows) - 1]
                about = self._listed.name, int(first) / FPS, int(last) / FPS, self._listed.source
                images = [windows, self._grammar.mirrored(windows)] if captions[1:] else [windows]
                for each, (before, after), image in zip(captions, sides, images, strict=True):
                    yield Document(*about, each, before, self._joined(image), after, len(image))
                start += len(windows)

    def _piece(self, start: int, stop: int, prose: int) -> list[str]:
        """As many of these windows as fit, rewritten to stand alone."""
        texts, limit = self._texts, self._options.max_tokens
        first = max(start - self._tokenizer.tokens.keyframe_every, 0)
        if limit is None:
            return self._grammar.excerpt(texts[first:stop], start - first, stop - first)
        room = limit - prose - 1  # a trainer adds an end token
        end, size = start + 1, self._size(texts[start])
        while end < stop and (size := size + self._size(texts[end])) <= room:
            end += 1
        windows = self._grammar.excerpt(texts[first:end], start - first, end - first)
        size = sum(map(self._size, windows))  # more, if the first became a keyframe
        while size > room and len(windows) > 1:
            size -= self._size(windows.pop())
        if size > room:
            raise UsageError(
                f"a document of {self._listed.name!r} takes {size + prose + 1} tokens with only "
                f"one window, which is over --max-tokens {limit}. Give a higher limit"
            )
        return windows

    def _count_prose(self, before: str, after: str) -> int:
        sides = self._ids.prose_ids(before, after) if self._ids else (before.split(), after.split())
        return sum(map(len, sides))

    def _size(self, window: str) -> int:
        return window.count("<") + 2 * self._options.agent_tags

    def _joined(self, windows: list[str]) -> str:
        if not self._options.agent_tags:
            return " ".join(windows)
        return f"{AGENT_OPEN} {f' {AGENT_CLOSE} {AGENT_OPEN} '.join(windows)} {AGENT_CLOSE}"
