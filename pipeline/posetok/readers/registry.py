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
# What may be motion must fail aloud, where a file of any other kind is passed over.
_UNSUPPORTED = (
    *(".amc", ".htr", ".mvnx", ".vmd", ".cdf", ".h5", ".hdf5", ".mat"),
    *(f".{kind}.gz" for kind in ("bvh", "c3d", "trc", "csv", "tsv", "npy", "pkl")),
)


@dataclass(frozen=True)
class Reader:
    # Imported on first use; a leading dot means this package. It has `read_clips`, `contents` if
    # a file holds more than its clips show, and `video_rows` if it can find videos without reading.
    module: str
    suffixes: tuple[str, ...]
    states: tuple[Declaration, ...] = ()  # what such a file can say itself
    version: int = 1  # raised by the fix of a misread, so that runs compare such inputs again
    # The tools whose presets apply to its files. With none, its files may hold anything at all.
    presets: tuple[str, ...] = ()
    takes_body: bool = False  # `read_clips` is also given the body, or None
    may_state: bool = False  # more than `states`, which only a look into the file shows

    def clips(self, path: Path, source: SourceSettings, *more: object) -> Iterator[Clip]:
        return self.load().read_clips(path, source, *more)

    def contents(self, path: Path) -> list[str]:
        return self.load().contents(path) if hasattr(self.load(), "contents") else []

    def load(self) -> Any:
        if not self.module:
            raise DataError(
                "posetok cannot read this format. Unpack it if it is compressed, convert it to "
                "BVH, C3D or .npz, or leave it out with input.exclude"
            )
        return importlib.import_module(self.module, __package__)


READERS = {
    "npy": Reader(".arrays", (".npy",), version=2, may_state=True),
    "npz": Reader(".arrays", (".npz",), version=3, may_state=True),
    "torch": Reader(".arrays", (".pt", ".pth"), version=3, may_state=True),
    "pickle": Reader(".arrays", (".pkl",), version=2, may_state=True),
    "jsonl": Reader(".tables.records", (".jsonl", ".jsonl.gz", ".jsonl.zst"), ("fps",), version=3),
    "parquet": Reader(".tables.records", (".parquet",), ("fps",), version=3),
    "json": Reader(".tables.records", (".json",), ("fps",), version=3),
    "csv": Reader(".tables.csv", (".csv", ".tsv"), ("units", "fps"), version=3),
    "trc": Reader(".tables.trc", (".trc",), ("units", "fps"), 3, ("trc", "pose2sim", "opencap")),
    "gltf": Reader(".scenes", (".glb", ".gltf"), _ALL, presets=("gltf",), takes_body=True),
    "fbx": Reader(".scenes", (".fbx",), _ALL, presets=("fbx",), takes_body=True),
    "qpos": Reader(".qpos", (".csv", ".npy"), presets=("qpos",), takes_body=True),
    "ntu": Reader(".ntu", (".skeleton",), _ALL, presets=("ntu",)),
    "bvh": Reader(".bvh", (".bvh",), _ALL, 2, ("bvh",), takes_body=True),
    "c3d": Reader(".c3d", (".c3d",), ("units", "fps"), 2, ("c3d",)),
    "unsupported": Reader("", _UNSUPPORTED, _ALL, presets=("",)),
}


def track_suffix(file_name: str) -> str:
    """The end of the name that a reader knows, in lower case, or "" if none does."""
    lower = file_name.lower()
    suffixes = (suffix for reader in READERS.values() for suffix in reader.suffixes)
    return next((s for s in suffixes if lower.endswith(s) and lower != s), "")


def kind_of(file_name: str, preset: str | None = None) -> str:
    """The name of the file's reader: the first for its suffix, unless the preset picks another."""
    if not (suffix := track_suffix(file_name)):
        known = dict.fromkeys(s for r in READERS.values() if r.module for s in r.suffixes)
        raise DataError(f"not a track file: expected a name ending in {', '.join(known)}")
    kinds = [kind for kind, reader in READERS.items() if suffix in reader.suffixes]
    return next((kind for kind in kinds if preset in READERS[kind].presets), kinds[0])


def reader_for(file_name: str, preset: str | None = None) -> Reader:
    return READERS[kind_of(file_name, preset)]


def settings_for(file_name: str, settings: SourceSettings) -> SourceSettings:
    """A preset speaks of its own tool's files, and not of a BVH file that lies among them."""
    reader = reader_for(file_name, settings.preset)
    is_foreign = reader.states == _ALL and settings.preset not in (None, *reader.presets)
    return settings.for_tool(None) if is_foreign else settings


def open_clips(
    path: Path, settings: SourceSettings, body: Body | None = None, rows: range | None = None
) -> Iterator[Clip]:
    """`rows` is a part of the file, for a reader that can split one."""
    reader = reader_for(path.name, settings.preset)
    more = [body] if reader.takes_body else [] if rows is None else [rows]
    return reader.clips(path, settings_for(path.name, settings), *more)
