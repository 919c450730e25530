"""When a track's rows happened, and which of them are close enough to be joined."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.pose.track import Track

# Timestamps are often saved to the millisecond.
TIMESTAMP_ROUNDING_SECONDS = 0.00051
# Lets 5 frames at 29.97 fps count as 5 frames at 30.
RATE_SLACK = 1.005


@dataclass(frozen=True)
class Timing:
    clock: NDArray[np.float64]  # (T,) each row's time, in frames of the source
    fps: float
    # The most source frames from one sighting of a joint to the next that still get joined.
    reach: int

    def rows(self, rows: slice) -> "Timing":
        return Timing(self.clock[rows], self.fps, self.reach)

    def are_joined(self, earlier: NDArray[np.intp], later: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Whether rows are within reach. -1 and T, which stand for no row, never are."""
        clock = np.append(self.clock, np.nan)
        is_soon = clock[later] - clock[earlier] < self.reach + 0.5
        return is_soon & (later - earlier <= self.reach)


def timing_of(track: Track, max_gap_frames: int) -> Timing:
    if track.times is None:
        clock = np.arange(len(track.positions), dtype=np.float64)
    else:
        clock = track.times * track.fps
        regular = np.rint(clock)
        is_regular = np.abs(clock - regular).max() <= TIMESTAMP_ROUNDING_SECONDS * track.fps
        if is_regular and np.diff(regular).all():
            clock = regular
    return Timing(clock, track.fps, int(max_gap_frames * track.fps / FPS * RATE_SLACK) + 1)


def timeline_positions(timing: Timing, resample: bool) -> NDArray[np.float64]:
    """(T,) where each row falls on the 30 fps timeline, in frames."""
    if not resample:
        steps = np.maximum(np.rint(np.diff(timing.clock)), 1)
        return np.cumsum(np.append(np.rint(timing.clock[0]), steps))
    positions = timing.clock * (FPS / timing.fps)
    nearest = np.rint(positions)
    return np.where(np.abs(positions - nearest) < 1e-6, nearest, positions)


def nearest_sightings(is_present: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each row and joint, the last row at or before it that has the joint, and the next."""
    count = len(is_present)
    rows = np.arange(count)[:, None]
    before = np.maximum.accumulate(np.where(is_present, rows, -1))
    after = np.minimum.accumulate(np.where(is_present, rows, count)[::-1])[::-1]
    return before, after
