"""Axes, bones and body size.

Cleaning holds poses as planes, (3, T, J), so that numpy's inner loops are long. It uses only
operations that IEEE 754 rounds exactly, in a fixed order, so every CPU gives the same bits.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.pose.track import Axis

Floats = NDArray[np.float32]

# The rotation that takes each up axis to +y. It turns about x, or about z when x is up.
_TO_Y_UP = {
    "+y": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "-y": ((1, 0, 0), (0, -1, 0), (0, 0, -1)),
    "+z": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "-z": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
    "+x": ((0, -1, 0), (1, 0, 0), (0, 0, 1)),
    "-x": ((0, 1, 0), (-1, 0, 0), (0, 0, 1)),
}


def rotated_planes(poses: Floats, source_up: Axis, target_up: Axis) -> Floats:
    """(T, J, 3) poses as new (3, T, J) planes, with `source_up` turned to `target_up`."""
    planes = np.empty((3, *poses.shape[:2]), np.float32)
    for plane, (axis, sign) in zip(planes, _source_axes(source_up, target_up), strict=True):
        np.multiply(poses[..., axis], sign, out=plane)
    return planes


def turned(points: NDArray[Any], source_up: Axis, target_up: Axis = "+y") -> NDArray[Any]:
    """(..., 3) points with `source_up` turned to `target_up`. It is exact, and never mirrors."""
    axes = _source_axes(source_up, target_up)
    return np.stack([points[..., axis] * sign for axis, sign in axes], axis=-1)


@cache
def _source_axes(source_up: Axis, target_up: Axis) -> list[tuple[int, int]]:
    rotation = np.transpose(_TO_Y_UP[target_up]) @ _TO_Y_UP[source_up]
    return [(int(np.abs(row).argmax()), int(row.sum())) for row in rotation]


def norms(planes: Floats) -> Floats:
    x, y, z = planes * planes
    return np.sqrt(x + y + z)


def bone_vectors(planes: Floats, body: Body) -> Floats:
    """Bone b ends at joint b + 1."""
    return planes[..., 1:] - planes.take(body.parents[1:], axis=2)


def canonical_metres(body: Body) -> Floats:
    return np.array(body.lengths[1:], np.float32)


def at_rows(planes: NDArray[Any], rows: NDArray[np.intp]) -> NDArray[Any]:
    """Each joint from its own row: `rows` is (n, J)."""
    joints = rows.shape[1]
    return planes.reshape(len(planes), -1).take(rows * joints + np.arange(joints), axis=1)


def row_medians(values: Floats) -> Floats:
    """The lower median of each row's numbers; NaN if it has none."""
    counts = (~np.isnan(values)).sum(axis=1)
    return np.sort(values, axis=1)[np.arange(len(values)), (counts - 1) // 2]


def with_canonical_bones(planes: Floats, body: Body) -> Floats:
    """Keep the pelvis and each bone's direction. Joints beyond a missing one become missing."""
    bones = bone_vectors(planes, body)
    bones *= canonical_metres(body) / norms(bones)
    rebuilt = planes.copy()
    for bone, parent in enumerate(body.parents[1:]):
        rebuilt[..., bone + 1] = rebuilt[..., parent] + bones[..., bone]
    return rebuilt
