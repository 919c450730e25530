"""Lines, numbers and times of text files."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.pose.track import Units
from posetok.readers import limits
from posetok.store.blocks import NOT_UTF8
from posetok.store.jsonl import parse_json

_NO_VALUE = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "nan", "nat"}
_WINDOWS_NAN = re.compile(r"[-+]?(?:1[.,]#\w+|nan\(\w*\))")  # such as 1.#QNAN and -1.#IND00
_TYPED_MINUS = str.maketrans("\u2212\u2013", "--")
_LENGTH_UNITS: dict[str, Units] = {
    **{"m": "m", "cm": "cm", "mm": "mm"},
    **{"meter": "m", "centimeter": "cm", "millimeter": "mm"},
}
_SECONDS = r"(\d{1,9}(?:[.,]\d*)?)"
_DURATIONS = (
    re.compile(rf"(?:(\d{{1,9}}) days?,? )?(?:(\d{{1,9}}):)?(\d{{1,9}}):{_SECONDS}"),
    re.compile(rf"P(?:(\d{{1,9}})D)?T(?:(\d{{1,9}})H)?(?:(\d{{1,9}})M)?(?:{_SECONDS}S)?"),
    re.compile(r"(\d{1,9}) days?()()()"),
)
_WRITTEN_OUT = re.compile(r"\d:\d|^PT?\d|\d days?$")
Lines = Iterator[tuple[int, str]]


def text_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            while line := file.readline(limits.MAX_TABLE_LINE + 1):
                limits.check_limit(len(line), limits.MAX_TABLE_LINE, "characters in a line")
                yield line
        except UnicodeDecodeError as error:
            raise DataError(NOT_UTF8) from error


def numbered_lines(path: Path) -> Lines:
    return enumerate(text_lines(path), 1)


def read_json(path: Path) -> Any:
    limits.check_limit(path.stat().st_size, limits.MAX_JSON_BYTES, "bytes of JSON")
    return parse_json(path.read_bytes())


def parse_numbers(cells: Sequence, where: Callable[[int], str]) -> NDArray[np.float64]:
    """Cells as numbers, NaN where empty. Commas are decimal marks unless a cell has a point."""
    try:
        return np.array(cells, np.float64).reshape(len(cells))
    except (ValueError, TypeError, OverflowError):
        texts = [str(cell).strip() for cell in cells]
    marks = _TYPED_MINUS | ({} if any("." in text for text in texts) else {ord(","): "."})
    advice = (
        "a plain number. Write it without units or thousands separators, or leave it empty if it "
        "is missing"
    )
    return _each(texts, lambda text: float(text.translate(marks)), where, advice)


def parse_times(cells: Sequence, ticks: float, where: Callable[[int], str]) -> NDArray[np.float64]:
    """Seconds, from numbers of ticks or from text. A date gives seconds since 1970."""
    if not any(isinstance(cell, str) and _WRITTEN_OUT.search(cell) for cell in cells):
        return parse_numbers(cells, where) / ticks
    advice = (
        "a time such as 0:00:01.2 or 2024-01-31 12:00:01.2. Save seconds since the video's start, "
        "or ignore the column with --set source.time_key="
    )
    return _each([str(cell).strip() for cell in cells], _seconds, where, advice)


def _each(texts: list[str], parse: Callable, where: Callable, expected: str) -> NDArray[np.float64]:
    numbers = np.empty(len(texts))
    for index, text in enumerate(texts):
        try:
            numbers[index] = np.nan if is_missing(text) else parse(text)
        except (ValueError, OverflowError):
            raise DataError(f"{where(index)}: {text[:40]!r} is not {expected}") from None
    return numbers


def _seconds(text: str) -> float:
    for pattern in _DURATIONS:
        if match := pattern.fullmatch(text):
            days, hours, minutes, seconds = (
                float(part.replace(",", ".")) if part else 0 for part in match.groups()
            )
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    moment = datetime.fromisoformat(text.replace("/", "-"))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def is_missing(cell: str) -> bool:
    return (text := cell.strip().lower()) in _NO_VALUE or bool(_WINDOWS_NAN.fullmatch(text))


def is_text(cell: str) -> bool:
    """Whether a cell holds something other than a number or the lack of one."""
    try:
        float((cell if cell.isascii() else cell.translate(_TYPED_MINUS)).replace(",", "."))
    except ValueError:
        return not is_missing(cell)
    return False


def length_unit(name: str) -> Units | None:
    return _LENGTH_UNITS.get(re.sub("met(?:er|re)s?", "meter", name.lower().strip(" ()[]")))


@lru_cache(maxsize=1 << 14)
def simple_name(name: str) -> str:
    """One spelling for `Frame #`, `frame_id`, `Time (s)` and the like: letters and digits only."""
    return re.sub(r"[\W_]", "", name.lower())
