"""From tracks, stored frames or stored windows to the windows that a codec takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.errors import DataError
from posetok.pose.cleaning import Travel, clean_track, moves, travel_scale
from posetok.pose.geometry import Floats, rotated_planes, with_canonical_bones
from posetok.pose.settings import CleanSettings, WindowSettings
from posetok.pose.track import Axis, Frames, Tally, Track, Windows


class Holds(NamedTuple):
    """What a codec's tokens can hold."""

    canonical_bones: bool = False  # directions alone, so it needs canonical bones about the root
    travel: bool = False  # a path, so its windows lie end to end, +y up, on the body's rest pose
    unseen: bool = False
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


def codec_windows(
    items: Iterable[Track | Frames | Windows], preparation: Preparation, tally: Tally
) -> Iterator[Windows]:
    """One input's items, which are all of one kind, as the codec takes them."""
    rest: Iterator[Any] = iter(items)
    if (first := next(rest, None)) is None:
        return
    kind, rest = type(first), chain([first], rest)
    del first
    body, holds, clean = preparation.body, preparation.holds, preparation.clean
    is_stored = not issubclass(kind, Track)
    if not is_stored:
        clean = clean.model_copy(update={"travel": holds.travel and clean.travel is not False})
        rest = stage_frames(rest, clean, tally)
    if kind is not Windows:
        rest = stage_windows(rest, body, preparation.window, tally)
    if is_stored and holds.travel:
        travels = preparation.travels and clean.travel is not False
        rest = with_travel(rest, body, preparation.up, travels, tally)
    if is_stored and holds.canonical_bones:
        rest = made_canonical(rest, body, clean, tally)
    for batch in rest:
        if holds.canonical_bones:
            require_canonical(batch.poses, body, "chosen")
        yield batch


def stage_frames(
    tracks: Iterable[Track], settings: CleanSettings, tally: Tally
) -> Iterator[Frames]:
    """What `posetok clean` stores: all that any codec may need."""
    if settings.travel is None:
        settings = settings.model_copy(update={"travel": True})
    for track in tracks:
        yield from clean_track(track, settings, tally, with_source=True)
        del track  # before the next one is loaded


def stage_windows(
    frames: Iterable[Frames], body: Body, settings: WindowSettings, tally: Tally
) -> Iterator[Windows]:
    """What `posetok window` stores: every window that some codec can take."""
    for _, blocks in groupby(frames, lambda block: block.video_id):
        yield from cut_windows(blocks, settings, tally)


# Part of the recipe: raise it whenever the output changes.
WINDOW_VERSION = 1

BATCH_FRAMES = 8192


def cut_windows(
    blocks: Iterable[Frames], settings: WindowSettings, tally: Tally
) -> Iterator[Windows]:
    """One video's windows, the same however its frames are split into blocks."""
    length, stride = settings.frames, settings.stride or settings.frames
    batch = BATCH_FRAMES // length
    tail: Frames | None = None
    first_id = whole = absent = 0
    for block in blocks:
        if not len(block.frame_ids):
            continue
        if tail is None:
            first_id = int(block.frame_ids[0])
        else:
            block = Frames.joined([tail, block])
        rows = _whole_window_rows(block, length, stride)
        is_absent = _is_absent(block, rows, settings)
        whole, absent = whole + len(rows), absent + int(is_absent.sum())
        rows = rows[~is_absent]
        for at in range(0, len(rows), batch):
            starts = rows[at : at + batch]
            cut = block.rows(starts[:, None] + np.arange(length))
            channels = {name: each for name, each in cut.channels.items() if name != "presence"}
            yield Windows(block.video_id, block.frame_ids[starts], cut.poses, channels, block.facts)
        tail = block.rows(slice(1 - length, None))

    if tail is not None:
        starts_on_timeline = window_starts(first_id, int(tail.frame_ids[-1]), settings)
        for reason, count in (("missing", len(starts_on_timeline) - whole), ("absent", absent)):
            tally.lose(tail.video_id, f"windows.dropped.{reason}", count)


def window_starts(first_id: int, last_id: int, settings: WindowSettings) -> range:
    """Where windows would start if no frame from `first_id` to `last_id` were missing."""
    stride = settings.stride or settings.frames
    return range(first_id + -first_id % stride, last_id - settings.frames + 2, stride)


def _whole_window_rows(block: Frames, length: int, stride: int) -> NDArray[np.intp]:
    ids = block.frame_ids
    rows = np.flatnonzero(ids[: max(len(ids) - length + 1, 0)] % stride == 0)
    is_broken = np.logical_not(np.isfinite(block.poses).all(axis=(1, 2)))
    is_gapless = ids[rows + length - 1] - ids[rows] == length - 1
    return rows[is_gapless & (_count_in_windows(is_broken, rows, length) == 0)]


def _is_absent(
    block: Frames, rows: NDArray[np.intp], settings: WindowSettings
) -> NDArray[np.bool_]:
    if "presence" not in block.channels or not settings.min_presence:
        return np.zeros(len(rows), bool)
    # Written this way round, a frame without a score (NaN) is absent.
    is_low = ~(block.channels["presence"] >= np.float32(settings.min_presence))
    share = _count_in_windows(is_low, rows, settings.frames) / settings.frames
    return share >= settings.absent_share


def _count_in_windows(
    flags: NDArray[np.bool_], rows: NDArray[np.intp], length: int
) -> NDArray[np.int64]:
    before = np.concatenate([[0], np.cumsum(flags)])
    return before[rows + length] - before[rows]


# Room for poses that were saved with few digits. The searches allow for what it lets through.
SLACK_MM = 1.0


def require_canonical(poses: Floats, body: Body, method: str) -> None:
    """Refuse (N, W, J, 3) windows that directions alone cannot describe."""
    if _is_clearly_canonical(poses, body):
        return
    lengths, wrong = _lengths(poses, body)
    causes, fixes = [], []
    if wrong[..., 0].any():
        causes.append(f"the pelvis is up to {1000 * lengths[..., 0].max():.0f} mm from the origin")
        fixes.append("--set clean.center=true")
    if wrong[..., 1:].any():
        window, frame, bone = np.argwhere(wrong[..., 1:])[0]
        joint = bone + 1
        causes.append(
            f"the bone to {body.joints[joint]} is {1000 * lengths[window, frame, joint]:.1f} mm "
            f"long, not {1000 * body.lengths[joint]:.0f}"
        )
        fixes.append("--set clean.canonical_bones=true")
    if causes:
        raise DataError(
            f"the {method} method needs canonical bone lengths and the pelvis at 0, but "
            f"{' and '.join(causes)}. Clean the tracks with {' '.join(fixes)}, "
            "or use --method fit, which takes any body"
        )


def made_canonical(
    batches: Iterable[Windows], body: Body, settings: CleanSettings, tally: Tally
) -> Iterator[Windows]:
    """Stored windows, centred and given canonical bones where they need it and `settings` allow."""
    reshaped = 0
    for batch in batches:
        if len(batch.poses) and _is_clearly_canonical(batch.poses, body):
            yield batch
            continue
        wrong = np.asarray(_lengths(batch.poses, body)[1].any(axis=1))
        rows = wrong.any(axis=1)
        if rows.any():
            poses = batch.poses.copy()
            planes = poses[rows].reshape(-1, len(body.joints), 3).transpose(2, 0, 1)
            planes = planes - planes[..., :1] if settings.center else planes
            with np.errstate(all="ignore"):
                planes = with_canonical_bones(planes, body) if settings.canonical_bones else planes
            poses[rows] = planes.transpose(1, 2, 0).reshape(-1, *poses.shape[1:])
            is_whole = np.isfinite(poses).all(axis=(1, 2, 3))
            # A pelvis that moves is not lost where it has become the travel.
            is_changed = wrong[:, int("travel" in batch.channels) :].any(axis=1)
            reshaped += int((is_changed & is_whole).sum())
            tally.lose(batch.video_id, "windows.dropped.zero_bone", int((~is_whole).sum()))
            channels = {"source": batch.poses, **batch.channels}
            batch = replace(batch, poses=poses, channels=channels).rows(is_whole)
        if len(batch.poses):
            yield batch
    if reshaped:
        tally.counts["windows.made_canonical"] += reshaped
        tally.warnings.append(
            f"{reshaped:,} windows were centred on the pelvis and given canonical bone lengths, "
            "as this method needs"
        )


def with_travel(
    batches: Iterable[Windows], body: Body, up: Axis, travels: bool, tally: Tally
) -> Iterator[Windows]:
    """Stored windows turned +y up, in which a pelvis that moves is the travel."""
    for _, video in groupby(batches, lambda batch: batch.video_id):
        yield from _video_with_travel(video, body, up, travels, tally)


def _video_with_travel(
    video: Iterator[Windows], body: Body, up: Axis, travels: bool, tally: Tally
) -> Iterator[Windows]:
    video = chain([first := next(video)], video)
    if "travel" in first.channels:  # cleaning has done all this
        yield from video
        return
    upright = (replace(batch, poses=_upright(batch.poses, up)) for batch in video)
    held, is_real = [], False
    for batch in upright:
        held.append(batch)
        pelvis = np.concatenate([held[0].poses[0, :1, 0], batch.poses[:, :, 0].reshape(-1, 3)])
        if not travels or (is_real := moves(pelvis)):
            break
    _check_upright(held[0], body, up, tally)
    tally.counts["videos.without_travel"] += not is_real
    travel = Travel(travel_scale(held[0].poses[0], body), is_real)
    for batch in chain(held, upright):
        channels = {"source": batch.poses, **travel.channels(batch.poses[:, :, 0])}
        yield replace(batch, channels={**batch.channels, **channels})


def _upright(poses: Floats, up: Axis) -> Floats:
    planes = rotated_planes(poses.reshape(-1, *poses.shape[2:]), up, "+y")
    return np.stack(tuple(planes), axis=2).reshape(poses.shape)


def _check_upright(batch: Windows, body: Body, up: Axis, tally: Tally) -> None:
    trunks = batch.poses[:, :, body.joints.index(body.top)] - batch.poses[:, :, 0]
    if (trunks[..., 1] > np.linalg.norm(trunks, axis=2) / 2).mean() < 0.1:
        tally.warnings.append(
            f"the windows are taken as {up} up, but the trunk seldom points that way. Unless the "
            "person is lying down, give their up axis with --up"
        )


def _is_clearly_canonical(poses: Floats, body: Body) -> bool:
    """A quick test in float32, which leaves the last tenth of the slack to `_lengths`."""
    planes = poses.reshape(-1, len(body.joints), 3).T.copy()
    with np.errstate(all="ignore"):
        bones = planes - planes.take(body.parents, axis=1)
        bones[:, 0] = planes[:, 0]
        misses = np.sqrt(np.einsum("cjn,cjn->jn", bones, bones))
        misses -= np.array(body.lengths, np.float32)[:, None]
    return bool((np.abs(misses) < 0.9 * SLACK_MM / 1000).all())


def _lengths(poses: Floats, body: Body) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """(N, W, J) bone lengths, with the pelvis's distance from 0 first, and which are wrong."""
    joints = poses.astype(np.float64)
    bones = joints - joints[:, :, body.parents]
    bones[:, :, 0] = joints[:, :, 0]
    lengths = np.sqrt(np.einsum("nwjc,nwjc->nwj", bones, bones))
    return lengths, ~(1000 * np.abs(lengths - body.lengths) <= SLACK_MM)
