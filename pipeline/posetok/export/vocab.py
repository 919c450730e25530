"""`posetok export vocab`: the pose tokens, one a line, in the order of their ids."""

from pathlib import Path

from posetok.codec.decoder import decode_text
from posetok.export.layout import Layout
from posetok.export.publish import Figures, Published, ValidationFailed, publish

VOCAB_FILE = "pose_vocab.txt"


def vocab_text(layout: Layout) -> str:
    return "".join(f"{token}\n" for token in layout.vocabulary)


def export_vocab(output_dir: Path, layout: Layout) -> Published:
    def write(folder: Path) -> None:
        (folder / VOCAB_FILE).write_text(vocab_text(layout), encoding="utf-8")

    def validate(folder: Path) -> Figures:
        tokens = (folder / VOCAB_FILE).read_text(encoding="utf-8").splitlines()
        if len(set(tokens)) != len(layout.vocabulary):
            raise ValidationFailed(f"expected {len(layout.vocabulary)} different tokens")
        decode_text("".join(tokens[id_] for id_ in ids) for ids in layout.grammar.sample_windows(8))
        return {"pose_tokens": len(tokens)}

    return publish(output_dir / "posetok_vocab.json", layout.description("vocab"), write, validate)
