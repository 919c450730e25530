"""Matches a command's inputs with those that the run already has."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from posetok.errors import PosetokError, UsageError
from posetok.run.planning.listing import Listing, same_id_error
from posetok.run.state.plan import PlannedInput, id_key, looks_purged
from posetok.wording import counted

log = logging.getLogger(__name__)


class Membership(NamedTuple):
    staying: dict[str, PlannedInput]  # by id, at their present paths
    new: list[PlannedInput]
    pruned: list[str]  # the paths of listed inputs that leave because they are out of reach


def reconcile(
    old: list[PlannedInput], listing: Listing, drop_unnamed: bool, drop_missing: bool
) -> Membership:
    """Unless one is asked to drop, only an input whose file was plainly deleted leaves the run."""
    staying, new = _match(old, listing, drop_unnamed)
    unnamed = [] if drop_unnamed else [member for member in old if member.id not in staying]
    present = [member for member in unnamed if os.path.exists(member.path)]
    pruned = _out_of_reach(staying.values()) if drop_missing else []
    staying |= {member.id: member for member in unnamed}
    if drop_missing:
        leaving = pruned + _out_of_reach(unnamed)
    else:
        vanished = set(unnamed) - set(present)
        deleted = _deleted(vanished, [*staying.values(), *new], len(old))
        leaving = [member for member in deleted if not listing.is_awaited(member.path)]
    for member in leaving:
        del staying[member.id]

    if gone := [member for member in old if member.id not in staying]:
        log.warning("removing the records of %s", _such_as(gone))
    if new and old:
        log.info("adding %s", _such_as(new))
    if present and listing.from_command:
        log.warning(
            "keeping the records of %s that this command does not name, such as %s; "
            "--prune removes them",
            counted(len(present), "input"),
            present[0].path,
        )
    return Membership(staying, new, [member.path for member in pruned])


def _match(
    old: list[PlannedInput], listing: Listing, drop_unnamed: bool
) -> tuple[dict[str, PlannedInput], list[PlannedInput]]:
    by_path, by_id = {m.path: m for m in old}, {id_key(m.id): m for m in old}
    staying, new = {}, []
    for member in listing.members:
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


def _deleted(
    vanished: set[PlannedInput], others: list[PlannedInput], total: int
) -> list[PlannedInput]:
    """A few files that are no longer in a folder that still has inputs. The rest are missing."""
    if not vanished or looks_purged(len(vanished), total):
        return []
    lived_in: set[str] = set()
    for other in others:
        if os.path.dirname(other.path) not in lived_in and os.path.exists(other.path):
            lived_in.update(map(str, Path(other.path).parents))
    return [
        member
        for member in vanished
        if os.path.dirname(member.path) in lived_in and _is_no_such_name(member.path)
    ]


def _is_no_such_name(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _out_of_reach(members: Iterable[PlannedInput]) -> list[PlannedInput]:
    return [member for member in members if not os.access(member.path, os.R_OK)]


def _such_as(members: list[PlannedInput]) -> str:
    return f"{counted(len(members), 'input')}, such as {members[0].path}"
