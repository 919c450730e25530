"""Finds what side files say about a track: its entry in the table of rates, its file in a folder.

An entry is named after the track or its video. It may leave out leading folders or add some, and
may end in a file's suffix, so `day2.mp4` serves the video `street/day2`.
"""

import errno
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from posetok.errors import DataError, UsageError
from posetok.pose.track import TrackId
from posetok.readers.settings import SourceSettings, parse_rate

_SUFFIXES = {
    "presence": (".npy", ".json", ".csv", ".txt"),
    "confidence": (".npy", ".npz", ".json", ".csv", ".txt"),
}
_VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".MP4", ".MOV")
_FILE_SUFFIX = re.compile(
    r"\.(?:mp4|m4v|mov|avi|mkv|webm|mpe?g|np[yz]|pkl|pth?|jsonl?(?:\.gz|\.zst)?|parquet|[ct]sv"
    r"|trc|bvh|c3d|fbx|glb|gltf|skeleton)$",
    re.IGNORECASE,
)
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


class SharedEntryError(UsageError, DataError):
    """It stops a run that is starting, and fails an input whose ids show only as it is read."""


class FileNames:
    """Names, to be found again under another suffix, or with more or fewer leading folders."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_stem[_parts(name)[-1]].append(name)

    def closest(self, name: str) -> list[str]:
        """Those that share the most folders with `name`, and differ in none. One is a match."""
        parts, found = _parts(name), defaultdict(list)
        for other in self._by_stem.get(parts[-1], ()):
            theirs = _parts(other)
            shared = min(len(parts), len(theirs))
            if parts[-shared:] == theirs[-shared:]:
                found[shared, parts == theirs].append(other)
        return found[max(found)] if found else []


def _parts(name: str) -> list[str]:
    return re.split(r"[/\\]", _FILE_SUFFIX.sub("", normalize("NFC", name)))


def _spellings(track: TrackId) -> list[str]:
    """Its id and its video's: as is, then with accents composed and apart, as macOS saves them."""
    forms = ((n, normalize("NFC", n), normalize("NFD", n)) for n in (track.name, track.video))
    return list(dict.fromkeys(form for each in forms for form in each))


def side_sources(track: TrackId, settings: SourceSettings) -> dict[str, Path | str | None]:
    """What the track is read with, by declared kind: its rate ("" if unlisted) and its files."""
    sources: dict[str, Path | str | None] = {}
    if settings.fps_json is not None:
        entry = rate_entry(settings.fps_json, track)
        sources["fps"] = str(entry[1]) if entry else ""
    return sources | {folder.kind: folder.file(track) for folder in side_folders(settings)}


def check_side_names(video_ids: Iterable[str], settings: SourceSettings) -> None:
    """Refuse an entry that, by file name alone, would serve two of a run's videos."""
    namesakes = defaultdict(list)
    for video in dict.fromkeys(video_ids):
        namesakes[_parts(video)[-1]].append(video)
    served: dict[object, str] = {}
    for video in (video for videos in namesakes.values() if videos[1:] for video in videos):
        entries: list[Path | str] = []
        with suppress(DataError):  # it fails that video alone, once it is read
            if settings.fps_json and (entry := rate_entry(settings.fps_json, TrackId(video))):
                entries.append(f"{entry[0]!r} in {settings.fps_json}")
            entries += filter(None, (each.file(TrackId(video)) for each in side_folders(settings)))
        for each in entries:
            if (first := served.setdefault(each, video)) != video:
                raise SharedEntryError(
                    f"{each} could be meant for {first!r} or for {video!r}. Give each of them "
                    "its own, named after its whole id"
                )


def rate_entry(path: Path, track: TrackId) -> tuple[str, float | str] | None:
    """The key under which the table lists the track, and its rate: as text, if that is no rate."""
    table, keys = rate_table(path)
    exact = [name for name in _spellings(track) if name in table]
    found = exact[:1] or keys.closest(track.name) or keys.closest(track.video)
    if len({str(table[key]) for key in found}) > 1:
        raise DataError(
            f"{found[0]!r} and {found[1]!r} in {path} could both be its rate. "
            f"List it as {track.video!r}"
        )
    return (found[0], _parsed(table[found[0]])) if found else None


def _parsed(rate: object) -> float | str:
    try:
        return parse_rate(rate)
    except ValueError:
        return str(rate)


def rate_table(path: Path) -> tuple[dict[str, object], FileNames]:
    """The table as written. A bad rate fails its own video only, so entries are parsed on use."""
    try:
        status = path.stat()
        return _load_rates(path, status.st_mtime_ns, status.st_size)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f'--fps-json {path} must be UTF-8 JSON such as {{"video id": 29.97}}: {error}'
        ) from error


@lru_cache(maxsize=8)
def _load_rates(path: Path, *version: int) -> tuple[dict[str, object], FileNames]:
    # The standard parser, since it alone shows a key that is listed twice.
    table = json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
    if not isinstance(table, dict) or float not in map(type, map(_parsed, table.values())):
        raise ValueError("it holds no such entry")
    return table, FileNames(table)


def _without_conflicts(pairs: list[tuple[str, object]]) -> dict[str, object]:
    table: dict[str, object] = {}
    for video_id, rate in pairs:
        if table.setdefault(video_id, rate) is not rate and table[video_id] != rate:
            raise ValueError(f"{video_id!r} is listed as both {table[video_id]} and {rate}")
    return table


class SideFolder(NamedTuple):
    kind: str
    path: Path

    def file(self, track: TrackId) -> Path | None:
        """That of the first name that has one. A dangling link is one, and fails on use."""
        names, folders = _spellings(track), track.video.count("/")
        tails = [name.split("/", cut)[-1] for cut in range(folders + 1) for name in names]
        for name in tails + [tail + suffix for tail in tails for suffix in _VIDEO_SUFFIXES]:
            paths = (self.path / f"{name}{suffix}" for suffix in _SUFFIXES[self.kind])
            if (found := list(filter(self._holds, paths)))[1:]:
                raise DataError(f"both {found[0]} and {found[1]} hold its {self.kind}. Remove one")
            if found:
                return found[0]
        if not self.path.is_dir():
            raise DataError(f"the {self.kind} folder {self.path} is not there. Restore it")
        return None

    def lacks(self, track: TrackId) -> str:
        first, *others = _SUFFIXES[self.kind]
        return f"no {self.kind} file {self.path}/{track.video}{first} (or {', '.join(others)})"

    def _holds(self, path: Path) -> bool:
        try:
            os.lstat(path)
        except ValueError:  # an id that no file can be named after
            return False
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                return False
            raise DataError(
                f"the {self.kind} folder {self.path} cannot be read ({error.strerror}). Restore it"
            ) from error
        return not os.path.isdir(path)


def side_folders(settings: SourceSettings) -> list[SideFolder]:
    paths = {"presence": settings.presence_dir, "confidence": settings.confidence_dir}
    return [SideFolder(kind, path) for kind, path in paths.items() if path is not None]
