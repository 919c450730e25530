"""`posetok export text` and `jsonl`: documents, or each video's records, as JSON lines."""

import logging
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from posetok.export.corpus import Corpus, CorpusOptions, skipped
from posetok.export.documents import Document
from posetok.export.huggingface import TokenizerIds
from posetok.export.runs import Runs, require_outside_runs
from posetok.run.plan import Mapper
from posetok.store.blocks import JSONL_SUFFIXES, check_file_name
from posetok.store.jsonl import token_line
from posetok.store.output import Figures, Published, ValidationFailed, publish_export
from posetok.store.read import read_tokens

log = logging.getLogger(__name__)

_COLUMNS = ("video_id", "start", "end", "caption", "text", "source")
_SUFFIX = JSONL_SUFFIXES["tokens"]


def _lines(documents: list[Document]) -> Iterator[bytes]:
    for document in documents:
        yield msgspec.json.encode({name: getattr(document, name) for name in _COLUMNS}) + b"\n"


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
    corpus, figures = Corpus(runs, options, ids), Figures()

    def write(folder: Path) -> None:
        written = corpus.write(_lines, folder, mapper)
        for split in corpus.split_names:
            if split in written.pieces:
                written.join(split, folder / f"{split}.jsonl")
            else:  # `datasets` cannot load an empty file
                log.warning("warning: no document falls into %s, so it has no file", split)
            for name in f"{split}_documents", f"{split}_windows":
                figures[name] = written.counts[name]
        figures.update(corpus.leftovers(written))

    description = runs.description("text") | options.description()
    description["tokenizer"] = tokenizer and str(tokenizer)
    sidecar, origin = output_dir / "posetok_text.json", corpus.origin(output_dir)
    return publish_export(sidecar, description, write, lambda _: figures, origin, overwrite)


def export_jsonl(runs: Runs, output_dir: Path, overwrite: bool = False) -> Published:
    """One token file for each video, as a JSONL run writes them."""
    require_outside_runs(output_dir)

    def videos() -> Iterator[tuple[str, list[dict[str, Any]]]]:
        for paths, tracks, _ in runs.shards:
            for batch in (batch for path in paths for batch in read_tokens(path)):
                for name, records in groupby(batch, itemgetter("video_id")):
                    if track := tracks.get(name):
                        yield track.name, [each | {"video_id": track.name} for each in records]

    def write(folder: Path) -> None:
        for video_id, records in videos():
            check_file_name(video_id, _SUFFIX)
            path = folder / (video_id + _SUFFIX)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(b"".join(map(token_line, records)))

    def validate(folder: Path) -> Figures:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        windows = 0
        for path in paths:
            name = path.relative_to(folder).as_posix()
            for batch in read_tokens(path):
                windows += len(batch)
                if any(record["video_id"] + _SUFFIX != name for record in batch):
                    raise ValidationFailed(f"two video ids share the file name {name}")
        if windows != runs.windows:
            raise ValidationFailed(f"the files hold {windows} records; the run has {runs.windows}")
        return {"videos": len(paths), "windows": windows} | skipped(runs)

    sidecar, origin = output_dir / "posetok_jsonl.json", runs.origin(output_dir)
    return publish_export(sidecar, runs.description("jsonl"), write, validate, origin, overwrite)
