import os
import re
import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from mocap_files import RIGS, bvh_text
from posetok.body.body import H36M17, SMPL22
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers import limits
from posetok.readers.read import read_rigs, read_tracks
from posetok.readers.registry import open_clips
from posetok.readers.settings import SourceSettings
from posetok.readers.suggest import explain
from twins.bvh import bvh_kinematics, bvh_positions

PLAIN, _ = bvh_text()
HEAD, FRAMES = PLAIN.split("Frame Time: 0.033333\n")
HEAD += "Frame Time: 0.033333\n"


@pytest.fixture
def read(tmp_path):
    def read(text, body=H36M17, tally=None, **declared):
        (tmp_path / "a.bvh").write_bytes(text.encode())
        settings = SourceSettings(**declared)
        tracks = list(read_tracks(tmp_path / "a.bvh", "a", settings, tally or Tally(), body))
        return tracks[0] if len(tracks) == 1 else tracks

    return read


def assert_joints(track, text, ours):
    expected = bvh_positions(text)
    for joint, name in ours.items():
        assert_allclose(track.positions[:, H36M17.joints.index(joint)], expected[name], atol=1e-3)


@pytest.mark.parametrize("rig", RIGS)
@pytest.mark.parametrize("prefix", ["", "mixamorig7:", "take 2 foot_L_"])
def test_each_family_of_rigs(read, rig, prefix):
    text, ours = bvh_text(rig, prefix=prefix)
    tally = Tally()
    track = read(text, tally=tally)
    assert_joints(track, text, ours)
    assert (track.units, track.up, track.fps, tally.warnings) == ("cm", "+y", 30, [])


@pytest.mark.parametrize("order", ["".join(order) for order in permutations("XYZ")])
def test_any_rotation_order_and_position_channels(read, order):
    text, ours = bvh_text(order=order, translated=order < "Y")
    assert_joints(read(text), text, ours)


def test_position_channels_that_hold_only_the_change(read):
    head, frames = bvh_text(translated=True)[0].split("0.033333\n", 1)
    values = np.loadtxt(frames.splitlines()).reshape(12, -1, 6)
    values[:, 1:, :3] = 0
    rows = "".join(" ".join(map(str, row.ravel())) + "\n" for row in values)
    assert_allclose(read(f"{head}0.033333\n{rows}").positions, read(PLAIN).positions, atol=1e-3)


@pytest.mark.parametrize(
    "retyped",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", " \n\n").replace("\n{", " {").rstrip(),
        HEAD + FRAMES.replace(" ", "\t"),
        HEAD + FRAMES.replace(" ", "   ").replace("   -", "  -"),
        HEAD + FRAMES.replace(" ", " +").replace("+-", "-"),
        PLAIN.replace(".", ","),
        PLAIN.replace("End Site", "End site").replace("Frames:", "FRAMES :"),
        PLAIN.replace("Frames: 12", "Frames: 13"),
        PLAIN.replace("Frames: 12", "Frames: 11"),
        PLAIN.replace(
            "ROOT Hips", "ROOT Reference\n{\nOFFSET 0 0 0\nCHANNELS 0\nJOINT Hips"
        ).replace("MOTION", "}\nMOTION"),
    ],
    ids=range(11),
)
def test_as_other_writers_save_it(read, retyped):
    tally = Tally()
    assert_array_equal(read(retyped, tally=tally).positions, read(PLAIN).positions)
    assert not tally.warnings


def test_blocks_join_up(read, monkeypatch):
    text, ours = bvh_text(frames=70)
    monkeypatch.setattr(limits, "BLOCK_VALUES", 500)
    assert_joints(read(text), text, ours)


@pytest.mark.parametrize(
    ("seconds", "fps"),
    [
        *((".0083333", 120), ("0.00833", 120), ("0.017", 60), ("0.008", 125), ("0.08", 12.5)),
        *(("0.0333667", 30 / 1.001), ("0.004184", 239), ("4.1667e-2", 24)),
    ],
)
def test_the_rate_behind_a_rounded_frame_time(read, seconds, fps):
    assert read(PLAIN.replace("0.033333\n", f"{seconds}\n", 1)).fps == fps


@pytest.mark.parametrize(("size", "units"), [(0.01, "m"), (10, "mm"), (0.18, "relative")])
def test_scale_comes_from_the_skeleton(read, tmp_path, size, units):
    assert read(bvh_text(size=size)[0]).units == units
    assert "BVH states no unit" in explain(tmp_path / "a.bvh", SourceSettings())[0]


def test_a_rig_that_rests_and_moves_along_z(read):
    turned = re.sub(r"OFFSET (\S+) (\S+) (\S+)", r"OFFSET \3 \1 \2", PLAIN)
    assert (read(turned).up, read(turned, up="+y").up) == ("+z", "+y")


def test_a_rest_pose_in_front_is_left_out_and_keeps_the_times(read):
    rest = " ".join("0" * len(FRAMES.split("\n")[0].split()))
    positions = read(f"{HEAD}{rest}\n{FRAMES}").positions
    assert np.isnan(positions[0]).all()
    assert_array_equal(positions[1:], read(PLAIN).positions)


def test_an_end_site_of_no_length_turns_with_the_head(read):
    assert_array_equal(read(bvh_text(tip=0)[0]).positions, read(bvh_text(tip=10)[0]).positions)


def test_two_people_and_a_prop(read):
    person, motion = HEAD.removeprefix("HIERARCHY\n").split("MOTION")
    prop = "ROOT Ball\n{\nOFFSET 0 0 0\nCHANNELS 1 Yposition\n}\n"
    rows = "".join(f"{row} 5 {row}\n" for row in FRAMES.splitlines())
    tracks = read(f"HIERARCHY\n{person}{prop}{person}MOTION{motion}{rows}")
    assert [track.video_id for track in tracks] == ["a_0", "a_1"]
    assert_array_equal(tracks[1].positions, read(PLAIN).positions)


def test_own_rules_reach_any_joint(read):
    track = read(PLAIN, joints={"l_wrist": "LeftHandThumb1"})
    assert_joints(track, PLAIN, {"l_wrist": "LeftHandThumb1", "r_wrist": "RightHand"})


@pytest.mark.parametrize("rig", ["smpl", "mixamo", "xsens", "cmu", "bandai"])
def test_smpl22_has_bones_of_some_length(read, rig):
    text, _ = bvh_text(rig)
    pose = read(text, SMPL22).positions[0]
    assert np.linalg.norm(pose - pose[list(SMPL22.parents)], axis=1)[1:].min() > 2
    if rig == "smpl":
        expected = {name.lower(): path[0] for name, path in bvh_positions(text).items()}
        assert_allclose(pose, [expected[joint] for joint in SMPL22.joints], atol=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "begins with HIERARCHY"),
        (PLAIN[:500].rpartition("\n")[0], "ends before MOTION"),
        (PLAIN[:-4], "ends inside a number"),
        (PLAIN[:-200], r"cut short \(line \d+"),
        (PLAIN.replace("Frames: 12", "Frames: 20"), "states 20 frames, but it holds 12"),
        (PLAIN.replace("Frames: 12", "Frames: 99999999999"), "the limit"),
        (PLAIN.replace("0.033333\n", "0\n", 1), "Give --fps"),
        (HEAD + FRAMES.replace("95.000000", "9x", 1), "'9x' is not a plain number"),
        (PLAIN.replace("Zrotation", "Wrotation"), "CHANNELS"),
        (PLAIN.replace("Foot", "Paw"), "found no .*ankle"),
        (PLAIN.replace("MOTION", "ROOT a { OFFSET 0 0 0 }\n" * 3000 + "MOTION"), "the limit"),
    ],
    ids=range(11),
)
def test_bad_files_name_the_cause(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


@pytest.mark.filterwarnings("error")
def test_fuzzed_files_are_read_or_refused(read):
    rng, outcomes = np.random.default_rng(0), set()
    words = re.split(r"(\s)", bvh_text("cmu", frames=3)[0])
    noise = ["", "{", "}", "\n", "nan", "1e38", "-1e999", "0", "ROOT", "JOINT x", "End Site", "\0"]
    for _ in range(120):
        changed = list(words)
        for at in rng.integers(len(words), size=rng.integers(1, 3)):
            changed[at] = rng.choice([*noise, words[rng.integers(len(words))]])
        try:
            outcomes.add(read("".join(changed)).positions.shape[1:])
        except DataError:
            outcomes.add("refused")
    assert outcomes == {(17, 3), "refused"}


@pytest.mark.filterwarnings("ignore:Rest pose suggests")
def test_real_files_agree_with_other_readers(shared):
    pybvh = pytest.importorskip("pybvh")
    for path in sorted(shared.glob("data/tracks/bvh/*.bvh")):
        clip = next(open_clips(path, SourceSettings()))
        ours = dict(
            zip(
                clip.rig.names,
                np.concatenate(list(clip.read()))[..., :3].swapaxes(0, 1),
                strict=True,
            )
        )
        others = [bvh_positions(path.read_text())]
        if path.read_text().count("CHANNELS 6") == 1:  # pybvh lets only the root move
            other = pybvh.read_bvh_file(path)
            others.append(
                dict(zip(other.joint_names, other.joint_positions().swapaxes(0, 1), strict=True))
            )
        mm = {"m": 1000, "cm": 10, "relative": 57}[clip.units]  # CMU's unit is 56.4 mm
        for other in others:
            for name in (name for name in ours if not name.endswith("_end")):
                assert_allclose(ours[name][1:], other[name][1:], rtol=0, atol=0.01 / mm)


@pytest.mark.parametrize("order", ["ZXY", "XYZ", "YZX"])
def test_the_whole_rig_with_its_rotations(tmp_path, order):
    text = bvh_text(order=order)[0].replace("Foot", "Paw")
    (tmp_path / "a.bvh").write_text(text)
    ((rig, positions, rotations, fps, _, up),) = read_rigs(tmp_path / "a.bvh", SourceSettings())
    assert (fps, up, len(rig.ends)) == (30, "+y", 5)
    for name, (place, turn) in bvh_kinematics(text).items():
        joint = rig.names.index(name)
        assert_allclose(positions[:, joint], place, atol=1e-3)
        assert (Rotation.from_quat(rotations[:, joint]) * turn.inv()).magnitude().max() < 1e-5


@pytest.mark.parametrize("word", ["1.#QNAN", "-1.#IND00", "1.#INF00", "nan"])
def test_numbers_that_are_none_cost_only_their_joints(read, word):
    rows = [row.split() for row in FRAMES.splitlines()]
    rows[5][9] = word  # a rotation of the left knee
    missing = np.isnan(read(HEAD + "".join(" ".join(row) + "\n" for row in rows)).positions)
    assert np.argwhere(missing.any(axis=2)).tolist() == [[5, H36M17.joints.index("l_ankle")]]


def test_map_coordinates(read):
    track = read(HEAD + re.sub(r"(?m)^0\.0+ ", "500000000.25 ", FRAMES))
    shift = np.array(track.facts["origin"]) - (500000000.25, 0, 0)
    assert_allclose(track.positions + shift, read(PLAIN).positions, atol=1e-3)


def test_a_root_in_the_torso_is_not_the_pelvis(read):
    head = HEAD.replace("ROOT Hips", "ROOT Torso")
    track = read(re.sub(r"OFFSET (-?10\.0) -5\.0", r"OFFSET \1 -25.0", head) + FRAMES)
    hips = track.positions[:, [H36M17.joints.index(f"{side}_hip") for side in "lr"]]
    assert_allclose(track.positions[:, 0], hips.mean(axis=1), atol=1e-3)


def test_another_tools_preset_leaves_it_alone(read):
    track = read(PLAIN, preset="mhformer", skeleton="h36m17", units="m", up="-y", travel=False)
    assert (track.units, track.up, track.travels) == ("cm", "+y", True)


def test_the_same_bits_without_vector_instructions(tmp_path):
    (tmp_path / "a.bvh").write_text(bvh_text(frames=300)[0])
    code = (
        "import hashlib, posetok\n"
        "(track,) = posetok.read('a.bvh', method='motion', body='smpl22', rotations=True)\n"
        "for each in (track.positions, track.channels['rotations']):\n"
        "    print(hashlib.md5(each.tobytes()).hexdigest())"
    )
    features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | env)
        for env in ({}, {"NPY_DISABLE_CPU_FEATURES": features})
    }
    assert len(outputs) == 1
