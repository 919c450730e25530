"""Receipts, the only truth about what is complete."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from posetok.readers.side_fingerprint import SideFingerprint
from posetok.run.state.attempts import (
    DRAFT,
    attempt_folders,
    discard_attempts,
    shards_with_attempts,
)
from posetok.run.state.files import (
    DamagedStateError,
    names_in,
    read_sealed,
    state_path,
)
from posetok.run.state.fingerprints import Fingerprint
from posetok.run.state.plan import PlannedInput

Outcome = Literal["done", "empty", "failed", "unverified"]


class InputResult(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    outcome: Outcome
    fingerprint: Fingerprint | None = None
    # Each track in it, with a fingerprint of what the side files say about it.
    videos: dict[str, SideFingerprint] = {}
    empty_videos: int = 0
    error: str = ""
    killed_worker: bool = False
    warnings: list[str] = []
    reader: int = 1  # the version of the reader
    rows: tuple[int, int] | None = None  # if it is a portion of its file
    # The video of each track that is one of its people. None for a lone track, or if unknown.
    people: dict[str, str] | None = None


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
    quality: msgspec.Raw  # a quality.Quality; only reports pay for decoding it
    log: str = ""  # absolute, or relative to the output folder

    def covers(self, members: list[PlannedInput]) -> bool:
        return [(r.id, r.rows) for r in self.inputs] == [(m.id, m.rows) for m in members]


def receipt_path(out: Path, index: int) -> Path:
    return state_path(out, "receipts", f"{index:05d}.json")


def withdrawn_path(out: Path, index: int) -> Path:
    return state_path(out, "receipts", f"{index:05d}.withdrawn")


def withdraw(out: Path, index: int) -> None:
    """Stop vouching for a shard, but remember which files are ours."""
    with suppress(FileNotFoundError):
        receipt_path(out, index).replace(withdrawn_path(out, index))


def withdrawn_receipt(out: Path, index: int) -> Receipt | None:
    return _read(withdrawn_path(out, index))


def last_receipt(out: Path, index: int) -> Receipt | None:
    return _read(receipt_path(out, index)) or withdrawn_receipt(out, index)


def _read(path: Path) -> Receipt | None:
    with suppress(FileNotFoundError, DamagedStateError):
        return read_sealed(path, Receipt)
    return None


def claimed_outputs(out: Path, index: int) -> set[str]:
    """Every file that an attempt at this shard has, or may have, put in the output folder."""
    drafts = [folder / DRAFT for folder in attempt_folders(out, index)]
    paths = (*drafts, receipt_path(out, index), withdrawn_path(out, index))
    return {output.name for receipt in map(_read, paths) if receipt for output in receipt.outputs}


def remove_outputs(out: Path, names: Iterable[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            (out / name).unlink()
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
