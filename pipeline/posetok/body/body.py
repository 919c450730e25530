"""Skeletons: a file's own rig, and the bodies that tracks are mapped to, each from a TOML table.

At rest a body faces +z, with +y up and +x to its left. Lengths are in metres.
"""

import hashlib
import json
import math
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from operator import add, methodcaller
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from posetok.body.rotations import Array, norm, normalized
from posetok.errors import UsageError

Units = Literal["m", "cm", "mm", "relative"]
Axis = Literal["+x", "-x", "+y", "-y", "+z", "-z"]

METRES_PER_UNIT: dict[Units, float] = {"m": 1.0, "cm": 0.01, "mm": 0.001}
FPS = 30
MIN_WINDOW_FRAMES = 2
MAX_WINDOW_FRAMES = 256
MAX_JOINTS = 512

# For a body of size 1. The error of a bone with children moves them all, and a long bone's places
# are the most costly.
_LEAF_MM, _LONG_MM, _SHORT_MM, _FINGER_MM = 23, 20, 16, 8
_LONG_BONE = 0.33
BODY_TOLERANCE_MM, _FINGER_TOLERANCE_MM = 24, 12
ADULT_METRES = 1.7
_BUILT_IN = ("h36m17", "smpl22", "smplh52")
# A token adds parts such as _r3 to a joint's name, so the name must not end in one.
SAFE_NAME = re.compile(r"(?!.*_[a-z]\d+$)[a-z][a-z0-9_]{0,63}")

# How a joint moves against its parent. A ball turns freely, a hinge turns about its axis, and a
# fixed joint does not turn. A slide leaves its offset: along its axis if it has one, and else in
# any direction, turning as a ball does. A finger's joint is a ball that is measured in the hand.
Kind = Literal["ball", "hinge", "slide", "fixed", "finger"]
_Number = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
_Degrees = Annotated[float, msgspec.Meta(gt=0, le=180)]
_Vector = tuple[_Number, _Number, _Number]


class Hinge(NamedTuple):
    """A robot's joint with one degree of freedom."""

    joint: int
    name: str  # of its column among the joint angles
    axis: tuple[float, float, float]  # in the world, at rest
    limits: tuple[float, float] = (-math.inf, math.inf)  # radians, or metres if it slides
    slides: bool = False


@dataclass(frozen=True, eq=False)
class Rig:
    """A file's own skeleton, in its own axes and units. Sequences are by joint, parents first."""

    names: Sequence[str]
    parents: Sequence[int]  # -1 for a root
    rest: Array  # (K, 3): where each joint is when none is turned
    ends: frozenset[int] = frozenset()  # BVH's End Sites, which are points and not joints
    hinges: Sequence[Hinge] = ()  # a robot's, in the order of its columns. Other joints are fixed

    @classmethod
    def from_offsets(
        cls,
        names: Sequence[str],
        parents: Sequence[int],
        offsets: Sequence[Sequence[float]] | Array,
        ends: frozenset[int] = frozenset(),
    ) -> "Rig":
        rest = np.array(offsets, np.float64).reshape(-1, 3)
        for joint, parent in enumerate(parents):
            if parent >= 0:
                rest[joint] += rest[parent]
        return cls(tuple(names), tuple(parents), rest, ends)

    @cached_property
    def offsets(self) -> Array:
        """From each joint's parent, or from the origin."""
        return np.asarray(self.rest - np.vstack([self.rest, np.zeros(3)])[list(self.parents)])

    @cached_property
    def lengths(self) -> list[float]:
        return list(norm(self.offsets).tolist())

    def line(self, joint: int) -> list[int]:
        """From the root down to this joint."""
        line = [joint]
        while self.parents[line[-1]] >= 0:
            line.append(self.parents[line[-1]])
        return line[::-1]

    def shared_line(self, joints: Iterable[int]) -> list[int]:
        """From the root down to where the lines to these joints part."""
        steps = zip(*map(self.line, joints), strict=False)
        return [step[0] for step in steps if len(set(step)) == 1]

    def children(self, joint: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == joint]

    def below(self, joint: int) -> list[int]:
        """This joint and all that hang from it."""
        found = {joint}
        for child in range(joint + 1, len(self.parents)):
            if self.parents[child] in found:
                found.add(child)
        return sorted(found)

    @cached_property
    def _hierarchy(self) -> dict[str, str | None]:
        names, joints = [*self.names, None], enumerate(self.parents)
        return {self.names[j]: names[parent] for j, parent in joints if j not in self.ends}

    def differences(self, other: "Rig") -> str:
        """In words, how its hierarchy is not the other's; empty if it is."""
        ours, theirs = self._hierarchy, other._hierarchy
        ways = {
            "lacks": [name for name in theirs if name not in ours],
            "also has": [name for name in ours if name not in theirs],
            "gives another parent to": [n for n, at in ours.items() if theirs.get(n, at) != at],
        }
        return "; ".join(f"it {way} {some_of(names)}" for way, names in ways.items() if names)


def some_of(names: Sequence[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Joint(_Strict):
    source: str | None = None
    pivot: str | None = None
    parent: str | None = None
    kind: Kind = "ball"
    rides: bool = True
    offset: _Vector = (0.0, 0.0, 0.0)
    length: _Positive | None = None
    usual: _Vector | None = None
    spread: tuple[_Degrees, _Degrees] = (60.0, 45.0)
    spacing_mm: _Positive | None = None
    tolerance_mm: _Positive | None = None
    bend: _Vector | None = None
    axis: _Vector | None = None
    limits: tuple[_Number, _Number] | None = None


class _Node(_Strict):
    name: str
    parent: int
    offset: _Vector
    turn: tuple[_Number, _Number, _Number, _Number] = (0.0, 0.0, 0.0, 1.0)
    end: bool = False


class _Source(_Strict):
    metres: _Positive
    up: Axis
    nodes: list[_Node]
    columns: list[tuple[str, str]] = []


class _Table(_Strict):
    name: str
    joints: dict[str, Any]
    human: bool = False
    size: Annotated[float, msgspec.Meta(ge=1e-4, le=1e3)] = 1.0
    top: str | None = None
    heading: list[tuple[str, str]] = []
    ahead: tuple[str, str] | None = None
    feet: list[str] = []
    legs: list[list[str]] = []
    pairs: list[tuple[str, str]] = []
    limbs: dict[str, str] = {}
    source: _Source | None = None


class Hand(NamedTuple):
    wrist: int
    fingers: tuple[tuple[int, ...], ...]  # each from its knuckle outwards


class SourceRig(NamedTuple):
    """The skeleton that a table was made from."""

    rig: Rig
    metres: float  # in one of its units
    up: Axis
    joints: tuple[int, ...]  # for each of the body's joints, the rig's
    turns: Array  # (J, 4): a body's rotation is the rig's, multiplied by this


class Body:
    """Sequences are indexed by joint, parents first. Joint 0, the root, is its own parent."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        head = _checked(table, _Table, "")
        head.joints = {n: _checked(row, _Joint, f"joint {n}: ") for n, row in head.joints.items()}
        self._text = json.dumps(msgspec.to_builtins(head))
        self.digest = hashlib.sha256(self._text.encode()).hexdigest()[:8]
        self.name, self.is_human = head.name, head.human
        self.is_built_in = self.name in _BUILT_IN
        self.size = head.size  # an adult human's is 1
        self.joints = tuple(head.joints)
        if not 2 <= len(self.joints) <= MAX_JOINTS:
            raise UsageError(f"it has {len(self.joints):,} joints. A body has 2 to {MAX_JOINTS}")
        for name in (self.name, *self.joints, *head.limbs):
            if not SAFE_NAME.fullmatch(name):
                raise UsageError(
                    f"{name!r} cannot stand in a token. Start with a letter, use up to 64 of a-z, "
                    "0-9 and _, and do not end as _r1 does"
                )
        self._read_joints(head.joints)
        self._read_roles(head)
        self.source = self._source_rig(head.source) if head.source else None
        # A robot's joints with an axis, by name, in the order of its rows of joint angles.
        moving = {node: j for j, node in enumerate(self.source_names) if self.axes[j].any()}
        listed = head.source.columns if head.source else []
        self.columns = {name: moving.pop(node) for name, node in listed if node in moving} | moving

    def _read_joints(self, table: dict[str, _Joint]) -> None:
        named, rows = table.items(), list(table.values())
        for joint, (name, row) in enumerate(named):
            if problem := _problem(row, self.joints[:joint]):
                raise UsageError(f"joint {name}: {problem}")
        self.parents = (0, *(self.joints.index(row.parent or "") for row in rows[1:]))
        self.kinds = tuple(row.kind for row in rows)
        self.is_finger, self.is_slide = (np.equal(self.kinds, kind) for kind in ("finger", "slide"))
        # What files call each joint, and a node at its parent that aims its bone alone.
        self.source_names = tuple(row.source or name for name, row in named)
        self.pivot_names = tuple(row.pivot or f"{name}_pivot" for name, row in named)
        # Whether its parent's rotation alone places it: not so a shoulder without a collar.
        self.rides = tuple(row.rides for row in rows)
        self.lengths = tuple(row.length or float(norm(row.offset)) for row in rows)
        self.is_rigid = np.greater(self.lengths, 0) & ~self.is_slide  # it has a length to keep
        self.rest_directions = _directions([row.offset for row in rows])
        self.offsets = self.rest_directions * np.array(self.lengths)[:, None]
        self.rig = Rig.from_offsets(self.joints, (-1, *self.parents[1:]), self.offsets)
        self.line, self.below = self.rig.line, self.rig.below
        self.rest_pose = self.rig.rest  # (J, 3) from the root. A human stands in a T-pose
        self.children = tuple(tuple(self.rig.children(joint)) for joint in range(len(rows)))
        # A bone's direction in everyday motion, at any length, and the degrees by which it often
        # swings from there: ahead, and aside.
        self.usual = tuple(r.usual or (r.offset if any(r.offset) else (0, 1, 0)) for r in rows)
        self.spread = tuple(row.spread for row in rows)
        self.spacings_mm = tuple(r.spacing_mm or self._spacing_mm(j) for j, r in enumerate(rows))
        most = self.size * np.where(self.is_finger, _FINGER_TOLERANCE_MM, BODY_TOLERANCE_MM)
        self.tolerances_mm = tuple(row.tolerance_mm or float(most[j]) for j, row in enumerate(rows))
        # Zero for a joint without one. A ball that mostly flexes one way, as a knee does, bends.
        self.axes = _directions([row.axis or (0, 0, 0) for row in rows])
        self.bends = _directions([row.bend or (0, 0, 0) for row in rows])
        # A hinge's radians. A slide's metres: along its axis, or else in each coordinate.
        self.limits = tuple(row.limits or (-math.inf, math.inf) for row in rows)
        knuckles = [[child for child in own if self.is_finger[child]] for own in self.children]
        self.hands = tuple(
            Hand(wrist, tuple(tuple(self.below(knuckle)) for knuckle in own))
            for wrist, own in enumerate(knuckles)
            if own and not self.is_finger[wrist]
        )

    def _spacing_mm(self, joint: int) -> float:
        if self.is_finger[joint]:
            return self.size * _FINGER_MM
        if all(self.is_finger[child] for child in self.children[joint]):
            return self.size * _LEAF_MM
        return self.size * (_LONG_MM if self.lengths[joint] > self.size * _LONG_BONE else _SHORT_MM)

    def _read_roles(self, head: _Table) -> None:
        def found(key: str, names: Sequence[str]) -> tuple[int, ...]:
            if unknown := [name for name in names if name not in self.joints]:
                raise UsageError(f"{key} names {', '.join(unknown)}, which is not among [joints]")
            return tuple(map(self.joints.index, names))

        # Pairs are left, then right. Without any, a body faces from one joint `ahead` to another.
        self.heading = tuple(found("heading", pair) for pair in head.heading)
        self.ahead = found("ahead", head.ahead or ())
        if not any(len(set(pair)) == 2 for pair in (*self.heading, self.ahead)):
            raise UsageError(
                'nothing says which way it faces. Give heading = [["LEFT", "RIGHT"]] with a pair '
                'of joints, or ahead = ["REAR", "FRONT"]'
            )
        self.feet = found("feet", head.feet)
        self.legs = tuple(found("legs", leg) for leg in head.legs)  # by the ends of their bones
        self.leg_joints = [joint for leg in self.legs for joint in leg]
        legs = [math.fsum(self.lengths[joint] for joint in leg) for leg in self.legs]
        self.leg_length = math.fsum(legs) / max(len(legs), 1)  # the mean; 0 without legs
        self.top = head.top or self.joints[0]  # the joint at the head's end
        self.trunk = tuple(self.line(*found("top", [self.top])))
        self.trunk_joints = sorted({*self.trunk, *(j for pair in self.heading for j in pair)})
        # A body length. A human's is the chain of bones from an ankle to the top, less the hip.
        chain = reduce(add, (self.lengths[joint] for joint in self.trunk), self.leg_length)
        self.length = chain if self.is_human else self.size * ADULT_METRES
        self.limbs = {limb: self.below(*found("limbs", [at])) for limb, at in head.limbs.items()}
        mirror, sides = list(range(len(self.joints))), [0] * len(self.joints)
        for left, right in (found("pairs", pair) for pair in head.pairs):
            if left == right or sides[left] or sides[right]:
                raise UsageError(f"pairs names {self.joints[left]} or {self.joints[right]} twice")
            mirror[left], mirror[right], sides[left], sides[right] = right, left, 1, -1
        self.mirror = tuple(mirror)  # each joint's twin; itself if it has none
        self.sides = tuple(sides)  # 1 on the left, -1 on the right

    def _source_rig(self, source: _Source) -> SourceRig:
        names, nodes = [node.name for node in source.nodes], source.nodes
        if late := [node.name for at, node in enumerate(nodes) if not -1 <= node.parent < at]:
            raise UsageError(f"source.nodes: the parent of {late[0]} must come before it")
        for joint, name in zip(self.joints, self.source_names, strict=True):
            if name not in names or self.source_names.count(name) > 1:
                raise UsageError(f"joint {joint}: its source, {name!r}, must be a node of its own")
        at = tuple(map(names.index, self.source_names))
        turns = normalized(np.array([nodes[node].turn for node in at]))
        if not np.isfinite(turns).all():
            raise UsageError("source.nodes: a turn is all zeros")
        ends = frozenset(index for index, node in enumerate(nodes) if node.end)
        rig = Rig.from_offsets(names, [n.parent for n in nodes], [n.offset for n in nodes], ends)
        return SourceRig(rig, source.metres, source.up, at, turns)

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> "Body":
        body = cls(table)
        if BODIES.get(body.name, body) != body:
            raise UsageError(f"{body.name} is the name of a built-in body. Choose another name")
        return BODIES.get(body.name, body)

    def table(self) -> dict[str, Any]:
        """What `from_table` takes. It holds only what JSON can, and the joints' order matters."""
        return dict(json.loads(self._text))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        # Not the bound method, which submitit's cloudpickle would copy without its globals.
        return methodcaller("from_table", self.table()), (Body,)

    def __repr__(self) -> str:
        return f"Body({self.name!r}, {len(self.joints)} joints)"

    @property
    def has_standard_joints(self) -> bool:
        """Whether any human source maps to it, as to a built-in body or an edited copy of one."""
        return self.is_human and any(self.joints == body.joints for body in BODIES.values())


def _checked(values: object, kind: type, where: str) -> Any:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise UsageError(where + str(error).replace("$.", "")) from error


def _problem(row: _Joint, earlier: Sequence[str]) -> str | None:
    if not earlier:
        is_root = row.parent is None and row.kind == "ball" and not any(row.offset)
        return None if is_root else "the first joint is the root, and has no parent, kind or offset"
    if row.parent not in earlier:
        return f"its parent, {row.parent!r}, must be a joint that is listed before it"
    for key in ("usual", "bend", "axis", *(["offset"] if row.length else [])):
        if (vector := getattr(row, key)) and not any(vector):
            return f"its {key} must be a direction, and not all zeros"
    if row.kind == "hinge" and not row.axis:
        return "a hinge needs an axis"
    if row.kind == "slide" and not row.limits:
        return "a slide needs limits = [LOWEST, HIGHEST], in metres"
    if row.kind not in ("hinge", "slide") and (row.axis or row.limits):
        return "only a hinge or a slide has an axis or limits"
    if row.limits and row.limits[0] > row.limits[1]:
        return "its lower limit must come first"
    return None


def _directions(vectors: Sequence[_Vector]) -> Array:
    return np.asarray(np.nan_to_num(normalized(np.array(vectors, np.float64))))


def find_body(name: "str | Path | Body") -> Body:
    """A built-in body by its name, or a table by its path."""
    if isinstance(name, Body):
        return name
    if name in BODIES:
        return BODIES[str(name)]
    try:
        return Body.from_table(tomllib.loads(Path(name).read_text("utf-8-sig")))
    except OSError as error:
        raise UsageError(
            f"the body {str(name)!r} is not one of {', '.join(BODIES)}, nor a table that can be "
            f"read ({error.strerror}). `posetok body` makes a table from a file's skeleton"
        ) from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, UsageError) as error:
        raise UsageError(f"{name} is not a valid body table: {error}") from error


BODIES = {
    name: Body(tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8")))
    for name in _BUILT_IN
}
H36M17, SMPL22, SMPLH52 = BODIES.values()

# What the parameters of SMPL, SMPL-H and SMPL-X move, without the models' files.
BODY_JOINTS = len(SMPL22.joints)
_MEASURES = tomllib.loads(Path(__file__).with_name("smpl_measures.toml").read_text("utf-8"))
_RELAXED = np.concatenate(list(_MEASURES["relaxed"].values()))
RELAXED_HANDS = np.concatenate([_RELAXED, _RELAXED * (1, -1, -1)])


@cache
def smpl_rig(model: str, with_fingers: bool) -> Rig:
    """The neutral body in SMPL-H's order. Its root rests where it does for a translation of 0."""
    body = SMPLH52 if with_fingers else SMPL22
    offsets = np.array([*_MEASURES["offsets"].values(), *body.offsets[BODY_JOINTS:]])
    if model == "smplx":
        offsets[0] = _MEASURES["smplx_pelvis"]
    return Rig.from_offsets(body.joints, body.rig.parents, offsets)
