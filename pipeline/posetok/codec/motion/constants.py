"""The numbers of the format, and trigonometry that gives the same bits on every CPU."""

import math
from typing import Any

VERSION = 1

# A window has a curve for the pelvis's height, one for its path over the ground, and one for each
# bone. The bone that ends at joint j has curve j + 1.
HEIGHT, GROUND, FIRST_BONE = 0, 1, 2

# How a window starts: from the last one, or from a keyframe that restates where the last one ended,
# that begins a video, or that follows a gap.
PLAIN, KEY, START, RESUME = 0, 1, 2, 3

TURN_STEP = math.pi / 36
MAX_TURN = 36

HEIGHT_MM = 15.0
HEIGHTS, HEIGHTS_BELOW_FLOOR = 240, 40
HEIGHTS_A_LIFT = 20  # the floor moves in steps of this many heights
LIFT_MM = HEIGHT_MM * HEIGHTS_A_LIFT
MAX_LIFT = 20
MAX_LEAP_STEPS = 32

NO_KNOT = -1


def sin_cos(angle: Any) -> tuple[Any, Any]:
    """For a number or an array within ±3π, from Taylor's series for an eighth of the angle."""
    x = angle / 8
    square = x * x
    sin = cos = 1 + 0 * x
    for order in range(18, 0, -2):
        sin = 1 - sin * square * (1 / (order * (order + 1)))
        cos = 1 - cos * square * (1 / (order * (order - 1)))
    sin = sin * x
    for _ in range(3):
        sin, cos = 2 * sin * cos, cos * cos - sin * sin
    return sin, cos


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
