"""A batch of rows from JSON, Parquet or CSV, and its columns as arrays."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import NoMotionError
from posetok.readers.keys import NAMES
from posetok.readers.text import parse_numbers, parse_times

_UNFIT = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
Names = tuple[str, ...] | None  # of points; None if they are numbered


@dataclass(frozen=True)
class Table:
    columns: Mapping[str, Any]  # Arrow arrays, or sequences of Python values
    places: Sequence[int]  # of each row in the file, counted from 1
    place_name: str = "line"

    @classmethod
    def of_records(cls, records: list, places: Sequence[int], place_name: str) -> "Table":
        for record, place in zip(records, places, strict=True):
            if not isinstance(record, dict):
                raise (NoMotionError if place == 1 else DataError)(
                    f'{place_name} {place} is not an object such as {{"frame": 0, "joints": […]}}'
                )
        names = dict.fromkeys(name for record in records for name in record)
        limits.check_limit(len(names), 8 * limits.MAX_POINTS, "columns")
        return cls({name: [r.get(name) for r in records] for name in names}, places, place_name)

    def __len__(self) -> int:
        return len(self.places)

    def where(self, row: int, name: str) -> str:
        return f"{self.place_name} {self.places[row]}, {name!r}"

    def part(self, start: int, stop: int) -> "Table":
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return replace(self, columns=columns, places=self.places[start:stop])

    def items(self, name: str) -> Any:
        """What the column's first value holds, as a column of its own."""
        if isinstance(cell := self.columns[name][0], pa.ListScalar):
            return cell.values
        cell = self.values(name)[0]
        return [cell.get(key) for key in _in_order(list(cell))] if isinstance(cell, dict) else cell

    def values(self, name: str | None) -> list:
        """A column as Python values; all None if the table lacks it."""
        column = self.columns.get(name or "", [None] * len(self))
        return column.to_pylist() if isinstance(column, pa.Array) else column

    def labels(self, name: str | None) -> list[str | None]:
        """A column as text, None where it is empty."""
        # Data frames turn whole numbers into floats as soon as one is missing.
        values = self.values(name)
        whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
        return [None if v is None or v != v else str(v).strip() or None for v in whole]

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of the column's first value that is not empty."""
        column = self.columns.get(name, ())
        if isinstance(column, pa.Array) and not pa.types.is_nested(column.type):
            return ()
        return _first_shape(column, limits.MAX_DIMENSIONS)

    def numbers(self, name: str) -> NDArray[np.float64]:
        if isinstance(column := self.columns.get(name), pa.Array):
            with suppress(*_UNFIT):  # Arrow reads plain numbers, but not decimal commas or `NA`
                return _floats(column)
        return parse_numbers(self.values(name), lambda row: self.where(row, name))

    def seconds(self, name: str, ticks: float) -> NDArray[np.float64]:
        """A column of timestamps: numbers of `ticks` a second, durations or dates."""
        kind = getattr(self.columns[name], "type", pa.null())
        if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
            per_second = np.timedelta64(1, "s") / np.timedelta64(1, kind.unit)
            return _floats(self.columns[name].cast(pa.int64())) / per_second
        cells = self.labels(name) if pa.types.is_time(kind) else self.values(name)
        return parse_times(cells, ticks, lambda row: self.where(row, name))

    def dense(self, name: str) -> tuple[NDArray[np.float64], Names]:
        """A column of nested lists and objects, NaN where null, and the names of its points."""
        try:
            column = self.columns[name]
            return _grid(column if isinstance(column, pa.Array) else pa.array(column))
        except (*_UNFIT, UnicodeError) as error:
            if len(self) == 1:
                raise DataError(f"{self.where(0, name)} is no grid of numbers: {error}") from None
        usual = self.shape(name)
        for row in range(len(self)):
            shape = self.part(row, row + 1).dense(name)[0].shape[1:]
            if all(shape) and shape not in ((), usual):
                raise DataError(f"{self.where(row, name)} has shape {shape}, and others {usual}")
        raise DataError(f"from {self.where(0, name)} on, numbers are mixed with other values")


def _floats(array: pa.Array) -> NDArray[np.float64]:
    """Not by `to_numpy`, which imports pandas wherever that is installed."""
    array = array.cast(pa.float64(), safe=False)
    values = np.frombuffer(array.buffers()[1] or b"")[array.offset :][: len(array)]
    if array.null_count:
        return np.where(np.from_dlpack(array.is_null().cast(pa.uint8())), np.nan, values)
    return values


def _first_shape(values: Any, depth: int) -> tuple[int, ...]:
    for value in values if depth else ():
        if isinstance(value, pa.Scalar) and not value.is_valid:
            continue
        if isinstance(value, dict | pa.StructScalar) and len(value):
            if "x" in value and "y" in value:
                return (len(_in_order(list(value))),)
            return (len(value), *_first_shape(value.values(), depth - 1))
        if isinstance(value, list | pa.ListScalar) and len(value):
            inner = _first_shape(value, depth - 1)
            if inner or any(item is not None and getattr(item, "is_valid", True) for item in value):
                return (len(value), *inner)
        elif isinstance(value, str | float | int | pa.FloatScalar | pa.DoubleScalar):
            break
    return ()


def _in_order(keys: list[str]) -> list[str | None]:
    """An object's keys as a list's items would come. None stands for a number that it lacks."""
    if {"x", "y"} <= set(keys):
        scores = [name for name in NAMES["score"] if name in keys]
        return ["x", "y", "z", *scores[:1]] if "z" in keys else ["x", "y"]
    if not all(key.isdecimal() and len(key) < 10 for key in keys):
        return [*sorted(keys)]
    numbered = {int(key): key for key in keys}
    last = max(numbered)
    limits.check_limit(last, limits.MAX_FRAMES, "numbered items in an object")
    from_one = 0 not in numbered and last == len(numbered)
    return [numbered.get(number) for number in range(from_one, last + 1)]


def _grid(array: pa.Array) -> tuple[NDArray[np.float64], Names]:
    if isinstance(array, pa.StructArray) and array.type.num_fields:
        fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        keys = _in_order(list(fields))
        parts = {index: _grid(fields[key]) for index, key in enumerate(keys) if key is not None}
        largest, names = max(parts.values(), key=lambda part: part[0].shape)
        limits.check_expansion(len(keys) * largest.size * 4, array.nbytes)
        stacked = np.full((len(array), len(keys), *largest.shape[1:]), np.nan)
        for index, (part, _) in parts.items():
            if part.shape == largest.shape:
                stacked[:, index] = part
            elif part.ndim > 1:  # or else it is null throughout
                raise pa.ArrowInvalid("its points differ in length")
        is_named = "x" not in keys and not all(map(str.isdecimal, fields))
        return stacked, tuple(map(str, keys)) if is_named else names
    if not isinstance(array, _LISTS):
        return _floats(array), None
    lengths = np.nan_to_num(_floats(pc.list_value_length(array)))
    size, filled = int(lengths.max(initial=0)), lengths > 0
    if (lengths[filled] != size).any():
        raise pa.ArrowInvalid(f"it has lists of {lengths[filled].min():g} and of {size} items")
    inner, names = _grid(array.flatten())
    inner = inner.reshape(int(filled.sum()), size, *inner.shape[1:])
    if filled.all():
        return inner, names
    limits.check_limit(len(array) * inner[:1].size, limits.MAX_ELEMENTS, "elements in one array")
    grid = np.full((len(array), *inner.shape[1:]), np.nan)
    grid[filled] = inner
    return grid, names
