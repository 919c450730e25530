"""From a clip and the user's declarations to a validated Track."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.tracks import limits
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.side_files.presence import (
    presence_files,
    read_presence,
    scores_by_frame,
)
from posetok.formats.tracks.timing import Timing, clip_timing
from posetok.pose.body import H36M17, Body
from posetok.pose.mapping.declarations import Physique, check_declarations
from posetok.pose.mapping.joint_map import JointMap
from posetok.pose.mapping.rules import IDENTITY, map_joints
from posetok.pose.mapping.skeletons import SKELETONS, WITH_EXTRAS, skeletons_of
from posetok.pose.track import Tally, Track, TrackId

NO_UNITS = "the units are not declared. Give --units m, cm, mm or relative"
NO_UP = "the up axis is not declared. Give --up +y, -y, +z, -z, +x or -x"
_SAMPLE_FRAMES = 48
_HIGHEST_SCORE = 10  # leaves room for a count of people


def assemble(
    clip: Clip, video_id: str, settings: SourceSettings, tally: Tally, body: Body = H36M17
) -> Track:
    units, up = clip.units or settings.units, settings.up or clip.up
    if units is None or up is None:
        raise DataError(NO_UP if units else NO_UNITS)
    if (clip.stated_frames or 0) > clip.shape[0]:
        tally.warnings.append(
            f"its header states {clip.stated_frames} frames, but it holds {clip.shape[0]}. "
            "Check that it was not cut short"
        )
    tally.warnings += clip.warnings
    clip, joint_map = mapped(clip, settings, body)
    timing = clip_timing(clip, video_id, settings, tally)
    positions, confidence, sample = _joints(clip, joint_map, timing.places)
    if settings.units and settings.units != units:
        physique = Physique.of(sample, joint_map) if settings.checks else None
        if physique and physique.fits(settings.units) and not physique.fits(units):
            tally.warnings.append(f"using --units {settings.units}: its own unit, {units}, is wrong")
            units = settings.units
        else:
            tally.warnings.append(f"using the file's own unit, {units}, not --units {settings.units}")
    if settings.checks:
        tally.warnings += check_declarations(sample, joint_map, units, up, settings.mirrored)
    if settings.mirrored:
        positions[..., 1 if up[1] == "x" else 0] *= -1
    presence = _presence(clip, video_id, timing, settings, tally)
    return Track(
        TrackId(video_id, clip.suffix),
        positions,
        units,
        up,
        timing.fps,
        timing.times,
        confidence,
        presence,
        body,
        settings.travel and clip.travels,
    )


def mapped(clip: Clip, settings: SourceSettings, body: Body = H36M17) -> tuple[Clip, JointMap]:
    """The clip, with its frames still to be read, and how its points become the body's joints."""
    joint_map = joint_map_for(clip, settings, body)
    if joint_map.pelvis is None:
        return clip, joint_map
    # Which markers are used depends on how often each was seen.
    if isinstance(clip.blocks, Iterator):
        clip = replace(clip, blocks=list(clip.blocks))
    seen = sum((np.isfinite(b[..., 0]).sum(axis=0) for b in clip.blocks), np.zeros(clip.shape[1]))
    if not seen.any():
        return clip, joint_map
    shares = (seen / clip.shape[0]).tolist()
    try:
        return clip, joint_map_for(clip, settings, body, shares)
    except DataError as error:
        unseen = [joint_map.names[index] for index in joint_map.used() if not shares[index]]
        raise DataError(f"no frame has {', '.join(unseen)}, so it {error}") from error


def joint_map_for(
    clip: Clip, settings: SourceSettings, body: Body = H36M17, seen: list[float] | None = None
) -> JointMap:
    count, skeleton = clip.shape[1], clip.skeleton or settings.skeleton
    if clip.names is not None:
        return map_joints(
            clip.names, settings.joints, body, known=clip.known, seen=seen, mirrored=settings.mirrored
        )
    if settings.joints and skeleton is None:
        return map_joints([str(index) for index in range(count)], settings.joints, body)
    skeleton = skeleton or "h36m17"
    if skeleton not in skeletons_of(count):
        fits = [f"--skeleton {name}" for name in skeletons_of(count)]
        raise DataError(
            f"expected the {len(SKELETONS[skeleton])} joints of {skeleton}, got {count} in "
            f"{clip.shape} (time, joint, xyz). "
            + (f"Give {' or '.join(fits)}" if fits else "Map them under [source.joints]")
            + ", or declare another axis order with --set source.axes=…"
        )
    return map_joints(SKELETONS[skeleton], settings.joints, body)


def small_blocks(clip: Clip) -> Iterator[NDArray]:
    step = limits.BLOCK_VALUES // (clip.shape[1] * clip.shape[2])
    for block in clip.blocks:
        for start in range(0, len(block), step):
            yield block[start : start + step]


def sample_of(points: NDArray) -> NDArray:
    """The x, y, z of a few frames, spread over those that have a person in them."""
    middle = points[:, points.shape[1] * 3 // 4, :3]
    seen = np.flatnonzero(np.isfinite(middle[:, 0]) & middle.any(axis=1))
    return points[seen[:: len(seen) // _SAMPLE_FRAMES + 1], :, :3]


def _joints(
    clip: Clip, joint_map: JointMap, places: NDArray | None
) -> tuple[NDArray[np.float32], NDArray[np.float32] | None, NDArray]:
    """Positions and confidence of the body's joints, and a sample of the source's points."""
    frames, count, width = clip.shape
    positions = np.empty((frames, len(joint_map.weights), 3), np.float32)
    confidence = np.empty((frames, len(joint_map.weights)), np.float32) if width == 4 else None
    samples, done = [np.empty((0, count, 3), np.float32)], 0
    for points in small_blocks(clip):
        rows = slice(done, done + len(points))
        done, where = rows.stop, rows if places is None else places[rows]
        joints = points[..., :3]
        if joint_map is not IDENTITY:
            with np.errstate(over="ignore", invalid="ignore"):
                joints = joint_map.positions(joints)
        if not (finite := np.isfinite(joints)).all():
            joints = np.where(finite.all(axis=2, keepdims=True), joints, np.nan)
        positions[where] = joints
        if confidence is not None:
            confidence[where] = joint_map.confidence(points[..., 3])
        samples.append(sample_of(points))
    if clip.confidence is not None:
        confidence = np.empty((frames, len(joint_map.weights)), np.float32)
        confidence[slice(None) if places is None else places] = joint_map.confidence(
            clip.confidence
        )
    return positions, confidence, sample_of(np.concatenate(samples))


def _presence(
    clip: Clip, video_id: str, timing: Timing, settings: SourceSettings, tally: Tally
) -> NDArray[np.float32] | None:
    if settings.presence_dir is None and clip.presence is None:
        return None
    times, folder = timing.times, settings.presence_dir
    frames = np.arange(clip.shape[0]) if times is None else np.round(times * timing.fps)
    if folder and (paths := presence_files(folder, [video_id + clip.suffix, video_id])):
        span = int(frames[-1]) + 1 if len(frames) else 0
        scores = read_presence(paths, span, timing.fps, settings, tally)
    elif clip.presence is not None:
        in_row_order = frames if timing.places is None else frames[timing.places]
        scores = scores_by_frame(in_row_order, clip.presence)
    else:
        lacking = f"no presence file {folder}/{video_id}.npy (or .json, .csv, .txt)"
        if settings.require_presence and len(frames):
            raise DataError(
                f"{lacking}. Add it, or give --set source.require_presence=false to count the "
                "person as present in such videos"
            )
        tally.counts["videos.without_presence"] += 1
        tally.warnings.append(f"{lacking}, so the person counts as present")
        return None
    if (highest := scores.max(initial=0)) > _HIGHEST_SCORE:
        tally.warnings.append(
            f"presence scores reach {highest:g}, where 0 to 1 is usual. "
            "If they are percentages, check that window.min_presence is one too"
        )
    return scores
