"""Binary glTF: the motion on a jointed wooden figure, or on the user's own rigged character."""

import copy
import json
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from posetok.body.body import Body
from posetok.body.kinematics import local_offsets, to_local
from posetok.body.rig import Rig
from posetok.body.rotations import (
    Array,
    continuous,
    from_matrix,
    norm,
    normalized,
    rotate,
    swing_between,
    to_matrix,
)
from posetok.decoding.motion import Motion
from posetok.decoding.rigs import Animation, driven, on_own_rig
from posetok.decoding.sources import named
from posetok.errors import DataError
from posetok.readers.scenes import load_gltf

_COMPONENTS = {"float32": 5126, "uint16": 5123, "uint32": 5125}
_KINDS = {(): "SCALAR", (3,): "VEC3", (4,): "VEC4", (4, 4): "MAT4"}
_VERTICES, _INDICES = 34962, 34963
_STILL = 2e-6
_SIDES, _RINGS = 12, 8  # of each rounded part
_COLOURS = {0: (0.62, 0.45, 0.26), 1: (0.02, 0.2, 0.5), -1: (0.7, 0.13, 0.01)}  # by side

_Part = tuple[int, Array, Array, float]  # the node that carries it, its two ends, and its radius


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
        clocks = {"all": self.accessor(seconds), "ends": self.accessor(np.unique(seconds[[0, -1]]))}
        samplers, channels = list[Any](), []
        for (node, path), values in curves.items():
            values = continuous(normalized(values)) if path == "rotation" else values
            is_still = np.ptp(values, axis=0).max() < _STILL
            output = self.accessor(values[rows[:2] if is_still else rows])
            channels.append({"sampler": len(samplers), "target": {"node": node, "path": path}})
            samplers.append({"input": clocks["ends" if is_still else "all"], "output": output})
        self.document["animations"] = [
            {"name": "motion", "samplers": samplers, "channels": channels}
        ]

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
    turns, moves = to_local(rig.parents, world), local_offsets(rig.parents, places, world)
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
    down, around = np.meshgrid(
        np.linspace(0, np.pi, _RINGS + 1), np.arange(_SIDES) * 2 * np.pi / _SIDES, indexing="ij"
    )
    ball = np.stack(
        [np.sin(down) * np.sin(around), np.cos(down), np.sin(down) * np.cos(around)], -1
    )
    corner = np.arange(_RINGS * _SIDES).reshape(_RINGS, _SIDES)
    beside = np.roll(corner, -1, axis=1)
    triangles = np.stack(
        [corner, corner + _SIDES, beside, beside, corner + _SIDES, beside + _SIDES], -1
    )

    joints, starts, ends, radii = map(np.array, zip(*parts, strict=True))
    ball, turns = ball.reshape(-1, 3), swing_between((0, 1, 0), ends - starts)[:, None]
    axes = np.stack([radii, norm(ends - starts) / 2, radii], axis=-1)[:, None]
    points = rotate(turns, ball * axes) + (starts + ends)[:, None] / 2
    normals = normalized(rotate(turns, ball / axes))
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
        self.path = path
        with named(f"--onto {path}"):
            self._gltf = load_gltf(path)
            self._nodes = max(self._gltf.skeletons(), key=len)
            self._rig = self._gltf.rig(self._nodes)

    def write(self, path: Path, motion: Motion) -> tuple[str, ...]:
        """Give the names of the body's joints that the character lacks."""
        try:
            animation = driven(motion, self._rig)
        except DataError as error:
            cause = re.split(r"\. (?:Map|Give) ", str(error))[
                0
            ]  # The advice is about reading tracks.
            raise DataError(f"--onto {self.path}: {cause}") from error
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
            world[:, :3, :3] = to_matrix(animation.rotations[:, index]) @ gltf.rest[node, :3, :3]
            world[:, :3, 3] = animation.places[:, index]
            above, parent = still[gltf.parents[node]], self._rig.parents[index]
            if parent >= 0:  # Plain nodes may lie between two joints.
                above = worlds[parent] @ np.linalg.pinv(still[self._nodes[parent]]) @ above
            local = np.linalg.pinv(above) @ world
            move, _, scale = gltf.trs(node)
            scales = np.copysign(np.linalg.norm(local[:, :3, :3], axis=1), scale)
            curves[node, "rotation"] = from_matrix(local[:, :3, :3] / scales[:, None])
            if not np.allclose(local[:, :3, 3], move, 1e-4, 1e-5):
                curves[node, "translation"] = local[:, :3, 3]
            if not np.allclose(scales, scale, 1e-3):
                curves[node, "scale"] = scales
        return curves
