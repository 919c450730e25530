"""Decide which joints of which source frames can be trusted."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from posetok.pose.cleaning.faults import Faults, find_faults
from posetok.pose.cleaning.jumps import find_jumps
from posetok.pose.cleaning.slips import Slip, find_slips
from posetok.pose.cleaning.timing import Timing, timeline_positions, timing_of
from posetok.pose.geometry import row_medians
from posetok.pose.settings import CleanSettings
from posetok.pose.track import Track

BLOCK_FRAMES = 1024


@dataclass(frozen=True)
class Screened:
    track: Track
    timing: Timing
    ticks: NDArray[np.float64]  # (T,) each row's place on the 30 fps timeline
    faults: Faults
    runs: NDArray[np.int32]  # (T,) jumps so far; rows of different runs are never joined
    body_length: float  # the median, in the track's units
    slips: list[Slip]


@np.errstate(all="ignore")
def screen(track: Track, settings: CleanSettings, block_frames: int = BLOCK_FRAMES) -> Screened:
    """Screen a track of at least one frame."""
    timing = timing_of(track, settings.max_gap_frames)
    faults = find_faults(track, settings, block_frames)
    is_unsized = ~(faults.sizes > 0)
    faults.sizes[is_unsized] = np.nan
    faults.sizes[is_unsized] = body_length = row_medians(faults.sizes[None])[0]
    slips = find_slips(track, timing, faults, settings, block_frames)
    is_jump = find_jumps(track, timing, faults, settings, block_frames)
    faults.mark("jump", is_jump[:, None])
    ticks = timeline_positions(timing, settings.resample)
    runs = np.cumsum(is_jump, dtype=np.int32)
    return Screened(track, timing, ticks, faults, runs, float(body_length), slips)
