"""Decide which joints of which source frames can be trusted."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.pose.geometry import (
    Floats,
    at_rows,
    bone_vectors,
    canonical_metres,
    norms,
    rotated_planes,
    row_medians,
)
from posetok.pose.settings import CleanSettings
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


# Why a source frame lost joints. A frame counts under the first that applies.
REASONS = (
    *("kept", "nan", "zero", "confidence", "proportions", "zero_bone"),
    *("frozen", "swapped", "jump"),
)

SAMPLE_FRAMES = 512
# In body lengths. A shorter bone has no direction but that of rounding noise.
MIN_BONE = 1e-5


@dataclass(frozen=True)
class Faults:
    is_present: NDArray[np.bool_]  # (T, J)
    reasons: NDArray[np.uint8]  # (T,) index into REASONS
    sizes: Floats  # (T,) body length in the track's units; NaN if no bone shows it

    def mark(self, reason: str, is_faulty: NDArray[np.bool_]) -> None:
        """Take these joints away, and blame `reason` in frames that had lost none before."""
        if is_faulty.any():
            self.reasons[is_faulty.any(axis=1) & (self.reasons == 0)] = REASONS.index(reason)
            self.is_present[...] &= ~is_faulty

    def rows(self, rows: slice | NDArray[np.intp]) -> "Faults":
        return Faults(self.is_present[rows], self.reasons[rows], self.sizes[rows])


def find_faults(track: Track, settings: CleanSettings, block_frames: int) -> Faults:
    count = len(track.positions)
    faults = _no_faults(track)
    shares = _usual_bone_shares(track, settings)
    for start in range(0, count, block_frames):
        rows = slice(start, start + block_frames)
        block = faults.rows(rows)
        lengths = _mark_values(track, rows, settings, block)
        # Each frame has its own size, because a lifter's scale follows the camera's zoom.
        block.sizes[:] = row_medians(lengths / shares)
        measured = lengths / block.sizes[:, None]
        if settings.max_bone_error:
            is_wrong = ~(np.abs(measured - shares) <= settings.max_bone_error) & ~np.isnan(lengths)
            block.mark("proportions", _both_ends(is_wrong, track.body.parents))
        if settings.canonical_bones:
            is_zero = (measured < MIN_BONE) | (lengths == 0)
            block.mark("zero_bone", np.insert(is_zero, 0, False, axis=1))
    return faults


def _no_faults(track: Track, rows: slice = slice(None)) -> Faults:
    shape = track.positions[rows].shape[:2]
    return Faults(np.ones(shape, bool), np.zeros(shape[0], np.uint8), np.empty(shape[0], "f4"))


def _mark_values(track: Track, rows: slice, settings: CleanSettings, faults: Faults) -> Floats:
    """Mark the joints without a usable value, and return the lengths of the remaining bones."""
    planes = rotated_planes(track.positions[rows], track.up, "+y")
    faults.mark("nan", np.logical_not(np.isfinite(planes).all(axis=0)))
    if settings.drop_zero_frames:
        is_zero = (planes == 0).all(axis=0)
        # Many tools centre on the pelvis, so a zero there means nothing by itself.
        is_zero[:, 0] = is_zero.all(axis=1)
        faults.mark("zero", is_zero)
    if track.confidence is not None and settings.min_confidence:
        faults.mark("confidence", ~(track.confidence[rows] >= np.float32(settings.min_confidence)))
    np.copyto(planes, np.nan, where=~faults.is_present)
    return norms(bone_vectors(planes, track.body))


def _usual_bone_shares(track: Track, settings: CleanSettings) -> Floats:
    """This skeleton's bones in body lengths: tools differ in where they put a joint."""
    canonical = canonical_metres(track.body) / track.body.length
    rows = slice(None, None, len(track.positions) // SAMPLE_FRAMES + 1)
    lengths = _mark_values(track, rows, settings, _no_faults(track, rows))
    shares = row_medians((lengths / row_medians(lengths / canonical)[:, None]).T)
    shares = np.where(shares > 0, shares, canonical)
    # A track that is wrong throughout must not set its own standard.
    leeway = settings.max_bone_error or np.inf
    return shares.clip(canonical - leeway, canonical + leeway)


def _both_ends(is_wrong: NDArray[np.bool_], parents: tuple[int, ...]) -> NDArray[np.bool_]:
    joints = np.zeros((len(is_wrong), len(parents)), bool)
    rows, bones = np.nonzero(is_wrong)
    joints[rows, bones + 1] = joints[rows, np.take(parents, bones + 1)] = True
    return joints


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


# A joint that moves on both sides of a step is less predictable, and is forgiven this share of
# that motion, up to a speed in body lengths a second. The cap exposes flicker between two people.
FORGIVEN_SHARE = 0.75
FORGIVEN_SPEED = 2.0
# Body lengths a second by which one limb may stray further as a step gets longer than 1/30 s.
LIMB_STRAY_SPEED = 4.0
# When fewer joints than this show, their mean does not speak for the body.
MIN_JOINTS_IN_MEAN = 8


def find_jumps(
    track: Track, timing: Timing, faults: Faults, settings: CleanSettings, block_frames: int
) -> NDArray[np.bool_]:
    """(T,) true where a jump lies between a row and the one before."""

    def scan(rows: NDArray[np.intp], frames_a_row: int, reach: int) -> NDArray[np.bool_]:
        is_jump = np.zeros(len(rows), bool)
        margin = 2 * reach + 1
        for start in range(0, len(rows), block_frames):
            first = max(start - margin, 0)
            near = rows[first : start + block_frames + margin]
            found = _jumps(
                rotated_planes(track.positions[near], track.up, "+y"),
                Timing(timing.clock[near] / frames_a_row, timing.fps / frames_a_row, reach),
                faults.rows(near),
                settings,
            )
            is_jump[start : start + block_frames] = found[start - first :][:block_frames]
        return is_jump

    every_row = np.arange(len(track.positions))
    frames_a_row = int(timing.fps / FPS * RATE_SLACK)
    if frames_a_row < 2:
        return scan(every_row, 1, timing.reach)
    # Fast captures are also judged at about 30 fps, where noise does not drown out velocity.
    is_jump = scan(every_row, 1, min(frames_a_row, timing.reach))
    rows = _fullest_rows(timing.clock // frames_a_row, faults.is_present)
    coarse = scan(rows, frames_a_row, timing.reach // frames_a_row + 2)
    is_jump[rows[0] + 1 : rows[-1] + 1] |= np.repeat(coarse[1:], np.diff(rows))
    return is_jump


def _fullest_rows(groups: NDArray[np.floating], is_present: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Of each group of rows, the first with the most joints."""
    order = np.lexsort((-is_present.sum(axis=1, dtype=np.int8), groups))
    return order[np.flatnonzero(np.diff(groups, prepend=-1))]


def _jumps(
    planes: Floats, timing: Timing, faults: Faults, settings: CleanSettings
) -> NDArray[np.bool_]:
    # Step t of a joint leads from its last sighting before row t to its first one from t on.
    before, after = nearest_sightings(faults.is_present)
    start, end = np.roll(before, 1, axis=0), after
    start[0] = -1
    is_step = timing.are_joined(start, end)
    start, end = start * is_step, end * is_step

    seconds = ((timing.clock[end] - timing.clock[start]) / timing.fps).astype(np.float32)
    start_size, end_size = faults.sizes[start], faults.sizes[end]
    size = np.where(is_step, (start_size + end_size) / 2, np.nan)
    move = at_rows(planes, end) - at_rows(planes, start)
    velocity = np.zeros((3, len(start) + 1, start.shape[1]), np.float32)
    np.divide(move, seconds, out=velocity[:, :-1], where=is_step)
    # At either end of a run, the one neighbouring step stands in for both.
    has_step = np.append(is_step, np.zeros_like(is_step[:1]), axis=0)[None]
    earlier = at_rows(velocity, np.where(at_rows(has_step, start)[0], start, end + 1))
    later = at_rows(velocity, np.where(at_rows(has_step, end + 1)[0], end + 1, start))

    # Under 1/30 s, limits stop shrinking with the step: noise does not.
    span = np.maximum(seconds, np.float32(1 / FPS))
    distance = norms(move) / size
    surprise = np.minimum(distance, norms(move - (earlier + later) * (seconds / 2)) / size)
    ongoing = np.minimum(norms(earlier), norms(later)) * seconds / size
    excess = np.fmax(surprise - np.minimum(FORGIVEN_SHARE * ongoing, FORGIVEN_SPEED * span), 0)

    is_jump = np.zeros(start.shape, bool)
    if settings.max_speed:
        is_jump |= distance > settings.max_speed * span
    if settings.max_joint_jump:
        is_jump |= excess > settings.max_joint_jump + LIMB_STRAY_SPEED * (span - 1 / FPS)
    if settings.max_resize:
        is_jump |= np.abs(end_size - start_size) > settings.max_resize * size
    if settings.max_jump:
        joints = np.maximum(is_step.sum(axis=1), MIN_JOINTS_IN_MEAN)
        is_jump[:, 0] |= sum(excess.T) > settings.max_jump * joints
    return np.asarray(is_jump.any(axis=1))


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
