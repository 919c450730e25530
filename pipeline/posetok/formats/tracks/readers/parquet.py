"""Parquet, with a row for each frame or each video."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from posetok.formats.tracks import limits
from posetok.formats.tracks.arrays.stored import damaged
from posetok.formats.tracks.clip import Clip
from posetok.formats.tracks.settings import SourceSettings
from posetok.formats.tracks.tables.rows import describe_table, table_clips
from posetok.formats.tracks.tables.table import Table


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    return table_clips(_tables(path), settings)


def contents(path: Path) -> list[str]:
    return describe_table(_tables(path))


def _tables(path: Path) -> Iterator[Table]:
    with pa.OSFile(str(path)) as source:
        try:
            file = pq.ParquetFile(
                source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            sizes = [_values(group) for group in groups]
            unpacked = max(4 * sum(sizes), sum(group.total_byte_size for group in groups))
            limits.check_expansion(unpacked, source.size())
            first, ranges = 1, _named_ranges(file)
            for index, (group, values) in enumerate(zip(groups, sizes, strict=True)):
                rows = max(1, limits.BLOCK_VALUES * group.num_rows // max(1, values))
                for batch in file.iter_batches(rows, [index], use_threads=False):
                    batch.validate(full=True)
                    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                    for name, (start, step) in ranges.items():
                        numbers = start + step * (first - 1 + np.arange(len(batch)))
                        columns.setdefault(name, pa.array(numbers))
                    yield Table(columns, range(first, first + len(batch)), "row")
                    first += len(batch)
            if first - 1 != file.metadata.num_rows:
                raise damaged(f"it has {first - 1:,} of its {file.metadata.num_rows:,} rows")
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise damaged(str(error).strip()) from error


def _named_ranges(file: pq.ParquetFile) -> dict[str, tuple[float, float]]:
    """Start and step of an evenly spaced index, which pandas saves as metadata, not as a column."""
    try:
        return {
            str(index["name"]): (float(index["start"]), float(index["step"]))
            for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
            if isinstance(index, dict)
            and index["name"] is not None
            # Arrow keeps the metadata of a table that is later cut or joined to others.
            and len(range(index["start"], index["stop"], index["step"])) == file.metadata.num_rows
        }
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise damaged("its pandas metadata is malformed") from error


def _values(group: pq.RowGroupMetaData) -> int:
    return sum(group.column(index).num_values for index in range(group.num_columns))
