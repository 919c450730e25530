"""Where a Parquet file of many videos can be cut, found from its footer and its ids alone."""

from bisect import bisect_right
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from posetok.errors import DataError
from posetok.formats.parquet import open_parquet, row_batches, row_groups
from posetok.formats.tracks.readers.parquet import video_column
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.tables.table import Table

_BATCH_ROWS = 1 << 16
# A row group can only be read from its start, so each piece of one decodes the earlier ones too.
_MOST_PIECES_OF_A_GROUP = 32


class Piece(NamedTuple):
    """Whole videos: the rows from `start` up to `stop`, and their share of the file's bytes."""

    start: int
    stop: int
    size: int


def video_pieces(path: Path, source: SourceSettings | None) -> list[Piece]:
    """The smallest pieces worth reading, in order. `source` is None for frames and windows.

    There are none if the file must stay whole: it has no ids, or a video's rows lie apart,
    or it has a fault, which is left for its reader to report.
    """
    try:
        column = "video_id" if source is None else video_column(path, source)
        if column is None:
            return []
        with open_parquet(path, column) as file:
            starts, groups = _video_starts(file, column), row_groups(file)
        file_bytes = path.stat().st_size
    except (DataError, OSError):
        return []
    if not starts:
        return []
    edges = [0, *(span.stop for span, _ in groups)]
    cuts = [0]
    for start in starts[1:]:
        span = groups[bisect_right(edges, start) - 1][0]
        if start == span.start or (start - cuts[-1]) * _MOST_PIECES_OF_A_GROUP >= len(span):
            cuts.append(start)
    cuts.append(edges[-1])
    stored = np.cumsum([0, *(_stored_bytes(group) for _, group in groups)])
    offsets = np.rint(np.interp(cuts, edges, stored / stored[-1] * file_bytes))
    return [
        Piece(*rows, int(size)) for rows, size in zip(pairwise(cuts), np.diff(offsets), strict=True)
    ]


def _video_starts(file: pq.ParquetFile, column: str) -> list[int]:
    starts: dict[str, int] = {}
    first, current = 0, None
    for batch in row_batches(file, _BATCH_ROWS, columns=[column]):
        ids = batch[column]
        if ids.null_count:
            return []
        if isinstance(ids, pa.DictionaryArray):
            ids = ids.dictionary_decode()
        rows = [0, *(np.flatnonzero(pc.not_equal(ids[1:], ids[:-1])) + 1).tolist()]
        videos = Table({column: ids.take(rows)}, rows).labels(column)
        for row, video in zip(rows, videos, strict=True):
            if video is None or (video != current and video in starts):
                return []
            starts.setdefault(video, first + row)
            current = video
        first += len(batch)
    return list(starts.values())


def _stored_bytes(group: pq.RowGroupMetaData) -> int:
    return sum(group.column(index).total_compressed_size for index in range(group.num_columns))
