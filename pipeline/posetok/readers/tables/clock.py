"""Timestamps that are written as durations or dates."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers.text import is_missing, parse_numbers

_SECONDS = r"(\d{1,9}(?:[.,]\d*)?)"
_DURATIONS = (
    re.compile(rf"(?:(\d{{1,9}}) days?,? )?(?:(\d{{1,9}}):)?(\d{{1,9}}):{_SECONDS}"),
    re.compile(rf"P(?:(\d{{1,9}})D)?T(?:(\d{{1,9}})H)?(?:(\d{{1,9}})M)?(?:{_SECONDS}S)?"),
    re.compile(r"(\d{1,9}) days?()()()"),
)
_WRITTEN_OUT = re.compile(r"\d:\d|^PT?\d|\d days?$")


def parse_times(cells: Sequence, ticks: float, where: Callable[[int], str]) -> NDArray[np.float64]:
    """Seconds, from numbers of ticks or from text. A date gives seconds since 1970."""
    if not any(isinstance(cell, str) and _WRITTEN_OUT.search(cell) for cell in cells):
        return parse_numbers(cells, where) / ticks
    seconds = np.full(len(cells), np.nan)
    for index, text in enumerate(str(cell).strip() for cell in cells):
        if is_missing(text):
            continue
        if (value := _seconds(text)) is None:
            raise DataError(
                f"{where(index)}: {text[:40]!r} is not a time such as 0:00:01.2 or "
                "2024-01-31 12:00:01.2. Save seconds since the video's start, or ignore the "
                "column with --set source.time_key="
            )
        seconds[index] = value
    return seconds


def _seconds(text: str) -> float | None:
    for pattern in _DURATIONS:
        if match := pattern.fullmatch(text):
            days, hours, minutes, seconds = (
                float(part.replace(",", ".")) if part else 0 for part in match.groups()
            )
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text.replace("/", "-"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
