"""The directions that a bone can take in the `compact` grammar. They are part of the format."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.pose.body import JOINTS

GRID_VERSION = 1
GRID_RADIUS = 2**14

_SIZES = {
    "hip": 1800,
    "knee": 5400,
    "ankle": 5400,
    "spine": 3200,
    "thorax": 3200,
    "nose": 1800,
    "head_top": 1200,
    "shoulder": 1800,
    "elbow": 4000,
    "wrist": 3200,
}
# Indexed by joint: the number of points in the grid of the bone that ends there.
GRID_SIZES = (0, *(_SIZES[joint.removeprefix("l_").removeprefix("r_")] for joint in JOINTS[1:]))
# Where each joint's points start in `all_points()`.
GRID_STARTS = tuple(sum(GRID_SIZES[:joint]) for joint in range(len(JOINTS)))


def exact_lattice(size: int) -> NDArray[np.float64]:
    """A Fibonacci lattice on a sphere, from +z to -z."""
    index = np.arange(size)
    z = 1 - (2 * index + 1) / size
    angle = index * (np.pi * (3 - np.sqrt(5)))
    ring = np.sqrt(1 - z * z)
    return GRID_RADIUS * np.stack([ring * np.cos(angle), ring * np.sin(angle), z], axis=1)


@cache
def lattice(size: int) -> NDArray[np.int32]:
    # No coordinate is near a half, so whole numbers come out the same from any sine and cosine.
    return np.rint(exact_lattice(size)).astype(np.int32)


@cache
def all_points() -> NDArray[np.float64]:
    """Every joint's lattice, one after the other."""
    return np.concatenate([lattice(size) for size in GRID_SIZES[1:]], dtype=np.float64)
