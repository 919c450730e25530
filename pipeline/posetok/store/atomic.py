"""Files that appear whole or not at all, also when seen from another host."""

import errno
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import xxhash

Result = TypeVar("Result")

_STALE_PAUSES_S = (0, 0.1, 1, 3)


def sync(path: str | Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems, such as CIFS, have no flush for folders.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, with the same suffix, that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp{path.suffix}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def despite_stale(action: Callable[[], Result]) -> Result:
    """On NFS, a file that another host replaced gives ESTALE until it is opened by name again."""
    for pause in _STALE_PAUSES_S:
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return action()


def refresh(folder: Path) -> None:
    """Make NFS forget which names were not there: opening a folder checks it with the server."""
    for each in (folder.parent, folder):  # The folder itself may be one of those names.
        with suppress(OSError):
            os.scandir(each).close()


def file_checksum(path: str | Path, start: int = 0, end: int = sys.maxsize) -> str:
    checksum = xxhash.xxh3_64()
    with open(path, "rb", buffering=0) as file:
        left = end - (start and file.seek(start))
        while chunk := file.read(min(left, 2**18)):
            checksum.update(chunk)
            left -= len(chunk)
    return checksum.hexdigest()
