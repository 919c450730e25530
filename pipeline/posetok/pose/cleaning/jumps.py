"""Jumps: moves that the motion before and after does not explain, such as a switch of person."""

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.pose.cleaning.faults import Faults
from posetok.pose.cleaning.timing import RATE_SLACK, Timing, nearest_sightings
from posetok.pose.geometry import Floats, at_rows, norms, rotated_planes
from posetok.pose.settings import CleanSettings
from posetok.pose.track import Track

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
