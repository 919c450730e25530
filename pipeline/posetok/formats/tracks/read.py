"""The way in: any supported file to validated tracks."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from posetok.errors import DataError, UsageError
from posetok.formats.tracks.assemble import NO_UNITS, NO_UP, assemble
from posetok.formats.tracks.settings import SourceSettings, parse_rate
from posetok.formats.tracks.side_files.presence import presence_files
from posetok.formats.tracks.side_files.rates import check_rate_table, rate_table
from posetok.formats.tracks.suggest import suggest
from posetok.formats.tracks.timing import NO_RATE
from posetok.pose.track import Tally, Track

# Part of the recipe: raise it whenever the same file and settings give another track.
READER_VERSION = 1

# Suffix: the module that reads it, which has `read_clips(path, settings)` and `contents(path)`.
_CONTAINERS = {
    ".npy": "npy",
    ".npz": "npz",
    ".pt": "torch_zip",
    ".pth": "torch_zip",
    ".jsonl": "jsonl",
    ".jsonl.gz": "jsonl",
    ".jsonl.zst": "jsonl",
    ".parquet": "parquet",
    ".json": "json_document",
    ".csv": "csv",
    ".tsv": "csv",
    ".trc": "trc",
}
_CANNOT_STATE_A_RATE = {"npy", "npz", "torch_zip"}


def track_stem(file_name: str) -> str | None:
    """The name without its container's suffix, or None if it is not a track file."""
    suffix = _suffix(file_name)
    return file_name[: -len(suffix)] if suffix else None


def read_tracks(
    path: Path, video_id: str, settings: SourceSettings, tally: Tally
) -> Iterator[Track]:
    """Each video and person in the file, once. Ids that the file states replace `video_id`."""
    seen = set()
    for clip in _reader(path).read_clips(path, settings):
        video = clip.video_id or video_id
        name = video + clip.suffix
        if name in seen:
            raise DataError(f"two of its tracks would both have the id {name!r}. Rename one")
        seen.add(name)
        prefix = "" if name == video_id else f"{name}: "
        notes = Tally(tally.counts)
        try:
            tracks = [assemble(clip, video, settings, notes)]
        except DataError as error:
            raise DataError(f"{prefix}{error}") from error
        tally.warnings += [prefix + warning for warning in notes.warnings]
        yield tracks.pop()  # no reference stays here while the next one loads


def require_declarations(settings: SourceSettings, paths: Iterable[Path]) -> None:
    """Refuse to start when something is undeclared that these files cannot state themselves."""
    containers = {_CONTAINERS.get(_suffix(path.name)) for path in paths}
    problems = []
    if settings.units is None and containers - {"trc"}:
        problems.append(NO_UNITS)
    if settings.up is None:
        problems.append(NO_UP)
    if settings.fps is None and settings.fps_json is None and containers & _CANNOT_STATE_A_RATE:
        problems.append(NO_RATE)
    if problems:
        if settings.preset is None:
            problems.append("--source sets what a known tool fixes; `posetok inspect` suggests one")
        raise UsageError("\n".join(problems))
    if settings.fps_json is not None:
        check_rate_table(settings.fps_json)
    if settings.presence_dir is not None and not settings.presence_dir.is_dir():
        raise UsageError(f"--presence-dir {settings.presence_dir} is not a folder")


def side_fingerprint(video_id: str, settings: SourceSettings) -> str:
    """Changes when this video's entry in the fps table, or its presence file, does."""
    # An id with a person's or sample's suffix falls back on its video's entries.
    ids = [video_id.rsplit("_", cuts)[0] for cuts in range(video_id.count("_") + 1)]
    parts = []
    if settings.fps_json is not None:
        table = rate_table(settings.fps_json)
        rate = next((table[name] for name in ids if name in table), None)
        with suppress(ValueError):
            rate = parse_rate(rate)
        parts.append(str(rate))
    if settings.presence_dir is not None:
        files = [(path.suffix, path.stat()) for path in presence_files(settings.presence_dir, ids)]
        parts.append(str([(suffix, stat.st_size, stat.st_mtime_ns) for suffix, stat in files]))
        if not files and not settings.require_presence:
            parts.append("present")
    return "|".join(parts)


def describe(path: Path, settings: SourceSettings) -> Iterator[str]:
    """What the file holds; then the flags that would read it, or the error that stops that."""
    reader = _reader(path)
    contents = reader.contents(path)
    yield from contents[:40]
    if len(contents) > 40:
        yield f"and {len(contents) - 40:,} more"
    needs_rate = _CONTAINERS[_suffix(path.name)] in _CANNOT_STATE_A_RATE
    yield from suggest(path, contents, reader.read_clips, settings, needs_rate)


def _suffix(file_name: str) -> str:
    lower = file_name.lower()
    return next((s for s in _CONTAINERS if lower.endswith(s) and lower != s), "")


def _reader(path: Path) -> ModuleType:
    if not (suffix := _suffix(path.name)):
        raise DataError(f"not a track file: expected a name ending in {', '.join(_CONTAINERS)}")
    return importlib.import_module(f"{__package__}.readers.{_CONTAINERS[suffix]}")
