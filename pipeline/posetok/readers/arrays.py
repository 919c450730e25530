"""From a file's named arrays to clips: of joint positions, SMPL's parameters, or features."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.containers import Arrays, Stored, open_arrays
from posetok.readers.keys import (
    FEWEST_POINTS,
    check_pose_shape,
    choose_pose_key,
    entry_lengths,
    find_key,
    flat_width,
    marked,
    pose_like,
    rotation_advice,
    values_beside,
)
from posetok.readers.settings import SourceSettings
from posetok.readers.smpl import feature_clip, parameter_clips
from posetok.readers.smpl_layouts import SMPL_PRESETS, Parameters, find_parameters, named_by

_POSE_AXES = ["time", "joint", "xyz"]
_FEATURES = 263  # numbers in a frame of HumanML3D
_NO_POSES = ("mocap_framerate", "mocap_frame_rate", "smpl_scaling", "flat_hand_mean")


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    with open_arrays(path) as arrays:
        if parameters := _parameters(arrays, settings):
            yield from parameter_clips(parameters, settings)
        elif features := _features(arrays, settings):
            yield feature_clip(features, settings)
        elif not arrays and settings.preset == "wham":  # it saves an empty dict if it saw nobody
            yield Clip((0, len(SKELETONS["smpl22"]), 3), [], skeleton="smpl22", up="+y")
        else:
            arrays = _numbers(arrays)
            for suffix, key in _position_keys(arrays, settings).items():
                yield from _position_clips(arrays, key, suffix, settings)


def contents(path: Path) -> list[str]:
    with open_arrays(path) as arrays:
        lines = [f"{key or 'array'}: {array}" for key, array in arrays.items()]
        for best in _parameters(arrays, SourceSettings())[:1]:
            tool = best.layout.tool and f", as {best.layout.tool} saves them"
            lines.insert(0, f"SMPL parameters{tool}")
        return ["HumanML3D features", *lines] if _features(arrays, SourceSettings()) else lines


def _numbers(arrays: Arrays) -> Arrays:
    """Without the text and the lone numbers that only a body model needs."""
    return {
        key: array
        for key, array in arrays.items()
        if array.dtype.kind not in "SU" and key.rpartition(".")[2] not in _NO_POSES
    }


def _parameters(arrays: Arrays, settings: SourceSettings) -> list[Parameters]:
    """Those to read: none where the user or the file has joint positions to offer."""
    found = find_parameters(arrays, settings)
    if settings.key is not None and list(arrays) != [""]:
        return named_by(settings.key, found)
    if not found or settings.preset in SMPL_PRESETS:
        return found
    shapes = {key: array.shape for key, array in _numbers(arrays).items()}
    try:
        key = choose_pose_key(shapes, None, dimensions=3)
    except DataError:
        return found
    known = [(len(joints), width) for joints in SKELETONS.values() for width in (3, 4)]
    has_skeleton = "marker" not in key and shapes[key][-2:] in known
    is_mapped = settings.joints or settings.axes or has_skeleton
    return [] if is_mapped and not named_by(key, found) else found


def _features(arrays: Arrays, settings: SourceSettings) -> Stored | None:
    shapes = {key: array.shape for key, array in arrays.items()}
    if settings.key is not None and list(arrays) != [""]:
        keys = [find_key(shapes, settings.key)]
    else:
        keys = [key for key, shape in shapes.items() if len(shape) > 1]
    shape = shapes[keys[0]] if len(keys) == 1 and not settings.axes else ()
    is_features = len(shape) > 1 and shape[-1] == _FEATURES and shape[:-2] in ((), (1,))
    return arrays[keys[0]] if is_features else None


def _position_keys(arrays: Arrays, settings: SourceSettings) -> dict[str, str]:
    """The array of joint positions; or, by their suffixes, those of a list of people."""
    shapes = {key: array.shape for key, array in arrays.items()}
    lists: dict[str, dict[str, str]] = {}
    for key, shape in shapes.items():
        numbers = re.findall(r"(?<![^.])\d+(?![^.])", key)
        if numbers and len(shape) == 3 and shape[0] >= limits.FEWEST_FRAMES:
            name = ".".join(part for part in key.split(".") if not part.isdecimal())
            lists.setdefault(name, {})["".join(f"_{number}" for number in numbers)] = key
    lists = {name: keys for name, keys in lists.items() if len(keys) > 1}
    listed = {key for keys in lists.values() for key in keys.values()}
    if settings.key is None or settings.key in lists:
        shapes = {key: shape for key, shape in shapes.items() if key not in listed}
        shapes |= {name: arrays[min(keys.values())].shape for name, keys in lists.items()}
    key = choose_pose_key(shapes, settings.key, dimensions=3)
    return {"": key} if key in arrays else lists[key]


def _position_clips(
    arrays: Arrays, key: str, suffix: str, settings: SourceSettings
) -> Iterator[Clip]:
    """One clip for each entry of the batch and person axes."""
    array = arrays[key]
    if array.shape[1:] == (flat_width(settings),):
        strides = array.strides and (array.strides[0], 3 * array.strides[1], array.strides[1])
        array = replace(array, shape=(array.shape[0], array.shape[1] // 3, 3), strides=strides)
    elif array.shape == (flat_width(settings) // 3, 3) and not settings.axes:  # a single frame
        array = Stored.of(array.read()[None])
    axes = _axes(array.shape, settings)
    outer = [axis for axis, name in enumerate(axes) if name not in _POSE_AXES]
    inner = [axes.index(name) for name in _POSE_AXES]
    counts, shape = ([array.shape[axis] for axis in group] for group in (outer, inner))
    check_pose_shape(shape, f"{key or 'the array'} has shape {array.shape}", settings)
    limits.check_limit(math.prod(counts), limits.MAX_VIDEOS, "videos")
    if not math.prod(counts):
        yield Clip((0, *shape[1:]), [])
        return
    folder = key[: key.rfind(".") + 1]
    near = {
        n.removeprefix(folder): a for n, a in arrays.items() if n.startswith(folder) and n != key
    }
    lengths = entry_lengths(near, counts, shape[0])
    beside = values_beside(near, counts, shape, settings)

    with ExitStack() as stack:
        is_streamed = array.strides is None and outer == list(range(len(outer)))
        if is_streamed:
            file = stack.enter_context(array.opener())
        else:
            whole = array.read(_precision(array)).transpose(outer + inner)
        for number, index in enumerate(np.ndindex(*counts)):
            own = "".join(f"_{i}" for i, count in zip(index, counts, strict=True) if count > 1)
            length = int(lengths[index[0]]) if lengths is not None else shape[0]
            if is_streamed:
                blocks = _blocks(array, file, number, [axis - len(outer) for axis in inner], length)
            else:
                blocks = iter([whole[index][:length]])
            clip = Clip((length, *shape[1:]), blocks, suffix=suffix + own)
            yield marked(clip, beside, index, settings)


def _axes(shape: tuple[int, ...], settings: SourceSettings) -> list[str]:
    if settings.axes is None and len(shape) in (3, 4):
        if len(shape) == 4 and 0 < shape[1] < limits.FEWEST_FRAMES <= shape[0]:
            raise DataError(
                f"shape {shape} would be {shape[0]:,} videos, each {shape[1]} long. If time comes "
                "first, give --set source.axes=time,person,joint,xyz; if not, batch,time,joint,xyz"
            )
        return ["batch", *_POSE_AXES][-len(shape) :]
    axes = (settings.axes or "").split(",")
    if settings.axes and len(axes) == len(shape):
        return axes
    if len(shape) == 2 and shape[1] == 251:
        raise DataError(
            f"shape {shape} is that of KIT-ML's feature vectors, whose skeleton is not SMPL's. "
            "Give the files in new_joints, and map their joints under [source.joints]"
        )
    may_be_motion = len(shape) > 2 or pose_like(shape) or shape[1:] >= (3 * FEWEST_POINTS,)
    raise (DataError if may_be_motion else NoMotionError)(
        f"expected the axes ({settings.axes or 'time,joint,xyz'}), got shape {shape}. "
        "Name its axes with --set source.axes=…, or choose another array with --key"
        + rotation_advice(shape)
    )


def _precision(array: Stored) -> type:
    """Map coordinates need all their digits until their origin is taken off."""
    return np.float32 if array.dtype.itemsize < 4 or array.dtype == np.float32 else np.float64


def _blocks(
    array: Stored, file: IO[bytes], entry: int, order: list[int], length: int
) -> Iterator[NDArray]:
    """One video of a batch: in blocks if time comes first, otherwise whole."""
    first, *rest = array.shape[-3:]
    row = math.prod(rest)
    step = max(1, limits.BLOCK_VALUES // row if order[0] == 0 else first)
    for start in range(0, length if order[0] == 0 else first, step):
        rows = min(step, first - start)
        values = array.take(file, (entry * first + start) * row, rows * row, _precision(array))
        yield values.reshape(rows, *rest).transpose(order)[: length - start]
