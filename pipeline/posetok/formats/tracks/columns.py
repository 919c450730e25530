"""Which column of a table is the video id, the frame number, the time and so on."""

import re

from posetok.errors import DataError
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.table import Table
from posetok.formats.tracks.text import simple_name

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6}
# Column names that need no setting, as `simple_name` spells them. The first that is there wins.
COLUMNS = {
    "video": ("videoid", "video", "videoname", "clipid", "clip", "sequence"),
    "row": ("id", "name"),  # the video id, where a row is a video
    "person": ("personid", "trackid", "person"),
    "frame": (
        *("frame", "frameid", "frameidx", "frameindex", "framenumber", "framenum", "frameno"),
        *("frames", "frameids", "frameindices", "framenumbers"),
    ),
    "time": tuple(
        name + unit
        for name in ("time", "times", "timestamp", "timestamps", "t")
        for unit in ("", "s", "sec", "seconds", "ms", "msec", "us")
    ),
    "confidence": ("confidence", "confidences", "conf", "keypointscores", "scores", "visibility"),
    "presence": ("presence",),
    "fps": ("fps", "framerate"),
}
FRAME_MARKS = {*COLUMNS["frame"], *COLUMNS["time"]}
_KNOWN = {name for names in COLUMNS.values() for name in names}


def find_column(table: Table, role: str, settings: SourceSettings, depth: int = 0) -> str | None:
    """The column with this role, whose values are lists nested `depth` deep."""
    if chosen := _chosen(role, settings):
        if chosen not in table.columns:
            raise DataError(
                f"source.{role}_key is {chosen!r}, but the columns at {table.place_name} "
                f"{table.places[0]} are {', '.join(list(table.columns)[:30])}"
            )
        return chosen
    names = {simple_name(name): name for name in table.columns}
    known = (names[name] for name in COLUMNS[role] if name in names)
    return next((name for name in known if len(table.shape(name)) == depth), None)


def only_known_columns(table: Table, settings: SourceSettings) -> Table:
    chosen = {_chosen(role, settings) for role in COLUMNS}
    names = [name for name in table.columns if name in chosen or simple_name(name) in _KNOWN]
    return Table({name: table.columns[name] for name in names}, table.places, table.place_name)


def ticks_per_second(time_column: str, settings: SourceSettings) -> float:
    stated = re.search(r"(?:^t|times?|stamps?|[\W_])(ms|us)(?:ec)?\W*$", time_column.lower())
    return _PER_SECOND[settings.time_units or (stated[1] if stated else "s")]


def _chosen(role: str, settings: SourceSettings) -> str | None:
    return getattr(settings, f"{role}_key", None)
