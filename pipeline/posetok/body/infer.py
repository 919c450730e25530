"""A body table from a file's own skeleton and its motion."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from posetok.body.body import ADULT_METRES, BODY_TOLERANCE_MM, MAX_JOINTS, Body
from posetok.body.hierarchy import hierarchy_points, rig_units
from posetok.body.kinematics import joint_places, local_offsets, to_local, to_world
from posetok.body.names import side_and_words
from posetok.body.retarget import usual_values
from posetok.body.rig import METRES_PER_UNIT, Axis, Hinge, Rig
from posetok.body.rotations import (
    UNTURNED,
    UP_TO_Y,
    Array,
    about,
    arc_tangent,
    cross,
    dot,
    inverse,
    mean_rotation,
    multiply,
    norm,
    normalized,
    rotate,
    swing_between,
)
from posetok.errors import DataError

Pair = tuple[int, int]
_MIRROR = np.array([-1, 1, 1])
# As shares of the body's extent: a bone of no length, a joint on the mirror plane, a pair that is
# far enough apart to give the heading, and a foot's height.
_NO_LENGTH, _ON_PLANE, _APART, _ON_GROUND = 1e-4, 0.02, 0.05, 0.08
_SLIDING = BODY_TOLERANCE_MM / 1000 / ADULT_METRES / 4  # a joint that strays further slides
_FARTHEST_SLIDE = 1.0
_ADULTS = (0.7, 1.2)  # people of these sizes count as 1 on the built-in bodies, and so do others
_REAL_POSE = 0.75  # the mean distance between a bone's rest direction and its usual one
_NARROWEST_SPREAD, _WIDEST_SPREAD = 30, 110
_LARGEST_USUAL_AREA = 350  # both spreads times a bone's length squared, as for a person's thigh
_CARRIER = re.compile(r"root|armature|reference|world|origin|master|global|trajectory")


def guessed_metres(rig: Rig, places: Array) -> float:
    """The unit of a file that states none. It sets the size, but not the tokens of a motion."""
    if (units := rig_units(rig)) != "relative":
        return METRES_PER_UNIT[units]
    extent = _extent(places if len(places) else rig.rest[None]) or 1
    if {"lknee", "lelbow"} <= hierarchy_points(rig, range(len(rig.names))).keys():
        return ADULT_METRES / extent
    return min(METRES_PER_UNIT.values(), key=lambda metres: abs(np.log(extent * metres)))


def inferred_table(
    name: str, rig: Rig, places: Array, rotations: Array, metres: float, up: Axis
) -> dict[str, Any]:
    """From any number of frames: (n, K, 3) and (n, K, 4), in the file's axes and units."""
    if len(rig.names) - len(rig.ends) > MAX_JOINTS:
        raise DataError(
            f"it has {len(rig.names) - len(rig.ends):,} joints. The limit is {MAX_JOINTS}"
        )
    if twice := sorted({name for name in rig.names if rig.names.count(name) > 1}):
        raise DataError(f"several joints are named {', '.join(twice)}. Give each a name of its own")
    is_whole = np.isfinite(places).all(axis=(1, 2)) & np.isfinite(rotations).all(axis=(1, 2))
    places, rotations = places[is_whole].astype(np.float64), rotations[is_whole].astype(np.float64)
    if not len(places):
        places, rotations = rig.rest[None], np.tile(UNTURNED, (1, len(rig.names), 1))
    places, rotations = rotate(UP_TO_Y[up], places * metres), multiply(UP_TO_Y[up], rotations)
    nodes, parents = _moving_part(rig, places, rotations)
    figure = _Figure(rig, nodes, parents, places[:, nodes], rotations[:, nodes], up)
    turns = dict(zip(nodes, inverse(figure.posed), strict=True))
    source = {
        "metres": metres,
        "up": up,
        "nodes": [
            {"name": node_name, "parent": parent, "offset": _rounded(rig.offsets[node], 8)}
            | ({"turn": _rounded(turns[node], 8)} if node in turns else {})
            | ({"end": True} if node in rig.ends else {})
            for node, (node_name, parent) in enumerate(zip(rig.names, rig.parents, strict=True))
        ],
        "columns": [[hinge.name, rig.names[hinge.joint]] for hinge in rig.hinges],
    }
    return {"name": name, **figure.roles(), "joints": dict(figure.rows(metres)), "source": source}


def _extent(poses: Array) -> float:
    """The usual distance between the two joints that are furthest apart."""
    sample = poses[:: len(poses) // 16 + 1]
    return float(usual_values(norm(sample[:, :, None] - sample[:, None]).max(axis=(1, 2))))


def _moving_part(rig: Rig, places: Array, rotations: Array) -> tuple[list[int], list[int]]:
    """The rig's joints that make the body, and each one's parent among them.

    Left out are what only carries the body about, what stays behind, and ends of no length.
    """
    roots = [node for node, parent in enumerate(rig.parents) if parent < 0]
    root = top = max(roots, key=lambda node: len(rig.below(node)))
    offsets = local_offsets(rig.parents, places, rotations)
    usual = usual_values(offsets)
    strays = norm(offsets - usual).max(axis=0)
    while not rig.hinges and (children := rig.children(root)):
        child = max(children, key=lambda node: len(rig.below(node)))
        part, extent = rig.below(child), _extent(places[:, rig.below(child)])
        words = "".join(side_and_words(rig.names[root])[1][-1:])
        is_still = np.ptp(places[:, root], axis=0).max() < _SLIDING * extent
        is_carrier = (is_still and _CARRIER.search(words)) or strays[child] > _SLIDING * extent
        others = [node for node in children if node != child and len(rig.below(node)) > 2]
        is_needed = any(strays[node] <= _SLIDING * extent < norm(usual[node]) for node in others)
        if len(part) < 2 or is_needed or not is_carrier:
            break
        root = child
    extent = _extent(places[:, rig.below(root)])
    if not extent > 0:
        raise DataError("its skeleton has no bone of any length")
    nodes, parents = [root], [-1]
    for node in [
        *rig.below(root)[1:],
        *sorted({*rig.below(top)} - {*rig.below(root), *rig.line(root)}),
    ]:
        parent = root if rig.parents[node] in rig.line(root) else rig.parents[node]
        reach = norm(places[:, node] - places[:, parent])
        is_void = node in rig.ends and reach.max() < _NO_LENGTH * extent
        if parent in nodes and not is_void and np.ptp(reach) < _FARTHEST_SLIDE * extent:
            parents.append(nodes.index(parent))
            nodes.append(node)
    return nodes, parents


class _Figure:
    """The joints that make the body, in metres with +y up."""

    def __init__(
        self, rig: Rig, nodes: list[int], parents: list[int], places: Array, turns: Array, up: Axis
    ) -> None:
        self.rig, self.nodes, self.parents = rig, nodes, parents
        self.names = _safe_names([rig.names[node] for node in nodes])
        self.extent = _extent(places)
        self.offsets = local_offsets(parents, places, turns)
        self.offsets[:, 0] = 0
        self.usual_offsets = usual_values(self.offsets)
        self.usual_offsets[norm(self.usual_offsets) < _NO_LENGTH * self.extent] = 0
        self.tree = Rig.from_offsets(
            [rig.names[node] for node in nodes], parents, self.usual_offsets
        )
        # Until joints say otherwise, a robot faces +x, and other figures face as glTF's do.
        self.posed = np.tile(UP_TO_Y[up], (len(nodes), 1))
        if rig.hinges:
            self.posed = multiply(about((0, 1, 0), -np.pi / 2), self.posed)
        self.pairs = self._pairs_by_name() or self._pairs_by_place()
        self.mirror = list(range(len(nodes)))
        for left, right in self.pairs:
            self.mirror[left], self.mirror[right] = right, left
        self.limbs = [pair for pair in self.pairs if parents[pair[0]] == parents[pair[1]]]
        self.heading = self._heading(places)
        self.ahead = None if self.heading else self._ahead(places)
        facing = self._facing(places)[:, None]
        self.bones = rotate(facing, places - places[:, [0, *parents[1:]]])
        if not rig.hinges:
            self.posed = self._standing(multiply(facing, turns))

    def pose(self) -> Array:
        return joint_places(self.parents, self.usual_offsets, self.posed)

    def _pairs_by_name(self) -> list[Pair]:
        sides: dict[str, dict[tuple[Any, ...], int]] = {"l": {}, "r": {}, "": {}}
        for joint, name in enumerate(self.tree.names):
            side, words = side_and_words(name)
            sides[side].setdefault((*words, *re.findall(r"\d+", name)), joint)
        twins = {joint: sides["r"][key] for key, joint in sides["l"].items() if key in sides["r"]}
        pairs: dict[int, int] = {}
        for left, right in sorted(twins.items()):
            if pairs.get(self.parents[left], self.parents[left]) == self.parents[right]:
                pairs[left] = right
        return list(pairs.items())

    def _pairs_by_place(self) -> list[Pair]:
        pose, near = self.pose(), _ON_PLANE * self.extent
        pairs: dict[int, int] = {}
        for left in np.flatnonzero(pose[:, 0] > near).tolist():
            for right in self.tree.children(pairs.get(self.parents[left], self.parents[left])):
                if norm(pose[right] * _MIRROR - pose[left]) < near and right not in pairs.values():
                    pairs.setdefault(left, right)
        return list(pairs.items())

    def _heading(self, places: Array) -> list[Pair]:
        """The first pair that lies well apart in each of the two longest limbs."""
        found = []
        for limb, _ in sorted(self.limbs, key=lambda pair: -self._reach(pair[0])):
            pairs = [pair for pair in self.pairs if limb in self.tree.line(pair[0])]
            gaps = [usual_values(norm(places[:, a] - places[:, b])) for a, b in pairs]
            found += [p for p, gap in zip(pairs, gaps, strict=True) if gap > _APART * self.extent][
                :1
            ]
        return sorted(found[:2], key=lambda pair: len(self.tree.line(pair[0])))

    def _reach(self, joint: int) -> float:
        """The length of the longest chain that starts here."""
        lines = (self.tree.line(end) for end in self.tree.below(joint))
        return max(sum(self.tree.lengths[j] for j in line[line.index(joint) :]) for line in lines)

    def _named_head(self) -> list[int]:
        return [j for j, name in enumerate(self.tree.names) if "head" in side_and_words(name)[1]]

    def _ahead(self, places: Array) -> Pair:
        """The two joints that are furthest apart over the ground; the front one is at the head."""
        ground = places[:: len(places) // 16 + 1] * (1, 0, 1)
        gaps = usual_values(norm(ground[:, :, None] - ground[:, None])) - np.eye(len(self.nodes))
        one, other = divmod(int(gaps.argmax()), len(gaps))
        head = self._named_head()
        forward = -gaps[head[0]] if head else self.pose()[:, 2]
        return (one, other) if forward[other] >= forward[one] else (other, one)

    def _facing(self, places: Array) -> Array:
        """(n, 4): the turns about +y after which each frame faces +z."""
        if self.ahead:
            left = cross((0, 1, 0), places[:, self.ahead[1]] - places[:, self.ahead[0]])
        else:
            left = np.sum([places[:, a] - places[:, b] for a, b in self.heading], axis=0)
        return about((0, 1, 0), arc_tangent(left[:, 2], left[:, 0]))

    def _standing(self, turns: Array) -> Array:
        """The rotations of the body's rest pose: the rig's own, unless that is no real pose."""
        own = multiply(self._facing(self.pose()[None]), self.posed)
        mean = to_world(self.parents, mean_rotation(to_local(self.parents, turns)))
        above = [0, *self.parents[1:]]
        misses = norm(
            rotate(own[above], self.usual_offsets) - rotate(mean[above], self.usual_offsets)
        )
        if misses.sum() < _REAL_POSE * norm(self.usual_offsets).sum():
            return own
        bones = normalized(rotate(mean[above], self.usual_offsets))
        evening = swing_between(bones, self._evened(bones))
        for joint in range(len(mean)):
            children = [child for child in self.tree.children(joint) if self.tree.lengths[child]]
            if len(children) == 1 and np.isfinite(evening[children[0]]).all():
                mean[joint] = multiply(evening[children[0]], mean[joint])
        return mean

    def _evened(self, vectors: Array) -> Array:
        """(J, 3), made each other's mirror images."""
        return np.asarray((vectors + vectors[self.mirror] * _MIRROR) / 2)

    def size(self) -> float:
        """A long body that is low, or long by its tail, moves as a smaller one does."""
        height = np.clip(np.ptp(self.pose()[:, 1]), self.extent / 4, self.extent)
        size = float(f"{np.sqrt(self.extent * height) / ADULT_METRES:.3g}")
        return 1.0 if _ADULTS[0] < size < _ADULTS[1] else size

    def roles(self) -> dict[str, Any]:
        pose, tree = self.pose(), self.tree
        ground = pose[:, 1].min() + _ON_GROUND * ADULT_METRES * self.size()
        # A leg is a chain of pairs that reaches the ground. Its foot is where it first does.
        paired = [joint for pair in self.pairs for joint in pair]
        low = [joint for joint in paired if pose[joint, 1] < ground and pose[joint, 1] < 0]
        low = [joint for joint in low if not {*self._named_head()} & {*tree.line(joint)}]
        feet = [j for j in low if not set(tree.line(j)[:-1]) & set(low)]
        feet = list({self.parents[foot]: foot for foot in reversed(feet)}.values())[::-1]
        legs = [[j for j in tree.line(foot) if j in paired][1:] for foot in feet]
        legs = [[j for j in leg if tree.lengths[j] and not self._strays(j)] for leg in legs]
        middle = [joint for joint, twin in enumerate(self.mirror) if joint == twin]
        top = (self._named_head() or [max(middle, key=lambda j: pose[j, 1] + pose[j, 2])])[0]
        limbs = [joint for pair in self.limbs for joint in pair if len(tree.below(joint)) > 2]

        def named(joints: Sequence[int]) -> list[str]:
            return [self.names[joint] for joint in joints]

        return {
            "size": self.size(),
            "top": self.names[top],
            **({"ahead": named(self.ahead)} if self.ahead else {}),
            "heading": [named(pair) for pair in self.heading],
            "feet": named(feet),
            "legs": [named(leg) for leg in legs if leg],
            "pairs": [named(pair) for pair in self.pairs],
            "limbs": dict(zip(named(limbs), named(limbs), strict=True)),
        }

    def _strays(self, joint: int) -> float:
        """How far it leaves its offset; 0 if that is too little to matter."""
        farthest = float(norm(self.offsets[:, joint] - self.usual_offsets[joint]).max())
        return farthest if farthest > _SLIDING * self.extent else 0

    def rows(self, metres: float) -> Iterator[tuple[str, dict[str, Any]]]:
        digits = 5 - int(np.floor(np.log10(self.extent)))
        offsets = rotate(self.posed[[0, *self.parents[1:]]], self.usual_offsets)
        lengths, usual, spreads = norm(offsets), *self._habits(offsets)
        hinges = {self.nodes.index(hinge.joint): hinge for hinge in self.rig.hinges}
        for joint, (name, node) in enumerate(zip(self.names, self.nodes, strict=True)):
            row: dict[str, Any] = {"source": self.rig.names[node]}
            twin = self.mirror[joint]
            if joint:
                row |= {"parent": self.names[self.parents[joint]]}
                row |= {"offset": _rounded(offsets[joint], digits)}
            if hinge := hinges.get(joint):
                row |= {"kind": "slide" if hinge.slides else "hinge"}
                row |= {"axis": _rounded(rotate(self.posed[0], hinge.axis), 8)}
                row |= {"limits": list(hinge.limits)} if np.isfinite(hinge.limits).all() else {}
            elif joint and (hinges or node in self.rig.ends):
                row |= {"kind": "fixed"}
            elif reach := max(self._strays(joint), self._strays(twin)):
                reach = round(2 * reach + _APART * self.extent, digits - 2)
                row |= {"kind": "slide", "limits": [-reach, reach]}
            if joint and not hinges and lengths[joint] and lengths[twin] and twin != joint:
                row |= {"length": round(float(lengths[joint] + lengths[twin]) / 2, digits)}
            if joint and not hinges and lengths[joint]:
                row |= {"usual": _rounded(usual[joint], 2), "spread": spreads[joint].tolist()}
            yield name, row

    def _habits(self, offsets: Array) -> tuple[Array, Array]:
        """Each bone's usual direction, and the degrees of its spread. Mirror images count too."""
        seen = np.nan_to_num(normalized(self.bones if len(self.bones) > 1 else offsets[None]))
        seen = np.concatenate([seen, seen[:, self.mirror] * _MIRROR])
        usual = normalized(self._evened(seen.mean(axis=0)))
        usual = np.where(np.isfinite(usual), usual, (0, 1, 0))
        # As in the lattice: the first spread lies ahead, or above for a bone that points ahead.
        first = np.where(np.abs(usual[:, 2:]) > 0.7, (0, 1, 0), (0, 0, 1))
        second = normalized(cross(usual, first))
        parts = np.stack([dot(seen, cross(second, usual)), dot(seen, second)], axis=-1)
        degrees = np.degrees(arc_tangent(norm(parts), dot(seen, usual)))
        swings = np.abs(np.nan_to_num(normalized(parts))) * degrees[..., None]
        spreads = 1.25 * np.quantile(swings, 0.98, axis=0) + 15
        spreads = np.maximum(spreads, spreads[self.mirror]) if len(self.bones) > 1 else spreads + 40
        spreads = np.clip(spreads, _NARROWEST_SPREAD, _WIDEST_SPREAD)
        # Each usual direction is a word of the vocabulary, and a long bone has many to a degree.
        lengths = (norm(offsets) + norm(offsets[self.mirror])) / 2 / self.size()
        area = spreads[:, 0] * spreads[:, 1] * lengths * lengths
        spreads /= np.sqrt(np.maximum(area / _LARGEST_USUAL_AREA, 1))[:, None]
        return usual, (5 * np.ceil(spreads / 5)).astype(int)


def _rounded(vector: Array, digits: int) -> list[float]:
    return list((np.round(vector, digits) + 0.0).tolist())


def safe_name(name: str) -> str:
    """As it can stand in a token."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", plain).lower())
    safe = "_".join(words if words and words[0][0].isalpha() else ["joint", *words])[:56]
    return re.sub(r"(_[a-z])(\d+)$", r"\1_\2", safe)


def _safe_names(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in (safe_name(name.rpartition(":")[2]) for name in names):
        choices = (f"{name}_{number}" if number > 1 else name for number in count(1))
        taken.append(next(choice for choice in choices if choice not in taken))
    return taken


_COMMENTS = {
    "name": "Tokens carry this name and a digest of the table, so correct it before a run.",
    "size": "Against an adult human. Spacing and tolerance are multiplied by it.",
    "top": "The joint at the head's end.",
    "ahead": "It faces from the first of these joints to the second.",
    "heading": "The pairs of joints, left then right, that tell which way it faces.",
    "feet": "What it stands on.",
    "legs": "The bones by whose length its steps are scaled, each named by the joint at its end.",
    "pairs": "Each left joint and its mirror image.",
    "limbs": "Each limb's name, and the joint at which it starts.",
    "joints": "Parents come first. Offsets are in metres; +y is up, +z ahead and +x to the left.",
    "source": "The file's own skeleton, which decoding writes back. It needs no correcting.",
}


def table_text(table: dict[str, Any]) -> str:
    """As TOML that is easy to correct: commented, and with an item on each line."""

    def text(value: Any) -> str:
        if isinstance(value, dict):
            return "{ " + ", ".join(f"{key} = {text(each)}" for key, each in value.items()) + " }"
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

    def entry(key: str, value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], list | dict):
            return f"{key} = [\n" + "".join(f"    {text(item)},\n" for item in value) + "]\n"
        return f"{key} = {text(value)}\n"

    def section(title: str, values: dict[str, Any]) -> str:
        return f"[{title}]\n" + "".join(entry(key, value) for key, value in values.items())

    parts = []
    for key, value in table.items():
        if key == "joints":
            part = "\n".join(section(f"joints.{joint}", row) for joint, row in value.items())
        else:
            part = section(key, value) if isinstance(value, dict) else entry(key, value)
        parts.append(f"# {_COMMENTS[key]}\n{part}")
    return "\n".join(parts)


def described(body: Body) -> Iterator[str]:
    """What a table says, in lines to check."""

    def named(joints: Sequence[int]) -> str:
        return ", ".join(body.source_names[joint] for joint in joints) or "none"

    width, height, depth = np.ptp(body.rest_pose, axis=0)
    yield f"{body.name}: {len(body.joints)} joints"
    yield f"at rest: {height:.3g} m high, {width:.3g} m wide, {depth:.3g} m long"
    tolerance = round(body.tolerances_mm[0], 2)
    yield f"size: {body.size:g} of a person's, so joints keep within {tolerance:g} mm"
    yield f"root: {named([0])}; top: {named(body.trunk[-1:])}"
    pairs = "; ".join(map(named, body.heading))
    yield f"heading: across {pairs}" if pairs else f"heading: along {named(body.ahead)}"
    yield f"feet: {named(body.feet)}"
    yield f"mirror pairs: {body.sides.count(1)}"
    is_aside = np.abs(body.rest_pose[:, 0]) > _ON_PLANE * body.length
    lone = [joint for joint, side in enumerate(body.sides) if not side and is_aside[joint]]
    if lone:
        yield f"without a twin: {named(lone)}"
    if hinges := body.kinds.count("hinge"):
        yield f"hinges: {hinges}; a row of joint angles has {7 + len(body.columns)} columns"
    if slides := [joint for joint, kind in enumerate(body.kinds) if kind == "slide"]:
        yield f"sliding: {named(slides)}"
    if body.source:
        rig = body.source.rig
        if unused := sorted({*range(len(rig.names))} - {*body.source.joints} - rig.ends):
            yield f"left out, and written back at rest: {', '.join(rig.names[n] for n in unused)}"


_MOVING = ("revolute", "continuous", "prismatic")


def read_urdf(path: Path) -> Rig:
    """Each link is a joint of the rig, in metres with +z up. At rest every joint's value is 0."""
    try:
        robot = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise DataError(f"it is not valid XML: {error}") from error
    joints = robot.findall("joint")
    # The rows of joint angles state the root's place, so a link that it floats in is no part.
    worlds = {_link(joint, "parent") for joint in joints if joint.get("type") == "floating"}
    worlds -= {_link(joint, "child") for joint in joints}
    joints = [joint for joint in joints if _link(joint, "parent") not in worlds]
    children = [_link(joint, "child") for joint in joints]
    roots = sorted({_link(joint, "parent") for joint in joints} - set(children))
    if len(roots) != 1 or len(set(children)) < len(children):
        raise DataError("its joints do not join the links into one tree. Expand any xacro macros")

    names, parents, rest, frames = roots, [-1], [np.zeros(3)], [UNTURNED]
    hinges: dict[int, Hinge] = {}
    below: dict[str, list[int]] = {}
    for number, joint in reversed(list(enumerate(joints))):
        below.setdefault(_link(joint, "parent"), []).append(number)
    waiting = [(0, number) for number in below[names[0]]]
    while waiting:
        parent, number = waiting.pop()
        joint, frame = joints[number], frames[parent]
        rest.append(rest[parent] + rotate(frame, _numbers(joint, "origin", "xyz", "0 0 0")))
        angles = _numbers(joint, "origin", "rpy", "0 0 0")
        for turn in about(np.eye(3), angles)[::-1]:
            frame = multiply(frame, turn)
        if joint.get("type") != "fixed":
            hinges[number] = _hinge(joint, len(names), frame)
        waiting += [(len(names), child) for child in below.get(children[number], [])]
        names.append(children[number])
        parents.append(parent)
        frames.append(frame)
    if len(names) <= len(joints) or not hinges:
        raise DataError("its joints form a loop" if hinges else "none of its joints moves")
    return Rig(names, parents, np.array(rest), hinges=[hinges[n] for n in sorted(hinges)])


def _hinge(joint: ElementTree.Element, link: int, frame: np.ndarray) -> Hinge:
    name, kind = joint.get("name", ""), joint.get("type")
    if kind not in _MOVING:
        raise DataError(f"the joint {name} is {kind}. Model it with {', '.join(_MOVING)} joints")
    x, y, z = rotate(frame, normalized(_numbers(joint, "axis", "xyz", "1 0 0"))).tolist()
    if math.isnan(x):
        raise DataError(f"the axis of the joint {name} is all zeros")
    if kind == "continuous":
        return Hinge(link, name, (x, y, z))
    lower, upper = (_numbers(joint, "limit", key, "0")[0] for key in ("lower", "upper"))
    if not lower < upper:
        raise DataError(f"the joint {name} needs a <limit> whose lower is less than its upper")
    return Hinge(link, name, (x, y, z), (lower, upper), kind == "prismatic")


def _link(joint: ElementTree.Element, tag: str) -> str:
    if (element := joint.find(tag)) is None or "link" not in element.attrib:
        raise DataError(f"the joint {joint.get('name')} names no {tag} link")
    return element.attrib["link"]


def _numbers(joint: ElementTree.Element, tag: str, key: str, default: str) -> list[float]:
    element = joint.find(tag)
    text = default if element is None else element.get(key, default)
    try:
        numbers = [float(word) for word in text.split()]
    except ValueError:
        numbers = []
    if len(numbers) != len(default.split()) or not all(map(math.isfinite, numbers)):
        raise DataError(
            f"the joint {joint.get('name')} has {key}={text!r} in its <{tag}>, where numbers like "
            f"{default!r} belong. Expand any xacro macros"
        )
    return numbers
