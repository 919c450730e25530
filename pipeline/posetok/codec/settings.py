"""Settings of the tokenize stage."""

from typing import Literal

from pydantic import Field

from posetok.pose.body import MAX_WINDOW_FRAMES
from posetok.section import Section

Method = Literal["curvature"]

# Part of the recipe: raise a method's number whenever its output changes.
METHOD_VERSIONS: dict[Method, int] = {"curvature": 1}


class TokenSettings(Section):
    method: Method = Field("curvature", description="how knots are chosen")
    tau_low: float = Field(0.005, ge=0, description="curvature under which a joint gets 2 knots")
    tau_high: float = Field(0.05, ge=0, description="curvature under which a joint gets 4 knots")
    max_cps: int = Field(8, ge=2, le=MAX_WINDOW_FRAMES, description="most knots for one joint")

    def in_effect(self) -> dict[str, object]:
        """The settings that this method reads, with its defaults filled in."""
        return self.model_dump()
