"""Files as pandas, np.savez and hand-written loops leave them."""

import json
import shlex

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers import limits
from track_files import MOTION, frame_rows, jsonl, npy, read_all, read_one, text

KEPT = np.r_[:10, 25:40]
SCORES = np.linspace(0, 1, 40, dtype=np.float32)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def wide(pd):
    columns = [f"{joint}_{axis}" for joint in H36M17.joints for axis in "xyz"]
    return pd.DataFrame(MOTION.reshape(40, -1), columns=columns)


@pytest.fixture(params=["csv", "parquet"])
def save(request, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_VALUES", 520)  # a table ends where rows are left out

    def save(table):
        path = tmp_path / f"clip.{request.param}"
        getattr(table, f"to_{request.param}")(path)
        return path

    return save


def npz(folder, **arrays):
    np.savez(folder / "clip.npz", **arrays)
    return folder / "clip.npz"


@pytest.mark.parametrize("rows", [KEPT, np.s_[16:], np.s_[::2]])
def test_an_index_named_frame_numbers_the_frames(wide, save, rows):
    track = read_one(save(wide.rename_axis("frame").iloc[rows]))
    assert_allclose(track.times * 30, np.arange(40)[rows])


def test_an_unnamed_index_with_holes_needs_a_decision(wide, save):
    assert read_one(save(wide)).times is None
    path = save(wide.iloc[KEPT])
    with pytest.raises(DataError, match="goes from 9 to 25") as caught:
        read_one(path)
    key = shlex.split(str(caught.value).split("source.frame_key=")[1].partition(" if ")[0])[0]
    assert_allclose(read_one(path, frame_key=key).times * 30, KEPT)
    assert read_one(path, frame_key="").times is None


@pytest.mark.parametrize("column", ["subject", "File Name", "id"])
@pytest.mark.parametrize("labels", [["a"] * 20 + ["b"] * 20, ["a", "b"] * 20])
def test_a_column_that_may_tell_videos_apart_needs_a_decision(wide, save, column, labels):
    path = save(wide.assign(**{column: labels}))
    with pytest.raises(DataError, match=f"source.video_key={shlex.quote(column)}"):
        read_one(path)
    assert list(read_all(path, video_key=column)) == ["a", "b"]
    assert len(read_one(path, video_key="").positions) == 40


def test_labels_of_the_file_or_of_each_row_are_harmless(wide, save):
    table = wide.assign(subject="s1", filename=[f"{n}.jpg" for n in range(40)], frame_count=40)
    assert_array_equal(read_one(save(table)).positions, MOTION)


def test_person_ids_that_became_floats(wide, save):
    assert list(read_all(save(wide.assign(track_id=[1.0, 2.0] * 20)))) == ["clip_1", "clip_2"]


@pytest.mark.parametrize(
    ("column", "step"), [("frame_nr", 1), ("seconds", 1 / 30), ("timestamp_ns", 1e9 / 30)]
)
def test_more_names_for_time(tmp_path, column, step):
    rows = [{column: n * step, "joints": MOTION[n].tolist()} for n in KEPT.tolist()]
    assert_allclose(read_one(jsonl(tmp_path / "a.jsonl", rows)).times * 30, KEPT)


@pytest.mark.parametrize("start", ["2024-01-01 23:59:59.5", "2024-01-01 12:00+02:00", None])
def test_dates_and_durations_from_pandas(pd, wide, save, start):
    times = pd.to_timedelta(np.arange(40) * 40, unit="ms")
    path = save(wide.assign(time=times + pd.Timestamp(start) if start else times).iloc[KEPT])
    track = read_one(path, fps=None)
    assert track.fps == 25
    assert_allclose(track.times * 25, KEPT)


@pytest.mark.parametrize(
    ("options", "cure"),
    [({"orient": orient}, 'orient="records"') for orient in ("columns", "index", "split")]
    + [({"orient": "records", "lines": True}, "end in .jsonl")],
)
def test_json_layouts_of_pandas_name_the_cure(pd, tmp_path, options, cure):
    pd.DataFrame(frame_rows()).to_json(tmp_path / "a.json", **options)
    with pytest.raises(DataError, match=cure):
        read_one(tmp_path / "a.json")


def test_frames_wrapped_in_an_object(tmp_path):
    document = {"video": "v", "fps": 25, "frames": frame_rows(frames=KEPT.tolist())}
    track = read_one(text(tmp_path / "a.json", json.dumps(document)), fps=None)
    assert (track.video_id, track.fps) == ("v", 25)
    assert_allclose(track.times * 25, KEPT)
    assert_array_equal(track.positions, MOTION[KEPT])


@pytest.mark.parametrize("rate", [60, 60.0, np.float32(60), np.array([60])])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_rate_beside_the_poses_wins_with_a_warning(tmp_path, rate, is_pickled):
    content, tally = {"joints": MOTION, "fps": rate}, Tally()
    path = npy(tmp_path, content) if is_pickled else npz(tmp_path, **content)
    assert read_one(path, tally).fps == 60
    (warning,) = tally.warnings
    assert warning.startswith("using the file's own 60 fps, not the declared 30")


def test_arrays_beside_the_poses_may_have_axes_of_one(tmp_path):
    scores = np.tile(SCORES[KEPT, None], 17)
    beside = {"frame_inds": KEPT[:, None], "score": scores[..., None], "presence": SCORES[KEPT]}
    track = read_one(npz(tmp_path, joints=MOTION[KEPT], **beside))
    assert_allclose(track.times * 30, KEPT)
    assert_array_equal(track.confidence, scores)
    assert_array_equal(track.presence[KEPT], SCORES[KEPT])


def test_two_people_in_one_array_are_not_read_as_one(tmp_path):
    path = npz(tmp_path, joints=MOTION, track_id=np.arange(40) // 20)
    with pytest.raises(DataError, match="person id changes"):
        read_one(path)
    assert len(read_one(path, person_key="").positions) == 40


def test_time_before_people_is_not_read_as_many_short_videos(tmp_path):
    path = npy(tmp_path, np.stack([MOTION, MOTION], axis=1))
    with pytest.raises(DataError, match=r"source.axes=time,person,joint,xyz"):
        read_all(path)
    assert len(read_all(path, axes="time,person,joint,xyz")) == 2
    assert len(read_all(path, axes="batch,time,joint,xyz")) == 40


def test_a_list_of_frames_names_the_cure(tmp_path):
    with pytest.raises(DataError, match="stack a list of frames"):
        read_one(npy(tmp_path, {"poses": list(MOTION)}))


def test_presence_from_pandas(pd, tmp_path):
    path, folder = npy(tmp_path, MOTION), tmp_path / "presence"
    folder.mkdir()
    pd.Series(SCORES).to_csv(folder / "clip.csv", index=False)
    assert_array_equal(read_one(path, presence_dir=folder).presence, SCORES)
    pd.DataFrame({"time": KEPT / 30, "score": SCORES[KEPT]}).to_csv(folder / "clip.csv")
    seen = np.isin(np.arange(40), KEPT)
    assert_array_equal(read_one(path, presence_dir=folder).presence, SCORES * seen)
    pd.DataFrame({"score": SCORES})[seen].to_csv(folder / "clip.csv")
    with pytest.raises(DataError, match="index skips"):
        read_one(path, presence_dir=folder)
    pd.DataFrame({"fnum": KEPT, "score": SCORES[KEPT]}).to_csv(folder / "clip.csv")
    with pytest.raises(DataError, match="'fnum' holds frames"):
        read_one(path, presence_dir=folder)


def test_a_presence_column_stands_in_for_a_file(tmp_path):
    tally = Tally()
    track = read_one(npz(tmp_path, joints=MOTION, presence=SCORES), tally, presence_dir=tmp_path)
    assert_array_equal(track.presence, SCORES)
    assert not tally.warnings
