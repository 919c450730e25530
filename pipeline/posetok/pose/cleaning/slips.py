"""A tracker's slips that look like motion: a pose that it repeats, and limbs that change sides."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.pose.cleaning.faults import Faults
from posetok.pose.cleaning.timing import Timing
from posetok.pose.geometry import Floats
from posetok.pose.settings import CleanSettings
from posetok.pose.track import Track

# A shorter repeat is more likely a video whose frames were doubled.
MIN_FROZEN_SECONDS, MIN_FROZEN_FRAMES = 1.0, 4
# After longer than this, there is no telling which of two stretches has its sides right.
MAX_SWAP_SECONDS = 1.0
# In body lengths. Joints that are closer to their twins change sides by noise alone.
MIN_TWIN_DISTANCE = 0.04
# The most of a crossing that may be left once the swap is undone, or that the steps around it
# may explain, as they do when legs pass each other.
MAX_SHARE_LEFT, MAX_SHARE_EXPLAINED = 0.5, 0.35

_DESCRIPTIONS = {
    "frozen": "repeat the pose before them exactly, for a second or more",
    "swapped": "have left and right limbs swapped",
}


@dataclass(frozen=True)
class Slip:
    reason: str  # one of REASONS
    rows: NDArray[np.bool_]  # (T,)
    is_dropped: bool

    def warning(self, timing: Timing) -> str:
        seconds = timing.clock[self.rows.argmax()] / timing.fps
        fate = "They are dropped"
        if not self.is_dropped:
            fate = f"To drop them, give --set clean.drop_{self.reason}=true"
        return (
            f"{self.rows.sum():,} of {len(self.rows):,} frames {_DESCRIPTIONS[self.reason]}, "
            f"the first at {seconds:.2f} s. {fate}"
        )


def find_slips(
    track: Track, timing: Timing, faults: Faults, settings: CleanSettings, block_frames: int
) -> list[Slip]:
    """The kinds of slip that the track has. Those that the settings drop are marked as faults."""
    frozen = _frozen_rows(track, faults, block_frames)
    if settings.drop_frozen:
        faults.mark("frozen", frozen[:, None])
    swapped = _swapped_rows(track, timing, faults.sizes, block_frames)
    if settings.drop_swapped:
        faults.mark("swapped", swapped[:, _limbs(track.body)])
    slips = (
        Slip("frozen", frozen, settings.drop_frozen),
        Slip("swapped", swapped[:, 1] | swapped[:, 2], settings.drop_swapped),
    )
    return [slip for slip in slips if slip.rows.any()]


def _frozen_rows(track: Track, faults: Faults, block_frames: int) -> NDArray[np.bool_]:
    """(T,) true for the repeats of a pose, but not for its first showing."""
    count = len(track.positions)
    repeats = np.zeros(count, bool)
    for start in range(1, count, block_frames):
        block = track.positions[start - 1 : start + block_frames]
        rows = np.flatnonzero(~(np.abs(np.diff(block[:, -1, 0])) > 0))  # one number rules out most
        if len(rows):
            old, new = block[rows], block[rows + 1]
            is_same = ((old == new) | (np.isnan(old) & np.isnan(new))).all(axis=(1, 2))
            repeats[start + rows] = is_same & faults.is_present[start + rows].any(axis=1)
    frozen = np.zeros(count, bool)
    if repeats.any():
        runs = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        shortest = max(round(MIN_FROZEN_SECONDS * track.fps), MIN_FROZEN_FRAMES)
        for start, stop in runs[runs[:, 1] - runs[:, 0] >= shortest]:
            frozen[start:stop] = True
    return frozen


@cache
def _limbs(body: Body) -> NDArray[np.intp]:
    """For each joint: 0 in the middle of the body, 1 in a leg, 2 in an arm."""
    limbs = [0]
    for joint, parent in list(enumerate(body.parents))[1:]:
        limbs.append(0 if body.mirror[joint] == joint else limbs[parent] or (2 if parent else 1))
    return np.array(limbs)


def _swapped_rows(
    track: Track, timing: Timing, sizes: Floats, block_frames: int
) -> NDArray[np.bool_]:
    """(T, 3) by limb: true from where its joints change sides until they change back."""
    count, mirror = len(track.positions), track.body.mirror
    one_side = [joint for joint, twin in enumerate(mirror) if joint < twin]
    limbs, twins = _limbs(track.body)[one_side], np.take(mirror, one_side)
    crosses = np.zeros((count, 3), bool)
    for start in range(1, count, block_frames):
        first = max(start - 2, 0)
        block = track.positions[first : start + block_frames + 1]
        apart = block.take(one_side, axis=1) - block.take(twins, axis=1)
        rows, pairs = _crossings(apart, sizes[first : first + len(block)])
        is_own = (start <= first + rows) & (first + rows < start + block_frames)
        crosses[first + rows[is_own], limbs[pairs[is_own]]] = True
    swapped = np.zeros((count, 3), bool)
    for limb in (1, 2):
        since = None
        for row in np.flatnonzero(crosses[:, limb]):
            frames = np.inf if since is None else timing.clock[row] - timing.clock[since]
            if frames < MAX_SWAP_SECONDS * timing.fps + 0.5:
                swapped[since:row, limb], since = True, None
            else:
                since = row
    return swapped


def _crossings(apart: Floats, sizes: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows and pairs at which (n, pairs, 3) vectors from joints to their twins flip over."""
    rows, pairs = np.nonzero(_dot(apart[1:], apart[:-1]) < 0)
    rows += 1
    if not len(rows):
        return rows, pairs
    earlier, old, new, later = (
        apart[np.clip(rows + offset, 0, len(apart) - 1), pairs] for offset in (-2, -1, 0, 1)
    )
    step, least = new - old, 2 * MIN_TWIN_DISTANCE * sizes[rows]
    square = _dot(step, step)
    explained = np.fmax(_dot(old - earlier, step), _dot(later - new, step))
    is_crossing = (
        (square > least * least)
        & (_dot(new + old, new + old) < MAX_SHARE_LEFT * MAX_SHARE_LEFT * square)
        & ~(explained > MAX_SHARE_EXPLAINED * square)
    )
    return rows[is_crossing], pairs[is_crossing]


def _dot(a: Floats, b: Floats) -> Floats:
    product = a * b
    return product[..., 0] + product[..., 1] + product[..., 2]
