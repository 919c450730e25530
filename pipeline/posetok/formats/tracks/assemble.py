"""From a clip and the user's declarations to a validated Track."""

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.tracks import limits
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.timing import clip_timing
from posetok.pose.body import JOINT_COUNT
from posetok.pose.skeletons import IDENTITY, SKELETONS, JointMap, map_joints
from posetok.pose.track import Tally, Track

NO_UNITS = "the units are not declared. Give --units m, cm, mm or relative"
NO_UP = "the up axis is not declared. Give --up +y, -y, +z, -z, +x or -x"


def assemble(clip: Clip, video_id: str, settings: SourceSettings, tally: Tally) -> Track:
    units = clip.units or settings.units
    if units is None or settings.up is None:
        raise DataError(NO_UP if units else NO_UNITS)
    if settings.units not in (None, units):
        tally.warnings.append(f"using the file's own unit, {units}, not --units {settings.units}")
    joint_map = _joint_map(clip, settings)
    timing = clip_timing(clip, video_id, settings, tally)
    positions, confidence = _joints(clip, joint_map, timing.places)
    track = Track(
        video_id + clip.suffix, positions, units, settings.up, timing.fps, timing.times, confidence
    )
    if settings.mirrored:
        positions[..., 1 if settings.up[1] == "x" else 0] *= -1
    return track


def _joint_map(clip: Clip, settings: SourceSettings) -> JointMap:
    count = clip.shape[1]
    if clip.names is not None:
        return map_joints(clip.names, settings.joints)
    if settings.joints and settings.skeleton is None:
        return map_joints([str(index) for index in range(count)], settings.joints)
    skeleton = settings.skeleton or "h36m17"
    if count != len(SKELETONS[skeleton]):
        fits = [f"--skeleton {name}" for name, names in SKELETONS.items() if len(names) == count]
        raise DataError(
            f"expected the {len(SKELETONS[skeleton])} joints of {skeleton}, got {count} in "
            f"{clip.shape} (time, joint, xyz). "
            + (f"Give {' or '.join(fits)}" if fits else "Map them under [source.joints]")
            + ", or declare another axis order with --set source.axes=…"
        )
    return map_joints(SKELETONS[skeleton], settings.joints)


def _joints(
    clip: Clip, joint_map: JointMap, places: NDArray | None
) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
    """Positions and confidence of the 17 joints, filled in a block at a time."""
    frames, count, width = clip.shape
    positions = np.empty((frames, JOINT_COUNT, 3), np.float32)
    confidence = np.empty((frames, JOINT_COUNT), np.float32) if width == 4 else None
    step, done = limits.BLOCK_VALUES // (count * width), 0
    for block in clip.blocks:
        for start in range(0, len(block), step):
            points = block[start : start + step]
            rows = slice(done, done + len(points))
            done = rows.stop
            with np.errstate(over="ignore", invalid="ignore"):
                joints = points[..., :3]
                if joint_map is not IDENTITY or count != JOINT_COUNT:
                    joints = joint_map.positions(joints)
            if not (finite := np.isfinite(joints)).all():
                joints = np.where(finite.all(axis=2, keepdims=True), joints, np.nan)
            where = rows if places is None else places[rows]
            positions[where] = joints
            if confidence is not None:
                confidence[where] = joint_map.confidence(points[..., 3])
    return positions, confidence
