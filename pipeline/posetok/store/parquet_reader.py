"""Frames, windows and tokens from Parquet files of many videos."""

from collections.abc import Iterator
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.errors import DataError
from posetok.pose.track import Channels, Frames, Windows
from posetok.store import channels
from posetok.store.blocks import refuse_other_body
from posetok.store.parquet import open_parquet, row_batches
from posetok.store.window_sieve import WindowSieve

_BATCH_ROWS = 512
_TOKEN_COLUMNS = ("video_id", "window_id", "token_str", "cp_counts")


def read_windows(
    path: Path, video_id: str, sieve: WindowSieve, span: range | None = None
) -> Iterator[Windows]:
    with open_parquet(path, "window_id", "states") as file:
        sieve.see_columns(file.schema_arrow.names)
        for owner, rows in _video_rows(file, video_id, span):
            ids, poses = _ids(rows, "window_id"), _dense(rows["states"])
            if poses is None or poses.shape[1:] != sieve.shape:
                stored = rows["states"].to_pylist() if poses is None else poses
                arrays = list(map(sieve.admitted, ids.tolist(), stored))
                fits = np.array([array is not None for array in arrays])
                ids, rows = ids[fits], rows.filter(fits)
                poses = np.array([array for array in arrays if array is not None], np.float32)
            yield from sieve.sift(Windows(owner, ids, poses, _channels(rows, sieve.shape[0])))


def read_frames(
    path: Path, video_id: str, body: Body, span: range | None = None
) -> Iterator[Frames]:
    with open_parquet(path, "frame", "joints") as file:
        for owner, rows in _video_rows(file, video_id, span):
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
            yield Frames(owner, _ids(rows, "frame"), poses, found)


def read_tokens(path: Path) -> Iterator[list[dict[str, Any]]]:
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
                else:
                    record[name] = {key: each for key, each in value.items() if each is not None}
            yield records


def first_keys(path: Path) -> list[str]:
    with open_parquet(path) as file:
        return list(file.schema_arrow.names)


def _video_rows(
    file: pq.ParquetFile, default_id: str, span: range | None
) -> Iterator[tuple[str, pa.RecordBatch]]:
    for rows in row_batches(file, _BATCH_ROWS, span):
        if "video_id" not in rows.column_names:
            yield default_id, rows
            continue
        start = 0
        for video_id, run in groupby(_filled(rows, "video_id").cast(pa.string()).to_pylist()):
            length = len(list(run))
            yield video_id, rows.slice(start, length)
            start += length


def _channels(rows: pa.RecordBatch, frames: int | None = None) -> Channels:
    column = rows[channels.COLUMN] if channels.COLUMN in rows.column_names else None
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
            found |= channels.stacked_channels(stored, frames)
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
