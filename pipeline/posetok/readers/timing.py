"""When each of a clip's rows was filmed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.track import MAX_SOURCE_FPS, MIN_SOURCE_FPS, Tally, TrackId
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.side_files import rate_entry, rate_table

NO_RATE = "the frame rate is not declared. Give --fps, or --fps-json with a rate for each video"
_ROUNDING_SECONDS = 0.00101  # timestamps are often cut to milliseconds


@dataclass(frozen=True)
class Timing:
    fps: float
    times: NDArray[np.float64] | None = None  # rising
    places: NDArray[np.intp] | None = None  # where each row belongs, if they are out of order

    def frame_numbers(self, rows: int) -> NDArray:
        """The video's frame for each row of the track, in order of time."""
        return np.arange(rows) if self.times is None else np.round(self.times * self.fps)


def clip_timing(clip: Clip, video_id: str, settings: SourceSettings, tally: Tally) -> Timing:
    """Timestamps come before frame numbers, and those before the order of the rows."""
    fps = _stated_rate(clip, video_id, settings, tally)
    stamped = clip.times is not None and len(clip.times) > 1
    marks = clip.frames if clip.times is None else clip.times
    if marks is None or not len(marks):
        return Timing(fps or MIN_SOURCE_FPS)
    own = clip.fps
    if stamped and own and fps and fps != own and abs(np.median(np.diff(marks)) * own - 1) < 0.1:
        marks = marks * own / fps  # its writer worked the times out from the wrong rate
    marks, places = _in_order(marks, "frame" if clip.times is None else "time")
    if stamped:
        fps = _rate_of_timestamps(marks, fps)
    fps = fps or MIN_SOURCE_FPS  # a lone timestamp has no rate, and needs none
    times = marks / fps if clip.times is None else _without_rounding(marks, fps)
    if not 0 <= times[0] <= times[-1] <= limits.MAX_SECONDS:
        raise DataError(
            f"its frames lie at {times[0]:g} to {times[-1]:g} s, outside 0 to "
            f"{limits.MAX_SECONDS:,} s. Count frames and time from the video's start, "
            "or see source.first_frame, source.time_units and source.time_key"
        )
    every_frame = np.array_equal(times, np.arange(len(times)) / fps)
    return Timing(fps, None if every_frame else times, places)


def _stated_rate(clip: Clip, video_id: str, settings: SourceSettings, tally: Tally) -> float | None:
    """An entry in the table of rates is about this very video, so it corrects the file's own."""
    declared, path = settings.fps, settings.fps_json
    needed = clip.times is None and clip.shape[0] > 0 and not clip.fps
    if path and (listed := rate_entry(path, TrackId(video_id, clip.suffix))) is not None:
        try:
            return parse_rate(rate_table(path)[listed])
        except ValueError as error:
            raise DataError(f"--fps-json, entry {listed!r}: {error}") from error
    if path and needed:
        absent = f"{video_id!r} is missing from the fps table {path}"
        if declared is None:
            raise DataError(
                f"{absent}, whose ids look like {next(iter(rate_table(path)))!r}. "
                "Add it to the --fps-json file, or give --fps for unlisted videos"
            )
        tally.warnings.append(f"{absent}; using --fps {declared:g}")
    if clip.fps and declared and abs(clip.fps / declared - 1) > 1e-4:
        tally.warnings.append(
            f"using the file's own {clip.fps:g} fps, not the declared {declared:g}. "
            "If the file is wrong, give its rate in --fps-json or a [[sources]] table"
        )
    if needed and not declared:
        raise DataError(NO_RATE)
    return clip.fps or declared


def _in_order(marks: NDArray, what: str) -> tuple[NDArray[np.float64], NDArray[np.intp] | None]:
    marks = marks.astype(np.float64)
    if not np.isfinite(marks).all():
        row = np.argmin(np.isfinite(marks)) + 1
        raise DataError(f"row {row} of the video has no {what}. Fill it in or remove the row")
    if what == "frame" and (marks % 1).any():
        raise DataError(
            f"frame {marks[marks % 1 != 0][0]:g} is not a whole number. "
            "If the column holds timestamps, name it with --set source.time_key=…"
        )
    if (np.diff(marks) > 0).all():
        return marks, None
    ordered, places, counts = np.unique(marks, return_inverse=True, return_counts=True)
    if len(ordered) < len(marks):
        raise DataError(
            f"{what} {ordered[counts > 1][0]:g} occurs more than once. If the rows are of several "
            "people or videos, name that column with --set source.person_key=… or source.video_key"
        )
    return ordered, places


def _rate_of_timestamps(times: NDArray[np.float64], stated: float | None) -> float:
    steps = np.diff(times)
    usual = float(np.quantile(steps, 0.5, method="lower"))
    if not MIN_SOURCE_FPS * 0.99 <= 1 / usual <= MAX_SOURCE_FPS * 1.01:
        raise DataError(
            f"its timestamps are {usual:g} s apart, which is no frame rate. "
            "Declare their unit with --set source.time_units=ms (or s, us, ns), "
            "or ignore them with --set source.time_key="
        )
    if stated:
        if steps.min() > 1.5 / stated or usual < 0.5 / stated:
            raise DataError(
                f"its timestamps are {usual:g} s apart, which contradicts {stated:g} fps. "
                "Correct --fps or source.time_units, or leave the rate to the timestamps"
            )
        return stated
    measured = 1 / float(steps[np.abs(steps / usual - 1) < 0.5].mean())
    whole = max(1, round(measured))
    for rate in (whole, whole / 1.001):
        if _without_rounding(times, rate) is not times:
            return rate
    return measured


def _without_rounding(times: NDArray[np.float64], fps: float) -> NDArray[np.float64]:
    """The exact times of frames, if that is what these are; otherwise the same array."""
    exact = np.round(times * fps) / fps
    fits = np.abs(exact - times).max() <= _ROUNDING_SECONDS and (np.diff(exact) > 0).all()
    return exact if fits else times
