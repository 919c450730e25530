"""Groups small inputs into shards, and cuts large ones into portions that get a shard each."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, groupby
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from posetok.run.config import Config
from posetok.run.settings import OutputSettings
from posetok.run.stages import Stage
from posetok.run.state.plan import PlannedInput, Portion, Shard, stamp_of

if TYPE_CHECKING:
    from posetok.run.split import Piece

log = logging.getLogger(__name__)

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
    output = config.output
    if output.split_inputs is False or not member.path.endswith(".parquet"):
        return [member]
    if member.size <= (output.shard_mb or 32) * MIB:
        return [member]
    # The parts of a Parquet output follow the shards, so splitting changes its files.
    if output.format == "parquet" and not output.split_inputs:
        if member.size > 4 * MIB and len(_pieces(member, stage, config)) > 1:
            log.info(
                "%s is one shard, on one worker. --set output.split_inputs=true spreads its "
                "videos over several, and their records over several parts",
                member.path,
            )
        return [member]
    return _cut_again(member, [], stage, config)


def _cut_again(
    member: PlannedInput, portions: list[Portion], stage: Stage, config: Config
) -> list[PlannedInput]:
    """The file's portions: with the rows that they had, for as long as those are whole videos."""
    if not os.access(member.path, os.R_OK) or (
        portions and portions[0].cut_from == stamp_of(member.path)
    ):
        return [PlannedInput(member.id, member.path, each) for each in portions] or [member]
    stamp, pieces = stamp_of(member.path), _pieces(member, stage, config)
    starts = {portion.start for portion in portions}
    same_end = pieces and portions and pieces[-1].stop == portions[-1].stop
    if not (same_end and starts <= {piece.start for piece in pieces}):
        starts = _even_starts(pieces, (config.output.shard_mb or 32) * MIB)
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


def _pieces(member: PlannedInput, stage: Stage, config: Config) -> list["Piece"]:
    from posetok.run.split import video_pieces

    return video_pieces(Path(member.path), config.source if stage.reads == "tracks" else None)


def _even_starts(pieces: list["Piece"], target: float) -> set[int]:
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
    target = (output.shard_mb or 32) * MIB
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
