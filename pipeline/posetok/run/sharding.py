"""Groups small inputs into shards, and cuts large ones into portions that get a shard each."""

import math
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from posetok.errors import DataError
from posetok.readers.settings import SourceSettings
from posetok.run.config import Config, OutputSettings
from posetok.run.plan import PlannedInput, Portion, Shard, stamp_of
from posetok.run.stages import Stage

if TYPE_CHECKING:
    import pyarrow.parquet as pq

MIB = 2**20
MAX_SHARD_INPUTS = 1000
# Enough that a part, its receipt and its task's logs come to under one file per 20 videos.
PARQUET_SHARD_INPUTS = 128
# A row group is decoded from its start, so each of its portions pays for the earlier ones too.
_MOST_PORTIONS_OF_A_GROUP = 16
_BATCH_ROWS = 1 << 16


class Piece(NamedTuple):
    """Whole videos: the rows from `start` up to `stop`, and their share of the file's bytes."""

    start: int
    stop: int
    size: int
    # The part of the file that holds their row groups, each of which is decoded from its start.
    first_byte: int
    end_byte: int


def next_shards(
    stage: Stage,
    config: Config,
    old: list[Shard],
    staying: dict[str, PlannedInput],
    new: list[PlannedInput],
    array_tasks: int,
) -> list[Shard]:
    """The old shards with the inputs that stay in them, and then shards for the new ones."""
    split: defaultdict[str, list[Portion]] = defaultdict(list)
    for member in (member for shard in old for member in shard.members):
        if member.portion and member.id in staying:
            split[member.id].append(member.portion)
    # A file that was cut anew fills its old shards in order.
    places = {id_: iter(_cut_again(staying[id_], split[id_], stage, config)) for id_ in split}
    shards = []
    for shard in old:
        kept = (
            next(places[m.id], None) if m.id in places else staying.get(m.id) for m in shard.members
        )
        shards.append(Shard.of(shard.index, shard.lane, list(filter(None, kept))))

    added = [member for rest in places.values() for member in rest]
    added += (portion for member in new for portion in _cut(member, stage, config))
    for lane, members in _group(added, config.output, array_tasks):
        shards.append(Shard.of(len(shards), len(shards) if lane is None else lane, members))
    return shards


def _cut(member: PlannedInput, stage: Stage, config: Config) -> list[PlannedInput]:
    is_large = member.path.endswith(".parquet") and member.size > _shard_bytes(config.output)
    return _cut_again(member, [], stage, config) if is_large else [member]


def _shard_bytes(output: OutputSettings) -> float:
    return (output.shard_mb or 32) * MIB


def _cut_again(
    member: PlannedInput, portions: list[Portion], stage: Stage, config: Config
) -> list[PlannedInput]:
    """The file's portions: with the rows that they had, for as long as those are whole videos."""
    if not os.access(member.path, os.R_OK) or (
        portions and portions[0].cut_from == stamp_of(member.path)
    ):
        return [PlannedInput(member.id, member.path, each) for each in portions] or [member]
    source = config.source_for(*member.names).settings if stage.reads == "tracks" else None
    stamp, pieces = stamp_of(member.path), video_pieces(Path(member.path), source)
    starts = {portion.start for portion in portions}
    same_end = pieces and portions and pieces[-1].stop == portions[-1].stop
    if not (same_end and starts <= {piece.start for piece in pieces}):
        starts = _even_starts(pieces, _shard_bytes(config.output))
    if len(starts) < 2:
        return [member]
    numbers = accumulate(piece.start in starts for piece in pieces)
    cut = []
    for _, pairs in groupby(zip(numbers, pieces, strict=True), lambda pair: pair[0]):
        own = [piece for _, piece in pairs]
        size = sum(piece.size for piece in own)
        span = min(piece.first_byte for piece in own), max(piece.end_byte for piece in own)
        portion = Portion(own[0].start, own[-1].stop, size, *span, stamp)
        cut.append(PlannedInput(member.id, member.path, portion))
    return cut


def _even_starts(pieces: list[Piece], target: float) -> set[int]:
    """The first rows of portions of about equal size."""
    total = sum(piece.size for piece in pieces)
    group_bytes = median(piece.end_byte - piece.first_byte for piece in pieces) if pieces else 0
    target = max(target, group_bytes / _MOST_PORTIONS_OF_A_GROUP)
    count, before, starts = math.ceil(total / target), 0, dict[int, int]()
    for piece in pieces:
        starts.setdefault((before + piece.size // 2) * count // (total + 1), piece.start)
        before += piece.size
    return set(starts.values())


def _group(
    new: list[PlannedInput], output: OutputSettings, array_tasks: int
) -> Iterator[tuple[int | None, list[PlannedInput]]]:
    # A JSONL file's bytes do not depend on its shard, so a plain array's task i can have every
    # n-th input. Parquet parts must be the same for any number of tasks.
    if array_tasks and output.format == "jsonl":
        for lane in range(min(array_tasks, len(new))):
            yield from ((lane, group) for group in _by_size(new[lane::array_tasks], output))
    else:
        yield from ((None, group) for group in _by_size(sorted(new, key=lambda m: m.id), output))


def _by_size(members: list[PlannedInput], output: OutputSettings) -> Iterator[list[PlannedInput]]:
    target = _shard_bytes(output)
    sparing_files = output.format == "parquet" and output.shard_mb is None
    group: list[PlannedInput] = []
    total = 0
    for member in members:
        size = member.size
        full = total + size > target
        if sparing_files and len(group) < PARQUET_SHARD_INPUTS:
            full = total + size > 1024 * MIB
        if group and (full or len(group) == MAX_SHARD_INPUTS or member.portion or group[0].portion):
            yield group
            group, total = [], 0
        group.append(member)
        total += size
    if group:
        yield group


def video_pieces(path: Path, source: SourceSettings | None) -> list[Piece]:
    """A piece for each video, in order. `source` is None for frames and windows.

    There are none if the file must stay whole: it has no ids, or a video's rows lie apart,
    or it has a fault, which is left for its reader to report.
    """
    from posetok.readers.tables.parquet import video_column
    from posetok.store.parquet import open_parquet, row_groups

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


def _video_starts(file: "pq.ParquetFile", column: str) -> list[int]:
    import pyarrow as pa
    import pyarrow.compute as pc

    from posetok.readers.tables.table import Table
    from posetok.store.parquet import row_batches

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


def _byte_span(group: "pq.RowGroupMetaData") -> range:
    columns = list(map(group.column, range(group.num_columns)))
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    ends = [at + column.total_compressed_size for at, column in zip(starts, columns, strict=True)]
    return range(min(starts), max(ends))
