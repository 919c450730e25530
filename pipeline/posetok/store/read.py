"""Reads posetok's own kinds of record, from JSONL or Parquet."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import BODIES, H36M17, Body
from posetok.errors import DataError
from posetok.pose.track import Frames, Tally, Windows, WindowSettings
from posetok.store import blocks, jsonl
from posetok.store.blocks import JSONL_SUFFIXES, Kind, Rows, as_floats, record_stem

# The reference script thins overlapping windows to those that start at a multiple of this.
_SCRIPT_STRIDE = 8


def read_frames(
    path: Path, video_id: str, body: Body = H36M17, rows: range | None = None
) -> Iterator[Frames]:
    """Blocks of clean frames. A Parquet file's own `video_id` column wins over the argument.

    Here and below, `rows` reads only a piece of a Parquet file.
    """
    last_frames: dict[str, int] = {}
    current, shape = None, (len(body.joints), 3)
    for stored in _format(path).pose_rows(path, video_id, ("frame", "joints"), shape, rows):
        poses, channels = as_floats(stored.poses), _channels(stored)
        if poses.shape[1:] != shape:
            shapes = [as_floats(each).shape for each in stored.poses]
            row = next(row for row, own in enumerate(shapes) if own != shape)
            _refuse_other_body("frames", shapes[row], body)
            raise _fault(stored, row, f"`joints` is not {shape[0]} by 3 numbers")
        if np.isinf(poses).any():
            raise DataError(f"{stored.video_id!r} has infinite values. Run `posetok clean` first")
        if stored.presence is not None:
            if (presence := as_floats(stored.presence)).shape != stored.ids.shape:
                raise DataError("`presence` is not a number in each frame. Write the file again")
            channels |= {} if np.isnan(presence).all() else {"presence": presence}
        apart = stored.video_id != current and stored.video_id in last_frames
        if apart or (np.diff(stored.ids, prepend=last_frames.get(stored.video_id, -1)) <= 0).any():
            raise DataError(
                f"the frames of {stored.video_id!r} repeat or are out of order. "
                "Sort the rows by video and frame"
            )
        current, last_frames[stored.video_id] = stored.video_id, stored.ids[-1]
        yield Frames(stored.video_id, stored.ids, poses, channels, stored.facts)


def read_windows(
    path: Path,
    video_id: str,
    settings: WindowSettings,
    tally: Tally,
    body: Body = H36M17,
    rows: range | None = None,
) -> Iterator[Windows]:
    """Batches of the usable windows. The others are counted by reason."""
    shape, stride = (settings.frames, len(body.joints), 3), settings.stride
    shapes: Counter[tuple[int, ...]] = Counter()
    highest: dict[str, int] = {}  # each video's window_id so far
    late, first_late, notes = 0, "", list[str]()
    for stored in _format(path).pose_rows(path, video_id, ("window_id", "states"), shape, rows):
        notes = notes or blocks.unused_text_notes(stored.names)
        windows = _well_shaped(stored, shape, shapes, tally)
        if stride is None and not windows.facts and (own := windows.window_ids.tolist()):
            starts = sorted({highest.get(windows.video_id, own[0]), *own})
            if any(later - start < shape[0] for start, later in pairwise(starts)):
                stride = _SCRIPT_STRIDE
        windows = _without(windows, windows.window_ids % (stride or 1) != 0, "off_stride", tally)
        windows = _without(windows, np.isinf(windows.poses).any(axis=(1, 2, 3)), "infinite", tally)
        ids, before = windows.window_ids, highest.get(windows.video_id, np.iinfo(np.int64).min)
        peaks = np.maximum.accumulate(np.append(before, ids))
        for row in np.flatnonzero(ids <= peaks[:-1]):
            late += 1
            first_late = first_late or f"{ids[row]} after {peaks[row]} in {windows.video_id!r}"
        if len(windows.poses):
            highest[windows.video_id] = int(peaks[-1])
            yield windows
    if late:
        tally.counts["windows.out_of_order"] += late
        tally.warnings.append(
            f"its window_ids repeat or go backward in {late:,} of its windows "
            f"(first: {first_late}). They are tokenized as they come. "
            "Keep one person in a file, and sort its windows"
        )
    tally.warnings += notes
    if shapes and shape not in shapes:
        found = shapes.most_common(1)[0][0]
        _refuse_other_body("windows", found[1:], body)
        flags = f"--window-frames {found[0]}" if found[1:] == shape[1:] else "another --body"
        raise DataError(f"its windows have shape {found}, not {shape}. Use {flags}")


def _well_shaped(stored: Rows, shape: tuple[int, ...], shapes: Counter, tally: Tally) -> Windows:
    """The windows that have this shape. All that have any are counted in `shapes`."""
    channels, poses = _channels(stored, shape[0]), as_floats(stored.poses)
    if poses.shape[1:] == shape:
        shapes[shape] += len(poses)
        return Windows(stored.video_id, stored.ids, poses, channels, stored.facts)
    arrays = list(map(as_floats, stored.poses))
    shapes.update(array.shape for array in arrays if array.ndim)
    for row, array in enumerate(arrays):
        leaves = set() if array.ndim else _leaf_types(stored.poses[row])
        if leaves - {int, float, type(None)}:
            raise _fault(stored, row, "`states` holds something other than numbers")
        if array.shape != shape:
            tally.counts[f"windows.dropped.{'nan' if type(None) in leaves else 'wrong_shape'}"] += 1
    kept = [row for row, array in enumerate(arrays) if array.shape == shape]
    poses = np.array([arrays[row] for row in kept], np.float32).reshape(-1, *shape)
    channels = {name: values[kept] for name, values in channels.items()}
    return Windows(stored.video_id, stored.ids[kept], poses, channels, stored.facts)


def _without(windows: Windows, is_dropped: Any, reason: str, tally: Tally) -> Windows:
    if not is_dropped.any():
        return windows
    tally.counts[f"windows.dropped.{reason}"] += int(is_dropped.sum())
    return windows.rows(~is_dropped)


def _channels(stored: Rows, frames: int | None = None) -> dict[str, NDArray[np.float32]]:
    """NaN where a record lacks one. Windows give their number of `frames`.

    Other tools use the word too, so what is no numbers for each frame is ignored like any column.
    """
    channels = {}
    for name, column in stored.channels.items():
        rows: Any = slice(None)
        if isinstance(column, list):
            rows = [row for row, value in enumerate(column) if _is_numeric(value, frames)]
            if not (column := [column[row] for row in rows]):
                continue
        if not (values := as_floats(column)).ndim:
            raise DataError(f"the channel `{name}` changes its shape. Write the file again")
        if frames is None or values.shape[1:2] == (frames,):
            channels[name] = np.full((len(stored.ids), *values.shape[1:]), np.nan, np.float32)
            channels[name][rows] = values
    return channels


def _is_numeric(value: Any, frames: int | None) -> bool:
    if value is None or (frames and not (isinstance(value, list) and len(value) == frames)):
        return False
    while isinstance(value, list) and value:
        value = value[0]
    return value in (None, "inf", "-inf") or type(value) in (int, float)


def _leaf_types(value: Any) -> set[type]:
    return set().union(*map(_leaf_types, value)) if isinstance(value, list) else {type(value)}


def _fault(stored: Rows, row: int, cause: str) -> DataError:
    if stored.lines:
        return jsonl.line_error(stored.lines[row], cause)
    return DataError(f"{cause} in {stored.video_id!r}. Write the file again")


def _refuse_other_body(kind: Kind, pose_shape: tuple[int, ...], body: Body) -> None:
    for other in BODIES.values():
        if pose_shape == (len(other.joints), 3) != (len(body.joints), 3):
            raise DataError(
                f"its {kind} have {len(other.joints)} joints, not the {len(body.joints)} of "
                f"{body.name}. Use --body {other.name}"
            )


def read_tokens(path: Path) -> Iterator[list[dict[str, Any]]]:
    yield from _format(path).token_batches(path)


def record_kind(path: Path) -> Kind | None:
    """Which of posetok's records the file holds, if any."""
    if not {".jsonl", ".parquet"} & set(path.suffixes[-2:]):
        return None
    try:
        keys = _format(path).first_keys(path)
    except DataError:
        keys = []
    if "token_str" in keys or "states" in keys:
        return "tokens" if "token_str" in keys else "windows"
    # Other tools' tracks have these columns too, so the name must also be ours.
    if {"frame", "joints"} <= set(keys) and record_stem(path.name, "frames") is not None:
        return "frames"
    kinds = () if keys or path.suffix == ".parquet" else JSONL_SUFFIXES
    return next((kind for kind in kinds if record_stem(path.name, kind) is not None), None)


def _format(path: Path) -> Any:
    if path.suffix != ".parquet":
        return jsonl
    from posetok.store import parquet  # pyarrow is slow to import

    return parquet
