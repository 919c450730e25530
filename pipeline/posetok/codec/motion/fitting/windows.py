"""The search's outer loop: each window's heading, floor and leap, and then its curves.

Every curve is fitted against what has been decoded so far, so no error builds up.
"""

import math

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import ZERO, entry, kernel
from posetok.codec.motion.constants import (
    GROUND,
    LIFT_MM,
    MAX_LEAP_STEPS,
    MAX_LIFT,
    MAX_TURN,
    NO_KNOT,
    PLAIN,
    RESUME,
    START,
    TURN_STEP,
)
from posetok.codec.motion.fitting.bones import fit_bones
from posetok.codec.motion.fitting.curve import (
    Tables,
    Work,
    angle_of,
    limited,
    nearest,
    sin_cos,
)
from posetok.codec.motion.fitting.pelvis import fit_pelvis

# The floor follows when the lowest joint stays this far above it, or gets this far below it.
ABOVE_FLOOR_MM, BELOW_FLOOR_MM = 600.0, 300.0
FLOOR_WINDOWS = 4  # at a video's start, in which its floor is looked for
STEADY_RADIANS = math.radians(4)  # the heading stays while the body faces within this of it

# What numpy can work out for all windows at once, and what the search decides beside the knots.
WINDOW = np.dtype(
    [
        ("first_facing", "f8", 2),
        ("last_facing", "f8", 2),  # zero where the body faces no way, as when lying on its side
        ("lowest", "f8"),
        ("travels", "?"),
        ("kind", "i8"),
        ("turn", "i8"),
        ("lift", "i8"),
        ("leap_turn", "i8"),
        ("leap", "i4", MAX_LEAP_STEPS),
        ("position", "f8", 3),  # where the decoder stands as the window starts, in the input's axes
        ("facing", "f8", 2),
    ],
    align=True,
)


@entry
def fit_windows(
    tables: NDArray[np.void],
    work: NDArray[np.void],
    windows: NDArray[np.void],
    poses: NDArray[np.float64],
    places: NDArray[np.int32],
    keep: bool,
) -> None:
    """Fill `places` (N, curves, W + 1), and replace `poses` by what those decode to.

    Poses are relative to the pelvis, whose own row is its path. With `keep`, the given turns
    and lifts stay, and so do the places wherever they meet the bound.
    """
    t, w = tables[0], work[0]
    for index in range(len(windows)):
        window, pose, rows = windows[index], poses[index], places[index]
        if window.kind == RESUME and not _leap(t, w, window, pose):
            window.kind = START
        if window.kind == START:
            _start(w, windows, index)
        w.kind = window.kind
        if not keep:
            window.turn = _turn_to(w, window.last_facing[0], window.last_facing[1], STEADY_RADIANS)
            window.lift = _lift(w, window) if window.travels else 0
        _turn(w, window.turn)
        window.facing[0], window.facing[1] = _facing(w, w.heading * TURN_STEP)
        if window.travels:
            fit_pelvis(t, w, window, pose, rows, keep)
        fit_bones(t, w, pose, rows, keep)
        for curve in range(len(rows)):
            for knot in range(rows.shape[1]):
                if rows[curve, knot] != NO_KNOT:
                    w.last_places[curve] = rows[curve, knot]
            for axis in range(3):
                w.last_slopes[curve, axis] = w.next_slopes[curve, axis]
        sin, cos = sin_cos(window.turn * TURN_STEP)
        x, z = w.last_slopes[GROUND, 0], w.last_slopes[GROUND, 2]
        w.last_slopes[GROUND, 0], w.last_slopes[GROUND, 2] = x * cos - z * sin, x * sin + z * cos
        w.heading, w.last_turn = (w.heading + window.turn) % (2 * MAX_TURN), window.turn


@kernel
def _start(w: Work, windows: NDArray[np.void], index: int) -> None:
    w.heading = 0
    w.facing[0], w.facing[1] = windows[index].first_facing[0], windows[index].first_facing[1]
    floor = windows[index].lowest
    for later in range(index + 1, min(index + FLOOR_WINDOWS, len(windows))):
        if windows[later].kind != PLAIN:
            break
        floor = min(floor, windows[later].lowest)
    w.position[0], w.position[1], w.position[2] = 0.0, floor, 0.0


@kernel
def _leap(t: Tables, w: Work, window: Work, pose: NDArray[np.float64]) -> bool:
    """Turn and step over a gap, to where the pelvis is a frame before the window, if near."""
    window.leap_turn = _turn_to(w, window.first_facing[0], window.first_facing[1], 0.0)
    w.heading = (w.heading + window.leap_turn) % (2 * MAX_TURN)
    if not window.travels:
        return True
    sin, cos = _facing(w, w.heading * TURN_STEP)
    for step in range(MAX_LEAP_STEPS):
        x = 2 * pose[0, 0, 0] - pose[1, 0, 0] - w.position[0]
        z = 2 * pose[0, 0, 2] - pose[1, 0, 2] - w.position[2]
        if math.sqrt(x * x + z * z) < 0.75 * t.ring_steps[GROUND]:
            return abs(window.lowest - w.position[1]) < MAX_LIFT * LIFT_MM
        window.leap[step] = place = nearest(
            t, ZERO + GROUND, x * cos - z * sin, 0.0, x * sin + z * cos
        )
        w.position[0] += t.places[place, 0] * cos + t.places[place, 2] * sin
        w.position[2] += t.places[place, 2] * cos - t.places[place, 0] * sin
    return False


@kernel
def _facing(w: Work, heading: float) -> tuple[float, float]:
    """A heading's direction (x, z) in the input's axes."""
    sin, cos = sin_cos(heading)
    return sin * w.facing[1] + cos * w.facing[0], cos * w.facing[1] - sin * w.facing[0]


@kernel
def _turn_to(w: Work, x: float, z: float, dead_zone: float) -> int:
    sin, cos = _facing(w, w.heading * TURN_STEP)
    angle = angle_of(x * cos - z * sin, x * sin + z * cos)
    return round(angle / TURN_STEP) if abs(angle) > dead_zone else 0


@kernel
def _turn(w: Work, turn: int) -> None:
    """The heading is a curve of one knot."""
    slope = limited(float(w.last_turn), float(turn)) if w.kind == PLAIN else float(turn)
    for frame in range(w.frames):
        if turn or frame == 0:
            u = (frame + 1) / w.frames
            steps = w.heading + turn * u + (slope - turn) * u * (1 - u) * (1 - u)
            w.turned[frame, 0], w.turned[frame, 1] = _facing(w, steps * TURN_STEP)
        else:
            w.turned[frame, 0], w.turned[frame, 1] = w.turned[0, 0], w.turned[0, 1]


@kernel
def _lift(w: Work, window: Work) -> int:
    clearance = window.lowest - w.position[1]
    if -BELOW_FLOOR_MM < clearance < ABOVE_FLOOR_MM:
        return 0
    return round(max(min(clearance / LIFT_MM, MAX_LIFT), -MAX_LIFT))
