"""The one way an export reaches its folder: staged, validated, and only then put in place."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posetok.errors import PosetokError, UsageError
from posetok.run.state import state_path
from posetok.store.atomic import file_checksum, sync

SIDECAR_VERSION = 1

Figures = dict[str, Any]


class ValidationFailed(PosetokError):
    """An export does not do what it should."""


@dataclass(frozen=True)
class Published:
    sidecar: Path
    figures: Figures


def publish(
    sidecar: Path,
    description: dict[str, Any],
    write: Callable[[Path], None],
    validate: Callable[[Path], Figures],
) -> Published:
    """Have `write` fill an empty folder and `validate` read it; then move it beside `sidecar`.

    The sidecar lists the files with their checksums. That is how the next export knows which
    files are its to replace or remove.
    """
    folder = sidecar.parent
    earlier = _listed_files(sidecar)
    with _scratch_in(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        write(new)
        try:
            figures = validate(new)
        except ValidationFailed as error:
            raise ValidationFailed(f"{error}\nNothing was written to {folder}") from None
        paths = sorted(path for path in new.rglob("*") if path.is_file())
        files = {path.relative_to(new).as_posix(): file_checksum(str(path)) for path in paths}
        outgoing = _ours_to_replace(folder, earlier, files)
        if os.path.lexists(sidecar):
            outgoing.append(sidecar.name)

        claim, final = scratch / "claim.json", scratch / "final.json"
        for path, contents in (
            (claim, {"unfinished": True}),
            (final, {**description, "validation": figures}),
        ):
            text = json.dumps(
                {"posetok_export": SIDECAR_VERSION, **contents, "files": files}, indent=2
            )
            path.write_text(text + "\n", encoding="utf-8")
        for path in (*paths, claim, final):
            sync(path)
        # If the process dies here, old and new files are never mixed, and a rerun knows its own.
        _move_all(
            *((folder / name, old / name) for name in outgoing),
            (claim, sidecar),
            *((new / name, folder / name) for name in files),
            (sidecar, claim),
            (final, sidecar),
        )
        sync(folder)
    return Published(sidecar, figures)


def require_outside_runs(folder: Path, out: Path) -> None:
    """Inside a run, an export's JSONL would be read as more of its records."""
    if state_path(folder).exists() or folder.resolve().is_relative_to(out.resolve()):
        raise UsageError(f"{folder} is in the folder of a run. Give another --output-dir")


def _listed_files(sidecar: Path) -> dict[str, str]:
    if not os.path.lexists(sidecar):
        return {}
    with suppress(ValueError, IsADirectoryError):
        match json.loads(sidecar.read_bytes()):
            case {"posetok_export": _, "files": dict(files)}:
                outside = (Path(name).is_absolute() or ".." in Path(name).parts for name in files)
                if not any(outside):
                    return files
    raise UsageError(f"{sidecar} exists and no export wrote it. Move it, or export elsewhere")


def _ours_to_replace(folder: Path, earlier: dict[str, str], files: dict[str, str]) -> list[str]:
    ours, foreign = [], []
    for name in earlier | files:
        path = folder / name
        if name in earlier and path.is_file() and file_checksum(str(path)) == earlier[name]:
            ours.append(name)
        elif name in files and os.path.lexists(path):
            foreign.append(name)
    if foreign:
        names = ", ".join(foreign[:5]) + (f" and {len(foreign) - 5} more" if foreign[5:] else "")
        raise UsageError(
            f"{folder} holds {names}, which this export did not write or which changed since. "
            "Nothing was replaced. Move them, or export elsewhere"
        )
    return ours


def _move_all(*moves: tuple[Path, Path]) -> None:
    """Make every move, or none."""
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A temporary folder on the target's file system. Folders made for it go if they stay empty."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".posetok-export-", dir=folder) as scratch:
            yield Path(scratch)
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()
