"""TRC marker files, as Pose2Sim, OpenCap and OpenSim write them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings, parse_rate, stated_rate
from posetok.readers.tables.columns import settle_marks
from posetok.readers.tables.delimited import (
    HEADER_WITHIN_LINES,
    Header,
    Lines,
    csv_tables,
    numbered_lines,
)
from posetok.readers.tables.gather import narrowed
from posetok.readers.tables.points import subjects
from posetok.readers.tables.table import Stated
from posetok.readers.text import length_unit, simple_name
from posetok.store.blocks import damaged

_FRAME_AND_TIME = re.compile(r'[\s"]*frame\W*?[\s"]+time(?: ?\(s\))?(?=[\s"]|$)', re.IGNORECASE)
_SPACES_BETWEEN = re.compile(r"(?<=\S) +(?=\S)")


class _Rates(NamedTuple):
    fps: float | None  # None if its DataRate is 0
    other_rates: list[float]  # of the camera and of the original data
    start_frame: str


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    lines = numbered_lines(path)
    markers, header, rates = _header(lines, settings)
    marks, blocks = [np.empty((0, 2))], []
    at_origin = np.ones(len(markers), bool)
    for table in csv_tables(_with_tabs(lines, len(header.names)), header, header.names[2:]):
        values = np.stack([table.numbers(name) for name in header.names], axis=1)
        marks.append(values[:, :2].copy())
        blocks.append(narrowed(values[:, 2:].reshape(len(table), -1, 3)))
        at_origin &= ~np.nan_to_num(blocks[-1]).any(axis=(0, 2))
        limits.check_frames(sum(map(len, marks)))
    for block in blocks:  # zeros stand for a lost marker, unless the data is centred on it
        block[~block.any(axis=2) & ~at_origin] = np.nan
    frames, times = np.concatenate(marks).T
    for subject, own in (subjects(markers) or {"": list(range(len(markers)))}).items():
        clip = Clip(
            (len(frames), len(own), 3),
            [block[:, own] for block in blocks] if subject else blocks,
            suffix=subject and f"_{subject.lower()}",
            names=tuple(markers[index].rpartition(":")[2] for index in own),  # after "Subject:"
            units=header.stated.units,
            stated_frames=header.stated.frames,
        )
        yield _timed(clip, frames, times, rates, settings)


def contents(path: Path) -> list[str]:
    lines = numbered_lines(path)
    markers, header, rates = _header(lines, SourceSettings())
    frames = sum(line.lstrip(' "')[:1].isdigit() for _, line in lines)
    rate = f"at {rates.fps:g} fps" if rates.fps else "with a DataRate of 0"
    return [
        f"TRC: {frames} frames {rate}, in {header.stated.units}",
        f"{len(markers)} markers: {', '.join(markers)}",
    ]


def _header(lines: Lines, settings: SourceSettings) -> tuple[list[str], Header, _Rates]:
    """Writers part its cells by tabs or spaces, and some by both in one line."""
    above: list[list[str]] = []
    for number, line in islice(lines, HEADER_WITHIN_LINES):  # noqa: B007
        if start := len(above) >= 2 and _FRAME_AND_TIME.match(line):
            break
        above += filter(None, [line.replace('"', " ").split()])
    else:
        raise DataError("expected a TRC header: DataRate and Units, their values, and then Frame#")
    fields = dict(zip(map(simple_name, above[-2]), above[-1], strict=False))
    rate = fields.get("datarate", "").replace(",", ".")
    is_zero = re.fullmatch(r"0+\.?0*", rate)
    fps = None if is_zero else stated_rate(rate, "the header's DataRate", settings)
    other_rates = []
    for name in ("camerarate", "origdatarate"):
        with suppress(ValueError):
            other_rates.append(parse_rate(fields.get(name, "").replace(",", ".")))
    if not (units := length_unit(fields.get("units", ""))):
        raise DataError(f"the header's Units is {fields.get('units')!r}, but expected m, cm or mm")
    rest = line[start.end() :].replace('"', " ").strip()
    markers = [name.strip() for name in rest.split("\t" if "\t" in rest else None) if name.strip()]
    if not markers:
        raise DataError("the header names no markers")
    limits.check_limit(len(markers), limits.MAX_POINTS, "markers")
    frames = int(count) if (count := fields.get("numframes", "")[:12]).isdecimal() else None
    names = ("frame", "time", *(f"{axis}{n + 1}" for n in range(len(markers)) for axis in "XYZ"))
    header = Header(number, "\t", names, stated=Stated(units, frames=frames), short_rows=True)
    return markers, header, _Rates(fps, other_rates, fields.get("origdatastartframe", ""))


def _with_tabs(lines: Lines, width: int) -> Lines:
    """The rows, with tabs between their cells, and without the row of axes."""
    for number, line in lines:
        if re.match(r'[\s"]*[Xx]\d*[\s"]', line):
            continue
        # Spaces cannot show which markers are left out.
        if "\t" not in line and line.strip()[:1].isdigit() and len(line.split()) < width:
            raise damaged(f"line {number} has {len(line.split())} of {width} values")
        yield number, _SPACES_BETWEEN.sub("\t", line) if " " in line else line


def _timed(
    clip: Clip, frames: NDArray, times: NDArray, header: _Rates, settings: SourceSettings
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
