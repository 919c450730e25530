"""A pickle of plain data and NumPy arrays, from pickle.dump or joblib.dump, compressed or not."""

import lzma
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.clips import archive_clips, archive_contents
from posetok.readers.arrays.joblib import joblib_stand_ins
from posetok.readers.arrays.pickled import arrays_in, numpy_stand_ins, weigh_frames
from posetok.readers.arrays.stored import Stored, damaged
from posetok.readers.arrays.unpickle import Metered, unpickle

# joblib compresses under any file name. Arrow's gzip also reads zlib, which is joblib's default.
_CODECS = {
    **{b"\x78": "gzip", b"\x1f\x8b": "gzip", b"BZh": "bz2", b'\x04"M\x18': "lz4"},
    **{b"\xfd7zXZ": "lzma", b"\x5d\x00": "lzma"},
}


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    with path.open("rb") as saved, _unpacked(saved) as file:
        if file.read(1) != b"\x80":
            raise DataError(
                "it does not begin as a pickle of protocol 2 or later does. If it is an older "
                "pickle, load it where you trust it, and save it again with Python 3"
            )
        file.seek(0)
        weigh_frames(file)
        source, opener = Metered(file), lambda: nullcontext(file)
        content = unpickle(source, numpy_stand_ins(opener) | joblib_stand_ins(source, opener))
        if file.read(1):
            raise DataError(
                "more data follows its pickle, as when pickle.dump is called several times on "
                "one file. Stack the arrays and save them once"
            )
        yield arrays_in(content, "")


@contextmanager
def _unpacked(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The file itself, or a nameless temporary copy, since arrays are read in any order."""
    head = file.read(8)
    file.seek(0)
    codec = next((name for magic, name in _CODECS.items() if head.startswith(magic)), None)
    if codec is None:
        yield file
        return
    size = os.fstat(file.fileno()).st_size
    with tempfile.TemporaryFile() as copy:
        for chunk in _chunks(file, codec):
            copy.write(chunk)
            limits.check_expansion(copy.tell(), size)
            limits.check_limit(copy.tell(), limits.MAX_ARRAY_BYTES, "bytes once it is unpacked")
        copy.seek(0)
        yield copy


def _chunks(file: IO[bytes], codec: str) -> Iterator[bytes]:
    import pyarrow as pa

    try:
        with lzma.open(file) if codec == "lzma" else pa.CompressedInputStream(file, codec) as data:
            yield from iter(partial(data.read, 1 << 20), b"")
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowInvalid) as error:
        raise damaged(error) from error


read_clips = partial(archive_clips, open_arrays)
contents = partial(archive_contents, open_arrays)
