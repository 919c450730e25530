"""What passes between the stages: a track, clean frames, windows, settings, and a tally."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from posetok.body.body import H36M17, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Axis, Body, Units
from posetok.errors import DataError
from posetok.section import Section

MIN_SOURCE_FPS, MAX_SOURCE_FPS = 1, 2000
MAX_TRACK_FRAMES = 10_000_000
MAX_TRACK_SECONDS = 1_000_000

# What is known of each frame beside its pose, by name. Names that are not listed pass through.
#   confidence (J,)    the tool's score for each joint; cleaning uses it up
#   rotations  (J, 4)  each joint's rotation in the world away from `rest`, xyzw; NaN if unknown
# Cleaning adds:
#   presence   ()      the detector's score; windowing uses it up
#   travel     (3,)    the root's path, scaled to the canonical legs; NaN if the track has none
#   scale      ()      by which that path was multiplied
#   source     (J, 3)  the joints before smoothing, centring and canonical bones
#   bridges    (J, 3)  where an unseen joint is put so that it carries seen ones; otherwise NaN
# A codec that can say "unseen" finds the bridges in the poses, and:
#   seen       (J,)    1 or 0; the channel is absent if all is seen
Channels = Mapping[str, NDArray[np.float32]]

# What holds for a whole track, as JSON's values. Names that are not listed pass through.
#   source     the kind of file
#   animation  true if a pose may be held on purpose, as in BVH, glTF and FBX files
#   rigged     true if a skeleton places the joints, so that no two can be mixed up
#   smooth     true if it was captured or filtered, and needs no more smoothing
#   origin     what was subtracted from every position, in the units and axes of the positions
#   rest       (J, 3) the source's rest pose, in the file's own units and axes
#   lacks      the indices of the joints that this kind of source never has, such as fingers
#   guessed    those that only continue the trunk; a codec that can say "unseen" does so
# Cleaning adds:
#   up, units, fps  the source's
#   metres     in one of the source's units
#   first_frame  where the 30 fps timeline starts, unless at 0
#   frames     where the 30 fps timeline ends: the last frame's id plus 1
#   clean_up   the up axis of the clean poses, unless it is +y
Facts = Mapping[str, Any]


class TrackId(NamedTuple):
    """Whose motion it is. The parts travel apart, and are never parsed back out of `name`."""

    video: str
    suffix: str = ""  # tells apart the people or samples of one video, such as "_p1"

    @property
    def name(self) -> str:
        """The `video_id` of the track's records."""
        return self.video + self.suffix


@dataclass(frozen=True)
class Track:
    """One person's motion in a body's joint order, in the units and axes that it was saved in."""

    id: TrackId
    positions: NDArray[np.float32]  # (T, J, 3); NaN where a joint is missing
    units: Units
    up: Axis
    fps: float
    times: NDArray[np.float64] | None = None  # (T,) rising seconds; None means row / fps
    presence: NDArray[np.float32] | None = None  # detector score of video frame i, at i / fps
    body: Body = H36M17
    travels: bool = True  # False if the pelvis is fixed or follows the camera, as a lifter's does
    channels: Channels = field(default_factory=dict, repr=False)  # each (T, ...)
    facts: Facts = field(default_factory=dict, repr=False)

    @property
    def video_id(self) -> str:
        return self.id.name

    @property
    def confidence(self) -> NDArray[np.float32] | None:
        return self.channels.get("confidence")

    def __len__(self) -> int:
        return len(self.positions)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, rows: slice) -> Self:
        """Some of the frames. They keep their place on the video's timeline, and all else."""
        if not isinstance(rows, slice) or (rows.step or 1) < 1:
            raise TypeError("a track takes a forward slice of its frames, such as track[30:90]")
        times = np.arange(len(self)) / self.fps if self.times is None else self.times
        return replace(
            self,
            positions=self.positions[rows],
            fps=self.fps / (rows.step or 1),
            times=times[rows],
            presence=None if self.presence is None else self.presence[:: rows.step],
            channels={name: values[rows] for name, values in self.channels.items()},
        )

    def __post_init__(self) -> None:
        shape, joints = self.positions.shape, len(self.body.joints)
        if shape[1:] != (joints, 3):
            raise DataError(f"expected positions of shape (T, {joints}, 3), got {shape}")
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
        known = {"times": shape[:1], "confidence": shape[:2], "rotations": (*shape[:2], 4)}
        arrays: Any = ({} if self.times is None else {"times": self.times}) | dict(self.channels)
        for name, array in arrays.items():
            if array.shape != (expected := known.get(name, (shape[0], *array.shape[1:]))):
                raise DataError(f"expected {name} of shape {expected}, got {array.shape}")
        if self.presence is not None and self.presence.ndim != 1:
            raise DataError(f"expected one presence score a frame, got {self.presence.shape}")
        times = np.array([len(self) - 1]) / self.fps if self.times is None else self.times
        faults = {
            "is not a number; fill it in or remove the row": ~np.isfinite(times),
            "is negative; count from the start of the video": times < 0,
            "is not after the one before; sort the rows and keep one person a track": (
                np.append(False, times[1:] <= times[:-1])
            ),
        }
        for fault, is_wrong in faults.items():
            if len(self) and is_wrong.any():
                row = is_wrong.argmax()
                raise DataError(f"the time of row {row + 1}, {times[row]:g} s, {fault}")
        if (end := times.max(initial=0)) > MAX_TRACK_SECONDS:
            raise DataError(
                f"the track ends at {end:,.0f} s, over the limit of {MAX_TRACK_SECONDS:,} s; "
                "times must be seconds from the start of the video"
            )


@dataclass(frozen=True)
class _Block:
    video_id: str
    ids: NDArray[np.int64]  # rising, on the 30 fps timeline
    poses: NDArray[np.float32]  # NaN where a joint is unseen
    channels: Channels = field(default_factory=dict)
    facts: Facts = field(default_factory=dict)

    def rows(self, rows: Any) -> Self:
        channels = {name: values[rows] for name, values in self.channels.items()}
        return type(self)(self.video_id, self.ids[rows], self.poses[rows], channels, self.facts)

    def changed(self, poses: Any = None, **channels: Any) -> Self:
        """With these poses and channels. A channel of None is taken away."""
        kept = {n: each for n, each in {**self.channels, **channels}.items() if each is not None}
        return replace(self, poses=self.poses if poses is None else poses, channels=kept)

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        """It has the first one's id and facts. A channel that a block lacks is NaN, `seen` 1."""
        shapes = {n: each.shape[1:] for block in blocks for n, each in block.channels.items()}
        channels = {}
        for name, shape in shapes.items():
            filler = np.full((1, *shape), 1 if name == "seen" else np.nan, np.float32)
            parts = [(block.channels.get(name), len(block.ids)) for block in blocks]
            whole = [filler.repeat(rows, axis=0) if part is None else part for part, rows in parts]
            channels[name] = np.concatenate(whole)
        ids, poses = (np.concatenate([getattr(b, n) for b in blocks]) for n in ("ids", "poses"))
        return cls(blocks[0].video_id, ids, poses, channels, blocks[0].facts)


class Frames(_Block):
    """A block of one video's clean track, (n, J, 3). Blocks follow in time; absent ids are gaps."""


class Windows(_Block):
    """A batch of one video's windows. Poses are (N, W, J, 3), and channels (N, W, ...)."""

    @property
    def window_ids(self) -> NDArray[np.int64]:
        return self.ids


@dataclass
class Tally:
    """Counts that add up across inputs, under dotted names such as `windows.dropped.nan`."""

    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    losses: Counter[tuple[str, str]] = field(default_factory=Counter)  # by video id and name

    def lose(self, video_id: str, name: str, count: int) -> None:
        """Count frames or windows that a video lost."""
        if count:
            self.counts[name] += count
            self.losses[video_id, name] += count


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
