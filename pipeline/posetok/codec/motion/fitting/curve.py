"""One curve of one window: its knots, the frames that they give, and what those cost.

Lengths are in mm. The kernels share two records, since numba counts references to every array
that it passes, but not to a record.
"""

import math
from typing import Any

import numpy as np

from posetok.codec.jit import kernel
from posetok.codec.motion import constants
from posetok.codec.motion.constants import FIRST_BONE, GROUND, HEIGHT, HEIGHTS_BELOW_FLOOR

MAX_FRAMES, MAX_CURVES, MAX_CHILDREN, MAX_PLACES, MAX_RINGS = 256, 64, 4, 2**17, 2**12
# In squared tolerances, for each frame that leaves a child too little room: more than all else that
# a curve can cost. A frame that is itself beyond the bound costs more than all of those again.
MISS, OWN_MISS = 1e4, 1e4
# The last frame counts for more, since the next window starts from it.
END_WEIGHT = 2.5
CHILD_WEIGHT = 0.5
ROUNDING_MM = 0.02  # of the tolerance is left for float32

# What does not change: a body's `Lattice`, and its bones.
TABLES = np.dtype(
    [
        ("places", "f8", (MAX_PLACES, 3)),
        ("tokens", "i1", MAX_PLACES),
        ("rings", "i2", MAX_PLACES),
        ("ring_starts", "i8", MAX_RINGS),
        ("curve_rings", "i8", MAX_CURVES + 1),
        ("axes", "f8", (MAX_CURVES, 3, 3)),
        ("ring_steps", "f8", MAX_CURVES),
        ("parents", "i8", MAX_CURVES),
        ("lengths", "f8", MAX_CURVES),
    ],
    align=True,
)

WORK = np.dtype(
    [
        # The settings.
        *[(name, "i8") for name in ("frames", "most_knots")],
        *[(name, "f8") for name in ("tolerance", "price")],
        # Where the last window ended. The origin's facing and the position are in the input's axes.
        ("heading", "i8"),
        ("last_turn", "i8"),
        ("height", "i8"),
        ("facing", "f8", 2),
        ("position", "f8", 3),  # with the floor's height in the middle
        ("last_places", "i8", MAX_CURVES),
        ("last_slopes", "f8", (MAX_CURVES, 3)),  # per frame
        # This window. Poses are in the frame of its heading.
        ("kind", "i8"),
        ("turned", "f8", (MAX_FRAMES, 2)),
        ("given", "f8", (MAX_CURVES, MAX_FRAMES, 3)),
        ("decoded", "f8", (MAX_CURVES, MAX_FRAMES, 3)),
        ("next_slopes", "f8", (MAX_CURVES, 3)),
        # This curve. A child bone cannot mend the part of its parent's error that lies along it.
        *[(name, "i8") for name in ("curve", "count", "children")],
        *[(name, "f8") for name in ("length", "limit", "child_limit", "penalty", "worst")],
        ("target", "f8", (MAX_FRAMES, 3)),
        ("child_axes", "f8", (MAX_CHILDREN, MAX_FRAMES, 3)),
        ("path", "f8", (MAX_FRAMES, 3)),
        ("knots", "f8", (MAX_FRAMES + 1, 3)),
        ("places", "i8", MAX_FRAMES + 1),
        ("best_knots", "f8", (MAX_FRAMES + 1, 3)),
        ("best_places", "i8", MAX_FRAMES + 1),
    ],
    align=True,
)

Tables = Any
Work = Any

sin_cos = kernel(constants.sin_cos)
angle_of = kernel(constants.angle_of)


@kernel
def limited(slope: float, secant: float) -> float:
    """As PCHIP limits a slope at a curve's end, so that the curve does not overshoot."""
    if slope * secant <= 0:
        return 0.0
    return 3 * secant if abs(slope) > 3 * abs(secant) else slope


@kernel
def slope_at(w: Work, knot: int, axis: int) -> float:
    """In mm per segment."""
    count, knots = w.count, w.knots
    if 0 < knot < count:
        before = knots[knot, axis] - knots[knot - 1, axis]
        after = knots[knot + 1, axis] - knots[knot, axis]
        return 2 * before * after / (before + after) if before * after > 0 else 0.0
    inward = 1 if knot == 0 else -1
    near = (knots[knot + inward, axis] - knots[knot, axis]) * inward
    if knot == 0 and w.kind == constants.PLAIN:
        return limited(w.last_slopes[w.curve, axis] * w.frames / count, near)
    if count == 1:
        return near
    far = (knots[knot + 2 * inward, axis] - knots[knot + inward, axis]) * inward
    return limited(1.5 * near - 0.5 * far, near)


@kernel
def trace(w: Work, first: int, last: int) -> float:
    """Decode the frames between two knots into `path`, and return their cost."""
    frames, count = w.frames, w.count
    cost = w.worst = 0.0
    if count == 0:
        for frame in range(frames):
            cost += _place(w, frame, w.knots[0, 0], w.knots[0, 1], w.knots[0, 2])
        return cost
    sx, sy, sz = slope_at(w, first, 0), slope_at(w, first, 1), slope_at(w, first, 2)
    frame, rate = first * frames // count, count / frames
    for knot in range(first, last):
        x, y, z = w.knots[knot, 0], w.knots[knot, 1], w.knots[knot, 2]
        dx, dy, dz = w.knots[knot + 1, 0] - x, w.knots[knot + 1, 1] - y, w.knots[knot + 1, 2] - z
        ex, ey, ez = slope_at(w, knot + 1, 0), slope_at(w, knot + 1, 1), slope_at(w, knot + 1, 2)
        while (frame + 1) * count <= (knot + 1) * frames:
            u = (frame + 1) * rate - knot
            rise, start, end = u * u * (3 - 2 * u), u * (1 - u) * (1 - u), u * u * (u - 1)
            px = x + rise * dx + start * sx + end * ex
            py = y + rise * dy + start * sy + end * ey
            pz = z + rise * dz + start * sz + end * ez
            if w.curve >= FIRST_BONE:
                norm = math.sqrt(px * px + py * py + pz * pz)
                if norm < 1:  # between opposite knots
                    px, py, pz, norm = 0.0, 0.0, 1.0, 1.0
                stretch = w.length / norm
                px, py, pz = px * stretch, py * stretch, pz * stretch
            cost += _place(w, frame, px, py, pz)
            frame += 1
        sx, sy, sz = ex, ey, ez
    return cost


@kernel
def _place(w: Work, frame: int, x: float, y: float, z: float) -> float:
    w.path[frame, 0], w.path[frame, 1], w.path[frame, 2] = x, y, z
    x, y, z = x - w.target[frame, 0], y - w.target[frame, 1], z - w.target[frame, 2]
    square = x * x + y * y + z * z
    cost, own, share = square, square * w.limit, 0.0
    for child in range(w.children):
        axes = w.child_axes
        along = x * axes[child, frame, 0] + y * axes[child, frame, 1] + z * axes[child, frame, 2]
        cost += CHILD_WEIGHT * along * along
        share = max(share, along * along * w.child_limit)
    w.worst = max(w.worst, own, share)
    if frame == w.frames - 1:
        cost *= END_WEIGHT
    if frame == 0 and w.kind <= constants.KEY:  # a sudden change of speed at the seam
        for axis in range(3):
            jolt = w.path[0, axis] - w.knots[0, axis] - w.last_slopes[w.curve, axis]
            cost += jolt * jolt
    if share > 1:
        cost += w.penalty * min(share, 10)
    return cost + w.penalty * OWN_MISS * own if own > 1 else cost


@kernel
def nearest(t: Tables, curve: int, x: float, y: float, z: float) -> int:
    """The place that lies nearest to a step or a height, or to a bone's direction."""
    axes = t.axes
    a = x * axes[curve, 0, 0] + y * axes[curve, 0, 1] + z * axes[curve, 0, 2]
    b = x * axes[curve, 1, 0] + y * axes[curve, 1, 1] + z * axes[curve, 1, 2]
    c = x * axes[curve, 2, 0] + y * axes[curve, 2, 1] + z * axes[curve, 2, 2]
    outward = y if curve == HEIGHT else math.sqrt(a * a + b * b)
    if curve > GROUND:
        outward = angle_of(outward, c)
    outward = outward / t.ring_steps[curve] + (HEIGHTS_BELOW_FLOOR if curve == HEIGHT else 0)
    first, rings = t.curve_rings[curve], t.curve_rings[curve + 1] - t.curve_rings[curve]
    inner = first + int(min(outward, rings - 2) if outward > 0 else 0)
    share = angle_of(b, a) / (2 * math.pi) + 0.5
    best, lowest = 0, math.inf
    for ring in range(inner, inner + 2):
        size = t.ring_starts[ring + 1] - t.ring_starts[ring]
        place = t.ring_starts[ring] + min(int(share * size) if share > 0 else 0, size - 1)
        px, py, pz = t.places[place, 0], t.places[place, 1], t.places[place, 2]
        distance = (px - x) * (px - x) + (py - y) * (py - y) + (pz - z) * (pz - z)
        if ring == inner or distance < lowest:
            best, lowest = place, distance
    return best


@kernel
def neighbour(t: Tables, curve: int, place: int, which: int) -> int:
    """One of the six places around a place: two on its own ring, and two on each ring beside."""
    ring = t.curve_rings[curve] + t.rings[place]
    start, size = t.ring_starts[ring], t.ring_starts[ring + 1] - t.ring_starts[ring]
    if which < 2:
        return start + (place - start + 2 * which - 1) % size
    ring += 1 if which < 4 else -1
    if not t.curve_rings[curve] <= ring < t.curve_rings[curve + 1]:
        return place
    other = t.ring_starts[ring + 1] - t.ring_starts[ring]
    before = int((place - start + 0.5) / size * other + 0.5) - 1
    return t.ring_starts[ring] + (before + which % 2) % other
