"""Tables with a row for each frame and point, and objects whose keys are numbers."""

import json
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers import limits
from track_files import MOTION, OTHER, frame_rows, jsonl, read_all, read_one, text

pd = pytest.importorskip("pandas")
JOINTS = H36M17.joints
KEPT = np.r_[:10, 25:40]


def points(motion=MOTION, labels=range(17), frames=range(40), **more):
    return [
        {**more, "frame": int(n), "joint": label, **dict(zip("xyz", point, strict=True))}
        for n in frames
        for label, point in zip(labels, motion[n].tolist(), strict=True)
    ]


@pytest.fixture(params=["csv", "parquet", "jsonl"])
def save(request, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_VALUES", 2000)

    def save(rows, **renamed):
        path, table = tmp_path / f"a.{request.param}", pd.DataFrame(rows).rename(columns=renamed)
        if request.param == "jsonl":
            return jsonl(path, table.to_dict("records"))
        getattr(table, f"to_{request.param}")(path)
        return path

    return save


@pytest.mark.parametrize(
    "labels",
    [range(17), range(1, 18), JOINTS, [f"body_{j}" for j in JOINTS], [f"j{n}" for n in range(17)]],
    ids=range(5),
)
def test_rows_in_any_order(save, labels):
    rows = points(labels=labels, frames=KEPT, visibility=0.5)
    random.Random(0).shuffle(rows)
    if isinstance(rows[0]["joint"], str):
        rows[0]["joint"] = rows[0]["joint"].upper().replace("_", " ")
    track = read_one(save(rows))
    assert_array_equal(track.positions, MOTION[KEPT])
    assert_allclose(track.times * 30, KEPT)
    assert (track.confidence == 0.5).all()


def test_a_point_without_a_row_is_missing_and_far_ids_are_not_the_body(save):
    rows = [
        row for row in points() if row["joint"] != 16 and (row["frame"], row["joint"]) != (3, 2)
    ]
    rows += points(OTHER, labels=range(100, 117))
    expected = MOTION.copy()
    expected[:, 16] = expected[3, 2] = np.nan
    path = save(rows, frame="sync_index", joint="point_id", x="x_coord", y="y_coord", z="z_coord")
    assert_array_equal(read_one(path, skeleton="h36m17").positions, expected)


def test_a_point_has_one_name_however_unicode_spells_it(save):
    rows = points(labels=JOINTS)
    rows[0]["joint"] = "\uff50elvis"  # a full-width p
    assert_array_equal(read_one(save(rows)).positions, MOTION)


def test_subjects_are_told_apart_by_the_prefix_of_their_points(save):
    ann, bo = ([f"{subject}:{joint}" for joint in JOINTS] for subject in ("Ann", "Bo"))
    tracks = read_all(save(points(labels=ann) + points(OTHER, labels=bo)))
    assert_array_equal(tracks["clip_ann"].positions, MOTION)
    assert_array_equal(tracks["clip_bo"].positions, OTHER)


def test_another_skeletons_ids_are_not_cut_to_fit(save):
    path = save(points() + points(MOTION[:, :7], labels=range(17, 24)))
    with pytest.raises(DataError, match="got 24"):
        read_one(path, skeleton="h36m17")


def test_hands_and_face_under_the_same_ids(save):
    rows = points(type="pose") + points(OTHER, type="left_hand") + points(OTHER, type="face")
    assert_array_equal(read_one(save(rows)).positions, MOTION)


def test_people_and_timestamps(save):
    rows = points(person=1) + points(OTHER, frames=range(8, 40), person=2)
    for row in rows:
        row["frame"] = 1.7e12 + row["frame"] * 40
    tracks = read_all(save(rows, frame="timestamp"), fps=None)
    assert_array_equal(tracks["clip_2"].positions, OTHER[8:])
    assert_allclose(tracks["clip_2"].times * 25, np.arange(8, 40))
    with pytest.raises(DataError, match=r"more than once in frame.*person_key"):
        read_all(save(rows, person="who"))


@pytest.mark.parametrize("key", ["{}", "joint_{}"])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_keys_are_in_numeric_order(tmp_path, key, first):
    rows = [
        {"frame": n, "joints": {key.format(j): p for j, p in enumerate(pose.tolist(), first)}}
        for n, pose in enumerate(MOTION)
    ]
    path = jsonl(tmp_path / "a.jsonl", rows)
    assert_array_equal(read_one(path).positions, MOTION)
    by_index = {joint: index for index, joint in enumerate(JOINTS)}
    assert_array_equal(read_one(path, joints=by_index).positions, MOTION)


@pytest.mark.parametrize("keys", [JOINTS, list(map(str, range(17)))])
def test_a_row_may_itself_be_the_object_of_joints(tmp_path, keys):
    rows = [{"frame": n, **dict(zip(keys, MOTION[n].tolist(), strict=True))} for n in range(40)]
    assert_array_equal(read_one(jsonl(tmp_path / "a.jsonl", rows)).positions, MOTION)


def test_x_y_z_beside_poses_that_begin_late_are_not_the_long_form(tmp_path):
    rows = frame_rows(id=1, x=0, y=0, z=0)
    late = [{**rows[0], "frame": n, "joints": None} for n in range(40, 1100)] + rows
    track = read_one(text(tmp_path / "a.json", json.dumps(late)))
    assert_array_equal(track.positions[:40], MOTION)


def test_numbered_scores_and_frames(tmp_path):
    scores = {str(j): j / 16 for j in range(17)}
    track = read_one(jsonl(tmp_path / "a.jsonl", frame_rows(scores=scores)))
    assert_array_equal(track.confidence[0], np.arange(17) / 16)
    video = {"joints": {str(n): MOTION[n].tolist() for n in KEPT}}
    track = read_one(jsonl(tmp_path / "a.jsonl", [video]))
    assert_array_equal(track.positions[KEPT], MOTION[KEPT])
    assert np.isnan(track.positions[10:25]).all()


def test_an_unused_text_column_gets_one_note(tmp_path):
    rows = frame_rows(video_id="a", text="walks") + frame_rows(video_id="b", text="runs")
    read_all(jsonl(tmp_path / "a.jsonl", rows), tally := Tally())
    assert ["`text` column" in warning for warning in tally.warnings] == [True]


def test_a_key_does_not_pass_rotations_off_as_positions(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"body_pose": [[0.1, 0.2, 0.3]] * 21, "betas": [0] * 10}])
    with pytest.raises(DataError, match="holds rotations"):
        read_one(path, key="body_pose")
