"""Frames, windows and tokens from Parquet files of many videos."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.formats.records.window_sieve import WindowSieve
from posetok.pose.body import JOINT_COUNT
from posetok.pose.track import Frames, Windows

_BATCH_ROWS = 512


def read_windows(path: Path, video_id: str, sieve: WindowSieve) -> Iterator[Windows]:
    with _opened(path, "window_id", "states") as file:
        for owner, rows in _video_rows(file, video_id):
            dense = _dense(rows["states"])
            all_states = rows["states"].to_pylist() if dense is None else dense
            for window_id, states in zip(_ids(rows, "window_id").tolist(), all_states, strict=True):
                sieve.add(window_id, states)
            yield from sieve.take(owner)


def read_frames(path: Path, video_id: str) -> Iterator[Frames]:
    with _opened(path, "frame", "joints") as file:
        for owner, rows in _video_rows(file, video_id):
            poses = _dense(rows["joints"])
            if poses is None or poses.shape[1:] != (JOINT_COUNT, 3):
                raise DataError("`joints` is not 17 by 3 numbers. Write it with `posetok clean`")
            channels = {}
            if "presence" in rows.column_names and rows["presence"].null_count < len(rows):
                channels["presence"] = np.asarray(_dense(rows["presence"]))
            yield Frames(owner, _ids(rows, "frame"), poses, channels)


def read_tokens(path: Path) -> Iterator[list[dict[str, Any]]]:
    with _opened(path, "token_str") as file:
        for rows in file.iter_batches(_BATCH_ROWS, use_threads=False):
            yield rows.to_pylist()


def first_keys(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.schema_arrow.names)


@contextmanager
def _opened(path: Path, *required: str) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            names = file.schema_arrow.names
            if missing := [name for name in required if name not in names]:
                raise DataError(f"it has no `{missing[0]}` column; its columns are {names[:10]}")
            yield file
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"not readable as Parquet ({error}). Copy or write it again") from error


def _video_rows(file: pq.ParquetFile, default_id: str) -> Iterator[tuple[str, pa.RecordBatch]]:
    for rows in file.iter_batches(_BATCH_ROWS, use_threads=False):
        if "video_id" not in rows.column_names:
            yield default_id, rows
            continue
        start = 0
        for video_id, run in groupby(_filled(rows, "video_id").cast(pa.string()).to_pylist()):
            length = len(list(run))
            yield video_id, rows.slice(start, length)
            start += length


def _filled(rows: pa.RecordBatch, name: str) -> pa.Array:
    if rows[name].null_count:
        raise DataError(f"a row has no `{name}`. Fill it in or remove the row")
    return rows[name]


def _ids(rows: pa.RecordBatch, name: str) -> NDArray[np.int64]:
    return np.asarray(_filled(rows, name).cast(pa.int64()))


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
    values = column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray(values).reshape(shape)
