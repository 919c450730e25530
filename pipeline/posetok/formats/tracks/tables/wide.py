"""Tables with a column for each joint and axis, such as `left_hip_x` or `x23`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.tracks.arrays.keys import FEWEST_POINTS
from posetok.formats.tracks.tables.columns import CONFIDENCE_NAMES
from posetok.formats.tracks.tables.table import Table

_PART = f"(?P<part>x|y|z|{'|'.join(CONFIDENCE_NAMES)})"
_SPELLINGS = (
    rf"(?P<point>.*[^\W_])[\W_]+{_PART}",
    rf"{_PART}(?:[\W_]+|(?=\d))(?P<point>.+)",
    rf"(?P<point>.+?){_PART}",
)


@dataclass(frozen=True)
class Wide:
    names: tuple[str, ...] | None  # None if the points are numbered
    columns: tuple[tuple[str, ...], ...]  # per point: x, y, perhaps z, perhaps confidence

    def poses(self, table: Table) -> NDArray[np.float32]:
        poses = np.ones((len(table), len(self.columns), max(map(len, self.columns))), np.float32)
        for point, columns in enumerate(self.columns):
            for part, name in enumerate(columns):
                with np.errstate(over="ignore"):
                    poses[:, point, part] = table.numbers(name) if name in table.columns else np.nan
        return poses


@lru_cache(maxsize=8)
def find_wide(header: Sequence[str]) -> Wide | None:
    """The points that these column names spell, if there are enough for a body."""
    points: dict[str, dict[str, str]] = {}
    for column in header:
        name = re.sub(r"[(\[](?:[cm]?m|px)[)\]]$", "", column[:200].strip().lower()).strip(" _)]")
        match = next(filter(None, (re.fullmatch(spelling, name) for spelling in _SPELLINGS)), None)
        if match:
            parts = points.setdefault(match["point"], {})
            if match["part"] in parts:
                raise DataError(
                    f"the columns {parts[match['part']]!r} and {column!r} mean the same"
                )
            parts[match["part"]] = column
    planar = {point: parts for point, parts in points.items() if {"x", "y"} <= parts.keys()}
    solid = {point: parts for point, parts in planar.items() if "z" in parts}
    found = solid if len(solid) >= FEWEST_POINTS else planar
    if len(found) < FEWEST_POINTS:
        return None
    axes = "xyz" if found is solid else "xy"
    order = _numbered(list(found))
    columns = []
    for point in order or found:
        parts = found[point]
        confidence = [parts[name] for name in CONFIDENCE_NAMES if name in parts and found is solid]
        columns.append((*(parts[axis] for axis in axes), *confidence[:1]))
    return Wide(None if order else tuple(found), tuple(columns))


def _numbered(points: list[str]) -> list[str] | None:
    """The points in order, if they are called joint_0, joint_1 and so on."""
    series: dict[str, dict[int, str]] = {}
    for point in points:
        if match := re.fullmatch(r"(\D*)(\d+)", point):
            series.setdefault(match[1], {})[int(match[2])] = point
    longest = max(series.values(), key=len, default={})
    if len(longest) < max(FEWEST_POINTS, len(points) / 2):
        return None
    if lacking := [n for n in range(1, min(max(longest), len(longest) + 1)) if n not in longest]:
        raise DataError(f"the joints are numbered, and number {lacking[0]} lacks a column")
    return [longest[number] for number in sorted(longest)]
