"""From tracks, stored frames or stored windows to the windows that a codec takes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from posetok.body.body import FPS, Axis, Body
from posetok.body.retarget import retargeted
from posetok.body.rotations import is_finite, norm
from posetok.errors import DataError
from posetok.pose import geometry
from posetok.pose.cleaning import clean_track
from posetok.pose.geometry import Flags, Floats, bone_lengths, turned, with_bones
from posetok.pose.physique import check_up
from posetok.pose.screening import as_share
from posetok.pose.track import CleanSettings, Frames, Tally, Track, TrackId, Windows, WindowSettings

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
