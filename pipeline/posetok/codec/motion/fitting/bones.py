"""One window of the bones, each fitted against its decoded parent."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import kernel
from posetok.codec.motion.constants import (
    FIRST_BONE,
)
from posetok.codec.motion.fitting.curve import (
    ROUNDING_MM,
    Tables,
    Work,
)
from posetok.codec.motion.fitting.knots import fit_curve

ROOM_MM = 14.5  # what a child's own places may add to its parent's error along it
RETRIES = 4  # each with more such room


@kernel
def fit_bones(
    t: Tables, w: Work, pose: NDArray[np.float64], rows: NDArray[np.int32], keep: bool
) -> None:
    joints, bound = pose.shape[1], w.tolerance - ROUNDING_MM
    for frame in range(w.frames):
        sin, cos = w.turned[frame, 0], w.turned[frame, 1]
        for joint in range(1, joints):
            x, z = pose[frame, joint, 0], pose[frame, joint, 2]
            w.given[joint, frame, 0], w.given[joint, frame, 2] = (
                x * cos - z * sin,
                x * sin + z * cos,
            )
            w.given[joint, frame, 1] = pose[frame, joint, 1]

    w.limit, w.child_limit = 1 / (bound * bound), 1 / (bound * bound - ROOM_MM * ROOM_MM)
    for _ in range(RETRIES):
        is_met = True
        for joint in range(1, joints):
            _aim(t, w, joint, joints)
            is_met &= fit_curve(t, w, rows[w.curve], keep)
            for frame in range(w.frames):
                for axis in range(3):
                    parent = w.decoded[t.parents[joint], frame, axis]
                    w.decoded[joint, frame, axis] = parent + w.path[frame, axis]
        if is_met or w.most_knots < w.frames:
            break
        w.child_limit *= 2

    for frame in range(w.frames):
        sin, cos = w.turned[frame, 0], w.turned[frame, 1]
        for joint in range(1, joints):
            x, z = w.decoded[joint, frame, 0], w.decoded[joint, frame, 2]
            pose[frame, joint, 0], pose[frame, joint, 2] = x * cos + z * sin, z * cos - x * sin
            pose[frame, joint, 1] = w.decoded[joint, frame, 1]


@kernel
def _aim(t: Tables, w: Work, joint: int, joints: int) -> None:
    w.curve, w.length, w.children = joint + FIRST_BONE - 1, t.lengths[joint], 0
    w.places[0] = w.last_places[w.curve]
    for axis in range(3):
        w.knots[0, axis] = t.places[w.places[0], axis]
        for frame in range(w.frames):
            parent = w.decoded[t.parents[joint], frame, axis]
            w.target[frame, axis] = w.given[joint, frame, axis] - parent
    for child in range(joint + 1, joints):
        if t.parents[child] == joint:
            shrink = 1 / t.lengths[child]
            for frame in range(w.frames):
                for axis in range(3):
                    bone = w.given[child, frame, axis] - w.given[joint, frame, axis]
                    w.child_axes[w.children, frame, axis] = bone * shrink
            w.children += 1
