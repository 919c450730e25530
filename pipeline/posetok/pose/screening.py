"""Decides which joints of which source frames can be trusted, and mends what has one answer."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.body.rig import METRES_PER_UNIT
from posetok.body.rotations import dot
from posetok.errors import DataError
from posetok.pose.geometry import (
    Flags,
    Floats,
    at_rows,
    body_sizes,
    bone_vectors,
    canonical_metres,
    is_kind,
    is_rigid,
    norms,
    rotated_planes,
    row_medians,
)
from posetok.pose.settings import CleanSettings, as_share, full_score
from posetok.pose.track import Track

Rows = NDArray[np.intp]

BLOCK_FRAMES = 1024
SAMPLE_FRAMES = 512
# Why a source frame lost joints. A frame counts under the first that applies.
REASONS = ("kept", "nan", "zero", "confidence", "proportions", "zero_bone", "frozen", "jump")

# Timestamps are often saved to the millisecond.
TIMESTAMP_ROUNDING_SECONDS = 0.00051
# Lets 5 frames at 29.97 fps count as 5 frames at 30.
RATE_SLACK = 1.005
# In body lengths. A shorter bone has no direction but that of rounding noise.
MIN_BONE = 1e-5
JUNK_RATIO = 6  # a bone that is longer still leads to a placeholder, such as -999
FINGER_LEEWAY = 0.3  # of the error that other bones may have

# A shorter repeat is more likely a video whose frames were doubled.
MIN_FROZEN_SECONDS, MIN_FROZEN_FRAMES = 1.0, 4
# After longer than this, there is no telling which of two stretches has its sides right.
MAX_SWAP_SECONDS = 1.0
# In body lengths. Joints that are closer to their twins change sides by noise alone.
MIN_TWIN_DISTANCE = 0.04
# The most of a crossing that may be left once the swap is undone, or that the steps around it
# may explain, as they do when legs pass each other.
MAX_SHARE_LEFT, MAX_SHARE_EXPLAINED = 0.5, 0.35

# A joint that moves on both sides of a step is less predictable, and is forgiven this share of
# that motion, up to a speed in body lengths a second. The cap exposes flicker between two people.
FORGIVEN_SHARE = 0.75
FORGIVEN_SPEED = 2.0
# Body lengths a second by which one limb may stray further as a step gets longer than 1/30 s.
LIMB_STRAY_SPEED = 4.0
# When fewer joints than this show, their mean does not speak for the body.
MIN_JOINTS_IN_MEAN = 8
# What lasts no longer than this beside a jump is the fault itself, such as a T-pose in frame 0.
MAX_SPIKE_SECONDS = 0.1
# Body lengths by which the root of an animal or a robot may leap. Its limbs may do anything.
MAX_LEAP = 0.5


@dataclass(frozen=True)
class Timing:
    clock: NDArray[np.float64]  # (T,) each row's time, in frames of the source
    fps: float
    # The most source frames from one sighting of a joint to the next that still get joined.
    reach: int

    def rows(self, rows: slice) -> "Timing":
        return Timing(self.clock[rows], self.fps, self.reach)

    def are_joined(self, earlier: Rows, later: Rows) -> Flags:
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


def nearest_sightings(is_present: Flags) -> tuple[Rows, Rows]:
    """For each row and joint, the last row at or before it that has the joint, and the next."""
    count = len(is_present)
    rows = np.arange(count)[:, None]
    before = np.maximum.accumulate(np.where(is_present, rows, -1))
    after = np.minimum.accumulate(np.where(is_present, rows, count)[::-1])[::-1]
    return before, after


@dataclass(frozen=True)
class Faults:
    is_present: Flags  # (T, J)
    reasons: NDArray[np.uint8]  # (T,) index into REASONS
    sizes: Floats  # (T,) body length in the track's units; NaN if no bone shows it

    def mark(self, reason: str, is_faulty: Flags) -> None:
        """Take these joints away, and blame `reason` in frames that had lost none before."""
        if is_faulty.any():
            loses = (is_faulty & self.is_present).any(axis=1)
            self.reasons[loses & (self.reasons == 0)] = REASONS.index(reason)
            self.is_present[...] &= ~is_faulty

    def rows(self, rows: slice | Rows) -> "Faults":
        return Faults(self.is_present[rows], self.reasons[rows], self.sizes[rows])


@dataclass(frozen=True)
class Screened:
    track: Track  # as mended
    timing: Timing
    ticks: NDArray[np.float64]  # (T,) each row's place on the 30 fps timeline
    faults: Faults
    is_cut: Flags  # (T, J) where a joint jumps from the row before; nothing is joined across that
    metres: float  # in one of the track's units
    bones: Floats  # this skeleton's usual lengths, in metres
    mended: dict[str, int]  # source frames, by their fault


@np.errstate(all="ignore")
def screen(track: Track, settings: CleanSettings, block_frames: int = BLOCK_FRAMES) -> Screened:
    """Screen a track of at least one frame."""
    body, timing = track.body, timing_of(track, settings.max_gap_frames)
    faults, shares = _find_faults(track, settings, block_frames)
    mended = {}
    if body.is_human and not track.facts.get("rigged"):
        for fault, mend, is_on in (
            ("swapped", _unswapped, settings.max_joint_jump),
            ("spine", _with_sound_spine, settings.max_bone_error),
        ):
            positions, count = mend(track, timing, faults) if is_on else (track.positions, 0)
            if count:
                mended[fault] = count
                track = replace(track, positions=positions)
                faults, shares = _find_faults(track, settings, block_frames)
    length = float(row_medians(faults.sizes[None])[0])
    metres = METRES_PER_UNIT.get(track.units) or body.length / length
    if body.is_human and not track.facts.get("animation"):
        faults.mark("frozen", _frozen_rows(track, faults, block_frames)[:, None])
    is_cut = _mark_jumps(track, timing, faults, settings, block_frames)
    ticks = timeline_positions(timing, settings.resample)
    bones = shares * np.float32(length * metres)
    return Screened(track, timing, ticks, faults, is_cut, metres, bones, mended)


def _find_faults(track: Track, settings: CleanSettings, block_frames: int) -> tuple[Faults, Floats]:
    """Those that show within one frame, and this skeleton's bones in body lengths."""
    body, faults = track.body, _no_faults(track)
    least = as_share(settings.min_confidence) * full_score(track.confidence)
    shares = _usual_bone_shares(track, settings, least)
    leeway = settings.max_bone_error * np.where(is_kind(body, "finger")[1:], FINGER_LEEWAY, 1)
    for start in range(0, len(track), block_frames):
        rows = slice(start, start + block_frames)
        block = faults.rows(rows)
        lengths = _mark_values(track, rows, settings, least, block)
        # Each frame has its own size, because a lifter's scale follows the camera's zoom.
        block.sizes[:] = body_sizes(lengths, shares, body)
        measured = lengths / block.sizes[:, None]
        if settings.max_bone_error and body.is_human:
            is_measured = ~np.isnan(lengths) & is_rigid(body)
            is_wrong = ~(np.abs(measured - shares) <= leeway) & is_measured
            if is_wrong.any():
                block.mark("proportions", _blamed(is_wrong, is_measured, body))
        if settings.canonical_bones:
            is_zero = ((measured < MIN_BONE) & body.is_human | (lengths == 0)) & is_rigid(body)
            if is_zero.any():
                block.mark("zero_bone", np.insert(is_zero, 0, False, axis=1))
    is_unsized = ~(faults.sizes > 0)
    faults.sizes[is_unsized] = np.nan
    usual = row_medians(faults.sizes[None])[0]
    faults.sizes[is_unsized] = (
        usual if usual > 0 else body.length / METRES_PER_UNIT.get(track.units, 1)
    )
    return faults, shares


def _no_faults(track: Track, rows: slice = slice(None)) -> Faults:
    shape = track.positions[rows].shape[:2]
    is_present = np.ones(shape, bool)
    is_present[:, track.facts.get("lacks", [])] = False
    return Faults(is_present, np.zeros(shape[0], np.uint8), np.empty(shape[0], np.float32))


def _mark_values(
    track: Track, rows: slice, settings: CleanSettings, least_confidence: float, faults: Faults
) -> Floats:
    """Mark the joints without a usable value, and return the lengths of the remaining bones."""
    planes = rotated_planes(track.positions[rows], track.up, "+y")
    faults.mark("nan", np.logical_not(np.isfinite(planes).all(axis=0)))
    if settings.drop_zero_frames and (is_zero := (planes == 0).all(axis=0)).any():
        # Trackers write zeros for what they miss. But many centre on the root, and a rig may well
        # have a joint at the origin.
        if track.body.is_human and not track.facts.get("animation"):
            is_zero[:, 0] &= is_zero[:, track.body.children[0]].sum(axis=1) > 1
        else:
            is_zero &= (is_zero | ~faults.is_present).all(axis=1, keepdims=True)
        faults.mark("zero", is_zero)
    if track.confidence is not None and least_confidence:
        faults.mark("confidence", ~(track.confidence[rows] >= np.float32(least_confidence)))
    np.copyto(planes, np.nan, where=~faults.is_present)
    return norms(bone_vectors(planes, track.body))


def _usual_bone_shares(track: Track, settings: CleanSettings, least_confidence: float) -> Floats:
    """This skeleton's bones in body lengths: tools differ in where they put a joint."""
    canonical = canonical_metres(track.body) / track.body.length
    rows = slice(None, None, len(track) // SAMPLE_FRAMES + 1)
    lengths = _mark_values(track, rows, settings, least_confidence, _no_faults(track, rows))
    shares = row_medians((lengths / body_sizes(lengths, canonical, track.body)[:, None]).T)
    shares = np.where(shares > 0, shares, canonical)
    # A track that is wrong throughout must not set its own standard.
    leeway = settings.max_bone_error or np.inf
    is_long = np.append(
        False, (shares > canonical + 2 * leeway) & (shares < JUNK_RATIO * canonical)
    )
    is_long &= is_long.take(track.body.mirror) & (np.array(track.body.sides) != 0)
    if is_long.any() and track.body.is_human:
        raise DataError(
            f"the bones to {', '.join(np.array(track.body.joints)[is_long])} are far too long for "
            "a human. Check --skeleton and source.joints, or give --body a table from `posetok "
            "body`; --set clean.max_bone_error=0 takes them as they are"
        )
    return shares.clip(canonical - leeway, canonical + leeway)


def _blamed(is_wrong: Flags, is_measured: Flags, body: Body) -> Flags:
    """A joint with two wrong bones is out of place. For a lone wrong bone, its outer end is."""
    inner, is_finger = np.insert(is_wrong, 0, False, axis=1), is_kind(body, "finger")
    counts = inner.astype(np.int16)
    for joint, parent in list(enumerate(body.parents))[1:]:
        # Another model often finds the fingers, so they alone prove nothing against a wrist.
        counts[:, parent] += inner[:, joint] & (inner[:, parent] | ~is_finger[joint])
    is_displaced = counts > 1
    blamed = is_displaced | (inner & ~is_displaced[:, body.parents])
    for joint in np.flatnonzero(is_finger & is_finger.take(body.parents)).tolist():
        blamed[:, joint] |= blamed[:, body.parents[joint]]
    wrong, measured = (each[:, ~is_finger[1:]].sum(axis=1) for each in (is_wrong, is_measured))
    return np.asarray(blamed | (3 * wrong > np.maximum(measured, 6))[:, None])


def _with_sound_spine(track: Track, timing: Timing, faults: Faults) -> tuple[Floats, int]:
    """A joint of the back that is mostly junk is put on the line, as for a file that lacks it."""
    body, positions, has = track.body, track.positions, faults.is_present
    carrying = body.line(body.heading[-1][0]) if body.heading else (0,)
    *_, chest = back = [joint for joint in carrying if not body.sides[joint]]
    if has[:, back].all():
        return positions, 0
    has_ends = has[:, 0] & has[:, chest]
    given, trusted = (
        each[has_ends].sum(axis=0) for each in (np.isfinite(positions[:, back, 0]), has[:, back])
    )
    is_sound = 2 * trusted > given
    if is_sound.all() or not has_ends.any():
        return positions, 0
    positions, heights = positions.copy(), np.cumsum([body.lengths[joint] for joint in back])
    sound = np.flatnonzero(is_sound)
    for at in np.flatnonzero(~is_sound):
        below, above = sound[sound < at][-1], sound[sound > at][0]
        share = np.float32((heights[at] - heights[below]) / (heights[above] - heights[below]))
        ends = positions[:, back[below]], positions[:, back[above]]
        positions[:, back[at]] = ends[0] * (1 - share) + ends[1] * share
    return positions, len(positions)


def _frozen_rows(track: Track, faults: Faults, block_frames: int) -> Flags:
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
    if repeats.any() and not repeats[1:].all():  # what never moved is a pose, and did not freeze
        runs = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        shortest = max(round(MIN_FROZEN_SECONDS * track.fps), MIN_FROZEN_FRAMES)
        for start, stop in runs[runs[:, 1] - runs[:, 0] >= shortest]:
            frozen[start:stop] = True
    return frozen


def _unswapped(track: Track, timing: Timing, faults: Faults) -> tuple[Floats, int]:
    """The positions with limbs that change sides for a while changed back, and for how long."""
    body, positions = track.body, track.positions
    lefts, rights, limbs = _pairs(body)
    crosses: dict[int, set[int]] = {}
    for start in range(1, len(track), BLOCK_FRAMES):
        first = max(start - 2, 0)
        block = positions[first : start + BLOCK_FRAMES + 1]
        apart = block.take(lefts, axis=1) - block.take(rights, axis=1)
        rows, pairs = _crossings(apart, faults.sizes[first : first + len(block)])
        for row, limb in zip((first + rows).tolist(), limbs[pairs].tolist(), strict=True):
            if start <= row < start + BLOCK_FRAMES:
                crosses.setdefault(limb, set()).add(row)

    is_swapped = np.zeros(len(track), bool)
    for limb, crossing_rows in crosses.items():
        joints = np.array(body.below(limb))
        twins, since = np.take(body.mirror, joints), None
        for row in sorted(crossing_rows):
            frames = np.inf if since is None else timing.clock[row] - timing.clock[since]
            if since is None or frames >= MAX_SWAP_SECONDS * timing.fps + 0.5:
                since = row
                continue
            edges = track.positions[[since - 1, since, row - 1, row]]
            a, b, c, d = edges[:, joints] - edges[:, twins]
            flips = np.nan_to_num(dot(a, b)) + np.nan_to_num(dot(c, d)) < 0
            both = np.append(joints[flips], twins[flips])
            positions = positions if is_swapped.any() else positions.copy()
            positions[since:row, both] = track.positions[since:row, np.take(body.mirror, both)]
            is_swapped[since:row], since = True, None
    return positions, int(is_swapped.sum())


@cache
def _pairs(body: Body) -> Rows:
    """The left joints, their twins, and for each the first joint of its limb."""
    lefts = [j for j, side in enumerate(body.sides) if side > 0 and body.kinds[j] != "finger"]
    limbs = [next(joint for joint in body.line(left) if body.sides[joint]) for left in lefts]
    return np.array([lefts, [body.mirror[left] for left in lefts], limbs], np.intp)


def _crossings(apart: Floats, sizes: Floats) -> tuple[Rows, Rows]:
    """The rows and pairs at which (n, pairs, 3) vectors from joints to their twins flip over."""
    rows, pairs = np.nonzero(dot(apart[1:], apart[:-1]) < 0)
    rows += 1
    if not len(rows):
        return rows, pairs
    earlier, old, new, later = (
        apart[np.clip(rows + offset, 0, len(apart) - 1), pairs] for offset in (-2, -1, 0, 1)
    )
    step, least = new - old, 2 * MIN_TWIN_DISTANCE * sizes[rows]
    square = dot(step, step)
    explained = np.fmax(dot(old - earlier, step), dot(later - new, step))
    is_crossing = (
        (square > least * least)
        & (dot(new + old, new + old) < MAX_SHARE_LEFT * MAX_SHARE_LEFT * square)
        & ~(explained > MAX_SHARE_EXPLAINED * square)
    )
    return rows[is_crossing], pairs[is_crossing]


def _mark_jumps(
    track: Track, timing: Timing, faults: Faults, settings: CleanSettings, block_frames: int
) -> Flags:
    """Take away spikes, and the first frame after every other jump. Returns the jumps left."""
    is_cut = _find_jumps(track, timing, faults, settings, block_frames, np.arange(len(track)))
    if not is_cut.any():
        return is_cut
    is_spike = _spikes(is_cut, faults.is_present, timing)
    if is_spike.any():
        # Without a spike, the motion around it may well be whole.
        faults.mark("jump", is_spike)
        reach = 2 * timing.reach + int(timing.fps / FPS) + 1
        near, around = (_rows_near(is_spike, each) for each in (reach, 3 * reach))
        again = _find_jumps(track, timing, faults, settings, block_frames, around)
        is_cut[near] = again[np.searchsorted(around, near)]
    faults.mark("jump", is_cut)
    return is_cut


def _rows_near(is_marked: Flags, reach: int) -> Rows:
    so_far = np.cumsum(np.pad(is_marked.any(axis=1), (reach + 1, reach)))
    return np.flatnonzero(so_far[2 * reach + 1 :] > so_far[: len(is_marked)])


def _spikes(is_cut: Flags, is_present: Flags, timing: Timing) -> Flags:
    """Each joint's short stretches that have a jump on one side, and no motion on the other."""
    longest = MAX_SPIKE_SECONDS * timing.fps
    near = _rows_near(is_cut, int(longest) + 2 * timing.reach)
    joints, at = np.nonzero(is_present[near].T)  # every joint's sightings, one joint after another
    rows, runs = near[at], np.cumsum(is_cut[near], axis=0)[at, joints]
    is_joined = timing.are_joined(rows[:-1], rows[1:]) & (np.diff(joints) == 0)
    jumps = is_joined & (np.diff(runs) > 0)
    breaks = np.flatnonzero(jumps | ~is_joined)
    first, last = np.append(0, breaks + 1), np.append(breaks, len(rows) - 1)
    at_jump = np.pad(jumps[breaks], 1)
    is_short = timing.clock[rows[last]] - timing.clock[rows[first]] < longest - 0.5
    is_spike = np.zeros_like(is_cut)
    is_spike[rows, joints] = np.repeat(is_short & (at_jump[:-1] | at_jump[1:]), last - first + 1)
    return is_spike


def _find_jumps(
    track: Track,
    timing: Timing,
    faults: Faults,
    settings: CleanSettings,
    block_frames: int,
    rows: Rows,
) -> Flags:
    """(rows, J) true where a joint jumps between a row and the one before."""

    def scan(rows: Rows, frames_a_row: int, reach: int) -> Flags:
        is_jump = np.zeros((len(rows), len(track.body.joints)), bool)
        margin = 3 * reach + 1
        for start in range(0, len(rows), block_frames):
            first = max(start - margin, 0)
            near = rows[first : start + block_frames + margin]
            planes = rotated_planes(track.positions[near], track.up, "+y")
            clock = Timing(timing.clock[near] / frames_a_row, timing.fps / frames_a_row, reach)
            found = _jumps(planes, clock, faults.rows(near), settings, track.body)
            is_jump[start : start + block_frames] = found[start - first :][:block_frames]
        return is_jump

    frames_a_row = int(timing.fps / FPS * RATE_SLACK)
    if frames_a_row < 2:
        return scan(rows, 1, timing.reach)
    # Fast captures are also judged at about 30 fps, where noise does not drown out velocity:
    # by the first row that has the most joints, of each group of rows.
    is_jump = scan(rows, 1, min(frames_a_row, timing.reach))
    groups = timing.clock[rows] // frames_a_row
    order = np.lexsort((-faults.is_present[rows].sum(axis=1, dtype=np.int16), groups))
    chosen = order[np.flatnonzero(np.diff(groups, prepend=-1))]
    coarse = scan(rows[chosen], frames_a_row, timing.reach // frames_a_row + 2)
    for step in np.flatnonzero(coarse[1:].any(axis=1)):
        within = is_jump[chosen[step] + 1 : chosen[step + 1] + 1]
        within |= coarse[step + 1] & ~within.any(axis=0)
    return is_jump


def _is_plainly_smooth(
    planes: Floats, timing: Timing, faults: Faults, settings: CleanSettings
) -> bool:
    """A quick test that most captures pass: no step differs from the next by the least limit."""
    if len(timing.clock) < 3 or (np.diff(timing.clock) != 1).any():
        return False
    is_whole, size = faults.is_present.all(axis=0), faults.sizes.min()
    steps = np.diff(planes[..., is_whole], axis=1)
    least = min(settings.max_jump, settings.max_joint_jump, MAX_LEAP)
    return bool(
        not faults.is_present[:, ~is_whole].any()
        and np.abs(np.diff(faults.sizes)).max() < settings.max_resize * size
        and norms(np.diff(steps, axis=1)).max(initial=0) < least * size
        and norms(steps).max(initial=0) < settings.max_speed / max(timing.fps, FPS) * size
    )


def _jumps(
    planes: Floats, timing: Timing, faults: Faults, settings: CleanSettings, body: Body
) -> Flags:
    if _is_plainly_smooth(planes, timing, faults, settings):
        return np.zeros(faults.is_present.shape, bool)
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
    forgiven = np.minimum(FORGIVEN_SHARE * ongoing, FORGIVEN_SPEED * span)
    most = (settings.max_joint_jump or np.inf) + LIMB_STRAY_SPEED * (span - 1 / FPS)

    def judged(surprise: Floats) -> Flags:
        excess = np.fmax(surprise - forgiven, 0)
        if not body.is_human:
            return np.repeat((excess[:, :1] > MAX_LEAP) & bool(settings.max_jump), len(most.T), 1)
        is_jump = (excess > most) | (distance > (settings.max_speed or np.inf) * span)
        is_resized = np.abs(end_size - start_size) > (settings.max_resize or np.inf) * size
        # One wild joint does not speak for the body, and nor do thirty fingers.
        counted = ~is_kind(body, "finger")
        joints = np.maximum(is_step[:, counted].sum(axis=1), MIN_JOINTS_IN_MEAN)
        total = sum(np.minimum(excess, most).T[counted])
        is_whole = (total > (settings.max_jump or np.inf) * joints) | is_resized.any(axis=1)
        return np.asarray(is_jump | is_whole[:, None])

    if not (is_jump := judged(surprise)).any():
        return is_jump
    # A fall ends at once, and a leap starts so: then the step is a part of one steady motion.
    for side, beyond, row in ((earlier, start[None], start), (later, end[None] + 1, end + 1)):
        last = len(start) - 1
        further = at_rows(beyond, np.minimum(row, last))[0]
        has_two = at_rows(has_step, row)[0] & at_rows(has_step, further)[0]
        stride, change = side * seconds, (side - at_rows(velocity, further)) * seconds
        share = np.clip(sum(move * stride) / sum(stride * stride), 0, 1)
        left = (norms(move - share * stride) + norms(change)) / size
        is_carried = has_two[:, :1] & (left[:, :1] < surprise[:, :1] / 2)
        surprise = np.where(has_two & is_carried, np.fmin(surprise, left), surprise)
    return judged(surprise)
