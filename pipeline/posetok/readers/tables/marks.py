"""Whether a clip's frame numbers and timestamps are to be believed, and where its time begins."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import is_loose

_LATEST_EPOCH = 1e11  # in seconds, the year 5138; in milliseconds, 1973
_LATE_START = 3600
_GAP = 1.5  # times the usual step
_FASTEST_CAMERA = 250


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
        needed = clip.times is None or is_loose(time_column, settings)
        clip = _with_loose_frames(clip, clip.frames) if needed else clip
    if clip.times is None or not np.isfinite(clip.times).any():
        return replace(clip, times=None) if is_loose(time_column, settings) else clip
    first = float(np.nanmin(clip.times)) if earliest is None else earliest
    is_clock = limits.MAX_SECONDS < first < np.inf
    times = _since(first, clip.times, settings) if is_clock else clip.times
    if is_loose(time_column, settings) or (is_clock and clip.frames is not None):
        return _with_doubtful_times(clip, times, str(time_column), settings)
    if _LATE_START <= first <= limits.MAX_SECONDS:
        late = (
            f"its first timestamp is {first:,.0f} s, which is taken as counted from the video's "
            "start. If it is a time of day, subtract the start, or window_id is that far off"
        )
        return replace(clip, warnings=(*clip.warnings, late))
    return replace(clip, times=times)


def _with_loose_frames(clip: Clip, frames: NDArray) -> Clip:
    counts_rows = len(frames) and frames[0] in (0, 1) and (np.diff(frames) == 1).all()
    if counts_rows or (frames == frames[:1]).all() or not np.isfinite(frames).any():
        return replace(clip, frames=None)
    return replace(clip, since=max(clip.since, 2))


def _since(first: float, times: NDArray, settings: SourceSettings) -> NDArray:
    """Seconds from the first row. The size of a Unix time reveals its unit."""
    ticks = 1
    while settings.time_units is None and first / ticks > _LATEST_EPOCH and ticks < 10**9:
        ticks *= 1000
    return (times - first) / ticks


def _with_doubtful_times(clip: Clip, times: NDArray, name: str, settings: SourceSettings) -> Clip:
    without, used = replace(clip, times=None), replace(clip, times=times, since=max(clip.since, 2))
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
        f"If it is the video's time, check --fps and give --set 'source.time_key={name}'"
    )
    return replace(without, warnings=(*clip.warnings, unheeded))


def _is_a_timeline(times: NDArray) -> bool:
    """A constant is none, and nor is the time that each frame took."""
    times = times[np.isfinite(times)]
    if len(times) < 2 or not (spread := np.ptp(times)):
        return False
    is_shuffled = len(np.unique(times)) == len(times) and spread > len(times) / _FASTEST_CAMERA
    return bool(is_shuffled or (np.diff(times) >= 0).mean() > 0.9)
