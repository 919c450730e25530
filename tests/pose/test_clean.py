import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posetok.body.body import H36M17
from posetok.demo import synthetic_motion
from posetok.errors import DataError
from posetok.pose.cleaning import clean_track
from posetok.pose.track import CleanSettings, Tally, Track, TrackId, WindowSettings
from posetok.pose.windows import Holds, Preparation, codec_windows
from twins import cleaning as twin

pytestmark = pytest.mark.filterwarnings("error")

RATES = [10, 15, 23.976, 25, 29.97, 30, 50, 60, 120, 240]
NO_JUMPS = {"max_jump": 0, "max_joint_jump": 0, "max_resize": 0, "max_speed": 0}
UNSHAPED = {"smooth_frames": 0, "center": False, "canonical_bones": False}
WRIST = H36M17.joints.index("l_wrist")


def clean(positions, fps=30, settings=None, block=1024, units="m", up="+y", **extras):
    """Poses indexed by frame id, with NaN for frames that are absent, and the counts."""
    tally, track = Tally(), Track(TrackId("v"), positions, units, up, fps, **extras)
    blocks = list(clean_track(track, CleanSettings(**settings or {}), tally, block))
    poses = np.full((blocks[-1].ids[-1] + 1 if blocks else 0, 17, 3), np.nan, np.float32)
    for frames in blocks:
        poses[frames.ids] = frames.poses
    return poses, tally.counts


def broken(poses):
    return np.flatnonzero(np.isnan(poses).any(axis=(1, 2))).tolist()


def window_ids(track, length=8):
    tally = Tally()
    preparation = Preparation(H36M17, CleanSettings(), WindowSettings(frames=length), Holds())
    batches = codec_windows([track], preparation, tally)
    return [start for batch in batches for start in batch.window_ids], tally


def damaged(seed, fps, seconds):
    """A track with gaps of all lengths in joints and frames, and rows left out."""
    rng, count = np.random.default_rng(seed), int(seconds * fps)
    positions = synthetic_motion(count, seed, fps)
    for joints in (slice(None), *rng.integers(17, size=3)):
        start = rng.integers(count)
        positions[start : start + rng.integers(1, fps * 0.3 + 1), joints] = np.nan
    start = rng.integers(1, count)
    numbers = np.delete(np.arange(count), slice(start, start + rng.integers(fps * 0.3)))
    return positions[numbers], numbers + rng.integers(20)


@given(st.integers(0, 999), st.sampled_from(RATES), st.integers(0, 8), st.sampled_from([0, 3, 7]))
def test_cleaning_equals_the_twin(seed, fps, max_gap, smooth):
    positions, numbers = damaged(seed, fps, 1.5)
    steps = {"max_gap_frames": max_gap, "smooth_frames": smooth}
    poses, _ = clean(positions, fps, steps | NO_JUMPS, times=numbers / fps)
    for frame, expected in twin.clean(positions, numbers, fps, max_gap, smooth).items():
        pose = poses[frame] if frame < len(poses) else np.full((17, 3), np.nan)
        # The twin bridges nothing, so it lacks what hangs from an unseen joint.
        has = np.isfinite(expected[:, 0])
        assert np.isfinite(pose).all() == has.all()
        if np.isfinite(pose).any():
            np.testing.assert_allclose(pose[has], expected[has], atol=2e-5)


@given(st.integers(0, 999), st.sampled_from(RATES), st.integers(1, 40))
def test_block_size_changes_no_bit(seed, fps, block):
    positions, numbers = damaged(seed, fps, 2)
    positions[len(positions) // 2 :] += 1
    poses, counts = clean(positions, fps, times=numbers / fps)
    small_poses, small_counts = clean(positions, fps, block=block, times=numbers / fps)
    np.testing.assert_array_equal(small_poses, poses)
    assert small_counts == counts


@pytest.mark.parametrize(("units", "scale"), [("mm", 1000), ("cm", 100), ("relative", 0.37)])
@pytest.mark.parametrize(
    ("up", "axes", "signs"),
    [
        ("-y", [0, 1, 2], [1, -1, -1]),
        ("+z", [0, 2, 1], [1, -1, 1]),
        ("-z", [0, 2, 1], [1, 1, -1]),
        ("+x", [1, 0, 2], [1, -1, 1]),
        ("-x", [1, 0, 2], [-1, 1, 1]),
    ],
)
def test_units_and_axes_change_nothing(units, scale, up, axes, signs):
    assert np.linalg.det(np.eye(3)[axes] * np.array(signs)[:, None]) == 1
    positions, _ = damaged(5, 30, 4)
    saved = positions[..., axes] * np.float32(signs) * scale
    poses, counts = clean(positions)
    other, other_counts = clean(saved, units=units, up=up)
    np.testing.assert_allclose(other, poses, atol=1e-5)
    assert other_counts == counts
    for target in (up, False):
        kept, _ = clean(saved, units=units, up=up, settings={"up": target})
        np.testing.assert_allclose(kept, poses[..., axes] * signs, atol=1e-5)


@pytest.mark.parametrize("fps", RATES)
def test_kicks_squats_and_cartwheels_survive_at_any_rate(fps):
    def cartwheeling(rate):
        poses = synthetic_motion(int(13 * rate), 7, rate)
        x, y, z = (poses - poses[:, :1]).transpose(2, 0, 1)
        angle = np.arange(len(poses))[:, None] / rate * 2 * np.pi / 1.5
        turned = [x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle), z]
        return np.stack(turned, axis=2).astype(np.float32)

    poses, _ = clean(cartwheeling(fps), fps)
    assert broken(poses) == []
    exact, _ = clean(cartwheeling(30))
    assert np.abs(poses[:380] - exact[:380]).mean() < (0.015 if fps < 20 else 0.003)


def test_an_hour_at_29_97_fps_does_not_drift():
    fps, count = 30000 / 1001, 108_000
    positions = np.repeat(synthetic_motion(1, 0), count, axis=0)
    positions[..., 0] += np.sin(np.arange(count) / fps)[:, None]
    poses, _ = clean(positions, fps, UNSHAPED)
    assert len(poses) == int((count - 1) * 1.001) + 1
    sway = poses[:, 0, 0] - positions[0, 0, 0]
    np.testing.assert_allclose(sway, np.sin(np.arange(len(poses)) / 30), atol=1e-3)


@pytest.mark.parametrize(("fps", "longest"), [(10, 1), (25, 4), (29.97, 5), (30, 5), (240, 40)])
def test_short_gaps_are_filled_and_long_ones_are_not(fps, longest):
    for gap in (longest, longest + 1):
        positions, rows = synthetic_motion(int(2 * fps), 1, fps), slice(int(fps), int(fps) + gap)
        numbers = np.delete(np.arange(len(positions)), rows)
        left_out, _ = clean(positions[numbers], fps, times=(numbers / fps).round(3))
        positions[rows] = np.nan
        poses, counts = clean(positions, fps)
        np.testing.assert_array_equal(left_out, poses)
        assert bool(broken(poses)) == (gap > longest) == (counts["frames.filled"] == 0)
        assert counts["frames.dropped.nan"] == gap


@pytest.mark.parametrize("fps", RATES)
@pytest.mark.parametrize("gap_seconds", [0, 0.1, 0.16])
@pytest.mark.parametrize("is_centred", [False, True])
def test_nothing_is_blended_across_a_person_switch(fps, gap_seconds, is_centred):
    count, cut = int(4 * fps), int(2.1 * fps)
    people = [synthetic_motion(count, seed, fps) for seed in (1, 2)]
    if is_centred:
        people = [poses - poses[:, :1] for poses in people]
    resumes = cut + int(gap_seconds * fps)
    positions = np.concatenate([people[0][:cut], people[1][cut:]])
    positions[cut:resumes] = np.nan
    poses, counts = clean(positions, fps)
    assert 1 <= len(broken(poses)) <= 9
    assert counts["frames.dropped.jump"] >= 1
    # Each side is what it would be if the other person were somebody else again.
    for side, other in ((slice(broken(poses)[0]), slice(cut, None)), (slice(70, None), slice(cut))):
        moved = positions.copy()
        moved[other] += 5
        np.testing.assert_array_equal(clean(moved, fps)[0][side], poses[side])


def test_flicker_between_two_people_gives_no_window():
    positions = synthetic_motion(60, 1)
    positions[::2] += np.float32([0.4, 0, 0])
    assert window_ids(Track(TrackId("v"), positions, "m", "+y", 30))[0] == []


def test_a_switch_shows_when_every_other_frame_is_missing():
    positions = synthetic_motion(120, 1, 60)
    positions[60:] += 1
    positions[::2] = positions[55:63] = np.nan
    assert 30 in broken(clean(positions, 60)[0])


@pytest.mark.parametrize("reason", ["nan", "zero", "confidence", "proportions", "zero_bone"])
def test_a_fault_masks_its_joint_and_is_counted(reason):
    positions, confidence = synthetic_motion(60, 1), np.ones((60, 17), np.float32)
    elbow, lost = positions[20:30, WRIST - 1], {"l_wrist"}
    if reason == "confidence":
        confidence[20:30, WRIST] = 0.1
    else:
        faults = {"nan": np.inf, "zero": 0, "proportions": elbow + 0.7, "zero_bone": elbow}
        positions[20:30, WRIST] = faults[reason]
    poses, counts = clean(positions, channels={"confidence": confidence})
    assert broken(poses) == list(range(20, 30))
    assert {H36M17.joints[joint] for joint in np.nonzero(np.isnan(poses))[1]} == lost
    totals = {"frames.read": 60, "frames.timeline": 60, "frames.clean": 50}
    assert +counts == totals | {f"frames.dropped.{reason}": 10} | {
        f"joint_missing.{joint}": 10 for joint in lost
    }


def test_a_zero_pelvis_is_a_pose_and_a_zero_frame_is_not():
    positions = synthetic_motion(60, 1)
    positions -= positions[:, :1]
    positions[20:30] = 0
    assert broken(clean(positions)[0]) == list(range(20, 30))


def test_limbs_of_no_human_are_refused_but_placeholders_are_only_unseen():
    positions, ankles = synthetic_motion(30, 1), list(H36M17.feet)
    positions[:, ankles] += 2 * (positions - positions[:, H36M17.parents])[:, ankles]
    with pytest.raises(DataError, match="bones to r_ankle, l_ankle are far too long"):
        clean(positions)
    assert broken(clean(positions, settings={"max_bone_error": 0})[0]) == []
    positions[:, ankles] = -999
    assert set(np.nonzero(np.isnan(clean(positions)[0]))[1]) == set(ankles)


def test_a_zooming_camera_is_no_fault():
    zoom = np.linspace(0.5, 2, 300, dtype=np.float32)[:, None, None]
    assert broken(clean(synthetic_motion(300, 1) * zoom, units="relative")[0]) == []


@pytest.mark.parametrize("value", [np.nan, 0, 1, 3e38, 1e-40])
@pytest.mark.parametrize("count", [0, 1, 20])
def test_a_track_without_a_body_gives_nothing(value, count):
    poses, counts = clean(np.full((count, 17, 3), value, np.float32), units="relative")
    assert len(broken(poses)) == count
    assert counts["frames.clean"] == 0


def test_noise_gives_no_window():
    noise = np.random.default_rng(0).normal(size=(400, 17, 3)).astype(np.float32)
    assert window_ids(Track(TrackId("v"), noise, "m", "+y", 30))[0] == []


def test_with_every_step_off_the_track_comes_back():
    positions = np.random.default_rng(0).normal(size=(40, 17, 3)).astype(np.float32)
    positions[5], positions[9, 2] = 0, np.nan
    off = ["up", "drop_zero_frames", "max_bone_error", "max_gap_frames", "resample"]
    settings = dict.fromkeys(off, False) | NO_JUMPS | UNSHAPED
    np.testing.assert_array_equal(clean(positions, 50, settings, up="-z")[0], positions)


def test_smoothing_cuts_jitter_without_lag():
    steady = synthetic_motion(1, 0) + np.arange(200, dtype=np.float32)[:, None, None] / 100
    noise = np.random.default_rng(0).normal(0, 0.005, steady.shape).astype(np.float32)
    settings = UNSHAPED | {"smooth_frames": 5}
    np.testing.assert_allclose(clean(steady, 30, settings)[0], steady, atol=1e-6)
    assert (clean(steady + noise, 30, settings)[0] - steady).std() < 0.6 * noise.std()


def test_rows_far_apart_in_time_keep_their_window_ids():
    times = np.append(np.arange(16), 24_000_000 + np.arange(16)) / 30
    ids, tally = window_ids(Track(TrackId("v"), synthetic_motion(32, 1), "m", "+y", 30, times))
    assert ids == [0, 8, 24_000_000, 24_000_008]
    assert tally.counts["windows.dropped.missing"] == 3_000_000 - 2


@pytest.mark.parametrize("fps", [15, 30, 60])
@pytest.mark.parametrize("full", [1, 100])
def test_presence_follows_true_time_and_may_be_in_percent(fps, full):
    scores = np.full(3 * fps, full, np.float32)
    scores[int(fps * 0.8) : int(fps * 1.6)] = 0.5 * full
    track = Track(TrackId("v"), synthetic_motion(4 * fps, 1, fps), "m", "+y", fps, presence=scores)
    assert window_ids(track)[0] == [0, 8, 16, 48, 56, 64, 72, 80]


@pytest.mark.parametrize(("full", "limit"), [(100, 0.3), (100, 30), (1, 30)])
def test_confidence_and_its_limit_may_be_in_percent(full, limit):
    scores = np.full((60, 17), 0.9 * full, np.float32)
    scores[20:30, WRIST] = 0.2 * full
    settings, channels = {"min_confidence": limit}, {"confidence": scores}
    poses, _ = clean(synthetic_motion(60, 1), settings=settings, channels=channels)
    assert broken(poses) == list(range(20, 30))


@pytest.mark.parametrize("fps", [30, 100, 120, 239])
def test_a_t_pose_in_frame_0_costs_only_itself(fps):
    positions = synthetic_motion(2 * fps, 1, fps)
    positions[0] = 0.85 * H36M17.rest_pose + (0, 1, 0)
    assert broken(clean(positions, fps)[0]) == [0]


@pytest.mark.parametrize("joints", [WRIST, slice(None)])
@pytest.mark.parametrize("frames", [1, 3])
def test_a_spike_is_taken_out_and_filled(joints, frames):
    positions = synthetic_motion(60, 1)
    expected, _ = clean(positions)
    positions[30 : 30 + frames, joints] += np.float32([0.4, 0, 0])
    poses, counts = clean(positions, settings={"max_bone_error": 0})
    assert counts["frames.dropped.jump"] == frames
    np.testing.assert_allclose(poses, expected, atol=0.05)


def test_a_wrist_that_jumps_for_good_costs_that_wrist_one_frame():
    positions = synthetic_motion(60, 1)
    positions[30:, WRIST] = 2 * positions[30:, WRIST - 1] - positions[30:, WRIST]
    assert np.argwhere(np.isnan(clean(positions)[0][..., 0])).tolist() == [[30, WRIST]]


@pytest.mark.parametrize("joint", range(17))
def test_a_joint_out_of_place_costs_only_itself(joint):
    positions = synthetic_motion(60, 1)
    positions[20:30, joint, 2] += 1.5
    lost = np.isnan(clean(positions)[0][..., 0])
    assert np.argwhere(lost).tolist() == [[frame, joint] for frame in range(20, 30)]


@pytest.mark.parametrize("fps", [15, 30, 120])
@pytest.mark.parametrize("height", [20, 20.2])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_fall_at_15_metres_a_second_and_its_landing_survive(fps, height, direction):
    positions = synthetic_motion(3 * fps, 1, fps)
    positions[..., 1] += np.maximum(height - 15 * np.arange(3 * fps) / fps, 0)[:, None]
    assert broken(clean(positions[::direction], fps)[0]) == []


def test_a_smooth_source_is_not_smoothed_again():
    positions = synthetic_motion(30, 1)
    expected, _ = clean(positions, settings={"smooth_frames": 1})
    np.testing.assert_array_equal(clean(positions, facts={"smooth": True})[0], expected)
    assert not np.array_equal(clean(positions)[0], expected)


def test_real_tracks_keep_their_windows(shared):
    data = shared / "data"
    rates = json.loads((data / "tracks/motionbert_fps.json").read_text())
    lifted = [path for tool in ("mo*", "mh*", "v*") for path in data.glob(f"tracks/{tool}/*")]
    for paths, share in ((lifted, 0.85), (list(data.glob("bench/mocap/*")), 1)):
        assert paths
        for path in paths:
            positions = np.load(path)["reconstruction"] if path.suffix == ".npz" else np.load(path)
            track = Track(
                TrackId("v"), positions.astype("f4"), "relative", "-y", rates.get(path.stem, 30)
            )
            ids, tally = window_ids(track)
            assert len(ids) >= share * (tally.counts["frames.timeline"] // 8), path
