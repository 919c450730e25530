"""From the knots of windows to their frames, many windows at once."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.codec.grammar import Grammar
from posetok.codec.motion.constants import (
    FIRST_BONE,
    GROUND,
    HEIGHT,
    HEIGHT_MM,
    HEIGHTS_BELOW_FLOOR,
    TURN_STEP,
)
from posetok.codec.motion.lattice import Lattice, lattice
from posetok.codec.motion.restoring import Restore, chained

Floats = NDArray[np.float64]
# For each curve, the place that it starts from and then its knots.
Curves = list[list[int]]


class Resolved(NamedTuple):
    """A window, with all that it takes from those before it."""

    curves: Curves
    before: Curves | None  # the last window's, which give the slopes; None after a keyframe
    turn: int
    last_turn: int
    heading: float  # at its start, in radians
    position: tuple[float, float, float]  # likewise, in mm, with the floor's height in the middle
    restore: Restore | None


def evaluate(
    windows: list[Resolved], grammar: Grammar
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    frames, body = grammar.window_frames, grammar.body
    grid = lattice(body)
    values, counts = _knots([window.curves for window in windows], grid)
    last_values, last_counts = _knots([window.before or window.curves for window in windows], grid)
    continues = np.array([window.before is not None for window in windows])
    turn, last_turn, heading = np.array([(w.turn, w.last_turn, w.heading) for w in windows]).T

    incoming = _final_slopes(last_values, last_counts) * last_counts[..., None]  # per window
    incoming[:, GROUND] = _turned(incoming[:, GROUND], -TURN_STEP * last_turn)
    paths = _interpolated(values, counts, incoming, continues, frames)

    slope = np.where(continues, _limited(last_turn, turn), turn)[:, None]
    u = np.arange(1, frames + 1) / frames
    headings = heading[:, None] + TURN_STEP * (
        turn[:, None] * u + (slope - turn[:, None]) * u * (1 - u) ** 2
    )

    bones = paths[:, FIRST_BONE:].swapaxes(1, 2)
    norms = np.sqrt(np.einsum("nwjc,nwjc->nwj", bones, bones))
    vanishes = norms < 1  # between opposite knots, which a model may write
    bones[vanishes], norms[vanishes] = (0, 0, 1), 1
    lengths = np.array([w.restore.bones if w.restore else body.lengths[1:] for w in windows])
    joints = _turned(
        chained(bones * (lengths[:, None] / norms)[..., None], body), headings[..., None]
    )

    pelvis = _turned(paths[:, GROUND], heading[:, None]) + paths[:, HEIGHT]
    pelvis += np.array([window.position for window in windows])[:, None]
    pelvis /= np.array([1000 * (w.restore.scale if w.restore else 1) for w in windows])[
        :, None, None
    ]
    return (joints + pelvis[:, :, None]).astype(np.float32), knot_frames(counts, frames)


def knot_frames(counts: NDArray[np.int64], frames: int) -> NDArray[np.bool_]:
    """(N, J, W), true at the frame on or after each knot. Both of the pelvis's curves count."""
    is_knot = np.diff(np.arange(frames + 1) * counts[..., None] // frames) > 0
    is_knot[:, GROUND] |= is_knot[:, HEIGHT]
    return is_knot[:, GROUND:]


def _knots(windows: list[Curves], grid: Lattice) -> tuple[Floats, NDArray[np.int64]]:
    """(N, curves, most knots + 1, 3) values in mm, and each curve's count of knots."""
    curves = list(chain.from_iterable(windows))
    sizes = np.fromiter(map(len, curves), np.int64, len(curves)).reshape(len(windows), -1)
    places = np.zeros((*sizes.shape, max(sizes.max(), 2)), np.int64)
    places[np.arange(places.shape[2]) < sizes[..., None]] = list(chain.from_iterable(curves))
    values = grid.places.take(places, axis=0, mode="clip")
    # A moving floor can leave the starting height outside the lattice.
    values[:, HEIGHT] = 0
    values[:, HEIGHT, :, 1] = HEIGHT_MM * (places[:, HEIGHT] - HEIGHTS_BELOW_FLOOR)
    values[:, GROUND] = values[:, GROUND].cumsum(axis=1)
    return values, sizes - 1


def _interpolated(
    values: Floats,
    counts: NDArray[np.int64],
    incoming: Floats,
    continues: NDArray[np.bool_],
    frames: int,
) -> Floats:
    """(N, curves, W, 3): PCHIP through evenly spread knots, of which the first is at frame -1."""
    paths = np.empty((*counts.shape, frames, 3))
    paths[counts == 0] = values[counts == 0][:, :1]
    for count in np.unique(counts[counts > 0]).tolist():
        chosen = counts == count
        knots = values[chosen][:, : count + 1]
        secants = np.diff(knots, axis=1)
        slopes = np.zeros_like(knots)
        before, after = secants[:, :-1], secants[:, 1:]
        np.divide(2 * before * after, before + after, out=slopes[:, 1:-1], where=before * after > 0)
        inward = min(count - 1, 1)
        own = _end_slope(secants[:, 0], secants[:, inward])
        carried = _limited(incoming[chosen] / count, secants[:, 0])
        slopes[:, 0] = np.where(continues[np.nonzero(chosen)[0], None], carried, own)
        slopes[:, -1] = _end_slope(secants[:, -1], secants[:, -1 - inward])

        progress = np.arange(1, frames + 1) * count
        left = (progress - 1) // frames
        u = (progress / frames - left)[:, None]
        paths[chosen] = (
            knots[:, left]
            + u * u * (3 - 2 * u) * secants[:, left]
            + u * (1 - u) ** 2 * slopes[:, left]
            + u * u * (u - 1) * slopes[:, left + 1]
        )
    return paths


def _final_slopes(values: Floats, counts: NDArray[np.int64]) -> Floats:
    """In mm per segment; 0 for a still curve."""
    last, middle, first = (
        np.take_along_axis(values, (counts - back).clip(0)[..., None, None], axis=2)[:, :, 0]
        for back in range(3)
    )
    return _end_slope(last - middle, np.where(counts[..., None] > 1, middle - first, last - middle))


def _end_slope(near: Floats, far: Floats) -> Floats:
    return _limited(1.5 * near - 0.5 * far, near)


def _limited(slope: Floats, secant: Floats) -> Floats:
    limited = np.where(np.abs(slope) > 3 * np.abs(secant), 3 * secant, slope)
    return np.where(slope * secant > 0, limited, 0)


def _turned(vectors: Floats, radians: Floats) -> Floats:
    """About +y: a positive angle turns +z, ahead, towards +x, the left."""
    sin, cos = np.sin(radians), np.cos(radians)
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.stack([x * cos + z * sin, y, z * cos - x * sin], axis=-1)
