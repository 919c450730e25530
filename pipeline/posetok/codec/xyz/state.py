"""Which token of the `xyz` grammar may come next."""

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.codec.grammar import Grammar, State
from posetok.codec.xyz.vocabulary import (
    CLOSE_IDS,
    LEVEL_ZERO_IDS,
    LEVELS,
    OPEN_IDS,
    TIME_IDS,
    TOKEN_IDS,
)
from posetok.codec.xyz.well_formed import CLOSE, LAST_JOINT, NUMBER, OPEN, RATE, TIME, X, Z


class XyzState(State):
    def __init__(self, grammar: Grammar) -> None:
        self._vocabulary, self._last_frame = grammar.vocabulary, grammar.window_frames - 1
        self._due, self._joint = RATE, 0  # the next token's kind and joint
        self._time = -1  # of the joint's latest knot

    def allowed(self) -> NDArray[np.bool_]:
        mask, joint = np.zeros(len(self._vocabulary), np.bool_), self._joint
        if self._due == RATE:
            mask[TOKEN_IDS[f"<fps_{FPS}>"]] = True
        elif self._due == TIME:
            latest = 0 if self._time < 0 else self._last_frame
            mask[TIME_IDS[joint, self._time + 1 : latest + 1]] = True
        elif self._due in (OPEN, CLOSE):
            mask[(OPEN_IDS if self._due == OPEN else CLOSE_IDS)[joint]] = True
        else:
            mask[LEVEL_ZERO_IDS[joint, self._due - X] :][:LEVELS] = True
        return mask

    def push(self, token_id: int) -> None:
        if not (0 <= token_id < len(self._vocabulary) and self.allowed()[token_id]):
            raise self.refusal(self._vocabulary, token_id)
        if self._due == RATE:
            self._due, self._joint = OPEN, 0
        elif self._due == OPEN:
            self._due, self._time = TIME, -1
        elif self._due == TIME:
            self._due, self._time = X, int(NUMBER[token_id])
        elif self._due == Z:
            self._due = CLOSE if self._time == self._last_frame else TIME
        elif self._due != CLOSE:
            self._due += 1  # the next axis
        elif self._joint < LAST_JOINT:
            self._due, self._joint = OPEN, self._joint + 1
        else:
            self._due, self.windows = RATE, self.windows + 1
        self.between_windows = self._due == RATE
