"""Captions in a table: which column is what, and what its cells mean."""

import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from posetok.errors import DataError
from posetok.readers.captions.caption import Caption, caption_range
from posetok.readers.captions.rows import csv_rows, jsonl_rows, parquet_rows
from posetok.readers.tables.columns import COLUMNS, FRAME_MARKS
from posetok.readers.text import parse_numbers, simple_name

TABLES = {".csv": csv_rows, ".tsv": csv_rows, ".jsonl": jsonl_rows, ".parquet": parquet_rows}

_SECONDS = [time + unit for time in ("", "time") for unit in ("", "s", "sec", "secs", "seconds")]
# As `simple_name` spells them. The first that is there wins.
_NAMES = {
    # `export text` writes both, and its `text` holds the motion too.
    "text": ("caption", "captions", "text", "texts"),
    "video": COLUMNS["video"],
    "row": COLUMNS["row"],
    "person": COLUMNS["person"],
    "frame": sorted(FRAME_MARKS),
    "start": [side + unit for side in ("start", "begin") for unit in _SECONDS],
    "end": [side + unit for side in ("end", "stop") for unit in _SECONDS],
}
_OTHER_RANGE = re.compile(
    r"(start|begin|end|stop)(frame|time|ms|milli|idx|index).*|(frame|time|t)(start|begin|end|stop)"
)
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


def table_captions(path: Path, own_video: str | None, of_tracks: bool = False) -> list[Caption]:
    """A row that repeats another adds nothing. `own_video` stands in for a column of video ids."""
    captions: dict[Caption, None] = {}
    of_frames: dict[tuple[str, str | None], list[str]] = {}
    for where, row in TABLES.get(path.suffix.lower(), csv_rows)(path, _roles):
        # `id` and `name` are the video's only where a row is not a frame.
        named = row.get("video", own_video if "frame" in row else row.get("row", own_video))
        if (video := _label(named)) is None:
            raise DataError(f"{where} has no video_id. Give each caption its video's id")
        person, texts = _label(row.get("person")), _texts(row.get("text"), where)
        start, end = caption_range(*(_seconds(row.get(side), where) for side in ("start", "end")))
        if not 0 <= start < end:
            raise DataError(
                f"{where} runs from {start:g} to {end:g} s. Give seconds from the start of the "
                "video, with the end after the start, or leave both empty for the whole video"
            )
        if (of_tracks or "frame" in row) and (start, end) == (0, math.inf):
            if not any(texts):  # a table of frames may say its caption in one row only
                continue
            if of_frames.setdefault((video, person), texts) != texts:
                raise DataError(
                    f"{where}: the caption of {video!r} changes from one frame or time to another. "
                    "Give a table with a row for each caption, and its start and end in seconds"
                )
        captions |= dict.fromkeys(Caption(video, text, start, end, person) for text in texts)
    return list(captions)


@lru_cache(maxsize=64)
def _roles(names: tuple[str, ...]) -> dict[str, str]:
    spelled = [simple_name(name) for name in names]
    if not set(spelled).intersection(_NAMES["text"]):
        return {}
    roles = {}
    for role, choices in _NAMES.items():
        if found := next((choice for choice in choices if choice in spelled), None):
            if spelled.count(found) > 1:
                raise DataError(f"it has two columns named {found!r}. Keep one")
            roles[names[spelled.index(found)]] = role
    if not {"start", "end"} <= set(roles.values()):
        for name in names:
            if name not in roles and _OTHER_RANGE.fullmatch(simple_name(name)):
                raise DataError(
                    f"its column {name!r} looks like a range. "
                    "Give ranges in seconds, in columns named start and end"
                )
        if "start" in roles.values() and any(name.startswith("duration") for name in spelled):
            raise DataError("it has a start and a duration. Add a column `end`, in seconds")
    return roles


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _label(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():  # a data frame's ids, once one is missing
        value = int(value)
    return None if _is_blank(value) else str(value).strip() or None


def _texts(value: Any, where: str) -> list[str]:
    texts = [
        "" if _is_blank(each) else each for each in (value if type(value) is list else [value])
    ]
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise DataError(f"{where}: the caption {wrong[0]!r:.60} is not text. Save it as a string")
    return texts


def _seconds(value: Any, where: str) -> float:
    if _is_blank(value):
        return math.nan
    text = str(value).strip()
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    if ":" in text:
        raise DataError(f"{where}: {text[:40]!r} is not a time. Give seconds, or h:mm:ss")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise DataError(
            f"{where}: {text!r} could be thousands or a decimal. Write it without a comma"
        )
    return float(parse_numbers([text], lambda _: where)[0])
