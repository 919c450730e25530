"""What inspecting one video finds, in a size that does not grow with its poses."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.codec.decoder import Decoder
from posetok.codec.grammar import Grammar
from posetok.decoding.animation.gif import MAX_FRAMES
from posetok.pose.geometry import Floats
from posetok.pose.track import Axis, Tally
from posetok.run.state.quality import ErrorMeter

# (n, 2) starts and ends in seconds.
Spans = NDArray[np.float64]

CLOSE_UP_FRAMES = 72


def spans(starts: NDArray[Any], length: float, slack: float = 0) -> Spans:
    """The stretches covered by things of this length, all in 30 fps frames; `starts` rise."""
    if not len(starts):
        return np.empty((0, 2))
    breaks = np.flatnonzero(np.diff(starts) > length + slack)
    first, last = np.append(0, breaks + 1), np.append(breaks, len(starts) - 1)
    return np.stack([starts[first], starts[last] + length], axis=1) / FPS


@dataclass(frozen=True)
class Window:
    window_id: int
    grammar: Grammar
    text: str
    decoded: Floats  # (W, J, 3)
    is_knot: NDArray[np.bool_]  # (J, W)
    # A token file holds neither what was encoded nor, therefore, the (W, J) errors.
    given: Floats | None = None
    errors_mm: Floats | None = None


@dataclass
class Findings:
    video_id: str
    wanted_window: int | None
    body: Body
    tally: Tally = field(default_factory=Tally)
    source: str = ""  # how the track was declared
    up: Axis | None = None  # of the windows, if known
    # For each step, where each of its outcomes happened.
    timelines: dict[str, dict[str, Spans]] = field(default_factory=dict)

    decoder: Decoder = field(default_factory=Decoder)  # of a token file
    window_frames: int = 0
    window_ids: list[int] = field(default_factory=list)
    worst_errors_mm: list[float] = field(default_factory=list)  # per window; NaN if unknown
    knots: Any = 0  # for each joint, once there are windows
    totals: Counter[str] = field(default_factory=Counter)
    errors: ErrorMeter = field(default_factory=ErrorMeter)

    focus: Window | None = None  # the wanted window, or else the worst
    close_up: list[Window] = field(default_factory=list)  # it and its neighbours
    reel: list[Window] = field(default_factory=list)  # windows to animate
    _focus_error_mm: float = -1

    def add(self, windows: list[Window], worst_errors_mm: NDArray[np.floating]) -> None:
        ids = [window.window_id for window in windows]
        self.window_frames = frames = len(windows[0].decoded)
        self.window_ids += ids
        self.worst_errors_mm += worst_errors_mm.tolist()
        self.body = windows[0].grammar.body
        self.knots = self.knots + np.sum([window.is_knot for window in windows], axis=(0, 2))
        self.totals["tokens"] += sum(window.text.count("<") for window in windows)

        errors = np.nan_to_num(worst_errors_mm)
        focus = None
        if self.wanted_window in ids:
            focus = windows[ids.index(self.wanted_window)]
        elif self.wanted_window is None and errors.max() > self._focus_error_mm:
            focus, self._focus_error_mm = windows[errors.argmax()], errors.max()
        if focus:
            self.focus = focus
            self.close_up = [
                window
                for window in windows
                if abs(offset := window.window_id - focus.window_id)
                <= max(CLOSE_UP_FRAMES / 2, frames)
                and offset % frames == 0
            ]

        for window in windows:
            start = (
                self.reel[-1].window_id + frames if self.reel else (self.wanted_window or 0) - FPS
            )
            if window.window_id >= start and len(self.reel) * frames < MAX_FRAMES:
                self.reel.append(window)
