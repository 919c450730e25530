"""Brings the stored plan up to date with a command's inputs and settings."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from posetok.errors import UsageError
from posetok.run.config import Config
from posetok.run.planning.listing import STARTED_IN, Listing
from posetok.run.planning.membership import reconcile
from posetok.run.planning.sharding import next_shards
from posetok.run.planning.walk import walk
from posetok.run.recipe import differences, make_recipe
from posetok.run.stages import Stage
from posetok.run.state.files import DamagedStateError
from posetok.run.state.plan import (
    NoRunError,
    Plan,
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
from posetok.store.blocks import part_name

log = logging.getLogger(__name__)

_SIDE_FLAGS = {"fps_json": "--fps-json ", "presence_dir": "--presence-dir "}


@dataclass(frozen=True)
class Request:
    out: Path
    stage: Stage
    config: Config
    listing: Listing
    overwrite: bool = False
    prune: bool = False
    array_tasks: int = 0


class _Case(NamedTuple):
    keeps_shards: bool
    keeps_unnamed_inputs: bool  # unless --prune is given
    foreign: Literal["looked for", "kept but the named", "forgotten"]


# Where a case of --overwrite keeps the shards, the caller clears those that are its own.
_RESUME = _Case(True, True, "looked for")
_OVERWRITE_NAMED_FILES = _Case(True, True, "kept but the named")
_OVERWRITE_ARRAY_SHARE = _Case(True, False, "forgotten")  # Tasks cannot start afresh together.
_OVERWRITE_ALL = _Case(False, False, "forgotten")


def _case_of(request: Request, same_recipe: bool) -> _Case:
    if not request.overwrite:
        return _RESUME
    if same_recipe and not request.listing.folders:
        return _OVERWRITE_NAMED_FILES
    return _OVERWRITE_ARRAY_SHARE if request.array_tasks else _OVERWRITE_ALL


def update_plan(request: Request, store: bool = True) -> Plan:
    """Many processes may do this at once: one stores its plan, and the others start from that."""
    out, recipe = request.out, make_recipe(request.stage, request.config)
    while True:
        blank = Plan(newest_generation(out), recipe, _settings(request.config), [], [], [])
        stored = _stored_plan(out, request.overwrite)
        changes = differences(stored.recipe, recipe) if stored else []
        if stored and changes:
            _refuse_change(out, stored, request.listing, [] if request.overwrite else changes)
        if stored and not request.overwrite and request.stage.reads == "tracks":
            _warn_of_omitted_sides(stored.config, request.config)
        case = _case_of(request, same_recipe=bool(stored and not changes))
        base = stored if stored and case.keeps_shards else blank
        plan, has_shrunk = _next_plan(request, case, base, blank)
        if not store or (case.keeps_shards and plan == stored and not damaged_copies(out, plan)):
            return plan
        for index in () if case.keeps_shards else shards_with_state(out):
            erase_shard(out, index)
        plan = replace(plan, generation=plan.generation + 1)
        if publish_plan(out, plan):
            # The next commit would remove these too, unless the receipt that names them is lost.
            if has_shrunk and not changes:
                remove_outputs(out, _planned_names(base) - _planned_names(plan))
            return plan


def _next_plan(request: Request, case: _Case, base: Plan, blank: Plan) -> tuple[Plan, bool]:
    """Also tells whether any input has left it."""
    pruned = {*base.pruned, *(request.listing.unreadable if request.prune else ())}
    listing, old = request.listing.without(pruned), list(base.inputs())
    only_these = not case.keeps_unnamed_inputs or (request.prune and listing.from_command)
    members = reconcile(old, listing, drop_unnamed=only_these, drop_missing=request.prune)
    earlier = blank if only_these else base

    foreign: set[str] = set()
    if case.foreign == "looked for":
        foreign = _found_foreign(request.out, base, bool(members.new))
    elif case.foreign == "kept but the named":
        foreign = set(base.foreign) - {m.id + base.jsonl_suffix for m in listing.members}
    seen_again = {upstream.folder for upstream in listing.upstreams}
    gaps = {
        path: reason
        for path, reason in earlier.gaps.items()
        if path not in seen_again and not listing.searched(f"{path}/")
    }
    plan = Plan(
        base.generation,
        blank.recipe,
        # A plan that only lacks later settings is left as it is.
        base.settings if _settings(base.config) == blank.settings else blank.settings,
        _with_source(earlier.sources, listing.source),
        next_shards(request.stage, request.config, base.shards, *members[:2], request.array_tasks),
        sorted(foreign),
        gaps | listing.gaps,
        sorted(path for path in pruned.union(members.pruned) if not os.access(path, os.R_OK)),
        base.people | {k: v for upstream in listing.upstreams for k, v in upstream.people.items()},
    )
    return plan, len(members.staying) < len(old)


def _settings(config: Config) -> dict[str, Any]:
    # The output folder may move, and the inputs are stored as sources and members.
    return config.model_dump(mode="json", exclude={"output": {"dir"}, "input": True})


def _with_source(sources: list[dict[str, Any]], new: dict[str, Any] | None) -> list[dict[str, Any]]:
    if new is None or new in sources:
        return sources
    anywhere = {STARTED_IN: None}
    return [*(old for old in sources if old | anywhere != new | anywhere), new]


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


def _warn_of_omitted_sides(stored: Config, asked: Config) -> None:
    """Side files are no part of the recipe, so leaving them out is not refused."""
    for key, path in stored.side_paths.items():
        if key not in asked.side_paths:
            log.warning(
                "warning: this run was made with %s%s, which this command leaves out, so its "
                "videos are redone without it. If that is a mistake, add it and run again",
                _SIDE_FLAGS.get(key, f"--set source.{key}="),
                path,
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


def _found_foreign(out: Path, base: Plan, has_new_inputs: bool) -> set[str]:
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
    return known


def _planned_names(plan: Plan) -> set[str]:
    if plan.recipe["format"] == "parquet":
        return {part_name(shard.index) for shard in plan.shards}
    suffix = plan.jsonl_suffix
    return {member.id + suffix for member in plan.members()} - set(plan.foreign)
