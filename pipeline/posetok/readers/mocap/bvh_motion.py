"""A BVH file's frames: from lines of numbers to where the joints are."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.stored import damaged
from posetok.readers.mocap.bvh_header import Joint, Lines
from posetok.readers.text import parse_numbers

Values = dict[int, NDArray[np.float32]]  # by column, each (frames,)


def value_blocks(lines: Lines, width: int, columns: Sequence[int]) -> Iterator[Values]:
    """These columns of the frames, a block at a time."""
    while batch := list(islice(lines, max(3, 4 * limits.BLOCK_VALUES // width))):
        yield _evenly_spaced(batch, width, columns) or _one_by_one(batch, width, columns)


def _evenly_spaced(batch: list[tuple[int, str]], width: int, columns: Sequence[int]) -> Values:
    """Arrow is the fastest parser, but wants one separator between numbers. Empty if it fails."""
    first = batch[0][1].strip()
    separator = "\t" if "\t" in first else " "
    if len(first.split(separator)) == width:
        text = "\n".join([line.strip() for _, line in batch])
    else:
        text = "\n".join([separator.join(line.split()) for _, line in batch])
    data, types = (text + "\n").encode(), {str(column): pa.float32() for column in columns}
    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=list(map(str, range(width))), use_threads=False),
            csv.ParseOptions(delimiter=separator, quote_char=False),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        )
    except pa.ArrowInvalid:
        return {}
    arrays = (np.from_dlpack(table[str(column)].combine_chunks()) for column in columns)
    return {c: a.astype(np.float32, copy=False) for c, a in zip(columns, arrays, strict=True)}


def _one_by_one(batch: list[tuple[int, str]], width: int, columns: Sequence[int]) -> Values:
    cells = []
    for number, line in batch:
        if len(row := line.split()) != width:
            problem = f"line {number} has {len(row)} values, and the joints have {width} channels"
            if len(row) < width and not line.endswith("\n"):
                raise damaged(problem)
            raise DataError(f"{problem}. Each frame must be one line")
        cells += row
    values = parse_numbers(cells, lambda index: f"line {batch[index // width][0]}")
    with np.errstate(over="ignore"):
        return {column: values[column::width].astype(np.float32) for column in columns}


def translation(joint: Joint, values: Values, is_added: bool) -> NDArray[np.float32]:
    """(3, frames) from the parent. Position channels replace the offset, unless they are added."""
    frames = len(next(iter(values.values())))
    shift = np.repeat(np.array(joint.offset, np.float32)[:, None], frames, axis=1)
    for axis, letter in enumerate("xyz"):
        if (column := joint.channels.get(f"{letter}position")) is not None:
            shift[axis] = values[column] + (shift[axis] if is_added and joint.parent >= 0 else 0)
    return shift


def forward_kinematics(
    joints: Sequence[Joint], wanted: Sequence[int], values: Values, positions_are_added: bool
) -> NDArray[np.float32]:
    """(frames, wanted, 3). `wanted` rises, and holds the parent of each of its joints."""
    frames = len(next(iter(values.values())))
    places = {-1: np.zeros((3, frames), np.float32)}
    # A joint's own x, y and z axes in the world.
    axes = {-1: list(np.eye(3, dtype=np.float32)[..., None])}
    with np.errstate(over="ignore", invalid="ignore"):
        for index in wanted:
            joint = joints[index]
            own = list(axes[joint.parent])
            x, y, z = translation(joint, values, positions_are_added)
            places[index] = places[joint.parent] + (own[0] * x + own[1] * y + own[2] * z)
            for name, column in joint.channels.items():
                if name.endswith("rotation"):
                    a, b = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}[name[0]]
                    angle = np.radians(values[column])
                    cos, sin = np.cos(angle), np.sin(angle)
                    own[a], own[b] = cos * own[a] + sin * own[b], cos * own[b] - sin * own[a]
            for axis, letter in enumerate("xyz"):
                if (scale := joint.channels.get(f"{letter}scale")) is not None:
                    own[axis] = own[axis] * values[scale]
            axes[index] = own
    return np.stack([places[index] for index in wanted]).transpose(2, 0, 1)
