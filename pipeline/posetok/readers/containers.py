"""The named arrays in NumPy's, PyTorch's and pickle's files. Each stays there until it is read."""

import io
import lzma
import math
import os
import pickle
import re
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.store.blocks import damaged

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

# Of a pickle's lone numbers, and of all text, only what says how to read the arrays is kept.
_KEPT = re.compile(
    r"(?i)(?:^|\.)(?:fps|(?:mocap_)?frame.?rate|smpl_scaling|flat_hand_mean|time"
    r"|genders?(?:\.\d+)?|model|(?:surface_)?model_type)$"
)
# AMASS pickles these notes on its markers, some for every frame. They would only cost time.
_AMASS_NOTES = ("marker_meta.npy", "markers_obs.npy", "markers_sim.npy", "labels_obs.npy")
_BIG_ENDIAN = "it holds big-endian data. Save it again on a little-endian machine"
# zipfile answers a damaged header with any of these.
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError),
    *(NotImplementedError, RuntimeError, UnicodeDecodeError, OSError),
)
_PICKLE_ERRORS = (
    *(pickle.UnpicklingError, EOFError, struct.error, AssertionError, RecursionError),
    *(LookupError, TypeError, ValueError, AttributeError, OverflowError, MemoryError),
)
# joblib compresses under any file name. Arrow's gzip also reads zlib, which is joblib's default.
_CODECS = {
    **{b"\x78": "gzip", b"\x1f\x8b": "gzip", b"BZh": "bz2", b'\x04"M\x18': "lz4"},
    **{b"\xfd7zXZ": "lzma", b"\x5d\x00": "lzma"},
}
_TORCH_TYPES = {
    **{"HalfStorage": "<f2", "FloatStorage": "<f4", "DoubleStorage": "<f8", "BoolStorage": "?"},
    **{"CharStorage": "i1", "ShortStorage": "<i2", "IntStorage": "<i4", "LongStorage": "<i8"},
    **{"ByteStorage": "u1", "storage.UntypedStorage": "u1", "BFloat16Storage": "bfloat16"},
    **{"uint16": "<u2", "uint32": "<u4", "uint64": "<u8"},
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: np.dtype
    opener: Opener
    offset: int = 0  # bytes before the first element
    strides: tuple[int, ...] | None = None  # in elements; None is C order
    bfloat16: bool = False  # the top halves of float32 values, stored as uint16

    def __post_init__(self) -> None:
        _check_shape(self.shape)

    def __str__(self) -> str:
        return f"{self.shape} {'bfloat16' if self.bfloat16 else self.dtype.name}"

    @classmethod
    def of(cls, values: ArrayLike) -> "Stored":
        array = np.asarray(values)
        return cls(array.shape, array.dtype, partial(io.BytesIO, array.tobytes()))

    def take(self, file: IO[bytes], start: int, count: int, dtype: DTypeLike) -> NDArray:
        """So many elements, in the order in which they are stored, from what `opener` gave."""
        values, size = np.empty(count, dtype), self.dtype.itemsize
        for done in range(0, count, limits.BLOCK_VALUES):
            part = values[done : done + limits.BLOCK_VALUES]
            try:
                if file.tell() != (position := self.offset + (start + done) * size):
                    file.seek(position)
                data = file.read(len(part) * size)
            except _ZIP_ERRORS as error:
                raise damaged(error) from error
            if len(data) < len(part) * size:
                raise damaged("an array ends early")
            block = np.frombuffer(data, self.dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                part[:] = (block.astype(np.uint32) << 16).view("f4") if self.bfloat16 else block
        return values

    def read(self, dtype: DTypeLike | None = None) -> NDArray:
        """The whole array; in its own dtype by default, which for bfloat16 is float32."""
        strides = self.strides or _c_strides(self.shape)
        extent = 1 + sum((size - 1) * step for size, step in zip(self.shape, strides, strict=True))
        dtype = dtype or (np.float32 if self.bfloat16 else self.dtype)
        with self.opener() as file:
            flat = self.take(file, 0, 0 if 0 in self.shape else extent, dtype)
        return np.ndarray(self.shape, dtype, flat, 0, [step * flat.itemsize for step in strides])

    def rows(self, count: int, step: int = 1024) -> Iterator[NDArray[np.float64]]:
        """The array as `count` flat rows, `step` at a time. Only axes of size 1 may lead them."""
        array = self if self.strides is None else Stored.of(self.read())
        width = math.prod(self.shape) // max(count, 1)
        with array.opener() as file:
            for start in range(0, count, step):
                values = array.take(file, start * width, min(step, count - start) * width, "f8")
                yield values.reshape(-1, width)


Arrays = Mapping[str, Stored]  # by dotted path through a file's dicts and lists


@contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if suffix == ".npy":
            yield _npy(file, os.fstat(file.fileno()).st_size, lambda: nullcontext(file), "")
        elif suffix == ".pkl":
            with _unpacked(file) as plain:
                yield _pickled(plain, lambda: nullcontext(plain), "")
        elif file.read(1) == pickle.PROTO:
            raise DataError(
                "this is PyTorch's legacy non-ZIP format, or a bare pickle. "
                "Load it where you trust it, and save it again with PyTorch 1.6 or later"
            )
        else:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield _npz(archive) if suffix == ".npz" else _torch(archive)
            except _ZIP_ERRORS as error:
                raise damaged(error) from error


def _check_shape(shape: tuple[int, ...]) -> None:
    limits.check_limit(len(shape), limits.MAX_DIMENSIONS, "dimensions in one array")
    if type(shape) is not tuple or not all(type(size) is int and size >= 0 for size in shape):
        raise damaged("an array's shape is not made of whole numbers")
    elements = math.prod(size or 1 for size in shape)
    limits.check_limit(elements, limits.MAX_ELEMENTS, "elements in one array")


def _c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _array(shape: tuple, dtype: np.dtype, opener: Opener, offset: int, fortran: bool) -> Stored:
    array = Stored(shape, dtype, opener, offset)
    return replace(array, strides=_c_strides(shape[::-1])[::-1]) if fortran else array


@contextmanager
def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    """Open a member, and in the end read what is left of it, since its checksum is tested last."""
    limits.check_limit(member.file_size, limits.MAX_ARRAY_BYTES, "bytes in one array")
    try:
        with archive.open(member) as file:
            yield file
            while file.read(1 << 20):
                pass
    except _ZIP_ERRORS as error:
        raise damaged(error) from error


def _npy(file: IO[bytes], size: int, opener: Opener, key: str) -> dict[str, Stored]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about Python 2 headers
            if np.lib.format.read_magic(file) == (1, 0):
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise damaged(f"not a NumPy array: {str(error)[:200]}") from error
    if dtype.hasobject:
        return _pickled(file, opener, key)
    array = _array(shape, dtype, opener, file.tell(), fortran)
    spare = size - file.tell() - math.prod(shape) * dtype.itemsize
    if spare < 0:
        raise damaged(f"shape {shape} needs {-spare:,} more bytes")
    if spare > 0:
        raise DataError(
            f"{spare:,} bytes follow the array of shape {shape}, as when np.save is called "
            "several times on one file. Stack the arrays and save them once"
        )
    return dict(_Walk(size).visit(array, key))


def _npz(archive: zipfile.ZipFile) -> dict[str, Stored]:
    arrays: dict[str, Stored] = {}
    for member in archive.infolist():
        if member.filename.endswith(".npy") and member.filename not in _AMASS_NOTES:
            opener = partial(_member, archive, member)
            with archive.open(member) as file:
                arrays |= _npy(file, member.file_size, opener, member.filename[:-4])
    return arrays


def _torch(archive: zipfile.ZipFile) -> dict[str, Stored]:
    """A pickle of views, and a member for each storage that they look at."""
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise DataError("this ZIP archive has no data.pkl, so torch.save did not write it")
    if "byteorder" in members and archive.open(members["byteorder"]).read(16) != b"little":
        raise DataError(_BIG_ENDIAN)

    def view(storage: tuple, start: int, shape: tuple, steps: tuple, *rest: Any) -> Stored:
        _, kind, name, *_ = storage
        kind = next((each for each in rest if isinstance(each, str)), kind)  # of the newer dtypes
        if any(isinstance(flags, dict) and any(flags.values()) for flags in rest):
            raise DataError("a tensor is a lazily negated view. Call resolve_neg() before saving")
        numbers = (type(n) is int and 0 <= n <= limits.MAX_ELEMENTS for n in (start, *steps))
        if len(steps) != len(shape) or not all(numbers):
            raise damaged(f"a view of shape {shape} has an impossible offset or strides")
        dtype, member = np.dtype("<u2" if kind == "bfloat16" else kind), members[f"data/{name}"]
        last = start + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
        if 0 not in shape and last * dtype.itemsize >= member.file_size:
            raise damaged(f"a view of shape {shape} reaches past the end of its storage")
        strides = None if steps == _c_strides(shape) else steps
        opener, offset = partial(_member, archive, member), start * dtype.itemsize
        return Stored(shape, dtype, opener, offset, strides, kind == "bfloat16")

    allowed = {
        **{f"torch.{name}": kind for name, kind in _TORCH_TYPES.items()},
        **{f"torch._utils._rebuild_tensor_v{version}": view for version in (2, 3)},
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch.Size": lambda sizes: sizes,
        "torch.device": lambda *_: None,
    }
    limits.check_expansion(members["data.pkl"].file_size, members["data.pkl"].compress_size)
    opener = partial(io.BytesIO, archive.read(members["data.pkl"]))
    return _pickled(opener(), opener, "", allowed)


@contextmanager
def _unpacked(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The file itself, or a nameless temporary copy, since arrays are read in any order."""
    head = file.read(8)
    file.seek(0)
    codec = next((name for magic, name in _CODECS.items() if head.startswith(magic)), None)
    if codec is None:
        yield file
        return
    import pyarrow as pa

    size = os.fstat(file.fileno()).st_size
    with tempfile.TemporaryFile() as copy:
        try:
            unpack = lzma.open if codec == "lzma" else lambda f: pa.CompressedInputStream(f, codec)
            with unpack(file) as data:
                while copy.write(data.read(1 << 20)):
                    limits.check_expansion(copy.tell(), size)
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowInvalid) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            raise damaged(error) from error
        copy.seek(0)
        yield copy


def _pickled(
    file: IO[bytes], opener: Opener, key: str, allowed: Mapping[str, object] = {}
) -> dict[str, Stored]:
    """The arrays in the pickle that fills the rest of the file."""
    try:
        content = _Unpickler(file, opener, allowed).load()
    except DataError:
        raise
    except _PICKLE_ERRORS as error:
        raise damaged("its pickle is malformed") from error
    if file.read(1):
        raise DataError(
            "more data follows its pickle, as when it is saved several times to one file. "
            "Stack the arrays and save them once"
        )
    arrays: dict[str, Stored] = {}
    for path, array in _Walk(file.tell()).visit(content, key):
        if arrays.setdefault(path, array) is not array:
            raise DataError(f"two arrays have the path {path!r}. Rename one of them")
    return arrays


@dataclass(eq=False)
class _Pending:
    """An array or dtype, which is only complete once the pickle has given its state."""

    finish: Callable[[Any], object]
    value: Any = None


class _JoblibArray:
    """joblib's note of an array's shape and type, which its bytes follow."""


class _Unpickler(pickle._Unpickler):
    """Runs nothing that a file names: a name is only a key into a table of our own functions.

    It is the standard unpickler in its Python form, whose opcodes can be overridden. The C form
    would let a file set attributes on those functions, and hold every array in memory.
    """

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: IO[bytes], opener: Opener, allowed: Mapping[str, object]) -> None:
        super().__init__(file, encoding="latin-1")
        self.file, self.opener = file, opener
        self.allowed = {
            **allowed,
            "numpy.core.multiarray._reconstruct": lambda *_: _Pending(self.array),
            "numpy.core.multiarray.scalar": self.scalar,
            "numpy.core.numeric._frombuffer": self.from_buffer,
            "numpy.dtype": lambda code, *_: _Pending(partial(self.dtype, code)),
            "joblib.numpy_pickle.NumpyArrayWrapper": _JoblibArray,
            "collections.OrderedDict": lambda pairs=(): dict(pairs),
            "collections.defaultdict": lambda *_: {},
            **dict.fromkeys(("numpy.ndarray", "builtins.dict", "builtins.list")),
            # Older protocols spell bytes and sets as calls.
            "_codecs.encode": lambda text, _: text,
            "builtins.bytes": lambda: b"",
            "builtins.set": lambda _: None,
        }

    def find_class(self, module: str, name: str) -> object:
        path = f"{module}.{name}".replace("._core.", ".core.").replace("__builtin__", "builtins")
        if path not in self.allowed:
            raise DataError(
                f"its pickle names {path[:200]!r}, and posetok runs nothing that a file names. "
                "Save only arrays or tensors, in plain dicts and lists"
            )
        return self.allowed[path]

    def persistent_load(self, storage: object) -> object:
        return storage

    def dtype(self, code: str, state: tuple) -> np.dtype:
        if re.fullmatch(r"[fiubSUO]\d+", code) and not code.startswith("f16"):
            if state[1] == ">":
                raise DataError(_BIG_ENDIAN)
            return np.dtype("O" if code[0] == "O" else f"<{code}")
        return np.dtype(f"V{state[5] if state[5] >= 0 else int(code[1:])}")  # never poses

    def array(self, state: tuple) -> object:
        _, shape, dtype, fortran, data = state
        if dtype.value.hasobject or isinstance(data, list):
            return data[0] if shape == () else data
        if isinstance(data, range):  # of the file's bytes
            array = _array(shape, dtype.value, self.opener, data.start, fortran)
        else:
            data = data.encode("latin-1") if isinstance(data, str) else data + b""
            array = _array(shape, dtype.value, partial(io.BytesIO, data), 0, fortran)
        if len(data) != math.prod(shape) * dtype.value.itemsize:
            raise damaged(f"an array of shape {shape} has {len(data):,} bytes")
        return array

    def scalar(self, dtype: _Pending, data: bytes | str | range) -> object:
        if dtype.value.kind not in "fiubSU" or isinstance(data, range) or not data:
            return None
        data = data.encode("latin-1") if isinstance(data, str) else data
        return np.frombuffer(data, dtype.value).item()

    def from_buffer(
        self, data: object, dtype: _Pending, shape: tuple, order: str, axes: tuple = ()
    ) -> object:
        """How protocol 5 spells an array. Order "K" has the shape in memory, and axes to apply."""
        array = self.array((None, shape, dtype, order == "F", data))
        if order != "K" or not isinstance(array, Stored):
            return array
        shape, strides = (tuple(each[axis] for axis in axes) for each in (shape, _c_strides(shape)))
        return replace(array, shape=shape, strides=strides)

    def joblib_array(self, note: dict) -> object:
        if note["dtype"].value.hasobject:  # as a pickle of its own
            return _Unpickler(self.file, self.opener, {}).load()
        if note.get("numpy_array_alignment_bytes") is not None:
            self.skip(self.file.read(1)[0])
        _check_shape(note["shape"])
        data = self.skip(math.prod(note["shape"]) * note["dtype"].value.itemsize)
        return self.array((None, note["shape"], note["dtype"], note["order"] == "F", data))

    def skip(self, size: int) -> range:
        limits.check_limit(size, limits.MAX_ARRAY_BYTES, "bytes in one array")
        return range(self.file.tell(), self.file.seek(size, 1))

    def load_build(self) -> None:
        """Only our own objects take a state. A state_dict's attributes hold no poses."""
        state, built = self.stack.pop(), self.stack[-1]
        if isinstance(built, _Pending):
            built.value = built.finish(state)
        elif isinstance(built, _JoblibArray):
            self.stack[-1] = self.joblib_array(state)

    def load_bytes(self, width: int) -> None:
        """Longer bytes stay in the file, and their range stands in for them."""
        size = int.from_bytes(self.file.read(width), "little")
        self.stack.append(self.skip(size) if size > 255 else self.file.read(size))

    dispatch[pickle.BUILD[0]] = load_build
    dispatch[pickle.BINBYTES[0]] = partial(load_bytes, width=4)
    dispatch[pickle.BINBYTES8[0]] = dispatch[pickle.BYTEARRAY8[0]] = partial(load_bytes, width=8)
    dispatch[pickle.READONLY_BUFFER[0]] = lambda self: None
    dispatch[pickle.FRAME[0]] = lambda self: self.file.read(8)  # so that nothing is read ahead


class _Walk:
    """Finds arrays, and lists of numbers. One list may be met many times, so visits are counted."""

    def __init__(self, file_bytes: int) -> None:
        self.items, self.most = 0, limits.FREE_PICKLE_ITEMS + 10 * file_bytes

    def visit(self, value: object, path: str, depth: int = 0) -> Iterator[tuple[str, Stored]]:
        limits.check_limit(depth, limits.MAX_NESTING, "levels of nesting")
        if isinstance(value, _Pending):
            yield from self.visit(value.value, path, depth + 1)
        elif isinstance(value, Stored):
            is_text = value.dtype.kind in "SU" and value.dtype.itemsize
            if value.dtype.kind in "fiub" or (is_text and _KEPT.search(path)):
                yield path, value
        elif isinstance(value, int | float | str | bytes) and value not in ("", b""):
            if _KEPT.search(path) and not np.asarray(value).dtype.hasobject:
                yield path, Stored.of(value)
        elif isinstance(value, list | tuple) and (array := self._numbers(value)):
            yield path, array
        elif isinstance(value, list | tuple | dict):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            for index, (key, child) in enumerate(pairs):
                name = str(key) if isinstance(key, str | int | float) else f"#{index}"
                self._count(10 + (len(path) + len(name)) // 8)
                yield from self.visit(child, f"{path}.{name}" if path else name, depth + 1)

    def _numbers(self, nested: list | tuple) -> Stored | None:
        shape: list[int] = []
        level: list = [nested]
        while level and all(isinstance(v, list | tuple) and len(v) == len(level[0]) for v in level):
            shape.append(len(level[0]))
            self._count(len(level) * shape[-1])
            _check_shape(tuple(shape))
            level = list(chain.from_iterable(level))
        if not level or not set(map(type, level)) <= {int, float}:
            return None
        values = np.array(level).reshape(shape)
        return None if values.dtype.hasobject else Stored.of(values)

    def _count(self, items: int) -> None:
        self.items += items
        limits.check_limit(self.items, self.most, "items in its lists and dicts")
