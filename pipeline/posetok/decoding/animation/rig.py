"""A body as a hierarchy of rotating nodes, under the names that retargeting tools know.

One rotation cannot aim several bones. So where a joint has several children, each hangs from a
pivot: a node of its own at the same place, as in the CMU library's BVH files.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from posetok.decoding.animation import rotations
from posetok.decoding.animation.motion import Motion
from posetok.decoding.animation.rotations import Array, Clock
from posetok.pose.geometry import Floats

_SIDES = {"l": "Left", "r": "Right"}
_LIMBS = {
    **{"hip": "UpLeg", "knee": "Leg", "ankle": "Foot", "foot": "ToeBase"},
    **{"collar": "Shoulder", "shoulder": "Arm", "elbow": "ForeArm", "wrist": "Hand"},
}
# Mixamo's and MotionBuilder's. A joint that is not here keeps its own name.
NAMES = {
    **{"pelvis": "Hips", "spine": "Spine", "thorax": "Spine1", "nose": "Head"},
    **{"spine1": "Spine", "spine2": "Spine1", "spine3": "Spine2", "neck": "Neck", "head": "Head"},
    "head_top": "HeadTop_End",
    **{f"{s}_{part}": side + name for s, side in _SIDES.items() for part, name in _LIMBS.items()},
}
# By the joint that each aims at.
_PIVOT_NAMES = {
    **{"l_hip": "LHipJoint", "r_hip": "RHipJoint", "spine": "LowerBack", "spine1": "LowerBack"},
    **{"l_shoulder": "LeftShoulder", "r_shoulder": "RightShoulder", "nose": "Neck"},
    **{"l_collar": "LCollarJoint", "r_collar": "RCollarJoint", "neck": "UpperBack"},
}
# The axis about which each hinge flexes in the T-pose.
_HINGES = {"l_knee": (1, 0, 0), "r_knee": (1, 0, 0), "l_elbow": (0, -1, 0), "r_elbow": (0, 1, 0)}

# With bones of fixed length, no joint may be further than this from its place.
RIGID_METRES = 0.0015


@dataclass
class Node:
    name: str
    offset: Array  # from its parent in the T-pose
    degrees: Floats  # (n, 3), about z, x and y
    places: Floats  # (n, 3), in its parent's axes
    children: list["Node"] = field(default_factory=list)


class Rig:
    """The nodes of a motion in which no stored frame lacks a joint."""

    def __init__(self, motion: Motion) -> None:
        self._body, self._poses = motion.body, motion.poses
        self._clock = Clock(motion.frame_ids, motion.fps)
        self._rest = np.array(self._body.rest_directions)
        self._unturned = Rotation.identity(len(self._poses))
        self._lengths, slack = np.zeros((2, len(self._rest)))
        for joint, parent in enumerate(self._body.parents):
            lengths = np.linalg.norm(self._bone(joint), axis=1)
            self._lengths[joint] = np.median(lengths)
            slack[joint] = slack[parent] + np.abs(lengths - self._lengths[joint]).max()
        self.is_rigid = bool(slack.max() <= RIGID_METRES)
        self.root = self._node(0, self._unturned)

    def _node(self, joint: int, above: Rotation) -> Node:
        """`above` is the parent node's rotation in the world."""
        children = self._children(joint)
        if len(children) == 1:
            turn = self._aim(joint, children[0], above)
            below = [self._node(children[0], above * turn)]
        else:
            turn = self._fork(joint, children, above)
            below = [self._pivot(joint, child, above * turn) for child in children]
        name, offset = self._body.joints[joint], self._rest[joint] * self._lengths[joint]
        places = above.apply(self._bone(joint), inverse=True) if joint else self._poses[:, 0]
        return Node(NAMES.get(name, name), offset, _degrees(turn), places.astype("f4"), below)

    def _pivot(self, joint: int, child: int, above: Rotation) -> Node:
        turn, name = self._aim(joint, child, above), self._body.joints[child]
        still = np.broadcast_to(np.float32(0), (len(self._poses), 3))
        below = [self._node(child, above * turn)]
        name = _PIVOT_NAMES.get(name, f"{name}_pivot")
        return Node(name, np.zeros(3), _degrees(turn), still, below)

    def _aim(self, joint: int, child: int, above: Rotation) -> Rotation:
        """The rotation at `joint` that points its bone at `child`."""
        names, rest, aims = self._body.joints, self._rest[child], self._aims(child, above)
        if axis := _HINGES.get(names[joint]):
            return rotations.lower_limb(rest, aims, np.array(axis, float))
        if (axis := _HINGES.get(names[child])) and (ends := self._children(child)):
            lower = self._rest[ends[0]], self._aims(ends[0], above)
            return rotations.upper_limb(rest, aims, *lower, np.array(axis, float), self._clock)
        return rotations.untwisted(rest, aims, self._clock)

    def _fork(self, joint: int, children: list[int], above: Rotation) -> Rotation:
        """The pelvis or chest follows the line from right to left, and leans with the trunk."""
        mirror = self._body.mirror
        sides = [child for child in children if mirror[child] != child]
        if not sides or mirror[sides[0]] not in sides:
            return self._unturned
        one, other = sides[0], mirror[sides[0]]
        rest = self._rest[one] - self._rest[other]
        rest /= np.linalg.norm(rest)
        across = above.apply(self._bone(one) - self._bone(other), inverse=True)
        # The longer a bone, the less rounding turns it.
        trunk = max([joint, *sorted({*children} - {*sides})], key=self._body.lengths.__getitem__)
        hints = self._rest[trunk], self._aims(trunk, above)
        return rotations.facing(rest, rotations.directions(across, rest), *hints)

    def _children(self, joint: int) -> list[int]:
        return [child for child, of in enumerate(self._body.parents) if child and of == joint]

    def _bone(self, joint: int) -> Array:
        return self._poses[:, joint].astype(float) - self._poses[:, self._body.parents[joint]]

    def _aims(self, joint: int, axes: Rotation) -> Array:
        return rotations.directions(axes.apply(self._bone(joint), inverse=True), self._rest[joint])


def _degrees(turn: Rotation) -> Floats:
    return rotations.euler_degrees(turn).astype(np.float32)
