"""Settings of the clean and window stages."""

from pydantic import Field

from posetok.pose.body import MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES
from posetok.pose.track import Axis
from posetok.section import Section


class CleanSettings(Section):
    up: Axis = Field("+y", description="up axis of the output")


class WindowSettings(Section):
    frames: int = Field(
        8, ge=MIN_WINDOW_FRAMES, le=MAX_WINDOW_FRAMES, description="frames in a window"
    )
    stride: int | None = Field(
        None,
        ge=1,
        le=2**31,
        description="windows start at multiples of this; the window length, or 8 for `tokenize`",
    )
