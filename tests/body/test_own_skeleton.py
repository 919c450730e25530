"""`posetok body`, and the way from a file's own skeleton to tokens and back."""

import re

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import posetok
from creatures import ROBOT, bvh, is_symmetric, lizard, qpos, urdf
from posetok.body.body import MAX_JOINTS, find_body
from posetok.body.infer import safe_name
from posetok.body.kinematics import from_qpos, on_source_rig, to_qpos
from posetok.body.rotations import angle_between, norm
from posetok.cli.main import cli
from posetok.errors import DataError
from posetok.readers.read import read_rigs
from posetok.readers.settings import SourceSettings


def command(*words, fails=False):
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


def saved(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def table_of(path, *flags):
    command("body", path, "--output", path.parent.parent / "own.toml", *flags)
    return find_body(path.parent.parent / "own.toml")


def sources(body, joints):
    return [body.source_names[joint] for joint in joints]


def test_what_is_inferred_of_a_lizard(tmp_path):
    body = table_of(saved(tmp_path / "in/walk.bvh", bvh(lizard())[0]), "--units", "cm")
    assert (body.source_names[0], body.top) == ("Hips", "head")
    assert [sources(body, pair) for pair in body.heading] == [
        ["BackHip.L", "BackHip.R"],
        ["FrontHip.L", "FrontHip.R"],
    ]
    assert sorted(sources(body, body.feet)) == [
        "BackPaw.L",
        "BackPaw.R",
        "FrontPaw.L",
        "FrontPaw.R",
    ]
    kinds = dict(zip(body.joints, body.kinds, strict=True))
    assert [kinds[j] for j in ("tongue_e", "front_paw_l_end", "tail_r_0")] == [
        "slide",
        "fixed",
        "ball",
    ]
    assert body.lengths[body.joints.index("neck")] == 0 and is_symmetric(body)
    assert_allclose(body.rest_pose[body.joints.index("head")], (0, 0.03, 0.32), atol=1e-3)
    assert 0.1 < body.size < 0.3


def test_pairs_are_found_by_their_places_and_a_snake_has_none(tmp_path):
    facing_z = [(name, parent, (-z, y, x)) for name, parent, (x, y, z) in lizard()]
    numbers = {name: f"b{n}" if "." in name else name for n, (name, *_) in enumerate(facing_z)}
    joints = [(numbers[name], numbers.get(parent), offset) for name, parent, offset in facing_z]
    body = table_of(saved(tmp_path / "in/a.bvh", bvh(joints)[0]))
    assert body.sides.count(1) == 6
    assert all(body.rest_pose[left, 0] > 0 for left, _ in body.heading)
    snake = [joint for joint in lizard() if "." not in joint[0]]
    body = table_of(saved(tmp_path / "in/a.bvh", bvh(snake)[0]))
    assert sources(body, body.ahead) == ["Tail_r3", "Tongue(é)"] and not body.feet


@pytest.mark.parametrize(("scale", "tail"), [(0.1, 4), (10, 4), (1, 260)])
def test_a_table_from_one_clip_brings_another_back_as_it_was(tmp_path, scale, tail):
    joints = [(n, p, (0, -6.5, 0) if n == "BackPaw.L" else o) for n, p, o in lizard(tail)]
    first = saved(tmp_path / "first/a.bvh", bvh(joints, 24, 0, scale)[0])
    body = table_of(first, "--units", "cm")
    other = saved(tmp_path / "in/b.bvh", bvh(joints, 20, 1, scale)[0])
    flags = "--method", "motion", "--body", tmp_path / "own.toml", "--rotations", "--workers", 1
    command("run", "--input-dir", other.parent, "--output-dir", tmp_path / "out", *flags)
    (tmp_path / "own.toml").unlink()
    command(
        "decode", tmp_path / "out/b_tokens.jsonl", "--restore", "--output", tmp_path / "back.bvh"
    )
    (before,), (after,) = (read_rigs(p, SourceSettings()) for p in (other, tmp_path / "back.bvh"))
    assert list(after.rig.names) == list(before.rig.names)
    assert_allclose(after.rig.rest, before.rig.rest, atol=2e-3)
    assert 10 * norm(after.positions - before.positions).max() < 1.1 * 24 * body.size
    assert np.degrees(angle_between(after.rotations, before.rotations)).max() < 12.1


@pytest.mark.parametrize(
    ("joints", "message"),
    [
        (lizard(3), "it lacks Tail_r3"),
        (lizard(5), "it also has Tail_r4"),
        ([(n, "Chest" if n == "Head" else p, o) for n, p, o in lizard()], "another parent to Head"),
        ([(n, p, (0, 12, 0) if n == "Chest" else o) for n, p, o in lizard()], "rest pose at Chest"),
    ],
    ids=range(4),
)
def test_another_skeleton_fails_with_the_joints_that_differ(tmp_path, joints, message):
    body = table_of(first := saved(tmp_path / "in/a.bvh", bvh(lizard())[0]))
    other = saved(tmp_path / "in/b.bvh", bvh(joints)[0])
    with pytest.raises(DataError, match=message):
        list(posetok.read(other, body=body))
    if "rest pose" not in message:
        assert message in command("body", first, other, fails=True)


def test_clips_of_a_larger_performer_slide_no_more(tmp_path):
    small = saved(tmp_path / "in/a.bvh", bvh(lizard())[0])
    body = table_of(small, saved(tmp_path / "in/b.bvh", bvh(lizard(), scale=1.2)[0]))
    assert body.kinds.count("slide") == 1


def test_joints_without_a_twin_are_named_by_where_they_start(tmp_path):
    joints = [each for each in lizard() if not each[0].endswith(".R") or "Back" in each[0]]
    output = command("body", saved(tmp_path / "a.bvh", bvh(joints)[0]))
    assert re.search(r"without a twin: \d+ beside the middle, from FrontHip.L\n", output)


def test_too_many_joints_are_refused(tmp_path):
    joints = lizard() + [(f"Spike{n}", "Spine", (n / 50, 2, 0)) for n in range(MAX_JOINTS)]
    output = command("body", saved(tmp_path / "a.bvh", bvh(joints, 2)[0]), fails=True)
    assert "a.bvh" in output and f"limit is {MAX_JOINTS}" in output


def test_an_edited_table_is_kept_and_can_be_drawn(tmp_path):
    table_of(clip := saved(tmp_path / "in/a.bvh", bvh(lizard())[0]))
    table = tmp_path / "own.toml"
    saved(table, table.read_text("utf-8").replace('top = "head"', 'top = "neck"'))
    assert "--overwrite" in command("body", clip, "--output", table, fails=True)
    assert "top: Neck" in command("body", table, "--draw", tmp_path / "own.png")
    assert (tmp_path / "own.png").read_bytes().startswith(b"\x89PNG")


def test_names_become_safe():
    names = ("LeftUpLeg", "<b>__Neck.001", "12", "头", "leg_a1", "x" * 55 + " a1")
    assert [safe_name(name) for name in names[:5]] == [
        "left_up_leg",
        "b_neck_001",
        "joint_12",
        "joint",
        "leg_a_1",
    ]
    assert len(safe_name(names[5])) <= 60


def mujoco_links(text, body, rows):
    """Each link's place and rotation, with the root at rest."""
    mujoco = pytest.importorskip("mujoco")
    spec = mujoco.MjSpec.from_string(text)
    spec.compiler.fusestatic = False
    model = spec.compile()
    data, places, turns = mujoco.MjData(model), [], []
    for row in rows:
        for name, value in zip(body.columns, row[7:], strict=True):
            data.joint(name).qpos = value
        mujoco.mj_kinematics(model, data)
        root = Rotation.from_quat(row[3:7])
        links = [data.body(name) for name in body.source.rig.names]
        places.append(row[:3] + root.apply([link.xpos for link in links]))
        turns.append(root * Rotation.from_quat([link.xquat for link in links], scalar_first=True))
    return np.array(places), turns


def test_a_robots_kinematics_are_mujocos(tmp_path):
    body = table_of(saved(tmp_path / "in/walker.urdf", urdf()))
    assert list(body.columns) == [f"{row[0]}_joint" for row in ROBOT if row[1] != "fixed"]
    rows = np.vstack([qpos(), [0, 0, 0, 0, 0, 0, 1] + [0] * len(body.columns)])
    places, turns = on_source_rig(body, *from_qpos(body, rows))
    expected, expected_turns = mujoco_links(urdf(), body, rows)
    assert_allclose(places, expected, atol=1e-4)
    from_rest = [(turn * expected_turns[-1].inv()).as_quat() for turn in expected_turns]
    assert angle_between(turns, np.array(from_rest)).max() < 1e-6
    assert_allclose(to_qpos(body, *from_qpos(body, qpos())), qpos(), atol=1e-6)


def test_a_robots_angles_come_back(tmp_path):
    table_of(saved(tmp_path / "model/walker.urdf", urdf()))
    (tmp_path / "in").mkdir()
    np.savetxt(tmp_path / "in/a.csv", qpos(), delimiter=",")
    flags = "--source", "qpos", "--fps", 30, "--set", "source.quaternion=xyzw", "--workers", 1
    flags += "--method", "motion", "--body", tmp_path / "own.toml"
    command("run", "--input-dir", tmp_path / "in", "--output-dir", tmp_path / "out", *flags)
    command("decode", tmp_path / "out/a_tokens.jsonl", "--restore", "--output", tmp_path / "b.csv")
    errors = np.abs(np.loadtxt(tmp_path / "b.csv", delimiter=",") - qpos())
    assert errors[:, :3].max() < 0.024 and np.degrees(errors[:, 7:]).max() < 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (urdf()[:-3], "not valid XML"),
        (urdf().replace("0 0 0.2", "0 0 ${height}"), "mast_joint has xyz='0 0 ${height}'"),
        (urdf().replace("prismatic", "planar"), "mast_joint is planar"),
        (urdf().replace('upper="0.3"', ""), "mast_joint needs a <limit>"),
        (urdf().replace('parent link="mast"', 'parent link="pole"'), "one tree"),
        (urdf().replace('parent link="mast"', 'parent link="camera"'), "loop"),
    ],
    ids=range(6),
)
def test_a_bad_urdf_names_the_cause(tmp_path, text, message):
    output = command("body", saved(tmp_path / "a.urdf", text), fails=True)
    assert "a.urdf" in output and message in output


def test_a_dog_is_no_person(shared):
    with pytest.raises(DataError, match="posetok body"):
        list(posetok.read(shared / "data/bodies/dog/walk_run.bvh"))
