"""From one track's windows and captions to documents that each stand alone."""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from string import Formatter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.decoder import decode_text
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.errors import UsageError
from posetok.export.describe import describe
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
    describe: bool = False
    chat: bool = False
    agent_tags: bool = False
    mirror: bool = False
    max_tokens: int | None = None
    splits: tuple[str, ...] = ()
    val_fraction: float = 0.0
    test_fraction: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.chat and self.template != CorpusOptions.template:
            raise UsageError("a model's own template lays out chat rows. Leave out --template")
        if self.splits and (self.val_fraction or self.test_fraction):
            raise UsageError("give --splits or fractions, not both")
        if not self.val_fraction + self.test_fraction < 1:
            raise UsageError("--val-fraction and --test-fraction must add up to less than 1")


@dataclass(frozen=True)
class Template:
    # The text on each side of the motion, cut where the caption goes.
    before: tuple[str, ...]
    after: tuple[str, ...]
    task: str = ""  # of a chat row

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


# In a chat, the last of the three parts that has any text is the assistant's.
CHAT = (
    Template(("Show this motion: ", ""), ("",), "text_to_motion"),
    Template(("Describe this motion: ",), ("", ""), "motion_to_text"),
)
_CONTINUE = "Continue this motion: "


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
    windows: int
    caption: str
    before: str
    motion: str  # tags, with one space between each two
    after: str
    task: str
    captioned_by: str
    mirrored: bool
    part: int = 1
    parts: int = 1

    @property
    def text(self) -> str:
        return self.before + self.motion + self.after

    @property
    def messages(self) -> list[dict[str, str]]:
        asked, answer = self.before + self.motion * bool(self.after), self.after or self.motion
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


Maker = Callable[[int, int], list[Document]]  # the documents of a range of windows


class Cutter(NamedTuple):
    """All that decides how tracks are cut."""

    tokenizer: Tokenizer
    options: CorpusOptions
    templates: tuple[Template, ...]  # each gives a caption a document
    ids: TokenizerIds | None  # without it, a word counts as a token
    framing: int  # tokens that a trainer adds to a document
    is_timed: bool  # whether anything needs a document's exact start and end


class Cuts:
    """The documents of one track."""

    def __init__(
        self, cutter: Cutter, track: TrackTokens, listed: Listed, unbroken_steps: frozenset[int]
    ) -> None:
        self._tokenizer, self._options, self._templates, self._ids, self._framing, is_timed = cutter
        self._excerpts: dict[tuple[int, int], list[str]] = {}  # captions often share one
        self._grammar, self._texts, self._listed = cutter.tokenizer.grammar, track.texts, listed
        is_break = (np.diff(track.window_ids)[:, None] != list(unbroken_steps)).all(axis=1)
        self._stretches = np.append(0, is_break.cumsum())
        # The frames that each window shows, which are fewer at the ends of a stretch.
        self.starts = track.window_ids.copy()
        self.ends = track.window_ids + self._grammar.window_frames
        bounds = [0, *np.flatnonzero(is_break) + 1, len(track.texts)] if is_timed else []
        for start, stop in pairwise(bounds):
            lead, trail = self._grammar.unseen_ends(track.texts[start:stop])
            self.starts[start] += lead
            self.ends[stop - 1] -= trail

    def covered(self, caption: Caption) -> NDArray[np.intp]:
        """The windows whose middle is in the caption's range, made at least a window long."""
        first, last, middles = caption.start * FPS, caption.end * FPS, (self.starts + self.ends) / 2
        short_by = max(self._grammar.window_frames - (last - first), 0) if last > first else 0
        return np.flatnonzero((middles >= first - short_by / 2) & (middles < last + short_by / 2))

    def captioned(self, caption: str | None, rows: NDArray[np.intp]) -> Iterator[Document]:
        """Of these windows. Where the caption is None, rules describe each part."""
        return self._numbered(rows, lambda start, stop: self._captioned(caption, start, stop))

    def continued(self, rows: NDArray[np.intp]) -> Iterator[Document]:
        """Each part's first half asks for its second."""
        return self._numbered(rows, self._continued)

    def _numbered(self, rows: NDArray[np.intp], make: Maker) -> Iterator[Document]:
        ends = [0, *np.flatnonzero(np.diff(self._stretches[rows])) + 1, len(rows)]
        cut = (self._evenly(int(rows[a]), int(rows[b - 1]) + 1, make) for a, b in pairwise(ends))
        parts = [part for each in cut for part in each if part]
        for number, part in enumerate(parts, 1):
            yield from (each._replace(part=number, parts=len(parts)) for each in part)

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
                            f"a document of {self._listed.name!r} takes {size} tokens with only "
                            f"one window, which is over --max-tokens {limit}. Give a higher limit"
                        )
                    added = size - (totals[last] - totals[first])
                    break
            else:
                return parts

    def _captioned(self, caption: str | None, start: int, stop: int) -> list[Document]:
        author = "rule" if caption is None else "user" if caption else ""
        if caption is None:
            poses = decode_text(self._excerpt(start, stop), bodies=[self._grammar.body]).poses
            caption = describe(np.concatenate(poses), self._grammar.body, self._options.seed)
        documents, motions = [], self._images(start, stop)
        for template, (image, motion) in product(self._templates, enumerate(motions)):
            words = with_sides_swapped(caption) if image else caption
            before, after = template.around(words, self._ids.special if self._ids else None)
            about = words, before, motion, after, template.task, author, bool(image)
            documents.append(Document._make(self._span(start, stop) + about + (1, 1)))
        return documents

    def _continued(self, start: int, stop: int) -> list[Document]:
        if (middle := (start + stop) // 2) == start:
            return []
        halves = zip(self._images(start, middle), self._images(middle, stop), strict=True)
        return [
            Document(*self._span(start, stop), "", _CONTINUE, *both, "continue_motion", "", n > 0)
            for n, both in enumerate(halves)
        ]

    def _span(self, start: int, stop: int) -> tuple[str, float, float, str, int]:
        first, last = int(self.starts[start]) / FPS, int(self.ends[stop - 1]) / FPS
        return self._listed.name, first, last, self._listed.source, stop - start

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
