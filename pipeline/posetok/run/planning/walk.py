"""The files under a folder."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path


def walk(
    folder: Path,
    recursive: bool = True,
    skip: frozenset[str] = frozenset(),
    unreadable: dict[str, str] | None = None,
) -> Iterator[str]:
    """Relative paths of the files, without hidden ones or those under `skip`.

    A folder that cannot be read is put in `unreadable`, with the reason.
    """
    unreadable = {} if unreadable is None else unreadable
    root = os.path.realpath(folder)
    stack: list[tuple[str, tuple[str, ...]]] = [("", (root,))]
    while stack:
        prefix, ancestors = stack.pop()
        try:
            entries = os.scandir(ancestors[-1])
        except OSError as error:
            # A volume's own, which only root may read.
            if os.path.basename(ancestors[-1]) != "lost+found":
                unreadable[f"{root}/{prefix}".rstrip("/")] = str(error.strerror)
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            try:
                is_folder = entry.is_dir()
            except OSError as error:
                is_folder = False  # As an input, it fails with the reason.
                if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                    unreadable[f"{root}/{prefix}{entry.name}"] = str(error.strerror)
            if not is_folder:
                yield prefix + entry.name
            elif not recursive:
                yield f"{prefix}{entry.name}/"
            elif (real := os.path.realpath(entry.path)) not in skip and real not in ancestors:
                stack.append((f"{prefix}{entry.name}/", (*ancestors, real)))
