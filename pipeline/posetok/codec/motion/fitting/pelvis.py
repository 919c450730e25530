"""One window of the pelvis: its path over the ground, and then its height."""

import math

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import kernel
from posetok.codec.motion.constants import (
    GROUND,
    HEIGHT,
    HEIGHT_MM,
    HEIGHTS,
    HEIGHTS_A_LIFT,
    HEIGHTS_BELOW_FLOOR,
    KEY,
    LIFT_MM,
)
from posetok.codec.motion.fitting.curve import (
    ROUNDING_MM,
    Tables,
    Work,
)
from posetok.codec.motion.fitting.knots import fit_curve


@kernel
def fit_pelvis(
    t: Tables, w: Work, window: Work, pose: NDArray[np.float64], rows: NDArray[np.int32], keep: bool
) -> None:
    sin, cos = window.facing[0], window.facing[1]
    for frame in range(w.frames):
        x, z = pose[frame, 0, 0] - w.position[0], pose[frame, 0, 2] - w.position[2]
        w.target[frame, 0], w.target[frame, 2] = x * cos - z * sin, x * sin + z * cos
        w.target[frame, 1] = 0.0
    bound = w.tolerance - ROUNDING_MM
    w.curve, w.children = GROUND, 0
    w.limit = 1 / (bound * bound - 0.3 * HEIGHT_MM * HEIGHT_MM)  # leaves room for the height
    w.places[0] = t.ring_starts[t.curve_rings[GROUND]]
    w.knots[0, 0] = w.knots[0, 1] = w.knots[0, 2] = 0.0
    fit_curve(t, w, rows[GROUND], keep)

    origin_x, origin_z = w.position[0], w.position[2]
    window.position[0] = origin_x + w.knots[0, 0] * cos + w.knots[0, 2] * sin
    window.position[2] = origin_z + w.knots[0, 2] * cos - w.knots[0, 0] * sin
    w.position[0] += w.knots[w.count, 0] * cos + w.knots[w.count, 2] * sin
    w.position[2] += w.knots[w.count, 2] * cos - w.knots[w.count, 0] * sin
    w.position[1] += window.lift * LIFT_MM
    for frame in range(w.frames):
        x, z = w.path[frame, 0], w.path[frame, 2]
        pose[frame, 0, 0], pose[frame, 0, 2] = (
            origin_x + x * cos + z * sin,
            origin_z + z * cos - x * sin,
        )
        x, z = x - w.target[frame, 0], z - w.target[frame, 2]
        w.target[frame, 0], w.target[frame, 2] = math.sqrt(x * x + z * z), 0.0
        w.target[frame, 1] = pose[frame, 0, 1] - w.position[1]

    height = w.height - window.lift * HEIGHTS_A_LIFT
    if w.kind == KEY:
        height = min(max(height, 0), HEIGHTS - 1)
    w.curve, w.limit, w.places[0] = HEIGHT, 1 / (bound * bound), height
    w.knots[0, 0], w.knots[0, 1], w.knots[0, 2] = (
        0.0,
        (height - HEIGHTS_BELOW_FLOOR) * HEIGHT_MM,
        0.0,
    )
    fit_curve(t, w, rows[HEIGHT], keep)
    for frame in range(w.frames):
        pose[frame, 0, 1] = w.position[1] + w.path[frame, 1]
    w.height = w.best_places[w.count]
    w.position[1] += w.knots[w.count, 1] - (w.height - HEIGHTS_BELOW_FLOOR) * HEIGHT_MM
    window.position[1] = w.position[1]
