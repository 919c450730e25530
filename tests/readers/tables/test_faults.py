"""Tables that are easily misread, and files of many videos of which one is bad."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.clip import NoMotionError
from posetok.readers.read import read_tracks
from posetok.readers.registry import open_clips
from posetok.readers.settings import SourceSettings
from posetok.readers.tables import records as json_reader
from posetok.readers.tables.columns import HANDS
from posetok.readers.tables.records import video_rows
from track_files import (
    MOTION,
    OTHER,
    csv_text,
    frame_rows,
    jsonl,
    read_all,
    read_one,
    text,
    trc_text,
)

SETTINGS = SourceSettings(units="m", up="+y", fps=30)
WRITERS = {"csv": csv_text, "trc": trc_text}


def saved(tmp_path, kind, content):
    return text(tmp_path / f"a.{kind}", content)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("left", ["1.602", "1.6", "1.", "1"])
def test_a_table_cut_in_its_last_number_is_refused(tmp_path, kind, left):
    motion = MOTION.astype(np.float64).round(5) + np.array([0, 0, 1.6])
    motion[-1, -1, -1] = 1.60254
    whole = WRITERS[kind](motion.round(5)).rstrip()
    assert_allclose(read_one(saved(tmp_path, kind, whole)).positions, motion, atol=1e-6)
    with pytest.raises(DataError, match=f"cut short .it ends in '{left}'"):
        read_one(saved(tmp_path, kind, whole.removesuffix("1.60254") + left))


@pytest.mark.parametrize("spelling", ["{:.4f}", "{:g}", "{}"])
@pytest.mark.parametrize("last", ["usual", "large", "small", "held"])
def test_a_whole_table_needs_no_last_line_break(tmp_path, spelling, last):
    motion = MOTION.astype(np.float64) * 100
    motion[:, -1, -1] = {"usual": 1, "large": 123, "small": 0.01, "held": 0}[last] * np.linspace(
        1.01, np.sqrt(1.3), 40
    )
    rows = (",".join(map(spelling.format, pose.ravel().tolist())) for pose in motion)
    whole = "\n".join([csv_text().partition("\n")[0].removeprefix("frame,"), *rows])
    assert len(read_one(saved(tmp_path, "csv", whole), units="cm", checks=False)) == 40


@pytest.mark.parametrize("kind", ["csv", "jsonl", "npz"])
def test_a_clock_under_any_name_is_asked_about(tmp_path, kind):
    def written(values):
        if kind == "npz":
            np.savez(tmp_path / "a.npz", joints=MOTION, Zeit=values)
            return tmp_path / "a.npz"
        if kind == "jsonl":
            rows = zip(values.tolist(), MOTION.tolist(), strict=True)
            return jsonl(tmp_path / "a.jsonl", [{"Zeit": t, "joints": pose} for t, pose in rows])
        rows = zip(["Zeit", *values], csv_text().splitlines(), strict=True)
        return saved(tmp_path, kind, "".join(f"{t},{row.partition(',')[2]}\n" for t, row in rows))

    frames = np.r_[:20, 320:340]
    path = written((frames / 30).round(3))
    with pytest.raises(DataError, match="time_key=Zeit"):
        read_one(path)
    assert_allclose(read_one(path, time_key="Zeit").times, frames / 30)
    assert read_one(path, frame_key="").times is None
    for no_clock in (np.arange(40.0), np.arange(40.0) % 15, np.arange(40.0) ** 2, frames // 20):
        assert read_one(written(no_clock)).times is None


@pytest.mark.parametrize("word", ["1.#QNAN", "-1.#IND00", "1.#INF", "-nan(ind)", "nan(snan)"])
def test_what_windows_writes_for_no_number_is_missing(tmp_path, word):
    content = csv_text().rpartition(",")[0] + f",{word}\n"
    assert np.isnan(read_one(saved(tmp_path, "csv", content)).positions[-1, -1]).all()


def test_windows_are_not_taken_for_a_track(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"window_id": 0, "states": MOTION[:8].tolist()}])
    with pytest.raises(DataError, match="posetok tokenize"):
        read_one(path)


def test_a_fixed_number_of_decimals_shows_the_least_cut(tmp_path):
    rows = (f"{n}," + ",".join(f"{v:.5f}" for v in pose.ravel()) for n, pose in enumerate(MOTION))
    whole = "\n".join([csv_text().partition("\n")[0], *rows])
    assert len(read_one(saved(tmp_path, "csv", whole))) == 40
    with pytest.raises(DataError, match="cut short"):
        read_one(saved(tmp_path, "csv", whole[:-1]))


@pytest.mark.parametrize(
    "cell", ["m", "[m]", "-", "---", "float32", "=====", "m\n" + "--," * 50 + "--"]
)
def test_a_row_of_units_or_dashes_is_no_frame(tmp_path, cell):
    head, *rows = (line.partition(",")[2] for line in csv_text().splitlines())
    first, _, rule = cell.partition("\n")
    content = "\n".join([head, ",".join([first] * 51), rule, *rows, "-" * 20, ""])
    assert_array_equal(read_one(saved(tmp_path, "csv", content)).positions, MOTION)


def test_the_row_of_units_may_give_the_times_too(tmp_path):
    head, *rows = (line.partition(",")[2] for line in csv_text().splitlines())
    lines = [f"time,{head}", "ms" + ",m" * 51, *(f"{40 * n},{row}" for n, row in enumerate(rows))]
    track = read_one(saved(tmp_path, "csv", "\n".join(lines)), fps=None, units=None)
    assert (track.fps, track.units) == (25, "m")


def test_a_trc_file_with_both_spaces_and_tabs(tmp_path):
    content = trc_text().replace("Frame#\tTime\t", "Frame#      Time ").replace("\t\tX1", "   X1")
    content = content.replace("\n2\t", "\n2   ")
    assert_array_equal(read_one(saved(tmp_path, "trc", content)).positions, MOTION)


@pytest.mark.parametrize("kind", [*WRITERS, "jsonl"])
def test_map_coordinates_keep_their_digits(tmp_path, kind):
    far = MOTION + np.array([5e6, 0, 4e5])
    path = tmp_path / f"a.{kind}"
    text(path, WRITERS[kind](far)) if kind in WRITERS else jsonl(path, frame_rows(far))
    positions = read_one(path).positions
    assert_allclose(positions - positions[0, 0], MOTION - MOTION[0, 0], atol=1e-5)


def landmarks(pose):
    return [dict(zip("xyz", point, strict=True)) for point in pose.tolist()]


@pytest.mark.parametrize("kind", ["json", "jsonl"])
@pytest.mark.parametrize(
    "keys", [("landmarks", "worldLandmarks"), ("pose_landmarks", "pose_world_landmarks")]
)
def test_a_result_for_each_frame_with_a_list_of_people(tmp_path, monkeypatch, kind, keys):
    monkeypatch.setattr(json_reader, "_BATCH_ROWS", 3)
    people = [[MOTION[n], OTHER[n]][: 0 if n < 5 else 1 if n < 30 else 2] for n in range(40)]
    results = [
        {keys[0]: [landmarks(pose / 9) for pose in poses], keys[1]: list(map(landmarks, poses))}
        for poses in people
    ]
    path = tmp_path / f"a.{kind}"
    tracks = read_all(text(path, json.dumps(results)) if kind == "json" else jsonl(path, results))
    assert_array_equal(tracks["clip_0"].positions, MOTION[5:])
    assert_allclose(tracks["clip_1"].times * 30, np.arange(30, 40))


HAND = np.random.default_rng(0).random((40, 21, 3), np.float32)


def wide_with_hands(path):
    names = [
        *(f"body_{joint}" for joint in H36M17.joints),
        *(f"right_hand_{n:04}" for n in range(21)),
    ]
    rows = np.concatenate([MOTION, HAND], axis=1).reshape(40, -1).tolist()
    lines = [[f"{name}_{axis}" for name in names for axis in "xyz"], *rows]
    return text(path / "a.csv", "".join(",".join(map(str, line)) + "\n" for line in lines))


def long_with_hands(path):
    rows = [
        {"frame": n, "type": kind, "landmark": index, **point}
        for kind, motion in (("pose", MOTION), ("right_hand", HAND), ("face", OTHER))
        for n in range(40)
        for index, point in enumerate(landmarks(motion[n]))
    ]
    return jsonl(path / "a.jsonl", rows)


def nested_with_hands(path):
    rows = [
        {
            "pose_landmarks": landmarks(pose),
            "left_hand_landmarks": None,
            "right_hand_landmarks": landmarks(hand),
        }
        for pose, hand in zip(MOTION, HAND, strict=True)
    ]
    return jsonl(path / "a.jsonl", rows)


@pytest.mark.parametrize("write", [wide_with_hands, long_with_hands, nested_with_hands])
def test_hand_landmarks_follow_the_bodys_points(tmp_path, write):
    clips = open_clips(write(tmp_path), SourceSettings(skeleton="h36m17"))
    clip = next(clips)
    points = np.concatenate(list(clip.blocks))
    assert clip.names == (*H36M17.joints, *HANDS)
    assert_array_equal(points, np.concatenate([MOTION, HAND * np.nan, HAND], axis=1))


def test_a_visibility_of_zero_does_not_hide_a_whole_hand(tmp_path):
    names = [*H36M17.joints, *HANDS[21:]]
    points = np.insert(np.concatenate([MOTION, HAND], axis=1), 3, [[0.5] * 17 + [0] * 21], axis=2)
    columns = [f"{name}_{part}" for name in names for part in (*"xyz", "visibility")]
    rows = [dict(zip(columns, pose.ravel().tolist(), strict=True)) for pose in points]
    clips = open_clips(jsonl(tmp_path / "a.jsonl", rows), SETTINGS)
    scores = np.concatenate(list(next(clips).blocks))[..., 3]
    assert (scores[:, :17] == 0.5).all() and (scores[:, -21:] == 1).all()


def test_a_list_of_another_length_than_its_video_is_refused(tmp_path):
    video = {"joints": MOTION.tolist(), "box": [0, 0, 9, 9], "days": {"20240131": 1}}
    assert len(read_one(jsonl(tmp_path / "a.jsonl", [video]))) == 40
    for name, item in (("frames", 0), ("scores", [1] * 17)):
        with pytest.raises(DataError, match=f"'{name}' has 39 items for 40 poses"):
            read_one(jsonl(tmp_path / "a.jsonl", [video | {name: [item] * 39}]))


def test_a_few_named_points_are_passed_on(tmp_path):
    upper = [
        H36M17.joints.index(f"{side}_{joint}")
        for side in "lr"
        for joint in ("shoulder", "elbow", "wrist")
    ]
    names = [H36M17.joints[index] for index in upper]
    rows = [{"joints": dict(zip(names, pose[upper].tolist(), strict=True))} for pose in MOTION]
    cells = [
        {f"{n}_{a}": v for n, p in r["joints"].items() for a, v in zip("xyz", p, strict=True)}
        for r in rows
    ]
    for records in (rows, cells):
        clip = next(open_clips(jsonl(tmp_path / "a.jsonl", records), SETTINGS))
        assert (sorted(clip.names), clip.shape) == (sorted(names), (40, 6, 3))


def many(tmp_path, rows):
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=50)
    return tmp_path / "a.parquet"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([{"joints": [*MOTION[1:].tolist(), MOTION[0, :9].tolist()]}], "has shape (9, 3)"),
        ([{"joints": MOTION.tolist(), "fps": -1}], "not a frame rate"),
        ([{"joints": MOTION[..., :2].tolist()}], "2D keypoints"),
        (frame_rows(MOTION[:, :9], range(3)) + frame_rows(MOTION, range(3, 9)), "has shape"),
        (frame_rows(frames=[0, 1, 1]), "more than once"),
    ],
    ids=range(5),
)
def test_a_bad_clip_fails_alone(tmp_path, bad, cause):
    good = frame_rows(fps=30) if "frame" in bad[0] else [{"joints": MOTION.tolist(), "fps": 30}]
    rows = [
        row | {"video_id": id_}
        for id_, own in zip("abc", (good, bad, good), strict=True)
        for row in own
    ]
    failures = {}
    tracks = read_tracks(
        many(tmp_path, rows), "all", SETTINGS, Tally(), failed=failures.__setitem__
    )
    assert [track.video_id for track in tracks] == ["a", "c"]
    assert [(id_.name, cause in str(error)) for id_, error in failures.items()] == [("b", True)]


def test_videos_are_picked_from_their_ids_alone(tmp_path):
    rows = frame_rows(video_id="a") + frame_rows(OTHER, video_id="b") + frame_rows(video_id="c")
    path = many(tmp_path, rows)
    assert video_rows(path, SETTINGS, ["c", "b"]) == [range(40, 80), range(80, 120)]
    assert video_rows(path, SETTINGS) == [range(40), range(40, 80), range(80, 120)]
    (track,) = read_tracks(path, "all", SETTINGS, Tally(), videos=["b"])
    assert_array_equal(track.positions, OTHER)
    assert video_rows(many(tmp_path, rows[1:] + rows[:1]), SETTINGS, ["a"]) is None


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("csv", "video_id,text\na,walks\n"),
        ("json", '{"walk": 30, "run": 25}'),
        ("json", '["walk", "run"]'),
        ("jsonl", '{"video_id": "a", "label": 3}\n'),
    ],
)
def test_a_table_of_something_else_is_told_from_bad_motion(tmp_path, kind, content):
    with pytest.raises(NoMotionError):
        read_all(saved(tmp_path, kind, content))
    with pytest.raises(DataError) as caught:
        read_all(saved(tmp_path, "csv", csv_text(spelling="c{index}{axis}_")[:2000] + "?,\n"))
    assert not isinstance(caught.value, NoMotionError)


def test_a_refusal_names_the_deepest_cause(tmp_path, shared):
    head, *rows = (shared / "data/tracks/mediapipe/normalised_jump.csv").read_text().splitlines()
    lines = [f"timestamp,{head}", *(f"{33 * n},{row}" for n, row in enumerate(rows))]
    with pytest.raises(DataError, match="world landmarks"):
        read_one(saved(tmp_path, "csv", "\n".join(lines)), up="-y")
