"""The three kinds of record that posetok writes, and their file names."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from posetok.pose.track import Frames, Windows

Kind = Literal["frames", "windows", "tokens"]

JSONL_SUFFIXES: dict[Kind, str] = {
    "frames": "_frames.jsonl",
    "windows": "_cleaned.jsonl",
    "tokens": "_tokens.jsonl",
}
PART_NAME = re.compile(r"part-\d+\.parquet")


@dataclass(frozen=True)
class Tokens:
    """A batch of one video's token records."""

    video_id: str
    window_ids: NDArray[np.int64]
    texts: list[bytes]
    knot_counts: NDArray[np.int64]  # (N, 17)
    max_errors_mm: NDArray[np.float64] | None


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
