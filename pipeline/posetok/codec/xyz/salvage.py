"""Read broken windows of the `xyz` grammar, keeping every joint whose knots are all there."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from posetok.codec.grammar import Grammar
from posetok.codec.parsing.parsed import Fault, Parsed, shown
from posetok.codec.xyz.vocabulary import JOINT_COUNT, JOINTS, MAX_FPS, TOKEN_IDS
from posetok.codec.xyz.well_formed import (
    CLOSE,
    JOINT,
    KIND,
    LAST_JOINT,
    NUMBER,
    OPEN,
    TIME,
    UNKNOWN,
    evaluate,
)

_DESCRIBED = list(zip(KIND.tolist(), JOINT.tolist(), NUMBER.tolist(), strict=True))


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
            self.spoil(at, f"expected {self.expected()} with N from 0 to 255, got {shown(tag)}")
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


def salvage(tags: Sequence[str], grammar: Callable[[int], Grammar]) -> Iterator[Parsed]:
    """The windows in a stretch of tags that is not one well-formed window. Places count tags."""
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
        while strays and strays[-1].at < end:
            faults.append(strays.pop())
        yield _assemble(window, start, end, fps, faults, grammar)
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
    blocks: list[_Block],
    start: int,
    end: int,
    fps: int,
    faults: list[Fault],
    grammar: Callable[[int], Grammar],
) -> Parsed:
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

    faults.sort(key=lambda fault: fault.at)
    if not knots:
        return Parsed(fps=fps, faults=faults, start=start)
    # A joint that is not valid borrows another's knots, until the decoder sets it to NaN.
    stand_in = min(knots.values(), key=len)
    ids = [id_ for joint in range(JOINT_COUNT) for id_ in knots.get(joint, stand_in)]
    valid = [joint in knots for joint in range(JOINT_COUNT)]
    return Parsed(
        grammar(last_time + 1), fps, evaluate, np.array(ids, np.int32), valid, faults, start
    )
