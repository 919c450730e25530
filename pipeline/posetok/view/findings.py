"""Takes one video through the steps of a run, and notes what each does to it."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.codec.decoder import Decoder
from posetok.codec.encoder import Encoder
from posetok.codec.grammar import Grammar
from posetok.decoding.pictures import MAX_FRAMES
from posetok.errors import DataError, UsageError
from posetok.pose.cleaning import bracket, clean_frames
from posetok.pose.geometry import Floats, with_canonical_bones
from posetok.pose.screening import REASONS, screen
from posetok.pose.track import Axis, Frames, Tally, Track, Windows
from posetok.pose.windows import cut_windows, window_starts
from posetok.readers.read import read_tracks, track_stem
from posetok.run.bridges import prepared_windows
from posetok.run.config import Config
from posetok.run.quality import ErrorMeter
from posetok.store.blocks import Kind, record_stem
from posetok.store.read import read_frames, read_tokens, read_windows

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


SOURCE_FRAMES, CLEAN_FRAMES, WINDOWS = "source frames", "30 fps frames", "windows"


def follow_track(track: Track, config: Config, found: Findings) -> None:
    found.source = f"{track.fps:g} fps, units {track.units}, up {track.up}"
    found.up = config.clean.up or track.up
    if not len(track.positions):
        return
    screened = screen(track, config.cleaning)
    ticks, reasons = screened.ticks, screened.faults.reasons
    step = FPS / track.fps if config.clean.resample else 1
    source = {name: spans(ticks[reasons == i], step, step / 2) for i, name in enumerate(REASONS)}
    in_file = spans(ticks, step, step / 2)
    source["not in the file"] = in_file.ravel()[1:-1].reshape(-1, 2)
    found.timelines[SOURCE_FRAMES] = source

    whole = follow_frames(
        clean_frames(screened, config.cleaning, found.tally), config, found, False
    )
    low, high = bracket(ticks, whole)
    is_filled = (reasons[low] > 0) | (reasons[high] > 0) | (ticks[high] - ticks[low] >= 1.5 * step)
    found.timelines[CLEAN_FRAMES]["filled"] = spans(whole[is_filled], 1)


def follow_frames(
    blocks: Iterable[Frames], config: Config, found: Findings, stored: bool = True
) -> np.ndarray:
    """Returns the ids of the frames that have every joint."""
    ids, is_whole = [np.empty(0, np.int64)], [np.empty(0, bool)]

    def noted() -> Iterator[Frames]:
        for block in blocks:
            ids.append(block.frame_ids)
            is_whole.append(np.isfinite(block.poses.sum(axis=(1, 2))))
            yield block

    found.timelines[CLEAN_FRAMES] = {}
    follow_windows(cut_windows(noted(), config.window, found.tally), config, found, stored)
    frame_ids = np.concatenate(ids)
    whole = frame_ids[np.concatenate(is_whole)]
    if len(frame_ids):
        first, last, length = int(frame_ids[0]), int(frame_ids[-1]), config.window.frames
        found.totals.update(frames=last - first + 1, whole_frames=len(whole))
        kept = spans(whole, 1)
        holes = np.concatenate([[first / FPS], kept.ravel(), [(last + 1) / FPS]]).reshape(-1, 2)
        found.timelines[CLEAN_FRAMES] = {"kept": kept, "missing": holes[holes[:, 0] < holes[:, 1]]}
        starts = window_starts(first, last, config.window)
        lost = np.setdiff1d(
            np.arange(starts.start, starts.stop, starts.step), found.window_ids, True
        )
        is_absent = np.searchsorted(whole, lost + length) - np.searchsorted(whole, lost) == length
        found.timelines[WINDOWS]["missing"] = spans(lost[~is_absent], length)
        found.timelines[WINDOWS]["absent"] = spans(lost[is_absent], length)
    return whole


def follow_windows(
    batches: Iterable[Windows], config: Config, found: Findings, stored: bool = True
) -> None:
    encoder = Encoder(config.tokens, config.window.frames)
    grammar = encoder.grammar
    decoder = Decoder(restore=grammar.reader.restores)
    for batch in prepared_windows(batches, config, found.tally, stored):
        encoded = encoder.encode([batch], measure=True)
        texts, ids = [text.decode() for text in encoded.texts], batch.window_ids.tolist()
        sides = encoded.side_columns.items()
        records = (
            {"token_str": text} | {name: values[row] for name, values in sides}
            for row, text in enumerate(texts)
        )
        # From the text, so that what is shown is what any decoder gets.
        poses = decoder.decode(records).poses
        if grammar.continues:  # Restoring has turned it as the input is. Back to canonical bones:
            planes = (poses - poses[:, :, :1]).reshape(-1, *poses.shape[2:]).transpose(2, 0, 1)
            poses = (
                with_canonical_bones(planes, grammar.body).transpose(1, 2, 0).reshape(poses.shape)
            )
        errors = encoded.errors_mm
        assert errors is not None
        found.errors.add(errors, [("", batch.video_id, start) for start in ids], weight=1)
        found.totals.update(clipped=int(encoded.clipped.sum()), over_tolerance=encoded.misses)
        columns = (ids, repeat(grammar), texts, poses, encoded.is_knot, batch.poses, errors)
        found.add(list(map(Window, *columns)), errors.max(axis=(1, 2)))
    _note_kept_windows(found)


def follow_tokens(batches: Iterable[list[dict[str, Any]]], config: Config, found: Findings) -> None:
    for records in batches:
        decoded = found.decoder.decode(records)
        if len(decoded) != len(records) or any(
            type(r.get("window_id")) is not int for r in records
        ):
            raise DataError(
                "expected one window and a whole `window_id` in each record; "
                "`posetok decode` reads any text"
            )
        windows = [
            Window(record["window_id"], decoded.grammar, record["token_str"], poses, is_knot)
            for record, poses, is_knot in zip(records, decoded.poses, decoded.is_knot, strict=True)
        ]
        stated = [record.get("max_error_mm") for record in records]
        found.add(
            windows, np.array([mm if isinstance(mm, int | float) else np.nan for mm in stated])
        )
    _note_kept_windows(found)


def _note_kept_windows(found: Findings) -> None:
    kept = spans(np.sort(found.window_ids), found.window_frames)
    found.timelines[WINDOWS] = {"kept": kept}


LISTED_VIDEOS = 8

_FOLLOWERS: dict[Kind | None, Callable[[Any, Config, Findings], object]] = {
    None: follow_track,
    "frames": follow_frames,
    "windows": follow_windows,
    "tokens": follow_tokens,
}


def examine(
    path: Path, kind: Kind | None, config: Config, video: str | None, window: int | None
) -> tuple[Findings, list[str]]:
    """Findings on `video`, or on the first, and the ids of all. `kind` is None for tracks.

    The whole file is read, because a fault anywhere in it would fail a run.
    """
    own_id = _id_from_path(path, kind, video)
    tally, video_ids = Tally(), dict[str, None]()
    found, decoder = None, Decoder()
    for video_id, content in _videos(path, kind, own_id, config, tally):
        # The file's own id stands for its first video, unless one really has that id.
        is_first = not video_ids and video in (None, own_id)
        video_ids[video_id] = None
        if found is None or found.video_id != video_id:
            found = (
                Findings(video_id, window, config.body) if is_first or video_id == video else found
            )
        if found and found.video_id == video_id:
            _FOLLOWERS[kind](content, config, found)
        elif kind == "windows":
            deque(prepared_windows(content, config, Tally(), stored=True), maxlen=0)
        elif kind == "tokens":
            for records in content:
                decoder.decode(records)
        del content

    if found is None and video not in (None, own_id):
        raise UsageError(f"{path} has no video {video!r}. It holds: {listed(list(video_ids))}")
    found = found or Findings(own_id, window, config.body)
    found.tally.counts.update(tally.counts)
    found.tally.warnings += tally.warnings
    return found, list(video_ids)


def listed(video_ids: list[str]) -> str:
    more = len(video_ids) - LISTED_VIDEOS
    shown = ", ".join(map(repr, video_ids[:LISTED_VIDEOS])) or "none"
    return f"{shown} and {more:,} more" if more > 0 else shown


def _id_from_path(path: Path, kind: Kind | None, video: str | None) -> str:
    """The file's stem, under the folders of a nested id such as `a/b`."""
    stem = (record_stem(path.name, kind) if kind else track_stem(path.name)) or path.stem
    folders, slash, name = (video or "").rpartition("/")
    return folders + slash + stem if name.startswith(stem) else stem


def _videos(
    path: Path, kind: Kind | None, own_id: str, config: Config, tally: Tally
) -> Iterator[tuple[str, Any]]:
    if kind == "frames":
        yield from groupby(read_frames(path, own_id, config.body), attrgetter("video_id"))
    elif kind == "windows":
        windows = read_windows(path, own_id, config.window, tally, config.body)
        yield from groupby(windows, attrgetter("video_id"))
    elif kind == "tokens":
        for batch in read_tokens(path):
            for video_id, records in groupby(batch, lambda r: str(r.get("video_id", own_id))):
                yield video_id, [list(records)]
    else:
        for track in read_tracks(path, own_id, config.source, tally, config.body):
            yield track.video_id, track
