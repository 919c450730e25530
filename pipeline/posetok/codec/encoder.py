"""The one door to every method: a batch of windows in, tokens out."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from posetok.codec.curvature import curvature_knots
from posetok.codec.settings import TokenSettings
from posetok.codec.vocabulary import vocabulary
from posetok.codec.xyz import RANGE_M


@dataclass(frozen=True)
class Encoded:
    texts: list[bytes]  # each window's tokens, in ASCII, with spaces between them
    token_counts: NDArray[np.int64]  # (N,)
    is_knot: NDArray[np.bool_]  # (N, 17, W)
    clipped: NDArray[np.int64]  # (N,) input coordinates beyond the grammar's range
    # (N, W, 17) distance from decoded to input joint, from the methods that have a tolerance
    errors_mm: NDArray[np.float32] | None = None


def prepare(settings: TokenSettings) -> None:
    """Load, or compile and store, what the method needs, before workers fork or tasks start."""


def check_encodable(poses: NDArray[np.float32], settings: TokenSettings) -> None:
    """Raise DataError if the method cannot take these finite (N, W, 17, 3) windows."""


def encode_windows(poses: NDArray[np.float32], settings: TokenSettings) -> Encoded:
    """Tokenize windows that passed `check_encodable`."""
    knots = curvature_knots(poses, settings)
    ids, offsets = knots.token_ids()
    tokens = _token_bytes()[ids].tolist()
    texts = [b" ".join(tokens[start:end]) for start, end in pairwise(offsets.tolist())]
    clipped = (np.abs(poses) > RANGE_M).sum(axis=(1, 2, 3))
    return Encoded(texts, np.diff(offsets), knots.is_knot, clipped)


def measure_errors_mm(poses: NDArray[np.float32], settings: TokenSettings) -> NDArray[np.float32]:
    """(N, W, 17) decoding errors, for windows whose `Encoded` has none."""
    misses = curvature_knots(poses, settings).poses().astype(np.float64) - poses
    return (1000 * np.linalg.norm(misses, axis=3)).clip(max=1e30).astype(np.float32)


@cache
def _token_bytes() -> NDArray[np.object_]:
    return np.array([token.encode() for token in vocabulary()], object)
