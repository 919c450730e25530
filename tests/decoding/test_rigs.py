"""SMPL, glTF, a body's own BVH and a robot's rows, from tokens of sources with known rotations."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from bvh_reference import Bvh
from other_programs import gltf_faults, in_blender
from posetok import DataError, read, save_motion, timeline
from posetok.body.body import H36M17, SMPL22, SMPLH52
from posetok.decoding.rigs import Character
from posetok.decoding.timeline import Motion
from support import motion

FRAMES = 45
TIME = np.arange(FRAMES)[:, None] / 30


def waves(columns, size, seed=0):
    random = np.random.default_rng(seed)
    return size * np.sin(TIME * random.uniform(2, 5, columns) + random.uniform(0, 6, columns))


def degrees_between(ours, theirs):
    return np.degrees((ours.inv() * theirs).magnitude())


def world_turns(poses):
    turns = []
    for joint, parent in enumerate(SMPL22.parents):
        turn = Rotation.from_rotvec(poses[:, 3 * joint : 3 * joint + 3])
        turns.append(turns[parent] * turn if joint else turn)
    return Rotation.concatenate(turns)


def directions(places, body, start, end):
    names = [body.source_names[body.joints.index(joint)] for joint in (start, end)]
    bones = places[names[1]] - places[names[0]]
    return bones / np.linalg.norm(bones, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def tokenized(posetok):
    def run(source, *flags):
        out = source.parent / f"tokens{len(list(source.parent.iterdir()))}"
        posetok("run", source, "--output-dir", out, "--method", "motion", "--workers", 1, *flags)
        return out

    return run


@pytest.fixture(scope="module")
def amass(tokenized, tmp_path_factory):
    poses = waves(156, 0.15)
    poses[:, [12, 15, 58]] += 0.5  # the knees and the elbows bend their own way
    poses[:, 55] -= 0.5
    poses[:, :3] = Rotation.from_euler("xz", TIME * [0, 1] + [np.pi / 2, 2]).as_rotvec()
    source = {"poses": poses, "trans": TIME * [0.6, 0.3, 0] + [3, -2, 1.15], "gender": "female"}
    source |= {"betas": np.linspace(-1, 1, 16), "mocap_framerate": 30}
    np.savez(path := tmp_path_factory.mktemp("amass") / "a.npz", **source)
    return source, tokenized(path, "--source", "amass", "--body", "smplh52", "--rotations")


def test_restored_smpl_compares_with_the_source_row_by_row(posetok, amass, tmp_path):
    source, out = amass
    posetok("decode", out, "--restore", "--output", tmp_path / "x.npz")
    back = np.load(tmp_path / "x.npz")
    assert back["poses"].shape == (FRAMES, 156)
    assert (str(back["gender"]), back["mocap_framerate"]) == ("female", 30)
    assert_allclose(back["betas"], source["betas"], atol=1e-5)
    assert_allclose(back["trans"], source["trans"], atol=0.025)
    assert degrees_between(world_turns(back["poses"]), world_turns(source["poses"])).max() < 12.5


@pytest.mark.parametrize("method", ["motion", "curvature"])
def test_tokens_without_rotations_give_smplx_that_stands_on_z(posetok, run_of, tmp_path, method):
    posetok(
        "decode", run_of({"v": motion(40, 1)}, "--method", method), "--output", tmp_path / "x.npz"
    )
    back = np.load(tmp_path / "x.npz")
    assert back["poses"].shape == (40, 165) and np.isfinite(back["poses"]).all()
    assert (Rotation.from_rotvec(back["poses"][:, :3]).apply([0, 1, 0])[:, 2] > 0.9).all()
    assert_allclose(back["trans"][:, 2], 0.9, atol=0.15)


def test_a_bvh_has_the_true_rotations(posetok, amass, tmp_path):
    source, out = amass
    posetok("decode", out, "--restore", "--units", "cm", "--output", tmp_path / "x.bvh")
    bvh, names = Bvh(tmp_path / "x.bvh"), SMPLH52.source_names
    assert bvh.values.shape == (FRAMES, 3 + 3 * len(bvh.turns))
    places = np.stack([bvh.places[name] for name in names], axis=1)
    assert_allclose(places / 100, timeline(out, restore=True), atol=0.002)
    turns = Rotation.from_matrix(np.concatenate([bvh.axes[name] for name in names[:22]]))
    upright = Rotation.from_euler("x", -90, degrees=True) * world_turns(source["poses"])
    assert degrees_between(turns, upright).max() < 12.5


def chunks(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<I", data, 12)
    return json.loads(data[20 : 20 + length]), bytearray(data[28 + length :])


def character(path, renamed=lambda name: f"mixamorig:{name}"):
    """A rig as artists' tools save one: in an A-pose, in cm, with axes of its own at each joint."""
    save_motion(path, 0.6 * SMPL22.rest_pose[None])
    document, data = chunks(path)
    joints, nodes, worlds = document["skins"][0]["joints"], document["nodes"], {}
    parents = {child: at for at, node in enumerate(nodes) for child in node.get("children", ())}
    top, rest = np.diag([0.01, 0.01, 0.01, 1]), {}
    nodes[parents[0]]["scale"] = [0.01] * 3
    for joint, turn in zip(joints, Rotation.random(len(joints), 0).as_matrix(), strict=True):
        node, (place, droop) = nodes[joint], rest.get(parents[joint], (0, np.eye(3)))
        place = place + droop @ node.pop("translation")
        if node["name"] in ("LeftArm", "RightArm"):
            droop = Rotation.from_euler("z", -0.8 * np.sign(place[0])).as_matrix()
        rest[joint], worlds[joint] = (place, droop), top.copy()
        worlds[joint][:3] = np.column_stack([0.01 * turn, place])
        local = np.linalg.inv(worlds.get(parents[joint], top)) @ worlds[joint]
        node |= {"name": renamed(node["name"]), "translation": local[:3, 3].tolist()}
        node["rotation"] = Rotation.from_matrix(local[:3, :3]).as_quat().tolist()
    accessor = document["accessors"][document["skins"][0]["inverseBindMatrices"]]
    del accessor["min"], accessor["max"]
    start = document["bufferViews"][accessor["bufferView"]]["byteOffset"]
    inverses = np.linalg.inv(list(worlds.values())).transpose(0, 2, 1).astype("f4").tobytes()
    data[start : start + len(inverses)] = inverses
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    head = struct.pack("<4s3I4s", b"glTF", 2, 28 + len(text) + len(data), len(text), b"JSON")
    path.write_bytes(head + text + struct.pack("<I4s", len(data), b"BIN\0") + data)
    return path


def test_the_figure_and_a_character_move_in_blender_as_we_say(posetok, amass, tmp_path):
    out, rig = amass[1], character(tmp_path / "rig.glb")
    figure, onto, estimated = (tmp_path / f"{name}.glb" for name in "abc")
    posetok("decode", out, "--output", figure)
    assert "has no joint for l_index1" in posetok("decode", out, "--onto", rig, "--output", onto)
    save_motion(estimated, plain := motion(FRAMES, 2), onto=rig)
    assert [gltf_faults(path) for path in (figure, onto, estimated)] == [[], [], []]
    (before, data), (after, more_data) = chunks(rig), chunks(onto)
    assert more_data.startswith(data) and len(after["animations"]) == 1
    assert all(before[key] == after[key] for key in ("meshes", "materials", "skins", "nodes"))

    ours, *theirs = in_blender(figure, onto, estimated)
    poses = timeline(out)
    assert_allclose(np.stack([ours[name] for name in SMPLH52.source_names], 1), poses, atol=0.001)
    for body, given, found in zip((SMPLH52, H36M17), (poses, plain), theirs, strict=True):
        given = dict(zip(body.source_names, given.swapaxes(0, 1), strict=True))
        found = {name.removeprefix("mixamorig:"): places for name, places in found.items()}
        for bone in ("l_hip l_knee", "r_knee r_ankle", "l_shoulder l_elbow", "r_elbow r_wrist"):
            pair = (directions(places, body, *bone.split()) for places in (given, found))
            assert_allclose(*pair, atol=0.03)
        steps = [
            places["LeftUpLeg"][-1, ::2] - places["LeftUpLeg"][0, ::2] for places in (given, found)
        ]
        assert_allclose(steps[0] * 0.6 * SMPL22.leg_length / body.leg_length, steps[1], atol=0.06)
    toes = [theirs[0][f"mixamorig:{side}ToeBase"][:, 1] for side in ("Left", "Right")]
    assert_allclose(np.minimum(*toes), 0.6 * poses[:, 10:12, 1].min(axis=1), atol=0.01)


def test_a_rigs_own_clip_comes_back_on_it_exactly(shared, tmp_path):
    rig = shared / "data/rigs/animated.glb"
    (track,) = read(rig, body="smplh52")
    clip = Motion.of(SMPLH52, track.fps, track.positions, track.channels["rotations"])
    Character(rig).write(tmp_path / "x.glb", replace(clip, facts=track.facts))
    (back,) = read(tmp_path / "x.glb", body="smplh52")
    assert_allclose(back.positions, track.positions, atol=1e-4)


def test_a_character_without_arms_is_refused(tmp_path):
    rig = character(tmp_path / "rig.glb", lambda name: name.replace("Left", "Port"))
    with pytest.raises(DataError, match=r"rig.glb: .*l_knee"):
        save_motion(tmp_path / "x.glb", motion(8, 0), onto=rig)


def test_what_was_not_seen_is_nan_in_arrays_and_held_in_a_bvh(posetok, run_of, tmp_path):
    source, elbow = motion(77, 1).copy(), H36M17.limbs["l_arm"][1]
    source[:, H36M17.leg_joints] = source[20:50, elbow] = source[30:60, -2:] = np.nan
    out = run_of({"v": source}, "--method", "motion")
    poses = timeline(out)
    assert (np.isnan(poses) == np.isnan(source)).all()
    posetok("decode", out, "--output", tmp_path / "x.bvh")
    bvh = Bvh(tmp_path / "x.bvh")
    places = np.stack([bvh.places[name] for name in H36M17.source_names], axis=1)
    assert np.isfinite(places).all() and np.nanmax(np.abs(places - poses)) < 0.002
    assert_allclose(bvh.turns["LeftLeg"], np.tile(np.eye(3), (77, 1, 1)), atol=1e-5)
    against_chest = bvh.axes["Spine1"].swapaxes(1, 2) @ bvh.axes["RightArm"]
    assert np.ptp(against_chest[29:60], axis=0).max() < 1e-4


def test_a_lifters_feet_stand_on_the_floor_without_advice(posetok, run_of, tmp_path):
    source = motion(40, 1) - motion(40, 1)[:, :1]
    trunk = source[:, 7:].reshape(-1, 3)
    source[:, 7:] = Rotation.from_euler("x", 60, degrees=True).apply(trunk).reshape(40, -1, 3)
    out = run_of({"v": source}, "--method", "motion", "--set", "source.travel=false")
    (text := tmp_path / "v_tokens.jsonl").write_bytes((out / "v_tokens.jsonl").read_bytes())
    assert "--up" not in posetok("decode", text, "--timeline", "--output", tmp_path / "p.npy")
    assert_allclose(np.load(tmp_path / "p.npy")[:, H36M17.feet, 1].min(axis=1), 0, atol=1e-6)
    assert_allclose(timeline(out, restore=True)[:, 0], 0, atol=1e-6)


def lizard(path):
    def joint(name, offset, *children, word="JOINT", moves="3"):
        inside = "".join(children) or "End Site\n{\nOFFSET 0 -1 2\n}\n"
        channels = f"CHANNELS {moves} Zrotation Yrotation Xrotation"
        return f"{word} {name}\n{{\nOFFSET {offset}\n{channels}\n{inside}}}\n"

    legs = [
        joint(f"{side}Leg.1", f"{x} 0 0", joint(f"{side}Claw", "0 -14 3"))
        for side, x in (("Left", 8), ("Right", -8))
    ]
    parts = joint("Neck", "0 2 20", joint("Skull", "0 3 9")), *legs, joint("Tail", "0 0 -25")
    root = joint("Trunk", "0 0 0", *parts, word="ROOT", moves="6 Xposition Yposition Zposition")
    rows = np.hstack([TIME * [5, 0, 40] + [100, 16, -30], waves(24, 15)])
    header = f"HIERARCHY\n{root}MOTION\nFrames: {FRAMES}\nFrame Time: 0.0333333"
    np.savetxt(path, rows, "%.4f", header=header, comments="")
    return path


def test_any_body_comes_back_on_its_own_skeleton(posetok, tokenized, tmp_path):
    source, table = lizard(tmp_path / "walk.bvh"), tmp_path / "lizard.toml"
    posetok("body", source, "--output", table)
    out = tokenized(source, "--body", table, "--rotations")
    posetok("decode", out, "--restore", "--output", tmp_path / "x.bvh")
    before, after = Bvh(source), Bvh(tmp_path / "x.bvh")
    assert after.hierarchy == before.hierarchy and after.values.shape == before.values.shape
    for name in before.places:
        assert np.linalg.norm(after.places[name] - before.places[name], axis=1).max() < 1.5
        turns = (Rotation.from_matrix(bvh.axes[name]) for bvh in (before, after))
        assert degrees_between(*turns).max() < 12.5

    (larger := tmp_path / "larger.bvh").write_text(source.read_text().replace("0 2 20", "0 2.4 24"))
    posetok(
        "decode", tokenized(larger, "--body", table), "--restore", "--output", tmp_path / "x.bvh"
    )
    assert_allclose(Bvh(tmp_path / "x.bvh").hierarchy[3], (3, 0, 2.4, 24), atol=0.02)

    (text := tmp_path / "t.jsonl").write_bytes((out / "walk_tokens.jsonl").read_bytes())
    assert "lizard" in posetok("decode", text, code=1)
    files = ("--output", tmp_path / "x.glb", "--animate", tmp_path / "x.gif")
    posetok("decode", text, "--tokenizer", out, *files)
    assert gltf_faults(tmp_path / "x.glb") == []
    assert "is not" in posetok(
        "decode", text, "--body", table, "--output", tmp_path / "x.npz", code=2
    )


def test_a_robots_rows_come_back_in_their_own_form(posetok, tokenized, tmp_path):
    joints = "".join(
        f'<link name="{name}"/><joint name="{name}_joint" type="revolute"><parent link="{parent}"/>'
        f'<child link="{name}"/><origin xyz="{place}" rpy="0 0.2 0"/><axis xyz="{axis}"/>'
        '<limit lower="-1" upper="1" effort="1" velocity="1"/></joint>'
        for side, y in (("left", 0.1), ("right", -0.1))
        for name, parent, place, axis in (
            (f"{side}_thigh", "base", f"0 {y} -0.1", "1 0 0"),
            (f"{side}_shin", f"{side}_thigh", "0 0 -0.3", "0 1 0"),
        )
    )
    (urdf := tmp_path / "r.urdf").write_text(f'<robot name="r"><link name="base"/>{joints}</robot>')
    posetok("body", urdf, "--output", tmp_path / "r.toml")
    turns = Rotation.from_euler("z", TIME).as_quat()[:, [3, 0, 1, 2]]
    rows = np.hstack([TIME * [0.5, 0.1, 0] + [1, 2, 0.7], turns, waves(4, 0.5)])
    np.savetxt(tmp_path / "walk.csv", rows, delimiter=",")
    flags = ("--source", "qpos", "--set", "source.quaternion=wxyz", "--fps", 30)
    out = tokenized(tmp_path / "walk.csv", "--body", tmp_path / "r.toml", *flags)
    posetok("decode", out, "--restore", "--output", tmp_path / "x.csv")
    assert_allclose(np.loadtxt(tmp_path / "x.csv", delimiter=","), rows, atol=np.radians(6))
    assert "source.quaternion" in posetok("decode", out, "--output", tmp_path / "x.csv", code=2)
