"""Parquet, with a row for each frame or each video."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from posetok.readers import limits
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files import check_side_names
from posetok.readers.tables.columns import column_choices
from posetok.readers.tables.rows import describe_table, table_clips
from posetok.readers.tables.table import Table
from posetok.store.blocks import damaged
from posetok.store.parquet import checked_rows, open_parquet, overlap, row_batches, row_groups


def read_clips(path: Path, settings: SourceSettings, rows: range | None = None) -> Iterator[Clip]:
    return table_clips(parquet_tables(path, rows), settings)


def contents(path: Path) -> list[str]:
    return describe_table(parquet_tables(path))


def video_column(path: Path, settings: SourceSettings) -> str | None:
    """The column that the clips take their video ids from, if any."""
    with open_parquet(path) as file:
        schema = file.schema_arrow
    for role in ("video", "row"):
        for name in column_choices(schema.names, role, settings):
            if not pa.types.is_nested(schema.field(name).type):
                # An `id` or `name` is the video's only where a row is a whole video.
                is_used = role == "video" or next(read_clips(path, settings, range(1))).video_id
                return name if is_used else None
    return None


def video_rows(
    path: Path, settings: SourceSettings, videos: Collection[str] | None = None
) -> list[range] | None:
    """The rows of each of these videos, or of all, in the file's order. Only the ids are read.

    None if the file must be read whole: rows lack an id, or a wanted video's lie apart.
    """
    if (column := video_column(path, settings)) is None:
        return None
    spans: dict[str, range] = {}
    first, wanted = 0, set(videos or ())
    with open_parquet(path) as file:
        for batch in row_batches(file, 1 << 16, columns=[column]):
            ids = batch[column]
            runs = pc.run_end_encode(ids.cast(getattr(ids.type, "value_type", ids.type)))
            stops = [first + end for end in runs.run_ends.to_pylist()]
            for video, stop in zip(Table({"id": runs.values}, ()).labels("id"), stops, strict=True):
                if video is None or spans.get(video, range(first)).stop != first:
                    return None
                if videos is None or video in wanted:
                    spans[video] = range(spans[video].start if video in spans else first, stop)
                first = stop
    check_side_names(spans, settings)
    return list(spans.values())


def parquet_tables(
    path: Path, rows: range | None = None, wanted: Callable | None = None
) -> Iterator[Table]:
    """`wanted` picks the columns to read from the names of all."""
    with open_parquet(path) as file:
        names = list(wanted(tuple(file.schema_arrow.names))) if wanted else None
        groups = row_groups(file)
        sizes = [_values(group) for _, group in groups]
        unpacked = max(4 * sum(sizes), sum(group.total_byte_size for _, group in groups))
        limits.check_expansion(unpacked, path.stat().st_size)
        ranges, rows = _named_ranges(file), checked_rows(file, rows)
        for (span, _), values in zip(groups, sizes, strict=True):
            own = overlap(span, rows)
            first, size = own.start, max(1, limits.BLOCK_VALUES * len(span) // max(1, values))
            for batch in row_batches(file, size, own, names):
                batch.validate(full=True)
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                for name, (start, step) in ranges.items():
                    numbers = start + step * (first + np.arange(len(batch)))
                    columns.setdefault(name, pa.array(numbers))
                yield Table(columns, range(first + 1, first + 1 + len(batch)), "row")
                first += len(batch)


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
