"""A walk on any body, and its clean frames."""

import numpy as np
from scipy.spatial.transform import Rotation

from posetok.body.body import H36M17
from posetok.pose.cleaning import clean_track
from posetok.pose.track import CleanSettings, Frames, Tally, Track, TrackId, Windows, WindowSettings
from posetok.pose.windows import Holds, Preparation, codec_windows

HOLDS_ALL = Holds(True, True, True, True)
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


def track_of(positions, **fields):
    return Track(TrackId("v"), positions, **{"units": "m", "up": "+y", "fps": 30, **fields})


def cleaned(positions, track=None, block=1024, **settings):
    """`track` has the Track's other fields."""
    source, tally = track_of(positions, **(track or {})), Tally()
    return Frames.joined(list(clean_track(source, CleanSettings(**settings), tally, block))), tally


def prepared(items, body=H36M17, holds=HOLDS_ALL, up="+y", **settings):
    """The windows that a codec gets, in one batch, and the counts."""
    tally = Tally()
    preparation = Preparation(body, CleanSettings(**settings), WindowSettings(), holds, up)
    batches = list(codec_windows(items, preparation, tally))
    return Windows.joined(batches) if batches else None, +tally.counts
