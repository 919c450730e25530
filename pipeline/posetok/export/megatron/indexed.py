"""Megatron-LM's indexed dataset: ids in a `.bin`, and where each document lies in an `.idx`."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.export.publish import ValidationFailed

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES: dict[int, np.dtype[Any]] = {8: np.dtype("<u2"), 4: np.dtype("<i4")}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def id_dtype(vocabulary_size: int) -> np.dtype[Any]:
    return _DTYPES[8 if vocabulary_size < 65_500 else 4]


def write_index(prefix: Path, dtype: np.dtype[Any], lengths: NDArray[np.int64]) -> None:
    """For a `.bin` of documents with these numbers of ids. Each is one sequence."""
    count = len(lengths)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(_HEADER.pack(_MAGIC, _VERSION, _CODES[dtype], count, count + 1))
        file.write(lengths.astype("<i4").data)
        file.write(((lengths.cumsum() - lengths) * dtype.itemsize).astype("<i8").data)
        file.write(np.arange(count + 1, dtype="<i8").data)


def read_index(prefix: Path) -> tuple[np.dtype[Any], NDArray[np.int64]]:
    """The ids' type, and the (documents + 1) bounds in ids, if the two files agree."""
    index = Path(f"{prefix}.idx").read_bytes()
    magic, version, code, count, bound_count = _HEADER.unpack_from(index)
    if (magic, version, len(index)) != (
        _MAGIC,
        _VERSION,
        _HEADER.size + 12 * count + 8 * bound_count,
    ):
        raise ValidationFailed(f"{prefix.name}.idx is not laid out as Megatron expects")
    dtype = _DTYPES[code]
    lengths = np.frombuffer(index, "<i4", count, _HEADER.size)
    offsets = np.frombuffer(index, "<i8", count, _HEADER.size + 4 * count)
    bounds = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    if not np.array_equal(
        bounds * dtype.itemsize, [*offsets, Path(f"{prefix}.bin").stat().st_size]
    ):
        raise ValidationFailed(f"{prefix.name}.idx does not match {prefix.name}.bin")
    return dtype, bounds
