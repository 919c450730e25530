"""The named arrays in NumPy's, PyTorch's and pickle's files. Nothing that a file names is run."""

import io
import lzma
import math
import mmap
import os
import pickle
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import parsing
from posetok.store.blocks import damaged

Bytes = Callable[[], Any]  # gives all of a file, or of an archive's member

# Of a pickle's lone numbers, and of all text, only what says how to read the arrays is kept.
_KEPT = re.compile(
    r"(?i)(?:^|\.)(?:fps|(?:mocap_)?frame.?rate|smpl_scaling|flat_hand_mean|time"
    r"|genders?(?:\.\d+)?|model|(?:surface_)?model_type)$"
)
# AMASS pickles these notes on its markers, some for every frame. They would only cost time.
_AMASS_NOTES = ("marker_meta.npy", "markers_obs.npy", "markers_sim.npy", "labels_obs.npy")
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
_MAPPED_BYTES = 8 << 20  # a larger file is mapped, so that only the part in use takes memory
_SAVED_TWICE = "more data follows, as when it is saved several times to one file. Stack the arrays"


class Stored(NamedTuple):
    """An array that may still be in its file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    view: Callable[[], NDArray]  # read-only, and cheap to ask for again

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype.name}"

    @classmethod
    def of(cls, values: ArrayLike) -> "Stored":
        array = np.asarray(values)
        return cls(array.shape, array.dtype, lambda: array)

    @np.errstate(over="ignore", invalid="ignore")
    def read(self, dtype: DTypeLike | None = None) -> NDArray:
        return np.array(self.view(), dtype)

    def reshaped(self, *shape: int) -> "Stored":
        return Stored(shape, self.dtype, lambda: self.view().reshape(shape))


Arrays = Mapping[str, Stored]  # by dotted path through a file's dicts and lists


@contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        with parsing():
            if (suffix := path.suffix.lower()) == ".npy":
                arrays = _npy(file, path.stat().st_size, _whole(file), "")
            elif suffix == ".pkl":
                file = _unpacked(file, stack)
                arrays = _pickled(file, _whole(file), "")
            elif file.read(1) == pickle.PROTO:
                raise DataError(
                    "this is PyTorch's legacy non-ZIP format, or a bare pickle. "
                    "Load it where you trust it, and save it again with PyTorch 1.6 or later"
                )
            else:
                archive = stack.enter_context(zipfile.ZipFile(file))
                arrays = _npz(archive) if suffix == ".npz" else _torch(archive)
        yield arrays


def _whole(file: IO[bytes]) -> Bytes:
    if (size := os.fstat(file.fileno()).st_size) < _MAPPED_BYTES:
        return cache(lambda: os.pread(file.fileno(), size, 0))
    return lambda: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Bytes:
    limits.check_limit(member.file_size, limits.MAX_ARRAY_BYTES, "bytes in one array")
    return cache(partial(archive.read, member))


def _unpacked(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """The file itself, or a nameless temporary copy of what joblib compressed."""
    head, size = os.pread(file.fileno(), 8, 0), os.fstat(file.fileno()).st_size
    if not (codec := next((name for at, name in _CODECS.items() if head.startswith(at)), None)):
        return file
    import pyarrow as pa

    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with lzma.open(file) if codec == "lzma" else pa.CompressedInputStream(file, codec) as data:
        while copy.write(data.read(1 << 20)):
            limits.check_expansion(copy.tell(), size)
    copy.seek(0)
    return copy


def _placed(data: Bytes, offset: int, shape: tuple, dtype: np.dtype, order: Any) -> Stored:
    @parsing()
    def view() -> NDArray:
        return np.frombuffer(data(), dtype, math.prod(shape), offset).reshape(shape, order=order)

    return Stored(_checked(shape), dtype, view)


def _checked(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise damaged(f"an array has the shape {shape}")
    limits.check_limit(len(shape), limits.MAX_DIMENSIONS, "dimensions in one array")
    limits.check_limit(math.prod(filter(None, shape)), limits.MAX_ELEMENTS, "elements in one array")
    return tuple(shape)


def _npy(file: IO[bytes], size: int, data: Bytes, key: str) -> dict[str, Stored]:
    with warnings.catch_warnings(action="ignore"):  # about Python 2 headers
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        return _pickled(file, data, key)
    array = _placed(data, file.tell(), shape, dtype, "F" if fortran else "C")
    if spare := size - file.tell() - math.prod(shape) * dtype.itemsize:
        raise DataError(_SAVED_TWICE) if spare > 0 else damaged(f"it lacks {-spare:,} bytes")
    return _found(array, key, size)


def _npz(archive: zipfile.ZipFile) -> dict[str, Stored]:
    arrays: dict[str, Stored] = {}
    for member in archive.infolist():
        if (name := member.filename).endswith(".npy") and name not in _AMASS_NOTES:
            with archive.open(member) as file:
                arrays |= _npy(file, member.file_size, _member(archive, member), name[:-4])
    return arrays


def _torch(archive: zipfile.ZipFile) -> dict[str, Stored]:
    """A pickle of views, and a member for each storage that they look at."""
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "byteorder" in members and archive.open(members["byteorder"]).read(16) != b"little":
        raise DataError("it holds big-endian data. Save it again on a little-endian machine")
    storage_bytes = cache(lambda name: _member(archive, members[name]))

    def tensor(storage: tuple, start: int, shape: tuple, steps: tuple, *rest: Any) -> Stored:
        _, kind, key, *_ = storage
        kind = next((each for each in rest if isinstance(each, str)), kind)  # of the newer dtypes
        if any(isinstance(flags, dict) and any(flags.values()) for flags in rest):
            raise DataError("a tensor is a lazily negated view. Call resolve_neg() before saving")
        dtype, name = np.dtype("<u2" if kind == "bfloat16" else kind), f"data/{key}"
        count = members[name].file_size // dtype.itemsize
        reach = sum((size - 1) * step for size, step in zip(_checked(shape), steps, strict=True))
        if min(start, 0, *steps) < 0 or (0 not in shape and start + reach >= count):
            raise damaged(f"the strides of a tensor of shape {shape} lead out of its storage")

        @cache
        @parsing()
        def view() -> NDArray:
            flat = np.frombuffer(storage_bytes(name)(), dtype, count)[start:]
            flat = (flat.astype("u4") << 16).view("f4") if kind == "bfloat16" else flat
            return np.lib.stride_tricks.as_strided(flat, shape, [n * flat.itemsize for n in steps])

        return Stored(shape, np.dtype("f4") if kind == "bfloat16" else dtype, view)

    allowed = {
        **{f"torch.{name}": kind for name, kind in _TORCH_TYPES.items()},
        **{f"torch._utils._rebuild_tensor_v{version}": tensor for version in (2, 3)},
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch.Size": lambda sizes: sizes,
        "torch.device": lambda *_: None,
    }
    limits.check_expansion(members["data.pkl"].file_size, members["data.pkl"].compress_size)
    return _pickled(io.BytesIO(archive.read(members["data.pkl"])), bytes, "", allowed)


def _pickled(file: IO[bytes], data: Bytes, key: str, allowed: Mapping = {}) -> dict[str, Stored]:
    """The arrays in the pickle that fills the rest of the file."""
    content = _Unpickler(file, data, allowed).load()
    if file.read(1):
        raise DataError(_SAVED_TWICE)
    return _found(content, key, file.tell())


@dataclass
class _Pending:
    """An array or dtype, which is only complete once the pickle has given its state."""

    finish: Callable[[Any], object] | None = None  # None for one of joblib's arrays
    value: Any = None


class _Unpickler(pickle._Unpickler):
    """A name in the file is only a key into a table of our own functions.

    The unpickler in C reads past joblib's notes, and one wrong byte can make it clear 64 GB.
    """

    stack: list

    def __init__(self, file: IO[bytes], data: Bytes, allowed: Mapping[str, object]) -> None:
        super().__init__(file, encoding="latin-1")
        self.file, self.data, self.allowed = file, data, {**allowed, **_ALLOWED}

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

    def load_build(self) -> None:
        """Any other object's state is dropped, so a pickle sets no attributes."""
        state = self.stack.pop()
        if isinstance(pending := self.stack[-1], _Pending):
            pending.value = (pending.finish or self._joblib_array)(state)

    def _joblib_array(self, note: dict) -> object:
        """joblib pickles a note of an array's shape and type, which its bytes follow."""
        if (dtype := note["dtype"].value).hasobject:  # as a pickle of its own
            return _Unpickler(self.file, self.data, {}).load()
        if note.get("numpy_array_alignment_bytes") is not None:
            self.file.read(self.file.read(1)[0])
        array = _placed(self.data, self.file.tell(), note["shape"], dtype, note["order"])
        self.file.seek(math.prod(array.shape) * dtype.itemsize, os.SEEK_CUR)
        return array

    dispatch: ClassVar[dict] = pickle._Unpickler.dispatch | {pickle.BUILD[0]: load_build}
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]  # which clears no memory first


def _dtype(code: str, state: tuple) -> np.dtype:
    if re.fullmatch(r"[fiubSUO]\d+", code) and not code.startswith("f16"):
        return np.dtype("O" if code[0] == "O" else code).newbyteorder(state[1])
    return np.dtype(f"V{state[5] if state[5] >= 0 else int(code[1:])}")  # never poses


def _array(shape: tuple, dtype: _Pending, fortran: bool, data: Any) -> Any:
    """Objects stay in their list."""
    if isinstance(data, list):
        return data[0] if shape == () else data
    if not dtype.value.itemsize:
        return None
    flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype.value)
    return Stored.of(flat.reshape(_checked(shape), order="F" if fortran else "C"))


def _scalar(dtype: _Pending, data: Any) -> object:
    return (array := _array((), dtype, False, data)) and array.view().item()


def _from_buffer(data: Any, dtype: _Pending, shape: tuple, order: str, axes: Any = None) -> object:
    """How protocol 5 spells an array. Order "K" has the shape in memory, and axes to apply."""
    array = _array(shape, dtype, order == "F", data)
    return Stored.of(array.view().transpose(axes)) if order == "K" else array


_ALLOWED: dict[str, object] = {
    "numpy.core.multiarray._reconstruct": lambda *_: _Pending(lambda state: _array(*state[1:])),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.dtype": lambda code, *_: _Pending(partial(_dtype, code)),
    "joblib.numpy_pickle.NumpyArrayWrapper": _Pending,
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *_: {},
    **dict.fromkeys(("numpy.ndarray", "builtins.dict", "builtins.list")),
    # Older protocols spell bytes and sets as calls.
    "_codecs.encode": lambda text, _: text,
    **dict.fromkeys(("builtins.bytes", "builtins.set"), lambda *_: b""),
}


def _found(content: object, key: str, file_bytes: int) -> dict[str, Stored]:
    """Arrays, and lists of numbers. One list may be met many times, so visits are counted."""
    arrays, visits = dict[str, Stored](), 0

    def count(items: int) -> None:
        nonlocal visits
        visits += items
        most = limits.FREE_PICKLE_ITEMS + 10 * file_bytes
        limits.check_limit(visits, most, "items in its lists and dicts")

    def numbers(nested: list | tuple) -> Stored | None:
        shape, level = list[int](), [nested]
        while level and all(type(v) in (list, tuple) and len(v) == len(level[0]) for v in level):
            _checked(shape := [*shape, len(level[0])])
            count(len(level) * shape[-1])
            level = list(chain.from_iterable(level))
        is_numbers = level and set(map(type, level)) <= {int, float}
        return Stored.of(np.reshape(level, shape)) if is_numbers else None

    def visit(value: Any, path: str, depth: int) -> None:
        limits.check_limit(depth, limits.MAX_NESTING, "levels of nesting")
        if type(value) in (list, tuple):
            value = numbers(value) or dict(enumerate(value))
        elif isinstance(value, int | float | str | bytes) and _KEPT.search(path):
            value = Stored.of(value) if value not in ("", b"") else None
        if isinstance(value, _Pending):
            visit(value.value, path, depth + 1)
        elif isinstance(value, dict):
            for index, (key, child) in enumerate(value.items()):
                name = str(key) if isinstance(key, str | int | float) else f"#{index}"
                count(10 + (len(path) + len(name)) // 8)
                visit(child, f"{path}.{name}" if path else name, depth + 1)
        elif isinstance(value, Stored):
            is_kept = value.dtype.kind in ("fiubSU" if _KEPT.search(path) else "fiub")
            if is_kept and arrays.setdefault(path, value) is not value:
                raise DataError(f"two arrays have the path {path!r}. Rename one of them")

    visit(content, key, 0)
    return arrays
