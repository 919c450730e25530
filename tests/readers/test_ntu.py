"""NTU RGB+D's .skeleton files."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17
from posetok.errors import DataError
from track_files import MOTION, OTHER, read_all, read_one, text

# What stands for each of Kinect v2's joints, in the sensor's order.
ORDER = (
    "pelvis spine nose head_top l_shoulder l_elbow l_wrist l_wrist r_shoulder r_elbow r_wrist "
    "r_wrist l_hip l_knee l_ankle l_ankle r_hip r_knee r_ankle r_ankle thorax "
    "l_wrist l_wrist r_wrist r_wrist"
)
POINTS = [H36M17.joints.index(name) for name in ORDER.split()]
LIMBS = [index for index, name in enumerate(H36M17.joints) if name[1] == "_"]
A, B = "72057594037931101", "72057594037931102"  # one apart, which a float cannot tell


def skeleton(frames, state=2):
    lines = [len(frames)]
    for bodies in frames:
        lines.append(len(bodies))
        for body_id, pose in bodies.items():
            lines += [f"{body_id} 0 1 1 1 1 0 0.02 0.05 2", 25]
            lines += [
                f"{x} {y} {z} 1 2 NaN NaN 0 0 0 0 {state}" for x, y, z in pose[POINTS].tolist()
            ]
    return "".join(f"{line}\r\n" for line in lines)


def test_one_person_needs_no_declaration(tmp_path):
    path = text(tmp_path / "a.skeleton", skeleton([{A: pose} for pose in MOTION], state=1))
    track = read_one(path, units=None, up=None, fps=None)
    assert (track.video_id, track.units, track.up, track.fps) == ("clip", "m", "+y", 30)
    assert_array_equal(track.positions[:, LIMBS], MOTION[:, LIMBS])
    assert (track.confidence == 0.5).all()


def test_people_are_followed_by_their_body_id(tmp_path):
    frames = [
        {A: MOTION[n], B: OTHER[n]} if n % 2 else {B: OTHER[n], A: MOTION[n]} for n in range(40)
    ]
    frames[0], frames[1] = {}, {B: OTHER[1]}
    tracks = read_all(text(tmp_path / "a.skeleton", skeleton(frames)))
    for body_id, motion, first in ((A, MOTION, 2), (B, OTHER, 1)):
        track = tracks[f"clip_{body_id}"]
        assert_array_equal(track.positions[:, LIMBS], motion[first:, LIMBS])
        assert_allclose(track.times * 30, np.arange(first, 40))


@pytest.mark.parametrize("frames", [[], [{}, {}], [{A: np.zeros((17, 3))}]])
def test_a_file_with_nobody_in_it_is_empty(tmp_path, frames):
    assert not len(read_one(text(tmp_path / "a.skeleton", skeleton(frames))).positions)


SHORT = skeleton([{A: pose} for pose in MOTION[:2]])


def test_truncation_and_wrong_counts(tmp_path):
    for size in range(0, len(SHORT) - 4, 41):
        with pytest.raises(DataError, match="cut short"):
            read_all(text(tmp_path / "a.skeleton", SHORT[:size]))
    for count, message in (("1", "line 30 follows the 1 frames"), ("9" * 12, "ends before")):
        with pytest.raises(DataError, match=message):
            read_all(text(tmp_path / "a.skeleton", count + SHORT[1:]))


@pytest.mark.filterwarnings("error")
def test_changed_characters_give_tracks_or_a_data_error(tmp_path):
    chance, refused = random.Random(0), 0
    for _ in range(200):
        at = chance.randrange(chance.choice([60, len(SHORT)]))
        changed = SHORT[:at] + chance.choice([*"0 9-e\n.x²", "e99"]) + SHORT[at + 1 :]
        try:
            read_all(text(tmp_path / "a.skeleton", changed))
        except DataError:
            refused += 1
    assert 20 < refused < 200
