"""From a track as a tool saved it to clean frames, block by block."""

from collections.abc import Iterator
from math import ceil, floor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Axis
from posetok.body.rotations import continuous, is_finite, norm, normalized, slerp
from posetok.pose import geometry, screening
from posetok.pose.geometry import Flags, Floats, turned
from posetok.pose.screening import BLOCK_FRAMES, REASONS, Rows, Screened, at_rows
from posetok.pose.track import CleanSettings, Frames, Tally, Track

Ids = NDArray[np.int64]

SMOOTH_FRAMES = 5
TRUNK_METRES = 0.7  # no chest is further from its pelvis


def clean_track(
    track: Track, settings: CleanSettings, tally: Tally, block_frames: int = BLOCK_FRAMES
) -> Iterator[Frames]:
    """The track's clean frames, which do not depend on `block_frames`."""
    if len(track):
        screened = screening.screen(track, settings, block_frames)
        yield from clean_frames(screened, settings, tally, block_frames)


def clean_frames(
    screened: Screened, settings: CleanSettings, tally: Tally, block_frames: int = BLOCK_FRAMES
) -> Iterator[Frames]:
    track, ticks, metres = screened.track, screened.ticks, screened.metres
    body, timeline = track.body, range(ceil(ticks[0]), floor(ticks[-1]) + 1)
    up, rows_a_frame = settings.up or track.up, track.fps / FPS if settings.resample else 1
    usual = 1 if track.facts.get("smooth") else SMOOTH_FRAMES
    passes = (usual if settings.smooth_frames is None else settings.smooth_frames) // 2
    (scale, travels), reach = _travel(screened), screened.timing.reach
    facts = {**track.facts, "up": track.up, "units": track.units, "fps": float(track.fps)}
    facts |= {"metres": metres, "frames": timeline.stop}
    facts |= {"first_frame": timeline.start} if timeline.start else {}
    facts |= {"clean_up": up} if up != "+y" else {}
    if "origin" in facts:
        facts["origin"] = turned(np.multiply(facts["origin"], metres), track.up, up).tolist()
    if (scores := track.presence) is not None:
        scores = np.append(scores / np.float32(screening.full_score(scores)), np.float32("nan"))
    is_expected = np.isin(range(len(body.joints)), track.facts.get("lacks", []), invert=True)
    lacking = len(timeline) * is_expected.astype(np.int64)
    totals = {"read": len(track), "timeline": len(timeline), "filled": 0, "clean": 0}

    @np.errstate(all="ignore")
    def frames(ids: Ids, is_covered: Flags) -> Frames:
        first, last = max(ids[0] - passes, timeline[0]), min(ids[-1] + passes, timeline[-1])
        padded, ids = np.arange(first, last + 1), ids[is_covered]
        low, high = bracket(ticks, np.array([first - 1, last]))
        span = slice(max(low[0] - reach, 0), high[1] + reach + 1)
        rows = slice(ids[0] - first, ids[-1] - first + 1) if is_covered.all() else ids - first
        given, has = turned(track.positions[span], track.up, order="F"), screened.faults.is_present
        poses, is_filled = _resampled(screened, padded, span, given, has[span], _straight)
        totals["filled"] += int(is_filled[rows].sum())
        lacking[:] -= (~np.isnan(poses[rows, :, 0]) & is_expected).sum(axis=0)

        source, poses = poses[rows] * np.float32(metres), _smoothed(poses, passes)[rows]
        if (is_bridged := geometry.bridge(poses, body, screened.bones)).any():
            source[is_bridged] = poses[is_bridged] * metres
        channels = {"source": _finished(source, up)}
        if settings.travel is not False:
            root = _finished(poses[:, 0] * metres, up)
            channels["travel"] = root * (scale if travels else np.float32("nan"))
            channels["scale"] = np.full(len(ids), scale, np.float32)
        poses = (poses - poses[:, :1] if settings.center else poses) * metres
        poses = geometry.with_bones(poses, body) if settings.canonical_bones else poses
        poses = _finished(poses, up)

        if "rotations" in track.channels:
            turns = _rotations(screened, padded, span, passes)[rows]
            turns = geometry.turned_rotations(turns, track.up, up)
            if "hinge" in body.kinds and settings.canonical_bones:
                poses, turns, clipped = geometry.conformed(poses, turns, ~is_bridged, body)
                tally.counts["clipped.hinge_angles"] += clipped
            channels["rotations"] = np.where(np.isnan(poses[..., :1]), np.nan, turns)
        if is_bridged.any():
            channels["bridges"] = np.where(is_bridged[..., None], poses, np.nan)
            poses[is_bridged] = np.nan
        if scores is not None:
            nearest = np.floor(ids * rows_a_frame + 0.5).astype(np.intp)
            channels["presence"] = scores.take(nearest, mode="clip")
        for name in sorted(track.channels.keys() - {"confidence", *channels}):
            low, high = bracket(ticks, ids)
            nearest = np.where(ids - ticks[low] < ticks[high] - ids, low, high)
            channels[name] = track.channels[name][nearest]
        totals["clean"] += int((~np.isnan(poses[:, is_expected, 0])).all(axis=1).sum())
        return Frames(track.video_id, ids, poses, channels, facts)

    start, size = timeline.start, ceil(block_frames / max(rows_a_frame, 1))
    while start < timeline.stop:
        ids = np.arange(start, min(start + size, timeline.stop))
        low, high = bracket(ticks, ids)
        timing = screened.timing.rows(slice(low[0], high[-1] + 1))
        # A long stretch without rows gets no frames.
        if (is_covered := timing.are_joined(low - low[0], high - low[0])).any():
            yield frames(ids, is_covered)
        start = start + size if is_covered[-1] else ceil(ticks[high[-1]])

    dropped = np.bincount(screened.faults.reasons, minlength=len(REASONS)).tolist()
    for reason, count in zip(REASONS[1:], dropped[1:], strict=True):
        tally.lose(track.video_id, f"frames.dropped.{reason}", count)
    joints = zip(body.joints, lacking.tolist(), strict=True)
    tally.counts.update({f"joint_missing.{name}": count for name, count in joints if count})
    tally.counts.update({f"frames.mended.{why}": count for why, count in screened.mended.items()})
    tally.counts.update({f"frames.{name}": count for name, count in totals.items()})


@np.errstate(all="ignore")
def _travel(screened: Screened) -> tuple[np.float32, bool]:
    """By how much the root's path is scaled, and whether the track has one."""
    track, has, metres = screened.track, screened.faults.is_present, np.float32(screened.metres)
    counts = has.sum(axis=1, dtype=np.int16)
    fullest = np.flatnonzero(counts == counts.max())
    rows = fullest[:: len(fullest) // screening.SAMPLE_FRAMES + 1]
    sample = np.where(has[rows, :, None], track.positions[rows] * metres, np.nan)
    body, root = track.body, track.positions[has[:, 0], 0] * metres
    travels = geometry.moves(root, body)
    if not travels and len(root) < min(track.fps / 4, len(track)):
        # The root was hardly seen. The tool may have pinned it at the origin, or another joint.
        joints = np.flatnonzero(has.sum(axis=0) > len(root))
        paths = (track.positions[has[:, joint], joint] * metres for joint in joints)
        nearest = np.fmin.reduce(norm(sample[:, body.trunk_joints]), axis=1)
        is_far = "origin" in track.facts or bool((nearest > TRUNK_METRES * body.size).any())
        travels = is_far and all(geometry.moves(path, body) for path in paths)
    return geometry.travel_scale(sample, body), track.travels and travels


def bracket(ticks: NDArray[np.float64], frame_ids: Ids) -> tuple[Rows, Rows]:
    """The rows on either side of each frame; the same row twice for a frame that falls on it."""
    times = frame_ids.astype(np.float64)
    return np.searchsorted(ticks, times, "right") - 1, np.searchsorted(ticks, times, "left")


def _resampled(
    screened: Screened, frame_ids: Ids, span: slice, values: Floats, is_present: Flags, mix: Any
) -> tuple[Floats, Flags]:
    """Each joint's values at these frames, from the rows of the span, and which frames were filled.

    A value is a `mix` of the joint's sightings on either side, so a gap is only a wider step.
    """
    timing, ticks = screened.timing.rows(span), screened.ticks[span]
    low, high = bracket(ticks, frame_ids)
    before, after = screening.nearest_sightings(is_present)
    start, end = before.T.take(low, axis=1).T, after.T.take(high, axis=1).T
    is_known = timing.are_joined(start, end)
    start, end = start * is_known, end * is_known
    if (is_cut := screened.is_cut[span]).any():
        runs = np.cumsum(is_cut, axis=0, dtype=np.int32)
        # The frame after a jump is always missing, so that nothing is smoothed across it.
        previous = np.append(np.searchsorted(ticks, frame_ids[0] - 1.0), high[:-1])
        is_known &= (runs[low] <= runs[previous]) & (at_rows(runs, start) == at_rows(runs, end))
    result, is_filled = at_rows(values, start), np.zeros(len(frame_ids), bool)
    if (is_between := start != end).any():
        elapsed, width = frame_ids[:, None] - ticks[start], ticks[end] - ticks[start]
        shares = np.where(is_between, elapsed / width, 0).astype(np.float32)
        np.copyto(result, mix(result, at_rows(values, end), shares), where=is_between[..., None])
        is_gap = (end - start > 1) | (timing.clock[end] - timing.clock[start] >= 1.5)
        is_filled[:] = (is_gap & is_known).any(axis=1)
    np.copyto(result, np.nan, where=~is_known[..., None])
    return result, is_filled


def _straight(start: Floats, end: Floats, shares: Floats) -> Floats:
    return start + (end - start) * shares[..., None]


def _rotations(screened: Screened, frame_ids: Ids, span: slice, passes: int) -> Floats:
    """Filled, resampled and smoothed on the sphere. An unseen carrier keeps its own."""
    given = normalized(np.asfortranarray(screened.track.channels["rotations"][span]))
    has = geometry.with_carriers(screened.faults.is_present[span], screened.track.body)
    rotations, _ = _resampled(screened, frame_ids, span, given, has & is_finite(given), slerp)
    if passes:
        rotations = normalized(_smoothed(continuous(rotations), passes))
        rotations *= np.copysign(1, rotations[..., 3:])  # wherever the block began
    return rotations


def _smoothed(values: Floats, passes: int) -> Floats:
    """A binomial filter. It is symmetric, so it has no lag, and a run's end frames stay put."""
    for _ in range(passes):
        mean = ((values[:-2] + values[2:]) / 2 + values[1:-1]) / 2
        np.copyto(values[1:-1], mean, where=~np.isnan(mean))
    return values


def _finished(points: Floats, up: Axis) -> Floats:
    """About the output's up axis. A point is finite or all NaN, and has no -0.0."""
    result = turned(points, "+y", up) + 0
    if not np.isfinite(result).all():
        result[~is_finite(result)] = np.nan
    return result
