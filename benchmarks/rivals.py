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


class Fast:
    """Rounded DCT coefficients under BPE. All coordinates share one scale, so that none is coarse.

    As a grammar, it ends each window with a token of its own, once it has all its coefficients.
    """

    continues = False

    def __init__(
        self, training: Poses, windows: Poses, scale: float, entries: int = FAST_VOCABULARY
    ) -> None:
        low, high = np.percentile(_coordinates(training), [1, 99], axis=(0, 1))
        self._middle, self._step = (high + low) / 2, max((high - low).max() / 2, 1e-6) / scale
        self._frames = training.shape[1]
        # The alphabet also has the values of `windows` that training lacks.
        trainer = trainers.BpeTrainer(
            vocab_size=entries,
            min_frequency=2,
            initial_alphabet=sorted(set().union(*self.texts(windows))),
            show_progress=False,
        )
        self.bpe = Tokenizer(models.BPE())
        self.bpe.train_from_iterator(self.texts(training), trainer)
        self._pieces = [*sorted(vocab := self.bpe.get_vocab(), key=vocab.__getitem__), ""]

    def texts(self, windows: Poses) -> list[str]:
        steps = dct(_coordinates(windows) - self._middle, axis=1, norm="ortho") / self._step
        codes = np.rint(steps).clip(-0x70000, 0x70000).astype(np.int64) + _ZERO_CHARACTER
        return ["".join(map(chr, window.ravel().tolist())) for window in codes]

    def encode(self, windows: Poses) -> list[list[int]]:
        end = len(self._pieces) - 1
        return [[*encoding.ids, end] for encoding in self.bpe.encode_batch(self.texts(windows))]

    def decode(self, ids: list[int]) -> Poses:
        codes = np.array([ord(code) for id_ in ids for code in self._pieces[id_]]) - _ZERO_CHARACTER
        steps = idct(codes.reshape(-1, self._frames, 48) * self._step, axis=1, norm="ortho")
        return _poses(steps + self._middle)

    def groups(self) -> NDArray[np.int64]:
        return np.array([not piece for piece in self._pieces], np.int64)

    def start(self) -> "FastState":
        return FastState(np.array([len(piece) for piece in self._pieces]), self._frames * 48)


@dataclass
class FastState:
    """Forces the number of coefficients, without which a window cannot be decoded."""

    lengths: NDArray[np.int64]
    coefficients: int
    written: int = 0
    windows: int = 0

    def allowed(self) -> NDArray[np.bool_]:
        left = self.coefficients - self.written
        return (self.lengths <= left) & ((self.lengths > 0) | (left == 0))

    def push(self, id_: int) -> None:
        length = int(self.lengths[id_])
        self.written, self.windows = length and self.written + length, self.windows + (not length)


def fast(training: Poses, windows: Poses, scale: float) -> tuple[Coded, Coded]:
    """With 2,048 entries, and with every pair seen twice. The end of a window is not counted."""
    large = Fast(training, windows, scale, LARGEST_VOCABULARY)
    errors = _errors_mm(large.decode([i for ids in large.encode(windows) for i in ids]), windows)
    texts = large.texts(windows)

    def coded(bpe: Tokenizer) -> Coded:
        counts = np.array([len(encoding) for encoding in bpe.encode_batch(texts)], np.int64)
        return Coded(counts, errors, bpe.get_vocab_size())

    return coded(_first_entries(large.bpe, FAST_VOCABULARY)), coded(large.bpe)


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
    return Coded(tokens, _errors_mm(_poses(basis @ rounded), windows), BEAST_LEVELS)


def _first_entries(bpe: Tokenizer, count: int) -> Tokenizer:
    """What training would have given, had it stopped at this many entries."""
    model = json.loads(bpe.to_str())["model"]
    kept = {text: id_ for text, id_ in model["vocab"].items() if id_ < count or len(text) == 1}
    merges = [(a, b) for a, b in model["merges"] if a in kept and b in kept and a + b in kept]
    return Tokenizer(models.BPE(kept, merges))


def _coordinates(windows: Poses) -> NDArray[np.float64]:
    return windows[:, :, 1:].reshape(*windows.shape[:2], 48).astype(np.float64)


def _poses(coordinates: NDArray[np.float64]) -> Poses:
    joints = coordinates.reshape(*coordinates.shape[:2], 16, 3)
    return np.pad(joints, ((0, 0), (0, 0), (1, 0), (0, 0))).astype(np.float32)


def _errors_mm(decoded: Poses, windows: Poses) -> NDArray[np.floating]:
    return 1000 * np.linalg.norm(decoded - windows, axis=3)
