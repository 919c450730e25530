"""A tracker's slips that look like motion: frozen poses, swapped limbs and a junk spine."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17, SMPL22
from posetok.demo import synthetic_motion
from posetok.pose.screening import REASONS, screen
from posetok.pose.track import CleanSettings
from walking import cleaned, track_of, walk

pytestmark = pytest.mark.filterwarnings("error")
each_body = pytest.mark.parametrize("body", [H36M17, SMPL22], ids=str)


def screened(positions, block=1024, **fields):
    return screen(track_of(positions, **fields), CleanSettings(), block)


def frozen(positions, block=1024, **fields):
    reasons = screened(positions, block, **fields).faults.reasons
    return np.flatnonzero(reasons == REASONS.index("frozen")).tolist()


@pytest.mark.parametrize("block", [1, 7, 1024])
def test_a_frozen_tracker_is_dropped_but_an_animation_may_hold_a_pose(block):
    positions = walk(150)
    positions[10:25] = positions[9]
    positions[40:100] = positions[39]
    positions[120:] = positions[119]
    assert frozen(positions, block) == [*range(40, 100), *range(120, 150)]
    assert frozen(positions, facts={"animation": True}) == []


@pytest.mark.parametrize("nobody", [0, np.nan])
def test_missing_and_doubled_frames_and_a_still_are_not_frozen(nobody):
    positions = walk(100).repeat(3, axis=0)
    positions[50:200] = nobody
    assert frozen(positions) == frozen(walk(1).repeat(90, axis=0)) == []


@each_body
@pytest.mark.parametrize("parts", ["hip knee ankle foot", "knee ankle foot", "elbow wrist"])
@pytest.mark.parametrize(("fps", "frames"), [(30, 1), (30, 12), (10, 2), (120, 20)])
def test_swapped_limbs_are_changed_back(body, parts, fps, frames):
    right = walk(80, body, fps)
    joints = [joint for joint, name in enumerate(body.joints) if name[2:] in parts.split()]
    swapped = right.copy()
    for rows in (slice(14, 14 + frames), slice(42, 42 + frames)):
        swapped[rows, joints] = right[rows][:, np.take(body.mirror, joints)]
    given = swapped.copy()
    found = screened(given, body=body, fps=fps)
    assert_array_equal(found.track.positions, right)
    assert found.mended["swapped"] == 2 * frames
    assert_array_equal(given, swapped)


@pytest.mark.parametrize("fps", [10, 30, 120])
def test_motion_with_noise_is_left_alone(fps):
    positions = synthetic_motion(3000, 1, fps)
    positions += np.random.default_rng(0).normal(0, 0.01, positions.shape).astype("f4")
    assert not any(screened(positions, fps=fps).mended.values())


@pytest.mark.parametrize("junk", [0, np.nan, -999, "noise"])
def test_a_junk_spine_gives_what_no_spine_gives(junk):
    positions, spine = synthetic_motion(60, 1), H36M17.joints.index("spine")
    positions[:, spine] = (positions[:, 0] + positions[:, spine + 1]) / 2
    expected = cleaned(positions)[0].poses
    positions[:, spine] = np.random.default_rng(0).normal(size=(60, 3)) if junk == "noise" else junk
    frames, tally = cleaned(positions)
    assert_allclose(frames.poses, expected, atol=1e-5)
    assert tally.counts["frames.mended.spine"] == 60


def test_a_sound_spine_that_is_mostly_hidden_stays_unseen():
    positions, spine = synthetic_motion(60, 1), H36M17.joints.index("spine")
    positions[10:, spine] = np.nan
    assert np.isnan(cleaned(positions)[0].poses[10:, spine]).all()


def test_real_capture_has_no_slips(shared):
    paths = sorted((shared / "data/bench").glob("*/*.npy"))
    assert paths
    for path in paths:
        assert not any(screened(np.load(path)).mended.values()), path
        assert not frozen(np.load(path)), path
