"""The `xyz` grammar, which `curvature` and `fit` write: a knot is a time and three coordinates.

Well-formed windows are read in bulk. Broken ones are salvaged one by one, keeping every joint whose
knots are all there.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise, product, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, H36M17, MAX_WINDOW_FRAMES
from posetok.codec.grammar import Evaluated, Grammar, Meanings, Parsed, State, TextReader
from posetok.codec.jit import entry
from posetok.codec.lexicon import JOINT_COUNT, JOINTS, NO_JOINT, Lexicon, LexiconState, interpolate
from posetok.codec.text import Fault, Section, shown
from posetok.errors import DataError

Ids = NDArray[np.int32]

RANGE_M = 2.0
LEVELS = 256
MAX_FPS = 60
LAST_JOINT = JOINT_COUNT - 1
TIME, X, Y, Z, OPEN, CLOSE, RATE, OTHER = range(8)  # the kinds of token
_LETTERS = "txyzocr?"  # one for each kind
_NEXT = {OTHER: [RATE], OPEN: [TIME], TIME: [X], X: [Y], Y: [Z], Z: [TIME, CLOSE]}


def _after(kind: int, joint: int) -> list[tuple[int, int]]:
    if kind in (RATE, CLOSE):
        return [(OPEN, joint + 1) if joint < LAST_JOINT else (OTHER, NO_JOINT)]
    return [(each, joint) for each in _NEXT[kind]]


@cache
def lexicon() -> Lexicon:
    joints, rows = range(JOINT_COUNT), []
    for joint, name in enumerate(JOINTS):
        rows += [(f"<{name}>", OPEN, joint, 0), (f"</{name}>", CLOSE, joint, 0)]
    rows += [(f"<fps_{fps}>", RATE, NO_JOINT, fps) for fps in range(1, MAX_FPS + 1)]
    own = [*product((X, Y, Z), range(LEVELS)), *product([TIME], range(8))]
    numbered = [(kind, joint, number) for joint in joints for kind, number in own]
    numbered += product([TIME], joints, range(8, 24))
    # Time-major from here, so that a longer window only ever appends.
    numbered += [(TIME, joint, time) for time in range(24, MAX_WINDOW_FRAMES) for joint in joints]
    rows += [(f"<{JOINTS[j]}_{_LETTERS[kind]}_{n}>", kind, j, n) for kind, j, n in numbered]
    return Lexicon(rows, OTHER, _after)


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
        count = len(self.is_knot)
        ids = np.empty(count * (1 + 2 * JOINT_COUNT) + 4 * len(self.levels), np.int32)
        offsets = np.zeros(count + 1, np.int64)
        _write_knots(self.is_knot, self.levels, lexicon().id_of, ids, offsets)
        return ids, offsets


@entry
def _write_knots(
    is_knot: NDArray[np.bool_], levels: NDArray[np.uint8], id_of: Ids, ids: Ids, offsets: NDArray
) -> None:
    at = knot = 0
    for window in range(len(is_knot)):
        ids[at], at = id_of[RATE, NO_JOINT, FPS], at + 1
        for joint in range(JOINT_COUNT):
            ids[at], at = id_of[OPEN, joint, 0], at + 1
            for frame in range(is_knot.shape[2]):
                if is_knot[window, joint, frame]:
                    ids[at] = id_of[TIME, joint, frame]
                    for axis in range(3):  # Levels have consecutive ids.
                        ids[at + X + axis] = id_of[X + axis, joint, 0] + levels[knot, axis]
                    at, knot = at + 4, knot + 1
            ids[at], at = id_of[CLOSE, joint, 0], at + 1
        offsets[window + 1] = at


def evaluate(windows: list[Any], grammar: Grammar) -> Evaluated:
    """Decode windows, each given as the ids of its knots with or without its other ids."""
    ids, words, frames = np.concatenate(windows), lexicon(), grammar.window_frames
    at = np.flatnonzero(words.kind[ids] == TIME)
    times = words.number[ids[at]]
    is_knot = np.zeros((len(windows), JOINT_COUNT, frames), np.bool_)
    is_knot.reshape(-1, frames)[np.cumsum(times == 0) - 1, times] = True
    levels = words.number[ids[at[:, None] + (X, Y, Z)]].astype(np.uint8)
    return Evaluated(Knots(is_knot, levels).poses(), is_knot)


def _window_lengths(ids: Ids, offsets: NDArray[np.intp]) -> NDArray[np.int64]:
    """The frames of each stretch of ids, or 0 unless it is a well-formed window."""
    words, starts, lasts = lexicon(), offsets[:-1], offsets[1:] - 1
    kind, slot, number = words.kind[ids], words.slot[ids], words.number[ids]
    fits = words.follows[np.roll(slot, 1), slot]
    fits[starts] = (kind[starts] == RATE) & (ids[lasts] == words.id_of[CLOSE, LAST_JOINT, 0])

    # Where the order of kinds is right, a time or closing tag is 4 tokens after the last time.
    earlier = np.roll(number, 4)
    rises = np.where(np.roll(kind, 1) == OPEN, number == 0, number > earlier)
    last_time = earlier[lasts]
    fits &= (kind != TIME) | rises
    fits &= (kind != CLOSE) | (earlier == np.repeat(last_time, np.diff(offsets)))
    return np.where(np.logical_and.reduceat(fits, starts) & (last_time > 0), last_time + 1, 0)


class _Block(NamedTuple):
    """One joint's knots in a broken window. Places count tags."""

    joint: int
    start: int
    ids: list[int]
    last_time: int  # 0 if a knot is wrong
    is_closed: bool
    faults: list[Fault]


def _block(tags: list[str], ids: list[int], start: int, stop: int) -> _Block:
    """From a time token up to the next opening or closing tag, of whichever joint."""
    rows, time, faults = lexicon().rows, -1, []
    name = JOINTS[joint := rows[ids[start]][2]]

    def expect(at: int, tag: str) -> None:
        got = f"got {shown(tags[at])}" if at < len(tags) else "but the window is cut short"
        faults.append(Fault(min(at, len(tags) - 1), joint, f"expected {tag}, {got}"))

    if not start or tags[start - 1] != f"<{name}>":
        expect(start, f"<{name}>")
    # There must be two knots at least, and the last must be whole.
    for at in range(start, max(stop + (start - stop) % 4, start + 8)):
        _, kind, own, number = rows[ids[at] if at < stop else Lexicon.FOREIGN]
        if (kind, own) != (due := (at - start) % 4, joint):
            bounds = " with N from 0 to 255" if kind == OTHER and at < stop else ""
            expect(at, f"<{name}_{_LETTERS[due]}_N>{bounds}")
        elif kind == TIME and time < 0 < number:
            expect(at, f"<{name}_t_0>")
        elif kind == TIME and number <= time:
            how = "is repeated" if number == time else "goes backward"
            faults.append(Fault(at, joint, f"time {how}, from {time} to {number}"))
        else:
            time = number if kind == TIME else time
            continue
        return _Block(joint, start, [], 0, False, faults)
    if not (is_closed := tags[stop : stop + 1] == [f"</{name}>"]):
        expect(stop, f"another knot or </{name}>")
    return _Block(joint, start, ids[start:stop], time, is_closed, faults)


def _split_windows(blocks: list[_Block], tags: list[str]) -> list[list[_Block]]:
    """Without its fps token, a window shows by the joints starting over; one repeat is not that."""
    windows: list[list[_Block]] = [[]]
    seen: set[int] = set()
    for index, block in enumerate(blocks):
        joint, begins = block.joint, tags[block.start].endswith("_0>")
        if begins and joint in seen and (joint == 0 or LAST_JOINT in seen):
            following = blocks[index + 1].joint if index + 1 < len(blocks) else None
            if (joint == 0) if following is None else (following > joint and following in seen):
                windows.append([])
                seen = set()
        windows[-1].append(block)
        seen.add(joint)
    return windows


def _agreed_knots(blocks: list[_Block], end: int) -> tuple[int, dict[int, list[int]], list[Fault]]:
    """The last time of most joints, the ids of the joints that end then, and the faults."""
    votes = Counter(block.last_time for block in blocks if block.is_closed)
    last_time = max(votes, key=lambda time: (votes[time], time), default=0)
    knots: dict[int, list[int]] = {}
    faults, previous = [], -1
    for joint, start, ids, time, is_closed, own_faults in blocks:
        faults += own_faults
        if joint <= previous:
            faults.append(Fault(start, joint, f"<{JOINTS[joint]}> is repeated or out of order"))
        if ids and time == last_time:
            knots.setdefault(joint, ids)
        elif is_closed:
            message = f"the last knot is at time {time}, other joints' at {last_time}"
            faults.append(Fault(start + len(ids) - 4, joint, message))
        previous = joint
    if missing := sorted(set(range(JOINT_COUNT)) - {block.joint for block in blocks}):
        at = next((block.start for block in blocks if block.joint > missing[0]), end)
        why = "the window is cut short: it lacks" if at == end else "missing joints:"
        faults.append(Fault(at, None, f"{why} {', '.join(JOINTS[joint] for joint in missing)}"))
    return last_time, knots, faults


_JOINT = "|".join(JOINTS)
_ALL_VALID = (True,) * JOINT_COUNT
_BLOCK_OR_STRAYS = re.compile(r"o?(t[^oc]*)c?|(?:(?!o?t).)+")  # in the letters of the kinds


class XyzReader(TextReader):
    token = rf"<(?:(?:{_JOINT})_[txyz]_[^<>\s]*|fps_[^<>\s]*|/?(?:{_JOINT}))>"
    mark = "<fps_"
    opening = r"<fps_\d+>[^<]*+<pelvis>"
    boundary = rf"</r_wrist>(?=[^<]*+{opening})"

    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        tag_lists, id_lists = zip(*(self._tags(section.text) for section in sections), strict=True)
        tags, words = list(chain.from_iterable(tag_lists)), lexicon()
        ids = np.fromiter(chain.from_iterable(id_lists), np.int32, len(tags))
        firsts = np.cumsum([0, *map(len, id_lists)])
        # A window begins at each fps token, unless that has strayed into the middle of a joint.
        kind, joint = words.kind[ids], words.joint[ids]
        begins = np.append(kind == RATE, True)
        begins[1:-2] &= (joint[:-2] != joint[2:]) | (kind[:-2] >= CLOSE) | (kind[2:] == OPEN)
        begins[firsts] = True
        for at in np.flatnonzero(ids == Lexicon.FOREIGN).tolist():
            begins[at] |= tags[at].startswith(self.mark)

        @cache
        def tag_starts(owner: int) -> list[int]:
            return [match.start() for match in self.any_token.finditer(sections[owner].text)]

        found: list[list[Parsed]] = [[] for _ in sections]
        offsets = np.flatnonzero(begins)
        starts, lengths = offsets[:-1], _window_lengths(ids, offsets)
        owners = np.searchsorted(firsts, starts, "right") - 1
        columns = starts, offsets[1:], owners, starts - firsts[owners], lengths
        for start, end, owner, first, frames in np.stack(columns, axis=1).tolist():
            if frames:
                fps, at = words.rows[ids[start]][3], first and tag_starts(owner)[first]
                whole = Parsed(self.of(frames), fps, evaluate, ids[start:end], _ALL_VALID, (), at)
                found[owner].append(whole)
            else:
                places = tag_starts(owner)[first : first + end - start]
                found[owner] += self._salvaged(tags[start:end], ids[start:end].tolist(), places)
        return found

    def _tags(self, text: str) -> tuple[list[str], list[int]]:
        tags, ids = text.split(" "), lexicon().ids
        try:  # as we write them, which is twice as quick to read
            return tags, list(map(ids.__getitem__, tags))
        except KeyError:
            tags = [match[0] for match in self.any_token.finditer(text)]
            return tags, list(map(ids.get, tags, repeat(Lexicon.FOREIGN)))

    def _salvaged(self, tags: list[str], ids: list[int], places: list[int]) -> Iterator[Parsed]:
        """The windows in a stretch of tags that is not one well-formed window."""
        rows, blocks, strays = lexicon().rows, [], []
        letters = "".join(_LETTERS[rows[id_][1]] for id_ in ids)
        for match in _BLOCK_OR_STRAYS.finditer(letters, tags[0].startswith(self.mark)):
            if match[1]:
                blocks.append(_block(tags, ids, *match.span(1)))
            elif match[0] != "o" or match.end() < len(tags):  # or else it is cut short there
                joint = rows[ids[at := match.start()]][2]
                message = f"{shown(tags[at])} stands outside any joint's knots"
                strays.append(Fault(at, None if joint == NO_JOINT else joint, message))
        windows = _split_windows(blocks, tags)
        starts = [0, *(window[0].start - 1 for window in windows[1:]), len(tags)]
        strays.reverse()
        for window, (start, end) in zip(windows, pairwise(starts), strict=True):
            last_time, knots, faults = _agreed_knots(window, end - 1)
            fps = rows[ids[0]][3] if not start and letters[0] == "r" else 0
            if not fps:
                message = f"expected <fps_N> with N from 1 to {MAX_FPS}, got {shown(tags[start])}"
                faults.insert(0, Fault(start, None, message))
            while strays and strays[-1].at < end:
                faults.append(strays.pop())
            faults = [f._replace(at=places[f.at]) for f in sorted(faults, key=lambda f: f.at)]
            if not knots:
                yield Parsed(fps=fps, faults=faults, start=places[start])
                continue
            # A joint that is not valid borrows another's knots, until the decoder sets it to NaN.
            stand_in = min(knots.values(), key=len)
            whole = [id_ for joint in range(JOINT_COUNT) for id_ in knots.get(joint, stand_in)]
            valid = [joint in knots for joint in range(JOINT_COUNT)]
            yield Parsed(self.of(last_time + 1), fps, evaluate, whole, valid, faults, places[start])


class XyzState(LexiconState):
    _time = -1  # the joint's latest

    def _numbers(self, kind: int, joint: int) -> slice:
        if kind == TIME:
            return slice(self._time + 1, 1 if self._time < 0 else self._frames)
        if kind == CLOSE:
            return slice(int(self._time == self._frames - 1))
        return {RATE: slice(FPS, FPS + 1), OPEN: slice(1)}.get(kind, slice(LEVELS))

    def _advance(self, kind: int, joint: int, number: int) -> None:
        self._time = {TIME: number, OPEN: -1}.get(kind, self._time)


class XyzGrammar(Grammar):
    name = "xyz"
    reader = XyzReader
    reach_m = RANGE_M
    knot_end = r"_z_\d+>"

    def _tokens(self) -> Sequence[str]:
        last_time = 7 if self.window_frames <= 8 else max(self.window_frames - 1, 23)
        return lexicon().tags[: lexicon().id_of[TIME, LAST_JOINT, last_time] + 1]

    def quantisation(self) -> dict[str, Any]:
        return {"levels": LEVELS, "min_m": -RANGE_M, "max_m": RANGE_M}

    def start(self, unseen: bool = False) -> State:
        return XyzState(self, lexicon())

    def meanings(self) -> Meanings:
        kinds, joints, numbers = lexicon().described[:, : len(self.vocabulary)].astype(np.int64)
        places = np.where(kinds[:, None] == (X, Y, Z), dequantize(numbers)[:, None], 0)
        places[kinds == TIME, 0] = numbers[kinds == TIME] / self.window_frames
        return Meanings(joints, kinds, places)

    def mirrored(self, texts: Sequence[str]) -> list[str]:
        """Reflected in the plane x = 0, which holds the up axis unless that is x."""
        try:
            windows = [[_mirror_images()[tag] for tag in text.split()] for text in texts]
        except KeyError as error:
            raise DataError(f"{error} is not a token of this tokenizer") from None
        return [" ".join(row[0] for row in sorted(w, key=lambda row: row[2])) for w in windows]


@cache
def _mirror_images() -> dict[str, tuple[str, int, int, int]]:
    words = lexicon()
    twins = np.array([*H36M17.mirror, NO_JOINT])[words.joint]
    numbers = np.where(words.kind == X, LEVELS - 1 - words.number, words.number)
    images = words.id_of[words.kind, twins, numbers].tolist()
    return {tag: words.rows[image] for tag, image in zip(words.tags[2:], images[2:], strict=True)}
