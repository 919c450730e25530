"""From a clip and the user's declarations to a validated Track."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, Body
from posetok.body.mapping import IDENTITY, JointMap, map_joints
from posetok.body.names import SKELETONS, skeleton_names, skeletons_of
from posetok.body.retarget import calibrated
from posetok.body.rotations import reflected
from posetok.errors import DataError
from posetok.pose.physique import Physique, check_declarations, check_up
from posetok.pose.track import Tally, Track, TrackId, Units
from posetok.readers import limits
from posetok.readers.clip import WITH_CONFIDENCE, WITH_ROTATION, Clip
from posetok.readers.scores import track_confidence, track_presence
from posetok.readers.settings import SMOOTH_PRESETS, SourceSettings
from posetok.readers.timing import NO_RATE, clip_timing

UNDECLARED = {
    "units": "the units are not declared. Give --units m, cm, mm or relative",
    "up": "the up axis is not declared. Give --up +y, -y, +z, -z, +x or -x",
    "fps": NO_RATE,
}
_SAMPLE_FRAMES = 48
_PROBES = 6  # points that tell whether somebody is in a frame
_COARSEST_GRID = 0.01  # of the body's size
_SAME_RATE = 0.05  # by which timestamps may miss a rate and still be those of that rate


def assemble(
    clip: Clip,
    video_id: str,
    settings: SourceSettings,
    tally: Tally,
    body: Body = H36M17,
    rotations: bool = True,
) -> Track:
    """The body is judged before the clock, so that a refusal names the deepest cause."""
    if clip.error:
        raise clip.error
    clip, joint_map = mapped(_overruled(clip, settings), settings, body)
    units, up = clip.units or settings.units, settings.up or clip.up
    if units is None or up is None:
        raise DataError("; and ".join(UNDECLARED[key] for key in clip.lacks(settings)))
    mirror = (1 if up[1] == "x" else 0) if settings.mirrored else None
    positions, channels, facts, sample = _joints(clip, joint_map, mirror, rotations)
    if settings.units and settings.units != units:
        physique = Physique.of(sample, joint_map) if settings.checks else None
        units = _likelier_unit(units, settings.units, physique, tally)
    if settings.checks:
        _check_precision(sample[:, joint_map.used()], facts["origin"])
        check_declarations(sample, joint_map, units, mirrored=settings.mirrored)
    if (clip.stated_frames or 0) > clip.shape[0]:
        tally.warnings.append(
            f"its header states {clip.stated_frames} frames, but it holds {clip.shape[0]}"
        )
    absent = [body.joints[j] for j in joint_map.absent if j not in joint_map.lacks]
    if absent and (clip.names or clip.rig):  # a name may not have been understood
        tally.warnings.append(f"it never has {', '.join(absent)}")
    tally.warnings += clip.warnings

    timing = clip_timing(clip, video_id, settings, tally)
    if timing.places is not None:
        order = np.argsort(timing.places)
        positions, channels = positions[order], {n: each[order] for n, each in channels.items()}
    track_id = TrackId(video_id, clip.suffix)
    own_scores = channels.pop("confidence", None)
    scores = track_confidence(own_scores, clip, track_id, joint_map, timing, settings, tally)
    facts |= {"smooth": settings.preset in SMOOTH_PRESETS or None, **clip.facts}
    facts |= {} if settings.animation is None else {"animation": settings.animation}
    track = Track(
        track_id,
        positions,
        units,
        up,
        timing.fps,
        times=timing.times,
        presence=track_presence(clip, track_id, timing, settings, tally),
        body=body,
        travels=settings.travel and clip.travels,
        channels=channels | ({} if scores is None else {"confidence": scores}),
        facts={name: value for name, value in facts.items() if value is not None},
    )
    if settings.checks:
        check_up(track, tally)
    return track


def _overruled(clip: Clip, settings: SourceSettings) -> Clip:
    """What a `[[sources]]` table says wins over what the file states."""
    if settings.overrules("units") and settings.units:
        clip = replace(clip, units=settings.units)
    if settings.overrules("travel"):
        clip = replace(clip, travels=True)
    if settings.overrules("skeleton") and settings.skeleton and not clip.rig:
        clip = replace(clip, names=None, skeleton=None)
    if settings.overrules("fps") and settings.fps:
        times, stated = clip.times, clip.fps
        if times is not None and not stated and len(steps := np.diff(np.unique(times))):
            usual = 1 / float(np.nanmedian(steps))
            stated = usual if abs(usual / settings.fps - 1) > _SAME_RATE else None
        if times is not None and stated:  # they were worked out from the wrong rate
            exact = np.round(times * stated)
            is_regular = len(np.unique(exact)) == len(exact)
            times = (exact if is_regular else times * stated) / settings.fps
        clip = replace(clip, fps=None, times=times)
    return clip


def _check_precision(poses: NDArray, origin: Any) -> None:
    """Refuse map coordinates that float32 has rounded to a grid too coarse for a body."""
    if origin is None:
        return
    axis = np.abs(origin).argmax()
    grid, values = float(np.spacing(np.float32(abs(origin[axis])))), poses[..., axis]
    size = np.nanmedian(np.fmax.reduce(poses, axis=1) - np.fmin.reduce(poses, axis=1), 0).max()
    if grid > _COARSEST_GRID * size and not np.nan_to_num(values % grid).any():
        raise DataError(
            f"it lies at {origin[axis]:g}, where float32 has rounded every position to a multiple "
            f"of {grid:g}. Save it as float64, or subtract a nearby place before saving"
        )


def _likelier_unit(own: Units, declared: Units, physique: Physique | None, tally: Tally) -> Units:
    if physique and physique.fits(declared) and not physique.fits(own):
        tally.warnings.append(f"using --units {declared}, as the file's own, {own}, fits no person")
        return declared
    tally.warnings.append(f"using the file's own unit, {own}, not --units {declared}")
    return own


def mapped(clip: Clip, settings: SourceSettings, body: Body = H36M17) -> tuple[Clip, JointMap]:
    """The clip, with its frames still to be read, and how its points become the body's joints."""
    joint_map = _joint_map(clip, settings, body)
    if joint_map.pelvis is None:
        return clip, joint_map
    # Which markers are used depends on how often each was seen.
    if isinstance(clip.blocks, Iterator):
        clip = replace(clip, blocks=list(clip.blocks))
    seen = sum((np.isfinite(b[..., 0]).sum(axis=0) for b in clip.read()), np.zeros(clip.shape[1]))
    shares = (seen / clip.shape[0]).tolist() if seen.any() else None
    return clip, _joint_map(clip, settings, body, shares)


def _joint_map(
    clip: Clip, settings: SourceSettings, body: Body = H36M17, seen: list[float] | None = None
) -> JointMap:
    count, skeleton = clip.shape[1], clip.skeleton or settings.skeleton
    if names := clip.rig.names if clip.rig else clip.names:
        return map_joints(
            names, settings.joints, body, rig=clip.rig, seen=seen, mirrored=settings.mirrored
        )
    if skeleton is None and settings.joints:
        return map_joints([str(index) for index in range(count)], settings.joints, body)
    if skeleton is None and not body.is_built_in:
        if count != len(body.joints):
            raise DataError(f"expected the {len(body.joints)} joints of {body.name}, got {count}")
        return map_joints(body.joints, body=body)
    skeleton = skeleton or "h36m17"
    if skeleton not in skeletons_of(count):
        fits = [f"--skeleton {name}" for name in skeletons_of(count)]
        raise DataError(
            f"expected the {len(SKELETONS[skeleton])} joints of {skeleton}, got {count} in "
            f"{clip.shape} (time, joint, xyz). "
            + (f"Give {' or '.join(fits)}, map" if fits else "Map")
            + " them under [source.joints], or declare another axis order with --set source.axes=…"
        )
    return map_joints(skeleton_names(skeleton, count), settings.joints, body)


def _small_blocks(clip: Clip, joint_map: JointMap | None, rotations: bool) -> Iterator[NDArray]:
    step = max(1, limits.BLOCK_VALUES // (3 * clip.shape[1]))
    blocks = clip.read(joint_map.used() if joint_map else (), rotations)
    return (block[at : at + step] for block in blocks for at in range(0, len(block), step))


def clip_sample(clip: Clip, joint_map: JointMap | None) -> NDArray:
    """The points in a few frames of the whole clip. It uses up the clip's blocks."""
    samples = [sample_of(b[..., :3], joint_map) for b in _small_blocks(clip, joint_map, False)]
    return sample_of(np.concatenate([np.empty((0, clip.shape[1], 3)), *samples]), joint_map)


def sample_of(points: NDArray, joint_map: JointMap | None = None) -> NDArray:
    """A few frames, spread over those that have a person in them."""
    used = joint_map.used() if joint_map else range(points.shape[1])
    probes = points[:, used[:: len(used) // _PROBES + 1], 0]
    seen = np.flatnonzero((np.isfinite(probes) & (probes != 0)).any(axis=1))
    return points[seen[:: len(seen) // _SAMPLE_FRAMES + 1]]


@np.errstate(over="ignore", invalid="ignore")
def _joints(
    clip: Clip, joint_map: JointMap, mirror: int | None, rotations: bool
) -> tuple[NDArray, dict[str, NDArray], dict[str, object], NDArray]:
    """Positions, channels and facts in the order of the file's rows, and a sample of its points.

    `mirror` is the coordinate to negate, and `rotations` is as in `read_tracks`.
    """
    (frames, count, width), rig, pelvis = clip.shape, joint_map.rig, joint_map.pelvis
    signs = np.array([-1 if axis == mirror else 1 for axis in range(3)], np.float32)
    if mirror is not None:
        rig, pelvis = (
            rig and replace(rig, rest=rig.rest * signs),
            pelvis and replace(pelvis, mirrored=False),
        )
        joint_map = replace(joint_map, rig=rig, pelvis=pelvis)
    if is_calibrated := bool(pelvis and pelvis.has_one_arm):  # its blocks can be read twice
        joint_map = calibrated(joint_map, clip_sample(clip, joint_map) * signs)
    is_turned = width == WITH_ROTATION  # rotations also place some joints, so they are always read
    positions = np.empty((frames, len(joint_map.body.joints), 3), np.float32)
    channels = {}
    if is_turned and rotations:
        channels["rotations"] = np.empty((*positions.shape[:2], 4), np.float32)
    if clip.confidence is not None or width == WITH_CONFIDENCE:
        channels["confidence"] = np.empty(positions.shape[:2], np.float32)

    samples, done, origin = [np.empty((0, count, 3), np.float32)], 0, None
    for block in _small_blocks(clip, joint_map, is_turned):
        rows = slice(done, done := done + len(block))
        points = block[..., :3] if mirror is None else block[..., :3] * signs
        if origin is None:
            origin = _origin(sample_of(points, joint_map)[:, joint_map.used()])
        if origin is not None and origin.any():
            points = np.where(points.any(axis=2, keepdims=True), points - origin, np.nan)
        points, turns = points.astype(np.float32, copy=False), None
        if is_turned:
            turns = block[..., 3:] if mirror is None else reflected(block[..., 3:], mirror)
            if not is_calibrated and (is_calibrated := origin is not None):
                sample = sample_of(np.concatenate([points, turns], axis=2), joint_map)
                joint_map = calibrated(joint_map, sample[..., :3], sample[..., 3:])
            if rotations:
                channels["rotations"][rows] = joint_map.rotations(points, turns)
        joints = points if joint_map is IDENTITY else joint_map.positions(points, turns)
        if not (finite := np.isfinite(joints)).all():
            joints = np.where(finite.all(axis=2, keepdims=True), joints, np.nan)
        positions[rows] = joints
        if "confidence" in channels:
            scores = block[..., 3] if clip.confidence is None else clip.confidence[rows]
            channels["confidence"][rows] = joint_map.confidence(scores)
        samples.append(sample_of(points, joint_map))

    sample = sample_of(np.concatenate(samples), joint_map)
    if rotations and not is_calibrated and len(sample):
        joint_map = calibrated(joint_map, sample)
    turns = joint_map.turns if rotations and joint_map.body.is_built_in else None
    facts: dict[str, object] = {
        "turns": None
        if turns is None or abs(turns[:, :3]).max() < 1e-4
        else turns.round(5).tolist(),
        "origin": origin.tolist() if origin is not None and origin.any() else None,
        "rest": None if joint_map.rest is None else joint_map.rest.tolist(),
        "lacks": joint_map.lacks or None,
        "rigged": is_turned or None,
    }
    return positions, channels, facts, sample * signs


def _origin(poses: NDArray) -> NDArray[np.float64] | None:
    """A whole-numbered place near a person in map coordinates, else 0; None if nobody is seen."""
    is_seen = np.isfinite(poses).all(axis=2) & poses.any(axis=2)
    if not is_seen.any():
        return None
    fullest = is_seen.sum(axis=1).argmax()
    points = np.sort(poses[fullest, is_seen[fullest]], axis=0).astype(np.float64)
    middle, size = points[len(points) // 2], (points[-1] - points[0]).max()
    return np.where(np.abs(middle) > limits.FAR_SIZES * (size or np.inf), np.rint(middle), 0.0)
