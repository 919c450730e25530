import numpy as np
import pytest
from numpy.testing import assert_array_equal

from posetok.body.body import BODIES, H36M17
from posetok.pose.screening import REASONS, screen
from posetok.pose.settings import CleanSettings
from posetok.pose.synthetic import synthetic_motion
from posetok.pose.track import Track, TrackId
from walking import cleaned, walk

pytestmark = pytest.mark.filterwarnings("error")
each_body = pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)


def slips(positions, body=H36M17, fps=30, block=1024):
    track = Track(TrackId("v"), positions, "m", "+y", fps, body=body)
    found = screen(track, CleanSettings(), block).slips
    return {slip.reason: np.flatnonzero(slip.rows).tolist() for slip in found}


def swap(positions, rows, body, parts):
    joints = [joint for joint, name in enumerate(body.joints) if name[2:] in parts]
    positions[rows, joints] = positions[rows][:, np.take(body.mirror, joints)]
    return positions


@each_body
@pytest.mark.parametrize("block", [1, 7, 1024])
def test_a_repeated_pose_is_found(body, block):
    positions = walk(150, body)
    positions[:, -1] = np.nan
    positions[10:25] = positions[9]
    positions[40:100] = positions[39]
    positions[120:] = positions[119]
    assert slips(positions, body, block=block) == {"frozen": [*range(40, 100), *range(120, 150)]}


@pytest.mark.parametrize("nobody", [0, np.nan])
def test_missing_and_doubled_frames_are_not_frozen(nobody):
    positions = walk(100).repeat(3, axis=0)
    positions[50:200] = nobody
    assert slips(positions) == {}


@each_body
@pytest.mark.parametrize("parts", ["hip knee ankle foot", "knee ankle foot", "elbow wrist"])
@pytest.mark.parametrize(("fps", "frames"), [(30, 1), (30, 12), (10, 2), (120, 20)])
def test_swapped_limbs_are_found(body, parts, fps, frames):
    positions = walk(80, body, fps)
    for start in (14, 42):
        swap(positions, slice(start, start + frames), body, parts.split())
    expected = {"swapped": [*range(14, 14 + frames), *range(42, 42 + frames)]}
    for block in (1, 7, 1024):
        assert slips(positions, body, fps, block) == expected


@pytest.mark.parametrize("fps", [10, 30, 120])
def test_motion_with_noise_has_no_slips(fps):
    positions = synthetic_motion(3000, 1, fps)
    positions += np.random.default_rng(0).normal(0, 0.01, positions.shape).astype("f4")
    assert slips(positions, fps=fps) == {}


def test_slips_are_told_but_kept_unless_a_setting_drops_them():
    whole = walk(150)
    positions = swap(whole.copy(), slice(20, 23), H36M17, ["hip", "knee", "ankle"])
    positions[90:] = positions[89]
    frames, tally = cleaned(positions)
    assert (tally.counts["frames.frozen"], tally.counts["frames.swapped"]) == (60, 3)
    assert "60 of 150 frames repeat" in tally.warnings[0]
    assert "0.67 s. To drop them, give --set clean.drop_swapped=true" in tally.warnings[1]
    assert np.isfinite(frames.poses[90:]).all()

    frames, tally = cleaned(positions, drop_frozen=True, drop_swapped=True)
    dropped = [tally.counts[f"frames.dropped.{reason}"] for reason in REASONS[-3:]]
    assert dropped == [60, 3, 0]
    assert_array_equal(np.isfinite(frames.poses).all(axis=(1, 2)), np.arange(150) < 90)
    assert np.abs(frames.poses - cleaned(whole)[0].poses)[:80].max() < 0.08


def test_real_capture_has_no_slips(shared):
    paths = sorted((shared / "data/bench").glob("*/*.npy"))
    assert paths
    assert [path.name for path in paths if slips(np.load(path))] == []
