"""The one way to open Parquet, and frames, windows and tokens in files of many videos."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, groupby, pairwise, product
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.store.blocks import CHANNELS, FACTS, Block, Rows, columns_of, damaged
from posetok.store.jsonl import compact_json, parse_json

_BATCH_ROWS = 512
_ROW_GROUP_BYTES = 16 * 2**20
_TOKEN_COLUMNS = ("video_id", "window_id", "token_str", "cp_counts")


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


def group_places(path: Path) -> NDArray[np.int64]:
    """For each row group that has rows: its first row, its first byte and the end of its bytes."""
    places = []
    with open_parquet(path) as file:
        for rows, group in filter(itemgetter(0), row_groups(file)):
            columns = list(map(group.column, range(group.num_columns)))
            starts = [each.dictionary_page_offset or each.data_page_offset for each in columns]
            ends = np.add(starts, [each.total_compressed_size for each in columns])
            places.append((rows.start, min(starts), max(ends)))
    return np.array(places, np.int64).reshape(-1, 3).T


def row_batches(
    file: pq.ParquetFile, size: int, rows: range | None = None, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Up to `size` rows at a time. Given `rows`, it reads only the row groups that hold them."""
    groups = row_groups(file)
    if not (rows := checked_rows(file, rows)):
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
    raise damaged(f"it has {first:,} of its {rows.stop:,} rows")


def checked_rows(file: pq.ParquetFile, rows: range | None) -> range:
    """The rows asked for, which the file must have; all of them for None."""
    count = file.metadata.num_rows
    if rows is not None and rows.stop > count:
        raise damaged(f"it has {count:,} of its {rows.stop:,} rows")
    return range(count) if rows is None else rows


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def pose_rows(
    path: Path, video_id: str, keys: tuple[str, str], _: tuple, span: range | None
) -> Iterator[Rows]:
    """`keys` name the ids and the poses. `video_id` is for a file that names no videos."""
    (id_key, poses_key), current, facts = keys, None, dict[str, Any]()
    with open_parquet(path, *keys) as file:
        names = file.schema_arrow.names
        for batch in row_batches(file, _BATCH_ROWS, span):
            owners, start = [video_id] * len(batch), 0
            if "video_id" in names:
                owners = _filled(batch, "video_id", pa.string()).to_pylist()
            for owner, run in groupby(owners):
                rows = batch[start : (start := start + len(list(run)))]
                if owner != current:
                    current, facts = owner, _facts(rows[FACTS][0].as_py()) if FACTS in names else {}
                ids = _numbers(_filled(rows, id_key, pa.int64()), np.int64)
                channels = _fields(rows[CHANNELS]) if CHANNELS in names else {}
                presence = _values(rows["presence"]) if "presence" in names else None
                yield Rows(owner, ids, _values(rows[poses_key]), channels, facts, presence, names)


def token_batches(path: Path) -> Iterator[list[dict[str, Any]]]:
    """As JSONL gives them: where a side column or one of its fields is null, it is left out."""
    with open_parquet(path, "token_str") as file:
        sparse = [
            field.name
            for field in file.schema_arrow
            if field.name not in _TOKEN_COLUMNS
            and (pa.types.is_struct(field.type) or pa.types.is_null(field.type))
        ]
        for rows in row_batches(file, _BATCH_ROWS):
            records = rows.to_pylist()
            for name, record in product(sparse, records):
                if (value := record[name]) is None:
                    del record[name]
                    continue
                record[name] = {key: each for key, each in value.items() if each is not None}
                if value.get(FACTS):
                    record[name][FACTS] = _facts(value[FACTS])
            yield records


def first_keys(path: Path) -> list[str]:
    with open_parquet(path) as file:
        return list(file.schema_arrow.names)


def _facts(text: object) -> dict[str, Any]:
    """Another tool's column of that name is ignored, like any other."""
    with suppress(DataError):
        if isinstance(text, str) and isinstance(facts := parse_json(text.encode()), dict):
            return facts
    return {}


def _fields(column: pa.Array) -> dict[str, Any]:
    """Those of a struct that any row has."""
    if not pa.types.is_struct(column.type):
        return {}
    pairs = zip(column.type, column.flatten(), strict=True)
    return {field.name: _values(own) for field, own in pairs if own.null_count < len(own)}


def _filled(rows: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    if rows[name].null_count:
        raise DataError(f"a row has no `{name}`. Fill it in or remove the row")
    return rows[name].cast(kind)


def _values(column: pa.Array) -> Any:
    """Nested floats of one shape as an array, and anything else as a list."""
    shape, flat = [len(column)], getattr(column, "storage", column)
    while hasattr(flat.type, "value_field"):
        lengths = pc.list_value_length(flat).unique().to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            break
        shape, flat = [*shape, *lengths], flat.flatten()
    if not pa.types.is_floating(flat.type):
        return column.to_pylist()
    return _numbers(flat.cast(pa.float32(), safe=False), np.float32).reshape(shape)


def _numbers(column: pa.Array, dtype: type) -> NDArray:
    if column.null_count or not len(column):
        return column.to_numpy(zero_copy_only=False)
    # `to_numpy` imports pandas where that is installed, which takes half a second.
    return np.frombuffer(column.buffers()[1], dtype, column.offset + len(column))[column.offset :]


class ParquetWriter:
    """Creates its file at the first block, so that a shard with no record leaves none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[dict[str, Any]] = []  # the columns of each block
        self._last_video: str | None = None
        self._size = self.rows = 0

    def write(self, block: Block) -> None:
        self._waiting.append(columns := columns_of(block, block.video_id != self._last_video))
        self._last_video = block.video_id
        arrays = [*columns.values(), *columns.get(CHANNELS, {}).values()]
        self._size += sum(getattr(each, "nbytes", 0) for each in arrays)
        self._size += sum(map(len, columns.get("token_str", ())))
        if self._size >= _ROW_GROUP_BYTES:
            self._flush()

    def copy(self, source: Path, videos: Collection[str]) -> set[str]:
        """Append these videos' rows from a file of the same kind. Returns those that had any."""
        self._flush()
        found: set[str] = set()
        with open_parquet(source, "video_id") as file:
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group)
                if len(rows := rows.filter(pc.field("video_id").isin(list(videos)))):
                    found.update(rows["video_id"].unique().to_pylist())
                    self._append(rows)
        return found

    def close(self) -> None:
        self._flush()
        if self._writer:
            self._writer.close()

    def _flush(self) -> None:
        alike = groupby(self._waiting, _layout)
        if tables := [pa.Table.from_struct_array(_arrow("", list(run))) for _, run in alike]:
            self._append(_joined(*tables))
        self._waiting, self._size = [], 0

    def _append(self, table: pa.Table) -> None:
        self._writer = self._writer or self._opened(table.schema)
        table = _joined(self._writer.schema.empty_table(), table)
        if table.schema != self._writer.schema:
            # A file has one schema, so a column that first appears now means writing it again.
            self._writer.close()
            narrow = self._path.rename(self._path.with_suffix(".narrow"))
            self._writer = self._opened(table.schema)
            with open_parquet(narrow) as file:
                for group in range(file.num_row_groups):
                    self._writer.write_table(_joined(table[:0], file.read_row_group(group)))
            narrow.unlink()
        self._writer.write_table(table)
        self.rows += len(table)

    def _opened(self, schema: pa.Schema) -> pq.ParquetWriter:
        return pq.ParquetWriter(
            self._path,
            schema,
            compression="zstd",
            use_dictionary=["video_id"],
            write_statistics=schema.names[:2],
            write_page_checksum=True,
        )


def _joined(*tables: pa.Table) -> pa.Table:
    """A column, or a field of one, is null in the rows of a table that lacks it."""
    return pa.concat_tables(tables, promote_options="permissive").combine_chunks()


def _layout(columns: dict[str, Any]) -> object:
    return [
        (name, list(own) if isinstance(own, dict) else type(own)) for name, own in columns.items()
    ]


def _arrow(name: str, parts: list[Any]) -> pa.Array:
    """One column, from its parts in several blocks."""
    if isinstance(first := parts[0], dict):
        fields = [_arrow(field, [part[field] for part in parts]) for field in first]
        return pa.StructArray.from_arrays(fields, list(first))
    if isinstance(first, list):
        values = [_storable(name, value) for part in parts for value in part]
        return pa.array(values, pa.float32() if name == "presence" else None)
    array = pa.array(np.concatenate(parts).ravel())
    for size in first.shape[:0:-1]:
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def _storable(name: str, value: Any) -> Any:
    """Facts go as JSON, since their keys and types differ from track to track."""
    if not isinstance(value, dict):
        return value
    if name == FACTS:
        return compact_json(value).decode()
    return {key: _storable(key, each) for key, each in value.items()}
