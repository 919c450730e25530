"""Valid motion out of a language model, and its ids back to poses."""

from typing import TYPE_CHECKING, Any

from posetok.sampling.decoding import LiveDecoder, decode_ids
from posetok.sampling.embeddings import init_embeddings

if TYPE_CHECKING:
    from posetok.sampling.processor import PoseLogitsProcessor

__all__ = ["LiveDecoder", "PoseLogitsProcessor", "decode_ids", "init_embeddings"]


def __getattr__(name: str) -> Any:
    if name != "PoseLogitsProcessor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from posetok.sampling.processor import PoseLogitsProcessor  # it imports torch

    return PoseLogitsProcessor
