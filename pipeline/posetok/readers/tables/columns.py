"""A batch of rows from JSON, Parquet or CSV: its columns as arrays, and the points that they hold.

The wide form has a column for each point and axis, such as `left_hip_x` or `x23`. The long form
has a row for each frame and point, and the columns x, y and z.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from posetok.body.mapping import people
from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.keys import FEWEST_NAMED, FEWEST_POINTS, NAMES, marks_frames, named
from posetok.readers.settings import SourceSettings
from posetok.readers.text import parse_numbers, parse_times, simple_name

HAND_POINTS = 21
HANDS = tuple(f"{side}_hand_{number}" for side in "lr" for number in range(HAND_POINTS))
_HAND = re.compile(
    r"(?:mediapipe|world)*(?:hand)?(l|r)(?:eft|ight)?(hand)?(?:world|landmarks?|keypoints?)*(.+)"
)
_NOT_THE_BODY = re.compile("face|(?:left|right|mediapipe).?hand|^hands?$", re.IGNORECASE)
_OF_THE_BODY = re.compile(r"(?:(?:body|pose|world)[\W_]+)+(?=.)", re.IGNORECASE)
_CALISCOPE_HANDS = (200, 100)  # its first ids of the left and of the right hand
_FAR_APART = 20  # ids

_PART = f"(?P<part>x|y|z|{'|'.join(NAMES['score'])})"
_SPELLINGS = (
    rf"(?P<point>.*[^\W_])[\W_]+{_PART}",
    rf"{_PART}(?:[\W_]+|(?=\d))(?P<point>.+)",
    rf"(?P<point>.+?){_PART}",
)
_POINT_COLUMNS = [kind + end for end in NAMES["point_ending"] for kind in NAMES["point_kind"]]
_FILLER = "(?:world|3d|pos|position|coord|coordinate|loc|location|joint|landmark|keypoint)*"
_AXIS = re.compile(rf"({_FILLER})([xyz])({_FILLER})(?:[cm]?m)?")
_UNFIT = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
Names = tuple[str, ...] | None  # of points; None if they are numbered


@dataclass(frozen=True)
class Table:
    columns: Mapping[str, Any]  # Arrow arrays, or sequences of Python values
    places: Sequence[int]  # of each row in the file, counted from 1
    place_name: str = "line"

    @classmethod
    def of_records(cls, records: list, places: Sequence[int], place_name: str) -> "Table":
        for record, place in zip(records, places, strict=True):
            if not isinstance(record, dict):
                raise (NoMotionError if place == 1 else DataError)(
                    f'{place_name} {place} is not an object such as {{"frame": 0, "joints": […]}}'
                )
        names = dict.fromkeys(name for record in records for name in record)
        limits.check_limit(len(names), 8 * limits.MAX_POINTS, "columns")
        return cls({name: [r.get(name) for r in records] for name in names}, places, place_name)

    def __len__(self) -> int:
        return len(self.places)

    def where(self, row: int, name: str) -> str:
        return f"{self.place_name} {self.places[row]}, {name!r}"

    def part(self, start: int, stop: int) -> "Table":
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return replace(self, columns=columns, places=self.places[start:stop])

    def items(self, name: str) -> Any:
        """What the column's first value holds, as a column of its own."""
        if isinstance(cell := self.columns[name][0], pa.ListScalar):
            return cell.values
        cell = self.values(name)[0]
        return [cell.get(key) for key in _in_order(list(cell))] if isinstance(cell, dict) else cell

    def values(self, name: str | None) -> list:
        """A column as Python values; all None if the table lacks it."""
        column = self.columns.get(name or "", [None] * len(self))
        return column.to_pylist() if isinstance(column, pa.Array) else column

    def labels(self, name: str | None) -> list[str | None]:
        """A column as text, None where it is empty."""
        # Data frames turn whole numbers into floats as soon as one is missing.
        values = self.values(name)
        whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
        return [None if v is None or v != v else str(v).strip() or None for v in whole]

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of the column's first value that is not empty."""
        column = self.columns.get(name, ())
        if isinstance(column, pa.Array) and not pa.types.is_nested(column.type):
            return ()
        return _first_shape(column, limits.MAX_DIMENSIONS)

    def numbers(self, name: str) -> NDArray[np.float64]:
        if isinstance(column := self.columns.get(name), pa.Array):
            with suppress(*_UNFIT):  # Arrow reads plain numbers, but not decimal commas or `NA`
                return _floats(column)
        return parse_numbers(self.values(name), lambda row: self.where(row, name))

    def seconds(self, name: str, ticks: float) -> NDArray[np.float64]:
        """A column of timestamps: numbers of `ticks` a second, durations or dates."""
        kind = getattr(self.columns[name], "type", pa.null())
        if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
            per_second = np.timedelta64(1, "s") / np.timedelta64(1, kind.unit)
            return _floats(self.columns[name].cast(pa.int64())) / per_second
        cells = self.labels(name) if pa.types.is_time(kind) else self.values(name)
        return parse_times(cells, ticks, lambda row: self.where(row, name))

    def dense(self, name: str) -> tuple[NDArray[np.float64], Names]:
        """A column of nested lists and objects, NaN where null, and the names of its points."""
        try:
            column = self.columns[name]
            return _grid(column if isinstance(column, pa.Array) else pa.array(column))
        except (*_UNFIT, UnicodeError) as error:
            if len(self) == 1:
                raise DataError(f"{self.where(0, name)} is no grid of numbers: {error}") from None
        usual = self.shape(name)
        for row in range(len(self)):
            shape = self.part(row, row + 1).dense(name)[0].shape[1:]
            if all(shape) and shape not in ((), usual):
                raise DataError(f"{self.where(row, name)} has shape {shape}, and others {usual}")
        raise DataError(f"from {self.where(0, name)} on, numbers are mixed with other values")


def _floats(array: pa.Array) -> NDArray[np.float64]:
    """Not by `to_numpy`, which imports pandas wherever that is installed."""
    array = array.cast(pa.float64(), safe=False)
    values = np.frombuffer(array.buffers()[1] or b"")[array.offset :][: len(array)]
    if array.null_count:
        return np.where(np.from_dlpack(array.is_null().cast(pa.uint8())), np.nan, values)
    return values


def _first_shape(values: Any, depth: int) -> tuple[int, ...]:
    for value in values if depth else ():
        if isinstance(value, pa.Scalar) and not value.is_valid:
            continue
        if isinstance(value, dict | pa.StructScalar) and len(value):
            if "x" in value and "y" in value:
                return (len(_in_order(list(value))),)
            return (len(value), *_first_shape(value.values(), depth - 1))
        if isinstance(value, list | pa.ListScalar) and len(value):
            inner = _first_shape(value, depth - 1)
            if inner or any(item is not None and getattr(item, "is_valid", True) for item in value):
                return (len(value), *inner)
        elif isinstance(value, str | float | int | pa.FloatScalar | pa.DoubleScalar):
            break
    return ()


def _in_order(keys: list[str]) -> list[str | None]:
    """An object's keys as a list's items would come. None stands for a number that it lacks."""
    if {"x", "y"} <= set(keys):
        scores = [name for name in NAMES["score"] if name in keys]
        return ["x", "y", "z", *scores[:1]] if "z" in keys else ["x", "y"]
    if not all(key.isdecimal() and len(key) < 10 for key in keys):
        return [*sorted(keys)]
    numbered = {int(key): key for key in keys}
    last = max(numbered)
    limits.check_limit(last, limits.MAX_FRAMES, "numbered items in an object")
    from_one = 0 not in numbered and last == len(numbered)
    return [numbered.get(number) for number in range(from_one, last + 1)]


def _grid(array: pa.Array) -> tuple[NDArray[np.float64], Names]:
    if isinstance(array, pa.StructArray) and array.type.num_fields:
        fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        keys = _in_order(list(fields))
        parts = {index: _grid(fields[key]) for index, key in enumerate(keys) if key is not None}
        largest, names = max(parts.values(), key=lambda part: part[0].shape)
        limits.check_expansion(len(keys) * largest.size * 4, array.nbytes)
        stacked = np.full((len(array), len(keys), *largest.shape[1:]), np.nan)
        for index, (part, _) in parts.items():
            if part.shape == largest.shape:
                stacked[:, index] = part
            elif part.ndim > 1:  # or else it is null throughout
                raise pa.ArrowInvalid("its points differ in length")
        is_named = "x" not in keys and not all(map(str.isdecimal, fields))
        return stacked, tuple(map(str, keys)) if is_named else names
    if not isinstance(array, _LISTS):
        return _floats(array), None
    lengths = np.nan_to_num(_floats(pc.list_value_length(array)))
    size, filled = int(lengths.max(initial=0)), lengths > 0
    if (lengths[filled] != size).any():
        raise pa.ArrowInvalid(f"it has lists of {lengths[filled].min():g} and of {size} items")
    inner, names = _grid(array.flatten())
    inner = inner.reshape(int(filled.sum()), size, *inner.shape[1:])
    if filled.all():
        return inner, names
    limits.check_limit(len(array) * inner[:1].size, limits.MAX_ELEMENTS, "elements in one array")
    grid = np.full((len(array), *inner.shape[1:]), np.nan)
    grid[filled] = inner
    return grid, names


class Points(NamedTuple):
    labels: list[str]  # in order; "" for a point that the table lacks
    names: Names  # of the body's
    hands: int  # how many of the last are those of HANDS: all or none


@dataclass(frozen=True)
class Layout:
    columns: tuple[tuple[str, ...], ...]  # of each point in a row: x, y, perhaps z and confidence
    names: Names = None
    hands: int = 0  # as in Points
    point: str | None = None  # in the long form, the column that says which point a row is
    group: str | None = None  # and the one that says if it is of the body, the face or a hand

    def coordinates(self) -> set[str]:
        return {name for point in self.columns for name in point[:3] if name}

    def poses(self, table: Table) -> NDArray[np.float64]:
        poses = np.ones((len(table), len(self.columns), max(map(len, self.columns))))
        for point, columns in enumerate(self.columns):
            for part, name in enumerate(columns):
                poses[:, point, part] = table.numbers(name)
        return poses

    def labels(self, table: Table) -> NDArray:
        """Each row's point, in one spelling. One of a hand or the face is named as such."""
        pairs = zip(table.labels(self.point), table.labels(self.group), strict=True)
        return np.array([_spelled(label or "", group) for label, group in pairs], object)


def by_subject(clip: Clip) -> list[Clip]:
    """A clip for each person, if its points have several prefixes such as `Ann:`."""
    names = clip.names or ()
    prefixes = [p for p in people(names) if p.endswith(":")] if ":" in "".join(names) else []
    if len(prefixes) < 2:
        return [clip]
    blocks, clips = list(clip.read()), []
    for prefix in prefixes:
        own = [index for index, name in enumerate(names) if name.startswith(prefix)]
        shape, parts = (clip.shape[0], len(own), clip.shape[2]), [b[:, own] for b in blocks]
        theirs, suffix = tuple(names[i] for i in own), f"{clip.suffix}_{prefix[:-1].lower()}"
        clips.append(replace(clip, shape=shape, blocks=parts, names=theirs, suffix=suffix))
    return clips


def find_layout(header: tuple[str, ...], settings: SourceSettings) -> Layout | None:
    """How these column names spell a body, if they do."""
    wide = _find_wide(header, as_written=len(settings.joints) >= FEWEST_POINTS)
    if wide and len(wide.columns) >= FEWEST_POINTS:
        return wide
    return _find_long(header, bool(settings.frame_key or settings.time_key)) or wide


def point_and_part(column: str) -> tuple[str, str] | None:
    """("left_hip", "x") for `Left_Hip.X (m)`."""
    name = re.sub(r"[(\[](?:[cm]?m|px)[)\]]$", "", column[:200].strip().lower()).strip(" _)]")
    match = next(filter(None, (re.fullmatch(spelling, name) for spelling in _SPELLINGS)), None)
    return (match["point"], match["part"]) if match else None


@lru_cache(maxsize=8)
def _find_wide(header: tuple[str, ...], as_written: bool) -> Layout | None:
    """`as_written` keeps every point and its prefix, for a user who maps the joints by hand."""
    points: dict[str, dict[str, str]] = {}
    clashes = {}
    for column in header:
        if spelled := point_and_part(column):
            first = points.setdefault(spelled[0], {}).setdefault(spelled[1], column)
            if first != column:
                clashes[spelled[0]] = f"the columns {first!r} and {column!r} mean the same"
    planar = {point: (p["x"], p["y"]) for point, p in points.items() if {"x", "y"} <= p.keys()}
    solid = {
        point: (*xy, p["z"], *[p[name] for name in NAMES["score"] if name in p][:1])
        for point, xy in planar.items()
        if "z" in (p := points[point])
    }
    is_planar = len(solid) < FEWEST_POINTS <= len(planar)
    if len(found := planar if is_planar else solid) < FEWEST_NAMED:
        return None
    limits.check_limit(len(found), limits.MAX_POINTS, "points")
    if clashing := found.keys() & clashes.keys():
        raise DataError(clashes[min(clashing)])
    if as_written:
        numbered = numbered_order(list(found))
        labels, names, hands = Points(numbered or list(found), None if numbered else (*found,), 0)
    else:
        labels, names, hands = arranged(list(found), with_hands=not is_planar)
    return Layout(tuple(found.get(label, ("",) * 3) for label in labels), names, hands)


@lru_cache(maxsize=8)
def _find_long(header: tuple[str, ...], numbered_by_user: bool) -> Layout | None:
    simple = {simple_name(name): name for name in header}
    triples: dict[str, dict[str, str]] = {}
    for name, column in simple.items():
        if match := _AXIS.fullmatch(name[:60]):
            triples.setdefault(match[1] + match[3], {})[match[2]] = column
    whole = [kind for kind, axes in triples.items() if len(axes) == 3]
    points = [simple[name] for name in (*_POINT_COLUMNS, *NAMES["point_other"]) if name in simple]
    if not (whole and points and (numbered_by_user or any(map(marks_frames, header)))):
        return None
    axes = triples[max(whole, key=lambda kind: "world" in kind or "3d" in kind)]
    columns = axes["x"], axes["y"], axes["z"], *named(header, "score")[:1]
    return Layout((columns,), point=points[0], group=next(iter(named(header, "point_group")), None))


@lru_cache(maxsize=4096)
def _spelled(label: str, group: str | None) -> str:
    """One label for `Left Hip` and `left_hip`, and for 3 and 3.0."""
    label = f"{group}_{label}" if label and group and _NOT_THE_BODY.search(group) else label
    return re.sub(r"[\s_.]+", "_", normalize("NFKC", label).lower().removesuffix(".0")).strip("_")


def arranged(labels: list[str], with_hands: bool) -> Points:
    hands = _hand_points(labels) if with_hands else []
    if len(rest := [label for label in labels if label not in hands]) < FEWEST_NAMED:
        rest, hands = labels, []
    names = _body_points(rest)
    if hands and any("world" in label for label in names):  # in the image's units they do not fit
        hands = _hand_points([label for label in labels if "world" in label])
    order = numbered_order(list(names))
    return Points([*(order or names), *hands], None if order else (*names.values(),), len(hands))


def _hand_points(labels: Sequence[str]) -> list[str]:
    """The label of each of HANDS, unless there is no hand."""
    hands: dict[str, dict[int, str]] = {"l": {}, "r": {}}
    for label in labels:
        if match := _HAND.fullmatch(simple_name(label)[:80]):
            says_hand, name = "hand" in match[0], match[3].replace("finger", "")
            if says_hand and name.isdecimal() and int(name) <= HAND_POINTS:
                hands[match[1]][int(name)] = label
            elif name in NAMES["hand"][not says_hand :]:
                hands[match[1]][NAMES["hand"].index(name)] = label
    found = [
        # Fewer are markers, or a body's own joints. Some count from 1.
        hand.get(number + (HAND_POINTS in hand), "") if 0 <= HAND_POINTS - len(hand) <= 1 else ""
        for hand in hands.values()
        for number in range(HAND_POINTS)
    ]
    return found if any(found) else []


def _body_points(labels: Sequence[str]) -> dict[str, str]:
    """The body's labels and their names: `body_nose` is the nose, and `face_1` is then left out."""
    prefixed = {
        label: label[match.end() :] for label in labels if (match := _OF_THE_BODY.match(label))
    }
    world = {label: name for label, name in prefixed.items() if "world" in label.lower()}
    plain = [label for label in labels if label not in prefixed and not _NOT_THE_BODY.search(label)]
    for found in (world, prefixed):
        is_whole = len(set(found.values())) == len(found) >= FEWEST_NAMED
        if is_whole and (found is world or len(found) > len(plain) / 2):
            return found
    return {label: label for label in labels}


def numbered_order(labels: Sequence[str]) -> list[str] | None:
    """The labels in order, if they are joint_0, joint_1 and so on."""
    series: dict[str, dict[int, str]] = {}
    labels = [label for label in labels if not re.search(r"(?:face|hand)\D*\d+$", label)]
    for label in labels:
        if match := re.fullmatch(r"(\D*)(\d{1,9})", label):
            series.setdefault(match[1], {})[int(match[2])] = label
    longest = max(series.values(), key=len, default={})
    if len(longest) < max(FEWEST_POINTS, len(labels) / 2):
        return None
    if lacking := [n for n in range(1, min(max(longest), len(longest) + 1)) if n not in longest]:
        raise DataError(f"the joints are numbered, and number {lacking[0]} lacks a column")
    return [longest[number] for number in sorted(longest)]


def long_points(labels: list[str], settings: SourceSettings) -> Points:
    """The points of the long form, whose labels may be bare ids."""
    own = [label for label in labels if not re.match(r"\D*(?:face|hand)", label)]
    if not own or not all(re.fullmatch("[0-9]{1,9}", label) for label in own):
        order, names, hands = arranged(labels, with_hands=not settings.joints)
        return Points(order, names or (tuple(order) if settings.joints else None), hands)
    by_id = {int(label): label for label in own}
    body = [by_id.get(number, "") for number in _id_range(sorted(by_id), settings)]
    far = [by_id.get(first + n, "") for first in _CALISCOPE_HANDS for n in range(HAND_POINTS)]
    is_caliscope = len(body) == len(SKELETONS["mediapipe33"]) and any(far)
    fingers = _hand_points(labels) or (far if is_caliscope else [])
    return Points(body + fingers, None, len(fingers))


def _id_range(ids: list[int], settings: SourceSettings) -> range:
    """The ids of the body's points."""
    declared = [len(SKELETONS[settings.skeleton])] if settings.skeleton else []
    jumps = np.flatnonzero(np.diff(ids) > _FAR_APART)
    last = ids[jumps[0] if len(jumps) and (declared or not settings.joints) else -1]
    limits.check_limit(last, limits.MAX_POINTS, "points")
    if settings.joints:  # the user's indices are the file's ids
        return range(declared[0] if declared else last + 1)
    sizes = sorted(map(len, SKELETONS.values()))
    if ids[0] == 1 and last in (declared or sizes):
        return range(1, last + 1)
    # A detector writes no row for a point that it never saw, which may well be the last.
    fits = [size for size in declared or (sizes if len(jumps) else []) if last < size < 1.2 * last]
    return range(min(fits, default=last + 1))
