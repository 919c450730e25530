"""Encodes windows in batches that span videos, so that tiny files cost little, and counts."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from posetok.codec.encoder import Encoded, encode_windows, measure_errors_mm
from posetok.formats.records.blocks import Block, Tokens
from posetok.pose.body import JOINTS
from posetok.pose.track import Windows
from posetok.run.config import Config
from posetok.run.state.quality import ErrorMeter

_BATCH_FRAMES = 2048


class BatchEncoder:
    def __init__(
        self,
        config: Config,
        write: Callable[[Block], None],
        counts: Counter[str],
        meter: ErrorMeter,
    ) -> None:
        self._config, self._write, self._counts, self._meter = config, write, counts, meter
        self._waiting: list[tuple[str, Windows]] = []
        self._waiting_windows = 0
        self._encoded_windows = 0

    def add(self, input_id: str, windows: Windows) -> None:
        if self._waiting_windows * self._config.window.frames >= _BATCH_FRAMES:
            self._encode(sample=self._config.run.error_sample)
        self._waiting.append((input_id, windows))
        self._waiting_windows += len(windows.poses)

    def finish(self) -> None:
        if self._waiting:
            # A shard of one batch is cheap to measure whole.
            self._encode(sample=self._config.run.error_sample if self._encoded_windows else 1)

    def _encode(self, sample: int) -> None:
        settings = self._config.tokens
        poses = np.concatenate([windows.poses for _, windows in self._waiting])
        owners = [
            (input_id, windows.video_id, window_id)
            for input_id, windows in self._waiting
            for window_id in windows.window_ids.tolist()
        ]
        encoded = encode_windows(poses, settings)
        knot_counts = encoded.is_knot.sum(axis=2)
        self._count(encoded, knot_counts)

        max_errors = None
        if encoded.errors_mm is not None:
            self._meter.add(encoded.errors_mm, owners, weight=1)
            peaks = encoded.errors_mm.max(axis=(1, 2)).astype(np.float64)
            self._counts["windows.over_tolerance"] += int((peaks > (settings.bound_mm or 0)).sum())
            max_errors = np.ceil(peaks * 100) / 100
        elif owners[(chosen := slice(-self._encoded_windows % sample, None, sample))]:
            self._meter.add(measure_errors_mm(poses[chosen], settings), owners[chosen], sample)

        start = 0
        for _, windows in self._waiting:
            rows = slice(start, start + len(windows.poses))
            errors = None if max_errors is None else max_errors[rows]
            texts, counts = encoded.texts[rows], knot_counts[rows]
            self._write(Tokens(windows.video_id, windows.window_ids, texts, counts, errors))
            start = rows.stop
        self._encoded_windows += len(poses)
        self._waiting, self._waiting_windows = [], 0

    def _count(self, encoded: Encoded, knot_counts: np.ndarray) -> None:
        counts = self._counts
        counts["tokens"] += int(encoded.token_counts.sum())
        counts["clipped.coordinates"] += int(encoded.clipped.sum())
        counts["clipped.windows"] += int(np.count_nonzero(encoded.clipped))
        for joint, knots in zip(JOINTS, knot_counts.sum(axis=0).tolist(), strict=True):
            counts[f"knots.{joint}"] += knots
        for name, values in (("knot_tier", knot_counts), ("window_tokens", encoded.token_counts)):
            tallies = np.bincount(values.ravel())
            for value in np.flatnonzero(tallies).tolist():
                counts[f"{name}.{value}"] += int(tallies[value])
