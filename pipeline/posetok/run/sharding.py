"""Groups small inputs into shards, and cuts large ones into portions that get a shard each."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from posetok.errors import DataError
from posetok.run.config import Config, OutputSettings
from posetok.run.plan import PlannedInput, Portion, Shard, stamp_of
from posetok.run.stages import Stage

MIB = 2**20
MAX_SHARD_INPUTS = 1000
# Enough that a part, its receipt and its task's logs come to under one file per 20 videos.
PARQUET_SHARD_INPUTS = 128
# A row group is decoded from its start, so each of its portions pays for the earlier ones too.
_MOST_PORTIONS_OF_A_GROUP = 16


def next_shards(
    stage: Stage,
    config: Config,
    old: list[Shard],
    moves: dict[str, PlannedInput | None],
    new: list[PlannedInput],
    array_tasks: int,
) -> list[Shard]:
    """The old shards, with the inputs that have moved or left, and then shards for the new ones."""
    split: defaultdict[PlannedInput, list[Portion]] = defaultdict(list)
    for member in (member for shard in old for member in shard.members):
        if member.portion and (whole := moves.get(member.id, member)):
            split[PlannedInput(whole.id, whole.path)].append(member.portion)
    # A file that was cut anew fills its old shards in order.
    places = {whole.id: iter(_cut(whole, split[whole], stage, config)) for whole in split}
    shards = []
    for shard in old:
        members = shard.members
        kept = [next(places[m.id], None) if m.id in places else moves.get(m.id, m) for m in members]
        is_same = kept == members
        shards.append(
            shard if is_same else Shard.of(shard.index, shard.lane, [*filter(None, kept)])
        )

    added = [member for rest in places.values() for member in rest]
    added += (portion for member in new for portion in _cut(member, [], stage, config))
    # A JSONL file's bytes do not depend on its shard, so a plain array's task i can have every
    # n-th input. Parquet parts must be the same for any number of tasks.
    lanes = array_tasks if config.output.format == "jsonl" else 0
    for lane in range(lanes or 1):
        own = added[lane::lanes] if lanes else sorted(added, key=lambda member: member.id)
        for members in _by_size(own, config.output):
            shards.append(Shard.of(len(shards), lane if lanes else len(shards), members))
    return shards


def _by_size(members: list[PlannedInput], output: OutputSettings) -> Iterator[list[PlannedInput]]:
    sparing_files = output.format == "parquet" and output.shard_mb is None
    group: list[PlannedInput] = []
    total = 0
    for member in members:
        size, grows_on = member.size, sparing_files and len(group) < PARQUET_SHARD_INPUTS
        full = total + size > (1024 if grows_on else output.shard_mb or 32) * MIB
        if group and (full or len(group) == MAX_SHARD_INPUTS or member.portion or group[0].portion):
            yield group
            group, total = [], 0
        group.append(member)
        total += size
    if group:
        yield group


def _cut(
    member: PlannedInput, portions: list[Portion], stage: Stage, config: Config
) -> list[PlannedInput]:
    """The file in portions of about equal size: the given ones, unless it has been touched."""
    path, target = member.path, (config.output.shard_mb or 32) * MIB
    if not path.endswith(".parquet"):
        return [member]
    if os.access(path, os.R_OK) and not (portions and portions[0].cut_from == stamp_of(path)):
        portions = list(_portions(member, stage, config, target)) if member.size > target else []
    cut = [PlannedInput(member.id, path, portion) for portion in portions]
    return cut if len(cut) > 1 else [member]


def _portions(
    member: PlannedInput, stage: Stage, config: Config, target: float
) -> Iterator[Portion]:
    """Found from the footer and the ids alone. A fault is left for the file's reader to report."""
    from posetok.readers.tables.records import video_rows
    from posetok.store.parquet import group_places

    path, stamp = Path(member.path), stamp_of(member.path)
    source = config.source_for(*member.names).settings
    if stage.reads != "tracks":
        source = source.model_copy(update={"video_key": "video_id"})
    try:
        videos, (first_rows, first_bytes, end_bytes) = video_rows(path, source), group_places(path)
    except (DataError, OSError):
        return
    if not videos:
        return
    cuts = np.array([0, *(rows.stop for rows in videos)])
    edges = np.append(first_rows, cuts[-1])
    stored = np.cumsum([0, *(end_bytes - first_bytes)])
    before = np.rint(np.interp(cuts, edges, stored / stored[-1] * stamp[0])).astype(np.int64)
    # The bytes of the row groups in which each video starts and ends.
    starts = first_bytes[np.searchsorted(edges, cuts[:-1], "right") - 1]
    ends = end_bytes[np.searchsorted(edges, cuts[1:]) - 1]
    count = math.ceil(stamp[0] / max(target, np.median(ends - starts) / _MOST_PORTIONS_OF_A_GROUP))
    numbers = (before[:-1] + np.diff(before) // 2) * count // (stamp[0] + 1)
    for first, stop in pairwise([*np.unique(numbers, return_index=True)[1], len(videos)]):
        rows, size = (int(cuts[first]), int(cuts[stop])), int(before[stop] - before[first])
        yield Portion(*rows, size, int(starts[first]), int(ends[stop - 1]), stamp)
