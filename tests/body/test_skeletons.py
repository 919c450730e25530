from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import BODIES, H36M17
from posetok.body.mapping import map_joints
from posetok.body.names import SKELETONS, Skeleton, plain_name
from posetok.errors import DataError
from track_files import MOTION, as_coco, npy, read_one

JOINTS = H36M17.joints
LIMBS = [
    f"{s}_{part}" for part in ("hip", "knee", "ankle", "shoulder", "elbow", "wrist") for s in "lr"
]
# Where each tool's documentation puts the joints above.
PUBLISHED = {
    "h36m17": [4, 1, 5, 2, 6, 3, 11, 14, 12, 15, 13, 16],
    "coco133": [11, 12, 13, 14, 15, 16, 5, 6, 7, 8, 9, 10],
    "coco17": [11, 12, 13, 14, 15, 16, 5, 6, 7, 8, 9, 10],
    "smpl22": [1, 2, 4, 5, 7, 8, 16, 17, 18, 19, 20, 21],
    "smpl24": [1, 2, 4, 5, 7, 8, 16, 17, 18, 19, 20, 21],
    "mediapipe33": [23, 24, 25, 26, 27, 28, 11, 12, 13, 14, 15, 16],
    "smplh52": [1, 2, 4, 5, 7, 8, 16, 17, 18, 19, 20, 21],
    "smplx55": [1, 2, 4, 5, 7, 8, 16, 17, 18, 19, 20, 21],
    "mediapipe543": [23, 24, 25, 26, 27, 28, 11, 12, 13, 14, 15, 16],
    "kinect25": [12, 16, 13, 17, 14, 18, 4, 8, 5, 9, 6, 10],
}


def rules(names, own=None):
    return dict(zip(JOINTS, map_joints(names, own).weights, strict=True))


@pytest.mark.parametrize("skeleton", SKELETONS)
def test_left_stays_left(skeleton):
    weights = rules(SKELETONS[skeleton])
    assert [weights[joint] for joint in LIMBS] == [{index: 1} for index in PUBLISHED[skeleton]]
    assert_allclose([sum(rule.values()) for rule in weights.values()], 1)
    assert skeleton.endswith(str(len(SKELETONS[skeleton])))


def test_a_body_and_the_skeleton_of_its_name_have_one_order():
    assert all(SKELETONS[name] == body.joints for name, body in BODIES.items())
    assert get_args(Skeleton) == tuple(SKELETONS)


def test_a_shoulder_lies_under_its_own_marker():
    weights = rules(["LASI", "RASI", "SACR", "LSHO", "RSHO", "LELB", "RELB"])
    assert [weights[f"{side}_shoulder"][3] for side in "lr"] == pytest.approx([0.96, -0.04])
    assert_allclose([sum(rule.values()) for rule in weights.values() if rule], 1)


def test_the_trunk_and_head_of_each_kind_of_source():
    smpl = rules(SKELETONS["smpl22"])
    trunk = ("pelvis", "spine", "thorax", "nose", "head_top")
    assert [smpl[j] for j in trunk] == [{0: 1}, {6: 1}, {12: 1}, {15: 1}, {15: 1.8, 12: -0.8}]
    coco = rules(SKELETONS["coco17"])
    assert coco["spine"] == dict.fromkeys([5, 6, 11, 12], 0.25)
    assert coco["head_top"] == {3: 0.8, 4: 0.8, 5: -0.3, 6: -0.3}
    pose2sim = rules([*LIMBS, "Neck", "Head", "Nose"])
    assert [pose2sim[j] for j in trunk[2:]] == [{12: 1}, {14: 1}, {13: 1}]
    opencap = rules([*LIMBS, "Neck", "midHip"])
    assert opencap["nose"] == {12: 1.3, 13: -0.3}
    assert opencap["head_top"] == pytest.approx({12: 1.54, 13: -0.54})
    mmpose = [name.replace("ankle", "foot") for name in JOINTS]
    mmpose[0], mmpose[9], mmpose[10] = "root", "neck_base", "head"
    assert rules(mmpose) == rules(JOINTS)


def test_spellings_of_a_name():
    spellings = ("LHip", "left_hip", "Hip_L", "LEFT HIP", "hip.left", "HipLeft")
    assert set(map(plain_name, spellings)) == {"lhip"}


def test_a_mask_reaches_its_joint_and_what_is_derived_from_it(tmp_path):
    points = np.concatenate([as_coco(), np.ones((40, 17, 1), np.float32)], axis=2)
    points[0, 9, 0] = points[1, 12, 0] = points[2, 1, 0] = np.nan  # l_wrist, r_hip, l_eye
    points[3, 5, 3] = 0.25  # l_shoulder
    track = read_one(npy(tmp_path, points), skeleton="coco17")
    names = np.array(JOINTS)
    missing = [names[row].tolist() for row in np.isnan(track.positions).any(axis=2)[:3]]
    assert missing == [["l_wrist"], ["pelvis", "r_hip", "spine"], []]
    assert set(names[track.confidence[3] == 0.25]) == {"l_shoulder", "thorax", "spine", "head_top"}


def test_a_mapping_in_the_config(tmp_path):
    path = npy(tmp_path, np.concatenate([MOTION[:, ::-1], MOTION[:, :2]], axis=1))
    mapping = {joint: 16 - JOINTS.index(joint) for joint in LIMBS}
    mapping |= {"thorax": [8, 8], "nose": {"7": 1.5, "8": -0.5}}
    joints = read_one(path, joints=mapping).positions
    assert_array_equal(joints[:, 1:7], MOTION[:, 1:7])
    assert_allclose(joints[:, 0], MOTION[:, [1, 4]].mean(axis=1), atol=1e-6)
    assert_allclose(joints[:, 9], 1.5 * MOTION[:, 9] - 0.5 * MOTION[:, 8], atol=1e-6)
    assert rules(SKELETONS["smpl22"], {"spine": "spine1"})["spine"] == {3: 1}
    with pytest.raises(DataError, match="uses '19'"):
        read_one(path, joints={**mapping, "nose": 19})
    with pytest.raises(DataError, match="found no r_hip"):
        read_one(path, joints={"pelvis": 0})
