"""The directions that a bone can take in the `compact` grammar. They are part of the format."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17

JOINTS, PARENTS, BONE_LENGTHS = H36M17.joints, H36M17.parents, H36M17.lengths
JOINT_COUNT = len(JOINTS)

GRID_VERSION = 1
GRID_RADIUS = 2**14

_SIZES = {
    "hip": 1900,
    "knee": 5000,
    "ankle": 5000,
    "spine": 3200,
    "thorax": 3200,
    "nose": 1800,
    "head_top": 1200,
    "shoulder": 1900,
    "elbow": 3700,
    "wrist": 2800,
}
# Indexed by joint: the number of points in the grid of the bone that ends there.
GRID_SIZES = (0, *(_SIZES[joint.removeprefix("l_").removeprefix("r_")] for joint in JOINTS[1:]))
# Where each joint's points start in `all_points()`.
GRID_STARTS = tuple(sum(GRID_SIZES[:joint]) for joint in range(len(JOINTS)))


def exact_lattice(size: int) -> NDArray[np.float64]:
    """A Fibonacci lattice on a sphere, from +z to -z."""
    index = np.arange(size)
    # Starting a third of a step from each pole leaves smaller holes there than half a step.
    z = 1 - (6 * index + 2) / (3 * size - 1)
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


@cache
def neighbours(size: int, count: int) -> NDArray[np.int16]:
    """(size, count): the points around each point, with all whose cells touch its cell."""
    # The indices of neighbours differ by a Fibonacci number.
    steps = [1, 2]
    while steps[-1] ** 2 < 9 * size:
        steps.append(steps[-1] + steps[-2])
    others = np.arange(size)[:, None] + np.concatenate([steps, np.negative(steps)])
    distances = sum(
        np.square(axis.take(others, mode="clip") - axis[:, None]) for axis in lattice(size).T
    )
    # The index rides in the key, so that ties fall the same way in any sort.
    keys = np.where((others >= 0) & (others < size), distances * np.int64(size) + others, 2**62)
    return (np.sort(keys, axis=1)[:, :count] % size).astype(np.int16)
