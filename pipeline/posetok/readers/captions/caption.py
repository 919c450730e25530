"""One caption, whatever file it came from."""

import math
from typing import NamedTuple


class Caption(NamedTuple):
    video_id: str
    text: str
    start: float = 0.0  # seconds on the video's timeline
    end: float = math.inf
    person: str | None = None  # None means each of the video's people


def caption_range(start: float, end: float) -> tuple[float, float]:
    """NaN leaves that side open, and 0 to 0 is HumanML3D's way to say the whole clip."""
    start = 0.0 if math.isnan(start) else start
    return start, math.inf if math.isnan(end) or start == end == 0 else end
