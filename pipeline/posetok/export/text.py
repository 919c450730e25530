"""`posetok export text`: captioned documents as `{split}.jsonl`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from posetok.codec.decoder import decode_text
from posetok.errors import DataError
from posetok.export.corpus.corpus import Corpus, join_pieces
from posetok.export.corpus.documents import Document, count_words
from posetok.export.corpus.options import CorpusOptions
from posetok.export.corpus.part import Written
from posetok.export.publish import (
    Figures,
    Published,
    ValidationFailed,
    publish,
    require_outside_runs,
)
from posetok.export.token_run import TokenRun
from posetok.export.tokenizer_ids import TokenizerIds
from posetok.run.plan import Mapper

log = logging.getLogger(__name__)

_SAMPLES = 20


class _Row(msgspec.Struct, gc=False):
    video_id: str
    start: float
    end: float
    caption: str
    text: str


class _Piece:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._first_windows = 0

    def add(self, document: Document) -> None:
        row = _Row(document.video_id, document.start, document.end, document.caption, document.text)
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._first_windows = self._first_windows or document.windows

    def finish(self) -> tuple[int, int]:
        """Its size, and the windows of its first document."""
        return self._file.tell(), self._first_windows


@dataclass(frozen=True)
class _Lines:
    tokenizer: TokenizerIds | None

    def count_prose(self, before: str, after: str) -> int:
        return (self.tokenizer.count_prose if self.tokenizer else count_words)(before, after)

    def piece(self, file: BinaryIO) -> _Piece:
        return _Piece(file)


def export_text(
    out: Path,
    output_dir: Path,
    options: CorpusOptions,
    tokenizer: Path | None = None,
    mapper: Mapper = map,
) -> Published:
    require_outside_runs(output_dir, out)
    run = TokenRun.open(out)
    form = _Lines(TokenizerIds(tokenizer, run.layout) if tokenizer else None)
    corpus, written = Corpus(run, options), Written()

    def write(folder: Path) -> None:
        written.add(corpus.write(form, folder, mapper))
        for split, pieces in written.pieces.items():
            join_pieces((path for path, _ in pieces), folder / f"{split}.jsonl")

    def validate(folder: Path) -> Figures:
        figures = {}
        for split in corpus.split_names:
            if split in written.pieces:
                _check(folder / f"{split}.jsonl", [facts for _, facts in written.pieces[split]])
            else:  # `datasets` cannot load an empty file
                log.warning("warning: no document falls into %s, so it has no file", split)
            for name in "documents", "windows":
                figures[f"{split}_{name}"] = written.counts[f"{split}/{name}"]
        return figures | corpus.leftovers(written)

    description = run.layout.description("text", run.recipe) | options.description()
    description["tokenizer"] = tokenizer and str(tokenizer)
    return publish(output_dir / "posetok_text.json", description, write, validate)


def _check(path: Path, pieces: list[tuple[int, int]]) -> None:
    """Hold the file's size against its pieces', and decode the first document of some."""
    if path.stat().st_size != sum(size for size, _ in pieces):
        raise ValidationFailed(f"{path.name} is not as long as what was written to it")
    with path.open("rb") as file:
        for size, windows in pieces[:_SAMPLES]:
            row = msgspec.json.decode(line := file.readline(), type=_Row)
            file.seek(size - len(line), 1)
            try:
                if (found := len(decode_text(row.text))) != windows:
                    raise DataError(f"it gives {found} windows, not {windows}")
            except DataError as error:
                raise ValidationFailed(
                    f"a document of {row.video_id!r} does not decode: {error}"
                ) from error
