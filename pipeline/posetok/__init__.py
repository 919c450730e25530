"""Turn 3D human motion into tokens for language models."""

from typing import TYPE_CHECKING, Any

from posetok.errors import DataError, PosetokError, UsageError

if TYPE_CHECKING:
    from posetok.api import JOINTS, Decoded, Problem, decode, encode, grammar

__all__ = [
    "JOINTS",
    "DataError",
    "Decoded",
    "PosetokError",
    "Problem",
    "UsageError",
    "decode",
    "encode",
    "grammar",
]


def __getattr__(name: str) -> Any:
    # Every command imports this file, so numpy waits until the API is used.
    if name not in __all__:
        raise AttributeError(f"module 'posetok' has no attribute {name!r}")
    from posetok import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
