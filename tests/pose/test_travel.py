"""The pelvis's path through cleaning, and cleaning on either body."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17, SMPL22
from walking import cleaned, walk

pytestmark = pytest.mark.filterwarnings("error")
each_body = pytest.mark.parametrize("body", [H36M17, SMPL22], ids=str)


def rough_walk(body, fps):
    positions = walk(3 * fps, body, fps)
    positions += np.random.default_rng(0).normal(0, 0.003, positions.shape).astype("f4")
    positions[fps : fps + fps // 10] = np.nan  # short enough to fill
    positions[2 * fps : 2 * fps + fps // 2] = np.nan
    return positions


@each_body
@pytest.mark.parametrize("fps", [25, 30, 120])
def test_travel_is_filled_resampled_and_smoothed_with_the_pose(body, fps):
    positions, track = rough_walk(body, fps), {"body": body, "fps": fps}
    frames, tally = cleaned(positions, track)
    pelvis = cleaned(positions, track, center=False)[0].poses[:, 0]
    assert_allclose(frames.channels["travel"], pelvis * frames.channels["scale"][:, None], 1e-6)
    assert tally.counts["frames.filled"] >= 2
    assert np.isfinite(frames.channels["travel"][:55]).all()
    assert np.isnan(frames.channels["travel"][62:72]).all()
    assert_array_equal(frames.poses, cleaned(positions, track)[0].poses)
    unshaped = cleaned(positions, track, center=False, canonical_bones=False, smooth_frames=0)[0]
    assert_array_equal(frames.channels["source"], unshaped.poses)


@each_body
@pytest.mark.parametrize(("units", "per_metre"), [("m", 1), ("mm", 1000)])
def test_a_small_persons_travel_is_scaled_to_the_canonical_legs(body, units, per_metre):
    canonical = walk(60, body)
    small = canonical[..., [0, 2, 1]] * np.float32([1, -1, 1]) * np.float32(0.8 * per_metre)
    track = {"body": body, "units": units, "up": "+z"}
    channels = cleaned(small, track, smooth_frames=0)[0].channels
    assert_allclose(channels["scale"], 1.25, 1e-5)
    assert_allclose(channels["travel"], canonical[:, 0], atol=1e-4)


@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_fixed_pelvis_or_a_cameras_has_no_travel(is_fixed):
    positions = walk(60)
    if is_fixed:
        positions += np.float32([0, 0.92, 0]) - positions[:, :1]
    frames, _ = cleaned(positions, {"travels": is_fixed})
    assert np.isnan(frames.channels["travel"]).all()
    assert np.isfinite(frames.poses).all()


@each_body
@pytest.mark.parametrize("block", [1, 7])
def test_channels_do_not_depend_on_the_block_size(body, block):
    positions, track = rough_walk(body, 25), {"body": body, "fps": 25}
    parts, whole = (cleaned(positions, track, size)[0] for size in (block, 1024))
    for name in ("travel", "scale", "source"):
        assert_array_equal(parts.channels[name], whole.channels[name])


def test_smpls_short_bones_bear_noise_but_not_faults():
    positions, track = walk(300, SMPL22), {"body": SMPL22}
    positions += np.random.default_rng(0).normal(0, 0.007, positions.shape).astype("f4")
    frames, tally = cleaned(positions, track)
    assert tally.counts["frames.clean"] == 300
    bones = frames.poses - frames.poses[:, SMPL22.parents]
    assert_allclose(np.linalg.norm(bones, axis=2), [SMPL22.lengths] * 300, atol=1e-6)
    positions[100, SMPL22.joints.index("head"), 1] += 0.4
    positions[200:] += np.float32([0.5, 0, 0])
    counts = cleaned(positions, track)[1].counts
    assert (counts["frames.dropped.proportions"], counts["frames.dropped.jump"]) == (1, 1)
