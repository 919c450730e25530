"""Motion as a skeleton's rotations: BVH, glTF, SMPL's parameters and a robot's joint angles."""

import copy
import json
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from posetok.body import kinematics
from posetok.body import rotations as quat
from posetok.body.body import BODY_JOINTS, Body, Rig, smpl_rig
from posetok.body.mapping import map_joints
from posetok.body.retarget import calibrated, retargeted, unretargeted
from posetok.body.rotations import UNTURNED, UP_TO_Y, Array, inverse, multiply, norm, rotate
from posetok.decoding.timeline import Motion, completed
from posetok.errors import DataError, UsageError, named
from posetok.readers.scenes import load_gltf

_END_SITE_SHARE = 0.25  # of the last bone; importers draw a bone only if it has a length
_POSE_JOINTS = {"smpl": 24, "smplh": 52, "smplx": 55}
_BETAS = 16
_COMPONENTS = {"float32": 5126, "uint16": 5123, "uint32": 5125}
_KINDS = {(): "SCALAR", (3,): "VEC3", (4,): "VEC4", (4, 4): "MAT4"}
_VERTICES, _INDICES = 34962, 34963
_STILL = 2e-6
_SIDES, _RINGS = 12, 8  # of each rounded part
_COLOURS = {0: (0.62, 0.45, 0.26), 1: (0.02, 0.2, 0.5), -1: (0.7, 0.13, 0.01)}  # by side

_Part = tuple[int, Array, Array, float]  # the node that carries it, its two ends, and its radius


class Animation(NamedTuple):
    """A row for each of a motion's stored frames, in the world and in the rig's unit."""

    rig: Rig
    places: Array  # (n, K, 3)
    rotations: Array  # (n, K, 4)
    unmatched: tuple[str, ...] = ()  # the body's joints whose motion the rig cannot show


def on_own_rig(motion: Motion, as_source: bool = False) -> Animation:
    """On the body's joints, in metres.

    One rotation cannot aim several bones. So each bone that leaves a fork such as
    the pelvis hangs from a node of its own at the same place, as in the CMU library's files.
    """
    body, (places, world, offsets) = motion.body, completed(motion)
    nodes: list[tuple[str, int, Array, int]] = []  # name, parent, offset, and the joint it lies at
    rotations, node_of = list[Array](), {-1: -1}
    for joint, parent in enumerate((-1, *body.parents[1:])):
        above, siblings = node_of[parent], body.children[parent] if joint else ()
        bone, turn = places[:, joint] - places[:, parent], world[:, parent]
        if body.kinds[joint] == "finger" and len(siblings) > 1:
            offsets[joint] = np.median(rotate(inverse(turn), bone), axis=0)
        elif siblings and body.kinds[joint] != "slide":
            # Aiming from where the parent has come to lie keeps wrong lengths from adding up.
            aim = quat.aimed(turn, offsets[joint], bone)
            places[:, joint] = places[:, parent] + rotate(aim, offsets[joint])
            if len(siblings) > 1:
                nodes.append((body.pivot_names[joint], above, np.zeros(3), parent))
                rotations.append(aim)
                above = len(nodes) - 1
            rotations[above][:] = aim
        node_of[joint] = len(nodes)
        nodes.append((body.source_names[joint], above, offsets[joint], joint))
        rotations.append(world[:, joint])
    names, parents, node_offsets, joints = zip(*nodes, strict=True)
    if as_source and motion.rotations is not None and "turns" in motion.facts:
        # These take the T-pose back to the rest pose that the source's own file has.
        turns = quat.normalized(motion.facts["turns"])[list(joints)]
        rotations = list(map(multiply, rotations, inverse(turns)))
        node_offsets = tuple(rotate(turns[list(parents)], np.array(node_offsets)))
    rig, places = Rig.from_offsets(names, parents, node_offsets), places.astype(motion.places.dtype)
    return Animation(rig, places[:, joints], np.stack(rotations, axis=1, dtype=np.float32))


def driven(motion: Motion, rig: Rig, fits_steps: bool = True) -> Animation:
    """On another skeleton, whatever its rest pose. Joints that the body lacks follow their parents.

    If it `fits_steps`, the path is scaled to the rig's legs, and the feet keep to the floor.
    """
    body, motion = motion.body, motion if motion.has_floor else motion.grounded()
    try:
        joint_map = map_joints(rig.names, body=body, rig=rig)
    except DataError as error:  # Its advice is about reading tracks.
        raise DataError(re.split(r"\. (?:Map|Give) ", str(error))[0]) from error
    joint_map = calibrated(joint_map, np.empty((0, *rig.rest.shape)))
    carriers, rest = np.array(joint_map.carriers), motion.facts.get("rest")
    missing = np.flatnonzero(carriers < 0).tolist()
    if needed := [body.joints[joint] for joint in missing if joint in (0, *body.leg_joints)]:
        raise DataError(f"the rig has no joint for {', '.join(needed)}")
    places, rotations = retargeted(body, rest, motion.places, motion.rotations)
    places, world, _ = completed(replace(motion, places=places, rotations=rotations, facts={}))
    places, turned = unretargeted(body, joint_map.rest, places, world)
    assert turned is not None
    turned = turned if joint_map.turns is None else multiply(turned, inverse(joint_map.turns))

    top = rig.shared_line(carriers[carriers >= 0])[-1]
    joint_at = {top: 0} | {node: joint for joint, node in reversed([*enumerate(carriers)])}
    rotations = np.tile(UNTURNED, (len(places), len(rig.names), 1))
    ends = [j for j in body.leg_joints or range(1, len(carriers)) if carriers[j] >= 0]
    theirs = norm(rig.rest[carriers[ends]] - rig.rest[carriers[np.take(body.parents, ends)]])
    scale = theirs.sum() / motion.lengths()[ends].sum() if fits_steps else 1.0
    moving = rig.below(top)
    for node in moving:
        joint, parent = joint_at.get(node), rig.parents[node]
        rotations[:, node] = rotations[:, parent] if joint is None else turned[:, joint]
    nodes = kinematics.joint_places(rig.parents, rig.offsets, rotations, rig.rest[0])
    for joint in (j for j, kind in enumerate(body.kinds) if kind == "slide" and j not in missing):
        parent, node = body.parents[joint], carriers[joint]
        goal = nodes[:, carriers[parent]] + (places[:, joint] - places[:, parent]) * scale
        nodes[:, rig.below(node)] += (goal - nodes[:, node])[:, None]

    # Rigs differ in where they put the pelvis, but agree on the hips.
    anchors = list(body.heading[0]) if body.is_human else [0]
    anchors = anchors if (carriers[anchors] >= 0).all() else [0]
    shift = places[:, anchors].mean(axis=1) * scale - nodes[:, carriers[anchors]].mean(axis=1)
    feet = [joint for foot in body.feet for joint in body.below(foot) if carriers[joint] >= 0]
    if fits_steps and body.is_human and feet:
        sole = 0 if motion.facts else rig.rest[carriers[feet], 1].min() - rig.rest[moving, 1].min()
        lowest = places[:, feet, 1].min(axis=1) * scale + sole
        shift[:, 1] = lowest - nodes[:, carriers[feet], 1].min(axis=1)
    nodes[:, moving] += shift[:, None]
    # A joint that ends a chain has nothing to show, unless the tokens hold its rotation.
    lost = [j for j in missing if body.children[j] or motion.rotations is not None]
    unmatched = tuple(body.joints[joint] for joint in lost if motion.seen[:, joint].any())
    return Animation(rig, nodes, rotations, unmatched)


def write_smpl(path: Path, motion: Motion) -> None:
    """AMASS's keys. Unless it is restored, the motion is SMPL-X's with +z up, as AMASS has it."""
    facts, body = motion.facts, motion.body
    if not body.is_human:
        raise UsageError(f"SMPL is a human body, and {body.name} is not. Write a .bvh or .glb")
    model = facts.get("model", "smplx")
    model = "smplh" if model == "smpl" and body.hands else model
    rig = smpl_rig(model, bool(body.hands))
    _, places, world, _ = driven(motion, rig, fits_steps=not facts)
    back = inverse(UP_TO_Y[facts.get("up", "+z")])
    angles = quat.to_rotvec(kinematics.to_local(rig.parents, multiply(back, world)))
    poses = np.zeros((len(angles), _POSE_JOINTS[model], 3))
    poses[:, :BODY_JOINTS] = angles[:, :BODY_JOINTS]
    poses[:, poses.shape[1] + BODY_JOINTS - len(rig.names) :] = angles[:, BODY_JOINTS:]
    rows = motion.rows_at(np.arange(motion.first, motion.frames))
    with path.open("wb") as file:
        np.savez(
            file,
            poses=poses[rows].reshape(len(rows), -1),
            trans=rotate(back, places[rows, 0]) - rig.rest[0],
            betas=np.array(facts.get("betas", [0] * _BETAS), np.float64),
            gender=facts.get("gender", "neutral"),
            mocap_framerate=float(motion.fps),
            surface_model_type=model,
        )


def write_qpos(path: Path, motion: Motion, quaternion: str | None) -> None:
    """A row a frame: the root's position and quaternion, then the joint angles."""
    body, facts = motion.body, motion.facts
    if not body.columns:
        raise UsageError(f"a .csv holds a robot's joint angles, and {body.name} has no hinges")
    if (quaternion := quaternion or facts.get("quaternion")) is None:
        raise UsageError(
            "tools differ in the order of a quaternion's parts. Give --restore for the source's, "
            "or --set source.quaternion=xyzw or wxyz"
        )
    places, world, _ = completed(motion)
    back = inverse(UP_TO_Y[facts["up"] if "source" in facts else kinematics.source_of(body).up])
    rows = kinematics.to_qpos(body, rotate(back, places), multiply(back, world))
    rows[:, :3] /= facts.get("metres", 1)
    turns = quat.continuous(rows[:, 3:7]) * (-1 if rows[0, 6] < 0 else 1)
    rows[:, 3:7] = turns[:, ["xyzw".index(part) for part in quaternion]]
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for ids in motion.blocks():
            np.savetxt(file, rows[motion.rows_at(ids)], "%.8f", ",")


def write_bvh(path: Path, motion: Motion, metres: float | None) -> None:
    """`metres` is the length of the file's unit: by default 1, or the source's if restored."""
    body, facts = motion.body, motion.facts
    metres = metres or facts.get("metres", 1)
    if body.source:
        metres = body.source.metres if metres == facts.get("metres") else metres
        rig, offsets = body.source.rig, body.source.rig.offsets * body.source.metres
        # Another performer of the same rig has bones of other lengths.
        nodes = body.source.joints
        for joint, (node, length) in enumerate(zip(nodes, motion.lengths(), strict=True)):
            usual = rig.lengths[node] * body.source.metres * (body.kinds[joint] != "slide")
            if usual and rig.parents[node] == nodes[body.parents[joint]]:
                offsets[node] *= length / usual if abs(length - usual) > 0.02 * usual + 1e-4 else 1
        rig = Rig.from_offsets(rig.names, rig.parents, offsets, rig.ends)
        places, world = kinematics.on_source_rig(body, *completed(motion)[:2])
    else:
        rig, places, world, _ = on_own_rig(motion, as_source=facts.get("source") == "bvh")
    up = facts["up"] if facts.get("source") == "bvh" else "+y"
    root, *above = rig.line(rig.names.index(body.source_names[0]))
    # Many readers take position channels on the root alone or on every joint, but no mixture.
    all_move, order = "slide" in body.kinds or bool(above), sorted(rig.below(root), key=rig.line)
    lines, columns = _hierarchy(rig, order, rig.offsets / metres, all_move), []
    for node in (node for node in order if node not in rig.ends):
        parent, move = rig.parents[node], places[:, node]
        back = inverse(world[:, parent]) if node != root else inverse(UP_TO_Y[up])
        if all_move or node == root:
            columns.append(rotate(back, move - places[:, parent] * (node != root)) / metres)
        columns.append(euler_degrees(multiply(back, world[:, node])).astype(np.float32))
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in ("HIERARCHY", *lines, "MOTION"))
        file.write(f"Frames: {motion.frames - motion.first}\nFrame Time: {1 / motion.fps:.10f}\n")
        for rows in map(motion.rows_at, motion.blocks()):
            values = np.hstack([column[rows] for column in columns], dtype=float)
            np.savetxt(file, values.round(5) + 0, "%.5f")  # Adding 0 turns -0.0 into 0.0.


def _hierarchy(rig: Rig, order: list[int], offsets: Array, all_move: bool) -> Iterator[str]:
    """`order` is depth first."""
    offset = "OFFSET {:z.6f} {:z.6f} {:z.6f}".format
    depths = [len(rig.line(node)) - 1 for node in order]
    for node, depth, next_depth in zip(order, depths, [*depths[1:], 0], strict=True):
        lines = ["End Site", "{", "\t" + offset(*offsets[node])]
        if node not in rig.ends:
            moves = "3" if depth and not all_move else "6 Xposition Yposition Zposition"
            lines[0] = ("JOINT " if depth else "ROOT ") + re.sub(r"[\s{}]", "_", rig.names[node])
            lines.append(f"\tCHANNELS {moves} Zrotation Xrotation Yrotation")
            tip = ["\tEnd Site", "\t{", "\t\t" + offset(*offsets[node] * _END_SITE_SHARE), "\t}"]
            lines += tip if next_depth <= depth else []
        yield from ("\t" * depth + line for line in lines)
        yield from ("\t" * each + "}" for each in range(depth, next_depth - 1, -1))


def euler_degrees(rotations: Array) -> Array:
    """Angles about z, x and y, as near to the frame before as the rotation allows."""
    from scipy.spatial.transform import Rotation

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")  # The angles are right all the same.
        first = Rotation.from_quat(rotations).as_euler("ZXY")
    second = first * [1, -1, 1] + np.pi  # the same rotation
    same, other = (np.abs(_wrapped(each[1:] - first[:-1])).sum(axis=1) for each in (first, second))
    starts_second = np.abs(_wrapped(second[0])).sum() < np.abs(first[0]).sum()
    is_second = np.logical_xor.accumulate(np.append(starts_second, other < same))
    return np.degrees(np.unwrap(_wrapped(np.where(is_second[:, None], second, first)), axis=0))


def _wrapped(angles: Array) -> Array:
    return (angles + np.pi) % (2 * np.pi) - np.pi


class _Glb:
    def __init__(self, document: dict[str, Any], data: bytes = b"") -> None:
        self.document, self._data = document, bytearray(data)

    def add(self, key: str, item: dict[str, Any]) -> int:
        self.document.setdefault(key, []).append(item)
        return len(self.document[key]) - 1

    def accessor(self, values: Array, kind: str = "float32", target: int | None = None) -> int:
        values = np.ascontiguousarray(values, kind)
        self._data += bytes(-len(self._data) % 4)
        view = {"buffer": 0, "byteOffset": len(self._data), "byteLength": values.nbytes}
        self._data += values.tobytes()
        rows = values.reshape(len(values), -1)
        accessor = {
            "bufferView": self.add("bufferViews", view | ({"target": target} if target else {})),
            "componentType": _COMPONENTS[kind],
            "type": _KINDS[values.shape[1:]],
            "count": len(values),
            "min": rows.min(axis=0).tolist(),
            "max": rows.max(axis=0).tolist(),
        }
        return self.add("accessors", accessor)

    def animate(self, motion: Motion, curves: dict[tuple[int, str], Array]) -> None:
        """`curves` has a row for each stored frame, by node and property. Gaps hold the pose."""
        ids = motion.frame_ids
        keys = np.union1d(ids, [motion.first, motion.frames - 1, *(ids - 1).clip(motion.first)])
        rows, seconds = motion.rows_at(keys), (keys - motion.first) / motion.fps
        clock, ends = self.accessor(seconds), self.accessor(np.unique(seconds[[0, -1]]))
        clip: dict[str, list[Any]] = {"samplers": [], "channels": []}
        for index, ((node, path), values) in enumerate(curves.items()):
            values = quat.continuous(quat.normalized(values)) if path == "rotation" else values
            is_still = np.ptp(values, axis=0).max() < _STILL
            output = self.accessor(values[rows[:2] if is_still else rows])
            clip["channels"].append({"sampler": index, "target": {"node": node, "path": path}})
            clip["samplers"].append({"input": ends if is_still else clock, "output": output})
        self.document["animations"] = [{"name": "motion", **clip}]

    def save(self, path: Path) -> None:
        self._data += bytes(-len(self._data) % 4)
        others = self.document.get("buffers", [])[1:]
        self.document["buffers"] = [{"byteLength": len(self._data)}, *others]
        text = json.dumps(self.document, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 4)
        if (size := 28 + len(text) + len(self._data)) >= 2**32:
            raise DataError("a .glb holds at most 4 GB. Give a lower --fps, or --gaps split")
        with path.open("wb") as file:
            file.write(struct.pack("<4sIII4s", b"glTF", 2, size, len(text), b"JSON") + text)
            file.write(struct.pack("<I4s", len(self._data), b"BIN\0"))
            file.write(self._data)


def write_figure(path: Path, motion: Motion) -> None:
    body, (rig, places, world, _) = motion.body, on_own_rig(motion)
    rest, count = rig.rest - (0, rig.rest[:, 1].min(), 0), len(rig.names)
    nodes: list[dict[str, Any]] = [
        {"name": name, "translation": (offset if node else rest[0]).tolist()}
        | ({"children": rig.children(node)} if node in rig.parents else {})
        for node, (name, offset) in enumerate(zip(rig.names, rig.offsets, strict=True))
    ]
    nodes += [{"name": body.name, "children": [0]}, {"name": "figure", "mesh": 0, "skin": 0}]
    glb = _Glb({"asset": {"version": "2.0", "generator": "posetok"}, "scene": 0, "nodes": nodes})
    glb.add("scenes", {"nodes": [count, count + 1]})
    unbind = np.tile(np.eye(4), (count, 1, 1))
    unbind[:, 3, :3] = -rest  # glTF stores matrices by column
    glb.add("skins", {"joints": [*range(count)], "inverseBindMatrices": glb.accessor(unbind)})
    primitives = [
        _primitive(glb, parts, colour)
        for side, colour in _COLOURS.items()
        if (parts := list(_parts(body, replace(rig, rest=rest), side)))
    ]
    glb.add("meshes", {"name": "figure", "primitives": primitives})
    turns, moves = (
        kinematics.to_local(rig.parents, world),
        kinematics.local_offsets(rig.parents, places, world),
    )
    curves = {(node, "rotation"): turns[:, node] for node in range(count)}
    for node, offset in enumerate(rig.offsets):
        if not node or np.abs(moves[:, node] - offset).max() > 1e-4 * body.size:
            curves[node, "translation"] = moves[:, node]
    glb.animate(motion, curves)
    glb.save(path)


def _parts(body: Body, rig: Rig, side: int) -> Iterator[_Part]:
    """A rounded piece for each bone, and a ball at each joint. A human gets a face and hands."""
    _, up, ahead = np.eye(3)
    for joint in (joint for joint, its in enumerate(body.sides) if its == side):
        node = rig.names.index(body.source_names[joint])
        carrier, length, size = max(rig.parents[node], 0), rig.lengths[node], body.size
        start, end, is_finger = rig.rest[carrier], rig.rest[node], body.kinds[joint] == "finger"
        radius = size * (0.009 if is_finger else 0.045)
        radius = radius if body.is_human else min(radius / 2, length / 3 + radius / 8)
        yield node, end - 0.8 * radius * up, end + 0.8 * radius * up, 0.8 * radius
        if norm(end - start) > 1e-6 and body.kinds[joint] != "slide":
            is_trunk = body.is_human and joint in body.trunk[:-2]
            yield carrier, start, end, radius * (2.2 if is_trunk else 1)
        if not body.is_human or body.children[joint] or not length:
            continue
        if joint == body.trunk[-1]:
            # The last joint is the head's crown if its bone is long, and else the head's base.
            node, lift = (carrier, -0.09) if length > 0.12 * size else (node, 0.05)
            centre = end + lift * size * up
            yield node, centre - 0.12 * size * up, centre + 0.12 * size * up, 0.095 * size
            yield node, centre, centre + 0.125 * size * ahead, 0.025 * size
        else:
            reach = ahead if joint in body.feet else (end - start) / length
            yield node, end, end + reach * min(0.6 * length, 0.17 * size), 0.8 * radius


def _primitive(glb: _Glb, parts: list[_Part], colour: Sequence[float]) -> dict[str, Any]:
    """Each part is a ball, stretched from one of its ends to the other."""
    rings, sides = np.divmod(np.arange((_RINGS + 1) * _SIDES), _SIDES)
    down, around = rings * np.pi / _RINGS, sides * 2 * np.pi / _SIDES
    ball = np.stack([np.sin(down) * np.sin(around), np.cos(down), np.sin(down) * np.cos(around)], 1)
    corner = np.arange(_RINGS * _SIDES).reshape(_RINGS, _SIDES)
    beside, below = np.roll(corner, -1, axis=1), corner + _SIDES
    triangles = np.stack([corner, below, beside, beside, below, beside + _SIDES], -1)

    joints, starts, ends, radii = map(np.array, zip(*parts, strict=True))
    turns = quat.swing_between((0, 1, 0), ends - starts)[:, None]
    axes = np.stack([radii, norm(ends - starts) / 2, radii], axis=-1)[:, None]
    points = rotate(turns, ball * axes) + (starts + ends)[:, None] / 2
    normals = quat.normalized(rotate(turns, ball / axes))
    first = np.repeat(joints, len(ball))[:, None] * (1, 0, 0, 0)
    attributes = {
        "POSITION": glb.accessor(points.reshape(-1, 3), target=_VERTICES),
        "NORMAL": glb.accessor(normals.reshape(-1, 3), target=_VERTICES),
        "JOINTS_0": glb.accessor(first, "uint16", _VERTICES),
        "WEIGHTS_0": glb.accessor(np.tile((1, 0, 0, 0), (len(first), 1)), target=_VERTICES),
    }
    indices = np.add.outer(np.arange(len(parts)) * len(ball), triangles).ravel()
    material = {"pbrMetallicRoughness": {"baseColorFactor": [*colour, 1], "metallicFactor": 0}}
    return {
        "attributes": attributes,
        "indices": glb.accessor(indices, "uint32", _INDICES),
        "material": glb.add("materials", material),
    }


class Character:
    """A user's rigged .glb. Only its animations are replaced."""

    def __init__(self, path: Path) -> None:
        self._name = f"--onto {path}"
        with named(self._name):
            self._gltf = load_gltf(path)
            self._nodes = max(self._gltf.skeletons(), key=len)
            self._rig = self._gltf.rig(self._nodes)

    def write(self, path: Path, motion: Motion) -> tuple[str, ...]:
        """Give the names of the body's joints that the character lacks."""
        with named(self._name):
            animation = driven(motion, self._rig)
        gltf = self._gltf
        glb = _Glb(copy.deepcopy(gltf.document), gltf.buffers[0] if gltf.buffers else b"")
        glb.animate(motion, self._curves(animation))
        for node in self._nodes:
            # Only a node that has no matrix may be animated.
            if glb.document["nodes"][node].pop("matrix", None):
                parts = zip(("translation", "rotation", "scale"), gltf.trs(node), strict=True)
                glb.document["nodes"][node] |= {key: np.asarray(v).tolist() for key, v in parts}
        glb.save(path)
        return animation.unmatched

    def _curves(self, animation: Animation) -> dict[tuple[int, str], Array]:
        """Each node's transform in its parent's, whose axes and scale are the artist's."""
        gltf, curves = self._gltf, {}
        still, worlds = np.vstack([gltf.pose({}), [np.eye(4)]]), dict[int, Array]()
        for index, node in enumerate(self._nodes):
            worlds[index] = world = np.tile(np.eye(4), (len(animation.places), 1, 1))
            world[:, :3, :3] = (
                quat.to_matrix(animation.rotations[:, index]) @ gltf.rest[node, :3, :3]
            )
            world[:, :3, 3] = animation.places[:, index]
            above, parent = still[gltf.parents[node]], self._rig.parents[index]
            if parent >= 0:  # Plain nodes may lie between two joints.
                above = worlds[parent] @ np.linalg.pinv(still[self._nodes[parent]]) @ above
            local = np.linalg.pinv(above) @ world
            move, _, scale = gltf.trs(node)
            scales = np.copysign(np.linalg.norm(local[:, :3, :3], axis=1), scale)
            curves[node, "rotation"] = quat.from_matrix(local[:, :3, :3] / scales[:, None])
            if not np.allclose(local[:, :3, 3], move, 1e-4, 1e-5):
                curves[node, "translation"] = local[:, :3, 3]
            if not np.allclose(scales, scale, 1e-3):
                curves[node, "scale"] = scales
        return curves
