"""The kinds of file that hold tracks. A new kind is a module in readers/ and a line in READERS."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from posetok.errors import DataError
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings

Declaration = Literal["units", "up", "fps"]


@dataclass(frozen=True)
class Reader:
    # Imported on first use; a leading dot means readers/. It has `read_clips` and `contents`.
    module: str
    suffixes: tuple[str, ...]
    states: tuple[Declaration, ...] = ()  # what such a file can say itself
    # Raise it when some file gives another track than before, and put it in those clips' `since`.
    version: int = 1
    # Under these presets a folder's tracks are its files alone; else they yield to other kinds.
    presets: tuple[str, ...] = ()

    def clips(self, path: Path, settings: SourceSettings) -> Iterator[Clip]:
        return importlib.import_module(self.module, _FOLDER).read_clips(path, settings)

    def contents(self, path: Path) -> list[str]:
        """Lines that say what the file holds."""
        return importlib.import_module(self.module, _FOLDER).contents(path)


_FOLDER = "posetok.formats.tracks.readers"

READERS = {
    "npy": Reader(".npy", (".npy",)),
    "npz": Reader(".npz", (".npz",)),
    "torch": Reader(".torch_zip", (".pt", ".pth")),
    "jsonl": Reader(".jsonl", (".jsonl", ".jsonl.gz", ".jsonl.zst"), ("fps",)),
    "parquet": Reader(".parquet", (".parquet",), ("fps",)),
    "json": Reader(".json_document", (".json",), ("fps",)),
    "csv": Reader(".csv", (".csv", ".tsv"), ("fps",)),
    "trc": Reader(".trc", (".trc",), ("units", "fps")),
    "pickle": Reader(".pickle", (".pkl",), presets=("aist", "wham")),
    "ntu": Reader(".ntu", (".skeleton",), ("units", "up", "fps"), presets=("ntu",)),
    "bvh": Reader(".bvh", (".bvh",), ("units", "up", "fps"), presets=("bvh",)),
    "c3d": Reader(".c3d", (".c3d",), ("units", "fps"), presets=("c3d",)),
}


def track_suffix(file_name: str) -> str:
    """The end of the name that a reader knows, in lower case, or "" if none does."""
    lower = file_name.lower()
    return next((s for s in _suffixes() if lower.endswith(s) and lower != s), "")


def reader_for(file_name: str) -> Reader:
    if not (suffix := track_suffix(file_name)):
        raise DataError(f"not a track file: expected a name ending in {', '.join(_suffixes())}")
    return next(reader for reader in READERS.values() if suffix in reader.suffixes)


def _suffixes() -> Iterator[str]:
    return (suffix for reader in READERS.values() for suffix in reader.suffixes)
