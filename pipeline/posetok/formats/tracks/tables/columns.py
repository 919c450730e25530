"""Which column or array is the video id, the frame number, the time and so on."""

import re
from collections.abc import Collection

from posetok.errors import DataError
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.text import simple_name

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# Column names that need no setting, as `simple_name` spells them. The first that is there wins.
COLUMNS = {
    "video": ("videoid", "video", "videoname", "clipid", "clip", "sequence"),
    "row": ("id", "name"),  # the video id, where a row is a video
    "person": ("personid", "trackid", "person"),
    "frame": (
        *("frame", "frameid", "frameidx", "frameindex", "framenumber", "framenum", "frameno"),
        *("framenr", "frames", "frameids", "frameindices", "framenumbers", "frameidxs"),
        *("frameinds", "framenums"),
    ),
    "time": (
        *(
            name + unit
            for name in ("time", "times", "timestamp", "timestamps", "t")
            for unit in ("", "s", "sec", "seconds", "ms", "msec", "us", "ns")
        ),
        "seconds",
    ),
    "confidence": (
        "confidence",
        "confidences",
        "conf",
        "keypointscores",
        "scores",
        "score",
        "visibility",
    ),
    "presence": ("presence",),
    "fps": ("fps", "framerate"),
}
CONFIDENCE_NAMES = ("confidence", "visibility", "score", "conf", "likelihood", "vis", "v", "c")
FRAME_MARKS = {*COLUMNS["frame"], *COLUMNS["time"]}
_KNOWN = {name for names in COLUMNS.values() for name in names}


def column_choices(names: Collection[str], role: str, settings: SourceSettings) -> list[str]:
    """The names that may have this role, best first. One that the user chose must be there."""
    chosen = _chosen(role, settings)
    if chosen and chosen not in names:
        raise DataError(f"source.{role}_key is {chosen!r}, but there is only {list(names)[:30]}")
    if chosen is not None:
        return [chosen] if chosen else []
    taken = {_chosen(other, settings) for other in COLUMNS}
    free = {simple_name(name): name for name in names if name not in taken}
    return [free[name] for name in COLUMNS[role] if name in free]


def has_role(name: str, settings: SourceSettings) -> bool:
    return simple_name(name) in _KNOWN or any(name == _chosen(role, settings) for role in COLUMNS)


def ticks_per_second(time_column: str, settings: SourceSettings) -> float:
    stated = re.search(r"(?:^t|times?|stamps?|[\W_])(ms|us|ns)(?:ec)?\W*$", time_column.lower())
    return _PER_SECOND[settings.time_units or (stated[1] if stated else "s")]


def _chosen(role: str, settings: SourceSettings) -> str | None:
    return getattr(settings, f"{role}_key", None)
