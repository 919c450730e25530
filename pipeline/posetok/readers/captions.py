"""Captions: sentences that say what happens in a video, or in a range of it."""

import math
import re
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from posetok.errors import DataError, reading
from posetok.readers.keys import named
from posetok.readers.tables.csv import Line, csv_tables, first_lines
from posetok.readers.tables.records import record_tables
from posetok.readers.text import numbered_lines, parse_numbers, simple_name, text_lines

_TABLES = {".csv", ".tsv", ".jsonl", ".parquet"}
_ROLES = ("text", "video", "file", "row", "person", "frame", "time", "start", "end")
_OTHER_RANGE = re.compile(
    r"(start|begin|end|stop)(frame|time|ms|milli|idx|index).*|(frame|time|t)(start|begin|end|stop)"
)
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


class Caption(NamedTuple):
    video_id: str
    text: str
    start: float = 0.0  # seconds on the video's timeline
    end: float = math.inf
    person: str | None = None  # None means each of the video's people


class _NoCaptionsError(DataError):
    """The table has no column of captions."""


def read_captions(path: Path, videos: Container[str] = ()) -> list[Caption]:
    """A table that names no video is about the one among `videos` that it is named after."""
    if (path / "texts").is_dir():  # the whole of HumanML3D, with its lists of ids
        path /= "texts"
    captions: list[Caption] = []
    for file, name in _caption_files(path) if path.is_dir() else [(path, path.stem)]:
        with reading(file):
            # A spreadsheet saves tab-separated text as .txt too.
            lines = filter(str.strip, text_lines(file))
            if file.suffix.lower() == ".txt" and (file != path or next(lines, "").count("#") >= 3):
                captions += _humanml3d_captions(file, name)
            else:
                captions += _table_captions(file, name if name in videos else None)
    return captions


def own_captions(inputs: Iterable[tuple[Path, str]]) -> list[Caption]:
    """Those in the text columns of tracks' files. Each file comes with its video's id."""
    captions: list[Caption] = []
    for path, video_id in inputs:
        if path.suffix.lower() in _TABLES:
            with reading(path), suppress(_NoCaptionsError):
                captions += _table_captions(path, video_id, of_tracks=True)
    return captions


def _caption_files(folder: Path) -> list[tuple[Path, str]]:
    """The folder's texts or else its tables, each with its name as a video id."""
    names = (path.relative_to(folder) for path in folder.rglob("*"))
    visible = sorted(name for name in names if not any(part[0] == "." for part in name.parts))
    for suffixes in {".txt"}, _TABLES:
        if found := [name for name in visible if name.suffix.lower() in suffixes]:
            return [(folder / name, name.with_suffix("").as_posix()) for name in found]
    raise DataError(f"{folder} holds no .txt, CSV, JSONL or Parquet file of captions")


def _humanml3d_captions(path: Path, video_id: str) -> Iterator[Caption]:
    for number, line in numbered_lines(path):
        if "#" in (line := line.strip()):
            try:
                # From the right, since a caption may hold a # of its own.
                text, _, *times = line.rsplit("#", 3)
                start, end = (float(time.strip().replace(",", ".") or "nan") for time in times)
            except ValueError:
                raise DataError(
                    f"line {number} is not caption#tags#start#end: {line[:80]!r}. "
                    "End it with #0#0 if it describes the whole clip"
                ) from None
            yield Caption(video_id, text, *_caption_range(start, end))
        elif line:
            yield Caption(video_id, line)


def _caption_range(start: float, end: float) -> tuple[float, float]:
    """NaN leaves that side open, and 0 to 0 is HumanML3D's way to say the whole clip."""
    start = 0.0 if math.isnan(start) else start
    return start, math.inf if math.isnan(end) or start == end == 0 else end


def _table_captions(path: Path, own_video: str | None, of_tracks: bool = False) -> list[Caption]:
    """A row that repeats another adds nothing. `own_video` stands in for a column of video ids."""
    captions: dict[Caption, None] = {}
    of_frames: dict[tuple[str, str | None], list[str]] = {}
    for where, row, (start, end) in _rows(path):
        # `id` and `name` are the video's only where a row is not a frame.
        is_frame = "frame" in row or "time" in row
        implied = own_video if is_frame else row.get("row", own_video)
        if (video := row.get("video", implied or row.get("file"))) is None:
            raise DataError(f"{where} has no video_id. Give each caption its video's id")
        person, texts = row.get("person"), _texts(row.get("text"), where)
        if not 0 <= start < end:
            raise DataError(
                f"{where} runs from {start:g} to {end:g} s. Give seconds from the start of the "
                "video, with the end after the start, or leave both empty for the whole video"
            )
        if (of_tracks or is_frame) and (start, end) == (0, math.inf):
            if not any(texts):  # a table of frames may say its caption in one row only
                continue
            if of_frames.setdefault((video, person), texts) != texts:
                raise DataError(
                    f"{where}: the caption of {video!r} changes from one frame or time to another. "
                    "Give a table with a row for each caption, and its start and end in seconds"
                )
        captions |= dict.fromkeys(Caption(video, text, start, end, person) for text in texts)
    return list(captions)


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any], tuple[float, float]]]:
    """Where each row stands, its values by role, and its range."""
    roles: dict[str, str] = {}
    point = "."  # the decimal mark
    if path.suffix.lower() in (".json", ".jsonl", ".parquet"):
        tables = record_tables(path, wanted=_roles)
    else:
        # A title such as "Caption" is no header.
        lines = first_lines(numbered_lines(path))
        widest = max(lines, key=lambda line: len(line.filled), default=Line(0, "", ()))
        line = next((n for n in lines if n.filled[1:] and named(n.cells, "text")), widest)
        roles, header = _roles(line.cells), line.as_header()
        header.short_rows, point = True, "," if line.delimiter == ";" else "."
        tables = csv_tables(numbered_lines(path), header, (), roles.__contains__)
    for table in tables:
        roles = _roles(table.columns) if named(table.columns, "text") or not roles else roles
        read = {r: table.values(n) if r == "text" else table.labels(n) for n, r in roles.items()}
        for place, *values in zip(table.places, *read.values(), strict=True):
            where, row = f"{table.place_name} {place}", dict(zip(read, values, strict=True))
            times = [(row.pop(side, "") or "").replace(point, ".") for side in ("start", "end")]
            if any(row.values()):  # or else it holds the units
                yield where, row, _caption_range(*(_seconds(text, where) for text in times))


def _roles(names: Collection[str]) -> dict[str, str]:
    """The role of each column that has one."""
    roles = {found[0]: role for role in _ROLES if (found := named(names, role))}
    if "text" not in roles.values():
        raise _NoCaptionsError(
            f"it has no column `text` or `caption`, only {str(list(names))[:200]}. Give CSV, JSONL "
            "or Parquet with the columns video_id and text, and start and end if it has ranges"
        )
    spelled, sides = list(map(simple_name, names)), {"start", "end"} & set(roles.values())
    for name, simple in zip(names, spelled, strict=True):
        if roles.get(name) not in (None, "frame", "time") and spelled.count(simple) > 1:
            raise DataError(f"it has two columns named {simple!r}. Keep one")
        is_length = "start" in sides and simple.startswith("duration")
        if name not in roles and len(sides) < 2 and (is_length or _OTHER_RANGE.fullmatch(simple)):
            raise DataError(
                f"its column {name!r} looks like a range. "
                "Give ranges in seconds, in columns named start and end"
            )
    return roles


def _texts(value: Any, where: str) -> list[str]:
    items = value if type(value) is list else [value]
    texts = ["" if each is None or each != each else each for each in items]
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise DataError(f"{where}: the caption {wrong[0]!r:.60} is not text. Save it as a string")
    return [text.strip() for text in texts]


def _seconds(text: str, where: str) -> float:
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    if ":" in text or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise DataError(f"{where}: {text[:40]!r} is unclear. Give seconds as in 1.5, or h:mm:ss")
    return float(parse_numbers([text], lambda _: where)[0])
