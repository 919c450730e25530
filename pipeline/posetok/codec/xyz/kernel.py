"""The search for `--method fit`: each joint on its own, on the cube of levels."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.search.jit import ZERO, entry
from posetok.codec.search.knots import fewest_knots
from posetok.codec.search.lattice import find_nearest_points


@entry
def fit_paths(
    scratch: NDArray[np.void], paths: NDArray[np.float64], most: int, points: NDArray[np.int32]
) -> None:
    """Write the knots of (curves, W, 3) paths, in mm from level 0, into (curves, W) points."""
    c = scratch[0]
    for path in range(len(paths)):
        for frame in range(c.frames):
            for axis in range(3):
                c.target[frame, axis] = paths[path, frame, axis]
        find_nearest_points(c, ZERO)
        fewest_knots(c, most)
        for knot in range(c.count):
            points[path, c.times[knot]] = c.points[knot]
