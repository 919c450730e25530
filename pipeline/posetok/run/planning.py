"""Brings the stored plan up to date with a command's inputs and settings."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from posetok.errors import PosetokError, UsageError
from posetok.readers.folder import take_of
from posetok.run import state
from posetok.run.config import Config, Tables
from posetok.run.listing import STARTED_IN, Listing, is_left_out, same_id_error, walk
from posetok.run.plan import Plan, PlannedInput, id_key, looks_purged
from posetok.run.sharding import next_shards
from posetok.run.stages import Stage, differences
from posetok.store.blocks import part_name
from posetok.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    out: Path
    stage: Stage
    config: Config
    listing: Listing
    overwrite: bool = False
    prune: bool = False
    array_tasks: int = 0


def update_plan(request: Request, store: bool = True) -> Plan:
    """Many processes may do this at once: one stores its plan, and the others start from that."""
    out, recipe = request.out, request.stage.recipe(request.config)
    while True:
        blank = Plan(state.newest_generation(out), recipe, _settings(request.config), [], [], [])
        stored = stored_plan(out, request.overwrite)
        changes = differences(stored.stage.recipe(stored.config), recipe) if stored else []
        if stored and changes:
            _refuse_change(out, stored, request.listing, [] if request.overwrite else changes)
        # --overwrite leaves the other inputs alone if it names its own and keeps the recipe.
        is_afresh = request.overwrite and bool(changes or not stored or request.listing.folders)
        # An array's tasks cannot start afresh together, so each clears its own shards later.
        erases = is_afresh and not request.array_tasks
        base = stored if stored and not erases else blank
        blank = blank if changes else replace(blank, recipe=base.recipe)
        plan, has_shrunk = _next_plan(request, is_afresh, base, blank)
        if not store or (not erases and plan == stored and not state.damaged_copies(out, plan)):
            return plan
        for files in state.ShardFiles.all_in(out) if erases else ():
            files.erase()
        plan = replace(plan, generation=plan.generation + 1)
        if state.publish_plan(out, plan):
            # The next commit would remove these too, unless the receipt that names them is lost.
            if has_shrunk and not changes:
                state.remove_outputs(out, _planned_names(base) - _planned_names(plan))
            return plan


def stored_plan(out: Path, overwrite: bool) -> Plan | None:
    with suppress(state.DamagedStateError if overwrite else state.NoRunError, state.NoRunError):
        return state.load_plan(out)
    return None


def _next_plan(request: Request, is_afresh: bool, base: Plan, blank: Plan) -> tuple[Plan, bool]:
    """Also tells whether any input has left it."""
    pruned = {*base.pruned, *(request.listing.unreadable if request.prune else ())}
    listing = request.listing.without(pruned)
    only_these = is_afresh or (request.prune and listing.from_command)
    listed, old = listing.members.beside(base)
    wanted = [member for member in old if not is_left_out(member, request.config)]
    staying, new = _match(wanted, listed, listing, only_these)
    # Unless one is asked to drop, only an input whose file was plainly deleted leaves the run.
    unnamed = [] if only_these else [member for member in wanted if member.id not in staying]
    present = [member for member in unnamed if os.path.exists(member.path)]
    new = without_later_copies(new, present) if listing.folders else new
    staying |= {member.id: member for member in unnamed}
    # Each input that has another path now, or None if it leaves.
    moves = {member.id: staying.get(member.id) for member in old}
    if request.prune:
        inputs = (moves.get(member.id, member) for member in base.inputs())
        leaving = [member for member in inputs if member and not os.access(member.path, os.R_OK)]
        pruned.update(member.path for member in set(leaving) - set(unnamed))
    else:
        deleted = _deleted(set(unnamed) - set(present), base, listing)
        leaving = [member for member in deleted if not listing.is_awaited(member.path)]
    moves |= {member.id: None for member in leaving}

    if gone := list({m.id: m for m in (*old, *leaving) if not moves[m.id]}.values()):
        log.warning("removing the records of %s", _such_as(gone))
    if new and base.shards:
        log.info("adding %s", _such_as(new))
    if present and listing.from_command:
        log.warning(
            "keeping %s, which this command does not name; --prune removes them", _such_as(present)
        )

    earlier = blank if only_these else base
    foreign = set() if request.overwrite else _found_foreign(request.out, base, bool(new))
    if request.overwrite and not is_afresh:
        foreign = set(base.foreign) - {m.id + base.jsonl_suffix for m in listing.members}
    seen_again = {str(upstream.job.out) for upstream in listing.upstreams}
    gaps = {
        path: reason
        for path, reason in earlier.gaps.items()
        if path not in seen_again and not listing.searched(f"{path}/")
    }
    tracks = (t for run in listing.upstreams for each in run.results() for t in run.tracks(*each))
    plan = Plan(
        base.generation,
        blank.recipe,
        # A plan that only lacks later settings is left as it is.
        base.settings if _settings(base.config) == blank.settings else blank.settings,
        _with_source(earlier.sources, listing.source),
        next_shards(request.stage, request.config, base.shards, moves, new, request.array_tasks),
        sorted(foreign),
        gaps | listing.gaps,
        sorted(path for path in pruned if not os.access(path, os.R_OK)),
        base.people | {track.name: track.video for track in tracks if track.name != track.video},
    )
    return plan, bool(gone)


def _settings(config: Config) -> Tables:
    # The output folder may move, and the inputs are stored as sources and members.
    apart = {"output": {"dir"}, "input": set(type(config.input).model_fields) - {"exclude"}}
    return config.self_contained().model_dump(mode="json", exclude=apart)


def _with_source(sources: list[Tables], new: Tables | None) -> list[Tables]:
    anywhere = {STARTED_IN: None}
    if new is None or new in sources:
        return sources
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


def _found_foreign(out: Path, base: Plan, has_new_inputs: bool) -> set[str]:
    """Output files that this run did not write. Later, any file under a member's name is ours."""
    known = {name for name in base.foreign if (out / name).exists()}
    if has_new_inputs and out.is_dir():
        found = {name for name in walk(out) if base.is_output_name(name)} - _planned_names(base)
        for files in state.ShardFiles.all_in(out) if found else ():
            found -= files.claimed_outputs()
        known |= found
    # A plan stored meanwhile may own these files; then this plan is never stored.
    if (
        known
        and base.recipe["format"] == "parquet"
        and state.newest_generation(out) == base.generation
    ):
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


def without_later_copies(
    new: list[PlannedInput], unlisted: list[PlannedInput]
) -> list[PlannedInput]:
    """A filtered copy of a take hides the raw one in a listing. A run that has it keeps it."""
    takes = {take_of(member.id, member.path) for member in unlisted}
    return [m for m in new if not takes or take_of(m.id, m.path) not in takes]


def _match(
    old: list[PlannedInput], listed: list[PlannedInput], listing: Listing, drop_unnamed: bool
) -> tuple[dict[str, PlannedInput], list[PlannedInput]]:
    by_path, by_id = {m.path: m for m in old}, {id_key(m.id): m for m in old}
    staying, new = {}, []
    for member in listed:
        twin, namesake = by_path.get(member.path), by_id.get(id_key(member.id))
        if twin and id_key(twin.id) == id_key(member.id):
            staying[twin.id] = twin
        elif twin and not drop_unnamed:
            if listing.searched(member.path):
                raise UsageError(
                    f"{member.path} is in this run as {twin.id!r}, but this --input-dir makes it "
                    f"{member.id!r}. Give the earlier folder, or add --prune to drop the old ids"
                )
            staying[twin.id] = twin
        elif namesake:
            moved = drop_unnamed or _has_moved(namesake, member, listing)
            staying[namesake.id] = PlannedInput(namesake.id, member.path) if moved else namesake
        else:
            new.append(member)
    return staying, new


def _has_moved(old: PlannedInput, listed: PlannedInput, listing: Listing) -> bool:
    """Whether the run's input is now at the listed path, which gives the same id."""
    if not os.path.exists(listed.path):
        if listing.from_command:
            raise PosetokError(
                f"{listed.path} is missing, and the run has the video {old.id!r} from {old.path}. "
                "Nothing was changed. Correct the path, or add --prune to drop its records"
            )
        return False
    if os.path.exists(old.path) and not os.path.samefile(old.path, listed.path):
        remedy = "Rename one, or add --prune to keep only this command's inputs"
        raise same_id_error(old, listed, remedy)
    return True


def _deleted(vanished: set[PlannedInput], plan: Plan, listing: Listing) -> list[PlannedInput]:
    """A few files that are no longer in a folder that still has inputs. The rest are missing."""
    if not vanished or looks_purged(len(vanished), sum(1 for _ in plan.inputs())):
        return []
    lived_in: set[str] = set()
    for other in chain(listing.members, plan.inputs()):
        if os.path.dirname(other.path) not in lived_in and os.path.exists(other.path):
            lived_in.update(map(str, Path(other.path).parents))
    return [m for m in vanished if os.path.dirname(m.path) in lived_in and _is_no_such_name(m.path)]


def _is_no_such_name(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _such_as(members: list[PlannedInput]) -> str:
    return f"{counted(len(members), 'input')}, such as {members[0].path}"
