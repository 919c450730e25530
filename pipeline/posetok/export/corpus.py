"""Runs as documents to train on, planned as parts that can be written in any order."""

import logging
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError, UsageError
from posetok.export.documents import Cutter, Document, Span, Template
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Runs, Shard, TrackTokens, read_tracks_tokens
from posetok.export.splits import TrackNames, hashed_split, listed_splits, original_of, split_lists
from posetok.readers.captions import Caption, naming, own_captions, read_captions
from posetok.run.plan import Mapper
from posetok.store.atomic import refresh, replacing
from posetok.store.output import Figures, ValidationFailed
from posetok.wording import counted

log = logging.getLogger(__name__)

CAPTION_THEN_MOTION = "{caption} {motion}"


@dataclass(frozen=True)
class CorpusOptions:
    """What the user asks of the documents."""

    captions: Path | None = None
    template: str | None = None  # None means the caption, if there are any, and then the motion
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

    @property
    def template_in_effect(self) -> str:
        if self.template is not None:
            return self.template
        return CAPTION_THEN_MOTION if self.captions else "{motion}"

    def description(self) -> dict[str, Any]:
        """For a sidecar."""
        captions = self.captions and str(self.captions)
        return asdict(self) | {"captions": captions, "template": self.template_in_effect}


# From documents to the bytes of each. It is pickled for the workers.
Form = Callable[[list[Document]], Iterable[bytes]]
_BATCH_CHARS = 1 << 23  # Arrow hashes the vocabulary anew for each batch


@dataclass
class Written:
    """What one part did, or several together."""

    # A split's file is its pieces in a row. Each comes with the sizes of its documents, in bytes.
    pieces: dict[str, list[tuple[Path, list[int]]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    counts: Counter[str] = field(default_factory=Counter)
    captions_used: set[Caption] = field(default_factory=set)
    captions_overlong: set[Caption] = field(default_factory=set)
    # Tracks that have tokens but gave no document, by the reason.
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def join(self, split: str, target: Path) -> list[int]:
        """Move a split's pieces into one file, and give the sizes of its documents."""
        (first, _), *rest = self.pieces[split]
        with first.rename(target).open("ab") as whole:
            for path, _ in rest:
                with path.open("rb") as piece:
                    shutil.copyfileobj(piece, whole, 1 << 22)
                path.unlink()
        sizes = [size for _, own in self.pieces[split] for size in own]
        if target.stat().st_size != sum(sizes):
            raise ValidationFailed(f"{target.name} is not as long as what was written to it")
        return sizes

    def add(self, other: "Written") -> None:
        for split, pieces in other.pieces.items():
            self.pieces[split] += pieces
        for reason, names in other.left_out.items():
            self.left_out[reason] += names
        self.counts.update(other.counts)
        self.captions_used |= other.captions_used
        self.captions_overlong |= other.captions_overlong


@dataclass(frozen=True)
class Part:
    """One shard's share of an export: the work that an executor hands to a worker."""

    shard: Shard
    splits: dict[str, str]  # by the track's name
    captions: dict[str, list[Caption]]
    cutter: Cutter
    form: Form
    prefix: Path  # of its pieces

    def write(self) -> Written:
        written, files = Written(), {}
        with ExitStack() as stack:
            for split, documents in self._batches(written):
                if split not in files:
                    written.pieces[split] = [(path := Path(f"{self.prefix}.{split}"), [])]
                    # A requeued part may run twice at once.
                    temporary = stack.enter_context(replacing(path))
                    files[split] = stack.enter_context(temporary.open("wb", buffering=1 << 20))
                written.pieces[split][0][1].extend(map(files[split].write, self.form(documents)))
                written.counts[f"{split}_documents"] += len(documents)
                written.counts[f"{split}_windows"] += sum(each.windows for each in documents)
        return written

    def _batches(self, written: Written) -> Iterator[tuple[str, list[Document]]]:
        held: dict[str, list[Document]] = defaultdict(list)
        size = 0
        for split, document in self._documents(written):
            held[split].append(document)
            if (size := size + len(document.motion)) >= _BATCH_CHARS:
                yield from held.items()
                held, size = defaultdict(list), 0
        yield from held.items()

    def _documents(self, written: Written) -> Iterator[tuple[str, Document]]:
        for track in read_tracks_tokens(self.shard.paths):
            if not (listed := self.shard.tracks.get(track.name)):
                continue  # kept from before its input failed
            written.counts["windows_read"] += len(track.texts)
            runs = self.cutter.runs(track, self.shard.unbroken_steps)
            if (split := self.splits.get(listed.name)) is None:
                written.left_out["in_no_split"].append(listed.name)
            for caption, covered in self._captioned(track, listed.name, runs, written):
                if split is not None:
                    for document in self.cutter.documents(track, listed, runs, caption, covered):
                        yield split, document

    def _captioned(
        self, track: TrackTokens, name: str, runs: list[Span], written: Written
    ) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Each caption that covers any of the track's windows, with those. The rest is counted."""
        captioned = np.zeros(len(track.texts), np.bool_)
        for caption in self.captions.get(name, ()):
            if (covered := self.cutter.covered(track, runs, caption)).any():
                captioned |= covered
                written.captions_used.add(caption)
                if self.cutter.ends_far_beyond(track, caption):
                    written.captions_overlong.add(caption)
                yield caption.text, covered
        written.counts["windows_without_captions"] += int(np.count_nonzero(~captioned))
        if not captioned.any():
            written.left_out["without_captions"].append(name)


class Corpus:
    """Runs, their captions and their splits."""

    def __init__(self, runs: Runs, options: CorpusOptions, ids: TokenizerIds | None) -> None:
        self._runs, self._options, self._ids = runs, options, ids
        self._tracks, self._grammar = runs.tracks, runs.tokenizer.grammar
        self._names = TrackNames(self._tracks)
        self._template = Template.parse(options.template_in_effect, self._grammar.vocabulary[2:])
        if options.mirror:
            self._check_mirror()
        self._has_captions = bool(options.captions) or self._template.has_caption
        self._captions = self._read_captions() if self._has_captions else []
        self._unknown_ids: list[str] = []
        if lists := split_lists(options.splits):
            self.split_names = list(lists)
            self._splits, self._unknown_ids = listed_splits(lists, self._tracks, self._names)
        else:
            shares = {"train": 1, "val": options.val_fraction, "test": options.test_fraction}
            self.split_names = [name for name, share in shares.items() if share]
            how = options.val_fraction, options.test_fraction, options.seed
            self._splits = {t.name: hashed_split(original_of(t.take), *how) for t in self._tracks}

    def origin(self, folder: Path, *choices: object) -> str:
        """Stands for this export into `folder`, from wherever the command is given."""
        options = self._options
        files = [
            options.captions,
            *split_lists(options.splits).values(),
            self._ids and self._ids.folder,
        ]
        places = [file and os.path.relpath(file.resolve(), folder.resolve()) for file in files]
        described = options.description() | {"captions": None, "splits": self.split_names}
        return self._runs.origin(folder, described, places, *choices)

    def write(self, form: Form, staged: Path, mapper: Mapper) -> Written:
        """Write the pieces beside an export's staging folder, where they will not be published."""
        options, scratch = self._options, staged.absolute().with_name("pieces")
        how = options.agent_tags, options.mirror, options.max_tokens
        cutter = Cutter(
            self._grammar,
            self._runs.tokenizer.tokens.keyframe_every,
            self._template,
            *how,
            self._ids,
        )
        captions = self._captions_by_track()
        parts = []
        for index, shard in enumerate(self._runs.shards):
            names = [track.name for track in shard.tracks.values()]
            splits = {name: self._splits[name] for name in names if name in self._splits}
            own = {name: captions[name] for name in names if name in captions}
            parts.append(Part(shard, splits, own, cutter, form, scratch / str(index)))
        written = Written()
        for each in mapper(Part.write, [part for part in parts if part.shard.paths]):
            written.add(each)
        refresh(scratch)
        if (windows := written.counts["windows_read"]) != self._runs.windows:
            raise ValidationFailed(f"{windows} windows were read; the run has {self._runs.windows}")
        if not written.pieces:
            self.leftovers(written)
            raise DataError(
                "there is no document to write: no track has tokens, a caption and a split. "
                f"The run's ids are {_some(track.name for track in self._tracks)}"
            )
        return written

    def leftovers(self, written: Written) -> Figures:
        """Count what gave no document, and name some of it in warnings."""
        figures = skipped(self._runs)

        def count(name: str, noun: str, fault: str, examples: Sequence[str]) -> None:
            figures[name] = len(examples)
            if examples:
                log.warning(
                    "warning: %s %s: %s", counted(len(examples), noun), fault, _some(examples)
                )

        if self._has_captions:
            empty = [each.video_id for each in self._captions if not each.text.strip()]
            unused = [
                each.video_id
                for each in self._captions
                if each.text.strip() and each not in written.captions_used
            ]
            figures["captions"] = len(self._captions)
            count("empty_captions", "caption", "without text", empty)
            count("captions_without_tokens", "caption", "without tokens", unused)
            overlong = [c.video_id for c in self._captions if c in written.captions_overlong]
            fault = "ending far beyond the video's tokens (start and end must be in seconds)"
            count("captions_beyond_tokens", "caption", fault, overlong)
            bare = written.left_out["without_captions"]
            count("videos_without_captions", "video", "with tokens but no caption", bare)
            figures["windows_without_captions"] = written.counts["windows_without_captions"]
        if self._options.splits:
            unlisted = written.left_out["in_no_split"]
            count("videos_in_no_split", "video", "in none of the lists", unlisted)
            count("listed_ids_not_in_the_run", "listed id", "not in the run", self._unknown_ids)
        return figures

    def _read_captions(self) -> list[Caption]:
        if path := self._options.captions:
            if not (captions := read_captions(path, self._names)):
                raise DataError(f"{path} holds no caption")
        elif not (captions := self._own_captions()):
            raise UsageError(
                "no input of the run has a `text` or `caption` column. Give --captions, "
                "or --template '{motion}' for documents without captions"
            )
        return captions

    def _own_captions(self) -> list[Caption]:
        captions = []
        for run, lead in zip(self._runs.runs, self._runs.labels, strict=True):
            failed = {Path(each.member.path) for each in run.left_out if not each.video}
            for each in own_captions(file for file in run.inputs if file[0] not in failed):
                is_shared = self._names.has(lead + each.video_id)
                captions.append(each._replace(video_id=lead * is_shared + each.video_id))
        return captions

    def _captions_by_track(self) -> dict[str, list[Caption]]:
        if not self._has_captions:
            return {track.name: [Caption(track.name, "")] for track in self._tracks}
        by_track = defaultdict(list)
        with naming(self._options.captions or self._runs.newest.out):
            tracks = self._names.find(caption.video_id for caption in self._captions)
        for caption in self._captions:
            for track in tracks[caption.video_id] if caption.text.strip() else ():
                is_alone = track.name == track.video
                if caption.person is None or is_alone or track.name.endswith(f"_{caption.person}"):
                    by_track[track.name].append(caption)
        if not by_track and (
            ids := [each.video_id for each in self._captions if each.text.strip()]
        ):
            raise DataError(
                f"no caption names a video of the run. The captions' ids are {_some(ids)}; "
                f"the run's are {_some(track.name for track in self._tracks)}"
            )
        return by_track

    def _check_mirror(self) -> None:
        self._runs.tokenizer.require_mirror()
        if mirrored := [t.video for t in self._tracks if original_of(t.video) != t.video]:
            log.warning(
                "warning: the run holds mirror images already (%s), so --mirror repeats them",
                _some(mirrored),
            )


def skipped(runs: Runs) -> Figures:
    if not (names := [each["video_id"] or each["input"] for each in runs.left_out]):
        return {}
    log.warning("warning: left out, since they failed: %s", _some(names))
    return {"failed_and_left_out": len(names)}


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(map(repr, distinct[:3])) + (" and others" if distinct[3:] else "")
