"""The many ways in which tools spell the same joint."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from posetok.body.mapping.joint_map import Points

FEWEST_POINTS = 12  # the limbs' joints; the rest can be derived

# Animation rigs name a joint after the bone that begins there.
_LIMB_WORDS = {
    "hip": "upleg upperleg thigh thighbend femur",
    "knee": "leg lowleg lowerleg shin calf tibia",
    "ankle": "foot",
    "shoulder": "arm uarm uparm upperarm shldr shldrbend humerus",
    "elbow": "forearm farm forearmbend lowarm lowerarm radius",
    "wrist": "hand",
}
_TRUNK_WORDS = {
    "pelvis": "spinebase hipcenter",
    "spine": "spinemid spinenavel abdomen",
    "thorax": "spineshoulder shouldercenter",
    "headtop": "headtopend headend",
}
_PREFIX_ENDS = re.compile(r"(?<=[\W_])(?=[^\W_])|(?<=[a-z\d])(?=[A-Z]|left|right)")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """One spelling for `LHip`, `left_hip`, `Hip_L` and the like."""
    name = re.sub(r"^(.+?)(?:[\W_]+([lr])|[\W_]*(?:(l)eft|(r)ight))$", r"\2\3\4\1", name.lower())
    return re.sub(r"^(?:(l)eft|(r)ight)", r"\1\2", re.sub(r"[\W_]", "", name))


def named_points(names: Mapping[int, str]) -> Points:
    """Of points with the same name, the first."""
    points: Points = {}
    for index, name in names.items():
        points.setdefault(plain_name(name), {index: 1.0})
    return points


def by_prefix(names: Sequence[str]) -> dict[str, dict[int, str]]:
    """For each start that enough names share, such as `mixamorig:`, the rest of those names."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for index, name in enumerate(names):
        name = re.sub(r"(?i)[\W_]*(?:positions?|pos|jnt)$", "", name[:100])
        for end in (0, *(match.start() for match in _PREFIX_ENDS.finditer(name))):
            groups[name[:end]][index] = name[end:]
    return {start: rest for start, rest in groups.items() if len(rest) >= FEWEST_POINTS}


def without_false_shoulders(points: Points) -> Points:
    """In a rig that goes Shoulder, Arm, ForeArm, the Shoulder is the collar."""
    points = dict(points)
    for side in "lr":
        arm = _first(points, side, _LIMB_WORDS["shoulder"])
        if arm and f"{side}shoulder" in points and f"{side}elbow" not in points:
            points.setdefault(f"{side}collar", points[f"{side}shoulder"])
            points[f"{side}shoulder"] = points.pop(arm)
    return points


def rig_points(points: Points) -> Points:
    """The points under our names, if they have those of an animation rig or a depth camera."""
    points = dict(points)
    for name in list(points):  # KneeL and KneeR
        if name.endswith("l") and f"{name[:-1]}r" in points:
            for side in "lr":
                points.setdefault(side + name[:-1], points[name[:-1] + side])
    points = without_false_shoulders(points)
    for side in "lr":
        if f"{side}knee" not in points and _first(points, side, _LIMB_WORDS["hip"]):
            points.pop(f"{side}hip", None)  # a bone between the pelvis and the thigh
        others = {"foot": "toe toes toebase ball", "collar": "clavicle"}
        for joint, words in (_LIMB_WORDS | others).items():
            if side + joint not in points and (alias := _first(points, side, words)):
                points[side + joint] = points.pop(alias)
        if f"{side}ankle" not in points:
            points.pop(f"{side}foot", None)  # a toe, which must not stand in for the ankle
    for joint, words in _TRUNK_WORDS.items():
        if alias := _first(points, "", words):
            points.setdefault(joint, points[alias])
    if {"spine", "spine1", "spine2"} <= points.keys() and "spine3" not in points:
        points |= {
            "spine1": points["spine"],
            "spine2": points["spine1"],
            "spine3": points["spine2"],
        }
    return points


def _first(points: Points, side: str, words: str) -> str | None:
    return next((side + word for word in words.split() if side + word in points), None)
