"""The skeletons that tracks are mapped to. A body faces +z, with +y up and +x to its left."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

FPS = 30
MIN_WINDOW_FRAMES = 2
MAX_WINDOW_FRAMES = 256

Vector = tuple[float, float, float]


class Bone(NamedTuple):
    parent: str
    length: float  # canonical, in metres
    rest: Vector  # its direction in a T-pose, at any length
    usual: Vector  # its direction in everyday motion
    spread: tuple[int, int]  # degrees by which it often swings from there: ahead, and aside


@dataclass(frozen=True)
class Body:
    """Sequences are indexed by joint. Joint 0, the pelvis, is its own parent at length 0."""

    name: str
    # By the joint at which each ends. Parents come first.
    bones: Mapping[str, Bone] = field(compare=False, repr=False)
    top: str  # the joint at the head's end of the skeleton

    @cached_property
    def joints(self) -> tuple[str, ...]:
        return ("pelvis", *self.bones)

    @cached_property
    def parents(self) -> tuple[int, ...]:
        return (0, *(self.joints.index(bone.parent) for bone in self.bones.values()))

    @cached_property
    def lengths(self) -> tuple[float, ...]:
        return (0.0, *(bone.length for bone in self.bones.values()))

    @cached_property
    def rest_directions(self) -> tuple[Vector, ...]:
        return ((0.0, 0.0, 0.0), *(unit(bone.rest) for bone in self.bones.values()))

    @cached_property
    def rest_pose(self) -> tuple[Vector, ...]:
        """Every joint in a T-pose, in metres from the pelvis."""
        joints: list[Vector] = [(0.0, 0.0, 0.0)]
        for parent, bone in zip(self.parents[1:], self.bones.values(), strict=True):
            (x, y, z), (dx, dy, dz), length = joints[parent], unit(bone.rest), bone.length
            joints.append((x + length * dx, y + length * dy, z + length * dz))
        return tuple(joints)

    @cached_property
    def mirror(self) -> tuple[int, ...]:
        """Each joint's twin on the other side; itself if it lies in the middle."""
        return tuple(self.joints.index(other_side(joint)) for joint in self.joints)

    @cached_property
    def leg_joints(self) -> list[int]:
        """Those at the ends of the thighs and shins."""
        return [self.joints.index(f"{side}_{part}") for side in "lr" for part in ("knee", "ankle")]

    @cached_property
    def leg_length(self) -> float:
        return self.bones["r_ankle"].length + self.bones["r_knee"].length

    @cached_property
    def length(self) -> float:
        """A body length: the chain of bones from an ankle to the top, without the hip."""
        trunk = [self.bones[self.top]]
        while trunk[0].parent != "pelvis":
            trunk.insert(0, self.bones[trunk[0].parent])
        total = self.leg_length
        for bone in trunk:
            total += bone.length
        return total


def unit(vector: Vector) -> Vector:
    x, y, z = vector
    length = math.sqrt(x * x + y * y + z * z)
    return x / length, y / length, z / length


def other_side(joint: str) -> str:
    return {"l_": "r_", "r_": "l_"}.get(joint[:2], joint[:2]) + joint[2:]


def _body(name: str, joints: str, left_and_middle: Mapping[str, Bone], top: str) -> Body:
    bones = dict(left_and_middle)
    for joint, bone in left_and_middle.items():
        rest, usual = ((-x, y, z) for x, y, z in (bone.rest, bone.usual))
        twin = bone._replace(parent=other_side(bone.parent), rest=rest, usual=usual)
        bones.setdefault(other_side(joint), twin)
    return Body(name, {joint: bones[joint] for joint in joints.split()}, top)


H36M17 = _body(
    "h36m17",
    "r_hip r_knee r_ankle l_hip l_knee l_ankle spine thorax nose head_top "
    "l_shoulder l_elbow l_wrist r_shoulder r_elbow r_wrist",
    {
        "l_hip": Bone("pelvis", 0.20, (1, 0, 0), (1, 0, 0), (30, 45)),
        "l_knee": Bone("l_hip", 0.45, (0, -1, 0), (2, -10, 4), (62, 36)),
        "l_ankle": Bone("l_knee", 0.45, (0, -1, 0), (0, -10, -3), (68, 36)),
        "spine": Bone("pelvis", 0.30, (0, 1, 0), (0, 10, 2), (58, 30)),
        "thorax": Bone("spine", 0.30, (0, 1, 0), (0, 10, 2), (62, 30)),
        "nose": Bone("thorax", 0.20, (0, 1, 0), (0, 10, 7), (80, 55)),
        "head_top": Bone("nose", 0.16, (0, 1, 0), (0, 10, 3), (100, 55)),
        "l_shoulder": Bone("thorax", 0.20, (1, 0, 0), (10, -2, 0), (45, 50)),
        "l_elbow": Bone("l_shoulder", 0.35, (1, 0, 0), (8, -10, 3), (68, 78)),
        "l_wrist": Bone("l_elbow", 0.30, (1, 0, 0), (1, -2, 10), (112, 82)),
    },
    top="head_top",
)

# SMPL's neutral body, with left and right averaged.
SMPL22 = _body(
    "smpl22",
    "l_hip r_hip spine1 l_knee r_knee spine2 l_ankle r_ankle spine3 l_foot r_foot neck "
    "l_collar r_collar head l_shoulder r_shoulder l_elbow r_elbow l_wrist r_wrist",
    {
        "l_hip": Bone("pelvis", 0.114, (69, -91, -6), (69, -91, -6), (50, 35)),
        "l_knee": Bone("l_hip", 0.381, (36, -379, -7), (2, -10, 4), (62, 36)),
        "l_ankle": Bone("l_knee", 0.401, (-15, -398, -43), (0, -10, -3), (68, 36)),
        "l_foot": Bone("l_ankle", 0.134, (26, -52, 121), (2, -5, 10), (95, 70)),
        "spine1": Bone("pelvis", 0.112, (0, 109, -27), (0, 10, -1), (60, 40)),
        "spine2": Bone("spine1", 0.135, (0, 135, 1), (0, 10, 3), (60, 40)),
        "spine3": Bone("spine2", 0.059, (0, 53, 25), (0, 10, 6), (70, 45)),
        "neck": Bone("spine3", 0.218, (0, 214, -43), (0, 10, 1), (60, 35)),
        "head": Bone("neck", 0.083, (0, 65, 51), (0, 10, 7), (75, 60)),
        "l_collar": Bone("spine3", 0.149, (80, 120, -36), (80, 120, 0), (60, 45)),
        "l_shoulder": Bone("l_collar", 0.099, (93, 32, -9), (10, 0, 0), (60, 60)),
        "l_elbow": Bone("l_shoulder", 0.258, (257, -13, -24), (8, -10, 3), (68, 78)),
        "l_wrist": Bone("l_elbow", 0.252, (252, 8, -3), (1, -2, 10), (112, 82)),
    },
    top="head",
)

BODIES = {body.name: body for body in (H36M17, SMPL22)}
