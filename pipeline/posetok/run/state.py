"""Reads and writes OUT/.posetok/: the plan, the receipts, and the folders of attempts.

It takes no lock, as shared file systems break them. Every file is sealed against damage.
"""

import errno
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from posetok.errors import PosetokError, UsageError
from posetok.run import migrate
from posetok.run.plan import Plan, Portion, Stamp, stamp_of
from posetok.run.receipt import STATE_FORMAT, Receipt, checksum_of
from posetok.store.blocks import STATE_FOLDER
from posetok.store.output import despite_stale, replacing, sync
from posetok.tokenizer import Tokenizer

DRAFT = "receipt.json"
HEARTBEAT_S = 10
ABANDONED_AFTER_S = 90
# Nothing else can rebuild the plan, so it is stored twice.
_COPIES = ("plan.json", "plan.copy.json")


class NoRunError(PosetokError):
    """The folder has no run state."""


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
    checksum = xxhash.xxh3_64_hexdigest(raw, seed=STATE_FORMAT)
    return msgspec.json.encode(_Envelope(STATE_FORMAT, checksum, msgspec.Raw(raw)))


def read_sealed(path: Path, kind: Any) -> Any:
    """None if the file is not there, or is damaged."""
    try:
        envelope = msgspec.json.decode(despite_stale(path.read_bytes), type=_Envelope)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    if envelope.checksum != xxhash.xxh3_64_hexdigest(envelope.body, seed=envelope.format):
        return None
    if envelope.format > STATE_FORMAT:
        raise PosetokError(f"{path} was written by a newer posetok. Upgrade posetok")
    if envelope.format < STATE_FORMAT and kind in migrate.UPGRADES:
        return migrate.UPGRADES[kind](envelope.body)
    return msgspec.json.decode(envelope.body, type=kind)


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


def newest_generation(out: Path) -> int:
    return max(numbered(state_path(out, "plan")), default=0)


def load_plan(out: Path) -> Plan:
    has_receipts = state_path(out, "receipts").exists()  # First, since a plan precedes them.
    while generation := newest_generation(out):
        for name in _COPIES:
            if plan := read_sealed(state_path(out, "plan", str(generation), name), Plan):
                return plan
        if generation == newest_generation(out):
            break
    if generation or has_receipts:
        raise DamagedStateError(
            f"the plan in {state_path(out, 'plan')} is missing or damaged, so the output cannot be "
            "trusted. Run the original command with --overwrite"
        )
    raise NoRunError(
        f"{out} has no run state ({STATE_FOLDER}). Give a folder that posetok wrote to; "
        "if the state was deleted, run the original command with --overwrite"
    )


def damaged_copies(out: Path, plan: Plan) -> list[Path]:
    paths = (state_path(out, "plan", str(plan.generation), name) for name in _COPIES)
    damaged = [path for path in paths if read_sealed(path, msgspec.Raw) is None]
    return damaged if newest_generation(out) == plan.generation else []


def publish_plan(out: Path, plan: Plan) -> bool:
    """Store the plan, unless another process has stored one since the plan it was made from."""
    parent = state_path(out, "plan")
    if not publish_numbered(parent, plan.generation, dict.fromkeys(_COPIES, seal(plan))):
        return False
    *older, newest = numbered(parent)
    for generation in older:
        shutil.rmtree(parent / str(generation), ignore_errors=True)
    return newest == plan.generation


def run_holding(path: Path) -> Path | None:
    """The run's folder that this is, or lies in."""
    path = path.absolute()
    return next((each for each in (path, *path.parents) if state_path(each, "plan").is_dir()), None)


def run_tokenizer(out: Path) -> Tokenizer:
    plan = load_plan(out)
    if plan.stage.writes != "tokens":
        raise UsageError(
            f"{out} holds the output of `posetok {plan.stage.name}`, not tokens. "
            "Give the folder of `posetok run` or `posetok tokenize`"
        )
    return plan.config.tokenizer


class ShardFiles:
    """What is stored about one shard."""

    def __init__(self, out: Path, index: int) -> None:
        self.out, self.index = out, index
        self.receipt = state_path(out, "receipts", f"{index:05d}.json")
        self.withdrawn = self.receipt.with_suffix(".withdrawn")
        self._attempts = state_path(out, "attempts", str(index))
        self._memo = state_path(out, "memos", self.receipt.name)
        self._found: dict[str, tuple[Stamp, str]] = {}

    @classmethod
    def all_in(cls, out: Path) -> list["ShardFiles"]:
        """Of the shards that have a receipt or an attempt."""
        names = names_in(state_path(out, "receipts")) + names_in(state_path(out, "attempts"))
        stems = {name.partition(".")[0] for name in names}
        return [cls(out, index) for index in sorted({int(s) for s in stems if s.isdecimal()})]

    def last_receipt(self) -> Receipt | None:
        return read_sealed(self.receipt, Receipt) or read_sealed(self.withdrawn, Receipt)

    def withdraw(self) -> None:
        """Stop vouching for the shard, but remember which files are its own."""
        with suppress(FileNotFoundError):
            self.receipt.replace(self.withdrawn)

    def claims(self) -> list[Path]:
        """The receipts and drafts that name files which may be in the output folder."""
        drafts = (folder / DRAFT for folder in self.attempts())
        return [path for path in (*drafts, self.receipt, self.withdrawn) if path.exists()]

    def claimed_outputs(self) -> set[str]:
        receipts = filter(None, (read_sealed(path, Receipt) for path in self.claims()))
        return {output.name for receipt in receipts for output in receipt.outputs}

    def erase(self) -> None:
        self.withdraw()
        remove_outputs(self.out, self.claimed_outputs())
        discard_attempts(self.attempts())
        self.withdrawn.unlink(missing_ok=True)

    def attempts(self) -> list[Path]:
        return [self._attempts / name for name in names_in(self._attempts)]

    @contextmanager
    def new_attempt(self) -> Iterator[Path]:
        """A folder that stays behind only if the process dies or the commit is cut short."""
        folder = self._attempts / f"{uuid.uuid4().hex[:12]}@{os.getpid()}@{socket.gethostname()}"
        while not folder.is_dir():
            with suppress(FileNotFoundError):  # Another attempt may just have removed the parent.
                folder.mkdir(parents=True)
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(HEARTBEAT_S):
                with suppress(OSError):
                    os.utime(folder)

        (heart := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield folder
        except (OSError, PosetokError):
            # Free the space, but keep the draft: it names the files that are already in place.
            for path in folder.glob("*.tmp"):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()
            raise
        finally:
            stop.set()
            heart.join()

    def discard_attempt_of(self, pid: int | None) -> None:
        """Tidy up after a worker of ours, unless its draft may name files that are now in place."""
        own = (f for f in self.attempts() if f.name.endswith(f"@{pid}@{socket.gethostname()}"))
        discard_attempts(folder for folder in own if not (folder / DRAFT).exists())

    @cached_property
    def _answers(self) -> dict[str, tuple[Stamp, str]]:
        with suppress(OSError):
            return read_sealed(self._memo, dict[str, tuple[Stamp, str]]) or {}
        return {}

    def answer(self, question: str, path: str, find: Callable[[], str]) -> str:
        """Something that takes reading a file, found only once while the file is untouched."""
        key, stamp = f"{question} {path}", stamp_of(path)
        known = self._found.get(key) or self._answers.get(key)
        if known is None or known[0] != stamp:
            known = self._found[key] = stamp, find()
        return known[1]

    def checksum(self, path: str, portion: Portion | None = None) -> str:
        question = f"bytes {portion.first_byte}-{portion.end_byte}" if portion else "checksum"
        return self.answer(question, path, lambda: checksum_of(path, portion))

    def remember(self) -> None:
        if self._found:
            # Whoever may only read the run can still ask for its status.
            with suppress(OSError, UnicodeError), replacing(self._memo) as temporary:
                temporary.write_bytes(seal(self._answers | self._found))


def remove_outputs(out: Path, names: Iterable[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            (out / name).unlink()
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):
                (out / folder).rmdir()


def is_in_flight(folder: Path) -> bool:
    import psutil

    try:
        _, pid, host = folder.name.split("@", 2)
        beat = folder.stat().st_mtime
        if host == socket.gethostname():
            process = psutil.Process(int(pid))
            # A process younger than the folder has only inherited the id.
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < beat + 2
    except (ValueError, FileNotFoundError, psutil.NoSuchProcess):
        return False
    return time.time() - beat < ABANDONED_AFTER_S


def discard_attempts(folders: Iterable[Path]) -> None:
    for folder in folders:
        # Renamed first, so that a live attempt loses all of its files at once, never some.
        gone = folder.with_name(f"discarded.{uuid.uuid4().hex[:12]}")
        with suppress(FileNotFoundError):
            folder.rename(gone)
        shutil.rmtree(gone, ignore_errors=True)
        with suppress(OSError):
            folder.parent.rmdir()
