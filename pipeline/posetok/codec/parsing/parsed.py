"""What the parsers of every grammar give."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.pose.body import JOINT_COUNT

# (the knots of some windows, their frames) -> poses (N, W, 17, 3) and is_knot (N, 17, W)
Evaluator = Callable[[list[Any], int], tuple[NDArray[np.float32], NDArray[np.bool_]]]

ALL_VALID, NONE_VALID = (True,) * JOINT_COUNT, (False,) * JOINT_COUNT


class Fault(NamedTuple):
    token: int  # index among the tags given to the parser
    joint: int | None
    message: str
    within: int = 0  # characters from the start of that tag


class Parsed(NamedTuple):
    """A window, as far as it could be read. Without faults it is well formed."""

    frames: int = 0  # 0 if its tokens do not say
    fps: int = 0  # likewise
    evaluator: Evaluator | None = None  # None if no joint is valid
    knots: Any = None  # in the form that the evaluator takes
    valid: Sequence[bool] = NONE_VALID
    faults: Sequence[Fault] = ()
    start: int = 0  # index of its first tag


def shown(tag: str) -> str:
    """A tag for a message: a model may write a number of any length."""
    return tag if len(tag) <= 40 else f"{tag[:30]}...>"
