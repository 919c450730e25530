"""The flags and the config that `inspect` suggests."""

import json
import re
import tomllib
from fnmatch import fnmatchcase

import numpy as np
import pytest

from mocap_files import bvh_text
from posetok.readers.settings import SourceSettings
from posetok.readers.suggest import describe, folder_config
from track_files import MOTION, npy


def lifted(metres):
    path = np.linspace([0, 0, 0], [metres, 0, 0], len(MOTION))[:, None]
    return (MOTION - MOTION[:, :1] + path) * [1, -1, -1]


@pytest.mark.parametrize(
    ("metres", "flags"), [(0, "--source motionbert"), (4, "--units m --up -y")]
)
def test_a_preset_that_drops_travel_is_not_guessed_for_a_walk(tmp_path, metres, flags):
    *_, command = describe(npy(tmp_path, lifted(metres)), SourceSettings())
    assert flags in command
    assert ("--source" in command) == (not metres)


def test_mmpose_is_known_by_its_layout(tmp_path):
    poses = (lifted(0)[..., [0, 2, 1]] * [-1, 1, -1]).tolist()
    frames = [{"frame_id": n, "instances": [{"keypoints": pose}]} for n, pose in enumerate(poses)]
    (tmp_path / "a.json").write_text(json.dumps(frames))
    *_, command = describe(tmp_path / "a.json", SourceSettings())
    assert "--source mmpose --fps 30" in command


def test_a_rigs_frames_and_joints_are_listed(tmp_path):
    (tmp_path / "a.bvh").write_text(bvh_text()[0])
    frames, joints, *_ = describe(tmp_path / "a.bvh", SourceSettings())
    assert frames == "a: 12 frames at 30 fps"
    assert "points: Hips, " in joints


def test_a_folders_config_has_a_table_for_each_kind_and_guesses_nothing(tmp_path):
    arrays = {"odd [1].npy": MOTION * 1000, "flat.npy": MOTION[..., :2]}
    arrays |= {f'li"fted/{n}.npy': lifted(metres) for n, metres in enumerate((0, 0, 4))}
    (tmp_path / 'li"fted').mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    (tmp_path / "a.bvh").write_text(bvh_text()[0])
    text = folder_config(tmp_path, [*arrays, "a.bvh", "notes.txt"])
    assert all(list(table) == ["pattern"] for table in tomllib.loads(text)["sources"])

    config = tomllib.loads(re.sub(r"(QUESTION.*\n *)# ", r"\1", text))
    assert config["input"]["exclude"] == ["flat.npy"]

    def keys(name):
        table = next(t for t in config["sources"] if fnmatchcase(name, t["pattern"]))
        return {key: value for key, value in table.items() if key != "pattern"}

    assert keys("a.bvh") == {}
    assert keys('li"fted/2.npy') == {"preset": "motionbert", "fps": 30}
    assert keys("odd [1].npy") == {"skeleton": "h36m17", "units": "mm", "up": "+y", "fps": 30}
