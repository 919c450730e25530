"""`posetok export megatron`: for each split, ids in a `.bin` and their bounds in an `.idx`."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from posetok.errors import DataError, UsageError
from posetok.export.corpus import Corpus, Pieces, join_pieces
from posetok.export.documents import CorpusOptions, Document, without_tags
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Runs
from posetok.run.plan import Mapper
from posetok.store.output import Figures, Published

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_HEADER = struct.Struct("<9sQBQQ")
_DTYPE_CODES = {"uint16": 8, "int32": 4}


def write_index(prefix: Path, dtype: np.dtype[Any], lengths: NDArray[np.int64]) -> None:
    """For a `.bin` of documents with these numbers of ids. Each is one sequence."""
    count = len(lengths)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(_HEADER.pack(_MAGIC, _VERSION, _DTYPE_CODES[dtype.name], count, count + 1))
        file.write(lengths.astype("<i4").data)
        file.write(((lengths.cumsum() - lengths) * dtype.itemsize).astype("<i8").data)
        file.write(np.arange(count + 1, dtype="<i8").data)


class TagTable:
    """From tags to ids by table lookup, with no loop over the tags."""

    def __init__(self, tags: Sequence[str], ids: NDArray[Any]) -> None:
        self._tags, self._ids = _strings(tags), ids

    def look_up(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        """The ids of each text, which is tags with single spaces between."""
        tags = pc.split_pattern(_strings(texts), " ")
        rows = pc.index_in(tags.values, value_set=self._tags)
        if rows.null_count:
            tag = tags.values.filter(rows.is_null())[0].as_py().decode()
            raise DataError(f"the run holds {tag[:40]}, which is not in its method's vocabulary")
        ids = self._ids.take(np.asarray(np.from_dlpack(rows), np.int32))
        return np.split(ids, np.from_dlpack(tags.offsets)[1:-1].tolist())


def _strings(texts: Sequence[str]) -> pa.Array:
    """Tags are ASCII. `pa.array` would import pandas, which takes longer than a small export."""
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer("".join(texts).encode("ascii", "replace"))]
    strings = pa.Array.from_buffers(pa.large_binary(), len(texts), buffers)
    return strings.cast(pa.binary()) if offsets[-1] < 2**31 else strings  # the first is faster


@dataclass(frozen=True)
class _Ids:
    tokenizer: TokenizerIds
    eod_id: int
    dtype: np.dtype[Any]

    @cached_property
    def _table(self) -> TagTable:
        return TagTable(self.tokenizer.tags, np.array(self.tokenizer.tag_ids, self.dtype))

    def text(self, document: bytes) -> str:
        """Its pose tags, with an empty word for any other id."""
        tags = dict(zip(self.tokenizer.tag_ids, self.tokenizer.tags, strict=True))
        return " ".join([tags.get(id_, "") for id_ in np.frombuffer(document, self.dtype).tolist()])

    def __call__(self, documents: list[Document]) -> Iterator[bytes]:
        tokenizer, end = self.tokenizer, self.eod_id
        motions = self._table.look_up([document.motion for document in documents])
        for document, motion in zip(documents, motions, strict=True):
            before, after = tokenizer.prose_ids(document.before, document.after)
            # A chat template may hold the end token, but a caption must not end a document.
            caption = document.caption if end in before + after else ""
            if caption and end in tokenizer.encode(without_tags(caption, tokenizer.special)):
                raise UsageError(
                    f"the caption {caption[:80]!r} of {document.video_id!r} holds the token "
                    "that ends a document. Change it, or give another --eod-token"
                )
            start = tokenizer.start_ids  # unless the template begins with them
            parts = start * (before[: len(start)] != start) + before, motion, [*after, end]
            yield b"".join([np.asarray(ids, self.dtype).data for ids in parts])


def export_megatron(
    runs: Runs,
    folder: Path,
    output_prefix: Path,
    options: CorpusOptions,
    eod_token: str | None = None,
    mapper: Mapper = map,
    overwrite: bool = False,
) -> Published:
    tokenizer = TokenizerIds(folder, runs.tokenizer, runs.newest.out)
    eod_token, eod_id = tokenizer.end_token(eod_token)
    size = max(tokenizer.size, eod_id + 1)
    form = _Ids(tokenizer, eod_id, np.dtype("<u2" if size < 65_500 else "<i4"))
    # The table must give the ids with which the model will be prompted.
    sample = slice(None, None, 1 + len(tokenizer.tags) // 1000)
    if tokenizer.encode(" ".join(tokenizer.tags[sample])) != tokenizer.tag_ids[sample]:
        raise DataError(
            f"the tokenizer in {folder} does not give one id for each pose token, so a model would "
            f"be prompted with other ids than it was trained on. {tokenizer.remedy}"
        )
    corpus = Corpus(runs, options, tokenizer)

    def place(staged: Path, split: str, pieces: Pieces, counts: Figures) -> Figures:
        side = f"_{split}" if options.splits or corpus.split_names != ["train"] else ""
        prefix = staged / (output_prefix.name + side)
        if not pieces:
            fix = "Leave out its list" if options.splits else "Change --val-fraction or --seed"
            raise DataError(f"no video falls into {prefix.name}, which Megatron cannot read. {fix}")
        sizes = join_pieces(pieces, Path(f"{prefix}.bin"), form.text, runs.tokenizer.grammar)
        lengths = np.array(sizes) // form.dtype.itemsize
        write_index(prefix, form.dtype, lengths)
        counts["tokens"] = int(lengths.sum())
        return {f"{side}_{name}".lstrip("_"): count for name, count in counts.items()}

    about = {"export": "megatron", "tokenizer": str(folder), "vocabulary_size": size}
    about |= {"dtype": form.dtype.name, "eod_token": eod_token, "eod_id": eod_id}
    return corpus.publish(Path(f"{output_prefix}.json"), about, form, place, mapper, overwrite)
