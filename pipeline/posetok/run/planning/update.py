"""Brings the stored plan up to date with a command's inputs and settings."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from posetok.errors import UsageError
from posetok.formats.records.blocks import part_name
from posetok.run.config import Config, OutputSettings
from posetok.run.planning.listing import Listing, walk
from posetok.run.planning.membership import reconcile
from posetok.run.recipe import differences, make_recipe
from posetok.run.stages import Stage
from posetok.run.state.files import DamagedStateError
from posetok.run.state.plan import (
    Member,
    NoRunError,
    Plan,
    Shard,
    damaged_copies,
    load_plan,
    newest_generation,
    publish_plan,
)
from posetok.run.state.receipts import (
    claimed_outputs,
    erase_shard,
    remove_outputs,
    shards_with_state,
)

MIB = 2**20
MAX_SHARD_INPUTS = 1000
# Enough that a part, its receipt and its task's logs come to under one file per 20 videos.
PARQUET_SHARD_INPUTS = 128


def update_plan(
    out: Path,
    stage: Stage,
    config: Config,
    listing: Listing,
    *,
    overwrite: bool = False,
    prune: bool = False,
    array_tasks: int = 0,
    store: bool = True,
) -> Plan:
    """Many processes may do this at once: one stores its plan, and the others start from that."""
    # The output folder may move, and the inputs are stored as sources and members.
    settings = config.model_dump(mode="json", exclude={"output": {"dir"}, "input": True})
    source = config.input.model_dump(mode="json")
    sources = [source] if listing.from_command and not config.input.files else []
    while True:
        blank = Plan(newest_generation(out), make_recipe(stage, config), settings, sources, [], [])
        stored = _stored_plan(out, overwrite)
        changes = differences(stored.recipe, blank.recipe) if stored else []
        if stored and changes:
            _refuse_change(out, stored, listing, [] if overwrite else changes)
        # To overwrite a few named files is to redo just those. The tasks of a plain array cannot
        # start afresh together either; in both cases the caller clears its own shards.
        whole_run = bool(changes or listing.folders or not stored)
        afresh = overwrite and whole_run and not array_tasks
        base = blank if afresh or not stored else stored
        pruning = prune or (overwrite and whole_run)
        staying, new = reconcile(list(base.members()), listing, pruning)
        shards = [
            replace(shard, members=[staying[m.id] for m in shard.members if m.id in staying])
            for shard in base.shards
        ]
        for lane, members in _group(new, config.output, array_tasks):
            shards.append(Shard(len(shards), len(shards) if lane is None else lane, members))
        plan = replace(blank, generation=base.generation, shards=shards)
        if not pruning:
            plan = replace(
                plan, sources=base.sources + [s for s in sources if s not in base.sources]
            )
        if not overwrite:
            plan = replace(plan, foreign=_foreign(out, base, bool(new)))
        elif not whole_run:
            redone = {member.id + plan.jsonl_suffix for member in listing.members}
            plan = replace(plan, foreign=sorted(set(base.foreign) - redone))
        if not store:
            return plan
        if afresh:
            for index in shards_with_state(out):
                erase_shard(out, index)
        elif plan == stored and not damaged_copies(out, plan):
            return plan
        plan = replace(plan, generation=plan.generation + 1)
        if publish_plan(out, plan):
            # The next commit would remove these too, unless the receipt that names them is lost.
            if not changes and len(staying) < sum(len(shard.members) for shard in base.shards):
                remove_outputs(out, _planned_names(base) - _planned_names(plan))
            return plan


def _refuse_change(out: Path, stored: Plan, listing: Listing, changes: list[str]) -> None:
    inside = (m.path for m in listing.members if m.path.startswith(f"{out}/"))
    if path := next((p for p in inside if stored.is_output_name(os.path.basename(p))), None):
        raise UsageError(
            f"{path} is an output of the `{stored.stage}` run in {out}, and a folder holds one "
            "run. Use a new --output-dir"
        )
    if changes:
        lines = "".join(f"\n  {change}" for change in changes)
        raise UsageError(
            f"{out} was made with other settings:{lines}\n"
            "Add --overwrite to redo it, or use a new --output-dir"
        )


def _stored_plan(out: Path, overwrite: bool) -> Plan | None:
    try:
        return load_plan(out)
    except NoRunError:
        return None
    except DamagedStateError:
        if overwrite:
            return None
        raise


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
