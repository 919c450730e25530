"""FBX, binary or text, through ufbx, which applies pivots, pre-rotations, layers and curves.

ufbx 0.0.5 counts too few references to its elements, and crashes the interpreter once one is
released. So it runs in a process of its own, which holds on to them all until it exits.
"""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from posetok.body.body import Body
from posetok.body.rig import METRES_PER_UNIT, Axis, Units
from posetok.body.rotations import UNTURNED
from posetok.errors import DataError, import_extra
from posetok.readers.clip import Clip
from posetok.readers.scenes.scene import Animation, Scene, Trs, frame_times, matrix, product
from posetok.readers.settings import SourceSettings
from posetok.store.blocks import damaged

_AXES = ("+x", "-x", "+y", "-y", "+z", "-z", "+y")  # as ufbx numbers them; the last is unknown
_HELD: list[list] = []


def read_clips(path: Path, settings: SourceSettings, body: Body | None) -> Iterator[Clip]:
    return _load(path).clips(settings, body)


def contents(path: Path) -> list[str]:
    return _load(path).contents("FBX")


def _load(path: Path) -> Scene:
    import_extra("ufbx", "fbx")
    with path.open("rb") as file:
        done = subprocess.run([sys.executable, "-Pm", __name__], stdin=file, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DataError(cause or f"ufbx ended with status {done.returncode}. Export it again")
    return cast(Scene, pickle.loads(done.stdout))


def _held(elements: Any) -> list:
    _HELD.append(list(elements))
    return _HELD[-1]


def _scene(data: bytes) -> Scene:
    import ufbx

    try:
        file = ufbx.load_memory(
            data,
            file_format=ufbx.FileFormat.FBX,
            ignore_embedded=True,
            skip_skin_vertices=True,
            # Maya's joints undo their parent's scale, which a plain tree needs extra nodes for.
            inherit_mode_handling=ufbx.InheritModeHandling.HELPER_NODES,
        )
    except ufbx.UfbxError as error:
        raise damaged(f"it is not readable as FBX: {error}") from error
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
    return Scene(
        [node.name for node in nodes],
        [node.parent.typed_id if node.parent else -1 for node in nodes],
        [root if node.is_root else _arrays(*node.local_transform) for node in nodes],
        joints,
        [bind],
        list(filter(None, (_animation(file, nodes, stack) for stack in _held(file.anim_stacks)))),
        cast(Units, units or "m"),
        cast(Axis, _AXES[up]),
    )


def _animation(file: Any, nodes: list[Any], stack: Any) -> Animation | None:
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
        baked[node] = _arrays(*zip(*poses, strict=True))
    return Animation(stack.name, fps, times, moved, baked.__getitem__)


def _arrays(translation: Any, rotation: Any, scale: Any) -> Trs:
    return np.array(translation), np.array(rotation), np.array(scale)


if __name__ == "__main__":
    gc.disable()
    try:
        pickle.dump(_scene(sys.stdin.buffer.read()), sys.stdout.buffer)
    except DataError as refusal:
        print(refusal, file=sys.stderr, flush=True)
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)
