"""Where a run's state lives, and how its files are sealed against damage."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from posetok.errors import PosetokError
from posetok.store.atomic import despite_stale, sync

STATE_FOLDER = ".posetok"
STATE_FORMAT = 1

Body = TypeVar("Body")


class DamagedStateError(PosetokError):
    """A state file does not match its checksum."""


class _Envelope(msgspec.Struct):
    format: int
    checksum: str
    body: msgspec.Raw


def state_path(out: Path, *names: str) -> Path:
    return out.joinpath(STATE_FOLDER, *names)


def seal(body: object) -> bytes:
    raw = msgspec.json.encode(body)
    envelope = _Envelope(STATE_FORMAT, _checksum(STATE_FORMAT, raw), msgspec.Raw(raw))
    return msgspec.json.encode(envelope)


def read_sealed(path: Path, kind: type[Body]) -> Body:
    try:
        envelope = msgspec.json.decode(despite_stale(path.read_bytes), type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedStateError(f"{path} is damaged") from error
    if envelope.checksum != _checksum(envelope.format, memoryview(envelope.body)):
        raise DamagedStateError(f"{path} is damaged")
    if envelope.format > STATE_FORMAT:
        raise PosetokError(f"{path} was written by a newer posetok. Upgrade posetok")
    return msgspec.json.decode(envelope.body, type=kind)


def _checksum(version: int, raw: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(raw, seed=version)


def file_checksum(path: str | Path, start: int = 0, end: int = sys.maxsize) -> str:
    checksum = xxhash.xxh3_64()
    with open(path, "rb", buffering=0) as file:
        left = end - (start and file.seek(start))
        while chunk := file.read(min(left, 2**18)):
            checksum.update(chunk)
            left -= len(chunk)
    return checksum.hexdigest()


def names_in(folder: Path) -> list[str]:
    """A folder's entries, sorted; none if it does not exist."""
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def numbered(parent: Path) -> list[int]:
    return sorted(int(name) for name in names_in(parent) if name.isdecimal())


def publish_numbered(parent: Path, number: int, files: Mapping[str, bytes]) -> bool:
    """Create the folder `parent/number` whole, unless another process did so first.

    Renaming onto a folder that has files fails on every file system, so this needs no lock.
    """
    staging = parent / f".{uuid.uuid4().hex}.tmp"
    staging.mkdir(parents=True)
    try:
        for name, content in files.items():
            (staging / name).write_bytes(content)
            sync(staging / name)
        staging.rename(parent / str(number))
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    sync(parent)
    return True
