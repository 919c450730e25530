"""Receipts, the only truth about what is complete, and the fingerprints in them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import Literal

import msgspec

from posetok.errors import DataError
from posetok.run.state.attempts import (
    DRAFT,
    attempt_folders,
    discard_attempts,
    shards_with_attempts,
)
from posetok.run.state.files import (
    DamagedStateError,
    file_checksum,
    names_in,
    read_sealed,
    state_path,
)

Outcome = Literal["done", "empty", "failed", "unverified"]


class Fingerprint(msgspec.Struct, frozen=True, array_like=True, gc=False):
    size: int
    mtime_ns: int
    ctime_ns: int
    checksum: str

    @classmethod
    def of(cls, path: str) -> "Fingerprint":
        stat = os.stat(path)
        if not S_ISREG(stat.st_mode):
            raise DataError("not a regular file. Remove it from the inputs")
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, file_checksum(path))

    def matches(self, path: str) -> bool:
        """`cp -p` and rsync can change a file and keep its mtime, but not its ctime."""
        try:
            stat = os.stat(path)
            if (stat.st_size, stat.st_mtime_ns) != (self.size, self.mtime_ns):
                return False
            return stat.st_ctime_ns == self.ctime_ns or file_checksum(path) == self.checksum
        except OSError:
            return False


class InputResult(msgspec.Struct, omit_defaults=True):
    id: str
    outcome: Outcome
    fingerprint: Fingerprint | None = None
    # Each video in it, with a fingerprint of what the fps table and presence files say about it.
    videos: dict[str, str] = {}
    empty_videos: int = 0
    error: str = ""
    killed_worker: bool = False
    warnings: list[str] = []


class Output(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str  # relative to the output folder
    size: int
    mtime_ns: int
    checksum: str
    records: int


class Receipt(msgspec.Struct):
    recipe: str
    inputs: list[InputResult]
    outputs: list[Output]
    counts: dict[str, int]
    quality: msgspec.Raw  # a stats.Quality; only reports pay for decoding it
    log: str = ""  # absolute, or relative to the output folder


def receipt_path(out: Path, index: int) -> Path:
    return state_path(out, "receipts", f"{index:05d}.json")


def withdrawn_path(out: Path, index: int) -> Path:
    return state_path(out, "receipts", f"{index:05d}.withdrawn")


def withdraw(out: Path, index: int) -> None:
    """Stop vouching for a shard, but remember which files are ours."""
    with suppress(FileNotFoundError):
        receipt_path(out, index).replace(withdrawn_path(out, index))


def claimed_outputs(out: Path, index: int) -> set[str]:
    """Every file that an attempt at this shard has, or may have, put in the output folder."""
    drafts = [folder / DRAFT for folder in attempt_folders(out, index)]
    names: set[str] = set()
    for path in (*drafts, receipt_path(out, index), withdrawn_path(out, index)):
        with suppress(FileNotFoundError, DamagedStateError):
            names.update(output.name for output in read_sealed(path, Receipt).outputs)
    return names


def remove_outputs(out: Path, names: Iterable[str]) -> None:
    for name in names:
        (out / name).unlink(missing_ok=True)
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):
                (out / folder).rmdir()


def erase_shard(out: Path, index: int) -> None:
    withdraw(out, index)
    remove_outputs(out, claimed_outputs(out, index))
    discard_attempts(attempt_folders(out, index))
    withdrawn_path(out, index).unlink(missing_ok=True)


def shards_with_records(out: Path) -> set[int]:
    """Those that have put files in place, or may have."""
    stems = (name.partition(".")[0] for name in names_in(state_path(out, "receipts")))
    return {int(stem) for stem in stems if stem.isdecimal()} | {
        index
        for index in shards_with_attempts(out)
        if any((folder / DRAFT).exists() for folder in attempt_folders(out, index))
    }


def shards_with_state(out: Path) -> set[int]:
    return shards_with_records(out).union(shards_with_attempts(out))
