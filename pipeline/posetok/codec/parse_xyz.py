"""Reading the `xyz` grammar: well-formed windows in bulk, broken ones token by token."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from posetok.codec.parse import UNKNOWN, Fault, Grammar, Ids, Offsets, Salvaged, shown
from posetok.codec.vocabulary import (
    CLOSE_IDS,
    LEVEL_ZERO_IDS,
    LEVELS,
    MAX_FPS,
    OPEN_IDS,
    TIME_IDS,
    TOKEN_IDS,
)
from posetok.codec.xyz import Knots
from posetok.pose.body import FPS, JOINT_COUNT, JOINTS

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


KIND, JOINT, NUMBER = _TABLE = _describe_ids()
_DESCRIBED: list[list[int]] = _TABLE.T.tolist()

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


def measure(ids: Ids, offsets: Offsets) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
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


def decode(ids: Ids, frames: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    at = np.flatnonzero(KIND[ids] == TIME)
    times = NUMBER[ids[at]]
    curves = np.cumsum(times == 0) - 1
    is_knot = np.zeros((curves[-1] + 1, frames), np.bool_)
    is_knot[curves, times] = True
    levels = NUMBER[ids[at[:, None] + (X, Y, Z)]].astype(np.uint8)
    knots = Knots(is_knot.reshape(-1, JOINT_COUNT, frames), levels)
    return knots.poses(), knots.is_knot


@dataclass
class _Block:
    """One joint's tokens, from its opening tag to its closing tag, if it has them."""

    joint: int
    start: int
    ids: list[int] = field(default_factory=list)  # of its knots, up to the first bad one
    last_time: int = -1
    closed: bool = False
    sound: bool = True
    faults: list[Fault] = field(default_factory=list)

    def note(self, at: int, message: str) -> None:
        if self.sound:  # what follows a bad knot is noise
            self.faults.append(Fault(at, self.joint, message))

    def spoil(self, at: int, message: str) -> None:
        self.note(at, message)
        self.sound = False

    def expected(self) -> str:
        return f"<{JOINTS[self.joint]}_{'txyz'[len(self.ids) % 4]}_N>"

    def add(self, at: int, tag: str, token: int) -> None:
        kind, joint, number = _DESCRIBED[token]
        if not self.sound:
            return
        if token == UNKNOWN:
            self.spoil(at, f"{shown(tag)} is not a token: numbers run from 0 to {LEVELS - 1}")
        elif (kind, joint) != (len(self.ids) % 4, self.joint):
            self.spoil(at, f"expected {self.expected()}, got {tag}")
        elif kind != TIME:
            self.ids.append(token)
        elif not self.ids and number:
            self.spoil(at, f"the first knot must be at time 0, got {tag}")
        elif number == self.last_time:
            self.spoil(at, f"time {number} is repeated")
        elif number < self.last_time:
            self.spoil(at, f"time goes backward, from {self.last_time} to {number}")
        else:
            self.ids.append(token)
            self.last_time = number

    def end(self, at: int, tag: str | None) -> None:
        """`tag` is the opening or closing tag that ends the block; None if the tokens run out."""
        closing = f"</{JOINTS[self.joint]}>"
        self.closed = tag == closing
        got = f"got {tag}" if tag else "but the window is cut short"
        if len(self.ids) % 4 or self.last_time < 1:
            self.spoil(at, f"expected {self.expected()}, {got}")
        elif not self.closed:
            self.note(at, f"expected another knot or {closing}, {got}")


def salvage(tags: Sequence[str]) -> Iterator[Salvaged]:
    has_rate = tags[0].startswith("<fps_")
    fps = _DESCRIBED[TOKEN_IDS.get(tags[0], UNKNOWN)][2] if has_rate else 0
    blocks, strays = _read_blocks(tags, int(has_rate))
    windows = _split_windows(blocks)
    ends = [window[0].start for window in windows[1:]] + [len(tags)]
    strays.reverse()
    start = 0
    for window, end in zip(windows, ends, strict=True):
        faults = []
        if start or not has_rate:
            fps = 0
            faults.append(Fault(start, None, f"expected <fps_N>, got {shown(tags[start])}"))
        elif not fps:
            faults.append(Fault(0, None, f"{shown(tags[0])} is not a rate from 1 to {MAX_FPS}"))
        while strays and strays[-1].token < end:
            faults.append(strays.pop())
        yield _assemble(window, start, end, fps, faults)
        start = end


def _read_blocks(tags: Sequence[str], start: int) -> tuple[list[_Block], list[Fault]]:
    blocks: list[_Block] = []
    strays = []
    block = None
    for at, tag in enumerate(tags[start:], start):
        token = TOKEN_IDS.get(tag, UNKNOWN)
        kind, joint, _ = _DESCRIBED[token]
        if block and kind in (OPEN, CLOSE):
            block.end(at, tag)
            block = None
            if kind == CLOSE:
                continue
        if block:
            block.add(at, tag, token)
        elif kind == OPEN:
            blocks.append(block := _Block(joint, at))
        elif kind == TIME:
            blocks.append(block := _Block(joint, at))
            block.note(at, f"expected <{JOINTS[joint]}>, got {tag}")
            block.add(at, tag, token)
        else:
            strays.append(Fault(at, None, f"{shown(tag)} stands outside any joint"))
    if block:
        block.end(len(tags) - 1, None)
    return blocks, strays


def _split_windows(blocks: list[_Block]) -> list[list[_Block]]:
    """Without its fps token, a window shows by the joints starting over; one repeat is not that."""
    windows: list[list[_Block]] = [[]]
    seen: set[int] = set()
    for index, block in enumerate(blocks):
        joint = block.joint
        if block.ids and joint in seen and (joint == 0 or LAST_JOINT in seen):
            following = blocks[index + 1].joint if index + 1 < len(blocks) else None
            if (joint == 0) if following is None else (following > joint and following in seen):
                windows.append([])
                seen = set()
        windows[-1].append(block)
        if block.ids:
            seen.add(joint)
    return windows


def _assemble(
    blocks: list[_Block], start: int, end: int, fps: int, faults: list[Fault]
) -> Salvaged:
    votes = Counter(block.last_time for block in blocks if block.sound and block.closed)
    last_time = max(votes, key=lambda time: (votes[time], time), default=-1)
    knots: dict[int, list[int]] = {}
    seen: set[int] = set()
    previous = -1
    for block in blocks:
        name = JOINTS[block.joint]
        if block.joint in seen:
            faults.append(Fault(block.start, block.joint, f"<{name}> is repeated"))
        elif block.joint < previous:
            message = f"<{name}> is out of order: it belongs before <{JOINTS[previous]}>"
            faults.append(Fault(block.start, block.joint, message))
        if block.last_time != last_time:
            if block.closed or not block.faults:
                message = (
                    f"the last knot is at time {block.last_time}, other joints' at {last_time}"
                )
                block.spoil(block.start + len(block.ids) - 4, message)
        elif block.sound:
            knots.setdefault(block.joint, block.ids)
        faults += block.faults
        if block.ids or block.closed or block is blocks[-1]:
            seen.add(block.joint)
            previous = block.joint
    if missing := [joint for joint in range(JOINT_COUNT) if joint not in seen]:
        names = ", ".join(JOINTS[joint] for joint in missing)
        if missing == list(range(previous + 1, JOINT_COUNT)):
            faults.append(Fault(end - 1, None, f"the window is cut short: it lacks {names}"))
        else:
            at = next((block.start for block in blocks if block.joint > missing[0]), end - 1)
            faults.append(Fault(at, None, f"missing joints: {names}"))

    ids = [TOKEN_IDS[f"<fps_{fps or FPS}>"]]
    for joint in range(JOINT_COUNT if knots else 0):
        ids += [
            OPEN_IDS[joint],
            *(knots.get(joint) or _stand_in(joint, last_time)),
            CLOSE_IDS[joint],
        ]
    valid = [joint in knots for joint in range(JOINT_COUNT)]
    faults.sort(key=lambda fault: fault.token)
    return Salvaged(last_time + 1, fps, ids, valid, faults, start)


def _stand_in(joint: int, last_time: int) -> list[int]:
    return [
        id_ for time in (0, last_time) for id_ in (TIME_IDS[joint, time], *LEVEL_ZERO_IDS[joint])
    ]


XYZ = Grammar(measure, decode, salvage)
