"""What passes between the stages: a track, clean frames, windows, and the tally of losses."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.body import JOINT_COUNT

Units = Literal["m", "cm", "mm", "relative"]
Axis = Literal["+x", "-x", "+y", "-y", "+z", "-z"]

METRES_PER_UNIT: dict[Units, float] = {"m": 1.0, "cm": 0.01, "mm": 0.001}

MIN_SOURCE_FPS, MAX_SOURCE_FPS = 1, 2000
MAX_TRACK_FRAMES = 10_000_000
MAX_TRACK_SECONDS = 1_000_000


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

    def __post_init__(self) -> None:
        shape = self.positions.shape
        if shape[1:] != (JOINT_COUNT, 3):
            raise DataError(f"expected positions of shape (T, {JOINT_COUNT}, 3), got {shape}")
        if shape[0] > MAX_TRACK_FRAMES:
            raise DataError(
                f"{shape[0]:,} frames is over the limit of {MAX_TRACK_FRAMES:,}; split the track"
            )
        for name, value, kind in (("units", self.units, Units), ("up", self.up, Axis)):
            if value not in get_args(kind):
                raise DataError(f"expected --{name} {'|'.join(get_args(kind))}, got {value!r}")
        if not MIN_SOURCE_FPS <= self.fps <= MAX_SOURCE_FPS:
            raise DataError(
                f"expected {MIN_SOURCE_FPS} to {MAX_SOURCE_FPS} frames a second, got {self.fps:g}; "
                "check --fps, and that timestamps are in seconds"
            )
        for name, array, expected in (
            ("times", self.times, shape[:1]),
            ("confidence", self.confidence, shape[:2]),
        ):
            if array is not None and array.shape != expected:
                raise DataError(f"expected {name} of shape {expected}, got {array.shape}")
        if self.presence is not None and self.presence.ndim != 1:
            raise DataError(f"expected one presence score a frame, got {self.presence.shape}")
        if shape[0]:
            self._check_times()

    def _check_times(self) -> None:
        end = (len(self.positions) - 1) / self.fps
        if self.times is not None:
            times, end = self.times, self.times[-1]
            for is_wrong, fault in (
                (~np.isfinite(times), "is not a number; fill it in or remove the row"),
                (times < 0, "is negative; count from the start of the video"),
                (
                    np.append(False, times[1:] <= times[:-1]),
                    "is not after the one before; sort the rows and keep one person a track",
                ),
            ):
                if is_wrong.any():
                    row = is_wrong.argmax()
                    raise DataError(f"the time of row {row + 1}, {times[row]:g} s, {fault}")
        if end > MAX_TRACK_SECONDS:
            raise DataError(
                f"the track ends at {end:,.0f} s, over the limit of {MAX_TRACK_SECONDS:,} s; "
                "times must be seconds from the start of the video"
            )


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
