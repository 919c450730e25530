"""When each of a clip's rows was filmed, and whether to believe the columns that say so."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.track import MAX_SOURCE_FPS, MIN_SOURCE_FPS, Tally, TrackId
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.keys import CLOCK, NAMES, Marks, is_loose
from posetok.readers.settings import SourceSettings, parse_rate, stated_rate
from posetok.readers.side_files import rate_entry, rate_table
from posetok.readers.text import simple_name

NO_RATE = "the frame rate is not declared. Give --fps, or --fps-json with a rate for each video"
_ROUNDING_SECONDS = 0.00101  # timestamps are often cut to milliseconds
_TIMECODE = re.compile(r"(\d\d?):(\d\d):(\d\d(?:\.\d{1,9})?)(?:([:;])(\d{1,3}))?")
_LATEST_EPOCH = 1e11  # in seconds, the year 5138; in milliseconds, 1973
_LATE_START = 3600
_GAP, _JUMP = 1.5, 1.75  # times the usual step: of timestamps, and of what may be a clock
_FASTEST_CAMERA = 250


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
    is_rate = MIN_SOURCE_FPS * 0.99 <= 1 / usual <= MAX_SOURCE_FPS * 1.01
    if not is_rate or (stated and (steps.min() > 1.5 / stated or usual < 0.5 / stated)):
        problem = f"contradicts {stated:g} fps" if is_rate else "is no frame rate"
        raise DataError(
            f"its timestamps are {usual:g} s apart, which {problem}. Check --fps, declare their "
            "unit with --set source.time_units=ms (or s, us, ns), or ignore them with "
            "--set source.time_key="
        )
    if stated:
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


def marked(clip: Clip, beside: Marks, index: tuple[int, ...], settings: SourceSettings) -> Clip:
    """The clip of one batch entry, with what is said of it."""
    rate = beside["fps"][1][index] if "fps" in beside else None
    marks = {r: (n, v[index][: clip.shape[0]]) for r, (n, v) in beside.items() if r != "fps"}
    try:
        for role in ("video", "person"):
            if role in marks and len(np.unique(marks[role][1])) > 1:
                raise DataError(
                    f"the {role} id changes from frame to frame. Save an array for each {role}, "
                    f"or ignore the ids with --set source.{role}_key="
                )
        fps = stated_rate(rate, "its own fps", settings)
        scores = marks["confidence"][1] if "confidence" in marks else None
        return with_marks(replace(clip, fps=clip.fps or fps, confidence=scores), marks, settings)
    except DataError as error:
        return replace(clip, error=error)


def with_marks(
    clip: Clip, marks: Marks, settings: SourceSettings, earliest: float | None = None
) -> Clip:
    """The clip with the frame numbers and times that place its rows, and with their presence.

    A column with a loose name, or a wall clock, counts only where it says more than the order of
    the rows does. `earliest` is the first timestamp of the video, if it has other people too.
    """
    (frame_column, frames), (time_column, times), (_, presence) = (
        marks.get(role, ("", None)) for role in ("frame", "time", "presence")
    )
    is_doubtful = is_loose(time_column, settings)
    if frames is not None and is_loose(frame_column, settings) and (times is None or is_doubtful):
        counts_rows = len(frames) and frames[0] in (0, 1) and (np.diff(frames) == 1).all()
        if counts_rows or (frames == frames[:1]).all() or not np.isfinite(frames).any():
            frames = None
    first = earliest
    if first is None:
        first = np.nan if times is None else np.fmin.reduce(times, initial=np.nan)
    if times is not None and limits.MAX_SECONDS < first < np.inf:
        ticks = 1  # the size of a Unix time reveals its unit
        while settings.time_units is None and first / ticks > _LATEST_EPOCH and ticks < 10**9:
            ticks *= 1000
        times, is_doubtful = (times - first) / ticks, is_doubtful or frames is not None
    elif first >= _LATE_START and time_column and not (is_doubtful or settings.time_key):
        raise DataError(
            f"its first timestamp is {first:,.0f} s, which could be a time of day. If so, subtract "
            "the video's start. If it counts from that start, say so with "
            f"{_naming('time', time_column)}"
        )
    clip = replace(clip, frames=frames, times=times, presence=presence)
    if times is not None and is_doubtful:
        clip = _with_doubtful_times(clip, times, time_column, settings)
    hints = dict(mark for role, mark in marks.items() if role.startswith("hint"))
    return _with_hints(clip, hints, settings) if clip.times is None else clip


def _with_doubtful_times(clip: Clip, times: NDArray, name: str, settings: SourceSettings) -> Clip:
    """Such times are used if they give the rate, or show gaps that nothing else does."""
    without, rate = replace(clip, times=None), clip.fps or settings.fps
    known = times[np.isfinite(times)]
    if len(known) < 2 or not (spread := np.ptp(known)):
        return without
    is_shuffled = len(np.unique(known)) == len(known) and spread > len(known) / _FASTEST_CAMERA
    if not is_shuffled and (np.diff(known) >= 0).mean() <= 0.9:  # the time that each frame took
        return without
    if not (rate or settings.fps_json):
        return clip
    steps = np.diff(times)
    if clip.frames is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            steps /= np.diff(clip.frames)
        steps = steps[np.isfinite(steps)]
    usual = float(np.median(steps)) if len(steps) else np.nan
    at_the_rate = rate is None or abs(usual * rate - 1) < 0.1
    on_time = clip.frames is not None or times[0] < _GAP * usual or not at_the_rate
    has_gaps = not (on_time and ((steps > 0) & (steps < _GAP * usual)).all())
    if has_gaps and (at_the_rate or clip.frames is None):
        return clip
    unheeded = (
        f"{name!r} moves by {usual:g} a frame, which does not fit {rate or 0:g} fps, so it is not "
        f"used. If it is the video's time, check --fps and give {_naming('time', name)}"
    )
    return without if at_the_rate else replace(without, warnings=(*clip.warnings, unheeded))


def _with_hints(clip: Clip, hints: dict[str, NDArray], settings: SourceSettings) -> Clip:
    """Keep the gaps that a clock shows, and refuse rows whose order a column puts in doubt."""
    clocks = [name for name in hints if CLOCK.fullmatch(simple_name(name))]
    for name in clocks:
        frames = _frames_by_clock(name, _readings(hints[name]), clip, clip.fps or settings.fps)
        if frames is not None:
            note = f"{name!r} jumps, so the frames that it passes over are a gap"
            return replace(clip, frames=frames, notes=(*clip.notes, note))
    for name in hints if clip.frames is None else ():
        if simple_name(name) in NAMES["owner"]:
            # A label of its own for each row, such as an image's name, tells no videos apart.
            labels = [label for label in hints[name] if label is not None]
            if labels and 1 < labels.count(labels[0]) < len(labels):
                raise DataError(
                    f"its column {name!r} seems to tell several videos or people apart. If so, "
                    f"give {_naming('video', name)} or source.person_key; "
                    "--set source.video_key= takes all rows as one video"
                )
        elif simple_name(name) in NAMES["counter"]:
            counts = (values := _readings(hints[name]))[values % 1 == 0]
            if (uneven := np.diff(counts, 2) != 0).any():
                raise _out_of_step(name, counts, uneven.argmax() + 1)
        elif name not in clocks:
            steps = np.diff(values := _readings(hints[name]))
            if len(steps) >= 10 and (steps > 0).all():
                # A clock rises more evenly than anything that is measured.
                steps /= np.median(steps)
                is_even, jumps = np.abs(steps - 1) < 0.07, steps > _JUMP
                if is_even.mean() > 0.7 and (is_even | jumps).all() and jumps.any():
                    raise _out_of_step(name, values, jumps.argmax())
    return clip


def _frames_by_clock(name: str, values: NDArray, clip: Clip, fps: float | None) -> NDArray | None:
    """Frame numbers, if the values rise evenly and somewhere jump. Their unit does not matter."""
    counted = np.arange(len(values)) if clip.frames is None else clip.frames
    if len(values) < 5 or not np.isfinite(values).all() or not (np.diff(counted) > 0).all():
        return None
    steps = np.diff(values) / np.diff(counted)
    moves = steps[steps != 0]
    usual = np.quantile(moves, 0.5, method="lower") if len(moves) >= 3 else 0
    is_even = np.abs(steps - usual) < usual / 2
    jumps = (steps > _JUMP * usual) | ((steps < 0) & (clip.frames is None))
    if usual <= 0 or is_even.sum() < 0.7 * len(moves) or not jumps.any():
        return None
    if (steps <= 0).any():  # it starts again, or is too coarse to say how long the gap is
        raise _out_of_step(name, values, jumps.argmax())
    step = steps[is_even].mean()
    for exact in (1 / fps, 1000 / fps) if fps else ():  # rounded times would misjudge a long gap
        step = exact if abs(step / exact - 1) < 0.02 else step
    added = np.round(np.diff(values) / step) - np.diff(counted)
    return counted + np.append(0, np.cumsum(added * jumps))


def _readings(labels: NDArray) -> NDArray:
    """Labels as numbers, and timecodes as counts of frames. Anything else is NaN."""
    values = np.full((len(labels), 3), np.nan)  # the number; a timecode's frames; those it drops
    for row, label in enumerate(map(str, labels)):
        if code := _TIMECODE.fullmatch(label):
            minutes = 60 * int(code[1]) + int(code[2])
            dropped = (minutes - minutes // 10) * (code[4] == ";")
            values[row] = 60 * minutes + float(code[3]), int(code[5] or 0), dropped
        else:
            with suppress(ValueError):
                values[row] = float(label.replace(",", ".")), 0, 0
    rate = np.fmax.reduce(values[:, 1], initial=0) + 1
    readings = values[:, 0] * rate + values[:, 1] - values[:, 2] * (4 if rate > 30 else 2)
    return np.where(np.isfinite(readings), readings, np.nan)


def _out_of_step(name: str, values: NDArray, row: np.integer) -> DataError:
    return DataError(
        f"its column {name!r} goes from {values[row]:g} to {values[row + 1]:g}, so rows may be "
        f"left out or be of several videos. Give {_naming('frame', name)} if it holds frame "
        f"numbers, or {_naming('time', name)} if times; --set source.frame_key= takes the rows as "
        "consecutive frames"
    )


def _naming(role: str, column: str) -> str:
    return f"--set source.{role}_key={shlex.quote(column)}"
