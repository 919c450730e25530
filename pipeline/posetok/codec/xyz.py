"""The `xyz` grammar, which `curvature` and `fit` write: a knot is a time and three coordinates.

Well-formed windows are read in bulk. Broken ones are salvaged one by one, keeping every joint whose
knots are all there. Trained embeddings depend on the order of the vocabulary.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, H36M17, MAX_WINDOW_FRAMES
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
from posetok.codec.jit import entry
from posetok.codec.pchip import interpolate
from posetok.codec.text import Fault, Section, shown

Ids = NDArray[np.int32]

RANGE_M = 2.0
LEVELS = 256
MAX_FPS = 60
JOINTS = H36M17.joints
JOINT_COUNT = len(JOINTS)


@cache
def vocabulary(window_frames: int = MAX_WINDOW_FRAMES) -> tuple[str, ...]:
    """Every token for windows up to this length; a token's id is its index."""
    tokens = [AGENT_OPEN, AGENT_CLOSE]
    tokens += [tag for joint in JOINTS for tag in (f"<{joint}>", f"</{joint}>")]
    tokens += [f"<fps_{fps}>" for fps in range(1, MAX_FPS + 1)]
    for joint in JOINTS:
        tokens += [f"<{joint}_{axis}_{level}>" for axis in "xyz" for level in range(LEVELS)]
        tokens += [f"<{joint}_t_{time}>" for time in range(8)]
    if window_frames > 8:
        tokens += [f"<{joint}_t_{time}>" for joint in JOINTS for time in range(8, 24)]
    # Time-major from here, so that a longer window only ever appends.
    tokens += [f"<{joint}_t_{time}>" for time in range(24, window_frames) for joint in JOINTS]
    return tuple(tokens)


TOKEN_IDS = {token: index for index, token in enumerate(vocabulary())}

RATE_ID = TOKEN_IDS[f"<fps_{FPS}>"]
OPEN_IDS = np.array([TOKEN_IDS[f"<{joint}>"] for joint in JOINTS], np.int32)
CLOSE_IDS = np.array([TOKEN_IDS[f"</{joint}>"] for joint in JOINTS], np.int32)
# (joint, axis): the id of level 0. Levels have consecutive ids.
LEVEL_ZERO_IDS = np.array(
    [[TOKEN_IDS[f"<{joint}_{axis}_0>"] for axis in "xyz"] for joint in JOINTS], np.int32
)
TIME_IDS = np.array(
    [TOKEN_IDS[f"<{joint}_t_{time}>"] for joint in JOINTS for time in range(MAX_WINDOW_FRAMES)],
    np.int32,
).reshape(JOINT_COUNT, MAX_WINDOW_FRAMES)


def quantize(metres: NDArray[np.float32]) -> NDArray[np.uint8]:
    # The order of these float32 operations decides values on a boundary, so it is fixed.
    inside = np.clip(metres, -RANGE_M, RANGE_M)
    return np.rint((inside + RANGE_M) / (2 * RANGE_M) * (LEVELS - 1)).astype(np.uint8)


def dequantize(levels: NDArray[np.integer]) -> NDArray[np.float64]:
    return levels / (LEVELS - 1) * (2 * RANGE_M) - RANGE_M


@dataclass(frozen=True)
class Knots:
    """The knots of a batch of windows."""

    is_knot: NDArray[np.bool_]  # (N, 17, W), true at the first and last frame
    levels: NDArray[np.uint8]  # (knots, 3), in the order of `np.nonzero(is_knot)`

    def poses(self) -> NDArray[np.float32]:
        """What a decoder gets: (N, W, 17, 3)."""
        frames = self.is_knot.shape[2]
        curves = interpolate(self.is_knot.reshape(-1, frames), dequantize(self.levels))
        return curves.reshape(-1, JOINT_COUNT, frames, 3).swapaxes(1, 2).astype(np.float32, "C")

    def token_ids(self) -> tuple[Ids, NDArray[np.int64]]:
        """All the windows' ids in a row, and the (N + 1) offsets at which windows start."""
        is_knot, levels = np.ascontiguousarray(self.is_knot), self.levels.astype(np.uint8, "C")
        count, knots = len(is_knot), np.count_nonzero(is_knot)
        ids = np.empty(count * (1 + 2 * JOINT_COUNT) + 4 * knots, np.int32)
        offsets = np.zeros(count + 1, np.int64)
        _write_knots(is_knot, levels.reshape(knots, 3), ids, offsets)
        return ids, offsets


@entry
def _write_knots(
    is_knot: NDArray[np.bool_], levels: NDArray[np.uint8], ids: Ids, offsets: NDArray[np.int64]
) -> None:
    at = knot = 0
    for window in range(len(is_knot)):
        ids[at] = RATE_ID
        at += 1
        for joint in range(is_knot.shape[1]):
            ids[at] = OPEN_IDS[joint]
            at += 1
            for frame in range(is_knot.shape[2]):
                if is_knot[window, joint, frame]:
                    ids[at] = TIME_IDS[joint, frame]
                    for axis in range(3):
                        ids[at + 1 + axis] = LEVEL_ZERO_IDS[joint, axis] + levels[knot, axis]
                    at, knot = at + 4, knot + 1
            ids[at] = CLOSE_IDS[joint]
            at += 1
        offsets[window + 1] = at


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


def evaluate(windows: list[Any], grammar: Grammar) -> Evaluated:
    """Decode windows, each given as the ids of its knots with or without its other ids."""
    ids, frames = np.concatenate(windows), grammar.window_frames
    at = np.flatnonzero(KIND[ids] == TIME)
    times = NUMBER[ids[at]]
    curves = np.cumsum(times == 0) - 1
    is_knot = np.zeros((curves[-1] + 1, frames), np.bool_)
    is_knot[curves, times] = True
    levels = NUMBER[ids[at[:, None] + (X, Y, Z)]].astype(np.uint8)
    knots = Knots(is_knot.reshape(-1, JOINT_COUNT, frames), levels)
    return Evaluated(knots.poses(), knots.is_knot)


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


_JOINT = "|".join(JOINTS)
_ALL_VALID = (True,) * len(JOINTS)


class XyzReader(TextReader):
    token = rf"<(?:(?:{_JOINT})_[txyz]_[^<>\s]*|fps_[^<>\s]*|/?(?:{_JOINT}))>"
    mark = "<fps_"
    opening = r"<fps_\d+>[^<]*+<pelvis>"
    boundary = rf"</r_wrist>(?=[^<]*+{opening})"

    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        tag_lists, id_lists = zip(*(self._tags(section.text) for section in sections), strict=True)
        tags = list(chain.from_iterable(tag_lists))
        ids = np.fromiter(chain.from_iterable(id_lists), np.int32, len(tags))
        firsts = np.cumsum([0, *map(len, id_lists)])
        begins = np.append(begins_window(ids), True)
        begins[firsts] = True
        for at in np.flatnonzero(ids == UNKNOWN).tolist():
            begins[at] |= tags[at].startswith(self.mark)

        @cache
        def tag_starts(owner: int) -> list[int]:
            return [match.start() for match in self.any_token.finditer(sections[owner].text)]

        found: list[list[Parsed]] = [[] for _ in sections]
        offsets = np.flatnonzero(begins)
        owners = np.searchsorted(firsts, offsets[:-1], "right") - 1
        columns = (offsets[:-1], offsets[1:], owners, offsets[:-1] - firsts[owners])
        rows = zip(*(c.tolist() for c in (*columns, *measure(ids, offsets))), strict=True)
        for start, end, owner, first, frames, fps in rows:
            if frames:
                at = first and tag_starts(owner)[first]
                whole = Parsed(self.of(frames), fps, evaluate, ids[start:end], _ALL_VALID, (), at)
                found[owner].append(whole)
                continue
            places = tag_starts(owner)[first : first + end - start]
            for window in salvage(tags[start:end], self.of):
                faults = [fault._replace(at=places[fault.at]) for fault in window.faults]
                found[owner].append(window._replace(faults=faults, start=places[window.start]))
        return found

    def _tags(self, text: str) -> tuple[list[str], list[int]]:
        tags = text.split(" ")
        try:  # as we write them, which is twice as quick to read
            return tags, list(map(TOKEN_IDS.__getitem__, tags))
        except KeyError:
            tags = [match[0] for match in self.any_token.finditer(text)]
            return tags, list(map(TOKEN_IDS.get, tags, repeat(UNKNOWN)))


class XyzState(State):
    def __init__(self, grammar: Grammar) -> None:
        self._vocabulary, self._last_frame = grammar.vocabulary, grammar.window_frames - 1
        self._last, self._time = RATE_ID, -1  # the latest token, and the joint's latest time

    def allowed(self) -> NDArray[np.bool_]:
        kind, joint, _ = _DESCRIBED[self._last]
        mask = np.zeros(len(self._vocabulary), np.bool_)
        if self.between_windows:
            mask[RATE_ID] = True
        elif kind in (RATE, CLOSE):
            mask[OPEN_IDS[joint + 1]] = True
        elif kind < Z:
            mask[LEVEL_ZERO_IDS[joint, kind] :][:LEVELS] = True
        elif self._time == self._last_frame:
            mask[CLOSE_IDS[joint]] = True
        else:
            mask[TIME_IDS[joint, self._time + 1 : 1 if kind == OPEN else self._last_frame + 1]] = (
                True
            )
        return mask

    def push(self, token_id: int) -> None:
        if not (0 <= token_id < len(self._vocabulary) and self.allowed()[token_id]):
            raise self.refusal(self._vocabulary, token_id)
        kind, joint, number = _DESCRIBED[token_id]
        self._last, self._time = token_id, {TIME: number, OPEN: -1}.get(kind, self._time)
        self.between_windows = (kind, joint) == (CLOSE, LAST_JOINT)
        self.windows += self.between_windows


class XyzGrammar(Grammar):
    name = "xyz"
    reader = XyzReader
    reach_m = RANGE_M
    onnx_decoder = "posetok.codec.onnx:decode_xyz"
    knot_end = r"_z_\d+>"

    def _tokens(self) -> Sequence[str]:
        return vocabulary(self.window_frames)

    def quantisation(self) -> dict[str, Any]:
        return {"levels": LEVELS, "min_m": -RANGE_M, "max_m": RANGE_M}

    def start(self, unseen: bool = False) -> XyzState:
        return XyzState(self)

    def meanings(self) -> Meanings:
        size = len(self.vocabulary)
        kinds, numbers = KIND[:size], NUMBER[:size]
        places = np.zeros((size, 3))
        for axis, kind in enumerate((X, Y, Z)):
            places[kinds == kind, axis] = dequantize(numbers[kinds == kind])
        is_time = kinds == TIME
        places[is_time, 0] = numbers[is_time] / self.window_frames
        return Meanings(JOINT[:size].astype(np.int64), kinds.astype(np.int64), places)

    def mirrored(self, texts: Sequence[str]) -> list[str]:
        """Reflected in the plane x = 0, which holds the up axis unless that is x."""
        windows = (map(_mirror_images().__getitem__, text.split()) for text in texts)
        return [" ".join(tag for _, tag in sorted(w, key=lambda image: image[0])) for w in windows]


@cache
def _mirror_images() -> dict[str, tuple[int, str]]:
    """Each token's image, and that image's joint."""
    twins, ids = list(H36M17.mirror), np.arange(len(TOKEN_IDS))
    for by_joint in (OPEN_IDS, CLOSE_IDS, TIME_IDS):
        ids[by_joint] = by_joint[twins]
    levels = LEVEL_ZERO_IDS[..., None] + np.arange(LEVELS)
    ids[levels] = levels[twins]
    ids[levels[:, 0]] = levels[twins, 0, ::-1]
    images = [(_DESCRIBED[id_][1], vocabulary()[id_]) for id_ in ids.tolist()]
    return dict(zip(TOKEN_IDS, images, strict=True))


CURVATURE = Method(
    XyzGrammar, "posetok.codec.xyz_search:CurvatureSearch", ("tau_low", "tau_high", "max_cps")
)
FIT = Method(
    XyzGrammar,
    "posetok.codec.xyz_search:FitSearch",
    ("tolerance_mm", "max_cps"),
    tolerance_mm=20.0,
    floor=(13.6, "the quantiser alone can put a joint 13.6 mm off"),
)
