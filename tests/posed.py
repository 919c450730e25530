"""Motion of any body, from known rotations."""

import numpy as np
from scipy.spatial.transform import Rotation

FRAMES = 96


def posed(body, turns, path=0):
    """Forward kinematics. `turns` has rotation vectors (T, 3) by the joint at which a bone ends."""
    poses = np.zeros((FRAMES, len(body.joints), 3)) + np.reshape(path, (-1, 1, 1))
    axes = []
    for joint, (name, parent) in enumerate(zip(body.joints, body.parents, strict=True)):
        turn = Rotation.from_rotvec(turns.get(name, np.zeros((FRAMES, 3))))
        axes.append(axes[parent] * turn if joint else turn)
        bone = np.multiply(body.rest_directions[joint], body.lengths[joint])
        poses[:, joint] = poses[:, parent] + axes[joint].apply(bone)
    return poses
