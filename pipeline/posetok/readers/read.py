"""The way in: any supported file to validated tracks."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from posetok.body.body import H36M17, Body
from posetok.body.rig import Rig
from posetok.errors import DataError, UsageError
from posetok.pose.track import Axis, Tally, Track, TrackId, Units
from posetok.readers.assemble import UNDECLARED, assemble
from posetok.readers.clip import Clip
from posetok.readers.keys import check_pose_shape
from posetok.readers.registry import kind_of, open_clips, reader_for, settings_for, track_suffix
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files import check_rate_table, side_folders

log = logging.getLogger(__name__)

_FOLDER_FLAGS = {"presence": "--presence-dir", "confidence": "source.confidence_dir"}
_FILES_ASKED = 5  # of each kind, about what they state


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
    rotations: bool = True,
    failed: Callable[[TrackId, DataError], None] | None = None,
    wanted: Callable[[TrackId], bool] | None = None,
    videos: Collection[str] | None = None,
) -> Iterator[Track]:
    """Each video and person in the file, once. Ids that the file states replace `video_id`.

    A bad clip in a file of many is handed to `failed`, if that is given, and the rest are read.
    `rotations=False` leaves out rotations and the rest pose, and gives the same positions.
    `videos` picks tracks by their own id or their video's, and each must be there.
    """
    settings, seen = settings_for(path.name, settings), set[TrackId]()
    kind, names = kind_of(path.name, settings.preset), set[str]()
    find_rows = getattr(reader_for(path.name, settings.preset).load(), "video_rows", None)
    parts = (videos and find_rows and find_rows(path, settings, videos)) or [rows]
    for clip in chain.from_iterable(open_clips(path, settings, body, part) for part in parts):
        track_id = TrackId(clip.video_id or video_id, clip.suffix)
        if (name := track_id.name) in names:
            raise DataError(f"two of its tracks would both have the id {name!r}. Rename one")
        names.add(name)
        is_picked = videos is None or name in videos or track_id.video in videos
        if not is_picked or (wanted and not wanted(track_id)):
            continue
        seen.add(track_id)
        prefix = "" if name == video_id else f"{name}: "
        notes = Tally(tally.counts)
        clip = replace(clip, facts={"source": kind, **clip.facts})
        try:
            tracks = [assemble(clip, track_id.video, settings, notes, body, rotations)]
        except DataError as error:
            if not prefix:
                raise
            if failed is None:
                raise DataError(f"{prefix}{error}") from error
            failed(track_id, error)
            continue
        tally.warnings += [prefix + warning for warning in notes.warnings]
        yield tracks.pop()  # no reference stays here while the next one loads
    if absent := set(videos or ()) - {name for each in seen for name in (each.name, each.video)}:
        raise DataError(
            f"it has no video {min(absent)!r}. Its ids look like {min(names, default=video_id)!r}"
        )


def read_rigs(path: Path, settings: SourceSettings) -> Iterator[RigMotion]:
    """Each clip of a file that has a skeleton of its own, with all of that skeleton's joints."""
    settings = settings_for(path.name, settings)
    for clip in open_clips(path, settings):
        if clip.error:
            raise clip.error
        if clip.rig is None:
            raise DataError("it has no skeleton of its own. Give a BVH, glTF, FBX or URDF file")
        points = np.concatenate([np.empty((0, *clip.shape[1:]), np.float32), *clip.read()])
        fps, units, up = clip.fps or settings.fps, clip.units or settings.units, settings.up
        yield RigMotion(clip.rig, points[..., :3], points[..., 3:], fps, units, up or clip.up)


def array_track(
    points: ArrayLike, video_id: str, settings: SourceSettings, tally: Tally, body: Body = H36M17
) -> Track:
    """A track from (time, joint, xyz) in memory, mapped and checked as a file's would be."""
    try:
        array = np.asarray(points)
        array = array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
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


def require_declarations(settings: SourceSettings, paths: Iterable[Path]) -> None:
    """Refuse to start when none of these files can be read without more being declared.

    If some can, the others are named at once, and then fail one by one.
    """
    kinds: dict[str, list[Path]] = {}
    for path in paths:
        if track_suffix(path.name):
            files = kinds.setdefault(kind_of(path.name, settings.preset), [])
            files += [path] * (len(files) < _FILES_ASKED)
    lacks = {files[0]: _undeclared(files, settings) for files in kinds.values()}
    if lacks and all(lacks.values()):
        problems = [text for key, text in UNDECLARED.items() if key in chain(*lacks.values())]
        advice = "--source sets what a known tool fixes; `posetok inspect FILE` suggests the flags"
        raise UsageError("\n".join([*problems, advice]))
    for path in filter(lacks.get, lacks):
        log.warning(
            f"warning: {path} does not state its {' or '.join(lacks[path])}, so files like it will "
            "fail. `posetok inspect DIR` writes a config with a [[sources]] table for each kind"
        )
    if settings.fps_json is not None:
        check_rate_table(settings.fps_json)
    for folder in side_folders(settings):
        if not folder.path.is_dir():
            raise UsageError(f"{_FOLDER_FLAGS[folder.kind]} {folder.path} is not a folder")


def _undeclared(files: list[Path], settings: SourceSettings) -> list[str]:
    """What is neither declared nor stated by any of these files, which are of one kind."""
    reader = reader_for(files[0].name, settings.preset)
    keys = [key for key in Clip((), []).lacks(settings) if key not in reader.states]
    for path in files if reader.may_state else ():
        try:
            clip = next(open_clips(path, settings), None) if keys else None
        except (DataError, OSError):
            return []  # reading it gives the deeper cause
        keys = min(keys, clip.lacks(settings) if clip and not clip.error else [], key=len)
    return keys
