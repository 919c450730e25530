"""From a track as a tool saved it to clean frames, and on to the windows that a codec takes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, pairwise
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Axis, Body
from posetok.body.retarget import retargeted
from posetok.body.rotations import continuous, is_finite, norm, normalized, slerp
from posetok.errors import DataError
from posetok.pose import geometry, screening
from posetok.pose.geometry import Flags, Floats, bone_lengths, turned, with_bones
from posetok.pose.physique import check_up
from posetok.pose.screening import BLOCK_FRAMES, REASONS, Rows, Screened, as_share, at_rows
from posetok.pose.track import CleanSettings, Frames, Tally, Track, TrackId, Windows, WindowSettings

Ids = NDArray[np.int64]

BATCH_FRAMES = 8192
SMOOTH_FRAMES = 5
TRUNK_METRES = 0.7  # no chest is further from its pelvis
# Room for poses that were saved with few digits. The searches allow for what it lets through.
SLACK_MM = 1.0
MAX_LEAP_METRES = 1.5  # within a window, for a body of a person's size


class Holds(NamedTuple):
    """What a codec's tokens can hold."""

    canonical_bones: bool = False  # directions alone, so it needs canonical bones about the root
    travel: bool = False  # a path, so its windows lie end to end, +y up
    unseen: bool = False  # such a codec also gets every source on the body's own rest pose
    rotations: bool = False


class Preparation(NamedTuple):
    """All that decides which windows a codec gets."""

    body: Body
    clean: CleanSettings
    window: WindowSettings
    holds: Holds
    # What the user says of frames or windows that another program wrote.
    up: Axis = "+y"
    travels: bool = True
    checks: bool = True


def codec_windows(
    items: Iterable[Track | Frames | Windows], preparation: Preparation, tally: Tally
) -> Iterator[Windows]:
    """One input's items, which are all of one kind, as the codec takes them."""
    for kind, run in groupby(items, type):
        stream: Iterator[Any] = run
        if issubclass(kind, Track):
            stream = _cleaned(stream, preparation, tally)
        if kind is not Windows:
            stream = stage_windows(stream, preparation.window, tally)
        for _, video in groupby(stream, lambda batch: batch.video_id):
            yield from _prepared(video, preparation, tally, not issubclass(kind, Track))


def stage_frames(
    tracks: Iterable[Track], settings: CleanSettings, tally: Tally
) -> Iterator[Frames]:
    """What `posetok clean` stores: all that any codec may need."""
    for track in tracks:
        frames = clean_track(track, settings, tally)
        del track  # before the next one is loaded
        yield from frames if settings.travel is False else _counting_travel(frames, tally)


def stage_windows(
    frames: Iterable[Frames], settings: WindowSettings, tally: Tally
) -> Iterator[Windows]:
    """What `posetok window` stores: every window that some codec can take."""
    for _, blocks in groupby(frames, lambda block: block.video_id):
        yield from _video_windows(blocks, settings, tally)


def _cleaned(tracks: Iterable[Track], preparation: Preparation, tally: Tally) -> Iterator[Frames]:
    for track in tracks:
        if not (preparation.holds.rotations or "hinge" in track.body.kinds):
            channels = {name: each for name, each in track.channels.items() if name != "rotations"}
            track = replace(track, channels=channels)
        yield from clean_track(track, preparation.clean, tally)
        del track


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


def _video_windows(
    blocks: Iterable[Frames], settings: WindowSettings, tally: Tally
) -> Iterator[Windows]:
    """One video's windows in which anything is seen, however its frames are split into blocks.

    Frames that the video lacks are NaN. Windows that do not lie end to end must be whole.
    """
    length, stride = settings.frames, settings.stride or settings.frames
    held: Frames | None = None
    first_id = found = 0
    for block, following in pairwise(chain((b for b in blocks if len(b.ids)), [None])):
        assert block
        first_id = first_id if held else int(block.ids[0])
        held = Frames.joined([held, block]) if held else block
        within = window_starts(first_id, int(block.ids[-1]), settings)
        starts = np.unique(held.ids - held.ids % stride)
        starts = starts[starts < within.stop] if following else starts
        for at in range(0, len(starts), batch := BATCH_FRAMES // length):
            ids = starts[at : at + batch]
            wanted = ids[:, None] + np.arange(length)
            cut = held.rows(np.minimum(np.searchsorted(held.ids, wanted), len(held.ids) - 1))
            windows = Windows(held.video_id, ids, cut.poses, cut.channels, held.facts)
            windows = _blanked(windows, cut.ids != wanted)
            is_seen = ~np.isnan(windows.poses[..., 0])
            is_found = (np.any if stride == length else np.all)(is_seen, axis=(1, 2))
            found += int((is_found & (ids >= within.start) & (ids < within.stop)).sum())
            is_absent = is_found & _is_absent(windows, is_seen, settings)
            tally.lose(block.video_id, "windows.dropped.absent", int(is_absent.sum()))
            yield from _kept(windows.changed(presence=None), is_found & ~is_absent)
        if not following:
            tally.lose(block.video_id, "windows.dropped.missing", len(within) - found)
        elif len(starts):
            held = held.rows(slice(np.searchsorted(held.ids, starts[-1] + stride), None))


def window_starts(first_id: int, last_id: int, settings: WindowSettings) -> range:
    """Where whole windows would start if no frame from `first_id` to `last_id` were missing."""
    stride = settings.stride or settings.frames
    return range(first_id + -first_id % stride, last_id - settings.frames + 2, stride)


def _blanked(batch: Windows, frames: Flags) -> Windows:
    if not frames.any():
        return batch
    arrays = {n: a.copy() for n, a in {"poses": batch.poses, **batch.channels}.items()}
    for name in arrays.keys() - {"scale"}:
        arrays[name][frames] = np.nan
    return batch.changed(**arrays)


def _is_absent(windows: Windows, is_seen: Flags, settings: WindowSettings) -> Any:
    if "presence" not in windows.channels or not settings.min_presence:
        return False
    # Written this way round, a frame without a score (NaN) is absent.
    is_low = ~(windows.channels["presence"] >= np.float32(as_share(settings.min_presence)))
    has_pose: Any = is_seen.any(axis=2)
    shares = (is_low & has_pose).sum(axis=1) / np.maximum(has_pose.sum(axis=1), 1)
    return shares >= settings.absent_share


def _kept(batch: Windows, is_kept: Any) -> Iterator[Windows]:
    if is_kept.any():
        yield batch if is_kept.all() else batch.rows(is_kept)


def _prepared(
    video: Iterator[Windows], preparation: Preparation, tally: Tally, is_stored: bool
) -> Iterator[Windows]:
    body, holds, clean = preparation.body, preparation.holds, preparation.clean
    first = next(video)
    is_cleaned = "travel" in first.channels or "frames" in first.facts
    unwanted = {} if holds.rotations else {"rotations": None}
    video = (replace(each, facts=first.facts).changed(**unwanted) for each in chain([first], video))
    up = first.facts.get("clean_up", "+y") if is_cleaned else preparation.up
    if holds.travel and up != "+y":
        video = (_upright(batch, up) for batch in video)
    video = _with_bridges(video, body, tally) if holds.unseen else _only_whole(video, tally)
    if holds.travel and (clean.travel is False or (is_stored and not preparation.travels)):
        video = (batch.changed(travel=None) for batch in video)
    elif holds.travel and not is_cleaned:
        video = _with_travel(video, preparation, tally)
    if holds.travel:
        video = _counting_travel(video, tally)
    elif "travel" in first.channels and clean.center:
        video = _leaving_travel(video, tally)
    for batch in video:
        batch = _canonical(batch, body, clean, tally) if holds.canonical_bones else batch
        if len(batch.poses):
            yield _on_body(batch, body) if holds.unseen else batch


def _upright(batch: Windows, up: Axis) -> Windows:
    facts = {name: value for name, value in batch.facts.items() if name != "clean_up"}
    if "origin" in facts:
        facts["origin"] = turned(np.array(facts["origin"]), up).tolist()
    places = batch.channels.keys() & {"travel", "source", "bridges"}
    channels = {name: turned(batch.channels[name], up) for name in places}
    if "rotations" in batch.channels:
        channels["rotations"] = geometry.turned_rotations(batch.channels["rotations"], up)
    return replace(batch, facts=facts).changed(turned(batch.poses, up), **channels)


def _only_whole(video: Iterable[Windows], tally: Tally) -> Iterator[Windows]:
    """For a codec that cannot say "unseen". A track's ragged ends are no lost windows."""
    for batch in video:
        is_seen = is_finite(batch.poses)
        is_whole, frames = is_seen.all(axis=(1, 2)), is_seen.shape[1]
        tally.counts["frames.kept"] += int(is_whole.sum()) * frames
        tally.counts["frames.motion_would_keep"] += int(is_seen.any(axis=2).sum())
        is_lost, reason = ~is_whole, "nan"
        if "frames" in batch.facts:
            is_lost &= batch.ids >= batch.facts.get("first_frame", 0)
            is_lost, reason = is_lost & (batch.ids + frames <= batch.facts["frames"]), "missing"
        tally.lose(batch.video_id, f"windows.dropped.{reason}", int(is_lost.sum()))
        yield from _kept(batch.changed(bridges=None), is_whole)


def _with_bridges(video: Iterable[Windows], body: Body, tally: Tally) -> Iterator[Windows]:
    """For a codec that can say "unseen": bridged joints are in the poses, and `seen` tells."""
    for batch in video:
        is_seen = is_finite(batch.poses)
        is_seen[..., batch.facts.get("guessed", [])] = False
        if not is_seen.all():
            poses = np.where(is_seen[..., None], batch.poses, batch.channels.get("bridges", np.nan))
            if "bridges" not in batch.channels:
                geometry.bridge(_flat(poses), body, np.array(body.lengths, np.float32))
            is_over = _beyond_leaps(batch.channels.get("travel", poses[:, :, 0]), body)
            tally.lose(batch.video_id, "frames.dropped.jump", int(is_over.sum()))
            batch = _blanked(batch.changed(poses), is_over)
            is_seen &= is_finite(batch.poses)
        has_pose, lacks = np.asarray(is_seen.any(axis=2)), batch.facts.get("lacks", [])
        tally.counts["frames.kept"] += int(has_pose.sum())
        tally.counts["joint_frames.seen"] += int(is_seen.sum())
        is_seen[..., lacks] = has_pose[..., None]
        tally.counts["joint_frames.unseen"] += int((~is_seen[has_pose]).sum())
        seen, is_kept = None if is_seen.all() else is_seen.astype(np.float32), has_pose.any(axis=1)
        tally.lose(batch.video_id, "windows.dropped.nan", int((~is_kept).sum()))
        yield from _kept(batch.changed(bridges=None, seen=seen), is_kept)


def _flat(values: Floats) -> Floats:
    return values.reshape(-1, *values.shape[2:])


def _beyond_leaps(path: Floats, body: Body) -> Flags:
    """A window holds one path. Where that leaps while unseen, all but its longest part must go."""
    has_place = np.isfinite(path[..., 0])
    is_beyond = np.zeros_like(has_place)
    for window in np.flatnonzero(np.diff(has_place).sum(axis=1) > 1):
        frames = np.flatnonzero(has_place[window])
        is_far = norm(np.diff(path[window, frames], axis=0)) > MAX_LEAP_METRES * body.size
        parts = np.cumsum(np.append(0, is_far & (np.diff(frames) > 1)))
        is_beyond[window, frames] = parts != np.bincount(parts).argmax()
    return is_beyond


def _with_travel(video: Iterator[Windows], told: Preparation, tally: Tally) -> Iterator[Windows]:
    """Another program's windows, in which a root that moves is the travel."""
    body, held, is_real = told.body, [], False
    start = np.empty((0, 3), np.float32)
    for batch in video:
        held.append(batch)
        path = np.concatenate([start, _flat(batch.poses)[:, 0]])
        if is_real := geometry.moves(path, body):
            break
        start = path[np.isfinite(path[:, 0])][:1]
    if not held:
        return
    if told.checks:
        poses = turned(_flat(held[0].poses), "+y", told.up)
        check_up(Track(TrackId(""), poses, "m", told.up, FPS, body=body), tally)
    scale = geometry.travel_scale(held[0].poses[0], body)
    for batch in chain(held, video):
        travel = batch.poses[:, :, 0] * (scale if is_real else np.float32("nan"))
        scales = np.full(batch.poses.shape[:2], scale, np.float32)
        yield batch.changed(source=batch.poses, travel=travel, scale=scales)


def _counting_travel(video: Iterable[Any], tally: Tally) -> Iterator[Any]:
    travels = None
    for block in video:
        is_one_frame = block.facts.get("frames") == block.facts.get("first_frame", 0) + 1
        has_path = not np.isnan(block.channels.get("travel", np.nan)).all()
        travels = travels or has_path or is_one_frame  # which shows no pinned root
        yield block
    tally.counts["videos.without_travel"] += travels is False


def _leaving_travel(video: Iterable[Windows], tally: Tally) -> Iterator[Windows]:
    """Counts the way along the ground that the tokens do not hold, from window to window."""
    places, end = [], np.empty((0, 2))
    for batch in video:
        if "travel" in batch.channels:
            ground = turned(batch.channels["travel"], batch.facts.get("clean_up", "+y"))[..., ::2]
            ground = ground / batch.channels.get("scale", np.ones((1, 1)))[..., None]
            places.append(ground[:, 0])
            end = ground[-1:, -1]
        yield batch
    if mm := round(1000 * np.nansum(norm(np.diff(np.concatenate([*places, end]), axis=0)))):
        tally.counts.update({"videos.travel_left_out": 1, "travel.left_out_mm": mm})


def _on_body(batch: Windows, body: Body) -> Windows:
    """Moved from the source's rest pose to the body's, with rotations that place the joints."""
    given = {name: _flat(values) for name, values in batch.channels.items()}
    poses, rotations, travel = _flat(batch.poses), given.get("rotations"), given.get("travel")
    if (rest := batch.facts.get("rest")) is not None:
        # On the source's own bones, so that the root moves as far as restoring moves it back.
        lengths = bone_lengths(np.asfortranarray(given.get("source", poses)), body)
        own = with_bones(np.asfortranarray(poses), body, lengths)
        own, rotations = retargeted(body, rest, own, rotations)
        travel = travel if travel is None else travel + own[:, 0] * given["scale"][:, None]
        poses = with_bones(own - own[:, :1], body)
    if rotations is None:
        poses = geometry.with_rigid_palms(poses, body)
    else:
        is_seen = given.get("seen", np.ones(poses.shape[:2])) > 0
        before, (poses, rotations, _) = poses, geometry.conformed(poses, rotations, is_seen, body)
        if travel is not None:
            # A bridged root goes wherever its rotation needs it, for the seen joints to stay.
            first = np.arange(len(poses)), is_seen.argmax(axis=1)
            travel = travel + (before[first] - poses[first])
    new, shape = {"poses": poses, "rotations": rotations, "travel": travel}, batch.poses.shape[:2]
    new = {name: a.reshape(shape + a.shape[1:]) for name, a in new.items() if a is not None}
    return batch.changed(**new)


def _canonical(batch: Windows, body: Body, settings: CleanSettings, tally: Tally) -> Windows:
    """Windows that directions alone describe: centred, and on canonical bones."""
    with np.errstate(all="ignore"):
        poses = np.asfortranarray(batch.poses)
        misses = np.abs(bone_lengths(poses, body) - np.array(body.lengths, np.float32))
        misses[..., 0] = norm(poses[:, :, 0])
    wrong = (misses > SLACK_MM * body.size / 1000).any(axis=1) & ~body.is_slide
    if not (rows := wrong.any(axis=1)).any():
        return batch
    needs = {"center": wrong[:, 0].any(), "canonical_bones": wrong[:, 1:].any()}
    if off := [key for key, is_needed in needs.items() if is_needed and not getattr(settings, key)]:
        raise DataError(
            f"this method needs canonical bone lengths and the {body.joints[0]} at 0. Give "
            + " ".join(f"--set clean.{key}=true" for key in off)
            + ", or use --method fit, which takes any bones"
        )
    poses, some = batch.poses.copy(), np.asfortranarray(_flat(batch.poses[rows]))
    poses[rows] = with_bones(some - some[:, :1], body).reshape(-1, *poses.shape[1:])
    is_sound = (np.isfinite(poses) == np.isfinite(batch.poses)).all(axis=(1, 2, 3))
    # A root that moves is not lost where it has become the travel.
    is_changed = wrong[:, int("travel" in batch.channels) :].any(axis=1)
    tally.counts["windows.made_canonical"] += int((is_changed & is_sound).sum())
    tally.lose(batch.video_id, "windows.dropped.zero_bone", int(np.logical_not(is_sound).sum()))
    return batch.changed(poses, source=batch.channels.get("source", batch.poses)).rows(is_sound)
