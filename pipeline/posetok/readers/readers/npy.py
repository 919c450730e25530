"""NumPy's .npy: one array, or a pickled dict of them."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from posetok.errors import DataError
from posetok.readers.arrays.clips import array_clips, describe_arrays
from posetok.readers.arrays.stored import (
    Opener,
    Stored,
    check_shape,
    damaged,
    fortran_strides,
)
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    return array_clips(open_arrays(path), settings)


def contents(path: Path) -> list[str]:
    return describe_arrays(open_arrays(path))


def open_arrays(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        return index_npy(file, path.stat().st_size, lambda: path.open("rb"), "")


def index_npy(file: IO[bytes], size: int, opener: Opener, key: str) -> dict[str, Stored]:
    """The numeric arrays in an .npy stream of `size` bytes, by key path. Reads none of them."""
    shape, fortran, dtype = _header(file)
    check_shape(shape)
    if dtype.hasobject:
        from posetok.readers.arrays.pickled import pickled_arrays

        return pickled_arrays(file, opener, key)
    if dtype.kind not in "fiub":
        return {}
    spare = size - file.tell() - math.prod(shape) * dtype.itemsize
    if spare < 0:
        raise damaged(f"shape {shape} needs {-spare:,} more bytes")
    if spare > 0:
        raise DataError(
            f"{spare:,} bytes follow the array of shape {shape}, as when np.save is called "
            "several times on one file. Stack the arrays and save them once"
        )
    strides = fortran_strides(shape) if fortran else None
    return {key: Stored(shape, dtype, opener, file.tell(), strides)}


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about Python 2 headers
            if np.lib.format.read_magic(file) == (1, 0):
                return np.lib.format.read_array_header_1_0(file)
            if int.from_bytes(file.read(4), "little") > 1 << 16:
                raise ValueError("its header is too long")
            file.seek(np.lib.format.MAGIC_LEN)
            return np.lib.format.read_array_header_2_0(file)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise damaged(f"not a NumPy array: {str(error)[:200]}") from error
