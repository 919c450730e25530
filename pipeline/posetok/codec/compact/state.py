"""Which token of the `compact` grammar may come next."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.compact.grid import GRID_SIZES, GRID_STARTS
from posetok.codec.compact.vocabulary import (
    FIRST_END_ID,
    FIRST_HEADER_ID,
    FIRST_KNOT_ID,
    JOINT_ORDER,
    LAST_JOINT,
    header_id,
    time_id,
)
from posetok.codec.grammar import Grammar, State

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
