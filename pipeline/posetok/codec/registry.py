"""The methods by name, their settings, and the one door to them all: windows in, tokens out."""

import pkgutil
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from posetok.body.body import BODIES, H36M17, MAX_WINDOW_FRAMES, Body, find_body
from posetok.codec.compact import CompactGrammar
from posetok.codec.grammar import LEVELS, Errors, Fitted, Floats, Grammar, Limits, Method, Search
from posetok.codec.jit import entry, share_between_hosts
from posetok.codec.motion.grammar import MOTION
from posetok.codec.xyz import XyzGrammar
from posetok.errors import UsageError
from posetok.pose.track import Windows
from posetok.section import Section

# A new method needs a row here and nothing else.
_SEARCH = "posetok.codec.searches:"
METHODS: dict[str, Method] = {
    "curvature": Method(XyzGrammar, f"{_SEARCH}Curvature", ("tau_low", "tau_high", "max_cps")),
    "fit": Method(
        XyzGrammar,
        f"{_SEARCH}Fit",
        ("tolerance_mm", "max_cps"),
        tolerance_mm=20.0,
        floor=(13.6, "the quantiser alone can put a joint 13.6 mm off"),
    ),
    "compact": Method(
        CompactGrammar,
        f"{_SEARCH}Compact",
        ("tolerance_mm", "max_cps"),
        max_cps=MAX_WINDOW_FRAMES,
        tolerance_mm=24.0,
        floor=(18.0, "its grid of directions alone can put a joint nearly 18 mm off"),
    ),
    "motion": MOTION,
}


@dataclass(frozen=True, kw_only=True)
class Encoded(Fitted):
    texts: list[bytes]  # each window's tokens, in ASCII, with spaces between them
    token_counts: NDArray[np.int64]  # (N,)
    clipped: NDArray[np.int64]  # (N,) input coordinates beyond the grammar's range
    errors_mm: Floats | None  # these two are what `measure` gives, if it was called
    source_errors_mm: Floats | None
    misses: int  # windows with a joint beyond the tolerance


def grammar(
    method: str,
    window_frames: int = 8,
    body: str | Body = H36M17.name,
    rotations: bool = False,
    detail: str = "normal",
) -> Grammar:
    """The grammar that a method writes: its `vocabulary`, and `start()` to guide sampling."""
    if method not in METHODS:
        raise UsageError(f"{method!r} is not a method. Give one of {', '.join(METHODS)}")
    return METHODS[method].grammar(window_frames, find_body(body), rotations, detail)


class TokenSettings(Section):
    method: str = Field(
        "curvature", description=f"how knots are chosen and written ({', '.join(METHODS)})"
    )
    body: str = Field(
        H36M17.name,
        description=f"the joints that are kept ({', '.join(BODIES)}, or a body's TOML file)",
    )
    detail: Literal["normal", "coarse"] = Field(
        "normal",
        description="with motion, normal or coarse, which has fewer tokens and other "
        "defaults for the window, the tolerances and the keyframes",
    )
    rotations: bool = Field(False, description="with motion, also keep each joint's rotation")
    tolerance_deg: float = Field(
        12.0, gt=0, le=90, description="with rotations, most that a joint's rotation may be off"
    )
    tau_low: float = Field(0.005, ge=0, description="curvature under which a joint gets 2 knots")
    tau_high: float = Field(0.05, ge=0, description="curvature under which a joint gets 4 knots")
    tolerance_mm: float | None = Field(
        None,
        gt=0,
        le=10_000,
        description="most that a decoded joint may be off; 20 for fit, 24 for compact and motion",
    )
    max_cps: int | None = Field(
        None,
        ge=2,
        le=MAX_WINDOW_FRAMES,
        description="most knots for one joint; 8, or no limit for compact and motion",
    )
    keyframe_every: int = Field(
        16, ge=1, le=4096, description="with motion, windows from one keyframe to the next"
    )
    grammar_version: int = Field(
        2, ge=1, le=2, description="with motion, 1 writes only whole windows that were wholly seen"
    )

    @model_validator(mode="before")
    @classmethod
    def _with_level(cls, given: Any) -> Any:
        level = LEVELS.get(str(given.get("detail"))) if isinstance(given, dict) else None
        return {**level.tokens, **given} if level else given

    @field_validator("method")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in METHODS:
            raise ValueError(f"expected one of {', '.join(map(repr, METHODS))}")
        return name

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.detail != "normal" and "detail" not in self.chosen.settings:
            raise ValueError(f"{self.method} has no {self.detail} level. Give --method motion")
        floor, reason = self.chosen.floor
        floor *= LEVELS[self.detail].thinning
        if self.bound_mm is not None and self.bound_mm <= floor:
            raise ValueError(
                f"a tolerance of {self.bound_mm:g} mm is too small for {self.method}: "
                f"{reason}. Give --tolerance-mm above {floor:g}"
            )
        if self.rotations and self.grammar_version == 1:
            raise ValueError("version 1 of the grammar has no rotations. Leave out grammar_version")
        return self

    @property
    def chosen(self) -> Method:
        return METHODS[self.method]

    @property
    def bound_mm(self) -> float | None:
        """The tolerance in effect; None for a method that has none."""
        given = self.tolerance_mm or LEVELS[self.detail].tokens["tolerance_mm"]
        return self.chosen.tolerance_mm and (given or self.chosen.tolerance_mm)

    @property
    def most_knots(self) -> int:
        """`max_cps` in effect."""
        return self.max_cps or self.chosen.max_cps

    def in_effect(self) -> dict[str, object]:
        """The settings that this method reads, with its defaults filled in."""
        values = dict(self) | {"tolerance_mm": self.bound_mm, "max_cps": self.most_knots}
        return {key: values[key] for key in ("method", *self.chosen.settings)}


class Encoder:
    """Takes videos one after the other, each in order, since a window may continue the last."""

    def __init__(self, settings: TokenSettings, grammar: Grammar) -> None:
        self.settings, self.grammar = settings, grammar
        search = pkgutil.resolve_name(settings.chosen.search)
        limits = Limits(*(getattr(settings, name) for name in Limits._fields))
        self._search: Search = search(grammar, limits)
        self.prepared = self._search.regrouped  # one input's windows, as `encode` takes them

    def encode(self, batches: list[Windows], measure: bool = False) -> Encoded:
        """The errors of a method that bounds them are measured even without `measure`."""
        fitted = self._search.fit(batches)
        reach, bound = self.grammar.reach_m, self.settings.bound_mm
        errors, source_errors = fitted.measure() if measure or bound else (None, None)
        misses = fitted.misses
        if misses is None and bound and errors is not None:
            misses = int((errors.astype(np.float64) > bound).any(axis=(1, 2)).sum())
        return Encoded(
            **vars(replace(fitted, misses=misses or 0)),
            texts=spelled(self.grammar, fitted.ids, fitted.offsets),
            token_counts=np.diff(fitted.offsets),
            clipped=np.concatenate([(abs(b.poses) > reach).sum(axis=(1, 2, 3)) for b in batches]),
            errors_mm=errors,
            source_errors_mm=source_errors,
        )

    def measure(self, batches: list[Windows]) -> Errors:
        """The errors alone, for a sample of windows that stand alone."""
        return self._search.fit(batches).measure()


def prepare(encoder: Encoder, shared_folder: Path | None = None) -> None:
    """Load, or compile and store, what the method needs, before workers fork or tasks start.

    Compiled code goes to `shared_folder` if the user's cache folder cannot be written.
    This sets numba's target for the whole process, so it is for commands, not for library calls.
    """
    share_between_hosts(shared_folder)
    shape = 1, encoder.grammar.window_frames, len(encoder.grammar.body.joints)
    poses = np.full((*shape, 3), encoder.grammar.body.rest_pose, np.float32)
    rotations = np.full((*shape, 4), (0, 0, 0, 1), np.float32)
    windows = Windows("", np.zeros(1, np.int64), poses, {"rotations": rotations})
    encoder.encode(list(encoder.prepared([windows])), measure=True)


def spelled(grammar: Grammar, ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> list[bytes]:
    """The tokens from each offset to the next, in ASCII, with spaces between them."""
    words, lengths = _spellings(grammar)
    if len(ids) and not 0 <= ids.min() <= ids.max() < len(words):
        raise IndexError(f"an id is outside the vocabulary of {grammar.name}")
    text, starts = np.empty(len(ids) * words[0].nbytes, np.uint8), np.zeros(len(offsets), np.int64)
    write_tokens(words, lengths, ids, offsets, text, starts)
    view = text.data
    return [view[start : end - 1].tobytes() for start, end in pairwise(starts.tolist())]


@cache
def _spellings(grammar: Grammar) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Each token with a space after it, padded to whole 64-bit words; and its length."""
    tokens = np.array([f"{token} " for token in grammar.vocabulary], np.bytes_)
    padded = tokens.astype(f"S{tokens.itemsize + -tokens.itemsize % 8}")
    return padded.view("<i8").reshape(len(tokens), -1), np.strings.str_len(tokens).astype(np.uint8)


@entry
def write_tokens(
    words: NDArray[np.int64],
    lengths: NDArray[np.uint8],
    ids: NDArray[np.int32],
    offsets: NDArray[np.int64],
    text: NDArray[np.uint8],
    starts: NDArray[np.int64],
) -> None:
    """Each token is copied with its padding, eight bytes at a time; the next overwrites that."""
    at = 0
    for window in range(len(offsets) - 1):
        for index in range(offsets[window], offsets[window + 1]):
            token = np.uint32(ids[np.uint64(index)])
            for part in range(words.shape[1]):
                word = words[token, part]
                for byte in range(8):
                    text[np.uint64(at + 8 * part + byte)] = word >> 8 * byte & 255
            at += lengths[token]
        starts[window + 1] = at
