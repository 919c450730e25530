"""SMPL's 22 body joints from their rotations. SMPL-H and SMPL-X begin with the same joints.

Only operations that IEEE 754 rounds exactly are used, in a fixed order: no BLAS, and not the
system's sine. So every CPU gives the same bits.
"""

import math

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import SMPL22

Doubles = NDArray[np.float64]

JOINTS = len(SMPL22.joints)
# Each joint's offset from its parent on SMPL's neutral body, in metres. The pelvis has the origin.
OFFSETS = np.array(
    [
        (-0.001795, -0.223333, 0.028219),  # pelvis
        (0.069520, -0.091406, -0.006815),  # l_hip
        (-0.067670, -0.090522, -0.004320),  # r_hip
        (-0.002533, 0.108963, -0.026696),  # spine1
        (0.034277, -0.375199, -0.004496),  # l_knee
        (-0.038290, -0.382569, -0.008850),  # r_knee
        (0.005487, 0.135180, 0.001092),  # spine2
        (-0.013596, -0.397960, -0.043693),  # l_ankle
        (0.015774, -0.398415, -0.042312),  # r_ankle
        (0.001457, 0.052922, 0.025425),  # spine3
        (0.026358, -0.055791, 0.119288),  # l_foot
        (-0.025372, -0.048144, 0.123348),  # r_foot
        (-0.002778, 0.213870, -0.042857),  # neck
        (0.078845, 0.121749, -0.034090),  # l_collar
        (-0.081759, 0.118833, -0.038615),  # r_collar
        (0.005152, 0.064970, 0.051349),  # head
        (0.090977, 0.030469, -0.008868),  # l_shoulder
        (-0.096012, 0.032551, -0.009143),  # r_shoulder
        (0.259612, -0.012772, -0.027456),  # l_elbow
        (-0.253742, -0.013329, -0.021401),  # r_elbow
        (0.249234, 0.008986, -0.001171),  # l_wrist
        (-0.255298, 0.007772, -0.005559),  # r_wrist
    ]
)
_LIMBS = [
    joint
    for joint, name in enumerate(SMPL22.joints)
    if name[2:] in ("hip", "knee", "ankle", "foot", "elbow", "wrist")
]
_SERIES = [(-1) ** (power // 2) / math.factorial(power) for power in range(30)]


def joint_positions(rotations: Doubles, pelvis: Doubles) -> Doubles:
    """(n, 22, 3) from (n, 22, 3, 3) rotations, each relative to its parent, and (n, 3)."""
    local = np.ascontiguousarray(rotations.transpose(1, 2, 3, 0))
    turned, places = [local[0]], [pelvis.T]
    for joint in range(1, JOINTS):
        parent = SMPL22.parents[joint]
        x, y, z = turned[parent].transpose(1, 0, 2)
        across, up, ahead = OFFSETS[joint]
        places.append(places[parent] + (x * across + y * up + z * ahead))
        own = local[joint]
        turned.append(x[:, None] * own[0] + y[:, None] * own[1] + z[:, None] * own[2])
    return np.stack(places).transpose(2, 0, 1)


def rotation_matrices(axis_angles: Doubles) -> Doubles:
    """(..., 3, 3) from (..., 3) vectors whose length is the angle in radians."""
    x, y, z = np.moveaxis(axis_angles, -1, 0)
    angle = np.sqrt(x * x + y * y + z * z)
    x, y, z = (part / np.where(angle == 0, 1, angle) for part in (x, y, z))
    sin, cos = sin_cos(angle)
    rest = 1 - cos
    entries = (
        *(x * x * rest + cos, x * y * rest - z * sin, x * z * rest + y * sin),
        *(x * y * rest + z * sin, y * y * rest + cos, y * z * rest - x * sin),
        *(x * z * rest - y * sin, y * z * rest + x * sin, z * z * rest + cos),
    )
    return np.stack(entries, axis=-1).reshape(*angle.shape, 3, 3)


def sin_cos(angle: Doubles) -> tuple[Doubles, Doubles]:
    angle = angle - math.tau * np.rint(angle / math.tau)
    square = angle * angle
    sin, cos = np.zeros_like(angle), np.zeros_like(angle)
    for total, terms in ((sin, _SERIES[1::2]), (cos, _SERIES[::2])):
        for term in reversed(terms):
            total *= square
            total += term
    return sin * angle, cos


@np.errstate(all="ignore")
def are_joint_positions(values: NDArray) -> bool | None:
    """Whether (n, 22 or more, 3) numbers have a human's limbs; None if they are all empty."""
    values = values[:, :JOINTS].astype(np.float64)
    values = values[np.isfinite(values).all(axis=(1, 2)) & values.any(axis=(1, 2))]
    if not len(values):
        return None
    limbs = values[:, _LIMBS] - values[:, np.take(SMPL22.parents, _LIMBS)]
    scales = np.linalg.norm(limbs, axis=2) / np.take(SMPL22.lengths, _LIMBS)
    return bool(np.mean(scales.max(axis=1) < 2 * scales.min(axis=1)) > 0.25)
