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
from typing import TypeVar

import msgspec
import xxhash

from posetok.errors import PosetokError, UsageError
from posetok.run import migrate
from posetok.run.dependencies import checksum_of
from posetok.run.plan import STATE_FORMAT, Plan, Portion, Receipt, Stamp, stamp_of
from posetok.store.atomic import despite_stale, replacing, sync
from posetok.store.blocks import STATE_FOLDER
from posetok.tokenizer import Tokenizer

Content = TypeVar("Content")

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
    envelope = _Envelope(STATE_FORMAT, _checksum(STATE_FORMAT, raw), msgspec.Raw(raw))
    return msgspec.json.encode(envelope)


def read_sealed(
    path: Path, kind: type[Content], upgraded: Callable[[msgspec.Raw], Content] | None = None
) -> Content:
    try:
        envelope = msgspec.json.decode(despite_stale(path.read_bytes), type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedStateError(f"{path} is damaged") from error
    if envelope.checksum != _checksum(envelope.format, memoryview(envelope.body)):
        raise DamagedStateError(f"{path} is damaged")
    if envelope.format > STATE_FORMAT:
        raise PosetokError(f"{path} was written by a newer posetok. Upgrade posetok")
    if upgraded and envelope.format < STATE_FORMAT:
        return upgraded(envelope.body)
    return msgspec.json.decode(envelope.body, type=kind)


def _checksum(version: int, raw: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(raw, seed=version)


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
            with suppress(FileNotFoundError, DamagedStateError):
                return read_sealed(
                    state_path(out, "plan", str(generation), name), Plan, migrate.upgraded_plan
                )
        if generation == newest_generation(out):
            break
    if generation or has_receipts:
        raise DamagedStateError(
            f"the plan in {state_path(out, 'plan')} is missing or damaged, so the output cannot be "
            "trusted. Run the original command with --overwrite"
        )
    raise NoRunError(
        f"{out} has no run state ({state_path(Path())}). Give a folder that posetok wrote to; "
        "if the state was deleted, run the original command with --overwrite"
    )


def damaged_copies(out: Path, plan: Plan) -> list[Path]:
    damaged = []
    for name in _COPIES:
        path = state_path(out, "plan", str(plan.generation), name)
        try:
            read_sealed(path, msgspec.Raw)
        except (FileNotFoundError, DamagedStateError):
            damaged.append(path)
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
            f"{out} holds the output of `posetok {plan.stage}`, not tokens. "
            "Give the folder of `posetok run` or `posetok tokenize`"
        )
    return plan.config.tokenizer


def receipt_path(out: Path, index: int) -> Path:
    return state_path(out, "receipts", f"{index:05d}.json")


def withdrawn_path(out: Path, index: int) -> Path:
    return state_path(out, "receipts", f"{index:05d}.withdrawn")


def withdraw(out: Path, index: int) -> None:
    """Stop vouching for a shard, but remember which files are ours."""
    with suppress(FileNotFoundError):
        receipt_path(out, index).replace(withdrawn_path(out, index))


def read_receipt(path: Path) -> Receipt | None:
    """None if it is not there, or is damaged."""
    with suppress(FileNotFoundError, DamagedStateError):
        return read_sealed(path, Receipt, migrate.upgraded_receipt)
    return None


def last_receipt(out: Path, index: int) -> Receipt | None:
    return read_receipt(receipt_path(out, index)) or read_receipt(withdrawn_path(out, index))


def claimed_outputs(out: Path, index: int) -> set[str]:
    """Every file that an attempt at this shard has, or may have, put in the output folder."""
    drafts = [folder / DRAFT for folder in attempt_folders(out, index)]
    receipts = map(read_receipt, (*drafts, receipt_path(out, index), withdrawn_path(out, index)))
    return {output.name for receipt in receipts if receipt for output in receipt.outputs}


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


@contextmanager
def new_attempt(out: Path, index: int) -> Iterator[Path]:
    """A folder that stays behind only if the process dies or the commit is cut short."""
    name = f"{uuid.uuid4().hex[:12]}@{os.getpid()}@{socket.gethostname()}"
    folder = state_path(out, "attempts", str(index), name)
    while not folder.is_dir():
        with suppress(FileNotFoundError):  # Another attempt may just have removed the parent.
            folder.mkdir(parents=True)
    stop = threading.Event()
    heart = threading.Thread(target=_beat, args=(folder, stop), daemon=True)
    heart.start()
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


def _beat(folder: Path, stop: threading.Event) -> None:
    while not stop.wait(HEARTBEAT_S):
        with suppress(OSError):
            os.utime(folder)


def shards_with_attempts(out: Path) -> list[int]:
    return numbered(state_path(out, "attempts"))


def attempt_folders(out: Path, index: int) -> list[Path]:
    with suppress(FileNotFoundError):
        return sorted(state_path(out, "attempts", str(index)).iterdir())
    return []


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


def discard_stopped_attempt(out: Path, index: int, pid: int | None) -> None:
    """Tidy up after a worker of ours, unless its draft may name files that are now in place."""
    ending = f"@{pid}@{socket.gethostname()}"
    folders = [folder for folder in attempt_folders(out, index) if folder.name.endswith(ending)]
    discard_attempts(folder for folder in folders if not (folder / DRAFT).exists())


class Memo:
    """Answers about one shard's files that took reading them. Losing it costs only time."""

    def __init__(self, out: Path, index: int) -> None:
        self._path = state_path(out, "memos", f"{index:05d}.json")
        self._found: dict[str, tuple[Stamp, str]] = {}

    @cached_property
    def _stored(self) -> dict[str, tuple[Stamp, str]]:
        with suppress(OSError, DamagedStateError):
            return read_sealed(self._path, dict[str, tuple[Stamp, str]])
        return {}

    def answer(self, question: str, path: str, find: Callable[[], str]) -> str:
        key, stamp = f"{question} {path}", stamp_of(path)
        known = self._found.get(key) or self._stored.get(key)
        if known is None or known[0] != stamp:
            known = self._found[key] = stamp, find()
        return known[1]

    def checksum(self, path: str, portion: Portion | None = None) -> str:
        question = f"bytes {portion.first_byte}-{portion.end_byte}" if portion else "checksum"
        return self.answer(question, path, lambda: checksum_of(path, portion))

    def save(self) -> None:
        if self._found:
            # Whoever may only read the run can still ask for its status.
            with suppress(OSError, UnicodeError), replacing(self._path) as temporary:
                temporary.write_bytes(seal(self._stored | self._found))
