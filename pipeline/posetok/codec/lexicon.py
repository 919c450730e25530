"""What `xyz` and `compact` share: a table of tokens, their order, and the curve through knots."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN, Grammar, State
from posetok.codec.jit import ONE, ZERO, entry, inlined, kernel

JOINTS = H36M17.joints
JOINT_COUNT = len(JOINTS)
NO_JOINT = -1

Floats = NDArray[np.float64]
Slot = tuple[int, int]  # a kind of token, and its joint
Row = tuple[str, int, int, int]  # a token's tag, kind, joint and number


class Lexicon:
    """Every token of a grammar, in the order of their ids, on which trained embeddings depend.

    `outside` is the kind that stands between windows. `after` gives the slots that may follow one.
    """

    FOREIGN = 0  # the id of <agent>, which is no part of a window, stands for any foreign tag too

    def __init__(self, rows: Iterable[Row], outside: int, after: Callable[..., list[Slot]]) -> None:
        wrappers = [(tag, outside, NO_JOINT, 0) for tag in (AGENT_OPEN, AGENT_CLOSE)]
        self.rows, self.after = [*wrappers, *rows], after
        self.tags, *columns = zip(*self.rows, strict=True)
        self.ids = {tag: id_ for id_, tag in enumerate(self.tags)}
        self.kind, self.joint, self.number = self.described = np.array(columns, np.int32)
        # The reverse of `described`. The last of the joints' places is NO_JOINT's.
        self.id_of = np.zeros(np.add(self.described.max(axis=1), (1, 2, 1)), np.int32)
        self.id_of[self.kind, self.joint, self.number] = np.arange(len(self.tags))
        # Each token's slot as a number, and whether one slot may follow another.
        numbers = np.arange(self.id_of[..., 0].size).reshape(self.id_of.shape[:2])
        self.slot = numbers[self.kind, self.joint]
        self.follows = np.zeros((numbers.size, numbers.size), np.bool_)
        for slot in {row[1:3] for row in self.rows}:
            self.follows[numbers[slot], [numbers[each] for each in after(*slot)]] = True


class LexiconState(State):
    """The lexicon says which slots may come next, and a subclass which of their numbers."""

    def __init__(self, grammar: Grammar, words: Lexicon) -> None:
        self._grammar, self._words, self._frames = grammar, words, grammar.window_frames
        self._slot = self._outside = words.rows[0][1:3]

    @abstractmethod
    def _numbers(self, kind: int, joint: int) -> slice: ...

    @abstractmethod
    def _advance(self, kind: int, joint: int, number: int) -> None: ...

    def _choices(self) -> Iterator[NDArray[np.int32]]:
        for slot in self._words.after(*self._slot):
            yield self._words.id_of[slot][self._numbers(*slot)]

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.zeros(len(self._grammar.vocabulary), np.bool_)
        mask[np.concatenate([*self._choices()])] = True
        return mask

    def push(self, token_id: int) -> None:
        token_id = int(token_id)
        if not any(token_id in ids for ids in self._choices()):
            raise self.refusal(self._grammar.vocabulary, token_id)
        _, kind, joint, number = self._words.rows[token_id]
        self._advance(kind, joint, number)
        self.between_windows = self._words.after(kind, joint) == [self._outside]
        self._slot = self._outside if self.between_windows else (kind, joint)
        self.windows += self.between_windows


def interpolate(is_knot: NDArray[np.bool_], values: Floats) -> Floats:
    """PCHIP through many curves at once, as scipy's PchipInterpolator does it for one.

    `is_knot` is (curves, W), true at each curve's first and last frame; `values` is (knots, 3),
    curve by curve in time order. The result is (curves, W, 3).
    """
    frames = is_knot.shape[1]
    times = np.flatnonzero(is_knot) % frames
    if values.shape != (len(times), 3) or frames < 2 or not is_knot[:, [0, -1]].all():
        raise ValueError("each curve needs a knot at both ends, and each knot three values")
    curves = np.empty((*is_knot.shape, 3))
    _evaluate(times, np.ascontiguousarray(values, np.float64), curves)
    return curves


@entry
def _evaluate(all_times: NDArray[np.intp], all_values: Floats, curves: Floats) -> None:
    """The order of the operations decides the last bit of every decoded pose, so it is fixed."""
    first = 0
    for curve in curves:
        times, values, last = all_times[first:], all_values[first:], ONE
        while times[last] < len(curve) - 1:
            last += 1
        for axis in range(3):
            arrival = slope_at(times, values, last, ZERO, axis)
            for knot in range(last):
                slope, arrival = arrival, slope_at(times, values, last, knot + 1, axis)
                width, secant = _segment(times, values, knot, axis)
                bend = (slope + arrival - 2 * secant) / width
                square, cube = (secant - slope) / width - bend, bend / width
                for step in range(times[knot + 1] - times[knot] + (knot == last - 1)):
                    rise = ((cube * step + square) * step + slope) * step
                    curve[times[knot] + step, axis] = rise + values[knot, axis]
        first += last + 1


@inlined
def slope_at(times: NDArray[np.intp], values: Floats, last: int, knot: int, axis: int) -> float:
    """At one of the knots from 0 to `last`."""
    # With two knots both segments are the same one, and the end rule gives a straight line.
    middle = max(min(knot, last - 1), 1)
    width_before, before = _segment(times, values, middle - 1, axis)
    width_after, after = _segment(times, values, min(middle, last - 1), axis)
    if knot == 0:
        return _end_slope(width_before, width_after, before, after)
    if knot == last:
        return _end_slope(width_after, width_before, after, before)
    first, second = 2 * width_after + width_before, width_after + 2 * width_before
    product = before * after
    return (first + second) * product / (first * after + second * before) if product > 0 else 0.0


@inlined
def _segment(times: NDArray[np.intp], values: Floats, knot: int, axis: int) -> tuple[float, float]:
    """The width and the secant from a knot to the next."""
    start, end = np.uint64(knot), np.uint64(knot + 1)  # spares numba the test for a negative index
    width = float(times[end] - times[start])
    return width, (values[end, axis] - values[start, axis]) / width


@kernel
def _end_slope(near_width: float, far_width: float, near: float, far: float) -> float:
    """At a curve's end, from the widths and secants of the two segments nearest to it."""
    slope = ((2 * near_width + far_width) * near - near_width * far) / (near_width + far_width)
    if slope * near <= 0:
        return 0.0
    return 3 * near if abs(slope) > 3 * abs(near) else slope  # so that it does not overshoot
