"""The methods by name, and their settings. A new method needs a line here and nothing else."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from posetok.body.body import BODIES, H36M17, MAX_WINDOW_FRAMES, Body, find_body
from posetok.codec.compact import CompactGrammar
from posetok.codec.grammar import LEVELS, Grammar, Method
from posetok.codec.motion.grammar import MOTION
from posetok.codec.xyz import XyzGrammar
from posetok.errors import UsageError
from posetok.section import Section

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


def grammars() -> tuple[type[Grammar], ...]:
    return tuple(dict.fromkeys(method.grammar for method in METHODS.values()))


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

    def grammar(self, window_frames: int) -> Grammar:
        return grammar(self.method, window_frames, self.body, self.rotations, self.detail)

    def in_effect(self) -> dict[str, object]:
        """The settings that this method reads, with its defaults filled in."""
        values = dict(self) | {"tolerance_mm": self.bound_mm, "max_cps": self.most_knots}
        return {key: values[key] for key in ("method", *self.chosen.settings)}
