"""How named points become a body's joints. One table of rules serves every source."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from posetok.body.body import H36M17, Body
from posetok.body.mapping.joint_map import JointMap, Pelvis, Points, Weights, blend
from posetok.body.mapping.markers import marker_points
from posetok.body.mapping.names import (
    by_prefix,
    named_points,
    plain_name,
    rig_points,
    without_false_shoulders,
)
from posetok.errors import DataError

# A source point by index or name, the mean of several, or their weighted sum.
JointRule = int | str | list[int | str] | dict[str, float]


_LIMBS = [f"{s}_{part}" for part in ("hip", "knee", "shoulder", "elbow", "wrist") for s in "lr"]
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
    "spine": ("spine2", "spine", {"pelvis": 0.5, "thorax": 0.5}),
    "nose": ("nose", "neck_base", "neck_nose", "neck", "head", {"thorax": 1.3, "pelvis": -0.3}),
    "head_top": (
        "head_top",
        "head",
        {"l_ear": 0.8, "r_ear": 0.8, "thorax": -0.6},
        {"nose": 1.8, "thorax": -0.8},
    ),
}


IDENTITY = JointMap(tuple({joint: 1.0} for joint in range(len(H36M17.joints))), H36M17.joints)
_COLLARS_TOLD_APART = 2  # the readers' version


def map_joints(
    names: Sequence[str],
    own_rules: Mapping[str, JointRule] | None = None,
    body: Body = H36M17,
    *,
    known: Points | None = None,
    seen: Sequence[float] | None = None,
    mirrored: bool = False,
) -> JointMap:
    """Find the body's joints among named points. The user's own rules come before RULES.

    `known` holds the joints that a rig's hierarchy has told apart. `seen`, the share of frames
    that have each point, and `mirrored` matter only to markers.
    """
    if not (own_rules or known or seen or mirrored):
        return _map_by_names(tuple(names), body)
    return _map(tuple(names), own_rules or {}, body, known, seen, mirrored)


def people(names: Sequence[str]) -> list[str]:
    """The prefixes, such as `Anna:`, under which the names hold all of a person's limbs."""
    readings = _readings(names, None, False)
    return list(dict.fromkeys(p for p, points, _ in readings if not _apply(points, {}, H36M17)[1]))


@lru_cache(maxsize=32)
def _map_by_names(names: tuple[str, ...], body: Body) -> JointMap:
    return IDENTITY if names == body.joints == H36M17.joints else _map(names, {}, body)


def _map(
    names: tuple[str, ...],
    own_rules: Mapping[str, JointRule],
    body: Body,
    known: Points | None = None,
    seen: Sequence[float] | None = None,
    mirrored: bool = False,
) -> JointMap:
    if foreign := [joint for joint in own_rules if joint not in body.joints]:
        raise DataError(f"source.joints maps {', '.join(foreign)}, which {body.name} does not have")
    plain = named_points(dict(enumerate(names)))
    own = {joint: _own_weights(rule, names, plain) for joint, rule in own_rules.items()}
    weights, lacking = _apply(known or without_false_shoulders(plain), own, body)
    if not lacking:
        corrected = not known and weights != _apply(plain, own, body)[0]
        return JointMap(weights, names, body, since=_COLLARS_TOLD_APART if corrected else 1)
    whole: dict[str, JointMap] = {}
    for prefix, points, pelvis in _readings(names, seen, mirrored):
        weights, absent = _apply(points, own, body)
        lacking = min(lacking, absent, key=len)
        if not absent:
            whole.setdefault(prefix, JointMap(weights, names, body, pelvis))
    if len(whole) > 1 and "" not in whole:
        raise DataError(
            f"it names a whole body after each of {', '.join(map(repr, whole))}. Save one in "
            "each file, or choose its points under [source.joints] in the config"
        )
    if not whole:
        fewer = "" if body is H36M17 else f", or leave out --body {body.name}"
        raise DataError(
            f"found no {', '.join(lacking)} among the points {', '.join(names[:70])}. "
            f"Map them under [source.joints] in the config, by name or index{fewer}"
        )
    return next(iter(whole.values()))


def _readings(
    names: Sequence[str], seen: Sequence[float] | None, mirrored: bool
) -> Iterator[tuple[str, Points, Pelvis | None]]:
    """What the names could mean: after each prefix, as markers and as a rig's joints."""
    for prefix, rest in by_prefix(names).items():
        points = named_points(rest)
        if markers := marker_points(points, seen, mirrored):
            yield prefix, *markers
        yield prefix, rig_points(points), None


def _apply(
    points: Points, own: dict[str, Weights], body: Body
) -> tuple[tuple[Weights, ...], list[str]]:
    """The weights of the body's joints, and the joints that no rule could make."""
    found = dict(own)
    for joint in (joint for joint in (*RULES, *body.joints) if joint in body.joints):
        for rule in RULES.get(joint, (joint,)):
            if joint not in found and (weights := _weights(rule, points, found)):
                found[joint] = weights
    lacking = [joint for joint in body.joints if joint not in found]
    return tuple(found.get(joint, {}) for joint in body.joints), lacking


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
