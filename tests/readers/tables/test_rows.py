"""JSONL, JSON and Parquet."""

import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.settings import SourceSettings, preset_keys
from posetok.readers.suggest import describe
from posetok.readers.tables import rows
from posetok.store import jsonl as json_lines
from track_files import MOTION, OTHER, frame_rows, jsonl, read_all, read_one, text


@pytest.fixture(params=["jsonl", "jsonl.gz", "jsonl.zst", "json", "parquet"])
def write(request, tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_CHUNK_BYTES", 4096)
    path = tmp_path / f"a.{request.param}"

    def write(records):
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path, row_group_size=16)
            return path
        lines = "\n".join(map(json.dumps, records))
        with pa.output_stream(path) as stream:
            stream.write((json.dumps(records) if request.param == "json" else lines).encode())
        return path

    return write


def test_shuffled_frames_of_several_videos(write, monkeypatch):
    monkeypatch.setattr(rows, "_IN_MEMORY_BYTES", 1000)
    kept = [n for n in range(3, 40) if n != 20]
    records = frame_rows(MOTION, video_id="a") + frame_rows(OTHER, kept, video_id="b")
    random.Random(0).shuffle(records)
    tracks = read_all(write(records))
    assert_array_equal(tracks["a"].positions, MOTION)
    assert_array_equal(tracks["b"].positions, OTHER[kept])
    assert tracks["a"].times is None
    assert_array_equal(tracks["b"].times, np.array(kept) / 30)


def test_a_row_for_each_video(write):
    records = [
        {"id": 8, "fps": 50.0, "poses": None, "frames": None},
        {"id": 7, "fps": 25.0, "poses": MOTION.tolist(), "frames": list(range(5, 45))},
        {"id": 9, "fps": 60.0, "poses": OTHER[:9].tolist(), "frames": None},
    ]
    tracks = read_all(write(records), fps=None)
    summary = {name: (len(track.positions), track.fps) for name, track in tracks.items()}
    assert summary == {"7": (40, 25), "8": (0, 50), "9": (9, 60)}
    assert_array_equal(tracks["9"].positions, OTHER[:9])
    assert tracks["7"].times[0] == 0.2
    with pytest.raises(DataError, match="more than once"):
        read_all(write([records[2], records[2]]))


def test_nulls_at_every_level_and_a_late_first_pose(write):
    records = frame_rows(presence=0.5)
    expected = MOTION.copy()
    for record in records[:20]:
        record["joints"] = None
    records[25]["joints"] = []
    records[30]["joints"][4] = None
    records[31]["joints"][5][1] = None
    records[32]["joints"][6][2] = float("nan")
    expected[:20] = expected[25] = expected[30, 4] = expected[31, 5] = expected[32, 6] = np.nan
    track = read_one(write(records))
    assert_array_equal(track.positions, expected)
    assert_array_equal(track.presence, np.full(40, 0.5))


@pytest.mark.parametrize(
    "spell",
    [
        lambda pose: {"pose": sum(pose, [])},  # noqa: RUF017
        lambda pose: {"people": [pose]},
        lambda pose: {"joints": dict(zip(H36M17.joints, pose, strict=True))},
        lambda pose: {"world": [dict(zip("xyz", joint, strict=True)) for joint in pose]},
        lambda pose: {"keypoints": [[0.5] * 3] * 17, "keypoints_3d": pose, "bbox": [1, 2, 3, 4]},
        lambda pose: {f"{a}{j}": pose[j][i] for j in range(17) for i, a in enumerate("xyz")},
    ],
)
def test_ways_to_spell_a_pose(write, spell):
    records = [{"frame_idx": n, **spell(pose)} for n, pose in enumerate(MOTION.tolist())]
    assert_array_equal(read_one(write(records)).positions, MOTION)


def test_people_confidence_and_own_column_names(write):
    records = [
        {"n": n + 1, "who": who, "joints": motion[n].tolist(), "sure": [who / 8] * 17}
        for n in range(40)
        for who, motion in ((4, MOTION), (2, OTHER))
    ]
    names = {"frame_key": "n", "first_frame": 1, "confidence_key": "sure"}
    tracks = read_all(write(records), person_key="who", **names)
    assert_array_equal(tracks["clip_2"].positions, OTHER)
    assert (tracks["clip_4"].confidence == 0.5).all()
    assert tracks["clip_4"].times is None
    with pytest.raises(DataError, match=r"frame 0 occurs more than once.*person_key"):
        read_all(write(records), **names)


@pytest.mark.parametrize("fps", [25, 30, 30000 / 1001])
def test_timestamps_give_the_rate_and_the_gaps(tmp_path, fps):
    frames = np.delete(np.arange(400), [50, 51, 52])
    records = [{"timestamp_ms": int(n / fps * 1000), "joints": MOTION[0].tolist()} for n in frames]
    track = read_one(jsonl(tmp_path / "a.jsonl", records), fps=None)
    assert track.fps == pytest.approx(fps, rel=1e-9)
    assert_allclose(track.times, frames / fps, rtol=1e-9)


def test_uneven_timestamps_are_kept_and_impossible_ones_refused(tmp_path):
    times = np.cumsum(np.random.default_rng(0).uniform(0.025, 0.04, 40))

    def read(values, **declared):
        records = [{"time": t, "joints": MOTION[0].tolist()} for t in values.tolist()]
        return read_one(jsonl(tmp_path / "a.jsonl", records), **declared)

    assert_array_equal(read(times).times, times)
    assert_allclose(read(times * 1000, time_units="ms").times, times)
    with pytest.raises(DataError, match="time_units=ms"):
        read(times * 1000)
    assert_allclose(read(times + 1.7e9).times, times - times[0], atol=1e-6)
    with pytest.raises(DataError, match="from the video's start"):
        read(times - 5)
    with pytest.raises(DataError, match="contradicts 120 fps"):
        read(times, fps=120)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"frame": 2, "joints": [[1, 2', "line 3, column 29 is not valid JSON"),
        ("[1, 2]", "line 3 is not an object"),
        ('{"video_id": "a", "frame": 2, "joints": [[1, 2, 3]]}', r"line 3.* has shape \(1, 3\)"),
        ('{"video_id": "a", "frame": 2, "joints": [["a", 2, 3]]}', "line 3.* no grid"),
        ('{"video_id": "a", "frame": "two", "joints": null}', "line 3, 'frame': 'two'"),
        ('{"video_id": "a", "joints": null}', "row 3 of the video has no frame"),
        ('{"frame": 2, "joints": null}', "line 3, 'video_id' is empty"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    lines = list(map(json.dumps, frame_rows(video_id="a")))
    lines[2] = line
    with pytest.raises(DataError, match=message):
        read_all(text(tmp_path / "a.jsonl", "\n".join(lines)))


def test_long_lines_read_as_short_ones_do(tmp_path, monkeypatch):
    poses = MOTION.tolist()
    poses[3], poses[4][2][0] = None, float("nan")
    records = [
        {"video_id": "a NaN", "joints": poses, "note": '"NaN'},
        {"video_id": "mixed", "joints": poses, "note": [1, "a"] * 50},
    ]
    path = jsonl(tmp_path / "a.jsonl", records)
    expected = read_all(path)
    monkeypatch.setattr(json_lines, "_CHUNK_BYTES", 100)
    tracks = read_all(path)
    assert list(tracks) == ["a NaN", "mixed"]
    for name, track in tracks.items():
        assert_array_equal(track.positions, expected[name].positions)
    with pytest.raises(DataError, match="line 1"):
        read_all(text(path, '{"a":' + "[" * 10**5 + "]" * 10**5 + "}"))


def test_jsonl_from_windows(tmp_path):
    content = "\ufeff" + "\r\n\r\n".join(map(json.dumps, frame_rows()))
    assert_array_equal(read_one(text(tmp_path / "a.jsonl", content)).positions, MOTION)


def test_rows_without_poses_list_their_columns(write):
    with pytest.raises(DataError, match=r"body-model.*betas \(10,\)"):
        read_all(write([{"frame": 0, "betas": [0.0] * 10, "body_pose": [[0.0] * 3] * 23}]))
    with pytest.raises(DataError, match="2D keypoints"):
        read_all(write(frame_rows(MOTION[..., :2])))
    with pytest.raises(DataError, match="among frame, label"):
        read_all(write([{"frame": 0, "label": "walk"}]))


def test_a_video_with_nobody_in_it_is_empty_but_poses_as_text_are_an_error(write):
    for nothing in (None, [], [None] * 17):
        track = read_one(write([{"frame": n, "joints": nothing} for n in range(5)]))
        assert track.positions.shape == (5, 17, 3)
        assert np.isnan(track.positions).all()
    with pytest.raises(DataError, match="joint positions among frame, joints"):
        read_all(write([{"frame": 0, "joints": str(MOTION[0].tolist())}]))


def test_decompression_bombs(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * (8 << 20)))
    nulls = pa.table({"joints": pa.nulls(4_000_000, pa.float32())})
    pq.write_table(nulls, tmp_path / "a.parquet")
    for name in ("a.jsonl.gz", "a.parquet"):
        with pytest.raises(DataError, match="unpacks to over 500 times"):
            read_all(tmp_path / name)


@pytest.mark.parametrize("from_demo", [False, True])
def test_mmpose_results(tmp_path, from_demo):
    def instance(pose):
        x, y, z = (pose * [1, -1, -1]).T  # camera space, which MMPose saves as (-x, z, -y)
        return {"keypoints": np.stack([-x, z, -y], 1).tolist(), "keypoint_scores": [1.0] * 17}

    people = [[MOTION[n], OTHER[n]][: 0 if n == 5 else 1 if n < 30 else 2] for n in range(40)]
    frames = [
        {"frame_id": n + from_demo, "instances": list(map(instance, poses))}
        for n, poses in enumerate(people)
    ]
    document = {"meta_info": {}, "instance_info": frames} if from_demo else frames
    path = text(tmp_path / "a.json", json.dumps(document, indent="\t"))
    assert "--source mmpose" in "".join(describe(path, SourceSettings()))
    tracks = read_all(path, **preset_keys("mmpose"))
    turned = MOTION[..., [0, 2, 1]] * [1, -1, 1]  # a rotation of y-up to z-up
    assert_array_equal(tracks["clip_0"].positions, np.delete(turned, 5, axis=0))
    assert_array_equal(tracks["clip_0"].times, np.delete(np.arange(40), 5) / 30)
    assert_array_equal(tracks["clip_1"].times, np.arange(30, 40) / 30)
