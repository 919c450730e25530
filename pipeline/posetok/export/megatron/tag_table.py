"""From tags to ids by table lookup, with no loop over the tags."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SLOT_BITS = 21


class TagTable:
    """For text that posetok wrote: it checks a tag's two ends, not each of its bytes."""

    def __init__(self, tags: Sequence[str], ids: NDArray[Any]) -> None:
        keys = _keys(tags)
        order = keys.argsort()
        self._keys, self._ids = keys[order], ids[order]
        assert np.diff(self._keys).all(), "two tags have the same ends"
        self._rows = np.zeros(1 << _SLOT_BITS, np.int32)
        self._rows[_slots(self._keys)] = np.arange(len(keys))

    def look_up(self, texts: Sequence[str]) -> NDArray[Any]:
        """The ids of all the texts' tags in a row. A text is tags with single spaces between."""
        keys = _keys(texts)
        rows = self._rows.take(_slots(keys))
        # A few tags share their slot with another, and are searched for.
        shared = np.flatnonzero(self._keys.take(rows) != keys)
        rows[shared] = self._keys[:-1].searchsorted(keys[shared])
        if (unknown := shared[self._keys[rows[shared]] != keys[shared]]).size:
            tag = " ".join(texts).split(">")[unknown[0]].strip()
            raise DataError(f"the run holds {tag[:40]}>, which is not in its method's vocabulary")
        return self._ids.take(rows)


def _keys(texts: Sequence[str]) -> NDArray[np.uint64]:
    """A hash of each tag's first four letters, which tell the joint, and its last eight bytes."""
    # The shortest tags' last eight bytes reach back to the tag before, so the first needs one too.
    data = " ".join([">", *texts]).encode()
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(">"))
    heads: NDArray[Any] = np.ndarray(len(data) - 6, "<u4", data, offset=3, strides=(1,))
    tails: NDArray[Any] = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    keys = heads[ends[:-1]] * _MIXER
    keys += tails[ends[1:] - 7]
    keys *= _MIXER
    return keys


def _slots(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    return (keys >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
