"""Which joint of a human rig is which. Names find the hands, feet and head; the hierarchy finds
the rest, since the same name means different joints in different rigs."""

import re
from functools import lru_cache
from itertools import accumulate, pairwise, product

import numpy as np

from posetok.body.names import FINGERS, Points, Weights, blend, side_and_words
from posetok.body.rig import METRES_PER_UNIT, Axis, Rig, Units
from posetok.body.rotations import Array, norm

Words = dict[int, tuple[str, list[str]]]

_HELPER = re.compile("twist|roll|dummy")
_NO_LENGTH = 0.01  # as a share of the thigh
_PELVIS_REACH = 0.45  # how far a pelvis may lie from between the hips, in thighs
_MOST_CANDIDATES = 8
_LEG_METRES = (0.55, 1.15)  # thigh and shin, from a child's to a giant's
_SPINE_SHARES = {"spine1": 0.21, "spine2": 0.47, "spine3": 0.58}  # of the way to the neck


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
        trunks = [
            np.nansum([weight * poses[:, point] for point, weight in trunk.items()], axis=(0, 1))
            for poses in (rig.rest[None], places if len(places) else rig.rest[None])
        ]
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
    limbs = legs or arms
    above = rig.shared_line([limbs[0][0], limbs[1][0]])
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
        chest = rig.shared_line([arms[0][0], arms[1][0]])[-1]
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
        sides = [
            [j for j, (own, rest) in words.items() if own == side and rest[-1:] == [end]]
            for side in "lr"
        ]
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
    for child in rig.children(ends[0]):
        if {"top", "end", "nub", "tip", "leaf"} & set(words[child][1][-2:]) and rig.lengths[
            child
        ] > tiny:
            found.setdefault("headtop", child)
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
    places = np.array([sum(w * rig.rest[joint] for joint, w in stop.items()) for stop in stops])
    steps = norm(np.diff(places, axis=0)).tolist()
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
    lower = (
        [stops[low], between(low, high)]
        if low < high
        else [between(0, low, s) for s in (1 / 3, 2 / 3)]
    )
    return dict(zip(_SPINE_SHARES, [*lower, stops[high]], strict=True)) | {
        "midspine": middle(raised)
    }


def _fingers(rig: Rig, side: str, wrist: int) -> dict[str, int]:
    """Each finger's two or three joints from the knuckle on."""
    found: dict[str, int] = {}
    hand = rig.below(wrist)[1:]
    for order, (finger, spellings) in enumerate(FINGERS.items()):
        pattern = re.compile(rf"{spellings}|finger{order}\d?$", re.IGNORECASE)
        named = [j for j in hand if pattern.search(re.split("[:|]", rig.names[j])[-1])]
        if not named:
            continue
        chain = named[:1]
        while children := rig.children(chain[-1]):
            chain.append(max(children, key=lambda child: len(rig.below(child))))
        # A bone in the palm starts nearer to the wrist than it is long.
        if (
            order
            and len(chain) > 3
            and norm(rig.rest[chain[0]] - rig.rest[wrist]) < rig.lengths[chain[1]]
        ):
            del chain[0]
        is_long = len(chain) > 2 or (len(chain) == 2 and chain[1] not in rig.ends)
        if is_long and min(rig.lengths[joint] for joint in chain[1:3]) > 0:
            found |= {f"{side}{finger}{number}": j for number, j in enumerate(chain[:3], 1)}
    return found
