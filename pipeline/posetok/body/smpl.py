"""The skeleton that the parameters of SMPL, SMPL-H and SMPL-X move, without the models' files."""

from functools import cache

import numpy as np

from posetok.body.body import find_body
from posetok.body.names import SKELETONS
from posetok.body.rig import Rig
from posetok.body.rotations import Array, norm, to_rotvec

BODY_JOINTS, HAND_JOINTS = 22, 15
# Each joint's offset from its parent on SMPL's neutral body, in metres. The pelvis has the origin.
_OFFSETS = np.array(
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
    for joint, name in enumerate(SKELETONS["smpl22"])
    if name[2:] in ("hip", "knee", "ankle", "foot", "elbow", "wrist")
]
_SMPLX_PELVIS = (0.003123, -0.351407, 0.012037)  # its origin lies higher in the chest
# The axis-angles of the relaxed left hand, from which some tools count the fingers' rotations.
_RELAXED = np.array(
    [
        [(0.1117, 0.0429, -0.4164), (0.1088, -0.0660, -0.7562), (-0.0964, -0.0909, -0.1885)],
        [(-0.1181, 0.0509, -0.5296), (-0.1437, 0.0552, -0.7049), (-0.0192, -0.0923, -0.3379)],
        [(-0.4570, -0.1963, -0.6255), (-0.2147, -0.0660, -0.5069), (-0.3697, -0.0603, -0.0795)],
        [(-0.1419, -0.0859, -0.6355), (-0.3033, -0.0579, -0.6314), (-0.1761, -0.1321, -0.3734)],
        [(0.8510, 0.2769, -0.0915), (-0.4998, 0.0266, 0.0529), (0.5356, 0.0460, -0.2774)],
    ]
).reshape(HAND_JOINTS, 3)
RELAXED_HANDS = np.concatenate([_RELAXED, _RELAXED * (1, -1, -1)])
_INDEX = {name: joint for joint, name in enumerate(SKELETONS["smpl22"])}


@cache
def smpl_rig(model: str, with_fingers: bool) -> Rig:
    """The neutral body in SMPL-H's order. Its root rests where it does for a translation of 0."""
    body = find_body("smplh52" if with_fingers else "smpl22")
    offsets = np.concatenate([_OFFSETS, body.offsets[BODY_JOINTS:]])
    if model == "smplx":
        offsets[0] = _SMPLX_PELVIS
    return Rig.from_offsets(body.joints, [-1, *body.parents[1:]], offsets)


@np.errstate(all="ignore")
def are_joint_positions(values: Array) -> bool | None:
    """Whether (n, 22, 3) numbers have a human's limbs; None if they are all empty."""
    values = values[np.isfinite(values).all(axis=(1, 2)) & values.any(axis=(1, 2))]
    if not len(values):
        return None
    rig = smpl_rig("smpl", False)
    limbs = values[:, _LIMBS] - values[:, np.take(rig.parents, _LIMBS)]
    scales = norm(limbs) / np.take(rig.lengths, _LIMBS)
    return bool(np.mean(scales.max(axis=1) < 2 * scales.min(axis=1)) > 0.25)


def flexion(local: Array) -> float:
    """The mean bend of knees and elbows in radians, from (n, joints, 4). Backwards is negative."""
    hinges = (("l_knee", 0, 1), ("r_knee", 0, 1), ("l_elbow", 1, -1), ("r_elbow", 1, 1))
    bends = [sign * to_rotvec(local[:, _INDEX[name]])[:, axis] for name, axis, sign in hinges]
    return float(np.nansum(bends)) / max(1, len(hinges) * len(local))


def stands_on_floor(poses: Array, axis: int) -> bool:
    """Whether most (n, joints, 3) poses have a foot near 0 on this axis, and the trunk along it."""
    heights = poses[..., axis]
    foot = np.minimum(heights[:, _INDEX["l_foot"]], heights[:, _INDEX["r_foot"]])
    trunk = heights[:, _INDEX["neck"]] - heights[:, 0]
    return bool(np.mean((np.abs(foot) < 0.25) & (trunk > 0.35)) > 0.5)
