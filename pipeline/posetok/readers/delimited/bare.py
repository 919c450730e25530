"""Tables of numbers without a header, whose columns follow from the skeleton."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from posetok.body.names import SKELETONS, Skeleton
from posetok.errors import DataError
from posetok.readers.delimited.header import INDEX, Header, Line
from posetok.readers.delimited.preamble import stated_above
from posetok.readers.keys import FEWEST_POINTS
from posetok.readers.text import is_text, parse_numbers, simple_name

_MOST_LEADING = 2  # a frame number and a time
_LONGEST_FRAME_STEP = 8  # whole numbers further apart are more likely milliseconds


def number_rows(lines: Sequence[Line], fewest: int = 3 * FEWEST_POINTS) -> list[Line]:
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


def counts_columns(line: Line) -> bool:
    """Whether this is the 0, 1, 2 that pandas writes for columns without names."""
    cells = line.cells if line.cells[0] else line.cells[1:]
    return cells == tuple(map(str, range(len(cells))))


def fitting_skeletons(rows: Sequence[Line]) -> list[Skeleton]:
    return [name for name, points in SKELETONS.items() if _parts(_width(rows), len(points))]


def bare_header(lines: Sequence[Line], skeleton: Skeleton | None) -> Header | None:
    if not (rows := number_rows(lines)):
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
        fits = " or ".join(f"--skeleton {name}" for name in fitting_skeletons(rows))
        raise DataError(
            "expected a header that names the joints, or else "
            + (f"3 columns for each of {len(points)} joints" if points else "a skeleton")
            + f", but it has {width} columns of numbers. "
            + (f"Give {fits}" if fits else "Add a header such as frame,x0,y0,z0,x1,…")
        )
    counted = counts_columns(first)
    leading = [
        INDEX if counted and not first.cells[index] else _leading(rows[counted:], index)
        for index in range(width - len(parts) * len(points))
    ]
    if len(set(leading)) < len(leading):
        raise DataError(f"its first two columns could both be the {leading[0]}. Add a header")
    names = (*leading, *(f"{point}_{part}" for point in points for part in parts))
    header = Header(first.number - 1 + counted, first.delimiter, names, "no header")
    return replace(header, stated=stated_above(above)) if markers else header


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
