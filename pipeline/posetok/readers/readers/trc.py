"""TRC marker files, as Pose2Sim, OpenCap and OpenSim write them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.mapping import people
from posetok.errors import DataError
from posetok.pose.track import Units
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.tables.marks import settle_marks
from posetok.readers.text import length_unit, parse_numbers, simple_name, text_lines
from posetok.store.damage import damaged

_AXIS_ROW = re.compile(r'[\t "]*[Xx]\d*(?:[\s"]|$)')
_HEADER_WITHIN_LINES = 50
Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class _Header:
    fps: float | None  # None if its DataRate is 0
    other_rates: list[float]  # of the camera and of the original data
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
    clip = Clip(
        (len(frames), count, 3),
        (blocks.pop(0) for _ in range(len(blocks))),
        names=tuple(name.rpartition(":")[2] for name in header.markers),  # Vicon adds "Subject:"
        warnings=_other_people(header.markers),
        units=header.units,
        stated_frames=header.frames,
    )
    yield _timed(clip, frames, times, header, settings)


def contents(path: Path) -> list[str]:
    lines = _lines(path)
    header = _header(lines)
    rate = f"at {header.fps:g} fps" if header.fps else "with a DataRate of 0"
    return [
        f"TRC: {sum(1 for _ in lines)} frames {rate}, in {header.units}",
        f"{len(header.markers)} markers: {', '.join(header.markers)}",
    ]


def _other_people(markers: tuple[str, ...]) -> tuple[str, ...]:
    subjects = (
        [prefix for prefix in people(markers) if ":" in prefix] if ":" in "".join(markers) else []
    )
    if len(subjects) < 2:
        return ()
    return (f"only the first of {', '.join(subjects)} is read. Export a file for each subject",)


def _lines(path: Path) -> Lines:
    """Numbered lines, without blank ones and the row of axes, however it numbers them."""
    for number, line in enumerate(text_lines(path), 1):
        if line.strip() and not _AXIS_ROW.match(line):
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
    rate = fields.get("datarate", "").replace(",", ".")
    try:
        fps = None if re.fullmatch(r"0+\.?0*", rate) else parse_rate(rate)
    except ValueError as error:
        raise DataError(f"the header's DataRate: {error}") from error
    other_rates = []
    for name in ("camerarate", "origdatarate"):
        with suppress(ValueError):
            other_rates.append(parse_rate(fields.get(name, "").replace(",", ".")))
    if not (units := length_unit(fields.get("units", ""))):
        raise DataError(f"the header's Units is {fields.get('units')!r}, but expected m, cm or mm")
    if len(cells) < 3:
        raise DataError("the header names no markers")
    limits.check_limit(len(cells) - 2, limits.MAX_POINTS, "markers")
    markers = tuple(cells[2:])
    frames = int(fields["numframes"]) if fields.get("numframes", "").isdecimal() else None
    return _Header(fps, other_rates, units, frames, fields.get("origdatastartframe", ""), markers)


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


def _timed(
    clip: Clip, frames: NDArray, times: NDArray, header: _Header, settings: SourceSettings
) -> Clip:
    """The clip with its rate, and with times that are free of the Time column's rounding."""
    if header.fps is None and not np.nan_to_num(times[1:] - times[:1], posinf=0).any():
        # A writer that had no rate could not fill in the times either.
        fps = None if settings.fps or settings.fps_json else next(iter(header.other_rates), None)
        return replace(clip, frames=frames - min(1, frames.min(initial=1)), fps=fps)
    rates = [header.fps] if header.fps else [*header.other_rates, settings.fps]
    fps = next((rate for rate in rates if rate and _ticks_at(rate, frames, times)), None)
    if fps is not None:
        start = np.round(times[0] * fps) if times[0] <= limits.MAX_SECONDS else 0
        # Older Pose2Sim calls the video's first frame 1, and puts it at 1 / fps.
        if start == frames[0] and (start == 1 or header.start_frame == f"{start - 1:.0f}"):
            start -= 1
        times = (start + frames - frames[0]) / fps
    return settle_marks(replace(clip, times=times, fps=header.fps or fps), None, None, settings)


def _ticks_at(fps: float, frames: NDArray, times: NDArray) -> bool:
    if not len(frames) or not np.isfinite(times + frames).all():
        return False
    counted = (frames - frames[0]) / fps
    return bool(np.abs(times - times[0] - counted).max() <= max(0.5 / fps, 0.011))
