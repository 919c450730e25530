"""`posetok decode`: a file of tokens to a `.npy`, a batch at a time."""

import io
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from posetok.codec.decoded import Decoded, Problem
from posetok.codec.decoder import decode_batches
from posetok.codec.parsing.passages import Source
from posetok.errors import DataError
from posetok.formats.atomic import replacing
from posetok.formats.records.read import read_tokens, record_kind
from posetok.pose.body import FPS, JOINT_COUNT
from posetok.pose.track import Axis

SHOWN_PROBLEMS = 20


@dataclass
class Summary:
    windows: int = 0
    frames: int = 0
    valid_windows: int = 0
    valid_joints: int = 0
    problems: int = 0
    first_problems: list[Problem] = field(default_factory=list)
    windows_by_fps: Counter[int] = field(default_factory=Counter)
    animated_frames: int = 0

    def add(self, batch: Decoded) -> None:
        self.windows += len(batch)
        self.frames = batch.shape[1]
        self.valid_windows += int(batch.valid.all(axis=1).sum())
        self.valid_joints += int(batch.valid.sum())
        self.windows_by_fps.update(batch.fps.tolist())
        self.problems += len(batch.problems)
        self.first_problems += batch.problems[: SHOWN_PROBLEMS - len(self.first_problems)]

    def problem_lines(self) -> list[str]:
        more = self.problems - len(self.first_problems)
        return [*map(str, self.first_problems), *([f"and {more:,} more"] if more else [])]

    def rate_lines(self) -> list[str]:
        """The array cannot say that some of its rows run at another rate."""
        return [
            f"{count:,} of {self.windows:,} windows are at {fps} fps, and not resampled to {FPS}"
            for fps, count in sorted(self.windows_by_fps.items())
            if fps not in (0, FPS)
        ]

    def __str__(self) -> str:
        return (
            f"{self.windows:,} windows of {self.frames} frames; valid: {self.valid_windows:,} "
            f"({self.valid_windows / self.windows:.1%}), and {self.valid_joints:,} of "
            f"{self.windows * JOINT_COUNT:,} joints; problems: {self.problems:,}"
        )


def decode_file(
    file: str, output: Path | None, gif: Path | None, up: Axis, strict: bool, frames: int | None
) -> Summary:
    """Nothing is written unless all of `file` can be decoded. `-` is standard input."""
    from posetok.inspection.animation import MAX_FRAMES, animate

    summary = Summary()
    opening = []
    with ExitStack() as stack:
        npy = None
        if output:
            npy = stack.enter_context(stack.enter_context(replacing(output)).open("wb"))
        for batch in _batches(file, strict, frames):
            if gif and summary.windows * summary.frames < MAX_FRAMES:
                opening.append(batch.poses.reshape(-1, JOINT_COUNT, 3))
            summary.add(batch)
            if npy:
                _append(npy, batch, summary.windows)
        if not summary.valid_joints:
            reason = summary.first_problems[0] if summary.problems else "it has no records"
            raise DataError(f"{_name(file)}: no pose could be decoded: {reason}")
        if gif:
            summary.animated_frames = animate(gif, {"decoded": np.concatenate(opening)}, up)
    return summary


def _name(file: str) -> str:
    return "standard input" if file == "-" else file


def _batches(file: str, strict: bool, frames: int | None) -> Iterator[Decoded]:
    sources: Source | Iterable[Source]
    try:
        kind = None if file == "-" else record_kind(Path(file))
        if kind not in ("tokens", None):
            raise DataError(f"it holds {kind}, not tokens")
        with ExitStack() as stack:
            if kind or file.endswith(".parquet"):
                sources = chain.from_iterable(read_tokens(Path(file)))
            else:
                data = sys.stdin.buffer if file == "-" else stack.enter_context(open(file, "rb"))
                # Tags are ASCII, so a bad byte in the prose around them does no harm.
                sources = io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace")
            yield from decode_batches(sources, strict, frames)
    except DataError as error:
        raise DataError(f"{_name(file)}: {error}") from error


def _append(npy: BinaryIO, batch: Decoded, total: int) -> None:
    # numpy pads the header so that the first axis can grow in place.
    npy.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (total, *batch.shape[1:])}
    np.lib.format.write_array_header_1_0(npy, header)
    npy.seek(0, io.SEEK_END)
    npy.write(batch.poses.data)
