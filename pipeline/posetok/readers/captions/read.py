"""Captions from a file or folder that the user names, or from a run's own inputs."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from posetok.errors import DataError
from posetok.readers.captions.caption import Caption
from posetok.readers.captions.humanml3d import humanml3d_captions
from posetok.readers.captions.rows import NoCaptions
from posetok.readers.captions.table import TABLES, table_captions
from posetok.readers.text import text_lines

_OTHER_CONTAINERS = {".json", ".xlsx", ".xls", ".ods", ".zip", ".gz", ".zst"}


def read_captions(path: Path, videos: Container[str] = ()) -> list[Caption]:
    """A table that names no video is about the one among `videos` that it is named after."""
    if (path / "texts").is_dir():  # the whole of HumanML3D, with its lists of ids
        path /= "texts"
    captions: list[Caption] = []
    for file, name in _caption_files(path) if path.is_dir() else [(path, path.stem)]:
        with naming(file):
            if file.suffix.lower() in _OTHER_CONTAINERS:
                raise DataError("captions come as CSV, JSONL or Parquet. Save them as one of those")
            if file.suffix.lower() == ".txt" and (file != path or _is_humanml3d(file)):
                captions += humanml3d_captions(file, name)
            else:
                captions += table_captions(file, name if name in videos else None)
    return captions


def own_captions(inputs: Iterable[tuple[Path, str]]) -> list[Caption]:
    """Those in the text columns of tracks' files. Each file comes with its video's id."""
    captions: list[Caption] = []
    for path, video_id in inputs:
        if path.suffix.lower() in TABLES:
            with naming(path), suppress(NoCaptions):
                captions += table_captions(path, video_id, of_tracks=True)
    return captions


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{path}: {error}") from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}") from error


def _caption_files(folder: Path) -> list[tuple[Path, str]]:
    """The folder's texts or else its tables, each with its name as a video id."""
    names = (path.relative_to(folder) for path in folder.rglob("*"))
    visible = sorted(name for name in names if not any(part[0] == "." for part in name.parts))
    for suffixes in {".txt"}, TABLES:
        if found := [name for name in visible if name.suffix.lower() in suffixes]:
            return [(folder / name, name.with_suffix("").as_posix()) for name in found]
    raise DataError(f"{folder} holds no .txt, CSV, JSONL or Parquet file of captions")


def _is_humanml3d(path: Path) -> bool:
    """A spreadsheet saves tab-separated text as .txt too."""
    return next(filter(str.strip, text_lines(path)), "").count("#") >= 3
