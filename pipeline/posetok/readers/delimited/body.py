"""The rows under a header, as tables."""

import csv
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.delimited.header import Header, not_csv
from posetok.readers.delimited.preamble import VICON_SECTIONS
from posetok.readers.tables.columns import COLUMNS, marks_frames
from posetok.readers.tables.table import Stated, Table
from posetok.readers.text import is_text, simple_name, text_lines

Row = tuple[int, list[str], bool]  # line number, cells, and whether a line break ends it


def _rows(path: Path, header: Header) -> Iterator[Row]:
    """The rows without blank lines, comments and the header's repeats."""
    last = ""

    def lines() -> Iterator[str]:
        nonlocal last
        for last in islice(text_lines(path), header.line, None):  # noqa: UP028
            yield last

    spaced = header.delimiter != "\t"
    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=spaced)
    starts, width = {cells[0] for cells in header.repeats}, len(header.names)
    try:
        for cells in reader:
            fits = len(cells) >= width and not "".join(cells[width:]).strip()
            if not fits and (not "".join(cells).strip() or cells[0].startswith("#")):
                continue
            if not (cells[0].strip() in starts and tuple(map(str.strip, cells)) in header.repeats):
                yield header.line + reader.line_num, cells, last.endswith("\n")
    except csv.Error as error:
        raise not_csv(error) from error


def csv_tables(
    path: Path,
    header: Header,
    numeric: Collection[str] = (),
    is_used: Callable[[str], bool] = lambda name: True,
) -> Iterator[Table]:
    """The rows up to the file's end, or to another table, which has words in `numeric` columns.

    A column that `is_used` may come twice only if both hold the same.
    """
    width, wanted = len(header.names), set(numeric)
    places = [index for index, name in enumerate(header.names) if name in wanted]
    rows, numbered = _rows(path, header), simple_name(header.names[0]) in COLUMNS["frame"]
    batch: dict[int, list[str]] = {}
    most = 0  # cells that a row may fill
    for line, cells, ended in rows:
        if places and _is_heading(cells, places, numbered) and (ended or len(cells) >= width):
            header = replace(header, stated=_without_rest(rows, line, cells, places, header))
            break
        if len(cells) != width:
            most = most or _most_cells(header, cells)
            cells = _fitted(header, (line, cells, ended), most)
        if len(batch) * width >= limits.BLOCK_VALUES:
            yield from _table(header, batch, is_used)
            batch = {}
        batch[line] = cells
    yield from _table(header, batch, is_used)


def _most_cells(header: Header, first: list[str]) -> int:
    if not header.long_rows:
        return len(header.names)
    named = max(map(len, header.repeats))
    # Decimal commas between commas nearly double the cells, and shift them all.
    return named if header.delimiter == "," and len(first) > 1.5 * named else max(named, len(first))


def _fitted(header: Header, row: Row, most: int) -> list[str]:
    (line, cells, ended), width = row, len(header.names)
    is_short = len(cells) < width and not (header.short_rows and ended)
    if is_short or "".join(cells[most:]).strip():
        advice = (
            "The file was cut short; export or copy it again"
            if is_short and not ended
            else "Leave missing values empty, and write decimal commas only between semicolons "
            "or tabs"
        )
        raise DataError(f"line {line} has {len(cells)} cells and the header {width}. {advice}")
    return cells[:width] + [""] * (width - len(cells))


def _is_heading(cells: list[str], places: list[int], numbered: bool) -> bool:
    """`numbered` says that a frame's row begins with its number."""
    if numbered and len(cells) <= places[-1] and is_text(cells[0]):
        return True
    if places[0] < len(cells) and cells[places[0]] and not is_text(cells[places[0]]):
        return False
    own = [cells[index] for index in places if index < len(cells) and cells[index].strip()]
    if own:
        return all(map(is_text, own))
    # A title. A frame without a pose has its number, or else fills the header's width.
    first = cells[0].strip()
    return is_text(first) and (len(cells) <= places[-1] or simple_name(first) in VICON_SECTIONS)


def _without_rest(
    rows: Iterator[Row], line: int, heading: list[str], places: list[int], header: Header
) -> Stated:
    """What follows the frames is left out, unless it could be more of them."""
    title = next(filter(None, map(str.strip, heading)))[:40]
    left_out = f"the table from line {line} on ({title!r}) is not read"
    noted = replace(header.stated, notes=(left_out,))
    if simple_name(title) in VICON_SECTIONS[1:]:
        return noted
    has_long_rows = False
    for later, cells, _ in rows:
        numbers = [not is_text(c) for i in places if i < len(cells) and (c := cells[i].strip())]
        if len(numbers) > len(places) / 2 and all(numbers):
            if 0 <= len(cells) - len(header.names) <= 1:
                raise DataError(
                    f"line {line} ({title!r}) is not a frame, but line {later} after it could be. "
                    "Remove that line, or save each table in a file of its own"
                )
            has_long_rows = True
    warning = f"{left_out}. If it holds more motion, save it in a file of its own"
    return replace(noted, warnings=(warning,)) if has_long_rows else noted


def _table(
    header: Header, rows: dict[int, list[str]], is_used: Callable[[str], bool]
) -> Iterator[Table]:
    # Empty cells alone are a frame without a pose, but only padding if the rows are numbered.
    if any(map(marks_frames, header.names)):
        rows = {line: cells for line, cells in rows.items() if any(map(str.strip, cells))}
    if not rows:
        return
    columns: dict[str, tuple[str, ...]] = {}
    for name, cells in zip(header.names, zip(*rows.values(), strict=True), strict=True):
        if name and columns.setdefault(name, cells) != cells and is_used(name):
            raise DataError(
                f"its header names the column {name!r} twice, and the two differ. Remove one, "
                "or give each person rows of their own, with a person_id"
            )
    yield Table(columns, list(rows), stated=header.stated)
