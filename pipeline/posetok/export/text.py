"""`posetok export text` and `jsonl`: documents, or each video's records, as JSON lines."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from posetok.export.corpus import Corpus, Pieces, join_pieces, skipped
from posetok.export.documents import CorpusOptions, Document
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Runs, require_outside_runs
from posetok.run.plan import Mapper
from posetok.store.blocks import JSONL_SUFFIXES, check_file_name
from posetok.store.jsonl import token_line
from posetok.store.output import Figures, Published, ValidationFailed, publish_export
from posetok.store.read import read_tokens

log = logging.getLogger(__name__)

_MARKS = ("source", "captioned_by", "mirrored", "part", "parts")
_SUFFIX = JSONL_SUFFIXES["tokens"]


def _lines(documents: list[Document]) -> Iterator[bytes]:
    for document in documents:
        content = ("messages", "task") if document.task else ("text",)
        columns = "video_id", "start", "end", "caption", *content, *_MARKS
        yield msgspec.json.encode({name: getattr(document, name) for name in columns}) + b"\n"


def _row_text(line: bytes) -> str:
    return str(msgspec.json.decode(line))


def export_text(
    runs: Runs,
    output_dir: Path,
    options: CorpusOptions,
    tokenizer: Path | None = None,
    mapper: Mapper = map,
    overwrite: bool = False,
) -> Published:
    require_outside_runs(output_dir)
    ids = TokenizerIds(tokenizer, runs.tokenizer, runs.newest.out) if tokenizer else None

    def place(staged: Path, split: str, pieces: Pieces, counts: Figures) -> Figures:
        if pieces:
            join_pieces(pieces, staged / f"{split}.jsonl", _row_text, runs.tokenizer.grammar)
        else:  # `datasets` cannot load an empty file
            log.warning("warning: no document falls into %s, so it has no file", split)
        return {f"{split}_{name}": count for name, count in counts.items()}

    about = {"export": "text", "tokenizer": tokenizer and str(tokenizer)}
    sidecar = output_dir / "posetok_text.json"
    return Corpus(runs, options, ids).publish(sidecar, about, _lines, place, mapper, overwrite)


def export_jsonl(runs: Runs, output_dir: Path, overwrite: bool = False) -> Published:
    """One token file for each video, as a JSONL run writes them."""
    require_outside_runs(output_dir)

    def videos() -> Iterator[tuple[str, list[dict[str, Any]]]]:
        for paths, tracks, _ in runs.shards:
            for batch in (batch for path in paths for batch in read_tokens(path)):
                for name, records in groupby(batch, itemgetter("video_id")):
                    if track := tracks.get(name):
                        yield track.name, [each | {"video_id": track.name} for each in records]

    windows: Counter[str] = Counter()

    def write(folder: Path) -> None:
        for video_id, records in videos():
            check_file_name(video_id, _SUFFIX)
            path = folder / (video_id + _SUFFIX)
            if video_id not in windows and path.exists():  # as where case is not told apart
                raise ValidationFailed(f"two video ids share the file name {path.name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(b"".join(map(token_line, records)))
            windows[video_id] += len(records)

    def validate(folder: Path) -> Figures:
        runs.require_all(windows.total())
        return {"videos": len(windows), "windows": windows.total()} | skipped(runs)

    sidecar, origin = output_dir / "posetok_jsonl.json", runs.origin(output_dir)
    return publish_export(sidecar, runs.description("jsonl"), write, validate, origin, overwrite)
