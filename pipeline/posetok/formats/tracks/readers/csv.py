"""CSV with a row for each frame and a column for each joint and axis."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from posetok.errors import DataError
from posetok.formats.tracks import limits
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.tables.columns import FRAME_MARKS
from posetok.formats.tracks.tables.rows import describe_table, table_clips
from posetok.formats.tracks.tables.table import Table
from posetok.formats.tracks.tables.wide import find_wide
from posetok.formats.tracks.text import simple_name, text_lines

_HEADER_WITHIN_LINES = 50
_INDEX = "Unnamed: 0"


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    return table_clips(_pose_tables(path), settings.model_copy(update={"key": None}))


def contents(path: Path) -> list[str]:
    return describe_table(_pose_tables(path))


def _pose_tables(path: Path) -> Iterator[Table]:
    expected = "a column for each joint and axis, such as left_hip_x, left_hip_y, left_hip_z or x0"
    return csv_tables(path, find_wide, expected)


def csv_tables(
    path: Path, is_header: Callable[[tuple[str, ...]], object], expected: str
) -> Iterator[Table]:
    """The rows under the first line that is a header with commas, semicolons or tabs."""
    lines = text_lines(path)
    try:
        header_line, delimiter, header = _header(lines, is_header, expected)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
        width = max(index for index, name in enumerate(header) if name) + 1
        # pandas saves its index first, without a name, and calls it this on reading it back.
        names = header if header[0] or _INDEX in header else (_INDEX, *header[1:])
        rows: dict[int, list[str]] = {}
        for cells in reader:
            line = header_line + reader.line_num
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                if not "".join(cells).strip() or cells[0].startswith("#"):
                    continue
                raise DataError(
                    f"line {line} has {len(cells)} cells and the header {width}. Leave missing "
                    "values empty, and write decimal commas only between semicolons or tabs"
                )
            if cells[0].strip() != header[0] or tuple(map(str.strip, cells)) != header:
                rows[line] = cells[:width]
            if len(rows) * width >= limits.BLOCK_VALUES:
                yield from _table(names, rows)
                rows = {}
        yield from _table(names, rows)
    except csv.Error as error:
        raise DataError(f"it is not valid CSV: {error}. Look for an unclosed quote") from error


def _header(
    lines: Iterator[str], is_header: Callable[[tuple[str, ...]], object], expected: str
) -> tuple[int, str, tuple[str, ...]]:
    first = ""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        first = first or line.strip()
        delimiter = max(",;\t|", key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        header = tuple(cell.strip() for cell in cells)
        if is_header(header):
            if twice := [name for name in set(header) if name and header.count(name) > 1]:
                raise DataError(f"line {number} names the column {min(twice)!r} twice")
            return number, delimiter, header
    raise DataError(f"expected a header with {expected}; the file begins {first[:120]!r}")


def _table(header: tuple[str, ...], rows: dict[int, list[str]]) -> Iterator[Table]:
    # Empty cells alone are a frame without a pose, but only padding if the rows are numbered.
    if any(simple_name(name) in FRAME_MARKS for name in header):
        rows = {line: cells for line, cells in rows.items() if any(map(str.strip, cells))}
    if rows:
        columns = zip(header, zip(*rows.values(), strict=True), strict=False)
        yield Table({name: cells for name, cells in columns if name}, list(rows))
