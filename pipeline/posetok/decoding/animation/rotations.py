"""Joint rotations from joint positions.

A bone's ends fix its direction (the swing), but not how it is turned about itself (the twist).
A thigh or upper arm takes the twist at which the knee or elbow is a hinge. Other bones take none.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

Array = NDArray[np.float64]

MAX_TWIST_PER_SECOND = np.radians(600)
# Bent by less than the first angle, a limb says nothing about its hinge; from the second it is
# obeyed; and under the third it may be bent the wrong way, as a locked knee is.
STRAIGHT, BENT, OVERSTRETCHED = np.sin(np.radians([5, 15, 30]))
MEMORY_SECONDS = 0.25  # for how long a straight limb keeps the twist that it had when bent


@dataclass(frozen=True)
class Clock:
    frame_ids: NDArray[np.int64]
    fps: float


def directions(vectors: Array, fallback: Array) -> Array:
    """Unit vectors; `fallback` for those that have no length."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.where(lengths > 1e-9, vectors / np.maximum(lengths, 1e-9), fallback)


def swing(rest: Array, aims: Array) -> Rotation:
    """The shortest turns from `rest` to `aims`, which are unit vectors."""
    rest = np.broadcast_to(rest, aims.shape)
    quaternions = np.column_stack([np.cross(rest, aims), 1 + _dot(rest, aims)])
    is_opposite = quaternions[:, 3] < 1e-12
    across = np.eye(3)[np.abs(rest[is_opposite]).argmin(axis=1)]
    quaternions[is_opposite, :3] = np.cross(rest[is_opposite], across)
    return Rotation.from_quat(quaternions)


def facing(rest: Array, aims: Array, rest_hint: Array, hints: Array) -> Rotation:
    """Turn `rest` onto `aims`, and about that so that `rest_hint` comes nearest to `hints`."""
    swung = swing(rest, aims)
    return swung * _about(rest, _angles(rest, rest_hint, swung.apply(hints, inverse=True)))


def untwisted(rest: Array, aims: Array, clock: Clock) -> Rotation:
    return _steadied(swing(rest, aims), rest, np.zeros(len(aims)), clock)


def upper_limb(
    rest: Array, aims: Array, lower_rest: Array, lower_aims: Array, axis: Array, clock: Clock
) -> Rotation:
    """Twisted so that the lower bone reaches `lower_aims` by turning about `axis` alone."""
    swung = swing(rest, aims)
    lower = swung.apply(lower_aims, inverse=True)
    along, bend = lower @ rest, np.linalg.norm(np.cross(rest, lower), axis=1)
    # A hinge keeps the lower bone's angle to the axis. Two twists give that angle.
    lean = (lower_rest @ axis - along * (rest @ axis)) / np.linalg.norm(np.cross(rest, axis))
    middle = _angles(rest, axis, lower)
    half = np.arccos(np.clip(lean / np.maximum(bend, 1e-9), -1, 1))
    flexed, overstretched = np.exp(1j * (middle + half)), np.exp(1j * (middle - half))

    is_sure = bend > OVERSTRETCHED
    usual = gaussian_filter1d(flexed * is_sure, MEMORY_SECONDS * clock.fps, mode="nearest") + 0.05
    usual = np.exp(1j * np.angle(usual))
    is_over = ~is_sure & (along > 0) & (np.abs(overstretched - usual) < np.abs(flexed - usual))
    trust = np.clip((bend - STRAIGHT) / (BENT - STRAIGHT), 0, 1)
    twists = np.angle(trust * np.where(is_over, overstretched, flexed) + (1 - trust) * usual)
    return _steadied(swung, rest, twists, clock)


def lower_limb(rest: Array, aims: Array, axis: Array) -> Rotation:
    """A turn about `axis`, and then the little that a nearly straight limb leaves over."""
    bent = _about(axis, _angles(axis, rest, aims))
    return swing(bent.apply(rest), aims) * bent


def euler_degrees(rotations: Rotation) -> Array:
    """Angles about z, x and y, as near to the frame before as the rotation allows."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")  # The angles are right all the same.
        first = rotations.as_euler("ZXY")
    second = first * [1, -1, 1] + np.pi  # the same rotation
    same, other = (np.abs(_wrapped(each[1:] - first[:-1])).sum(axis=1) for each in (first, second))
    starts_second = np.abs(_wrapped(second[0])).sum() < np.abs(first[0]).sum()
    is_second = np.logical_xor.accumulate(np.append(starts_second, other < same))
    return np.degrees(np.unwrap(_wrapped(np.where(is_second[:, None], second, first)), axis=0))


def _steadied(swung: Rotation, rest: Array, twists: Array, clock: Clock) -> Rotation:
    """Add the twists, spreading a sudden one over the frames around it."""
    # Swings twist a bone too as it circles, and fast where it points away from `rest`.
    steps = (swung[:-1].inv() * swung[1:]).as_quat() if len(twists) > 1 else np.empty((0, 4))
    drift = np.append(0, np.cumsum(_wrapped(2 * np.arctan2(steps[:, :3] @ rest, steps[:, 3]))))
    wanted = np.unwrap(twists + drift)
    reach = clock.frame_ids * (MAX_TWIST_PER_SECOND / clock.fps)
    steady = (_highest_below(wanted, reach) - _highest_below(-wanted, reach)) / 2
    return swung * _about(rest, steady - drift)


def _highest_below(values: Array, reach: Array) -> Array:
    """The highest curve that is nowhere above `values`, and changes no faster than `reach`."""
    forward = np.minimum.accumulate(values - reach) + reach
    return np.minimum.accumulate((forward + reach)[::-1])[::-1] - reach


def _angles(axis: Array, start: Array, ends: Array) -> Array:
    """The turns about `axis` that bring `start` nearest to `ends`."""
    return np.arctan2(ends @ np.cross(axis, start), ends @ (start - axis * (start @ axis)))


def _about(axis: Array, angles: Array) -> Rotation:
    return Rotation.from_rotvec(angles[:, None] * axis)


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->i", a, b)


def _wrapped(angles: Array) -> Array:
    return (angles + np.pi) % (2 * np.pi) - np.pi
