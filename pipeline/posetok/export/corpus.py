"""Runs as documents to train on, planned as parts that can be written in any order."""

import logging
import math
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from posetok.body.body import FPS
from posetok.codec.decoder import decode_text
from posetok.codec.grammar import Grammar
from posetok.errors import DataError, UsageError
from posetok.export.documents import CHAT, CorpusOptions, Cuts, Cutter, Document, Template
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Runs, Shard, read_tracks_tokens
from posetok.export.splits import TrackNames, hashed_split, listed_splits, original_of, split_lists
from posetok.readers.captions import Caption, naming, own_captions, read_captions
from posetok.run.plan import Mapper
from posetok.store.atomic import refresh, replacing
from posetok.store.output import Figures, Published, ValidationFailed, publish_export

log = logging.getLogger(__name__)


# From documents to the bytes of each. It is pickled for the workers.
Form = Callable[[list[Document]], Iterable[bytes]]
Pieces = list[tuple[Path, list[int], list[Document]]]  # with their sizes, and the last of them
# Puts a split's pieces into the staging folder, and gives its figures from its counts.
Place = Callable[[Path, str, Pieces, Figures], Figures]
_DECODED_CHARS = 2000  # of a document that is read back
_BATCH_CHARS = 1 << 21  # fits the CPU's cache, and repays hashing the vocabulary anew


class Written(NamedTuple):
    """What one part did, or several together."""

    counts: Counter[str]
    # Under a split's name, its pieces with their documents' sizes in bytes. Under a phrase, the
    # captions or tracks of which it holds.
    lists: defaultdict[str, list[Any]]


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
        written, files = Written(Counter(), defaultdict(list)), {}
        with ExitStack() as stack:
            for split, documents in self._batches(written):
                if split not in files:
                    written.lists[split] = [(path := Path(f"{self.prefix}.{split}"), [], [])]
                    # A requeued part may run twice at once.
                    temporary = stack.enter_context(replacing(path))
                    files[split] = stack.enter_context(temporary.open("wb", buffering=1 << 20))
                _, sizes, last = written.lists[split][0]
                sizes += map(files[split].write, self.form(documents))
                last[:] = documents[-1:]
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
            if (split := self.splits.get(listed.name)) is None:
                written.lists["in no split"].append(listed.name)
            cuts = Cuts(self.cutter, track, listed, self.shard.unbroken_steps)
            is_bare = np.ones(len(track.texts), np.bool_)
            for caption in self.captions.get(listed.name, ()):
                if not len(rows := cuts.covered(caption)):
                    continue
                is_bare[rows] = False
                written.lists["with tokens"].append(caption)
                # A range may outlast the tokens by a little. One in frames does so by far.
                if 2 * cuts.ends[-1] / FPS + 2 < caption.end < math.inf:
                    written.lists["beyond tokens"].append(caption)
                if split is not None:
                    yield from zip(repeat(split), cuts.captioned(caption.text, rows))
            rows, options = np.arange(len(is_bare)), self.cutter.options
            if split is not None and options.describe:
                yield from zip(repeat(split), cuts.captioned(None, rows))
            if split is not None and options.chat:
                yield from zip(repeat(split), cuts.continued(rows))
            written.counts.update(windows=len(is_bare), windows_without_captions=int(is_bare.sum()))
            written.lists["without captions"] += [listed.name] if is_bare.all() else []


class Corpus:
    """Runs, their captions and their splits."""

    def __init__(self, runs: Runs, options: CorpusOptions, ids: TokenizerIds | None) -> None:
        self._runs, self._options, self._ids = runs, options, ids
        self._tracks = [track for shard in runs.shards for track in shard.tracks.values()]
        self._names = TrackNames(self._tracks)
        template = Template.parse(options.template, runs.tokenizer.vocabulary[2:])
        self._templates = CHAT if options.chat else (template,)
        if options.describe and not template.has_caption:
            raise UsageError("--describe writes captions. Give the --template a {caption}")
        if options.describe and not runs.tokenizer.grammar.continues:
            raise UsageError(
                f"--describe must know which way is up and where the body goes, which "
                f"{runs.tokenizer.grammar.name} tokens do not say. Tokenize with --method motion"
            )
        if options.mirror:
            runs.tokenizer.require_mirror()
            if images := [t.video for t in self._tracks if original_of(t.video) != t.video]:
                log.warning("warning: --mirror repeats the run's own images: %s", _some(images))
        self._has_captions = bool(options.captions) or template.has_caption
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

    def publish(
        self,
        sidecar: Path,
        about: dict[str, Any],
        form: Form,
        place: Place,
        mapper: Mapper,
        overwrite: bool,
    ) -> Published:
        """Write the documents in this form. `about` is what the sidecar says of that form."""
        figures, ids = skipped(self._runs), self._ids
        is_timed = about["export"] == "text" or any(
            c.start or c.end < math.inf for c in self._captions
        )
        framing = ids.framing(self._options.chat) if ids else 1
        cutter = Cutter(
            self._runs.tokenizer, self._options, self._templates, ids, framing, is_timed
        )

        def write(staged: Path) -> None:
            # Pieces beside the staging folder are not published.
            written = self._write(cutter, form, staged.absolute().with_name("pieces"), mapper)
            for split in self.split_names:
                counts = {
                    name: written.counts[f"{split}_{name}"] for name in ("documents", "windows")
                }
                figures.update(place(staged, split, written.lists[split], counts))
            figures.update(self._leftovers(written))

        options, lists = asdict(self._options), split_lists(self._options.splits)
        # The origin is the same from whichever folder the command is given.
        files = [options["captions"], self._ids and self._ids.folder, *lists.values()]
        paths = [
            file and os.path.relpath(file.resolve(), sidecar.parent.resolve()) for file in files
        ]
        choices = options | {"captions": paths, "splits": list(lists), "end": about.get("eod_id")}
        options["captions"] = options["captions"] and str(options["captions"])
        description = self._runs.description(about["export"]) | about | options
        origin = self._runs.origin(sidecar.parent, choices)
        return publish_export(sidecar, description, write, lambda _: figures, origin, overwrite)

    def _write(self, cutter: Cutter, form: Form, scratch: Path, mapper: Mapper) -> Written:
        captions, parts = self._captions_by_track(), []
        for index, shard in enumerate(self._runs.shards):
            names = [track.name for track in shard.tracks.values()]
            splits = {name: self._splits[name] for name in names if name in self._splits}
            own = {name: captions[name] for name in names if name in captions}
            parts.append(Part(shard, splits, own, cutter, form, scratch / str(index)))
        written = Written(Counter(), defaultdict(list))
        for counts, lists in mapper(Part.write, [part for part in parts if part.shard.paths]):
            written.counts.update(counts)
            for name, items in lists.items():
                written.lists[name] += items
        refresh(scratch)
        self._runs.require_all(written.counts["windows"])
        if not any(written.lists[split] for split in self.split_names):
            self._leftovers(written)
            raise DataError(
                "there is no document to write: no track has tokens, a caption and a split. "
                f"The run's ids are {_some(track.name for track in self._tracks)}"
            )
        return written

    def _leftovers(self, written: Written) -> Figures:
        """Count what gave no document, and name some of it in warnings."""
        figures, lists = Figures(), written.lists

        def count(name: str, examples: Sequence[str], hint: str = "") -> None:
            figures[name.replace(" ", "_")] = len(examples)
            if examples:
                log.warning("warning: %s%s: %s (%s)", name, hint, len(examples), _some(examples))

        if self._captions:
            used, beyond = set(lists["with tokens"]), dict.fromkeys(lists["beyond tokens"])
            unused = [each for each in self._captions if each not in used]
            figures["captions"] = len(self._captions)
            figures["windows_without_captions"] = written.counts["windows_without_captions"]
            count("empty captions", [each.video_id for each in unused if not each.text.strip()])
            count(
                "captions without tokens", [each.video_id for each in unused if each.text.strip()]
            )
            hint = ", whose start and end may not be in seconds"
            count("captions beyond tokens", [each.video_id for each in beyond], hint)
            count("videos without captions", lists["without captions"])
        if self._options.splits:
            count("videos in no split", lists["in no split"])
            count("listed ids not in the run", self._unknown_ids)
        return figures

    def _read_captions(self) -> list[Caption]:
        if path := self._options.captions:
            if not (captions := read_captions(path, self._names)):
                raise DataError(f"{path} holds no caption")
        elif not (captions := self._own_captions()) and not self._options.describe:
            raise UsageError(
                "no input of the run has a `text` or `caption` column. Give --captions, "
                "--describe, or --template '{motion}' for documents without captions"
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
        ids = [each.video_id for each in self._captions if each.text.strip()]
        if ids and not by_track:
            raise DataError(
                f"no caption names a video of the run. The captions' ids are {_some(ids)}; "
                f"the run's are {_some(track.name for track in self._tracks)}"
            )
        return by_track


def join_pieces(
    pieces: Pieces, target: Path, read: Callable[[bytes], str], grammar: Grammar
) -> list[int]:
    """Move the pieces into one file, `read` some documents back, and give the sizes of all."""
    with pieces[0][0].rename(target).open("ab") as whole:
        for path, *_ in pieces[1:]:
            with path.open("rb") as piece:
                shutil.copyfileobj(piece, whole, 1 << 22)
            path.unlink()
    ends = list(accumulate(sum(sizes) for _, sizes, _ in pieces))
    if target.stat().st_size != ends[-1]:
        raise ValidationFailed(f"{target.name} is not as long as what was written to it")
    with target.open("rb") as whole:
        for index in {0, len(pieces) // 2, len(pieces) - 1}:
            _, sizes, (document,) = pieces[index]
            whole.seek(ends[index] - sizes[-1])
            if document.motion not in read(whole.read(sizes[-1])):
                raise ValidationFailed(f"{target.name} lacks the tokens of {document.video_id!r}")
            cut = re.compile(grammar.reader.boundary).search(document.motion, _DECODED_CHARS)
            decode_text(document.motion[: cut and cut.end()], bodies=[grammar.body])
    return [size for _, sizes, _ in pieces for size in sizes]


def skipped(runs: Runs) -> Figures:
    if not (names := [each["video_id"] or each["input"] for each in runs.left_out]):
        return {}
    log.warning("warning: left out, since they failed: %s", _some(names))
    return {"failed_and_left_out": len(names)}


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(map(repr, distinct[:3])) + (" and others" if distinct[3:] else "")
