"""Look ahead along a limb: can every joint below this one still come within the tolerance?

A bone cannot stretch, so it cannot undo the part of its parent's error that lies along it.
"""

import math

import numpy as np

from posetok.codec.compact.grid import BONE_LENGTHS, GRID_SIZES, GRID_STARTS, JOINT_COUNT, PARENTS
from posetok.codec.search.curve import NEIGHBOURS, Curve
from posetok.codec.search.jit import kernel
from posetok.codec.search.lattice import nearest, neighbour, position

_RADII = 1000 * np.array(BONE_LENGTHS)
_SIZES, _STARTS, PARENT_OF = np.array(GRID_SIZES), np.array(GRID_STARTS), np.array(PARENTS)


@kernel
def use_bone(c: Curve, joint: int) -> None:
    c.radius, c.first_row = _RADII[joint], _STARTS[joint]


@kernel
def point_at_height(c: Curve, joint: int, z: float) -> int:
    """A point from which the walk to anything at this height is short."""
    return min(max(int((1 - z / c.radius) / 2 * _SIZES[joint]), 0), _SIZES[joint] - 1)


@kernel
def safe_point(c: Curve, joint: int, frame: int, px: float, py: float, pz: float) -> int:
    """With the parent at p: a point that lets this joint and all below meet the tolerance, or -1.

    This leaves the lattice of some bone below in use.
    """
    truth = c.truth
    x, y, z = truth[joint, frame, 0], truth[joint, frame, 1], truth[joint, frame, 2]
    use_bone(c, joint)
    closest = nearest(c, x - px, y - py, z - pz, point_at_height(c, joint, z - pz))
    for which in range(-1, NEIGHBOURS):
        use_bone(c, joint)
        point = closest if which < 0 else neighbour(c, closest, which)
        qx, qy, qz = position(c, point)
        scale = c.radius / math.sqrt(qx * qx + qy * qy + qz * qz)
        qx, qy, qz = px + scale * qx, py + scale * qy, pz + scale * qz
        error = math.sqrt((qx - x) * (qx - x) + (qy - y) * (qy - y) + (qz - z) * (qz - z))
        safe = error <= c.tolerance
        for child in range(joint + 1, JOINT_COUNT):
            if safe and PARENT_OF[child] == joint:
                safe = safe_point(c, child, frame, qx, qy, qz) >= 0
        if safe:
            return point
    return -1


@kernel
def curve_is_safe(c: Curve, joint: int) -> bool:
    """Whether the joints below can meet the tolerance in every frame of the traced curve."""
    truth, misses, safe = c.truth, c.misses, True
    for child in range(joint + 1, JOINT_COUNT):
        for frame in range(c.frames):
            if safe and PARENT_OF[child] == joint:
                x = truth[joint, frame, 0] - misses[frame, 0]
                y = truth[joint, frame, 1] - misses[frame, 1]
                z = truth[joint, frame, 2] - misses[frame, 2]
                safe = safe_point(c, child, frame, x, y, z) >= 0
    use_bone(c, joint)
    return safe
