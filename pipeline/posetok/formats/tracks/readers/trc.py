"""TRC marker files, as Pose2Sim, OpenCap and OpenSim write them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.tracks import limits
from posetok.formats.tracks.arrays.stored import damaged
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings, parse_rate
from posetok.formats.tracks.text import parse_numbers, simple_name, text_lines
from posetok.pose.track import Units

_UNITS: dict[str, Units] = {
    **{"m": "m", "meters": "m", "metres": "m"},
    **{"cm": "cm", "mm": "mm", "millimeters": "mm", "millimetres": "mm"},
}
_HEADER_WITHIN_LINES = 50
Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class _Header:
    fps: float
    units: Units
    frames: int | None
    start_frame: str
    markers: tuple[str, ...]


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    lines = _lines(path)
    header = _header(lines)
    count = len(header.markers)
    marks, blocks = [np.empty((0, 2))], []
    at_origin = np.ones(count, bool)
    while batch := list(islice(lines, limits.BLOCK_VALUES // (3 * count))):
        values = _values(batch, 2 + 3 * count)
        marks.append(values[:, :2].copy())
        with np.errstate(over="ignore"):
            blocks.append(values[:, 2:].astype(np.float32).reshape(-1, count, 3))
        at_origin &= ~np.nan_to_num(blocks[-1]).any(axis=(0, 2))
        limits.check_limit(sum(map(len, marks)), limits.MAX_FRAMES, "frames in one video")
    for block in blocks:  # zeros stand for a lost marker, unless the data is centred on it
        block[~block.any(axis=2) & ~at_origin] = np.nan
    frames, times = np.concatenate(marks).T
    yield Clip(
        (len(frames), count, 3),
        (blocks.pop(0) for _ in range(len(blocks))),
        names=header.markers,
        times=_times(frames, times, header),
        units=header.units,
        fps=header.fps,
        stated_frames=header.frames,
    )


def contents(path: Path) -> list[str]:
    lines = _lines(path)
    header = _header(lines)
    return [
        f"TRC: {sum(1 for _ in lines)} frames at {header.fps:g} fps, in {header.units}",
        f"{len(header.markers)} markers: {', '.join(header.markers)}",
    ]


def _lines(path: Path) -> Lines:
    """Numbered lines, without blank ones and the row of X1, Y1, Z1."""
    for number, line in enumerate(text_lines(path), 1):
        if line.strip() and not line.lstrip('\t "').upper().startswith("X1"):
            yield number, line


def _cells(line: str) -> list[str]:
    cells = line.split("\t") if "\t" in line else line.split()
    return [cell.strip().strip('"') for cell in cells] if '"' in line else cells


def _header(lines: Lines) -> _Header:
    above: list[list[str]] = []
    for _, line in islice(lines, _HEADER_WITHIN_LINES):
        cells = [cell.strip() for cell in _cells(line) if cell.strip()]
        if cells and simple_name(cells[0]) == "frame" and len(above) >= 2:
            break
        above.append(" ".join(cells).split())
    else:
        raise DataError("expected a TRC header: DataRate and Units, their values, and then Frame#")
    fields = dict(zip(map(simple_name, above[-2]), above[-1], strict=False))
    try:
        fps = parse_rate(fields.get("datarate", "").replace(",", "."))
    except ValueError as error:
        raise DataError(f"the header's DataRate: {error}") from error
    if (units := fields.get("units", "").lower()) not in _UNITS:
        raise DataError(f"the header's Units is {units!r}, but expected m, cm or mm")
    if len(cells) < 3:
        raise DataError("the header names no markers")
    limits.check_limit(len(cells) - 2, limits.MAX_POINTS, "markers")
    markers = tuple(name.rpartition(":")[2] for name in cells[2:])  # Vicon adds "Subject:"
    frames = int(fields["numframes"]) if fields.get("numframes", "").isdecimal() else None
    return _Header(fps, _UNITS[units], frames, fields.get("origdatastartframe", ""), markers)


def _values(batch: list[tuple[int, str]], width: int) -> NDArray[np.float64]:
    cells: list[str] = []
    for number, line in batch:
        row = _cells(line)
        if any(cell.strip() for cell in row[width:]):
            raise DataError(f"line {number} has more than the {width} values that the header names")
        if len(row) < width and not (line.endswith("\n") and "\t" in line):
            raise damaged(f"line {number} has {len(row)} of {width} values")
        cells += row[:width] + [""] * (width - len(row))  # writers leave off trailing lost markers
    values = parse_numbers(cells, lambda index: f"line {batch[index // width][0]}")
    return values.reshape(-1, width)


def _times(frames: NDArray, times: NDArray, header: _Header) -> NDArray[np.float64]:
    """Seconds from the video's start, free of the Time column's rounding."""
    if not len(frames) or not np.isfinite(times + frames).all():
        return times
    counted = (frames - frames[0]) / header.fps
    if np.abs(times - times[0] - counted).max() > max(0.5 / header.fps, 0.011):
        return times
    start = np.round(times[0] * header.fps)
    # Older Pose2Sim calls the video's first frame 1, and puts it at 1 / fps.
    if start == frames[0] and (start == 1 or header.start_frame == f"{start - 1:.0f}"):
        start -= 1
    return (start + frames - frames[0]) / header.fps
