"""Cells that hold lists and objects, such as a pose, as grids of numbers."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from posetok.readers import limits
from posetok.readers.tables.columns import CONFIDENCE_NAMES

_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def first_shape(values: Any, depth: int) -> tuple[int, ...]:
    for value in values if depth else ():
        if isinstance(value, pa.Scalar) and not value.is_valid:
            continue
        if isinstance(value, dict | pa.StructScalar) and len(value):
            if "x" in value and "y" in value:
                return (len(_coordinates(list(value))),)
            return (len(value), *first_shape(value.values(), depth - 1))
        if isinstance(value, list | pa.ListScalar) and len(value):
            inner = first_shape(value, depth - 1)
            if inner or any(item is not None and getattr(item, "is_valid", True) for item in value):
                return (len(value), *inner)
        elif isinstance(value, str | float | int | pa.FloatScalar | pa.DoubleScalar):
            break
    return ()


def _coordinates(fields: list[str]) -> list[str]:
    if "z" not in fields:
        return ["x", "y"]
    return ["x", "y", "z", *[name for name in CONFIDENCE_NAMES if name in fields][:1]]


def point_names(kind: pa.DataType) -> tuple[str, ...] | None:
    for keys in _levels(kind):
        if not _are_numbers(keys):
            return tuple(sorted(keys)) if "x" not in keys else None
    return None


def has_numbered_keys(kind: pa.DataType) -> bool:
    return any(map(_are_numbers, _levels(kind)))


def _levels(kind: pa.DataType) -> Iterator[list[str]]:
    """The keys of the objects within a value, from the outside in."""
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if pa.types.is_struct(kind) and kind.num_fields:
        yield [field.name for field in kind]
        yield from _levels(max((field.type for field in kind), key=pa.types.is_nested))


def _are_numbers(keys: Collection[str]) -> bool:
    return all(key.isdecimal() and len(key) < 10 for key in keys)


def _in_order(keys: list[str]) -> list[str | None]:
    """An object's keys as a list's items would come. None stands for a number that it lacks."""
    if not _are_numbers(keys):
        return list(_coordinates(keys) if {"x", "y"} <= set(keys) else sorted(keys))
    numbered = {int(key): key for key in keys}
    last = max(numbered)
    limits.check_limit(last, limits.MAX_FRAMES, "numbered items in an object")
    from_one = 0 not in numbered and last == len(numbered)
    return [numbered.get(number) for number in range(from_one, last + 1)]


def as_grid(array: pa.Array, dtype: type) -> NDArray:
    if isinstance(array, pa.ExtensionArray):
        return as_grid(array.storage, dtype)
    if isinstance(array, pa.StructArray) and array.type.num_fields:
        fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        keys = _in_order(list(fields))
        parts = {i: as_grid(fields[key], dtype) for i, key in enumerate(keys) if key is not None}
        shape = max(part.shape for part in parts.values())
        if any(part.shape not in (shape, shape[:1]) for part in parts.values()):
            raise pa.ArrowInvalid("its points differ in length")
        limits.check_expansion(len(keys) * math.prod(shape) * 4, array.nbytes)
        stacked: NDArray = np.full((shape[0], len(keys), *shape[1:]), np.nan, dtype)
        for index, part in parts.items():
            if part.shape == shape:
                stacked[:, index] = part
        return stacked
    if not isinstance(array, _LISTS):
        values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore", invalid="ignore"):
            return values.astype(dtype)
    lengths = np.nan_to_num(pc.list_value_length(array).to_numpy(zero_copy_only=False))
    size, filled = int(lengths.max(initial=0)), lengths > 0
    if (lengths[filled] != size).any():
        raise pa.ArrowInvalid(f"it has lists of {lengths[filled].min():g} and of {size} items")
    inner = as_grid(array.flatten(), dtype)
    inner = inner.reshape(int(filled.sum()), size, *inner.shape[1:])
    if filled.all():
        return inner
    limits.check_limit(len(array) * inner[:1].size, limits.MAX_ELEMENTS, "elements in one array")
    grid: NDArray = np.full((len(array), *inner.shape[1:]), np.nan, dtype)
    grid[filled] = inner
    return grid
