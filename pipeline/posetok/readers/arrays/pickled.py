"""The arrays inside a pickle: NumPy's, and nested lists of numbers."""

import io
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.keys import is_parameter_setting
from posetok.readers.arrays.stored import (
    Opener,
    Stored,
    c_strides,
    check_shape,
    damaged,
    fortran_strides,
)
from posetok.readers.arrays.unpickle import Blob, Metered, Pending, check_metadata, unpickle
from posetok.readers.tables.columns import COLUMNS
from posetok.readers.text import simple_name

BIG_ENDIAN = "it holds big-endian data. Save it again on a little-endian machine, or as plain .npy"
_MAX_DEPTH = 16
_BUILTINS = ("builtins", "__builtin__")
_FRAME, _BINBYTES = b"\x95", b"B"


class Unread(NamedTuple):
    """The dtype of text, dates and records, which are never poses."""

    itemsize: int


def pickled_arrays(file: IO[bytes], opener: Opener, key: str) -> dict[str, Stored]:
    """The arrays in the pickle that starts at the stream's position, by key path."""
    weigh_frames(file)
    return arrays_in(unpickle(Metered(file), numpy_stand_ins(opener)), key)


def weigh_frames(file: IO[bytes]) -> None:
    """Refuse too much metadata without parsing it: protocol 4 frames all but the large arrays."""
    start, total = file.tell(), 0
    file.read(2)
    while (opcode := file.read(1)) in (_FRAME, _BINBYTES):
        size = int.from_bytes(file.read(8 if opcode == _FRAME else 4), "little")
        if size >> 32:  # no frame: joblib puts an array's bytes between them
            break
        total += max(size, 256) if opcode == _FRAME else 256
        check_metadata(total)
        file.seek(size, 1)
    file.seek(start)


def numpy_stand_ins(opener: Opener) -> dict[str, object]:
    """What to do in place of each name that a pickle of plain data and NumPy arrays uses."""
    from_buffer = partial(_from_buffer, opener)
    multiarray = {
        "_reconstruct": lambda *_: Pending(partial(_array, opener)),
        "scalar": _scalar,
    }
    return {
        **{
            f"numpy.{core}.multiarray.{name}": stand_in
            for core in ("core", "_core")
            for name, stand_in in multiarray.items()
        },
        **{f"numpy.{core}.numeric._frombuffer": from_buffer for core in ("core", "_core")},
        "numpy.ndarray": None,
        "numpy.dtype": lambda code, *_: Pending(partial(_dtype, code)),
        "collections.OrderedDict": lambda: {},
        "collections.defaultdict": lambda *_: {},
        **{f"{module}.{kind}": None for module in _BUILTINS for kind in ("dict", "list")},
        # Older protocols spell bytes and sets as calls. The text is encoded if it is ever read.
        "_codecs.encode": lambda text, _: text,
        "__builtin__.bytes": lambda: b"",
        "__builtin__.set": lambda items: items,
        "builtins.set": lambda items: items,
    }


def _dtype(code: str, state: tuple) -> np.dtype | Unread:
    if re.fullmatch(r"O[48]?", code):
        return np.dtype(object)
    if not re.fullmatch(r"f[248]|[iu][1248]|b1", code):
        return Unread(state[5] if state[5] >= 0 else abs(int(code[1:])))
    if state[1] == ">":
        raise DataError(BIG_ENDIAN)
    return np.dtype(f"<{code}")


def _scalar(dtype: Pending, data: Any) -> object:
    if not isinstance(dtype.value, np.dtype):
        return data
    return np.frombuffer(_as_bytes(data[:8]), dtype.value, count=1).item()


def _array(opener: Opener, state: tuple) -> object:
    _, shape, pending_dtype, fortran, data = state
    dtype = pending_dtype.value
    check_shape(shape)
    if not isinstance(dtype, np.dtype):
        return None
    if dtype.hasobject:
        return data[0] if shape == () else data
    size = data.size if isinstance(data, Blob) else len(data)
    if not isinstance(data, Blob | bytes | str) or size != math.prod(shape) * dtype.itemsize:
        raise damaged(f"an array of shape {shape} has {size:,} bytes")
    strides = fortran_strides(shape) if fortran else None
    if isinstance(data, Blob):
        return Stored(shape, dtype, opener, data.offset, strides)
    return Stored(shape, dtype, lambda: io.BytesIO(_as_bytes(data)), 0, strides)


def _from_buffer(
    opener: Opener, data: object, dtype: Pending, shape: tuple, order: str, axes: tuple = ()
) -> object:
    """How protocol 5 spells an array. Order "K" has the shape in memory, and `axes` to apply."""
    array = _array(opener, (None, shape, dtype, order == "F", data))
    if order != "K" or not isinstance(array, Stored):
        return array
    if sorted(axes) != list(range(len(shape))):
        raise damaged("an array's axes are malformed")
    shape, strides = (tuple(each[axis] for axis in axes) for each in (shape, c_strides(shape)))
    return replace(array, shape=shape, strides=strides)


def _as_bytes(data: bytes | str) -> bytes:
    try:
        return data.encode("latin-1") if isinstance(data, str) else data
    except UnicodeEncodeError as error:
        raise damaged("an array's bytes are malformed") from error


def arrays_in(root: object, key: str) -> dict[str, Stored]:
    """Every array under dicts, lists and tuples, by dotted path."""
    arrays: dict[str, Stored] = {}
    for path, array in _Walk().visit(root, key, 0):
        if arrays.setdefault(path, array) is not array:
            raise DataError(f"two arrays have the path {path!r}. Rename one of them")
    return arrays


def _is_kept(path: str, number: float) -> bool:
    """Of lone numbers, only those that say how to read the arrays."""
    if is_parameter_setting(path):
        return not abs(number) > 1e300
    return simple_name(path.rpartition(".")[2][:40]) in COLUMNS["fps"] and 0 < number < 1e9


class _Walk:
    """A pickle can refer to one list many times over, so every visit is counted."""

    def __init__(self) -> None:
        self.items = 0

    def visit(self, value: object, path: str, depth: int) -> Iterator[tuple[str, Stored]]:
        limits.check_limit(depth, _MAX_DEPTH, "levels of nesting")
        if isinstance(value, Pending):
            yield from self.visit(value.value, path, depth + 1)
        elif isinstance(value, Stored):
            yield path, value
        elif isinstance(value, int | float) and _is_kept(path, value):
            data = np.float64(value).tobytes()
            yield path, Stored((), np.dtype(np.float64), partial(io.BytesIO, data))
        elif isinstance(value, list | tuple) and (array := self._numbers(value)):
            yield path, array
        elif isinstance(value, list | tuple | dict):
            for name, child in value.items() if isinstance(value, dict) else enumerate(value):
                self._count(10 + (len(path) + len(str(name))) // 8)
                yield from self.visit(child, f"{path}.{name}" if path else str(name), depth + 1)

    def _numbers(self, nested: list | tuple) -> Stored | None:
        shape: list[int] = []
        level: list = [nested]
        while level and all(isinstance(v, list | tuple) and len(v) == len(level[0]) for v in level):
            shape.append(len(level[0]))
            self._count(len(level) * shape[-1])
            check_shape(tuple(shape))
            level = list(chain.from_iterable(level))
        kinds = set(map(type, level))
        if not level or not kinds <= {int, float}:
            return None
        try:
            values = np.array(level, np.float64 if float in kinds else np.int64)
        except OverflowError:
            return None
        return Stored(tuple(shape), values.dtype, partial(io.BytesIO, values.tobytes()))

    def _count(self, items: int) -> None:
        self.items += items
        limits.check_limit(self.items, 2 * limits.MAX_PICKLE_STEPS, "items in its lists and dicts")
