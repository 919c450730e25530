"""The way in: from any supported file and the user's declarations to validated tracks."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from posetok.body.body import H36M17, Body, Rig
from posetok.body.mapping import IDENTITY, JointMap, map_joints
from posetok.body.names import SKELETONS, skeleton_names, skeletons_of
from posetok.body.retarget import calibrated
from posetok.body.rotations import reflected
from posetok.errors import DataError, UsageError
from posetok.pose.physique import Physique, check_declarations, check_up
from posetok.pose.track import Axis, Tally, Track, TrackId, Units
from posetok.readers import limits
from posetok.readers.clip import WITH_CONFIDENCE, WITH_ROTATION, Clip
from posetok.readers.keys import NO_RATE, check_pose_shape, clip_timing
from posetok.readers.registry import kind_of, open_clips, reader_for, settings_for, track_suffix
from posetok.readers.scores import track_confidence, track_presence
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files import rate_table, side_folders

_UNDECLARED = {
    "units": "the units are not declared. Give --units m, cm, mm or relative",
    "up": "the up axis is not declared. Give --up +y, -y, +z, -z, +x or -x",
    "fps": NO_RATE,
}
_FILES_ASKED = 5  # of each kind, about what they state
_SAMPLE_FRAMES = 48
_PROBES = 6  # points that tell whether somebody is in a frame
_COARSEST_GRID = 0.01  # of the body's size


class RigMotion(NamedTuple):
    """In the file's own axes and units."""

    rig: Rig
    positions: NDArray  # (frames, joints, 3)
    rotations: NDArray  # (frames, joints, 4), in the world and away from the rest pose
    fps: float | None
    units: Units | None
    up: Axis | None


def track_stem(file_name: str) -> str | None:
    """The name without its container's suffix, or None if it is not a track file."""
    suffix = track_suffix(file_name)
    return file_name[: -len(suffix)] if suffix else None


def read_tracks(
    path: Path,
    video_id: str,
    settings: SourceSettings,
    tally: Tally,
    body: Body = H36M17,
    rows: range | None = None,
    *,
    rotations: bool = True,
    failed: Callable[[TrackId, DataError], None] | None = None,
    wanted: Callable[[TrackId], bool] | None = None,
    videos: Collection[str] | None = None,
) -> Iterator[Track]:
    """Each video and person in the file, once. Ids that the file states replace `video_id`.

    A bad clip in a file of many is handed to `failed`, if that is given, and the rest are read.
    `rotations=False` leaves out rotations and the rest pose, and gives the same positions.
    `videos` picks tracks by their own id or their video's, and each must be there.
    """
    settings, seen = settings_for(path.name, settings), set[TrackId]()
    kind, names = kind_of(path.name, settings.preset), set[str]()
    find_rows = getattr(reader_for(path.name, settings.preset).load(), "video_rows", None)
    parts = (videos and find_rows and find_rows(path, settings, videos)) or [rows]
    for clip in chain.from_iterable(open_clips(path, settings, body, part) for part in parts):
        track_id = TrackId(clip.video_id or video_id, clip.suffix)
        if (name := track_id.name) in names:
            raise DataError(f"two of its tracks would both have the id {name!r}. Rename one")
        names.add(name)
        is_picked = videos is None or name in videos or track_id.video in videos
        if not is_picked or (wanted and not wanted(track_id)):
            continue
        seen.add(track_id)
        prefix = "" if name == video_id else f"{name}: "
        notes = Tally(tally.counts)
        clip = replace(clip, facts={"source": kind, **clip.facts})
        try:
            tracks = [_assembled(clip, track_id.video, settings, notes, body, rotations)]
        except DataError as error:
            if not prefix:
                raise
            if failed is None:
                raise DataError(f"{prefix}{error}") from error
            failed(track_id, error)
            continue
        tally.warnings += [prefix + warning for warning in notes.warnings]
        yield tracks.pop()  # no reference stays here while the next one loads
    if absent := set(videos or ()) - {name for each in seen for name in (each.name, each.video)}:
        raise DataError(
            f"it has no video {min(absent)!r}. Its ids look like {min(names, default=video_id)!r}"
        )


def read_rigs(path: Path, settings: SourceSettings) -> Iterator[RigMotion]:
    """Each clip of a file that has a skeleton of its own, with all of that skeleton's joints."""
    settings = settings_for(path.name, settings)
    for clip in open_clips(path, settings):
        if clip.error:
            raise clip.error
        if clip.rig is None:
            raise DataError("it has no skeleton of its own. Give a BVH, glTF, FBX or URDF file")
        points = np.concatenate([np.empty((0, *clip.shape[1:]), np.float32), *clip.read()])
        fps, units, up = clip.fps or settings.fps, clip.units or settings.units, settings.up
        yield RigMotion(clip.rig, points[..., :3], points[..., 3:], fps, units, up or clip.up)


def array_track(
    points: ArrayLike, video_id: str, settings: SourceSettings, tally: Tally, body: Body = H36M17
) -> Track:
    """A track from (time, joint, xyz) in memory, mapped and checked as a file's would be."""
    try:
        array = np.asarray(points)
        array = array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (ValueError, TypeError) as error:
        raise DataError(f"expected an array of numbers: {error}") from error
    axes = (settings.axes or "time,joint,xyz").split(",")
    if array.ndim != 3 or len(axes) != 3:
        raise DataError(
            f"expected one person's array with the axes time, joint and xyz, got {array.shape}"
        )
    array = array.transpose([axes.index(name) for name in ("time", "joint", "xyz")])
    check_pose_shape(array.shape, f"the array has shape {array.shape}", settings)
    return _assembled(Clip(array.shape, [array]), video_id, settings, tally, body, rotations=True)


def require_declarations(settings: SourceSettings, paths: Iterable[Path]) -> None:
    """Refuse to start when none of these files can be read without more being declared.

    If some can, the others are named at once, and then fail one by one.
    """
    kinds: dict[str, list[Path]] = {}
    for path in paths:
        if track_suffix(path.name):
            files = kinds.setdefault(kind_of(path.name, settings.preset), [])
            files += [path] * (len(files) < _FILES_ASKED)
    lacks = {files[0]: _undeclared(files, settings) for files in kinds.values()}
    if lacks and all(lacks.values()):
        problems = [text for key, text in _UNDECLARED.items() if key in chain(*lacks.values())]
        advice = "--source sets what a known tool fixes; `posetok inspect FILE` suggests the flags"
        raise UsageError("\n".join([*problems, advice]))
    for path in filter(lacks.get, lacks):
        logging.getLogger(__name__).warning(
            f"warning: {path} does not state its {' or '.join(lacks[path])}, so files like it will "
            "fail. `posetok inspect DIR` writes a config with a [[sources]] table for each kind"
        )
    if settings.fps_json is not None:
        rate_table(settings.fps_json)
    for folder in side_folders(settings):
        if not folder.path.is_dir():
            raise UsageError(f"source.{folder.kind}_dir is {folder.path}, which is not a folder")


def _undeclared(files: list[Path], settings: SourceSettings) -> list[str]:
    """What is neither declared nor stated by any of these files, which are of one kind."""
    reader = reader_for(files[0].name, settings.preset)
    keys = [key for key in Clip((), []).lacks(settings) if key not in reader.states]
    for path in files if reader.may_state else ():
        try:
            clip = next(open_clips(path, settings), None) if keys else None
        except (DataError, OSError):
            return []  # reading it gives the deeper cause
        keys = min(keys, clip.lacks(settings) if clip and not clip.error else [], key=len)
    return keys


def _assembled(
    clip: Clip, video_id: str, settings: SourceSettings, tally: Tally, body: Body, rotations: bool
) -> Track:
    """The body is judged before the clock, so that a refusal names the deepest cause."""
    if clip.error:
        raise clip.error
    clip, joint_map = mapped(_overruled(clip, settings), settings, body)
    units, up = clip.units or settings.units, settings.up or clip.up
    if units is None or up is None:
        raise DataError("; and ".join(_UNDECLARED[key] for key in clip.lacks(settings)))
    mirror = (1 if up[1] == "x" else 0) if settings.mirrored else None
    positions, channels, facts, sample = _joints(clip, joint_map, mirror, rotations)
    if (declared := settings.units) and declared != units:
        physique = Physique.of(sample, joint_map) if settings.checks else None
        warning = f"using the file's own unit, {units}, not --units {declared}"
        if physique and physique.fits(declared) and not physique.fits(units):
            warning = f"using --units {declared}, as the file's own, {units}, fits no person"
            units = declared
        tally.warnings.append(warning)
    if settings.checks:
        _check_precision(sample[:, joint_map.used()], facts["origin"])
        check_declarations(sample, joint_map, units, mirrored=settings.mirrored)
    if (clip.stated_frames or 0) > clip.shape[0]:
        tally.warnings.append(
            f"its header states {clip.stated_frames} frames, but it holds {clip.shape[0]}"
        )
    never = sorted({*joint_map.absent, *joint_map.guessed}.difference(joint_map.lacks))
    if never and (clip.names or clip.rig):  # a name may not have been understood
        tally.warnings.append(f"it never has {', '.join(body.joints[j] for j in never)}")
    tally.warnings += clip.warnings

    timing = clip_timing(clip, video_id, settings, tally)
    if timing.places is not None:
        order = np.argsort(timing.places)
        positions, channels = positions[order], {n: each[order] for n, each in channels.items()}
    track_id = TrackId(video_id, clip.suffix)
    own_scores = channels.pop("confidence", None)
    scores = track_confidence(own_scores, clip, track_id, joint_map, timing, settings, tally)
    facts |= {"smooth": settings.tool_has("smooth") or None, **clip.facts}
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


def mapped(clip: Clip, settings: SourceSettings, body: Body) -> tuple[Clip, JointMap]:
    """The clip, with its frames still to be read, and how its points become the body's joints."""
    if not (names := clip.rig.names if clip.rig else clip.names):
        return clip, map_joints(_unnamed(clip, settings, body), settings.joints, body)
    find = partial(
        map_joints, names, settings.joints, body, rig=clip.rig, mirrored=settings.mirrored
    )
    if (joint_map := find()).pelvis is None:
        return clip, joint_map
    # Which markers are used depends on how often each was seen.
    if isinstance(clip.blocks, Iterator):
        clip = replace(clip, blocks=list(clip.blocks))
    seen = sum((np.isfinite(b[..., 0]).sum(axis=0) for b in clip.read()), np.zeros(clip.shape[1]))
    return clip, find(seen=(seen / clip.shape[0]).tolist()) if seen.any() else joint_map


def _unnamed(clip: Clip, settings: SourceSettings, body: Body) -> Sequence[str]:
    """Names for points that have only an order."""
    count, skeleton = clip.shape[1], clip.skeleton or settings.skeleton
    if skeleton is None and settings.joints:
        return [str(index) for index in range(count)]
    if skeleton is None and not body.is_built_in:
        if count != len(body.joints):
            raise DataError(f"expected the {len(body.joints)} joints of {body.name}, got {count}")
        return body.joints
    if (skeleton := skeleton or "h36m17") not in skeletons_of(count):
        fits = " or ".join(f"--skeleton {name}" for name in skeletons_of(count))
        raise DataError(
            f"expected the {len(SKELETONS[skeleton])} joints of {skeleton}, got {count} in "
            f"{clip.shape} (time, joint, xyz). {f'Give {fits}, map' if fits else 'Map'} them "
            "under [source.joints], or declare another axis order with --set source.axes=…"
        )
    return skeleton_names(skeleton, count)


def _small_blocks(clip: Clip, joint_map: JointMap | None) -> Iterator[NDArray]:
    step = max(1, limits.BLOCK_VALUES // (3 * clip.shape[1]))
    blocks = clip.read(joint_map.used() if joint_map else ())
    return (block[at : at + step] for block in blocks for at in range(0, len(block), step))


def clip_sample(clip: Clip, joint_map: JointMap | None) -> NDArray:
    """The points in a few frames of the whole clip. It uses up the clip's blocks."""
    samples = [_sample_of(b[..., :3], joint_map) for b in _small_blocks(clip, joint_map)]
    return _sample_of(np.concatenate([np.empty((0, clip.shape[1], 3)), *samples]), joint_map)


def _sample_of(points: NDArray, joint_map: JointMap | None) -> NDArray:
    """A few frames, spread over those that have a person in them."""
    used = joint_map.used() if joint_map else range(points.shape[1])
    probes = points[:, used[:: len(used) // _PROBES + 1], 0]
    seen = np.flatnonzero((np.isfinite(probes) & (probes != 0)).any(axis=1))
    return points[seen[:: len(seen) // _SAMPLE_FRAMES + 1]]


@np.errstate(over="ignore", invalid="ignore")
def _joints(
    clip: Clip, joint_map: JointMap, mirror: int | None, rotations: bool
) -> tuple[NDArray, dict[str, NDArray], dict[str, Any], NDArray]:
    """Positions, channels and facts in the order of the file's rows, and a sample of its points.

    `mirror` is the coordinate to negate, and `rotations` is as in `read_tracks`.
    """
    (frames, count, width), rig, pelvis = clip.shape, joint_map.rig, joint_map.pelvis
    signs = np.array([-1 if axis == mirror else 1 for axis in range(3)], np.float32)
    if mirror is not None:
        rig = rig and replace(rig, rest=rig.rest * signs)
        joint_map = replace(joint_map, rig=rig, pelvis=pelvis and replace(pelvis, mirrored=False))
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
    for block in _small_blocks(clip, joint_map):
        rows = slice(done, done := done + len(block))
        points = block[..., :3] if mirror is None else block[..., :3] * signs
        if origin is None:
            origin = _origin(_sample_of(points, joint_map)[:, joint_map.used()])
        if origin is not None and origin.any():
            points = np.where(points.any(axis=2, keepdims=True), points - origin, np.nan)
        points, turns = points.astype(np.float32, copy=False), None
        if is_turned:
            turns = block[..., 3:] if mirror is None else reflected(block[..., 3:], mirror)
            if not is_calibrated and (is_calibrated := origin is not None):
                sample = _sample_of(np.concatenate([points, turns], axis=2), joint_map)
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
        samples.append(_sample_of(points, joint_map))

    sample = _sample_of(np.concatenate(samples), joint_map)
    if rotations and not is_calibrated and len(sample):
        joint_map = calibrated(joint_map, sample)
    facts: dict[str, Any] = {"lacks": joint_map.lacks or None, "rigged": is_turned or None}
    facts["guessed"] = joint_map.guessed or None
    turns = joint_map.turns if rotations and joint_map.body.is_built_in else None
    if turns is not None and abs(turns[:, :3]).max() >= 1e-4:
        facts["turns"] = turns.round(5).tolist()
    facts["origin"] = origin.tolist() if origin is not None and origin.any() else None
    facts["rest"] = None if joint_map.rest is None else joint_map.rest.tolist()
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
