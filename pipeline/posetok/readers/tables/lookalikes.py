"""Columns that may number the frames or tell videos apart, though their names do not say which.

Rows without frame numbers or times are read in order. That is wrong, with nothing to show for it,
if such a column reveals that rows were left out or that several videos were put together.
"""

from collections.abc import Hashable, Sequence

from posetok.errors import DataError
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.table import Table
from posetok.readers.text import simple_name

# "Unnamed: 0" and "__index_level_0__" are what pandas calls an index without a name.
COUNTERS = {"index", "idx", "unnamed0", "indexlevel0", "imageid", "framecount"}
_OWNERS = {
    *("id", "name", "file", "filename", "path", "filepath", "videopath", "videofile"),
    *("subject", "subjectid", "participant", "trial", "personidx", "personindex", "bodyid"),
}


class Lookalikes:
    """Watches one file's tables, for each of the videos and people that it is known to hold."""

    def __init__(self, settings: SourceSettings) -> None:
        self._watched = set(COUNTERS if settings.frame_key is None else ())
        if settings.video_key is None and settings.person_key is None:
            self._watched |= _OWNERS
        self._counts: dict[Hashable, tuple[int, int | None]] = {}  # last value and step
        self._labels: dict[Hashable, tuple[str | None, bool, bool]] = {}  # first, varies, recurs

    def check(self, table: Table, owners: Sequence[Hashable]) -> None:
        for name in table.columns:
            kind = simple_name(name)
            if kind in self._watched and not table.shape(name):
                check = self._check_labels if kind in _OWNERS else self._check_counter
                check(table, name, owners)

    def _check_counter(self, table: Table, name: str, owners: Sequence[Hashable]) -> None:
        for row, (owner, label) in enumerate(zip(owners, table.labels(name), strict=True)):
            if not (label and label.isdecimal() and len(label) < 20):
                continue
            value = int(label)
            last, step = self._counts.get((name, owner), (None, None))
            if last is not None and step not in (None, value - last):
                raise DataError(
                    f"{table.where(row, name)} goes from {last} to {value}, so rows may be left "
                    "out, and no column is named frame or time. If this one holds frame numbers, "
                    f"rename it or give --set 'source.frame_key={name}'; "
                    "--set source.frame_key= takes the rows as consecutive frames"
                )
            self._counts[name, owner] = value, None if last is None else value - last

    def _check_labels(self, table: Table, name: str, owners: Sequence[Hashable]) -> None:
        """A label of its own for each row, such as an image's name, tells no videos apart."""
        for row, (owner, label) in enumerate(zip(owners, table.labels(name), strict=True)):
            if label is None:
                continue
            first, varies, recurs = self._labels.get((name, owner), (None, False, False))
            varies, recurs = varies or first not in (None, label), recurs or label == first
            if varies and recurs:
                raise DataError(
                    f"{table.where(row, name)}: this column seems to tell several videos or people "
                    f"apart. If so, give --set 'source.video_key={name}' or source.person_key; "
                    "--set source.video_key= takes all rows as one video"
                )
            self._labels[name, owner] = first or label, varies, recurs
