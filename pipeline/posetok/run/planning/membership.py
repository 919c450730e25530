"""Matches a command's inputs with those that the run already has."""

import logging
import os
from pathlib import Path

from posetok.errors import UsageError
from posetok.run.planning.listing import Listing, same_id_error
from posetok.run.state.plan import Member
from posetok.wording import counted

log = logging.getLogger(__name__)


def reconcile(
    old: list[Member], listing: Listing, prune: bool
) -> tuple[dict[str, Member], list[Member]]:
    """The old members that stay, by id and at their present paths, and the new ones.

    Unless asked to prune, only an input whose file was plainly deleted leaves the run.
    """
    by_path, by_id = {m.path: m for m in old}, {m.id: m for m in old}
    staying, new = {}, []
    for member in listing.members:
        twin, namesake = by_path.get(member.path), by_id.get(member.id)
        if twin and twin.id != member.id and not prune:
            if listing.searched(member.path):
                raise UsageError(
                    f"{member.path} is in this run as {twin.id!r}, but this --input-dir makes it "
                    f"{member.id!r}. Give the earlier folder, or add --prune to drop the old ids"
                )
            staying[twin.id] = twin
        elif namesake:
            if not twin and not prune and _are_two_files(namesake.path, member.path):
                remedy = "Rename one, or add --prune to keep only this command's inputs"
                raise same_id_error(namesake, member, remedy)
            staying[member.id] = member
        else:
            new.append(member)

    if staying and not new and not any(os.path.exists(m.path) for m in staying.values()):
        raise _gone_error(next(iter(staying.values())))
    unlisted = [member for member in old if member.id not in staying]
    present = [] if prune else [member for member in unlisted if os.path.lexists(member.path)]
    staying |= {member.id: member for member in present}
    gone = [member for member in unlisted if member.id not in staying]
    lived_in = {os.path.dirname(member.path) for member in staying.values()} if gone else set()
    for member in () if prune else gone:
        # An unmounted disk must not cost the output.
        folder = Path(member.path).parent
        dangling = any(
            path.is_symlink() and not path.exists() for path in (folder, *folder.parents)
        )
        if dangling or not (listing.searched(member.path) or str(folder) in lived_in):
            raise _gone_error(member)
    if gone:
        log.warning(
            "removing the records of %s, such as %s", counted(len(gone), "input"), gone[0].path
        )
    if new and old:
        log.info("adding %s, such as %s", counted(len(new), "input"), new[0].path)
    if present and listing.from_command:
        log.warning(
            "keeping the records of %s that this command does not name, such as %s; "
            "--prune removes them",
            counted(len(present), "input"),
            present[0].path,
        )
    return staying, new


def _are_two_files(first: str, second: str) -> bool:
    try:
        return not os.path.samefile(first, second)
    except OSError:
        return False


def _gone_error(member: Member) -> UsageError:
    return UsageError(
        f"{member.path} is gone, and so is every input of this run beside it. Restore them or "
        "name their new place. To drop the records of inputs that the command does not name, "
        "run it with --prune"
    )
