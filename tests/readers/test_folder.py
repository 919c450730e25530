import re
from fnmatch import fnmatchcase

import pytest

from posetok.readers.folder import choose_tracks
from posetok.readers.settings import SourceSettings


@pytest.mark.parametrize(
    ("preset", "taken", "left"),
    [
        ("pose2sim", "walk.trc", "walk.c3d"),
        (None, "a.npy b.csv", "notes.pkl"),
        (None, "a.bvh b.c3d", ""),
        ("bvh", "a.bvh", "a.json"),
        ("wham", "a/wham_output.pkl", "a/slam_results.pth"),
        ("gvhmr", "a/hmr4d_results.pt", "a/preprocess/bbx.pt"),
        ("amass", "s1/walk_poses.npz", "s1/shape.npz s1/male_stagei.npz"),
        ("humanml3d", "new_joints/1.npy new_joint_vecs/2.npy", "new_joint_vecs/1.npy Mean.npy"),
        ("freemocap", "a/body_3d_xyz.npy b/c.csv", "a/body_3d_xyz.csv a/raw_data/all.npy"),
    ],
)
def test_what_lies_beside_the_tracks_is_passed_over_aloud(preset, taken, left):
    chosen, warnings = choose_tracks(f"{taken} {left}".split(), SourceSettings(preset=preset))
    assert (chosen, len(warnings)) == (taken.split(), bool(left))


@pytest.mark.parametrize(
    "copies",
    [
        "{}_0-99.trc {}_0-99_filt_butterworth.trc {}_0-99_filt_butterworth_LSTM.trc",
        "{}.trc {}_filt_butterworth_on_speed.trc",
        "PreAugmentation/{}.trc PostAugmentation_v0.3/{}_LSTM.trc",
        "s/PreAugmentation/{0}.trc s/PostAugmentation/{0}/{0}.trc",
    ],
)
def test_the_warning_about_repeated_trials_names_a_pattern_that_picks_one(copies):
    paths = [copy.format(trial) for trial in ("walk", "run") for copy in copies.split()]
    chosen, (warning,) = choose_tracks(paths, SourceSettings())
    pattern = re.search(r"input.pattern=(.*)'", warning)[1]
    picked = [path for path in chosen if fnmatchcase(path, pattern)]
    assert picked == [copies.split()[-1].format(trial) for trial in ("walk", "run")]
    assert not choose_tracks(picked, SourceSettings())[1]
