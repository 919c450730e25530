"""Which tracks the ids in a user's file stand for, and which split each track falls into."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from posixpath import dirname

from posetok.errors import DataError, UsageError
from posetok.export.runs import Listed
from posetok.readers.captions import naming
from posetok.readers.side_files import FileNames
from posetok.readers.text import text_lines

# HumanML3D and KIT-ML name the mirror image of 000123 M000123.
_MIRROR_MARK = re.compile(r"(?<![^/])M(?=\d{5,6}$)")
_NUMBER = re.compile(r"0*(\d+)(?:\.0)?")
_USUAL_LISTS = ("train", "val", "validation", "test")
_SPLIT_NAME = re.compile(r"\w[\w.-]*")


def original_of(video: str) -> str:
    """The video that this one is the mirror image of, or else itself."""
    return _MIRROR_MARK.sub("", video)


class TrackNames:
    """Which tracks the ids in a user's file stand for."""

    def __init__(self, tracks: Iterable[Listed]) -> None:
        self._named: dict[str, list[Listed]] = defaultdict(list)
        self._numbered: dict[str, set[str]] = defaultdict(set)
        for track in tracks:
            for name in {track.name, track.video}:
                self._named[_composed(name)].append(track)
            if number := _NUMBER.fullmatch(track.video.rpartition("/")[2]):
                self._numbered[number[1]].add(_composed(track.video))
        self._files = FileNames(self._named)

    def __contains__(self, id_: object) -> bool:
        return isinstance(id_, str) and bool(self._exact(id_) or self._files.closest(id_))

    def has(self, id_: str) -> bool:
        """Whether a track or a video has just this id."""
        return _composed(id_) in self._named

    def find(self, ids: Iterable[str]) -> dict[str, list[Listed]]:
        """For each id, the track that has it, or each track of the video that has it."""
        found = {id_: self._exact(id_) for id_ in ids}
        theirs = FileNames(found)
        for id_ in [id_ for id_, tracks in found.items() if not tracks]:
            # By file name, a video goes to the ids that come closest to its own.
            names = [name for name in self._files.closest(id_) if id_ in theirs.closest(name)]
            if names[1:]:
                raise DataError(f"{id_!r} could be {names[0]!r} or {names[1]!r}. Give the whole id")
            for name in names:
                if len({dirname(rival) for rival in theirs.closest(name)}) > 1:
                    rivals = " and ".join(map(repr, theirs.closest(name)[:2]))
                    raise DataError(f"{rivals} could both be the video {name!r}. Give one that id")
                found[id_] = self._named[name]
        return found

    def _exact(self, id_: str) -> list[Listed]:
        # A spreadsheet saves 000612 as 612.
        number = _NUMBER.fullmatch(id_)
        padded = self._numbered.get(number[1], ()) if number and not number.start(1) else ()
        return self._named.get(
            min(padded) if len(padded) == 1 and not self.has(id_) else _composed(id_), []
        )


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def is_held_out(video_id: str, val_fraction: float, seed: int) -> bool:
    """Depends on no other video. Splits that people have trained on depend on this formula."""
    digest = hashlib.sha256(f"{seed}:{video_id}".encode()).digest()
    return int.from_bytes(digest[:8], "big") < val_fraction * 2**64


def hashed_split(key: str, val_fraction: float, test_fraction: float, seed: int) -> str:
    if is_held_out(key, val_fraction, seed):
        return "val"
    return "test" if is_held_out(key, val_fraction + test_fraction, seed) else "train"


def split_lists(arguments: Sequence[str]) -> dict[str, Path]:
    """Each split's list, from arguments that are a FILE, a NAME=FILE or a folder of lists."""
    lists: dict[str, Path] = {}
    for argument in arguments:
        for name, path in _lists_in(argument):
            if name in lists or not _SPLIT_NAME.fullmatch(name):
                raise UsageError(
                    f"--splits {argument} cannot be the split {name!r}. "
                    f"Give each a plain name of its own, as in --splits train={path}"
                )
            lists[name] = path
    return lists


def _lists_in(argument: str) -> list[tuple[str, Path]]:
    path = Path(argument)
    if path.is_dir():
        usual = [(name, path / f"{name}.txt") for name in _USUAL_LISTS]
        if found := [(name, file) for name, file in usual if file.exists()]:
            return found
        raise UsageError(f"--splits {path} holds no train.txt, val.txt or test.txt")
    name, equals, rest = argument.partition("=")
    name, path = (name, Path(rest)) if equals and not path.exists() else (path.stem, path)
    if not path.exists():
        raise UsageError(f"--splits {path} does not exist. Give a file with one video id a line")
    return [(name, path)]


def listed_splits(
    lists: dict[str, Path], tracks: Sequence[Listed], names: TrackNames
) -> tuple[dict[str, str], list[str]]:
    """The split of each track that has one, by its name; and the listed ids that name no track."""
    listed: dict[str, tuple[str, str]] = {}  # by original video: its split, and the id that said so
    unknown = []
    for split, path in lists.items():
        with naming(path):
            tracks_by_id = names.find(_ids(path))
        for id_, found in tracks_by_id.items():
            if not found:
                unknown.append(id_)
            for video in [track.video for track in found] or [id_]:
                other, other_id = listed.setdefault(original_of(video), (split, id_))
                if other != split:
                    raise DataError(
                        f"{path} lists {id_!r} and {lists[other]} lists {other_id!r}, but a video, "
                        "its people and its mirror image stay in one split. Remove one of the two"
                    )
    entries = ((track.name, listed.get(original_of(track.video))) for track in tracks)
    return {name: entry[0] for name, entry in entries if entry}, unknown


def _ids(path: Path) -> Iterator[str]:
    for line in text_lines(path):
        if (id_ := line.strip().rstrip(",;").strip('"')) and not id_.startswith("# "):
            yield id_
