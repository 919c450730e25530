"""Encodes windows in batches that span videos, so that tiny files cost little, and counts."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from posetok.codec.encoder import Encoded, Encoder
from posetok.errors import UsageError
from posetok.pose.track import Tally, Windows
from posetok.pose.windows import made_canonical, with_travel
from posetok.run.config import Config
from posetok.run.state.quality import ErrorMeter, Standout
from posetok.store.blocks import Block, Tokens

_BATCH_FRAMES = 2048


def check_token_settings(config: Config) -> None:
    """Refuse settings with which the method cannot write tokens."""
    frames, method = config.window.frames, config.tokens.method
    if not config.tokens.grammar(frames).continues:
        return
    if config.window.stride not in (None, frames):
        raise UsageError(
            f"{method} windows continue each other, so the stride must equal the window's "
            f"{frames} frames. Leave out --stride"
        )
    if (config.clean.up or config.source.up or "+y") != "+y":
        raise UsageError(f"{method} tokens are always +y up. Leave out clean.up")


def prepared_windows(
    batches: Iterable[Windows], config: Config, tally: Tally, stored: bool
) -> Iterator[Windows]:
    """One input's windows as the method takes them. Raises DataError if it cannot.

    Windows that were `stored` in a file may be anyone's, so they get what cleaning would give.
    """
    encoder = Encoder(config.tokens, config.window.frames)
    if stored and encoder.grammar.continues:
        travels = bool(config.cleaning.travel) and config.source.travel
        batches = with_travel(batches, config.body, config.source.up or "+y", travels, tally)
    if stored and encoder.grammar.needs_canonical_bones:
        batches = made_canonical(batches, config.body, config.clean, tally)
    return encoder.prepared(batches)


def token_blocks(batches: list[Windows], encoded: Encoded, config: Config) -> Iterator[Tokens]:
    """The records of each batch."""
    max_errors, knot_counts, start = None, encoded.is_knot.sum(axis=2), 0
    if config.tokens.bound_mm and encoded.errors_mm is not None:
        max_errors = np.ceil(encoded.errors_mm.max(axis=(1, 2)).astype(np.float64) * 100) / 100
    for batch in batches:
        rows = slice(start, start := start + len(batch.poses))
        yield Tokens(
            batch.video_id,
            batch.window_ids,
            encoded.texts[rows],
            knot_counts[rows],
            None if max_errors is None else max_errors[rows],
            body=config.body,
            side_columns={name: values[rows] for name, values in encoded.side_columns.items()},
        )


class BatchEncoder:
    """Takes the windows that `prepared_windows` gives."""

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
        self._video_tokens: Counter[tuple[str, str]] = Counter()
        self._video_windows: Counter[tuple[str, str]] = Counter()

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._config.tokens, self._config.window.frames)

    def add(self, input_id: str, windows: Windows) -> None:
        if self._waiting_windows * self._config.window.frames >= _BATCH_FRAMES:
            self._encode(sample=self._config.run.error_sample)
        self._waiting.append((input_id, windows))
        self._waiting_windows += len(windows.poses)

    def finish(self) -> None:
        if not self._waiting:
            return
        # A shard of one batch is cheap to measure whole.
        self._encode(sample=self._config.run.error_sample if self._encoded_windows else 1)
        costs = [
            Standout(tokens / self._video_windows[ids], *ids)
            for ids, tokens in self._video_tokens.items()
        ]
        self._meter.add_standouts("tokens_per_window", costs)

    def _encode(self, sample: int) -> None:
        batches = [windows for _, windows in self._waiting]
        owners = [
            (input_id, windows.video_id, window_id)
            for input_id, windows in self._waiting
            for window_id in windows.window_ids.tolist()
        ]
        encoded = self._encoder.encode(batches, measure=sample == 1)
        self._count(encoded)
        if encoded.errors_mm is not None:
            self._meter.add(encoded.errors_mm, owners, 1, encoded.source_errors_mm)
        elif owners[(chosen := slice(-self._encoded_windows % sample, None, sample))]:
            errors, source_errors = self._encoder.measure([Windows.joined(batches).rows(chosen)])
            self._meter.add(errors, owners[chosen], sample, source_errors)
        for block in token_blocks(batches, encoded, self._config):
            self._write(block)
        self._encoded_windows += len(owners)
        self._waiting, self._waiting_windows = [], 0

    def _count(self, encoded: Encoded) -> None:
        counts, knot_counts = self._counts, encoded.is_knot.sum(axis=2)
        counts["tokens"] += int(encoded.token_counts.sum())
        counts["clipped.coordinates"] += int(encoded.clipped.sum())
        counts["clipped.windows"] += int(np.count_nonzero(encoded.clipped))
        counts["windows.over_tolerance"] += encoded.misses
        joints = self._config.body.joints
        for joint, knots in zip(joints, knot_counts.sum(axis=0).tolist(), strict=True):
            counts[f"knots.{joint}"] += knots
        for name, values in (("knot_tier", knot_counts), ("window_tokens", encoded.token_counts)):
            tallies = np.bincount(values.ravel())
            for value in np.flatnonzero(tallies).tolist():
                counts[f"{name}.{value}"] += int(tallies[value])
        token_counts, start = encoded.token_counts.tolist(), 0
        for input_id, batch in self._waiting:
            own = token_counts[start : (start := start + len(batch.poses))]
            self._video_tokens[batch.video_id, input_id] += sum(own)
            self._video_windows[batch.video_id, input_id] += len(own)
