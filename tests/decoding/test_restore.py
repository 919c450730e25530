import numpy as np
import pytest
from numpy.testing import assert_allclose

from posetok import DataError
from posetok.decoding.api import timeline
from posetok.pose.body import H36M17
from support import motion


def bone_lengths(poses, body=H36M17):
    return np.linalg.norm(poses - poses[..., body.parents, :], axis=-1)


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
