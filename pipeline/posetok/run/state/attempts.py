"""An attempt's private folder of temporary files, and whether its process still lives."""

import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from posetok.errors import PosetokError
from posetok.run.state.files import numbered, state_path

DRAFT = "receipt.json"
HEARTBEAT_S = 10
ABANDONED_AFTER_S = 90
_DISCARDED = "discarded"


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
        gone = folder.with_name(f"{_DISCARDED}.{uuid.uuid4().hex[:12]}")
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
