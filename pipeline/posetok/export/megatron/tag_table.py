"""From tags to ids by table lookup, with no loop over the tags."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from posetok.errors import DataError


class TagTable:
    def __init__(self, tags: Sequence[str], ids: NDArray[Any]) -> None:
        self._tags, self._ids = _strings(tags), ids

    def look_up(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        """The ids of each text, which is tags with single spaces between."""
        tags = pc.split_pattern(_strings(texts), " ")
        rows = pc.index_in(tags.values, value_set=self._tags)
        if rows.null_count:
            tag = tags.values.filter(rows.is_null())[0].as_py().decode()
            raise DataError(f"the run holds {tag[:40]}, which is not in its method's vocabulary")
        ids = self._ids.take(np.asarray(np.from_dlpack(rows), np.int32))
        return np.split(ids, np.from_dlpack(tags.offsets)[1:-1].tolist())


def _strings(texts: Sequence[str]) -> pa.Array:
    """Tags are ASCII. `pa.array` would import pandas, which takes longer than a small export."""
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer("".join(texts).encode("ascii", "replace"))]
    strings = pa.Array.from_buffers(pa.large_binary(), len(texts), buffers)
    return strings.cast(pa.binary()) if offsets[-1] < 2**31 else strings  # the first is faster
