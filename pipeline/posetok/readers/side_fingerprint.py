"""What the side files say about one track, in a form that a receipt keeps and compares later."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from posetok.errors import DataError, UsageError
from posetok.pose.track import TrackId
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.side_files import (
    SideFolder,
    names_of,
    rate_table,
    side_folders,
    spellings,
    unlisted,
)

Checksum = Callable[[str], str]  # of the file at a path


class SideFile(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str  # within its folder, so that the folder can move
    size: int
    mtime_ns: int
    ctime_ns: int  # which `cp -p` and rsync cannot carry over
    checksum: str


class Sides(msgspec.Struct, frozen=True, omit_defaults=True):
    video: str
    suffix: str = ""
    rate: str | None = None  # "" if the fps table does not list the track; None without a table
    files: dict[str, SideFile | None] = {}  # by the kind of each declared folder
    assumed_present: bool = False


# Text is the first release's form. It is still written, as "", when no side file is declared.
SideFingerprint = Sides | str


class SideChange(NamedTuple):
    # "missing": a file that the track was read with has vanished from a folder that is there.
    # "unreachable": the table, the folder or the file cannot be read, so nothing is known.
    kind: Literal["changed", "missing", "unreachable"]
    path: str
    detail: str


def side_fingerprint(
    track: TrackId, settings: SourceSettings, checksum: Checksum
) -> SideFingerprint:
    """Take it before the track is read, so that an edit during the read shows later."""
    folders = side_folders(settings)
    if settings.fps_json is None and not folders:
        return ""
    files = {folder.kind: _side_file(folder, track, checksum) for folder in folders}
    rate = None if settings.fps_json is None else _rate(settings.fps_json, names_of(track), "")
    lacks_presence = "presence" in files and files["presence"] is None
    return Sides(*track, rate, files, lacks_presence and not settings.require_presence)


def side_change(
    stored: SideFingerprint,
    name: str,
    settings: SourceSettings,
    checksum: Checksum,
    warnings: Sequence[str] = (),
) -> SideChange | None:
    """How the side files of the track called `name` differ from `stored`, if they do.

    Only a file whose times have moved is read. What cannot be seen is reported before what has
    changed, as the track must not be redone without it. `warnings` are those of the stored read.
    """
    if isinstance(stored, str):
        changes = _released_changes(stored, name, settings, warnings)
    else:
        changes = _changes(stored, settings, checksum)
    order = ("unreachable", "missing", "changed")
    return min(changes, key=lambda change: order.index(change.kind), default=None)


def _side_file(folder: SideFolder, track: TrackId, checksum: Checksum) -> SideFile | None:
    if (path := folder.file(track)) is None:
        return None
    try:
        stat = os.stat(path)
        if not path.is_file():
            raise DataError(f"the {folder.kind} file {path} is not a regular file. Remove it")
        name = str(path.relative_to(folder.path)) if path.is_relative_to(folder.path) else str(path)
        return SideFile(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, checksum(str(path)))
    except OSError as error:
        raise DataError(
            f"the {folder.kind} file {path} cannot be read ({error.strerror}). Restore it"
        ) from error


def _rate(path: Path, names: Sequence[str], absent: str) -> str:
    table = rate_table(path)
    if (listed := next((name for name in names if name in table), None)) is None:
        return absent
    with suppress(ValueError):
        return str(parse_rate(table[listed]))
    return str(table[listed])


def _changes(stored: Sides, settings: SourceSettings, checksum: Checksum) -> Iterator[SideChange]:
    names, table = names_of(TrackId(stored.video, stored.suffix)), settings.fps_json
    try:
        if stored.rate != (None if table is None else _rate(table, names, "")):
            yield SideChange("changed", str(table or ""), "its entry in the fps table changed")
    except UsageError as error:
        yield SideChange("unreachable", str(table), str(error))
    folders = side_folders(settings)
    if stored.files.keys() != {folder.kind for folder in folders}:
        yield SideChange("changed", "", "a folder of side files was added or left out")
    if stored.assumed_present and settings.require_presence:
        yield SideChange("changed", "", "a presence file is now required")
    for folder in folders:
        try:
            yield from _file_changes(stored.files.get(folder.kind), folder, names, checksum)
        except DataError as error:
            yield SideChange("unreachable", str(folder.path), str(error))
        except OSError as error:
            detail = f"its {folder.kind} file cannot be read ({error.strerror})"
            yield SideChange("unreachable", str(error.filename or folder.path), detail)


def _file_changes(
    stored: SideFile | None, folder: SideFolder, names: list[str], checksum: Checksum
) -> Iterator[SideChange]:
    paths = folder.files(names)
    if stored is None:
        if paths:
            yield SideChange("changed", str(paths[0]), f"it now has a {folder.kind} file")
        return
    before = folder.path / stored.name
    # Its video's file does not stand in for a person's own that has vanished.
    own = [folder.path / name for name in spellings(names[:1])]
    if not paths or (before.with_suffix("") in own and paths[0].with_suffix("") not in own):
        yield SideChange("missing", str(before), f"its {folder.kind} file is gone")
        return
    stat = os.stat(paths[0])
    untouched = (stat.st_mtime_ns, stat.st_ctime_ns) == (stored.mtime_ns, stored.ctime_ns)
    same_file = paths == [before] and stat.st_size == stored.size
    if not (same_file and (untouched or checksum(str(before)) == stored.checksum)):
        yield SideChange("changed", str(paths[0]), f"its {folder.kind} file changed")


def _released_changes(
    stored: str, name: str, settings: SourceSettings, warnings: Sequence[str]
) -> Iterator[SideChange]:
    """The first release kept only a track's name, and cut it at each "_" to guess its video."""
    names = spellings(name.rsplit("_", cuts)[0] for cuts in range(name.count("_") + 1))
    parts = []
    if (table := settings.fps_json) is not None:
        try:
            parts.append(_rate(table, names, "None"))
            # The guess may have been another video's entry, which only the warning reveals.
            if name in rate_table(table) and any(unlisted(name) in each for each in warnings):
                yield SideChange("changed", str(table), "the fps table now lists it")
        except UsageError as error:
            yield SideChange("unreachable", str(table), str(error))
    for folder in side_folders(settings):
        try:
            stats = [(path.suffix, path.stat()) for path in folder.files(names)]
        except (DataError, OSError) as error:
            yield SideChange("unreachable", str(folder.path), str(error))
            continue
        if not stats and folder.kind == "presence" and "[('." in stored:
            yield SideChange("missing", str(folder.path / name), "its presence file is gone")
        parts.append(str([(suffix, stat.st_size, stat.st_mtime_ns) for suffix, stat in stats]))
        if not stats and not settings.require_presence:
            parts.append("present")
        if folder.kind != "presence":
            yield SideChange("changed", str(folder.path), f"it now has a {folder.kind} folder")
    if "|".join(parts) != stored:
        yield SideChange("changed", "", "its frame rate or presence file changed")
