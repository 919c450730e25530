"""Rotations as unit quaternions, xyzw, in the last axis. Everything broadcasts, and NaN stays NaN.

Only operations that IEEE 754 rounds exactly are used, in a fixed order: no BLAS, and not the
system's trigonometry. So every CPU gives the same bits.
"""

import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

UNTURNED = np.array([0.0, 0.0, 0.0, 1.0])
X, Y, Z = np.eye(3)
MIRROR = np.array([-1, 1, 1])  # exchanges a body's left and right
_SINE_SERIES = [(-1) ** (power // 2) / math.factorial(power) for power in range(30)]


def _parts(values: ArrayLike) -> list[Array]:
    values = np.asarray(values)
    return [values[..., index] for index in range(values.shape[-1])]


def _joined(*parts: Array | float) -> Array:
    # np.stack's fixed cost would be most of the time spent on a short clip.
    steps = np.asarray(parts[0]).strides
    order: Any = "F" if steps[:1] < steps[-1:] else "C"  # as the parts lie in memory
    joined = np.empty((*np.broadcast(*parts).shape, len(parts)), np.result_type(*parts), order)
    for index, part in enumerate(parts):
        joined[..., index] = part
    return joined


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    first, *others = _parts(np.multiply(a, b))
    return np.asarray(sum(others, first))


def cross(a: ArrayLike, b: ArrayLike) -> Array:
    (ax, ay, az), (bx, by, bz) = _parts(a), _parts(b)
    return _joined(ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx)


def norm(vectors: ArrayLike) -> Array:
    return np.sqrt(dot(vectors, vectors))


def normalized(vectors: ArrayLike) -> Array:
    """Vectors or quaternions at length 1; NaN for those that have none."""
    lengths = norm(vectors)[..., None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, np.nan))


def is_finite(vectors: ArrayLike) -> Array:
    return np.asarray(reduce(np.logical_and, map(np.isfinite, _parts(vectors))))


def median(values: Array, lower: bool = False) -> Array:
    """The upper or lower middle, over the first axis, of what is not NaN; NaN if there is none."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    middle = ((~np.isnan(values)).sum(axis=0, keepdims=True) - lower) // 2
    return np.asarray(np.take_along_axis(np.sort(values, axis=0), middle, 0)[0])


def arc_tangent(y: ArrayLike, x: ArrayLike) -> Array:
    """atan2. The angle is halved three times, so that a short series is exact."""
    rise, run = np.abs(y, dtype=np.float64), np.abs(x, dtype=np.float64)
    for _ in range(3):
        run = run + np.sqrt(run * run + rise * rise)
    ratio = rise / np.where(run == 0, 1, run)
    square, series = ratio * ratio, np.zeros_like(ratio)
    for power in range(21, 0, -2):
        series = 1 / power - square * series
    angle = 8 * ratio * series
    return np.copysign(np.where(np.less(x, 0), math.pi - angle, angle), y)


def multiply(a: ArrayLike, b: ArrayLike) -> Array:
    """First b, then a."""
    (ax, ay, az, aw), (bx, by, bz, bw) = _parts(a), _parts(b)
    return _joined(
        aw * bx + ax * bw + ay * bz - az * by,
        aw * by - ax * bz + ay * bw + az * bx,
        aw * bz + ax * by - ay * bx + az * bw,
        aw * bw - ax * bx - ay * by - az * bz,
    )


def inverse(rotations: ArrayLike) -> Array:
    return np.asarray(rotations) * np.array([-1, -1, -1, 1], np.int8)


def rotate(rotations: ArrayLike, vectors: ArrayLike) -> Array:
    rotations = np.asarray(rotations)
    twice = 2 * cross(rotations[..., :3], vectors)
    return np.asarray(vectors + rotations[..., 3:] * twice + cross(rotations[..., :3], twice))


def reflected(rotations: ArrayLike, axis: int = 0) -> Array:
    """As seen in a mirror that negates this coordinate."""
    return np.asarray(rotations) * np.array([1 if i in (axis, 3) else -1 for i in range(4)], "i1")


def sine_cosine(angles: Array, powers: int = len(_SINE_SERIES)) -> tuple[Array, Array]:
    """From this many powers of Taylor's series, in the angles' own type. They lie within ±π."""
    square, sin, cos = angles * angles, np.zeros_like(angles), np.zeros_like(angles)
    for total, terms in ((sin, _SINE_SERIES[1:powers:2]), (cos, _SINE_SERIES[:powers:2])):
        for term in reversed(terms):
            total *= square
            total += term
    return sin * angles, cos


def about(axes: ArrayLike, angles: ArrayLike) -> Array:
    """Turns about unit vectors, in radians."""
    half = np.asarray(np.divide(angles, 2), np.float64)
    half = half - math.tau * np.rint(half / math.tau)
    sin, cos = sine_cosine(half)
    return _joined(*(part * sin for part in _parts(axes)), cos)


def from_rotvec(vectors: ArrayLike) -> Array:
    """From vectors along the axis whose length is the angle in radians."""
    angles = norm(vectors)
    return about(vectors / np.where(angles == 0, 1, angles)[..., None], angles)


def to_rotvec(rotations: ArrayLike) -> Array:
    axes, cos = np.asarray(rotations)[..., :3], np.asarray(rotations)[..., 3]
    sin = norm(axes)
    angles = np.copysign(2 * arc_tangent(sin, np.abs(cos)), cos)
    return np.asarray(axes * (angles / np.where(sin == 0, 1, sin))[..., None])


def from_matrix(matrices: ArrayLike) -> Array:
    """From (..., 3, 3) rotation matrices."""
    (xx, yx, zx), (xy, yy, zy), (xz, yz, zz) = map(_parts, _parts(matrices))
    # Each of these is the quaternion times one of its parts, which may be near 0. The sum is not.
    total = _joined(zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz)
    for row in (
        _joined(1 + xx - yy - zz, xy + yx, xz + zx, zy - yz),
        _joined(xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx),
        _joined(xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy),
    ):
        total = total + row * np.copysign(1, dot(total, row))[..., None]
    return normalized(total)


def to_matrix(rotations: ArrayLike) -> Array:
    return rotate(np.expand_dims(rotations, -2), np.eye(3)).swapaxes(-1, -2)


def swing_between(start: ArrayLike, end: ArrayLike) -> Array:
    """The shortest turns from one direction to another. The vectors may have any length."""
    start, end = np.broadcast_arrays(normalized(start), normalized(end))
    turns = _joined(*_parts(cross(start, end)), 1 + dot(start, end))
    if (is_opposite := turns[..., 3:] < 1e-12).any():
        across = cross(start, np.eye(3)[np.abs(start).argmin(axis=-1)])
        turns = np.where(is_opposite, _joined(*_parts(across), 0), turns)
    return normalized(turns)


def aimed(rotations: Array, offsets: Array, bones: Array) -> Array:
    """Swung so that they turn the offsets onto the bones, where those are known."""
    swings = swing_between(rotate(rotations, offsets), bones)
    return np.where(np.isnan(swings), rotations, multiply(swings, rotations))


def aligning(start: ArrayLike, start_hint: ArrayLike, end: ArrayLike, hint: ArrayLike) -> Array:
    """Turn `start` onto `end`, and about that so that `start_hint` comes nearest to `hint`."""

    def frame(first: ArrayLike, second: ArrayLike) -> Array:
        x, z = normalized(first), normalized(cross(first, second))
        return from_matrix(_joined(x, cross(z, x), z))

    return multiply(frame(end, hint), inverse(frame(start, start_hint)))


def twist_angle(rotations: ArrayLike, axes: ArrayLike) -> Array:
    """How far they turn about these unit vectors, within ±π."""
    rotations = np.asarray(rotations)
    sign = np.where(rotations[..., 3] < 0, -1, 1)
    return 2 * arc_tangent(sign * dot(rotations[..., :3], axes), sign * rotations[..., 3])


def angle_between(a: ArrayLike, b: ArrayLike) -> Array:
    """Between two rotations, in radians."""
    step = multiply(inverse(a), b)
    return 2 * arc_tangent(norm(step[..., :3]), np.abs(step[..., 3]))


def slerp(a: ArrayLike, b: ArrayLike, shares: ArrayLike) -> Array:
    """A share of the shortest way from a to b. `shares` lacks the last axis."""
    return multiply(a, from_rotvec(to_rotvec(multiply(inverse(a), b)) * np.expand_dims(shares, -1)))


def continuous(rotations: Array) -> Array:
    """(T, ..., 4) with signs chosen so that no frame is the negative of the one before."""
    flips = np.logical_xor.accumulate(dot(rotations[1:], rotations[:-1]) < 0, axis=0)
    return np.vstack([rotations[:1], np.where(flips[..., None], -rotations[1:], rotations[1:])])


# The rotation that takes each up axis to +y. It turns about x, or about z when x is up.
_HALF = math.sqrt(0.5)
UP_TO_Y: dict[str, Array] = {
    "+y": UNTURNED,
    "-y": np.array([1.0, 0, 0, 0]),
    "+z": np.array([-_HALF, 0, 0, _HALF]),
    "-z": np.array([_HALF, 0, 0, _HALF]),
    "+x": np.array([0, 0, _HALF, _HALF]),
    "-x": np.array([0, 0, -_HALF, _HALF]),
}
