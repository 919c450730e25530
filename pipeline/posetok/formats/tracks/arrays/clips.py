"""From a file's named arrays to clips."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from posetok.formats.tracks.arrays.positions import position_clips
from posetok.formats.tracks.arrays.stored import Stored
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings

OpenArrays = Callable[[Path], AbstractContextManager[Mapping[str, Stored]]]


def describe_arrays(arrays: Mapping[str, Stored]) -> list[str]:
    return [f"{key or 'array'}: {array}" for key, array in arrays.items()]


def archive_clips(open_arrays: OpenArrays, path: Path, settings: SourceSettings) -> Iterator[Clip]:
    """For a container that must stay open while its arrays are read."""
    with open_arrays(path) as arrays:
        yield from array_clips(arrays, settings)


def archive_contents(open_arrays: OpenArrays, path: Path) -> list[str]:
    with open_arrays(path) as arrays:
        return describe_arrays(arrays)


def array_clips(arrays: Mapping[str, Stored], settings: SourceSettings) -> Iterator[Clip]:
    return position_clips(arrays, settings)
