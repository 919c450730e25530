"""What `posetok decode` has to say once it has finished."""

from collections import Counter
from dataclasses import dataclass, field

from posetok.body.body import FPS
from posetok.codec.decoder import Decoded
from posetok.errors import DataError

SHOWN_PROBLEMS = 20


@dataclass
class Summary:
    windows: int = 0
    frames: int = 0
    joints: int = 0
    valid_windows: int = 0
    valid_joints: int = 0
    problems: int = 0
    first_problems: list[str] = field(default_factory=list)
    windows_by_fps: Counter[int] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)

    def add(self, batch: Decoded, video_id: str | None = None) -> None:
        self.windows += len(batch)
        self.frames = batch.shape[1]
        self.joints += batch.valid.size
        self.valid_windows += int(batch.valid.all(axis=1).sum())
        self.valid_joints += int(batch.valid.sum())
        self.windows_by_fps.update(batch.fps.tolist())
        self.problems += len(batch.problems)
        prefix = "" if video_id is None else f"video {video_id!r}: "
        room = SHOWN_PROBLEMS - len(self.first_problems)
        self.first_problems += [f"{prefix}{problem}" for problem in batch.problems[:room]]

    def require_a_pose(self) -> None:
        if not self.valid_joints:
            reason = self.first_problems[0] if self.problems else "it has no records"
            raise DataError(f"no pose could be decoded: {reason}")

    def warnings(self) -> list[str]:
        # A stack of windows cannot say that some of its rows run at another rate.
        rates = [
            f"{count:,} of {self.windows:,} windows are at {fps} fps, and not resampled to {FPS}"
            for fps, count in sorted(self.windows_by_fps.items())
            if fps not in (0, FPS)
        ]
        problems = _shortened(self.first_problems, self.problems)
        return problems + rates + _shortened(self.notes, len(self.notes))

    def __str__(self) -> str:
        return (
            f"{self.windows:,} windows of {self.frames} frames; valid: {self.valid_windows:,} "
            f"({self.valid_windows / self.windows:.1%}), and {self.valid_joints:,} of "
            f"{self.joints:,} joints; problems: {self.problems:,}"
        )


def _shortened(lines: list[str], total: int) -> list[str]:
    more = total - SHOWN_PROBLEMS
    return lines[:SHOWN_PROBLEMS] + ([f"and {more:,} more"] if more > 0 else [])
