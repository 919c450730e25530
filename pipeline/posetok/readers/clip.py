"""What every container's reader gives: one person's points, as they were saved."""

from collections.abc import Iterable
from dataclasses import dataclass

from numpy.typing import NDArray

from posetok.body.mapping.joint_map import Points
from posetok.body.mapping.skeletons import Skeleton
from posetok.pose.track import Axis, Units


@dataclass(frozen=True)
class Clip:
    shape: tuple[int, ...]  # (frames, points, 3), or 4 with confidence
    blocks: Iterable[NDArray]  # the frames in order; use them up before asking for the next clip
    video_id: str | None = None  # if the file states one
    suffix: str = ""  # tells apart the people or samples of one video
    names: tuple[str, ...] | None = None  # of the points
    frames: NDArray | None = None  # (frames,) numbers, counted from 0
    times: NDArray | None = None  # (frames,) seconds
    confidence: NDArray | None = None  # (frames, points), if it is not in the blocks
    presence: NDArray | None = None  # (frames,)
    units: Units | None = None
    fps: float | None = None
    stated_frames: int | None = None  # what a header claims
    known: Points | None = None  # our joints, if a hierarchy has told which points they are
    up: Axis | None = None  # used unless the user or a preset declares one
    skeleton: Skeleton | None = None  # the order of unnamed points; comes before --skeleton
    travels: bool = True  # False if the root is fixed or follows the camera
    notes: tuple[str, ...] = ()  # how the file was understood, for `inspect`
    warnings: tuple[str, ...] = ()  # what a run's summary must show
    since: int = 1  # the reader's version from which this clip is read as it is now
