"""Copies tokens' spellings one after the other."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.search.jit import entry


@entry
def write_tokens(
    words: NDArray[np.int64],
    lengths: NDArray[np.uint8],
    ids: NDArray[np.int32],
    offsets: NDArray[np.int64],
    text: NDArray[np.uint8],
    starts: NDArray[np.int64],
) -> None:
    """Each token is copied with its padding, eight bytes at a time; the next overwrites that."""
    at = 0
    for window in range(len(offsets) - 1):
        for index in range(offsets[window], offsets[window + 1]):
            token = np.uint32(ids[np.uint64(index)])
            for part in range(words.shape[1]):
                word = words[token, part]
                for byte in range(8):
                    text[np.uint64(at + 8 * part + byte)] = word >> 8 * byte & 255
            at += lengths[token]
        starts[window + 1] = at
