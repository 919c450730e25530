import hashlib
from itertools import permutations

import numpy as np
import pytest
from scipy.spatial import ConvexHull

from posetok.body.body import H36M17
from posetok.codec.compact import (
    GRID_RADIUS,
    GRID_SIZES,
    all_points,
    lattice,
    neighbours,
)
from posetok.codec.registry import METHODS
from twins.compact import grid_point

each_size = pytest.mark.parametrize("size", sorted(set(GRID_SIZES[1:])))


def test_golden_points():
    assert (
        hashlib.sha256(all_points().astype("<i2").tobytes()).hexdigest()
        == "70039dab42aa2d1a88f05449c00abe868a46fd22aca9475fc67e39f72ac18244"
    )
    assert lattice(5000)[[0, 1, 2500, 4999]].tolist() == [
        [268, 0, 16382],
        [-395, 361, 16375],
        [14104, -8338, -3],
        [-253, 86, -16382],
    ]


@each_size
def test_any_sine_and_cosine_give_the_same_grid(size, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(np, "rint", lambda exact: np.abs(exact % 1 - 0.5) > 1e-6)
        assert lattice.__wrapped__(size).all()  # no coordinate is near a half
    assert lattice(size).tolist() == [grid_point(size, index) for index in range(size)]


@each_size
def test_neighbours_include_every_adjoining_point(size):
    """So a walk from neighbour to closer neighbour always ends at the nearest point."""
    triangles = ConvexHull(lattice(size)).simplices
    for corner, other in permutations(triangles.T, 2):
        assert (neighbours(size, 8)[corner] == other[:, None]).any(axis=1).all()


def test_no_hole_is_deeper_than_the_least_tolerance():
    for size, length in set(zip(GRID_SIZES[1:], H36M17.lengths[1:], strict=True)):
        nearest_face = -ConvexHull(lattice(size) / GRID_RADIUS).equations[:, 3].max()
        assert 1000 * length * np.sqrt(2 - 2 * nearest_face) < METHODS["compact"].floor[0] - 1
