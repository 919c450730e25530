"""From the tokens at a path or in memory to one body's motion on a timeline."""

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, count, groupby, islice, pairwise
from math import ceil, floor
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

import numpy as np

from posetok.body import rotations as quat
from posetok.body.body import FPS, Body
from posetok.body.kinematics import estimate_rotations, leftward, to_local
from posetok.body.rotations import UNTURNED, Array, inverse, multiply, normalized, rotate
from posetok.codec.decoder import Decoded, Decoder, Problem, Sources
from posetok.errors import DataError, PosetokError, UsageError, named
from posetok.pose.cleaning import clean_track
from posetok.pose.geometry import bone_lengths, turned, turned_rotations, with_bones
from posetok.pose.track import MAX_TRACK_FRAMES, Axis, CleanSettings, Facts, Tally, Track
from posetok.readers.read import read_tracks
from posetok.readers.registry import reader_for
from posetok.readers.settings import parse_rate
from posetok.run.audit import outdated, stated_up
from posetok.run.config import load_config
from posetok.store.blocks import STATE_FOLDER, record_stem
from posetok.store.jsonl import json_lines, line_error, parse_record
from posetok.store.read import read_tokens, record_kind
from posetok.tokenizer import Tokenizer, naming_arguments

log = logging.getLogger(__name__)

STANDARD_INPUT = Path("-")
_ADVICE = ". Decoding with --lenient or strict=False keeps the rest"
BLOCK_FRAMES = 4096
_SLACK = 1e-6  # in seconds: a time this near to a frame falls on it
Tokens = Sources | os.PathLike[str]
FilePath = str | os.PathLike[str]
Named = tuple[str | None, "Motion"]  # by its video or document, if it needs a name
Note = Callable[[Decoded, str | None], object]  # sees every batch, with its video's id

_OPENING_RECORDS = 64
_FLOOR_FRAMES = FPS  # the floor is the lowest that a joint gets in these
_AS_DECODE_WRITES = {"units": "m", "up": "+y", "fps": FPS}
_UNCHANGED: dict[str, Any] = {"smooth_frames": 0, "center": False, "canonical_bones": False}


@dataclass(frozen=True)
class Motion:
    """Only frames with a pose are stored, so gaps cost nothing."""

    body: Body
    fps: float
    frames: int  # the timeline's length; frame t is at t / fps seconds
    frame_ids: Array  # (n,) rising
    places: Array  # (n, J, 3) in metres, +y up; NaN, unless a joint is seen or carries seen ones
    seen: Array  # (n, J)
    rotations: Array | None = None  # (n, J, 4), NaN where the tokens have none
    facts: Facts = field(default_factory=dict)  # of the source, if the motion is restored
    has_floor: bool = True  # False if y = 0 is the root's height
    first: int = 0  # the frame with which a file starts
    holds: bool = False  # a frame that is not stored repeats the last one that is

    @classmethod
    def of(cls, body: Body, fps: float, poses: Array, rotations: Array | None = None) -> "Motion":
        """From (T, J, 3) poses with a row for every frame."""
        seen: Any = np.isfinite(poses).all(axis=2)
        places = np.where(seen[..., None], poses, np.float32("nan"))
        motion = cls(body, fps, len(seen), np.arange(len(seen)), places, seen, rotations)
        return motion.only(seen.any(axis=1))

    def rows_at(self, frame_ids: Array) -> Array:
        """The stored row that each frame shows, or -1."""
        rows = np.searchsorted(self.frame_ids, frame_ids, "right") - 1
        if self.holds:
            return rows.clip(0)
        return np.where(self.frame_ids[rows] == frame_ids, rows, -1) if len(self.seen) else rows

    def at(self, frame_ids: Array) -> Array:
        """(T, J, 3), NaN for all that was not seen."""
        rows = self.rows_at(frame_ids)
        poses = np.full((len(rows), *self.places.shape[1:]), np.nan, self.places.dtype)
        stored = rows[rows >= 0]
        poses[rows >= 0] = np.where(self.seen[stored, :, None], self.places[stored], np.nan)
        return poses

    def blocks(self) -> Iterator[Array]:
        """Every frame id of a file, a few thousand at a time."""
        for start in range(self.first, self.frames, BLOCK_FRAMES):
            yield np.arange(start, min(start + BLOCK_FRAMES, self.frames))

    def stretches(self) -> list[slice]:
        """The runs of stored rows that have no gap between them."""
        breaks = np.flatnonzero(np.diff(self.frame_ids) > 1) + 1
        edges = [0, *breaks.tolist(), len(self.seen)]
        return [slice(start, stop) for start, stop in pairwise(edges) if stop]

    def only(self, rows: Any) -> "Motion":
        """The other stored rows become gaps."""
        ids, places, seen = self.frame_ids[rows], self.places[rows], self.seen[rows]
        rotations = None if self.rotations is None else self.rotations[rows]
        return replace(self, frame_ids=ids, places=places, seen=seen, rotations=rotations)

    def filled(self) -> "Motion":
        """A joint that is missing is held against its parent, unless no frame has it."""
        seen = np.broadcast_to(self.seen.any(axis=0), self.seen.shape)
        places = np.where((seen & ~self.seen)[..., None], self.drawn(), self.places)
        return replace(self, places=places.astype(self.places.dtype), seen=seen)

    def drawn(self) -> Array:
        """The places, with a pose for what is missing."""
        return self.places if self.seen.all() else completed(self)[0]

    def split(self) -> Iterator[tuple[int, "Motion"]]:
        """Each unbroken stretch that has all the joints that any has, with its first frame."""
        whole = self.only((self.seen == self.seen.any(axis=0)).all(axis=1))
        if not len(whole.seen):
            raise DataError("no frame has every joint. Without --gaps, all that is there is kept")
        for piece in map(whole.only, whole.stretches()):
            ids = piece.frame_ids
            yield int(ids[0]), replace(piece, frames=len(ids), frame_ids=ids - ids[0])

    def lengths(self) -> Array:
        """Each bone's median, or the body's where it is never seen."""
        places = self.places[:: len(self.places) // BLOCK_FRAMES + 1].astype(np.float64)
        found = np.ma.masked_invalid(bone_lengths(places, self.body))
        return np.asarray(np.ma.median(found, axis=0).filled(self.body.lengths))

    def grounded(self, rows: Any = slice(None)) -> "Motion":
        """These rows rise until their lowest joint is at y = 0. Without feet, they stand."""
        heights = self.places[..., 1] - self.places[:, :1, 1]
        has_feet = np.isfinite(heights[:, self.body.feet or slice(None)]).any(axis=1)
        lowest = np.full(len(heights), self.body.rest_pose[:, 1].min())
        if has_feet.any():
            known = np.nanmin(heights[has_feet], axis=1)
            lowest = np.interp(self.frame_ids, self.frame_ids[has_feet], known)
        places = self.places.copy()
        places[rows, :, 1] -= lowest[rows, None]
        return replace(self, places=places, has_floor=True)


def resampled(motion: Motion, fps: float) -> Motion:
    """Frame t is at t / fps seconds. A joint is missing if it is so on either side."""
    if fps == motion.fps:
        return motion
    ratio, slack = fps / motion.fps, _SLACK * fps / 2
    # A slower source's last frame may have come just after the last one at 30 fps.
    late = 1 - 2 * _SLACK * motion.fps if ratio < 1 and fps == motion.facts.get("fps") else 0
    frames = floor((motion.frames - 1 + late) * ratio + slack) + 1
    if frames > MAX_TRACK_FRAMES:
        raise DataError(
            f"at {fps:g} fps it is over {MAX_TRACK_FRAMES:,} frames. Give a lower --fps"
        )
    stored = motion.frame_ids + late * (motion.frame_ids == motion.frames - 1)
    spans = (stored[rows][[0, -1]] * ratio for rows in motion.stretches())
    inside = [np.arange(ceil(span[0] - slack), floor(span[-1] + slack) + 1) for span in spans]
    ids = np.concatenate([np.empty(0, np.int64), *inside])
    times = np.minimum(ids / ratio, motion.frames - 1)
    times = np.where(np.abs(times - times.round()) < _SLACK * motion.fps, times.round(), times)
    low, high = (motion.rows_at(side(times).astype(np.int64)) for side in (np.floor, np.ceil))
    shares, seen, turns = times[:, None] % 1, motion.seen[low] & motion.seen[high], motion.rotations
    places = np.empty((*seen.shape, 3), motion.places.dtype)
    for start in range(0, len(ids), BLOCK_FRAMES):
        rows = slice(start, start + BLOCK_FRAMES)
        ends = motion.places[low[rows]], motion.places[high[rows]]
        places[rows] = _between(motion.body, *ends, shares[rows])
    turns = (
        None if turns is None else quat.slerp(turns[low], turns[high], shares).astype(turns.dtype)
    )
    motion = replace(motion, fps=fps, frames=frames, frame_ids=ids, places=places, seen=seen)
    return replace(motion, rotations=turns).only(seen.any(axis=1))


def _between(body: Body, low: Array, high: Array, share: Array) -> Array:
    """The root moves in a straight line, and bones turn without getting shorter on the way."""
    straight = low + (high - low) * share[..., None]
    lengths = bone_lengths(low, body) * (1 - share) + bone_lengths(high, body) * share
    kept = with_bones(straight, body, lengths)
    return np.where((share[..., None] > 0) & np.isfinite(kept), kept, straight)


def completed(motion: Motion) -> tuple[Array, Array, Array]:
    """Places and rotations of every joint in every stored row, and the offsets that they turn.

    Rotations that the tokens lack are estimated. A joint that is missing keeps the pose that it
    last had against its parent, or else the one that it first has, or else the rest pose.
    """
    body, parents, places = motion.body, motion.body.parents, motion.places.astype(np.float64)
    directions, given = body.rest_directions, motion.rotations
    if given is not None and (rest := motion.facts.get("rest")) is not None:
        theirs = normalized(np.subtract(rest, np.take(rest, parents, axis=0), dtype=float))
        directions = np.where(np.isnan(theirs), directions, theirs)
    offsets, is_there = directions * motion.lengths()[:, None], np.isfinite(places[..., 0])
    world = estimate_rotations(body, places, motion.frame_ids, motion.fps, given)
    if is_there.all():
        return places, world, offsets

    is_known = np.stack([is_there[:, list(each)].any(axis=1) for each in body.children], axis=1)
    is_known &= is_there
    if given is not None:
        is_known |= np.isfinite(given[..., 0])
    # Damage can cost the root, or the joints that say how it is turned.
    facing = quat.swing_between((1, 0, 0), leftward(body, places) * (1, 0, 1))
    has_sides = is_there[:, body.children[0]].sum(axis=1) >= min(len(body.children[0]), 2)
    if given is None and not has_sides.all():
        world[~has_sides, 0] = _held(facing, np.isfinite(facing[:, 0]), UNTURNED)[~has_sides]
    centres = np.nanmean(places, axis=1)
    shift = _held(places[:, 0] - centres, is_there[:, 0], np.zeros(3))
    places[:, 0] = centres + shift
    local = to_local(parents, world)
    for joint, parent in enumerate(parents[1:], 1):
        held = multiply(world[:, parent], _held(local[:, joint], is_known[:, joint], UNTURNED))
        world[:, joint] = np.where(is_known[:, [joint]], world[:, joint], held)
        bone = rotate(inverse(world[:, parent]), places[:, joint] - places[:, parent])
        bone = _held(bone, is_there[:, joint], offsets[joint])
        places[:, joint] = places[:, parent] + rotate(world[:, parent], bone)
    return places, world, offsets


def _held(values: Array, is_known: Array, otherwise: Array) -> Array:
    """Each row that is not known repeats the last that is, or else the first."""
    if not is_known.any():
        return np.tile(otherwise, (len(values), 1))
    rows = np.where(is_known, np.arange(len(values)), is_known.argmax())
    return np.asarray(values[np.maximum.accumulate(rows)])


@contextmanager
def token_sources(path: Path, strict: bool = True) -> Iterator[Any]:
    """What the decoder takes. A DataError in the block gets the path's name.

    Unless `strict`, an unfinished, damaged or outdated run gives the records that can be read.
    """
    is_piped = path == STANDARD_INPUT
    with named("standard input" if is_piped else path):
        with _survived(path, strict):
            if not is_piped and (fault := outdated(path)):
                raise DataError(fault)
        if path.is_dir():
            yield _folder_records(path, strict)
        elif record_kind(path) or path.suffix == ".parquet" or _has_key(path, "token_str"):
            yield _records(path, strict)
        elif _has_key(path, "text"):  # as the rows of `export text` do
            yield ({"token_str": row["text"], "text": True} for row in _rows(path, "text", strict))
        else:
            with nullcontext(sys.stdin.buffer) if is_piped else path.open("rb") as file:
                # Tags are ASCII, so a bad byte in the prose around them does no harm.
                yield io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")


@contextmanager
def _survived(path: Path, strict: bool) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if strict:
            raise DataError(str(error).removesuffix(_ADVICE) + _ADVICE) from error
        log.warning("warning: %s: %s", path, error)


def _has_key(path: Path, key: str) -> bool:
    """Whether it is JSONL whose first row has this key, even if that row is broken."""
    with suppress(DataError):
        for number, line in json_lines(path) if ".jsonl" in path.suffixes else ():
            with suppress(DataError):
                return key in parse_record(line, number)
            return f'"{key}":'.encode() in line
    return False


def _rows(file: Path, key: str, strict: bool) -> Iterator[dict[str, Any]]:
    with _survived(file, strict):
        for number, line in json_lines(file):
            with _survived(file, strict):
                if not isinstance((row := parse_record(line, number, key))[key], str):
                    raise line_error(number, f"`{key}` is {row[key]!r:.40}, not text")
                yield row


def _records(file: Path, strict: bool) -> Iterator[dict[str, Any]]:
    if (kind := record_kind(file)) not in ("tokens", None):
        raise DataError(f"it holds {kind}, not tokens")
    if file.suffix == ".parquet":
        return chain.from_iterable(read_tokens(file))
    return _rows(file, "token_str", strict)


def _folder_records(folder: Path, strict: bool) -> Iterator[dict[str, Any]]:
    names = []
    for path in sorted(path.relative_to(folder) for path in folder.rglob("*")):
        if path.name == STATE_FOLDER and path.parts[1:]:
            raise DataError(f"it holds a run in {path.parent}. Give one run's own folder")
        is_hidden = any(name.startswith(STATE_FOLDER) for name in path.parts[:-1])
        if not is_hidden and record_stem(path.name, "tokens") is not None:
            names.append(path.as_posix())
    if not names:
        raise DataError("it has no token files. Give the output of `posetok run` or `tokenize`")
    for name in names:
        with nullcontext() if strict else _survived(folder, strict), named(name):
            for record in _records(folder / name, strict):
                record.setdefault("video_id", record_stem(name, "tokens") or name)
                yield record


def timeline(tokens: Tokens, **options: Any) -> Array:
    """The one video of `timelines`, as float32 (T, J, 3): metres, +y up, NaN where not seen."""
    if len(found := list(islice(timelines(tokens, **options), 2))) != 1:
        what = "several videos or documents. Use posetok.timelines" if found else "no motion"
        raise DataError(f"the tokens hold {what}")
    return found[0][1]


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
) -> Iterator[tuple[str | None, Array]]:
    """Each video's id or document's number, or None if there is but one, and its `timeline`.

    `tokens` is whatever `decode` takes. The options work as the flags of `posetok decode` do.
    """
    if not isinstance(restore_from, str | os.PathLike | Track | None):
        raise UsageError(
            f"restore_from takes the path of a file, or a track; got {type(restore_from).__name__}."
            " To restore records from their own side columns, give restore=True"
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
        try:
            self.fps = parse_rate(self.fps)
        except ValueError as error:
            raise UsageError(f"fps: {error}") from error
        if self.up not in get_args(Axis):
            raise UsageError(f"up must be one of {', '.join(get_args(Axis))}, got {self.up!r}")
        self.decoded_up: Axis = self.up if self.person is None else "+y"  # of the batches
        self._person: Any = cache(partial(_opening_poses, self.person, self.settings))

    def batches(self, sources: Sources) -> Iterator[Decoded]:
        restore = self.restore and self.person is None
        batches = Decoder(self.strict, self.window_frames, restore, self.bodies).batches(sources)
        return batches if self.person is None else _put_on(batches, self._person, self.up)


def motions(sources: Any, how: Decoding, note: Note = lambda *_: None) -> Iterator[Named]:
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


def _documents(sources: Any, video_id: str | None, how: Decoding, note: Note) -> Iterator[Named]:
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


def carried(batch: Decoded, rows: slice = slice(None)) -> Array:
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
    all_places = turned(carried(whole, rows), how.decoded_up)
    kept = windows[firsts], offsets[firsts]  # for each frame, the first window that has it
    places, seen, weights = all_places[kept], seen[kept], seen[windows, offsets]
    if len(ids) < len(slots):  # A window counts most in its middle, and fades into the next.
        weights = weights * np.minimum(frames + 1, len(frames) - frames)[offsets, None]
        totals, sums = np.zeros(seen.shape), np.zeros(places.shape)
        np.add.at(totals, slots, weights)
        np.add.at(sums, slots, np.nan_to_num(all_places[windows, offsets]) * weights[..., None])
        np.divide(sums, totals[..., None], out=places, where=(seen := totals > 0)[..., None])

    motion, facts = Motion(whole.body, FPS, max(end, length), ids, places, seen), whole.facts[rows]
    if (turns := whole.channels.get("rotations")) is not None and np.isfinite(turns[rows]).any():
        motion = replace(motion, rotations=turned_rotations(turns[rows][kept], how.decoded_up))
    if how.restore or how.person is not None:
        own = next(filter(None, facts), {}) if how.person is None else {}
        motion = replace(motion, facts={"up": "+y", **own})
    elif (is_pinned := np.array([not each.get("travels", True) for each in facts])[kept[0]]).any():
        motion = motion.grounded(is_pinned)
    else:
        motion = replace(motion, has_floor=whole.grammar.continues)
    return resampled(motion, how.fps)


def _put_on(batches: Iterable[Decoded], person: Any, up: Axis) -> Iterator[Decoded]:
    """The batches, changed in place so that each document starts where the person does."""
    movers: dict[int, tuple[Callable[[Array], Array], Array]] = {}
    for batch in batches:
        given, places = turned(carried(batch), up), np.full_like(batch.poses, np.nan)
        for document in np.unique(batch.documents).tolist():
            rows = batch.documents == document
            if document not in movers and len(opening := _fullest(given[rows])):
                movers = {document: _mover(opening, person(batch.body), batch.body)}
            if document in movers:
                move, turn = movers[document]
                places[rows] = move(given[rows])
                if (rotations := batch.channels.get("rotations")) is not None:
                    rotations[rows] = multiply(turn, turned_rotations(rotations[rows], up))
        is_seen = np.isfinite(batch.poses)
        batch.valid &= ~(is_seen & np.isnan(places)).any(axis=(1, 3))
        batch.poses[:], batch.channels["bridged"] = np.where(is_seen, places, np.nan), places
        yield batch


def _mover(opening: Array, theirs: Array, body: Body) -> tuple[Callable[[Array], Array], Array]:
    """What gives poses their bones and brings `opening` to where they start, and its turn."""
    ours, lengths = (np.median(bone_lengths(p, body), axis=0) for p in (opening, theirs))
    ours = np.where(np.isnan(ours), body.lengths, ours)
    lengths = np.where(np.isnan(lengths), ours, lengths)
    legs = body.leg_joints or slice(None)
    stride = lengths[legs].sum() / ours[legs].sum()
    (x, _, z), (to_x, _, to_z) = (leftward(body, poses[0]) for poses in (opening, theirs))
    turn = quat.about((0, 1, 0), np.arctan2(z, x) - np.arctan2(to_z, to_x))

    def fitted(poses: Array) -> Array:
        flat = poses.reshape(-1, *poses.shape[-2:]).astype(float) * stride
        return rotate(turn, with_bones(flat, body, lengths)).reshape(poses.shape)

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
