"""From a track as a tool saved it to clean frames, block by block."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, floor

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.pose.geometry import (
    Floats,
    at_rows,
    bone_vectors,
    norms,
    rotated_planes,
    row_medians,
    with_canonical_bones,
)
from posetok.pose.screening import BLOCK_FRAMES, REASONS, Screened, nearest_sightings, screen
from posetok.pose.settings import CleanSettings
from posetok.pose.track import METRES_PER_UNIT, Axis, Frames, Tally, Track

# Part of the recipe: raise it whenever the output changes.
CLEAN_VERSION = 1

_PERCENT_ABOVE = 20  # some detectors' scores pass 1, but not by this much


def clean_track(
    track: Track,
    settings: CleanSettings,
    tally: Tally,
    block_frames: int = BLOCK_FRAMES,
    with_source: bool = False,
) -> Iterator[Frames]:
    """The track's clean frames, which do not depend on `block_frames`.

    They have the `source` channel if it is asked for, and always beside the travel.
    """
    if len(track.positions):
        yield from clean_frames(
            screen(track, settings, block_frames), settings, tally, block_frames, with_source
        )


def clean_frames(
    screened: Screened,
    settings: CleanSettings,
    tally: Tally,
    block_frames: int = BLOCK_FRAMES,
    with_source: bool = False,
) -> Iterator[Frames]:
    track = screened.track
    if track.confidence is not None and 0 < settings.min_confidence <= 1:
        highest = np.fmax.reduce(track.confidence, axis=None)
        if highest > _PERCENT_ABOVE:
            tally.warnings.append(
                f"confidence reaches {highest:g}, so clean.min_confidence of "
                f"{settings.min_confidence:g} drops little. If it is a percentage, raise that"
            )
    timeline = range(ceil(screened.ticks[0]), floor(screened.ticks[-1]) + 1)
    source_fps = track.fps if settings.resample else FPS
    margin = settings.smooth_frames // 2
    metres = METRES_PER_UNIT.get(track.units) or track.body.length / screened.body_length
    up = settings.up or track.up
    travel = travel_of(track, screened.faults.is_present, metres) if settings.travel else None
    if travel and not travel.is_real:
        tally.counts["videos.without_travel"] += 1
    facts = {**track.facts, "up": track.up, "units": track.units, "fps": float(track.fps)}
    facts["frames"] = timeline.stop
    sightings = np.zeros(len(track.body.joints), np.int64)
    whole = filled = unscored = 0
    for ids, is_covered in _blocks(
        screened, timeline, ceil(block_frames / max(source_fps / FPS, 1))
    ):
        padded = np.arange(
            max(ids[0] - margin, timeline[0]), min(ids[-1] + margin, timeline[-1]) + 1
        )
        ids = ids[is_covered]
        rows = ids - padded[0]
        channels = {}
        with np.errstate(all="ignore"):
            planes, is_filled = resample(screened, padded)
            # Counted now, before one missing joint takes those that hang from it along.
            sightings += (~np.isnan(planes[0, rows])).sum(axis=0)
            if with_source or travel:
                channels["source"] = _stacked(planes.take(rows, axis=1) * metres, up)[0]
            planes = _smoothed(planes, margin).take(rows, axis=1)
            if travel:
                channels |= travel.channels(_stacked(planes[..., :1] * metres, up)[0][:, 0])
            poses, is_whole = _stacked(_normalized(planes, track.body, metres, settings), up)
        whole += int(is_whole.sum())
        filled += int(is_filled[rows].sum())
        if track.presence is not None:
            channels["presence"] = presence = _scores_at(track.presence, ids * (source_fps / FPS))
            unscored += int(np.isnan(presence).sum())
        yield Frames(track.video_id, ids, poses, channels, facts)

    dropped = np.bincount(screened.faults.reasons, minlength=len(REASONS)).tolist()
    lacking = (len(timeline) - sightings).tolist()
    for reason, count in zip(REASONS[1:], dropped[1:], strict=True):
        if count:
            tally.lose(track.video_id, f"frames.dropped.{reason}", count)
    joints = zip(track.body.joints, lacking, strict=True)
    tally.counts.update({f"joint_missing.{name}": count for name, count in joints if count})
    for slip in screened.slips:
        tally.counts[f"frames.{slip.reason}"] += int(slip.rows.sum())
        tally.warnings.append(slip.warning(screened.timing))
    totals = {"read": sum(dropped), "timeline": len(timeline), "filled": filled, "clean": whole}
    tally.counts.update({f"frames.{name}": count for name, count in totals.items()})
    if unscored > 1:
        tally.warnings.append(
            f"{unscored:,} of {len(timeline):,} frames have no presence score and count as absent; "
            "the presence file needs one for every frame of the video"
        )


def _blocks(
    screened: Screened, timeline: range, size: int
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.bool_]]]:
    """Consecutive frame ids, and which of them are not in a long stretch without rows."""
    start = timeline.start
    while start < timeline.stop:
        ids = np.arange(start, min(start + size, timeline.stop))
        low, high = bracket(screened.ticks, ids)
        rows = slice(low[0], high[-1] + 1)
        is_covered = screened.timing.rows(rows).are_joined(low - low[0], high - low[0])
        if is_covered.any():
            yield ids, is_covered
        start = start + size if is_covered[-1] else ceil(screened.ticks[high[-1]])


def _smoothed(planes: Floats, passes: int) -> Floats:
    """A binomial filter. It is symmetric, so it has no lag, and a run's end frames stay put."""
    for _ in range(passes):
        middle = planes[:, 1:-1]
        mean = ((planes[:, :-2] + planes[:, 2:]) / 2 + middle) / 2
        np.copyto(middle, mean, where=~np.isnan(mean))
    return planes


def _normalized(planes: Floats, body: Body, metres: float, settings: CleanSettings) -> Floats:
    if settings.center:
        planes = planes - planes[..., :1]
    planes *= metres
    return with_canonical_bones(planes, body) if settings.canonical_bones else planes


def _stacked(planes: Floats, up: Axis) -> tuple[Floats, NDArray[np.bool_]]:
    """(n, J, 3) poses about the output's up axis, and which of them are whole."""
    is_missing = np.logical_not(np.isfinite(planes).all(axis=0))
    planes = rotated_planes(planes.transpose(1, 2, 0), "+y", up)
    planes += 0  # turns -0.0 into 0.0
    np.copyto(planes, np.nan, where=is_missing)
    return np.stack(tuple(planes), axis=2), np.logical_not(is_missing.any(axis=1))


def _scores_at(scores: Floats, source_frames: NDArray[np.floating]) -> Floats:
    nearest = np.floor(source_frames + 0.5).astype(np.intp)
    found = np.full(len(nearest), np.nan, np.float32)
    is_scored = nearest < len(scores)
    found[is_scored] = scores[nearest[is_scored]]
    return found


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


_SAMPLE_FRAMES = 512
# A pelvis that was fixed, and then saved with few digits or averaged from two hips, moves less.
STILL_METRES = 0.001


@dataclass(frozen=True)
class Travel:
    scale: np.float32
    is_real: bool

    def channels(self, pelvis: Floats) -> dict[str, Floats]:
        """`pelvis` is (..., 3), in the person's own metres."""
        path = pelvis * (self.scale if self.is_real else np.float32("nan"))
        return {"travel": path, "scale": np.full(pelvis.shape[:-1], self.scale, np.float32)}


def travel_of(track: Track, is_present: NDArray[np.bool_], metres: float) -> Travel:
    """`metres` is the size of the track's unit."""
    whole = np.flatnonzero(is_present.all(axis=1))
    sample = track.positions[whole[:: len(whole) // _SAMPLE_FRAMES + 1]] * np.float32(metres)
    pelvis = track.positions[is_present[:, 0], 0] * np.float32(metres)
    return Travel(travel_scale(sample, track.body), track.travels and moves(pelvis))


def travel_scale(poses: Floats, body: Body) -> np.float32:
    """The canonical leg's length over this person's, from (n, J, 3) poses in metres."""
    if not len(poses):
        return np.float32(1)
    lengths = norms(bone_vectors(poses.transpose(2, 0, 1), body))
    a, b, c, d = row_medians(lengths.T[np.subtract(body.leg_joints, 1)])
    legs = a + b + c + d
    return np.float32(2 * body.leg_length) / legs if legs > 0 else np.float32(1)


def moves(pelvis: Floats) -> bool:
    return bool(len(pelvis)) and bool(np.ptp(pelvis, axis=0).max() > STILL_METRES)
