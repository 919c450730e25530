"""BVH: a hierarchy of joints, and their rotations in each frame."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.mapping.hierarchy import Rig, hierarchy_points
from posetok.body.mapping.joint_map import Points
from posetok.errors import DataError
from posetok.pose.track import METRES_PER_UNIT, Axis, Units
from posetok.readers import limits
from posetok.readers.arrays.stored import damaged
from posetok.readers.clip import Clip
from posetok.readers.mocap.bvh_header import Header, Joint, Lines, read_header
from posetok.readers.mocap.bvh_motion import (
    Values,
    forward_kinematics,
    translation,
    value_blocks,
)
from posetok.readers.settings import SourceSettings
from posetok.readers.text import text_lines

_SAMPLE_FRAMES = 64
_LEG_METRES = (0.55, 1.15)  # thigh and shin, from a child's to a giant's
_LIMB_JOINTS = [side + joint for side in "lr" for joint in ("hip", "knee", "shoulder", "elbow")]


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    header, frames, sample = _survey(path)
    if frames < header.frames - 1:  # some writers count one too many
        raise damaged(f"its header states {header.frames:,} frames, but it holds {frames:,}")
    if not (header.fps or settings.fps or settings.fps_json):
        raise DataError("its Frame Time is 0. Give --fps")
    joints = _with_tips(header.joints)
    is_added = _positions_are_added(joints, sample)
    lengths = [_length(translation(joint, sample, is_added)) for joint in joints]
    rig = Rig([joint.name for joint in joints], [joint.parent for joint in joints], lengths)
    poses = forward_kinematics(joints, range(len(joints)), sample, is_added)

    people = _people(rig)
    for person, known in enumerate(people):
        # Fingers and the like are most of a rig, and are only worked out if they may be asked for.
        used = {index for weights in known.values() for index in weights}
        is_whole = all(name in known for name in _LIMB_JOINTS)
        asked = used if is_whole and not settings.joints else range(len(joints))
        wanted = sorted({above for joint in asked for above in rig.line(joint)})
        notes = []
        skips_first = frames > 2 and _begins_with_rest_pose(poses[:3, wanted])
        if skips_first:
            notes.append("frame 0 is a rest pose and not part of the motion, so it is left out")
        units = settings.units or _units(rig, known)
        if settings.units is None:
            taken = "a standard body's" if units == "relative" else f"a person's in {units}"
            notes.append(f"BVH states no unit. The skeleton's size is taken as {taken}")
        extra = f"its header states {header.frames:,} frames; all {frames:,} that it holds are read"
        yield Clip(
            (frames, len(wanted), 3),
            _blocks(path, replace(header, joints=joints), wanted, is_added, skips_first),
            suffix=f"_{person}" if len(people) > 1 else "",
            names=tuple(joints[index].name for index in wanted),
            known={n: {wanted.index(i): w for i, w in ws.items()} for n, ws in known.items()},
            units=units,
            up=_up(rig, joints, known, poses),
            fps=header.fps,
            notes=tuple(notes),
            warnings=(extra,) if frames > header.frames + 1 else (),
        )


def contents(path: Path) -> list[str]:
    header, frames, _ = _survey(path)
    names = [joint.name for joint in header.joints if not joint.is_end]
    rate = f" at {header.fps:g} fps" if header.fps else ""
    return [f"BVH: {frames:,} frames{rate}", f"{len(names)} joints: {', '.join(names)}"]


def _lines(path: Path) -> Lines:
    return ((n, line) for n, line in enumerate(text_lines(path), 1) if not line.isspace())


def _survey(path: Path) -> tuple[Header, int, Values]:
    """The header, how many frames really follow it, and the first few of them."""
    lines = _lines(path)
    header = read_header(lines)
    limits.check_limit(header.frames, limits.MAX_FRAMES, "frames in one video")
    first = list(islice(lines, _SAMPLE_FRAMES))
    frames = len(first) + sum(1 for _ in islice(lines, limits.MAX_FRAMES))
    limits.check_limit(frames, limits.MAX_FRAMES, "frames in one video")
    rows = first or [(0, "0 " * header.columns)]
    return header, frames, next(value_blocks(iter(rows), header.columns, range(header.columns)))


def _blocks(
    path: Path, header: Header, wanted: list[int], is_added: bool, skips_first: bool
) -> Iterator[NDArray]:
    columns = [column for index in wanted for column in header.joints[index].channels.values()]
    lines = (line for line in _lines(path) if line[0] > header.lines)
    for number, values in enumerate(value_blocks(lines, header.columns, columns or [0])):
        block = forward_kinematics(header.joints, wanted, values, is_added)
        if skips_first and number == 0:
            block[0] = np.nan  # and not removed, so that the frames keep their times
        yield block


def _with_tips(joints: list[Joint]) -> list[Joint]:
    """An End Site of no length is given its joint's offset, so that it turns with that joint."""
    return [
        replace(joint, offset=joints[joint.parent].offset)
        if joint.is_end and _length(joint.offset) <= 0.01 * _length(joints[joint.parent].offset)
        else joint
        for joint in joints
    ]


def _length(vectors: NDArray | tuple[float, ...]) -> float:
    """Of a vector, or the usual one of (3, n) vectors."""
    lengths = np.sqrt(np.square(np.array(vectors, np.float64)).sum(axis=0)).ravel()
    return float(np.nan_to_num(np.sort(lengths)[len(lengths) // 2], posinf=0))


def _positions_are_added(joints: list[Joint], sample: Values) -> bool:
    """Most writers put the whole offset into position channels, but some only its change."""
    are_shorter = [
        _length(translation(joint, sample, False)) < _length(joint.offset) / 4
        for joint in joints
        if joint.parent >= 0 and "yposition" in joint.channels and any(joint.offset)
    ]
    return len(are_shorter) > 2 and sum(are_shorter) > len(are_shorter) / 2


def _people(rig: Rig) -> list[Points]:
    """The joints under each root that has a person's limbs; without one, under the likeliest."""
    roots = [joint for joint, parent in enumerate(rig.parents) if parent < 0]
    ends = [*roots[1:], len(rig.parents)]
    found = [hierarchy_points(rig, range(*span)) for span in zip(roots, ends, strict=True)]
    return [points for points in found if "pelvis" in points] or [max(found, key=len)]


def _begins_with_rest_pose(poses: NDArray) -> bool:
    """Whether the first of three poses is a leap away from the other two."""
    with np.errstate(over="ignore", invalid="ignore"):
        leap, step = np.linalg.norm(np.diff(poses, axis=0), axis=2).max(axis=1)
        return bool(leap > 8 * step and leap > np.ptp(poses[1], axis=0).max() / 10)


def _units(rig: Rig, known: Points) -> Units:
    if "lankle" not in known:
        return "relative"
    (hip,), (ankle,) = known["lhip"], known["lankle"]
    leg = sum(rig.lengths[joint] for joint in rig.line(ankle)[len(rig.line(hip)) :])
    fits = (u for u, m in METRES_PER_UNIT.items() if _LEG_METRES[0] < leg * m < _LEG_METRES[1])
    return next(fits, "relative")


def _up(rig: Rig, joints: list[Joint], known: Points, poses: NDArray) -> Axis:
    """+y, as the format has it, unless the rig both rests and moves along +z, as Blender's do."""
    if "pelvis" not in known:
        return "+y"
    (pelvis,), (left,), (right,) = known["pelvis"], known["lshoulder"], known["rshoulder"]
    left_at, right_at, pelvis_at = (
        np.sum([joints[above].offset for above in rig.line(joint)], axis=0)
        for joint in (left, right, pelvis)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        moving = (poses[:, left] + poses[:, right] - 2 * poses[:, pelvis]).sum(axis=0)
    trunks = (left_at + right_at - 2 * pelvis_at, moving)
    return "+z" if all(z > abs(y) and z > abs(x) for x, y, z in trunks) else "+y"
