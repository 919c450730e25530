"""glTF 2 and FBX: a tree of nodes, some of them joints, and animations that move it."""

import base64
import gc
import os
import pickle
import re
import struct
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import unquote

import numpy as np

from posetok.body import rotations
from posetok.body.body import METRES_PER_UNIT, Axis, Body, Rig, Units
from posetok.body.names import rig_units
from posetok.body.rotations import UNTURNED, Array, cross, dot, norm, normalized
from posetok.errors import DataError, import_extra
from posetok.readers import limits
from posetok.readers.clip import WITH_ROTATION, Clip, parsing
from posetok.readers.settings import SourceSettings
from posetok.store.blocks import damaged
from posetok.store.jsonl import parse_json

_LEAST_FPS, _MOST_FPS = 30, 240  # sparse keys are evaluated more often, so that their curves count
_FIRST_FRAME = 0.1  # seconds; editors count from frame 1, so a first key this early is the start
_KEY_ROUNDING = 1e-4  # seconds; times are saved as float32
_NUMBERS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_DEFAULTS = {"translation": np.zeros(3), "rotation": UNTURNED, "scale": np.ones(3)}
_FBX_AXES = ("+x", "-x", "+y", "-y", "+z", "-z", "+y")  # as ufbx numbers them; the last is unknown
_HELD: list[list] = []
Curve = tuple[Array, Array, str]  # times, values and interpolation
Trs = Sequence[Array]  # translation, quaternion xyzw and scale, against the parent


class Animation(NamedTuple):
    name: str
    fps: float
    times: Array  # of its frames, in seconds
    nodes: set[int]  # that it moves
    trs: Callable[[int], Trs]  # of one of those, in each frame
    start: float = 0  # on the timeline, in seconds


def read_clips(path: Path, settings: SourceSettings, body: Body | None) -> Iterator[Clip]:
    """One for each character and animation. Without any, one of no frames gives the rig."""
    scene = _load_fbx(path) if path.suffix.lower() == ".fbx" else load_gltf(path)
    still = Animation("", _LEAST_FPS, np.empty(0), set(), scene.trs)
    for person, nodes in enumerate(skeletons := scene.skeletons()):
        rig, needed = scene.rig(nodes), {n for node in nodes for n in scene.line(node)}
        # Exporters often state a unit that the numbers are not in. A person's legs show it.
        is_person = body is not None and body.is_built_in and settings.units is None
        units = rig_units(rig) if is_person else scene.units
        note = f"it states {scene.units}, which fits no person, so its units are taken as {units}"
        own = [each for each in scene.animations if each.nodes & needed] or [still]
        for animation, suffix in zip(own, _suffixes(own, path.stem), strict=True):
            frames, first = len(animation.times), round(animation.start * animation.fps)
            yield Clip(
                (frames, len(nodes), WITH_ROTATION),
                scene.blocks(animation, nodes, needed),
                suffix=f"_{person}" * (len(skeletons) > 1) + suffix,
                rig=rig,
                frames=first + np.arange(frames) if animation.start > _FIRST_FRAME else None,
                units=units,
                notes=(note,) * (units != scene.units),
                up=scene.up,
                fps=animation.fps,
                facts={"smooth": True, "animation": True},
            )


def _suffixes(animations: list[Animation], stem: str) -> list[str]:
    """Each one's name, said once: Blender writes rig|action, and both may be the file's name."""
    parts = (dict.fromkeys(each.name.strip().split("|")) for each in animations)
    names = [re.sub(r'[\\/:*?"<>\0-\x1f]', "_", "_".join(each)) for each in parts]
    if not names[1:] and (not names[0] or f"_{stem}".endswith(f"_{names[0]}")):
        return [""]
    counts = Counter(name.lower() for name in names)
    return [
        f"_{name}" if name and counts[name.lower()] == 1 else f"_{number}_{name}".rstrip("_")
        for number, name in enumerate(names)
    ]


def frame_times(start: float, end: float, key_rate: float, nodes: int) -> tuple[float, Array]:
    """The rate at which an animation is evaluated, and the times."""
    fps = float(min(max(_LEAST_FPS, key_rate), _MOST_FPS))
    limits.check_frames((end - start) * fps)
    limits.check_limit((end - start) * fps * nodes, limits.MAX_ELEMENTS // 40, "poses of joints")
    return fps, start + np.arange(int((end - start) * fps + 1.01)) / fps


@dataclass
class Scene:
    """Sequences are indexed by node."""

    names: Sequence[str]
    parents: Sequence[int]  # -1 for none
    defaults: Sequence[Trs]
    joints: set[int]
    # Readings of where the joints stood when the skin was bound, as matrices in the world.
    binds: Sequence[Mapping[int, Array]] = ()
    animations: list[Animation] = field(default_factory=list)
    units: Units = "m"
    up: Axis = "+y"

    @cached_property
    def order(self) -> list[int]:
        """The nodes, each followed by those below it."""
        children = defaultdict(list)
        for node, parent in enumerate(self.parents):
            children[parent].append(node)
        order, waiting = [], children[-1][::-1]
        while waiting:
            order.append(node := waiting.pop())
            waiting += children[node][::-1]
        if len(order) < len(self.parents):
            raise DataError("its nodes hang from each other in a circle. Export it again")
        return order

    @cached_property
    def rest(self) -> Array:
        """(nodes, 4, 4) in the world: the bind pose, as the nodes may be left in any other."""
        default, joints = self.pose({}), sorted(self.joints)
        above = [max(0, self.parents[joint]) for joint in joints]

        def sizes(pose: Array) -> Array:
            return norm(pose[joints, :3, 3] - pose[above, :3, 3])

        # A bind pose of another size is in the mesh's own units, and says nothing of the world.
        poses = [self.pose(bind) for bind in self.binds]
        slack = np.median(sizes(default)) / 20
        poses = [pose for pose in poses if np.median(np.abs(sizes(pose) - sizes(default))) <= slack]
        return min(poses, key=lambda pose: np.abs(pose - default)[joints].sum(), default=default)

    def trs(self, node: int) -> Trs:
        return self.defaults[node]

    @np.errstate(all="ignore")
    def pose(self, given: Mapping[int, Array]) -> Array:
        """Each node in the world: as given, or else where it hangs by default."""
        world = np.tile(np.eye(4), (len(self.parents) + 1, 1, 1))
        for node in self.order:
            own = product(world[self.parents[node]], matrix(*self.defaults[node]))
            world[node] = given.get(node, own)
        return world[:-1]

    def skeletons(self) -> list[list[int]]:
        """Each character's joints, parents first. A prop's few are left out."""
        tops = {-1: -1}
        for node in self.order:
            above = tops[self.parents[node]]
            tops[node] = node if above < 0 and node in self.joints else above
        sizes = Counter(tops[joint] for joint in self.joints)
        if len(self.joints) < 2:
            raise DataError("it has no skeleton, only a mesh. Export the rigged character")
        limits.check_limit(len(self.joints), limits.MAX_POINTS, "joints")
        largest, trees = max(sizes.values()), defaultdict(list)
        alike = [top for top, size in sizes.items() if size >= max(10, 0.9 * largest)]
        for joint in filter(self.joints.__contains__, self.order):
            # Limbs that hang side by side from a plain node are one skeleton, with it as the root.
            holder = self.parents[tops[joint]]
            is_limb = not alike[1:] and holder >= 0 and bool(self.names[holder])
            is_limb = is_limb and sum(self.parents[top] == holder for top in sizes) > 1
            trees[holder if is_limb else tops[joint]].append(joint)
        found = [list(dict.fromkeys([root, *joints])) for root, joints in trees.items()]
        return [nodes for nodes in found if len(nodes) > max(map(len, found)) / 2]

    def rig(self, nodes: Sequence[int]) -> Rig:
        index, names = {node: joint for joint, node in enumerate(nodes)}, list[str]()
        parents = [next((index[n] for n in self.line(j)[1:] if n in index), -1) for j in nodes]
        for node in nodes:
            name = self.names[node] or "node"
            names.append(f"{name}_{node}" if name in names else name)
        if not np.isfinite(rest := self.rest[list(nodes), :3, 3]).all():
            raise DataError("its skeleton's rest pose is not finite. Export it again")
        return Rig(tuple(names), tuple(parents), rest)

    def line(self, node: int) -> list[int]:
        """The node and those above it."""
        line = [node]
        while self.parents[line[-1]] >= 0:
            line.append(self.parents[line[-1]])
        return line

    def blocks(self, animation: Animation, nodes: list[int], needed: set[int]) -> Iterator[Array]:
        step = limits.BLOCK_VALUES // (4 * len(needed)) + 1
        trs = cache(lambda node: animation.trs(node) if node in animation.nodes else self.trs(node))
        for first in range(0, len(animation.times), step):
            rows = slice(first, first + step)
            world = {-1: np.tile(np.eye(4), (len(animation.times[rows]), 1, 1))}
            with np.errstate(all="ignore"):
                for node in filter(needed.__contains__, self.order):
                    own = (part[rows] if part.ndim > 1 else part for part in trs(node))
                    world[node] = product(world[self.parents[node]], matrix(*own))
                pose = np.stack([world[node] for node in nodes], axis=1)
                # Two of a joint's axes give its rotation, however it is scaled or mirrored.
                axes = (each[..., :3, axis] for each in (self.rest[nodes], pose) for axis in (1, 0))
                turns = rotations.aligning(*axes)
            yield np.concatenate([pose[..., :3, 3], turns], axis=2)


def matrix(translation: Array, rotation: Array, scale: Array) -> Array:
    linear = rotations.to_matrix(normalized(rotation)) * scale[..., None, :]
    result = np.zeros((*np.broadcast_shapes(linear.shape[:-2], translation.shape[:-1]), 4, 4))
    result[..., :3, :3], result[..., :3, 3], result[..., 3, 3] = linear, translation, 1
    return result


def product(a: Array, b: Array) -> Array:
    """a @ b without BLAS, whose last bits depend on the CPU."""
    return dot(a[..., :, None, :], np.swapaxes(b, -1, -2)[..., None, :, :])


def inverted(affine: Array) -> Array:
    x, y, z, shift = affine[:3].T
    result = np.eye(4)
    result[:3, :3] = np.stack([cross(y, z), cross(z, x), cross(x, y)]) / dot(x, cross(y, z))
    result[:3, 3] = -dot(result[:3, :3], shift)
    return result


class Gltf(Scene):
    """The document stays plain JSON, so a character that is written again keeps its extensions."""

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

        def trs(node: int) -> Trs:
            own = zip(_DEFAULTS, self.defaults[node], strict=True)
            return [_sampled(*curves[node, p], times) if (node, p) in curves else d for p, d in own]

        return Animation(name, fps, times, nodes, trs, start)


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
        return rotations.slerp(normalized(a[:, 0]), normalized(b[:, 0]), t[:, 0])
    return a[:, 0] + (b[:, 0] - a[:, 0]) * t


def _default_trs(node: dict[str, Any]) -> Trs:
    if "matrix" not in node:
        return [np.array(node.get(p, d), float).reshape(d.shape) for p, d in _DEFAULTS.items()]
    columns = np.array(node["matrix"], float).reshape(4, 4)[:, :3]
    scale = norm(columns[:3]) * np.sign(dot(columns[0], cross(columns[1], columns[2])))
    return columns[3], rotations.from_matrix((columns[:3] / scale[:, None]).T), scale


@parsing()
@np.errstate(all="ignore")
def load_gltf(path: Path) -> Gltf:
    limits.check_limit(path.stat().st_size, 4 * limits.MAX_JSON_BYTES, "bytes")
    text, binary = path.read_bytes(), b""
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
    return Gltf(document, buffers)


def _buffer(path: Path, uri: str) -> bytes:
    if uri.startswith("data:"):
        return base64.b64decode(uri.partition(",")[2])
    name = Path(unquote(uri))
    # A downloaded file must not draw others of the user's into what is written from it.
    if name.is_absolute() or ".." in name.parts or not (path.parent / name).is_file():
        raise DataError(f"its data, {uri[:200]!r}, is not in its folder. Put it there, or use .glb")
    return (path.parent / name).read_bytes()


def _load_fbx(path: Path) -> Scene:
    """ufbx 0.0.5 counts too few references to its elements, and crashes the interpreter once one is
    released. So it runs in a process of its own, which holds on to them all until it exits.
    """
    import_extra("ufbx", "fbx")
    code = f"import {__name__} as scenes; scenes._convert_fbx()"
    with path.open("rb") as file:
        done = subprocess.run([sys.executable, "-Pc", code], stdin=file, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DataError(f"it is not readable as FBX ({cause or done.returncode}). Export it again")
    return cast(Scene, pickle.loads(done.stdout))


def _held(elements: Any) -> list:
    _HELD.append(list(elements))
    return _HELD[-1]


def _fbx_scene(data: bytes) -> Scene:
    """ufbx applies pivots, pre-rotations, layers and curves."""
    import ufbx

    file = ufbx.load_memory(
        data,
        file_format=ufbx.FileFormat.FBX,
        ignore_embedded=True,
        skip_skin_vertices=True,
        # Maya's joints undo their parent's scale, which a plain tree needs extra nodes for.
        inherit_mode_handling=ufbx.InheritModeHandling.HELPER_NODES,
    )
    _held([file])
    nodes, (right, up, front) = _held(file.nodes), map(int, file.settings.axes)
    metres = file.settings.unit_meters
    fits = (unit for unit, size in METRES_PER_UNIT.items() if abs(size - metres) < size / 1000)
    units = next(fits, None)
    # The root turns other units into metres, and left-handed axes into right-handed ones.
    scale = np.full(3, 1 if units else metres, float)
    if (right + up + front + ((up // 2 - right // 2) % 3 != 1)) % 2:
        scale[right // 2 % 3] *= -1
    root = np.zeros(3), UNTURNED, scale
    # A helper takes over its node's bone and skin.
    own = [(node.parent if node.is_scale_helper else node).typed_id for node in nodes]
    joints = {own[node.typed_id] for node in nodes if node.bone}
    bind = {}
    for cluster in _held(file.skin_clusters):
        if node := cluster.bone_node:
            joints.add(own[node.typed_id])
            bound = np.vstack([np.transpose(cluster.bind_to_world), [0, 0, 0, 1]])
            bind[own[node.typed_id]] = product(matrix(*root), bound)
    animations = (_fbx_animation(file, nodes, stack) for stack in _held(file.anim_stacks))
    return Scene(
        [node.name for node in nodes],
        [node.parent.typed_id if node.parent else -1 for node in nodes],
        [root if node.is_root else [*map(np.array, node.local_transform)] for node in nodes],
        joints,
        [bind],
        list(filter(None, animations)),
        cast(Units, units or "m"),
        cast(Axis, _FBX_AXES[up]),
    )


def _fbx_animation(file: Any, nodes: list[Any], stack: Any) -> Animation | None:
    index = {node.element_id: node.typed_id for node in nodes}
    props = [prop for layer in _held(stack.layers) for prop in _held(layer.anim_props)]
    props = [prop for prop in props if prop.element.element_id in index]
    curves = [c for prop in props for c in _held(prop.anim_value.curves) if c and len(c.keyframes)]
    if not curves:
        return None
    moved = {index[prop.element.element_id] for prop in props}
    moved |= {node.typed_id for node in nodes if node.is_scale_helper}
    start, end = min(curve.min_time for curve in curves), max(curve.max_time for curve in curves)
    if max(start, stack.time_begin) < min(end, stack.time_end):  # a take may be part of its curves
        start, end = max(start, stack.time_begin), min(end, stack.time_end)
    fps, times = frame_times(start, end, file.settings.frames_per_second, len(moved))
    baked = {}
    for node in moved:
        poses = [nodes[node].evaluate_transform(stack.anim, time) for time in times.tolist()]
        baked[node] = [*map(np.array, zip(*poses, strict=True))]
    return Animation(stack.name, fps, times, moved, baked.__getitem__)


def _convert_fbx() -> None:
    gc.disable()
    pickle.dump(_fbx_scene(sys.stdin.buffer.read()), sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)
