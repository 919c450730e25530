"""A header of any kind as one name for each column, and the lines that it is looked for in."""

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from posetok.errors import DataError
from posetok.readers.tables.table import Stated
from posetok.readers.text import text_lines

HEADER_WITHIN_LINES = 50
INDEX = "Unnamed: 0"  # pandas saves its index first, without a name, and reads it back as this


class Line(NamedTuple):
    number: int
    delimiter: str
    cells: tuple[str, ...]

    @classmethod
    def of(cls, number: int, text: str) -> "Line":
        delimiter = max(",;\t|", key=text.count)
        # Decimal commas are as many as the cells, or one more than what parts them.
        for other in ";\t" if delimiter == "," else "":
            delimiter = other if text.count(other) >= max(2, text.count(",") - 1) else delimiter
        if delimiter not in text and text.count(" ") > 10:  # as numpy.savetxt writes
            delimiter, text = " ", text.strip()
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise not_csv(error) from error
        return cls(number, delimiter, tuple(cell.strip() for cell in cells))

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


@dataclass(frozen=True)
class Header:
    line: int  # its last; the rows follow
    delimiter: str
    names: tuple[str, ...]  # "" for a column that is not read
    kind: str = ""  # in words, if it is not one row of names
    stated: Stated = field(default_factory=Stated)
    repeats: frozenset[tuple[str, ...]] = frozenset()  # its own rows, which may come again
    short_rows: bool = False  # its writer leaves off the lost markers at the end of a row
    long_rows: bool = False  # its writer adds columns that it does not name


def first_lines(lines: Iterable[tuple[int, str]]) -> list[Line]:
    return [Line.of(number, text) for number, text in islice(lines, HEADER_WITHIN_LINES)]


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    return enumerate(text_lines(path), 1)


def plain_header(line: Line) -> Header:
    cells = line.cells
    names = cells if cells[0] or INDEX in cells else (INDEX, *cells[1:])
    width = max(index for index, name in enumerate(names) if name) + 1
    return Header(line.number, line.delimiter, names[:width], repeats=frozenset([cells]))


def named_header(path: Path, is_header: Callable[[tuple[str, ...]], object]) -> Header | None:
    """The first line that passes the test."""
    lines = first_lines(numbered_lines(path))
    return next((plain_header(line) for line in lines if is_header(line.cells)), None)


def no_header(path: Path, expected: str) -> DataError:
    lines = islice(text_lines(path), HEADER_WITHIN_LINES)
    first = next(filter(None, map(str.strip, lines)), "")
    return DataError(f"expected a header with {expected}; the file begins {first[:120]!r}")


def not_csv(error: csv.Error) -> DataError:
    return DataError(f"it is not valid CSV: {error}. Look for an unclosed quote")
