"""The `compact` grammar: a knot is one token, the direction of a bone on a fixed grid.

The grids are part of the format, and trained embeddings depend on the order of the vocabulary.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, H36M17, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES
from posetok.codec.grammar import (
    AGENT_CLOSE,
    AGENT_OPEN,
    Evaluated,
    Grammar,
    Meanings,
    Method,
    Parsed,
    State,
    TextReader,
)
from posetok.codec.pchip import interpolate
from posetok.codec.text import (
    TAG_OR_WORD,
    Fault,
    Section,
    longest_in_order,
    shown,
    without_separator,
)
from posetok.errors import DataError

JOINTS, PARENTS, BONE_LENGTHS = H36M17.joints, H36M17.parents, H36M17.lengths
JOINT_COUNT = len(JOINTS)

GRID_VERSION = 1
GRID_RADIUS = 2**14

_SIZES = {
    "hip": 1900,
    "knee": 5000,
    "ankle": 5000,
    "spine": 3200,
    "thorax": 3200,
    "nose": 1800,
    "head_top": 1200,
    "shoulder": 1900,
    "elbow": 3700,
    "wrist": 2800,
}
# Indexed by joint: the number of points in the grid of the bone that ends there.
GRID_SIZES = (0, *(_SIZES[joint.removeprefix("l_").removeprefix("r_")] for joint in JOINTS[1:]))
# Where each joint's points start in `all_points()`.
GRID_STARTS = tuple(sum(GRID_SIZES[:joint]) for joint in range(len(JOINTS)))


def exact_lattice(size: int) -> NDArray[np.float64]:
    """A Fibonacci lattice on a sphere, from +z to -z."""
    index = np.arange(size)
    # Starting a third of a step from each pole leaves smaller holes there than half a step.
    z = 1 - (6 * index + 2) / (3 * size - 1)
    angle = index * (np.pi * (3 - np.sqrt(5)))
    ring = np.sqrt(1 - z * z)
    return GRID_RADIUS * np.stack([ring * np.cos(angle), ring * np.sin(angle), z], axis=1)


@cache
def lattice(size: int) -> NDArray[np.int32]:
    # No coordinate is near a half, so whole numbers come out the same from any sine and cosine.
    return np.rint(exact_lattice(size)).astype(np.int32)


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
JOINT_ORDER = (*(joint for joint in range(1, JOINT_COUNT) if joint != LAST_JOINT), LAST_JOINT)

FIRST_KNOT_ID = 2  # a knot's id is this plus its row in `grid.all_points()`
FIRST_END_ID = FIRST_KNOT_ID + sum(GRID_SIZES)
FIRST_HEADER_ID = FIRST_END_ID + GRID_SIZES[LAST_JOINT]


def header(window_frames: int) -> str:
    return f"<compact{GRID_VERSION}_w{window_frames}>"


@cache
def compact_vocabulary(window_frames: int = MAX_WINDOW_FRAMES) -> tuple[str, ...]:
    """Every token for windows up to this length; a token's id is its index."""
    tokens = [AGENT_OPEN, AGENT_CLOSE]
    for joint, size in zip(JOINTS, GRID_SIZES, strict=True):
        tokens += [f"<{joint}_d_{point}>" for point in range(size)]
    tokens += [f"<{JOINTS[LAST_JOINT]}_end_{point}>" for point in range(GRID_SIZES[LAST_JOINT])]
    tokens.append(header(MIN_WINDOW_FRAMES))
    # Each further frame brings one more inner time, so a longer window only ever appends.
    for frames in range(MIN_WINDOW_FRAMES + 1, window_frames + 1):
        tokens += [f"<{joint}_at_{frames - 2}>" for joint in JOINTS[1:]]
        tokens.append(header(frames))
    return tuple(tokens)


def header_id(window_frames: int) -> int:
    return FIRST_HEADER_ID + JOINT_COUNT * (window_frames - MIN_WINDOW_FRAMES)


def time_id(joint: Any, time: Any) -> Any:
    """The id of an inner time, from 1. Arrays work too."""
    return FIRST_HEADER_ID + JOINT_COUNT * (time - 1) + joint


NO_KNOT = -1
KNOT, END, AT = 1, 2, 3  # the kinds of token


@dataclass(frozen=True)
class Directions:
    """The knots of a batch of windows."""

    # (N, 17, W): a point of the joint's grid, or NO_KNOT. The pelvis has none, nor has a bone
    # that could not be read. A still bone has one, at frame 0; any other has one at each end.
    points: NDArray[np.int16]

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
        rows = (points + np.array(GRID_STARTS[1:])[:, None])[is_knot]
        curves = interpolate(is_knot.reshape(-1, frames), all_points()[rows])
        bones = _unit(curves).reshape(count, JOINT_COUNT - 1, frames, 3)
        bones[missing] = np.nan

        joints = np.zeros((count, JOINT_COUNT, frames, 3))
        for joint in range(1, JOINT_COUNT):
            joints[:, joint] = joints[:, PARENTS[joint]] + BONE_LENGTHS[joint] * bones[:, joint - 1]
        return joints.swapaxes(1, 2).astype(np.float32, "C")

    def token_ids(self, is_timed: NDArray[np.bool_]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All the windows' ids in a row, and the (N + 1) offsets at which windows start.

        `is_timed`, shaped like `points`, marks the knots that need a time token.
        """
        count, _, frames = self.points.shape
        window, place, time = np.nonzero(self.is_knot[:, JOINT_ORDER])
        joint: Any = np.array(JOINT_ORDER)[place]
        points, timed = self.points[window, joint, time], is_timed[window, joint, time]
        at = np.cumsum(1 + timed) + window
        last = np.searchsorted(window, np.arange(count), side="right") - 1
        offsets = np.concatenate([[0], at[last] + 1])

        ids = np.empty(offsets[-1], np.int32)
        ids[offsets[:-1]] = header_id(frames)
        ids[at] = FIRST_KNOT_ID + np.array(GRID_STARTS)[joint] + points
        ids[at[last]] = FIRST_END_ID + points[last].astype(np.int32)
        ids[at[timed] - 1] = time_id(joint[timed], time[timed])
        return ids, offsets


def _unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    squares = vectors * vectors
    lengths = np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
    # Between opposite knots, which a model may write, a curve can pass through the origin.
    vanishes = lengths < 1
    vectors[vanishes], lengths[vanishes] = (0, 0, 1), 1
    return vectors / lengths[..., None]


class _Meaning(NamedTuple):
    place: int  # of the bone in JOINT_ORDER
    kind: int
    value: int


def parse_window(tokens: Sequence[str], frames: int) -> tuple[NDArray[np.int16], list[Fault]]:
    """Turn the tokens after a header into one window of `Directions.points`.

    A bone with a fault gets no knots. A window without faults is well formed. A fault's
    place counts tokens.
    """
    meanings = list(map(_meanings().get, tokens))
    known = {index: meaning for index, meaning in enumerate(meanings) if meaning}
    kept = longest_in_order({index: meaning.place for index, meaning in known.items()})
    runs = {place: list(run) for place, run in groupby(kept, lambda index: known[index].place)}
    faults, spoiled = _strays(tokens, known, kept)

    points = np.full((JOINT_COUNT, frames), NO_KNOT, np.int16)
    if not kept or known[kept[-1]].kind != END:
        faults.append(
            Fault(len(tokens), None, "the window is cut short: it has no <head_top_end_N>")
        )
        # The last bone that began may have had more knots to come, and the rest never began.
        spoiled.update(range(max(runs, default=0), len(JOINT_ORDER)))
    position = 0
    for place, joint in enumerate(JOINT_ORDER):
        run = runs.get(place, [])
        if place not in spoiled:
            try:
                for time, point in _knots([known[index] for index in run], frames):
                    points[joint, time] = point
            except DataError as error:
                faults.append(Fault(position, None, f"{JOINTS[joint]} {error}"))
        position = run[-1] + 1 if run else position
    return points, sorted(faults)


def _knots(run: list[_Meaning], frames: int) -> list[tuple[int, int]]:
    """One bone's (time, point) pairs."""
    if not run:
        raise DataError("is missing")
    points: list[int] = []
    anchors = [(0, 0)]  # (knot, time)
    for _, kind, value in run:
        if kind == AT:
            anchors.append((len(points), value))
        else:
            points.append(value)
    if any(meaning.kind == END for meaning in run[:-1]):
        raise DataError("goes on after the window's end")
    if len(run) == len(points) == 1:
        return [(0, points[0])]
    anchors.append((len(points) - 1, frames - 1))

    times = [0]
    for (first, start), (last, end) in pairwise(anchors):
        steps, span = last - first, end - start
        if steps <= 0:
            raise DataError("has a time that is not followed by an inner knot")
        if span <= 0:
            raise DataError(f"has times that do not rise within a window of {frames} frames")
        if span < steps:
            raise DataError(f"has more knots than frames from time {start} to {end}")
        times += [start + (2 * step * span + steps) // (2 * steps) for step in range(1, steps + 1)]
    return list(zip(times, points, strict=True))


def _strays(
    tokens: Sequence[str], known: dict[int, _Meaning], kept: list[int]
) -> tuple[list[Fault], set[int]]:
    """A fault for each token that was not kept, and the bones whose knot it may have replaced."""
    faults: list[Fault] = []
    spoiled: set[int] = set()
    for before, after in pairwise([-1, *kept, len(tokens)]):
        if after - before == 1:
            continue
        for index in range(before + 1, after):
            why = "is out of place" if index in known else "is not a token of this grammar"
            faults.append(Fault(index, None, f"{tokens[index][:60]} {why}"))
        if before in known and known[before].kind == END:
            continue
        low = known[before].place if before in known else -1
        high = known[after].place if after in known else len(JOINT_ORDER)
        absent = range(low + 1, high)
        spoiled.update(absent if len(absent) == after - before - 1 else range(low, high + 1))
        # Of two tokens that disagree about the order, the one that was kept may be the wrong one.
        if after - before == 2 and (stray := known.get(before + 1)):
            spoiled.update(range(low - 1, low + 1) if stray.place == low - 1 else ())
            spoiled.update(range(high, high + 2) if stray.place == high + 1 else ())
    return faults, spoiled


@cache
def described_ids() -> NDArray[np.int64]:
    """Rows of kind, joint, and point or time, by id. Only knots and times have a joint."""
    kind, joint, number = table = np.zeros((3, len(compact_vocabulary())), np.int64)
    joint[:] = -1
    for each in JOINT_ORDER:
        points, times = np.arange(GRID_SIZES[each]), np.arange(1, MAX_WINDOW_FRAMES - 1)
        groups = [(KNOT, FIRST_KNOT_ID + GRID_STARTS[each] + points, points)]
        groups += [(END, FIRST_END_ID + points, points)] * (each == LAST_JOINT)
        for own, ids, numbers in (*groups, (AT, time_id(each, times), times)):
            kind[ids], joint[ids], number[ids] = own, each, numbers
    return table


@cache
def _meanings() -> dict[str, _Meaning]:
    rows = zip(compact_vocabulary(), *described_ids().tolist(), strict=True)
    return {tag: _Meaning(JOINT_ORDER.index(j), kind, n) for tag, kind, j, n in rows if kind}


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
_ALL_VALID = (True,) * len(JOINTS)
_FRAMES = {header(frames): frames for frames in range(MIN_WINDOW_FRAMES, MAX_WINDOW_FRAMES + 1)}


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
        if not (frames := _FRAMES.get(first)):
            known = f"{header(MIN_WINDOW_FRAMES)} to {header(MAX_WINDOW_FRAMES)}"
            return Parsed(faults=[Fault(start, None, f"{shown(first)} is not one of {known}")])
        while tokens and not _TOKEN.match(tokens[-1]):  # prose after a window that is cut short
            tokens.pop()
        points, faults = parse_window(tokens, frames)
        if not faults:
            return Parsed(self.of(frames), FPS, evaluate, points, _ALL_VALID, (), start)

        starts = [start + tag.start() for tag in TAG_OR_WORD.finditer(text)]
        placed = [Fault(starts[min(at + 1, len(tokens))], None, why) for at, _, why in faults]
        valid = [True]
        for joint in range(1, len(JOINTS)):
            valid.append(valid[PARENTS[joint]] and bool(points[joint, 0] != NO_KNOT))
        if sum(valid) == 1:  # the pelvis has no tokens, so alone it says nothing
            return Parsed(self.of(frames), FPS, faults=placed, start=start)
        return Parsed(self.of(frames), FPS, evaluate, points, valid, placed, start)


def evaluate(points: list[Any], _: Grammar) -> Evaluated:
    directions = Directions(np.stack(points))
    return Evaluated(directions.poses(), directions.is_knot)


_KNOT_IDS = [
    range(FIRST_KNOT_ID + start, FIRST_KNOT_ID + start + size)
    for start, size in zip(GRID_STARTS, GRID_SIZES, strict=True)
]
_END_IDS = range(FIRST_END_ID, FIRST_HEADER_ID)


class CompactState(State):
    def __init__(self, grammar: Grammar) -> None:
        self._vocabulary, self._frames = grammar.vocabulary, grammar.window_frames
        self._place = -1  # of the current bone in JOINT_ORDER; -1 before the first
        self._free = 0  # the earliest frame that the bone's next knot can have
        self._owed = 0  # knots: a time is followed by its own and, being inner, by another

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.zeros(len(self._vocabulary), np.bool_)
        for ids in self._choices():
            mask[ids.start : ids.stop : ids.step] = True
        return mask

    def push(self, token_id: int) -> None:
        token_id = int(token_id)
        if not any(token_id in ids for ids in self._choices()):
            raise self.refusal(self._vocabulary, token_id)
        joint = JOINT_ORDER[self._place]
        if self.between_windows:
            self.between_windows, self._place = False, -1
        elif token_id in _END_IDS:
            self.between_windows, self._owed, self.windows = True, 0, self.windows + 1
        elif token_id > FIRST_HEADER_ID:
            self._free, self._owed = self._free + self._times(joint).index(token_id), 2
        elif token_id in _KNOT_IDS[joint]:
            self._free, self._owed = self._free + 1, max(self._owed - 1, 0)
        else:
            self._place, self._free = self._place + 1, 1

    def _choices(self) -> list[range]:
        if self.between_windows:
            return [range(header_id(self._frames), header_id(self._frames) + 1)]
        if self._place < 0:
            return [_KNOT_IDS[JOINT_ORDER[0]]]
        joint = JOINT_ORDER[self._place]
        if self._owed == 2:
            return [_KNOT_IDS[joint]]
        choices = [self._times(joint)]
        # The last bone keeps the last frame for the token that ends the window.
        if self._free < self._frames - (joint == LAST_JOINT):
            choices.append(_KNOT_IDS[joint])
        if joint == LAST_JOINT:
            choices.append(_END_IDS)
        elif not self._owed:
            following = JOINT_ORDER[self._place + 1]
            choices += [_KNOT_IDS[following], *[_END_IDS] * (following == LAST_JOINT)]
        return choices

    def _times(self, joint: int) -> range:
        """The ids of the inner times that are still free."""
        step = time_id(joint, 2) - time_id(joint, 1)
        return range(time_id(joint, self._free), time_id(joint, self._frames - 1), step)


class CompactGrammar(Grammar):
    name = "compact"
    reader = CompactReader
    needs_canonical_bones = True
    onnx_decoder = "posetok.codec.onnx:decode_compact"
    knot_end = r"_(d|end)_\d+>"

    def _tokens(self) -> Sequence[str]:
        return compact_vocabulary(self.window_frames)

    def quantisation(self) -> dict[str, Any]:
        return {
            "grid_version": GRID_VERSION,
            "grid_radius": GRID_RADIUS,
            "grid_sizes": GRID_SIZES,
            "bone_lengths_m": self.body.lengths,
        }

    def start(self, unseen: bool = False) -> CompactState:
        return CompactState(self)

    def meanings(self) -> Meanings:
        kinds, joints, numbers = described_ids()[:, : len(self.vocabulary)]
        points = all_points().take(np.take(GRID_STARTS, joints) + numbers, axis=0)
        places = points / GRID_RADIUS * np.take(BONE_LENGTHS, joints)[:, None]
        places[(kinds != KNOT) & (kinds != END)] = 0
        places[kinds == AT, 0] = numbers[kinds == AT] / self.window_frames
        return Meanings(joints, kinds, places)


COMPACT = Method(
    CompactGrammar,
    "posetok.codec.compact_search:CompactSearch",
    ("tolerance_mm", "max_cps"),
    max_cps=MAX_WINDOW_FRAMES,
    tolerance_mm=24.0,
    floor=(18.0, "its grid of directions alone can put a joint nearly 18 mm off"),
)
