"""Which column is the video id, the frame number or the time, and whether to believe it."""

import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.text import simple_name

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPELLED_UNITS = {"milli": "ms", "micro": "us", "nano": "ns"}
# Column names that need no setting, as `simple_name` spells them. The first that is there wins.
COLUMNS = {
    "video": ("videoid", "video", "videoname", "clipid", "clip", "sequence"),
    "row": ("id", "name"),  # the video id, where a row is a video
    "person": ("personid", "trackid", "person"),
    "frame": (
        *("frame", "frameid", "frameidx", "frameindex", "framenumber", "framenum", "frameno"),
        *("framenr", "frames", "frameids", "frameindices", "framenumbers", "frameidxs"),
        *("frameinds", "framenums"),
    ),
    "time": (
        *(
            name + unit
            for name in ("time", "times", "timestamp", "timestamps", "t")
            for unit in ("", "s", "sec", "seconds", "ms", "msec", "us", "ns")
        ),
        "seconds",
    ),
    "confidence": (
        *("confidence", "confidences", "conf", "keypointscores", "scores", "score", "visibility"),
    ),
    "presence": ("presence",),
    "fps": ("fps", "framerate"),
}
# Names that only suggest a role. They come after those above, and their values are tested.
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
# "Unnamed: 0" and "__index_level_0__" are what pandas calls an index without a name.
COUNTERS = ("index", "idx", "unnamed0", "indexlevel0", "imageid", "framecount")
_OWNERS = (
    *("id", "name", "file", "filename", "path", "filepath", "videopath", "videofile"),
    *("subject", "subjectid", "participant", "trial", "personidx", "personindex", "bodyid"),
)
CONFIDENCE_NAMES = ("confidence", "visibility", "score", "conf", "likelihood", "vis", "v", "c")
FRAME_MARKS = {*COLUMNS["frame"], *COLUMNS["time"]}
_KNOWN = {name for names in COLUMNS.values() for name in names}

_TIMECODE = re.compile(r"(\d\d?):(\d\d):(\d\d(?:\.\d{1,9})?)(?:([:;])(\d{1,3}))?")
_LATEST_EPOCH = 1e11  # in seconds, the year 5138; in milliseconds, 1973
_LATE_START = 3600
_GAP = 1.5  # times the usual step
_FASTEST_CAMERA = 250
_MOST_UNKNOWN = 4  # columns that are looked at; a clock is among the first


def column_choices(names: Collection[str], role: str, settings: SourceSettings) -> list[str]:
    """The names that may have this role, best first. One that the user chose must be there."""
    chosen = _chosen(role, settings)
    if chosen and chosen not in names:
        raise DataError(f"source.{role}_key is {chosen!r}, but there is only {list(names)[:30]}")
    if chosen is not None:
        return [chosen] if chosen else []
    taken = {_chosen(other, settings) for other in COLUMNS}
    free = {simple_name(name): name for name in names if name not in taken}
    loose = [name for name in free.values() if _loose_role(name) == role] if role in _LOOSE else []
    return [free[name] for name in COLUMNS[role] if name in free] + sorted(loose)


def is_loose(name: str | None, settings: SourceSettings) -> bool:
    """Whether a column was taken for frames or times on a name that only suggests it."""
    return bool(name and _loose_role(name) and name not in (settings.frame_key, settings.time_key))


def marks_frames(name: str) -> bool:
    return simple_name(name) in FRAME_MARKS or _loose_role(name) is not None


def has_role(name: str, settings: SourceSettings) -> bool:
    chosen = any(name == _chosen(role, settings) for role in COLUMNS)
    return chosen or simple_name(name) in _KNOWN or marks_frames(name) or is_hint(name, settings)


def is_hint(name: str, settings: SourceSettings) -> bool:
    """Whether the column is for `heed_hints`, as the user has not settled what it may say."""
    simple = simple_name(name)
    if simple in _OWNERS:
        return settings.video_key is None and settings.person_key is None
    is_clock = bool(_CLOCK.fullmatch(simple)) and settings.time_key is None
    return settings.frame_key is None and (is_clock or simple in COUNTERS)


def hint_columns(names: Collection[str], settings: SourceSettings) -> list[str]:
    """Of the columns that hold no pose, those for `heed_hints`. A clock may have any name."""
    is_open = settings.frame_key is None and settings.time_key is None
    others = (name for name in names if is_open and simple_name(name) not in _OWNERS)
    unknown = [name for name in others if not has_role(name, settings)]
    return [name for name in names if is_hint(name, settings)] + unknown[:_MOST_UNKNOWN]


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


def _chosen(role: str, settings: SourceSettings) -> str | None:
    return getattr(settings, f"{role}_key", None)


def settle_marks(
    clip: Clip,
    frame_column: str | None,
    time_column: str | None,
    settings: SourceSettings,
    earliest: float | None = None,
) -> Clip:
    """The clip with the marks that place its rows, given the names that they were found under.

    A column with a loose name, or a wall clock, counts only where it says more than the order of
    the rows does. `earliest` is the first timestamp of the video, if it has other people too.
    """
    if clip.frames is not None and is_loose(frame_column, settings):
        is_needed = clip.times is None or is_loose(time_column, settings)
        clip = replace(clip, frames=None) if is_needed and _say_nothing(clip.frames) else clip
    if clip.times is None or not np.isfinite(clip.times).any():
        return replace(clip, times=None) if is_loose(time_column, settings) else clip
    first = float(np.nanmin(clip.times)) if earliest is None else earliest
    is_clock = limits.MAX_SECONDS < first < np.inf
    times = _since(first, clip.times, settings) if is_clock else clip.times
    if is_loose(time_column, settings) or (is_clock and clip.frames is not None):
        return _with_doubtful_times(clip, times, str(time_column), settings)
    if _LATE_START <= first <= limits.MAX_SECONDS and time_column and not settings.time_key:
        raise DataError(
            f"its first timestamp is {first:,.0f} s, which could be a time of day. If so, subtract "
            "the video's start. If it counts from that start, say so with "
            f"{_naming('time', time_column)}"
        )
    return replace(clip, times=times)


def _say_nothing(frames: NDArray) -> bool:
    counts_rows = len(frames) and frames[0] in (0, 1) and (np.diff(frames) == 1).all()
    return bool(counts_rows or (frames == frames[:1]).all() or not np.isfinite(frames).any())


def _since(first: float, times: NDArray, settings: SourceSettings) -> NDArray:
    """Seconds from the first row. The size of a Unix time reveals its unit."""
    ticks = 1
    while settings.time_units is None and first / ticks > _LATEST_EPOCH and ticks < 10**9:
        ticks *= 1000
    return (times - first) / ticks


def _with_doubtful_times(clip: Clip, times: NDArray, name: str, settings: SourceSettings) -> Clip:
    without, used = replace(clip, times=None), replace(clip, times=times)
    if not _is_a_timeline(times):
        return without
    rate = clip.fps or settings.fps
    if not (rate or settings.fps_json):
        return used
    frames = np.arange(len(times)) if clip.frames is None else clip.frames
    with np.errstate(divide="ignore", invalid="ignore"):
        steps = np.diff(times) / np.diff(frames)
    if clip.frames is not None:
        steps = steps[np.isfinite(steps)]
    usual = float(np.median(steps)) if len(steps) else np.nan
    at_the_rate = rate is None or abs(usual * rate - 1) < 0.1
    on_time = clip.frames is not None or times[0] < _GAP * usual or not at_the_rate
    has_gaps = not (on_time and ((steps > 0) & (steps < _GAP * usual)).all())
    if has_gaps and (at_the_rate or clip.frames is None):
        return used
    if at_the_rate:
        return without
    unheeded = (
        f"{name!r} moves by {usual:g} a frame, which does not fit {rate:g} fps, so it is not used. "
        f"If it is the video's time, check --fps and give {_naming('time', name)}"
    )
    return replace(without, warnings=(*clip.warnings, unheeded))


def _is_a_timeline(times: NDArray) -> bool:
    """A constant is none, and nor is the time that each frame took."""
    times = times[np.isfinite(times)]
    if len(times) < 2 or not (spread := np.ptp(times)):
        return False
    is_shuffled = len(np.unique(times)) == len(times) and spread > len(times) / _FASTEST_CAMERA
    return bool(is_shuffled or (np.diff(times) >= 0).mean() > 0.9)


def heed_hints(clip: Clip, hints: Mapping[str, NDArray], settings: SourceSettings) -> Clip:
    """Keep the gaps that a clock shows, and refuse rows whose order a column puts in doubt."""
    if clip.times is not None:
        return clip
    clocks = [name for name in hints if _CLOCK.fullmatch(simple_name(name))]
    for name in clocks:
        frames = _frames_by_clock(
            name, _readings(hints[name]), clip.frames, clip.fps or settings.fps
        )
        if frames is not None:
            note = f"{name!r} jumps, so the frames that it passes over are a gap"
            return replace(clip, frames=frames, notes=(*clip.notes, note))
    for name in hints.keys() - clocks if clip.frames is None else ():
        if simple_name(name) in _OWNERS:
            # A label of its own for each row, such as an image's name, tells no videos apart.
            labels = [label for label in hints[name] if label is not None]
            if labels and 1 < labels.count(labels[0]) < len(labels):
                raise DataError(
                    f"its column {name!r} seems to tell several videos or people apart. If so, "
                    f"give {_naming('video', name)} or source.person_key; "
                    "--set source.video_key= takes all rows as one video"
                )
            continue
        values = _readings(hints[name])
        if simple_name(name) not in COUNTERS:
            if (row := _jump_of_a_clock(values)) is not None:
                raise _out_of_step(name, values, row)
            continue
        values = values[values % 1 == 0]
        if (uneven := np.diff(values, 2) != 0).any():
            raise _out_of_step(name, values, uneven.argmax() + 1)
    return clip


def _jump_of_a_clock(values: NDArray) -> np.integer | None:
    """Where a column jumps that otherwise rises more evenly than anything measured does."""
    steps = np.diff(values)
    if len(steps) < 10 or not (steps > 0).all():
        return None
    usual = np.median(steps)
    is_even, jumps = np.abs(steps / usual - 1) < 0.07, steps > 1.75 * usual
    is_clock = is_even.mean() > 0.7 and (is_even | jumps).all()
    return jumps.argmax() if is_clock and jumps.any() else None


def _frames_by_clock(
    name: str, values: NDArray, frames: NDArray | None, fps: float | None
) -> NDArray | None:
    """Frame numbers, if the values rise evenly and somewhere jump. Their unit does not matter."""
    counted = np.arange(len(values)) if frames is None else frames
    if len(values) < 5 or not np.isfinite(values).all() or not (np.diff(counted) > 0).all():
        return None
    steps = np.diff(values) / np.diff(counted)
    moves = steps[steps != 0]
    usual = np.quantile(moves, 0.5, method="lower") if len(moves) >= 3 else 0
    is_even = np.abs(steps - usual) < usual / 2
    jumps = (steps > 1.75 * usual) | ((steps < 0) & (frames is None))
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
