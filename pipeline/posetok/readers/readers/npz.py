"""NumPy's .npz: a ZIP archive of .npy files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from posetok.readers.arrays.clips import archive_clips, archive_contents
from posetok.readers.arrays.keys import PARAMETER_RATES
from posetok.readers.arrays.stored import Stored, open_member, open_zip
from posetok.readers.readers.npy import index_npy

# AMASS pickles these notes on its markers, some for every frame. They would only cost time.
_NOTES = {f"{name}.npy" for name in ("marker_meta", "markers_obs", "markers_sim", "labels_obs")}


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    with open_zip(path) as archive:
        arrays: dict[str, Stored] = {}
        is_amass = any(f"{name}.npy" in archive.namelist() for name in PARAMETER_RATES)
        for member in archive.infolist():
            if member.filename.endswith(".npy") and not (is_amass and member.filename in _NOTES):
                opener = partial(open_member, archive, member)
                with archive.open(member) as file:
                    arrays |= index_npy(file, member.file_size, opener, member.filename[:-4])
        yield arrays


read_clips = partial(archive_clips, open_arrays)
contents = partial(archive_contents, open_arrays)
