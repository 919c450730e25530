"""The long form: a row for each frame and point, with columns x, y and z."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import CONFIDENCE_NAMES, marks_frames
from posetok.readers.tables.gather import Owner, Rows, by_owner, new_spool, read_spool
from posetok.readers.tables.points import body_points, numbered_order, places_of_ids
from posetok.readers.tables.table import Table
from posetok.readers.text import simple_name

_POINT_KINDS = ("joint", "keypoint", "landmark", "marker", "point", "bodypart", "kp", "lm", "node")
_POINT_COLUMNS = (
    *(
        kind + ending
        for ending in ("name", "", "label", "type", "id", "index", "idx", "number", "num", "no")
        for kind in _POINT_KINDS
    ),
    *("keypoints", "landmarks", "joints", "bodyparts", "bone", "name", "label", "id", "idx"),
    "index",
)
_FILLER = "(?:world|3d|pos|position|coord|coordinate|loc|location|joint|landmark|keypoint)*"
_AXIS = re.compile(rf"({_FILLER})([xyz])({_FILLER})(?:[cm]?m)?")
_GROUP_COLUMNS = ("type", "model", "part", "landmarktype", "group")
_NOT_THE_BODY = re.compile("face|(?:left|right|mediapipe).?hand|^hands?$", re.IGNORECASE)
_ROW = np.dtype([("marks", "f8", 3), ("point", "i4"), ("values", "f4", 4)])


@dataclass(frozen=True)
class Long:
    point: str
    values: tuple[str, ...]  # x, y, z, perhaps confidence
    group: str | None  # says whether a point is of the body, the face or a hand


@lru_cache(maxsize=8)
def find_long(header: Sequence[str], numbered_by_user: bool = False) -> Long | None:
    simple = {simple_name(name): name for name in header}
    triples: dict[str, dict[str, str]] = {}
    for name, column in simple.items():
        if match := _AXIS.fullmatch(name[:60]):
            triples.setdefault(match[1] + match[3], {})[match[2]] = column
    whole = [kind for kind, axes in triples.items() if len(axes) == 3]
    point, score, group = (
        next((simple[name] for name in names if name in simple), None)
        for names in (_POINT_COLUMNS, CONFIDENCE_NAMES, _GROUP_COLUMNS)
    )
    if not (whole and point and (numbered_by_user or any(map(marks_frames, header)))):
        return None
    axes = triples[max(whole, key=lambda kind: "world" in kind or "3d" in kind)]
    return Long(point, (*(axes[axis] for axis in "xyz"), *([score] if score else [])), group)


def widen(
    long: Long, batches: Iterable[tuple[Table, Rows]], settings: SourceSettings
) -> Iterator[Rows]:
    """Frames from tables of points, each beside the owners and marks of its rows.

    The rows may come in any order, so they wait in a temporary file.
    """
    pieces: dict[Owner, list[tuple[int, int]]] = {}  # offset and rows
    codes: dict[str, int] = {}
    last = None
    with new_spool() as spool:
        for table, last in batches:
            rows = _points(long, table, last.marks, codes)
            for owner, chosen in by_owner(last.owners).items():
                own = rows[chosen][rows["point"][chosen] >= 0]
                pieces.setdefault(owner, []).append((spool.tell(), len(own)))
                spool.write(own.tobytes())
            limits.check_limit(len(pieces), limits.MAX_VIDEOS, "videos")
        if last is None or not codes:
            return
        places, count, names = _arrange(list(codes), settings)
        width = len(long.values)
        for owner, own_pieces in pieces.items():
            total = sum(rows for _, rows in own_pieces)
            limits.check_limit(total, limits.MAX_ELEMENTS // 10, "rows in one video")
            rows = np.concatenate([read_spool(spool, at, (n,), _ROW) for at, n in own_pieces])
            for marks, poses in _frames(rows, places, count, list(codes)):
                yield Rows([owner], marks, poses[..., :width], names, last.reading)


def _points(long: Long, table: Table, marks: NDArray, codes: dict[str, int]) -> NDArray:
    """The table's rows, each with its point's code: -1 if it is not a point of the body."""
    rows = np.zeros(len(table), _ROW)
    rows["marks"] = marks
    for part, name in enumerate(long.values):
        with np.errstate(over="ignore"):
            rows["values"][:, part] = table.numbers(name) if name in table.columns else np.nan
    labels, groups = (
        table.labels(name if name in table.columns else None) for name in (long.point, long.group)
    )
    others = {group for group in set(groups) if group and _NOT_THE_BODY.search(group)}
    rows["point"] = [
        -1 if label is None or group in others else codes.setdefault(_spelled(label), len(codes))
        for label, group in zip(labels, groups, strict=True)
    ]
    limits.check_limit(len(codes), limits.MAX_POINTS, f"different points in {long.point!r}")
    if None in labels:
        unnamed = np.equal(np.array(labels), np.array(None)) & np.isfinite(rows["values"][:, 0])
        if unnamed.any():
            where = table.where(int(unnamed.argmax()), long.point)
            raise DataError(f"{where} is empty. Give each row its point")
    return rows


@lru_cache(maxsize=4096)
def _spelled(label: str) -> str:
    """One label for `Left Hip` and `left_hip`, and for 3 and 3.0."""
    return re.sub(r"[\s_.]+", "_", label.lower().removesuffix(".0")).strip("_")


def _arrange(
    labels: list[str], settings: SourceSettings
) -> tuple[NDArray, int, tuple[str, ...] | None]:
    """Each code's place among the points, how many those are, and their names if they have any."""
    if all(re.fullmatch("[0-9]{1,9}", label) for label in labels):
        return *places_of_ids(list(map(int, labels)), settings), None
    if not settings.joints and len(order := numbered_order(labels) or ()) == len(labels):
        return np.array([order.index(label) for label in labels]), len(labels), None
    names = body_points(labels)
    place = {label: index for index, label in enumerate(names)}
    places = np.array([place.get(label, len(names)) for label in labels])
    return places, len(names), tuple(names.values())


def _frames(
    rows: NDArray, places: NDArray, count: int, labels: list[str]
) -> Iterator[tuple[NDArray, NDArray]]:
    """Marks and poses, a block of frames at a time."""
    by_time = int(np.isnan(rows["marks"][:, 0]).all())
    keys, what = rows["marks"][:, by_time], ("frame", "time")[by_time]
    if not np.isfinite(keys).all():
        raise DataError(f"a row has no {what}. Fill it in or remove the row")
    order = np.argsort(keys, kind="stable")
    starts = np.append(np.flatnonzero(np.diff(keys[order], prepend=-np.inf)), len(keys))
    limits.check_limit((len(starts) - 1) * count, limits.MAX_ELEMENTS // 4, "points in one video")
    step = max(1, limits.BLOCK_VALUES // (4 * count))
    for first in range(0, len(starts) - 1, step):
        bounds = starts[first : first + step + 1]
        block = rows[order[bounds[0] : bounds[-1]]]
        frames = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        marks, place = block["marks"][bounds[:-1] - bounds[0]], places[block["point"]]
        kept = place < count
        block, cells = block[kept], (frames * count + place)[kept]
        if (repeated := np.bincount(cells)[cells] > 1).any():
            row = block[repeated.argmax()]
            raise DataError(
                f"point {labels[row['point']]} occurs more than once in {what} "
                f"{row['marks'][by_time]:g}. If the rows are of several people or videos, name "
                "that column with --set source.person_key=… or source.video_key"
            )
        poses = np.full((len(marks) * count, 4), np.nan, np.float32)
        poses[cells] = block["values"]
        yield marks, poses.reshape(len(marks), count, 4)
