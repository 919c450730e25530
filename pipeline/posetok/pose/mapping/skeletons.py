"""Other skeletons, and how their points become H36M's 17 joints.

A skeleton is a list of point names. One table of rules serves them all, and named markers too.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.body import H36M17, Body

Skeleton = Literal["h36m17", "coco17", "smpl22", "smpl24", "mediapipe33"]
# A source point by index or name, the mean of several, or their weighted sum.
JointRule = int | str | list[int | str] | dict[str, float]


def _pairs(parts: str) -> tuple[str, ...]:
    return tuple(f"{side}_{part}" for part in parts.split() for side in "lr")


_SMPL22 = (
    *("pelvis", *_pairs("hip"), "spine1", *_pairs("knee"), "spine2", *_pairs("ankle"), "spine3"),
    *(*_pairs("foot"), "neck", *_pairs("collar"), "head", *_pairs("shoulder elbow wrist")),
)
SKELETONS: dict[Skeleton, tuple[str, ...]] = {
    "h36m17": H36M17.joints,
    "coco17": ("nose", *_pairs("eye ear shoulder elbow wrist hip knee ankle")),
    "smpl22": _SMPL22,
    "smpl24": (*_SMPL22, *_pairs("hand")),
    "mediapipe33": (
        *("nose", "l_eye_inner", "l_eye", "l_eye_outer", "r_eye_inner", "r_eye", "r_eye_outer"),
        *_pairs("ear mouth shoulder elbow wrist pinky index thumb hip knee ankle heel foot_index"),
    ),
}

# For each joint, the first rule that can be met wins. A name takes a source point that no earlier
# joint took, so "head" is the head's top beside a nose, and stands in for the nose in SMPL.
# Weights apply to earlier joints, or else to source points.
RULES: dict[str, tuple[str | dict[str, float], ...]] = {
    **{joint: (joint,) for joint in _pairs("hip knee shoulder elbow wrist")},
    "l_ankle": ("l_ankle", "l_foot"),
    "r_ankle": ("r_ankle", "r_foot"),
    "pelvis": ("pelvis", "mid_hip", "c_hip", "hip", "hips", "root", {"l_hip": 0.5, "r_hip": 0.5}),
    "thorax": ("thorax", "neck", {"l_shoulder": 0.5, "r_shoulder": 0.5}),
    "spine": ("spine2", "spine", {"pelvis": 0.5, "thorax": 0.5}),
    "nose": ("nose", "neck_base", "neck_nose", "neck", "head", {"thorax": 1.3, "pelvis": -0.3}),
    "head_top": (
        "head_top",
        "head",
        {"l_ear": 0.8, "r_ear": 0.8, "thorax": -0.6},
        {"nose": 1.8, "thorax": -0.8},
    ),
}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """One spelling for `LHip`, `left_hip`, `Hip_L` and the like."""
    name = re.sub(r"^(.+?)(?:[\W_]+([lr])|[\W_]*(?:(l)eft|(r)ight))$", r"\2\3\4\1", name.lower())
    return re.sub(r"^(?:(l)eft|(r)ight)", r"\1\2", re.sub(r"[\W_]", "", name))


@dataclass(frozen=True)
class JointMap:
    """For each H36M joint, the weight of each source point that it is made from."""

    weights: tuple[dict[int, float], ...]
    body: Body = H36M17
    since: int = 1  # the readers' version from which these names are mapped as they are now

    def positions(self, points: NDArray) -> NDArray:
        """(T, points, 3) to (T, 17, 3). A joint is NaN exactly when one of its sources is."""
        joints = points[:, [next(iter(weights)) for weights in self.weights]]
        for joint, weights in enumerate(self.weights):
            if len(weights) > 1:
                joints[:, joint] = sum(np.float64(w) * points[:, i] for i, w in weights.items())
        return joints

    def confidence(self, scores: NDArray) -> NDArray:
        """(T, points) to (T, 17). A joint is as sure as the least sure of its sources."""
        return np.stack([scores[:, list(weights)].min(axis=1) for weights in self.weights], axis=1)


IDENTITY = JointMap(tuple({joint: 1.0} for joint in range(len(H36M17.joints))))


def map_joints(
    names: Sequence[str], own_rules: Mapping[str, JointRule] | None = None, body: Body = H36M17
) -> JointMap:
    """Find the body's joints among named points. The user's own rules come before RULES."""
    return _map_joints(names, own_rules, body) if own_rules else _map_by_rules(tuple(names), body)


@lru_cache(maxsize=32)
def _map_by_rules(names: tuple[str, ...], body: Body) -> JointMap:
    return IDENTITY if names == body.joints == H36M17.joints else _map_joints(names, {}, body)


def _map_joints(names: Sequence[str], own_rules: Mapping[str, JointRule], body: Body) -> JointMap:
    points: dict[str, int] = {}
    for index, name in enumerate(names):
        points.setdefault(plain_name(name), index)
    found = {joint: _own_weights(rule, names, points) for joint, rule in own_rules.items()}
    for joint, rules in (RULES if body is H36M17 else {j: (j,) for j in body.joints}).items():
        for rule in rules:
            if joint not in found and (weights := _weights(rule, points, found)):
                found[joint] = weights
    if lacking := [joint for joint in body.joints if joint not in found]:
        raise DataError(
            f"found no {', '.join(lacking)} among the points {', '.join(names[:70])}. "
            "Map them under [source.joints] in the config, by name or index"
        )
    return JointMap(tuple(found[joint] for joint in body.joints), body)


def _weights(
    rule: str | dict[str, float], points: dict[str, int], found: dict[str, dict[int, float]]
) -> dict[int, float] | None:
    if isinstance(rule, str):
        index = points.get(plain_name(rule))
        return None if index is None or {index: 1.0} in found.values() else {index: 1.0}
    total: dict[int, float] = {}
    for name, weight in rule.items():
        if name not in found and plain_name(name) not in points:
            return None
        for index, share in (found.get(name) or {points[plain_name(name)]: 1.0}).items():
            total[index] = total.get(index, 0) + weight * share
    return total


def _own_weights(rule: JointRule, names: Sequence[str], points: dict[str, int]) -> dict[int, float]:
    if isinstance(rule, dict):
        terms = list(rule.items())
    else:
        listed = rule if isinstance(rule, list) else [rule]
        terms = [(str(point), 1 / len(listed)) for point in listed]
    total: dict[int, float] = {}
    for point, weight in terms:
        index = int(point) if re.fullmatch(r"-?\d+", point) else points.get(plain_name(point), -1)
        if not 0 <= index < len(names):
            raise DataError(
                f"source.joints uses {point!r}, but the file's {len(names)} points, "
                f"counted from 0, are {', '.join(names[:70])}"
            )
        total[index] = total.get(index, 0) + weight
    return total
