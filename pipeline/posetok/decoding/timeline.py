"""Decoded windows, each put at its place in its video, and perhaps on a given person."""

import io
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count, groupby, islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args

import numpy as np

from posetok.body.body import FPS, Body
from posetok.body.kinematics import leftward
from posetok.body.rotations import UP_TO_Y, Array, about, multiply, norm, rotate
from posetok.codec.decoder import Decoded, Problem, Sources, decode_batches
from posetok.decoding.motion import Motion, resampled
from posetok.decoding.sources import named, token_sources
from posetok.errors import DataError, PosetokError, UsageError
from posetok.pose.cleaning import clean_track
from posetok.pose.geometry import turned
from posetok.pose.settings import CleanSettings
from posetok.pose.track import MAX_SOURCE_FPS, MAX_TRACK_FRAMES, MIN_SOURCE_FPS, Axis, Tally, Track
from posetok.readers.read import read_tracks
from posetok.readers.registry import reader_for
from posetok.run.audit import stated_up
from posetok.run.config import load_config
from posetok.store.read import record_kind
from posetok.tokenizer import Tokenizer, naming_arguments

Tokens = Sources | os.PathLike[str]
FilePath = str | os.PathLike[str]
Note = Callable[[Decoded, str | None], object]  # sees every batch, with its video's id

_OPENING_RECORDS = 64
_FLOOR_FRAMES = FPS  # the floor is the lowest that a joint gets in these
_AS_DECODE_WRITES = {"units": "m", "up": "+y", "fps": FPS}
_UNCHANGED: dict[str, Any] = {"smooth_frames": 0, "center": False, "canonical_bones": False}


def timeline(tokens: Tokens, **options: Any) -> Array:
    """One video's motion as float32 (T, J, 3): metres, +y up, frame t at t / fps seconds.

    `tokens` is whatever `decode` takes. What was not seen is NaN. The options are those of
    `timelines`.
    """
    with closing(timelines(tokens, **options)) as videos:
        if (first := next(videos, None)) is None:
            raise DataError("there are no tokens to decode")
        if second := next(videos, None):
            raise DataError(
                f"the tokens are of several videos or documents, such as {first[0]!r} and "
                f"{second[0]!r}. posetok.timelines gives each in turn"
            )
    return first[1]


def timelines(
    tokens: Tokens,
    *,
    fps: float = FPS,
    restore: bool = False,
    restore_from: FilePath | Track | None = None,
    strict: bool = True,
    window_frames: int | None = None,
    up: Axis | None = None,
    tokenizer: Tokenizer | FilePath | None = None,
) -> Generator[tuple[str | None, Array], None, None]:
    """Each video's id or document's number, or None if there is but one, and its `timeline`.

    The options work as the flags of `posetok decode` do.
    """
    if not isinstance(restore_from, str | os.PathLike | Track | None):
        raise UsageError(
            "restore_from takes the path of a token file or a track file, or a track from "
            f"posetok.read; got {type(restore_from).__name__}. To restore records from their "
            "own side columns, give restore=True"
        )
    path = Path(tokens) if isinstance(tokens, os.PathLike) else None
    opened: Any = token_sources(path, strict) if path else nullcontext(tokens)
    with naming_arguments(), opened as sources:
        up, bodies = up or (path and stated_up(path)) or "+y", known_bodies(path, tokenizer)
        how = Decoding(strict, window_frames, restore, up, fps, bodies, restore_from)
        for name, motion in motions(sources, how):
            yield name, motion.at(np.arange(motion.frames))


def known_bodies(path: Path | None, tokenizer: Tokenizer | FilePath | None) -> tuple[Body, ...]:
    """That of the tokenizer, or else of the run in which the tokens lie."""
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Tokenizer.load(tokenizer)
    with suppress(PosetokError):  # Built-in bodies decode whatever became of the run's state.
        tokenizer = tokenizer or (path and Tokenizer.near(path))
    return (tokenizer.body,) if isinstance(tokenizer, Tokenizer) else ()


@dataclass
class Decoding:
    """How tokens become motion."""

    strict: bool = True
    window_frames: int | None = None
    restore: bool = False
    up: Axis = "+y"  # of the tokens
    fps: float = FPS
    bodies: tuple[Body, ...] = ()  # that the tokens may be of, beside the built-in ones
    person: FilePath | Track | None = None  # whose body the motion is put on, in place of `restore`
    settings: Mapping[str, object] = field(default_factory=dict)  # that read that person's file

    def __post_init__(self) -> None:
        if not (isinstance(self.fps, Real) and MIN_SOURCE_FPS <= float(self.fps) <= MAX_SOURCE_FPS):
            limits = f"from {MIN_SOURCE_FPS} to {MAX_SOURCE_FPS}"
            raise UsageError(f"fps must be {limits}, got {self.fps!r}")
        if self.up not in get_args(Axis):
            raise UsageError(f"up must be one of {', '.join(get_args(Axis))}, got {self.up!r}")
        self._person: Any = cache(partial(_opening_poses, self.person, self.settings))

    def batches(self, sources: Sources) -> Iterator[Decoded]:
        """Those that are put on a person have +y up."""
        restore = self.restore and self.person is None
        batches = decode_batches(sources, self.strict, self.window_frames, restore, self.bodies)
        return batches if self.person is None else _put_on(batches, self._person, self.up)

    @property
    def decoded_up(self) -> Axis:
        return self.up if self.person is None else "+y"


def motions(
    sources: Any, how: Decoding, note: Note = lambda *_: None
) -> Iterator[tuple[str | None, Motion]]:
    """Each video's or document's name, if it needs one, and its motion."""

    def video_of(source: object) -> str | None:
        found = source.get("video_id") if isinstance(source, Mapping) else None
        return None if found is None else str(found)

    is_one, done = _is_one(sources), set()
    for video_id, own in groupby([sources] if is_one else sources, video_of):
        with named(None if video_id is None else f"video {video_id!r}"):
            if video_id in done:
                raise DataError("its records are not together. Sort them by video_id and window_id")
            done.add(video_id)
            yield from _documents(sources if is_one else own, video_id, how, note)


def _is_one(tokens: object) -> bool:
    """Whether it is one text or record, or something that the decoder will refuse."""
    return isinstance(tokens, str | bytes | io.IOBase | Mapping) or not isinstance(tokens, Iterable)


def _documents(
    sources: Any, video_id: str | None, how: Decoding, note: Note
) -> Iterator[tuple[str | None, Motion]]:
    """A record's first window starts at its `window_id`. Any other follows the one before it,
    unless it opens a document, which is a motion of its own.
    """
    stated, length = dict[int, int](), 0  # the window_id of each record that is not yet decoded

    def watched(index: int, source: Any) -> Any:
        nonlocal length
        if isinstance(source, Mapping) and (start := source.get("window_id")) is not None:
            is_whole = isinstance(start, Integral) or (type(start) is float and start % 1 == 0)
            if not is_whole or not 0 <= start < MAX_TRACK_FRAMES:
                raise DataError(
                    f"record {index} has the window_id {start!r:.40}, but a timeline needs the "
                    f"window's first frame, from 0 to {MAX_TRACK_FRAMES - 1:,}"
                )
            stated[index] = int(start)
            match source:  # The clip's last windows have no record if nobody is in them.
                case {"restore": {"facts": {"frames": int(frames)}}}:
                    length = min(frames, MAX_TRACK_FRAMES)
        return source

    sources = watched(0, sources) if _is_one(sources) else map(watched, count(), sources)
    prefix, held, starts = "" if video_id is None else f"{video_id}_", [], list[int]()
    number = windows = document = 0
    for batch in how.batches(sources):
        for row in np.flatnonzero(~np.isin(batch.fps, (0, FPS))).tolist():
            message = f"it is at {batch.fps[row]} fps, but a timeline takes windows at {FPS}"
            batch.problems.append(problem := Problem(windows + row, None, "", message))
            if how.strict:
                raise DataError(f"{problem}. Decoding with --lenient or strict=False leaves a gap")
            batch.valid[row], batch.fps[row] = False, 0
        note(batch, video_id)
        held.append(batch)
        windows += len(batch)
        for row, source in enumerate(batch.sources.tolist()):
            if starts and batch.documents[row] != document and source not in stated:
                yield f"{prefix}{number:04d}", _placed(held, len(batch) - row, starts, length, how)
                number, held, starts, length = number + 1, [batch], [], 0
            starts.append(stated.pop(source, starts[-1] + batch.shape[1] if starts else 0))
            document = batch.documents[row]
    yield f"{prefix}{number:04d}" if number else video_id, _placed(held, 0, starts, length, how)


def _places(batch: Decoded, rows: slice = slice(None)) -> Array:
    """The poses, with the unseen joints that carry seen ones."""
    poses = batch.poses[rows]
    return np.where(np.isnan(poses), batch.channels.get("bridged", batch.poses)[rows], poses)


def _placed(
    held: list[Decoded], spare: int, starts: list[int], length: int, how: Decoding
) -> Motion:
    """The last windows of these batches, but for the `spare` ones, each at its start."""
    whole = Decoded.joined(held) if held[1:] else held[0]
    rows, frames = slice(-spare - len(starts), -spare or None), np.arange(whole.shape[1])
    if (end := int((starts + whole.real_frames[rows]).max())) > MAX_TRACK_FRAMES:
        raise DataError(f"the timeline is over the limit of {MAX_TRACK_FRAMES:,} frames")
    seen = np.isfinite(whole.poses[rows, ..., 0]) & whole.valid[rows, None]
    windows, offsets = np.nonzero(seen.any(axis=2))
    ids, firsts, slots = np.unique(np.take(starts, windows) + offsets, True, True)
    all_places, kept = (
        turned(_places(whole, rows), how.decoded_up),
        (windows[firsts], offsets[firsts]),
    )
    places, seen, weights = all_places[kept], seen[kept], seen[windows, offsets]
    if len(ids) < len(slots):  # A window counts most in its middle, and fades into the next.
        weights = weights * np.minimum(frames + 1, len(frames) - frames)[offsets, None]
        totals, sums = np.zeros(seen.shape), np.zeros(places.shape)
        np.add.at(totals, slots, weights)
        np.add.at(sums, slots, np.nan_to_num(all_places[windows, offsets]) * weights[..., None])
        np.divide(sums, totals[..., None], out=places, where=(seen := totals > 0)[..., None])

    rotations = whole.channels["rotations"][rows][kept] if "rotations" in whole.channels else None
    if rotations is not None:
        rotations = (
            None if np.isnan(rotations).all() else multiply(UP_TO_Y[how.decoded_up], rotations)
        )
    motion = Motion(whole.body, FPS, max(end, length), ids, places, seen, rotations)
    facts = whole.facts[rows]
    if how.restore or how.person is not None:
        motion = replace(motion, facts={"up": "+y", **next(filter(None, facts), {})})
    elif (is_pinned := np.array([not each.get("travels", True) for each in facts])[kept[0]]).any():
        motion = motion.grounded(is_pinned)
    else:
        motion = replace(motion, has_floor=whole.grammar.continues)
    return resampled(motion, float(how.fps))


def _put_on(
    batches: Iterable[Decoded], person: Callable[[Body], Array], up: Axis
) -> Iterator[Decoded]:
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


def _opening_poses(source: Any, settings: Mapping[str, object], body: Body) -> Array:
    """(n, J, 3) in metres with +y up: of the first person in tokens, a track file or a track."""
    with named("--restore-from"):
        path = None if isinstance(source, Track) else Path(source)
        if path and (path.is_dir() or record_kind(path) == "tokens"):
            with token_sources(path) as records:
                how = Decoding(restore=True, bodies=(body,))
                _, source = next(motions(islice(records, _OPENING_RECORDS), how), (None, None))
        elif path:
            source = _first_track(path, settings, body)
        if source is None:
            raise DataError("it holds no motion")
        if source.body != body:
            raise DataError(f"it has the body {source.body.name}, but the tokens have {body.name}")
        blocks: Iterable[Array] = [source.places] if isinstance(source, Motion) else []
        if isinstance(source, Track):
            blocks = (b.poses for b in clean_track(source, CleanSettings(**_UNCHANGED), Tally()))
        for poses in filter(len, map(_fullest, blocks)):
            return poses
        raise DataError(f"its first person has no pose with a {body.joints[0]}")


def _first_track(path: Path, settings: Mapping[str, object], body: Body) -> Track | None:
    source = load_config(None, settings).source
    if source.preset is None:
        unknown = {key for key, value in source if value is None} - {*reader_for(path.name).states}
        assumed = {key: value for key, value in _AS_DECODE_WRITES.items() if key in unknown}
        source = source.model_copy(update=assumed)
    try:
        return next(read_tracks(path, path.stem, source, Tally(), body), None)
    except DataError as error:
        # The readers name the flags of `posetok run`, which mean other things to `decode`.
        flags = r"--(units|up|skeleton|fps) (\S+)"
        raise DataError(re.sub(flags, r"--set source.\1=\2", f"{path}: {error}")) from error


def _fullest(poses: Array) -> Array:
    """(n, J, 3): those of the poses that have the root, and the same joints as the fullest."""
    poses = poses.reshape(-1, *poses.shape[-2:])
    poses = poses[np.isfinite(poses[:, 0, 0])]
    has = np.isfinite(poses[..., 0])
    return poses[(has == has[has.sum(axis=1).argmax()]).all(axis=1)] if len(poses) else poses
