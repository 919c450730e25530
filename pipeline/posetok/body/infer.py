"""A body table from a file's own skeleton and its motion, or from a robot's URDF file."""

import json
import math
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, count, starmap
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from posetok.body import body as bodies
from posetok.body import rotations as quat
from posetok.body.body import ADULT_METRES, METRES_PER_UNIT, Axis, Body, Hinge, Rig, some_of
from posetok.body.kinematics import joint_places, local_offsets, to_local, to_world
from posetok.body.names import hierarchy_points, rig_units, side_and_words
from posetok.body.rotations import MIRROR, Array, Y, Z, cross, dot, median, norm, normalized
from posetok.errors import DataError, import_extra

Pair = tuple[int, int]
# As shares of the body's extent: a bone of no length, a joint on the mirror plane, a pair that is
# far enough apart to give the heading, and a foot's height.
_NO_LENGTH, _ON_PLANE, _APART, _ON_GROUND = 1e-4, 0.02, 0.05, 0.08
_SLIDING = bodies.BODY_TOLERANCE_MM / 1000 / ADULT_METRES / 4  # a joint that strays further slides
_FARTHEST_SLIDE = 1.0
_ADULTS = (0.7, 1.2)  # people of these sizes count as 1 on the built-in bodies, and so do others
_REAL_POSE = 0.75  # the mean distance between a bone's rest direction and its usual one
_NARROWEST_SPREAD, _WIDEST_SPREAD = 30, 110
_LARGEST_USUAL_AREA = 350  # both spreads times a bone's length squared, as for a person's thigh
_MOST_NAMED = 8
_MOVING = ("revolute", "continuous", "prismatic")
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
    if (joints := len(rig.names) - len(rig.ends)) > bodies.MAX_JOINTS:
        raise DataError(f"it has {joints:,} joints. The limit is {bodies.MAX_JOINTS}")
    if twice := sorted({name for name in rig.names if rig.names.count(name) > 1}):
        raise DataError(f"several joints are named {', '.join(twice)}. Give each a name of its own")
    is_whole = np.isfinite(places).all(axis=(1, 2)) & np.isfinite(rotations).all(axis=(1, 2))
    places, rotations = places[is_whole].astype(np.float64), rotations[is_whole]
    if not len(places):
        places, rotations = rig.rest[None], np.tile(quat.UNTURNED, (1, len(rig.names), 1))
    to_y = quat.UP_TO_Y[up]
    places, rotations = quat.rotate(to_y, places * metres), quat.multiply(to_y, rotations)
    kept, parents = _moving_part(rig, places, rotations)
    figure = _Figure(rig, kept, parents, places[:, kept], rotations[:, kept], to_y)
    turns = dict(zip(kept, quat.inverse(figure.posed), strict=True))
    nodes = [
        {"name": rig.names[node], "parent": parent, "offset": _rounded(rig.offsets[node], 8)}
        | ({"turn": _rounded(turns[node], 8)} if node in turns else {})
        | ({"end": True} if node in rig.ends else {})
        for node, parent in enumerate(rig.parents)
    ]
    columns = [[hinge.name, rig.names[hinge.joint]] for hinge in rig.hinges]
    source = {"metres": metres, "up": up, "nodes": nodes, "columns": columns}
    return {"name": name, **figure.roles(), "joints": dict(figure.rows()), "source": source}


def _gaps(poses: Array) -> Array:
    """(a few frames, K, K) between every two joints."""
    sample = poses[:: len(poses) // 16 + 1]
    return norm(sample[:, :, None] - sample[:, None])


def _extent(poses: Array) -> float:
    """The usual distance between the two joints that are furthest apart."""
    return float(median(_gaps(poses).max(axis=(1, 2))))


def _moving_part(rig: Rig, places: Array, rotations: Array) -> tuple[list[int], list[int]]:
    """The rig's joints that make the body, and each one's parent among them.

    Left out are what only carries the body about, what stays behind, and ends of no length.
    """
    roots = [node for node, parent in enumerate(rig.parents) if parent < 0]
    root = top = max(roots, key=lambda node: len(rig.below(node)))
    offsets = local_offsets(rig.parents, places, rotations)
    usual = median(offsets)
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
    beside = sorted({*rig.below(top)} - {*rig.below(root), *rig.line(root)})
    for node in rig.below(root)[1:] + beside:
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
        self,
        rig: Rig,
        nodes: list[int],
        parents: list[int],
        places: Array,
        turns: Array,
        to_y: Array,
    ) -> None:
        self.rig, self.nodes, self.above = rig, nodes, [0, *parents[1:]]
        names, self.extent = [rig.names[node] for node in nodes], _extent(places)
        self.names, self.words = _safe_names(names), list(map(side_and_words, names))
        self.heads = [joint for joint, (_, words) in enumerate(self.words) if "head" in words]
        offsets = local_offsets(parents, places, turns)
        offsets[:, 0] = 0
        self.offsets = median(offsets)
        self.offsets[norm(self.offsets) < _NO_LENGTH * self.extent] = 0
        strays = norm(offsets - self.offsets).max(axis=0)
        self.slides = np.where(strays > _SLIDING * self.extent, strays, 0).tolist()
        self.tree = Rig.from_offsets(names, parents, self.offsets)
        # Until joints say otherwise, a robot faces +x, and other figures face as glTF's do.
        posed = quat.multiply(quat.about(Y, -np.pi / 2), to_y) if rig.hinges else to_y
        self.posed = np.tile(posed, (len(nodes), 1))
        pose = joint_places(parents, self.offsets, self.posed)
        self.pairs = self._pairs(self._named_alike) or self._pairs(partial(self._opposite, pose))
        twins = dict(self.pairs) | {right: left for left, right in self.pairs}
        self.mirror = [twins.get(joint, joint) for joint in range(len(nodes))]
        self.limbs = [pair for pair in self.pairs if parents[pair[0]] == parents[pair[1]]]
        self.heading = self._heading(places)
        self.ahead: Any = () if self.heading else self._ahead(places, pose)
        facing = self._facing(places)[:, None]
        self.bones = quat.rotate(facing, places - places[:, self.above])
        if not rig.hinges:
            own = quat.multiply(self._facing(pose[None]), self.posed)
            self.posed = self._standing(own, quat.multiply(facing, turns))
        self.pose = joint_places(parents, self.offsets, self.posed)
        # A long body that is low, or long by its tail, moves as a smaller one does.
        height = np.clip(np.ptp(self.pose[:, 1]), self.extent / 4, self.extent)
        size = float(f"{np.sqrt(self.extent * height) / ADULT_METRES:.3g}")
        self.size = 1.0 if _ADULTS[0] < size < _ADULTS[1] else size

    def _pairs(self, are_twins: Callable[[int, int], bool]) -> list[Pair]:
        """Left and right. Twins hang from one joint, or from twins."""
        pairs: dict[int, int] = {}
        for left, parent in enumerate(self.tree.parents):
            for right in self.tree.children(pairs.get(parent, parent)):
                if are_twins(left, right) and right not in pairs.values():
                    pairs.setdefault(left, right)
        return list(pairs.items())

    def _named_alike(self, left: int, right: int) -> bool:
        numbers = [re.findall(r"\d+", self.tree.names[joint]) for joint in (left, right)]
        side, words = self.words[left]
        return side == "l" and self.words[right] == ("r", words) and numbers[0] == numbers[1]

    def _opposite(self, pose: Array, left: int, right: int) -> Any:
        return pose[left, 0] > _ON_PLANE * self.extent > norm(pose[right] * MIRROR - pose[left])

    def _heading(self, places: Array) -> list[Pair]:
        """The first pair that lies well apart in each of the two longest limbs."""
        tree, reaches = self.tree, list(self.tree.lengths)
        for joint, parent in reversed(list(enumerate(self.above))[1:]):
            reaches[parent] = max(reaches[parent], tree.lengths[parent] + reaches[joint])
        gaps = [median(norm(places[:, left] - places[:, right])) for left, right in self.pairs]
        apart, found = list(compress(self.pairs, np.greater(gaps, _APART * self.extent))), []
        for limb, _ in sorted(self.limbs, key=lambda pair: -reaches[pair[0]]):
            found += [pair for pair in apart if limb in tree.line(pair[0])][:1]
        return sorted(found[:2], key=lambda pair: len(tree.line(pair[0])))

    def _ahead(self, places: Array, pose: Array) -> Pair:
        """The two joints that are furthest apart over the ground; the front one is at the head."""
        gaps = median(_gaps(places * (1, 0, 1))) - np.eye(len(pose))
        one, other = divmod(int(gaps.argmax()), len(gaps))
        forward = -gaps[self.heads[0]] if self.heads else pose[:, 2]
        return (one, other) if forward[other] >= forward[one] else (other, one)

    def _facing(self, places: Array) -> Array:
        """(n, 4): the turns about +y after which each frame faces +z."""
        lines = [places[:, a] - places[:, b] for a, b in self.heading or [self.ahead]]
        left = np.sum(lines, axis=0) if self.heading else cross(lines[0], Y)
        return quat.about(Y, quat.arc_tangent(left[:, 2], left[:, 0]))

    def _standing(self, own: Array, turns: Array) -> Array:
        """The rotations of the body's rest pose: the rig's own, unless that is no real pose."""
        tree, local = self.tree, to_local(self.tree.parents, turns)
        mean = local[len(local) // 2]
        for _ in range(3):
            mean = normalized((np.copysign(1, dot(local, mean))[..., None] * local).sum(axis=0))
        mean = to_world(tree.parents, mean)
        stated, bones = (quat.rotate(each[self.above], self.offsets) for each in (own, mean))
        if norm(stated - bones).sum() < _REAL_POSE * norm(self.offsets).sum():
            return own
        even = self._evened(normalized(bones))
        for joint in range(len(mean)):
            if len(children := [j for j in tree.children(joint) if tree.lengths[j]]) == 1:
                mean[joint] = quat.aimed(mean[joint], self.offsets[children[0]], even[children[0]])
        return mean

    def _evened(self, vectors: Array) -> Array:
        """(J, 3), made each other's mirror images."""
        return np.asarray((vectors + vectors[self.mirror] * MIRROR) / 2)

    def roles(self) -> dict[str, Any]:
        tree, (_, heights, ahead) = self.tree, self.pose.T
        ground = min(heights.min() + _ON_GROUND * ADULT_METRES * self.size, 0)
        # A leg is a chain of pairs that reaches the ground. Its foot is where it first does.
        paired = [joint for pair in self.pairs for joint in pair]
        low = [j for j in paired if heights[j] < ground and not {*self.heads} & {*tree.line(j)}]
        feet = [j for j in low if not set(tree.line(j)[:-1]) & set(low)]
        feet = list({self.above[foot]: foot for foot in reversed(feet)}.values())[::-1]
        legs = [[j for j in tree.line(foot) if j in paired][1:] for foot in feet]
        legs = [[j for j in leg if tree.lengths[j] and not self.slides[j]] for leg in legs]
        middle = [joint for joint, twin in enumerate(self.mirror) if joint == twin]
        top = (self.heads or [max(middle, key=lambda joint: heights[joint] + ahead[joint])])[0]
        limbs = [joint for pair in self.limbs for joint in pair if len(tree.below(joint)) > 2]

        def named(joints: Sequence[int]) -> list[str]:
            return [self.names[joint] for joint in joints]

        return {
            "size": self.size,
            "top": self.names[top],
            **({"ahead": named(self.ahead)} if self.ahead else {}),
            "heading": [named(pair) for pair in self.heading],
            "feet": named(feet),
            "legs": [named(leg) for leg in legs if leg],
            "pairs": [named(pair) for pair in self.pairs],
            "limbs": {name: name for name in named(limbs)},
        }

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        digits = 5 - int(np.floor(np.log10(self.extent)))
        offsets = quat.rotate(self.posed[self.above], self.offsets)
        lengths, usual, spreads = norm(offsets), *self._habits(offsets)
        hinges = {hinge.joint: hinge for hinge in self.rig.hinges}
        yield self.names[0], {"source": self.tree.names[0]}
        for joint, twin in list(enumerate(self.mirror))[1:]:
            row: dict[str, Any] = {"source": self.tree.names[joint]}
            row |= {"parent": self.names[self.above[joint]]}
            row |= {"offset": _rounded(offsets[joint], digits)}
            if hinge := hinges.get(self.nodes[joint]):
                row |= {"kind": "slide" if hinge.slides else "hinge"}
                row |= {"axis": _rounded(quat.rotate(self.posed[0], hinge.axis), 8)}
                row |= {"limits": list(hinge.limits)} if np.isfinite(hinge.limits).all() else {}
            elif hinges or self.nodes[joint] in self.rig.ends:
                row |= {"kind": "fixed"}
            elif reach := max(self.slides[joint], self.slides[twin]):
                reach = round(2 * reach + _APART * self.extent, digits - 2)
                row |= {"kind": "slide", "limits": [-reach, reach]}
            if not hinges and lengths[joint]:
                if lengths[twin] and twin != joint:
                    row |= {"length": round(float(lengths[joint] + lengths[twin]) / 2, digits)}
                row |= {"usual": _rounded(usual[joint], 2), "spread": spreads[joint].tolist()}
            yield self.names[joint], row

    def _habits(self, offsets: Array) -> tuple[Array, Array]:
        """Each bone's usual direction, and the degrees of its spread. Mirror images count too."""
        seen = np.nan_to_num(normalized(self.bones if len(self.bones) > 1 else offsets[None]))
        seen = np.concatenate([seen, seen[:, self.mirror] * MIRROR])
        usual = normalized(self._evened(seen.mean(axis=0)))
        usual = np.where(np.isfinite(usual), usual, Y)
        # As in the lattice: the first spread lies ahead, or above for a bone that points ahead.
        first = np.where(np.abs(usual[:, 2:]) > 0.7, Y, Z)
        second = normalized(cross(usual, first))
        parts = np.stack([dot(seen, cross(second, usual)), dot(seen, second)], axis=-1)
        degrees = np.degrees(quat.arc_tangent(norm(parts), dot(seen, usual)))
        swings = np.abs(np.nan_to_num(normalized(parts))) * degrees[..., None]
        spreads = 1.25 * np.quantile(swings, 0.98, axis=0) + 15
        spreads = np.maximum(spreads, spreads[self.mirror]) if len(self.bones) > 1 else spreads + 40
        spreads = np.clip(spreads, _NARROWEST_SPREAD, _WIDEST_SPREAD)
        # Each usual direction is a word of the vocabulary, and a long bone has many to a degree.
        lengths = (norm(offsets) + norm(offsets[self.mirror])) / 2 / self.size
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


def table_text(table: dict[str, Any]) -> str:
    """As TOML that is easy to correct: commented, and with an item on each line."""

    def text(value: Any) -> str:
        if isinstance(value, dict):
            return "{ " + ", ".join(f"{key} = {text(each)}" for key, each in value.items()) + " }"
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

    def entry(key: str, value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], list | dict):
            return f"{key} = [\n" + "".join(f"    {text(item)},\n" for item in value) + "]\n"
        if isinstance(value, dict):
            return f"[{key}]\n" + "".join(starmap(entry, value.items()))
        return f"{key} = {text(value)}\n"

    parts = {key: entry(key, value) for key, value in table.items()}
    parts["joints"] = "\n".join(entry(f"joints.{n}", row) for n, row in table["joints"].items())
    comments = tomllib.loads(Path(__file__).with_name("comments.toml").read_text("utf-8"))
    return "\n".join(f"# {comments[key]}\n{part}" for key, part in parts.items())


def described(body: Body) -> Iterator[str]:
    """What a table says, in lines to check."""

    def named(joints: Sequence[int]) -> str:
        return some_of([body.source_names[joint] for joint in joints], _MOST_NAMED) or "none"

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
    if lone := [joint for joint, side in enumerate(body.sides) if not side and is_aside[joint]]:
        starts = [joint for joint in lone if body.parents[joint] not in lone]
        yield f"without a twin: {len(lone)} beside the middle, from {named(starts)}"
    if hinges := body.kinds.count("hinge"):
        yield f"hinges: {hinges}; a row of joint angles has {7 + len(body.columns)} columns"
    if slides := [joint for joint, kind in enumerate(body.kinds) if kind == "slide"]:
        yield f"sliding: {named(slides)}"
    if body.source:
        rig, used = body.source.rig, {*body.source.joints, *body.source.rig.ends}
        if unused := [name for node, name in enumerate(rig.names) if node not in used]:
            yield f"left out, and written back at rest: {some_of(unused, _MOST_NAMED)}"


def draw(body: Body, path: Path) -> None:
    figure = import_extra("matplotlib.figure", "plot").Figure((18, 7), layout="constrained")
    figure.suptitle(f"{body.name} at rest: left is blue, right is red, feet are squares")
    views = {"from the front": (0, 1), "from its right": (2, 1), "from below": (0, 2)}
    for axes, (title, view) in zip(figure.subplots(1, 3), views.items(), strict=True):
        points = body.rest_pose[:, view]
        for joint, parent in enumerate(body.parents):
            colour = ("dimgray", "tab:blue", "tab:red")[body.sides[joint]]
            axes.plot(*points[[parent, joint]].T, color=colour)
            axes.plot(*points[joint], "s" if joint in body.feet else ".", color=colour)
            if body.sides[joint] >= 0 and body.lengths[joint] and body.kinds[joint] != "fixed":
                axes.annotate(body.joints[joint], points[joint], fontsize=6, rotation=25)
        axes.set(title=title, xlabel=f"{'xyz'[view[0]]} (m)", ylabel=f"{'xyz'[view[1]]} (m)")
        axes.set_aspect("equal", "datalim")
    figure.savefig(path, dpi=110)


def read_urdf(path: Path) -> Rig:
    """Each link is a joint of the rig, in metres with +z up. At rest every joint's value is 0."""
    try:
        joints = ElementTree.parse(path).getroot().findall("joint")
    except ElementTree.ParseError as error:
        raise DataError(f"it is not valid XML: {error}") from error
    children = [_link(joint, "child") for joint in joints]
    # The rows of joint angles state the root's place, so a link that it floats in is no part.
    worlds = {_link(j, "parent") for j in joints if j.get("type") == "floating"} - set(children)
    below = {_link(j, "child"): j for j in joints if _link(j, "parent") not in worlds}
    names = sorted({_link(joint, "parent") for joint in below.values()} - below.keys())
    if len(names) != 1 or len(set(children)) < len(children):
        raise DataError("its joints do not join the links into one tree. Expand any xacro macros")

    parents, rest, frames, hinges = [-1], [np.zeros(3)], [quat.UNTURNED], {}
    hanging = [(_link(joint, "parent"), name) for name, joint in reversed(below.items())]
    waiting = [(0, name) for above, name in hanging if above == names[0]]
    while waiting:
        parent, link = waiting.pop()
        joint, frame = below[link], frames[parent]
        rest.append(rest[parent] + quat.rotate(frame, _numbers(joint, "origin", "xyz", "0 0 0")))
        for turn in quat.about(np.eye(3), _numbers(joint, "origin", "rpy", "0 0 0"))[::-1]:
            frame = quat.multiply(frame, turn)
        if joint.get("type") != "fixed":
            hinges[link] = _hinge(joint, len(names), frame)
        waiting += [(len(names), name) for above, name in hanging if above == link]
        names.append(link)
        parents.append(parent)
        frames.append(frame)
    if len(names) <= len(below) or not hinges:
        raise DataError("its joints form a loop" if hinges else "none of its joints moves")
    return Rig(names, parents, np.array(rest), hinges=[hinges[n] for n in below if n in hinges])


def _hinge(joint: ElementTree.Element, link: int, frame: np.ndarray) -> Hinge:
    name, kind = joint.get("name", ""), joint.get("type")
    if kind not in _MOVING:
        raise DataError(f"the joint {name} is {kind}. Model it with {', '.join(_MOVING)} joints")
    x, y, z = quat.rotate(frame, normalized(_numbers(joint, "axis", "xyz", "1 0 0"))).tolist()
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
    with suppress(ValueError):
        numbers = [float(word) for word in text.split()]
        if len(numbers) == len(default.split()) and all(map(math.isfinite, numbers)):
            return numbers
    raise DataError(
        f"the joint {joint.get('name')} has {key}={text!r} in its <{tag}>, where numbers like "
        f"{default!r} belong. Expand any xacro macros"
    )
