"""Which joint of an animation rig is which. Names find the hands, feet and head; the hierarchy
finds the rest, since the same name means different joints in different rigs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, product

from posetok.body.mapping.joint_map import Points, blend

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SIDES = {"l": "l", "left": "l", "r": "r", "right": "r"}
_JOINED = re.compile(r"(left|right|l|r)(hand|wrist|foot|ankle)")
_FILLERS = {"jnt", "joint", "bind", "bone", "def", "jt"}
_HELPER = re.compile("twist|roll|dummy")
_NO_LENGTH = 0.01  # as a share of the thigh
_MOST_CANDIDATES = 8


@dataclass(frozen=True)
class Rig:
    """Sequences are indexed by joint, parents first."""

    names: Sequence[str]
    parents: Sequence[int]  # -1 for a root
    lengths: Sequence[float]  # from the parent

    def line(self, joint: int) -> list[int]:
        """From the root down to this joint."""
        line = [joint]
        while self.parents[line[-1]] >= 0:
            line.append(self.parents[line[-1]])
        return line[::-1]

    def children(self, joint: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == joint]


def hierarchy_points(rig: Rig, joints: Sequence[int]) -> Points:
    """Those of our joints that are among these, by plain name. Empty if no limbs are found."""
    words = {joint: _words(rig.names[joint]) for joint in joints}
    legs = _limbs(rig, words, ("ankle", "foot"))
    arms = _limbs(rig, words, ("wrist", "hand"))
    found: dict[str, int] = {}
    for limbs, parts in ((legs, "ankle knee hip"), (arms, "wrist elbow shoulder collar")):
        for side, limb in zip("lr", limbs, strict=False):
            found |= {side + part: j for part, j in zip(parts.split(), limb[::-1], strict=False)}
    if not (legs and arms):
        return {name: {joint: 1.0} for name, joint in found.items()}
    tiny = _NO_LENGTH * rig.lengths[found["lknee"]]
    for side in "lr":
        if toes := [j for j in rig.children(found[f"{side}ankle"]) if rig.lengths[j] > tiny]:
            found[f"{side}foot"] = max(toes, key=rig.lengths.__getitem__)
    above_legs = _shared(rig.line(legs[0][0]), rig.line(legs[1][0]))
    hips = [joint for joint in above_legs if {"hip", "hips", "pelvis"} & set(words[joint][1][-1:])]
    found["pelvis"] = (hips or above_legs)[-1]
    chest = _shared(rig.line(arms[0][0]), rig.line(arms[1][0]))
    found |= _head(rig, words, chest[-1], tiny)
    points = {name: {joint: 1.0} for name, joint in found.items()}
    return points | _trunk(rig, found, chest[-1], tiny)


def _words(name: str) -> tuple[str, list[str]]:
    """The side, and the other words of the name."""
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name.rpartition(":")[2])):
        words += joined.groups() if (joined := _JOINED.fullmatch(word)) else [word]
    side = next((_SIDES[word] for word in reversed(words) if word in _SIDES), "")
    return side, [word for word in words if word not in _SIDES and word not in _FILLERS]


def _shared(one: list[int], other: list[int]) -> list[int]:
    return [a for a, b in zip(one, other, strict=False) if a == b]


def _limbs(
    rig: Rig, words: dict[int, tuple[str, list[str]]], ends: tuple[str, str]
) -> list[list[int]]:
    """The left and right limb's joints, from where they part down to the joint named as an end."""

    def is_helper(joint: int) -> bool:
        """It only splits a bone in two: ArmTwist, or thigh.L.001 under thigh.L."""
        name, above = rig.names[joint], rig.names[rig.parents[joint]]
        numbered = name.startswith(above) and re.fullmatch(r"[\W_]*\d+", name[len(above) :])
        return bool(numbered or _HELPER.search("".join(words[joint][1][-2:])))

    for end in ends:
        sides = [
            [j for j, (own, rest) in words.items() if own == side and rest[-1:] == [end]]
            for side in "lr"
        ]
        for pair in product(*(joints[:_MOST_CANDIDATES] for joints in sides)):
            lines = [rig.line(joint) for joint in pair]
            fork = len(_shared(*lines))
            limbs = [[j for j in line[fork:-1] if not is_helper(j)] + line[-1:] for line in lines]
            if min(map(len, limbs)) >= 3:
                return limbs
    return []


def _head(
    rig: Rig, words: dict[int, tuple[str, list[str]]], chest: int, tiny: float
) -> dict[str, int]:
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
    for child in rig.children(ends[0]):
        if {"top", "end", "nub", "tip"} & set(words[child][1][-2:]) and rig.lengths[child] > tiny:
            found.setdefault("headtop", child)
    if "head" not in found and "neck" in found and "headtop" in found:  # as in Human3.6M's rig
        found |= {"head": found["neck"], "neck": chest}
    return found


def _trunk(rig: Rig, found: dict[str, int], chest: int, tiny: float) -> Points:
    """The spine, and any joint that must be moved off the one that it lies on."""
    line = rig.line(found.get("neck", chest))
    line = line[len(_shared(line, rig.line(found["pelvis"]))) :]
    if not line:
        return {}
    height = dict(zip(line, accumulate(rig.lengths[joint] for joint in line), strict=True))
    top = height[line[-1]]
    spine = [joint for joint in line if height[joint] < top - tiny]
    spine = spine[:1] + [joint for joint in spine[1:] if rig.lengths[joint] > tiny]
    if len(spine) > 3 and height[spine[0]] <= tiny:
        del spine[0]  # it lies on the pelvis, and three real joints follow

    def halfway(one: int, other: int) -> dict[int, float]:
        return blend([({one: 1.0}, 0.5), ({other: 1.0}, 0.5)])

    def middle(joints: list[int]) -> dict[int, float]:
        return {min(joints, key=lambda joint: abs(height[joint] - top / 2)): 1.0}

    points: Points = {}
    if len(spine) >= 3:
        first = {spine[0]: 1.0} if height[spine[0]] > tiny else halfway(spine[0], spine[1])
        points = {"spine1": first, "spine2": middle(spine[1:-1]), "spine3": {spine[-1]: 1.0}}
    elif raised := [joint for joint in spine if height[joint] > tiny]:
        points = {"spine1": {raised[0]: 1.0}, "spine2": middle(raised)}
    for side in "lr":
        if (collar := found.get(f"{side}collar")) and rig.lengths[collar] <= tiny:
            points[f"{side}collar"] = halfway(collar, found[f"{side}shoulder"])
    return points
