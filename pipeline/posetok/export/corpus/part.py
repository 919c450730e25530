"""One shard's share of an export: the work that an executor hands to a worker."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from posetok.export.corpus.documents import Cutter, Document
from posetok.export.token_run import TrackTokens, read_tracks_tokens
from posetok.readers.captions import Caption
from posetok.store.atomic import replacing


class Piece(Protocol):
    """A file of one part's documents in one split. The split's file is its pieces in a row."""

    def add(self, document: Document) -> None: ...

    def finish(self) -> Any:
        """Write what is held back, and give what joining it to the others needs to know."""


class Form(Protocol):
    """How documents are written. It is pickled for the workers."""

    def count_prose(self, before: str, after: str) -> int: ...

    def piece(self, file: BinaryIO) -> Piece: ...


@dataclass
class Written:
    """What one part did, or several together."""

    pieces: dict[str, list[tuple[Path, Any]]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[str] = field(default_factory=Counter)
    captions_used: set[Caption] = field(default_factory=set)
    captions_overlong: set[Caption] = field(default_factory=set)
    # Tracks that have tokens but gave no document, by the reason.
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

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
    paths: list[Path]
    splits: dict[str, str]  # by the track's name
    captions: dict[str, list[Caption]]
    cutter: Cutter
    form: Form
    prefix: Path  # of its pieces

    def write(self) -> Written:
        written = Written()
        pieces: dict[str, Piece] = {}
        with ExitStack() as files:
            for split, document in self._documents(written):
                if split not in pieces:
                    # A requeued part may run twice at once.
                    path = files.enter_context(replacing(self._path(split)))
                    file = files.enter_context(path.open("wb", buffering=1 << 20))
                    pieces[split] = self.form.piece(file)
                pieces[split].add(document)
                written.counts[f"{split}/documents"] += 1
                written.counts[f"{split}/windows"] += document.windows
            for split, piece in pieces.items():
                written.pieces[split].append((self._path(split), piece.finish()))
        return written

    def _documents(self, written: Written) -> Iterator[tuple[str, Document]]:
        for track in read_tracks_tokens(self.paths):
            written.counts["windows_read"] += len(track.texts)
            runs, captioned = self.cutter.runs(track), self._captioned(track, written)
            if (split := self.splits.get(track.name)) is None:
                written.left_out["in_no_split"].append(track.name)
            for caption, covered in captioned:
                if split is not None:
                    for document in self.cutter.documents(track, runs, caption, covered):
                        yield split, document

    def _captioned(
        self, track: TrackTokens, written: Written
    ) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Each caption that covers any of the track's windows, with those. The rest is counted."""
        captioned = np.zeros(len(track.texts), np.bool_)
        for caption in self.captions.get(track.name, ()):
            if (covered := self.cutter.covered(track, caption)).any():
                captioned |= covered
                written.captions_used.add(caption)
                if self.cutter.ends_far_beyond(track, caption):
                    written.captions_overlong.add(caption)
                yield caption.text, covered
        written.counts["windows_without_captions"] += int(np.count_nonzero(~captioned))
        if not captioned.any():
            written.left_out["without_captions"].append(track.name)

    def _path(self, split: str) -> Path:
        return Path(f"{self.prefix}.{split}")
