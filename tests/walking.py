"""A walk on any body, and its clean frames."""

import numpy as np
from scipy.spatial.transform import Rotation

from posetok.body.body import H36M17
from posetok.pose.cleaning import clean_track
from posetok.pose.settings import CleanSettings
from posetok.pose.track import Frames, Tally, Track, TrackId

SWINGS = {"knee": 0.5, "ankle": 0.7, "foot": 0.7, "elbow": -0.4, "wrist": -0.6}


def walk(frames, body=H36M17, fps=30):
    """On canonical bones, at 1.2 m/s along z and a stride a second."""
    seconds = np.arange(frames) / fps
    joints = [np.stack([0 * seconds, 0.9 + 0.02 * np.sin(13 * seconds), 1.2 * seconds], axis=1)]
    for joint, name in list(enumerate(body.joints))[1:]:
        rest = (0, -1, 0) if name[2:] in ("elbow", "wrist") else body.rest_directions[joint]
        swing = SWINGS.get(name[2:], 0) * (1 if name[0] == "l" else -1)
        turn = Rotation.from_rotvec(swing * np.sin(2 * np.pi * seconds)[:, None] * [1, 0, 0])
        joints.append(joints[body.parents[joint]] + body.lengths[joint] * turn.apply(rest))
    return np.stack(joints, axis=1).astype(np.float32)


def cleaned(positions, track=None, block=1024, **settings):
    """`track` has the Track's other fields."""
    fields, tally = {"units": "m", "up": "+y", "fps": 30, **(track or {})}, Tally()
    source = Track(TrackId("v"), positions, **fields)
    return Frames.joined(list(clean_track(source, CleanSettings(**settings), tally, block))), tally
