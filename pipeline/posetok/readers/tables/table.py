"""A batch of rows from JSON, Parquet or CSV, and its columns as arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.track import Units
from posetok.readers import limits
from posetok.readers.tables.clock import parse_times
from posetok.readers.tables.nested import (
    as_grid,
    first_shape,
    has_numbered_keys,
    point_names,
)
from posetok.readers.text import parse_numbers

_UNFIT = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)


@dataclass(frozen=True)
class Stated:
    """What a file says about all its rows."""

    units: Units | None = None
    fps: float | None = None
    frames: int | None = None
    first_frame: int | None = None  # the number of a recording's first frame
    zeros_are_lost: bool = False  # a point at (0, 0, 0) was not seen
    notes: tuple[str, ...] = ()  # as in Clip
    warnings: tuple[str, ...] = ()


class Grid(NamedTuple):
    values: NDArray
    names: tuple[str, ...] | None  # of the points
    by_number: bool  # some of its objects have the keys "0", "1" and so on


@dataclass(frozen=True)
class Table:
    columns: Mapping[str, Any]  # Arrow arrays, or sequences of Python values
    places: Sequence[int]  # of each row in the file, counted from 1
    place_name: str = "line"
    stated: Stated = Stated()

    @classmethod
    def of_records(cls, records: list, places: Sequence[int], place_name: str) -> "Table":
        for record, place in zip(records, places, strict=True):
            if not isinstance(record, dict):
                raise DataError(
                    f'{place_name} {place} is not an object such as {{"frame": 0, "joints": […]}}'
                )
        names = dict.fromkeys(name for record in records for name in record)
        limits.check_limit(len(names), 8 * limits.MAX_POINTS, "columns")
        return cls({name: [r.get(name) for r in records] for name in names}, places, place_name)

    def __len__(self) -> int:
        return len(self.places)

    def where(self, row: int, name: str) -> str:
        return f"{self.place_name} {self.places[row]}, {name!r}"

    def row(self, index: int) -> "Table":
        columns = {name: column[index : index + 1] for name, column in self.columns.items()}
        return Table(columns, self.places[index : index + 1], self.place_name, self.stated)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of the column's first value that is not empty."""
        column = self.columns.get(name, ())
        if isinstance(column, pa.Array) and not pa.types.is_nested(column.type):
            return ()
        return first_shape(column, limits.MAX_DIMENSIONS)

    def numbers(self, name: str) -> NDArray[np.float64]:
        column = self.columns[name]
        if isinstance(column, pa.Array):
            if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
                return column.to_numpy(zero_copy_only=False).astype(np.float64)
            if pa.types.is_duration(column.type):
                return column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
            column = column.to_pylist()
        return parse_numbers(column, lambda row: self.where(row, name))

    def seconds(self, name: str, ticks: float) -> NDArray[np.float64]:
        """A column of timestamps: numbers of `ticks` a second, durations or dates."""
        column = self.columns[name]
        if isinstance(column, pa.Array):
            if pa.types.is_timestamp(column.type):
                moments = column.to_numpy(zero_copy_only=False)
                return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")
            if not (pa.types.is_time(column.type) or "string" in str(column.type)):
                return self.numbers(name) / ticks
            column = self.labels(name)
        return parse_times(column, ticks, lambda row: self.where(row, name))

    def labels(self, name: str | None) -> list[str | None]:
        """A column as text, None where it is empty; all None without a column."""
        if name is None:
            return [None] * len(self)
        column = self.columns[name]
        values = column.to_pylist() if isinstance(column, pa.Array) else column
        # Data frames turn whole numbers into floats as soon as one is missing.
        whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
        return [None if v is None or v != v else str(v).strip() or None for v in whole]

    def dense(self, name: str, dtype: type = np.float32) -> Grid:
        """A column of nested lists and objects, NaN where null."""
        try:
            column = self.columns[name]
            array = column if isinstance(column, pa.Array) else pa.array(column)
            values = as_grid(array, dtype)
            return Grid(values, point_names(array.type), has_numbered_keys(array.type))
        except (*_UNFIT, UnicodeError) as error:
            if len(self) == 1:
                raise DataError(
                    f"{self.where(0, name)} is not a grid of numbers: {error}"
                ) from error
        usual = self.shape(name)
        for index in range(len(self)):
            row = self.row(index)
            shape = row.dense(name, dtype).values.shape[1:]
            if all(shape) and shape not in ((), usual):
                raise DataError(f"{row.where(0, name)} has shape {shape}, and other rows {usual}")
        raise DataError(f"from {self.where(0, name)} on, numbers are mixed with other values")
