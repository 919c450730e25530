"""Takes one video through the steps of a run, and notes what each does to it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from posetok.body.body import FPS
from posetok.body.rig import some_of
from posetok.body.rotations import Array
from posetok.codec.decoder import Decoded, decode_text
from posetok.errors import DataError, UsageError
from posetok.pose.cleaning import bracket, clean_frames
from posetok.pose.screening import REASONS, screen
from posetok.pose.track import Axis, Frames, Tally, Track, Windows
from posetok.pose.windows import stage_windows, window_starts
from posetok.readers.read import track_stem
from posetok.run.config import Config
from posetok.run.stages import STAGES
from posetok.store.blocks import Kind, record_stem
from posetok.store.read import read_tokens
from posetok.tokenizer import Tokenizer

SOURCE_FRAMES, CLEAN_FRAMES, WINDOWS = "source frames", "30 fps frames", "windows"


def spans(starts: Array, length: float, slack: float = 0) -> Array:
    """(n, 2) seconds that things of this length cover. `starts` rise, and count 30 fps frames."""
    if not len(starts):
        return np.empty((0, 2))
    breaks = np.flatnonzero(np.diff(starts) > length + slack)
    first, last = np.append(0, breaks + 1), np.append(breaks, len(starts) - 1)
    return np.stack([starts[first], starts[last] + length], axis=1) / FPS


class Kept(NamedTuple):
    """A video's windows, each with its tokens."""

    ids: Array
    texts: list[str]
    decoded: Decoded
    poses: Array  # (N, W, J, 3): the decoded ones, as they compare with `given`
    worst_mm: Array  # (N,), NaN if unknown
    # A token file holds neither what was encoded nor, therefore, the (N, W, J) errors.
    given: Array | None = None
    errors_mm: Array | None = None

    def unseen(self) -> Array:
        """(N, W, J), in the frames in which anything is seen."""
        is_unseen = np.isnan(self.decoded.poses[..., 0])
        return is_unseen & ~is_unseen.all(axis=2, keepdims=True)

    def errors(self, joints: int | slice) -> list[float]:
        """The mean, the 99th percentile and the worst; empty if they are not known."""
        errors = np.empty(0) if self.errors_mm is None else self.errors_mm[..., joints]
        errors = errors[~np.isnan(errors)]
        return [errors.mean(dtype=float), *np.percentile(errors, [99, 100])] if len(errors) else []


@dataclass
class Findings:
    video_id: str
    tally: Tally
    source: str = ""  # how the track was declared
    up: Axis | None = None  # of the windows, if known
    # For each step, the `spans` in which each of its outcomes happened.
    timelines: dict[str, dict[str, Array]] = field(default_factory=dict)
    kept: Kept | None = None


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

    whole = follow_frames(list(clean_frames(screened, config.clean, found.tally)), config, found)
    low, high = bracket(ticks, whole)
    is_filled = (reasons[low] > 0) | (reasons[high] > 0) | (ticks[high] - ticks[low] >= 1.5 * step)
    found.timelines.get(CLEAN_FRAMES, {})["filled"] = spans(whole[is_filled], 1)


def follow_frames(blocks: list[Frames], config: Config, found: Findings) -> Array:
    """Returns the ids of the frames that have every joint."""
    ids = np.concatenate([np.empty(0, np.int64), *(block.frame_ids for block in blocks)])
    if not len(ids):
        return ids
    has = (np.delete(np.isfinite(b.poses[..., 0]), b.facts.get("lacks", []), 1) for b in blocks)
    share, first, last = np.concatenate([each.mean(axis=1) for each in has]), ids[0], ids[-1]
    whole, partial = ids[share == 1], ids[(share > 0) & (share < 1)]
    missing = last - first + 1 - len(whole) - len(partial)
    found.tally.counts.update({"whole": len(whole), "half seen": len(partial), "missing": missing})
    holes = np.r_[first / FPS, spans(ids[share > 0], 1).ravel(), (last + 1) / FPS].reshape(-1, 2)
    found.timelines[CLEAN_FRAMES] = {
        "kept": spans(whole, 1),
        "half seen": spans(partial, 1),
        "missing": holes[holes[:, 0] < holes[:, 1]],
    }
    follow_windows(stage_windows(blocks, config.body, config.window, found.tally), config, found)
    kept, length = found.kept.ids if found.kept else ids[:0], config.window.frames
    lost = np.setdiff1d(window_starts(int(first), int(last), config.window), kept, True)
    is_absent = np.searchsorted(whole, lost + length) - np.searchsorted(whole, lost) == length
    found.timelines[WINDOWS] = {
        "kept": spans(kept, length).clip(first / FPS, (last + 1) / FPS),
        "missing": spans(lost[~is_absent], length),
        "absent": spans(lost[is_absent], length),
    }
    return whole


def follow_windows(windows: Iterable[Windows], config: Config, found: Findings) -> None:
    if not (batches := list(STAGES["tokenize"].apply(windows, config, found.tally))):
        return
    encoded = config.tokenizer.encoder().encode(batches, measure=True)
    found.tally.counts.update(encoded.counts, clipped=encoded.clipped.sum(), misses=encoded.misses)
    texts, errors = [text.decode() for text in encoded.texts], np.asarray(encoded.errors_mm)
    # From the text, so that what is shown is what any decoder gets.
    decoded = decode_text(({"token_str": text} for text in texts), bodies=[config.body])
    poses, given = decoded.poses, np.concatenate(list(map(seen_poses, batches)))
    if decoded.grammar.continues:  # These tokens have a place and a heading of their own.
        root = poses[:, :, :1]
        root = np.where(np.isnan(root), decoded.channels.get("bridged", root)[:, :, :1], root)
        x, y, z = np.moveaxis(poses - root, 3, 0)
        flat, wanted = x + 1j * z, given[..., 0] + 1j * given[..., 2]
        flat *= np.exp(1j * np.angle(np.nansum(wanted * flat.conj(), axis=(1, 2), keepdims=True)))
        poses, found.up = np.stack([flat.real, y, flat.imag], axis=3), "+y"
    ids, worst = np.concatenate([b.window_ids for b in batches]), np.fmax.reduce(errors, (1, 2))
    found.kept = Kept(ids, texts, decoded, poses, worst, given, errors)


def seen_poses(batch: Windows) -> Array:
    return np.where(np.asarray(batch.channels.get("seen", 1))[..., None], batch.poses, np.nan)


def _stored(records: list[Any], decoded: Decoded) -> Kept:
    keys = ("window_id", "token_str", "max_error_mm")
    ids, texts, stated = ([record.get(key) for record in records] for key in keys)
    if len(decoded) != len(records) or {*map(type, ids)} != {int}:
        raise DataError(
            "a record needs one window and a `window_id`. `posetok decode` reads any text"
        )
    worst = np.array([mm if isinstance(mm, int | float) else np.nan for mm in stated])
    return Kept(np.array(ids), texts, decoded, decoded.poses, worst)


def examine(
    path: Path, kind: Kind | None, config: Config, video: str | None
) -> tuple[Findings, dict[str, DataError | None]]:
    """Findings on `video`, or on the first, and each video's fault. `kind` is None for tracks.

    The whole file is read, because a fault anywhere in it would show in a run.
    """
    stem = (record_stem(path.name, kind) if kind else track_stem(path.name)) or path.stem
    folders, slash, name = (video or "").rpartition("/")  # of a nested id such as `a/b`
    own_id, tally = folders + slash + stem if name.startswith(stem) else stem, Tally()
    faults, held = dict[str, DataError | None](), dict[str, list[Any]]()
    body = ((Tokenizer.near(path) if kind == "tokens" else None) or config).body
    for video_id, group in _videos(path, kind, own_id, config, tally, faults):
        faults[video_id], items = None, list(group)
        if video_id == video or video_id in held or not held:
            held.setdefault(video_id, []).extend(items)
        if kind == "windows":
            deque(STAGES["tokenize"].apply(items, config, Tally()), maxlen=0)
        elif kind == "tokens":
            decode_text(items, bodies=[body])

    if video and (fault := faults.get(video)):
        raise DataError(f"{video}: {fault}") from fault
    if video not in (None, own_id, *held):
        raise UsageError(f"{path} has no video {video!r}. It has {some_of([*map(repr, faults)])}")
    # The file's own id stands for its first video, unless one really has that id.
    found = Findings(video if video in held else next(iter(held), own_id), tally)
    if (items := held.get(found.video_id, [])) and kind == "tokens":
        found.kept = _stored(items, decode_text(items, bodies=[body]))
    elif kind:
        (follow_frames if kind == "frames" else follow_windows)(items, config, found)
    elif items:
        follow_track(items[0], config, found)
    kept = (
        spans(np.sort(found.kept.ids), found.kept.poses.shape[1])
        if found.kept
        else np.empty((0, 2))
    )
    found.timelines.setdefault(WINDOWS, {"kept": kept})
    return found, faults


def _videos(
    path: Path, kind: Kind | None, own_id: str, config: Config, tally: Tally, faults: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    if kind == "tokens":
        records = chain.from_iterable(read_tokens(path))
        return groupby(records, lambda record: str(record.get("video_id", own_id)))
    stage = STAGES["run" if kind is None else "window" if kind == "frames" else "tokenize"]
    items = stage.read(
        path, own_id, config, tally, failed=lambda track, error: faults.update({track.name: error})
    )
    return groupby(items, attrgetter("video_id"))
