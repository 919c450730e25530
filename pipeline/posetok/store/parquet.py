"""The one way to open Parquet, and to read some of its rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from posetok.errors import DataError
from posetok.store.damage import damaged


@contextmanager
def open_parquet(path: Path, *required: str) -> Iterator[pq.ParquetFile]:
    """A file that has these columns. Damage met while it is open becomes a DataError."""
    with pa.OSFile(str(path)) as source:
        try:
            file = pq.ParquetFile(
                source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            names = file.schema_arrow.names
            if missing := [name for name in required if name not in names]:
                raise DataError(f"it has no `{missing[0]}` column; its columns are {names[:10]}")
            yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            raise damaged(f"not readable as Parquet: {str(error).strip()}") from error


@lru_cache(maxsize=1)
def row_groups(file: pq.ParquetFile) -> list[tuple[range, pq.RowGroupMetaData]]:
    """Each row group, after the numbers of its rows."""
    groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
    edges = [0, *accumulate(group.num_rows for group in groups)]
    if edges[-1] != file.metadata.num_rows:
        raise damaged(f"it has {edges[-1]:,} of its {file.metadata.num_rows:,} rows")
    return [(range(*span), group) for span, group in zip(pairwise(edges), groups, strict=True)]


def row_batches(
    file: pq.ParquetFile, size: int, rows: range | None = None, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Up to `size` rows at a time. Given `rows`, it reads only the row groups that hold them."""
    groups = row_groups(file)
    rows = checked_rows(file, rows)
    if not rows:
        return
    first_group = bisect_right(groups, rows.start, key=lambda group: group[0].stop)
    needed = range(first_group, bisect_left(groups, rows.stop, key=lambda group: group[0].start))
    first = groups[first_group][0].start
    for batch in file.iter_batches(size, list(needed), columns, use_threads=False):
        if wanted := overlap(range(first, first + len(batch)), rows):
            yield batch.slice(wanted.start - first, len(wanted))
        first += len(batch)
        if first >= rows.stop:
            return
    if first < rows.stop:
        raise damaged(f"it has {first:,} of its {rows.stop:,} rows")


def checked_rows(file: pq.ParquetFile, rows: range | None) -> range:
    """The rows asked for, which the file must have; all of them for None."""
    count = file.metadata.num_rows
    if rows is not None and rows.stop > count:
        raise damaged(f"it has {count:,} of its {rows.stop:,} rows")
    return range(count) if rows is None else rows


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
