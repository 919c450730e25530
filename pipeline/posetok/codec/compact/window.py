"""Read one window of the `compact` grammar, keeping every bone that damage did not touch."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.compact.grid import GRID_SIZES, GRID_STARTS, JOINT_COUNT, JOINTS
from posetok.codec.compact.knots import NO_KNOT
from posetok.codec.compact.vocabulary import (
    FIRST_END_ID,
    FIRST_KNOT_ID,
    JOINT_ORDER,
    LAST_JOINT,
    compact_vocabulary,
    time_id,
)
from posetok.codec.parsing.parsed import longest_in_order
from posetok.errors import DataError


class Fault(NamedTuple):
    token: int  # index into the tokens that were given; their number if it is at the end
    message: str


class _Meaning(NamedTuple):
    place: int  # of the bone in JOINT_ORDER
    kind: str  # "knot", "end" or "time"
    value: int


def parse_window(tokens: Sequence[str], frames: int) -> tuple[NDArray[np.int16], list[Fault]]:
    """Turn the tokens after a header into one window of `Directions.points`.

    A bone with a fault gets no knots. A window without faults is well formed.
    """
    meanings = list(map(_meanings().get, tokens))
    known = {index: meaning for index, meaning in enumerate(meanings) if meaning}
    kept = longest_in_order({index: meaning.place for index, meaning in known.items()})
    runs = {place: list(run) for place, run in groupby(kept, lambda index: known[index].place)}
    faults, spoiled = _strays(tokens, known, kept)

    points = np.full((JOINT_COUNT, frames), NO_KNOT, np.int16)
    if not kept or known[kept[-1]].kind != "end":
        faults.append(Fault(len(tokens), "the window is cut short: it has no <head_top_end_N>"))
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
                faults.append(Fault(position, f"{JOINTS[joint]} {error}"))
        position = run[-1] + 1 if run else position
    return points, sorted(faults)


def _knots(run: list[_Meaning], frames: int) -> list[tuple[int, int]]:
    """One bone's (time, point) pairs."""
    if not run:
        raise DataError("is missing")
    points: list[int] = []
    anchors = [(0, 0)]  # (knot, time)
    for _, kind, value in run:
        if kind == "time":
            anchors.append((len(points), value))
        else:
            points.append(value)
    if any(meaning.kind == "end" for meaning in run[:-1]):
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
            faults.append(Fault(index, f"{tokens[index][:60]} {why}"))
        if before in known and known[before].kind == "end":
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
def _meanings() -> dict[str, _Meaning]:
    tokens = compact_vocabulary()
    meanings = {}
    for place, joint in enumerate(JOINT_ORDER):
        for point in range(GRID_SIZES[joint]):
            token = tokens[FIRST_KNOT_ID + GRID_STARTS[joint] + point]
            meanings[token] = _Meaning(place, "knot", point)
        for time in range(1, MAX_WINDOW_FRAMES - 1):
            meanings[tokens[time_id(joint, time)]] = _Meaning(place, "time", time)
    for point in range(GRID_SIZES[LAST_JOINT]):
        meanings[tokens[FIRST_END_ID + point]] = _Meaning(len(JOINT_ORDER) - 1, "end", point)
    return meanings
