"""Lines and numbers of text files."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.tracks import limits

_NO_VALUE = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "-nan(ind)"}
_TYPED_MINUS = str.maketrans("\u2212\u2013", "--")
NOT_UTF8 = "it is not UTF-8 text. Save it as UTF-8; in a spreadsheet, as CSV UTF-8"


def text_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            while line := file.readline(limits.MAX_TABLE_LINE + 1):
                limits.check_limit(len(line), limits.MAX_TABLE_LINE, "characters in a line")
                yield line
        except UnicodeDecodeError as error:
            raise DataError(NOT_UTF8) from error


def parse_json(data: bytes, first_line: int = 1) -> Any:
    """JSON as Python writes it, which is with NaN and Infinity."""
    import orjson

    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    try:
        return json.loads(data.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError as error:
        raise DataError(NOT_UTF8) from error
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.colno == 1:
            raise DataError("it has a record on each line. Rename it to end in .jsonl") from error
        raise DataError(
            f"line {first_line + error.lineno - 1}, column {error.colno} is not valid JSON "
            f"({error.msg}). Correct it, or export the file again if it was cut short"
        ) from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"line {first_line} cannot be read as JSON: {error}") from error


def read_json(path: Path) -> Any:
    limits.check_limit(path.stat().st_size, limits.MAX_JSON_BYTES, "bytes of JSON")
    return parse_json(path.read_bytes())


def parse_numbers(cells: Sequence, where: Callable[[int], str]) -> NDArray[np.float64]:
    """Cells as numbers, NaN where empty. Commas are decimal marks unless a cell has a point."""
    try:
        return np.array(cells, np.float64).reshape(len(cells))
    except (ValueError, TypeError, OverflowError):
        texts = [str(cell).strip() for cell in cells]
    decimal_comma = not any("." in text for text in texts)
    numbers = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        if text.lower() not in _NO_VALUE:
            plain = text.translate(_TYPED_MINUS)
            try:
                numbers[index] = float(plain.replace(",", ".") if decimal_comma else plain)
            except ValueError:
                if re.search(r"\d:\d\d", text):
                    raise DataError(
                        f"{where(index)}: {text[:40]!r} is a date or clock time. Save seconds "
                        "since the video's start, or ignore the column with --set source.time_key="
                    ) from None
                raise DataError(
                    f"{where(index)}: {text[:40]!r} is not a plain number. Write it without "
                    "units or thousands separators, or leave it empty if it is missing"
                ) from None
    return numbers


@lru_cache(maxsize=1 << 14)
def simple_name(name: str) -> str:
    """One spelling for `Frame #`, `frame_id`, `Time (s)` and the like: letters and digits only."""
    return re.sub(r"[\W_]", "", name.lower())
