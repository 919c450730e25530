"""How well a run went, in a form that adds up across shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

WORST_WINDOWS = 20
LISTED_VIDEOS = 10
# Bin b of a histogram ends at 10 * (exp((b + 1) / 100) - 1) mm: 0.3 mm wide at 20 mm, 1% far out.
_BINS = 800


class WorstWindow(NamedTuple):
    error_mm: float
    video_id: str
    window_id: int
    joint: int
    input_id: str  # the plan's input that holds the video


class Standout(NamedTuple):
    """A video that has much of something."""

    amount: float
    video_id: str
    input_id: str


@dataclass(frozen=True)
class ErrorSummary:
    mean_mm: float
    p99_mm: float  # the upper edge of its histogram bin
    worst_mm: float


class ErrorMeter(msgspec.Struct):
    """Adds up errors, from windows or from receipts. A sampled window counts for many."""

    measured_windows: int = 0
    # Arrays with a row for each joint. A receipt holds them as lists, without trailing zeros.
    sums_mm: Any = 0
    worst_mm: Any = 0
    histograms: Any = 0
    worst_windows: list[WorstWindow] = []
    end_to_end: "ErrorMeter | None" = None  # against the source, not the clean pose
    # The videos with the most "tokens_per_window", and the most of each kind of loss.
    standouts: dict[str, list[Standout]] = {}

    def add(
        self,
        errors_mm: NDArray[np.float32],
        owners: Sequence[tuple[str, str, int, str]],
        weight: int,
        source_errors_mm: NDArray[np.float32] | None = None,
    ) -> None:
        """Errors are (N, W, J), NaN where unseen. An owner is (input, video, window_id, source)."""
        is_seen, joints = ~np.isnan(errors_mm), errors_mm.shape[2]
        is_same = source_errors_mm is errors_mm and is_seen.any(axis=(1, 2)).all()
        errors_mm = np.where(is_seen, errors_mm, np.float32(0))
        bins = np.minimum(100 * np.log1p(errors_mm / 10), _BINS - 1).astype(np.intp)
        counts = np.bincount((bins + np.arange(joints) * _BINS)[is_seen], minlength=joints * _BINS)
        peaks, worst = errors_mm.max(axis=1), []
        for row in np.argsort(-peaks.max(axis=1), kind="stable")[:WORST_WINDOWS].tolist():
            input_id, video_id, window_id, _ = owners[row]
            error, joint = float(peaks[row].max()), int(peaks[row].argmax())
            worst.append(WorstWindow(error, video_id, window_id, joint, input_id))
        sums = weight * errors_mm.sum(axis=(0, 1), dtype=np.float64)
        histograms = weight * counts.reshape(joints, _BINS)
        self.merge(batch := ErrorMeter(len(peaks), sums, peaks.max(axis=0), histograms, worst))
        if is_same:
            self.merge(ErrorMeter(end_to_end=batch))
        elif source_errors_mm is not None and np.isfinite(source_errors_mm).any():
            known = np.flatnonzero(np.isfinite(source_errors_mm).any(axis=(1, 2))).tolist()
            self.end_to_end = self.end_to_end or ErrorMeter()
            self.end_to_end.add(source_errors_mm[known], [owners[row] for row in known], weight)

    def add_standouts(self, name: str, videos: list[Standout]) -> None:
        ranked = sorted(self.standouts.get(name, []) + videos, key=lambda video: -video.amount)
        self.standouts[name] = ranked[:LISTED_VIDEOS]

    def merge(self, other: "ErrorMeter") -> None:
        for name, videos in other.standouts.items():
            self.add_standouts(name, videos)
        if other.measured_windows:
            self.measured_windows += other.measured_windows
            self.sums_mm = np.add(self.sums_mm, other.sums_mm)
            self.worst_mm = np.maximum(self.worst_mm, other.worst_mm)
            self.histograms += np.zeros((len(other.histograms), _BINS), np.int64)
            for own, counts in zip(self.histograms, other.histograms, strict=True):
                own[: len(counts)] += np.asarray(counts, np.int64)
            ranked = sorted(self.worst_windows + other.worst_windows, key=lambda w: -w.error_mm)
            self.worst_windows = ranked[:WORST_WINDOWS]
        if other.end_to_end:
            self.end_to_end = self.end_to_end or ErrorMeter()
            self.end_to_end.merge(other.end_to_end)

    def summary(self, joint: int | None = None) -> ErrorSummary | None:
        """For one joint or all of them; None if nothing was measured."""
        rows = slice(None) if joint is None else slice(joint, joint + 1)
        if not self.measured_windows or not self.histograms[rows].any():
            return None
        cumulative, worst = self.histograms[rows].sum(axis=0).cumsum(), self.worst_mm[rows].max()
        p99_bin = np.searchsorted(cumulative, 0.99 * cumulative[-1])
        p99 = worst if p99_bin == _BINS - 1 else min(worst, 10 * np.expm1((p99_bin + 1) / 100))
        return ErrorSummary(*map(float, (self.sums_mm[rows].sum() / cumulative[-1], p99, worst)))

    def stored(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(self, enc_hook=_as_lists))


def _as_lists(array: NDArray) -> list:
    return array.tolist() if array.ndim == 1 else [np.trim_zeros(row, "b") for row in array]
