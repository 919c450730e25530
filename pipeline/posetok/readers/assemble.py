"""From a clip and the user's declarations to a validated Track."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, Body
from posetok.body.mapping.declarations import Physique, check_declarations
from posetok.body.mapping.joint_map import JointMap
from posetok.body.mapping.rules import IDENTITY, map_joints
from posetok.body.mapping.skeletons import SKELETONS, skeletons_of
from posetok.errors import DataError
from posetok.pose.track import Tally, Track, TrackId, Units
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.scores import track_confidence, track_presence
from posetok.readers.settings import SourceSettings
from posetok.readers.timing import clip_timing

NO_UNITS = "the units are not declared. Give --units m, cm, mm or relative"
NO_UP = "the up axis is not declared. Give --up +y, -y, +z, -z, +x or -x"
_SAMPLE_FRAMES = 48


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
        units = _likelier_unit(units, settings.units, physique, tally)
    if settings.checks:
        tally.warnings += check_declarations(sample, joint_map, units, up, settings.mirrored)
    if settings.mirrored:
        positions[..., 1 if up[1] == "x" else 0] *= -1
    track_id = TrackId(video_id, clip.suffix)
    confidence = track_confidence(confidence, clip, track_id, joint_map, timing, settings, tally)
    presence = track_presence(clip, track_id, timing, settings, tally)
    return Track(
        track_id,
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


def _likelier_unit(own: Units, declared: Units, physique: Physique | None, tally: Tally) -> Units:
    if physique and physique.fits(declared) and not physique.fits(own):
        tally.warnings.append(f"using --units {declared}, as the file's own, {own}, fits no person")
        return declared
    tally.warnings.append(f"using the file's own unit, {own}, not --units {declared}")
    return own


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
            clip.names,
            settings.joints,
            body,
            known=clip.known,
            seen=seen,
            mirrored=settings.mirrored,
        )
    if settings.joints and skeleton is None:
        return map_joints([str(index) for index in range(count)], settings.joints, body)
    skeleton = skeleton or "h36m17"
    if skeleton not in skeletons_of(count):
        fits = [f"--skeleton {name}" for name in skeletons_of(count)]
        raise DataError(
            f"expected the {len(SKELETONS[skeleton])} joints of {skeleton}, got {count} in "
            f"{clip.shape} (time, joint, xyz). "
            + (f"Give {' or '.join(fits)}, map" if fits else "Map")
            + " them under [source.joints], or declare another axis order with --set source.axes=…"
        )
    return map_joints(SKELETONS[skeleton], settings.joints, body)


def small_blocks(clip: Clip) -> Iterator[NDArray]:
    step = limits.BLOCK_VALUES // (clip.shape[1] * clip.shape[2])
    for block in clip.blocks:
        for start in range(0, len(block), step):
            yield block[start : start + step]


def sample_of(points: NDArray, joint_map: JointMap | None = None) -> NDArray:
    """The x, y, z of a few frames, spread over those that have a person in them."""
    probe = points.shape[1] * 3 // 4
    if joint_map and (joint_map.pelvis or points.shape[1] >= len(SKELETONS["mediapipe543"])):
        probe = joint_map.used()[0]  # most markers, or Holistic's face, may be missing throughout
    middle = points[:, probe, :3]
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
        samples.append(sample_of(points, joint_map))
    if clip.confidence is not None:
        confidence = np.empty((frames, len(joint_map.weights)), np.float32)
        confidence[slice(None) if places is None else places] = joint_map.confidence(
            clip.confidence
        )
    return positions, confidence, sample_of(np.concatenate(samples), joint_map)
