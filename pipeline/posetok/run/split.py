"""Where a Parquet file of many videos can be cut, found from its footer and its ids alone."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from posetok.errors import DataError
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.parquet import video_column
from posetok.readers.tables.table import Table
from posetok.store.parquet import open_parquet, row_batches, row_groups

_BATCH_ROWS = 1 << 16


class Piece(NamedTuple):
    """Whole videos: the rows from `start` up to `stop`, and their share of the file's bytes."""

    start: int
    stop: int
    size: int
    # The part of the file that holds their row groups, each of which is decoded from its start.
    first_byte: int
    end_byte: int


def video_pieces(path: Path, source: SourceSettings | None) -> list[Piece]:
    """A piece for each video, in order. `source` is None for frames and windows.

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
    edges, cuts = [0, *(span.stop for span, _ in groups)], [*starts, groups[-1][0].stop]
    places = [_byte_span(group) for _, group in groups]
    stored = np.cumsum([0, *map(len, places)])
    sizes = np.diff(np.rint(np.interp(cuts, edges, stored / stored[-1] * file_bytes)))
    pieces = []
    for (start, stop), size in zip(pairwise(cuts), sizes, strict=True):
        own = [p for p in places[bisect_right(edges, start) - 1 : bisect_left(edges, stop)] if p]
        first_byte, end_byte = min(p.start for p in own), max(p.stop for p in own)
        pieces.append(Piece(start, stop, int(size), first_byte, end_byte))
    return pieces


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


def _byte_span(group: pq.RowGroupMetaData) -> range:
    columns = list(map(group.column, range(group.num_columns)))
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    ends = [at + column.total_compressed_size for at, column in zip(starts, columns, strict=True)]
    return range(min(starts), max(ends))
