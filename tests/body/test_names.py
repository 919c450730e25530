import numpy as np
import pytest
from numpy.testing import assert_array_equal

from posetok.body.body import H36M17, SMPL22
from posetok.body.mapping import map_joints
from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.read import array_track
from posetok.readers.settings import SourceSettings
from track_files import MOTION, text, trc_text

LIMBS = ("hip", "knee", "ankle", "shoulder", "elbow", "wrist")
MIXAMO = "{side}UpLeg {side}Leg {side}Foot {side}Arm {side}ForeArm {side}Hand {side}Shoulder"


def both_sides(pattern):
    return [n for s in ("Left", "Right") for n in pattern.format(side=s, s=s[0]).split()]


@pytest.mark.parametrize(
    "pattern",
    [
        MIXAMO,
        MIXAMO.replace("{side}", "mixamorig7:{side}"),
        "Ann:{s}Thigh Ann:{s}Shin Ann:{s}Foot Ann:{s}UArm Ann:{s}FArm Ann:{s}Hand Ann:{s}Shoulder",
        *(" ".join(each.format(limb) for limb in LIMBS) for each in ("{}{{side}}", "{{side}}{}")),
        *(
            " ".join(each.format(limb) for limb in LIMBS)
            for each in ("{}{{s}}", "{{s}}{}Positions")
        ),
        " ".join(f"body_{{side}}_{limb}" for limb in LIMBS) + " {side}_hand_wrist",
    ],
)
@pytest.mark.parametrize("case", [str, str.lower])
def test_limbs_under_other_names(pattern, case):
    names = both_sides(pattern)
    origins = map_joints(list(map(case, names))).origins()
    half = len(names) // 2
    for side, expected in (("l", names[:6]), ("r", names[half : half + 6])):
        assert [origins[f"{side}_{limb}"] for limb in LIMBS] == list(map(case, expected))


def test_a_collar_is_not_the_shoulder_and_such_files_are_redone(tmp_path):
    own = {f"{side[0].lower()}_elbow": f"{side}ForeArm" for side in ("Left", "Right")}
    renamed = {"l_shoulder": "LeftArm", "r_shoulder": "RightArm", **own}
    names = [renamed.get(joint, joint) for joint in H36M17.joints] + both_sides("{side}Shoulder")
    assert map_joints(names, own).origins()["l_shoulder"] == "LeftArm"
    rig = text(tmp_path / "a.trc", trc_text(MOTION[:, [*range(17), 8, 8]], names))
    assert reads_differently(rig, "a", SourceSettings(up="+y", joints=own), 1)
    plain = text(tmp_path / "b.trc", trc_text())
    assert not reads_differently(plain, "b", SourceSettings(up="+y"), 1)


def test_two_bodies_in_one_row_are_refused():
    names = [f"{who}:{name}" for who in "AB" for name in both_sides(MIXAMO)]
    with pytest.raises(DataError, match="each of 'A:', 'B:'"):
        map_joints(names)


@pytest.mark.parametrize("skeleton", ["smpl22", "smpl24", "smplh52", "smplx55"])
def test_smpl22_is_the_first_joints_of_its_kin(skeleton):
    assert map_joints(SKELETONS[skeleton], body=SMPL22).weights == tuple({n: 1} for n in range(22))


def test_smpl22_from_a_rigs_names():
    names = ["Hips", "Spine", "Spine1", "Spine2", "Neck", "Head"]
    origins = map_joints(names + both_sides(MIXAMO + " {side}ToeBase"), body=SMPL22).origins()
    asked = ("spine1", "spine3", "l_collar", "l_ankle", "r_foot")
    assert [origins[j] for j in asked] == [
        "Spine",
        "Spine2",
        "LeftShoulder",
        "LeftFoot",
        "RightToeBase",
    ]


def test_a_source_without_the_joints_is_refused_by_their_names():
    with pytest.raises(DataError, match=r"found no spine1, spine2, spine3, l_foot, .*r_collar"):
        map_joints(H36M17.joints, body=SMPL22)
    with pytest.raises(DataError, match="neck, which h36m17 does not have"):
        map_joints(H36M17.joints, {"neck": 8})


def test_mediapipes_world_landmarks_are_read_and_its_others_refused():
    world = np.full((40, 543, 3), np.nan, np.float32)
    for joint, path in zip(H36M17.joints, MOTION.swapaxes(0, 1), strict=True):
        if joint in SKELETONS["mediapipe33"]:
            world[:, SKELETONS["mediapipe33"].index(joint)] = path
    world[:, 7:9] = MOTION[:, [10]]
    world = (world - world[:, 23:25].mean(axis=1, keepdims=True)) * (1, -1, -1)

    def read(points, skeleton):
        settings = SourceSettings(skeleton=skeleton, units="m", up="-y", fps=30)
        return array_track(points, "a", settings, Tally()).positions

    for skeleton in ("mediapipe33", "mediapipe543"):
        assert_array_equal(read(world, skeleton), read(world[:, :33], "mediapipe33"))
        with pytest.raises(DataError, match=r"image-normalised.*world landmarks"):
            read(world * (0.3, 0.4, 0.3) + (0.5, 0.55, 0), skeleton)
