"""From tracks, stored frames or stored windows to the windows that a codec takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.body.retarget import retargeted
from posetok.body.rotations import norm
from posetok.errors import DataError
from posetok.pose.cleaning import clean_track
from posetok.pose.geometry import (
    Flags,
    Floats,
    as_planes,
    bone_vectors,
    canonical_metres,
    is_kind,
    moves,
    norms,
    travel_scale,
    turned,
    turned_rotations,
    with_bones,
    with_canonical_bones,
)
from posetok.pose.physique import check_up
from posetok.pose.settings import CleanSettings, WindowSettings, as_share
from posetok.pose.skeleton import bridge, conformed, with_rigid_palms
from posetok.pose.track import Axis, Frames, Tally, Track, TrackId, Windows

BATCH_FRAMES = 8192
# Room for poses that were saved with few digits. The searches allow for what it lets through.
SLACK_MM = 1.0
MAX_LEAP_METRES = 1.5  # within a window, for a body of a person's size


class Holds(NamedTuple):
    """What a codec's tokens can hold."""

    canonical_bones: bool = False  # directions alone, so it needs canonical bones about the root
    travel: bool = False  # a path, so its windows lie end to end, +y up
    unseen: bool = False  # such a codec also gets every source on the body's own rest pose
    rotations: bool = False


@dataclass(frozen=True)
class Preparation:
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
            stream = stage_windows(stream, preparation.body, preparation.window, tally)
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
    frames: Iterable[Frames], body: Body, settings: WindowSettings, tally: Tally
) -> Iterator[Windows]:
    """What `posetok window` stores: every window that some codec can take."""
    for _, blocks in groupby(frames, lambda block: block.video_id):
        yield from _video_windows(blocks, settings, tally)


def _cleaned(tracks: Iterable[Track], preparation: Preparation, tally: Tally) -> Iterator[Frames]:
    for track in tracks:
        if not (preparation.holds.rotations or is_kind(track.body, "hinge").any()):
            track = replace(track, channels=_without(track.channels, "rotations"))
        yield from clean_track(track, preparation.clean, tally)
        del track


def _video_windows(
    blocks: Iterable[Frames], settings: WindowSettings, tally: Tally
) -> Iterator[Windows]:
    """One video's windows in which anything is seen, however its frames are split into blocks.

    Frames that the video lacks are NaN. Windows that do not lie end to end must be whole.
    """
    length, stride = settings.frames, settings.stride or settings.frames
    held: Frames | None = None
    first_id = found = 0
    for block, following in pairwise(chain((b for b in blocks if len(b.frame_ids)), [None])):
        assert block
        first_id, last_id = first_id if held else int(block.frame_ids[0]), int(block.frame_ids[-1])
        held = Frames.joined([held, block]) if held else block
        within = window_starts(first_id, last_id, settings)
        starts = np.unique(held.frame_ids - held.frame_ids % stride)
        starts = starts[starts < within.stop] if following else starts
        for at in range(0, len(starts), batch := BATCH_FRAMES // length):
            windows = _cut(held, starts[at : at + batch], length)
            ids, is_seen = windows.window_ids, ~np.isnan(windows.poses[..., 0])
            is_found = (np.any if stride == length else np.all)(is_seen, axis=(1, 2))
            found += int((is_found & (ids >= within.start) & (ids < within.stop)).sum())
            if "presence" in windows.channels:
                is_absent = is_found & _is_absent(windows, is_seen.any(axis=2), settings)
                tally.lose(block.video_id, "windows.dropped.absent", int(is_absent.sum()))
                windows = replace(windows, channels=_without(windows.channels, "presence"))
                is_found = is_found & ~is_absent
            yield from _kept(windows, is_found)
        if not following:
            tally.lose(block.video_id, "windows.dropped.missing", len(within) - found)
        elif len(starts):
            held = held.rows(slice(np.searchsorted(held.frame_ids, starts[-1] + stride), None))


def window_starts(first_id: int, last_id: int, settings: WindowSettings) -> range:
    """Where whole windows would start if no frame from `first_id` to `last_id` were missing."""
    stride = settings.stride or settings.frames
    return range(first_id + -first_id % stride, last_id - settings.frames + 2, stride)


def _cut(block: Frames, starts: NDArray[np.int64], length: int) -> Windows:
    wanted = starts[:, None] + np.arange(length)
    rows = np.minimum(np.searchsorted(block.frame_ids, wanted), len(block.frame_ids) - 1)
    cut = block.rows(rows)
    windows = Windows(block.video_id, starts, cut.poses, cut.channels, block.facts)
    return _blanked(windows, cut.frame_ids != wanted)


def _blanked(batch: Windows, frames: Flags) -> Windows:
    if not frames.any():
        return batch
    channels = {name: values.copy() for name, values in batch.channels.items()}
    for values in (poses := batch.poses.copy(), *_without(channels, "scale").values()):
        values[frames] = np.nan
    return replace(batch, poses=poses, channels=channels)


def _is_finite(poses: Floats) -> Any:
    return np.isfinite(poses[..., 0] + poses[..., 1] + poses[..., 2])


def _is_absent(windows: Windows, has_pose: Any, settings: WindowSettings) -> Flags:
    # Written this way round, a frame without a score (NaN) is absent.
    is_low = ~(windows.channels["presence"] >= np.float32(as_share(settings.min_presence)))
    shares = (is_low & has_pose).sum(axis=1) / np.maximum(has_pose.sum(axis=1), 1)
    return np.asarray(shares >= settings.absent_share) & bool(settings.min_presence)


def _without(channels: Any, *names: str) -> dict[str, Floats]:
    return {name: values for name, values in channels.items() if name not in names}


def _kept(batch: Windows, is_kept: Any) -> Iterator[Windows]:
    if is_kept.any():
        yield batch if is_kept.all() else batch.rows(is_kept)


def _prepared(
    video: Iterator[Windows], preparation: Preparation, tally: Tally, is_stored: bool
) -> Iterator[Windows]:
    body, holds, clean = preparation.body, preparation.holds, preparation.clean
    first = next(video)
    facts, is_cleaned = first.facts, "travel" in first.channels or "frames" in first.facts
    unwanted = () if holds.rotations else ("rotations",)
    video = (
        replace(batch, channels=_without(batch.channels, *unwanted), facts=facts)
        for batch in chain([first], video)
    )
    if holds.travel:
        video = _upright(video, facts.get("clean_up", "+y") if is_cleaned else preparation.up)
    video = _with_bridges(video, body, tally) if holds.unseen else _only_whole(video, tally)
    if holds.travel:
        if clean.travel is False or (is_stored and not preparation.travels):
            video = (replace(each, channels=_without(each.channels, "travel")) for each in video)
        elif not is_cleaned:
            video = _with_travel(video, preparation, tally)
        video = _counting_travel(video, tally)
    elif "travel" in first.channels and clean.center:
        video = _leaving_travel(video, tally)
    for batch in video:
        batch = _canonical(batch, body, clean, tally) if holds.canonical_bones else batch
        if len(batch.poses):
            yield _on_body(batch, body) if holds.unseen else batch


def _upright(video: Iterable[Windows], up: Axis) -> Iterator[Windows]:
    for batch in video:
        if up != "+y":
            channels, facts = dict(batch.channels), _without(batch.facts, "clean_up")
            for name in channels.keys() & {"travel", "source", "bridges"}:
                channels[name] = turned(channels[name], up)
            if "rotations" in channels:
                channels["rotations"] = turned_rotations(channels["rotations"], up)
            if "origin" in facts:
                facts["origin"] = turned(np.array(facts["origin"]), up).tolist()
            batch = replace(batch, poses=turned(batch.poses, up), channels=channels, facts=facts)
        yield batch


def _only_whole(video: Iterable[Windows], tally: Tally) -> Iterator[Windows]:
    """For a codec that cannot say "unseen". A track's ragged ends are no lost windows."""
    for batch in video:
        is_seen = _is_finite(batch.poses)
        is_whole, ids, frames = is_seen.all(axis=(1, 2)), batch.window_ids, is_seen.shape[1]
        tally.counts["frames.kept"] += int(is_whole.sum()) * frames
        tally.counts["frames.motion_would_keep"] += int(is_seen.any(axis=2).sum())
        is_lost, reason = ~is_whole, "nan"
        if "frames" in batch.facts:
            is_lost &= ids >= batch.facts.get("first_frame", 0)
            is_lost, reason = is_lost & (ids + frames <= batch.facts["frames"]), "missing"
        tally.lose(batch.video_id, f"windows.dropped.{reason}", int(is_lost.sum()))
        yield from _kept(replace(batch, channels=_without(batch.channels, "bridges")), is_whole)


def _with_bridges(video: Iterable[Windows], body: Body, tally: Tally) -> Iterator[Windows]:
    """For a codec that can say "unseen": bridged joints are in the poses, and `seen` tells."""
    for batch in video:
        poses, channels = batch.poses, _without(batch.channels, "bridges", "seen")
        is_seen = _is_finite(poses)
        if not is_seen.all():
            poses = np.where(is_seen[..., None], poses, batch.channels.get("bridges", np.nan))
            if "bridges" not in batch.channels:
                bridge(as_planes(poses), body, canonical_metres(body))
            is_over = _beyond_leaps(channels.get("travel", poses[:, :, 0]), body)
            tally.lose(batch.video_id, "frames.dropped.jump", int(is_over.sum()))
            batch = _blanked(replace(batch, poses=poses, channels=channels), is_over)
            poses, channels = batch.poses, dict(batch.channels)
            is_seen &= _is_finite(poses)
        has_pose, lacks = is_seen.any(axis=2), batch.facts.get("lacks", [])
        tally.counts["frames.kept"] += int(has_pose.sum())
        tally.counts["joint_frames.seen"] += int(is_seen.sum())
        is_seen[..., lacks] = has_pose[..., None]
        tally.counts["joint_frames.unseen"] += int((~is_seen[has_pose]).sum())
        if not is_seen.all():
            channels["seen"] = is_seen.astype(np.float32)
        is_kept = has_pose.any(axis=1)
        tally.lose(batch.video_id, "windows.dropped.nan", int((~is_kept).sum()))
        yield from _kept(replace(batch, poses=poses, channels=channels), is_kept)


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


def _with_travel(
    video: Iterator[Windows], preparation: Preparation, tally: Tally
) -> Iterator[Windows]:
    """Another program's windows, in which a root that moves is the travel."""
    body, held, is_real = preparation.body, [], False
    start = np.empty((0, 3), np.float32)
    for batch in video:
        held.append(batch)
        path = np.concatenate([start, batch.poses[:, :, 0].reshape(-1, 3)])
        if is_real := moves(path, body):
            break
        start = path[np.isfinite(path[:, 0])][:1]
    if not held:
        return
    if preparation.checks:
        poses = turned(held[0].poses.reshape(-1, len(body.joints), 3), "+y", preparation.up)
        check_up(Track(TrackId(""), poses, "m", preparation.up, FPS, body=body), tally)
    scale = travel_scale(held[0].poses[0], body)
    for batch in chain(held, video):
        added = {
            "source": batch.poses,
            "travel": batch.poses[:, :, 0] * (scale if is_real else np.float32("nan")),
            "scale": np.full(batch.poses.shape[:2], scale, np.float32),
        }
        yield replace(batch, channels={**batch.channels, **added})


def _counting_travel(video: Iterable[Any], tally: Tally) -> Iterator[Any]:
    travels = None
    for block in video:
        travels = travels or not np.isnan(block.channels.get("travel", np.nan)).all()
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
    poses, channels = batch.poses.reshape(-1, len(body.joints), 3), dict(batch.channels)
    if (rotations := channels.get("rotations")) is not None:
        rotations = rotations.reshape(*poses.shape[:2], 4)
    if (rest := batch.facts.get("rest")) is not None:
        # On the source's own bones, so that the root moves as far as restoring moves it back.
        source = as_planes(channels.get("source", poses))
        own = with_bones(as_planes(poses), body, norms(bone_vectors(source, body)))
        own, rotations = retargeted(body, rest, own.transpose(1, 2, 0), rotations)
        if "travel" in channels:
            shifts = own[:, 0].reshape(channels["travel"].shape) * channels["scale"][..., None]
            channels["travel"] = channels["travel"] + shifts
        poses = with_canonical_bones(as_planes(own - own[:, :1]), body).transpose(1, 2, 0)
    if rotations is None:
        poses = with_rigid_palms(poses, body)
    else:
        is_seen = channels.get("seen", np.ones(poses.shape[:2])).reshape(poses.shape[:2]) > 0
        before, (poses, rotations, _) = poses, conformed(poses, rotations, is_seen, body)
        if "seen" in channels and "travel" in channels:
            # A bridged root goes wherever its rotation needs it, for the seen joints to stay.
            first = np.arange(len(poses)), is_seen.argmax(axis=1)
            shifts = (before[first] - poses[first]).reshape(channels["travel"].shape)
            channels["travel"] = channels["travel"] + shifts
        channels["rotations"] = rotations.reshape(*batch.poses.shape[:3], 4)
    return replace(batch, poses=poses.copy().reshape(batch.poses.shape), channels=channels)


def _canonical(batch: Windows, body: Body, settings: CleanSettings, tally: Tally) -> Windows:
    """Windows that directions alone describe: centred, and on canonical bones."""
    wrong = _wrong_bones(batch.poses, body)
    if not (rows := wrong.any(axis=1)).any():
        return batch
    needs = {"center": wrong[:, 0].any(), "canonical_bones": wrong[:, 1:].any()}
    if off := [key for key, is_needed in needs.items() if is_needed and not getattr(settings, key)]:
        raise DataError(
            f"this method needs canonical bone lengths and the {body.joints[0]} at 0. Give "
            + " ".join(f"--set clean.{key}=true" for key in off)
            + ", or use --method fit, which takes any bones"
        )
    poses, planes = batch.poses.copy(), as_planes(batch.poses[rows])
    planes = with_canonical_bones(planes - planes[..., :1], body)
    poses[rows] = planes.transpose(1, 2, 0).reshape(-1, *poses.shape[1:])
    is_sound = (np.isfinite(poses) == np.isfinite(batch.poses)).all(axis=(1, 2, 3))
    # A root that moves is not lost where it has become the travel.
    is_changed = wrong[:, int("travel" in batch.channels) :].any(axis=1)
    tally.counts["windows.made_canonical"] += int((is_changed & is_sound).sum())
    tally.lose(batch.video_id, "windows.dropped.zero_bone", int(np.logical_not(is_sound).sum()))
    channels = {"source": batch.poses, **batch.channels}
    return replace(batch, poses=poses, channels=channels).rows(is_sound)


@np.errstate(all="ignore")
def _wrong_bones(poses: Floats, body: Body) -> Any:
    """(N, J) for each window: is its root off the origin, and is each bone of another length?"""
    planes = poses.T.copy()
    bones = planes - planes.take(body.parents, axis=1)
    bones[:, 0] = planes[:, 0]
    misses = np.abs(norms(bones).T - np.array(body.lengths, np.float32))
    return (misses > SLACK_MM * body.size / 1000).any(axis=1) & ~is_kind(body, "slide")
