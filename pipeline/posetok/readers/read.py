"""The way in: any supported file to validated tracks."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from posetok.body.body import H36M17, Body
from posetok.errors import DataError, UsageError
from posetok.pose.track import Tally, Track
from posetok.readers.assemble import NO_UNITS, NO_UP, assemble, joint_map_for, mapped
from posetok.readers.clip import Clip
from posetok.readers.presets import STATED_BY_FILES
from posetok.readers.registry import READERS, reader_for, track_suffix
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files.folders import side_folders
from posetok.readers.side_files.rates import check_rate_table
from posetok.readers.suggest import explanation, suggest
from posetok.readers.timing import NO_RATE

log = logging.getLogger(__name__)

_FOLDER_FLAGS = {"presence": "--presence-dir", "confidence": "source.confidence_dir"}


def track_stem(file_name: str) -> str | None:
    """The name without its container's suffix, or None if it is not a track file."""
    suffix = track_suffix(file_name)
    return file_name[: -len(suffix)] if suffix else None


def read_tracks(
    path: Path,
    video_id: str,
    settings: SourceSettings,
    tally: Tally,
    body: Body = H36M17,
    rows: range | None = None,
) -> Iterator[Track]:
    """Each video and person in the file, once. Ids that the file states replace `video_id`."""
    seen = set()
    for clip in reader_for(path.name).clips(path, settings, rows):
        video = clip.video_id or video_id
        name = video + clip.suffix
        if name in seen:
            raise DataError(f"two of its tracks would both have the id {name!r}. Rename one")
        seen.add(name)
        prefix = "" if name == video_id else f"{name}: "
        notes = Tally(tally.counts)
        try:
            tracks = [assemble(clip, video, settings, notes, body)]
        except DataError as error:
            raise DataError(f"{prefix}{error}") from error
        tally.warnings += [prefix + warning for warning in notes.warnings]
        yield tracks.pop()  # no reference stays here while the next one loads


def array_track(
    points: ArrayLike, video_id: str, settings: SourceSettings, tally: Tally, body: Body = H36M17
) -> Track:
    """A track from (time, joint, xyz) in memory, mapped and checked as a file's would be."""
    from posetok.readers.arrays.keys import check_pose_shape

    try:
        array = np.asarray(points, np.float32)
    except (ValueError, TypeError) as error:
        raise DataError(f"expected an array of numbers: {error}") from error
    axes = (settings.axes or "time,joint,xyz").split(",")
    if array.ndim != 3 or len(axes) != 3:
        raise DataError(
            f"expected one person's array with the axes time, joint and xyz, got {array.shape}"
        )
    array = array.transpose([axes.index(name) for name in ("time", "joint", "xyz")])
    check_pose_shape(array.shape, f"the array has shape {array.shape}", settings)
    return assemble(Clip(array.shape, [array]), video_id, settings, tally, body)


def reads_differently(path: Path, video_id: str, settings: SourceSettings, version: int) -> bool:
    """Whether a file that this version of its reader accepted now gives other tracks, or none."""
    reader = reader_for(path.name)
    if reader.version <= version:
        return False
    try:
        for clip in reader.clips(path, settings):
            if max(clip.since, joint_map_for(clip, settings).since) > version:
                return True
            assemble(clip, clip.video_id or video_id, settings, Tally())
    except DataError:
        return True
    return False


def require_declarations(settings: SourceSettings, paths: Iterable[Path]) -> None:
    """Refuse to start when something is undeclared that these files cannot state themselves."""
    suffixes = {track_suffix(path.name) for path in paths}
    readers = [reader for reader in READERS.values() if suffixes.intersection(reader.suffixes)]
    declared = {
        "units": (settings.units, NO_UNITS),
        "up": (settings.up, NO_UP),
        "fps": (settings.fps or settings.fps_json, NO_RATE),
    }
    problems = [
        problem
        for name, (value, problem) in declared.items()
        if value is None
        and name not in STATED_BY_FILES.get(settings.preset or "", ())
        and any(name not in reader.states for reader in readers)
    ]
    if problems:
        problems.append(
            "`posetok inspect FILE` suggests the flags"
            if settings.preset
            else "--source sets what a known tool fixes; `posetok inspect` suggests one"
        )
        raise UsageError("\n".join(problems))
    if settings.fps_json is not None:
        check_rate_table(settings.fps_json)
    for folder in side_folders(settings):
        if not folder.path.is_dir():
            raise UsageError(f"{_FOLDER_FLAGS[folder.kind]} {folder.path} is not a folder")
    for reader in readers:
        if reader.remark:
            log.info(reader.remark)


def describe(path: Path, settings: SourceSettings, body: Body = H36M17) -> Iterator[str]:
    """What the file holds; then the flags that would read it, or the error that stops that."""
    reader = reader_for(path.name)
    contents = reader.contents(path)
    yield from contents[:40]
    if len(contents) > 40:
        yield f"and {len(contents) - 40:,} more"
    yield from suggest(path, contents, settings, body)


def explain(path: Path, settings: SourceSettings, body: Body = H36M17) -> list[str]:
    """How the file's first track is understood under these settings."""
    clip = next(reader_for(path.name).clips(path, settings), None)
    return explanation(*mapped(clip, settings, body)) if clip else []
