"""The `compact` grammar: a knot is one token, the direction of a bone on a fixed grid."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, H36M17, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES
from posetok.codec.grammar import Evaluated, Grammar, Meanings, Parsed, State, TextReader
from posetok.codec.lexicon import JOINTS, NO_JOINT, Lexicon, LexiconState, Row, interpolate
from posetok.codec.text import (
    TAG_OR_WORD,
    Fault,
    Section,
    longest_in_order,
    shown,
    without_separator,
)
from posetok.errors import DataError

PARENTS, BONE_LENGTHS = H36M17.parents, H36M17.lengths
GRID_VERSION = 1
GRID_RADIUS = 2**14

# For each joint, the number of points in the grid of the bone that ends there.
_LEG, _TRUNK, _ARM = (1900, 5000, 5000), (3200, 3200, 1800, 1200), (1900, 3700, 2800)
GRID_SIZES = (0, *_LEG, *_LEG, *_TRUNK, *_ARM, *_ARM)
GRID_STARTS = np.cumsum([0, *GRID_SIZES[:-1]])  # of each joint's points in `all_points()`


@cache
def lattice(size: int) -> NDArray[np.int32]:
    """A Fibonacci lattice on a sphere, from +z to -z."""
    index = np.arange(size)
    # Starting a third of a step from each pole leaves smaller holes there than half a step.
    z = 1 - (6 * index + 2) / (3 * size - 1)
    angle = index * (np.pi * (3 - np.sqrt(5)))
    ring = np.sqrt(1 - z * z)
    exact = GRID_RADIUS * np.stack([ring * np.cos(angle), ring * np.sin(angle), z], axis=1)
    # No coordinate is near a half, so whole numbers come out the same from any sine and cosine.
    return np.rint(exact).astype(np.int32)


@cache
def all_points() -> NDArray[np.float64]:
    """Every joint's lattice, one after the other."""
    return np.concatenate([lattice(size) for size in GRID_SIZES[1:]], dtype=np.float64)


@cache
def neighbours(size: int, count: int) -> NDArray[np.int16]:
    """(size, count): the points around each point, with all whose cells touch its cell."""
    # The indices of neighbours differ by a Fibonacci number.
    steps = [1, 2]
    while steps[-1] ** 2 < 9 * size:
        steps.append(steps[-1] + steps[-2])
    others = np.arange(size)[:, None] + np.concatenate([steps, np.negative(steps)])
    distances = sum(
        np.square(axis.take(others, mode="clip") - axis[:, None]) for axis in lattice(size).T
    )
    # The index rides in the key, so that ties fall the same way in any sort.
    keys = np.where((others >= 0) & (others < size), distances * np.int64(size) + others, 2**62)
    return (np.sort(keys, axis=1)[:, :count] % size).astype(np.int16)


# A window's last knot has tokens of its own, so that a window cut short always shows.
# The bone with the smallest grid goes last, as that makes them cheapest.
LAST_JOINT = JOINTS.index("head_top")
JOINT_ORDER = (*(joint for joint in range(1, len(JOINTS)) if joint != LAST_JOINT), LAST_JOINT)
PLACES = {joint: place for place, joint in enumerate(JOINT_ORDER)}

NO_KNOT = -1
OTHER, KNOT, END, AT, HEADER = range(5)  # the kinds of token


def header(window_frames: int) -> str:
    return f"<compact{GRID_VERSION}_w{window_frames}>"


def _after(kind: int, joint: int) -> list[tuple[int, int]]:
    if kind != KNOT:
        fixed = {OTHER: (HEADER, NO_JOINT), HEADER: (KNOT, JOINT_ORDER[0]), END: (OTHER, NO_JOINT)}
        return [fixed.get(kind, (KNOT, joint))]
    bones = JOINT_ORDER[PLACES[joint] :][:2]  # this one, and the next
    ends = [(END, LAST_JOINT)] if LAST_JOINT in bones else []
    return [(AT, joint), *((KNOT, bone) for bone in bones), *ends]


@cache
def lexicon() -> Lexicon:
    last, bones = JOINTS[LAST_JOINT], list(enumerate(JOINTS))[1:]
    rows = [(f"<{name}_d_{n}>", KNOT, j, n) for j, name in bones for n in range(GRID_SIZES[j])]
    rows += [(f"<{last}_end_{n}>", END, LAST_JOINT, n) for n in range(GRID_SIZES[LAST_JOINT])]
    # Each further frame brings one more inner time, so a longer window only ever appends.
    for frames in range(MIN_WINDOW_FRAMES, MAX_WINDOW_FRAMES + 1):
        if time := frames - 2:
            rows += [(f"<{name}_at_{time}>", AT, joint, time) for joint, name in bones]
        rows.append((header(frames), HEADER, NO_JOINT, frames))
    return Lexicon(rows, OTHER, _after)


@dataclass(frozen=True)
class Directions:
    """The knots of a batch of windows."""

    # (N, 17, W): a point of the joint's grid, or NO_KNOT. The pelvis has none, nor has a bone
    # that could not be read. A still bone has one, at frame 0; any other has one at each end.
    points: NDArray[np.int16]
    is_timed: Any = None  # shaped like `points`: the knots that are written with a time token

    @property
    def is_knot(self) -> NDArray[np.bool_]:
        return self.points != NO_KNOT

    def poses(self) -> NDArray[np.float32]:
        """What a decoder gets: (N, W, 17, 3), NaN at and below a bone without knots."""
        count, _, frames = self.points.shape
        points = self.points[:, 1:].copy()
        missing = points[..., 0] == NO_KNOT
        points[missing, 0] = 0
        points[..., -1] = np.where(points[..., -1] == NO_KNOT, points[..., 0], points[..., -1])
        is_knot = points != NO_KNOT
        rows = (points + GRID_STARTS[1:, None])[is_knot]
        curves = interpolate(is_knot.reshape(-1, frames), all_points()[rows])
        squares = curves * curves
        lengths = np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
        # Between opposite knots, which a model may write, a curve can pass through the origin.
        curves[lengths < 1] = 0, 0, 1
        bones = (curves / lengths.clip(1)[..., None]).reshape(count, len(JOINTS) - 1, frames, 3)
        bones[missing] = np.nan

        joints = np.zeros((count, len(JOINTS), frames, 3))
        for joint in range(1, len(JOINTS)):
            joints[:, joint] = joints[:, PARENTS[joint]] + BONE_LENGTHS[joint] * bones[:, joint - 1]
        return joints.swapaxes(1, 2).astype(np.float32, "C")

    def token_ids(self) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All the windows' ids in a row, and the (N + 1) offsets at which windows start."""
        (count, _, frames), id_of = self.points.shape, lexicon().id_of
        window, place, time = np.nonzero(self.is_knot[:, JOINT_ORDER])
        joint: Any = np.array(JOINT_ORDER)[place]
        points, timed = self.points[window, joint, time], self.is_timed[window, joint, time]
        at = np.cumsum(1 + timed) + window
        last = np.searchsorted(window, np.arange(count), side="right") - 1
        offsets = np.concatenate([[0], at[last] + 1])

        ids = np.full(offsets[-1], id_of[HEADER, NO_JOINT, frames])
        ids[at], ids[at[last]] = id_of[KNOT, joint, points], id_of[END, LAST_JOINT, points[last]]
        ids[at[timed] - 1] = id_of[AT, joint[timed], time[timed]]
        return ids, offsets


def parse_window(tokens: Sequence[str], frames: int) -> tuple[NDArray[np.int16], list[Fault]]:
    """Turn the tokens after a header into one window of `Directions.points`.

    A bone with a fault gets no knots. A fault's place counts tokens.
    """
    words = lexicon()
    rows = [words.rows[words.ids.get(token, Lexicon.FOREIGN)] for token in tokens]
    places = {index: PLACES[row[2]] for index, row in enumerate(rows) if row[2] != NO_JOINT}
    kept = longest_in_order(places)
    runs = {place: list(run) for place, run in groupby(kept, places.__getitem__)}
    faults, spoiled = _strays(rows, tokens, places, kept)

    points = np.full((len(JOINTS), frames), NO_KNOT, np.int16)
    if not kept or rows[kept[-1]][1] != END:
        faults.append(Fault(len(tokens), None, "the window is cut short: it lacks its end token"))
        # The last bone that began may have had more knots to come, and the rest never began.
        spoiled.update(range(max(runs, default=0), len(JOINT_ORDER)))
    position = 0
    for place, joint in enumerate(JOINT_ORDER):
        run = runs.get(place, [])
        if place not in spoiled:
            try:
                for time, point in _knots([rows[index] for index in run], frames):
                    points[joint, time] = point
            except DataError as error:
                faults.append(Fault(position, None, f"{JOINTS[joint]} {error}"))
        position = run[-1] + 1 if run else position
    return points, sorted(faults)


def _knots(run: list[Row], frames: int) -> list[tuple[int, int]]:
    """One bone's (time, point) pairs."""
    if not run:
        raise DataError("is missing")
    points: list[int] = []
    anchors = [(0, 0)]  # (knot, time)
    for _, kind, _, value in run:
        if kind == AT:
            anchors.append((len(points), value))
        else:
            points.append(value)
    if any(kind == END for _, kind, _, _ in run[:-1]):
        raise DataError("goes on after the window's end")
    if len(run) == len(points) == 1:
        return [(0, points[0])]
    anchors.append((len(points) - 1, frames - 1))

    times = [0]
    for (first, start), (last, end) in pairwise(anchors):
        steps, span = last - first, end - start
        if steps <= 0:
            raise DataError("has a time that is not followed by an inner knot")
        if span < steps:
            raise DataError("has times that do not rise, or more knots than frames")
        times += [start + (2 * step * span + steps) // (2 * steps) for step in range(1, steps + 1)]
    return list(zip(times, points, strict=True))


def _strays(
    rows: list[Row], tokens: Sequence[str], places: dict[int, int], kept: list[int]
) -> tuple[list[Fault], set[int]]:
    """A fault for each token that was not kept, and the bones whose knot it may have replaced."""
    faults: list[Fault] = []
    spoiled: set[int] = set()
    for before, after in pairwise([-1, *kept, len(tokens)]):
        for index in range(before + 1, after):
            why = "is out of place" if index in places else "is not a token of this grammar"
            faults.append(Fault(index, None, f"{tokens[index][:60]} {why}"))
        if after - before == 1 or (before in places and rows[before][1] == END):
            continue
        low, high = places.get(before, -1), places.get(after, len(JOINT_ORDER))
        absent = range(low + 1, high)
        spoiled.update(absent if len(absent) == after - before - 1 else range(low, high + 1))
        # Of two tokens that disagree about the order, the one that was kept may be the wrong one.
        if after - before == 2 and (stray := places.get(before + 1)) in (low - 1, high + 1):
            spoiled.update((low - 1, low) if stray == low - 1 else (high, high + 1))
    return faults, spoiled


HEADER_START, END_START = "<compact", f"<{JOINTS[LAST_JOINT]}_end_"

TOKEN_PATTERN = rf"<(?:{'|'.join(JOINTS)})_(?:d|at|end)_[^<>\s]*>"
HEADER_PATTERN = rf"{HEADER_START}\d+_w\d+>"
_END = rf"{END_START}[^<>\s]*>"
_LAST_BONES = rf"<(?:{JOINTS[JOINT_ORDER[-2]]}|{JOINTS[LAST_JOINT]})_"
_TO_ANOTHER_END = rf"(?:\s*{_LAST_BONES}[^<>\s]*>)*?\s*{_END}"
# An end token with more of the window after it is a stray, which may stand where a knot was.
WINDOW_PATTERN = (
    rf"{HEADER_PATTERN}(?:[^<]++|(?!{_LAST_BONES}|{HEADER_PATTERN})<|{_END}(?=\s*{TOKEN_PATTERN}))*+"
    rf"(?:[^<]++|(?!{END_START}|{HEADER_PATTERN})<|{_END}(?={_TO_ANOTHER_END}))*+(?:{_END})?"
)

_TOKEN = re.compile(TOKEN_PATTERN)


class CompactReader(TextReader):
    token = f"{TOKEN_PATTERN}|{HEADER_PATTERN}"
    mark = HEADER_START
    opening = HEADER_PATTERN
    boundary = f"(?={HEADER_PATTERN})"

    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        pieces = re.compile(f"{WINDOW_PATTERN}|{self.any_token.pattern}")
        return [list(self._windows(pieces.finditer(section.text))) for section in sections]

    def _windows(self, pieces: Iterator[re.Match[str]]) -> Iterator[Parsed]:
        in_headless = False
        for piece in pieces:
            text, start = piece[0], piece.start()
            if text.startswith(HEADER_START):
                yield self._window(without_separator(text), start)
            elif not in_headless:
                message = f"expected a header such as {header(8)}, got {shown(text)}"
                yield Parsed(faults=[Fault(start, None, message)])
            in_headless = not text.startswith((HEADER_START, END_START))

    def _window(self, text: str, start: int) -> Parsed:
        first, *tokens = TAG_OR_WORD.findall(text)
        _, kind, _, frames = lexicon().rows[lexicon().ids.get(first, Lexicon.FOREIGN)]
        if kind != HEADER:
            known = f"{header(MIN_WINDOW_FRAMES)} to {header(MAX_WINDOW_FRAMES)}"
            return Parsed(faults=[Fault(start, None, f"{shown(first)} is not one of {known}")])
        while tokens and not _TOKEN.match(tokens[-1]):  # prose after a window that is cut short
            tokens.pop()
        points, faults = parse_window(tokens, frames)
        if not faults:
            return Parsed(self.of(frames), FPS, evaluate, points, (True,) * len(JOINTS), (), start)

        starts = [start + tag.start() for tag in TAG_OR_WORD.finditer(text)]
        placed = [Fault(starts[min(at + 1, len(tokens))], None, why) for at, _, why in faults]
        valid = [True]
        for joint in range(1, len(JOINTS)):
            valid.append(valid[PARENTS[joint]] and bool(points[joint, 0] != NO_KNOT))
        valid[0] = any(valid[1:])  # the pelvis has no tokens, so alone it says nothing
        return Parsed(self.of(frames), FPS, evaluate, points, valid, placed, start)


def evaluate(points: list[Any], _: Grammar) -> Evaluated:
    directions = Directions(np.stack(points))
    return Evaluated(directions.poses(), directions.is_knot)


class CompactState(LexiconState):
    _free = 0  # the earliest frame that the bone's next knot can have
    _owed = 0  # knots: a time is followed by its own and, being inner, by another

    def _numbers(self, kind: int, joint: int) -> slice:
        if kind == HEADER:
            return slice(self._frames, self._frames + 1)
        if kind == AT:
            return slice(self._free, self._frames - 1)
        if joint != self._slot[1]:
            return slice(0 if self._owed else GRID_SIZES[joint])
        # The last bone keeps the last frame for the token that ends the window.
        has_room = kind == END or self._free < self._frames - (joint == LAST_JOINT)
        return slice(GRID_SIZES[joint] if has_room else 0)

    def _advance(self, kind: int, joint: int, number: int) -> None:
        if kind == AT:
            self._free, self._owed = number, 2
        elif joint == self._slot[1]:
            self._free, self._owed = self._free + 1, max(self._owed - 1, 0)
        else:
            self._free = 1


class CompactGrammar(Grammar):
    name = "compact"
    reader = CompactReader
    needs_canonical_bones = True
    knot_end = r"_(d|end)_\d+>"

    def _tokens(self) -> Sequence[str]:
        return lexicon().tags[: lexicon().id_of[HEADER, NO_JOINT, self.window_frames] + 1]

    def quantisation(self) -> dict[str, Any]:
        return {
            "grid_version": GRID_VERSION,
            "grid_radius": GRID_RADIUS,
            "grid_sizes": GRID_SIZES,
            "bone_lengths_m": self.body.lengths,
        }

    def start(self, unseen: bool = False) -> State:
        return CompactState(self, lexicon())

    def meanings(self) -> Meanings:
        kinds, joints, numbers = lexicon().described[:, : len(self.vocabulary)].astype(np.int64)
        points = all_points().take(GRID_STARTS[joints] + numbers, axis=0)
        places = points / GRID_RADIUS * np.take(BONE_LENGTHS, joints)[:, None]
        places[(kinds != KNOT) & (kinds != END)] = 0
        places[kinds == AT, 0] = numbers[kinds == AT] / self.window_frames
        return Meanings(joints, np.where(kinds == HEADER, OTHER, kinds), places)
