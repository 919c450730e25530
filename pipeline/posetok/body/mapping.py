"""How a source's points become a body's joints. One table of rules serves every human source."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from posetok.body.body import H36M17, Body
from posetok.body.hierarchy import hierarchy_points
from posetok.body.markers import BELOW_PELVIS, Pelvis, marker_points, weighted_sum
from posetok.body.names import (
    Points,
    Weights,
    blend,
    by_prefix,
    finger_points,
    named_points,
    plain_name,
    rig_points,
    without_false_shoulders,
)
from posetok.body.rig import Rig, some_of
from posetok.body.rotations import Array, multiply, rotate, swing_between
from posetok.errors import DataError

# A source point by index or name, the mean of several, or their weighted sum.
JointRule = int | str | list[int | str] | dict[str, float]


_LIMBS = [f"{s}_{part}" for part in ("hip", "knee", "shoulder", "elbow", "wrist") for s in "lr"]
_ANKLES = ["l_ankle", "r_ankle"]
# For each joint, the first rule that can be met wins. A name takes a source point that no earlier
# joint took, so "head" is the head's top beside a nose, and stands in for the nose in SMPL.
# Weights apply to earlier joints, or else to source points. A joint without rules needs a point
# of its own name.
RULES: dict[str, tuple[str | dict[str, float], ...]] = {
    **{joint: (joint,) for joint in _LIMBS},
    "l_ankle": ("l_ankle", "l_foot"),
    "r_ankle": ("r_ankle", "r_foot"),
    "pelvis": ("pelvis", "mid_hip", "c_hip", "hip", "hips", "root", {"l_hip": 0.5, "r_hip": 0.5}),
    "thorax": ("thorax", "neck", {"l_shoulder": 0.5, "r_shoulder": 0.5}),
    "spine": ("mid_spine", "spine2", "spine", {"pelvis": 0.5, "thorax": 0.5}),
    "nose": ("nose", "neck_base", "neck_nose", "neck", "head", {"thorax": 1.3, "pelvis": -0.3}),
    "head_top": (
        "head_top",
        "head",
        {"l_ear": 0.8, "r_ear": 0.8, "thorax": -0.6},
        {"nose": 1.8, "thorax": -0.8},
    ),
    "neck": ("neck", "thorax", {"l_shoulder": 0.5, "r_shoulder": 0.5}),
    "head": (
        "head",
        {"l_ear": 0.5, "r_ear": 0.5},
        "nose",
        "head_top",
        {"neck": 1.2, "pelvis": -0.2},
    ),
    "spine2": ("spine2", "spine", {"pelvis": 0.53, "neck": 0.47}),
    "spine1": ("spine1", {"pelvis": 0.55, "spine2": 0.45}),
    "spine3": ("spine3", {"spine2": 0.79, "neck": 0.21}, {"pelvis": 0.42, "neck": 0.58}),
    **{f"{s}_collar": (f"{s}_collar", {"neck": 0.55, f"{s}_shoulder": 0.45}) for s in "lr"},
    **{f"{s}_foot": (f"{s}_foot", f"{s}_foot_index", f"{s}_big_toe", f"{s}_toe") for s in "lr"},
}
_FEWEST_LIMB_JOINTS = 4  # of a part of a person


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
        is_limb = self.body.bends[parent].any() and self.body.kinds[joint] != "finger"
        return bool(self.rig and is_end and self.weights[parent] and not is_limb)

    @property
    def lacks(self) -> list[int]:
        """The finger joints that the source does not have."""
        return [joint for joint in self.absent if self.body.kinds[joint] == "finger"]

    def positions(self, points: Array, rotations: Array | None = None) -> Array:
        """(T, points, 3) to (T, J, 3). A joint is NaN exactly when one of its sources is."""
        if self.pelvis:
            below = self.pelvis.below(points).astype(points.dtype)
            points = np.concatenate([points, below[:, None]], axis=1)
        joints = points[:, [next(iter(weights), 0) for weights in self.weights]]
        for joint, weights in enumerate(self.weights):
            if len(weights) != 1:
                joints[:, joint] = weighted_sum(points, weights) if weights else np.nan
        if rotations is not None:
            for joint, offset in self.riders.items():
                parent = self.body.parents[joint]
                joints[:, joint] = joints[:, parent] + rotate(
                    self._turned(rotations, parent), offset
                )
        return joints

    def rotations(self, points: Array, rotations: Array) -> Array:
        """The points' (T, points, 4) to the joints' (T, J, 4), away from `rest`."""
        turned = self._turned(rotations, slice(None)).astype(rotations.dtype)
        turned[:, np.less(self.carriers, 0)] = np.nan
        if self.rest is not None:
            # A bone that spans several of the rig's, or slides, is aimed at its end.
            links = [(j, each[0]) for j, each in enumerate(self.body.children) if len(each) == 1]
            starts, ends = np.transpose(links)
            joints, own = self.positions(points, rotations), turned[:, starts]
            bones = rotate(own, (self.rest[ends] - self.rest[starts]).astype(own.dtype))
            aims = swing_between(bones, joints[:, ends] - joints[:, starts])
            turned[:, starts] = np.where(np.isnan(aims), own, multiply(aims, own))
        return turned

    def _turned(self, rotations: Array, joints: int | slice) -> Array:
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
    return [index for index in weights if index != BELOW_PELVIS]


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
    """Find the body's joints among named points. The user's own rules come before RULES.

    `seen`, the share of frames that have each point, and `mirrored` matter only to markers.
    """
    if not (own_rules or rig or seen or mirrored):
        return _map_by_names(tuple(names), body)
    return _map(tuple(names), own_rules or {}, body, rig, seen, mirrored)


def people(names: Sequence[str]) -> list[str]:
    """The prefixes, such as `Anna:`, under which the names hold all of a person's limbs."""
    readings = _readings(names, None, False)
    return list(dict.fromkeys(p for p, points, _ in readings if all(_apply(points, {}, H36M17))))


@lru_cache(maxsize=32)
def _map_by_names(names: tuple[str, ...], body: Body) -> JointMap:
    return IDENTITY if names == body.joints and body is H36M17 else _map(names, {}, body)


def _map(
    names: tuple[str, ...],
    own_rules: Mapping[str, JointRule],
    body: Body,
    rig: Rig | None = None,
    seen: Sequence[float] | None = None,
    mirrored: bool = False,
) -> JointMap:
    if foreign := [joint for joint in own_rules if joint not in body.joints]:
        raise DataError(f"source.joints maps {', '.join(foreign)}, which {body.name} does not have")
    plain = named_points(dict(enumerate(names)))
    own = {joint: _own_weights(rule, names, plain) for joint, rule in own_rules.items()}
    if not body.has_standard_joints:
        return _map_to_table(names, own, body, rig)

    def limbs(weights: tuple[Weights, ...]) -> int:
        return sum(bool(weights[body.joints.index(joint)]) for joint in (*_LIMBS, *_ANKLES))

    known = hierarchy_points(rig, range(len(names))) if rig else {}
    readings: list[tuple[str, tuple[Weights, ...], Pelvis | None]]
    readings = [("", _apply(known or without_false_shoulders(plain), own, body), None)]
    if limbs(readings[0][1]) < len(_LIMBS + _ANKLES):
        others = _readings(names, seen, mirrored)
        readings += [(prefix, _apply(points, own, body), at) for prefix, points, at in others]
    most = max(limbs(weights) for _, weights, _ in readings)
    best = {prefix: (w, at) for prefix, w, at in reversed(readings) if limbs(w) == most}
    prefix = next(prefix for prefix, *_ in readings if prefix in best)
    weights, pelvis = best[prefix]
    found = dict(zip(body.joints, weights, strict=True))
    has_trunk = any(found[f"l_{part}"] and found[f"r_{part}"] for part in ("hip", "shoulder"))
    is_misread = most < len(_LIMBS + _ANKLES) and _is_misread(found, rig)
    if most < _FEWEST_LIMB_JOINTS or not has_trunk or is_misread:
        lacking = [joint for joint in body.joints if joint in _LIMBS + _ANKLES and not found[joint]]
        raise DataError(
            f"found no {', '.join(lacking)} among the points {', '.join(names[:70])}. Map them "
            "under [source.joints] in the config, by name or index"
            + (". If it is no person, give --body a table from `posetok body`" if rig else "")
        )
    if len(best) > 1 and "" not in best and any(other != weights for other, _ in best.values()):
        raise DataError(
            f"it names a whole body after each of {', '.join(map(repr, reversed(best)))}. Save one "
            "in each file, or choose its points under [source.joints] in the config"
        )
    return JointMap(_with_fingers(found, names, prefix, body), names, body, pelvis, rig)


def _is_misread(found: dict[str, Weights], rig: Rig | None) -> bool:
    """Whether the limbs' joints that were not found must be there, under names that we do not know.

    So it is with a knee that has no hip, or a rig with joints that belong to nothing found.
    """
    ends = (("hip", "knee"), ("shoulder", "elbow"))
    if any(found[f"{s}_{low}"] and not found[f"{s}_{top}"] for top, low in ends for s in "lr"):
        return True
    if rig is None:
        return False
    lines = (rig.line(point) for weights in found.values() for point in weights)
    tips = (found.get(tip, {}) for tip in ("l_wrist", "r_wrist", *_ANKLES, "nose", "head"))
    beyond = (rig.below(point) for weights in tips if len(weights) == 1 for point in weights)
    return len(rig.names) - len(rig.ends.union(*lines, *beyond)) > 1


def _with_fingers(
    found: dict[str, Weights], names: tuple[str, ...], prefix: str, body: Body
) -> tuple[Weights, ...]:
    """A hand tracker has an origin of its own, so its fingers are moved to the body's wrist."""
    unprefixed = {
        i: re.sub(r"(?i)[\W_]*pos(?:itions?)?$", "", n.removeprefix(prefix))
        for i, n in enumerate(names)
    }
    for hand in body.hands:
        wrist = body.joints[hand.wrist]
        points = finger_points(named_points(unprefixed), wrist[0])
        root = points.get(f"{wrist[0]}handroot")
        found[wrist] = found[wrist] or root or {}
        shift = [(found[wrist], 1.0), (root, -1.0)] if root and root != found[wrist] else []
        for finger in hand.fingers:
            chain = [body.joints[joint] for joint in finger]
            is_named = all(plain_name(joint) in points for joint in chain)
            if is_named and (shift or not any(map(found.get, chain))):
                found |= {j: blend([(points[plain_name(j)], 1.0), *shift]) for j in chain}
    return tuple(found.values())


def _map_to_table(
    names: tuple[str, ...], own: dict[str, Weights], body: Body, rig: Rig | None
) -> JointMap:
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
    names: Sequence[str], seen: Sequence[float] | None, mirrored: bool
) -> Iterator[tuple[str, Points, Pelvis | None]]:
    """What the names could mean: after each prefix, as markers and as a rig's joints."""
    for prefix, rest in by_prefix(names).items():
        points = named_points(rest)
        if markers := marker_points(points, seen, mirrored):
            yield prefix, *markers
        yield prefix, rig_points(points), None


def _apply(points: Points, own: dict[str, Weights], body: Body) -> tuple[Weights, ...]:
    """The weights of the body's joints; empty for those that no rule could make."""
    found = dict(own)
    for joint in (joint for joint in (*RULES, *body.joints) if joint in body.joints):
        for rule in RULES.get(joint, (joint,)):
            if joint not in found and (weights := _weights(rule, points, found)):
                found[joint] = weights
    return tuple(found.get(joint, {}) for joint in body.joints)


def _weights(
    rule: str | dict[str, float], points: Points, found: dict[str, Weights]
) -> Weights | None:
    if isinstance(rule, str):
        weights = points.get(plain_name(rule))
        return None if weights in found.values() else weights
    terms = [(found.get(name) or points.get(plain_name(name), {}), w) for name, w in rule.items()]
    return blend(terms) if all(weights for weights, _ in terms) else None


def _own_weights(rule: JointRule, names: Sequence[str], points: Points) -> Weights:
    if isinstance(rule, dict):
        terms = list(rule.items())
    else:
        listed = rule if isinstance(rule, list) else [rule]
        terms = [(str(point), 1 / len(listed)) for point in listed]

    def index_of(point: str) -> int:
        numbered = re.fullmatch(r"-?\d+", point)
        index = int(point) if numbered else next(iter(points.get(plain_name(point), [-1])))
        if not 0 <= index < len(names):
            raise DataError(
                f"source.joints uses {point!r}, but the file's {len(names)} points, "
                f"counted from 0, are {', '.join(names[:70])}"
            )
        return index

    return blend(({index_of(point): 1.0}, weight) for point, weight in terms)
