"""The errors that posetok raises on purpose, and their wording. Anything else is a bug."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class PosetokError(Exception):
    """Something failed, is damaged or is unfinished."""

    exit_code = 1


class DataError(PosetokError, ValueError):
    """An input cannot be used. The message gives the cause and the fix; callers add the file."""


class UsageError(PosetokError, ValueError):
    """A flag or setting is wrong."""

    exit_code = 2


@contextmanager
def named(name: object) -> Iterator[None]:
    """Say what a DataError is about, unless `name` is None."""
    try:
        yield
    except DataError as error:
        if name is None:
            raise
        raise DataError(f"{name}: {error}") from error


@contextmanager
def reading(path: object) -> Iterator[None]:
    """As `named`, for a file, which may also be missing or out of reach."""
    with named(path):
        try:
            yield
        except OSError as error:
            raise DataError(f"cannot be read ({error.strerror or error})") from error


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"this needs {error.name}, which is not installed. "
            f'In the posetok checkout, run: pip install ".[{extra}]"'
        ) from error
