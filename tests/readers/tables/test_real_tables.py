"""Tables that real tools wrote, with the flags that the docs give for them."""

import numpy as np
import pytest

from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.read import read_tracks
from posetok.readers.settings import PRESETS, SourceSettings


def read(shared, name, preset=None, **declared):
    settings = SourceSettings(**(PRESETS[preset]["source"] if preset else {}) | declared)
    return list(read_tracks(shared / "data/tracks" / name, "clip", settings, Tally()))


@pytest.mark.parametrize(
    ("name", "declared", "frames"),
    [
        ("csv/captury_gait.csv", {"units": "mm", "up": "+y", "fps": 50}, 159),
        ("csv/vicon_static.csv", {"units": "mm", "up": "+z"}, 275),
        (
            "csv/long_caliscope.csv",
            {"skeleton": "mediapipe33", "units": "m", "up": "+x", "fps": 30},
            267,
        ),
        ("freemocap/squat.csv", {"preset": "freemocap", "fps": 30}, 235),
        ("ntu/S001C001P001R001A001.skeleton", {"preset": "ntu"}, 103),
    ],
)
def test_every_frame_is_read_and_upright(shared, name, declared, frames):
    (track,) = read(shared, name, **declared)
    assert (len(track.positions), track.times) == (frames, None)
    thorax, pelvis = (track.positions[:, track.body.joints.index(j)] for j in ("thorax", "pelvis"))
    trunk = (thorax - pelvis) / np.linalg.norm(thorax - pelvis, axis=1, keepdims=True)
    assert np.nanmedian(trunk[:, "xyz".index(track.up[1])]) > 0.8


@pytest.mark.parametrize(
    ("name", "declared", "reason"),
    [
        ("csv/nexus_upper_body.csv", {"up": "+z"}, "found no .*knee"),
        ("mediapipe/normalised_jump.csv", {"preset": "mediapipe", "fps": 30}, "world landmarks"),
    ],
)
def test_what_is_no_whole_body_in_space_is_refused(shared, name, declared, reason):
    with pytest.raises(DataError, match=reason):
        read(shared, name, **declared)
