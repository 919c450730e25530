"""What `xyz` and `compact` share: one table of tokens, and windows that each stand alone."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17
from posetok.codec.grammar import (
    AGENT_CLOSE,
    AGENT_OPEN,
    Fitted,
    Grammar,
    Search,
    State,
    measure_windows,
)
from posetok.pose.track import Windows

JOINTS = H36M17.joints
JOINT_COUNT = len(JOINTS)
NO_JOINT = -1
UNKNOWN = 0  # the id of <agent>, which is no part of a window, stands for any foreign tag too

Slot = tuple[int, int]  # a kind of token, and its joint
Row = tuple[str, int, int, int]  # a token's tag, kind, joint and number


class Lexicon:
    """Every token of a grammar, in the order of their ids, on which trained embeddings depend.

    `outside` is the kind that stands between windows. `after` gives the slots that may follow one.
    """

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


class KnotSearch(Search):
    @abstractmethod
    def knots(self, poses: NDArray[np.float32]) -> Any:
        """For (N, W, 17, 3) poses: a value with `is_knot`, `poses()` and `token_ids()`."""

    def fit(self, batches: list[Windows]) -> Fitted:
        knots = self.knots(np.concatenate([batch.poses for batch in batches]))
        ids, offsets = knots.token_ids()
        return Fitted(ids, offsets, knots.is_knot, lambda: measure_windows(knots.poses(), batches))
