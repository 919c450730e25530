"""HumanML3D's 263 features a frame, back to the joint positions that they were made from.

A frame begins with the pelvis's turn about y to the next frame (half the angle), its step along x
and z, and its height. Then come the other 21 joints, seen from the spot on the floor under the
pelvis with that turn undone. The rest (rotations, velocities, foot contacts) is not needed.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.smpl.kinematics import JOINTS, are_joint_positions, sin_cos
from posetok.readers.arrays.stored import Stored
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings

_WIDTH, _FPS = 263, 20


def are_features(array: Stored) -> bool:
    return array.shape[-1:] == (_WIDTH,) and array.shape[:-2] in ((), (1,)) and len(array.shape) > 1


def feature_clip(array: Stored, settings: SourceSettings) -> Clip:
    frames = array.shape[-2]
    limits.check_limit(frames, limits.MAX_FRAMES, "frames in one video")
    return Clip(
        (frames, JOINTS, 3),
        _blocks(array, frames, settings.checks),
        skeleton="smpl22",
        units="m",
        up="+y",
        # Other data sets borrow the features at their own rates.
        fps=None if settings.fps or settings.fps_json else _FPS,
        notes=("joints and travel recovered from HumanML3D's 263 features",),
    )


def _blocks(array: Stored, frames: int, checks: bool) -> Iterator[NDArray]:
    before, heading, place = np.zeros((1, 3)), np.zeros(1), np.zeros((1, 3))
    for index, features in enumerate(array.rows(frames)):
        joints = features[:, 1 : 1 + 3 * JOINTS].reshape(-1, JOINTS, 3).copy()
        joints[:, 0] = 0
        joints[:, 0, 1] = features[:, 3]
        if checks and index == 0 and are_joint_positions(joints) is False:
            raise DataError(
                "it has the shape of HumanML3D's features, but their joints make no body. If they "
                "are normalised, as a model's output is, multiply by Std.npy and add Mean.npy"
            )
        turn, across, ahead = np.concatenate([before, features[:-1, :3]]).T
        with np.errstate(all="ignore"):
            heading = np.cumsum(np.append(heading[-1], turn))[1:]
            sin, cos = sin_cos(2 * heading)
            steps = _turned(np.stack([across, np.zeros_like(turn), ahead], axis=1), sin, cos)
            place = np.cumsum(np.concatenate([place[-1:], steps]), axis=0)[1:]
            block = (_turned(joints, sin[:, None], cos[:, None]) + place[:, None]).astype("f4")
        before = features[-1:, :3]
        yield block


def _turned(points: NDArray, sin: NDArray, cos: NDArray) -> NDArray:
    x, y, z = np.moveaxis(points, -1, 0)
    return np.stack([x * cos - z * sin, y, x * sin + z * cos], axis=-1)
