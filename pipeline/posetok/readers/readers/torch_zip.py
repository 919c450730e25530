"""PyTorch's ZIP files, without torch: a pickle of views, and one member for each storage."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.clips import archive_clips, archive_contents
from posetok.readers.arrays.pickled import BIG_ENDIAN, arrays_in, numpy_stand_ins
from posetok.readers.arrays.stored import (
    Opener,
    Stored,
    c_strides,
    check_shape,
    damaged,
    open_member,
    open_zip,
)
from posetok.readers.arrays.unpickle import Metered, Named, check_metadata, unpickle

_BFLOAT16 = "torch.BFloat16Storage"
_ELEMENT_TYPES = {
    "torch.HalfStorage": "<f2",
    _BFLOAT16: "<u2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    "torch.CharStorage": "i1",
    "torch.ShortStorage": "<i2",
    "torch.IntStorage": "<i4",
    "torch.LongStorage": "<i8",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
    # Newer dtypes lie in a storage of bytes, and the view names them.
    "torch.storage.UntypedStorage": "u1",
    "torch.uint16": "<u2",
    "torch.uint32": "<u4",
    "torch.uint64": "<u8",
}


@dataclass(frozen=True)
class _Storage:
    opener: Opener
    size: int  # bytes
    kind: str


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    """The file's tensors by key path. Each is read only when it is asked for."""
    with path.open("rb") as file:
        if file.read(1) == b"\x80":
            raise DataError(
                "this is PyTorch's legacy non-ZIP format, or a bare pickle. "
                "Load it where you trust it, and save it again with PyTorch 1.6 or later"
            )
    with open_zip(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            raise DataError("this ZIP archive has no data.pkl, so torch.save did not write it")
        if "byteorder" in members:
            with archive.open(members["byteorder"]) as order:
                if order.read(16) != b"little":
                    raise DataError(BIG_ENDIAN)
        check_metadata(members["data.pkl"].file_size)
        with archive.open(members["data.pkl"]) as metadata:
            opener = partial(BytesIO, metadata.read(limits.MAX_METADATA_BYTES + 1))
        stand_ins = {
            **numpy_stand_ins(opener),
            **dict.fromkeys(_ELEMENT_TYPES),
            "torch._utils._rebuild_tensor_v2": _view,
            "torch._utils._rebuild_tensor_v3": _typed_view,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch.Size": lambda sizes: sizes,
            "torch.device": lambda *_: None,
        }
        storage = partial(_storage, archive, members)
        yield arrays_in(unpickle(Metered(opener()), stand_ins, storage), "")


def _storage(
    archive: zipfile.ZipFile,
    members: dict[str, zipfile.ZipInfo],
    _tag: str,
    kind: Named,
    key: str,
    _device: str,
    count: int,
) -> _Storage:
    check_shape((count,))
    member = members.get("data/" + key)
    size = count * np.dtype(_ELEMENT_TYPES[kind.name]).itemsize
    if member is None or member.file_size != size:
        found = member.file_size if member else 0
        raise damaged(f"storage {key[:40]!r} should have {size:,} bytes and has {found:,}")
    return _Storage(partial(open_member, archive, member), size, kind.name)


def _view(
    storage: _Storage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    _requires_grad: bool,
    _hooks: object,
    flags: dict | None = None,
) -> Stored:
    check_shape(shape)
    if flags and any(flags.values()):
        raise DataError("a tensor is a lazily negated view. Call resolve_neg() before saving it")
    if len(strides) != len(shape) or not all(
        type(number) is int and 0 <= number <= limits.MAX_ELEMENTS for number in (offset, *strides)
    ):
        raise damaged(f"a view of shape {shape} has an impossible offset or strides")
    dtype = np.dtype(_ELEMENT_TYPES[storage.kind])
    steps = None if tuple(strides) == c_strides(shape) else tuple(strides)
    start = offset * dtype.itemsize
    view = Stored(shape, dtype, storage.opener, start, steps, storage.kind == _BFLOAT16)
    if view.extent and start + view.extent * dtype.itemsize > storage.size:
        raise damaged(f"a view of shape {shape} reaches past the end of its storage")
    return view


def _typed_view(storage: _Storage, *arguments: Named) -> Stored:
    *layout, kind = arguments[:6]
    return _view(replace(storage, kind=kind.name), *layout, *arguments[6:])  # type: ignore[arg-type]


read_clips = partial(archive_clips, open_arrays)
contents = partial(archive_contents, open_arrays)
