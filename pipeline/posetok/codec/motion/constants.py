"""The numbers of the format, and trigonometry that gives the same bits on every CPU.

Lengths are in mm on a body of size 1, so every spacing and bound follows the body's size.
"""

import math
from typing import Any

VERSION = 1

# What a curve says. The root's height and its path over the ground are also curves 0 and 1.
HEIGHT, GROUND, BONE, AIM, TWIST, HINGE, SLIDE, FINGER = range(8)
PATH_CURVES = 2
NO_CURVE = NO_JOINT = NO_PLACE = NO_TOKEN = -1

# Where a curve's places lie.
LADDER, PLANE, SPHERE, CIRCLE, LINE, GRID = range(6)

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

# Angles are held as places this far from their axis, where 12° weigh as much as 24 mm.
ARM_MM = 115.0

# A finger's shape is a bend and a spread at its knuckle, and a curl at its two other joints.
FINGER_MM = 12.0  # between neighbouring shapes
BEND_STEP, SPREAD_STEP, CURL_STEP = math.pi / 15, math.pi / 18, math.pi / 12
LEAST_BEND, BENDS = -6, 20
LEAST_SPREAD, SPREADS = -5, 11
LEAST_CURL, CURLS = -3, 15
LAST_CURL = 0.7  # the last joint's share of the curl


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
