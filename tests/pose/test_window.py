from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17, SMPL22
from posetok.demo import synthetic_motion
from posetok.errors import DataError
from posetok.pose.geometry import turned
from posetok.pose.track import CleanSettings, Frames, Tally, Windows, WindowSettings
from posetok.pose.windows import Holds, stage_frames, stage_windows
from twins import cleaning as twin
from walking import HOLDS_ALL, prepared, track_of, walk

pytestmark = pytest.mark.filterwarnings("error")

LEGS = "l_knee l_ankle r_knee r_ankle"
BELOW_CHEST = f"{LEGS} l_hip r_hip pelvis spine l_foot r_foot spine1 spine2"


def hidden(positions, names, rows=slice(None), body=H36M17):
    positions = positions.copy()
    positions[rows, np.isin(body.joints, names.split())] = np.nan
    return positions


def flat(windows, name):
    values = windows.poses if name == "poses" else windows.channels[name]
    return values.reshape(-1, *values.shape[2:])


@given(st.integers(0, 999), st.integers(2, 24), st.integers(0, 30), st.integers(1, 200))
def test_windows_equal_the_twin_for_any_block_size(seed, length, stride, block):
    rng, stride = np.random.default_rng(seed), stride if seed % 2 and stride else length
    ids = np.flatnonzero(rng.random(200) > 0.02) + rng.integers(50)
    ids[100:] += rng.integers(40)
    poses = rng.random((len(ids), 17, 3), np.float32)
    poses[rng.random(len(ids)) < 0.02, rng.integers(17)] = np.nan
    scores = rng.choice(np.float32([0.2, 0.75, 1]), len(ids))
    parts = [slice(at, at + block) for at in range(0, len(ids), block)]
    blocks = [Frames("v", ids[part], poses[part], {"presence": scores[part]}) for part in parts]

    tally, settings = Tally(), WindowSettings(frames=length, stride=stride)
    batches = list(stage_windows(blocks, settings, tally))
    by_id, nobody = dict(zip(ids, poses, strict=True)), np.full((17, 3), np.nan)
    kept, missing, absent = twin.windows(by_id, dict(zip(ids, scores, strict=True)), length, stride)
    assert [start for batch in batches for start in batch.window_ids] == kept
    assert tally.counts["windows.dropped.missing"] == missing
    assert tally.counts["windows.dropped.absent"] == absent
    for batch in batches:
        for start, window in zip(batch.window_ids, batch.poses, strict=True):
            assert_array_equal(window, [by_id.get(start + at, nobody) for at in range(length)])


@pytest.mark.parametrize("frames", [1, 5, 8, 21])
def test_short_clips_and_tails_are_padded_for_a_codec_that_can_say_so(frames):
    track = track_of(walk(frames))
    windows, counts = prepared([track])
    has_pose = np.isfinite(flat(windows, "poses")).all(axis=(1, 2))
    assert has_pose.tolist() == [True] * frames + [False] * (-frames % 8)
    assert windows.facts["frames"] == counts["frames.kept"] == frames

    counts = prepared([track], holds=Holds())[1]
    assert (counts["frames.kept"], counts["frames.motion_would_keep"]) == (frames // 8 * 8, frames)
    assert not [name for name in counts if name.startswith("windows.dropped")]


def test_the_edges_of_a_gap_are_kept():
    numbers = np.r_[3:19, 44:56]
    windows, counts = prepared([track_of(walk(56)[numbers], times=numbers / 30)])
    assert windows.window_ids.tolist() == [0, 8, 16, 40, 48]
    ids = windows.window_ids[:, None] + np.arange(8)
    assert_array_equal(ids[windows.channels["seen"].all(axis=2)], numbers)
    assert np.isfinite(windows.channels["scale"]).all()
    assert counts["windows.dropped.missing"] == 2


@pytest.mark.parametrize("body", [H36M17, SMPL22], ids=str)
@pytest.mark.parametrize("rows", [slice(None), slice(20, 45)], ids=["always", "a while"])
@pytest.mark.parametrize("names", [LEGS, "l_elbow", "r_shoulder r_elbow", "pelvis", BELOW_CHEST])
@pytest.mark.parametrize("is_stored", [False, True])
def test_seen_joints_stay_where_they_were_on_canonical_bones(body, rows, names, is_stored):
    given = hidden(walk(64, body), names, rows, body)
    item = Windows("v", 8 * np.arange(8), given.reshape(8, 8, -1, 3))
    windows, _ = prepared(
        [item if is_stored else track_of(given, body=body)], body, smooth_frames=0
    )
    poses, is_seen = flat(windows, "poses"), np.isfinite(given[..., 0])
    assert_array_equal(flat(windows, "seen"), is_seen)
    placed = poses + flat(windows, "travel")[:, None]
    assert_allclose(placed[is_seen], given[is_seen], atol=0.005)
    carries = np.array([is_seen[:, body.below(j)].any(axis=1) for j in range(len(body.joints))]).T
    assert_array_equal(np.isfinite(poses[..., 0]), carries)


def test_other_codecs_drop_half_seen_windows_and_count_what_motion_keeps():
    track = track_of(hidden(walk(64), "l_elbow", slice(20, 45)))
    windows, counts = prepared([track], holds=Holds())
    assert windows.window_ids.tolist() == [0, 8, 48, 56]
    assert (counts["windows.dropped.missing"], counts["frames.motion_would_keep"]) == (4, 64)


@pytest.mark.parametrize(
    ("seen", "is_kept"),
    [
        ("l_shoulder r_shoulder l_wrist", True),
        ("l_hip r_hip", True),
        ("thorax nose l_shoulder", True),
        ("nose l_shoulder l_elbow l_wrist r_wrist", False),
    ],
)
def test_a_frame_needs_enough_of_a_trunk(seen, is_kept):
    names = " ".join(set(H36M17.joints) - set(seen.split()))
    counts = prepared([track_of(hidden(walk(16), names))])[1]
    assert counts["joint_frames.seen"] == is_kept * 16 * len(seen.split())


def test_a_lower_body_of_zeros_is_unseen():
    positions = hidden(walk(16), BELOW_CHEST)
    expected, zeros = (
        prepared([track_of(each)])[0] for each in (positions, np.nan_to_num(positions))
    )
    assert_array_equal(zeros.channels["seen"], expected.channels["seen"])


@pytest.mark.parametrize(("metres", "lost"), [(1, [18]), (12, [16, 17, 18])])
def test_a_window_keeps_one_side_of_a_far_leap(metres, lost):
    positions = walk(32)
    positions[18:, :, 0] += metres
    windows, counts = prepared([track_of(positions)])
    assert np.flatnonzero(flat(windows, "seen")[:, 0] == 0).tolist() == lost
    assert counts["frames.dropped.jump"] == len(lost)


def test_an_upper_body_travels_although_its_root_is_seen_only_once():
    windows, _ = prepared([track_of(hidden(walk(32), BELOW_CHEST, slice(31)))])
    assert_allclose(flat(windows, "travel"), walk(32)[:, 0], atol=0.15)


@pytest.mark.parametrize(("joint", "place"), [("l_wrist", 1), ("pelvis", 0)])
def test_an_upper_body_that_is_pinned_has_no_travel(joint, place):
    positions = synthetic_motion(32, 1)
    positions -= positions[:, [H36M17.joints.index(joint)]] - place
    windows, counts = prepared([track_of(hidden(positions, BELOW_CHEST))])
    assert np.isnan(windows.channels["travel"]).all()
    assert counts["videos.without_travel"] == 1


def test_one_frame_does_not_show_that_a_root_is_pinned():
    assert "videos.without_travel" not in prepared([track_of(walk(1))])[1]


@pytest.mark.parametrize("holds", [Holds(), Holds(True), Holds(True, True), HOLDS_ALL])
def test_the_stages_give_what_a_run_gives(holds):
    track, tally = track_of(hidden(walk(75, fps=25), "l_elbow", slice(20, 45)), fps=25), Tally()
    frames = list(stage_frames([track], CleanSettings(), tally))
    stored = list(stage_windows(frames, WindowSettings(), tally))
    single = [batch.rows([row]) for batch in stored for row in range(len(batch.poses))]
    expected, _ = prepared([track], holds=holds)
    for items in (frames, stored, single):
        windows, _ = prepared(items, holds=holds)
        assert_array_equal(windows.poses, expected.poses)
        assert (windows.facts, windows.channels.keys()) == (
            expected.facts,
            expected.channels.keys(),
        )
        for name, values in expected.channels.items():
            assert_array_equal(windows.channels[name], values)


def test_frames_in_other_axes_are_turned_back_with_their_origin():
    track = track_of(turned(1000 * walk(16), "+y", "+z"), units="mm", up="+z")
    track = replace(track, facts={"origin": [5e9, 4e8, 1000]})
    windows, _ = prepared(stage_frames([track], CleanSettings(up="-y"), Tally()))
    expected, _ = prepared([track])
    assert_allclose(windows.poses, expected.poses)
    assert_allclose(windows.channels["travel"], expected.channels["travel"])
    assert windows.facts["origin"] == expected.facts["origin"] == [5e6, 1, -4e5]


def test_a_codec_without_travel_counts_how_much_it_leaves_out():
    counts = prepared([track_of(0.8 * walk(64))], holds=Holds())[1]
    assert counts["videos.travel_left_out"] == 1
    assert counts["travel.left_out_mm"] == pytest.approx(0.8 * 1200 * 63 / 30, abs=1)


def test_bones_that_a_codec_cannot_hold_are_refused_with_the_setting():
    with pytest.raises(DataError, match=r"Give --set clean.canonical_bones=true,"):
        prepared([track_of(0.8 * walk(16))], canonical_bones=False)
