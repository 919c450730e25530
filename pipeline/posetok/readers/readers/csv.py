"""CSV and TSV, with a row for each frame or for each frame and point."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, dropwhile
from pathlib import Path

from posetok.errors import DataError
from posetok.readers.assemble import joint_map_for
from posetok.readers.clip import Clip
from posetok.readers.delimited.bare import bare_header, fitting_skeletons, number_rows
from posetok.readers.delimited.body import csv_tables
from posetok.readers.delimited.header import (
    Header,
    Line,
    first_lines,
    no_header,
    numbered_lines,
    plain_header,
)
from posetok.readers.delimited.preamble import MARKER_SECTION, vicon_section
from posetok.readers.delimited.stacked import labels_below, stacked_header
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.columns import COLUMNS, CONFIDENCE_NAMES, has_role
from posetok.readers.tables.long import Long
from posetok.readers.tables.rows import describe_table, find_columns, table_clips
from posetok.readers.tables.table import Stated, Table
from posetok.readers.tables.wide import Wide, point_and_part
from posetok.readers.text import length_unit, simple_name

_EXPECTED = (
    "a column for each joint and axis, such as left_hip_x, left_hip_y, left_hip_z or x0, "
    "or with the columns frame, joint, x, y and z"
)


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    settings = settings.model_copy(update={"key": None})
    return table_clips(_tables(path, _header(path, settings), settings), settings)


def contents(path: Path) -> list[str]:
    rows = number_rows(first_lines(numbered_lines(path)))
    fits = fitting_skeletons(rows) if rows else []
    settings = SourceSettings(skeleton=fits[0] if fits else None)
    header = _header(path, settings)
    lines = describe_table(_tables(path, header, settings))
    if header.names[-1].startswith("joint_") and header.kind:
        return [f"CSV with no header, which fits --skeleton {' or '.join(fits)}", *lines]
    return [f"CSV with {header.kind}", *lines] if header.kind else lines


def _header(path: Path, settings: SourceSettings) -> Header:
    lines = first_lines(numbered_lines(path))
    header = _named(lines, settings)
    above = lines[: header.line] if header else lines
    if vicon_section(above) not in (None, MARKER_SECTION):
        # Vicon writes its force plates and model outputs, of any length, before the markers.
        rest = dropwhile(lambda n: simple_name(n[1][:20]) != MARKER_SECTION, numbered_lines(path))
        header = _named(first_lines(rest), settings) or header
    if header := header or bare_header(lines, settings.skeleton):
        return header
    raise no_header(path, _EXPECTED)


def _named(lines: list[Line], settings: SourceSettings) -> Header | None:
    lines = [line for line in lines if line.filled]
    for at, line in enumerate(lines):
        if not (layout := find_columns(line.cells, settings)):
            if header := stacked_header(lines, at):
                return header
            continue
        header = plain_header(line)
        coordinates = set(_coordinates(layout))
        columns = [index for index, name in enumerate(header.names) if name in coordinates]
        below = labels_below(lines[at + 1 : at + 2], columns)
        units = {length_unit(cell) for row in below for cell in row.cells} - {None}
        if len(units) == 1:
            header = replace(header, line=below[-1].number, stated=Stated(units.pop()))
        return replace(header, names=_with_own_confidence(header.names))
    return None


def _with_own_confidence(names: tuple[str, ...]) -> tuple[str, ...]:
    """A `visibility` that follows each point's z is that point's."""
    repeated = {n for n in set(names) if simple_name(n) in CONFIDENCE_NAMES and names.count(n) > 1}
    renamed = list(names)
    for index, name in enumerate(names[1:], 1):
        if name in repeated and (before := point_and_part(names[index - 1])) and before[1] == "z":
            renamed[index] = f"{before[0]}_{simple_name(name)}"
    return tuple(renamed)


def _coordinates(layout: Wide | Long) -> list[str]:
    points = [layout.values] if isinstance(layout, Long) else layout.columns
    return [name for point in points for name in point[:3]]


def _tables(path: Path, header: Header, settings: SourceSettings) -> Iterator[Table]:
    if not (layout := find_columns(header.names, settings)):
        points = (spelled[0] for spelled in map(point_and_part, header.names) if spelled)
        raise DataError(f"its points are too few for a body: {', '.join(dict.fromkeys(points))}")

    is_used = cache(partial(_is_used, layout, settings))
    return csv_tables(path, header, _coordinates(layout), is_used)


def _is_used(layout: Wide | Long, settings: SourceSettings, name: str) -> bool:
    if has_role(name, settings) and simple_name(name) not in (*CONFIDENCE_NAMES, *COLUMNS["row"]):
        return True
    if isinstance(layout, Long):
        return name in (layout.point, *layout.values)
    points = {index for index, columns in enumerate(layout.columns) if name in columns}
    with suppress(DataError):  # the joints that it lacks are then the better reason to give
        clip = Clip((0, len(layout.columns), 3), [], names=layout.names)
        return bool(points and points.intersection(chain(*joint_map_for(clip, settings).weights)))
    return False
