"""`posetok export embeddings`: a starting row for each pose token, in the order of their ids."""

from pathlib import Path

import numpy as np

from posetok.codec.embeddings import embeddings
from posetok.export.layout import Layout
from posetok.export.publish import Figures, Published, ValidationFailed, publish
from posetok.export.vocab import vocab_text

EMBEDDINGS_FILE, VOCAB_FILE = "embeddings.npy", "embeddings_vocab.txt"


def export_embeddings(output_dir: Path, layout: Layout, width: int) -> Published:
    rows = embeddings(layout.grammar, width)

    def write(folder: Path) -> None:
        np.save(folder / EMBEDDINGS_FILE, rows)
        (folder / VOCAB_FILE).write_text(vocab_text(layout), encoding="utf-8")

    def validate(folder: Path) -> Figures:
        stored = np.load(folder / EMBEDDINGS_FILE, mmap_mode="r")
        if stored.shape != (len(layout.vocabulary), width) or not np.isfinite(stored).all():
            raise ValidationFailed(f"{EMBEDDINGS_FILE} lacks a finite row for some token")
        return {"pose_tokens": len(stored), "width": width}

    description = layout.description("embeddings")
    return publish(output_dir / "posetok_embeddings.json", description, write, validate)
