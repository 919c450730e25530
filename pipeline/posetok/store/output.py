"""Files that appear whole or not at all, also to another host, and never over a user's work.

A file that a command writes is marked with the command, its name and its checksum, so the same
command may replace it for as long as nobody changes it. The mark is an extended attribute. Where
the file system has none, it is a line in one hidden file of the folder.
"""

import errno
import json
import os
import shutil
import socket
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash

from posetok.errors import PosetokError, UsageError

SIDECAR_VERSION = 1
MARKS_FILE = ".posetok-written"

_ATTRIBUTE = "user.posetok"
_SCRATCH = ".posetok-partial"
_ABANDONED_SECONDS = 7 * 24 * 3600
# Tell exports apart where a sidecar has no origin: what was exported, and how.
_TOKEN_KEYS = {"grammar", "joints", "window_frames"}
_TELLING_KEYS = _TOKEN_KEYS | {"captions", "template", "val_fraction", "seed"}

Figures = dict[str, Any]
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


class ValidationFailed(PosetokError):
    """An export does not do what it should."""


class Output:
    """Files below `folder` that appear together when the `with` block succeeds, or not at all.

    `job` tells this attempt and its reruns from others that write to the folder at the same time.
    `sources` are files that the command reads, which count as the user's whoever wrote them.
    """

    def __init__(
        self,
        folder: Path,
        command: str,
        overwrite: bool = False,
        job: str = "",
        sources: Collection[Path] = (),
    ) -> None:
        self.folder, self._command, self._overwrite = folder, command, overwrite
        self._sources, self._job = sources, _short(f"{command} {job}")
        host = _short(socket.gethostname())
        self.scratch = folder / f"{_SCRATCH}.{self._job}.{host}.{os.getpid()}.{uuid.uuid4().hex}"
        self._arriving: dict[Path, Path] = {}
        # These go, in order, before any new file comes, so that old and new never lie side by side.
        self.leaving: dict[Path, None] = {}
        self._unmarked: dict[Path, list[bytes]] = {}
        self._listed: dict[Path, set[bytes]] = {}

    def __enter__(self) -> "Output":
        self._made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in self.folder.glob(f"{_SCRATCH}.*"):
            with suppress(OSError, ValueError):  # Another attempt may be sweeping too.
                if self._is_abandoned(path):
                    (path / "alive").unlink(missing_ok=True)
                    shutil.rmtree(path)
        self.scratch.mkdir()
        (self.scratch / "alive").touch()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._commit()
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
            for path in self._made:
                with suppress(OSError):
                    path.rmdir()

    @contextmanager
    def file(self, path: Path) -> Iterator[Path]:
        """Give a temporary path, with the same suffix, to write what is to become `path`."""
        temporary = self.scratch / f"{len(self._arriving)}{path.suffix}"
        yield temporary
        self.add(temporary, path)

    def add(self, temporary: Path, path: Path) -> str:
        """Have a finished file in `scratch` become `path`, and give its checksum."""
        checksum = file_checksum(temporary)
        if os.path.lexists(path) and path not in self.leaving:
            self._require_replaceable(path, checksum)
        mark = self._mark(path, checksum)
        try:
            os.setxattr(temporary, _ATTRIBUTE, mark)
        except (OSError, AttributeError):  # Python has no extended attributes on macOS.
            self._unmarked.setdefault(path.parent, []).append(mark)
        sync(temporary)
        self._arriving[path] = temporary
        return checksum

    def _require_replaceable(self, path: Path, checksum: str) -> None:
        """It may go if it is the same, or if this command wrote it and it is still as written."""
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is in the way, and is not a file. Give another name")
        if self._overwrite or (found := path.is_file() and file_checksum(path)) == checksum:
            return
        is_source = self._sources and path.resolve() in self._sources
        if found and not is_source and self._mark(path, found) in self._marks_of(path):
            return
        cause = "this command did not write it, or it has changed since"
        if is_source:
            cause = "it is a source of what was to be written"
        raise UsageError(
            f"{path} exists, and {cause}. Nothing was replaced. "
            "Write somewhere else, or give --overwrite (overwrite=True in Python)"
        )

    def _mark(self, path: Path, checksum: str) -> bytes:
        return _short(f"{self._command} {path.name} {checksum}").encode()

    def _marks_of(self, path: Path) -> Collection[bytes]:
        with suppress(OSError, AttributeError):
            return [os.getxattr(path, _ATTRIBUTE)]
        return self._marks_in(path.parent)

    def _marks_in(self, folder: Path) -> set[bytes]:
        if folder not in self._listed:
            path = folder / MARKS_FILE
            self._listed[folder] = set(path.read_bytes().split() if path.exists() else ())
        return self._listed[folder]

    def _is_abandoned(self, scratch: Path) -> bool:
        job, host, pid, _ = scratch.name.split(".")[2:]
        if time.time() - scratch.stat().st_mtime > _ABANDONED_SECONDS:
            return True
        if host != _short(socket.gethostname()):
            return job == self._job
        try:
            os.kill(int(pid), 0)  # Signal 0 only asks whether the process exists.
        except ProcessLookupError:
            return True
        return False

    def _commit(self) -> None:
        if not (self.scratch / "alive").exists():
            raise PosetokError(f"the same command was started again, and writes {self.folder} now")
        for folder in {path.parent for path in self._arriving}:
            folder.mkdir(parents=True, exist_ok=True)
        for folder, marks in self._unmarked.items():
            if new := sorted(set(marks) - self._marks_in(folder)):
                with (folder / MARKS_FILE).open("ab") as file:
                    file.write(b"\n".join([b"", *new]))
        away = [(path, self.scratch / f"old-{n}") for n, path in enumerate(self.leaving)]
        done = []
        try:
            for source, target in (*away, *((new, path) for path, new in self._arriving.items())):
                is_undoable = not os.path.lexists(target)
                source.replace(target)
                done += [(source, target)] * is_undoable
        except BaseException:
            for source, target in reversed(done):
                target.replace(source)
            raise
        sync(self.folder)


@contextmanager
def writing(
    path: Path, command: str, overwrite: bool = False, sources: Iterable[Path] = ()
) -> Iterator[Path]:
    """Give a temporary path, with the same suffix, that becomes `path` if the block succeeds."""
    kept = {source.resolve() for source in sources} if os.path.lexists(path) else ()
    output = Output(path.parent, command, overwrite, path.name, kept)
    with output, output.file(path) as temporary:
        yield temporary


class Published(NamedTuple):
    sidecar: Path
    figures: Figures


def publish_export(
    sidecar: Path,
    description: dict[str, Any],
    write: Callable[[Path], Figures],
    origin: str,
    overwrite: bool = False,
) -> Published:
    """Have `write` fill an empty folder and check it; then move its files beside `sidecar`.

    The sidecar comes last and lists the files with their checksums, so that the next export can
    remove those that it no longer has. `origin` stands for what was exported, and how: an export
    of another origin is replaced only with `overwrite`.
    """
    folder = sidecar.parent
    earlier = _listed_files(sidecar, {**description, "origin": origin}, overwrite)
    with Output(folder, f"{sidecar.name} {origin}", overwrite) as output:
        (new := output.scratch / "new").mkdir()
        try:
            figures = write(new)
        except ValidationFailed as error:
            raise ValidationFailed(f"{error}\nNothing was written to {folder}") from None
        listed = {folder / name: checksum for name, checksum in earlier.items()}
        unchanged = [p for p in listed if p.is_file() and file_checksum(p) == listed[p]]
        output.leaving = dict.fromkeys(filter(Path.is_file, [*unchanged, sidecar]))
        names = sorted(p.relative_to(new).as_posix() for p in new.rglob("*") if p.is_file())
        files = {name: output.add(new / name, folder / name) for name in names}
        contents = {"posetok_export": SIDECAR_VERSION, **description, "origin": origin}
        with output.file(sidecar) as temporary:
            text = json.dumps(contents | {"validation": figures, "files": files}, indent=2)
            temporary.write_text(text + "\n", encoding="utf-8")
    return Published(sidecar, figures)


def _listed_files(sidecar: Path, ours: dict[str, Any], overwrite: bool) -> dict[str, str]:
    if not os.path.lexists(sidecar):
        return {}
    files, fault = {}, "no export wrote it"
    with suppress(ValueError, OSError):
        match json.loads(sidecar.read_bytes()):
            case {"posetok_export": _, "files": dict(listed), **rest} if not any(
                Path(name).is_absolute() or ".." in Path(name).parts for name in listed
            ):
                files, ours = listed, json.loads(json.dumps(ours))
                keys = ["origin"] if "origin" in rest else _TELLING_KEYS & rest.keys() & ours.keys()
                is_same = all(rest[key] == ours[key] for key in keys)
                fault = "" if is_same else "it is of an export of other tokens or with other flags"
    if fault and not overwrite:
        raise UsageError(f"{sidecar} exists, and {fault}. Export elsewhere, or give --overwrite")
    return files


def _short(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
