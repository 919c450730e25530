"""glTF 2, as .glb or .gltf.

The document stays the plain JSON that it is, so that a character which is written again keeps
every extension that it had.
"""

import base64
import struct
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from posetok.body.body import Body
from posetok.body.rotations import UNTURNED, Array, cross, dot, from_matrix, norm, normalized, slerp
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.scenes.scene import Animation, Scene, Trs, frame_times, inverted, product
from posetok.readers.settings import SourceSettings
from posetok.store.blocks import damaged
from posetok.store.json_text import parse_json

_NUMBERS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_DEFAULTS = {"translation": np.zeros(3), "rotation": UNTURNED, "scale": np.ones(3)}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error)
_KEY_ROUNDING = 1e-4  # seconds; times are saved as float32
Curve = tuple[Array, Array, str]  # times, values and interpolation


class Gltf(Scene):
    def __init__(self, document: dict[str, Any], buffers: list[bytes]) -> None:
        self.document, self.buffers = document, buffers
        nodes, skins = document.get("nodes", []), document.get("skins", [])
        limits.check_limit(len(nodes), 50 * limits.MAX_POINTS, "nodes")
        parents = [-1] * len(nodes)
        for index, node in enumerate(nodes):
            for child in node.get("children", ()):
                parents[child] = index
        joints = {range(len(nodes))[joint] for skin in skins for joint in skin["joints"]}
        names = [str(node.get("name", "")) for node in nodes]
        super().__init__(names, parents, list(map(_default_trs, nodes)), joints)
        self.animations = list(filter(None, map(self._animation, document.get("animations", ()))))
        moved = {node for animation in self.animations for node in animation.nodes}
        for node in self.order if not skins else ():  # a file of motion alone has no skin
            if node in moved or (parents[node] in joints and "mesh" not in nodes[node]):
                joints.add(node)
        self.binds = self._binds(nodes, skins)

    def trs(self, node: int) -> Trs:
        return self.defaults[node]

    def accessor(self, index: int) -> Array:
        """(count, width) numbers."""
        entry = self.document["accessors"][index]
        shape, kind = (entry["count"], _WIDTHS[entry["type"]]), _NUMBERS[entry["componentType"]]
        limits.check_expansion(8 * shape[0] * shape[1], sum(map(len, self.buffers)))
        values = self._view(entry, shape, kind) if "bufferView" in entry else np.zeros(shape)
        if sparse := entry.get("sparse"):
            indices, count = sparse["indices"], sparse["count"]
            rows = self._view(indices, (count, 1), _NUMBERS[indices["componentType"]]).astype(int)
            values[rows[:, 0]] = self._view(sparse["values"], (count, shape[1]), kind)
        return np.maximum(values / np.iinfo(kind).max, -1) if entry.get("normalized") else values

    def _view(self, entry: dict[str, Any], shape: tuple[int, int], kind: str) -> Array:
        view, size = self.document["bufferViews"][entry["bufferView"]], np.dtype(kind).itemsize
        if any("meshopt" in name for name in view.get("extensions", ())):
            raise DataError("its data is compressed by meshopt. Export it without compression")
        start = view.get("byteOffset", 0)
        data = memoryview(self.buffers[view["buffer"]])[start : start + view["byteLength"]]
        strides = view.get("byteStride", size * shape[1]), size
        with np.errstate(invalid="ignore"):
            return np.ndarray(shape, kind, data, entry.get("byteOffset", 0), strides).astype(float)

    def _binds(self, nodes: list[dict], skins: list[dict]) -> list[dict[int, Array]]:
        """Some exporters bind the joints in the world, and some in the space of the mesh's node."""
        default, in_world, in_mesh = self.pose({}), {}, {}
        meshes = {node["skin"]: default[i] for i, node in enumerate(nodes) if "skin" in node}
        for index, skin in enumerate(skins):
            if "inverseBindMatrices" in skin:
                inverses = self.accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4)
                for joint, inverse in zip(skin["joints"], inverses, strict=False):
                    in_world[joint] = inverted(inverse.T)
                    in_mesh[joint] = product(meshes.get(index, np.eye(4)), in_world[joint])
        return [in_world, in_mesh]

    def _animation(self, entry: dict[str, Any]) -> Animation | None:
        curves: dict[tuple[int, str], Curve] = {}
        accessor = cache(self.accessor)
        for channel in entry["channels"]:
            target, sampler = channel["target"], entry["samplers"][channel["sampler"]]
            if "node" not in target or (path := target["path"]) not in _DEFAULTS:
                continue
            times, kind = accessor(sampler["input"])[:, 0], sampler.get("interpolation", "LINEAR")
            if not (np.isfinite(times).all() and times.size and (np.diff(times) >= 0).all()):
                raise ValueError("the times of its keys do not rise")
            shape = len(times), 3 if kind == "CUBICSPLINE" else 1, len(_DEFAULTS[path])
            node = range(len(self.names))[target["node"]]
            curves[node, path] = times, accessor(sampler["output"]).reshape(shape), kind
        if not (keys := [times for times, _, _ in curves.values()]):
            return None
        steps = np.diff(np.unique(max(keys, key=len)))
        fps = 1 / steps[steps < 1.5 * np.median(steps)].mean() if len(steps) else 0
        fps = round(fps) if abs(fps - round(fps)) < 0.01 else round(float(fps), 3)
        start, end = min(times[0] for times in keys), max(times[-1] for times in keys)
        name, nodes = str(entry.get("name", "")), {node for node, _ in curves}
        fps, times = frame_times(start, end, fps, len(nodes))
        return Animation(name, fps, times, nodes, partial(self._moved, curves, times))

    def _moved(self, curves: dict[tuple[int, str], Curve], times: Array, node: int) -> Trs:
        translation, rotation, scale = (
            _sampled(*curves[node, path], times) if (node, path) in curves else default
            for path, default in zip(_DEFAULTS, self.defaults[node], strict=True)
        )
        return translation, rotation, scale


def _sampled(keys: Array, values: Array, kind: str, times: Array) -> Array:
    before = np.clip(np.searchsorted(keys, times + _KEY_ROUNDING) - 1, 0, len(keys) - 1)
    after = np.minimum(before + 1, len(keys) - 1)
    span, a, b = (keys[after] - keys[before])[:, None], values[before], values[after]
    t = np.clip((times - keys[before])[:, None] / np.where(span > 0, span, np.inf), 0, 1)
    if kind == "STEP":
        return a[:, 0]
    if kind == "CUBICSPLINE":  # each key has its incoming tangent, its value and its outgoing one
        bend = span * t * (1 - t) * ((1 - t) * a[:, 2] - t * b[:, 0])
        return a[:, 1] + (b[:, 1] - a[:, 1]) * t * t * (3 - 2 * t) + bend
    if values.shape[2] == len(UNTURNED):
        return slerp(normalized(a[:, 0]), normalized(b[:, 0]), t[:, 0])
    return a[:, 0] + (b[:, 0] - a[:, 0]) * t


def _default_trs(node: dict[str, Any]) -> Trs:
    if "matrix" not in node:
        translation, rotation, scale = (
            np.array(node.get(path, default), float).reshape(default.shape)
            for path, default in _DEFAULTS.items()
        )
        return translation, rotation, scale
    columns = np.array(node["matrix"], float).reshape(4, 4)[:, :3]
    scale = norm(columns[:3]) * np.sign(dot(columns[0], cross(columns[1], columns[2])))
    return columns[3], from_matrix((columns[:3] / scale[:, None]).T), scale


def load_gltf(path: Path) -> Gltf:
    limits.check_limit(path.stat().st_size, 4 * limits.MAX_JSON_BYTES, "bytes")
    text, binary = path.read_bytes(), b""
    try:
        if text.startswith(b"glTF") or path.suffix.lower() == ".glb":
            magic, version, size, length = struct.unpack_from("<4s3I", text)
            if (magic, version) != (b"glTF", 2):
                raise DataError("it is not a binary file of glTF 2. Export it as one")
            if len(text) < size:
                raise damaged(f"it has {len(text):,} of its {size:,} bytes")
            text, binary = text[20 : 20 + length], text[28 + length : size]
        document = parse_json(text.rstrip(b"\0"))
        if not str(document["asset"]["version"]).startswith("2"):
            raise DataError("it is not glTF 2. Export it again as that")
        entries = document.get("buffers", ())
        buffers = [_buffer(path, entry["uri"]) if "uri" in entry else binary for entry in entries]
        with np.errstate(all="ignore"):
            return Gltf(document, buffers)
    except DataError:
        raise
    except _MALFORMED as error:
        raise damaged(f"it is not valid glTF: {type(error).__name__}: {error}") from error


def _buffer(path: Path, uri: str) -> bytes:
    if uri.startswith("data:"):
        return base64.b64decode(uri.partition(",")[2])
    name = Path(unquote(uri))
    # A downloaded file must not draw others of the user's into what is written from it.
    if name.is_absolute() or ".." in name.parts or not (path.parent / name).is_file():
        raise DataError(f"its data, {uri[:200]!r}, is not in its folder. Put it there, or use .glb")
    return (path.parent / name).read_bytes()


def read_clips(path: Path, settings: SourceSettings, body: Body | None) -> Iterator[Clip]:
    return load_gltf(path).clips(settings, body)


def contents(path: Path) -> list[str]:
    return load_gltf(path).contents("glTF")
