"""TRC marker files, as Pose2Sim, OpenCap and OpenSim write them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.keys import Marks, with_marks
from posetok.readers.settings import SourceSettings, parse_rate, stated_rate
from posetok.readers.tables.columns import by_subject
from posetok.readers.tables.csv import HEADER_WITHIN_LINES, Header, csv_tables
from posetok.readers.tables.rows import narrowed
from posetok.readers.text import Lines, length_unit, numbered_lines, simple_name
from posetok.store.blocks import damaged

_FRAME_AND_TIME = re.compile(r'[\s"]*frame\W*?[\s"]+time(?: ?\(s\))?(?=[\s"]|$)', re.IGNORECASE)
_SPACES_BETWEEN = re.compile(r"(?<=\S) +(?=\S)")


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    lines = numbered_lines(path)
    markers, header, fields = _header(lines)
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
    fps, timing = _timing(frames, times, fields, settings)
    clip = Clip((len(frames), len(markers), 3), blocks, names=(*markers,), fps=fps, **header.stated)
    for own in by_subject(with_marks(clip, timing, settings)):
        yield replace(own, names=tuple(name.rpartition(":")[2] for name in own.names or ()))


def contents(path: Path) -> list[str]:
    markers, _, fields = _header(lines := numbered_lines(path))
    frames = sum(line.lstrip(' "')[:1].isdigit() for _, line in lines)
    return [
        f"TRC: {frames} frames at {fields.get('datarate')} fps, in {fields['units']}",
        f"{len(markers)} markers: {', '.join(markers)}",
    ]


def _header(lines: Lines) -> tuple[list[str], Header, dict[str, str]]:
    """Its markers, columns and fields. Cells are parted by tabs or spaces, or by both in a line."""
    above: list[list[str]] = []
    for _, line in islice(lines, HEADER_WITHIN_LINES):
        if start := len(above) >= 2 and _FRAME_AND_TIME.match(line):
            break
        above += filter(None, [line.replace('"', " ").replace(",", ".").split()])
    else:
        raise DataError("expected a TRC header: DataRate and Units, their values, and then Frame#")
    fields = dict(zip(map(simple_name, above[-2]), above[-1], strict=False))
    if not (units := length_unit(fields.get("units", ""))):
        raise DataError(f"the header's Units is {fields.get('units')!r}, but expected m, cm or mm")
    rest = line[start.end() :].replace('"', " ").strip()
    markers = [name.strip() for name in rest.split("\t" if "\t" in rest else None) if name.strip()]
    if not markers:
        raise DataError("the header names no markers")
    limits.check_limit(len(markers), limits.MAX_POINTS, "markers")
    frames = int(count) if (count := fields.get("numframes", "")[:12]).isdecimal() else None
    names = ["frame", "time", *(f"{axis}{n + 1}" for n in range(len(markers)) for axis in "XYZ")]
    stated = {"units": units, "stated_frames": frames}
    return markers, Header(0, "\t", names, short_rows=True, stated=stated), fields


def _with_tabs(lines: Lines, width: int) -> Lines:
    """The rows, with tabs between their cells, and without the row of axes."""
    for number, line in lines:
        if re.match(r'[\s"]*[Xx]\d*[\s"]', line):
            continue
        # Spaces cannot show which markers are left out.
        if "\t" not in line and line.strip()[:1].isdigit() and len(line.split()) < width:
            raise damaged(f"line {number} has {len(line.split())} of {width} values")
        yield number, _SPACES_BETWEEN.sub("\t", line) if " " in line else line


def _timing(
    frames: NDArray, times: NDArray, fields: dict[str, str], settings: SourceSettings
) -> tuple[float | None, Marks]:
    """The rate, and times that are free of the Time column's rounding."""
    rate, others = fields.get("datarate", ""), []
    is_zero = re.fullmatch(r"0+\.?0*", rate)
    stated = None if is_zero else stated_rate(rate, "the header's DataRate", settings)
    for name in ("camerarate", "origdatarate"):
        with suppress(ValueError):
            others.append(parse_rate(fields.get(name)))
    if stated is None and not np.nan_to_num(times[1:] - times[:1], posinf=0).any():
        # A writer that had no rate could not fill in the times either.
        fps = None if settings.fps or settings.fps_json else next(iter(others), None)
        return fps, {"frame": ("", frames - min(1, frames.min(initial=1)))}
    rates = [stated] if stated else [*others, settings.fps]
    for fps in filter(None, rates) if len(frames) and np.isfinite(times + frames).all() else ():
        if np.abs(times - times[0] - (frames - frames[0]) / fps).max() <= max(0.5 / fps, 0.011):
            start = np.round(times[0] * fps) if times[0] <= limits.MAX_SECONDS else 0
            # Older Pose2Sim calls the video's first frame 1, and puts it at 1 / fps.
            is_late = start == 1 or fields.get("origdatastartframe") == f"{start - 1:.0f}"
            start -= is_late and start == frames[0]
            return fps, {"time": ("", (start + frames - frames[0]) / fps)}
    return stated, {"time": ("", times)}
