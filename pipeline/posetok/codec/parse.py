"""What the parsers of every grammar share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Offsets = NDArray[np.int64]

# The id of a tag that is spelled like a pose token and is none, such as <nose_x_300>.
UNKNOWN = -1


class Fault(NamedTuple):
    token: int  # index among the tags given to the parser
    joint: int | None
    message: str


class Salvaged(NamedTuple):
    """What could be read of a window that is not well formed."""

    frames: int  # 0 if its tokens do not say
    fps: int  # likewise
    ids: Sequence[int]  # a well-formed window, with stand-ins for the joints that are not valid
    valid: Sequence[bool]
    faults: list[Fault]
    start: int  # index of its first tag


@dataclass(frozen=True)
class Grammar:
    """Functions on windows whose ids lie in a row; `offsets` (N + 1) says where each starts."""

    # (ids, offsets) -> each window's frames, 0 unless it is well formed; and its fps
    measure: Callable[[Ids, Offsets], tuple[NDArray[np.int64], NDArray[np.int64]]]
    # (ids of well-formed windows, their frames) -> poses (N, W, 17, 3) and is_knot (N, 17, W)
    decode: Callable[[Ids, int], tuple[NDArray[np.float32], NDArray[np.bool_]]]
    # the tags of a stretch that is not a well-formed window -> the windows in it
    salvage: Callable[[Sequence[str]], Iterator[Salvaged]]


def shown(tag: str) -> str:
    """A tag for a message: a model may write a number of any length."""
    return tag if len(tag) <= 40 else f"{tag[:30]}...>"
