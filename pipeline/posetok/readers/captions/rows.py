"""The rows of a CSV, JSONL or Parquet file, with only the columns that captions need."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from posetok.errors import DataError
from posetok.readers.delimited.header import HEADER_WITHIN_LINES, Line
from posetok.readers.text import text_lines
from posetok.store.json_text import json_lines, parse_record

Row = tuple[str, dict[str, Any]]  # where it stands, and its values by role
# From a table's column names to the role of each that has one. Empty if it holds no captions.
Roles = Callable[[tuple[str, ...]], dict[str, str]]


class NoCaptions(DataError):
    """The table has no column of captions."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(
            f"it has no column `text` or `caption`, only {str(list(names))[:200]}. Name its "
            "columns video_id and text, and start and end if it has ranges"
        )


def csv_rows(path: Path, roles_of: Roles) -> Iterator[Row]:
    lines = text_lines(path)
    done = 0  # lines before the row that is being read
    try:
        header_line, delimiter, header = _header(lines, roles_of)
        roles, done = roles_of(header), header_line
        width = max(index for index, name in enumerate(header) if name) + 1
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        for raw in reader:
            where, done = f"line {done + 1}", header_line + reader.line_num
            cells = tuple(map(str.strip, raw))
            if not any(cells) or cells == header or (cells[0][:1] == "#" and not any(cells[1:])):
                continue
            if any(cells[width:]):
                raise DataError(
                    f"{where} has {len(cells)} cells and the header {width}. "
                    f"Put double quotes around a caption that holds {delimiter!r}"
                )
            named = zip(header, cells, strict=False)  # spreadsheets leave out final empty cells
            row = {roles[name]: cell for name, cell in named if name in roles}
            if delimiter == ";":  # where spreadsheets write these, a comma is the decimal mark
                row |= {side: row[side].replace(",", ".") for side in row.keys() & {"start", "end"}}
            yield where, row
    except csv.Error as error:
        raise DataError(
            f"line {done + 1} is not valid CSV ({error}). Put double quotes around a caption "
            "that holds any, and write each of its own twice"
        ) from error


def _header(lines: Iterator[str], roles_of: Roles) -> Line:
    widest: list[str] = []
    for number, text in enumerate(islice(lines, HEADER_WITHIN_LINES), 1):
        line = Line.of(number, text)
        if len(line.filled) > 1 and roles_of(line.cells):  # a title such as "Caption" is none
            return line
        widest = max(widest, line.filled, key=len)
    raise NoCaptions(widest)


def jsonl_rows(path: Path, roles_of: Roles) -> Iterator[Row]:
    first = True
    for number, line in json_lines(path):
        record = parse_record(line, number)
        if not roles_of(tuple(record)):
            if first:
                raise NoCaptions(list(record))
            record["text"] = None
        first, roles = False, roles_of(tuple(record))
        yield f"line {number}", {role: record[name] for name, role in roles.items()}


def parquet_rows(path: Path, roles_of: Roles) -> Iterator[Row]:
    from posetok.store.parquet import open_parquet, row_batches

    with open_parquet(path) as file:
        if not (roles := roles_of(tuple(file.schema_arrow.names))):
            raise NoCaptions(file.schema_arrow.names)
        batches = row_batches(file, 4096, columns=list(roles))
        for number, record in enumerate((row for rows in batches for row in rows.to_pylist()), 1):
            yield f"row {number}", {role: record[name] for name, role in roles.items()}
