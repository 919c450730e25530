import json
import pickle

import pytest

from posetok.errors import DataError
from posetok.readers.registry import choose_tracks, take_of
from posetok.readers.settings import SourceSettings
from track_files import MOTION, csv_text, npy, read_one


@pytest.mark.parametrize(
    ("preset", "taken", "left"),
    [
        ("pose2sim", "walk.trc run.c3d", "walk.c3d"),
        (None, "a.bvh b.c3d c.npy d.csv e.pkl f.amc", ""),
        ("bvh", "a.bvh b.c3d", "a.fbx"),
        (None, "a.bvh", "a.amc"),
        (None, "a.csv b.csv.gz c.mat", "a.h5"),
        (None, "a/wham_output.pkl", "a/slam_results.pth"),
        (None, "a/hmr4d_results.pt", "a/preprocess/bbx.pt"),
        ("amass", "s1/walk.npz", "s1/shape.npz s1/male_stagei.npz"),
        (None, "new_joints/1.npy new_joint_vecs/2.npy", "new_joint_vecs/1.npy Mean.npy"),
        ("freemocap", "a/body_3d_xyz.npy b/c.csv", "a/body_3d_xyz.csv a/raw_data/all.npy"),
    ],
)
def test_only_by_products_and_copies_are_passed_over(preset, taken, left):
    chosen, notes = choose_tracks(
        f"{taken} {left}".split(), lambda _: SourceSettings(preset=preset)
    )
    assert (chosen, len(notes)) == (taken.split(), bool(left))


@pytest.mark.parametrize(
    "copies",
    [
        "{}_0-99.trc {}_0-99.c3d {}_0-99_filt_butterworth.trc {}_0-99_filt_butterworth_LSTM.trc",
        "{}.trc {}_filt_butterworth_on_speed.trc",
        "PreAugmentation/{}.trc PostAugmentation_v0.3/{}_LSTM.trc",
        "s/PreAugmentation/{0}.trc s/PostAugmentation/{0}/{0}.trc",
    ],
)
def test_the_last_copy_of_each_take_is_read(copies):
    paths = [copy.format(trial) for trial in ("walk", "run") for copy in copies.split()]
    chosen, _ = choose_tracks(paths, lambda _: SourceSettings())
    assert chosen == [copies.split()[-1].format(trial) for trial in ("walk", "run")]
    assert len({take_of(path[:-4], path) for path in paths if path.endswith("trc")}) == 2


def test_the_people_of_a_take_are_all_read_and_share_it():
    paths = ["duet_P1_0-99_filt_butterworth.trc", "duet_P2_0-99.trc"]
    assert choose_tracks(paths, lambda _: SourceSettings())[0] == paths
    assert {take_of(path[:-4], path) for path in paths} == {"duet_0-99"}


@pytest.mark.parametrize("key", [None, "joints"])
def test_other_files_are_told_from_motion_that_cannot_be_read(tmp_path, key):
    npy(tmp_path, MOTION[..., :2])
    motion = {"a.csv": csv_text().encode(), "cut.pkl": pickle.dumps(MOTION)[:99], "empty.bvh": b""}
    others = {
        "labels.csv": b"clip,label\na,walk\nb,run\n",
        "meta.json": json.dumps({"subjects": ["a"], "year": 2020}).encode(),
        "split.pkl": pickle.dumps({"train": [1, 2, 3]}),
    }
    for name, data in (motion | others).items():
        (tmp_path / name).write_bytes(data)
    taken, (note,) = choose_tracks(
        ["clip.npy", *motion, *others], lambda _: SourceSettings(key=key), tmp_path
    )
    assert taken == ["clip.npy", *motion]
    assert "hold no motion (3)" in note


@pytest.mark.parametrize("name", ["a.amc", "a.h5", "a.csv.gz"])
def test_a_format_that_is_not_read_fails_with_advice(tmp_path, name):
    with pytest.raises(DataError, match="convert it to BVH"):
        read_one(tmp_path / name)
