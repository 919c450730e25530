"""From a track as a tool saved it to clean frames, block by block."""

from collections.abc import Iterator
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.body.rotations import dot, norm, normalized, slerp
from posetok.pose.geometry import (
    Flags,
    Floats,
    at_rows,
    is_kind,
    moves,
    rotated_planes,
    travel_scale,
    turned,
    turned_rotations,
    with_canonical_bones,
)
from posetok.pose.screening import (
    BLOCK_FRAMES,
    REASONS,
    SAMPLE_FRAMES,
    Rows,
    Screened,
    nearest_sightings,
    screen,
)
from posetok.pose.settings import SMOOTH_FRAMES, CleanSettings, full_score
from posetok.pose.skeleton import bridge, conformed, trunk_joints, with_carriers
from posetok.pose.track import Axis, Facts, Frames, Tally, Track

Ids = NDArray[np.int64]

TRUNK_METRES = 0.7  # no chest is further from its pelvis


def clean_track(
    track: Track, settings: CleanSettings, tally: Tally, block_frames: int = BLOCK_FRAMES
) -> Iterator[Frames]:
    """The track's clean frames, which do not depend on `block_frames`."""
    if len(track):
        screened = screen(track, settings, block_frames)
        yield from clean_frames(screened, settings, tally, block_frames)


def clean_frames(
    screened: Screened, settings: CleanSettings, tally: Tally, block_frames: int = BLOCK_FRAMES
) -> Iterator[Frames]:
    cleaner = _Cleaner(screened, settings, tally)
    size = ceil(block_frames / max(cleaner.source_fps / FPS, 1))
    for ids, is_covered in _blocks(screened, cleaner.timeline, size):
        yield cleaner.frames(ids, is_covered)
    cleaner.count()


class _Cleaner:
    """Makes the frames of one screened track."""

    def __init__(self, screened: Screened, settings: CleanSettings, tally: Tally) -> None:
        self.screened, self.settings, self.tally = screened, settings, tally
        self.track = track = screened.track
        self.timeline = range(ceil(screened.ticks[0]), floor(screened.ticks[-1]) + 1)
        self.source_fps = track.fps if settings.resample else FPS
        self.up = settings.up or track.up
        usual = 1 if track.facts.get("smooth") else SMOOTH_FRAMES
        self.passes = (usual if settings.smooth_frames is None else settings.smooth_frames) // 2
        self.scale, self.travels = _travel(screened)
        self.facts = self._facts()
        self.full_presence = np.float32(full_score(track.presence))
        self.is_expected = np.ones(len(track.body.joints), bool)
        self.is_expected[track.facts.get("lacks", [])] = False
        self.sightings = np.zeros(len(track.body.joints), np.int64)
        self.totals = {"read": len(track), "timeline": len(self.timeline), "filled": 0, "clean": 0}

    def _facts(self) -> Facts:
        track, metres = self.track, self.screened.metres
        facts = {**track.facts, "up": track.up, "units": track.units, "fps": float(track.fps)}
        facts |= {"metres": metres, "frames": self.timeline.stop}
        if self.timeline.start:
            facts["first_frame"] = self.timeline.start
        if self.up != "+y":
            facts["clean_up"] = self.up
        if "origin" in facts:
            facts["origin"] = turned(
                np.multiply(facts["origin"], metres), track.up, self.up
            ).tolist()
        return facts

    @np.errstate(all="ignore")
    def frames(self, ids: Ids, is_covered: Flags) -> Frames:
        track, body, metres = self.track, self.track.body, self.screened.metres
        padded = np.arange(
            max(ids[0] - self.passes, self.timeline[0]),
            min(ids[-1] + self.passes, self.timeline[-1]) + 1,
        )
        ids = ids[is_covered]
        rows = ids - padded[0]
        span = _span(self.screened, padded)
        is_present = self.screened.faults.is_present[span]
        sightings = _sightings(self.screened, padded, span, is_present)
        planes = sightings.interpolated(rotated_planes(track.positions[span], track.up, "+y"))
        self.totals["filled"] += int(sightings.is_filled[rows].sum())
        self.sightings += sightings.is_known[rows].sum(axis=0)

        source = planes.take(rows, axis=1) * metres
        planes = _smoothed(planes, self.passes).take(rows, axis=1)
        is_bridged = bridge(planes, body, self.screened.bones / np.float32(metres))
        if is_bridged.any():
            np.copyto(source, planes * metres, where=is_bridged)
        channels = {"source": _stacked(source, self.up)}
        if self.settings.travel is not False:
            root = _stacked(planes[..., :1] * metres, self.up)[:, 0]
            channels["travel"] = root * (self.scale if self.travels else np.float32("nan"))
            channels["scale"] = np.full(len(ids), self.scale, np.float32)
        poses = _stacked(self._normalized(planes), self.up)

        if "rotations" in track.channels:
            rotations = self._rotations(padded, span, is_present)[rows]
            if is_kind(body, "hinge").any() and self.settings.canonical_bones:
                poses, rotations, clipped = conformed(poses, rotations, ~is_bridged, body)
                self.tally.counts["clipped.hinge_angles"] += clipped
            channels["rotations"] = np.where(np.isnan(poses[..., :1]), np.nan, rotations)
        if is_bridged.any():
            channels["bridges"] = np.where(is_bridged[..., None], poses, np.nan)
            poses[is_bridged] = np.nan
        if track.presence is not None:
            scores = _scores_at(track.presence, ids * (self.source_fps / FPS))
            channels["presence"] = scores / self.full_presence
        for name in sorted(track.channels.keys() - {"confidence", "rotations"}):
            channels.setdefault(name, track.channels[name][_nearest_rows(self.screened, ids)])
        self.totals["clean"] += int((~np.isnan(poses[:, self.is_expected, 0])).all(axis=1).sum())
        return Frames(track.video_id, ids, poses, channels, self.facts)

    def _normalized(self, planes: Floats) -> Floats:
        planes = (
            planes - planes[..., :1] if self.settings.center else planes
        ) * self.screened.metres
        if self.settings.canonical_bones:
            return with_canonical_bones(planes, self.track.body)
        return planes

    def _rotations(self, frame_ids: Ids, span: slice, is_present: Flags) -> Floats:
        """Filled, resampled and smoothed on the sphere. An unseen carrier keeps its own."""
        given = normalized(self.track.channels["rotations"][span])
        has = with_carriers(is_present, self.track.body) & np.isfinite(given).all(axis=2)
        start, end, weights, is_known, _ = _sightings(self.screened, frame_ids, span, has)
        joints = np.broadcast_to(np.arange(has.shape[1]), start.shape)
        rotations, between = given[start, joints], start != end
        ends = given[end[between], joints[between]]
        rotations[between] = slerp(rotations[between], ends, weights[between])
        rotations[~is_known] = np.nan
        for _ in range(self.passes):
            middle = rotations[1:-1]
            earlier, later = (
                each * np.where(dot(each, middle) < 0, -1, 1).astype(np.float32)[..., None]
                for each in (rotations[:-2], rotations[2:])
            )
            mean = normalized(normalized(earlier + middle) + normalized(middle + later))
            np.copyto(middle, mean, where=~np.isnan(mean))
        return turned_rotations(rotations, self.track.up, self.up).astype(np.float32)

    def count(self) -> None:
        track, counts = self.track, self.tally.counts
        dropped = np.bincount(self.screened.faults.reasons, minlength=len(REASONS)).tolist()
        for reason, count in zip(REASONS[1:], dropped[1:], strict=True):
            self.tally.lose(track.video_id, f"frames.dropped.{reason}", count)
        lacking = (len(self.timeline) - self.sightings) * self.is_expected
        joints = zip(track.body.joints, lacking.tolist(), strict=True)
        counts.update({f"joint_missing.{name}": count for name, count in joints if count})
        counts.update({f"frames.mended.{why}": n for why, n in self.screened.mended.items() if n})
        counts.update({f"frames.{name}": count for name, count in self.totals.items()})


@np.errstate(all="ignore")
def _travel(screened: Screened) -> tuple[np.float32, bool]:
    """By how much the root's path is scaled, and whether the track has one."""
    track, has, metres = screened.track, screened.faults.is_present, np.float32(screened.metres)
    counts = has.sum(axis=1, dtype=np.int16)
    fullest = np.flatnonzero(counts == counts.max())
    rows = fullest[:: len(fullest) // SAMPLE_FRAMES + 1]
    sample = np.where(has[rows, :, None], track.positions[rows] * metres, np.nan)
    scale = travel_scale(sample, track.body)
    body, root = track.body, track.positions[has[:, 0], 0] * metres
    if len(root) >= min(track.fps / 4, len(track)) or moves(root, body):
        return scale, track.travels and moves(root, body)
    # The root was hardly seen. The tool may have pinned another joint, or the root at the origin.
    joints = np.flatnonzero(has.sum(axis=0) > len(root))
    paths = (track.positions[has[:, joint], joint] * metres for joint in joints)
    nearest = np.fmin.reduce(norm(sample[:, trunk_joints(body)]), axis=1)
    is_far = "origin" in track.facts or bool((nearest > TRUNK_METRES * body.size).any())
    return scale, track.travels and is_far and all(moves(path, body) for path in paths)


def _blocks(screened: Screened, timeline: range, size: int) -> Iterator[tuple[Ids, Flags]]:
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


def bracket(ticks: NDArray[np.float64], frame_ids: Ids) -> tuple[Rows, Rows]:
    """The rows on either side of each frame; the same row twice for a frame that falls on it."""
    times = frame_ids.astype(np.float64)
    return np.searchsorted(ticks, times, "right") - 1, np.searchsorted(ticks, times, "left")


def _nearest_rows(screened: Screened, frame_ids: Ids) -> Rows:
    low, high = bracket(screened.ticks, frame_ids)
    return np.where(frame_ids - screened.ticks[low] < screened.ticks[high] - frame_ids, low, high)


def _span(screened: Screened, frame_ids: Ids) -> slice:
    """The rows that these consecutive frames may be made from."""
    low, high = bracket(screened.ticks, frame_ids[[0, -1]] - (1, 0))
    return slice(max(low[0] - screened.timing.reach, 0), high[1] + screened.timing.reach + 1)


class _Sightings(NamedTuple):
    """For each frame and joint, the rows that it lies between. A gap is only a wider step."""

    start: Rows
    end: Rows
    weights: Floats  # of the end
    is_known: Flags
    is_filled: Flags  # by frame

    def interpolated(self, source: Floats) -> Floats:
        planes = at_rows(source, self.start)
        if (self.start != self.end).any():
            planes += (at_rows(source, self.end) - planes) * self.weights
        np.copyto(planes, np.nan, where=~self.is_known)
        return planes


def _sightings(screened: Screened, frame_ids: Ids, span: slice, is_present: Flags) -> _Sightings:
    timing, ticks = screened.timing.rows(span), screened.ticks[span]
    low, high = bracket(ticks, frame_ids)
    before, after = nearest_sightings(is_present)
    start, end = before[low], after[high]
    is_known = timing.are_joined(start, end)
    start, end = start * is_known, end * is_known
    if (is_cut := screened.is_cut[span]).any():
        runs: Any = np.cumsum(is_cut, axis=0, dtype=np.int32)
        # The frame after a jump is always missing, so that nothing is smoothed across it.
        previous = np.append(np.searchsorted(ticks, frame_ids[0] - 1.0), high[:-1])
        is_known &= runs[low] <= runs[previous]
        is_known &= (at_rows(runs[None], start) == at_rows(runs[None], end))[0]
    weights, is_filled = np.zeros(start.shape, np.float32), np.zeros(len(frame_ids), bool)
    if (is_between := start != end).any():
        elapsed, width = frame_ids[:, None] - ticks[start], ticks[end] - ticks[start]
        weights = np.where(is_between, elapsed / width, 0).astype(np.float32)
        is_gap = (end - start > 1) | (timing.clock[end] - timing.clock[start] >= 1.5)
        is_filled[:] = (is_gap & is_known).any(axis=1)
    return _Sightings(start, end, weights, is_known, is_filled)


def _smoothed(planes: Floats, passes: int) -> Floats:
    """A binomial filter. It is symmetric, so it has no lag, and a run's end frames stay put."""
    for _ in range(passes):
        middle = planes[:, 1:-1]
        mean = ((planes[:, :-2] + planes[:, 2:]) / 2 + middle) / 2
        np.copyto(middle, mean, where=~np.isnan(mean))
    return planes


def _stacked(planes: Floats, up: Axis) -> Floats:
    """(n, J, 3) poses about the output's up axis, in which a joint is finite or all NaN."""
    poses = turned(planes.transpose(1, 2, 0), "+y", up)
    poses += 0  # turns -0.0 into 0.0
    if not (is_finite := np.isfinite(planes)).all():
        poses[~is_finite.all(axis=0)] = np.nan
    return poses


def _scores_at(scores: Floats, source_frames: NDArray[np.floating]) -> Floats:
    nearest = np.floor(source_frames + 0.5).astype(np.intp)
    found = np.full(len(nearest), np.nan, np.float32)
    is_scored = nearest < len(scores)
    found[is_scored] = scores[nearest[is_scored]]
    return found
