"""What every reader gives: one person's points, as they were saved."""

import errno
import lzma
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from tokenize import TokenError
from typing import Any

from numpy.typing import NDArray

from posetok.body.body import Rig
from posetok.body.names import Skeleton
from posetok.errors import DataError
from posetok.pose.track import Axis, Units
from posetok.readers.settings import SourceSettings
from posetok.store.blocks import damaged

# The numbers that follow a point's x, y and z decide how wide it is.
WITH_CONFIDENCE = 4
WITH_ROTATION = 7  # xyzw: its rotation in the world, away from the rig's rest pose
_MALFORMED = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, pickle.UnpicklingError, struct.error),
    *(TokenError, SyntaxError, EOFError, OSError, RuntimeError, MemoryError),
    *(LookupError, TypeError, ValueError, AttributeError, OverflowError),
)


@contextmanager
def parsing() -> Iterator[None]:
    """Whatever a parser raises about a file's bytes becomes a DataError."""
    try:
        yield
    except _MALFORMED as error:
        is_the_disks = getattr(error, "errno", None) not in (None, errno.EINVAL)
        if is_the_disks or isinstance(error, DataError):
            raise
        raise damaged(f"{type(error).__name__}: {str(error)[:200]}") from error


class NoMotionError(DataError):
    """The file is sound, but holds something other than motion, such as labels or settings."""


@dataclass(frozen=True)
class Clip:
    shape: tuple[int, ...]  # (frames, points, 3), or one of the widths above
    # The frames in order; use them up before asking for the next clip. Or a function that gives
    # them anew each time, and need only work out the points that it is asked for.
    blocks: Iterable[NDArray] | Callable[[Collection[int]], Iterable[NDArray]]
    video_id: str | None = None  # if the file states one
    suffix: str = ""  # tells apart the people, samples or animations of one video
    names: tuple[str, ...] | None = None  # of the points
    skeleton: Skeleton | None = None  # the order of unnamed points; comes before --skeleton
    rig: Rig | None = None  # whose joints the points are
    frames: NDArray | None = None  # (frames,) numbers, counted from 0
    times: NDArray | None = None  # (frames,) seconds
    confidence: NDArray | None = None  # (frames, points), if it is not in the blocks
    presence: NDArray | None = None  # (frames,)
    units: Units | None = None
    up: Axis | None = None  # used unless the user or a preset declares one
    fps: float | None = None
    stated_frames: int | None = None  # what a header claims
    travels: bool = True  # False if the root is fixed or follows the camera
    facts: Mapping[str, Any] = field(default_factory=dict)  # plain data, for the track's own
    notes: tuple[str, ...] = ()  # how the file was understood, for `inspect`
    warnings: tuple[str, ...] = ()  # what a run's summary must show
    error: DataError | None = None  # why this clip fails, though its file's others may not

    def read(self, points: Collection[int] = ()) -> Iterable[NDArray]:
        return self.blocks(points or range(self.shape[1])) if callable(self.blocks) else self.blocks

    def lacks(self, settings: SourceSettings) -> list[str]:
        """What neither it nor the user has said."""
        has_rate = self.fps or self.times is not None or settings.fps or settings.fps_json
        said = self.units or settings.units, self.up or settings.up, has_rate
        return [key for key, value in zip(("units", "up", "fps"), said, strict=True) if not value]

    @classmethod
    def failed(cls, cause: object, video_id: str | None = None, suffix: str = "") -> "Clip":
        return cls((0, 0, 3), [], video_id, suffix, error=DataError(str(cause)))
