"""The one way to open Parquet, and frames, windows and tokens in files of many videos."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, chain, groupby, pairwise, product
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.errors import DataError
from posetok.pose.track import Channels, Frames, Windows
from posetok.store.blocks import (
    CHANNELS,
    FACTS,
    Block,
    Tokens,
    WindowSieve,
    damaged,
    nested_channels,
    refuse_other_body,
    stacked_channels,
)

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
            ends = (
                at + each.total_compressed_size for at, each in zip(starts, columns, strict=True)
            )
            places.append((rows.start, min(starts), max(ends)))
    return np.array(places, np.int64).reshape(-1, 3).T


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


def window_blocks(
    path: Path, video_id: str, sieve: WindowSieve, span: range | None = None
) -> Iterator[Windows]:
    with open_parquet(path, "window_id", "states") as file:
        sieve.see_columns(file.schema_arrow.names)
        for owner, rows, facts in _video_rows(file, video_id, span):
            ids, poses = _ids(rows, "window_id"), _dense(rows["states"])
            if poses is None or poses.shape[1:] != sieve.shape:
                stored = rows["states"].to_pylist() if poses is None else poses
                arrays = list(map(sieve.admitted, stored))
                fits = np.array([array is not None for array in arrays])
                ids, rows = ids[fits], rows.filter(fits)
                poses = np.array([array for array in arrays if array is not None], np.float32)
            yield Windows(owner, ids, poses, _channels(rows, sieve.shape[0]), facts)


def frame_blocks(
    path: Path, video_id: str, body: Body, span: range | None = None
) -> Iterator[Frames]:
    with open_parquet(path, "frame", "joints") as file:
        for owner, rows, facts in _video_rows(file, video_id, span):
            poses = _dense(rows["joints"])
            if poses is None or poses.shape[1:] != (len(body.joints), 3):
                refuse_other_body("frames", () if poses is None else poses.shape[1:], body)
                raise DataError(
                    f"`joints` is not {len(body.joints)} by 3 numbers. "
                    "Write it with `posetok clean`"
                )
            found = dict(_channels(rows))
            if "presence" in rows.column_names and rows["presence"].null_count < len(rows):
                found["presence"] = np.asarray(_dense(rows["presence"]))
            yield Frames(owner, _ids(rows, "frame"), poses, found, facts)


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
                    record[name][FACTS] = _parsed_facts(value[FACTS])
            yield records


def first_keys(path: Path) -> list[str]:
    with open_parquet(path) as file:
        return list(file.schema_arrow.names)


def _video_rows(
    file: pq.ParquetFile, default_id: str, span: range | None
) -> Iterator[tuple[str, pa.RecordBatch, dict[str, Any]]]:
    current, facts = None, dict[str, Any]()
    for batch in row_batches(file, _BATCH_ROWS, span):
        owners, start = [default_id] * len(batch), 0
        if "video_id" in batch.column_names:
            owners = _filled(batch, "video_id").cast(pa.string()).to_pylist()
        for video_id, run in groupby(owners):
            rows = batch.slice(start, len(list(run)))
            if video_id != current:
                text = rows[FACTS][0].as_py() if FACTS in rows.column_names else None
                current, facts = video_id, _parsed_facts(text)
            yield video_id, rows, facts
            start += len(rows)


def _parsed_facts(text: object) -> dict[str, Any]:
    """Another tool's column of that name is ignored, like any other."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(text, str) and isinstance(facts := orjson.loads(text), dict):
            return facts
    return {}


def _facts_text(facts: Any) -> str:
    """As JSON, since their keys and types differ from track to track."""
    return orjson.dumps(dict(facts), option=orjson.OPT_SERIALIZE_NUMPY).decode()


def _channels(rows: pa.RecordBatch, frames: int | None = None) -> Channels:
    column = rows[CHANNELS] if CHANNELS in rows.column_names else None
    if not isinstance(column, pa.StructArray):
        return {}
    found: dict[str, NDArray[np.float32]] = {}
    for field, values in zip(column.type, column.flatten(), strict=True):
        leaf = field.type
        while hasattr(leaf, "value_type"):
            leaf = leaf.value_type
        if not pa.types.is_floating(leaf) or values.null_count == len(values):
            continue
        if (dense := _dense(values)) is None:
            stored = [{} if each is None else {field.name: each} for each in values.to_pylist()]
            found |= stacked_channels(stored, frames)
        elif frames is None or dense.shape[1:2] == (frames,):
            found[field.name] = dense
    return found


def _filled(rows: pa.RecordBatch, name: str) -> pa.Array:
    if rows[name].null_count:
        raise DataError(f"a row has no `{name}`. Fill it in or remove the row")
    return rows[name]


def _ids(rows: pa.RecordBatch, name: str) -> NDArray[np.int64]:
    return _numbers(_filled(rows, name).cast(pa.int64()), np.int64)


def _dense(column: pa.Array) -> NDArray[np.float32] | None:
    """Nested lists as one array, or None if they are ragged or a list is null."""
    shape = [len(column)]
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    while hasattr(column.type, "value_field"):
        lengths = pc.list_value_length(column).unique().to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            return None
        shape.append(lengths[0])
        column = column.flatten()
    return _numbers(column.cast(pa.float32(), safe=False), np.float32).reshape(shape)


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
        self._blocks: list[Any] = []
        self._last_video: str | None = None
        self._size = self.rows = 0

    def write(self, block: Block) -> None:
        self._blocks.append(block)
        if isinstance(block, Tokens):
            self._size += sum(map(len, block.texts))
        else:
            nested = nested_channels(block).values()
            self._size += block.poses.nbytes + sum(values.nbytes for values in nested)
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
        if not (blocks := self._blocks):
            return
        if isinstance(blocks[0], Tokens):
            columns = _token_columns(blocks)
        else:
            columns = _pose_columns(blocks) | _channel_column(blocks) | self._facts_column(blocks)
        self._append(pa.table(columns))
        self._blocks, self._size = [], 0

    def _facts_column(self, blocks: Sequence[Frames | Windows]) -> dict[str, pa.Array]:
        texts: list[str | None] = []
        for block in blocks:
            is_first, self._last_video = block.video_id != self._last_video, block.video_id
            texts.append(_facts_text(block.facts) if is_first and block.facts else None)
            texts += [None] * (len(block.poses) - 1)
        return {FACTS: pa.array(texts, pa.string())} if any(texts) else {}

    def _append(self, table: pa.Table) -> None:
        if self._writer is None:
            self._writer = self._opened(table.schema)
        schema = pa.unify_schemas([self._writer.schema, table.schema], promote_options="permissive")
        if schema != self._writer.schema:
            # A file has one schema, so a column that first appears now means writing it again.
            self._writer.close()
            narrow = self._path.rename(self._path.with_suffix(".narrow"))
            self._writer = self._opened(schema)
            with open_parquet(narrow) as file:
                for group in range(file.num_row_groups):
                    self._writer.write_table(_widened(file.read_row_group(group), schema))
            narrow.unlink()
        self._writer.write_table(_widened(table, schema))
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


def _widened(table: pa.Table, schema: pa.Schema) -> pa.Table:
    def column(field: pa.Field) -> pa.Array:
        if field.name not in table.column_names:
            return pa.nulls(len(table), field.type)
        values = table[field.name]
        return values if values.type == field.type else pa.array(values.to_pylist(), field.type)

    return pa.table(list(map(column, schema)), schema=schema)


def _token_columns(blocks: list[Tokens]) -> dict[str, pa.Array]:
    columns = _keys(blocks, "window_id", [block.window_ids for block in blocks])
    counts = np.concatenate([block.knot_counts for block in blocks]).astype(np.int16)
    columns["fps"] = pa.array(np.full(len(counts), FPS, np.int32))
    columns["token_str"] = pa.array([text for block in blocks for text in block.texts], pa.string())
    columns["cp_counts"] = pa.StructArray.from_arrays(list(counts.T), blocks[0].body.joints)
    if errors := [block.max_errors_mm for block in blocks if block.max_errors_mm is not None]:
        columns["max_error_mm"] = pa.array(np.concatenate(errors))
    for name in dict.fromkeys(name for block in blocks for name in block.side_columns):
        values = (block.side_columns.get(name, [None] * len(block.texts)) for block in blocks)
        columns[name] = pa.array(list(map(_side_value, chain.from_iterable(values))))
    return columns


def _side_value(value: dict[str, Any] | None) -> dict[str, Any] | None:
    return value | {FACTS: _facts_text(value[FACTS])} if value and FACTS in value else value


def _pose_columns(blocks: list[Any]) -> dict[str, pa.Array]:
    poses = _nested(np.concatenate([block.poses for block in blocks]))
    if isinstance(blocks[0], Windows):
        return _keys(blocks, "window_id", [each.window_ids for each in blocks]) | {"states": poses}
    presence = pa.chunked_array(
        block.channels.get("presence", pa.nulls(len(block.poses), pa.float32())) for block in blocks
    )
    keys = _keys(blocks, "frame", [block.frame_ids for block in blocks])
    return keys | {"joints": poses, "presence": presence}


def _channel_column(blocks: Sequence[Frames | Windows]) -> dict[str, pa.Array]:
    """A channel is null in the blocks that lack it."""
    nested = [nested_channels(block) for block in blocks]
    arrays = [{name: _nested(values) for name, values in each.items()} for each in nested]
    types = {name: array.type for each in arrays for name, array in each.items()}
    fields = [
        pa.concat_arrays(
            each[name] if name in each else pa.nulls(len(block.poses), kind)
            for block, each in zip(blocks, arrays, strict=True)
        )
        for name, kind in types.items()
    ]
    return {CHANNELS: pa.StructArray.from_arrays(fields, list(types))} if types else {}


def _keys(blocks: list[Any], name: str, ids: list[NDArray[np.int64]]) -> dict[str, pa.Array]:
    owners = np.repeat(np.arange(len(blocks)), [len(block_ids) for block_ids in ids])
    video_ids = pa.array([block.video_id for block in blocks], pa.string()).take(owners)
    return {"video_id": video_ids, name: pa.array(np.concatenate(ids))}


def _nested(values: NDArray[np.float32]) -> pa.Array:
    array = pa.array(values.astype(np.float32, copy=False).ravel())
    for size in values.shape[:0:-1]:
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array
