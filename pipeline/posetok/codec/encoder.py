"""The one door to every method: a batch of windows in, tokens out."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.codec.compact.knots import Directions, require_canonical
from posetok.codec.compact.vocabulary import compact_vocabulary
from posetok.codec.search.jit_cache import share_between_hosts
from posetok.codec.settings import TokenSettings
from posetok.codec.xyz.curvature import curvature_knots
from posetok.codec.xyz.knots import RANGE_M, Knots
from posetok.codec.xyz.vocabulary import vocabulary
from posetok.pose.body import JOINT_COUNT, MIN_WINDOW_FRAMES


@dataclass(frozen=True)
class Encoded:
    texts: list[bytes]  # each window's tokens, in ASCII, with spaces between them
    token_counts: NDArray[np.int64]  # (N,)
    is_knot: NDArray[np.bool_]  # (N, 17, W)
    clipped: NDArray[np.int64]  # (N,) input coordinates beyond the grammar's range
    # (N, W, 17) distance from decoded to input joint, from the methods that have a tolerance
    errors_mm: NDArray[np.float32] | None = None


def prepare(settings: TokenSettings, shared_folder: Path | None = None) -> None:
    """Load, or compile and store, what the method needs, before workers fork or tasks start.

    Compiled code goes to `shared_folder` if neither the install nor the home can be written.
    This sets numba's target for the whole process, so it is for commands, not for library calls.
    """
    share_between_hosts(shared_folder)
    encode_windows(np.empty((0, MIN_WINDOW_FRAMES, JOINT_COUNT, 3), np.float32), settings)


def check_encodable(poses: NDArray[np.float32], settings: TokenSettings) -> None:
    """Raise DataError if the method cannot take these finite (N, W, 17, 3) windows."""
    if settings.method == "compact":
        require_canonical(poses)


def encode_windows(poses: NDArray[np.float32], settings: TokenSettings) -> Encoded:
    """Tokenize windows that passed `check_encodable`."""
    knots, ids, offsets = _choose_knots(poses, settings)
    padded, lengths = _spellings(settings.method == "compact")
    text = padded.take(ids).tobytes().translate(None, b"\0")
    ends = np.cumsum(lengths.take(ids))[offsets[1:] - 1].tolist()
    texts = [text[start : end - 1] for start, end in pairwise([0, *ends])]
    clipped = (np.abs(poses) > RANGE_M).sum(axis=(1, 2, 3))
    errors = None if settings.bound_mm is None else joint_errors_mm(knots.poses(), poses)
    return Encoded(texts, np.diff(offsets), knots.is_knot, clipped, errors)


def measure_errors_mm(poses: NDArray[np.float32], settings: TokenSettings) -> NDArray[np.float32]:
    """(N, W, 17) decoding errors, for windows whose `Encoded` has none."""
    return joint_errors_mm(_choose_knots(poses, settings)[0].poses(), poses)


def _choose_knots(
    poses: NDArray[np.float32], settings: TokenSettings
) -> tuple[Knots | Directions, NDArray[np.int32], NDArray[np.int64]]:
    # The two searches import numba, which `curvature` does not wait for.
    if settings.bound_mm is None:
        knots = curvature_knots(poses, settings)
    elif settings.method == "fit":
        from posetok.codec.xyz.fit import fit_knots

        knots = fit_knots(poses, settings.bound_mm, settings.most_knots)
    else:
        from posetok.codec.compact.fit import fit_directions

        directions, is_timed = fit_directions(poses, settings.bound_mm, settings.most_knots)
        return directions, *directions.token_ids(is_timed)
    return knots, *knots.token_ids()


def joint_errors_mm(
    decoded: NDArray[np.float32], poses: NDArray[np.float32]
) -> NDArray[np.float32]:
    squares = np.square(decoded.astype(np.float64) - poses)
    metres = np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
    return (1000 * metres).clip(max=1e30).astype(np.float32)


@cache
def _spellings(compact: bool) -> tuple[NDArray[np.bytes_], NDArray[np.intp]]:
    """Each token with a space after it, padded with zero bytes; and its length."""
    tokens = compact_vocabulary() if compact else vocabulary()
    padded = np.array([f"{token} " for token in tokens], np.bytes_)
    return padded, np.strings.str_len(padded)
