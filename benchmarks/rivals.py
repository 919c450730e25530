"""FAST and BEAST, two action tokenizers, applied to the 48 coordinates outside the pelvis."""

import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dct, idct
from scipy.interpolate import BSpline
from tokenizers import Tokenizer, models, trainers

from tracks import Poses

FAST_VOCABULARY = 2048
LARGEST_VOCABULARY = 65_000
BEAST_LEVELS = 256
_ZERO_CHARACTER = 0x80000  # BPE works on text; the planes around this one have no surrogates


@dataclass(frozen=True)
class Coded:
    tokens: NDArray[np.int64]  # (N,)
    errors_mm: NDArray[np.floating]  # (N, W, 17)
    vocabulary: int


def fast(training: Poses, windows: Poses, scale: float) -> tuple[Coded, Coded]:
    """Rounded DCT coefficients under BPE: with 2,048 entries, and with every pair seen twice."""
    low, high = np.percentile(_coordinates(training), [1, 99], axis=(0, 1))
    middle, reach = (high + low) / 2, np.maximum((high - low) / 2, 1e-6)
    seen, scored = (
        np.rint(scale * dct((_coordinates(poses) - middle) / reach, axis=1, norm="ortho"))
        for poses in (training, windows)
    )
    errors = _errors_mm(idct(scored / scale, axis=1, norm="ortho") * reach + middle, windows)

    texts = _texts(scored)
    # So that every window can be written, the alphabet also has the values that training lacks.
    alphabet = sorted(set().union(*texts))
    large = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=LARGEST_VOCABULARY,
        min_frequency=2,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    large.train_from_iterator(_texts(seen), trainer)

    def coded(bpe: Tokenizer) -> Coded:
        counts = np.array([len(encoding) for encoding in bpe.encode_batch(texts)], np.int64)
        return Coded(counts, errors, bpe.get_vocab_size())

    return coded(_first_entries(large, FAST_VOCABULARY)), coded(large)


def beast(windows: Poses, points: int) -> Coded:
    """A least-squares B-spline for each coordinate, and a token for each coefficient."""
    degree = min(4, points - 1)
    knots = np.pad(np.linspace(0, 1, points - degree + 1), degree, mode="edge")
    basis = BSpline.design_matrix(np.linspace(0, 1, windows.shape[1]), knots, degree).toarray()
    coefficients = np.linalg.pinv(basis) @ _coordinates(windows)
    low = coefficients.min(axis=0)
    step = np.maximum(coefficients.max(axis=0) - low, 1e-9) / (BEAST_LEVELS - 1)
    rounded = np.rint((coefficients - low) / step) * step + low
    tokens = np.full(len(windows), low.size)
    return Coded(tokens, _errors_mm(basis @ rounded, windows), BEAST_LEVELS)


def _first_entries(bpe: Tokenizer, count: int) -> Tokenizer:
    """What training would have given, had it stopped at this many entries."""
    model = json.loads(bpe.to_str())["model"]
    kept = {text: id_ for text, id_ in model["vocab"].items() if id_ < count or len(text) == 1}
    merges = [(a, b) for a, b in model["merges"] if a in kept and b in kept and a + b in kept]
    return Tokenizer(models.BPE(kept, merges))


def _coordinates(windows: Poses) -> NDArray[np.float64]:
    return windows[:, :, 1:].reshape(*windows.shape[:2], 48).astype(np.float64)


def _texts(coefficients: NDArray[np.float64]) -> list[str]:
    codes = coefficients.clip(-0x70000, 0x70000).astype(np.int64) + _ZERO_CHARACTER
    return ["".join(map(chr, window.ravel().tolist())) for window in codes]


def _errors_mm(coordinates: NDArray[np.float64], windows: Poses) -> NDArray[np.float64]:
    decoded = np.zeros(windows.shape)
    decoded[:, :, 1:] = coordinates.reshape(decoded[:, :, 1:].shape)
    return 1000 * np.linalg.norm(decoded - windows, axis=3)
