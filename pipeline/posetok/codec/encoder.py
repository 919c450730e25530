"""The one door to every method: batches of windows in, tokens out."""

import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.codec.grammar import Errors, Fitted, Floats, Grammar, Limits, Search
from posetok.codec.jit import entry, share_between_hosts
from posetok.codec.registry import TokenSettings
from posetok.pose.track import Windows


@dataclass(frozen=True, kw_only=True)
class Encoded(Fitted):
    texts: list[bytes]  # each window's tokens, in ASCII, with spaces between them
    token_counts: NDArray[np.int64]  # (N,)
    clipped: NDArray[np.int64]  # (N,) input coordinates beyond the grammar's range
    errors_mm: Floats | None  # these two are what `measure` gives, if it was called
    source_errors_mm: Floats | None
    misses: int  # windows with a joint beyond the tolerance


class Encoder:
    """Takes videos one after the other, each in order, since a window may continue the last."""

    def __init__(self, settings: TokenSettings, grammar: Grammar) -> None:
        self.settings, self.grammar = settings, grammar
        search = pkgutil.resolve_name(settings.chosen.search)
        limits = Limits(*(getattr(settings, name) for name in Limits._fields))
        self._search: Search = search(grammar, limits)

    def prepared(self, batches: Iterable[Windows]) -> Iterator[Windows]:
        """One input's windows, in the batches that `encode` takes."""
        return iter(self._search.regrouped(batches))

    def encode(self, batches: list[Windows], measure: bool = False) -> Encoded:
        """The errors of a method that bounds them are measured even without `measure`."""
        fitted, reach, bound = (
            self._search.fit(batches),
            self.grammar.reach_m,
            self.settings.bound_mm,
        )
        errors, source_errors = fitted.measure() if measure or bound else (None, None)
        misses = fitted.misses
        if misses is None and bound and errors is not None:
            misses = int((errors.astype(np.float64) > bound).any(axis=(1, 2)).sum())
        return Encoded(
            **vars(replace(fitted, misses=misses or 0)),
            texts=spelled(self.grammar, fitted.ids, fitted.offsets),
            token_counts=np.diff(fitted.offsets),
            clipped=np.concatenate([(abs(b.poses) > reach).sum(axis=(1, 2, 3)) for b in batches]),
            errors_mm=errors,
            source_errors_mm=source_errors,
        )

    def measure(self, batches: list[Windows]) -> Errors:
        """The errors alone, for a sample of windows that stand alone."""
        return self._search.fit(batches).measure()


def encode_windows(poses: Floats, settings: TokenSettings, measure: bool = False) -> Encoded:
    """Tokenize (N, W, J, 3) clean windows that lie end to end, of which there is at least one."""
    count, frames = poses.shape[:2]
    encoder = Encoder(settings, settings.grammar(frames))
    windows = Windows("", np.arange(count) * frames, poses)
    return encoder.encode(list(encoder.prepared([windows])), measure)


def prepare(encoder: Encoder, shared_folder: Path | None = None) -> None:
    """Load, or compile and store, what the method needs, before workers fork or tasks start.

    Compiled code goes to `shared_folder` if the user's cache folder cannot be written.
    This sets numba's target for the whole process, so it is for commands, not for library calls.
    """
    share_between_hosts(shared_folder)
    shape = 1, encoder.grammar.window_frames, len(encoder.grammar.body.joints)
    poses = np.full((*shape, 3), encoder.grammar.body.rest_pose, np.float32)
    rotations = np.full((*shape, 4), (0, 0, 0, 1), np.float32)
    windows = Windows("", np.zeros(1, np.int64), poses, {"rotations": rotations})
    encoder.encode(list(encoder.prepared([windows])), measure=True)


def spelled(grammar: Grammar, ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> list[bytes]:
    """The tokens from each offset to the next, in ASCII, with spaces between them."""
    words, lengths = _spellings(grammar)
    if len(ids) and not 0 <= ids.min() <= ids.max() < len(words):
        raise IndexError(f"an id is outside the vocabulary of {grammar.name}")
    text, starts = np.empty(len(ids) * words[0].nbytes, np.uint8), np.zeros(len(offsets), np.int64)
    write_tokens(words, lengths, ids, offsets, text, starts)
    view = text.data
    return [view[start : end - 1].tobytes() for start, end in pairwise(starts.tolist())]


@cache
def _spellings(grammar: Grammar) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Each token with a space after it, padded to whole 64-bit words; and its length."""
    tokens = np.array([f"{token} " for token in grammar.vocabulary], np.bytes_)
    padded = tokens.astype(f"S{tokens.itemsize + -tokens.itemsize % 8}")
    return padded.view("<i8").reshape(len(tokens), -1), np.strings.str_len(tokens).astype(np.uint8)


@entry
def write_tokens(
    words: NDArray[np.int64],
    lengths: NDArray[np.uint8],
    ids: NDArray[np.int32],
    offsets: NDArray[np.int64],
    text: NDArray[np.uint8],
    starts: NDArray[np.int64],
) -> None:
    """Each token is copied with its padding, eight bytes at a time; the next overwrites that."""
    at = 0
    for window in range(len(offsets) - 1):
        for index in range(offsets[window], offsets[window + 1]):
            token = np.uint32(ids[np.uint64(index)])
            for part in range(words.shape[1]):
                word = words[token, part]
                for byte in range(8):
                    text[np.uint64(at + 8 * part + byte)] = word >> 8 * byte & 255
            at += lengths[token]
        starts[window + 1] = at
