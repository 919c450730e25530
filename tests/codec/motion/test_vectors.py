"""The kernels' arithmetic on eight frames at once, against numpy's on one at a time."""

import numpy as np

from posetok.body.rotations import angle_between, normalized, rotate, swing_between
from posetok.codec.jit import entry
from posetok.codec.motion import vectors as v
from posetok.codec.motion.job import ROW


@entry
def arithmetic(rows, results):
    x, y, z = v.read_vector(rows, 3)
    value = v.sqrt(x * x + 0.1 * y * y) / z - 3
    v.write(results, 0, (value, v.most(x, y), v.delayed(x, y), v.wrapped(10 * z)))
    return v.total(z)


@entry
def swung(rows, results):
    turn = v.swing((0.0, 1.0, 0.0), v.read_vector(rows, 0))
    v.write(results, 0, turn)
    v.write(results[4:], 0, v.rotate(turn, (1.0, 2.0, 3.0)))


def test_lanes_round_as_float32_does():
    rows, results = np.random.default_rng(0).normal(size=(2, 4, ROW)).astype(np.float32)
    rows[0, 5] = np.nan
    total, (x, y, z) = arithmetic(rows, results), rows[:3, 3:11]
    expected = np.sqrt(x * x + np.float32(0.1) * y * y) / z - 3, np.fmax(x, y), [x[7], *y[:7]]
    np.testing.assert_array_equal(results[:3, :8], expected)
    np.testing.assert_allclose(results[3, :8], np.angle(np.exp(10j * z)), atol=1e-5)
    assert total == ((z[0] + z[4]) + (z[2] + z[6])) + ((z[1] + z[5]) + (z[3] + z[7]))


def test_a_swing_is_the_decoders_also_at_and_near_a_reversal():
    rows, results = np.random.default_rng(0).normal(size=(2, 7, ROW)).astype(np.float32)
    rows[:3, :3] = np.transpose([(0, -2, 0), (1e-3, -1, 0), (0, 1, 0)])
    swung(rows, results)
    expected = swing_between((0, 1, 0), normalized(rows[:3, :8].T.astype(float)))
    assert angle_between(results[:4, :8].T, expected).max() < 1e-5
    np.testing.assert_allclose(results[4:, :8].T, rotate(expected, (1, 2, 3)), atol=1e-4)
