"""Which split each track falls into: by lists of ids, or by a seeded hash."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from posetok.errors import DataError, UsageError
from posetok.export.corpus.names import TrackNames, original_of
from posetok.pose.track import TrackId
from posetok.readers.captions import naming
from posetok.readers.text import text_lines

_USUAL_LISTS = ("train", "val", "validation", "test")
_SPLIT_NAME = re.compile(r"\w[\w.-]*")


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
    lists: dict[str, Path], tracks: Sequence[TrackId], names: TrackNames
) -> tuple[dict[str, str], list[str]]:
    """The split of each track that has one, by its name; and the listed ids that name no track."""
    listed: dict[str, tuple[str, str]] = {}  # by original video: its split, and the id that said so
    unknown = []
    for split, path in lists.items():
        with naming(path):
            ids = list(_ids(path))
        for id_ in ids:
            found = names.find(id_)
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
