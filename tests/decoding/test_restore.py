import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bvh_reference import Bvh
from posed import FRAMES, posed
from posetok import DataError, UsageError, timeline
from posetok.body.body import H36M17, SMPL22
from support import motion


def bone_lengths(poses, body=H36M17):
    return np.linalg.norm(poses - poses[..., body.parents, :], axis=-1)


def assert_restored(poses, source):
    errors_mm = 1000 * np.linalg.norm(poses - source[: len(poses)], axis=2)
    assert np.nanmean(errors_mm) <= 20 and np.nanmax(errors_mm) <= 80


@pytest.fixture(scope="module")
def journey(run_of):
    """A small person who goes 100 m, far from the origin, and is lost for two seconds."""
    source = 0.8 * motion(1200, 4) + np.linspace([-300, 5, 40], [-240, 5, 120], 1200)[:, None]
    source[400:460] = np.nan
    return source, run_of({"v": source}, "--method", "motion")


def test_restored_motion_is_where_the_source_was(posetok, journey, tmp_path):
    source, out = journey
    poses = timeline(out, restore=True)
    assert np.isnan(poses[:, 0, 0]).nonzero()[0].tolist() == list(range(400, 460))
    assert_restored(poses, source)
    posetok("decode", out, "--restore", "--output", tmp_path / "v.bvh")
    assert_allclose(Bvh(tmp_path / "v.bvh").places["RightHand"][464:], poses[464:, 16], atol=0.002)


def test_map_coordinates_keep_their_millimetres(posetok, run_of, tmp_path):
    source = motion(40, 1) + np.array([5e6, 0, 4e5])
    out = run_of({"v": source}, "--method", "motion")
    posetok("decode", out, "--restore", "--output", tmp_path / "v.bvh")
    assert_restored(poses := timeline(out, restore=True), source)
    assert_allclose(Bvh(tmp_path / "v.bvh").places["RightHand"], poses[:, 16], 0, 0.002)


def test_text_has_no_side_columns_but_can_borrow_them(posetok, journey, tmp_path):
    source, out = journey
    lines = (out / "v_tokens.jsonl").read_text().splitlines()[:12]
    (text := tmp_path / "t.txt").write_text("".join(json.loads(x)["token_str"] for x in lines))
    command = ("decode", text, "--timeline", "--output", tmp_path / "p.npy")
    for flags in ((), ("--lenient",)):
        assert "side column" in posetok(*command, "--restore", *flags, code=1)
    posetok(*command, "--restore-from", out / "v_tokens.jsonl")
    poses = np.load(tmp_path / "p.npy")
    assert np.abs(bone_lengths(poses) - bone_lengths(source[0])).max() < 0.001
    assert np.linalg.norm(poses - source[:96], axis=2).max() < 0.2  # after 8 m


def test_smpl_joints_come_back_as_humanml3d_holds_them(run_of):
    beat = np.sin(np.arange(FRAMES) / 20 * 2 * np.pi)[:, None] * [1, 0, 0]
    turns = {"l_knee": 0.5 * beat, "r_knee": -0.5 * beat, "l_ankle": 0.4 * beat**2}
    turns |= {"l_elbow": [0, 0, -1.2] + 0.3 * beat, "r_elbow": [0, 0, 1.2] - 0.3 * beat}
    joints = 1.06 * posed(SMPL22, turns)
    joints += np.linspace([0, 0, 0], [0, 0, 6], FRAMES)[:, None] - [0, joints[..., 1].min(), 0]
    flags = ("--source", "humanml3d", "--fps", 20, "--method", "motion", "--body", "smpl22")
    out = run_of({"v": joints}, *flags)
    poses = timeline(out, fps=20, restore=True)
    assert poses.shape == joints.shape
    assert_restored(poses, joints)
    assert np.linalg.norm(timeline(out, fps=20) - joints[:95] / 1.06, axis=2).max() < 0.12
    with pytest.raises(DataError, match="has the body smpl22, but the tokens have h36m17"):
        timeline(run_of({"v": motion(8, 0)}), restore_from=out)


def test_any_tokens_can_be_put_on_the_person_in_a_track(posetok, run_of, tmp_path):
    out, child = run_of({"v": motion(40, 1)}, "--set", "clean.up=+z"), 0.6 * motion(40, 2) + 3
    np.save(tmp_path / "child.npy", child)
    poses = timeline(out, restore_from=tmp_path / "child.npy")
    assert np.abs(bone_lengths(poses) - bone_lengths(child[0])).max() < 1e-5
    assert_allclose(poses[0, 0, ::2], child[0, 0, ::2], atol=1e-5)
    assert poses[:30, :, 1].min() == pytest.approx(child[:30, :, 1].min(), abs=1e-5)
    assert_allclose(
        poses[0, 4, ::2] - poses[0, 1, ::2], child[0, 4, ::2] - child[0, 1, ::2], atol=0.003
    )

    np.save(tmp_path / "mm.npy", 1000 * child)
    command = ("decode", out, "--restore-from", tmp_path / "mm.npy", "--output", tmp_path / "p.npy")
    assert "--set source.units=mm" in posetok(*command, code=1)
    posetok(*command, "--set", "source.units=mm")
    assert_allclose(np.load(tmp_path / "p.npy").reshape(poses.shape), poses, atol=1e-4)


def test_tokens_without_side_columns_say_so(run_of):
    out = run_of({"v": motion(8, 1)})
    for options in ({"restore": True}, {"restore_from": out}):
        with pytest.raises(DataError, match="side column"):
            timeline(out, **options)


def test_restore_from_says_what_it_takes(journey):
    records = list(map(json.loads, (journey[1] / "v_tokens.jsonl").read_bytes().splitlines()))
    with pytest.raises(UsageError, match=r"restore_from takes the path .* got list"):
        timeline(records, restore_from=records)
