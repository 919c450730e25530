"""Decides which stored windows can be tokenized, and counts the others by reason."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.errors import DataError
from posetok.pose.settings import WindowSettings
from posetok.pose.track import Tally, Windows
from posetok.store.blocks import refuse_other_body
from posetok.store.own_text import unused_text_notes


class WindowSieve:
    """Sees all of one file's windows, in their order."""

    def __init__(self, settings: WindowSettings, body: Body, tally: Tally) -> None:
        self.shape = (settings.frames, len(body.joints), 3)
        self._stride = settings.stride or settings.frames
        self._body, self._tally = body, tally
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._highest_ids: dict[str, int] = {}
        self._out_of_order = 0
        self._first_out_of_order = ""
        self._notes: list[str] = []

    def see_columns(self, names: Iterable[str]) -> None:
        self._notes = self._notes or unused_text_notes(names)

    def admitted(self, window_id: int, states: Any) -> NDArray[np.float32] | None:
        """A window that came as anything at all, ready for `sift`; None if it is dropped."""
        array = states if isinstance(states, np.ndarray) else _array(states)
        if array is not None and array.ndim:
            if array.shape == self.shape and not window_id % self._stride:
                return array
            self._shapes[array.shape] += 1
            self._drop("off_stride" if window_id % self._stride else "wrong_shape")
        elif window_id % self._stride:
            self._drop("off_stride")
        else:
            leaves = {type(leaf) for leaf in _leaves(states)}
            if not leaves <= {int, float, type(None)}:
                raise DataError("`states` is missing, or holds something other than numbers")
            self._drop("nan" if type(None) in leaves else "wrong_shape")
        return None

    def sift(self, windows: Windows) -> Iterator[Windows]:
        """Of windows that have the right shape, those that are finite and on the stride."""
        if not len(windows.poses):
            return
        self._shapes[self.shape] += len(windows.poses)
        if (is_off := windows.window_ids % self._stride != 0).any():
            self._drop("off_stride", int(is_off.sum()))
            windows = windows.rows(~is_off)
        if not np.isfinite(windows.poses).all():
            is_finite = np.isfinite(windows.poses).all(axis=(1, 2, 3))
            with_nan = int(np.isnan(windows.poses).any(axis=(1, 2, 3)).sum())
            self._drop("nan", with_nan)
            self._drop("infinite", int((~is_finite).sum()) - with_nan)
            windows = windows.rows(is_finite)
        if len(windows.poses):
            self._check_order(windows.video_id, windows.window_ids)
            yield windows

    def finish(self) -> None:
        """Warn of what was seen. Raise if the whole file has another length or another body."""
        if self._out_of_order:
            self._tally.counts["windows.out_of_order"] += self._out_of_order
            self._tally.warnings.append(
                f"its window_ids repeat or go backward in {self._out_of_order:,} of its windows "
                f"(first: {self._first_out_of_order}). They are tokenized as they come. "
                "Keep one person in a file, and sort its windows"
            )
        self._tally.warnings += self._notes
        if self.shape in self._shapes or not self._shapes:
            return
        shape = self._shapes.most_common(1)[0][0]
        if shape[1:] == self.shape[1:]:
            raise DataError(
                f"its windows have {shape[0]} frames, not {self.shape[0]}. "
                f"Use --window-frames {shape[0]}"
            )
        refuse_other_body("windows", shape[1:], self._body)
        self._tally.warnings.append(f"its windows have shape {shape}, not {self.shape}")

    def _check_order(self, video_id: str, ids: NDArray[np.int64]) -> None:
        before = self._highest_ids.get(video_id, np.iinfo(np.int64).min)
        highest = np.maximum.accumulate(np.append(before, ids))
        self._highest_ids[video_id] = int(highest[-1])
        late = np.flatnonzero(ids <= highest[:-1])
        if len(late) and not self._out_of_order:
            self._first_out_of_order = f"{ids[late[0]]} after {highest[late[0]]} in {video_id!r}"
        self._out_of_order += len(late)

    def _drop(self, reason: str, count: int = 1) -> None:
        if count:
            self._tally.counts[f"windows.dropped.{reason}"] += count


def _array(states: Any) -> NDArray[np.float32] | None:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(states, np.float32)
    except (ValueError, TypeError, OverflowError):
        return None


def _leaves(value: Any) -> Iterator[Any]:
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), list | tuple):
            stack += item
        else:
            yield item
