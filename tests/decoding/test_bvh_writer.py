import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import posetok
from bvh_reference import Bvh
from other_programs import in_blender
from posed import FRAMES, posed
from posetok import save_motion
from posetok.body.body import H36M17, SMPL22
from posetok.pose.track import Tally
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings
from support import motion


def flailing(body):
    """Every bone goes its own way, through every direction."""
    random = np.random.default_rng(0)
    turns = {name: random.normal(0, 0.3, (FRAMES, 3)).cumsum(axis=0) for name in body.joints}
    return posed(body, turns, np.linspace(0, 50, FRAMES))


def decoded(method):
    track = motion(FRAMES, 1)
    windows = (track - track[:, :1]).reshape(-1, 8, 17, 3)
    return posetok.decode(posetok.encode(windows, method=method)).poses.reshape(-1, 17, 3)


CASES = {
    "h36m17": lambda: flailing(H36M17),
    "smpl22": lambda: flailing(SMPL22),
    "one frame": lambda: flailing(SMPL22)[:1],
    "upside down": lambda: -posed(H36M17, {}),
}


def written(poses, folder, **options):
    (path,) = save_motion(folder / "x.bvh", poses, **options)
    return path


def names_of(poses):
    return (H36M17 if poses.shape[1] == 17 else SMPL22).source_names


def turns_of(poses, folder):
    turns = Bvh(written(poses, folder)).turns
    return {name: Rotation.from_matrix(matrices) for name, matrices in turns.items()}


@pytest.mark.parametrize("case", CASES)
def test_forward_kinematics_gives_the_joints(tmp_path, case):
    bvh = Bvh(written(poses := CASES[case](), tmp_path, fps=20))
    assert_allclose(np.stack([bvh.places[name] for name in names_of(poses)], 1), poses, atol=1e-4)
    assert bvh.values.shape[1] == 3 + 3 * len(bvh.turns)
    assert bvh.seconds == 0.05


def test_bones_that_waver_or_collapse_get_their_usual_length(tmp_path):
    poses = decoded("curvature").copy()
    poses[3], poses[5, 2] = 0, poses[5, 1]
    bvh = Bvh(written(poses, tmp_path, units="cm"))
    assert bvh.values.shape[1] == 3 + 3 * len(bvh.turns)
    places = np.stack([bvh.places[name] for name in names_of(poses)], 1) / 100
    assert np.isfinite(places).all() and np.linalg.norm(places - poses, axis=2)[6:].mean() < 0.01


@pytest.mark.parametrize("body", [H36M17, SMPL22], ids=lambda body: body.name)
def test_our_reader_takes_it_back(tmp_path, body):
    poses = posed(body, {"l_ankle": np.full((FRAMES, 3), 0.3)}, 2)
    (track,) = read_tracks(written(poses, tmp_path), "x", SourceSettings(), Tally(), body)
    assert (track.units, track.up, track.fps) == ("m", "+y", 30)
    assert_allclose(track.positions, poses, atol=1e-4)


def test_another_library_reads_the_same_joints(tmp_path):
    pybvh = pytest.importorskip("pybvh")
    bvh = pybvh.read_bvh_file(written(poses := flailing(SMPL22), tmp_path))
    rows = [bvh.joint_names.index(name) for name in names_of(poses)]
    assert_allclose(bvh.joint_positions()[:, rows], poses, atol=1e-4)


@pytest.mark.parametrize("body", [H36M17, SMPL22], ids=lambda body: body.name)
def test_the_rest_pose_has_no_rotation(tmp_path, body):
    assert np.abs(Bvh(written(posed(body, {}), tmp_path)).values).max() < 0.01


@pytest.mark.parametrize("body", [H36M17, SMPL22], ids=lambda body: body.name)
def test_knees_and_elbows_give_back_the_angle_of_their_hinge(tmp_path, body):
    wave = np.sin(np.linspace(0, 6, FRAMES))[:, None]
    bend = 1.6 + 1.1 * wave
    hinges = {
        "l_ankle": (1, 0, 0),
        "r_ankle": (1, 0, 0),
        "l_wrist": (0, -1, 0),
        "r_wrist": (0, 1, 0),
    }
    turns = {name: bend * axis for name, axis in hinges.items()}
    parents = {name: body.parents[body.joints.index(name)] for name in hinges}
    turns |= {body.joints[parents[name]]: wave * [0.9, -0.7, 0.5] for name in hinges}
    found = turns_of(posed(body, turns | {"pelvis": wave * [0.3, 4, 0]}), tmp_path)
    for name in hinges:
        assert_allclose(found[body.source_names[parents[name]]].as_rotvec(), turns[name], atol=0.01)


def test_a_knee_that_locks_or_trembles_does_not_turn_the_thigh(tmp_path):
    bend = 0.4 + 0.6 * np.sin(np.linspace(0, 12, FRAMES))[:, None]  # to 11 degrees past straight
    tremble = np.random.default_rng(0).normal(0, 0.02, (FRAMES, 3))
    turns = turns_of(posed(H36M17, {"l_ankle": bend * [1, 0, 0], "r_ankle": tremble}), tmp_path)
    for thigh in ("LeftUpLeg", "RightUpLeg"):
        assert turns[thigh].magnitude().max() < 0.01


def test_nothing_spins(tmp_path):
    sweep = np.linspace(0, 1, FRAMES)[:, None]
    turns = {
        "pelvis": sweep * [0, 12, 0],
        "l_knee": sweep * [-2 * np.pi, 0, 0.02],  # past the direction opposite to its rest
        "head_top": sweep * [2 * np.pi, 0, 0.02],
        "l_wrist": (sweep - 0.5) * [0, 3, 0] + [0, 0, 0.1],  # bends one way and then the other
    }
    for name, turn in turns_of(poses := posed(H36M17, turns), tmp_path).items():
        assert np.degrees((turn[:-1].inv() * turn[1:]).magnitude()).max() < 25, name
    root_angles = Bvh(written(poses, tmp_path)).values[:, 3:6]
    assert np.abs(np.diff(root_angles, axis=0)).max() < 8


def test_blender_puts_the_joints_in_the_same_places(tmp_path):
    motions = [flailing(body) for body in (H36M17, SMPL22)]
    paths = [written(poses, tmp_path / str(poses.shape[1])) for poses in motions]
    for places, poses in zip(in_blender(*paths), motions, strict=True):
        assert_allclose(np.stack([places[name] for name in names_of(poses)], 1), poses, atol=0.001)
