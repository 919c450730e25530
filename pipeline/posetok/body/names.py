"""Which point of a human source is which joint: by its name, and in a rig by its hierarchy.

The same name means different joints in different rigs. So there, names find only the hands, feet
and head. The spellings, and the orders of unnamed points, are in names.toml.
"""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from posetok.body.body import METRES_PER_UNIT, Axis, Rig, Units
from posetok.body.rotations import Array, norm

Weights = dict[int, float]  # by the index of a source point; they add up to 1
Points = dict[str, Weights]  # by name
Words = dict[int, tuple[str, list[str]]]  # `side_and_words` of each joint

NAMES = tomllib.loads(Path(__file__).with_name("names.toml").read_text("utf-8"))
_FEWEST_POINTS = 6  # both arms or both legs
_PREFIX_ENDS = re.compile(r"(?<=[\W_])(?=[^\W_])|(?<=[a-z\d])(?=[A-Z]|left|right)")
_SUFFIX = re.compile(r"(?i)[\W_]*(?:positions?|pos|jnt)$")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SIDES = {"l": "l", "left": "l", "r": "r", "right": "r"}
_JOINED = re.compile(r"(left|right|l|r)(hand|wrist|foot|ankle)")
_FILLERS = {"jnt", "joint", "bind", "bone", "def", "jt"}
_FINGER_JOINTS = ("mcp|proximal", "pip|intermediate", "dip|distal")
_THUMB_JOINTS = ("cmc|metacarpal", "mcp|proximal", "ip|distal")
_HAND = "(?:hand)?(?:world)?(?:landmarks?)?"
_HELPER = re.compile("twist|roll|dummy")
_TOPS = {"top", "end", "nub", "tip", "leaf"}
_NO_LENGTH = 0.01  # as a share of the thigh
_PELVIS_REACH = 0.45  # how far a pelvis may lie from between the hips, in thighs
_MOST_CANDIDATES = 8
_LEG_METRES = (0.55, 1.15)  # thigh and shin, from a child's to a giant's
_SPINE_SHARES = {"spine1": 0.21, "spine2": 0.47, "spine3": 0.58}  # of the way to the neck

if TYPE_CHECKING:
    Skeleton = str
else:
    Skeleton = Literal[*NAMES["skeletons"]]


def skeletons_of(count: int) -> list[Skeleton]:
    """Those that this many points could be."""
    return [name for name, order in NAMES["skeletons"].items() if count in order["counts"]]


def skeleton_names(skeleton: Skeleton, count: int) -> tuple[str, ...]:
    """The names of this many points in that order, as far as they are of use."""
    order = NAMES["skeletons"][skeleton]
    names = [*skeleton_names(order["after"], 0)] if "after" in order else []
    names += order["points"].split()
    if order.get("hands") and count > len(names):
        hands = [f"{side}_hand_{number}" for side in "lr" for number in range(21)]
        names += [*map(str, range(len(names), count - len(hands))), *hands]
    return tuple(names)


SKELETONS = {s: skeleton_names(s, order["counts"][0]) for s, order in NAMES["skeletons"].items()}


def blend(terms: Iterable[tuple[Weights, float]]) -> Weights:
    total: Weights = {}
    for weights, share in terms:
        for index, weight in weights.items():
            total[index] = total.get(index, 0) + share * weight
    return total


def weighted_sum(points: Array, weights: Weights) -> Array:
    """(..., 3) from (..., points, 3)."""
    return np.asarray(sum(np.float64(w) * points[..., at, :] for at, w in weights.items()))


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
        name = _SUFFIX.sub("", name[:100])
        for end in (0, *(match.start() for match in _PREFIX_ENDS.finditer(name))):
            groups[name[:end]][index] = name[end:]
    return {start: rest for start, rest in groups.items() if len(rest) >= _FEWEST_POINTS}


def without_false_shoulders(points: Points) -> Points:
    """In a rig that goes Shoulder, Arm, ForeArm, the Shoulder is the collar."""
    points = dict(points)
    for side in "lr":
        arm = _first(points, side, NAMES["limb_words"]["shoulder"])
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
        if f"{side}knee" not in points and _first(points, side, NAMES["limb_words"]["hip"]):
            points.pop(f"{side}hip", None)  # a bone between the pelvis and the thigh
        for joint, words in NAMES["limb_words"].items():
            if side + joint not in points and (alias := _first(points, side, words)):
                points[side + joint] = points.pop(alias)
        if f"{side}ankle" not in points:
            points.pop(f"{side}foot", None)  # a toe, which must not stand in for the ankle
    for joint, words in NAMES["trunk_words"].items():
        if alias := _first(points, "", words):
            points.setdefault(joint, points[alias])
    if {"spine", "spine1", "spine2"} <= points.keys() and "spine3" not in points:
        points.update(spine1=points["spine"], spine2=points["spine1"], spine3=points["spine2"])
    return points


def _first(points: Points, side: str, words: str) -> str | None:
    return next((side + word for word in words.split() if side + word in points), None)


@lru_cache(maxsize=4096)
def finger_name(name: str) -> str:
    """Our plain name for a finger's joint, or `lhandroot` for a hand tracker's own wrist."""
    plain = plain_name(_SUFFIX.sub("", name))
    side, name = plain[:1], plain[1:]
    if re.fullmatch(r"hand(?:world)?(?:landmarks?)?(?:wrist|root|0+)", name):
        return f"{side}handroot"
    for order, (finger, words) in enumerate(NAMES["fingers"].items()):
        for number, part in enumerate(_FINGER_JOINTS if order else _THUMB_JOINTS, 1):
            named = f"{_HAND}(?:{words})(?:finger)?(?:0*{number}|{part})"
            if re.fullmatch(f"{named}|(?=hand){_HAND}0*{4 * order + number}", name):
                return f"{side}{finger}{number}"
    return ""


def side_and_words(name: str) -> tuple[str, list[str]]:
    """The side, and the other words of the name."""
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name.rpartition(":")[2])):
        words += joined.groups() if (joined := _JOINED.fullmatch(word)) else [word]
    side = next((_SIDES[word] for word in reversed(words) if word in _SIDES), "")
    return side, [word for word in words if word not in _SIDES and word not in _FILLERS]


def rig_people(rig: Rig) -> list[range]:
    """The joints under each root that has a person's limbs; without one, under the likeliest."""
    roots = [joint for joint, parent in enumerate(rig.parents) if parent < 0]
    spans = [range(*span) for span in pairwise([*roots, len(rig.parents)])]
    found = {span: hierarchy_points(rig, span) for span in spans}
    whole = [span for span in spans if {"lknee", "lelbow"} <= found[span].keys()]
    return whole or [max(spans, key=lambda span: (len(found[span]), len(span)))]


def rig_units(rig: Rig) -> Units:
    """The unit in which its legs are a person's."""
    points = hierarchy_points(rig, rig_people(rig)[0])
    if "lankle" not in points:
        return "relative"
    (hip,), (ankle,) = points["lhip"], points["lankle"]
    leg = sum(rig.lengths[joint] for joint in rig.line(ankle)[len(rig.line(hip)) :])
    fits = (u for u, m in METRES_PER_UNIT.items() if _LEG_METRES[0] < leg * m < _LEG_METRES[1])
    return next(fits, "relative")


def rig_up(rig: Rig, places: Array) -> Axis:
    """+y, as BVH has it, unless a person both rests and moves along +z, as in Blender's files."""
    points = hierarchy_points(rig, rig_people(rig)[0])
    if not {"pelvis", "lshoulder"} <= points.keys():
        return "+y"
    trunk = blend([(points["lshoulder"], 1), (points["rshoulder"], 1), (points["pelvis"], -2)])
    with np.errstate(over="ignore", invalid="ignore"):
        poses = rig.rest[None], places if len(places) else rig.rest[None]
        trunks = [np.nansum(weighted_sum(each, trunk), axis=0) for each in poses]
    return "+z" if all(z > abs(y) and z > abs(x) for x, y, z in trunks) else "+y"


@lru_cache(maxsize=8)  # a reader asks for its people, unit, up axis and joints in turn
def hierarchy_points(rig: Rig, joints: range) -> Points:
    """Those of our joints that are among these, by plain name. Empty if no limbs are found."""
    words = {joint: side_and_words(rig.names[joint]) for joint in joints}
    legs = _limbs(rig, words, ("ankle", "foot"))
    arms = _limbs(rig, words, ("wrist", "hand"))
    found: dict[str, int] = {}
    for limbs, parts in ((legs, "ankle knee hip"), (arms, "wrist elbow shoulder collar")):
        for side, limb in zip("lr", limbs, strict=False):
            found |= {side + part: j for part, j in zip(parts.split(), limb[::-1], strict=False)}
    if not found:
        return {}
    thigh = rig.lengths[found["lknee"]] if legs else 1.5 * rig.lengths[found["lelbow"]]
    tiny, derived = _NO_LENGTH * thigh, {}
    for side in "lr" if legs else "":
        if toes := [j for j in rig.children(found[f"{side}ankle"]) if rig.lengths[j] > tiny]:
            found[f"{side}foot"] = max(toes, key=rig.lengths.__getitem__)
    # The trunk starts at the joint that the legs hang from. Without legs, it must be named.
    above = rig.shared_line(limb[0] for limb in legs or arms)
    named = [joint for joint in above if {"hip", "hips", "pelvis"} & set(words[joint][1][-1:])]
    base = (named or above)[-1] if legs or named else above[0]
    if legs:
        hips = found["lhip"], found["rhip"]
        middle = (rig.rest[hips[0]] + rig.rest[hips[1]]) / 2
        near = [j for j in (base, above[-1]) if norm(rig.rest[j] - middle) < _PELVIS_REACH * thigh]
        base = near[0] if near else above[-1]
        derived["pelvis"] = {base: 1.0} if near else dict.fromkeys(hips, 0.5)
    elif named:
        derived["pelvis"] = {base: 1.0}
    if arms:
        chest = rig.shared_line(arm[0] for arm in arms)[-1]
        found |= _head(rig, words, chest, tiny)
        if "pelvis" in derived:
            derived |= _spine(rig, derived["pelvis"], base, found.get("neck", chest), tiny)
        for side in "lr":
            found |= _fingers(rig, side, found[f"{side}wrist"])
            collar = found.get(f"{side}collar", chest)
            if collar == chest or rig.lengths[collar] <= tiny:
                derived[f"{side}collar"] = dict.fromkeys((collar, found[f"{side}shoulder"]), 0.5)
    return {name: {joint: 1.0} for name, joint in found.items()} | derived


def _limbs(rig: Rig, words: Words, ends: tuple[str, str]) -> list[list[int]]:
    """The left and right limb's joints, from where they part down to the joint named as an end."""

    def is_helper(joint: int) -> bool:
        """It only splits a bone in two: ArmTwist, or thigh.L.001 under thigh.L."""
        name, above = rig.names[joint], rig.names[rig.parents[joint]]
        numbered = name.startswith(above) and re.fullmatch(r"[\W_]*\d+", name[len(above) :])
        return bool(numbered or _HELPER.search("".join(words[joint][1][-2:])))

    for end in ends:
        named = [joint for joint, (_, rest) in words.items() if rest[-1:] == [end]]
        sides = [[joint for joint in named if words[joint][0] == side] for side in "lr"]
        for pair in product(*(joints[:_MOST_CANDIDATES] for joints in sides)):
            lines = [rig.line(joint) for joint in pair]
            fork = len(rig.shared_line(pair))
            limbs = [[j for j in line[fork:-1] if not is_helper(j)] + line[-1:] for line in lines]
            if fork and min(map(len, limbs)) >= 3:
                return limbs
    return []


def _head(rig: Rig, words: Words, chest: int, tiny: float) -> dict[str, int]:
    heads = [j for j, (_, rest) in words.items() if rest[-1:] == ["head"]]
    necks = [j for j, (_, rest) in words.items() if "neck" in rest[-2:]]
    if not (ends := [j for j in heads[:1] or necks[:1] if j != chest]):
        return {}
    line = rig.line(ends[0])
    found = {"head": ends[0]} if heads else {}
    # CMU's Neck lies on the chest joint, and its Neck1 is where the neck begins.
    necks = [joint for joint in line if joint in necks]
    if necks := [joint for joint in necks if rig.lengths[joint] > tiny] or necks:
        found["neck"] = necks[0]
    tops = [child for child in rig.children(ends[0]) if _TOPS & set(words[child][1][-2:])]
    if tops := [top for top in tops if rig.lengths[top] > tiny]:
        found["headtop"] = tops[0]
    if "head" not in found and "neck" in found and "headtop" in found:  # as in Human3.6M's rig
        found |= {"head": found["neck"], "neck": chest}
    return found


def _spine(rig: Rig, pelvis: Weights, base: int, neck: int, tiny: float) -> Points:
    """Three joints on the way from the pelvis to the neck, which may lead up the hierarchy."""
    fork = len(rig.shared_line([base, neck]))
    line = rig.line(base)[fork - 1 :][::-1] + rig.line(neck)[fork:]
    line = line[1:] if base in pelvis else line
    if not line:
        return {}
    stops = [pelvis, *({joint: 1.0} for joint in line)]
    steps = norm(np.diff([weighted_sum(rig.rest, stop) for stop in stops], axis=0)).tolist()
    heights = list(accumulate(steps, initial=0.0))
    top = heights[-1]
    spine = [stop for stop in range(1, len(stops)) if heights[stop] < top - tiny]
    spine = spine[:1] + [stop for stop in spine[1:] if steps[stop - 1] > tiny]
    if len(spine) > 3 and heights[spine[0]] <= tiny:
        del spine[0]  # it lies on the pelvis, and three real joints follow
    raised = [stop for stop in spine if heights[stop] > tiny]

    def between(low: int, high: int, share: float = 0.5) -> Weights:
        return blend([(stops[low], 1 - share), (stops[high], share)])

    def middle(choices: list[int]) -> Weights:
        return stops[min(choices, key=lambda stop: abs(heights[stop] - top / 2))]

    if len(spine) >= 3:
        first = stops[spine[0]] if spine[0] in raised else between(*spine[:2])
        return {"spine1": first, "spine2": middle(spine[1:-1]), "spine3": stops[spine[-1]]}
    if not raised:
        return {name: between(0, -1, share) for name, share in _SPINE_SHARES.items()}
    low, high = raised[0], raised[-1]
    lower = [stops[low], between(low, high)]
    lower = lower if low < high else [between(0, low, 1 / 3), between(0, low, 2 / 3)]
    return dict(zip(_SPINE_SHARES, [*lower, stops[high]], strict=True), midspine=middle(raised))


def _fingers(rig: Rig, side: str, wrist: int) -> dict[str, int]:
    """Each finger's two or three joints from the knuckle on."""
    found: dict[str, int] = {}
    hand = rig.below(wrist)[1:]
    for order, (finger, spellings) in enumerate(NAMES["fingers"].items()):
        pattern = re.compile(rf"{spellings}|finger{order}\d?$", re.IGNORECASE)
        named = [j for j in hand if pattern.search(re.split("[:|]", rig.names[j])[-1])]
        if not named:
            continue
        chain = named[:1]
        while children := rig.children(chain[-1]):
            chain.append(max(children, key=lambda child: len(rig.below(child))))
        # A bone in the palm starts nearer to the wrist than it is long.
        reach = norm(rig.rest[chain[0]] - rig.rest[wrist])
        if order and len(chain) > 3 and reach < rig.lengths[chain[1]]:
            del chain[0]
        is_long = len(chain) > 2 or (len(chain) == 2 and chain[1] not in rig.ends)
        if is_long and min(rig.lengths[joint] for joint in chain[1:3]) > 0:
            found |= {f"{side}{finger}{number}": j for number, j in enumerate(chain[:3], 1)}
    return found
