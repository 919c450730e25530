"""The skeleton that the parameters of SMPL, SMPL-H and SMPL-X move, without the models' files."""

import tomllib
from functools import cache
from pathlib import Path

import numpy as np

from posetok.body.body import SMPL22, SMPLH52
from posetok.body.rig import Rig
from posetok.body.rotations import Array, norm, to_rotvec

BODY_JOINTS, HAND_JOINTS = 22, 15
_MEASURES = tomllib.loads(Path(__file__).with_name("smpl_measures.toml").read_text("utf-8"))
_RELAXED = np.concatenate(list(_MEASURES["relaxed"].values()))
RELAXED_HANDS = np.concatenate([_RELAXED, _RELAXED * (1, -1, -1)])
_INDEX = {name: joint for joint, name in enumerate(SMPL22.joints)}
_LIMBS = [*SMPL22.limbs["l_leg"], *SMPL22.limbs["r_leg"], *range(_INDEX["l_elbow"], BODY_JOINTS)]


@cache
def smpl_rig(model: str, with_fingers: bool) -> Rig:
    """The neutral body in SMPL-H's order. Its root rests where it does for a translation of 0."""
    body = SMPLH52 if with_fingers else SMPL22
    offsets = np.array([*_MEASURES["offsets"].values(), *body.offsets[BODY_JOINTS:]])
    if model == "smplx":
        offsets[0] = _MEASURES["smplx_pelvis"]
    return Rig.from_offsets(body.joints, body.rig.parents, offsets)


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
