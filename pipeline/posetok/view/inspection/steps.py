"""Takes one video through the steps of a run, and notes what each does to it."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np

from posetok.body.body import FPS
from posetok.codec.decoder import Decoder
from posetok.codec.encoder import Encoder
from posetok.errors import DataError
from posetok.pose.cleaning import bracket, clean_frames
from posetok.pose.geometry import with_canonical_bones
from posetok.pose.screening import REASONS, screen
from posetok.pose.track import Frames, Track, Windows
from posetok.pose.windows import cut_windows, window_starts
from posetok.run.config import Config
from posetok.run.worker.tokenizing import prepared_windows
from posetok.view.inspection.findings import Findings, Window, spans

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
