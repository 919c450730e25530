"""The `channels` of frame and window records: an object of named arrays, whatever their names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from posetok.errors import DataError
from posetok.pose.track import Channels, Frames, Windows

COLUMN = "channels"


def nested_channels(block: Frames | Windows) -> Channels:
    """Those that go under `channels`. A frame's `presence` has a column of its own."""
    apart = "presence" if isinstance(block, Frames) else None
    return {name: values for name, values in block.channels.items() if name != apart}


def stacked_channels(stored: Sequence[Any], frames: int | None = None) -> Channels:
    """Each record's `channels` value as arrays over all the records, NaN where one lacks a name.

    Windows give their number of `frames`. Other tools use the word too, so whatever is not
    a number or an array for each frame is ignored, like any other column.
    """
    found: dict[str, dict[int, Any]] = {}
    for row, named in enumerate(stored):
        for name, value in named.items() if isinstance(named, dict) else ():
            if _is_numeric(value) and (
                frames is None or (isinstance(value, list) and len(value) == frames)
            ):
                found.setdefault(name, {})[row] = value
    channels = {}
    for name, by_row in found.items():
        try:
            values = np.array(list(by_row.values()), np.float32)
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(
                f"`{COLUMN}.{name}` is not numbers of one shape in all records. "
                "Write the file again"
            ) from error
        channels[name] = np.full((len(stored), *values.shape[1:]), np.nan, np.float32)
        channels[name][list(by_row)] = values
    return channels


def json_values(values: np.ndarray) -> Any:
    """JSON has no infinity, so that goes as text. NaN goes as null."""
    if not np.isinf(values).any():
        return values
    return np.where(np.isinf(values), values.astype(str), values.astype(object)).tolist()


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return value in (None, "inf", "-inf") or type(value) in (int, float)
