"""`posetok export megatron`: documents as a tokenizer's ids, in a pair of files for each split."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.errors import UsageError
from posetok.export.corpus.corpus import Corpus, join_pieces
from posetok.export.corpus.documents import Document
from posetok.export.corpus.options import CorpusOptions
from posetok.export.corpus.part import Written
from posetok.export.corpus.template import without_tags
from posetok.export.megatron.indexed import id_dtype, read_index, write_index
from posetok.export.megatron.tag_table import TagTable
from posetok.export.publish import Figures, Published, ValidationFailed, publish
from posetok.export.token_run import TokenRun
from posetok.export.tokenizer_ids import TokenizerIds
from posetok.run.plan import Mapper

_BATCH_CHARS = 1 << 23  # Arrow hashes the vocabulary anew for each batch
_SAMPLES = 100
_SAMPLE_CHARS = 2000


@dataclass(frozen=True)
class _Ids:
    tokenizer: TokenizerIds
    eod_id: int
    dtype: np.dtype[Any]

    @cached_property
    def table(self) -> TagTable:
        tokenizer = self.tokenizer
        return TagTable(tokenizer.layout.vocabulary, np.array(tokenizer.tag_ids, self.dtype))

    def count_prose(self, before: str, after: str) -> int:
        return self.tokenizer.count_prose(before, after)

    def piece(self, file: BinaryIO) -> "_Piece":
        return _Piece(file, self)


class _Facts(NamedTuple):
    lengths: NDArray[np.int64]  # of the documents, in ids
    samples: dict[int, str]  # how some documents begin, by their number


class _Piece:
    def __init__(self, file: BinaryIO, form: _Ids) -> None:
        self._file, self._form = file, form
        self._held: list[Document] = []
        self._held_chars = 0
        self._lengths: list[int] = []
        self._samples: dict[int, str] = {}

    def add(self, document: Document) -> None:
        if self._held_chars >= _BATCH_CHARS:
            self._flush()
        self._held.append(document)
        self._held_chars += len(document.motion)

    def finish(self) -> _Facts:
        self._flush()
        return _Facts(np.array(self._lengths, np.int64), self._samples)

    def _flush(self) -> None:
        if len(self._samples) < _SAMPLES:
            self._samples[len(self._lengths)] = _beginning(self._held[0])
        motions = self._form.table.look_up([document.motion for document in self._held])
        for document, motion in zip(self._held, motions, strict=True):
            before, after = self._prose_ids(document)
            for ids in before, motion, after:
                self._file.write(np.asarray(ids, self._form.dtype).data)
            self._lengths.append(len(before) + len(motion) + len(after))
        self._held, self._held_chars = [], 0

    def _prose_ids(self, document: Document) -> tuple[list[int], list[int]]:
        tokenizer, end = self._form.tokenizer, self._form.eod_id
        before, after = tokenizer.prose_ids(document.before, document.after)
        # A chat template may hold the end token, but a caption must not end a document.
        if end in before + after and end in tokenizer.encode(without_tags(document.caption)):
            raise UsageError(
                f"the caption {document.caption[:80]!r} of {document.video_id!r} holds the token "
                "that ends a document. Change it, or give another --eod-token"
            )
        return before, [*after, end]


def _beginning(document: Document) -> str:
    cut = document.motion.find(" ", _SAMPLE_CHARS)
    return document.text if cut < 0 else document.before + document.motion[:cut]


def export_megatron(
    out: Path,
    folder: Path,
    output_prefix: Path,
    options: CorpusOptions,
    eod_token: str | None = None,
    mapper: Mapper = map,
) -> Published:
    run = TokenRun.open(out)
    tokenizer = TokenizerIds(folder, run.layout)
    eod_token, eod_id = tokenizer.end_token(eod_token)
    size = max(tokenizer.size, eod_id + 1)
    form = _Ids(tokenizer, eod_id, id_dtype(size))
    corpus, written = Corpus(run, options, by_track=options.is_plain), Written()
    is_split = options.splits or corpus.split_names != ["train"]
    sides = {split: f"_{split}" if is_split else "" for split in corpus.split_names}

    def write(staged: Path) -> None:
        written.add(corpus.write(form, staged, mapper))
        for split, side in sides.items():
            prefix = staged / (output_prefix.name + side)
            if not (pieces := written.pieces.get(split)):
                fix = "Leave out its list" if options.splits else "Change --val-fraction or --seed"
                raise ValidationFailed(
                    f"no video falls into {prefix.name}, and Megatron cannot read an empty "
                    f"dataset. {fix}"
                )
            join_pieces((path for path, _ in pieces), Path(f"{prefix}.bin"))
            write_index(prefix, form.dtype, np.concatenate([each.lengths for _, each in pieces]))

    def validate(staged: Path) -> Figures:
        figures: Figures = {}
        for split, side in sides.items():
            facts = [each for _, each in written.pieces[split]]
            counts = {name: written.counts[f"{split}/{name}"] for name in ("documents", "windows")}
            counts["tokens"] = _read_back(staged / (output_prefix.name + side), facts, form)
            figures |= {f"{side}_{name}".lstrip("_"): count for name, count in counts.items()}
        return figures | corpus.leftovers(written)

    description = run.layout.description("megatron", run.recipe) | {
        "tokenizer": str(folder),
        "vocabulary_size": size,
        "dtype": form.dtype.name,
        "eod_token": eod_token,
        "eod_id": eod_id,
        **options.description(),
    }
    return publish(Path(f"{output_prefix}.json"), description, write, validate)


def _read_back(prefix: Path, pieces: list[_Facts], form: _Ids) -> int:
    """Hold a sample of the documents against the tokenizer, and give the number of ids."""
    dtype, bounds = read_index(prefix)
    samples, first = [], 0
    for lengths, texts in pieces:
        samples += [(first + number, text) for number, text in texts.items()]
        first += len(lengths)

    def ids_at(start: int, count: int) -> list[int]:
        return np.fromfile(f"{prefix}.bin", dtype, count, offset=start * dtype.itemsize).tolist()

    for document, text in samples[:: -(-len(samples) // _SAMPLES)]:
        expected = form.tokenizer.encode(text)
        if ids_at(bounds[document], len(expected)) != expected:
            raise ValidationFailed(
                f"the tokenizer gives {len(expected)} ids for {len(text.split())} tags and words, "
                f"so a model would be prompted with other ids than it was trained on. "
                f"{form.tokenizer.remedy}"
            )
        if ids_at(bounds[document + 1] - 1, 1) != [form.eod_id]:
            raise ValidationFailed(f"a document of {prefix.name}.bin lacks its end token")
    return int(bounds[-1])
