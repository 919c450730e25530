"""`--restore-from`: decoded motion on the body, and at the place, of a person in another file."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from posetok.body.body import FPS, Body
from posetok.codec.decoder import Decoded, decode_text
from posetok.decoding.animation.drawing import leftward_angle
from posetok.decoding.sources import named, token_sources
from posetok.decoding.upright import upright
from posetok.errors import DataError
from posetok.pose.cleaning import travel_scale
from posetok.pose.geometry import Floats
from posetok.pose.track import Axis, Tally, Track
from posetok.store.read import record_kind

log = logging.getLogger(__name__)

# Gives a person's opening poses, (n, J, 3) in metres with +y up, with the joints of a body.
Person = Callable[[Body], Floats]

_OPENING_RECORDS = 64
_FLOOR_FRAMES = FPS  # the floor is the lowest that a joint gets in these
_AS_DECODE_WRITES = {"units": "m", "up": "+y", "fps": FPS}


def person_in(source: Path | Track, settings: Mapping[str, object]) -> Person:
    """The first one in tokens that have side columns, or in tracks read with these settings."""
    if isinstance(source, Track):
        return cache(partial(_track_poses, source))
    if source.is_dir() or record_kind(source) == "tokens":
        return cache(partial(_token_poses, source))
    return cache(partial(_file_poses, source, settings))


def put_on(batches: Iterable[Decoded], person: Person, up: Axis) -> Iterator[Decoded]:
    """The batches of one motion, changed in place. They come out +y up."""
    move = None
    for batch in batches:
        poses = upright(batch.poses.reshape(-1, *batch.shape[2:]), up)
        if move is None and len(whole := _whole(poses)):
            move = _mover(whole, person(batch.body), batch.body)
        batch.poses[:] = move(poses).reshape(batch.shape) if move else np.nan
        batch.valid &= np.isfinite(batch.poses).all(axis=(1, 3))
        yield batch


def _mover(opening: Floats, theirs: Floats, body: Body) -> Callable[[Floats], np.ndarray]:
    """What gives poses their bones, and brings `opening` to where they start."""
    lengths = np.median(np.linalg.norm(theirs - theirs[:, body.parents], axis=2), axis=0)
    stride = travel_scale(opening[:_FLOOR_FRAMES], body) / travel_scale(theirs, body)
    start, goal = (
        leftward_angle(poses[0], body, ("hip", "shoulder")) for poses in (opening, theirs)
    )
    cos, sin = np.cos(goal - start), np.sin(goal - start)
    turn = np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])

    def fitted(poses: Floats) -> np.ndarray:
        joints = poses.astype(float) * stride
        for joint, parent in enumerate(body.parents[1:], 1):
            bones = poses[:, joint].astype(float) - poses[:, parent]
            norms = np.linalg.norm(bones, axis=1, keepdims=True).clip(1e-9)
            joints[:, joint] = joints[:, parent] + bones * (lengths[joint] / norms)
        return joints @ turn

    ours = fitted(opening[:_FLOOR_FRAMES])
    shift = theirs[0, 0] - ours[0, 0]
    shift[1] = theirs[:_FLOOR_FRAMES, :, 1].min() - ours[..., 1].min()
    return lambda poses: fitted(poses) + shift


def _token_poses(path: Path, body: Body) -> Floats:
    with named("--restore-from"), token_sources(path) as sources:
        records: list = list(islice(sources, _OPENING_RECORDS))
        own = takewhile(lambda r: r.get("video_id") == records[0].get("video_id"), records)
        decoded = decode_text(own, restore=True)
        if not len(decoded):
            raise DataError("it has no records")
        _check_body(decoded.body, body)
    return decoded.poses.reshape(-1, *decoded.shape[2:])


def _file_poses(path: Path, settings: Mapping[str, object], body: Body) -> Floats:
    from posetok.readers.read import read_tracks
    from posetok.readers.registry import reader_for
    from posetok.run.config import load_config

    source, tally = load_config(None, settings).source, Tally()
    with named(f"--restore-from {path}"):
        if source.preset is None:
            unknown = {key for key, value in source if value is None}
            unknown -= set(reader_for(path.name).states)
            assumed = {key: value for key, value in _AS_DECODE_WRITES.items() if key in unknown}
            source = source.model_copy(update=assumed)
        try:
            track = next(read_tracks(path, path.stem, source, tally, body), None)
        except DataError as error:
            raise DataError(_in_our_flags(str(error))) from error
        for warning in tally.warnings:
            log.warning("warning: %s: %s", path, _in_our_flags(warning))
        if track is None:
            raise DataError("it holds no track")
        return _track_poses(track, body)


def _in_our_flags(advice: str) -> str:
    """The readers name the flags of `posetok run`, some of which mean other things to `decode`."""
    return re.sub(r"--(units|up|skeleton) (\S+)", r"--set source.\1=\2", advice)


def _track_poses(track: Track, body: Body) -> Floats:
    from posetok.pose.cleaning import clean_track
    from posetok.pose.settings import CleanSettings

    _check_body(track.body, body)
    settings = CleanSettings.model_validate(
        {"smooth_frames": 0, "center": False, "canonical_bones": False}
    )
    for block in clean_track(track, settings, Tally()):
        if len(poses := _whole(block.poses)):
            return poses
    raise DataError("no frame of its first track has every joint")


def _check_body(theirs: Body, ours: Body) -> None:
    if theirs != ours:
        raise DataError(f"it has the body {theirs.name}, but the tokens have {ours.name}")


def _whole(poses: Floats) -> Floats:
    return poses[np.isfinite(poses).all(axis=(1, 2))]
