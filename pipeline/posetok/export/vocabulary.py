"""What every export says of its tokens, and the exports that need only a Tokenizer."""

import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.decoder import decode_text
from posetok.codec.grammar import Grammar
from posetok.errors import UsageError, import_extra
from posetok.store.output import Figures, Published, ValidationFailed, publish_export
from posetok.tokenizer import Tokenizer

ONNX_TOLERANCE_M = 1e-4

MAX_WIDTH = 32_768
# A row is a sum of parts, with these shares of its square.
_PLACE, _JOINT, _ROLE, _OWN = 0.7, 0.22, 0.07, 0.01
# Waves of many lengths, so that a model can tell both neighbours and far places apart.
_SHORTEST_M, _LONGEST_M = 0.04, 0.6
_BLOCK_ROWS = 1024


def publish(
    tokenizer: Tokenizer,
    sidecar: Path,
    about: dict[str, Any],
    choices: tuple[object, ...] | None,
    write: Callable[[Path], Figures],
    overwrite: bool,
) -> Published:
    """Have `write` fill and check a folder, and move its files beside a sidecar.

    It replaces unasked an export of the same tokens and `choices`. None makes all exports alike.
    """
    grammar, table = tokenizer.grammar, tokenizer.table()
    description = {
        "posetok_version": version("posetok"),
        "grammar": grammar.name,
        "joints": grammar.body.joints,
        "parents": grammar.body.parents,
        "quantisation": grammar.quantisation(),
        "interpolation": "pchip",
        "window_frames": grammar.window_frames,
        "fps": FPS,
        "pose_tokens": len(grammar.vocabulary),
        # An export that reads no run has only these settings.
        "recipe": {
            "window": table["window"],
            "tokens": table["tokens"] | {"body": grammar.body.name},
        },
        "pose_tokenizer": table,
    }
    parts = [grammar.name, grammar.window_frames, grammar.body.digest, grammar.rotations, choices]
    origin = "" if choices is None else xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())
    return publish_export(sidecar, description | about, lambda _: None, write, origin, overwrite)


def _write_vocab(path: Path, grammar: Grammar) -> Figures:
    path.write_text("\n".join([*grammar.vocabulary, ""]), encoding="utf-8")
    return {"pose_tokens": len(grammar.vocabulary)}


def export_vocab(tokenizer: Tokenizer, output_dir: Path, overwrite: bool) -> Published:
    def write(folder: Path) -> Figures:
        return _write_vocab(folder / "pose_vocab.txt", tokenizer.grammar)

    sidecar = output_dir / "posetok_vocab.json"
    return publish(tokenizer, sidecar, {"export": "vocab"}, (), write, overwrite)


def embeddings(grammar: Grammar, width: int) -> NDArray[np.float32]:
    """(vocabulary, width) rows, with a mean square of about 1, in which near poses are near."""
    if not 1 <= width <= MAX_WIDTH:
        raise UsageError(f"the width must be 1 to {MAX_WIDTH:,}, got {width}")
    joints, roles, places = grammar.meanings()
    waves, by_joint, by_role, own = map(np.random.default_rng, range(4))
    directions = waves.standard_normal((3, width))
    directions /= np.linalg.norm(directions, axis=0)
    frequencies = directions / np.geomspace(_SHORTEST_M, _LONGEST_M, width)
    # Each joint shifts the waves its own way, so that only its own places are near each other.
    phases = waves.uniform(0, 2 * np.pi, (joints.max() + 2, width))
    joint_rows = np.sqrt(_JOINT) * by_joint.standard_normal((joints.max() + 2, width))
    role_rows = np.sqrt(_ROLE) * by_role.standard_normal((roles.max() + 1, width))

    rows = np.empty((len(joints), width), np.float32)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        owners = joints[block] + 1
        part = np.sqrt(2 * _PLACE) * np.cos(places[block] @ frequencies + phases[owners])
        # A token without a place has only its own part to set it apart.
        has_place = places[block].any(axis=1) | (owners > 0)
        noise = own.standard_normal(part.shape)
        part = np.where(has_place[:, None], part + np.sqrt(_OWN) * noise, np.sqrt(_PLACE) * noise)
        rows[block] = part + joint_rows[owners] + role_rows[roles[block]]
    return rows


def export_embeddings(
    tokenizer: Tokenizer, output_dir: Path, width: int, overwrite: bool
) -> Published:
    def write(folder: Path) -> Figures:
        np.save(folder / "embeddings.npy", embeddings(tokenizer.grammar, width))
        return _write_vocab(folder / "embeddings_vocab.txt", tokenizer.grammar) | {"width": width}

    sidecar = output_dir / "posetok_embeddings.json"
    return publish(tokenizer, sidecar, {"export": "embeddings"}, (width,), write, overwrite)


def export_onnx(tokenizer: Tokenizer, output_dir: Path, overwrite: bool) -> Published:
    from posetok.codec.onnx import OPSET, PAD_ID, decoder_model, onnx, padded

    grammar, runtime = tokenizer.grammar, import_extra("onnxruntime", "onnx")
    model, shape = decoder_model(grammar), f"{grammar.window_frames}, {len(grammar.body.joints)}, 3"

    def write(folder: Path) -> Figures:
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, graph := folder / "decoder.onnx")
        _write_vocab(folder / "decoder_vocab.txt", grammar)
        session = runtime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        windows = grammar.sample_windows(32)
        poses, valid = session.run(None, {"ids": padded(windows)})
        error = float(np.abs(poses - decode_text(map(grammar.text, windows)).poses).max())
        if not (valid.all() and error <= ONNX_TOLERANCE_M):
            raise ValidationFailed(f"ONNX Runtime differs from posetok.decode by {error:g} m")
        return {"windows_compared": len(windows), "max_difference_m": error}

    about = {
        "export": "onnx",
        "opset": OPSET,
        "pad_id": PAD_ID,
        "inputs": {"ids": "int64 (batch, length): line numbers in decoder_vocab.txt, from 0"},
        "outputs": {
            "poses": f"float32 (batch, {shape}) in metres; NaN unless valid",
            "valid": "bool (batch,): the row is one well-formed window",
        },
    }
    return publish(tokenizer, output_dir / "posetok_onnx.json", about, (), write, overwrite)
