"""What passes between the stages: a track, clean frames, windows, and the tally of losses."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Units = Literal["m", "cm", "mm", "relative"]
Axis = Literal["+x", "-x", "+y", "-y", "+z", "-z"]


@dataclass(frozen=True)
class Track:
    """One person's motion in H36M joint order, in the units and axes that it was saved in."""

    video_id: str
    positions: NDArray[np.float32]  # (T, 17, 3); NaN where a joint is missing
    units: Units
    up: Axis
    fps: float
    times: NDArray[np.float64] | None = None  # (T,) rising seconds; None means row / fps
    confidence: NDArray[np.float32] | None = None  # (T, 17)
    presence: NDArray[np.float32] | None = None  # detector score of video frame i, at i / fps


@dataclass(frozen=True)
class Frames:
    """A block of one video's clean track. A video's blocks follow each other in time."""

    video_id: str
    frame_ids: NDArray[np.int64]  # (n,) rising, on the 30 fps timeline; absent ids are gaps
    poses: NDArray[np.float32]  # (n, 17, 3); NaN where a joint is missing
    presence: NDArray[np.float32] | None = None  # (n,)


@dataclass(frozen=True)
class Windows:
    """A batch of one video's windows."""

    video_id: str
    window_ids: NDArray[np.int64]  # (N,)
    poses: NDArray[np.float32]  # (N, W, 17, 3), finite


@dataclass
class Tally:
    """Counts that add up across inputs, under dotted names such as `windows.dropped.nan`."""

    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
