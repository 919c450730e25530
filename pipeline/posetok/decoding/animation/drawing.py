"""What the pictures of a skeleton share: its way up, its heading and its strokes."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.pose.geometry import Floats
from posetok.pose.track import Axis

Colour = tuple[int, int, int]

# Drawn this many times larger and then reduced, for soft edges.
ZOOM = 2
GREY, ORANGE, BLUE = (176, 184, 196), (213, 94, 0), (0, 114, 178)
INK, WHITE = (50, 56, 66), (255, 255, 255)


def trunk_axis(poses: Floats, body: Body) -> Axis:
    """The axis along which the trunk of (T, J, 3) poses mostly points."""
    trunk = np.nansum(poses[:, body.joints.index(body.top)] - poses[:, 0], axis=0)
    axis = np.abs(trunk).argmax()
    return get_args(Axis)[2 * axis + (trunk[axis] < 0)]


def leftward_angle(
    poses: NDArray[np.floating], body: Body, pairs: Sequence[str] = ("hip",)
) -> float:
    """From +x towards +z, to where the left of these pairs of joints usually lies. +y is up."""
    left, right = (
        poses[..., [body.joints.index(f"{side}_{pair}") for pair in pairs], :] for side in "lr"
    )
    x, _, z = np.nansum((left - right).reshape(-1, 3), axis=0)
    return float(np.arctan2(z, x))


def draw_skeleton(
    pen: Any, pixels: NDArray[np.float64], body: Body, colours: Sequence[Colour], width: int
) -> None:
    """`pixels` and `colours` have an entry for each joint. NaN joints are left out."""
    is_seen = np.isfinite(pixels.sum(axis=1)).tolist()
    points = [tuple(point) for point in pixels.tolist()]
    radius = width / 2 + 1.5 * ZOOM
    for joint, (parent, (x, y)) in enumerate(zip(body.parents, points, strict=True)):
        if is_seen[joint] and is_seen[parent]:
            pen.line([points[parent], (x, y)], colours[joint], width)
        if is_seen[joint]:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), colours[joint])
