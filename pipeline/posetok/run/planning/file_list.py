"""The inputs that a command names one by one, as arguments or in a list."""

import os
from collections.abc import Collection
from pathlib import Path

from posetok.errors import UsageError
from posetok.run.settings import InputSettings


class NoInputsError(UsageError):
    """The folder or list is not there, or is empty."""


def named_paths(settings: InputSettings) -> list[str]:
    """Those of a list may be relative to the working folder."""
    listed = _read_list(settings.file_list) if settings.file_list else []
    return [*map(str, settings.files), *listed]


def anchored(paths: list[str], start: str | None, known: Collection[str]) -> list[str]:
    """A stored list's paths, with the relative ones taken from the folder that it ran in.

    The first release did not store that folder, but the `known` inputs mostly show it.
    """
    start = start or _start_of([path for path in paths if not os.path.isabs(path)], known)
    return [os.path.join(start or "", path) for path in paths if start or os.path.isabs(path)]


def _start_of(relative: list[str], known: Collection[str]) -> str | None:
    by_name = {os.path.basename(path): path for path in known} if relative else {}
    for path in relative:
        if os.path.realpath(path) in known:
            return os.getcwd()
        whole, tail = by_name.get(os.path.basename(path), ""), f"/{os.path.normpath(path)}"
        if whole.endswith(tail):
            return whole.removesuffix(tail) or "/"
    return None


def _read_list(file_list: Path) -> list[str]:
    try:
        text = file_list.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise NoInputsError(f"{file_list}: {error.strerror}. Check --file-list") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{file_list}: not UTF-8 text. Save it as UTF-8") from error
    if "\0" in text:
        raise UsageError(f"{file_list}: not UTF-8 text. Save it as UTF-8")
    lines = (line.strip() for line in text.split("\n"))
    # Spreadsheets and "Copy as path" put quotes around a path.
    paths = [line.strip('"') for line in lines if line]
    paths = [path for path in paths if not path.startswith("# ") or os.path.exists(path)]
    if not paths:
        raise NoInputsError(f"{file_list} names no input. Write one path on each line")
    return [os.path.expanduser(path) for path in paths]
