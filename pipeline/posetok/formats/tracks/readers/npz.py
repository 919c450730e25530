"""NumPy's .npz: a ZIP archive of .npy files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from posetok.formats.tracks.arrays.clips import archive_clips, archive_contents
from posetok.formats.tracks.arrays.stored import Stored, open_member, open_zip
from posetok.formats.tracks.readers.npy import index_npy


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    with open_zip(path) as archive:
        arrays: dict[str, Stored] = {}
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                opener = partial(open_member, archive, member)
                with archive.open(member) as file:
                    arrays |= index_npy(file, member.file_size, opener, member.filename[:-4])
        yield arrays


read_clips = partial(archive_clips, open_arrays)
contents = partial(archive_contents, open_arrays)
