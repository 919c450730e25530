"""Decides which joints of which source frames can be trusted, and mends what has one answer."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, METRES_PER_UNIT, Body
from posetok.body.rotations import Array, dot, is_finite, median, norm
from posetok.errors import DataError
from posetok.pose.geometry import Flags, Floats, body_sizes, bone_lengths, turned
from posetok.pose.track import CleanSettings, Track

Rows = NDArray[np.intp]

BLOCK_FRAMES = 1024
SAMPLE_FRAMES = 512
# Why a source frame lost joints. A frame counts under the first that applies.
REASONS = ("kept", "nan", "zero", "confidence", "proportions", "zero_bone", "frozen", "jump")

# Timestamps are often saved to the millisecond.
ROUNDING_SECONDS = 0.00051
# Lets 5 frames at 29.97 fps count as 5 frames at 30.
RATE_SLACK = 1.005
# In body lengths. A shorter bone has no direction but that of rounding noise.
MIN_BONE = 1e-5
JUNK_RATIO = 6  # a bone that is longer still leads to a placeholder, such as -999
_PERCENT_ABOVE = 20  # some detectors' scores pass 1, but not by this much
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


class Timing(NamedTuple):
    clock: NDArray[np.float64]  # (T,) each row's time, in frames of the source
    fps: float
    reach: int  # the most source frames from one sighting of a joint to the next that get joined

    def rows(self, rows: slice) -> "Timing":
        return self._replace(clock=self.clock[rows])

    def are_joined(self, earlier: Rows, later: Rows) -> Flags:
        """Whether rows are within reach. -1 and T, which stand for no row, never are."""
        clock = np.append(self.clock, np.nan)
        return (clock[later] - clock[earlier] < self.reach + 0.5) & (later - earlier <= self.reach)


class Faults(NamedTuple):
    is_present: Flags  # (T, J)
    reasons: NDArray[np.uint8]  # (T,) index into REASONS
    sizes: Floats  # (T,) body length in the track's units

    def mark(self, reason: str, is_faulty: Array) -> None:
        """Take these joints away, and blame `reason` in frames that had lost none before."""
        if is_faulty.any():
            loses = (is_faulty & self.is_present).any(axis=1)
            self.reasons[loses & (self.reasons == 0)] = REASONS.index(reason)
            self.is_present[...] &= ~is_faulty


def nearest_sightings(is_present: Flags) -> tuple[Rows, Rows]:
    """For each row and joint, the last row at or before it that has the joint, and the next."""
    rows, is_present = np.arange(len(is_present))[:, None], np.asfortranarray(is_present)
    before = np.maximum.accumulate(np.where(is_present, rows, -1))
    after = np.minimum.accumulate(np.where(is_present, rows, len(rows))[::-1])[::-1]
    return before, after


def at_rows(values: Array, rows: Rows) -> Array:
    """From (T, J, ...) values, each joint's at its own (n, J) rows."""
    at = rows.T + np.arange(values.shape[1])[:, None] * len(values)
    return values.T.reshape(*values.shape[2:], -1).take(at, axis=-1).T


class Screened(NamedTuple):
    track: Track  # as mended
    timing: Timing
    ticks: NDArray[np.float64]  # (T,) each row's place on the 30 fps timeline
    faults: Faults
    is_cut: Flags  # (T, J) where a joint jumps from the row before; nothing is joined across that
    metres: float  # in one of the track's units
    bones: Floats  # (J,) this skeleton's usual lengths, in the track's units
    mended: dict[str, int]  # source frames, by their fault


@np.errstate(all="ignore")
def screen(track: Track, settings: CleanSettings, block_frames: int = BLOCK_FRAMES) -> Screened:
    """Screen a track of at least one frame."""
    body, (timing, ticks), mended = track.body, _timed(track, settings), {}
    faults, shares = _find_faults(track, settings, block_frames)
    may_slip = body.is_human and body.heading and not track.facts.get("rigged")
    for fault, mend, is_on in (
        ("swapped", _unswapped, settings.max_joint_jump),
        ("spine", _with_sound_spine, settings.max_bone_error),
    ):
        if may_slip and is_on and (outcome := mend(track, timing, faults))[1]:
            track, mended[fault] = replace(track, positions=outcome[0]), outcome[1]
            faults, shares = _find_faults(track, settings, block_frames)
    length = float(median(faults.sizes, lower=True))
    metres = METRES_PER_UNIT.get(track.units) or body.length / length
    if body.is_human and not track.facts.get("animation"):
        faults.mark("frozen", _frozen_rows(track, faults)[:, None])

    # Spikes go, and the first frame after every other jump.
    find_jumps = partial(_find_jumps, track, timing, faults, settings, block_frames)
    is_cut = find_jumps(np.arange(len(track)))
    if is_cut.any() and (is_spike := _spikes(is_cut, faults.is_present, timing)).any():
        # Without a spike, the motion around it may well be whole.
        faults.mark("jump", is_spike)
        reach = 2 * timing.reach + int(timing.fps / FPS) + 1
        near, around = _rows_near(is_spike, reach), _rows_near(is_spike, 3 * reach)
        is_cut[near] = find_jumps(around)[np.searchsorted(around, near)]
    faults.mark("jump", is_cut)
    return Screened(track, timing, ticks, faults, is_cut, metres, shares * length, mended)


def _timed(track: Track, settings: CleanSettings) -> tuple[Timing, NDArray[np.float64]]:
    """Also where each row falls on the 30 fps timeline."""
    clock = np.arange(len(track), dtype=float) if track.times is None else track.times * track.fps
    whole = np.rint(clock)
    if np.abs(clock - whole).max() <= ROUNDING_SECONDS * track.fps and np.diff(whole).all():
        clock = whole
    if settings.resample:
        ticks = clock * (FPS / track.fps)
        ticks = np.where(np.abs(ticks - np.rint(ticks)) < 1e-6, np.rint(ticks), ticks)
    else:
        ticks = np.cumsum(np.append(whole[0], np.maximum(np.rint(np.diff(clock)), 1)))
    reach = int(settings.max_gap_frames * track.fps / FPS * RATE_SLACK) + 1
    return Timing(clock, track.fps, reach), ticks


def full_score(scores: NDArray[np.float32] | None) -> int:
    """100 if a tool's scores are percentages, and otherwise 1."""
    is_percent = scores is not None and ((scores > _PERCENT_ABOVE) & (scores <= 100)).any()
    return 100 if is_percent else 1


def as_share(limit: float) -> float:
    """A limit on scores, which may be given in percent too."""
    return limit / 100 if limit >= _PERCENT_ABOVE else limit


def _find_faults(track: Track, settings: CleanSettings, block_frames: int) -> tuple[Faults, Floats]:
    """Those that show within one frame, and this skeleton's bones in body lengths."""
    body, blocks = track.body, []
    least = as_share(settings.min_confidence) * full_score(track.confidence)
    _, sample = _usable(track, slice(None, None, len(track) // SAMPLE_FRAMES + 1), settings, least)
    shares = _usual_shares(sample, body, settings.max_bone_error or np.inf)
    leeway = settings.max_bone_error * np.where(body.is_finger, FINGER_LEEWAY, 1)
    for start in range(0, len(track), block_frames):
        block, lengths = _usable(track, slice(start, start + block_frames), settings, least)
        # Each frame has its own size, because a lifter's scale follows the camera's zoom.
        block.sizes[:] = body_sizes(lengths, shares, body)
        measured, is_measured = lengths / block.sizes[:, None], ~np.isnan(lengths) & body.is_rigid
        is_wrong = ~(np.abs(measured - shares) <= leeway) & is_measured
        if settings.max_bone_error and body.is_human and is_wrong.any():
            block.mark("proportions", _blamed(is_wrong, is_measured, body))
        if settings.canonical_bones:
            is_short = (measured < MIN_BONE) & body.is_human | (lengths == 0)
            block.mark("zero_bone", is_short & is_measured)
        blocks.append(block)
    faults = Faults(*map(np.concatenate, zip(*blocks, strict=True)))
    usual = median(faults.sizes[is_sized := faults.sizes > 0], lower=True)
    standard = body.length / METRES_PER_UNIT.get(track.units, 1)
    faults.sizes[~is_sized] = usual if usual > 0 else standard
    return faults, shares


def _usable(
    track: Track, rows: slice, settings: CleanSettings, least_confidence: float
) -> tuple[Faults, Floats]:
    """Which joints have a usable value in these rows, and the lengths of the bones between them."""
    poses = turned(track.positions[rows], track.up, order="F")
    count, is_present = len(poses), np.ones(poses.shape[:2], bool, "F")
    is_present[:, track.facts.get("lacks", [])] = False
    faults = Faults(is_present, np.zeros(count, np.uint8), np.empty(count, np.float32))
    faults.mark("nan", ~is_finite(poses))
    if settings.drop_zero_frames and (is_zero := (poses == 0).all(axis=2)).any():
        # Trackers write zeros for what they miss. But many centre on the root, and a rig may well
        # have a joint at the origin.
        if track.body.is_human and not track.facts.get("animation"):
            is_zero[:, 0] &= is_zero[:, track.body.children[0]].sum(axis=1) > 1
        else:
            is_zero &= (is_zero | ~is_present).all(axis=1, keepdims=True)
        faults.mark("zero", is_zero)
    if track.confidence is not None and least_confidence:
        faults.mark("confidence", ~(track.confidence[rows] >= np.float32(least_confidence)))
    np.copyto(poses, np.nan, where=~is_present[..., None])
    return faults, bone_lengths(poses, track.body)


def _usual_shares(lengths: Floats, body: Body, leeway: float) -> Floats:
    """This skeleton's bones in body lengths: tools differ in where they put a joint."""
    canonical = np.array(body.lengths, np.float32) / body.length
    shares = median(lengths / body_sizes(lengths, canonical, body)[:, None], lower=True)
    shares = np.where(shares > 0, shares, canonical)
    # A track that is wrong throughout must not set its own standard.
    is_long = (shares > canonical + 2 * leeway) & (shares < JUNK_RATIO * canonical)
    is_long &= is_long.take(body.mirror) & np.not_equal(body.sides, 0)
    if is_long.any() and body.is_human:
        raise DataError(
            f"the bones to {', '.join(np.array(body.joints)[is_long])} are far too long for a "
            "human. Check --skeleton and source.joints, or make its body's table with `posetok "
            "body`; --set clean.max_bone_error=0 takes them as they are"
        )
    return shares.clip(canonical - leeway, canonical + leeway)


def _blamed(is_wrong: Flags, is_measured: Flags, body: Body) -> Flags:
    """A joint with two wrong bones is out of place. For a lone wrong bone, its outer end is."""
    counts, is_finger = is_wrong.astype(np.int16), body.is_finger
    for joint, parent in list(enumerate(body.parents))[1:]:
        # Another model often finds the fingers, so they alone prove nothing against a wrist.
        counts[:, parent] += is_wrong[:, joint] & (is_wrong[:, parent] | ~is_finger[joint])
    blamed = (counts > 1) | (is_wrong & (counts[:, body.parents] <= 1))
    for joint in np.flatnonzero(is_finger & is_finger.take(body.parents)).tolist():
        blamed[:, joint] |= blamed[:, body.parents[joint]]
    wrong, measured = (each[:, ~is_finger].sum(axis=1) for each in (is_wrong, is_measured))
    return np.asarray(blamed | (3 * wrong > np.maximum(measured, 6))[:, None])


def _with_sound_spine(track: Track, timing: Timing, faults: Faults) -> tuple[Floats, int]:
    """A joint of the back that is mostly junk is put on the line, as for a file that lacks it."""
    body, positions = track.body, track.positions
    back = [joint for joint in body.line(body.heading[-1][0]) if not body.sides[joint]]
    has = faults.is_present[:, back]
    has_ends = has[:, :1] & has[:, -1:]
    given = (np.isfinite(positions[:, back, 0]) & has_ends).sum(axis=0)
    is_sound = 2 * (has & has_ends).sum(axis=0) > given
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


def _frozen_rows(track: Track, faults: Faults) -> Flags:
    """(T,) true for the repeats of a pose, but not for its first showing."""
    rows = 1 + np.flatnonzero(faults.is_present[1:].any(axis=1))
    for values in reversed(track.positions.reshape(len(track), -1).T):  # one rules out most rows
        if len(rows):
            old, new = values[rows - 1], values[rows]
            rows = rows[(old == new) | (np.isnan(old) & np.isnan(new))]
    frozen = np.zeros(len(track), bool)
    if len(rows) < len(track) - 1:  # what never moved is a pose, and did not freeze
        for run in np.split(rows, 1 + np.flatnonzero(np.diff(rows) > 1)):
            frozen[run] = len(run) >= max(round(MIN_FROZEN_SECONDS * track.fps), MIN_FROZEN_FRAMES)
    return frozen


def _unswapped(track: Track, timing: Timing, faults: Faults) -> tuple[Floats, int]:
    """The positions with limbs that change sides for a while changed back, and for how long."""
    body, given, positions = track.body, track.positions, track.positions
    is_swapped, mirror = np.zeros(len(track), bool), np.array(body.mirror)
    for limb in (j for j, up in enumerate(body.parents) if body.sides[j] > 0 == body.sides[up]):
        joints, since = np.array(body.below(limb)), None
        telling = joints[~body.is_finger[joints]]
        found = (_crossings(given[:, j] - given[:, mirror[j]], faults.sizes) for j in telling)
        for row in sorted(set().union(*found)):
            frames = np.inf if since is None else timing.clock[row] - timing.clock[since]
            if since is None or frames >= MAX_SWAP_SECONDS * timing.fps + 0.5:
                since = row
                continue
            edges = given[[since - 1, since, row - 1, row]]
            a, b, c, d = edges[:, joints] - edges[:, mirror[joints]]
            flipped = joints[np.nan_to_num(dot(a, b)) + np.nan_to_num(dot(c, d)) < 0]
            both = np.append(flipped, mirror[flipped])
            positions = positions.copy() if positions is given else positions
            positions[since:row, both] = given[since:row, mirror[both]]
            is_swapped[since:row], since = True, None
    return positions, int(is_swapped.sum())


def _crossings(apart: Floats, sizes: Floats) -> Rows:
    """The rows at which the (T, 3) vector from a joint to its twin flips over."""
    rows = 1 + np.flatnonzero(dot(apart[1:], apart[:-1]) < 0)
    if not len(rows):
        return rows
    earlier, old, new, later = apart.take(rows + np.arange(-2, 2)[:, None], axis=0, mode="clip")
    step, least = new - old, 2 * MIN_TWIN_DISTANCE * sizes[rows]
    square = dot(step, step)
    explained = np.fmax(dot(old - earlier, step), dot(later - new, step))
    is_undone = dot(new + old, new + old) < MAX_SHARE_LEFT * MAX_SHARE_LEFT * square
    return rows[(square > least * least) & is_undone & ~(explained > MAX_SHARE_EXPLAINED * square)]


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
    track: Track, timing: Timing, faults: Faults, settings: CleanSettings, block: int, rows: Rows
) -> Flags:
    """(rows, J) true where a joint jumps between a row and the one before."""

    def scan(rows: Rows, frames_a_row: int, reach: int) -> Flags:
        is_jump, margin = np.zeros((len(rows), len(track.body.joints)), bool, "F"), 3 * reach + 1
        for start in range(0, len(rows), block):
            first = max(start - margin, 0)
            near = rows[first : start + block + margin]
            poses = turned(track.positions[near], track.up, order="F")
            clock = Timing(timing.clock[near] / frames_a_row, timing.fps / frames_a_row, reach)
            own = Faults._make(each[near] for each in faults)
            found = _jumps(poses, clock, own, settings, track.body)
            is_jump[start : start + block] = found[start - first :][:block]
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


def _jumps(
    poses: Floats, timing: Timing, faults: Faults, limits: CleanSettings, body: Body
) -> Flags:
    # Step t of a joint leads from its last sighting before row t to its first one from t on.
    before, end = nearest_sightings(faults.is_present)
    start = np.roll(before, 1, axis=0)
    start[0] = -1
    is_step = timing.are_joined(start, end)
    start, end = start * is_step, end * is_step

    seconds = ((timing.clock[end] - timing.clock[start]) / timing.fps).astype(np.float32)
    start_size, end_size = faults.sizes[start], faults.sizes[end]
    size = np.where(is_step, (start_size + end_size) / 2, np.nan)
    move, time = at_rows(poses, end) - at_rows(poses, start), seconds[..., None]
    velocity = np.zeros((len(start) + 1, *move.shape[1:]), np.float32, "F")
    np.divide(move, time, out=velocity[:-1], where=is_step[..., None])
    # At either end of a run, the one neighbouring step stands in for both.
    has_step = np.append(is_step, np.zeros_like(is_step[:1]), axis=0)
    earlier = at_rows(velocity, np.where(at_rows(has_step, start), start, end + 1))
    later = at_rows(velocity, np.where(at_rows(has_step, end + 1), end + 1, start))

    # Under 1/30 s, limits stop shrinking with the step: noise does not.
    span = np.maximum(seconds, np.float32(1 / FPS))
    distance = norm(move) / size
    surprise = np.minimum(distance, norm(move - (earlier + later) * (time / 2)) / size)
    ongoing = np.minimum(norm(earlier), norm(later)) * seconds / size
    forgiven = np.minimum(FORGIVEN_SHARE * ongoing, FORGIVEN_SPEED * span)
    most = (limits.max_joint_jump or np.inf) + LIMB_STRAY_SPEED * (span - 1 / FPS)

    def judged(surprise: Floats) -> Flags:
        excess = np.fmax(surprise - forgiven, 0)
        if not body.is_human:
            return np.repeat((excess[:, :1] > MAX_LEAP) & bool(limits.max_jump), len(most.T), 1)
        is_jump = (excess > most) | (distance > (limits.max_speed or np.inf) * span)
        is_resized = np.abs(end_size - start_size) > (limits.max_resize or np.inf) * size
        # One wild joint does not speak for the body, and nor do thirty fingers.
        joints = np.maximum(is_step[:, ~body.is_finger].sum(axis=1), MIN_JOINTS_IN_MEAN)
        total = sum(np.minimum(excess, most).T[~body.is_finger])
        is_whole = (total > (limits.max_jump or np.inf) * joints) | is_resized.any(axis=1)
        return np.asarray(is_jump | is_whole[:, None])

    if not (is_jump := judged(surprise)).any():
        return is_jump
    # A fall ends at once, and a leap starts so: then the step is a part of one steady motion.
    for side, beyond in ((earlier, start), (later, end + 1)):
        further = at_rows(beyond, np.minimum(beyond, len(start) - 1))
        has_two = at_rows(has_step, beyond) & at_rows(has_step, further)
        stride, change = side * time, (side - at_rows(velocity, further)) * time
        share = np.clip(dot(move, stride) / dot(stride, stride), 0, 1)
        left = (norm(move - share[..., None] * stride) + norm(change)) / size
        is_carried = has_two[:, :1] & (left[:, :1] < surprise[:, :1] / 2)
        surprise = np.where(has_two & is_carried, np.fmin(surprise, left), surprise)
    return judged(surprise)
