"""The values that a knot can take: the cube of `xyz` levels, or a bone's sphere in `compact`.

A point of the cube is the number x + 256 y + 65536 z, and a point of a sphere is its index.
"""

import numpy as np

from posetok.codec.search.curve import NEIGHBOURS, Curve, at
from posetok.codec.search.jit import kernel

_TOP_LEVEL = 255


@kernel
def position(c: Curve, point: int) -> tuple[float, float, float]:
    if c.radius > 0:
        grid, row = c.grid, at(c.first_row + point)
        return grid[row, 0], grid[row, 1], grid[row, 2]
    step = c.step
    return (point & 255) * step, (point >> 8 & 255) * step, (point >> 16) * step


@kernel
def place(c: Curve, knot: int, time: int, point: int) -> None:
    values, row = c.values, at(knot)
    c.times[row], c.points[row] = time, point
    values[row, 0], values[row, 1], values[row, 2] = position(c, point)


@kernel
def neighbour(c: Curve, point: int, which: int) -> int:
    """One of NEIGHBOURS points next to this one, or itself where there is none."""
    if c.radius > 0:
        return np.int64(c.grid_neighbours[at(c.first_row + point), at(which)])  # type: ignore[return-value]
    if which >= 6:
        return point
    shift, direction = 8 * (which >> 1), 2 * (which & 1) - 1
    inside = 0 <= (point >> shift & 255) + direction <= _TOP_LEVEL
    return point + (direction << shift) if inside else point


@kernel
def nearest(c: Curve, x: float, y: float, z: float, start: int) -> int:
    """The point nearest to a position. On a sphere, walk there from `start`."""
    if c.radius == 0:
        point = 0
        for millimetres in (z, y, x):
            point = 256 * point + min(max(int(millimetres / c.step + 0.5), 0), _TOP_LEVEL)
        return point
    px, py, pz = position(c, start)
    best, least = start, (px - x) * (px - x) + (py - y) * (py - y) + (pz - z) * (pz - z)
    while True:
        for which in range(NEIGHBOURS):
            point = neighbour(c, start, which)
            px, py, pz = position(c, point)
            distance = (px - x) * (px - x) + (py - y) * (py - y) + (pz - z) * (pz - z)
            best, least = point if distance < least else best, min(least, distance)
        if best == start:
            return best
        start = best


@kernel
def find_nearest_points(c: Curve, start: int) -> None:
    target = c.target
    for frame in range(c.frames):
        start = nearest(c, target[frame, 0], target[frame, 1], target[frame, 2], start)
        c.nearest[frame] = start
