"""Finds a track's file in a folder of side files."""

import errno
import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from posetok.errors import DataError
from posetok.pose.track import TrackId
from posetok.readers.settings import SourceSettings

SLACK_FRAMES = 2  # decoders disagree about a video's last frames
_SUFFIXES = {
    "presence": (".npy", ".json", ".csv", ".txt"),
    "confidence": (".npy", ".npz", ".json", ".csv", ".txt"),
}
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


class SideFolder(NamedTuple):
    kind: str
    path: Path

    def files(self, names: Sequence[str]) -> list[Path]:
        """The files of the first name that has any. A dangling link is one, and fails on use."""
        for name in names:
            paths = [self.path / f"{name}{suffix}" for suffix in _SUFFIXES[self.kind]]
            if found := list(filter(self._holds, paths)):
                return found
        if not self.path.is_dir():
            raise DataError(f"the {self.kind} folder {self.path} is not there. Restore it")
        return []

    def file(self, track: TrackId) -> Path | None:
        paths = self.files(names_of(track))
        if len(paths) > 1:
            raise DataError(f"both {paths[0]} and {paths[1]} hold its {self.kind}. Remove one")
        return paths[0] if paths else None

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


def names_of(track: TrackId) -> list[str]:
    """What a side file may call the track: a person's own entry comes before its video's."""
    return spellings([track.name, track.video])


def spellings(names: Iterable[str]) -> list[str]:
    """Each name as it is, then with its accents composed and apart, as macOS saves them."""
    forms = ((name, normalize("NFC", name), normalize("NFD", name)) for name in names)
    return list(dict.fromkeys(chain(*forms)))
