"""Brings the stored plan up to date with a command's inputs and settings."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from posetok.errors import UsageError
from posetok.formats.blocks import part_name
from posetok.run.config import Config, OutputSettings, Stage
from posetok.run.listing import ARGUMENTS, same_id_error, walk
from posetok.run.plan import (
    Member,
    NoRunError,
    Plan,
    Shard,
    damaged_copies,
    load_plan,
    newest_generation,
    publish_plan,
)
from posetok.run.receipts import claimed_outputs, erase_shard, shards_with_state
from posetok.run.recipe import differences, make_recipe
from posetok.run.state import DamagedStateError

log = logging.getLogger(__name__)

MIB = 2**20
MAX_SHARD_INPUTS = 1000
# Enough that a part, its receipt and its task's logs come to under one file per 20 videos.
PARQUET_SHARD_INPUTS = 128


def update_plan(
    out: Path,
    stage: Stage,
    config: Config,
    listed: list[Member],
    *,
    overwrite: bool = False,
    array_tasks: int = 0,
    store: bool = True,
) -> Plan:
    """Many processes may do this at once: one stores its plan, and the others start from that."""
    # The output folder may move, and files named as arguments are stored as members.
    unstored = {"output": {"dir"}, "input": {"files", "dir"} if config.input.files else set()}
    settings = config.model_dump(mode="json", exclude=unstored)
    while True:
        blank = Plan(newest_generation(out), make_recipe(stage, config), settings, [], [])
        stored = _stored_plan(out, overwrite)
        if stored and not overwrite and (changes := differences(stored.recipe, blank.recipe)):
            lines = "".join(f"\n  {change}" for change in changes)
            raise UsageError(
                f"{out} was made with other settings:{lines}\n"
                "Add --overwrite to redo it, or use a new --output-dir"
            )
        # The tasks of a plain array cannot start afresh together, so each clears only its share.
        afresh = overwrite and not array_tasks
        base = blank if afresh or not stored else stored
        shards, new = _reconcile(base.shards, listed)
        for lane, members in _group(new, config.output, array_tasks):
            shards.append(Shard(len(shards), len(shards) if lane is None else lane, members))
        plan = replace(blank, generation=base.generation, shards=shards)
        if not overwrite:
            plan = replace(plan, foreign=_foreign(out, base, bool(new)))
        if not store:
            return plan
        if afresh:
            for index in shards_with_state(out):
                erase_shard(out, index)
        elif plan == stored and not damaged_copies(out, plan):
            return plan
        plan = replace(plan, generation=plan.generation + 1)
        if publish_plan(out, plan):
            return plan


def _stored_plan(out: Path, overwrite: bool) -> Plan | None:
    try:
        return load_plan(out)
    except NoRunError:
        return None
    except DamagedStateError:
        if overwrite:
            return None
        raise


def _reconcile(shards: list[Shard], listed: list[Member]) -> tuple[list[Shard], list[Member]]:
    """The existing shards without their removed members, and the inputs that are in none."""
    unplaced = {member.id: member for member in listed}
    # A list that shares no input with its earlier self is a new batch, not a mass removal.
    relisted = {member.origin for member in listed} - {ARGUMENTS}
    relisted &= {old.origin for shard in shards for old in shard.members if old.id in unplaced}
    revised, removed, earlier = [], 0, 0
    for shard in shards:
        members = []
        for old in shard.members:
            if now := unplaced.pop(old.id, None):
                if now.path == old.path:
                    now = now if old.origin == ARGUMENTS else old
                elif now.origin != old.origin and _are_two_files(old.path, now.path):
                    raise same_id_error(old.id, old.path, now.path)
                members.append(now)
            elif old.origin in relisted or _was_deleted(old):
                removed += 1
            else:
                members.append(old)
                earlier += 1
        revised.append(replace(shard, members=members))
    if removed:
        log.warning("%d inputs were removed, so their records go too", removed)
    if earlier and listed:
        log.info("%d inputs of earlier commands stay in this run", earlier)
    return revised, list(unplaced.values())


def _are_two_files(first: str, second: str) -> bool:
    try:
        return not os.path.samefile(first, second)
    except OSError:
        return False


def _was_deleted(member: Member) -> bool:
    if os.path.lexists(member.path):
        return False
    folder = os.path.dirname(member.path)
    if not os.path.isdir(folder):
        # An unmounted disk must not cost the output.
        raise UsageError(
            f"{folder}, which held inputs of this run, is gone. Restore it, give its new place as "
            "--input-dir, or start again with --overwrite or a new --output-dir"
        )
    return True


def _group(
    new: list[Member], output: OutputSettings, array_tasks: int
) -> Iterator[tuple[int | None, list[Member]]]:
    # A JSONL file's bytes do not depend on its shard, so a plain array's task i can have every
    # n-th input. Parquet parts must be the same for any number of tasks.
    if array_tasks and output.format == "jsonl":
        lanes = defaultdict(list)
        for position, member in enumerate(new):
            lanes[position % array_tasks].append(member)
        for lane, members in lanes.items():
            yield from ((lane, group) for group in _by_size(members, output))
    else:
        yield from ((None, group) for group in _by_size(sorted(new, key=lambda m: m.id), output))


def _by_size(members: list[Member], output: OutputSettings) -> Iterator[list[Member]]:
    target = (output.shard_mb or 32) * MIB
    sparing_files = output.format == "parquet" and output.shard_mb is None
    group: list[Member] = []
    total = 0
    for member in members:
        size = input_size(member)
        full = total + size > target
        if sparing_files and len(group) < PARQUET_SHARD_INPUTS:
            full = total + size > 1024 * MIB
        if group and (full or len(group) == MAX_SHARD_INPUTS):
            yield group
            group, total = [], 0
        group.append(member)
        total += size
    if group:
        yield group


def input_size(member: Member) -> int:
    try:
        return os.stat(member.path).st_size
    except OSError:
        return 0  # The worker fails it, with the reason.


def _foreign(out: Path, base: Plan, has_new_inputs: bool) -> list[str]:
    """Output files that this run did not write. Later, any file under a member's name is ours."""
    known = {name for name in base.foreign if (out / name).exists()}
    if has_new_inputs and out.is_dir():
        found = {name for name in walk(out) if base.is_output_name(name)} - known
        found -= _planned_names(base)
        for index in shards_with_state(out) if found else ():
            found -= claimed_outputs(out, index)
        known |= found
    # A plan stored meanwhile may own these files; then this plan is never stored.
    if known and base.recipe["format"] == "parquet" and newest_generation(out) == base.generation:
        raise UsageError(
            f"{out} already holds {min(known)}, which no receipt accounts for. "
            "Add --overwrite to replace it, or use a new --output-dir"
        )
    return sorted(known)


def _planned_names(plan: Plan) -> set[str]:
    if plan.recipe["format"] == "parquet":
        return {part_name(shard.index) for shard in plan.shards}
    suffix = plan.jsonl_suffix
    return {member.id + suffix for member in plan.members()} - set(plan.foreign)
