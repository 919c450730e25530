"""The three kinds of record that posetok writes, and their file names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import BODIES, H36M17, Body
from posetok.errors import DataError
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
    knot_counts: NDArray[np.int64]  # (N, J)
    max_errors_mm: NDArray[np.float64] | None
    body: Body = H36M17
    # More columns, by name. A record's value is None, or a dict of floats and lists of floats.
    side_columns: Mapping[str, list] = field(default_factory=dict)


Block = Frames | Windows | Tokens


def refuse_other_body(kind: Kind, pose_shape: tuple[int, ...], body: Body) -> None:
    for other in BODIES.values():
        if other is not body and pose_shape == (len(other.joints), 3):
            raise DataError(
                f"its {kind} have {len(other.joints)} joints, not the {len(body.joints)} of "
                f"{body.name}. Use --body {other.name}"
            )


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
