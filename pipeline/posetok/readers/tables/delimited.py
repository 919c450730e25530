"""Text with cells between delimiters: its first lines, and the rows under a header as tables."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.tables.columns import COLUMNS, marks_frames
from posetok.readers.tables.table import Stated, Table
from posetok.readers.text import is_missing, is_text, simple_name, text_lines
from posetok.store.blocks import damaged

HEADER_WITHIN_LINES = 50
INDEX = "Unnamed: 0"  # pandas saves its index first, without a name, and reads it back as this
# Vicon puts each table under one of these titles, with its rate on the next line.
VICON_SECTIONS = ("trajectories", "devices", "modeloutputs", "joints", "segments")
_RULE = re.compile(r"[\s,;|+:]*[-=_\u2014]{2}[-=_\u2014\s,;|+:]*")
_RARE_SHARE = 0.08
_ENOUGH_NUMBERS = 20  # to show how long their writer makes them
Lines = Iterator[tuple[int, str]]


class Line(NamedTuple):
    number: int
    delimiter: str
    cells: tuple[str, ...]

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
    short_rows: bool = False  # its writer leaves off the empty cells at the end of a row
    long_rows: bool = False  # its writer adds columns that it does not name

    @classmethod
    def of(cls, line: Line) -> "Header":
        cells = line.cells
        names = cells if cells[0] or INDEX in cells else (INDEX, *cells[1:])
        width = max(index for index, name in enumerate(names) if name) + 1
        return cls(line.number, line.delimiter, names[:width], repeats=frozenset([cells]))


def numbered_lines(path: Path) -> Lines:
    return enumerate(text_lines(path), 1)


def first_lines(lines: Iterable[tuple[int, str]]) -> list[Line]:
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


def named_header(path: Path, is_header: Callable[[tuple[str, ...]], object]) -> Header | None:
    """The first line that passes the test."""
    lines = first_lines(numbered_lines(path))
    return next((Header.of(line) for line in lines if is_header(line.cells)), None)


def no_header(path: Path, expected: str) -> str:
    first = next(filter(None, map(str.strip, islice(text_lines(path), HEADER_WITHIN_LINES))), "")
    return f"expected a header with {expected}; the file begins {first[:120]!r}"


def is_label(cells: Sequence[str]) -> bool:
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
    body = _Body(lines, header, numeric)
    rows, keys = iter(body), list(map(str, range(len(header.names))))
    while batch := dict(islice(rows, limits.BLOCK_VALUES // len(keys) + 2)):
        text = "".join(batch.values()).encode()
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(text) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        columns: dict[str, pa.Array] = {}
        for name, column in zip(header.names, cells.columns, strict=True):
            array = column.combine_chunks()
            if name and not columns.setdefault(name, array).equals(array) and is_used(name):
                raise DataError(
                    f"its header names the column {name!r} twice, and the two differ. Remove one, "
                    "or give each person rows of their own, with a person_id"
                )
        table = Table(columns, list(batch), stated=body.stated)
        if table.places[-1] == body.unended:
            _check_last_number(table, header.names, numeric)
        yield table


def csv_numbers(
    path: Path, header: Header, names: Sequence[str], numeric: Collection[str] = ()
) -> NDArray[np.float64]:
    """(rows, names), of a table with a row for each frame."""
    blocks = [np.empty((0, len(names)))]
    for table in csv_tables(numbered_lines(path), header, numeric):
        blocks.append(np.stack([table.numbers(name) for name in names], axis=1))
        limits.check_frames(table.places[-1])
    return np.concatenate(blocks)


class _Body:
    """The lines that are rows, each with as many cells as the header, which Arrow demands."""

    def __init__(self, lines: Lines, header: Header, numeric: Collection[str]) -> None:
        self.stated = header.stated
        self.unended = 0  # the number of a last row that has no line break
        self._lines = (line for line in lines if line[0] > header.line)
        self._header, wanted = header, set(numeric)
        self._places = [index for index, name in enumerate(header.names) if name in wanted]
        self._most = 0  # cells that a row may fill

    def __iter__(self) -> Lines:
        header, places = self._header, self._places
        delimiter, width = header.delimiter, len(header.names)
        skipped = f"(?:[^{delimiter}]*+[{delimiter}]){{{places[0]}}}" if places else "(?!)"
        has_number = re.compile(rf"(?!#){skipped}-?[0-9]").match
        is_numbered, has_begun = any(map(marks_frames, header.names)), False
        for number, text in self._lines:
            line = text.removesuffix("\n")
            extra = line.count(delimiter) + 1 - width
            is_plain = extra >= 0 and '"' not in line and line.endswith(delimiter * extra)
            if is_plain and has_number(line):  # as nearly all are
                self.unended, has_begun = number * (line == text and not extra), True
                yield number, line[: len(line) - extra] + "\n"
                continue
            cells, ended = self._cells(number, text), line != text
            # Empty cells alone are a frame without a pose, but only padding if rows are numbered.
            if not any(cells) and (is_numbered or len(cells) < width):
                continue
            if self._is_no_row(cells, line, has_begun):
                continue
            if places and self._is_heading(cells) and (ended or len(cells) >= width):
                self._leave_rest(number, cells)
                return
            self.unended, has_begun = number * (not ended and len(cells) == width), True
            row = io.StringIO()
            csv.writer(row, delimiter=delimiter).writerow(self._fitted(number, cells, ended))
            yield number, row.getvalue()

    def _cells(self, number: int, text: str) -> tuple[str, ...]:
        lines = chain([text], (later for _, later in self._lines))  # if a quoted cell goes on
        return _cells(number, lines, self._header.delimiter, strict=True)

    def _is_no_row(self, cells: tuple[str, ...], line: str, has_begun: bool) -> bool:
        """A comment, a rule of dashes, the header again, or the units under it."""
        if cells in self._header.repeats or _RULE.fullmatch(line):
            return True
        if line.startswith(("#", '"#')):
            return len(cells) != len(self._header.names) or not any(cells[1:])
        own = [cells[index] for index in self._places if index < len(cells)]
        return not has_begun and is_label(own) and is_label(cells)

    def _is_heading(self, cells: tuple[str, ...]) -> bool:
        is_short = len(cells) <= self._places[-1]
        if (
            is_short
            and is_text(cells[0])
            and simple_name(self._header.names[0]) in COLUMNS["frame"]
        ):
            return True
        if own := [cells[index] for index in self._places if index < len(cells) and cells[index]]:
            return all(map(is_text, own))
        # A title. A frame without a pose has its number, or else fills the header's width.
        return is_text(cells[0]) and (is_short or simple_name(cells[0]) in VICON_SECTIONS)

    def _leave_rest(self, number: int, heading: tuple[str, ...]) -> None:
        """What follows the frames is left out, unless it could be more of them."""
        title = next(filter(None, heading))[:40]
        note = f"the table from line {number} on ({title!r}) is not read"
        self.stated = replace(self.stated, notes=(note,))
        for later, text in self._lines if simple_name(title) not in VICON_SECTIONS[1:] else ():
            cells = self._cells(later, text)
            own = [cells[index] for index in self._places if index < len(cells) and cells[index]]
            if len(own) > len(self._places) / 2 and not any(map(is_text, own)):
                raise DataError(
                    f"line {number} ({title!r}) is not a frame, but line {later} after it could "
                    "be. Remove that line, or save each table in a file of its own"
                )

    def _fitted(self, number: int, cells: tuple[str, ...], ended: bool) -> list[str]:
        header, width = self._header, len(self._header.names)
        if len(cells) != width and not self._most:
            named = max(map(len, header.repeats)) if header.long_rows else width
            # Decimal commas between commas nearly double the cells, and shift them all.
            is_shifted = header.delimiter == "," and len(cells) > 1.5 * named
            self._most = max(named, len(cells)) if header.long_rows and not is_shifted else named
        problem = f"line {number} has {len(cells)} cells and the header {width}"
        if len(cells) < width and not ended:
            raise damaged(problem)
        if (len(cells) < width and not header.short_rows) or any(cells[self._most or width :]):
            raise DataError(
                f"{problem}. Leave missing values empty, put double quotes around a text that "
                f"holds {header.delimiter!r}, and write decimal commas only between semicolons "
                "or tabs"
            )
        return [*cells[:width], *[""] * (width - len(cells))]


def _cells(number: int, lines: Iterable[str], delimiter: str, strict: bool) -> tuple[str, ...]:
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict
    )
    try:
        return tuple(map(str.strip, next(reader, [])))
    except csv.Error as error:
        raise DataError(
            f"line {number} is not valid CSV ({error}). Put double quotes around a text that "
            "holds any, and write each of its own twice"
        ) from error


def _check_last_number(table: Table, names: Sequence[str], numeric: Collection[str]) -> None:
    """Many a whole file ends without a line break, so only the number can show that it is cut."""
    name = names[-1]
    if not (name in numeric or marks_frames(name)) or not (last := table.labels(name)[-1]):
        return
    row = table.part(len(table) - 1, len(table))
    beside = [row.labels(other)[0] for other in names[:-1] if other in numeric and name in numeric]
    above = table.labels(name)[:-1]
    others = [text for text in (*above, *beside) if text and text.strip("-0.,")]
    is_repeated = last in (*beside[-1:], *above[-1:])
    if not others or is_repeated or is_text(others[0]) or last.isalpha():
        return
    digits = [sum(map(str.isdigit, text)) for text in (*others, last)]
    steps = np.abs(np.diff(table.numbers(name)))
    leaps = len(steps) > 1 and steps[-1] > 2 * np.fmax.reduce(steps[:-1])
    if (
        last[-1] in "-."
        or _is_rarely_short(last, others)
        or (leaps and digits[-1] <= np.median(digits) - 1)
    ):
        raise damaged(
            f"it ends in {last!r} without a line break, where it has numbers such as "
            f"{others[-1]!r}; if that is whole, add the line break"
        )


def _is_rarely_short(last: str, others: list[str]) -> bool:
    """A writer keeps a number of decimals or of significant digits, and may drop final zeros."""
    figures = [re.split("[eE]", text)[0] for text in (*others, last)]
    decimals = [len(re.sub(r"^[^.,]*.?", "", text)) for text in figures]
    significant = [len(re.sub(r"\D", "", text).lstrip("0")) for text in figures]
    *lengths, own = max(decimals, significant, key=lambda each: np.bincount(each[:-1]).max())
    lacking = np.median(lengths) - own
    # Dropped zeros shorten one number in ten by a digit, and one in a hundred by two. Numbers
    # that are written in full vary by another digit.
    is_short = lacking >= (2 if significant[-1] < 6 else 3)
    is_rare = np.mean(np.array(lengths) <= own) <= (_RARE_SHARE if is_short else 0)
    return bool(is_rare and (lacking >= 3 or len(lengths) >= _ENOUGH_NUMBERS))
