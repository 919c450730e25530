"""How well a run went, in a form that adds up across shards."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

WORST_WINDOWS = 20
LISTED_VIDEOS = 10
# Bin b of a histogram ends at 10 * (exp((b + 1) / 100) - 1) mm: 0.3 mm wide at 20 mm, 1% far out.
_BINS = 800


class WorstWindow(msgspec.Struct, frozen=True, array_like=True):
    error_mm: float
    video_id: str
    window_id: int
    joint: int
    input_id: str  # the plan's input that holds the video


class Standout(msgspec.Struct, frozen=True, array_like=True):
    """A video that has much of something."""

    amount: float
    video_id: str
    input_id: str


class Quality(msgspec.Struct, omit_defaults=True):
    """As stored in a receipt. A sampled window counts for all those that it stands for."""

    measured_windows: int
    sums_mm: list[float]  # per joint
    worst_mm: list[float]  # per joint
    histograms: list[list[int]]  # per joint, without trailing zeros
    worst_windows: list[WorstWindow]
    end_to_end: "Quality | None" = None
    standouts: dict[str, list[Standout]] = {}


@dataclass(frozen=True)
class ErrorSummary:
    mean_mm: float
    p99_mm: float  # the upper edge of its histogram bin
    worst_mm: float


class ErrorMeter:
    """Adds up errors from batches of windows, or from receipts."""

    def __init__(self, stored: Iterable[Quality] = ()) -> None:
        self.measured_windows = 0
        self.worst_windows: list[WorstWindow] = []
        self.end_to_end: ErrorMeter | None = None  # against the source, not the clean pose
        # The videos with the most "tokens_per_window", and the most of each kind of loss.
        self.standouts: dict[str, list[Standout]] = {}
        self._sums = self._worst = np.zeros(1)
        self._histograms = np.zeros((1, _BINS), np.int64)
        for quality in stored:
            self._add_stored(quality)

    def add(
        self,
        errors_mm: NDArray[np.float32],
        owners: Sequence[tuple[str, str, int, str]],
        weight: int,
        source_errors_mm: NDArray[np.float32] | None = None,
    ) -> None:
        """Errors are (N, W, J), NaN where unseen. An owner is (input, video, window_id, source)."""
        is_seen, joints = ~np.isnan(errors_mm), errors_mm.shape[2]
        errors_mm = np.where(is_seen, errors_mm, np.float32(0))
        bins = np.minimum(100 * np.log1p(errors_mm / 10), _BINS - 1).astype(np.intp)
        counts = np.bincount((bins + np.arange(joints) * _BINS)[is_seen], minlength=joints * _BINS)
        peaks, candidates = errors_mm.max(axis=1), []
        for row in np.argsort(-peaks.max(axis=1), kind="stable")[:WORST_WINDOWS].tolist():
            input_id, video_id, window_id, _ = owners[row]
            error, joint = float(peaks[row].max()), int(peaks[row].argmax())
            candidates.append(WorstWindow(error, video_id, window_id, joint, input_id))
        sums = errors_mm.sum(axis=(0, 1), dtype=np.float64) * weight
        self._merge(len(peaks), sums, peaks.max(axis=0), weight * counts, candidates)
        if source_errors_mm is not None and np.isfinite(source_errors_mm).any():
            known = np.flatnonzero(np.isfinite(source_errors_mm).any(axis=(1, 2))).tolist()
            self.end_to_end = self.end_to_end or ErrorMeter()
            self.end_to_end.add(source_errors_mm[known], [owners[row] for row in known], weight)

    def add_standouts(self, name: str, videos: list[Standout]) -> None:
        ranked = sorted(self.standouts.get(name, []) + videos, key=lambda video: -video.amount)
        self.standouts[name] = ranked[:LISTED_VIDEOS]

    def summary(self, joint: int | None = None) -> ErrorSummary | None:
        """For one joint or all of them; None if nothing was measured."""
        rows = slice(None) if joint is None else slice(joint, joint + 1)
        cumulative = self._histograms[rows].sum(axis=0).cumsum()
        if not cumulative[-1]:
            return None
        worst = float(self._worst[rows].max())
        p99_bin = int(np.searchsorted(cumulative, 0.99 * cumulative[-1]))
        p99 = worst if p99_bin == _BINS - 1 else 10 * float(np.expm1((p99_bin + 1) / 100))
        return ErrorSummary(float(self._sums[rows].sum() / cumulative[-1]), min(p99, worst), worst)

    def stored(self) -> Quality:
        histograms = [np.trim_zeros(histogram, "b").tolist() for histogram in self._histograms]
        totals = self.measured_windows, self._sums.tolist(), self._worst.tolist(), histograms
        end_to_end = self.end_to_end.stored() if self.end_to_end else None
        return Quality(*totals, self.worst_windows, end_to_end, self.standouts)

    def _add_stored(self, quality: Quality) -> None:
        for name, videos in quality.standouts.items():
            self.add_standouts(name, videos)
        if windows := quality.measured_windows:
            counts = [each + [0] * (_BINS - len(each)) for each in quality.histograms]
            self._merge(windows, quality.sums_mm, quality.worst_mm, counts, quality.worst_windows)
        if quality.end_to_end:
            self.end_to_end = self.end_to_end or ErrorMeter()
            self.end_to_end._add_stored(quality.end_to_end)

    def _merge(
        self,
        windows: int,
        sums: ArrayLike,
        worst: ArrayLike,
        counts: ArrayLike,
        candidates: list[WorstWindow],
    ) -> None:
        self.measured_windows += windows
        self._sums, self._worst = self._sums + np.asarray(sums), np.maximum(self._worst, worst)
        self._histograms = self._histograms + np.reshape(counts, (-1, _BINS))
        ranked = sorted(self.worst_windows + candidates, key=lambda window: -window.error_mm)
        self.worst_windows = ranked[:WORST_WINDOWS]
