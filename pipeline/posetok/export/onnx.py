"""`posetok export onnx`: the decoder for programs that have no Python."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.codec.decoder import decode_text
from posetok.codec.onnx import OPSET, PAD_ID, decoder_model, onnx
from posetok.errors import import_extra
from posetok.export.layout import Layout
from posetok.export.publish import Figures, Published, ValidationFailed, publish
from posetok.export.vocab import vocab_text

GRAPH_FILE, VOCAB_FILE = "decoder.onnx", "decoder_vocab.txt"
TOLERANCE_M = 1e-4


def export_onnx(output_dir: Path, layout: Layout) -> Published:
    joints = len(layout.grammar.body.joints)
    model = decoder_model(layout.grammar)

    def write(folder: Path) -> None:
        onnx.save(model, folder / GRAPH_FILE)
        (folder / VOCAB_FILE).write_text(vocab_text(layout), encoding="utf-8")

    description = layout.description("onnx") | {
        "opset": OPSET,
        "pad_id": PAD_ID,
        "inputs": {"ids": f"int64 (batch, length): line numbers in {VOCAB_FILE}, from 0"},
        "outputs": {
            "poses": f"float32 (batch, {layout.frames}, {joints}, 3) in metres; NaN unless valid",
            "valid": "bool (batch,): the row is one well-formed window",
        },
    }
    sidecar = output_dir / "posetok_onnx.json"
    return publish(sidecar, description, write, lambda folder: _validate(folder, layout))


def padded(rows: list[list[int]]) -> NDArray[np.int64]:
    ids = np.full((len(rows), max(map(len, rows))), PAD_ID, np.int64)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row
    return ids


def _validate(folder: Path, layout: Layout) -> Figures:
    runtime = import_extra("onnxruntime", "onnx")
    onnx.checker.check_model(folder / GRAPH_FILE, full_check=True)
    session = runtime.InferenceSession(folder / GRAPH_FILE, providers=["CPUExecutionProvider"])
    windows = layout.grammar.sample_windows(max(layout.frames, 64))
    poses, valid = session.run(None, {"ids": padded(windows)})
    error = float(np.abs(poses - decode_text(map(layout.grammar.text, windows)).poses).max())
    if not (valid.all() and error <= TOLERANCE_M):
        raise ValidationFailed(
            f"ONNX Runtime differs from posetok.decode by {error:g} m, over {TOLERANCE_M:g}"
        )
    broken = [[], *(window[:-1] for window in windows[:8]), *(window[1:] for window in windows[:8])]
    poses, valid = session.run(None, {"ids": padded(broken)})
    if valid.any() or not np.isnan(poses).all():
        raise ValidationFailed("the graph takes a broken window for valid")
    return {
        "windows_compared": len(windows),
        "max_difference_m": error,
        "broken_windows_flagged": len(broken),
    }
