"""CSV and TSV: the header, which may have one row, several or none, and the rows under it."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, dropwhile, islice, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from posetok.body.mapping import map_joints
from posetok.body.names import SKELETONS, Skeleton
from posetok.errors import DataError
from posetok.pose.track import Units
from posetok.readers import keys, limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.keys import FEWEST_NAMED, FEWEST_POINTS, NAMES, marks_frames, named
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.tables.columns import Table, find_layout, point_and_part
from posetok.readers.tables.rows import describe_table, table_clips
from posetok.readers.text import (
    Lines,
    is_missing,
    is_text,
    length_unit,
    numbered_lines,
    parse_numbers,
    simple_name,
)
from posetok.store.blocks import damaged

HEADER_WITHIN_LINES = 50
INDEX = "Unnamed: 0"  # pandas saves its index first, without a name, and reads it back as this
# Vicon puts each table under one of these titles, with its rate on the next line.
_VICON_SECTIONS = ("trajectories", "devices", "modeloutputs", "joints", "segments")
_RULE = re.compile(r"[\s,;|+:]*[-=_\u2014]{2}[-=_\u2014\s,;|+:]*")
_RARE_SHARE = 0.03  # of a whole file's numbers, which may be as short as a cut one
_EXPECTED = (
    "a column for each joint and axis, such as left_hip_x, left_hip_y, left_hip_z or x0, "
    "or with the columns frame, joint, x, y and z"
)
_AXIS = re.compile(r"[<(\[]?([xyz])[>)\]]?(?:\s*[(\[](\w+)[)\]])?", re.IGNORECASE)
_NOT_A_POINT = re.compile(
    r"(?:angles?|forces?|moments?|powers?|velocity|acceleration|rotations?)$"
    r"|(?:^|:)\*\d+$|^unlabell?ed|^$",
    re.IGNORECASE,
)
_MOST_LEADING = 2  # a frame number and a time
_LONGEST_FRAME_STEP = 8  # whole numbers further apart are more likely milliseconds


class Line(NamedTuple):
    number: int
    delimiter: str
    cells: tuple[str, ...]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def as_header(self) -> "Header":
        names = self.cells if self.cells[0] or INDEX in self.cells else (INDEX, *self.cells[1:])
        width = max(index for index, name in enumerate(names) if name) + 1
        return Header(self.number, self.delimiter, list(names[:width]), {self.cells})


@dataclass
class Header:
    line: int  # its last; the rows follow
    delimiter: str
    names: list[str]  # "" for a column that is not read
    repeats: Collection[tuple[str, ...]] = ()  # its own rows, which may come again
    short_rows: bool = False  # its writer leaves off the empty cells at the end of a row
    most_cells: int = 0  # if its writer adds columns that it does not name
    counts_from_one: bool = False  # and writes zeros for a lost marker, as Vicon and Qualisys do
    stated: dict[str, Any] = field(default_factory=dict)  # fields of Clip; the rows may add notes


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    header = _header(path, settings)
    first_frame = settings.first_frame or int(header.counts_from_one)
    settings = settings.model_copy(update={"key": None, "first_frame": first_frame})
    for clip in table_clips(_tables(path, header, settings), settings, header.stated):
        seen = (np.where(b[..., :3].any(axis=2, keepdims=True), b, np.nan) for b in clip.read())
        yield replace(clip, blocks=seen) if header.counts_from_one else clip


def contents(path: Path) -> list[str]:
    numbered = _numbered_header(first_lines(numbered_lines(path)))
    fits = _fitting_skeletons(len(numbered.names) if numbered else 0)
    settings = SourceSettings(skeleton=fits[0] if fits else None)
    header = _header(path, settings)
    is_bare = not header.repeats and header.names[-1].startswith("joint_")
    kind = [f"CSV with no header, which fits --skeleton {' or '.join(fits)}"] if is_bare else []
    return kind + describe_table(_tables(path, header, settings))


def numeric_header(path: Path, fewest: int) -> Header:
    """For a table that is all numbers, whatever they mean. Without names, columns are numbered."""
    lines = first_lines(numbered_lines(path))
    for line in lines:
        if len(set(filter(is_text, line.cells))) >= fewest:
            return line._replace(cells=(line.cells[0].lstrip("# "), *line.cells[1:])).as_header()
    if not (header := _numbered_header(lines, fewest)):
        raise DataError(no_header(lines, f"at least {fewest} columns, or as many numbers"))
    return header


def csv_numbers(
    path: Path, header: Header, names: Sequence[str], numeric: Sequence[str] = ()
) -> NDArray[np.float64]:
    """(rows, names), of a table with a row for each frame. `numeric` is as in `csv_tables`."""
    blocks = [np.empty((0, len(names)))]
    for table in csv_tables(numbered_lines(path), header, numeric):
        blocks.append(np.stack([table.numbers(name) for name in names], axis=1))
        limits.check_frames(table.places[-1])
    return np.concatenate(blocks)


def _tables(path: Path, header: Header, settings: SourceSettings) -> Iterator[Table]:
    if not (layout := find_layout(tuple(header.names), settings)):
        points = (spelled[0] for spelled in map(point_and_part, header.names) if spelled)
        raise DataError(f"its points are too few for a body: {', '.join(dict.fromkeys(points))}")

    @cache
    def is_used(name: str) -> bool:
        roles = ("video", "person", "frame", "time", "presence", "fps")
        if any(name in keys.column_choices(header.names, role, settings) for role in roles):
            return True
        points = {index for index, columns in enumerate(layout.columns) if name in columns}
        if points and layout.names:
            with suppress(DataError):  # the joints that it lacks are then the better reason to give
                return not points.isdisjoint(map_joints(layout.names, settings.joints).used())
        return name == layout.point or bool(points and not layout.names)

    return csv_tables(numbered_lines(path), header, layout.coordinates(), is_used)


def _header(path: Path, settings: SourceSettings) -> Header:
    lines = first_lines(numbered_lines(path))
    header, markers = _named_header(lines, settings), _VICON_SECTIONS[0]
    if _vicon_section(lines[: header.line] if header else lines)[0] not in ("", markers):
        # Vicon writes its force plates and model outputs, of any length, before the markers.
        rest = dropwhile(lambda line: simple_name(line[1][:20]) != markers, numbered_lines(path))
        header = _named_header(first_lines(rest), settings) or header
    if header := header or _bare_header(lines, settings.skeleton):
        return header
    # Rows of many numbers may well be motion under a header that is not understood.
    is_motion = _numbered_header(lines, 3 * FEWEST_NAMED) or not any(line.filled for line in lines)
    has_axes = any({"x", "y"} <= set(map(simple_name, line.cells)) for line in lines)
    raise (DataError if is_motion or has_axes else NoMotionError)(no_header(lines, _EXPECTED))


def _named_header(lines: list[Line], settings: SourceSettings) -> Header | None:
    lines = [line for line in lines if line.filled]
    for at, line in enumerate(lines):
        below = list(takewhile(lambda line: _is_label(line.cells), lines[at + 1 : at + 3]))
        if layout := find_layout(line.cells, settings):
            header, lengths = line.as_header(), layout.coordinates()
            under = [pair for row in below for pair in zip(header.names, row.cells, strict=False)]
            header.stated["units"] = _one_unit([unit for name, unit in under if name in lengths])
            for name, unit in under:
                is_tick = (tick := simple_name(unit)) in ("ms", "us", "ns") and tick not in name
                if is_tick and not settings.time_key and simple_name(name) in NAMES["time"]:
                    header.names[header.names.index(name)] = f"{name}_{tick}"
            # A `visibility` that follows each point's z is that point's.
            for index, (before, name) in enumerate(pairwise(line.cells), 1):
                is_score = simple_name(name) in NAMES["score"] and line.cells.count(name) > 1
                if is_score and (spelled := point_and_part(before)) and spelled[1] == "z":
                    header.names[index] = f"{spelled[0]}_{simple_name(name)}"
            return header
        if stacked := _stacked_header(lines[:at], line, below, lines[at + 1 + len(below) :]):
            return stacked
    return None


def _one_unit(names: list[str]) -> Units | None:
    if len(known := sorted(filter(None, set(map(length_unit, names))))) > 1:
        raise DataError(f"its points are in several units: {', '.join(known)}")
    return known[0] if known else None


def _stacked_header(
    before: list[Line], axes: Line, below: list[Line], rows: list[Line]
) -> Header | None:
    """The header with this row of axes, if it is such a row.

    The points' names stand above it and perhaps the units below. Vicon, Captury, Motive and
    DeepLabCut write these, as does pandas for columns with two levels.
    """
    letters = "".join(m[1].lower() if (m := _AXIS.fullmatch(cell)) else " " for cell in axes.cells)
    starts = [match.start() for match in re.finditer("xyz", letters)]
    if len(starts) < FEWEST_NAMED:
        return None
    limits.check_limit(len(axes.cells), 8 * limits.MAX_POINTS, "columns")
    above = list(takewhile(lambda line: len(line.cells) > starts[-1] // 2, reversed(before)))
    if not (above := [line for line in above if any(line.cells[starts[0] :])]):
        return None

    def rank_as_names(line: Line) -> tuple[bool, int]:
        different = len({_over(line, start) for start in starts})
        return different > 1 and bool(named(line.cells[:2], "header_names")), different

    points = max(above, key=rank_as_names)
    owners = [line for line in above if "individuals" in map(simple_name, line.cells[:2])]
    names, units = [], []
    for index, letter in enumerate(letters):
        cells = (cell for line in (axes, points, *below) for cell in line.cells[index : index + 1])
        name = next((cell for cell in cells if cell and not named([cell], "header_names")), "")
        names.append(("frame" if named([name], "header_frame") else name) * (letter == " "))
    for start in starts:
        point = re.sub(r"(?<=\w)[ _]?positions?$", "", _over(points, start), flags=re.IGNORECASE)
        unit = next(filter(None, (_over(line, start) for line in below)), "")
        unit = unit or re.sub(r"^[^(\[]*", "", axes.cells[start][1:])
        is_other = named((_over(line, start) for line in above), "header_not_seen")
        if is_other or _NOT_A_POINT.search(point) or (simple_name(unit) and not length_unit(unit)):
            continue
        units.append(unit)
        point = f"{_over(owners[0], start)}:{point}" if owners else point
        names[start : start + 3] = (f"{point}_{axis}" for axis in "xyz")
        if named(names[start + 3 : start + 4], "score"):
            names[start + 3] = f"{point}_confidence"
    if not units:
        return None
    header = Line((axes, *below)[-1].number, axes.delimiter, tuple(names)).as_header()
    header.repeats = {line.cells for line in (*above, axes, *below)}
    widest = max(map(len, header.repeats))
    found = next((len(row.cells) for row in rows if len(row.cells) != len(header.names)), 0)
    # Decimal commas between commas nearly double the cells, and shift them all.
    is_shifted = axes.delimiter == "," and found > 1.5 * widest
    header.most_cells = widest if is_shifted else max(widest, found)
    _read_preamble(header, before)
    header.stated["units"] = _one_unit(units) or header.stated["units"]
    return header


def _over(line: Line, start: int) -> str:
    """What a row says about the three columns from `start`: once, or over each of them."""
    return next(filter(None, line.cells[start : start + 3]), "")


def _vicon_section(lines: Sequence[Line]) -> tuple[str, str]:
    """The last title among these lines, and the rate under it."""
    firsts = [*(line.cells[0] for line in lines if line.filled), ""]
    found = [(simple_name(title), rate) for title, rate in pairwise(firsts)]
    return next((pair for pair in reversed(found) if pair[0] in _VICON_SECTIONS), ("", ""))


def _read_preamble(header: Header, lines: Sequence[Line]) -> None:
    """Vicon's title and rate, and the pairs of a name and a value that others write."""
    pairs = {simple_name(key): value for line in lines for key, value in pairwise(line.cells)}
    found = (named(pairs, f"header_{kind}") for kind in ("rate", "count", "units"))
    rate, count, units = (pairs[names[0]] if names else "" for names in found)
    title, own_rate = _vicon_section(lines)
    with suppress(ValueError):
        rate = (own_rate or rate).lower().removesuffix("hz").replace(",", ".")
        header.stated["fps"] = parse_rate(rate)
    header.stated["units"] = length_unit(units)
    header.stated["stated_frames"] = int(count) if count.isdecimal() and len(count) < 10 else None
    header.short_rows, header.counts_from_one = bool(title), bool(title) or "noofmarkers" in pairs


def _numbered_header(lines: Sequence[Line], fewest: int = 3 * FEWEST_POINTS) -> Header | None:
    """One that numbers the columns, if a line is a long row of numbers."""
    words = [sum(map(is_text, line.cells)) for line in lines]
    long = (n for n, line in enumerate(lines) if len(line.filled) >= fewest > 4 * words[n])
    if (at := next(long, None)) is None:
        return None
    while at and len(lines[at - 1].cells) == len(lines[at].cells) and not words[at - 1]:
        at -= 1  # frames without a pose may come before it
    number, delimiter, cells = lines[at]
    own = cells if cells[0] else cells[1:]
    is_counted = own == tuple(map(str, range(len(own))))  # pandas heads its columns with 0, 1, 2
    names = [f"joint_{n}" if cell or not is_counted else INDEX for n, cell in enumerate(cells)]
    # A trailing delimiter or a spreadsheet adds empty cells to every row.
    filled = max(index for row in lines[at:] for index, cell in enumerate(row.cells) if cell) + 1
    names = names[:filled] if len(names) - filled < 3 else names
    return Header(number - 1 + is_counted, delimiter, names)


def _fitting_skeletons(width: int) -> list[Skeleton]:
    return [name for name, points in SKELETONS.items() if _parts(width, len(points))]


def _parts(width: int, points: int) -> tuple[str, ...]:
    layouts = (("x", "y", "z"), ("x", "y", "z", "confidence"))
    return next((p for p in layouts if 0 <= width - len(p) * points <= _MOST_LEADING), ())


def _bare_header(lines: Sequence[Line], skeleton: Skeleton | None) -> Header | None:
    """For a table of numbers alone, whose columns follow from the skeleton."""
    if not (header := _numbered_header(lines)):
        return None
    width, rows = len(header.names), lines[header.line :]
    above = [line for line in lines[: header.line] if line.filled[:3] not in ([], ["0", "1", "2"])]
    # Qualisys lists its markers among the lines above.
    markers = next((n.filled[1:] for n in above if simple_name(n.filled[0]) == "markernames"), None)
    if markers:
        _read_preamble(header, above)
    elif any(len(line.filled) >= width / 2 for line in above):
        return None  # it has a header, and that names no joints
    points = markers or [f"joint_{n}" for n in range(len(SKELETONS[skeleton]) if skeleton else 0)]
    if not (points and (parts := _parts(width, len(points)))):
        fits = " or ".join(f"--skeleton {name}" for name in _fitting_skeletons(width))
        raise DataError(
            "expected a header that names the joints, or else "
            + (f"3 columns for each of {len(points)} joints" if points else "a skeleton")
            + f", but it has {width} columns of numbers. "
            + (f"Give {fits}" if fits else "Add a header such as frame,x0,y0,z0,x1,…")
            + ". For a robot's joint angles, give --source qpos"
        )
    leading = header.names[: width - len(parts) * len(points)]
    leading = [name if name == INDEX else _leading(rows, n) for n, name in enumerate(leading)]
    if len(set(leading)) < len(leading):
        raise DataError(f"its first two columns could both be the {leading[0]}. Add a header")
    header.names = [*leading, *(f"{point}_{part}" for point in points for part in parts)]
    return header


def _leading(rows: Sequence[Line], index: int) -> str:
    rows = [row for row in rows if row.filled and len(row.cells) > index]
    values = parse_numbers([row.cells[index] for row in rows], lambda n: f"line {rows[n].number}")
    steps = np.diff(values)
    if not (np.isfinite(values).all() and (steps > 0).all()):
        raise DataError(
            f"it has no header and more columns than the joints need, but column {index + 1} does "
            "not rise as frames or times do. Check --skeleton, or add a header"
        )
    counts = not (values % 1).any() and (not len(steps) or steps.min() <= _LONGEST_FRAME_STEP)
    return "frame" if counts else "time"


def first_lines(lines: Lines) -> list[Line]:
    """Those in which a header is looked for, each parted by the delimiter that it has most of."""
    parted = []
    for number, text in islice(lines, HEADER_WITHIN_LINES):
        delimiter = max(",;\t|", key=text.count)
        # Decimal commas are as many as the cells, or one more than what parts them.
        for other in ";\t" if delimiter == "," else "":
            delimiter = other if text.count(other) >= max(2, text.count(",") - 1) else delimiter
        if delimiter not in text and text.count(" ") > 10:  # as numpy.savetxt writes
            delimiter, text = " ", text.strip()
        parted.append(Line(number, delimiter, _cells(number, [text], delimiter, strict=False)))
    return parted


def no_header(lines: Iterable[Line], expected: str) -> str:
    first = next((line.delimiter.join(line.cells) for line in lines if line.filled), "")
    return f"expected a header with {expected}; the file begins {first[:120]!r}"


def _is_label(cells: Sequence[str]) -> bool:
    """Whether a row under the header holds units, dashes or the like, and no values."""
    words = [cell for cell in cells if cell == "-" or not is_missing(cell)]
    return bool(words) and all(cell == "-" or is_text(cell) for cell in words)


def csv_tables(
    lines: Lines,
    header: Header,
    numeric: Collection[str] = (),
    is_used: Callable[[str], bool] = lambda name: True,
) -> Iterator[Table]:
    """The rows up to the file's end, or to another table, which has words in `numeric` columns.

    A column that `is_used` may come twice only if both hold the same.
    """
    rows = _rows(dropwhile(lambda line: line[0] <= header.line, lines), header, set(numeric))
    types = {str(index): pa.string() for index in range(len(header.names))}
    while batch := dict(islice(rows, limits.BLOCK_VALUES // len(types) + 2)):
        text = "".join(batch.values()).encode()
        cells = read_csv(
            pa.BufferReader(text),
            ReadOptions(column_names=list(types), use_threads=False, block_size=len(text) + 1),
            ParseOptions(
                delimiter=header.delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
        )
        columns: dict[str, pa.Array] = {}
        for name, column in zip(header.names, cells.columns, strict=True):
            array = column.combine_chunks()
            if name and not columns.setdefault(name, array).equals(array) and is_used(name):
                raise DataError(
                    f"its header names the column {name!r} twice, and the two differ. Remove one, "
                    "or give each person rows of their own, with a person_id"
                )
        table = Table(columns, list(batch))
        if not text.endswith(b"\n"):
            _check_last_number(table, header.names, numeric)
        yield table


def _rows(lines: Lines, header: Header, numeric: set[str]) -> Lines:
    """The lines that are rows, each with as many cells as the header, which Arrow demands.

    One that may be cut within its last cell has no line break.
    """
    delimiter, width = header.delimiter, len(header.names)
    places = [index for index, name in enumerate(header.names) if name in numeric]
    skipped = f"(?:[^{delimiter}]*+[{delimiter}]){{{places[0]}}}" if places else "(?!)"
    has_number = re.compile(rf"(?!#){skipped}-?[0-9]").match
    is_numbered, has_begun, ending = any(map(marks_frames, header.names)), False, ""
    for number, text in lines:
        line = text.removesuffix("\n")
        extra = line.count(delimiter) + 1 - width
        is_plain = extra >= 0 and '"' not in line and line.endswith(delimiter * extra)
        if is_plain and has_number(line) and not ending:  # as nearly all are
            has_begun = True
            yield number, line[:-extra] + "\n" if extra else text
            continue
        # A quoted cell may go on in the next lines.
        cells = _cells(number, chain([text], (later for _, later in lines)), delimiter)
        values = [cells[index] for index in places if index < len(cells) and cells[index]]
        if ending:  # what follows the frames is left out, unless it could be more of them
            if len(values) > len(places) / 2 and not any(map(is_text, values)):
                raise DataError(
                    f"{ending} is not a frame, but line {number} after it could be. "
                    "Remove that line, or save each table in a file of its own"
                )
            continue
        is_cut = line == text and len(cells) < width
        if (
            # Empty cells alone are a frame without a pose, but only padding if rows are numbered.
            (not any(cells) and (is_numbered or len(cells) < width))
            or (line.startswith(("#", '"#')) and (len(cells) != width or not any(cells[1:])))
            or (not has_begun and _is_label(values) and _is_label(cells))
            or cells in header.repeats
            or _RULE.fullmatch(line)
        ):
            continue
        if places and not is_cut and _is_heading(cells, values, places[-1], header.names[0]):
            title = next(filter(None, cells))[:40]
            ending = f"line {number} ({title!r})"
            header.stated["notes"] = (f"the table from {ending} on is not read",)
            if simple_name(title) in _VICON_SECTIONS[1:]:
                return
            continue
        problem = f"line {number} has {len(cells)} cells and the header {width}"
        if is_cut:
            raise damaged(problem)
        is_long = any(cells[header.most_cells or width :])
        if is_long or (len(cells) < width and not header.short_rows):
            raise DataError(
                f"{problem}. Leave missing values empty, put double quotes around a text that "
                f"holds {delimiter!r}, and write decimal commas only between semicolons or tabs"
            )
        has_begun, is_whole = True, line != text or len(cells) > width
        quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells] + [""] * width
        yield number, delimiter.join(quoted[:width]) + "\n" * is_whole


def _is_heading(cells: tuple[str, ...], values: list[str], last_place: int, first: str) -> bool:
    """A frame without a pose is none: it has its number, or else fills the header's width."""
    is_title = is_text(cells[0]) and len(cells) <= last_place
    if values and not (is_title and simple_name(first) in NAMES["frame"]):
        return all(map(is_text, values))
    return is_title or simple_name(cells[0]) in _VICON_SECTIONS


def _cells(
    number: int, lines: Iterable[str], delimiter: str, strict: bool = True
) -> tuple[str, ...]:
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict)
    try:
        return tuple(map(str.strip, next(rows, [])))
    except csv.Error as error:
        raise DataError(
            f"line {number} is not valid CSV ({error}). Put double quotes around a text that "
            "holds any, and write each of its own twice"
        ) from error


def _check_last_number(table: Table, names: Sequence[str], numeric: Collection[str]) -> None:
    """Many a whole file ends without a line break, so only the number can show that it is cut."""
    *above, last = table.labels(name := names[-1])
    row = table.part(len(table) - 1, len(table))
    beside = [row.labels(other)[0] for other in names[:-1] if other in numeric and name in numeric]
    others = [text for text in (*above, *beside) if text and text.strip("-0.,")]
    if not (last and others and (name in numeric or marks_frames(name))):
        return
    if last in (*beside[-1:], *above[-1:]) or is_text(others[0]) or last.isalpha():
        return
    # Only the first digits matter, and those of an exponent.
    parts = (re.sub(r"[^\de]", "", text.lower()).partition("e") for text in (*others, last))
    *lengths, own = (min(7, len(digits)) + len(exponent) for digits, _, exponent in parts)
    steps = np.abs(np.diff(table.numbers(name)))
    leaps = len(steps) > 1 and steps[-1] > 2 * np.fmax.reduce(steps[:-1])
    is_rare = np.mean(np.array(lengths) <= own) < _RARE_SHARE
    if last[-1] in "-." or is_rare or (leaps and len(last) < np.median([*map(len, others)])):
        raise damaged(
            f"it ends in {last!r} without a line break, where it has numbers such as "
            f"{others[-1]!r}; if that is whole, add the line break"
        )
