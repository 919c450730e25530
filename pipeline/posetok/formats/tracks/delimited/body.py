"""The rows under a header, as tables."""

import csv
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from posetok.errors import DataError
from posetok.formats.tracks import limits
from posetok.formats.tracks.delimited.header import Header, not_csv
from posetok.formats.tracks.delimited.preamble import VICON_SECTIONS
from posetok.formats.tracks.tables.columns import COLUMNS, marks_frames
from posetok.formats.tracks.tables.table import Stated, Table
from posetok.formats.tracks.text import is_text, simple_name, text_lines


class _Rows:
    """Numbered rows of cells, without blank lines, comments and the header's repeats."""

    def __init__(self, path: Path, header: Header) -> None:
        self._header = header
        self.ended = True  # whether the last line read has its line break
        spaced = header.delimiter != "\t"
        lines = self._lines(islice(text_lines(path), header.line, None))
        self._reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced)

    def _lines(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self.ended = line.endswith("\n")
            yield line

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        header = self._header
        starts, width = {cells[0] for cells in header.repeats}, len(header.names)
        try:
            for cells in self._reader:
                fits = len(cells) >= width and not "".join(cells[width:]).strip()
                if not fits and (not "".join(cells).strip() or cells[0].startswith("#")):
                    continue
                repeat = cells[0].strip() in starts and tuple(map(str.strip, cells))
                if repeat not in header.repeats:
                    yield header.line + self._reader.line_num, cells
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
    rows, numbered = _Rows(path, header), simple_name(header.names[0]) in COLUMNS["frame"]
    batch: dict[int, list[str]] = {}
    most = 0  # cells in a row, where the header does not name them all
    for line, cells in rows:
        if places and _is_heading(cells, places, numbered) and (rows.ended or len(cells) >= width):
            header = replace(header, stated=_without_rest(rows, line, cells, places, header))
            break
        if header.long_rows:
            most = most or max([len(cells), *map(len, header.repeats)])
        spare = "".join(cells[max(width, most) :]).strip()
        # Decimal commas between commas would nearly double the cells, and shift them all.
        spare = spare or (header.long_rows and header.delimiter == "," and _doubled(cells, header))
        if spare or (len(cells) < width and not (header.short_rows and rows.ended)):
            raise DataError(
                f"line {line} has {len(cells)} cells and the header {width}. "
                + (
                    "The file was cut short; export or copy it again"
                    if len(cells) < width and not rows.ended
                    else "Leave missing values empty, and write decimal commas only between "
                    "semicolons or tabs"
                )
            )
        if len(batch) * width >= limits.BLOCK_VALUES:
            yield from _table(header, batch, is_used)
            batch = {}
        batch[line] = cells[:width] + [""] * (width - len(cells))
    yield from _table(header, batch, is_used)


def _doubled(cells: list[str], header: Header) -> bool:
    return len(cells) > 1.5 * max(map(len, header.repeats))


def _is_heading(cells: list[str], places: list[int], numbered: bool) -> bool:
    """`numbered` says that a frame's row begins with its number."""
    if numbered and len(cells) <= places[-1] and is_text(cells[0]):
        return True
    if places[0] < len(cells) and cells[places[0]][-1:].isdigit() and not is_text(cells[places[0]]):
        return False
    own = [cells[index] for index in places if index < len(cells) and cells[index].strip()]
    if own:
        return all(map(is_text, own))
    # A title. A frame without a pose has its number, or else fills the header's width.
    first = cells[0].strip()
    return is_text(first) and (len(cells) <= places[-1] or simple_name(first) in VICON_SECTIONS)


def _without_rest(
    rows: _Rows, line: int, heading: list[str], places: list[int], header: Header
) -> Stated:
    """What follows the frames is left out, unless it could be more of them."""
    title = next(filter(None, map(str.strip, heading)))[:40]
    left_out = f"the table from line {line} on ({title!r}) is not read"
    noted = replace(header.stated, notes=(left_out,))
    if simple_name(title) in VICON_SECTIONS[1:]:
        return noted
    has_long_rows = False
    for later, cells in rows:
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
