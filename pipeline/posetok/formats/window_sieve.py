"""Decides which stored windows can be tokenized, and counts the others by reason."""

import struct
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from posetok.errors import DataError
from posetok.pose.body import JOINT_COUNT
from posetok.pose.settings import WindowSettings
from posetok.pose.track import Tally, Windows

_BATCH_FRAMES = 4096


class WindowSieve:
    """Takes one file's windows one at a time, and hands back those it keeps in batches."""

    def __init__(self, settings: WindowSettings, tally: Tally) -> None:
        self._shape = (settings.frames, JOINT_COUNT, 3)
        self._stride = settings.stride or settings.frames
        self._tally = tally
        self._pack = struct.Struct(f"={settings.frames * JOINT_COUNT * 3}f").pack
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._ids: list[int] = []
        self._packed: list[bytes] = []

    @property
    def full(self) -> bool:
        return len(self._ids) * self._shape[0] >= _BATCH_FRAMES

    def add_frames(self, window_id: int, frames: list[Any]) -> None:
        """The quick way in, for frames already known to be 17 by 3 floats."""
        try:
            packed = self._pack(*chain.from_iterable(chain.from_iterable(frames)))
        except (struct.error, OverflowError):
            self.add(window_id, frames)
        else:
            self._sift(window_id, self._shape, packed)

    def add(self, window_id: int, states: Any) -> None:
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(states, np.float32)
        except (ValueError, TypeError, OverflowError):
            array = None
        if array is not None and array.ndim:
            self._sift(window_id, array.shape, array.tobytes())
        elif window_id % self._stride:
            self._drop("off_stride")
        else:
            leaves = {type(leaf) for leaf in _leaves(states)}
            if not leaves <= {int, float, type(None)}:
                raise DataError("`states` is missing, or holds something other than numbers")
            self._drop("nan" if type(None) in leaves else "wrong_shape")

    def take(self, video_id: str) -> Iterator[Windows]:
        ids = np.array(self._ids, np.int64)
        poses = np.frombuffer(b"".join(self._packed), np.float32).reshape(-1, *self._shape)
        self._ids, self._packed = [], []
        if not np.isfinite(poses).all():
            finite = np.isfinite(poses).all(axis=(1, 2, 3))
            with_nan = int(np.isnan(poses).any(axis=(1, 2, 3)).sum())
            self._drop("nan", with_nan)
            self._drop("infinite", int((~finite).sum()) - with_nan)
            ids, poses = ids[finite], poses[finite]
        if len(ids):
            yield Windows(video_id, ids, poses)

    def finish(self) -> None:
        """Raise if the whole file was cut to another length than the one asked for."""
        if self._shape in self._shapes or not self._shapes:
            return
        shape = self._shapes.most_common(1)[0][0]
        if shape[1:] == self._shape[1:]:
            raise DataError(
                f"its windows have {shape[0]} frames, not {self._shape[0]}. "
                f"Use --window-frames {shape[0]}"
            )
        self._tally.warnings.append(f"its windows have shape {shape}, not {self._shape}")

    def _sift(self, window_id: int, shape: tuple[int, ...], packed: bytes) -> None:
        self._shapes[shape] += 1
        if window_id % self._stride:
            self._drop("off_stride")
        elif shape != self._shape:
            self._drop("wrong_shape")
        else:
            self._ids.append(window_id)
            self._packed.append(packed)

    def _drop(self, reason: str, count: int = 1) -> None:
        if count:
            self._tally.counts[f"windows.dropped.{reason}"] += count


def _leaves(value: Any) -> Iterator[Any]:
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), list | tuple):
            stack += item
        else:
            yield item
