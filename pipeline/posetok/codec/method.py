"""A method is a grammar, and a search that chooses the knots to write in it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from posetok.codec.grammar import Grammar
from posetok.pose.track import Windows

if TYPE_CHECKING:
    from posetok.codec.settings import TokenSettings

Floats = NDArray[np.float32]
# (N, W, J) distances in mm from each decoded joint: to the clean pose, and to the source if known.
Errors = tuple[Floats, Floats | None]


@dataclass(frozen=True)
class Fitted:
    """The knots that a search chose for N windows."""

    ids: NDArray[np.int32]  # all the windows' tokens in a row
    offsets: NDArray[np.int64]  # (N + 1,) at which windows start
    is_knot: NDArray[np.bool_]  # (N, J, W)
    measure: Callable[[], Errors]
    side_columns: Mapping[str, list[Any]] = field(default_factory=dict)  # of the records


class Search(ABC):
    """Takes videos one after the other, each in order. It may remember where it was."""

    def __init__(self, grammar: Grammar, settings: "TokenSettings") -> None:
        self.grammar, self.settings = grammar, settings

    def regrouped(self, batches: Iterable[Windows]) -> Iterable[Windows]:
        """One input's windows, in the batches that `fit` needs."""
        return batches

    @abstractmethod
    def fit(self, batches: list[Windows]) -> Fitted: ...


@dataclass(frozen=True)
class Method:
    grammar: type[Grammar]
    search: str  # as "module:class", so that a compiled search is loaded only when it is used
    settings: tuple[str, ...]  # the keys of [tokens] that it reads
    version: int = 1  # part of the recipe: raise it whenever the output changes
    max_cps: int = 8
    tolerance_mm: float | None = None  # the default; None if the error has no bound
    floor: tuple[float, str] = (0, "")  # a tolerance must be above this, for the reason given


def measure_windows(decoded: Floats, batches: list[Windows]) -> Errors:
    """The errors of windows that stand alone. They hold no travel, so the source is centred."""
    windows = Windows.joined(batches)
    errors = joint_errors_mm(decoded, windows.poses)
    if (source := windows.channels.get("source")) is None:
        return errors, None
    return errors, joint_errors_mm(decoded - decoded[:, :, :1], source - source[:, :, :1])


def joint_errors_mm(decoded: NDArray[np.floating], poses: NDArray[np.floating]) -> Floats:
    squares = np.square(decoded.astype(np.float64) - poses)
    metres = np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
    return (1000 * metres).clip(max=1e30).astype(np.float32)


def poses_of(batches: list[Windows]) -> Floats:
    return np.concatenate([batch.poses for batch in batches])
