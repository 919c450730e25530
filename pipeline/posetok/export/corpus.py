"""Runs as documents to train on: rows of text, or Megatron-LM's ids with their index."""

import logging
import math
import os
import shutil
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.decoding.sources import named
from posetok.errors import DataError, UsageError
from posetok.export.documents import CorpusOptions, Cuts, Cutter, Document, without_tags
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Runs, Shard, Splits, TrackNames, leftovers, original_of, some
from posetok.readers.captions import Caption, own_captions, read_captions
from posetok.run.plan import Mapper
from posetok.store.atomic import refresh, replacing
from posetok.store.output import Figures, Published, ValidationFailed

log = logging.getLogger(__name__)

Lists = defaultdict[str, list[Any]]
Form = Callable[[Document], bytes]  # It is pickled for the workers.
# Puts a split's file into the folder, given its documents' sizes, and names its counts.
Place = Callable[[Path, Path, str, list[int], Figures], Figures]


class Part(NamedTuple):
    """One shard's share of an export: the work that an executor hands to a worker."""

    shard: Shard
    splits: dict[str, str | None]  # by the track's name
    captions: dict[str, list[Caption]]
    cutter: Cutter
    form: Form
    prefix: Path  # of its pieces, one for each split

    def write(self) -> tuple[Counter[str], Lists]:
        """Counts of windows; and each split's sizes in bytes, and what each phrase is true of."""
        counts, lists, files = Counter[str](), Lists(list), {}
        with ExitStack() as stack:
            for listed, records in self.shard.read():
                cuts = Cuts(self.cutter, listed, records, self.shard.unbroken_steps)
                is_bare, captions = np.ones(len(records), np.bool_), []
                for caption in self.captions[listed.name]:
                    if len(rows := cuts.covered(caption)):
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
        self._tracks = tracks = [track for shard in runs.shards for track in shard.tracks.values()]
        self._names = TrackNames(tracks)
        if options.mirror and (own := [t.video for t in tracks if original_of(t.video) != t.video]):
            log.warning("warning: --mirror repeats the run's own images: %s", some(own))
        fractions = {"val": options.val_fraction, "test": options.test_fraction}
        self.splits = Splits(options.splits, fractions, options.seed, self._names)

    def publish(
        self, sidecar: Path, about: dict[str, Any], form: Form, place: Place, overwrite: bool
    ) -> Published:
        """Write the documents in this form. `about` is what the sidecar says of that form."""
        options, ids = self.options, self.ids
        cutter = Cutter(self.runs.tokenizer, options, ids, ids.framing(options.chat) if ids else 1)
        captions, by_track = self._captions()

        def write(folder: Path) -> tuple[int, Figures]:
            scratch, parts = folder.absolute().with_name("pieces"), list[Part]()
            for shard in (shard for shard in self.runs.shards if shard.paths):
                splits = {t.name: self.splits.of(t) for t in shard.tracks.values()}
                own = {name: by_track.get(name, []) for name in splits}
                parts.append(Part(shard, splits, own, cutter, form, scratch / str(len(parts))))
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
                    f"The run's ids are {some(track.name for track in self._tracks)}"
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

    def _captions(self) -> tuple[list[Caption], dict[str, list[Caption]]]:
        """All that were read, and those of each track."""
        path, names = self.options.captions, self._names
        if not (path or self.options.has_caption):
            return [], {track.name: [Caption(track.name, "")] for track in self._tracks}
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
                f"the run's are {some(track.name for track in self._tracks)}"
            )
        return captions, by_track

    def _leftovers(self, captions: list[Caption], lists: Lists, bare: int) -> Figures:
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


def _row(document: Document) -> bytes:
    return msgspec.json.encode(document.columns()) + b"\n"


def export_text(corpus: Corpus, output_dir: Path, overwrite: bool = False) -> Published:
    def place(file: Path, folder: Path, split: str, sizes: list[int], counts: Figures) -> Figures:
        if sizes:
            file.rename(folder / f"{split}.jsonl")
        else:  # `datasets` cannot load an empty file
            log.warning("warning: no document falls into %s, so it has no file", split)
        return {f"{split}_{name}": count for name, count in counts.items()}

    about = {"export": "text", "tokenizer": corpus.ids and str(corpus.ids.folder)}
    return corpus.publish(output_dir / "posetok_text.json", about, _row, place, overwrite)


class TagTable:
    """From tags to ids by a 64-bit hash of each tag, with no loop over the tags."""

    def __init__(self, tags: Sequence[str], ids: NDArray[Any]) -> None:
        words = max(map(len, tags)) // 8 + 1
        self._masks = (np.tri(8 * words, k=-1, dtype="u1") * 255).view("u8")  # by a tag's length
        self._factors = np.random.default_rng(0).integers(2**63, size=words, dtype="u8") * 2 + 1
        self._hashes, order = np.unique(self._hashed(" ".join(tags)), return_index=True)
        assert len(order) == len(tags)
        self._ids, self._rows = ids[order], np.zeros(1 << 20, np.int32)  # by a hash's first bits
        self._rows[self._hashes >> 44] = np.arange(len(tags))

    def _hashed(self, text: str) -> NDArray[np.uint64]:
        width = len(self._masks)
        data = np.frombuffer(text.encode() + bytes(width), np.uint8)
        starts = np.flatnonzero(data == ord("<"))
        words = np.ndarray(len(text), f"V{width}", data, strides=1)[starts].view("u8")
        words &= self._masks.take(np.diff(starts, append=len(text) + 1) - 1, 0, mode="clip").ravel()
        return (words ^ words >> 32).reshape(len(starts), -1) @ self._factors

    def look_up(self, text: str) -> NDArray[Any]:
        """`text` is tags with single spaces between."""
        hashes = self._hashed(text)
        rows = self._rows.take((hashes >> 44).view(np.int64))
        shared = np.flatnonzero(self._hashes.take(rows) != hashes)  # their first bits with another
        rows[shared] = np.searchsorted(self._hashes[:-1], hashes[shared])
        for index in shared[self._hashes[rows[shared]] != hashes[shared]]:
            raise DataError(
                f"the run holds {text.split()[index]:.40}, which is not in its vocabulary"
            )
        return self._ids.take(rows)


def _ids(tokenizer: TokenizerIds, table: TagTable, end: int, document: Document) -> bytes:
    motion = table.look_up(document.motion)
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
    return b"".join([np.asarray(ids, motion.dtype).data for ids in parts])


def export_megatron(
    corpus: Corpus, prefix: Path, eod_token: str | None = None, overwrite: bool = False
) -> Published:
    """For each split, ids in a `.bin` and their bounds in an `.idx`."""
    tokenizer = corpus.ids
    assert tokenizer
    eod_token, eod_id = tokenizer.end_token(eod_token)
    size = max(tokenizer.size, eod_id + 1)
    dtype, code = (np.dtype("<u2"), 8) if size < 65_500 else (np.dtype("<i4"), 4)
    table = TagTable(tokenizer.tags, np.array(tokenizer.tag_ids, dtype))
    sample = " ".join(tokenizer.tags[:: 1 + len(tokenizer.tags) // 1000])
    if tokenizer.encode(sample) != table.look_up(sample).tolist():
        raise DataError(
            f"the tokenizer in {tokenizer.folder} does not give one id for each pose token, so a "
            f"model would be prompted with other ids than it was trained on. {tokenizer.remedy}"
        )

    def place(file: Path, folder: Path, split: str, sizes: list[int], counts: Figures) -> Figures:
        side = f"_{split}" if corpus.options.splits or corpus.splits.names != ["train"] else ""
        name, count, lengths = prefix.name + side, len(sizes), np.array(sizes) // dtype.itemsize
        if not sizes:
            raise DataError(
                f"no video falls into {name}, which Megatron cannot read. Change the splits"
            )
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
    form = partial(_ids, tokenizer, table, eod_id)
    return corpus.publish(Path(f"{prefix}.json"), about, form, place, overwrite)
