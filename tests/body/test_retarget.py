"""One motion on rigs that differ in rest pose, in their joints and in where they put them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import posetok
from posetok.body.body import BODIES, H36M17, SMPL22, SMPLH52, Body, Rig
from posetok.body.kinematics import estimate_rotations, joint_places, to_world
from posetok.body.mapping import map_joints
from posetok.body.names import SKELETONS
from posetok.body.retarget import calibrated, retargeted, unretargeted
from posetok.body.rotations import (
    UNTURNED,
    aligning,
    angle_between,
    from_rotvec,
    inverse,
    multiply,
    norm,
    normalized,
    rotate,
)
from posetok.errors import DataError

FRAMES = 24
BODY = pytest.mark.parametrize("body", BODIES.values(), ids=repr)
# Each joint's name, its offset in a T-pose, and the rotation vector by which it moves at most.
TRUNK = [
    ("Hips", (0, 95, 0), (0.2, 2, 0.1)),
    ("Spine", (0, 10, 0), (0.1, 0, 0)),
    ("Spine1", (0, 12, 0), (0.1, 0.1, 0)),
    ("Spine2", (0, 12, 0), (0.1, 0, 0.1)),
    ("Neck", (0, 18, 0), (0.2, 0.1, 0)),
    ("Head", (0, 10, 0), (0.3, 0.3, 0)),
    ("HeadTop_End", (0, 18, 0), (0, 0, 0)),
]
ARM = [
    ("Shoulder", (4, 12, 0), (0, 0, -0.1)),
    ("Arm", (13, 0, 0), (0.3, -0.3, -1)),
    ("ForeArm", (29, 0, 0), (0, -1.3, 0)),
    ("Hand", (26, 0, 0), (0.4, 0, 0.2)),
]
LEG = [
    ("UpLeg", (9, 0, 0), (-0.7, 0, 0)),
    ("Leg", (0, -44, 0), (1.1, 0, 0)),
    ("Foot", (0, -42, 0), (-0.2, 0, 0)),
    ("ToeBase", (0, -6, 14), (0, 0, 0)),
]
KNUCKLES = {
    "Thumb": (3, -1, 3),
    "Index": (9, 0, 2),
    "Middle": (10, 0, 0),
    "Ring": (9, 0, -2),
    "Pinky": (8, 0, -4),
}


def person(without=(), moved=None):
    """A rig in a T-pose and its world rotations. It starts at rest."""
    chains = [(None, "", TRUNK)]
    for side in ("Left", "Right"):
        chains += [("Spine2", side, ARM), ("Hips", side, LEG)]
        for finger, knuckle in KNUCKLES.items():
            step = (2, 0, 2) if finger == "Thumb" else (3, 0, 0)
            joints = [
                (f"Hand{finger}{n}", step if n > 1 else knuckle, (0, 0, -0.3)) for n in (1, 2, 3)
            ]
            chains.append((f"{side}Hand", side, joints))
    names, parents, offsets, swings = [], [], [], []
    for start, side, chain in chains:
        flip = np.array([-1 if side == "Right" else 1, 1, 1])
        for step, (name, offset, swing) in enumerate(chain):
            parents.append(len(names) - 1 if step else names.index(start) if start else -1)
            names.append(side + name)
            offsets.append(flip * (moved or {}).get(name, offset))
            swings.append(flip * flip[0] * swing * (name not in without))
    local = from_rotvec(np.linspace(0, 1, FRAMES)[:, None, None] * swings)
    rig, world = Rig.from_offsets(names, parents, offsets), to_world(parents, local)
    kept = [
        j
        for j, n in enumerate(names)
        if n.removeprefix("Left").removeprefix("Right") not in without
    ]
    above = [([kept.index(a) for a in rig.line(j)[:-1] if a in kept] or [-1])[-1] for j in kept]
    return Rig([names[j] for j in kept], above, rig.rest[kept]), world[:, kept]


def reposed(rig, world, turns):
    """The same motion on a rig whose zero pose is this one, turned by (K, 4)."""
    rest = joint_places(rig.parents, rig.offsets, turns, rig.rest[0])
    return Rig(rig.names, rig.parents, rest), multiply(world, inverse(turns))


def arms_down(rig, world):
    local = np.tile(UNTURNED, (len(rig.names), 1))
    local[rig.names.index("LeftArm")], local[rig.names.index("RightArm")] = from_rotvec(
        [(0, 0, -0.8), (0, 0, 0.8)]
    )
    return reposed(rig, world, to_world(rig.parents, local))


def lying_along_z(rig, world):
    return reposed(
        rig,
        world,
        np.tile(Rotation.from_euler("xz", [90, 180], True).as_quat(), (len(rig.names), 1)),
    )


def bones_along_x(rig, world):
    """As character tools export them: each joint has axes of its own."""
    turns = []
    for joint in range(len(rig.names)):
        bone = rig.offsets[
            max(rig.children(joint) or [joint], key=lambda c: abs(rig.offsets[c]).max())
        ]
        across = np.eye(3)[1 if abs(bone[0]) == abs(bone).max() else 0]
        turns.append(
            aligning(bone, across, (1, 0, 0), [(0, 1, 0), (0, 0, -1), (0, 0, 1)][joint % 3])
        )
    return reposed(rig, world, np.array(turns))


def mapped(body, rig, world):
    points = joint_places(rig.parents, rig.offsets, world, rig.rest[0])
    joint_map = calibrated(map_joints(rig.names, body=body, rig=rig), points, world)
    return joint_map, joint_map.positions(points, world), joint_map.rotations(points, world)


def on_body(body, rig, world):
    joint_map, poses, rotations = mapped(body, rig, world)
    poses, rotations = retargeted(body, joint_map.rest, poses, rotations)
    return directions(body, poses), rotations


def directions(body, poses):
    return normalized(poses - poses[:, body.parents])[:, 1:]


@BODY
@pytest.mark.parametrize("change", [arms_down, lying_along_z, bones_along_x])
def test_the_zero_pose_of_a_rig_does_not_matter(body, change):
    bones, rotations = on_body(body, *person())
    other_bones, other_rotations = on_body(body, *change(*person()))
    assert np.degrees(norm(bones - other_bones)).max() < 12
    turned = [joint for joint, name in enumerate(body.joints[:22]) if "foot" not in name]
    assert np.degrees(angle_between(rotations, other_rotations))[:, turned].max() < 12


@BODY
@pytest.mark.parametrize(
    "variant",
    [
        {"moved": {"UpLeg": (7, -9, 0), "Head": (0, 7, 5), "Shoulder": (8, 10, -3)}},
        {"without": ("Spine1",)},
        {"without": ("Spine", "Spine1", "Shoulder", "ToeBase", "HeadTop_End")},
    ],
    ids=["smpl_like", "short_spine", "bare"],
)
def test_rigs_that_put_their_joints_elsewhere_stand_alike(body, variant):
    joint_map, poses, rotations = mapped(body, *person(**variant))
    assert not joint_map.absent
    for given in (None, rotations):
        moved, turned = retargeted(body, joint_map.rest, poses, given)
        assert (
            np.degrees(norm(directions(body, moved)[0] - body.rest_directions[1:]))[:21].max() < 8
        )
        back, turned_back = unretargeted(body, joint_map.rest, moved, turned)
        assert_allclose(back, poses, atol=0.05)
    assert_allclose(turned_back, rotations, atol=1e-9)
    carried = rotate(turned[:, body.parents], body.rest_directions)[:, 1:]
    assert_allclose(
        directions(body, moved)[:, body.rides[1:]], carried[:, body.rides[1:]], atol=1e-3
    )


def test_an_edited_copy_of_a_built_in_body_takes_the_same_sources():
    copy = Body.from_table(SMPL22.table() | {"name": "coarse", "size": 2})
    assert_allclose(on_body(copy, *person())[0], on_body(SMPL22, *person())[0])


def test_the_legs_stay_where_they_are():
    joint_map, poses, _ = mapped(H36M17, *person(moved={"UpLeg": (7, -9, 0)}))
    moved, _ = retargeted(H36M17, joint_map.rest, poses)
    assert_allclose(moved[0, [3, 6]].mean(axis=0), poses[0, [3, 6]].mean(axis=0), atol=1e-6)
    assert_allclose(retargeted(H36M17, joint_map.rest, poses, travels=False)[0][:, 0], poses[:, 0])


def test_unseen_joints_cost_no_others():
    joint_map, poses, _ = mapped(H36M17, *person())
    half = poses.copy()
    half[:, :8] = np.nan
    moved, _ = retargeted(H36M17, joint_map.rest, half)
    assert_allclose(unretargeted(H36M17, joint_map.rest, moved)[0], half, atol=1e-6)


def test_a_nod_is_kept_and_a_pelvis_is_between_the_hips():
    rig, world = person(without=("Hips", "Spine", "Spine1"))
    assert rig.parents.count(-1) == 3
    rig = Rig(["Torso", *rig.names[1:]], [-1, *(max(p, 0) for p in rig.parents[1:])], rig.rest)
    joint_map, poses, rotations = mapped(H36M17, rig, np.tile(UNTURNED, (*world.shape[:2], 1)))
    assert_allclose(poses[0, 0], (0, 95, 0))
    assert joint_map.carriers[0] == 0 and np.isfinite(rotations).all()


def test_fingers_are_found_under_other_names_and_behind_bones_of_the_palm():
    rig, world = person()
    names = list(rig.names)
    for at, name in enumerate(names):
        if name[-1].isdigit() and "Hand" in name:
            side, finger = name[0].lower(), name.partition("Hand")[2][:-1].lower()
            names[at] = f"{finger}_0{name[-1]}_{side}"
    unreal = map_joints(names, body=SMPLH52, rig=Rig(names, rig.parents, rig.rest))
    assert unreal.weights == mapped(SMPLH52, rig, world)[0].weights
    first = rig.names.index("LeftHandIndex1")
    longer = rig.rest.copy()
    longer[first] -= (6, 0, 0)
    names = [*rig.names, "tip"]
    palm = Rig(names, [*rig.parents, first + 2], np.vstack([longer, longer[first + 2] + 1]))
    assert map_joints(names, body=SMPLH52, rig=palm).origins()["l_index1"] == "LeftHandIndex2"


def test_a_finger_of_two_joints_is_given_its_third():
    joint_map, poses, _ = mapped(SMPLH52, *person(without=["HandIndex3"]))
    assert not joint_map.absent
    whole = mapped(SMPLH52, *person())[1]
    assert norm(poses - whole).max() < 1.5  # cm


def test_a_rig_without_legs_maps_and_one_with_unknown_legs_is_refused():
    rig, world = person(without=[name for name, *_ in LEG])
    joint_map, poses, _ = mapped(SMPL22, rig, world)
    assert len(joint_map.absent) == 8 and np.isfinite(joint_map.rest).all()
    assert np.isfinite(np.delete(poses, joint_map.absent, axis=1)).all()
    rig, _ = person()
    names = [name.replace("Foot", "Paw") for name in rig.names]
    with pytest.raises(DataError, match=r"found no .*ankle.*posetok body"):
        map_joints(names, rig=Rig(names, rig.parents, rig.rest))


def test_sources_with_places_alone_stand_alike():
    own = np.tile(H36M17.rest_pose, (4, 1, 1))
    assert calibrated(map_joints(H36M17.joints), 1.1 * own).rest is None
    face = own[0, 8] + [(0, 0.16, 0.11)] * 3, own[0, 8] + [(0.07, 0.18, 0.02), (-0.07, 0.18, 0.02)]
    coco = [*face[0], *face[1], *own[0, [11, 14, 12, 15, 13, 16, 4, 1, 5, 2, 6, 3]]]
    for skeleton, pose in ("smpl22", SMPL22.rest_pose), ("coco17", coco):
        points = np.tile(pose, (4, 1, 1))
        joint_map = calibrated(map_joints(SKELETONS[skeleton]), points)
        moved, _ = retargeted(H36M17, joint_map.rest, joint_map.positions(points))
        assert np.degrees(norm(directions(H36M17, moved) - H36M17.rest_directions[1:])).max() < 8


@pytest.mark.parametrize(
    "bones",
    [{9: (0, 0.05, 0.15), 10: (0, 0.1, -0.1)}, {11: (0.2, 0, 0), 14: (-0.2, 0, 0)}],
    ids=["head", "shoulders"],
)
def test_an_array_of_the_bodys_joints_that_puts_them_elsewhere_is_retargeted(bones):
    offsets = 0.9 * np.array([bones.get(j, offset) for j, offset in enumerate(H36M17.offsets)])
    points = np.tile(Rig.from_offsets(H36M17.joints, H36M17.rig.parents, offsets).rest, (4, 1, 1))
    moved, _ = retargeted(H36M17, calibrated(map_joints(H36M17.joints), points).rest, points)
    assert np.degrees(norm(directions(H36M17, moved) - H36M17.rest_directions[1:])).max() < 1


@pytest.mark.parametrize("body", [SMPL22, SMPLH52], ids=repr)
def test_rotations_estimated_from_places_give_those_places(body):
    _, rotations = on_body(body, *person())
    poses = joint_places(body.parents, body.offsets, rotations)
    estimated = estimate_rotations(body, poses)
    assert_allclose(joint_places(body.parents, body.offsets, estimated), poses, atol=1e-3)
    forks = [joint for joint, children in enumerate(body.children) if len(children) > 1]
    assert np.degrees(angle_between(estimated, rotations))[:, forks].max() < 0.1
    poses[:, body.limbs["l_arm"]] = np.nan
    assert np.isfinite(estimate_rotations(body, poses)).all()


def test_a_real_rig_whose_root_is_its_torso(shared):
    (track,) = posetok.read(shared / "data/faults/bvh_torso_root.bvh")
    assert_allclose(track.positions[0, 0], (-128.9, 95.4, -2.1), atol=0.1)
