"""Which of a run's tracks an id in a user's file stands for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from posetok.pose.track import TrackId

# HumanML3D and KIT-ML name the mirror image of 000123 M000123.
_MIRROR_MARK = re.compile(r"(?<![^/])M(?=\d{5,6}$)")
_NUMBER = re.compile(r"0*(\d+)(?:\.0)?")


def original_of(video: str) -> str:
    """The video that this one is the mirror image of, or else itself."""
    return _MIRROR_MARK.sub("", video)


class TrackNames:
    def __init__(self, tracks: Iterable[TrackId]) -> None:
        self._named: dict[str, list[TrackId]] = defaultdict(list)
        self._numbered: dict[str, set[str]] = defaultdict(set)
        for track in tracks:
            for name in {track.name, track.video}:
                self._named[_composed(name)].append(track)
            if number := _NUMBER.fullmatch(track.video):
                self._numbered[number[1]].add(track.video)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self.find(name))

    def find(self, name: str) -> list[TrackId]:
        """The track with this id, or each track of the video with it."""
        if tracks := self._named.get(_composed(name)):
            return tracks
        # A spreadsheet saves 000612 as 612.
        number = _NUMBER.fullmatch(name)
        videos = self._numbered.get(number[1], ()) if number and not number.start(1) else ()
        return self._named[min(videos)] if len(videos) == 1 else []


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
