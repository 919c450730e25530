"""Settings of the tokenize stage."""

from typing import Literal, Self

from pydantic import Field, model_validator

from posetok.pose.body import MAX_WINDOW_FRAMES
from posetok.section import Section

Method = Literal["curvature", "fit", "compact"]

# Part of the recipe: raise a method's number whenever its output changes.
METHOD_VERSIONS: dict[Method, int] = {"curvature": 1, "fit": 1, "compact": 1}

DEFAULT_TOLERANCES_MM: dict[Method, float] = {"fit": 20.0, "compact": 24.0}
# A tolerance must be above these, for the reason given.
TOLERANCE_FLOORS_MM: dict[Method, tuple[float, str]] = {
    "fit": (13.6, "the quantiser alone can put a joint 13.6 mm off"),
    "compact": (18.0, "its grid of directions alone can put a joint nearly 18 mm off"),
}


class TokenSettings(Section):
    method: Method = Field("curvature", description="how knots are chosen and written")
    body: Literal["h36m17", "smpl22"] = Field("h36m17", description="the joints that are kept")
    tau_low: float = Field(0.005, ge=0, description="curvature under which a joint gets 2 knots")
    tau_high: float = Field(0.05, ge=0, description="curvature under which a joint gets 4 knots")
    tolerance_mm: float | None = Field(
        None,
        gt=0,
        le=10_000,
        description="most that a decoded joint may be off; 20 for fit, 24 for compact",
    )
    max_cps: int | None = Field(
        None,
        ge=2,
        le=MAX_WINDOW_FRAMES,
        description="most knots for one joint; 8, or no limit for compact",
    )

    @model_validator(mode="after")
    def _tolerance_can_be_met(self) -> Self:
        if self.bound_mm is not None:
            floor, reason = TOLERANCE_FLOORS_MM[self.method]
            if self.bound_mm <= floor:
                raise ValueError(
                    f"a tolerance of {self.bound_mm:g} mm is too small for {self.method}: "
                    f"{reason}. Give --tolerance-mm above {floor:g}"
                )
        return self

    @property
    def bound_mm(self) -> float | None:
        """The tolerance in effect; None for a method that has none."""
        if self.method == "curvature":
            return None
        return self.tolerance_mm or DEFAULT_TOLERANCES_MM[self.method]

    @property
    def most_knots(self) -> int:
        """`max_cps` in effect."""
        return self.max_cps or (MAX_WINDOW_FRAMES if self.method == "compact" else 8)

    def in_effect(self) -> dict[str, object]:
        """The settings that this method reads, with its defaults filled in."""
        own = (
            {"tau_low": self.tau_low, "tau_high": self.tau_high}
            if self.method == "curvature"
            else {"tolerance_mm": self.bound_mm}
        )
        return {"method": self.method, **own, "max_cps": self.most_knots}
