"""Turn 3D motion into tokens for language models."""

import importlib
from typing import TYPE_CHECKING, Any

from posetok.errors import DataError, PosetokError, UsageError

if TYPE_CHECKING:
    from posetok.api import JOINTS, decode, encode, read, tokenize
    from posetok.codec.decoder import Decoded, Problem
    from posetok.codec.registry import grammar
    from posetok.decoding.files import save_motion
    from posetok.decoding.timeline import timeline, timelines
    from posetok.tokenizer import Tokenizer

__all__ = [
    "JOINTS",
    "DataError",
    "Decoded",
    "PosetokError",
    "Problem",
    "Tokenizer",
    "UsageError",
    "decode",
    "encode",
    "grammar",
    "read",
    "save_motion",
    "timeline",
    "timelines",
    "tokenize",
]

_MODULES = {
    "api": ("JOINTS", "decode", "encode", "read", "tokenize"),
    "tokenizer": ("Tokenizer",),
    "codec.decoder": ("Decoded", "Problem"),
    "codec.registry": ("grammar",),
    "decoding.files": ("save_motion",),
    "decoding.timeline": ("timeline", "timelines"),
}


def __getattr__(name: str) -> Any:
    # Every command imports this file, so numpy waits until the API is used.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"posetok.{module}"), name)
    raise AttributeError(f"module 'posetok' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
