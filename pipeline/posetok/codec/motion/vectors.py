"""Vectors and quaternions as tuples, for kernels. `body/rotations.py` has the same for arrays."""

import math

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import inlined, kernel

Floats = NDArray[np.float64]
Vector = tuple[float, float, float]
Turn = tuple[float, float, float, float]  # xyzw


@inlined
def at(rows: Floats, row: int) -> Vector:
    return rows[row, 0], rows[row, 1], rows[row, 2]


@inlined
def turn_at(rows: Floats, row: int) -> Turn:
    return rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3]


@inlined
def store(rows: Floats, row: int, values: tuple[float, ...]) -> None:
    for part in range(len(values)):
        rows[row, part] = values[part]


@inlined
def plus(a: Vector, b: Vector, share: float) -> Vector:
    return a[0] + share * b[0], a[1] + share * b[1], a[2] + share * b[2]


@inlined
def times(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inlined
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@kernel
def multiply(a: Turn, b: Turn) -> Turn:
    x, y, z = plus(plus(cross(a[:3], b[:3]), a[:3], b[3]), b[:3], a[3])
    return x, y, z, a[3] * b[3] - dot(a[:3], b[:3])


@inlined
def inverse(a: Turn) -> Turn:
    return -a[0], -a[1], -a[2], a[3]


@kernel
def rotate(turn: Turn, vector: Vector) -> Vector:
    twice = times(cross(turn[:3], vector), 2.0)
    return plus(plus(vector, twice, turn[3]), cross(turn[:3], twice), 1.0)


@kernel
def _unit_turn(axis: Vector, sin: float, cos: float) -> Turn:
    shrink = 1 / math.sqrt(dot(axis, axis) * sin * sin + cos * cos)
    return axis[0] * sin * shrink, axis[1] * sin * shrink, axis[2] * sin * shrink, cos * shrink


@kernel
def about(axis: Vector, sin: float, cos: float) -> Turn:
    """The turn whose whole angle has this sine and cosine."""
    return _unit_turn(axis, sin, 1 + cos) if cos > 0 else _unit_turn(axis, 1 - cos, sin)


@kernel
def swing(start: Vector, end: Vector) -> Turn:
    """As `swing_between`, from a unit vector."""
    end = times(end, 1 / math.sqrt(dot(end, end)))
    if 1 + dot(start, end) >= 1e-12:
        return _unit_turn(cross(start, end), 1.0, 1 + dot(start, end))
    x, y, z = abs(start[0]), abs(start[1]), abs(start[2])
    least = 0 if x <= min(y, z) else 1 if y <= z else 2
    other = 1.0 * (least == 0), 1.0 * (least == 1), 1.0 * (least == 2)
    return _unit_turn(cross(start, other), 1.0, 0.0)


@kernel
def angle_of(y: float, x: float) -> float:
    """atan2, to within 0.0002. The search only uses it to find where to look."""
    low, high = min(abs(x), abs(y)), max(abs(x), abs(y))
    if not high > 0:
        return 0.0
    ratio = low / high
    square = ratio * ratio
    angle = ratio * (0.999214 + square * (-0.321175 + square * (0.146264 - square * 0.038986)))
    angle = math.pi / 2 - angle if abs(y) > abs(x) else angle
    angle = math.pi - angle if x < 0 else angle
    return -angle if y < 0 else angle


@inlined
def near_sin_cos(angle: float) -> tuple[float, float]:
    """To within 0.00002, for an angle within ±π."""
    x = angle / 4
    square = x * x
    sin = x * (1 - square * (1 / 6 - square * (1 / 120 - square * (1 / 5040))))
    cos = 1 - square * (1 / 2 - square * (1 / 24 - square * (1 / 720 - square * (1 / 40320))))
    sin, cos = 2 * sin * cos, cos * cos - sin * sin
    return 2 * sin * cos, cos * cos - sin * sin


@inlined
def by(axis: Vector, angle: float) -> Turn:
    sin, cos = near_sin_cos(angle / 2)
    return axis[0] * sin, axis[1] * sin, axis[2] * sin, cos


@inlined
def wrapped(angle: float) -> float:
    return angle - 2 * math.pi * round(angle / (2 * math.pi))


@inlined
def turned(vector: Vector, sin: float, cos: float) -> Vector:
    """About +y."""
    return vector[0] * cos + vector[2] * sin, vector[1], vector[2] * cos - vector[0] * sin
