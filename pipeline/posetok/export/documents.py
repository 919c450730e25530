"""From one track's windows and captions to documents that each stand alone."""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise, product
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.decoder import decode_text
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.errors import UsageError
from posetok.export.describe import describe
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Listed, Record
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
_MOTION = "<\0>"  # holds its place in a template, and is in no caption that has lost its tags
# By task. Of the text before, the motion and the text after, the last one there is the answer.
_CHAT = {
    "text_to_motion": "Show this motion: {caption}{motion}",
    "motion_to_text": "Describe this motion: {motion}{caption}",
}
_CONTINUE = "Continue this motion: "


@dataclass(frozen=True)
class CorpusOptions:
    """What the user asks of the documents."""

    captions: Path | None = None
    template: str = "{caption} {motion}"
    describe: bool = False
    chat: bool = False
    agent_tags: bool = False
    mirror: bool = False
    max_tokens: int | None = None
    splits: tuple[str, ...] = ()
    val_fraction: float = 0.0
    test_fraction: float = 0.0
    seed: int = 0

    @property
    def has_caption(self) -> bool:
        return "{caption}" in self.template.replace("{{", "")

    def check(self, tokenizer: Tokenizer) -> None:
        if self.chat and self.template != CorpusOptions.template:
            raise UsageError("a model's own template lays out chat rows. Leave out --template")
        check_template(self.template, tokenizer.vocabulary[2:])
        if self.splits and (self.val_fraction or self.test_fraction):
            raise UsageError("give --splits or fractions, not both")
        if not self.val_fraction + self.test_fraction < 1:
            raise UsageError("--val-fraction and --test-fraction must add up to less than 1")
        if self.describe and not self.has_caption:
            raise UsageError("--describe writes captions. Give the --template a {caption}")
        if self.describe and not tokenizer.grammar.continues:
            raise UsageError(
                "--describe needs to know up and travel. Tokenize with --method motion"
            )
        if self.mirror:
            tokenizer.require_mirror()


def check_template(template: str, pose_tokens: Container[str]) -> None:
    try:
        fields = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError:  # a brace without its partner
        fields = []
    if (
        [each for each in fields if each != ("caption", "", None)] != [("motion", "", None)]
        or any(tag in pose_tokens for tag in re.findall(r"<[^<>]*>", template))
        or re.search(r"<[^<>\s]*\{caption\}", template)
    ):
        raise UsageError(
            f"--template {template!r} must hold {{motion}} once, no pose token, and no other field "
            "but {caption}, which cannot be inside a tag. Write a brace of your own twice"
        )


def around(template: str, caption: str, special: re.Pattern[str] | None = None) -> list[str]:
    """The text before the motion, and the text after it."""
    template = template.replace(r"\n", "\n").replace(r"\t", "\t")
    return template.format(caption=without_tags(caption, special), motion=_MOTION).split(_MOTION, 1)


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
    track: "Cuts"
    rows: range  # of its windows
    before: str
    motion: str  # tags, with one space between each two
    after: str
    task: str  # of a chat row
    mirrored: bool
    caption: str = ""
    captioned_by: str = ""
    part: int = 1
    parts: int = 1

    def columns(self) -> dict[str, Any]:
        asked, answer = self.before + self.motion * bool(self.after), self.after or self.motion
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        return {
            "video_id": self.track.listed.name,
            "start": int(self.track.frames[self.rows[0], 0]) / FPS,
            "end": int(self.track.frames[self.rows[-1], 1]) / FPS,
            "caption": self.caption,
            **(
                {"messages": messages, "task": self.task} if self.task else {"text": asked + answer}
            ),
            "source": self.track.listed.source,
            **{name: getattr(self, name) for name in ("captioned_by", "mirrored", "part", "parts")},
        }


Maker = Callable[[int, int], list[Document]]  # the documents of a range of windows


class Cutter(NamedTuple):
    """All that decides how tracks are cut."""

    tokenizer: Tokenizer
    options: CorpusOptions
    ids: TokenizerIds | None  # without it, a word counts as a token
    framing: int  # tokens that a trainer adds to a document


class Cuts:
    """The documents of one track."""

    def __init__(
        self, cutter: Cutter, listed: Listed, records: list[Record], unbroken_steps: list[int]
    ) -> None:
        self._tokenizer, self._options, self._ids, self._framing = cutter
        self.listed, self._grammar = listed, cutter.tokenizer.grammar
        self._texts = [record.token_str for record in records]
        self._starts = np.array([record.window_id for record in records])
        is_break = (np.diff(self._starts)[:, None] != unbroken_steps).all(axis=1)
        self._stretches = np.append(0, is_break.cumsum())
        self._excerpts: dict[tuple[int, int], list[str]] = {}  # captions often share one

    @cached_property
    def frames(self) -> NDArray[np.int64]:
        """(N, 2): from where to where each window shows anything."""
        frames = np.add.outer(self._starts, [0, self._grammar.window_frames])
        for start, stop in self._unbroken(np.arange(len(frames))):
            lead, trail = self._grammar.unseen_ends(self._texts[start:stop])
            frames[start, 0] += lead
            frames[stop - 1, 1] -= trail
        return frames

    def covered(self, caption: Caption) -> NDArray[np.intp]:
        """The windows whose middle is in the caption's range, made at least a window long."""
        if (caption.start, caption.end) == (0, np.inf):
            return np.arange(len(self._texts))
        first, last, middles = caption.start * FPS, caption.end * FPS, self.frames.mean(axis=1)
        short_by = max(self._grammar.window_frames - (last - first), 0) if last > first else 0
        return np.flatnonzero((middles >= first - short_by / 2) & (middles < last + short_by / 2))

    def documents(self, captions: list[tuple[str, NDArray[np.intp]]]) -> Iterator[Document]:
        """Of these captions with their windows, and then any that the whole track gives."""
        jobs: list[tuple[Maker, Any]] = [
            (partial(self._captioned, c), rows) for c, rows in captions
        ]
        everything = np.arange(len(self._texts))
        jobs += [(partial(self._captioned, None), everything)] * self._options.describe
        for make, rows in jobs + [(self._continued, everything)] * self._options.chat:
            parts = [
                each for span in self._unbroken(rows) for each in self._evenly(*span, make) if each
            ]
            for number, part in enumerate(parts, 1):
                yield from (each._replace(part=number, parts=len(parts)) for each in part)

    def _unbroken(self, rows: NDArray[np.intp]) -> list[tuple[int, int]]:
        pieces = np.split(rows, np.flatnonzero(np.diff(self._stretches[rows])) + 1)
        return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]

    def _evenly(self, start: int, stop: int, make: Maker) -> list[list[Document]]:
        """The documents of as few parts as fit, which have about as many tokens each."""
        if (limit := self._options.max_tokens) is None:
            return [make(start, stop)]
        sizes = (text.count("<") + 2 * self._options.agent_tags for text in self._texts[start:stop])
        totals = np.cumsum([0, *sizes])
        middles = (totals[1:] + totals[:-1]) / 2 / totals[-1]
        count, added = totals[-1] // limit, 0  # prose and a keyframe add to a part's windows
        while True:
            count += 1 + count // 100
            cuts = np.flatnonzero(np.diff(np.floor(middles * count), prepend=-1, append=-1))
            if np.diff(totals[cuts]).max() + added > limit and len(cuts) < len(totals):
                continue
            parts = []
            for first, last in pairwise(cuts.tolist()):
                parts.append(make(start + first, start + last))
                if (size := max(map(self._size, parts[-1]), default=0)) > limit:
                    if last == first + 1:
                        raise UsageError(
                            f"a document of {self.listed.name!r} takes {size} tokens with only "
                            f"one window, which is over --max-tokens {limit}. Give a higher limit"
                        )
                    added = size - (totals[last] - totals[first])
                    break
            else:
                return parts

    def _captioned(self, caption: str | None, start: int, stop: int) -> list[Document]:
        """Where the caption is None, rules write one."""
        author = "rule" if caption is None else "user" if caption else ""
        if caption is None:
            poses = decode_text(self._excerpt(start, stop), bodies=[self._grammar.body]).poses
            caption = describe(np.concatenate(poses), self._grammar.body, self._options.seed)
        templates = _CHAT if self._options.chat else {"": self._options.template}
        documents, rows = [], range(start, stop)
        for task, (n, motion) in product(templates, enumerate(self._images(start, stop))):
            text = with_sides_swapped(caption) if n else caption
            before, after = around(
                templates[task], text, self._ids.special if self._ids and text else None
            )
            documents.append(Document(self, rows, before, motion, after, task, n > 0, text, author))
        return documents

    def _continued(self, start: int, stop: int) -> list[Document]:
        """The first half asks for the second."""
        if (middle := (start + stop) // 2) == start:
            return []
        halves = zip(self._images(start, middle), self._images(middle, stop), strict=True)
        return [
            Document(self, range(start, stop), _CONTINUE, first, second, "continue_motion", n > 0)
            for n, (first, second) in enumerate(halves)
        ]

    def _excerpt(self, start: int, stop: int) -> list[str]:
        """These windows, rewritten to stand alone. Of a track's start, only the first needs it."""
        if (start, stop) not in self._excerpts:
            key, end = max(start - self._tokenizer.tokens.keyframe_every, 0), stop if start else 1
            head = self._grammar.excerpt(self._texts[key:end], start - key, end - key)
            self._excerpts[start, stop] = head + self._texts[end:stop]
        return self._excerpts[start, stop]

    def _images(self, start: int, stop: int) -> list[str]:
        """A motion's text, and its mirror image's if that is asked for."""
        windows = self._excerpt(start, stop)
        images = [windows, self._grammar.mirrored(windows)] if self._options.mirror else [windows]
        if not self._options.agent_tags:
            return list(map(" ".join, images))
        return [" ".join(f"{AGENT_OPEN} {text} {AGENT_CLOSE}" for text in each) for each in images]

    def _size(self, document: Document) -> int:
        before, after = document.before, document.after
        sides = self._ids.prose_ids(before, after) if self._ids else (before.split(), after.split())
        return sum(map(len, sides)) + document.motion.count("<") + self._framing
