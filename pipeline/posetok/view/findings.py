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
from posetok.codec.decoder import Decoded, Decoder
from posetok.codec.grammar import Grammar
from posetok.decoding.pictures import MAX_FRAMES
from posetok.errors import DataError, UsageError
from posetok.pose.cleaning import bracket, clean_frames
from posetok.pose.geometry import Floats
from posetok.pose.screening import REASONS, screen
from posetok.pose.track import Axis, Frames, Tally, Track, Windows
from posetok.pose.windows import stage_windows, window_starts
from posetok.readers.read import track_stem
from posetok.run.config import Config
from posetok.run.quality import ErrorMeter
from posetok.run.stages import STAGES
from posetok.store.blocks import Kind, record_stem
from posetok.store.read import read_tokens
from posetok.tokenizer import Tokenizer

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
    unseen: NDArray[np.bool_]  # (W, J), in the frames in which anything is seen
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

    window_frames: int = 0
    window_ids: list[int] = field(default_factory=list)
    worst_errors_mm: list[float] = field(default_factory=list)  # per window; NaN if unknown
    knots: Any = 0  # for each joint, once there are windows
    unseen: Any = 0  # each joint's frames in those windows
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
        self.unseen = self.unseen + sum(window.unseen.sum(axis=0) for window in windows)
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
    screened = screen(track, config.clean)
    ticks, reasons = screened.ticks, screened.faults.reasons
    step = FPS / track.fps if config.clean.resample else 1
    source = {name: spans(ticks[reasons == i], step, step / 2) for i, name in enumerate(REASONS)}
    in_file = spans(ticks, step, step / 2)
    source["not in the file"] = in_file.ravel()[1:-1].reshape(-1, 2)
    found.timelines[SOURCE_FRAMES] = source

    whole = follow_frames(clean_frames(screened, config.clean, found.tally), config, found)
    low, high = bracket(ticks, whole)
    is_filled = (reasons[low] > 0) | (reasons[high] > 0) | (ticks[high] - ticks[low] >= 1.5 * step)
    found.timelines[CLEAN_FRAMES]["filled"] = spans(whole[is_filled], 1)


def follow_frames(blocks: Iterable[Frames], config: Config, found: Findings) -> np.ndarray:
    """Returns the ids of the frames that have every joint."""
    ids, shares = [np.empty(0, np.int64)], [np.empty(0)]

    def noted() -> Iterator[Frames]:
        for block in blocks:
            is_seen = np.delete(np.isfinite(block.poses[..., 0]), block.facts.get("lacks", []), 1)
            ids.append(block.frame_ids)
            shares.append(is_seen.mean(axis=1))
            yield block

    found.timelines[CLEAN_FRAMES] = {}
    follow_windows(stage_windows(noted(), config.body, config.window, found.tally), config, found)
    frame_ids, share = np.concatenate(ids), np.concatenate(shares)
    whole, partial = frame_ids[share == 1], frame_ids[(share > 0) & (share < 1)]
    if len(frame_ids):
        first, last, length = int(frame_ids[0]), int(frame_ids[-1]), config.window.frames
        found.totals.update(frames=last - first + 1, whole=len(whole), partial=len(partial))
        seen = spans(frame_ids[share > 0], 1).ravel()
        holes = np.r_[first / FPS, seen, (last + 1) / FPS].reshape(-1, 2)
        found.timelines[CLEAN_FRAMES] = {
            "kept": spans(whole, 1),
            "half seen": spans(partial, 1),
            "missing": holes[holes[:, 0] < holes[:, 1]],
        }
        lost = np.setdiff1d(window_starts(first, last, config.window), found.window_ids, True)
        is_absent = np.searchsorted(whole, lost + length) - np.searchsorted(whole, lost) == length
        found.timelines[WINDOWS]["kept"] = found.timelines[WINDOWS]["kept"].clip(
            *holes.flat[[0, -1]]
        )
        found.timelines[WINDOWS]["missing"] = spans(lost[~is_absent], length)
        found.timelines[WINDOWS]["absent"] = spans(lost[is_absent], length)
    return whole


def follow_windows(batches: Iterable[Windows], config: Config, found: Findings) -> None:
    encoder, decoder = config.tokenizer.encoder(), Decoder(bodies=[config.body])
    for batch in STAGES["tokenize"].apply(batches, config, found.tally):
        encoded = encoder.encode([batch], measure=True)
        texts, ids = [text.decode() for text in encoded.texts], batch.window_ids.tolist()
        errors = encoded.errors_mm
        assert errors is not None
        # From the text, so that what is shown is what any decoder gets.
        decoded = decoder.decode({"token_str": text} for text in texts)
        poses, given = side_by_side(decoded, batch)
        found.errors.add(errors, [("", batch.video_id, start, "") for start in ids], weight=1)
        found.totals.update(clipped=int(encoded.clipped.sum()), over_tolerance=encoded.misses)
        found.totals.update(encoded.counts)
        columns = (ids, repeat(decoded.grammar), texts, poses, encoded.is_knot, _unseen(decoded))
        windows = list(map(Window, *columns, given, errors))
        found.add(windows, np.fmax.reduce(errors, axis=(1, 2), initial=0))
    found.timelines[WINDOWS] = {"kept": spans(np.sort(found.window_ids), found.window_frames)}


def side_by_side(decoded: Decoded, batch: Windows) -> tuple[Floats, Floats]:
    """Decoded windows as they are to be compared with the batch, and the batch's seen joints."""
    given = np.where(np.asarray(batch.channels.get("seen", 1))[..., None], batch.poses, np.nan)
    if not decoded.grammar.continues:
        return decoded.poses, given
    # These tokens have a place and a heading of their own.
    x, y, z = np.moveaxis(centred(decoded), 3, 0)
    flat, wanted = x + 1j * z, given[..., 0] + 1j * given[..., 2]
    flat *= np.exp(1j * np.angle(np.nansum(wanted * flat.conj(), axis=(1, 2), keepdims=True)))
    return np.stack([flat.real, y, flat.imag], axis=3), given


def centred(decoded: Decoded) -> Floats:
    """About the root, be it seen or bridged."""
    root = decoded.poses[:, :, :1]
    bridged = decoded.channels.get("bridged", root)[:, :, :1]
    return np.asarray(decoded.poses - np.where(np.isnan(root), bridged, root), np.float32)


def _unseen(decoded: Decoded) -> NDArray[np.bool_]:
    is_unseen = np.isnan(decoded.poses[..., 0])
    return is_unseen & ~is_unseen.all(axis=2, keepdims=True)


def follow_tokens(batches: Iterable[tuple[Any, Decoded]], config: Config, found: Findings) -> None:
    for records, decoded in batches:
        ids, texts, stated = ([r.get(key) for r in records] for key in _RECORD_KEYS)
        if len(decoded) != len(records) or {*map(type, ids)} != {int}:
            raise DataError(
                "expected one window and a whole `window_id` in each record; "
                "`posetok decode` reads any text"
            )
        columns = (ids, repeat(decoded.grammar), texts, decoded.poses, decoded.is_knot)
        errors = np.array([mm if isinstance(mm, int | float) else np.nan for mm in stated])
        found.add(list(map(Window, *columns, _unseen(decoded))), errors)
    found.timelines[WINDOWS] = {"kept": spans(np.sort(found.window_ids), found.window_frames)}


_RECORD_KEYS = ("window_id", "token_str", "max_error_mm")
LISTED_VIDEOS = 8

_FOLLOWERS: dict[Kind | None, Callable[[Any, Config, Findings], object]] = {
    None: follow_track,
    "frames": follow_frames,
    "windows": follow_windows,
    "tokens": follow_tokens,
}


def examine(
    path: Path, kind: Kind | None, config: Config, video: str | None, window: int | None
) -> tuple[Findings, dict[str, DataError | None]]:
    """Findings on `video`, or on the first, and each video's fault. `kind` is None for tracks.

    The whole file is read, because a fault anywhere in it would show in a run.
    """
    own_id = _id_from_path(path, kind, video)
    tally, found = Tally(), None
    faults: dict[str, DataError | None] = {}
    for video_id, content in _videos(path, kind, own_id, config, tally, faults):
        # The file's own id stands for its first video, unless one really has that id.
        is_first = not found and video in (None, own_id)
        faults[video_id] = None
        if is_first or (video_id == video and not (found and found.video_id == video)):
            found = Findings(video_id, window, config.body)
        if found and found.video_id == video_id:
            _FOLLOWERS[kind](content, config, found)
        elif kind == "windows":
            deque(STAGES["tokenize"].apply(content, config, Tally()), maxlen=0)
        del content

    if video and (fault := faults.get(video)):
        raise DataError(f"{video}: {fault}") from fault
    if found is None and video not in (None, own_id):
        raise UsageError(f"{path} has no video {video!r}. It holds: {listed(list(faults))}")
    found = found or Findings(own_id, window, config.body)
    found.tally.counts.update(tally.counts)
    found.tally.warnings += tally.warnings
    return found, faults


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
    path: Path, kind: Kind | None, own_id: str, config: Config, tally: Tally, faults: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    if kind == "tokens":
        decoder = Decoder(bodies=[(Tokenizer.near(path) or config).body])
        for batch in read_tokens(path):
            for video_id, group in groupby(batch, lambda r: str(r.get("video_id", own_id))):
                yield video_id, [(records := list(group), decoder.decode(records))]
        return
    stage = STAGES["run" if kind is None else "window" if kind == "frames" else "tokenize"]
    items = stage.read(
        path, own_id, config, tally, failed=lambda track, error: faults.update({track.name: error})
    )
    if kind is None:
        yield from ((track.video_id, track) for track in items)
    else:
        yield from groupby(items, attrgetter("video_id"))
