"""Which column or array is the video id, the frame number, the time and so on."""

import re
from collections.abc import Collection
from functools import lru_cache

from posetok.errors import DataError
from posetok.readers.settings import SourceSettings
from posetok.readers.text import simple_name

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPELLED_UNITS = {"milli": "ms", "micro": "us", "nano": "ns"}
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
# Names that only suggest a role. They come after those above, and marks.py tests their values.
_SOURCE = "(?:video|source|src|orig|original|abs|absolute|rel|relative|current|camera|cam|device)"
_LOOSE = {
    "frame": re.compile(
        rf"{_SOURCE}?(?:frame|frm)(?:n|num|number|no|nr|id|idx|ind|index|counter)?"
        r"|(?:f|img|image)(?:num|number|no|nr|idx|index)|nframe|syncindex"
    ),
    "time": re.compile(
        rf"(?:{_SOURCE}|elapsed|system|sensor|frame|capture|unix|epoch|utc|playback|pts|date)?"
        r"(?:time|timestamp|stamp|ts|elapsed|epoch|timeelapsed|(?<=elapsed))"
        r"(?:in)?(?:(?:[muµn]|milli|micro|nano)?(?:s|secs?|seconds?))?"
        r"|posmsec|millis|(?:milli|micro|nano)seconds"
    ),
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
    loose = [name for name in free.values() if _loose_role(name) == role] if role in _LOOSE else []
    return [free[name] for name in COLUMNS[role] if name in free] + sorted(loose)


def is_loose(name: str | None, settings: SourceSettings) -> bool:
    """Whether a column was taken for frames or times on a name that only suggests it."""
    return bool(name and _loose_role(name) and name not in (settings.frame_key, settings.time_key))


def marks_frames(name: str) -> bool:
    return simple_name(name) in FRAME_MARKS or _loose_role(name) is not None


def has_role(name: str, settings: SourceSettings) -> bool:
    chosen = any(name == _chosen(role, settings) for role in COLUMNS)
    return chosen or simple_name(name) in _KNOWN or marks_frames(name)


def ticks_per_second(time_column: str, settings: SourceSettings) -> float:
    name = time_column.lower().replace("µ", "u")
    stated = re.search(r"(?:^t|times?|stamps?|elapsed|epoch|ts|[\W_])(ms|us|ns)(?:ecs?)?\W*$", name)
    spelled = next((unit for word, unit in _SPELLED_UNITS.items() if f"{word}s" in name), "s")
    return _PER_SECOND[settings.time_units or (stated[1] if stated else spelled)]


@lru_cache(maxsize=1 << 14)
def _loose_role(name: str) -> str | None:
    simple = simple_name(name)
    roles = (role for role, pattern in _LOOSE.items() if pattern.fullmatch(simple))
    return None if simple in _KNOWN else next(roles, None)


def _chosen(role: str, settings: SourceSettings) -> str | None:
    return getattr(settings, f"{role}_key", None)
