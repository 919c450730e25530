"""Tables that real tools wrote, with the flags that the docs give for them."""

import numpy as np
import pytest

from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings, preset_keys


def read(shared, name, preset=None, **declared):
    settings = SourceSettings(**(preset_keys(preset) if preset else {}) | declared)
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


def test_a_file_without_legs_is_read(shared):
    (track,) = read(shared, "csv/nexus_upper_body.csv", up="+z")
    seen = dict(zip(track.body.joints, np.isfinite(track.positions[0, :, 0]), strict=True))
    assert seen["pelvis"] and seen["r_wrist"] and not seen["l_knee"]


def test_landmarks_in_the_images_units_are_refused(shared):
    with pytest.raises(DataError, match="world landmarks"):
        read(shared, "mediapipe/normalised_jump.csv", "mediapipe", fps=30)


@pytest.mark.parametrize(
    ("name", "clean", "declared"),
    [
        ("trc_spaces_and_tabs.trc", "trc_clean.trc", {"up": "+y"}),
        ("mediapipe_tasks.json", "mediapipe_clean.npy", {"preset": "mediapipe", "fps": 30}),
    ],
)
def test_files_as_their_tools_write_them(shared, name, clean, declared):
    (track,), (expected,) = (read(shared, f"../faults/{n}", **declared) for n in (name, clean))
    np.testing.assert_allclose(track.positions, expected.positions, atol=1e-6)
