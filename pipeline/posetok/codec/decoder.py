"""Tokens back to poses, from records or from whatever a language model wrote."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from posetok.codec.decoded import Decoded, Problem
from posetok.codec.parsing.parsed import Evaluator, Fault
from posetok.codec.parsing.passages import Source
from posetok.codec.parsing.sections import Window, find_windows
from posetok.errors import DataError, UsageError
from posetok.pose.body import JOINTS, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES

USUAL_FRAMES = 8  # the shape of a result whose tokens give no length
VOTERS = 1000  # windows that decide the length in lenient mode
FRAMES_AT_ONCE = 1 << 12  # keeps the interpolation's arrays in the CPU's cache
FRAMES_PER_BATCH = 1 << 16


def decode_text(
    sources: Source | Iterable[Source], strict: bool = True, window_frames: int | None = None
) -> Decoded:
    """Every window of a text, a record or an iterable of them. Strict raises DataError."""
    parts = list(decode_batches(sources, strict, window_frames))
    return Decoded.joined(parts or [Decoded.blank(0, window_frames or USUAL_FRAMES)])


def decode_batches(
    sources: Source | Iterable[Source], strict: bool = True, window_frames: int | None = None
) -> Iterator[Decoded]:
    """The same, a few megabytes at a time. All batches have one window length."""
    if window_frames is not None and not MIN_WINDOW_FRAMES <= window_frames <= MAX_WINDOW_FRAMES:
        raise UsageError(
            f"a window has {MIN_WINDOW_FRAMES} to {MAX_WINDOW_FRAMES} frames, not {window_frames}"
        )
    batches = find_windows(sources)
    ahead = [] if window_frames else _read_ahead(batches, 1 if strict else VOTERS)
    frames = window_frames or _usual_length(ahead[: 1 if strict else VOTERS])
    done = 0
    step = FRAMES_PER_BATCH // frames
    for batch in chain([ahead], batches):
        for start in range(0, len(batch), step):
            windows = batch[start : start + step]
            problems = _problems(windows, frames, done)
            if strict and (first := next(problems, None)):
                raise DataError(f"{first}. Decoding with --lenient or strict=False keeps the rest")
            decoded = _decode(windows, frames)
            decoded.problems += problems
            done += len(windows)
            yield decoded


def _read_ahead(batches: Iterator[list[Window]], count: int) -> list[Window]:
    windows: list[Window] = []
    while len(windows) < count and (batch := next(batches, None)):
        windows += batch
    return windows


def _usual_length(windows: list[Window]) -> int:
    """The length that most valid joints have; of equals, the first."""
    votes: Counter[int] = Counter()
    for _, _, window in windows:
        if window.frames:
            votes[window.frames] += sum(window.valid)
    return votes.most_common(1)[0][0] if votes else USUAL_FRAMES


def _problems(windows: list[Window], frames: int, first_row: int) -> Iterator[Problem]:
    for row, (passage, origin, window) in enumerate(windows, first_row):
        faults = window.faults
        if window.frames not in (0, frames):
            message = f"it has {window.frames} frames, but this result holds windows of {frames}"
            faults = [*faults, Fault(window.start, None, message)]
        for token, joint, message, within in faults:
            place = passage.place(origin + token, within)
            yield Problem(row, None if joint is None else JOINTS[joint], place, message)


def _decode(windows: list[Window], frames: int) -> Decoded:
    decoded = Decoded.blank(len(windows), frames)
    decoded.fps[:] = [window.parsed.fps for window in windows]
    decoded.sources[:] = [window.passage.source for window in windows]
    rows_by_evaluator: dict[Evaluator, list[int]] = defaultdict(list)
    for row, (_, _, window) in enumerate(windows):
        if window.evaluator and window.frames == frames:
            rows_by_evaluator[window.evaluator].append(row)
            decoded.valid[row] = window.valid if window.faults else True
    step = FRAMES_AT_ONCE // frames
    for evaluate, all_rows in rows_by_evaluator.items():
        for start in range(0, len(all_rows), step):
            rows = all_rows[start : start + step]
            knots = [windows[row].parsed.knots for row in rows]
            decoded.poses[rows], decoded.is_knot[rows] = evaluate(knots, frames)
    decoded.poses.swapaxes(1, 2)[~decoded.valid] = np.nan
    decoded.is_knot[~decoded.valid] = False
    return decoded
