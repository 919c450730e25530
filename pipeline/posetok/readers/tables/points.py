"""What the labels of a table's points say: their order if they are numbers, and whose they are."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.keys import FEWEST_POINTS
from posetok.readers.settings import SourceSettings

_OF_THE_BODY = re.compile(r"(?:(?:body|pose|world)[\W_]+)+(?=.)", re.IGNORECASE)
_FAR_APART = 20  # ids; Caliscope numbers the hands from 100 and the face from 500


def body_points(labels: Sequence[str]) -> dict[str, str]:
    """The body's labels and their names: `body_nose` is the nose, and `face_1` is then left out."""
    prefixed = {
        label: label[match.end() :] for label in labels if (match := _OF_THE_BODY.match(label))
    }
    world = {label: name for label, name in prefixed.items() if "world" in label.lower()}
    has_plain_legs = any("knee" in label.lower() for label in labels if label not in prefixed)
    for found in (world, prefixed):
        if len(set(found.values())) == len(found) >= FEWEST_POINTS and not has_plain_legs:
            return found
    return {label: label for label in labels}


def numbered_order(labels: Sequence[str]) -> list[str] | None:
    """The labels in order, if they are joint_0, joint_1 and so on."""
    series: dict[str, dict[int, str]] = {}
    for label in labels:
        match = re.fullmatch(r"(\D*)(\d{1,9})", label)
        if match and not re.search("face|hand", match[1]):
            series.setdefault(match[1], {})[int(match[2])] = label
    longest = max(series.values(), key=len, default={})
    if len(longest) < max(FEWEST_POINTS, len(labels) / 2):
        return None
    if lacking := [n for n in range(1, min(max(longest), len(longest) + 1)) if n not in longest]:
        raise DataError(f"the joints are numbered, and number {lacking[0]} lacks a column")
    return [longest[number] for number in sorted(longest)]


def places_of_ids(ids: list[int], settings: SourceSettings) -> tuple[NDArray[np.intp], int]:
    """Where each numbered point belongs, and how many points there are. Others are left out."""
    places, ordered = np.array(ids), np.sort(ids)
    if settings.joints:  # the user's indices are the file's ids
        size = len(SKELETONS[settings.skeleton]) if settings.skeleton else int(ordered[-1]) + 1
        limits.check_limit(size, limits.MAX_POINTS, "points")
        return places, size
    jumps = np.flatnonzero(np.diff(ordered) > _FAR_APART)
    last = int(ordered[jumps[0] if len(jumps) else -1])
    limits.check_limit(last, limits.MAX_POINTS, "points")
    declared = [len(SKELETONS[settings.skeleton])] if settings.skeleton else []
    sizes = sorted(map(len, SKELETONS.values()))
    if ordered[0] == 1 and last in (declared or sizes):
        return places - 1, last
    # A detector writes no row for a point that it never saw, which may well be the last.
    fits = [size for size in declared or (sizes if len(jumps) else []) if last < size < 1.2 * last]
    return places, min(fits, default=last + 1)
