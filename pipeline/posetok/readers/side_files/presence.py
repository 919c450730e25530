"""Person-detector scores, one for each frame of the video."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.track import Tally, TrackId
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.readers.npy import open_arrays
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files.folders import SLACK_FRAMES, SideFolder
from posetok.readers.tables.columns import COLUMNS, column_choices, ticks_per_second
from posetok.readers.text import parse_numbers, read_json, simple_name, text_lines
from posetok.readers.timing import Timing

_SCORE_NAMES = ("presence", "score", "scores", "confidence", "conf")
_HIGHEST_SCORE = 10  # leaves room for a count of people


def track_presence(
    clip: Clip, track: TrackId, timing: Timing, settings: SourceSettings, tally: Tally
) -> NDArray[np.float32] | None:
    """A score for each frame of the video: from its side file, or else from the track's own."""
    folder = settings.presence_dir and SideFolder("presence", settings.presence_dir)
    frames = timing.frame_numbers(clip.shape[0])
    if folder and (path := folder.file(track)):
        span = int(frames[-1]) + 1 if len(frames) else 0
        scores = _read_presence(path, span, timing.fps, settings, tally)
    elif clip.presence is not None:
        in_row_order = frames if timing.places is None else frames[timing.places]
        scores = scores_by_frame(in_row_order, clip.presence)
    elif folder:
        if settings.require_presence and len(frames):
            raise DataError(
                f"{folder.lacks(track)}. Add it, or give --set source.require_presence=false to "
                "count the person as present in such videos"
            )
        tally.counts["videos.without_presence"] += 1
        tally.warnings.append(f"{folder.lacks(track)}, so the person counts as present")
        return None
    else:
        return None
    if (highest := scores.max(initial=0)) > _HIGHEST_SCORE:
        tally.warnings.append(
            f"presence scores reach {highest:g}, where 0 to 1 is usual. "
            "If they are percentages, check that window.min_presence is one too"
        )
    return scores


def scores_by_frame(frames: NDArray, scores: NDArray) -> NDArray[np.float32]:
    """Spread scores over the video's frames: the best of each frame's, and 0 where it has none."""
    if not ((frames >= 0) & (frames == np.floor(frames))).all():
        raise DataError("frame numbers must be whole, and no lower than source.first_frame")
    limits.check_limit(frames.max(initial=0), 10 * limits.MAX_FRAMES, "frames")
    spread = np.zeros(int(frames.max(initial=-1)) + 1, np.float32)
    np.fmax.at(spread, frames.astype(np.intp), np.clip(scores, -1, 1e30))
    return spread


def _read_presence(
    path: Path, frames: int, fps: float, settings: SourceSettings, tally: Tally
) -> NDArray[np.float32]:
    """The scores in a presence file, for a track that spans `frames`."""
    try:
        numbers, scores = _load(path, frames, fps, settings)
        dense = numbers is None
        scores = scores_by_frame(np.arange(len(scores)) if numbers is None else numbers, scores)
    except DataError as error:
        raise DataError(f"presence file {path}: {error}") from error
    if dense and abs(len(scores) - frames) > SLACK_FRAMES:
        tally.warnings.append(
            f"{path.name} has {len(scores)} presence scores for {frames} frames. They are "
            "taken to be at the video's frame rate, and frames past the last count as absent"
        )
    return np.pad(scores, (0, max(0, frames - len(scores))))


def _load(
    path: Path, frames: int, fps: float, settings: SourceSettings
) -> tuple[NDArray | None, NDArray]:
    """Frame numbers, if the file has them, and scores."""
    if path.suffix == ".npy":
        arrays = list(open_arrays(path).values())
        if len(arrays) != 1 or arrays[0].shape[1:] not in ((), (1,)) or not arrays[0].shape:
            raise DataError(f"expected one score a frame, got {', '.join(map(str, arrays))}")
        return None, arrays[0].read(np.float32).ravel()
    if path.suffix == ".json":
        document = read_json(path)
        if isinstance(document, dict):
            document = next((document[n] for n in _SCORE_NAMES if n in document), document)
        if not isinstance(document, list):
            raise DataError("expected a list of scores, one a frame")
        return None, parse_numbers(document, lambda index: f"item {index + 1}")
    lines = [line.strip() for line in "".join(text_lines(path)).rstrip().splitlines()]
    if any(mark in line for line in lines[:50] for mark in ",;\t"):
        return _load_columns(path, fps, settings)
    if "" in lines:
        raise DataError(f"line {lines.index('') + 1} is blank. Remove it, or write 0 for nobody")
    header = bool(lines) and simple_name(lines[0]) in _SCORE_NAMES
    # pandas heads a column that has no name with 0, which would delay every score by a frame.
    header |= len(lines) == frames + 1 and lines[0] == "0" and "0" not in lines[1:]
    return None, parse_numbers(lines[header:], lambda index: f"line {index + header + 1}")


def _load_columns(
    path: Path, fps: float, settings: SourceSettings
) -> tuple[NDArray | None, NDArray]:
    from posetok.readers.delimited.body import csv_tables
    from posetok.readers.delimited.header import named_header, no_header
    from posetok.readers.tables.lookalikes import COUNTERS

    def find(header: tuple[str, ...], names: tuple[str, ...] = _SCORE_NAMES) -> str:
        return next((column for column in header if simple_name(column) in names), "")

    numbers, scores, counted = [], [np.empty(0)], [np.empty(0)]
    if not (header := named_header(path, find)):
        raise no_header(path, "a column named score, and perhaps frame")
    loose = column_choices(header.names, "frame", SourceSettings())
    counter = next(iter(loose), "") or find(header.names, tuple(COUNTERS))
    for table in csv_tables(path, header):
        scores.append(table.numbers(find(tuple(table.columns))))
        if frame := find(tuple(table.columns), COLUMNS["frame"]):
            numbers.append(table.numbers(frame) - settings.first_frame)
        elif time := find(tuple(table.columns), COLUMNS["time"]):
            numbers.append(np.round(table.seconds(time, ticks_per_second(time, settings)) * fps))
        elif counter:
            counted.append(table.numbers(counter))
    if (np.diff(np.concatenate(counted)) != 1).any():
        raise DataError(
            f"its index skips or repeats numbers. If {counter!r} holds frames, name it frame"
        )
    return np.concatenate(numbers) if numbers else None, np.concatenate(scores)
