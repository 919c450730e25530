"""The many ways in which tools spell the same joint, and the orders of unnamed points."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal

from posetok.body.body import H36M17, SMPL22, SMPLH52

Weights = dict[int, float]  # by the index of a source point; they add up to 1
Points = dict[str, Weights]  # by plain name

FEWEST_POINTS = 6  # both arms or both legs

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
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SIDES = {"l": "l", "left": "l", "r": "r", "right": "r"}
_JOINED = re.compile(r"(left|right|l|r)(hand|wrist|foot|ankle)")
_FILLERS = {"jnt", "joint", "bind", "bone", "def", "jt"}

# In the order in which hand trackers and 3ds Max's Biped count them.
FINGERS = {
    "thumb": "thumb",
    "index": "index|fore(?=finger)",
    "middle": "middle|mid",
    "ring": "ring",
    "pinky": "pinky|pinkie|little",
}
_FINGER_JOINTS = ("mcp|proximal", "pip|intermediate", "dip|distal")
_THUMB_JOINTS = ("cmc|metacarpal", "mcp|proximal", "ip|distal")
_HAND = "(?:hand)?(?:world)?(?:landmarks?)?"

Skeleton = Literal[
    "h36m17",
    "coco17",
    "coco133",
    "smpl22",
    "smpl24",
    "smplh52",
    "smplx55",
    "mediapipe33",
    "mediapipe543",
    "kinect25",
]


def _pairs(parts: str) -> tuple[str, ...]:
    return tuple(f"{side}_{part}" for part in parts.split() for side in "lr")


def _by_side(parts: str) -> tuple[str, ...]:
    return tuple(f"{side}_{part}" for side in "lr" for part in parts.split())


def _with_hands(names: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Landmarks of the face or feet follow these names, and 21 of each hand come last."""
    hands = _by_side(" ".join(f"hand_{number}" for number in range(21)))
    return (*names, *map(str, range(len(names), count - len(hands))), *hands)


_COCO = ("nose", *_pairs("eye ear shoulder elbow wrist hip knee ankle"))
_MEDIAPIPE = (
    *("nose", *_by_side("eye_inner eye eye_outer")),
    *_pairs("ear mouth shoulder elbow wrist pinky index thumb hip knee ankle heel foot_index"),
)
SKELETONS: dict[Skeleton, tuple[str, ...]] = {
    "h36m17": H36M17.joints,
    "coco17": _COCO,
    "coco133": _with_hands((*_COCO, *_by_side("big_toe small_toe heel")), 133),
    "smpl22": SMPL22.joints,
    "smpl24": (*SMPL22.joints, *_pairs("hand")),
    "smplh52": SMPLH52.joints,
    "smplx55": (*SMPL22.joints, "jaw", *_pairs("eye"), *SMPLH52.joints[22:]),
    "mediapipe33": _MEDIAPIPE,
    "mediapipe543": _with_hands(_MEDIAPIPE, 543),
    "kinect25": (
        *("pelvis", "spine", "neck", "head", *_by_side("shoulder elbow wrist hand")),
        *(*_by_side("hip knee ankle foot"), "thorax", *_by_side("hand_tip thumb")),
    ),
}
# How many points there are when a tool saves landmarks of the face, hands or feet after these.
WITH_EXTRAS: dict[Skeleton, tuple[int, ...]] = {
    "smpl24": (45,),
    "smplh52": (73,),
    "smplx55": (127, 144),
    "mediapipe33": (75, 543, 553),
}


def skeletons_of(count: int) -> list[Skeleton]:
    """Those that this many points could be."""
    return [s for s, names in SKELETONS.items() if count in (len(names), *WITH_EXTRAS.get(s, ()))]


def skeleton_names(skeleton: Skeleton, count: int) -> tuple[str, ...]:
    """The names of this many points in that order, as far as they are of use."""
    if skeleton.startswith("mediapipe") and count > len(_MEDIAPIPE):
        return _with_hands(_MEDIAPIPE, count)
    return SKELETONS[skeleton]


def blend(terms: Iterable[tuple[Weights, float]]) -> Weights:
    total: Weights = {}
    for weights, share in terms:
        for index, weight in weights.items():
            total[index] = total.get(index, 0) + share * weight
    return total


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


def finger_points(points: Points, side: str) -> Points:
    """The finger joints among the points, and the hand tracker's own wrist if it has one."""
    found: Points = {}
    for name, weights in points.items():
        if match := _finger_joint(name.removeprefix(side)) if name.startswith(side) else None:
            found.setdefault(side + match, weights)
    return found


@lru_cache(maxsize=4096)
def _finger_joint(name: str) -> str | None:
    if re.fullmatch(r"hand(?:world)?(?:landmarks?)?(?:wrist|root|0+)", name):
        return "handroot"
    for order, (finger, words) in enumerate(FINGERS.items()):
        for number, part in enumerate(_FINGER_JOINTS if order else _THUMB_JOINTS, 1):
            named = f"{_HAND}(?:{words})(?:finger)?(?:0*{number}|{part})"
            if re.fullmatch(f"{named}|(?=hand){_HAND}0*{4 * order + number}", name):
                return f"{finger}{number}"
    return None


def side_and_words(name: str) -> tuple[str, list[str]]:
    """The side, and the other words of the name."""
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name.rpartition(":")[2])):
        words += joined.groups() if (joined := _JOINED.fullmatch(word)) else [word]
    side = next((_SIDES[word] for word in reversed(words) if word in _SIDES), "")
    return side, [word for word in words if word not in _SIDES and word not in _FILLERS]
