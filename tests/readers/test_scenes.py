"""glTF and FBX, against scipy's curves and Blender's import."""

import base64
import json
import random
import shutil
import struct
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import CubicHermiteSpline
from scipy.spatial.transform import Rotation, Slerp

from posetok.body.body import SMPL22
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.read import read_rigs, read_tracks
from posetok.readers.registry import open_clips
from posetok.readers.settings import SourceSettings

KEYS = np.array([0.5, 1, 2])
TIMES = 0.5 + np.arange(46) / 30
BENT = Rotation.from_euler("z", 90, degrees=True)


def read(path):
    return list(read_rigs(path, SourceSettings()))


def document(path, values, interpolation="LINEAR", names=("walk",), binds=None, keys=KEYS):
    """A chain of three joints under a node that doubles it. The middle one is animated."""
    arrays = [(keys, "SCALAR"), (values, f"VEC{np.shape(values)[-1]}")]
    arrays += [] if binds is None else [(np.linalg.inv(binds).transpose(0, 2, 1), "MAT4")]
    data = [np.asarray(array, "<f4").tobytes() for array, _ in arrays]
    animation = {
        "channels": [{"sampler": 0, "target": {"node": 2, "path": path}}],
        "samplers": [{"input": 0, "output": 1, "interpolation": interpolation}],
    }
    return {
        "asset": {"version": "2.0"},
        "nodes": [
            {"name": "holder", "children": [1], "matrix": np.diag([2.0, 2, 2, 1]).ravel().tolist()},
            {"name": "base", "children": [2]},
            {
                "name": "mid",
                "children": [3],
                "translation": [0, 1, 0],
                "rotation": [*BENT.as_quat()],
            },
            {"name": "tip", "translation": [0, 1, 0]},
        ],
        "skins": [{"joints": [3, 1, 2]} | ({} if binds is None else {"inverseBindMatrices": 2})],
        "animations": [{"name": name, **animation} for name in names],
        "buffers": [{"uri": f"data:;base64,{base64.b64encode(part).decode()}"} for part in data],
        "bufferViews": [{"buffer": n, "byteLength": len(part)} for n, part in enumerate(data)],
        "accessors": [
            {"bufferView": n, "componentType": 5126, "type": kind, "count": len(array)}
            for n, (array, kind) in enumerate(arrays)
        ],
    }


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "a.gltf").write_text(json.dumps(content))
        return tmp_path / "a.gltf"

    return save


def test_rotations_are_in_the_world_and_away_from_the_rest_pose(save):
    keys = Rotation.random(3, 0)
    (motion,) = read(save(document("rotation", keys.as_quat() * [[1], [-1], [1]])))
    turns = Slerp(KEYS, keys)(TIMES)
    assert (motion.rig.names, motion.fps, motion.units) == (("base", "mid", "tip"), 30, "m")
    assert_allclose(motion.rig.rest, [[0, 0, 0], [0, 2, 0], [-2, 2, 0]], atol=1e-6)
    assert_allclose(motion.positions[:, 2], turns.apply([0, 2, 0]) + np.array([0, 2, 0]), atol=1e-5)
    assert (
        Rotation.from_quat(motion.rotations[:, 1]) * BENT * turns.inv()
    ).magnitude().max() < 1e-5


def test_steps_splines_and_scales(save):
    ins, values, outs = np.random.default_rng(0).random((3, 3, 3))
    (motion,) = read(save(document("translation", values, "STEP")))
    assert_allclose(motion.positions[:, 1], 2 * values[[0] * 15 + [1] * 30 + [2]], atol=1e-6)
    rows = np.stack([ins, values, outs], axis=1).reshape(9, 3)
    (motion,) = read(save(document("translation", rows, "CUBICSPLINE")))
    spline = CubicHermiteSpline(KEYS[1:], values[1:], [outs[1], ins[2]])
    assert_allclose(motion.positions[15:, 1], 2 * spline(TIMES[15:]), atol=1e-6)
    (motion,) = read(save(document("scale", [[1, 1, 1], [1, 2, 1], [3, 4, 1]])))
    assert_allclose(motion.positions[-1, 2], [-8, 2, 0], atol=1e-6)
    assert_allclose(np.abs(motion.rotations[..., 3]), 1, atol=1e-6)


def test_the_rest_pose_is_the_one_that_the_skin_was_bound_in(save):
    binds = np.tile(np.diag([2.0, 2, 2, 1]), (3, 1, 1))
    binds[:, 1, 3] = 4, 0, 2
    (motion,) = read(save(document("translation", [[0, 1, 0]] * 3, binds=binds)))
    assert_allclose(motion.rig.rest, [[0, 0, 0], [0, 2, 0], [0, 4, 0]], atol=1e-6)
    assert_allclose(np.abs(motion.rotations[0, 1]), BENT.as_quat(), atol=1e-6)


def test_each_animation_is_a_clip_whose_id_ends_in_its_name(save):
    names = ["walk", "Rig|run", "", "idle", "idle"]
    path = save(document("scale", np.ones((3, 3)), names=names))
    suffixes = [clip.suffix for clip in open_clips(path, SourceSettings())]
    assert suffixes == ["_walk", "_Rig_run", "_2", "_3_idle", "_4_idle"]
    (motion,) = read(save(document("scale", np.ones((3, 3)), names=[])))
    assert motion.positions.shape == (0, 3, 3)
    (motion,) = read(save(document("scale", np.ones((3, 3))) | {"skins": []}))
    assert motion.rig.names == ("mid", "tip")


@pytest.mark.parametrize(("name", "suffix"), [("a|a", ""), ("a", ""), ("b|b", "_b"), ("", "")])
def test_an_id_says_the_name_once(save, name, suffix):
    (clip,) = open_clips(save(document("scale", np.ones((3, 3)), names=[name])), SourceSettings())
    assert clip.suffix == suffix


@pytest.mark.parametrize(("start", "first_frame"), [(0, None), (1 / 24, None), (0.5, 15)])
def test_a_late_animation_keeps_its_place_in_time(save, start, first_frame):
    path = save(document("scale", np.ones((3, 3)), keys=KEYS - KEYS[0] + start))
    (clip,) = open_clips(path, SourceSettings())
    assert clip.shape[0] == len(TIMES)
    assert first_frame == (None if clip.frames is None else clip.frames[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"skins": [], "animations": []}, "no skeleton"),
        ({"buffers": [{"uri": "lost.bin"}]}, "'lost.bin', is not in its folder"),
        ({"asset": {"version": "1.0"}}, "not glTF 2"),
        ({"accessors": []}, "damaged"),
        ({"nodes": [{"children": [1]}, {"children": [0]}, {}, {}]}, "in a circle"),
    ],
)
def test_bad_gltf_names_the_cause(save, change, cause):
    with pytest.raises(DataError, match=cause):
        read(save(document("scale", np.ones((3, 3))) | change))


def test_edited_gltf_gives_clips_or_a_data_error(tmp_path):
    whole, chance = (
        json.dumps(document("rotation", Rotation.random(3, 0).as_quat())),
        random.Random(0),
    )
    digits, refused = [at for at, c in enumerate(whole) if c.isdigit()], 0
    for at in chance.sample(digits, 60):
        text = (
            whole[:at] + chance.choice(["-1", "0", "7", "1e99", "null"]) + whole[at + 1 :]
        ).encode()
        head = struct.pack("<4s3I4s", b"glTF", 2, 20 + len(text), len(text), b"JSON")
        (tmp_path / "a.glb").write_bytes(head + text)
        try:
            read(tmp_path / "a.glb")
        except DataError:
            refused += 1
    assert 5 < refused < 60


TEXT_FBX = """; FBX 7.4.0 project file
FBXHeaderExtension: { FBXVersion: 7400 }
GlobalSettings: { Properties70: {
  P: "UpAxis", "int", "Integer", "", 2
  P: "UpAxisSign", "int", "Integer", "", 1
  P: "FrontAxis", "int", "Integer", "", 1
  P: "FrontAxisSign", "int", "Integer", "", -1
  P: "CoordAxis", "int", "Integer", "", 0
  P: "CoordAxisSign", "int", "Integer", "", 1
  P: "UnitScaleFactor", "double", "Number", "", 2.54
} }
Objects: {
  NodeAttribute: 9, "NodeAttribute::", "LimbNode" { TypeFlags: "Skeleton" }
  Model: 1, "Model::base", "LimbNode" { Properties70: {
    P: "RotationActive", "bool", "", "", 1
    P: "PreRotation", "Vector3D", "Vector", "", 0, 0, 90
  } }
  Model: 2, "Model::tip", "LimbNode" { Properties70: {
    P: "Lcl Translation", "Lcl Translation", "", "A", 0, 100, 0
  } }
  AnimationStack: 3, "AnimStack::nod", "" { }
  AnimationLayer: 4, "AnimLayer::all", "" { }
  AnimationCurveNode: 5, "AnimCurveNode::R", "" { }
  AnimationCurve: 6, "AnimCurve::", "" {
    KeyTime: *2 { a: 0,46186158000 }
    KeyValueFloat: *2 { a: 0,90 }
    KeyAttrFlags: *1 { a: 4 }
    KeyAttrDataFloat: *4 { a: 0,0,0,0 }
    KeyAttrRefCount: *1 { a: 2 }
  }
}
Connections: {
  C: "OO",1,0
  C: "OO",2,1
  C: "OO",9,1
  C: "OO",9,2
  C: "OO",4,3
  C: "OO",5,4
  C: "OP",5,1, "Lcl Rotation"
  C: "OP",6,5, "d|X"
}
"""


def test_fbx_with_a_pre_rotation_in_inches_and_z_up(tmp_path):
    pytest.importorskip("ufbx")
    (path := tmp_path / "a.fbx").write_text(TEXT_FBX)
    (motion,) = read(path)
    turns = BENT * Rotation.from_euler("x", 3 * np.arange(31)[:, None], degrees=True)
    assert (motion.units, motion.up, motion.fps) == ("m", "+z", 30)
    assert_allclose(motion.positions[:, 1], turns.apply([0, 2.54, 0]), atol=1e-6)
    path.write_text(TEXT_FBX.replace('"", -1', '"", 1'))  # left-handed
    assert_allclose(read(path)[0].positions, motion.positions * [-1, 1, 1], atol=1e-6)
    # Maya's joints do not take on their parent's scale, though it moves them.
    scaled = '  P: "Lcl Scaling", "Lcl Scaling", "", "A", 2, 2, 2\n    P: "PreRotation"'
    apart = '  P: "InheritType", "enum", "", "", 2\n    P: "Lcl Translation"'
    text = TEXT_FBX.replace('P: "PreRotation"', scaled).replace('P: "Lcl Translation"', apart)
    path.write_text(text)
    assert_allclose(read(path)[0].positions, 2 * motion.positions, atol=1e-6)
    path.write_text(TEXT_FBX[:900])
    with pytest.raises(DataError, match="not readable as FBX"):
        read(path)


IN_BLENDER = """
import bpy, json, numpy, random, sys
vars(numpy).setdefault("bool", bool)  # for Debian 12's Blender 3.4
folder, *paths = sys.argv[sys.argv.index("--") + 1:]
scene = bpy.context.scene
def clear():
    for thing in list(bpy.data.objects):
        bpy.data.objects.remove(thing)
    scene.render.fps = 30
if not paths:
    clear()
    bpy.ops.object.armature_add(location=(1, 2, 0), rotation=(0.3, 0, 1))
    rig = bpy.context.object
    rig.scale = (0.5, 0.5, 0.5)
    bpy.ops.object.mode_set(mode="EDIT")
    for n in range(3):
        above, bone = rig.data.edit_bones[-1], rig.data.edit_bones.new(f"b{n}")
        bone.parent, bone.head, bone.tail, bone.roll = above, above.tail, (n, 1, n + 2), n
    bpy.ops.object.mode_set(mode="OBJECT")
    bpy.ops.mesh.primitive_cube_add()
    skin = bpy.context.object
    skin.parent = skin.modifiers.new("skin", "ARMATURE").object = rig
    for bone in rig.data.bones:
        skin.vertex_groups.new(name=bone.name).add(list(range(8)), 0.25, "ADD")
    random.seed(0)
    for frame in (1, 9, 20):
        for bone in rig.pose.bones:
            bone.rotation_quaternion = [1, *(random.random() - 0.5 for _ in range(3))]
            bone.scale = [1 + random.random() / 4 * (frame > 1)] * 3
            for name in ("rotation_quaternion", "scale"):
                bone.keyframe_insert(name, frame=frame)
    paths = [folder + name for name in ("/a.glb", "/y.fbx", "/z.fbx")]
    bpy.ops.export_scene.gltf(filepath=paths[0])
    bpy.ops.export_scene.fbx(filepath=paths[1])
    other = {"axis_up": "Z", "axis_forward": "Y", "apply_scale_options": "FBX_SCALE_ALL"}
    bpy.ops.export_scene.fbx(filepath=paths[2], **other)
found = {}
for path in paths:
    if not path.startswith(folder):  # its own exports are held against the scene that it made
        clear()
        getattr(bpy.ops.import_scene, "fbx" if path.endswith("fbx") else "gltf")(filepath=path)
    (rig,) = (thing for thing in bpy.data.objects if thing.type == "ARMATURE")
    first, last = rig.animation_data.action.frame_range
    found[path] = poses = []
    for frame in numpy.arange(first, last + 0.01, scene.render.fps / scene.render.fps_base / 30):
        scene.frame_set(int(frame), subframe=frame % 1)
        poses.append({})
        for bone in rig.pose.bones:
            place, turn, _ = (rig.matrix_world @ bone.matrix).decompose()
            poses[-1][bone.name] = [*place, *turn[1:], turn.w]
json.dump(found, open(folder + "/found.json", "w"))
"""


def check_against_blender(folder, *paths):
    pytest.importorskip("ufbx")
    if not shutil.which("blender"):
        pytest.skip("Blender is not installed")
    script = ("--python-exit-code", "1", "--python-expr", IN_BLENDER, "--", folder, *paths)
    subprocess.run(["blender", "--background", "--factory-startup", *script], check=True)
    for path, poses in json.loads((folder / "found.json").read_text()).items():
        motion = read(folder / path)[0]
        names = [name for name in motion.rig.names if name in poses[0]]
        assert len(names) >= len(poses[0]) - 1 and len(poses) == len(motion.positions)
        z_up = Rotation.from_euler("x", 90 * (motion.up == "+y"), degrees=True)
        metres, size = {"m": 1, "cm": 0.01, "mm": 0.001}[motion.units], np.ptp(motion.rig.rest)
        for name in names:
            theirs, joint = np.array([pose[name] for pose in poses]), motion.rig.names.index(name)
            places = z_up.apply(motion.positions[:, joint]) * metres
            assert_allclose(places, theirs[:, :3], atol=size * metres / 1000)
            # Each program lays a bone's own axes as it likes, but never differently over time.
            ours = z_up * Rotation.from_quat(motion.rotations[:, joint])
            between = ours.inv() * Rotation.from_quat(theirs[:, 3:])
            assert np.degrees((between * between[0].inv()).magnitude()).max() < 0.5


def test_what_blender_exports_moves_as_its_scene_did(tmp_path):
    check_against_blender(tmp_path)
    # The nodes of an FBX file are left in the first frame's pose, and only its skin has the rest.
    gltf, fbx = (read(tmp_path / name)[0] for name in ("a.glb", "y.fbx"))
    joints = [fbx.rig.names.index(name) for name in gltf.rig.names]
    assert_allclose(fbx.rig.rest[joints] / 100, gltf.rig.rest, atol=1e-4)


def test_blender_reads_real_files_alike(tmp_path, shared):
    names = ("tracks/fbx/cmu_91_48.fbx", "rigs/animated.glb", "bodies/fox.glb", "bodies/snake.glb")
    check_against_blender(tmp_path, *(shared / "data" / name for name in names))


def test_a_take_that_is_named_after_its_file(shared):
    pytest.importorskip("ufbx")
    path = shared / "data/tracks/fbx/cmu_91_48.fbx"
    (track,) = read_tracks(path, path.stem, SourceSettings(), Tally())
    assert track.video_id == "cmu_91_48"


@pytest.mark.parametrize("name", ["tracks/fbx/cmu_91_50.fbx", "rigs/animated.glb"])
def test_a_persons_rig_needs_no_flags(shared, name):
    pytest.importorskip("ufbx")
    path = shared / "data" / name
    (track,) = read_tracks(path, "a", SourceSettings(), Tally(), SMPL22, rotations=True)
    assert track.times is None
    assert np.isfinite(track.positions).all() and np.isfinite(track.channels["rotations"]).all()
