"""The kinds of file that hold tracks. A new kind is a module and a line in READERS."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from posetok.body.body import Body
from posetok.errors import DataError
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings

Declaration = Literal["units", "up", "fps"]
_ALL: tuple[Declaration, ...] = ("units", "up", "fps")


@dataclass(frozen=True)
class Reader:
    # Imported on first use; a leading dot means this package. It has `read_clips` and `contents`.
    module: str
    suffixes: tuple[str, ...]
    states: tuple[Declaration, ...] = ()  # what such a file can say itself
    version: int = 1  # raised by the fix of a misread, so that runs compare such inputs again
    # The tools whose presets apply to its files. With none, its files may hold anything at all.
    presets: tuple[str, ...] = ()
    takes_body: bool = False  # its files mean nothing without one, so `read_clips` is given it

    def clips(
        self,
        path: Path,
        settings: SourceSettings,
        rows: range | None = None,
        body: Body | None = None,
    ) -> Iterator[Clip]:
        """`rows` is a part of the file, for a reader that can split one."""
        more = [body] if self.takes_body else [] if rows is None else [rows]
        return self.load().read_clips(path, settings, *more)

    def contents(self, path: Path) -> list[str]:
        """Lines that say what the file holds."""
        return self.load().contents(path)

    def load(self) -> Any:
        return importlib.import_module(self.module, __package__)


READERS = {
    "npy": Reader(".readers.npy", (".npy",), version=2),
    "npz": Reader(".readers.npz", (".npz",), version=2),
    "torch": Reader(".readers.torch_zip", (".pt", ".pth"), version=2),
    "pickle": Reader(".readers.pickle", (".pkl",)),
    #
    "jsonl": Reader(".readers.jsonl", (".jsonl", ".jsonl.gz", ".jsonl.zst"), ("fps",), version=2),
    "parquet": Reader(".readers.parquet", (".parquet",), ("fps",), version=2),
    "json": Reader(".readers.json_document", (".json",), ("fps",), version=2),
    "csv": Reader(".readers.csv", (".csv", ".tsv"), ("units", "fps"), version=2),
    "trc": Reader(".readers.trc", (".trc",), ("units", "fps"), 2, ("trc", "pose2sim", "opencap")),
    "gltf": Reader(".scenes.gltf", (".glb", ".gltf"), _ALL, presets=("gltf",)),
    "fbx": Reader(".scenes.fbx", (".fbx",), _ALL, presets=("fbx",)),
    "qpos": Reader(".scenes.qpos", (".csv", ".npy"), presets=("qpos",), takes_body=True),
    #
    "ntu": Reader(".readers.ntu", (".skeleton",), _ALL, presets=("ntu",)),
    "bvh": Reader(".readers.bvh", (".bvh",), _ALL, presets=("bvh",)),
    "c3d": Reader(".readers.c3d", (".c3d",), ("units", "fps"), presets=("c3d",)),
}


def track_suffix(file_name: str) -> str:
    """The end of the name that a reader knows, in lower case, or "" if none does."""
    lower = file_name.lower()
    return next((s for s in _suffixes() if lower.endswith(s) and lower != s), "")


def kind_of(file_name: str, preset: str | None = None) -> str:
    """The name of the file's reader. Of several for one suffix, the preset picks; else the first."""
    if not (suffix := track_suffix(file_name)):
        known = ", ".join(dict.fromkeys(_suffixes()))
        raise DataError(f"not a track file: expected a name ending in {known}")
    kinds = [kind for kind, reader in READERS.items() if suffix in reader.suffixes]
    return next((kind for kind in kinds if preset in READERS[kind].presets), kinds[0])


def reader_for(file_name: str, preset: str | None = None) -> Reader:
    return READERS[kind_of(file_name, preset)]


def settings_for(file_name: str, settings: SourceSettings) -> SourceSettings:
    """A preset speaks of its own tool's files, and not of a BVH file that lies among them."""
    reader = reader_for(file_name, settings.preset)
    is_foreign = reader.states == _ALL and settings.preset not in (None, *reader.presets)
    return settings.for_tool(None) if is_foreign else settings


def _suffixes() -> Iterator[str]:
    return (suffix for reader in READERS.values() for suffix in reader.suffixes)
