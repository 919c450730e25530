"""Runs as documents that each stand alone: rows of text, or Megatron-LM's ids."""

import logging
import math
import os
import re
import shutil
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import pairwise, product
from pathlib import Path
from string import Formatter
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.decoder import decode_text
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.errors import DataError, UsageError, named
from posetok.export.describe import describe
from posetok.export.runs import Listed, Record, Runs, Shard, Splits, leftovers, original_of, some
from posetok.export.vocabulary import TokenizerIds
from posetok.run.plan import Mapper
from posetok.store.output import Figures, Published, ValidationFailed, refresh, replacing
from posetok.tokenizer import Tokenizer

if TYPE_CHECKING:
    from posetok.readers.captions import Caption

log = logging.getLogger(__name__)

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
Lists = defaultdict[str, list[Any]]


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
            raise UsageError("--describe needs up and travel. Tokenize with --method motion")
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

    def line(self) -> bytes:
        """Its row of the text export."""
        asked, answer = self.before + self.motion * bool(self.after), self.after or self.motion
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        row = {
            "video_id": self.track.listed.name,
            "start": int(self.track.frames[self.rows[0], 0]) / FPS,
            "end": int(self.track.frames[self.rows[-1], 1]) / FPS,
            "caption": self.caption,
            **({"messages": turns, "task": self.task} if self.task else {"text": asked + answer}),
            "source": self.track.listed.source,
            **{name: getattr(self, name) for name in ("captioned_by", "mirrored", "part", "parts")},
        }
        return msgspec.json.encode(row) + b"\n"


Form = Callable[[Document], bytes]  # It is pickled for the workers.
# Puts a split's file into the folder, given its documents' sizes, and names its counts.
Place = Callable[[Path, Path, str, list[int], Figures], Figures]
Maker = Callable[[int, int], list[Document]]  # the documents of a range of windows


class Cuts:
    """The documents of one track."""

    def __init__(self, part: "Part", listed: Listed, records: list[Record]) -> None:
        self._tokenizer, self._options, self._ids = part.tokenizer, part.options, part.ids
        self.listed, self._grammar, self._framing = listed, part.tokenizer.grammar, part.framing
        self._texts = [record.token_str for record in records]
        self._starts = np.array([record.window_id for record in records])
        is_break = (np.diff(self._starts)[:, None] != part.shard.unbroken_steps).all(axis=1)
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

    def covered(self, start: float, end: float) -> NDArray[np.intp]:
        """The windows whose middle is in this range of seconds, made at least a window long."""
        if (start, end) == (0, np.inf):
            return np.arange(len(self._texts))
        first, last, middles = start * FPS, end * FPS, self.frames.mean(axis=1)
        short_by = max(self._grammar.window_frames - (last - first), 0) if last > first else 0
        return np.flatnonzero((middles >= first - short_by / 2) & (middles < last + short_by / 2))

    def documents(self, captions: list[tuple[Any, NDArray[np.intp]]]) -> Iterator[Document]:
        """Of these captions with their windows, and then any that the whole track gives."""
        everything = np.arange(len(self._texts))
        captions = captions + [(None, everything)] * self._options.describe
        tasks: list[Any] = [(rows, partial(self._captioned, text)) for text, rows in captions]
        for rows, make in tasks + [(everything, self._continued)] * self._options.chat:
            parts = [p for a, b in self._unbroken(rows) for p in self._evenly(a, b, make) if p]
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
            special = self._ids.special if self._ids and text else None
            before, after = around(templates[task], text, special)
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


class Part(NamedTuple):
    """One shard's share of an export: the work that an executor hands to a worker."""

    shard: Shard
    splits: dict[str, str | None]  # by the track's name
    captions: dict[str, list["Caption"]] | None  # None for documents without
    tokenizer: Tokenizer
    options: CorpusOptions
    ids: TokenizerIds | None  # without it, a word counts as a token
    framing: int  # tokens that a trainer adds to a document
    form: Form
    prefix: Path  # of its pieces, one for each split

    def write(self) -> tuple[Counter[str], Lists]:
        """Counts of windows; and each split's sizes in bytes, and what each phrase is true of."""
        counts, lists, files = Counter[str](), Lists(list), {}
        with ExitStack() as stack:
            for listed, records in self.shard.read():
                cuts = Cuts(self, listed, records)
                is_bare, captions = np.ones(len(records), np.bool_), []
                if self.captions is None:
                    captions = [("", np.arange(len(records)))]
                for caption in self.captions[listed.name] if self.captions else ():
                    if len(rows := cuts.covered(caption.start, caption.end)):
                        is_bare[rows] = False
                        captions.append((caption.text, rows))
                        lists["with tokens"].append(caption)
                        # A range may outlast the tokens by a little. One in frames does so by far.
                        if math.inf > caption.end > 2 * cuts.frames[-1, 1] / FPS + 2:
                            lists["beyond tokens"].append(caption)
                counts.update({"all windows": len(records), "bare windows": int(is_bare.sum())})
                lists["without captions"] += [listed.name] if is_bare.all() else []
                if (split := self.splits[listed.name]) is None:
                    lists["in no split"].append(listed.name)
                    continue
                for document in cuts.documents(captions):
                    if split not in files:  # A requeued part may run twice at once.
                        temporary = stack.enter_context(replacing(Path(f"{self.prefix}.{split}")))
                        files[split] = stack.enter_context(temporary.open("wb", buffering=1 << 20))
                    lists[split].append(files[split].write(self.form(document)))
                    counts[split] += len(document.rows)
        return counts, lists


class Corpus:
    """Runs, their captions and their splits."""

    def __init__(
        self, runs: Runs, options: CorpusOptions, tokenizer: Path | None, mapper: Mapper = map
    ) -> None:
        options.check(runs.tokenizer)
        self.runs, self.options, self._mapper = runs, options, mapper
        self.ids = TokenizerIds(tokenizer, runs.tokenizer, runs.newest.out) if tokenizer else None
        videos = (track.video for track in runs.tracks)
        if options.mirror and (own := [each for each in videos if original_of(each) != each]):
            log.warning("warning: --mirror repeats the run's own images: %s", some(own))
        fractions = {"val": options.val_fraction, "test": options.test_fraction}
        self.splits = Splits(options.splits, fractions, options.seed, runs.names)

    def publish(
        self, sidecar: Path, about: dict[str, Any], form: Form, place: Place, overwrite: bool
    ) -> Published:
        """Write the documents in this form. `about` is what the sidecar says of that form."""
        options, ids = self.options, self.ids
        shared = self.runs.tokenizer, options, ids, ids.framing(options.chat) if ids else 1, form
        has_captions = options.captions or options.has_caption
        captions, by_track = self._captions() if has_captions else ([], {})

        def write(folder: Path) -> tuple[int, Figures]:
            scratch, parts = folder.absolute().with_name("pieces"), list[Part]()
            for shard in (shard for shard in self.runs.shards if shard.paths):
                splits = {t.name: self.splits.of(t) for t in shard.tracks.values()}
                own = {name: by_track.get(name, []) for name in splits} if has_captions else None
                parts.append(Part(shard, splits, own, *shared, scratch / str(len(parts))))
            counts, lists, pieces = Counter[str](), Lists(list), Lists(list)
            for part, written in zip(parts, self._mapper(Part.write, parts), strict=True):
                counts.update(written[0])
                for name, items in written[1].items():
                    lists[name] += items
                    pieces[name].append(Path(f"{part.prefix}.{name}"))
            refresh(scratch)
            figures, rest = Figures(), self._leftovers(captions, lists, counts["bare windows"])
            if not any(lists[split] for split in self.splits.names):
                raise DataError(
                    "there is no document to write: no track has tokens, a caption and a split. "
                    f"The run's ids are {some(track.name for track in self.runs.tracks)}"
                )
            for split in self.splits.names:
                _join(pieces[split], whole := scratch / "whole", sum(sizes := lists[split]))
                sums = {"documents": len(sizes), "windows": counts[split]}
                figures |= place(whole, folder, split, sizes, sums)
            return counts["all windows"], figures | rest

        # It is the same export from whichever folder the command is given.
        files = [options.captions, ids and ids.folder, *self.splits.lists.values()]
        paths = [f and os.path.relpath(f.resolve(), sidecar.parent.resolve()) for f in files]
        choices = {"captions": paths, "splits": list(self.splits.lists), "end": about.get("eod_id")}
        about = about | asdict(options) | {"captions": options.captions and str(options.captions)}
        return self.runs.publish(sidecar, about, (asdict(options) | choices,), write, overwrite)

    def _captions(self) -> tuple[list["Caption"], dict[str, list["Caption"]]]:
        """All that were read, and those of each track."""
        from posetok.readers.captions import own_captions, read_captions  # It imports pyarrow.

        path, names = self.options.captions, self.runs.names
        captions, by_track = read_captions(path, names) if path else [], defaultdict(list)
        for run, lead in () if path else zip(self.runs.runs, self.runs.labels, strict=True):
            failed = {Path(each.member.path) for each in run.left_out if not each.video}
            for each in own_captions(file for file in run.inputs if file[0] not in failed):
                id_ = lead + each.video_id
                captions.append(each._replace(video_id=id_) if names.has(id_) else each)
        if path and not captions:
            raise DataError(f"{path} holds no caption")
        if not (captions or self.options.describe):
            raise UsageError(
                "no input of the run has a `text` or `caption` column. Give --captions, "
                "--describe, or --template '{motion}' for documents without captions"
            )
        with named(path or self.runs.newest.out):
            tracks = names.find(caption.video_id for caption in captions)
        for caption in (said := [each for each in captions if each.text.strip()]):
            for track in tracks[caption.video_id]:
                is_alone = track.name == track.video
                if caption.person is None or is_alone or track.name.endswith(f"_{caption.person}"):
                    by_track[track.name].append(caption)
        if said and not by_track:
            raise DataError(
                f"no caption names a video of the run. The captions' ids are {some(tracks)}; "
                f"the run's are {some(track.name for track in self.runs.tracks)}"
            )
        return captions, by_track

    def _leftovers(self, captions: list["Caption"], lists: Lists, bare: int) -> Figures:
        figures, used = Figures(), set(lists["with tokens"])
        if captions:
            unused = [(each.video_id, each.text.strip()) for each in captions if each not in used]
            beyond = [each.video_id for each in dict.fromkeys(lists["beyond tokens"])]
            figures |= {"captions": len(captions), "windows_without_captions": bare}
            figures |= leftovers("empty captions", [id_ for id_, text in unused if not text])
            figures |= leftovers("captions without tokens", [id_ for id_, text in unused if text])
            figures |= leftovers("captions beyond tokens", beyond, ", perhaps not in seconds")
            figures |= leftovers("videos without captions", lists["without captions"])
        if self.splits.lists:
            figures |= leftovers("videos in no split", lists["in no split"])
            figures |= leftovers("listed ids not in the run", self.splits.unknown_ids)
        return figures


def _join(pieces: list[Path], target: Path, size: int) -> None:
    with target.open("wb") as whole:
        for path in pieces:
            with path.open("rb") as piece:
                shutil.copyfileobj(piece, whole, 1 << 22)
            path.unlink()
    if target.stat().st_size != size:
        raise ValidationFailed("the workers' files are not as long as what was written to them")


def export_text(corpus: Corpus, output_dir: Path, overwrite: bool = False) -> Published:
    def place(file: Path, folder: Path, split: str, sizes: list[int], counts: Figures) -> Figures:
        if sizes:
            file.rename(folder / f"{split}.jsonl")
        else:  # `datasets` cannot load an empty file
            log.warning("warning: no document falls into %s, so it has no file", split)
        return {f"{split}_{name}": count for name, count in counts.items()}

    about = {"export": "text", "tokenizer": corpus.ids and str(corpus.ids.folder)}
    return corpus.publish(output_dir / "posetok_text.json", about, Document.line, place, overwrite)


def _ids(tokenizer: TokenizerIds, dtype: Any, end: int, document: Document) -> bytes:
    motion = tokenizer.table.look_up(document.motion)
    before, after = tokenizer.prose_ids(document.before, document.after)
    # A chat template may hold the end token, but a caption must not end a document.
    caption = document.caption if end in before + after else ""
    if caption and end in tokenizer.encode(without_tags(caption, tokenizer.special)):
        raise UsageError(
            f"the caption {caption[:80]!r} of {document.track.listed.name!r} holds the token "
            "that ends a document. Change it, or give another --eod-token"
        )
    start = tokenizer.start_ids  # unless the template begins with them
    parts = start * (before[: len(start)] != start) + before, motion, [*after, end]
    return b"".join([np.asarray(ids, dtype).data for ids in parts])


def export_megatron(
    corpus: Corpus, prefix: Path, eod_token: str | None = None, overwrite: bool = False
) -> Published:
    """For each split, ids in a `.bin` and their bounds in an `.idx`."""
    tokenizer = corpus.ids
    assert tokenizer
    eod_token, eod_id = tokenizer.end_token(eod_token)
    size = max(tokenizer.size, eod_id + 1)
    dtype, code = (np.dtype("<u2"), 8) if size < 65_500 else (np.dtype("<i4"), 4)
    sample = " ".join(tokenizer.tags[:: 1 + len(tokenizer.tags) // 1000])
    if tokenizer.encode(sample) != tokenizer.table.look_up(sample).tolist():
        raise DataError(
            f"the tokenizer in {tokenizer.folder} does not give one id for each pose token, so a "
            f"model would be prompted with other ids than it was trained on. {tokenizer.remedy}"
        )

    def place(file: Path, folder: Path, split: str, sizes: list[int], counts: Figures) -> Figures:
        side = f"_{split}" if corpus.options.splits or corpus.splits.names != ["train"] else ""
        name, count, lengths = prefix.name + side, len(sizes), np.array(sizes) // dtype.itemsize
        if not sizes:
            raise DataError(f"no video falls into {name}, and Megatron needs one. Split otherwise")
        file.rename(folder / f"{name}.bin")
        with (folder / f"{name}.idx").open("wb") as index:  # Each document is one sequence.
            index.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, count, count + 1))
            index.write(lengths.astype("<i4").data)
            index.write(np.cumsum([0, *sizes[:-1]], dtype="<i8").data)
            index.write(np.arange(count + 1, dtype="<i8").data)
        counts["tokens"] = int(lengths.sum())
        return {f"{side}_{key}".lstrip("_"): value for key, value in counts.items()}

    about = {"export": "megatron", "tokenizer": str(tokenizer.folder), "vocabulary_size": size}
    about |= {"dtype": dtype.name, "eod_token": eod_token, "eod_id": eod_id}
    form = partial(_ids, tokenizer, dtype, eod_id)
    return corpus.publish(Path(f"{prefix}.json"), about, form, place, overwrite)
