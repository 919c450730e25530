"""Axes, bones and body size.

Cleaning holds poses as planes, (3, T, J), so that numpy's inner loops are long. It uses only
operations that IEEE 754 rounds exactly, in a fixed order, so every CPU gives the same bits.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.body.rotations import UP_TO_Y, inverse, multiply, to_matrix
from posetok.pose.track import Axis

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

# A root that was fixed, and then saved with few digits or averaged from two hips, moves less.
STILL_METRES = 0.001


def turned(points: NDArray[Any], source_up: Axis, target_up: Axis = "+y") -> NDArray[Any]:
    """(..., 3) points with `source_up` turned to `target_up`. It is exact, and never mirrors."""
    result = np.empty(points.shape, points.dtype)
    for at, (axis, sign) in enumerate(_source_axes(source_up, target_up)):
        np.multiply(points[..., axis], sign, out=result[..., at])
    return result


def turned_rotations(rotations: Floats, source_up: Axis, target_up: Axis = "+y") -> Floats:
    """The rotations that go with `turned` points. Their rest pose stays as it is."""
    if source_up == target_up:
        return rotations
    return multiply(_turn(source_up, target_up), rotations).astype(np.float32)


def rotated_planes(poses: Floats, source_up: Axis, target_up: Axis) -> Floats:
    """(T, J, 3) poses, `turned`, as new (3, T, J) planes."""
    planes = np.empty((3, *poses.shape[:2]), np.float32)
    for plane, (axis, sign) in zip(planes, _source_axes(source_up, target_up), strict=True):
        np.multiply(poses[..., axis], sign, out=plane)
    return planes


def _turn(source_up: Axis, target_up: Axis) -> NDArray[np.float64]:
    return multiply(inverse(UP_TO_Y[target_up]), UP_TO_Y[source_up])


@cache
def _source_axes(source_up: Axis, target_up: Axis) -> list[tuple[int, int]]:
    rows = np.rint(to_matrix(_turn(source_up, target_up)))
    return [(int(np.abs(row).argmax()), int(row.sum())) for row in rows]


def as_planes(poses: NDArray[Any]) -> NDArray[Any]:
    """A view of (..., J, 3) poses as (3, n, J) planes."""
    return poses.reshape(-1, *poses.shape[-2:]).transpose(2, 0, 1)


def norms(planes: Floats) -> Floats:
    x, y, z = planes * planes
    return np.sqrt(x + y + z)


def bone_vectors(planes: Floats, body: Body) -> Floats:
    """Bone b ends at joint b + 1."""
    return planes[..., 1:] - planes.take(body.parents[1:], axis=2)


def canonical_metres(body: Body) -> Floats:
    return np.array(body.lengths[1:], np.float32)


@cache
def is_kind(body: Body, kind: str) -> Flags:
    """(J,) which joints are of this kind."""
    return np.array([each == kind for each in body.kinds])


@cache
def is_rigid(body: Body) -> Flags:
    """Which bones have a length, and keep it."""
    return (canonical_metres(body) > 0) & ~is_kind(body, "slide")[1:]


def body_sizes(lengths: Floats, usual: Floats, body: Body) -> Floats:
    """For each row of (n, bones) lengths, how many times `usual` they are; NaN if none shows it."""
    telling = is_rigid(body) & ~is_kind(body, "finger")[1:]
    if not telling.any():
        return np.full(len(lengths), np.nan, np.float32)
    return row_medians(lengths / usual if telling.all() else lengths[:, telling] / usual[telling])


def at_rows(planes: NDArray[Any], rows: NDArray[np.intp]) -> NDArray[Any]:
    """Each joint from its own row: `rows` is (n, J)."""
    joints = rows.shape[1]
    return planes.reshape(len(planes), -1).take(rows * joints + np.arange(joints), axis=1)


def row_medians(values: Floats) -> Floats:
    """The lower median of each row's numbers; NaN if it has none."""
    counts = (~np.isnan(values)).sum(axis=1)
    return np.sort(values, axis=1)[np.arange(len(values)), (counts - 1) // 2]


def with_canonical_bones(planes: Floats, body: Body) -> Floats:
    return with_bones(planes, body, canonical_metres(body))


@np.errstate(all="ignore")
def with_bones(planes: Floats, body: Body, lengths: Floats) -> Floats:
    """Keep the root, each bone's direction, and each slide. Joints beyond a NaN become NaN."""
    bones = bone_vectors(planes, body)
    stretches = lengths / norms(bones)
    stretches[:, ~is_rigid(body)] = is_kind(body, "slide")[1:][~is_rigid(body)]
    bones *= stretches
    rebuilt = planes.copy()
    for bone, parent in enumerate(body.parents[1:]):
        rebuilt[..., bone + 1] = rebuilt[..., parent] + bones[..., bone]
    return rebuilt


@np.errstate(all="ignore")
def travel_scale(poses: Floats, body: Body) -> np.float32:
    """The canonical legs' length over those of (n, J, 3) poses in metres.

    A path that is multiplied by it fits the canonical steps. Without legs, all bones decide.
    """
    if not len(poses):
        return np.float32(1)
    lengths = row_medians(norms(bone_vectors(as_planes(poses), body)).T)
    legs = sum(lengths[joint - 1] for joint in body.leg_joints)
    if legs > 0:
        return np.float32(np.float32(len(body.legs) * body.leg_length) / legs)
    size = body_sizes(lengths[None], canonical_metres(body), body)[0]
    return np.float32(1 / size if size > 0 else 1)


def moves(path: Floats, body: Body) -> bool:
    """Whether a joint's (n, 3) places, in metres, differ. NaN is passed over."""
    path = path[np.isfinite(path[:, 0])]
    return bool(len(path)) and bool(np.ptp(path, axis=0).max() > STILL_METRES * body.size)
