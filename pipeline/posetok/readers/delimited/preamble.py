"""What capture programs write above their table: the rate, the unit, the number of frames."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from posetok.readers.delimited.header import Line
from posetok.readers.settings import parse_rate
from posetok.readers.tables.table import Stated
from posetok.readers.text import length_unit, simple_name

# Vicon puts each table under one of these titles, with its rate on the next line.
MARKER_SECTION = "trajectories"
VICON_SECTIONS = (MARKER_SECTION, "devices", "modeloutputs", "joints", "segments")
_RATES = ("exportframerate", "frequency", "framerate", "fps", "samplerate")
_COUNTS = ("totalexportedframes", "noofframes", "frames")


def vicon_section(lines: Sequence[Line]) -> str | None:
    """The last title among these lines."""
    titles = (simple_name(line.cells[0]) for line in reversed(lines) if line.cells)
    return next((title for title in titles if title in VICON_SECTIONS), None)


def stated_above(lines: Sequence[Line]) -> Stated:
    """Reads Vicon's title and rate, and the pairs of a name and a value that others write."""
    pairs = {simple_name(key): value for line in lines for key, value in pairwise(line.cells)}
    rate = next((pairs[key] for key in _RATES if key in pairs), "")
    for title, below in pairwise(line for line in lines if line.filled):
        if simple_name(title.filled[0]) in VICON_SECTIONS:
            rate = below.filled[0]
    fps = None
    with suppress(ValueError):
        fps = parse_rate(rate.lower().removesuffix("hz").replace(",", "."))
    count = next((pairs[key] for key in _COUNTS if key in pairs), "")
    counts_from_one = vicon_section(lines) is not None or "noofmarkers" in pairs  # or Qualisys
    return Stated(
        units=length_unit(pairs.get("lengthunits") or pairs.get("units", "")),
        fps=fps,
        frames=int(count) if count.isdecimal() and len(count) < 10 else None,
        first_frame=1 if counts_from_one else None,
        zeros_are_lost=counts_from_one,
    )
