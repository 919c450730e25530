"""The way in: any supported file to validated tracks."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from posetok.body.body import H36M17, Body
from posetok.body.mapping.hierarchy import Rig
from posetok.errors import DataError, UsageError
from posetok.pose.track import Axis, Tally, Track, TrackId, Units
from posetok.readers.assemble import NO_UNITS, NO_UP, assemble, mapped
from posetok.readers.clip import Clip
from posetok.readers.registry import READERS, reader_for, settings_for, track_suffix
from posetok.readers.settings import STATED_BY_FILES, SourceSettings
from posetok.readers.side_files import check_rate_table, side_folders
from posetok.readers.suggest import explanation, suggest
from posetok.readers.timing import NO_RATE

log = logging.getLogger(__name__)

_FOLDER_FLAGS = {"presence": "--presence-dir", "confidence": "source.confidence_dir"}


class RigMotion(NamedTuple):
    """In the file's own axes and units."""

    rig: Rig
    positions: NDArray  # (frames, joints, 3)
    rotations: NDArray  # (frames, joints, 4), in the world and away from the rest pose
    fps: float | None
    units: Units | None
    up: Axis | None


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
    *,
    rotations: bool = False,
    failed: Callable[[TrackId, DataError], None] | None = None,
    wanted: Callable[[TrackId], bool] | None = None,
) -> Iterator[Track]:
    """Each video and person in the file, once. Ids that the file states replace `video_id`.

    A bad clip in a file of many is handed to `failed`, if that is given, and the rest are read.
    """
    seen = set()
    settings = settings_for(path.name, settings)
    for clip in reader_for(path.name, settings.preset).clips(path, settings, rows, body):
        track_id = TrackId(clip.video_id or video_id, clip.suffix)
        name = track_id.name
        if name in seen:
            raise DataError(f"two of its tracks would both have the id {name!r}. Rename one")
        seen.add(name)
        if wanted and not wanted(track_id):
            continue
        prefix = "" if name == video_id else f"{name}: "
        notes = Tally(tally.counts)
        try:
            if clip.error:
                raise clip.error
            tracks = [assemble(clip, track_id.video, settings, notes, body)]
        except DataError as error:
            if not prefix:
                raise
            if failed is None:
                raise DataError(f"{prefix}{error}") from error
            failed(track_id, error)
            continue
        tally.warnings += [prefix + warning for warning in notes.warnings]
        yield tracks.pop()  # no reference stays here while the next one loads


def read_rigs(path: Path, settings: SourceSettings) -> Iterator[RigMotion]:
    """Each clip of a file that has a skeleton of its own, with all of that skeleton's joints."""
    settings = settings_for(path.name, settings)
    for clip in reader_for(path.name, settings.preset).clips(path, settings):
        if clip.error:
            raise clip.error
        if clip.rig is None:
            raise DataError("it has no skeleton of its own. Give a BVH, glTF, FBX or URDF file")
        points = np.concatenate([np.empty((0, *clip.shape[1:]), np.float32), *clip.blocks])
        fps, units, up = clip.fps or settings.fps, clip.units or settings.units, settings.up
        yield RigMotion(clip.rig, points[..., :3], points[..., 3:], fps, units, up or clip.up)


def track_digest(track: Track) -> str:
    """Changes when a reader's fix changes what was read, and not when it only reads more."""
    digest = hashlib.blake2b(digest_size=8)
    digest.update(repr((track.units, track.up, float(track.fps), track.travels)).encode())
    for values in (track.positions, track.times):
        digest.update(b"" if values is None else np.ascontiguousarray(values).data)
    return digest.hexdigest()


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
            if clip.since > version:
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
