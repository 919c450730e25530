"""How a source's points become a body's joints, by the rules in names.toml."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from operator import methodcaller
from typing import Any

import numpy as np

from posetok.body import names as naming
from posetok.body.body import H36M17, Body, Rig, some_of
from posetok.body.names import Points, Weights, blend, named_points, plain_name, weighted_sum
from posetok.body.rotations import Array, aimed, cross, multiply, norm, normalized, rotate
from posetok.errors import DataError

# A source point by index or name, the mean of several, or their weighted sum.
JointRule = int | str | list[int | str] | dict[str, float]
_Way = str | dict[str, float]  # a point's name, or the weights of places

_LIMB_PARTS = ("hip", "knee", "ankle", "shoulder", "elbow", "wrist")
_LIMBS = {f"{side}_{part}" for part in _LIMB_PARTS for side in "lr"}
_FEWEST_LIMB_JOINTS = 4  # of a part of a person
_NEARLY_AS_OFTEN = 0.9
_HEAD = ("nose", "head", "head_top")
_BELOW_PELVIS = -1  # the index of the one point that is no weighted sum


@dataclass(frozen=True)
class Pelvis:
    """The markers around a pelvis. They lie in a plane, and the hip joints lie under it."""

    markers: tuple[Weights, ...]  # left front, right front, back
    mirrored: bool
    has_one_arm: bool  # whose markers name no side

    def below(self, points: Array) -> Array:
        """One pelvis width under the middle of the two front markers."""
        left, right, back = (weighted_sum(points, each) for each in self.markers)
        front = (left + right) / 2
        down = normalized(cross(left - right, front - back)) * (-1 if self.mirrored else 1)
        return np.asarray(front + down * norm(left - right)[:, None], points.dtype)


@dataclass(frozen=True, eq=False)
class JointMap:
    """`rest`, `turns` and `riders` are found from the motion; see `calibrated`."""

    weights: tuple[Weights, ...]  # for each of the body's joints; empty if the source lacks it
    names: tuple[str, ...]  # of the source's points
    body: Body = H36M17
    pelvis: Pelvis | None = None  # if the points are markers on the skin
    rig: Rig | None = None
    rest: Array | None = None  # (J, 3): the source in a T-pose; None if that is the body's own
    turns: Array | None = None  # (J, 4): a joint's rotation is its carrier's, multiplied by this
    riders: Mapping[int, Array] = field(default_factory=dict)  # offsets that rotations place

    @cached_property
    def carriers(self) -> list[int]:
        """For each joint, the source's point whose rotation it takes; -1 if there is none."""
        shared = self.rig.shared_line if self.rig else list
        carriers = [(shared(weights) or [-1])[-1] for weights in self.weights]
        for joint in self.riders:
            if not self.body.children[joint]:
                carriers[joint] = carriers[self.body.parents[joint]]
        return carriers

    @property
    def absent(self) -> list[int]:
        """The joints that are NaN in every frame."""
        return [j for j, weights in enumerate(self.weights) if not (weights or self.is_added(j))]

    def is_added(self, joint: int) -> bool:
        """Whether it is a toe, or the like, that a rig lacks and its parent's rotation places."""
        parent = self.body.parents[joint]
        is_end = not (self.body.children[joint] or self.weights[joint])
        is_limb = self.body.bends[parent].any() and not self.body.is_finger[joint]
        return bool(self.rig and is_end and self.weights[parent] and not is_limb)

    @property
    def lacks(self) -> list[int]:
        """The finger joints that the source does not have."""
        return [joint for joint in self.absent if self.body.is_finger[joint]]

    @property
    def guessed(self) -> list[int]:
        """The joints of a head that has no point of its own, and only continues the trunk."""
        is_head = np.isin(self.body.joints, _HEAD) & self.body.has_standard_joints
        trunk = set().union(*compress(self.weights, ~is_head))
        return [j for j, own in enumerate(self.weights) if is_head[j] and own and {*own} <= trunk]

    def positions(self, points: Array, rotations: Array | None = None) -> Array:
        """(T, points, 3) to (T, J, 3). A joint is NaN exactly when one of its sources is."""
        if self.pelvis:
            points = np.concatenate([points, self.pelvis.below(points)[:, None]], axis=1)
        joints = points[:, [next(iter(weights), 0) for weights in self.weights]]
        for joint, weights in enumerate(self.weights):
            if len(weights) != 1:
                joints[:, joint] = weighted_sum(points, weights) if weights else np.nan
        for joint, offset in self.riders.items() if rotations is not None else ():
            parent = self.body.parents[joint]
            joints[:, joint] = joints[:, parent] + rotate(self._turned(rotations, parent), offset)
        return joints

    def rotations(self, points: Array, rotations: Array) -> Array:
        """The points' (T, points, 4) to the joints' (T, J, 4), away from `rest`."""
        turned = self._turned(rotations, slice(None)).astype(rotations.dtype)
        turned[:, np.less(self.carriers, 0)] = np.nan
        if self.rest is not None:
            # A bone that spans several of the rig's, or slides, is aimed at its end.
            links = [(j, each[0]) for j, each in enumerate(self.body.children) if len(each) == 1]
            starts, ends = np.transpose(links)
            joints = self.positions(points, rotations)
            offsets = (self.rest[ends] - self.rest[starts]).astype(turned.dtype)
            bones = joints[:, ends] - joints[:, starts]
            turned[:, starts] = aimed(turned[:, starts], offsets, bones)
        return turned

    def _turned(self, rotations: Any, joints: int | slice) -> Array:
        own = rotations[:, self.carriers[joints]]
        return own if self.turns is None else multiply(own, self.turns[joints])

    def confidence(self, scores: Array) -> Array:
        """(T, points) to (T, J). A joint is as sure as the least sure of its sources."""
        return np.stack([scores[:, _sources(w) or [0]].min(axis=1) for w in self.weights], axis=1)

    def used(self) -> list[int]:
        return sorted({index for weights in self.weights for index in _sources(weights)})

    def origins(self) -> dict[str, str]:
        """For each joint, the source's points that it comes from, in words."""
        origins = {}
        for at, (joint, weights) in enumerate(zip(self.body.joints, self.weights, strict=True)):
            otherwise = "carried by its parent" if self.is_added(at) else "not in the file"
            names = [self.names[index] for index in _sources(weights)] or [otherwise]
            how = "the mean of" if len(set(weights.values())) == 1 else "derived from"
            origins[joint] = names[0] if len(names) == 1 else f"{how} {', '.join(names)}"
        return origins


def _sources(weights: Weights) -> list[int]:
    return [index for index in weights if index != _BELOW_PELVIS]


IDENTITY = JointMap(tuple({joint: 1.0} for joint in range(len(H36M17.joints))), H36M17.joints)


def map_joints(
    names: Sequence[str],
    own_rules: Mapping[str, JointRule] | None = None,
    body: Body = H36M17,
    *,
    rig: Rig | None = None,
    seen: Sequence[float] | None = None,
    mirrored: bool = False,
) -> JointMap:
    """Find the body's joints among named points. The user's own rules come before ours.

    `seen`, the share of frames that have each point, and `mirrored` matter only to markers.
    """
    names = tuple(names)
    if names == body.joints and body is H36M17 and not (own_rules or rig):
        return IDENTITY
    own = {joint: _own_weights(rule, names) for joint, rule in (own_rules or {}).items()}
    if foreign := [joint for joint in own if joint not in body.joints]:
        raise DataError(f"source.joints maps {', '.join(foreign)}, which {body.name} does not have")
    if not body.has_standard_joints:
        return _map_to_table(names, own, body, rig)
    points = naming.hierarchy_points(rig, range(len(names))) if rig else {}
    points = points or naming.without_false_shoulders(named_points(dict(enumerate(names))))
    readings: list[tuple[str, Points, Pelvis | None]] = [("", _joints(points, own, body), None)]
    if _LIMBS - readings[0][1].keys():
        readings += _readings(names, own, body, seen, mirrored)
    most = max(len(_LIMBS & found.keys()) for _, found, _ in readings)
    best = [reading for reading in readings if len(_LIMBS & reading[1].keys()) == most]
    prefix, found, pelvis = best[0]
    lacking = [joint for joint in body.joints if joint in _LIMBS and joint not in found]
    if lacking and (most < _FEWEST_LIMB_JOINTS or _is_misread(found, rig)):
        raise DataError(
            f"found no {', '.join(lacking)} among the points {', '.join(names[:70])}. Map them "
            "under [source.joints] in the config, by name or index"
            + (". If it is no person, make its body's table with `posetok body`" if rig else "")
        )
    if prefix and any(start != prefix and other != found for start, other, _ in best):
        prefixes = ", ".join(dict.fromkeys(repr(start) for start, *_ in best))
        raise DataError(
            f"it names a whole body after each of {prefixes}. Save one in each file, or choose its "
            "points under [source.joints] in the config"
        )
    _add_fingers(found, [name.removeprefix(prefix) for name in names], body)
    return JointMap(tuple(found.get(joint, {}) for joint in body.joints), names, body, pelvis, rig)


def people(names: Sequence[str]) -> list[str]:
    """The prefixes, such as `Anna:`, under which the names hold all of a person's limbs."""
    readings = _readings(names, {}, H36M17, None, False)
    return list(dict.fromkeys(prefix for prefix, found, _ in readings if found.keys() >= _LIMBS))


def _is_misread(found: Points, rig: Rig | None) -> bool:
    """Whether the limbs' joints that were not found must be there, under names that we do not know.

    So it is without a trunk, with a knee that has no hip, or if a rig has joints left over.
    """
    ends = (("hip", "knee"), ("shoulder", "elbow"))
    has_trunk = any(f"l_{top}" in found and f"r_{top}" in found for top, _ in ends)
    is_loose = any(f"{s}_{b}" in found and f"{s}_{a}" not in found for a, b in ends for s in "lr")
    if is_loose or not has_trunk or rig is None:
        return is_loose or not has_trunk
    lines = (rig.line(point) for weights in found.values() for point in weights)
    tips = [w for name, w in found.items() if name.endswith(("wrist", "ankle", "nose", "head"))]
    beyond = (rig.below(point) for weights in tips if len(weights) == 1 for point in weights)
    return len(rig.names) - len(rig.ends.union(*lines, *beyond)) > 1


def _add_fingers(found: Points, names: list[str], body: Body) -> None:
    """A hand tracker has an origin of its own, so its fingers are moved to the body's wrist."""
    for hand in body.hands:
        points = named_points(dict(enumerate(map(naming.finger_name, names))))
        wrist = body.joints[hand.wrist]
        root = points.get(f"{wrist[0]}handroot", {})
        found.setdefault(wrist, root)
        shift = [(found[wrist], 1.0), (root, -1.0)] if root and root != found[wrist] else []
        for finger in hand.fingers:
            chain = {body.joints[j]: points.get(plain_name(body.joints[j]), {}) for j in finger}
            if all(chain.values()) and (shift or not chain.keys() & found.keys()):
                found |= {joint: blend([(point, 1.0), *shift]) for joint, point in chain.items()}


def _map_to_table(names: tuple[str, ...], own: Points, body: Body, rig: Rig | None) -> JointMap:
    """A table's joints are found by the names that they have in its source, or by their own."""
    is_own = not rig and set(body.joints) <= set(names)
    at = {name: index for index, name in reversed(list(enumerate(names)))}
    wanted = dict(zip(body.joints, body.joints if is_own else body.source_names, strict=True))
    if rig and body.source and not own and (problem := rig.differences(body.source.rig)):
        raise other_skeleton(body, problem)
    if lacking := [name for joint, name in wanted.items() if name not in at and joint not in own]:
        raise other_skeleton(body, f"it lacks {some_of(lacking)}")
    weights = tuple(own.get(joint) or {at[name]: 1.0} for joint, name in wanted.items())
    turns = body.source.turns if body.source and not is_own else None
    return JointMap(weights, names, body, rig=rig, turns=turns)


def other_skeleton(body: Body, problem: str) -> DataError:
    return DataError(
        f"its skeleton is not that of the body {body.name}: {problem}. Give it a table of its own, "
        "which `posetok body` makes"
    )


def _readings(
    names: Sequence[str], own: Points, body: Body, seen: Sequence[float] | None, mirrored: bool
) -> Iterator[tuple[str, Points, Pelvis | None]]:
    """The joints that the names could give: after each prefix, as markers and as a rig's joints."""
    for prefix, rest in naming.by_prefix(names).items():
        points = named_points(rest)
        around = _derived(_RULES["pelvis_markers"], points, {}, seen)
        if len(around) == 3:
            below = {"below": {_BELOW_PELVIS: 1.0}}
            found = _derived(_RULES["markers"], points, around | below, seen)
            if is_armless := not {"l_elbow", "r_elbow"} & found.keys():
                found |= _derived(_RULES["one_arm_markers"], points, {}, seen)
            centres = {plain_name(place): weights for place, weights in found.items()}
            pelvis = Pelvis(tuple(around.values()), mirrored, is_armless)
            yield prefix, _joints(centres, own, body), pelvis
        yield prefix, _joints(naming.rig_points(points), own, body), None


def _joints(points: Points, own: Points, body: Body) -> Points:
    """Those of the body's joints that a rule can make."""
    order = (joint for joint in (*_RULES["joints"], *body.joints) if joint in body.joints)
    return _derived({joint: _RULES["joints"].get(joint, [joint]) for joint in order}, points, own)


def _derived(
    rules: dict[str, list[_Way]], points: Points, known: Points, seen: Sequence[float] | None = None
) -> Points:
    """The known places, and each other one by the first of its ways that can be met."""
    found = dict(known)

    def weights_of(way: _Way) -> Weights | None:
        if isinstance(way, str):
            weights = points.get(plain_name(way))
            return None if weights in found.values() else weights
        terms = [(found.get(name) or points.get(plain_name(name), {}), way[name]) for name in way]
        return blend(terms) if all(weights for weights, _ in terms) else None

    for place in (place for place in rules if place not in known):
        ways = list(filter(None, map(weights_of, rules[place])))
        # Inner knee markers and the like are often labelled, but taken off before the trial.
        shares = [min(seen[point] for point in _sources(way)) if seen else 1 for way in ways]
        if enough := _NEARLY_AS_OFTEN * max(shares, default=0):
            found[place] = ways[[share >= enough for share in shares].index(True)]
    return found


def _parsed(rules: dict[str, list[_Way]]) -> dict[str, list[_Way]]:
    """With a rule for each side, and each way by itself."""
    parsed: dict[str, list[_Way]] = {}
    for place, choices in rules.items():
        for sides in ("lr", "rl") if "@" in place else ("lr",):
            sided = methodcaller("translate", str.maketrans("@~", sides))
            ways = parsed[sided(place)] = []
            for choice in choices:
                if isinstance(choice, dict):
                    ways.append({sided(name): share for name, share in choice.items()})
                else:
                    means = [way.split("+") for way in sided(choice).split()]
                    ways += [dict.fromkeys(m, 1 / len(m)) if m[1:] else m[0] for m in means]
    return parsed


_RULES = {kind: _parsed(rules) for kind, rules in naming.NAMES["rules"].items()}


def _own_weights(rule: JointRule, names: Sequence[str]) -> Weights:
    points, terms = named_points(dict(enumerate(names))), []
    for name in (listed := rule if isinstance(rule, list | dict) else [rule]):
        is_index = re.fullmatch(r"-?\d+", str(name))
        index = int(name) if is_index else min(points.get(plain_name(str(name)), [-1]))
        if not 0 <= index < len(names):
            raise DataError(
                f"source.joints uses '{name}', but the file's {len(names)} points, "
                f"counted from 0, are {', '.join(names[:70])}"
            )
        terms.append(({index: 1.0}, rule[str(name)] if isinstance(rule, dict) else 1 / len(listed)))
    return blend(terms)
