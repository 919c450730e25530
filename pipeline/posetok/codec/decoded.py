"""What decoding gives: an array of poses that knows which of them can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.codec.grammar import Grammar


@dataclass(frozen=True, slots=True)
class Problem:
    window: int  # row in the result
    joint: str | None  # None if it is not about one joint
    place: str  # the record or text, line and column
    message: str

    def __str__(self) -> str:
        parts = (f"window {self.window}", self.joint, self.place and f"at {self.place}")
        return f"{', '.join(filter(None, parts))}: {self.message}"


class Decoded(np.ndarray):
    """Float32 poses (N, W, J, 3) in metres, NaN where a joint is not `valid`.

    The attributes describe these N windows, so slices and results of arithmetic are plain arrays.
    """

    valid: NDArray[np.bool_]  # (N, J)
    is_knot: NDArray[np.bool_]  # (N, J, W)
    fps: NDArray[np.int64]  # (N,), 0 where the tokens do not say
    sources: NDArray[np.int64]  # (N,), the index of the text or record that held the window
    problems: list[Problem]
    grammar: Grammar  # of the first window of this shape

    @classmethod
    def blank(cls, windows: int, grammar: Grammar) -> "Decoded":
        frames, joints = grammar.window_frames, len(grammar.body.joints)
        blank = np.full((windows, frames, joints, 3), np.nan, np.float32).view(cls)
        blank.valid = np.zeros((windows, joints), np.bool_)
        blank.is_knot = np.zeros((windows, joints, frames), np.bool_)
        blank.fps, blank.sources = np.zeros((2, windows), np.int64)
        blank.problems, blank.grammar = [], grammar
        return blank

    @classmethod
    def joined(cls, parts: Sequence["Decoded"]) -> "Decoded":
        whole = np.concatenate([part.poses for part in parts]).view(cls)
        for name in ("valid", "is_knot", "fps", "sources"):
            setattr(whole, name, np.concatenate([getattr(part, name) for part in parts]))
        whole.problems = [problem for part in parts for problem in part.problems]
        whole.grammar = parts[0].grammar
        return whole

    @property
    def body(self) -> Body:
        return self.grammar.body

    @property
    def poses(self) -> NDArray[np.float32]:
        """The same memory, as a plain array."""
        return self.view(np.ndarray)

    @property
    def valid_rate(self) -> float:
        """The share of windows in which every joint is valid."""
        return float(self.valid.all(axis=1).mean()) if len(self) else 0.0

    def copy(self, order: Any = "C") -> Any:
        # A view, such as a reshaped one, has the class but not the attributes.
        return Decoded.joined([self]) if vars(self) else self.poses.copy("K")

    __copy__ = __deepcopy__ = copy

    def __getitem__(self, index: Any) -> Any:
        return self.poses[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray.view, (self.poses, Decoded), vars(self) or None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)
