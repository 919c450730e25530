"""Decides which stored windows can be tokenized, and counts the others by reason."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.body import JOINT_COUNT
from posetok.pose.settings import WindowSettings
from posetok.pose.track import Tally, Windows

_BATCH_FRAMES = 2048

# MessagePack gives nested floats a fixed layout, four times as fast as Python can flatten them.
_pack = msgspec.msgpack.Encoder().encode
_JOINT = np.dtype([("header", "V1"), ("xyz", [("tag", "V1"), ("value", ">f8")], 3)])
_FRAME = np.dtype([("header", "V3"), ("joints", _JOINT, JOINT_COUNT)])


class WindowSieve:
    """Takes one file's windows one at a time, and hands back those it keeps in batches."""

    def __init__(self, settings: WindowSettings, tally: Tally) -> None:
        self._shape = (settings.frames, JOINT_COUNT, 3)
        self._stride = settings.stride or settings.frames
        self._tally = tally
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._ids: list[int] = []
        self._packed: list[bytes] = []

    @property
    def full(self) -> bool:
        return len(self._ids) * self._shape[0] >= _BATCH_FRAMES

    def add_frames(self, window_id: int, frames: list[Any]) -> None:
        """The quick way in, for frames already known to be 17 by 3 floats."""
        if self._admits(window_id, (len(frames), JOINT_COUNT, 3)):
            self._packed.append(_pack(frames)[-len(frames) * _FRAME.itemsize :])

    def add(self, window_id: int, states: Any) -> None:
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(states, np.float32)
        except (ValueError, TypeError, OverflowError):
            array = None
        if array is not None and array.ndim:
            if self._admits(window_id, array.shape):
                frames = np.empty(len(array), _FRAME)
                _coordinates(frames)[:] = array
                self._packed.append(frames.tobytes())
        elif window_id % self._stride:
            self._drop("off_stride")
        else:
            leaves = {type(leaf) for leaf in _leaves(states)}
            if not leaves <= {int, float, type(None)}:
                raise DataError("`states` is missing, or holds something other than numbers")
            self._drop("nan" if type(None) in leaves else "wrong_shape")

    def take(self, video_id: str) -> Iterator[Windows]:
        if not self._ids:
            return
        ids = np.array(self._ids, np.int64)
        frames = np.frombuffer(b"".join(self._packed), _FRAME)
        with np.errstate(over="ignore"):
            # Copied as plain bytes first: numpy swaps and narrows a contiguous array far faster.
            doubles = _coordinates(frames).view(np.uint64).copy().view(">f8")
            poses = doubles.astype(np.float32).reshape(-1, *self._shape)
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

    def _admits(self, window_id: int, shape: tuple[int, ...]) -> bool:
        self._shapes[shape] += 1
        if window_id % self._stride:
            self._drop("off_stride")
        elif shape != self._shape:
            self._drop("wrong_shape")
        else:
            self._ids.append(window_id)
            return True
        return False

    def _drop(self, reason: str, count: int = 1) -> None:
        if count:
            self._tally.counts[f"windows.dropped.{reason}"] += count


def _coordinates(frames: NDArray[np.void]) -> NDArray[Any]:
    return frames["joints"]["xyz"]["value"]


def _leaves(value: Any) -> Iterator[Any]:
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), list | tuple):
            stack += item
        else:
            yield item
