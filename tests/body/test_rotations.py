import numpy as np
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation, Slerp

from posetok.body import rotations as r

A, B = Rotation.random(200, rng=0), Rotation.random(200, rng=1)
V, W = np.random.default_rng(0).normal(size=(2, 200, 3))


def assert_same(quaternions, expected):
    assert_allclose(Rotation.from_quat(quaternions).as_matrix(), expected.as_matrix(), atol=1e-9)


def test_the_algebra_is_scipys():
    a, b = A.as_quat(), B.as_quat()
    assert_same(r.multiply(a, r.inverse(b)), A * B.inv())
    assert_same(r.from_rotvec(A.as_rotvec()), A)
    assert_same(r.from_matrix(A.as_matrix()), A)
    assert_allclose(r.to_matrix(a), A.as_matrix(), atol=1e-12)
    assert_allclose(r.to_rotvec(a), A.as_rotvec(), atol=1e-12)
    assert_allclose(r.rotate(a, V), A.apply(V), atol=1e-12)
    assert_allclose(r.angle_between(a, -b), (A.inv() * B).magnitude(), atol=1e-12)
    assert_same(r.slerp(a[0], a[1], np.array([0, 0.3, 1])), Slerp([0, 1], A[:2])([0, 0.3, 1]))
    assert_allclose(r.rotate(r.reflected(a), V * [-1, 1, 1]), A.apply(V) * [-1, 1, 1], atol=1e-12)


def test_the_trigonometry_is_the_systems():
    y, x = np.append(V[:, :2], [[0, 0], [0, -1], [1, 0], [-1e-9, -1]], axis=0).T
    assert_allclose(r.arc_tangent(y, x), np.arctan2(y, x), atol=1e-14)
    assert_allclose(r.about(r.X, 18 * y).T[[0, 3]], [np.sin(9 * y), np.cos(9 * y)], atol=1e-13)


def test_swings_and_alignments():
    for ends in (W, -V):
        assert_allclose(r.rotate(r.swing_between(V, ends), r.normalized(V)), r.normalized(ends))
    assert_allclose(r.twist_angle(r.swing_between(V, W), r.normalized(V)), 0, atol=1e-12)
    assert_same(r.aligning(V, W, 2 * A.apply(V), A.apply(W + V)), A)
    for axis, turn in r.UP_TO_Y.items():
        up = np.eye(3)["xyz".index(axis[1])] * int(f"{axis[0]}1")
        assert_allclose(r.rotate(turn, up), [0, 1, 0], atol=1e-15)


def test_signs_do_not_matter_and_nan_stays_nan():
    path = r.about((0, 1, 0), np.linspace(-1, 1, 41))
    flipped = path * np.random.default_rng(0).choice([-1, 1], (41, 1))
    assert_allclose(np.abs(r.dot(r.continuous(flipped), path).sum()), 41)
    unknown = np.full(3, np.nan)
    assert np.isnan([r.from_rotvec(unknown), r.swing_between(V[0], 0 * V[0])]).all()


def test_matrices_of_half_turns_and_the_median_of_what_is_known():
    turns = Rotation.create_group("O")
    assert_same(r.from_matrix(turns.as_matrix().round()), turns)
    values = np.array([[3, np.nan], [np.nan, np.nan], [1, np.nan], [2, np.nan], [9, np.nan]])
    assert_allclose([r.median(values), r.median(values, lower=True)], [[3, np.nan], [2, np.nan]])
