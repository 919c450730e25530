"""Decoded windows, each put at its place in its video, and perhaps on a given person."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby, islice, takewhile
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args

import numpy as np

from posetok.body.body import FPS, Body
from posetok.body.kinematics import leftward
from posetok.body.rotations import UP_TO_Y, Array, about, multiply, norm, rotate
from posetok.codec.decoder import Decoded, Problem, Sources, decode_batches, decode_text
from posetok.decoding.motion import Motion, resampled
from posetok.decoding.sources import named, token_sources
from posetok.errors import DataError, UsageError
from posetok.pose.geometry import turned
from posetok.pose.track import MAX_SOURCE_FPS, MAX_TRACK_FRAMES, MIN_SOURCE_FPS, Axis, Tally, Track
from posetok.store.read import record_kind

# Gives a person's opening poses, (n, J, 3) in metres with +y up, with the joints of a body.
Person = Callable[[Body], Array]
_Frames = dict[str, Array]  # ids, weights (n, J), places, seen, is_pinned, and perhaps rotations

_OPENING_RECORDS = 64
_FLOOR_FRAMES = FPS  # the floor is the lowest that a joint gets in these
_AS_DECODE_WRITES = {"units": "m", "up": "+y", "fps": FPS}


@dataclass(frozen=True)
class Decoding:
    """How tokens become motion."""

    strict: bool = True
    window_frames: int | None = None
    restore: bool = False
    up: Axis = "+y"  # of the tokens
    fps: float = FPS
    person: Person | None = None  # whose body the motion is put on, in place of `restore`
    bodies: tuple[Body, ...] = ()  # that the tokens may be of, beside the built-in ones

    def __post_init__(self) -> None:
        if not (isinstance(self.fps, Real) and MIN_SOURCE_FPS <= float(self.fps) <= MAX_SOURCE_FPS):
            limits = f"from {MIN_SOURCE_FPS} to {MAX_SOURCE_FPS}"
            raise UsageError(f"fps must be {limits}, got {self.fps!r}")
        if self.up not in get_args(Axis):
            raise UsageError(f"up must be one of {', '.join(get_args(Axis))}, got {self.up!r}")

    def batches(self, sources: Sources) -> Iterator[Decoded]:
        restore = self.restore and not self.person
        batches = decode_batches(sources, self.strict, self.window_frames, restore, self.bodies)
        return _put_on(batches, self.person, self.up) if self.person else batches

    def upright(self, poses: Array) -> Array:
        """Poses from those batches, with +y up."""
        return poses if self.person or self.up == "+y" else turned(poses, self.up)


def motions(
    sources: Sources, how: Decoding, note: Callable[[Decoded, str | None], object] | None = None
) -> Iterator[tuple[str | None, Motion]]:
    """Each video's or document's name, if it needs one, and its motion. `note` sees every batch."""
    done = set()
    for video_id, own in _videos(sources):
        with named(None if video_id is None else f"video {video_id!r}"):
            if video_id in done:
                raise DataError("its records are not together. Sort them by video_id and window_id")
            done.add(video_id)
            placer, prefix = _Placer(how), "" if video_id is None else f"{video_id}_"
            for batch in how.batches(own if _is_single(own) else placer.watched(own)):
                for motion in placer.add(batch):
                    yield f"{prefix}{placer.documents - 1:04d}", motion
                if note:
                    note(batch, video_id)
            name = f"{prefix}{placer.documents:04d}" if placer.documents else video_id
            motion = placer.motion()
        yield name, motion


def _is_single(sources: object) -> bool:
    """Whether it is one text, or something that the decoder will refuse."""
    return isinstance(sources, str | bytes | io.IOBase) or not isinstance(sources, Iterable)


def _videos(sources: Any) -> Iterable[tuple[str | None, Any]]:
    def video_id(source: object) -> str | None:
        found = source.get("video_id") if isinstance(source, Mapping) else None
        return None if found is None else str(found)

    if _is_single(sources):
        return [(None, sources)]
    return groupby([sources] if isinstance(sources, Mapping) else sources, video_id)


def _places(batch: Decoded) -> Array:
    """The poses, with the unseen joints that carry seen ones."""
    if (bridged := batch.channels.get("bridged")) is None:
        return batch.poses
    return np.where(np.isnan(batch.poses), bridged, batch.poses)


class _Placer:
    """A record's first window starts at its `window_id`. Any other follows the one before it,
    unless it opens a document, which is a motion of its own.
    """

    def __init__(self, how: Decoding) -> None:
        self._how = how
        self._stated: dict[int, int] = {}  # the window_id of each record that is not yet decoded
        self._parts: list[_Frames] = []
        self._facts: Mapping[str, Any] = {}
        self._document: int | None = None
        self.documents = self._windows = self._next = self._end = self._length = 0

    def watched(self, sources: Iterable[Any]) -> Iterator[Any]:
        for index, source in enumerate(sources):
            start = source.get("window_id") if isinstance(source, Mapping) else None
            if start is not None:
                is_whole = isinstance(start, Integral) or (type(start) is float and start % 1 == 0)
                if not is_whole or not 0 <= start < MAX_TRACK_FRAMES:
                    raise DataError(
                        f"record {index} has the window_id {start!r:.40}, but a timeline needs the "
                        f"window's first frame, from 0 to {MAX_TRACK_FRAMES - 1:,}"
                    )
                self._stated[index] = int(start)
                match source:  # The clip's last windows have no record if nobody is in them.
                    case {"restore": {"facts": {"frames": int(frames)}}}:
                        self._length = min(frames, MAX_TRACK_FRAMES)
            yield source

    def add(self, batch: Decoded) -> Iterator[Motion]:
        """Give the documents that end in this batch."""
        self._drop_other_rates(batch)
        self._grammar, starts = batch.grammar, list[int]()
        for row, (source, document) in enumerate(zip(batch.sources, batch.documents, strict=True)):
            if self._document not in (None, document) and source not in self._stated:
                self._place(batch, slice(row - len(starts), row), starts)
                self.documents, starts = self.documents + 1, []
                yield self.motion()
            starts.append(self._stated.pop(source, self._next))
            self._next, self._document = starts[-1] + batch.shape[1], document
        self._place(batch, slice(len(batch) - len(starts), None), starts)
        self._windows += len(batch)

    def _place(self, batch: Decoded, rows: slice, starts: list[int]) -> None:
        if not starts:
            return
        self._end = max(self._end, int((starts + batch.real_frames[rows]).max()))
        if self._end > MAX_TRACK_FRAMES:
            raise DataError(f"the timeline is over the limit of {MAX_TRACK_FRAMES:,} frames")
        # A window counts most in its middle, so that one fades into the next.
        frames, facts = np.arange(batch.shape[1]), batch.facts[rows]
        ramp = np.minimum(frames + 1, len(frames) - frames).astype(np.float32)
        seen = np.isfinite(batch.poses[rows, ..., 0]) & batch.valid[rows, None]
        is_pinned = [[not each.get("travels", True)] * len(frames) for each in facts]
        part = {
            "ids": np.add.outer(starts, frames),
            "weights": ramp[:, None] * seen,
            "places": self._how.upright(_places(batch)[rows]),
            "is_pinned": np.array(is_pinned),
        }
        if "rotations" in batch.channels:
            part["rotations"] = batch.channels["rotations"][rows]
        is_kept = seen.any(axis=2)
        self._parts.append(_blended({name: values[is_kept] for name, values in part.items()}))
        self._facts = self._facts or next(filter(None, facts), {})

    def motion(self) -> Motion:
        how, parts = self._how, self._parts
        if any("rotations" in part for part in parts):
            for part in parts:
                part.setdefault("rotations", np.full((*part["weights"].shape, 4), np.nan, "f4"))
        whole = {name: np.concatenate([part.pop(name) for part in parts]) for name in [*parts[0]]}
        whole = _blended(whole)
        rotations = whole.get("rotations")
        if rotations is not None and np.isnan(rotations).all():
            rotations = None
        elif rotations is not None and how.up != "+y" and not how.person:
            rotations = multiply(UP_TO_Y[how.up], rotations)
        is_placed = how.restore or how.person
        motion = Motion(
            self._grammar.body,
            FPS,
            max(self._end, self._length),
            whole["ids"],
            whole["places"],
            whole["weights"] > 0,
            rotations,
            {"up": "+y", **self._facts} if is_placed else {},
            has_floor=bool(is_placed or self._grammar.continues),
        )
        if whole["is_pinned"].any() and not is_placed:
            motion = motion.grounded(whole["is_pinned"])
        self._parts, self._facts, self._next, self._end, self._length = [], {}, 0, 0, 0
        return resampled(motion, float(how.fps))

    def _drop_other_rates(self, batch: Decoded) -> None:
        for row in np.flatnonzero(~np.isin(batch.fps, (0, FPS))).tolist():
            message = f"it is at {batch.fps[row]} fps, but a timeline takes windows at {FPS}"
            problem = Problem(self._windows + row, None, "", message)
            if self._how.strict:
                raise DataError(f"{problem}. Decoding with --lenient or strict=False leaves a gap")
            batch.problems.append(problem)
            batch.valid[row], batch.fps[row] = False, 0


def _blended(frames: _Frames) -> _Frames:
    """Each frame once and in order, as the weighted mean of the windows that have its joints."""
    if (np.diff(frames["ids"]) > 0).all():
        return frames
    order = np.argsort(frames["ids"], kind="stable")
    firsts = np.unique(frames["ids"][order], return_index=True)[1]
    weights = frames["weights"][order]
    weighted = np.nan_to_num(frames["places"][order]) * weights[..., None].astype(float)
    blended = {name: values[order[firsts]] for name, values in frames.items()}
    blended["weights"] = total = np.add.reduceat(weights, firsts)
    sums = np.add.reduceat(weighted, firsts)
    np.divide(sums, total[..., None], out=blended["places"], where=total[..., None] > 0)
    return blended


def person_in(source: Path | Track, settings: Mapping[str, object]) -> Person:
    """The first one in tokens that have side columns, or in tracks read with these settings."""
    if isinstance(source, Track):
        return cache(partial(_track_poses, source))
    if source.is_dir() or record_kind(source) == "tokens":
        return cache(partial(_token_poses, source))
    return cache(partial(_file_poses, source, settings))


def _put_on(batches: Iterable[Decoded], person: Person, up: Axis) -> Iterator[Decoded]:
    """The batches, changed in place so that each document starts where the person does."""
    movers: dict[int, tuple[Callable[[Array], Array], Array]] = {}
    for batch in batches:
        places = turned(_places(batch), up)
        for document in np.unique(batch.documents).tolist():
            rows = batch.documents == document
            if document not in movers and len(opening := _fullest(places[rows])):
                movers = {document: _mover(opening, person(batch.body), batch.body)}
            if document in movers:
                move, turn = movers[document]
                places[rows] = move(places[rows])
                if (rotations := batch.channels.get("rotations")) is not None:
                    rotations[rows] = multiply(multiply(turn, UP_TO_Y[up]), rotations[rows])
            else:
                places[rows] = np.nan
        is_seen = np.isfinite(batch.poses)
        batch.valid &= ~(is_seen & np.isnan(places)).any(axis=(1, 3))
        batch.poses[:] = np.where(is_seen, places, np.nan)
        if "bridged" in batch.channels:
            batch.channels["bridged"] = places
        batch.facts = [{}] * len(batch)
        yield batch


def _mover(opening: Array, theirs: Array, body: Body) -> tuple[Callable[[Array], Array], Array]:
    """What gives poses their bones and brings `opening` to where they start, and its turn."""
    ours, lengths = (np.median(norm(p - p[:, body.parents]), axis=0) for p in (opening, theirs))
    ours = np.where(np.isnan(ours), body.lengths, ours)
    lengths = np.where(np.isnan(lengths), ours, lengths)
    legs = body.leg_joints or slice(None)
    stride = lengths[legs].sum() / ours[legs].sum()
    (x, _, z), (to_x, _, to_z) = (leftward(body, poses[0]) for poses in (opening, theirs))
    turn = about((0, 1, 0), np.arctan2(z, x) - np.arctan2(to_z, to_x))

    def fitted(poses: Array) -> Array:
        joints = poses.astype(float) * stride
        for joint, parent in enumerate(body.parents[1:], 1):
            bones = poses[..., joint, :].astype(float) - poses[..., parent, :]
            if body.kinds[joint] != "slide":
                bones *= lengths[joint] / norm(bones)[..., None].clip(1e-9)
            joints[..., joint, :] = joints[..., parent, :] + bones
        return rotate(turn, joints)

    start, goal = fitted(opening[:_FLOOR_FRAMES]), theirs[:_FLOOR_FRAMES]
    shared = np.isfinite(start[0, :, 0] + goal[0, :, 0])
    shift = goal[0, 0] - start[0, 0]
    shift[1] = goal[:, shared, 1].min() - start[:, shared, 1].min()
    return (lambda poses: fitted(poses) + shift), turn


def _token_poses(path: Path, body: Body) -> Array:
    with named("--restore-from"), token_sources(path) as sources:
        records: list[Any] = list(islice(sources, _OPENING_RECORDS))
        own = takewhile(lambda r: r.get("video_id") == records[0].get("video_id"), records)
        decoded = decode_text(own, restore=True, bodies=[body])
        if not len(poses := _fullest(_places(decoded))):
            raise DataError(f"its first records have no pose with a {body.joints[0]}")
        _check_body(decoded.body, body)
    return poses


def _file_poses(path: Path, settings: Mapping[str, object], body: Body) -> Array:
    from posetok.readers.read import read_tracks
    from posetok.readers.registry import reader_for
    from posetok.run.config import load_config

    source = load_config(None, settings).source
    with named(f"--restore-from {path}"):
        if source.preset is None:
            unknown = {key for key, value in source if value is None}
            unknown -= set(reader_for(path.name).states)
            assumed = {key: value for key, value in _AS_DECODE_WRITES.items() if key in unknown}
            source = source.model_copy(update=assumed)
        try:
            track = next(read_tracks(path, path.stem, source, Tally(), body), None)
        except DataError as error:
            # The readers name the flags of `posetok run`, which mean other things to `decode`.
            flags = r"--(units|up|skeleton|fps) (\S+)"
            raise DataError(re.sub(flags, r"--set source.\1=\2", str(error))) from error
        if track is None:
            raise DataError("it holds no track")
        return _track_poses(track, body)


def _track_poses(track: Track, body: Body) -> Array:
    from posetok.pose.cleaning import clean_track
    from posetok.pose.settings import CleanSettings

    _check_body(track.body, body)
    settings = CleanSettings.model_validate(
        {"smooth_frames": 0, "center": False, "canonical_bones": False}
    )
    for block in clean_track(track, settings, Tally()):
        if len(poses := _fullest(block.poses)):
            return poses
    raise DataError(f"its first track has no pose with a {body.joints[0]}")


def _check_body(theirs: Body, ours: Body) -> None:
    if theirs != ours:
        raise DataError(f"it has the body {theirs.name}, but the tokens have {ours.name}")


def _fullest(poses: Array) -> Array:
    """(n, J, 3): those of the poses that have the root, and the same joints as the fullest."""
    poses = poses.reshape(-1, *poses.shape[-2:])
    poses = poses[np.isfinite(poses[:, 0, 0])]
    has = np.isfinite(poses[..., 0])
    return poses[(has == has[has.sum(axis=1).argmax()]).all(axis=1)] if len(poses) else poses
