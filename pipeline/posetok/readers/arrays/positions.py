"""Joint positions among a file's arrays: which array holds them, and along which axes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.keys import (
    check_pose_shape,
    choose_pose_key,
    flat_width,
    listing,
)
from posetok.readers.arrays.stored import Stored
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.tables.columns import column_choices, ticks_per_second
from posetok.readers.tables.marks import settle_marks

_POSE_AXES = ["time", "joint", "xyz"]
_FEWEST_FRAMES = 8  # a shorter second axis, after a longer first one, more likely counts people


def position_clips(arrays: Mapping[str, Stored], settings: SourceSettings) -> Iterator[Clip]:
    """One clip for each entry of the batch and person axes."""
    shapes = {key: array.shape for key, array in arrays.items()}
    key = choose_pose_key(shapes, settings.key, dimensions=3)
    array = arrays[key]
    if array.shape[1:] == (flat_width(settings),):
        strides = array.strides and (array.strides[0], 3 * array.strides[1], array.strides[1])
        array = replace(array, shape=(array.shape[0], array.shape[1] // 3, 3), strides=strides)
    axes = _axes(array.shape, settings)
    outer = [axis for axis, name in enumerate(axes) if name not in _POSE_AXES]
    inner = [axes.index(name) for name in _POSE_AXES]
    counts, shape = ([array.shape[axis] for axis in group] for group in (outer, inner))
    check_pose_shape(shape, f"{key or 'the array'} has shape {array.shape}", settings)
    limits.check_limit(math.prod(counts), limits.MAX_VIDEOS, "videos")
    if not math.prod(counts):
        yield Clip((0, *shape[1:]), [])
        return
    lengths = _lengths(arrays, key, counts, shape[0])

    beside, names = facts_beside(arrays, key, counts, shape, settings)

    def clip(index: tuple[int, ...], blocks: Iterator[NDArray]) -> Clip:
        suffix = "".join(f"_{i}" for i, count in zip(index, counts, strict=True) if count > 1)
        length = int(lengths[index[0]]) if lengths is not None else shape[0]
        own = {role: values[index] for role, values in beside.items()}
        try:
            fps = parse_rate(own.pop("fps")) if "fps" in own else None
        except ValueError as error:
            raise DataError(f"its own fps: {error}") from error
        own = {role: values[:length] for role, values in own.items()}
        for role in ("video", "person"):
            if role in own and len(np.unique(own[role])) > 1:
                raise DataError(
                    f"the {role} id changes from frame to frame. Save an array for each {role}, "
                    f"or ignore the ids with --set source.{role}_key="
                )
        made = Clip(
            (length, *shape[1:]),
            _first(length, blocks),
            suffix=suffix,
            frames=own.get("frame"),
            times=own.get("time"),
            confidence=own.get("confidence"),
            presence=own.get("presence"),
            fps=fps,
        )
        return settle_marks(made, names.get("frame"), names.get("time"), settings)

    if array.strides is not None or outer != list(range(len(outer))):
        whole = array.read(np.float32).transpose(outer + inner)
        yield from (clip(index, iter([whole[index]])) for index in np.ndindex(*counts))
        return
    with array.stream() as take:
        for index in np.ndindex(*counts):
            order = [axis - len(outer) for axis in inner]
            yield clip(index, _blocks(take, array.shape[len(outer) :], order))


def _axes(shape: tuple[int, ...], settings: SourceSettings) -> list[str]:
    if settings.axes is None and len(shape) in (3, 4):
        if len(shape) == 4 and 0 < shape[1] < _FEWEST_FRAMES <= shape[0]:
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
    raise DataError(
        f"expected the axes ({settings.axes or 'time,joint,xyz'}), got shape {shape}. "
        "Name its axes with --set source.axes=…, or choose another array with --key"
    )


def _lengths(
    arrays: Mapping[str, Stored], key: str, counts: list[int], frames: int
) -> NDArray | None:
    """How many frames of each batch entry are real, from `lengths` beside the poses."""
    name = key[: key.rfind(".") + 1] + "lengths"
    if not counts or name not in arrays:
        return None
    if arrays[name].shape == (counts[0],):
        lengths = arrays[name].read()
        if ((lengths >= 0) & (lengths <= frames) & (lengths == np.floor(lengths))).all():
            return lengths
    shapes = listing({k: arrays[k].shape for k in (key, name)})
    raise DataError(f"expected {name} to hold {counts[0]} numbers from 0 to {frames}: {shapes}")


def facts_beside(
    arrays: Mapping[str, Stored],
    key: str,
    counts: list[int],
    shape: list[int],
    settings: SourceSettings,
) -> tuple[dict[str, NDArray], dict[str, str]]:
    """By role, what the arrays next to the poses say about each batch entry, and their names."""
    folder = key[: key.rfind(".") + 1]
    near = {
        n.removeprefix(folder): a for n, a in arrays.items() if n.startswith(folder) and n != key
    }
    found, names = {}, {}
    per_frame = dict.fromkeys(("frame", "time", "presence", "video", "person"), shape[:1])
    for role, own in (per_frame | {"confidence": shape[:2], "fps": shape[:0]}).items():
        # A key for ids is meant for the tables of a mixed corpus.
        if not near or (role in ("video", "person") and getattr(settings, f"{role}_key")):
            continue
        for name in column_choices(near, role, settings):
            fits = (s for s in (own, counts + own) if _squeezed(s) == _squeezed(near[name].shape))
            if (fit := next(fits, None)) is not None:
                dtype = np.float32 if role == "confidence" else np.float64
                values = near[name].read(dtype).reshape(fit)
                if role == "frame":
                    values = values - settings.first_frame
                elif role == "time":
                    values = values / ticks_per_second(name, settings)
                found[role], names[role] = np.broadcast_to(values, counts + own), name
                break
            if getattr(settings, f"{role}_key", None):
                raise DataError(f"expected {name} of shape {(*counts, *own)}, got {near[name]}")
    return found, names


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _blocks(take: Callable, shape: tuple[int, ...], order: list[int]) -> Iterator[NDArray]:
    """One video from the stream: in blocks if time comes first, otherwise whole."""
    row = math.prod(shape[1:])
    step = max(1, limits.BLOCK_VALUES // row) if order[0] == 0 else shape[0]
    for start in range(0, shape[0], step):
        rows = min(step, shape[0] - start)
        yield take(rows * row, np.float32).reshape(rows, *shape[1:]).transpose(order)


def _first(frames: int, blocks: Iterator[NDArray]) -> Iterator[NDArray]:
    for block in blocks:  # to the end, so that the stream stands at the next video
        yield block[:frames]
        frames = max(0, frames - len(block))
