"""Cut clean frames into windows that start at multiples of the stride and lack no joint."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from posetok.pose.settings import WindowSettings
from posetok.pose.track import Frames, Tally, Windows

# Part of the recipe: raise it whenever the output changes.
WINDOW_VERSION = 1

BATCH_FRAMES = 8192


def cut_windows(
    blocks: Iterable[Frames], settings: WindowSettings, tally: Tally
) -> Iterator[Windows]:
    """One video's windows, the same however its frames are split into blocks."""
    length, stride = settings.frames, settings.stride or settings.frames
    batch = BATCH_FRAMES // length
    tail: Frames | None = None
    first_id = whole = absent = 0
    for block in blocks:
        if not len(block.frame_ids):
            continue
        if tail is None:
            first_id = int(block.frame_ids[0])
        else:
            block = Frames.joined([tail, block])
        rows = _whole_window_rows(block, length, stride)
        is_absent = _is_absent(block, rows, settings)
        whole, absent = whole + len(rows), absent + int(is_absent.sum())
        rows = rows[~is_absent]
        for at in range(0, len(rows), batch):
            starts = rows[at : at + batch]
            cut = block.rows(starts[:, None] + np.arange(length))
            channels = {name: each for name, each in cut.channels.items() if name != "presence"}
            yield Windows(block.video_id, block.frame_ids[starts], cut.poses, channels, block.facts)
        tail = block.rows(slice(1 - length, None))

    if tail is not None:
        starts_on_timeline = window_starts(first_id, int(tail.frame_ids[-1]), settings)
        for reason, count in (("missing", len(starts_on_timeline) - whole), ("absent", absent)):
            tally.lose(tail.video_id, f"windows.dropped.{reason}", count)


def window_starts(first_id: int, last_id: int, settings: WindowSettings) -> range:
    """Where windows would start if no frame from `first_id` to `last_id` were missing."""
    stride = settings.stride or settings.frames
    return range(first_id + -first_id % stride, last_id - settings.frames + 2, stride)


def _whole_window_rows(block: Frames, length: int, stride: int) -> NDArray[np.intp]:
    ids = block.frame_ids
    rows = np.flatnonzero(ids[: max(len(ids) - length + 1, 0)] % stride == 0)
    is_broken = np.logical_not(np.isfinite(block.poses).all(axis=(1, 2)))
    is_gapless = ids[rows + length - 1] - ids[rows] == length - 1
    return rows[is_gapless & (_count_in_windows(is_broken, rows, length) == 0)]


def _is_absent(
    block: Frames, rows: NDArray[np.intp], settings: WindowSettings
) -> NDArray[np.bool_]:
    if "presence" not in block.channels or not settings.min_presence:
        return np.zeros(len(rows), bool)
    # Written this way round, a frame without a score (NaN) is absent.
    is_low = ~(block.channels["presence"] >= np.float32(settings.min_presence))
    share = _count_in_windows(is_low, rows, settings.frames) / settings.frames
    return share >= settings.absent_share


def _count_in_windows(
    flags: NDArray[np.bool_], rows: NDArray[np.intp], length: int
) -> NDArray[np.int64]:
    before = np.concatenate([[0], np.cumsum(flags)])
    return before[rows + length] - before[rows]
