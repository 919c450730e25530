import json
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bvh_reference import Bvh
from posetok import DataError, UsageError, decode, encode, timeline, timelines
from posetok.body.body import H36M17
from support import DECLARED, motion, outputs

TRACK = motion(64, 3)
TEXTS = encode((TRACK - TRACK[:, :1]).reshape(8, 8, 17, 3))
WINDOWS = decode(TEXTS).poses
WITH_GAP = np.where(np.arange(64)[:, None, None] // 16 == 1, np.nan, TRACK)


def records(starts, video="v"):
    pairs = zip(starts, TEXTS, strict=False)
    return [{"video_id": video, "window_id": start, "token_str": text} for start, text in pairs]


def saved(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_windows_lie_at_their_ids_in_any_order():
    expected = np.full((48, 17, 3), np.nan, np.float32)
    expected[8:16], expected[40:48], expected[16:24] = WINDOWS[:3]
    assert_array_equal(timeline(records([8, 40, 16])), expected, strict=True)


@pytest.mark.parametrize("tokens", [TEXTS, " ".join(TEXTS), [{"token_str": t} for t in TEXTS]])
def test_windows_without_an_id_follow_each_other(tokens):
    assert_array_equal(timeline(tokens), WINDOWS.reshape(-1, 17, 3))


def test_overlapping_windows_fade_into_each_other(monkeypatch):
    starts = [0, 3, 6, 6, 12]
    total, weights = np.zeros((20, 17, 3)), np.zeros((20, 1, 1))
    for start, window in zip(starts, WINDOWS, strict=False):
        for frame, weight in enumerate([1, 2, 3, 4, 4, 3, 2, 1]):
            total[start + frame] += weight * window[frame]
            weights[start + frame] += weight
    assert_allclose(timeline(records(starts)), total / weights, atol=1e-6)
    monkeypatch.setattr("posetok.codec.decoder.FRAMES_PER_BATCH", 16)
    assert_allclose(timeline(records(starts)), total / weights, atol=1e-6)


def test_a_broken_joint_is_nan_unless_another_window_has_it():
    broken = records([0, 4])
    broken[0]["token_str"] = TEXTS[0].replace("<nose_t_0>", "")
    with pytest.raises(DataError, match="video 'v': window 0, nose"):
        timeline(broken)
    poses = timeline(broken, strict=False)
    assert np.argwhere(np.isnan(poses[..., 0])).tolist() == [[frame, 9] for frame in range(4)]
    assert_allclose(poses[4:, 9], WINDOWS[1, :, 9], atol=1e-6)


def test_a_window_at_another_rate_has_no_place():
    texts = [TEXTS[0], TEXTS[1].replace("<fps_30>", "<fps_15>")]
    with pytest.raises(DataError, match="window 1: it is at 15 fps"):
        timeline(texts)
    assert np.isnan(timeline(texts, strict=False)[:, 0, 0]).tolist() == [False] * 8 + [True] * 8


@pytest.mark.parametrize("start", [-8, 10**12, 10**400, 0.5, "8", float("nan")])
def test_an_absurd_window_id_is_refused(start):
    with pytest.raises(DataError, match="record 1 has the window_id"):
        timeline(records([0, start]), strict=False)


def test_a_long_gap_takes_no_memory(posetok, tmp_path):
    path = saved(tmp_path / "v_tokens.jsonl", records([0, 9_000_000]))
    command = ("decode", path, "--timeline", "--gaps", "split", "--output", tmp_path / "p.npy")
    posetok(*command)
    tracemalloc.start()
    posetok(*command)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
    assert_array_equal(np.load(tmp_path / "p.9000000.npy"), WINDOWS[1])


@pytest.mark.parametrize("fps", [20, 29.97, 60])
def test_resampling_keeps_times_gaps_and_bone_lengths(run_of, fps):
    out = run_of({"v": WITH_GAP}, "--method", "compact")
    given, poses = timeline(out), timeline(out, fps=fps)
    times = np.arange(int(63 * fps / 30) + 1) * 30 / fps
    straight = np.apply_along_axis(lambda values: np.interp(times, np.arange(64), values), 0, given)
    assert_allclose(poses, straight, atol=0.004)
    whole = poses[np.isfinite(poses).all(axis=(1, 2))]
    lengths = np.linalg.norm(whole - whole[:, H36M17.parents], axis=2)
    assert np.abs(lengths - H36M17.lengths).max() < 1e-5
    with pytest.raises(UsageError, match="not a frame rate"):
        timeline(out, fps=0)


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_each_video_gets_a_file(posetok, run_of, tmp_path, format_):
    out = run_of({"a.1": WITH_GAP, "b/c": TRACK[:24]}, "--format", format_)
    source = out if format_ == "jsonl" else out / "part-00000.parquet"
    assert "2 files in" in posetok("decode", source, "--timeline", "--output", tmp_path / "npy")
    for video_id, poses in timelines(source):
        assert_array_equal(np.load(tmp_path / f"npy/{video_id}.npy"), poses, strict=True)
    gaps = np.isnan(np.load(tmp_path / "npy/a.1.npy"))
    assert_array_equal(gaps, np.isnan(WITH_GAP))
    posetok("decode", source, "--output", tmp_path / "one", "--format", "trc")
    posetok("decode", source, "--output", tmp_path / "other.trc")
    assert outputs(tmp_path / "one") == outputs(tmp_path / "other")
    assert set(outputs(tmp_path / "one")) == {"a.1.trc", "b/c.trc"}
    with pytest.raises(DataError, match="several videos"):
        timeline(source)


@pytest.mark.parametrize("up", ["-y", "+z", "false"])
def test_the_timeline_is_y_up_whatever_the_run_used(run_of, up):
    z_up = TRACK[..., [0, 2, 1]] * [1, -1, 1]
    out = run_of({"v": z_up}, "--up", "+z", "--set", f"clean.up={up}")
    expected = timeline(run_of({"v": TRACK}))
    for path in (out, out / "v_tokens.jsonl"):
        assert_allclose(timeline(path), expected, atol=0.02)


def test_the_up_axis_is_found_through_the_stages(posetok, tmp_path):
    (tmp_path / "0").mkdir()
    np.save(tmp_path / "0/v.npy", TRACK)
    stages = ["clean", *DECLARED, "--set", "clean.up=-y"], ["window"], ["tokenize"]
    for step, stage in enumerate(stages):
        folders = ("--input-dir", tmp_path / str(step), "--output-dir", tmp_path / str(step + 1))
        posetok(*stage, *folders, "--workers", 1)
    assert (timeline(tmp_path / "3")[:, 10, 1] > 0.5).all()


def test_gaps_hold_the_pose_or_split_the_file(posetok, tmp_path):
    path = saved(tmp_path / "v_tokens.jsonl", records([8, 16, 40]))
    assert "24 of 48 frames" in posetok("decode", path, "--output", tmp_path / "held/v.bvh")
    rows = [0] * 8 + [*range(16)] + [15] * 16 + [*range(16, 24)]
    wrists = WINDOWS[:, :, 13].reshape(-1, 3)
    assert_allclose(Bvh(tmp_path / "held/v.bvh").places["LeftHand"], wrists[rows], atol=0.02)

    posetok("decode", path, "--output", tmp_path / "split/v.bvh", "--gaps", "split")
    first, second = sorted((tmp_path / "split").iterdir())
    assert (first.name, second.name) == ("v.000008.bvh", "v.000040.bvh")
    assert_allclose(Bvh(second).places["LeftHand"], wrists[16:24], atol=0.02)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([{"video_id": "c", "token_str": TEXTS[0][:900]}], "video 'c': window 0"),
        (records([8], "a"), "not together"),
        (records([0], "../c"), "cannot be a file name"),
    ],
)
def test_a_fault_in_the_last_video_leaves_no_file(posetok, tmp_path, last, message):
    path = saved(tmp_path / "t.jsonl", records([0], "a") + records([0], "b") + last)
    assert message in posetok("decode", path, "--output", tmp_path / "p.bvh", code=1)
    assert list(outputs(tmp_path)) == ["t.jsonl"]


def test_lenient_decoding_names_a_video_that_it_cannot_write(posetok, tmp_path):
    rows = [*records([0], "a"), {"video_id": "b", "token_str": "nothing"}]
    command = ("decode", tmp_path / "t.jsonl", "--lenient", "--output", tmp_path / "p.bvh")
    saved(tmp_path / "t.jsonl", rows)
    assert "b has no pose" in posetok(*command)
    assert list(outputs(tmp_path / "p")) == ["a.bvh"]
    saved(tmp_path / "t.jsonl", rows[1:])
    assert "no pose could be decoded" in posetok(*command, code=1)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_clip_keeps_its_length_when_the_person_leaves(posetok, run_of, tmp_path, form):
    stays = {"edge": 32, "inside": 29, "whole": 61}
    frames = np.arange(61)[:, None, None]
    tracks = {name: np.where(frames < seen, TRACK[:61], np.nan) for name, seen in stays.items()}
    out = run_of(tracks, "--method", "motion", "--format", form)
    np.save(tmp_path / "person.npy", TRACK)
    for options in ({}, {"restore": True}, {"restore_from": tmp_path / "person.npy"}):
        for name, poses in timelines(out, **options):
            assert_array_equal(np.isfinite(poses), np.isfinite(tracks[name]))
    assert [len(poses) for _, poses in timelines(out, fps=15)] == [31] * 3
    posetok("decode", out, "--output", tmp_path / "smpl", "--format", "npz")
    assert len(np.load(tmp_path / "smpl/edge.npz")["poses"]) == 61


def test_half_seen_frames_are_held_in_part_or_counted(posetok, run_of, tmp_path):
    track = TRACK.copy()
    track[20:40, [2, 3]] = track[:, 13] = np.nan
    out = run_of({"v": track}, "--method", "motion")
    command = ("decode", out, "--output", tmp_path / "v.npy", "--timeline", "--gaps")
    assert "last pose in 20 half-seen frames" in posetok(*command, "hold")
    held, poses = np.load(tmp_path / "v.npy"), timeline(out)
    assert_array_equal(held[np.isfinite(poses)], poses[np.isfinite(poses)])
    assert np.isnan(held).any(axis=(0, 2)).nonzero()[0].tolist() == [13]
    shins = np.linalg.norm(held[:, 3] - held[:, 2], axis=1)
    assert_allclose(shins, H36M17.lengths[3], atol=0.001)
    assert "leaves out 20 half-seen frames" in posetok(*command, "split")


def test_a_person_without_a_pelvis_is_refused_for_that(tmp_path):
    track = TRACK.copy()
    track[:, :8] = np.nan
    np.save(tmp_path / "desk.npy", track)
    with pytest.raises(DataError, match="no pose with a pelvis"):
        timeline(TEXTS, restore_from=tmp_path / "desk.npy")
