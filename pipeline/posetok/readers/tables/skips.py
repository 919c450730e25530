"""Columns that may be a clock, though their names mean something else too often to rely on.

They place no row and refuse no file. One that rises evenly and then jumps gives a warning.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from posetok.readers.settings import SourceSettings
from posetok.readers.tables.table import Table
from posetok.readers.text import simple_name

_AS_TIME = "If it is the video's time, give --set 'source.time_key={}'"
_AS_FRAMES = "If it numbers the frames, give --set 'source.frame_key={}'"
_ADVICE = {
    **dict.fromkeys(("sec", "secs", "second"), _AS_TIME),
    **dict.fromkeys(("sample", "samples", "step", "timestep", "tick"), _AS_FRAMES),
    "timecode": "Save {} as frame numbers or seconds, and name that column with "
    "--set source.frame_key=… or source.time_key",
}
_TIMECODE = re.compile(r"(\d\d?):(\d\d):(\d\d(?:\.\d{1,9})?)(?:([:;])(\d{1,3}))?")
_JUMP = 1.75  # times the step before
_EVEN_STEPS = 3  # in a row, before a column is taken for a clock


@dataclass
class _Clock:
    last: tuple[float, int] | None = None  # the value, and a timecode's frames
    step: float = 0
    even_steps: int = 0
    rate: int = 1  # a timecode's frames in a second, as far as seen

    def jumps_to(self, label: str) -> bool:
        last, self.last = self.last, self._read(label)
        if last is None or self.last is None:
            return False
        step = (self.last[0] - last[0]) * self.rate + self.last[1] - last[1]
        jumps = self.even_steps >= _EVEN_STEPS and step > _JUMP * self.step
        self.even_steps = self.even_steps + 1 if abs(step - self.step) < step / 4 else 0
        self.step = step
        return jumps

    def _read(self, label: str) -> tuple[float, int] | None:
        if match := _TIMECODE.fullmatch(label):
            minutes, frames = 60 * int(match[1]) + int(match[2]), int(match[5] or 0)
            self.rate = max(self.rate, frames + 1)
            if match[4] == ";":  # drop-frame timecode leaves out numbers, not frames
                frames -= (4 if self.rate > 30 else 2) * (minutes - minutes // 10)
            return 60 * minutes + float(match[3]), frames
        try:
            return float(label.replace(",", ".")), 0
        except ValueError:
            return None


class Skips:
    """Watches one file's tables, for each of the videos and people that it is known to hold."""

    def __init__(self, settings: SourceSettings) -> None:
        is_undeclared = settings.frame_key is None and settings.time_key is None
        self._watched = set(_ADVICE if is_undeclared else ())
        self._clocks: dict[Hashable, _Clock] = {}

    def warnings(self, table: Table, owners: Sequence[Hashable]) -> Iterator[str]:
        """At most one for each column of the file."""
        for name in table.columns:
            if (kind := simple_name(name)) not in self._watched or table.shape(name):
                continue
            for row, (owner, cell) in enumerate(zip(owners, table.labels(name), strict=True)):
                if self._clocks.setdefault((name, owner), _Clock()).jumps_to(cell or ""):
                    self._watched.remove(kind)
                    yield (
                        f"{table.where(row, name)} jumps to {cell}, so rows may be left out, but "
                        f"they are read as consecutive frames. {_ADVICE[kind].format(name)}"
                    )
                    break
