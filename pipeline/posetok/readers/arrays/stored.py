"""An array that is still in its file, to be read a block at a time."""

import lzma
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from posetok.readers import limits
from posetok.store.damage import damaged

Opener = Callable[[], AbstractContextManager[IO[bytes]]]
# zipfile answers a damaged header with any of these.
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError),
    *(NotImplementedError, RuntimeError, UnicodeDecodeError, OSError),
)


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open an archive. Damage met while it is open becomes a DataError."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except _ZIP_ERRORS as error:
            raise damaged(error) from error


@contextmanager
def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    """Open a member, and in the end read what is left of it, since its checksum is tested last."""
    limits.check_limit(member.file_size, limits.MAX_ARRAY_BYTES, "bytes in one array")
    try:
        with archive.open(member) as file:
            yield file
            while file.read(1 << 20):
                pass
    except _ZIP_ERRORS as error:
        raise damaged(error) from error


def check_shape(shape: tuple[int, ...]) -> None:
    limits.check_limit(len(shape), limits.MAX_DIMENSIONS, "dimensions in one array")
    if type(shape) is not tuple or not all(type(size) is int and size >= 0 for size in shape):
        raise damaged("an array's shape is not made of whole numbers")
    elements = math.prod(size or 1 for size in shape)
    limits.check_limit(elements, limits.MAX_ELEMENTS, "elements in one array")


def c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fortran_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return c_strides(shape[::-1])[::-1]


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: np.dtype
    opener: Opener
    offset: int = 0  # bytes before the first element
    strides: tuple[int, ...] | None = None  # in elements; None is C order
    bfloat16: bool = False  # the top halves of float32 values, stored as uint16

    def __str__(self) -> str:
        return f"{self.shape} {'bfloat16' if self.bfloat16 else self.dtype.name}"

    @property
    def extent(self) -> int:
        """Elements from the first that the array uses to the last."""
        if 0 in self.shape:
            return 0
        strides = self.strides or c_strides(self.shape)
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, strides, strict=True))

    @contextmanager
    def stream(self) -> Iterator[Callable[[int, DTypeLike], NDArray]]:
        """Give a function that takes the next so many stored elements, as a dtype."""
        with self.opener() as file:
            position = self.offset

            def take(count: int, dtype: DTypeLike) -> NDArray:
                nonlocal position
                if file.tell() != position:  # arrays may share the stream
                    file.seek(position)
                position += count * self.dtype.itemsize
                return self._take(file, count, dtype)

            yield take

    def rows(self, count: int, step: int = 1024) -> Iterator[NDArray[np.float64]]:
        """The array as `count` flat rows, `step` at a time. Only axes of size 1 may lead them."""
        width = math.prod(self.shape) // max(count, 1)
        if self.strides is not None and count:
            whole = self.read().squeeze()
            for start in range(0, count, step):
                block = whole[start : start + step] if count > 1 else whole
                yield block.astype(np.float64).reshape(-1, width)
            return
        with self.stream() as take:
            for start in range(0, count, step):
                yield take(min(step, count - start) * width, np.float64).reshape(-1, width)

    def read(self, dtype: DTypeLike | None = None) -> NDArray:
        """The whole array; in its own dtype by default, which for bfloat16 is float32."""
        with self.stream() as take:
            flat = take(self.extent, dtype or (np.float32 if self.bfloat16 else self.dtype))
        if self.strides is None:
            return flat.reshape(self.shape)
        strides = [step * flat.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides, writeable=False)

    def _take(self, file: IO[bytes], count: int, dtype: DTypeLike) -> NDArray:
        values = np.empty(count, dtype)
        for start in range(0, count, limits.BLOCK_VALUES):
            part = values[start : start + limits.BLOCK_VALUES]
            try:
                data = file.read(len(part) * self.dtype.itemsize)
            except _ZIP_ERRORS as error:
                raise damaged(error) from error
            if len(data) < len(part) * self.dtype.itemsize:
                raise damaged("an array ends early")
            block = np.frombuffer(data, self.dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                part[:] = (block.astype(np.uint32) << 16).view("f4") if self.bfloat16 else block
        return values
