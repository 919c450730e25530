"""The places that knots can take. They are part of the format.

Every curve's places lie on evenly spaced rings, and evenly around each ring. A bone's rings circle
its usual direction, the ground's circle the last knot, and a height is a ring of one place.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body, unit
from posetok.codec.motion.constants import HEIGHT_MM, HEIGHTS, HEIGHTS_BELOW_FLOOR, sin_cos

# The error of a bone with children moves them all. A long bone's places are the most costly.
LEAF_SPACING_MM, LONG_SPACING_MM, SHORT_SPACING_MM = 23, 20, 16
LONG_BONE_M = 0.33
FEWEST_RINGS = 24  # so that even the shortest bone turns in small steps
GROUND_SPACING_MM = 20.0
GROUND_RINGS = 66
# The usual steps fill an ellipse: how far ahead its centre lies, and its half length and width.
_USUAL_STEPS_MM = 400, 760, 200


class _Chart(NamedTuple):
    axes: NDArray[np.float64]  # rows: towards angle 0, towards a quarter turn, and the pole
    ring_step: float  # in radians on a sphere, else in mm
    ring_sizes: NDArray[np.int64]
    places: NDArray[np.float64]
    is_usual: NDArray[np.bool_]


@dataclass(frozen=True)
class Lattice:
    """Every place of every curve of a body. A row of these tables is a place."""

    places: NDArray[np.float64]  # (P, 3) in mm
    is_usual: NDArray[np.bool_]  # whether one token names it, rather than two
    curves: NDArray[np.int64]
    rings: NDArray[np.int64]  # counted from the curve's first
    arounds: NDArray[np.int64]  # along the ring, signed
    ring_starts: NDArray[np.int64]  # the first place of each ring, and P
    curve_rings: NDArray[np.int64]  # the first ring of each curve, and the number of rings
    axes: NDArray[np.float64]  # (curves, 3, 3)
    ring_steps: NDArray[np.float64]  # (curves,)

    def first_place(self, curve: int) -> int:
        return int(self.ring_starts[self.curve_rings[curve]])


@cache
def lattice(body: Body) -> Lattice:
    charts = [_height_chart(), _ground_chart(), *(_bone_chart(body, j) for j in body.bones)]
    sizes = np.concatenate([chart.ring_sizes for chart in charts])
    curve_rings = np.cumsum([0, *(len(chart.ring_sizes) for chart in charts)])
    rings, steps = _ring_members(sizes)
    curves = np.searchsorted(curve_rings, rings, "right") - 1
    return Lattice(
        np.concatenate([chart.places for chart in charts]),
        np.concatenate([chart.is_usual for chart in charts]),
        curves,
        rings - curve_rings[curves],
        (np.sign(steps) * np.ceil(np.abs(steps))).astype(np.int64),
        np.concatenate([[0], np.cumsum(sizes)]),
        curve_rings,
        np.array([chart.axes for chart in charts]),
        np.array([chart.ring_step for chart in charts]),
    )


def _height_chart() -> _Chart:
    places = np.zeros((HEIGHTS, 3))
    places[:, 1] = HEIGHT_MM * (np.arange(HEIGHTS) - HEIGHTS_BELOW_FLOOR)
    return _Chart(np.eye(3), HEIGHT_MM, np.ones(HEIGHTS, np.int64), places, np.ones(HEIGHTS, bool))


def _ground_chart() -> _Chart:
    sizes = _ring_sizes(np.arange(GROUND_RINGS))
    rings, ahead, left = _on_rings(sizes)
    ahead, left = GROUND_SPACING_MM * rings * ahead, GROUND_SPACING_MM * rings * left
    centre, length, width = _USUAL_STEPS_MM
    is_usual = _in_ellipse(ahead - centre, left, length, width)
    axes = np.array([(0, 0, 1), (1, 0, 0), (0, 1, 0)], float)
    return _Chart(axes, GROUND_SPACING_MM, sizes, np.stack([left, 0 * left, ahead], 1), is_usual)


def _bone_chart(body: Body, joint: str) -> _Chart:
    bone = body.bones[joint]
    radius, spacing = 1000 * bone.length, LEAF_SPACING_MM
    if body.joints.index(joint) in body.parents:
        spacing = LONG_SPACING_MM if bone.length > LONG_BONE_M else SHORT_SPACING_MM
    last = max(round(np.pi * radius / spacing), FEWEST_RINGS)
    step = np.pi / last
    sin, cos = sin_cos(np.arange(last + 1) * step)
    sizes = _ring_sizes(sin / step)
    rings, first, second = _on_rings(sizes)

    # Angle 0 lies ahead, or above for a bone that usually points ahead.
    pole = np.array(unit(bone.usual))
    axis = 1 if abs(pole[2]) > 0.7 else 2
    towards = np.array(unit(tuple(np.eye(3)[axis] - pole[axis] * pole)))
    axes = np.array([towards, np.cross(pole, towards) * (-1 if joint[:2] == "r_" else 1), pole])
    parts = sin[rings] * first, sin[rings] * second, cos[rings]
    x, y, z = (part[:, None] * axis for part, axis in zip(parts, axes, strict=True))
    degrees = rings * (180 / last)
    is_usual = _in_ellipse(degrees * first, degrees * second, *bone.spread)
    return _Chart(axes, step, sizes, radius * (x + y + z), is_usual)


def _ring_sizes(radii: NDArray[Any]) -> NDArray[np.int64]:
    """Places lie as far apart along a ring as the rings do. `radii` are in that distance."""
    return np.maximum(np.rint(2 * np.pi * radii), 1).astype(np.int64)


def _ring_members(sizes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Each place's ring, and its steps from angle 0: halves, on a ring of even size."""
    rings = np.repeat(np.arange(len(sizes)), sizes)
    middles = np.cumsum(sizes) - (sizes + 1) / 2
    return rings, np.arange(len(rings)) - middles[rings]


def _on_rings(sizes: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Each place's ring, and the cosine and sine of its angle."""
    rings, steps = _ring_members(sizes)
    sin, cos = sin_cos(2 * np.pi * steps / sizes[rings])
    return rings, cos, sin


def _in_ellipse(a: NDArray[Any], b: NDArray[Any], length: float, width: float) -> NDArray[np.bool_]:
    # The margin keeps places that lie exactly on the edge inside, however they are computed.
    return np.square(a / length) + np.square(b / width) <= 1 + 1e-9
