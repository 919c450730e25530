"""How well a run went, in a form that adds up across shards."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from posetok.pose.track import Tally

WORST_WINDOWS = 20
LISTED_VIDEOS = 10
# Bin b of a histogram ends at 10 * (exp((b + 1) / 100) - 1) mm: 0.3 mm wide at 20 mm, 1% far out.
_BINS = 800

Owner = tuple[str, str, int, str]  # of a window: its input's id, video, window_id and source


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


class SourceError(msgspec.Struct, frozen=True, array_like=True):
    count: int
    sum_mm: float
    worst_mm: float


class Quality(msgspec.Struct, omit_defaults=True):
    """As stored in a receipt. A sampled window counts for all those that it stands for."""

    measured_windows: int
    sums_mm: list[float]  # per joint
    worst_mm: list[float]  # per joint
    histograms: list[list[int]]  # per joint, without trailing zeros
    worst_windows: list[WorstWindow]
    end_to_end: "Quality | None" = None
    standouts: dict[str, list[Standout]] = {}
    sources: dict[str, SourceError] = {}


@dataclass(frozen=True)
class ErrorSummary:
    mean_mm: float
    p99_mm: float  # the upper edge of its histogram bin
    worst_mm: float


class ErrorMeter:
    """Adds up errors from batches of windows, or from receipts."""

    def __init__(self, stored: Iterable[msgspec.Raw] = ()) -> None:
        self.measured_windows = 0
        self.worst_windows: list[WorstWindow] = []
        self.end_to_end: ErrorMeter | None = None  # against the source, not the clean pose
        # The videos with the most "tokens_per_window", and the most of each kind of loss.
        self.standouts: dict[str, list[Standout]] = {}
        self.sources: dict[str, SourceError] = {}
        self._sums = self._worst = np.zeros(0)
        self._histograms = np.zeros((0, _BINS), np.int64)
        for raw in stored:
            self._add_stored(msgspec.json.decode(raw, type=Quality))

    def add(
        self,
        errors_mm: NDArray[np.float32],
        owners: Sequence[Owner],
        weight: int,
        source_errors_mm: NDArray[np.float32] | None = None,
    ) -> None:
        """Errors are (N, W, J), and NaN where a joint was not seen."""
        is_seen = ~np.isnan(errors_mm)
        errors_mm = np.where(is_seen, errors_mm, np.float32(0))
        peaks = errors_mm.max(axis=1)
        sums = errors_mm.sum(axis=(0, 1), dtype=np.float64) * weight
        self._add_totals(len(errors_mm), sums, peaks.max(axis=0))
        bins = np.minimum(100 * np.log1p(errors_mm / 10), _BINS - 1).astype(np.intp)
        bins += np.arange(len(sums)) * _BINS
        counts = np.bincount(bins[is_seen], minlength=self._histograms.size)
        self._histograms += weight * counts.reshape(self._histograms.shape)
        names = np.array([owner[3] for owner in owners])
        for name in dict.fromkeys(names.tolist()):
            own = errors_mm[names == name]
            count, total = int(is_seen[names == name].sum()), float(own.sum(dtype=np.float64))
            self._add_source(name, SourceError(weight * count, weight * total, float(own.max())))
        candidates = []
        for row in np.argsort(-peaks.max(axis=1), kind="stable")[:WORST_WINDOWS].tolist():
            input_id, video_id, window_id, _ = owners[row]
            error, joint = float(peaks[row].max()), int(peaks[row].argmax())
            candidates.append(WorstWindow(error, video_id, window_id, joint, input_id))
        self._rank(candidates)
        if source_errors_mm is not None:
            known = np.flatnonzero(np.isfinite(source_errors_mm).any(axis=(1, 2))).tolist()
            if known:
                self.end_to_end = self.end_to_end or ErrorMeter()
                self.end_to_end.add(source_errors_mm[known], [owners[row] for row in known], weight)

    def add_losses(self, input_id: str, tally: Tally) -> None:
        for (video_id, loss), count in tally.losses.items():
            self.add_standouts(loss, [Standout(count, video_id, input_id)])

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

    def stored(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(self._quality()))

    def _quality(self) -> Quality:
        return Quality(
            self.measured_windows,
            self._sums.tolist(),
            self._worst.tolist(),
            [np.trim_zeros(histogram, "b").tolist() for histogram in self._histograms],
            self.worst_windows,
            self.end_to_end._quality() if self.end_to_end else None,
            self.standouts,
            self.sources,
        )

    def _add_stored(self, quality: Quality) -> None:
        for name, videos in quality.standouts.items():
            self.add_standouts(name, videos)
        if not quality.measured_windows:
            return
        self._add_totals(quality.measured_windows, quality.sums_mm, quality.worst_mm)
        self._rank(quality.worst_windows)
        for name, error in quality.sources.items():
            self._add_source(name, error)
        for total, histogram in zip(self._histograms, quality.histograms, strict=True):
            total[: len(histogram)] += np.array(histogram, np.int64)
        if quality.end_to_end:
            self.end_to_end = self.end_to_end or ErrorMeter()
            self.end_to_end._add_stored(quality.end_to_end)

    def _add_totals(self, windows: int, sums: ArrayLike, worst: ArrayLike) -> None:
        if not self.measured_windows:
            self._sums = self._worst = np.zeros(np.size(sums))
            self._histograms = np.zeros((np.size(sums), _BINS), np.int64)
        self.measured_windows += windows
        self._sums = self._sums + np.asarray(sums)
        self._worst = np.maximum(self._worst, worst)

    def _add_source(self, name: str, more: SourceError) -> None:
        if more.count:
            old = self.sources.get(name, SourceError(0, 0, 0))
            worst = max(old.worst_mm, more.worst_mm)
            self.sources[name] = SourceError(
                old.count + more.count, old.sum_mm + more.sum_mm, worst
            )

    def _rank(self, candidates: list[WorstWindow]) -> None:
        ranked = sorted(self.worst_windows + candidates, key=lambda window: -window.error_mm)
        self.worst_windows = ranked[:WORST_WINDOWS]
