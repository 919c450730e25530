"""CSV and TSV: finds the header, which may have one row, several or none."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.mapping import map_joints
from posetok.body.names import SKELETONS, Skeleton
from posetok.errors import DataError
from posetok.pose.track import Units
from posetok.readers import limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.keys import FEWEST_POINTS
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.tables.columns import COLUMNS, CONFIDENCE_NAMES, column_choices
from posetok.readers.tables.delimited import (
    INDEX,
    VICON_SECTIONS,
    Header,
    Line,
    csv_tables,
    first_lines,
    is_label,
    no_header,
)
from posetok.readers.tables.points import FEWEST_NAMED, find_layout, point_and_part
from posetok.readers.tables.rows import describe_table, table_clips
from posetok.readers.tables.table import Table
from posetok.readers.text import is_text, length_unit, numbered_lines, parse_numbers, simple_name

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
    r"|(?:^|:)\*\d+$|^unlabell?ed|^$",
    re.IGNORECASE,
)
_FRAME_COLUMNS = {"field", "coords"}  # Vicon Workstation's and DeepLabCut's
_RATES = ("exportframerate", "frequency", "framerate", "fps", "samplerate")
_COUNTS = ("totalexportedframes", "noofframes", "frames")
_MOST_LEADING = 2  # a frame number and a time
_LONGEST_FRAME_STEP = 8  # whole numbers further apart are more likely milliseconds


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    header = _header(path, settings)
    first_frame = settings.first_frame or int(header.counts_from_one)
    settings = settings.model_copy(update={"key": None, "first_frame": first_frame})
    for clip in table_clips(
        _tables(path, header, settings), settings, Clip((), [], **header.stated)
    ):
        blocks = map(_without_zeros, clip.read()) if header.counts_from_one else clip.blocks
        yield replace(clip, blocks=blocks, notes=(*header.stated.get("notes", ()), *clip.notes))


def contents(path: Path) -> list[str]:
    fits = _fitting_skeletons(_number_rows(first_lines(numbered_lines(path))))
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
    if not (rows := _number_rows(lines, fewest)):
        raise DataError(no_header(lines, f"at least {fewest} columns, or as many numbers"))
    return _numbered_header(rows)


def csv_numbers(
    path: Path, header: Header, names: Sequence[str], numeric: Sequence[str] = ()
) -> NDArray[np.float64]:
    """(rows, names), of a table with a row for each frame. `numeric` is as in `csv_tables`."""
    blocks = [np.empty((0, len(names)))]
    for table in csv_tables(numbered_lines(path), header, numeric):
        blocks.append(np.stack([table.numbers(name) for name in names], axis=1))
        limits.check_frames(table.places[-1])
    return np.concatenate(blocks)


def _without_zeros(block: NDArray) -> NDArray:
    return np.where(block[..., :3].any(axis=2, keepdims=True), block, np.nan)


def _tables(path: Path, header: Header, settings: SourceSettings) -> Iterator[Table]:
    if not (layout := find_layout(tuple(header.names), settings)):
        points = (spelled[0] for spelled in map(point_and_part, header.names) if spelled)
        raise DataError(f"its points are too few for a body: {', '.join(dict.fromkeys(points))}")

    @cache
    def is_used(name: str) -> bool:
        roles = COLUMNS.keys() - {"confidence", "row"}
        if any(name in column_choices(header.names, role, settings) for role in roles):
            return True
        points = {index for index, columns in enumerate(layout.columns) if name in columns}
        if points and layout.names:
            with suppress(DataError):  # the joints that it lacks are then the better reason to give
                return not points.isdisjoint(map_joints(layout.names, settings.joints).used())
        return name == layout.point or bool(points and not layout.names)

    return csv_tables(numbered_lines(path), header, layout.coordinates(), is_used)


def _header(path: Path, settings: SourceSettings) -> Header:
    lines = first_lines(numbered_lines(path))
    header, markers = _named_header(lines, settings), VICON_SECTIONS[0]
    if _vicon_section(lines[: header.line] if header else lines)[0] not in ("", markers):
        # Vicon writes its force plates and model outputs, of any length, before the markers.
        rest = dropwhile(lambda line: simple_name(line[1][:20]) != markers, numbered_lines(path))
        header = _named_header(first_lines(rest), settings) or header
    if header := header or _bare_header(lines, settings.skeleton):
        return header
    # Rows of many numbers may well be motion under a header that is not understood.
    is_motion = _number_rows(lines, 3 * FEWEST_NAMED) or not any(line.filled for line in lines)
    has_axes = any({"x", "y"} <= set(map(simple_name, line.cells)) for line in lines)
    raise (DataError if is_motion or has_axes else NoMotionError)(no_header(lines, _EXPECTED))


def _named_header(lines: list[Line], settings: SourceSettings) -> Header | None:
    lines = [line for line in lines if line.filled]
    for at, line in enumerate(lines):
        below = list(takewhile(lambda line: is_label(line.cells), lines[at + 1 : at + 3]))
        if layout := find_layout(line.cells, settings):
            header, lengths = line.as_header(), layout.coordinates()
            under = [pair for row in below for pair in zip(header.names, row.cells, strict=False)]
            header.stated["units"] = _one_unit([unit for name, unit in under if name in lengths])
            for name, unit in under:
                is_tick = (tick := simple_name(unit)) in ("ms", "us", "ns") and tick not in name
                if is_tick and not settings.time_key and simple_name(name) in COLUMNS["time"]:
                    header.names[header.names.index(name)] = f"{name}_{tick}"
            # A `visibility` that follows each point's z is that point's.
            for index, (before, name) in enumerate(pairwise(line.cells), 1):
                is_score = simple_name(name) in CONFIDENCE_NAMES and line.cells.count(name) > 1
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
        return different > 1 and any(
            simple_name(c) in _NAME_ROWS for c in line.cells[:2]
        ), different

    points = max(above, key=rank_as_names)
    owners = [line for line in above if "individuals" in map(simple_name, line.cells[:2])]
    names, units = [], []
    for index, letter in enumerate(letters):
        cells = (cell for line in (axes, points, *below) for cell in line.cells[index : index + 1])
        name = next((cell for cell in cells if cell and simple_name(cell) not in _NAME_ROWS), "")
        names.append(("frame" if simple_name(name) in _FRAME_COLUMNS else name) * (letter == " "))
    for start in starts:
        point = re.sub(r"(?<=\w)[ _]?positions?$", "", _over(points, start), flags=re.IGNORECASE)
        unit = next(filter(None, (_over(line, start) for line in below)), "")
        unit = unit or re.sub(r"^[^(\[]*", "", axes.cells[start][1:])
        is_other = any(simple_name(_over(line, start)) in _OTHER_KINDS for line in above)
        if is_other or _NOT_A_POINT.search(point) or (simple_name(unit) and not length_unit(unit)):
            continue
        units.append(unit)
        point = f"{_over(owners[0], start)}:{point}" if owners else point
        names[start : start + 3] = (f"{point}_{axis}" for axis in "xyz")
        if start + 3 < len(names) and simple_name(names[start + 3]) in CONFIDENCE_NAMES:
            names[start + 3] = f"{point}_confidence"
    if not units:
        return None
    header = Line((axes, *below)[-1].number, axes.delimiter, tuple(names)).as_header()
    header.repeats = {line.cells for line in (*above, axes, *below)}
    named = max(map(len, header.repeats))
    found = next((len(row.cells) for row in rows if len(row.cells) != len(header.names)), 0)
    # Decimal commas between commas nearly double the cells, and shift them all.
    is_shifted = axes.delimiter == "," and found > 1.5 * named
    header.most_cells = named if is_shifted else max(named, found)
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
    return next((pair for pair in reversed(found) if pair[0] in VICON_SECTIONS), ("", ""))


def _read_preamble(header: Header, lines: Sequence[Line]) -> None:
    """Vicon's title and rate, and the pairs of a name and a value that others write."""
    pairs = {simple_name(key): value for line in lines for key, value in pairwise(line.cells)}
    rate, count = (next((pairs[k] for k in keys if k in pairs), "") for keys in (_RATES, _COUNTS))
    title, own_rate = _vicon_section(lines)
    with suppress(ValueError):
        rate = (own_rate or rate).lower().removesuffix("hz").replace(",", ".")
        header.stated["fps"] = parse_rate(rate)
    header.stated["units"] = length_unit(pairs.get("lengthunits") or pairs.get("units", ""))
    header.stated["stated_frames"] = int(count) if count.isdecimal() and len(count) < 10 else None
    header.short_rows, header.counts_from_one = bool(title), bool(title) or "noofmarkers" in pairs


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


def _width(rows: Sequence[Line]) -> int:
    """Without the empty cells that a trailing delimiter or a spreadsheet adds to every row."""
    width = len(rows[0].cells)
    filled = max(index for row in rows for index, cell in enumerate(row.cells) if cell) + 1
    return filled if width - filled < 3 else width


def _numbered_header(rows: list[Line]) -> Header:
    """It numbers the columns. A first row of 0, 1, 2, which pandas writes, is no frame."""
    number, delimiter, cells = rows[0]
    own = cells if cells[0] else cells[1:]
    is_counted = own == tuple(map(str, range(len(own))))
    names = [f"joint_{n}" if cell or not is_counted else INDEX for n, cell in enumerate(cells)]
    return Header(number - 1 + is_counted, delimiter, names[: _width(rows)])


def _fitting_skeletons(rows: Sequence[Line]) -> list[Skeleton]:
    return [name for name, own in SKELETONS.items() if rows and _parts(_width(rows), len(own))]


def _parts(width: int, points: int) -> tuple[str, ...]:
    layouts = (("x", "y", "z"), ("x", "y", "z", "confidence"))
    return next((p for p in layouts if 0 <= width - len(p) * points <= _MOST_LEADING), ())


def _bare_header(lines: Sequence[Line], skeleton: Skeleton | None) -> Header | None:
    """For a table of numbers alone, whose columns follow from the skeleton."""
    if not (rows := _number_rows(lines)):
        return None
    header, width = _numbered_header(rows), _width(rows)
    above = [line for line in lines if line.filled and line.number < rows[0].number]
    # Qualisys lists its markers among the lines above.
    markers = next((n.filled[1:] for n in above if simple_name(n.filled[0]) == "markernames"), None)
    if markers:
        _read_preamble(header, above)
    elif any(len(line.filled) >= width / 2 for line in above):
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
    leading = header.names[: width - len(parts) * len(points)]
    rows = [row for row in rows if row.number > header.line]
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
