"""Token ids as text."""

from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from posetok.codec.grammar import Grammar
from posetok.codec.spelling_kernel import write_tokens


def spelled(grammar: Grammar, ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> list[bytes]:
    """The tokens from each offset to the next, in ASCII, with spaces between them."""
    words, lengths = _spellings(grammar)
    if len(ids) and not 0 <= ids.min() <= ids.max() < len(words):
        raise IndexError(f"an id is outside the vocabulary of {grammar.name}")
    text, starts = np.empty(len(ids) * words[0].nbytes, np.uint8), np.zeros(len(offsets), np.int64)
    write_tokens(words, lengths, ids, offsets, text, starts)
    view = text.data
    return [view[start : end - 1].tobytes() for start, end in pairwise(starts.tolist())]


@cache
def _spellings(grammar: Grammar) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Each token with a space after it, padded to whole 64-bit words; and its length."""
    tokens = np.array([f"{token} " for token in grammar.vocabulary], np.bytes_)
    padded = tokens.astype(f"S{tokens.itemsize + -tokens.itemsize % 8}")
    return padded.view("<i8").reshape(len(tokens), -1), np.strings.str_len(tokens).astype(np.uint8)
