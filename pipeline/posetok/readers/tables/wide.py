"""Tables with a column for each joint and axis, such as `left_hip_x` or `x23`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from posetok.body.mapping import people
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.keys import FEWEST_POINTS
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import CONFIDENCE_NAMES
from posetok.readers.tables.points import body_points, numbered_order
from posetok.readers.tables.table import Table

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
        if table.stated.zeros_are_lost:
            poses[~poses[..., :3].any(axis=2)] = np.nan
        return poses

    def by_subject(self) -> dict[str, "Wide"]:
        """The points of each person, if there are several with prefixes such as `Ann:`."""
        names = self.names or ()
        prefixes = people(names) if any(":" in name for name in names) else []
        subjects = [prefix for prefix in prefixes if prefix.endswith(":")]
        split = {}
        for prefix in subjects if len(subjects) > 1 else ():
            own = [index for index, name in enumerate(names) if name.startswith(prefix)]
            split[prefix[:-1]] = Wide(
                tuple(names[index] for index in own), tuple(self.columns[index] for index in own)
            )
        return split


def point_and_part(column: str) -> tuple[str, str] | None:
    """("left_hip", "x") for `Left_Hip.X (m)`."""
    name = re.sub(r"[(\[](?:[cm]?m|px)[)\]]$", "", column[:200].strip().lower()).strip(" _)]")
    match = next(filter(None, (re.fullmatch(spelling, name) for spelling in _SPELLINGS)), None)
    return (match["point"], match["part"]) if match else None


@lru_cache(maxsize=8)
def find_wide(header: Sequence[str], as_written: bool = False) -> Wide | None:
    """The points that these column names spell, if there are enough for a body.

    `as_written` keeps every point and its prefix, for a user who maps the joints by hand.
    """
    points: dict[str, dict[str, str]] = {}
    clashes = []
    for column in header:
        if spelled := point_and_part(column):
            first = points.setdefault(spelled[0], {}).setdefault(spelled[1], column)
            if first != column:
                clashes.append((spelled[0], first, column))
    planar = {point: parts for point, parts in points.items() if {"x", "y"} <= parts.keys()}
    solid = {point: parts for point, parts in planar.items() if "z" in parts}
    found = solid if len(solid) >= FEWEST_POINTS else planar
    if len(found) < FEWEST_POINTS:
        return None
    limits.check_limit(len(found), limits.MAX_POINTS, "points")
    for point, first, second in clashes:
        if point in found:
            raise DataError(f"the columns {first!r} and {second!r} mean the same")
    axes = "xyz" if found is solid else "xy"
    names = {point: point for point in found} if as_written else body_points(list(found))
    order = numbered_order(list(names))
    columns = []
    for point in order or names:
        parts = found[point]
        confidence = [parts[name] for name in CONFIDENCE_NAMES if name in parts and found is solid]
        columns.append((*(parts[axis] for axis in axes), *confidence[:1]))
    return Wide(None if order else tuple(names.values()), tuple(columns))


def maps_by_hand(settings: SourceSettings) -> bool:
    return len(settings.joints) >= FEWEST_POINTS
