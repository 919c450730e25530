"""Put screened rows on the 30 fps timeline. Filling a gap is the same interpolation, only wider."""

import numpy as np
from numpy.typing import NDArray

from posetok.pose.cleaning.screening import Screened
from posetok.pose.cleaning.timing import nearest_sightings
from posetok.pose.geometry import Floats, at_rows, rotated_planes


def bracket(
    ticks: NDArray[np.float64], frame_ids: NDArray[np.int64]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows on either side of each frame; the same row twice for a frame that falls on it."""
    times = frame_ids.astype(np.float64)
    return np.searchsorted(ticks, times, "right") - 1, np.searchsorted(ticks, times, "left")


def resample(screened: Screened, frame_ids: NDArray[np.int64]) -> tuple[Floats, NDArray[np.bool_]]:
    """+y-up planes for consecutive frames within the track, and which frames bridge a gap."""
    low, high = bracket(screened.ticks, frame_ids)
    # The frame after a jump is always missing, so that no window holds both sides of it.
    previous = np.append(np.searchsorted(screened.ticks, frame_ids[0] - 1.0), high[:-1])
    follows_jump = screened.runs[low] > screened.runs[previous]

    reach = screened.timing.reach
    rows = slice(max(low.min() - reach, 0), high.max() + reach + 1)
    timing, ticks, runs = screened.timing.rows(rows), screened.ticks[rows], screened.runs[rows]
    before, after = nearest_sightings(screened.faults.is_present[rows])
    start, end = before[low - rows.start], after[high - rows.start]
    is_known = timing.are_joined(start, end) & ~follows_jump[:, None]
    start, end = start * is_known, end * is_known
    is_known &= runs[start] == runs[end]

    track = screened.track
    source = rotated_planes(track.positions[rows], track.up, "+y")
    planes = at_rows(source, start)
    is_filled = np.zeros(len(frame_ids), bool)
    if (start != end).any():
        elapsed, width = frame_ids[:, None] - ticks[start], ticks[end] - ticks[start]
        weight = np.where(start != end, elapsed / width, 0).astype(np.float32)
        planes += (at_rows(source, end) - planes) * weight
        is_gap = (end - start > 1) | (timing.clock[end] - timing.clock[start] >= 1.5)
        is_filled[:] = (is_gap & is_known).any(axis=1)
    np.copyto(planes, np.nan, where=~is_known)
    return planes, is_filled
