import numpy as np
import pytest
from numpy.testing import assert_array_equal

from posetok.body.body import H36M17, SMPL22, SMPLH52
from posetok.body.mapping import map_joints
from posetok.body.names import SKELETONS, skeleton_names
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.read import array_track
from posetok.readers.settings import SourceSettings
from track_files import MOTION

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


def test_a_collar_is_not_the_shoulder():
    own = {f"{side[0].lower()}_elbow": f"{side}ForeArm" for side in ("Left", "Right")}
    renamed = {"l_shoulder": "LeftArm", "r_shoulder": "RightArm", **own}
    names = [renamed.get(joint, joint) for joint in H36M17.joints] + both_sides("{side}Shoulder")
    assert map_joints(names, own).origins()["l_shoulder"] == "LeftArm"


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


def absent(joint_map):
    return [joint_map.body.joints[joint] for joint in joint_map.absent]


def test_joints_that_a_file_never_has_are_nan():
    assert absent(map_joints(H36M17.joints, body=SMPL22)) == ["l_foot", "r_foot"]
    upper = map_joints(["nose", *both_sides("{side}_shoulder {side}_elbow {side}_wrist")])
    assert absent(upper) == list(H36M17.joints[:8])
    joints = upper.positions(np.ones((2, 7, 3)))
    assert np.isnan(joints[:, :8]).all() and np.allclose(joints[:, 8:], 1)


@pytest.mark.parametrize(
    "hand",
    [
        [f"{{s}}_hand_{n}" for n in range(21)],
        [f"{{side}}_hand_{n:04}" for n in range(21)],
        ["{side}_hand_wrist"]
        + [f"{{side}}_hand_thumb_{part}" for part in ("cmc", "mcp", "ip", "tip")]
        + [
            f"{{side}}_hand_{finger}_{part}"
            for finger in ("index_finger", "middle_finger", "ring_finger", "pinky")
            for part in ("mcp", "pip", "dip", "tip")
        ],
    ],
)
def test_hand_landmarks_are_fingers_on_the_bodys_wrist(hand):
    names = both_sides("{side}_shoulder {side}_elbow {side}_wrist") + both_sides(" ".join(hand))
    joint_map = map_joints(names, body=SMPLH52)
    assert not joint_map.lacks
    points = np.random.default_rng(0).normal(size=(1, len(names), 3))
    joints = dict(zip(SMPLH52.joints, joint_map.positions(points)[0], strict=True))
    wrist, right = points[0, 5], points[0, 27:]
    for joint, landmark in {"r_thumb1": 1, "r_index1": 5, "r_ring2": 14, "r_pinky3": 19}.items():
        assert np.allclose(joints[joint], wrist + right[landmark] - right[0])


@pytest.mark.parametrize("count", [75, 543, 553])
def test_holistics_hands_come_last(count):
    origins = map_joints(skeleton_names("mediapipe33", count), body=SMPLH52).weights
    assert origins[SMPLH52.joints.index("l_index1")] == {count - 37: 1, 15: 1, count - 42: -1}


def test_names_that_are_not_understood_are_refused():
    with pytest.raises(DataError, match=r"found no r_hip, l_hip among"):
        map_joints([joint.replace("hip", "coxa") for joint in H36M17.joints])
    with pytest.raises(DataError, match=r"found no .*l_wrist"):
        map_joints(["nose", "l_shoulder", "r_shoulder"])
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
