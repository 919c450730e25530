"""The three kinds of record that posetok writes: their names, and what both formats share."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, H36M17, Body
from posetok.errors import DataError
from posetok.pose.track import Frames, Windows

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
NOT_UTF8 = "it is not UTF-8 text. Save it as UTF-8; in a spreadsheet, as CSV UTF-8"


@dataclass(frozen=True)
class Tokens:
    """A batch of one video's token records."""

    video_id: str
    window_ids: NDArray[np.int64]
    texts: list[bytes]
    knot_counts: NDArray[np.int64]  # (N, J)
    body: Body = H36M17
    # More columns, by name. A record's value is None, a float, or a dict that may have `facts`.
    side_columns: Mapping[str, list] = field(default_factory=dict)


Block = Frames | Windows | Tokens


class Rows(NamedTuple):
    """Some of one video's stored frames or windows. A column is an array, or a list of anything."""

    video_id: str
    ids: NDArray[np.int64]
    poses: Any
    channels: dict[str, Any]
    facts: Mapping[str, Any]
    presence: Any
    names: Iterable[str]  # of all the columns
    lines: Sequence[int] = ()  # if the file has lines


def columns_of(block: Block, is_first: bool = True) -> dict[str, Any]:
    """Each is an array, a list, or a dict of columns. A video's first block has its facts."""
    count = len(block.texts if isinstance(block, Tokens) else block.poses)
    columns: dict[str, Any] = {"video_id": [block.video_id] * count}
    if isinstance(block, Tokens):
        counts = zip(block.body.joints, block.knot_counts.T.astype("i2"), strict=True)
        return columns | {
            "window_id": block.window_ids,
            "fps": np.full(count, FPS, np.int32),
            "token_str": [text.decode() for text in block.texts],
            "cp_counts": dict(counts),
            **block.side_columns,
        }
    channels = {name: np.asarray(values, np.float32) for name, values in block.channels.items()}
    if isinstance(block, Frames):
        columns |= {"frame": block.ids, "joints": block.poses}
        columns["presence"] = channels.pop("presence", [None] * count)
    else:
        columns |= {"window_id": block.window_ids, "states": block.poses}
    if channels:
        columns[CHANNELS] = channels
    if is_first and block.facts:
        columns[FACTS] = [dict(block.facts), *repeat(None, count - 1)]
    return columns


def records_of(columns: Any) -> Iterator[Any]:
    """The same row by row, without the values that are None. Only floats stay numpy's."""
    if isinstance(columns, dict):
        rows = zip(*map(records_of, columns.values()), strict=True)
        pairs = map(zip, repeat(columns), rows)
        return ({name: value for name, value in row if value is not None} for row in pairs)
    is_whole = isinstance(columns, np.ndarray) and columns.dtype.kind == "i"
    return iter(columns.tolist() if is_whole else columns)


def as_floats(values: Any) -> NDArray[np.float32]:
    """An array without axes if the values are ragged, or no numbers."""
    try:
        with np.errstate(over="ignore"):
            return np.asarray(values, np.float32)
    except (ValueError, TypeError, OverflowError):
        return np.zeros((), np.float32)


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


def unused_text_notes(columns: Iterable[str]) -> list[str]:
    """One note if any of an input's columns holds captions, else none."""
    return [
        f"its `{name}` column is not kept with the tokens. To pair the two, give this "
        "file to `posetok export text --captions`"
        for name in columns
        if name.strip().lower() in ("text", "caption")
    ][:1]
