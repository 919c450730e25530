"""CSV and TSV: finds the header, which may have one row, several or none."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path

import numpy as np

from posetok.body.mapping import map_joints
from posetok.body.names import SKELETONS, Skeleton
from posetok.errors import DataError
from posetok.pose.track import Units
from posetok.readers import limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.keys import FEWEST_POINTS
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.tables.columns import (
    COLUMNS,
    CONFIDENCE_NAMES,
    column_choices,
    has_role,
    is_hint,
)
from posetok.readers.tables.delimited import (
    INDEX,
    VICON_SECTIONS,
    Header,
    Line,
    csv_tables,
    first_lines,
    is_label,
    no_header,
    numbered_lines,
)
from posetok.readers.tables.points import FEWEST_NAMED, Long, Wide, find_layout, point_and_part
from posetok.readers.tables.rows import describe_table, table_clips
from posetok.readers.tables.table import Stated, Table
from posetok.readers.text import is_text, length_unit, parse_numbers, simple_name

_EXPECTED = (
    "a column for each joint and axis, such as left_hip_x, left_hip_y, left_hip_z or x0, "
    "or with the columns frame, joint, x, y and z"
)
_AXIS = re.compile(r"[<(\[]?([xyz])[>)\]]?(?:\s*[(\[](\w+)[)\]])?", re.IGNORECASE)
_NAME_ROWS = {"name", "bodyparts", "bodypart", "keypoints", "joint", "marker"}
# Motive's markers of a bone or rigid body are where its model puts them, not where they were seen.
_OTHER_KINDS = {"rotation", "velocity", "acceleration", "bonemarker", "rigidbodymarker"}
_NOT_A_POINT = re.compile(
    r"(?:angles?|forces?|moments?|powers?|velocity|acceleration|rotations?)$"
    r"|(?:^|:)\*\d+$|^unlabell?ed",
    re.IGNORECASE,
)
_FRAME_COLUMNS = {"field", "coords"}  # Vicon Workstation's and DeepLabCut's
_RATES = ("exportframerate", "frequency", "framerate", "fps", "samplerate")
_COUNTS = ("totalexportedframes", "noofframes", "frames")
_MOST_LEADING = 2  # a frame number and a time
_LONGEST_FRAME_STEP = 8  # whole numbers further apart are more likely milliseconds


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    settings = settings.model_copy(update={"key": None})
    return table_clips(_tables(path, _header(path, settings), settings), settings)


def contents(path: Path) -> list[str]:
    rows = _number_rows(first_lines(numbered_lines(path)))
    fits = _fitting_skeletons(rows) if rows else []
    settings = SourceSettings(skeleton=fits[0] if fits else None)
    header = _header(path, settings)
    lines = describe_table(_tables(path, header, settings))
    if header.names[-1].startswith("joint_") and header.kind:
        return [f"CSV with no header, which fits --skeleton {' or '.join(fits)}", *lines]
    return [f"CSV with {header.kind}", *lines] if header.kind else lines


def _tables(path: Path, header: Header, settings: SourceSettings) -> Iterator[Table]:
    if not (layout := find_layout(header.names, settings)):
        points = (spelled[0] for spelled in map(point_and_part, header.names) if spelled)
        raise DataError(f"its points are too few for a body: {', '.join(dict.fromkeys(points))}")
    is_used = cache(partial(_is_used, layout, settings))
    return csv_tables(numbered_lines(path), header, _coordinates(layout), is_used)


def _coordinates(layout: Wide | Long) -> set[str]:
    points = [layout.values] if isinstance(layout, Long) else layout.columns
    return {name for point in points for name in point[:3] if name}


def _is_used(layout: Wide | Long, settings: SourceSettings, name: str) -> bool:
    is_optional = simple_name(name) in (*CONFIDENCE_NAMES, *COLUMNS["row"])
    if has_role(name, settings) and not (is_optional or is_hint(name, settings)):
        return True
    if isinstance(layout, Long):
        return name in (layout.point, *layout.values)
    points = {index for index, columns in enumerate(layout.columns) if name in columns}
    if not (points and layout.names):
        return bool(points)
    with suppress(DataError):  # the joints that it lacks are then the better reason to give
        return not points.isdisjoint(map_joints(layout.names, settings.joints).used())
    return False


def _header(path: Path, settings: SourceSettings) -> Header:
    lines = first_lines(numbered_lines(path))
    header, markers = _named_header(lines, settings), VICON_SECTIONS[0]
    if _vicon_section(lines[: header.line] if header else lines) not in (None, markers):
        # Vicon writes its force plates and model outputs, of any length, before the markers.
        rest = dropwhile(lambda line: simple_name(line[1][:20]) != markers, numbered_lines(path))
        header = _named_header(first_lines(rest), settings) or header
    if header := header or _bare_header(lines, settings.skeleton):
        return header
    # Rows of many numbers may well be motion under a header that is not understood.
    is_motion = _number_rows(lines, 3 * FEWEST_NAMED) or not any(line.filled for line in lines)
    has_axes = any({"x", "y"} <= set(map(simple_name, line.cells)) for line in lines)
    raise (DataError if is_motion or has_axes else NoMotionError)(no_header(path, _EXPECTED))


def _named_header(lines: list[Line], settings: SourceSettings) -> Header | None:
    lines = [line for line in lines if line.filled]
    for at, line in enumerate(lines):
        if layout := find_layout(line.cells, settings):
            header = Header.of(line)
            for below in takewhile(lambda line: is_label(line.cells), lines[at + 1 : at + 3]):
                header = _with_units(header, below, _coordinates(layout), settings)
            return replace(header, names=_with_own_confidence(header.names))
        if stacked := _stacked_header(lines, at):
            return stacked
    return None


def _with_units(header: Header, row: Line, lengths: set[str], settings: SourceSettings) -> Header:
    """With what a row under it says of the coordinates' unit and the time's."""
    units = dict(zip(header.names, row.cells, strict=False))
    unit = _one_unit({length_unit(units.get(name, "")) for name in lengths})
    times = [] if settings.time_key else column_choices(header.names, "time", settings)[:1]
    renamed = {
        name: f"{name}_{tick}"
        for name in times
        if (tick := simple_name(units.get(name, ""))) in ("ms", "us", "ns") and tick not in name
    }
    names = tuple(renamed.get(name, name) for name in header.names)
    return replace(header, names=names, stated=Stated(unit or header.stated.units))


def _one_unit(units: set[Units | None]) -> Units | None:
    if len(known := sorted(filter(None, units))) > 1:
        raise DataError(f"its points are in several units: {', '.join(known)}")
    return known[0] if known else None


def _with_own_confidence(names: tuple[str, ...]) -> tuple[str, ...]:
    """A `visibility` that follows each point's z is that point's."""
    repeated = {n for n in set(names) if simple_name(n) in CONFIDENCE_NAMES and names.count(n) > 1}
    renamed = list(names)
    for index, name in enumerate(names[1:], 1):
        if name in repeated and (before := point_and_part(names[index - 1])) and before[1] == "z":
            renamed[index] = f"{before[0]}_{simple_name(name)}"
    return tuple(renamed)


def _stacked_header(lines: Sequence[Line], at: int) -> Header | None:
    """The header whose row of axes is `lines[at]`, if it is such a row.

    The points' names stand above it and perhaps the units below. Vicon, Captury, Motive and
    DeepLabCut write these, as does pandas for columns with two levels.
    """
    axes = lines[at]
    letters = "".join(m[1].lower() if (m := _AXIS.fullmatch(cell)) else " " for cell in axes.cells)
    starts = [match.start() for match in re.finditer("xyz", letters)]
    if len(starts) < FEWEST_NAMED:
        return None
    limits.check_limit(len(axes.cells), 8 * limits.MAX_POINTS, "columns")
    above = list(takewhile(lambda line: len(line.cells) > starts[-1] // 2, reversed(lines[:at])))
    if not (above := [line for line in above if any(line.cells[starts[0] :])]):
        return None
    below = list(takewhile(lambda line: is_label(line.cells), lines[at + 1 : at + 3]))
    points = max(above, key=lambda line: _rank_as_names(line, starts))
    owners = next((line for line in above if _has_label(line, {"individuals"})), None)

    names = [_other_column(index, [axes, points, *below]) for index in range(len(axes.cells))]
    names = ["" if letter != " " else name for name, letter in zip(names, letters, strict=True)]
    units = set()
    for start in starts:
        point = re.sub(r"(?<=\w)[ _]?positions?$", "", _over(points, start), flags=re.IGNORECASE)
        unit = next(filter(None, (_over(line, start) for line in below)), "")
        unit = unit or re.sub(r"^[^(\[]*", "", axes.cells[start][1:])
        kinds = {simple_name(_over(line, start)) for line in above}
        if not point or _NOT_A_POINT.search(point) or kinds & _OTHER_KINDS:
            continue
        if simple_name(unit) and not length_unit(unit):
            continue
        units.add(length_unit(unit))
        point = f"{_over(owners, start)}:{point}" if owners else point
        names[start : start + 3] = (f"{point}_{axis}" for axis in "xyz")
        if start + 3 < len(names) and simple_name(names[start + 3]) in CONFIDENCE_NAMES:
            names[start + 3] = f"{point}_confidence"
    if not units:
        return None
    while not names[-1]:
        names.pop()
    stated = _stated_above(lines[:at])
    return Header(
        (below[-1] if below else axes).number,
        axes.delimiter,
        (names[0] or INDEX, *names[1:]) if starts[0] else tuple(names),
        "a header of several rows",
        replace(stated, units=_one_unit(units) or stated.units),
        frozenset(line.cells for line in (*above, axes, *below)),
        short_rows=_vicon_section(lines[:at]) is not None,
        long_rows=True,
    )


def _over(line: Line, start: int) -> str:
    """What a row says about the three columns from `start`: once, or over each of them."""
    return next(filter(None, line.cells[start : start + 3]), "")


def _has_label(line: Line, labels: set[str]) -> bool:
    return any(simple_name(cell) in labels for cell in line.cells[:2])


def _rank_as_names(line: Line, starts: list[int]) -> tuple[bool, int]:
    different = len({_over(line, start) for start in starts})
    return _has_label(line, _NAME_ROWS) and different > 1, different


def _other_column(index: int, rows: list[Line]) -> str:
    cells = (line.cells[index] for line in rows if index < len(line.cells))
    name = next((cell for cell in cells if cell and simple_name(cell) not in _NAME_ROWS), "")
    return "frame" if simple_name(name) in _FRAME_COLUMNS else name


def _vicon_section(lines: Sequence[Line]) -> str | None:
    """The last title among these lines."""
    titles = (simple_name(line.cells[0]) for line in reversed(lines) if line.cells)
    return next((title for title in titles if title in VICON_SECTIONS), None)


def _stated_above(lines: Sequence[Line]) -> Stated:
    """Reads Vicon's title and rate, and the pairs of a name and a value that others write."""
    pairs = {simple_name(key): value for line in lines for key, value in pairwise(line.cells)}
    rate = next((pairs[key] for key in _RATES if key in pairs), "")
    for title, below in pairwise(line for line in lines if line.filled):
        if simple_name(title.filled[0]) in VICON_SECTIONS:
            rate = below.filled[0]
    fps = None
    with suppress(ValueError):
        fps = parse_rate(rate.lower().removesuffix("hz").replace(",", "."))
    count = next((pairs[key] for key in _COUNTS if key in pairs), "")
    counts_from_one = _vicon_section(lines) is not None or "noofmarkers" in pairs  # or Qualisys
    return Stated(
        units=length_unit(pairs.get("lengthunits") or pairs.get("units", "")),
        fps=fps,
        frames=int(count) if count.isdecimal() and len(count) < 10 else None,
        first_frame=1 if counts_from_one else None,
        zeros_are_lost=counts_from_one,
    )


def _number_rows(lines: Sequence[Line], fewest: int = 3 * FEWEST_POINTS) -> list[Line]:
    """The lines from the first that is a long row of numbers."""
    for at, line in enumerate(lines):
        if len(line.filled) >= fewest and sum(map(is_text, line.cells)) < fewest / 4:
            # Frames without a pose may come before it.
            while at and len(lines[at - 1].cells) == len(line.cells):
                if any(map(is_text, lines[at - 1].cells)):
                    break
                at -= 1
            return [row for row in lines[at:] if row.cells]
    return []


def numeric_header(path: Path, fewest: int) -> Header:
    """For a table that is all numbers, whatever they mean. Without names, columns are numbered."""
    lines = first_lines(numbered_lines(path))
    named = (n for n in lines if len({cell for cell in n.cells if is_text(cell)}) >= fewest)
    if line := next(named, None):
        return Header.of(line._replace(cells=(line.cells[0].lstrip("# "), *line.cells[1:])))
    if not (rows := _number_rows(lines, fewest)):
        raise DataError(no_header(path, f"at least {fewest} columns, or as many numbers"))
    first, counted = rows[0], _counts_columns(rows[0])
    names = [f"joint_{n}" if c or not counted else "" for n, c in enumerate(first.cells)]
    return Header(first.number - 1 + counted, first.delimiter, tuple(names[: _width(rows)]))


def _counts_columns(line: Line) -> bool:
    """Whether this is the 0, 1, 2 that pandas writes for columns without names."""
    cells = line.cells if line.cells[0] else line.cells[1:]
    return cells == tuple(map(str, range(len(cells))))


def _fitting_skeletons(rows: Sequence[Line]) -> list[Skeleton]:
    return [name for name, points in SKELETONS.items() if _parts(_width(rows), len(points))]


def _bare_header(lines: Sequence[Line], skeleton: Skeleton | None) -> Header | None:
    """For a table of numbers alone, whose columns follow from the skeleton."""
    if not (rows := _number_rows(lines)):
        return None
    first, width = rows[0], _width(rows)
    above = [line for line in lines if line.number < first.number]
    # Qualisys lists its markers among the lines above.
    listed = (line.filled for line in above if line.filled)
    markers = next((row[1:] for row in listed if simple_name(row[0]) == "markernames"), None)
    if not markers and any(len(line.filled) >= width / 2 for line in above):
        return None  # it has a header, and that names no joints
    points = markers or [f"joint_{n}" for n in range(len(SKELETONS[skeleton]) if skeleton else 0)]
    if not (points and (parts := _parts(width, len(points)))):
        fits = " or ".join(f"--skeleton {name}" for name in _fitting_skeletons(rows))
        raise DataError(
            "expected a header that names the joints, or else "
            + (f"3 columns for each of {len(points)} joints" if points else "a skeleton")
            + f", but it has {width} columns of numbers. "
            + (f"Give {fits}" if fits else "Add a header such as frame,x0,y0,z0,x1,…")
            + ". For a robot's joint angles, give --source qpos"
        )
    counted = _counts_columns(first)
    leading = [
        INDEX if counted and not first.cells[index] else _leading(rows[counted:], index)
        for index in range(width - len(parts) * len(points))
    ]
    if len(set(leading)) < len(leading):
        raise DataError(f"its first two columns could both be the {leading[0]}. Add a header")
    names = (*leading, *(f"{point}_{part}" for point in points for part in parts))
    header = Header(first.number - 1 + counted, first.delimiter, names, "no header")
    return replace(header, stated=_stated_above(above)) if markers else header


def _width(rows: Sequence[Line]) -> int:
    """Without the empty cells that a trailing delimiter or a spreadsheet adds to every row."""
    width = len(rows[0].cells)
    filled = max(index for row in rows for index, cell in enumerate(row.cells) if cell) + 1
    return filled if width - filled < 3 else width


def _parts(width: int, points: int) -> tuple[str, ...]:
    layouts = (("x", "y", "z"), ("x", "y", "z", "confidence"))
    return next((p for p in layouts if 0 <= width - len(p) * points <= _MOST_LEADING), ())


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
