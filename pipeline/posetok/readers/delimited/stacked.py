"""Headers of several rows: the points' names above X, Y, Z, and perhaps the units below.

Vicon, Captury, Motive and DeepLabCut write these, as does pandas for columns with two levels.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.delimited.header import INDEX, Header, Line
from posetok.readers.delimited.preamble import stated_above, vicon_section
from posetok.readers.keys import FEWEST_POINTS
from posetok.readers.tables.columns import CONFIDENCE_NAMES
from posetok.readers.text import is_text, length_unit, simple_name

_AXIS = re.compile(r"[<(\[]?([xyz])[>)\]]?(?:\s*[(\[](\w+)[)\]])?", re.IGNORECASE)
_NAME_ROWS = {"name", "bodyparts", "bodypart", "keypoints", "joint", "marker"}
# Motive's markers of a bone or rigid body are where its model puts them, not where they were seen.
_OTHER_KINDS = {"rotation", "velocity", "acceleration", "bonemarker", "rigidbodymarker"}
_NOT_A_POINT = re.compile(
    r"(?:angles?|forces?|moments?|powers?|velocity|acceleration|rotations?)$"
    r"|(?:^|:)\*\d+$|^unlabell?ed",
    re.IGNORECASE,
)
_FRAME_COLUMNS = {"field", "coords"}  # Vicon Workstation's and DeepLabCut's


def stacked_header(lines: Sequence[Line], at: int) -> Header | None:
    """The header whose row of axes is `lines[at]`, if it is such a row."""
    axes = lines[at]
    letters = "".join(m[1].lower() if (m := _AXIS.fullmatch(cell)) else " " for cell in axes.cells)
    starts = [match.start() for match in re.finditer("xyz", letters)]
    if len(starts) < FEWEST_POINTS:
        return None
    limits.check_limit(len(axes.cells), 8 * limits.MAX_POINTS, "columns")
    above = list(takewhile(lambda line: len(line.cells) > starts[-1] // 2, reversed(lines[:at])))
    if not (above := [line for line in above if any(line.cells[starts[0] :])]):
        return None
    below = labels_below(lines[at + 1 :], starts)
    points = max(above, key=lambda line: _rank_as_names(line, starts))
    owners = next((line for line in above if _has_label(line, {"individuals"})), None)

    names = [_other_column(index, [axes, points, *below]) for index in range(len(axes.cells))]
    names = ["" if letter != " " else name for name, letter in zip(names, letters, strict=True)]
    units = set()
    for start in starts:
        point = re.sub(r"(?<=\w)[ _]?positions?$", "", _over(points, start), flags=re.IGNORECASE)
        unit = next(filter(None, (_over(line, start) for line in below)), "")
        unit = unit or re.sub(r"^[^(\[]*", "", axes.cells[start][1:])
        kinds = {simple_name(_over(line, start)) for line in above}
        if not point or _NOT_A_POINT.search(point) or kinds & _OTHER_KINDS:
            continue
        if unit and not length_unit(unit):
            continue
        units.add(length_unit(unit))
        point = f"{_over(owners, start)}:{point}" if owners else point
        names[start : start + 3] = (f"{point}_{axis}" for axis in "xyz")
        if start + 3 < len(names) and simple_name(names[start + 3]) in CONFIDENCE_NAMES:
            names[start + 3] = f"{point}_confidence"
    if len(units - {None}) > 1:
        raise DataError(f"its points are in several units: {', '.join(sorted(map(str, units)))}")
    if not units:
        return None
    while not names[-1]:
        names.pop()
    stated = stated_above(lines[:at])
    return Header(
        (below[-1] if below else axes).number,
        axes.delimiter,
        (names[0] or INDEX, *names[1:]) if starts[0] else tuple(names),
        "a header of several rows",
        replace(stated, units=next(filter(None, units), stated.units)),
        frozenset(line.cells for line in (*above, axes, *below)),
        short_rows=vicon_section(lines[:at]) is not None,
        long_rows=True,
    )


def labels_below(lines: Sequence[Line], columns: Sequence[int]) -> list[Line]:
    """The rows under a header that still belong to it: units, and pandas' name for its index."""

    def is_label(line: Line) -> bool:
        cells = [line.cells[index] for index in columns if index < len(line.cells)]
        if any(cells):
            return any(map(length_unit, cells)) and all(map(is_text, filter(None, cells)))
        return bool(line.filled) and all(map(is_text, line.filled))

    return list(takewhile(is_label, lines[:2]))


def _over(line: Line, start: int) -> str:
    """What a row says about the three columns from `start`: once, or over each of them."""
    return next(filter(None, line.cells[start : start + 3]), "")


def _has_label(line: Line, labels: set[str]) -> bool:
    return any(simple_name(cell) in labels for cell in line.cells[:2])


def _rank_as_names(line: Line, starts: list[int]) -> tuple[bool, int]:
    different = len({_over(line, start) for start in starts})
    return _has_label(line, _NAME_ROWS) and different > 1, different


def _other_column(index: int, rows: list[Line]) -> str:
    cells = (line.cells[index] for line in rows if index < len(line.cells))
    name = next((cell for cell in cells if cell and simple_name(cell) not in _NAME_ROWS), "")
    return "frame" if simple_name(name) in _FRAME_COLUMNS else name
