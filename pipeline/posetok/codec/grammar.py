"""What every grammar offers. The rest of posetok asks a grammar, and never which one it has."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Body
from posetok.errors import DataError, UsageError

if TYPE_CHECKING:
    from posetok.codec.onnx.graph import Tensor
    from posetok.codec.parsing.parsed import TextReader

# Ids 0 and 1 of every vocabulary. They may wrap windows, and mean nothing to a grammar.
AGENT_OPEN, AGENT_CLOSE = "<agent>", "</agent>"


class State(ABC):
    """Where a text stands in a grammar, as it is written one token at a time.

    `copy.copy` forks it, so the fields that change must be immutable.
    """

    windows: int = 0  # whole ones so far
    between_windows: bool = True

    @abstractmethod
    def allowed(self) -> NDArray[np.bool_]:
        """A mask over the vocabulary: the tokens that may come next."""

    @abstractmethod
    def push(self, token_id: int) -> None:
        """Advance by an allowed token. Any other raises DataError, and changes nothing."""

    @staticmethod
    def refusal(vocabulary: Sequence[str], token_id: int) -> DataError:
        name = vocabulary[token_id] if 0 <= token_id < len(vocabulary) else f"id {token_id}"
        return DataError(f"{name} may not come next. Choose among the tokens of allowed()")


class Meanings(NamedTuple):
    """What each token of a vocabulary stands for, as far as that is geometry."""

    joints: NDArray[np.int64]  # (V,), -1 for a token of no joint
    roles: NDArray[np.int64]  # (V,), equal for tokens that do the same job
    places: NDArray[np.float64]  # (V, 3) in metres, or in a unit that matters about as much


@dataclass(frozen=True)
class Grammar(ABC):
    """A grammar for one window length and one body."""

    window_frames: int = 8
    body: Body = H36M17

    name: ClassVar[str]
    reader: ClassVar[type["TextReader"]]
    bodies: ClassVar[tuple[Body, ...]] = (H36M17,)
    # Whether it writes directions, and so needs canonical bone lengths and the pelvis at 0.
    needs_canonical_bones: ClassVar[bool] = False
    # Whether windows continue each other, with heading and travel. They then lie end to end, +y up.
    continues: ClassVar[bool] = False
    reach_m: ClassVar[float] = np.inf  # a coordinate beyond this is clipped
    knot_end: ClassVar[str] = ""  # matches a token that completes a knot

    def __post_init__(self) -> None:
        check_window_frames(self.window_frames)
        if self.body not in self.bodies:
            names = " or ".join(body.name for body in self.bodies)
            raise UsageError(
                f"the {self.name} grammar holds the body {names}, not {self.body.name}. "
                "Give --method motion, or leave out --body"
            )

    @cached_property
    def vocabulary(self) -> list[str]:
        """Every token; a token's id is its index."""
        return list(self._tokens())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.window_frames, self.body)  # without what is cached

    def text(self, ids: Sequence[int]) -> str:
        return " ".join(map(self.vocabulary.__getitem__, ids))

    @abstractmethod
    def _tokens(self) -> Sequence[str]: ...

    @abstractmethod
    def quantisation(self) -> dict[str, Any]:
        """The constants that a reader of the tokens needs, for an export's sidecar."""

    @abstractmethod
    def sample_windows(self, count: int) -> list[list[int]]:
        """Seeded random windows, as ids, that decode when they follow each other."""

    def start(self) -> State:
        """The state before the first token."""
        raise UsageError(f"the {self.name} grammar cannot guide sampling")

    def meanings(self) -> Meanings:
        raise UsageError(f"the {self.name} grammar has no geometry to make embeddings from")

    def onnx_decoder(self, ids: "Tensor") -> tuple["Tensor", "Tensor"]:
        """From rows of ids, each a window, to poses (batch, J, W, 3) and a flag for each row."""
        raise UsageError(
            f"the {self.name} grammar has no ONNX decoder, which reads each window alone. "
            "Decode it with posetok.decode or `posetok decode`"
        )

    def mirrored(self, texts: Sequence[str]) -> list[str]:
        """These windows with left and right swapped."""
        raise UsageError(
            f"{self.name} tokens have no exact mirror image. "
            "Tokenize with --method motion, or leave out --mirror"
        )

    def excerpt(self, texts: Sequence[str], start: int, stop: int) -> list[str]:
        """Some of the windows of an unbroken run, as a document that decodes alone."""
        return list(texts[start:stop])

    def knot_tokens(self, text: str, is_knot: NDArray[np.bool_]) -> list["KnotTokens"]:
        """A well-formed window's tokens, knot by knot. `is_knot` is its (J, W) mask."""
        frames = [np.flatnonzero(row).tolist() for row in is_knot]
        groups: list[KnotTokens] = []
        held: list[str] = []
        for token in re.findall(r"<[^<>]*>", text):
            joint = self.joint_of(token)
            held.append(token)
            if joint is None or token.strip("</>") in self.body.joints:
                groups.append(KnotTokens(joint, None, held))
                held = []
            elif re.search(self.knot_end, token):
                groups.append(KnotTokens(joint, frames[joint].pop(0), held))
                held = []
        return groups

    def joint_of(self, token: str) -> int | None:
        """The joint that a token names."""
        names = enumerate(self.body.joints)
        return next((joint for joint, name in names if re.match(rf"</?{name}[_>]", token)), None)


class KnotTokens(NamedTuple):
    joint: int | None
    frame: int | None  # None for tokens that are no knot of this window
    tokens: list[str]


def check_window_frames(frames: int) -> None:
    if not MIN_WINDOW_FRAMES <= frames <= MAX_WINDOW_FRAMES:
        raise UsageError(
            f"a window has {MIN_WINDOW_FRAMES} to {MAX_WINDOW_FRAMES} frames, not {frames}"
        )


def random_knots(
    random: np.random.Generator, shape: tuple[int, int, int], fewest: int
) -> NDArray[np.bool_]:
    """An (N, J, W) mask with knots at the ends first, and every count if N is W or more."""
    count, joints, frames = shape
    knot_counts = fewest + (np.arange(count)[:, None] + np.arange(joints)) % (frames + 1 - fewest)
    order = random.random(shape)
    order[..., 0], order[..., -1] = -2, -1
    return order.argsort().argsort() < knot_counts[..., None]
