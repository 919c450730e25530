"""Which column is the video id, the frame number or the time, and whether to believe it."""

import re
import shlex
import tomllib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.text import simple_name

# What is said of each row, by role: the column's name and its values. The roles are frame,
# time (in seconds), presence, and "hint NAME" for each of the `hint_columns`.
Marks = dict[str, tuple[str, NDArray]]

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPELLED_UNITS = {"milli": "ms", "micro": "us", "nano": "ns"}
NAMES = tomllib.loads(Path(__file__).with_name("names.toml").read_text())
_ROLES = ("video", "row", "person", "frame", "time", "confidence", "presence", "fps")
_KNOWN = {name for role in (*_ROLES, "owner", "counter") for name in NAMES[role]}
FRAME_MARKS = {*NAMES["frame"], *NAMES["time"]}
# Names that only suggest a role. They come after the listed ones, and their values are tested.
_SOURCE = "(?:video|source|src|orig|original|abs|absolute|rel|relative|current|camera|cam|device)"
_LOOSE = {
    "frame": re.compile(
        rf"{_SOURCE}?(?:frame|frm)(?:n|num|number|no|nr|id|idx|ind|index|counter)?"
        r"|(?:f|img|image)(?:num|number|no|nr|idx|index)|nframe|syncindex"
    ),
    "time": re.compile(
        rf"(?:{_SOURCE}|elapsed|system|sensor|frame|capture|unix|epoch|utc|playback|pts|date)?"
        r"(?:time|timestamp|stamp|ts|elapsed|epoch|timeelapsed|(?<=elapsed))"
        r"(?:in)?(?:(?:[muµn]|milli|micro|nano)?(?:s|secs?|seconds?))?"
        r"|posmsec|millis|(?:milli|micro|nano)seconds"
    ),
}
# Names that may mean anything. Such a column is heeded only where it casts doubt on the rows
# being one video's consecutive frames.
_CLOCK = re.compile(
    r"(?:pkt|frame|video)?[pd]ts(?:[mun]?s)?|secs?|second|[mu]s(?:ecs?)?|timecode"
    r"|(?:time)?(?:step|sample|tick)s?"
)
_TIMECODE = re.compile(r"(\d\d?):(\d\d):(\d\d(?:\.\d{1,9})?)(?:([:;])(\d{1,3}))?")
_LATEST_EPOCH = 1e11  # in seconds, the year 5138; in milliseconds, 1973
_LATE_START = 3600
_GAP, _JUMP = 1.5, 1.75  # times the usual step: of timestamps, and of what may be a clock
_FASTEST_CAMERA = 250
_MOST_UNKNOWN = 4  # columns that are looked at; a clock is among the first


def named(names: Iterable[str], *kinds: str) -> list[str]:
    """Those that NAMES lists under these kinds, best first."""
    simple = {simple_name(name): name for name in names}
    return [simple[name] for kind in kinds for name in NAMES[kind] if name in simple]


def column_choices(names: Collection[str], role: str, settings: SourceSettings) -> list[str]:
    """The names that may have this role, best first. One that the user chose must be there."""
    if (chosen := _chosen(settings))[role] is None:
        free = [name for name in names if name not in chosen.values()]
        return named(free, role) + sorted(name for name in free if _loose_role(name) == role)
    if (key := chosen[role]) and key not in names:
        raise DataError(f"source.{role}_key is {key!r}, but there is only {list(names)[:30]}")
    return [key] if key else []


def is_loose(name: str, settings: SourceSettings) -> bool:
    """Whether a column was taken for frames or times on a name that only suggests it."""
    return bool(_loose_role(name)) and name not in (settings.frame_key, settings.time_key)


def marks_frames(name: str) -> bool:
    return simple_name(name) in FRAME_MARKS or _loose_role(name) is not None


def has_role(name: str, settings: SourceSettings) -> bool:
    is_known = simple_name(name) in _KNOWN or _CLOCK.fullmatch(simple_name(name))
    return bool(is_known or _loose_role(name) or name in _chosen(settings).values())


def hint_columns(names: Collection[str], settings: SourceSettings) -> list[str]:
    """Of the columns that hold no pose, those that may say what the user has not settled."""
    hints = named(names, "counter") if settings.frame_key is None else []
    if settings.video_key is None and settings.person_key is None:
        hints += named(names, "owner")
    if settings.frame_key is None and settings.time_key is None:  # a clock may have any name
        hints += [name for name in names if _CLOCK.fullmatch(simple_name(name))]
        hints += [name for name in names if not has_role(name, settings)][:_MOST_UNKNOWN]
    return hints


def ticks_per_second(time_column: str, settings: SourceSettings) -> float:
    name = time_column.lower().replace("µ", "u")
    stated = re.search(r"(?:^t|times?|stamps?|elapsed|epoch|ts|[\W_])(ms|us|ns)(?:ecs?)?\W*$", name)
    spelled = next((unit for word, unit in _SPELLED_UNITS.items() if f"{word}s" in name), "s")
    return _PER_SECOND[settings.time_units or (stated[1] if stated else spelled)]


@lru_cache(maxsize=1 << 14)
def _loose_role(name: str) -> str | None:
    simple = simple_name(name)
    roles = (role for role, pattern in _LOOSE.items() if pattern.fullmatch(simple))
    return None if simple in _KNOWN else next(roles, None)


def _chosen(settings: SourceSettings) -> dict[str, str | None]:
    return {role: vars(settings).get(f"{role}_key") for role in _ROLES}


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
    clocks = [name for name in hints if _CLOCK.fullmatch(simple_name(name))]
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
