"""One body's motion on a timeline. Only frames with a pose are stored, so gaps cost nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import ceil, floor
from typing import Any

import numpy as np

from posetok.body.body import Body
from posetok.body.kinematics import estimate_rotations, leftward, to_local
from posetok.body.rotations import (
    UNTURNED,
    Array,
    inverse,
    multiply,
    norm,
    normalized,
    rotate,
    slerp,
    swing_between,
)
from posetok.errors import DataError
from posetok.pose.track import MAX_TRACK_FRAMES, Facts

BLOCK_FRAMES = 4096
_SLACK = 1e-6  # in seconds: a time this near to a frame falls on it


@dataclass(frozen=True)
class Motion:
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
        found = np.ma.masked_invalid(norm(places - places[:, self.body.parents]))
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
        places[rows] = _between(motion.body, *ends, shares[rows, None])
    turns = None if turns is None else slerp(turns[low], turns[high], shares).astype(turns.dtype)
    motion = replace(motion, fps=fps, frames=frames, frame_ids=ids, places=places, seen=seen)
    return replace(motion, rotations=turns).only(seen.any(axis=1))


def _between(body: Body, low: Array, high: Array, share: Array) -> Array:
    """The root moves in a straight line, and bones turn without getting shorter on the way."""
    straight = low + (high - low) * share
    bones, first, last = (poses - poses[:, body.parents] for poses in (straight, low, high))
    length = norm(first)[..., None] * (1 - share) + norm(last)[..., None] * share
    shifts = np.nan_to_num(normalized(bones) * length - bones)
    for joint, parent in enumerate(body.parents):
        shifts[:, joint] += shifts[:, parent]
    return np.where(share > 0, straight + shifts, low)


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
    facing = swing_between((1, 0, 0), leftward(body, places) * (1, 0, 1))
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
