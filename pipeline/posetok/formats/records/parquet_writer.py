"""Blocks of many videos as one Parquet file."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from posetok.formats.records.blocks import Block, Tokens
from posetok.pose.body import FPS, JOINTS
from posetok.pose.track import Frames, Windows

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
        self._size += (
            sum(map(len, block.texts)) if isinstance(block, Tokens) else block.poses.nbytes
        )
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
        self._writer = self._writer or pq.ParquetWriter(
            self._path,
            table.schema,
            compression="zstd",
            use_dictionary=["video_id"],
            write_statistics=table.column_names[:2],
            write_page_checksum=True,
        )
        self._writer.write_table(table)
        self._blocks, self._size = [], 0


def _token_columns(blocks: list[Tokens]) -> dict[str, pa.Array]:
    columns = _keys(blocks, "window_id", [block.window_ids for block in blocks])
    counts = np.concatenate([block.knot_counts for block in blocks]).astype(np.int16)
    columns["fps"] = pa.array(np.full(len(counts), FPS, np.int32))
    columns["token_str"] = pa.array([text for block in blocks for text in block.texts], pa.string())
    columns["cp_counts"] = pa.StructArray.from_arrays(list(counts.T), JOINTS)
    if errors := [block.max_errors_mm for block in blocks if block.max_errors_mm is not None]:
        columns["max_error_mm"] = pa.array(np.concatenate(errors))
    return columns


def _window_columns(blocks: list[Windows]) -> dict[str, pa.Array]:
    columns = _keys(blocks, "window_id", [block.window_ids for block in blocks])
    return columns | {"states": _nested(np.concatenate([block.poses for block in blocks]))}


def _frame_columns(blocks: list[Frames]) -> dict[str, pa.Array]:
    columns = _keys(blocks, "frame", [block.frame_ids for block in blocks])
    columns["joints"] = _nested(np.concatenate([block.poses for block in blocks]))
    columns["presence"] = pa.chunked_array(
        block.channels.get("presence", pa.nulls(len(block.poses), pa.float32())) for block in blocks
    )
    return columns


def _keys(blocks: list[Any], name: str, ids: list[NDArray[np.int64]]) -> dict[str, pa.Array]:
    owners = np.repeat(np.arange(len(blocks)), [len(block_ids) for block_ids in ids])
    video_ids = pa.array([block.video_id for block in blocks], pa.string()).take(owners)
    return {"video_id": video_ids, name: pa.array(np.concatenate(ids))}


def _nested(values: NDArray[np.float32]) -> pa.Array:
    array = pa.array(values.ravel())
    for size in values.shape[:0:-1]:
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array
