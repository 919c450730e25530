"""Text with cells between delimiters: its first lines, and the rows under a header as tables."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.tables.columns import COLUMNS, marks_frames
from posetok.readers.tables.table import Table
from posetok.readers.text import Lines, is_missing, is_text, simple_name
from posetok.store.blocks import damaged

HEADER_WITHIN_LINES = 50
INDEX = "Unnamed: 0"  # pandas saves its index first, without a name, and reads it back as this
# Vicon puts each table under one of these titles, with its rate on the next line.
VICON_SECTIONS = ("trajectories", "devices", "modeloutputs", "joints", "segments")
_RULE = re.compile(r"[\s,;|+:]*[-=_\u2014]{2}[-=_\u2014\s,;|+:]*")
_RARE_SHARE = 0.08
_ENOUGH_NUMBERS = 20  # to show how long their writer makes them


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
            or (not has_begun and is_label(values) and is_label(cells))
            or cells in header.repeats
            or _RULE.fullmatch(line)
        ):
            continue
        if places and not is_cut and _is_heading(cells, values, places[-1], header.names[0]):
            title = next(filter(None, cells))[:40]
            ending = f"line {number} ({title!r})"
            header.stated["notes"] = (f"the table from {ending} on is not read",)
            if simple_name(title) in VICON_SECTIONS[1:]:
                return
            continue
        problem = f"line {number} has {len(cells)} cells and the header {width}"
        if is_cut:
            raise damaged(problem)
        if (len(cells) < width and not header.short_rows) or any(
            cells[header.most_cells or width :]
        ):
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
    if values and not (is_title and simple_name(first) in COLUMNS["frame"]):
        return all(map(is_text, values))
    return is_title or simple_name(cells[0]) in VICON_SECTIONS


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
    figures = [re.split("[eE]", text)[0] for text in (*others, last)]
    digits = [re.sub(r"\D", "", text) for text in figures]
    # A writer keeps a number of decimals or of significant digits, and may drop final zeros.
    decimals = [len(re.sub(r"^[^.,]*.?", "", text)) for text in figures]
    significant = [len(text.lstrip("0")) for text in digits]
    *lengths, own = max(decimals, significant, key=lambda each: np.bincount(each[:-1]).max())
    # Dropped zeros shorten one number in ten by a digit, and one in a hundred by two. Numbers
    # that are written in full vary by another digit.
    lacking = np.median(lengths) - own
    is_short = lacking >= (2 if significant[-1] < 6 else 3)
    is_rare = np.mean(np.array(lengths) <= own) <= (_RARE_SHARE if is_short else 0)
    steps = np.abs(np.diff(table.numbers(name)))
    leaps = len(steps) > 1 and steps[-1] > 2 * np.fmax.reduce(steps[:-1])
    if (
        last[-1] in "-."
        or (is_rare and (lacking >= 3 or len(lengths) >= _ENOUGH_NUMBERS))
        or (leaps and len(digits[-1]) <= np.median(list(map(len, digits))) - 1)
    ):
        raise damaged(
            f"it ends in {last!r} without a line break, where it has numbers such as "
            f"{others[-1]!r}; if that is whole, add the line break"
        )
