"""The exports that need only a Tokenizer: its vocabulary, starting embeddings, and ONNX decoder."""

import json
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


def described(export: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """The part of a sidecar that says how to read the tokens."""
    grammar, table = tokenizer.grammar, tokenizer.table()
    return {
        "export": export,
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


def origin_of(grammar: Grammar, *choices: object) -> str:
    """Equal for two exports of which the second may replace the first unasked."""
    parts = [grammar.name, grammar.window_frames, grammar.body.digest, grammar.rotations, choices]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


def vocab_text(grammar: Grammar) -> str:
    return "".join(f"{token}\n" for token in grammar.vocabulary)


def export_vocab(tokenizer: Tokenizer, output_dir: Path, overwrite: bool = False) -> Published:
    grammar, name = tokenizer.grammar, "pose_vocab.txt"

    def write(folder: Path) -> None:
        (folder / name).write_text(vocab_text(grammar), encoding="utf-8")

    def validate(folder: Path) -> Figures:
        tokens = (folder / name).read_text(encoding="utf-8").splitlines()
        if len(set(tokens)) != len(grammar.vocabulary):
            raise ValidationFailed(f"expected {len(grammar.vocabulary)} different tokens")
        tokenizer.decode("".join(tokens[id_] for id_ in ids) for ids in grammar.sample_windows(8))
        return {"pose_tokens": len(tokens)}

    sidecar, description = output_dir / "posetok_vocab.json", described("vocab", tokenizer)
    return publish_export(sidecar, description, write, validate, origin_of(grammar), overwrite)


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
    tokenizer: Tokenizer, output_dir: Path, width: int, overwrite: bool = False
) -> Published:
    grammar = tokenizer.grammar

    def write(folder: Path) -> None:
        np.save(folder / "embeddings.npy", embeddings(grammar, width))
        (folder / "embeddings_vocab.txt").write_text(vocab_text(grammar), encoding="utf-8")

    def validate(folder: Path) -> Figures:
        stored = np.load(folder / "embeddings.npy", mmap_mode="r")
        if stored.shape != (len(grammar.vocabulary), width) or not np.isfinite(stored).all():
            raise ValidationFailed("embeddings.npy lacks a finite row for some token")
        return {"pose_tokens": len(stored), "width": width}

    sidecar, origin = output_dir / "posetok_embeddings.json", origin_of(grammar, width)
    description = described("embeddings", tokenizer)
    return publish_export(sidecar, description, write, validate, origin, overwrite)


def export_onnx(tokenizer: Tokenizer, output_dir: Path, overwrite: bool = False) -> Published:
    from posetok.codec.onnx import OPSET, PAD_ID, decoder_model, onnx

    grammar = tokenizer.grammar
    model, shape = decoder_model(grammar), f"{grammar.window_frames}, {len(grammar.body.joints)}, 3"

    def write(folder: Path) -> None:
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, folder / "decoder.onnx")
        (folder / "decoder_vocab.txt").write_text(vocab_text(grammar), encoding="utf-8")

    def validate(folder: Path) -> Figures:
        return _compared_with_onnx(folder / "decoder.onnx", grammar)

    description = described("onnx", tokenizer) | {
        "opset": OPSET,
        "pad_id": PAD_ID,
        "inputs": {"ids": "int64 (batch, length): line numbers in decoder_vocab.txt, from 0"},
        "outputs": {
            "poses": f"float32 (batch, {shape}) in metres; NaN unless valid",
            "valid": "bool (batch,): the row is one well-formed window",
        },
    }
    sidecar = output_dir / "posetok_onnx.json"
    return publish_export(sidecar, description, write, validate, origin_of(grammar), overwrite)


def _compared_with_onnx(graph: Path, grammar: Grammar) -> Figures:
    from posetok.codec.onnx import padded

    runtime = import_extra("onnxruntime", "onnx")
    session = runtime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    windows = grammar.sample_windows(32)
    poses, valid = session.run(None, {"ids": padded(windows)})
    error = float(np.abs(poses - decode_text(map(grammar.text, windows)).poses).max())
    if not (valid.all() and error <= ONNX_TOLERANCE_M):
        raise ValidationFailed(
            f"ONNX Runtime differs from posetok.decode by {error:g} m, over {ONNX_TOLERANCE_M:g}"
        )
    return {"windows_compared": len(windows), "max_difference_m": error}
