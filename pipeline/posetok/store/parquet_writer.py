"""Blocks of many videos as one Parquet file."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from posetok.body.body import FPS
from posetok.pose.track import Frames, Windows
from posetok.store import channels
from posetok.store.blocks import Block, Tokens
from posetok.store.parquet import open_parquet

_ROW_GROUP_BYTES = 16 * 2**20

# Arrow imports pandas, if it is installed, at its first array. Do so before workers fork.
pa.array([0])


class ParquetWriter:
    """Creates its file at the first block, so that a shard with no record leaves none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None
        self._blocks: list[Any] = []
        self._size = 0

    def write(self, block: Block) -> None:
        self._blocks.append(block)
        if isinstance(block, Tokens):
            self._size += sum(map(len, block.texts))
        else:
            nested = channels.nested_channels(block).values()
            self._size += block.poses.nbytes + sum(values.nbytes for values in nested)
        if self._size >= _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._writer:
            self._writer.close()

    def _flush(self) -> None:
        if not self._blocks:
            return
        columns = {Tokens: _token_columns, Windows: _window_columns, Frames: _frame_columns}
        table = pa.table(columns[type(self._blocks[0])](self._blocks))  # type: ignore[operator]
        self._append(table)
        self._blocks, self._size = [], 0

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
        columns[name] = pa.array(list(chain.from_iterable(values)))
    return columns


def _window_columns(blocks: list[Windows]) -> dict[str, pa.Array]:
    columns = _keys(blocks, "window_id", [block.window_ids for block in blocks])
    columns["states"] = _nested(np.concatenate([block.poses for block in blocks]))
    return columns | _channel_column(blocks)


def _frame_columns(blocks: list[Frames]) -> dict[str, pa.Array]:
    columns = _keys(blocks, "frame", [block.frame_ids for block in blocks])
    columns["joints"] = _nested(np.concatenate([block.poses for block in blocks]))
    columns["presence"] = pa.chunked_array(
        block.channels.get("presence", pa.nulls(len(block.poses), pa.float32())) for block in blocks
    )
    return columns | _channel_column(blocks)


def _channel_column(blocks: Sequence[Frames | Windows]) -> dict[str, pa.Array]:
    """A channel is null in the blocks that lack it."""
    nested = [channels.nested_channels(block) for block in blocks]
    arrays = [{name: _nested(values) for name, values in each.items()} for each in nested]
    types = {name: array.type for each in arrays for name, array in each.items()}
    fields = [
        pa.concat_arrays(
            each[name] if name in each else pa.nulls(len(block.poses), kind)
            for block, each in zip(blocks, arrays, strict=True)
        )
        for name, kind in types.items()
    ]
    return {channels.COLUMN: pa.StructArray.from_arrays(fields, list(types))} if types else {}


def _keys(blocks: list[Any], name: str, ids: list[NDArray[np.int64]]) -> dict[str, pa.Array]:
    owners = np.repeat(np.arange(len(blocks)), [len(block_ids) for block_ids in ids])
    video_ids = pa.array([block.video_id for block in blocks], pa.string()).take(owners)
    return {"video_id": video_ids, name: pa.array(np.concatenate(ids))}


def _nested(values: NDArray[np.float32]) -> pa.Array:
    array = pa.array(values.ravel())
    for size in values.shape[:0:-1]:
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array
