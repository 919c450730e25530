"""FBX, binary or text, through ufbx, which applies pivots, pre-rotations, layers and curves."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from posetok.body.rig import METRES_PER_UNIT, Axis, Units
from posetok.body.rotations import UNTURNED, Array
from posetok.errors import import_extra
from posetok.readers.clip import Clip
from posetok.readers.scenes.scene import Animation, Scene, Trs, matrix, product
from posetok.readers.settings import SourceSettings
from posetok.store.blocks import damaged

_AXES = ("+x", "-x", "+y", "-y", "+z", "-z", "+y")  # as ufbx numbers them; the last is unknown


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    return _load(path).clips()


def contents(path: Path) -> list[str]:
    return _load(path).contents("FBX")


def _load(path: Path) -> Scene:
    ufbx = import_extra("ufbx", "fbx")
    try:
        file = ufbx.load_memory(
            path.read_bytes(),
            file_format=ufbx.FileFormat.FBX,
            ignore_embedded=True,
            skip_skin_vertices=True,
            # Maya's joints undo their parent's scale, which a plain tree needs extra nodes for.
            inherit_mode_handling=ufbx.InheritModeHandling.HELPER_NODES,
        )
    except ufbx.UfbxError as error:
        raise damaged(f"it is not readable as FBX: {error}") from error
    nodes, (right, up, front) = list(file.nodes), map(int, file.settings.axes)
    metres = file.settings.unit_meters
    fits = (unit for unit, size in METRES_PER_UNIT.items() if abs(size - metres) < size / 1000)
    units = next(fits, None)
    # The root turns other units into metres, and left-handed axes into right-handed ones.
    scale = np.full(3, 1 if units else metres, float)
    if (right + up + front + ((up // 2 - right // 2) % 3 != 1)) % 2:
        scale[right // 2 % 3] *= -1
    root = np.zeros(3), UNTURNED, scale
    joints = {node.typed_id for node in nodes if node.bone}
    bind = {}
    for cluster in file.skin_clusters:
        if node := cluster.bone_node:
            joints.add(node.typed_id)
            own = np.vstack([np.transpose(cluster.bind_to_world), [0, 0, 0, 1]])
            bind[node.typed_id] = product(matrix(*root), own)
    return Scene(
        [node.name for node in nodes],
        [node.parent.typed_id if node.parent else -1 for node in nodes],
        [root if node.is_root else _arrays(*node.local_transform) for node in nodes],
        joints,
        [bind],
        list(filter(None, (_animation(file, nodes, stack) for stack in file.anim_stacks))),
        cast(Units, units or "m"),
        cast(Axis, _AXES[up]),
    )


def _animation(file: Any, nodes: list[Any], stack: Any) -> Animation | None:
    index = {node.element_id: node.typed_id for node in nodes}
    props = [p for layer in stack.layers for p in layer.anim_props if p.element.element_id in index]
    curves = [c for prop in props for c in prop.anim_value.curves if c and len(c.keyframes)]
    if not curves:
        return None
    moved = {index[prop.element.element_id] for prop in props}
    moved |= {node.typed_id for node in nodes if node.is_scale_helper}
    start, end = min(curve.min_time for curve in curves), max(curve.max_time for curve in curves)
    if max(start, stack.time_begin) < min(end, stack.time_end):  # a take may be part of its curves
        start, end = max(start, stack.time_begin), min(end, stack.time_end)
    trs = partial(_moved, file, stack.anim, nodes)
    return Animation(stack.name, start, end, file.settings.frames_per_second, moved, trs)


def _moved(file: Any, anim: Any, nodes: list[Any], node: int, times: Array) -> Trs:
    """`file` is held since it owns the memory of the others."""
    poses = [nodes[node].evaluate_transform(anim, time) for time in times.tolist()]
    return _arrays(*zip(*poses, strict=True))


def _arrays(translation: Any, rotation: Any, scale: Any) -> Trs:
    return np.array(translation), np.array(rotation), np.array(scale)
