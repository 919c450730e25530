"""The one door to every method: batches of windows in, tokens out."""

import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MIN_WINDOW_FRAMES
from posetok.codec.method import Errors, Floats, Search
from posetok.codec.search.jit_cache import share_between_hosts
from posetok.codec.settings import TokenSettings
from posetok.codec.spelling import spelled
from posetok.pose.track import Windows
from posetok.pose.windows import require_canonical


@dataclass(frozen=True)
class Encoded:
    texts: list[bytes]  # each window's tokens, in ASCII, with spaces between them
    token_counts: NDArray[np.int64]  # (N,)
    is_knot: NDArray[np.bool_]  # (N, J, W)
    clipped: NDArray[np.int64]  # (N,) input coordinates beyond the grammar's range
    # (N, W, J) distances from each decoded joint to the clean pose and to the source, if measured.
    errors_mm: Floats | None
    source_errors_mm: Floats | None
    misses: int  # windows with a joint beyond the tolerance
    side_columns: Mapping[str, list[Any]]


class Encoder:
    """Takes videos one after the other, each in order, since a window may continue the last."""

    def __init__(self, settings: TokenSettings, window_frames: int) -> None:
        self.settings, self.grammar = settings, settings.grammar(window_frames)
        self._search: Search = pkgutil.resolve_name(settings.chosen.search)(self.grammar, settings)

    def prepared(self, batches: Iterable[Windows]) -> Iterator[Windows]:
        """One input's windows as `encode` takes them. Raises DataError if the method cannot."""
        for batch in self._search.regrouped(batches):
            if self.grammar.needs_canonical_bones:
                require_canonical(batch.poses, self.grammar.body, self.settings.method)
            yield batch

    def encode(self, batches: list[Windows], measure: bool = False) -> Encoded:
        """The errors of a method that bounds them are measured even without `measure`."""
        fitted = self._search.fit(batches)
        texts = spelled(self.grammar, fitted.ids, fitted.offsets)
        reach = self.grammar.reach_m
        clipped = np.concatenate([(np.abs(b.poses) > reach).sum(axis=(1, 2, 3)) for b in batches])
        bound = self.settings.bound_mm
        errors, source_errors = fitted.measure() if measure or bound else (None, None)
        misses = 0
        if bound and errors is not None:
            misses = int((errors.max(axis=(1, 2)).astype(np.float64) > bound).sum())
        counts, sides = np.diff(fitted.offsets), fitted.side_columns
        return Encoded(texts, counts, fitted.is_knot, clipped, errors, source_errors, misses, sides)

    def measure(self, batches: list[Windows]) -> Errors:
        """The errors alone, for a sample of windows that stand alone."""
        return self._search.fit(batches).measure()


def encode_windows(poses: Floats, settings: TokenSettings, measure: bool = False) -> Encoded:
    """Tokenize (N, W, J, 3) clean windows that lie end to end, of which there is at least one."""
    count, frames = poses.shape[:2]
    encoder = Encoder(settings, frames)
    windows = Windows("", np.arange(count) * frames, poses)
    return encoder.encode(list(encoder.prepared([windows])), measure)


def prepare(settings: TokenSettings, shared_folder: Path | None = None) -> None:
    """Load, or compile and store, what the method needs, before workers fork or tasks start.

    Compiled code goes to `shared_folder` if neither the install nor the home can be written.
    This sets numba's target for the whole process, so it is for commands, not for library calls.
    """
    share_between_hosts(shared_folder)
    rest = settings.grammar(MIN_WINDOW_FRAMES).body.rest_pose
    encode_windows(np.array([[rest] * MIN_WINDOW_FRAMES], np.float32), settings, measure=True)
