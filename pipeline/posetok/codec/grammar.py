"""What every method offers: a grammar, a reader of its text, and a search for the knots to write.

The rest of posetok asks a grammar, and never which one it has.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import H36M17, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Body
from posetok.codec.text import Fault, Section
from posetok.errors import DataError, UsageError
from posetok.pose.track import Windows

# Ids 0 and 1 of every vocabulary. They may wrap windows, and mean nothing to a grammar.
AGENT_OPEN, AGENT_CLOSE = "<agent>", "</agent>"

Floats = NDArray[np.float32]
# (N, W, J) distances in mm from each decoded joint: to the clean pose, and to the source if known.
Errors = tuple[Floats, Floats | None]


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


class Level(NamedTuple):
    """What `tokens.detail` sets. The first two are defaults, which the user's settings overrule."""

    window_frames: int
    tokens: Mapping[str, Any]
    thinning: int = 1  # one place in this many is used


LEVELS = {
    "normal": Level(8, {"tolerance_mm": None, "tolerance_deg": 12.0, "keyframe_every": 16}),
    "coarse": Level(32, {"tolerance_mm": 120.0, "tolerance_deg": 36.0, "keyframe_every": 16}, 2),
}


@dataclass(frozen=True)
class Grammar(ABC):
    """A grammar for one window length and one body, with or without rotations."""

    window_frames: int = 8
    body: Body = H36M17
    rotations: bool = False
    detail: str = "normal"  # which places are written and offered; it reads them all

    name: ClassVar[str]
    reader: ClassVar[type["TextReader"]]
    holds_any_body: ClassVar[bool] = False
    holds_rotations: ClassVar[bool] = False
    holds_unseen: ClassVar[bool] = False
    # Whether it writes directions, and so needs canonical bone lengths and the pelvis at 0.
    needs_canonical_bones: ClassVar[bool] = False
    # Whether windows continue each other, with heading and travel. They then lie end to end, +y up.
    continues: ClassVar[bool] = False
    reach_m: ClassVar[float] = np.inf  # a coordinate beyond this is clipped
    knot_end: ClassVar[str] = ""  # matches a token that completes a knot

    def __post_init__(self) -> None:
        if not MIN_WINDOW_FRAMES <= self.window_frames <= MAX_WINDOW_FRAMES:
            raise UsageError(
                f"a window has {MIN_WINDOW_FRAMES} to {MAX_WINDOW_FRAMES} frames, "
                f"not {self.window_frames}"
            )
        if self.body != H36M17 and not self.holds_any_body:
            raise UsageError(
                f"the {self.name} grammar holds the body {H36M17.name}, not {self.body.name}. "
                "Give --method motion, or leave out --body"
            )
        if self.rotations and not self.holds_rotations:
            raise UsageError(
                f"the {self.name} grammar holds no rotations. "
                "Give --method motion, or leave out --rotations"
            )

    @cached_property
    def vocabulary(self) -> list[str]:
        """Every token; a token's id is its index."""
        return list(self._tokens())

    @property
    def core_size(self) -> int:
        """How many of the first tokens suffice for whole windows in which all was seen."""
        return len(self.vocabulary)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.window_frames, self.body, self.rotations, self.detail)  # no caches

    def text(self, ids: Sequence[int]) -> str:
        return " ".join(map(self.vocabulary.__getitem__, ids))

    @abstractmethod
    def _tokens(self) -> Sequence[str]: ...

    @abstractmethod
    def quantisation(self) -> dict[str, Any]:
        """The constants that a reader of the tokens needs, for an export's sidecar."""

    def sample_windows(self, count: int) -> list[list[int]]:
        """Seeded random windows, as ids, that decode when they follow each other."""
        random, state = np.random.default_rng(0), self.start()
        windows: list[list[int]] = [[] for _ in range(count)]
        while (row := state.windows) < count:
            windows[row].append(int(random.choice(np.flatnonzero(state.allowed()))))
            state.push(windows[row][-1])
        return windows

    def start(self, unseen: bool = False) -> State:
        """The state before the first token. It offers tokens that hide a joint only if `unseen`."""
        raise UsageError(f"the {self.name} grammar cannot guide sampling")

    def meanings(self) -> Meanings:
        raise UsageError(f"the {self.name} grammar has no geometry to make embeddings from")

    def mirrored(self, texts: Sequence[str]) -> list[str]:
        """These windows with left and right swapped."""
        raise UsageError(
            f"{self.name} tokens have no exact mirror image. "
            "Tokenize with --method motion, or leave out --mirror"
        )

    def excerpt(self, texts: Sequence[str], start: int, stop: int) -> list[str]:
        """Some of the windows of an unbroken run, as a document that decodes alone."""
        records = self.cropped([{"token_str": text} for text in texts], start, stop)
        return [record["token_str"] for record in records]

    def cropped(
        self, records: Sequence[Mapping[str, Any]], start: int, stop: int
    ) -> list[dict[str, Any]]:
        """The same for one track's records."""
        return list(map(dict, records[start:stop]))

    def mirrored_records(self, records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        mirrored, names = list(map(dict, records)), self.body.joints
        for record in mirrored:
            [record["token_str"]] = self.mirrored([record["token_str"]])
            if counts := record.get("cp_counts"):
                twins = zip(names, self.body.mirror, strict=True)
                record["cp_counts"] = {name: counts[names[twin]] for name, twin in twins}
        return mirrored

    def unseen_ends(self, texts: Sequence[str]) -> tuple[int, int]:
        """How many frames at the start and at the end of an unbroken run show nothing."""
        return 0, 0

    def knot_tokens(self, text: str, is_knot: NDArray[np.bool_]) -> list["KnotTokens"]:
        """A well-formed window's tokens, knot by knot. `is_knot` is its (J, W) mask."""
        frames = [np.flatnonzero(row).tolist() for row in is_knot]
        groups: list[KnotTokens] = []
        held: list[str] = []
        for token in re.findall(r"<[^<>]*>", text):
            names = enumerate(self.body.joints)
            joint = next((j for j, name in names if re.match(rf"</?{name}[_>]", token)), None)
            held.append(token)
            if joint is None or token.strip("</>") in self.body.joints:
                groups.append(KnotTokens(joint, None, held))
                held = []
            elif re.search(self.knot_end, token):
                groups.append(KnotTokens(joint, frames[joint].pop(0), held))
                held = []
        return groups


class KnotTokens(NamedTuple):
    joint: int | None
    frame: int | None  # None for tokens that are no knot of this window
    tokens: list[str]


class Evaluated(NamedTuple):
    poses: Floats  # (N, W, J, 3)
    is_knot: NDArray[np.bool_]  # (N, J, W)
    channels: Mapping[str, NDArray[Any]] = {}  # each (N, W, ...)


Evaluator = Callable[[list[Any], Any], Evaluated]  # from some windows' knots, and their grammar


class Parsed(NamedTuple):
    """A window, as far as it could be read. Without faults it is well formed."""

    grammar: "Grammar | None" = None  # None if its tokens do not give its length
    fps: int = 0  # likewise
    evaluator: Evaluator | None = None  # None if no joint is valid
    knots: Any = None  # in the form that the evaluator takes
    valid: Sequence[bool] = ()  # for each joint; empty if none is
    faults: Sequence[Fault] = ()
    start: int = 0  # as `Fault.at`
    opens_document: bool = False
    real_frames: int | None = None  # None if all are; the rest pad a tail
    facts: Mapping[str, Any] = {}  # about the source, if restored


class TextReader(ABC):
    """Reads a grammar's sections in the order of the text. It may remember where it was."""

    token: ClassVar[str]  # matches its tokens, also with wrong numbers, which are then reported
    mark: ClassVar[str]  # the text with which `opening` begins
    opening: ClassVar[str]  # matches where it takes over from another grammar
    boundary: ClassVar[str]  # a long text may be cut at the end of a match
    restores: ClassVar[bool] = False  # whether its records say where the source was
    bodies: tuple[Body, ...] = ()  # those that it may meet; the decoder sets them

    def __init__(self, kind: "type[Grammar]", any_token: re.Pattern[str], restore: bool) -> None:
        self.of = cache(kind)  # the grammar for a window length and a body
        self.any_token, self.restore = any_token, restore

    @abstractmethod
    def read(self, sections: list[Section]) -> list[list[Parsed]]:
        """Each section's windows."""


@dataclass(frozen=True)
class Fitted:
    """The knots that a search chose for N windows."""

    ids: NDArray[np.int32]  # all the windows' tokens in a row
    offsets: NDArray[np.int64]  # (N + 1,) at which windows start
    is_knot: NDArray[np.bool_]  # (N, J, W)
    measure: Callable[[], Errors]
    side_columns: Mapping[str, list[Any]] = field(default_factory=dict)  # of the records
    counts: Mapping[str, int] = field(default_factory=dict)  # added to the run's
    misses: int | None = None  # windows beyond a tolerance, if the errors alone do not tell


class Limits(NamedTuple):
    """The settings that steer a search, with the method's defaults filled in."""

    bound_mm: float | None
    tolerance_deg: float
    most_knots: int
    keyframe_every: int
    grammar_version: int
    tau_low: float
    tau_high: float


class Search(ABC):
    """Takes videos one after the other, each in order. It may remember where it was."""

    def __init__(self, grammar: Grammar, settings: Limits) -> None:
        self.grammar, self.settings = grammar, settings

    def regrouped(self, batches: Iterable[Windows]) -> Iterator[Windows]:
        """One input's windows, in the batches that `fit` needs."""
        return iter(batches)

    @abstractmethod
    def fit(self, batches: list[Windows]) -> Fitted: ...


@dataclass(frozen=True)
class Method:
    grammar: type[Grammar]
    search: str  # as "module:class", so that a compiled search is loaded only when it is used
    settings: tuple[str, ...]  # the keys of [tokens] that it reads
    max_cps: int = 8
    tolerance_mm: float | None = None  # the default; None if the error has no bound
    floor: tuple[float, str] = (0, "")  # a tolerance must be above this, for the reason given
