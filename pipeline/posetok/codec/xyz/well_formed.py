"""Read well-formed windows of the `xyz` grammar, in bulk."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec.grammar import Grammar
from posetok.codec.xyz.knots import Knots
from posetok.codec.xyz.vocabulary import (
    CLOSE_IDS,
    JOINT_COUNT,
    LEVEL_ZERO_IDS,
    LEVELS,
    MAX_FPS,
    OPEN_IDS,
    TIME_IDS,
    TOKEN_IDS,
)

Ids = NDArray[np.int32]

UNKNOWN = -1  # the id of a tag that looks like a token, and is none of this grammar

TIME, X, Y, Z, OPEN, CLOSE, RATE, OTHER = range(8)
LAST_JOINT = JOINT_COUNT - 1


def _describe_ids() -> NDArray[np.int32]:
    """Rows of kind, joint and number, by id. The last column stands for UNKNOWN."""
    kind, joint, number = table = np.zeros((3, len(TOKEN_IDS) + 1), np.int32)
    kind[:], joint[:] = OTHER, -1
    rates = [TOKEN_IDS[f"<fps_{fps}>"] for fps in range(1, MAX_FPS + 1)]
    kind[rates], number[rates] = RATE, np.arange(1, MAX_FPS + 1)
    by_kind = {OPEN: OPEN_IDS[:, None], CLOSE: CLOSE_IDS[:, None], TIME: TIME_IDS}
    by_kind |= {X + axis: LEVEL_ZERO_IDS[:, [axis]] + np.arange(LEVELS) for axis in range(3)}
    for each, ids in by_kind.items():
        kind[ids] = each
        joint[ids], number[ids] = np.indices(ids.shape)
    return table


KIND, JOINT, NUMBER = _describe_ids()

# A token's state is its kind and joint; FOLLOWS[a, b] says whether state b may come after a.
STATE = KIND * (JOINT_COUNT + 1) + JOINT + 1
_follows = np.zeros((OTHER + 1, JOINT_COUNT + 1) * 2, np.bool_)
_joints = np.arange(1, JOINT_COUNT + 1)
for _before, _after in (OPEN, TIME), (TIME, X), (X, Y), (Y, Z), (Z, TIME), (Z, CLOSE):
    _follows[_before, _joints, _after, _joints] = True
_follows[CLOSE, _joints[:-1], OPEN, _joints[1:]] = _follows[RATE, 0, OPEN, 1] = True
FOLLOWS = _follows.reshape((OTHER + 1) * (JOINT_COUNT + 1), -1)


def begins_window(ids: Ids) -> NDArray[np.bool_]:
    """True at each fps token, unless it has strayed into the middle of a joint."""
    kind, joint = KIND[ids], JOINT[ids]
    begins = kind == RATE
    inside = (joint[:-2] == joint[2:]) & (kind[:-2] < CLOSE) & (kind[2:] != OPEN)
    begins[1:-1] &= ~inside
    return begins


def measure(ids: Ids, offsets: NDArray[np.intp]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The frames of each stretch of ids, or 0 unless it is a well-formed window; and its fps."""
    starts, lasts = offsets[:-1], offsets[1:] - 1
    kind, state, number = KIND[ids], STATE[ids], NUMBER[ids]
    fits = np.empty(len(ids), np.bool_)
    fits[1:] = FOLLOWS[state[:-1], state[1:]]
    fits[starts] = (kind[starts] == RATE) & (ids[lasts] == CLOSE_IDS[LAST_JOINT])

    # Where the order of kinds is right, a time or closing tag is 4 tokens after the last time.
    earlier = np.roll(number, 4)
    rises = np.where(np.roll(kind, 1) == OPEN, number == 0, number > earlier)
    last_time = earlier[lasts].astype(np.int64)
    fits &= (kind != TIME) | rises
    fits &= (kind != CLOSE) | (earlier == np.repeat(last_time, np.diff(offsets)))
    sound = np.logical_and.reduceat(fits, starts) & (last_time > 0)
    return np.where(sound, last_time + 1, 0), number[starts].astype(np.int64)


def evaluate(windows: list[Any], grammar: Grammar) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Decode windows, each given as the ids of its knots with or without its other ids."""
    ids, frames = np.concatenate(windows), grammar.window_frames
    at = np.flatnonzero(KIND[ids] == TIME)
    times = NUMBER[ids[at]]
    curves = np.cumsum(times == 0) - 1
    is_knot = np.zeros((curves[-1] + 1, frames), np.bool_)
    is_knot[curves, times] = True
    levels = NUMBER[ids[at[:, None] + (X, Y, Z)]].astype(np.uint8)
    knots = Knots(is_knot.reshape(-1, JOINT_COUNT, frames), levels)
    return knots.poses(), knots.is_knot
