"""The three kinds of record that posetok writes: their names, and what both formats share."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import BODIES, H36M17, Body
from posetok.errors import DataError
from posetok.pose.settings import WindowSettings
from posetok.pose.track import Channels, Frames, Tally, Windows

Kind = Literal["frames", "windows", "tokens"]

JSONL_SUFFIXES: dict[Kind, str] = {
    "frames": "_frames.jsonl",
    "windows": "_cleaned.jsonl",
    "tokens": "_tokens.jsonl",
}
PART_NAME = re.compile(r"part-\d+\.parquet")
STATE_FOLDER = ".posetok"
CHANNELS = "channels"  # the column of named arrays, whatever their names
FACTS = "facts"  # the column of what holds for a whole track; only its first record has it
TEXT_COLUMNS = ("text", "caption")
NOT_UTF8 = "it is not UTF-8 text. Save it as UTF-8; in a spreadsheet, as CSV UTF-8"
# The reference script thins overlapping windows to those that start at a multiple of this.
_SCRIPT_STRIDE = 8


@dataclass(frozen=True)
class Tokens:
    """A batch of one video's token records."""

    video_id: str
    window_ids: NDArray[np.int64]
    texts: list[bytes]
    knot_counts: NDArray[np.int64]  # (N, J)
    max_errors_mm: NDArray[np.float64] | None
    body: Body = H36M17
    # More columns, by name. A record's value is None, or a dict of floats, lists and `facts`.
    side_columns: Mapping[str, list] = field(default_factory=dict)


Block = Frames | Windows | Tokens


def part_name(index: int) -> str:
    return f"part-{index:05d}.parquet"


def record_stem(file_name: str, kind: Kind) -> str | None:
    """A file's name without its suffix, or None if it is not named like records of this kind."""
    if PART_NAME.fullmatch(file_name):
        return file_name.removesuffix(".parquet")
    jsonl = JSONL_SUFFIXES[kind]
    for suffix in (jsonl, f"{jsonl}.gz", f"{jsonl}.zst", jsonl.replace(".jsonl", ".parquet")):
        if file_name.endswith(suffix):
            return file_name.removesuffix(suffix)
    return None


def check_file_name(video_id: str, suffix: str) -> None:
    parts = (video_id + suffix).split("/")
    if "\0" in video_id or {"", ".", "..", STATE_FOLDER} & set(parts):
        raise DataError(f"the video id {video_id!r} cannot be a file name. Rename the video")
    if max(len(part.encode()) for part in parts) > 255:
        raise DataError(f"the video id {video_id!r} is too long for a file name. Shorten it")


def damaged(cause: object) -> DataError:
    return DataError(f"the file is damaged or cut short ({cause}). Copy or export it again")


def refuse_other_body(kind: Kind, pose_shape: tuple[int, ...], body: Body) -> None:
    for other in BODIES.values():
        if other != body and pose_shape == (len(other.joints), 3):
            raise DataError(
                f"its {kind} have {len(other.joints)} joints, not the {len(body.joints)} of "
                f"{body.name}. Use --body {other.name}"
            )


def unused_text_notes(columns: Iterable[str]) -> list[str]:
    """One note if any of an input's columns holds captions, else none."""
    return [
        f"its `{name}` column is not kept with the tokens. To pair the two, give this "
        "file to `posetok export text --captions`"
        for name in columns
        if name.strip().lower() in TEXT_COLUMNS
    ][:1]


def nested_channels(block: Frames | Windows) -> Channels:
    """Those that go under `channels`. A frame's `presence` has a column of its own."""
    apart = "presence" if isinstance(block, Frames) else None
    return {name: values for name, values in block.channels.items() if name != apart}


def stacked_channels(stored: Sequence[Any], frames: int | None = None) -> Channels:
    """Each record's `channels` value as arrays over all the records, NaN where one lacks a name.

    Windows give their number of `frames`. Other tools use the word too, so whatever is not
    a number or an array for each frame is ignored, like any other column.
    """
    found: dict[str, dict[int, Any]] = {}
    for row, named in enumerate(stored):
        for name, value in named.items() if isinstance(named, dict) else ():
            if _is_numeric(value) and (
                frames is None or (isinstance(value, list) and len(value) == frames)
            ):
                found.setdefault(name, {})[row] = value
    channels = {}
    for name, by_row in found.items():
        try:
            values = np.array(list(by_row.values()), np.float32)
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(
                f"`{CHANNELS}.{name}` is not numbers of one shape in all records. "
                "Write the file again"
            ) from error
        channels[name] = np.full((len(stored), *values.shape[1:]), np.nan, np.float32)
        channels[name][list(by_row)] = values
    return channels


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return value in (None, "inf", "-inf") or type(value) in (int, float)


class WindowSieve:
    """Sees all of one file's windows in their order, and counts those that it drops by reason."""

    def __init__(self, settings: WindowSettings, body: Body, tally: Tally) -> None:
        self.shape = (settings.frames, len(body.joints), 3)
        self._stride = settings.stride
        self._body, self._tally = body, tally
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._highest_ids: dict[str, int] = {}
        self._out_of_order = 0
        self._first_out_of_order = ""
        self._notes: list[str] = []

    def see_columns(self, names: Iterable[str]) -> None:
        self._notes = self._notes or unused_text_notes(names)

    def admitted(self, states: Any) -> NDArray[np.float32] | None:
        """A window that came as anything at all, ready for `sift`; None if it is dropped."""
        array = states if isinstance(states, np.ndarray) else _array(states)
        if array is not None and array.ndim:
            if array.shape == self.shape:
                return array
            self._shapes[array.shape] += 1
            self._drop("wrong_shape")
            return None
        leaves = {type(leaf) for leaf in _leaves(states)}
        if not leaves <= {int, float, type(None)}:
            raise DataError("`states` is missing, or holds something other than numbers")
        self._drop("nan" if type(None) in leaves else "wrong_shape")
        return None

    def sift(self, windows: Windows) -> Iterator[Windows]:
        """Of windows that have the right shape, those that are on the stride and not infinite."""
        if not len(windows.poses):
            return
        self._shapes[self.shape] += len(windows.poses)
        if self._stride is None and not windows.facts and self._overlap(windows):
            self._stride = _SCRIPT_STRIDE
        if (is_off := windows.window_ids % (self._stride or 1) != 0).any():
            self._drop("off_stride", int(is_off.sum()))
            windows = windows.rows(~is_off)
        if np.isinf(windows.poses).any():
            is_infinite = np.isinf(windows.poses).any(axis=(1, 2, 3))
            self._drop("infinite", int(is_infinite.sum()))
            windows = windows.rows(~is_infinite)
        if len(windows.poses):
            self._check_order(windows.video_id, windows.window_ids)
            yield windows

    def _overlap(self, windows: Windows) -> bool:
        ids = windows.window_ids.tolist()
        starts = sorted({self._highest_ids.get(windows.video_id, ids[0]), *ids})
        return any(later - start < self.shape[0] for start, later in pairwise(starts))

    def finish(self) -> None:
        """Warn of what was seen. Raise if the whole file has another length or another body."""
        if self._out_of_order:
            self._tally.counts["windows.out_of_order"] += self._out_of_order
            self._tally.warnings.append(
                f"its window_ids repeat or go backward in {self._out_of_order:,} of its windows "
                f"(first: {self._first_out_of_order}). They are tokenized as they come. "
                "Keep one person in a file, and sort its windows"
            )
        self._tally.warnings += self._notes
        if self.shape in self._shapes or not self._shapes:
            return
        shape = self._shapes.most_common(1)[0][0]
        if shape[1:] == self.shape[1:]:
            raise DataError(
                f"its windows have {shape[0]} frames, not {self.shape[0]}. "
                f"Use --window-frames {shape[0]}"
            )
        refuse_other_body("windows", shape[1:], self._body)
        raise DataError(
            f"its windows have shape {shape}, not {self.shape}. Check --body and --window-frames"
        )

    def _check_order(self, video_id: str, ids: NDArray[np.int64]) -> None:
        before = self._highest_ids.get(video_id, np.iinfo(np.int64).min)
        highest = np.maximum.accumulate(np.append(before, ids))
        self._highest_ids[video_id] = int(highest[-1])
        late = np.flatnonzero(ids <= highest[:-1])
        if len(late) and not self._out_of_order:
            self._first_out_of_order = f"{ids[late[0]]} after {highest[late[0]]} in {video_id!r}"
        self._out_of_order += len(late)

    def _drop(self, reason: str, count: int = 1) -> None:
        self._tally.counts[f"windows.dropped.{reason}"] += count


def _array(states: Any) -> NDArray[np.float32] | None:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(states, np.float32)
    except (ValueError, TypeError, OverflowError):
        return None


def _leaves(value: Any) -> Iterator[Any]:
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), list | tuple):
            stack += item
        else:
            yield item
