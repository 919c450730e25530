"""Settings of the clean and window stages."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from posetok.body.body import MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES
from posetok.pose.track import Axis
from posetok.section import Section

SMOOTH_FRAMES = 5
_PERCENT_ABOVE = 20  # some detectors' scores pass 1, but not by this much


def full_score(scores: NDArray[np.float32] | None) -> int:
    """100 if a tool's scores are percentages, and otherwise 1."""
    is_percent = scores is not None and ((scores > _PERCENT_ABOVE) & (scores <= 100)).any()
    return 100 if is_percent else 1


def as_share(limit: float) -> float:
    """A limit on scores, which may be given in percent too."""
    return limit / 100 if limit >= _PERCENT_ABOVE else limit


class CleanSettings(Section):
    up: Axis | Literal[False] = Field(
        "+y", description="up axis of the output; false keeps the input's axes"
    )
    drop_zero_frames: bool = Field(
        True, description="an all-zero frame is missing, as is a lone zero joint but the root"
    )
    min_confidence: float = Field(
        0.3, ge=0, description="a joint with less confidence is missing; 0 is off"
    )
    max_bone_error: float = Field(
        0.18,
        ge=0,
        description="body lengths by which a bone may differ from its usual length; 0 is off",
    )
    max_jump: float = Field(
        0.04,
        ge=0,
        description="body lengths that the joints may move on average between two frames, beyond "
        "what the motion before and after explains; 0 is off",
    )
    max_joint_jump: float = Field(0.15, ge=0, description="the same for any one joint; 0 is off")
    max_resize: float = Field(
        0.15, ge=0, description="share by which the body may change size between frames; 0 is off"
    )
    max_speed: float = Field(
        20.0, ge=0, description="body lengths a second that a joint may move; 0 is off"
    )
    max_gap_frames: int = Field(
        5, ge=0, le=300, description="longest gap to fill, in frames at 30 fps; 0 is off"
    )
    resample: bool = Field(
        True, description="resample to 30 fps; false takes each source frame as 1/30 s"
    )
    smooth_frames: int | None = Field(
        None,
        ge=0,
        le=61,
        description="frames at 30 fps to smooth over, an odd number; 5, or 1 (off) for a source "
        "that is smooth already",
    )
    center: bool = Field(True, description="put the root at the origin")
    canonical_bones: bool = Field(True, description="give every bone its canonical length")
    travel: bool | None = Field(None, description="keep the root's path beside the pose; on")

    @field_validator("smooth_frames")
    @classmethod
    def _centred(cls, frames: int | None) -> int | None:
        if frames and frames % 2 == 0:
            raise ValueError(f"an even span would lag; use {frames - 1} or {frames + 1}")
        return frames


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
    min_presence: float = Field(
        0.75, ge=0, description="detector score under which the person is absent; 0 is off"
    )
    absent_share: float = Field(
        0.5, gt=0, le=1, description="a window goes when this share of its frames or more is absent"
    )
