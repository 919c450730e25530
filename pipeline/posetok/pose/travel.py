"""The pelvis's path, at the size at which the canonical legs' steps fit it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.pose.geometry import Floats, bone_vectors, norms, row_medians
from posetok.pose.track import Track

_SAMPLE_FRAMES = 512
# A pelvis that was fixed, and then saved with few digits or averaged from two hips, moves less.
STILL_METRES = 0.001


@dataclass(frozen=True)
class Travel:
    scale: np.float32
    is_real: bool

    def channels(self, pelvis: Floats) -> dict[str, Floats]:
        """`pelvis` is (..., 3), in the person's own metres."""
        path = pelvis * (self.scale if self.is_real else np.float32("nan"))
        return {"travel": path, "scale": np.full(pelvis.shape[:-1], self.scale, np.float32)}


def travel_of(track: Track, is_present: NDArray[np.bool_], metres: float) -> Travel:
    """`metres` is the size of the track's unit."""
    whole = np.flatnonzero(is_present.all(axis=1))
    sample = track.positions[whole[:: len(whole) // _SAMPLE_FRAMES + 1]] * np.float32(metres)
    pelvis = track.positions[is_present[:, 0], 0] * np.float32(metres)
    return Travel(travel_scale(sample, track.body), track.travels and moves(pelvis))


def travel_scale(poses: Floats, body: Body) -> np.float32:
    """The canonical leg's length over this person's, from (n, J, 3) poses in metres."""
    if not len(poses):
        return np.float32(1)
    lengths = norms(bone_vectors(poses.transpose(2, 0, 1), body))
    a, b, c, d = row_medians(lengths.T[np.subtract(body.leg_joints, 1)])
    legs = a + b + c + d
    return np.float32(2 * body.leg_length) / legs if legs > 0 else np.float32(1)


def moves(pelvis: Floats) -> bool:
    return bool(len(pelvis)) and bool(np.ptp(pelvis, axis=0).max() > STILL_METRES)
