"""Rotations, fingers and other bodies through cleaning."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation, Slerp

from posetok.body.body import SMPL22, SMPLH52, Body
from posetok.body.kinematics import hinge_values, joint_places, to_local, to_world
from posetok.body.retarget import retargeted
from posetok.body.rotations import UNTURNED, about, angle_between, from_rotvec, multiply
from posetok.pose.geometry import turned, with_bones
from walking import cleaned, prepared, track_of

pytestmark = pytest.mark.filterwarnings("error")

CRANE = Body(
    {
        "name": "crane",
        "size": 0.01,
        "ahead": ["base", "boom"],
        "joints": {
            "base": {},
            "swivel": {"parent": "base", "kind": "hinge", "axis": [0, 1, 0], "limits": [-1, 2]},
            "boom": {
                **{"parent": "swivel", "offset": [0, 0.004, 0.003]},
                **{"kind": "hinge", "axis": [1, 0, 0], "limits": [-1, 1]},
            },
            "trolley": {
                **{"parent": "boom", "offset": [0, 0, 0.005]},
                **{"kind": "slide", "axis": [0, 0, 1], "limits": [-0.004, 0.01]},
            },
            "hook": {"parent": "trolley", "offset": [0, -0.002, 0], "kind": "fixed"},
        },
    }
)


def danced(body, seconds, offsets=None):
    """Positions and rotations. The root spins past 180 degrees, and the signs are random."""
    rng = np.random.default_rng(0)
    shape = len(body.joints), 3
    turns = 0.3 * np.sin(seconds[:, None, None] * rng.uniform(1, 4, shape) + rng.random(shape))
    turns[:, 0] = seconds[:, None] * [0, 3, 0]
    rotations = to_world(body.parents, from_rotvec(turns))
    offsets = body.offsets if offsets is None else offsets
    positions = joint_places(body.parents, offsets, rotations, seconds[:, None] * [0, 0, 1] + 1)
    rotations *= rng.choice([-1, 1], (*rotations.shape[:2], 1))
    return positions.astype(np.float32), rotations.astype(np.float32)


def degrees(a, b):
    return np.degrees(angle_between(a.astype(float), b))


def test_rotations_are_filled_and_resampled_as_scipy_does_it():
    seconds = np.arange(50) / 25
    positions, rotations = danced(SMPL22, seconds)
    positions[24:27] = np.nan
    track = {"body": SMPL22, "fps": 25, "channels": {"rotations": rotations}}
    frames, _ = cleaned(positions, track, smooth_frames=0)
    known = np.r_[:24, 27:50]
    for joint in range(22):
        between = Slerp(seconds[known], Rotation.from_quat(rotations[known, joint]))
        expected = between(frames.ids / 30).as_quat()
        assert degrees(frames.channels["rotations"][:, joint], expected).max() < 0.01
    parts, whole = (cleaned(positions, track, block)[0] for block in (3, 1024))
    assert_array_equal(parts.channels["rotations"], whole.channels["rotations"])


def test_smoothing_steadies_rotations_without_lag():
    positions, steady = danced(SMPL22, np.arange(90) / 30)
    noisy = multiply(steady, from_rotvec(np.random.default_rng(1).normal(0, 0.03, (90, 22, 3))))
    frames, _ = cleaned(positions, {"body": SMPL22, "channels": {"rotations": noisy.astype("f4")}})
    assert (
        degrees(frames.channels["rotations"], steady).mean() < 0.6 * degrees(noisy, steady).mean()
    )


@pytest.mark.parametrize("unseen", [[], [0, 18]])
def test_fingers_and_rotations_reach_the_codec_upright_and_in_agreement(unseen):
    positions, rotations = danced(SMPLH52, np.arange(32) / 30)
    on_z = multiply(about([1, 0, 0], np.pi / 2), rotations).astype("f4")
    given = turned(positions, "+y", "+z")
    given[:, unseen] = np.nan
    track = track_of(given, up="+z", body=SMPLH52, channels={"rotations": on_z})
    windows, _ = prepared([track], SMPLH52, smooth_frames=0)
    poses, found = (
        windows.poses.reshape(32, 52, 3),
        windows.channels["rotations"].reshape(32, 52, 4),
    )
    assert_allclose(poses, joint_places(SMPLH52.parents, SMPLH52.offsets, found), atol=1e-5)
    is_seen = np.isfinite(given[0, :, 0])
    placed = poses + windows.channels["travel"].reshape(32, 1, 3)
    assert_allclose(placed[:, is_seen], positions[:, is_seen], atol=1e-3)
    assert degrees(found, rotations)[:, is_seen].max() < 0.5


@pytest.mark.parametrize("stray", ["fingers", "wrist"])
def test_stray_fingers_cost_the_fingers_and_a_stray_wrist_the_wrist(stray):
    positions = danced(SMPLH52, np.arange(40) / 30)[0]
    is_stray = SMPLH52.is_finger if stray == "fingers" else np.arange(52) == 20
    positions[10:30, is_stray, 1] += 0.6
    lost = np.isnan(cleaned(positions, {"body": SMPLH52})[0].poses[..., 0])
    assert_array_equal(lost, np.outer(np.isin(range(40), range(10, 30)), is_stray))


def test_a_finger_from_landmarks_is_put_on_the_bodys_palm():
    positions = danced(SMPLH52, np.arange(8) / 30)[0]
    given, thumb = positions.copy(), SMPLH52.hands[0].fingers[-1]
    given[:, thumb] += 0.015
    windows, _ = prepared([track_of(given, body=SMPLH52)], SMPLH52, smooth_frames=0)
    assert_allclose(windows.poses[0], positions - positions[:, :1], atol=1e-4)


def test_fingers_that_a_source_lacks_are_not_unseen():
    positions, lacks = danced(SMPLH52, np.arange(16) / 30)[0], SMPLH52.is_finger
    positions[:, lacks] = np.nan
    track = track_of(positions, body=SMPLH52, facts={"lacks": np.flatnonzero(lacks).tolist()})
    windows, counts = prepared([track], SMPLH52)
    assert not {"seen", "rotations"} & windows.channels.keys()
    assert_array_equal(np.isnan(windows.poses[1, 1, :, 0]), lacks)
    assert counts["frames.clean"] == 16
    assert not [name for name in counts if "dropped" in name or "missing" in name]


@pytest.mark.parametrize("has_rotations", [False, True])
def test_a_source_is_moved_to_the_bodys_rest_pose(has_rotations):
    offsets = SMPL22.offsets * 0.9
    offsets[[1, 2], 1], offsets[15] = -0.01, (0, 0.1, 0)
    rest = joint_places(SMPL22.parents, offsets, np.tile(UNTURNED, (22, 1)))
    positions, rotations = danced(SMPL22, np.arange(16) / 30, offsets)
    channels = {"rotations": rotations} if has_rotations else {}
    track = track_of(positions, body=SMPL22, channels=channels, facts={"rest": rest.tolist()})
    windows, _ = prepared([track], SMPL22, smooth_frames=0)
    moved, _ = retargeted(SMPL22, rest, positions, channels.get("rotations"))
    expected = with_bones(moved - moved[:, :1], SMPL22)
    assert_allclose(windows.poses.reshape(16, 22, 3), expected, atol=1e-4)
    assert_allclose(windows.channels["travel"].reshape(16, 3), moved[:, 0] / 0.9, atol=1e-4)
    assert_array_equal(windows.channels["source"].reshape(16, 22, 3), positions)


def test_a_tiny_machine_keeps_its_hinges_slides_held_poses_and_sudden_moves():
    seconds = np.minimum(np.arange(100), 50) / 25
    local, offsets = np.tile(UNTURNED, (100, 5, 1)), np.tile(CRANE.offsets, (100, 1, 1))
    local[:, 0] = from_rotvec(np.sin(3 * seconds)[:, None] * [1, 0.5, 0])
    local[:, 1] = about([0, 1, 0], np.where(seconds < 1, -1, 2))
    local[:, 2] = about([1, 0, 0], np.sin(9 * seconds))
    offsets[:, 3, 2] += 0.005 * seconds
    rotations = to_world(CRANE.parents, local)
    positions = joint_places(CRANE.parents, offsets, rotations, seconds[:, None] * [2e-4, 0, 0])
    channels = {"rotations": rotations.astype("f4")}
    track = track_of(positions.astype("f4"), body=CRANE, fps=25, channels=channels)
    windows, counts = prepared([track], CRANE)
    assert counts["frames.clean"] == counts["frames.timeline"] == 119
    assert "videos.without_travel" not in counts
    poses = windows.poses.reshape(-1, 5, 3)[:119]
    found = windows.channels["rotations"].reshape(-1, 5, 4)[:119]
    swivel, boom, slide = hinge_values(CRANE, poses, found).T
    assert_allclose([swivel.min(), swivel.max()], [-1, 2], atol=1e-3)
    assert 0.9 < np.abs(boom).max() <= 1
    assert_allclose(slide[70:], 0.01, atol=1e-6)
    assert_allclose(to_local(CRANE.parents, found)[:, 2, 1:3], 0, atol=1e-6)
    assert_array_equal(poses[:, 1], 0)
