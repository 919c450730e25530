"""The kinds of file that hold tracks. A new kind is a module in readers/ and a line in READERS."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from posetok.errors import DataError
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings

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
    remark: str = ""  # said once, when a run with such files starts

    def clips(
        self, path: Path, settings: SourceSettings, rows: range | None = None
    ) -> Iterator[Clip]:
        """`rows` is a part of the file, for a reader that can split one."""
        read_clips = importlib.import_module(self.module, _FOLDER).read_clips
        return read_clips(path, settings) if rows is None else read_clips(path, settings, rows)

    def contents(self, path: Path) -> list[str]:
        """Lines that say what the file holds."""
        return importlib.import_module(self.module, _FOLDER).contents(path)


_FOLDER = "posetok.readers.readers"

READERS = {
    "npy": Reader(".npy", (".npy",), version=2),
    "npz": Reader(".npz", (".npz",), version=2),
    "torch": Reader(".torch_zip", (".pt", ".pth"), version=2),
    "jsonl": Reader(".jsonl", (".jsonl", ".jsonl.gz", ".jsonl.zst"), ("fps",), version=2),
    "parquet": Reader(".parquet", (".parquet",), ("fps",), version=2),
    "json": Reader(".json_document", (".json",), ("fps",), version=2),
    "csv": Reader(".csv", (".csv", ".tsv"), ("units", "fps"), version=2),
    "trc": Reader(".trc", (".trc",), ("units", "fps"), version=2),
    "pickle": Reader(".pickle", (".pkl",), presets=("aist", "wham")),
    "ntu": Reader(".ntu", (".skeleton",), ("units", "up", "fps"), presets=("ntu",)),
    "bvh": Reader(
        ".bvh",
        (".bvh",),
        ("units", "up", "fps"),
        presets=("bvh",),
        remark="BVH states no unit. Without --units, each file's scale is taken from its skeleton",
    ),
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
