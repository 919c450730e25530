"""Finds a command's inputs and the video id that each one's path gives."""

import fnmatch
import logging
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from posetok.errors import UsageError
from posetok.readers.folder import choose_tracks
from posetok.readers.read import track_stem
from posetok.run.config import Config
from posetok.run.planning.file_list import NoInputsError, anchored, named_paths
from posetok.run.planning.upstream import Upstream, survey_upstream, upstreams_of
from posetok.run.planning.walk import walk
from posetok.run.stages import Stage
from posetok.run.state.plan import Plan, PlannedInput, id_key
from posetok.store.blocks import JSONL_SUFFIXES, PART_NAME, record_stem

log = logging.getLogger(__name__)

STARTED_IN = "started_in"  # in a stored source: where its list's relative paths start


@dataclass(frozen=True)
class Listing:
    members: list[PlannedInput]
    folders: tuple[str, ...] = ()  # those that were searched, each with a slash at its end
    unreadable: dict[str, str] = field(default_factory=dict)  # their subfolders, and why
    upstreams: tuple[Upstream, ...] = ()
    source: dict[str, Any] | None = None  # how to list the command's folder or list again
    from_command: bool = True  # rather than from the run's stored sources

    def searched(self, path: str) -> bool:
        return path.startswith(self.folders)

    def is_awaited(self, path: str) -> bool:
        """Whether it lies in an unfinished run, which may yet write it again."""
        return any(path.startswith(f"{u.folder}/") for u in self.upstreams if not u.finished)

    @property
    def gaps(self) -> dict[str, str]:
        """The places that may have more inputs than were found, and why."""
        unfinished = (
            "this run, which wrote the inputs, was unfinished, damaged or out of date. "
            "Finish it, then run the later command again"
        )
        return {
            path: f"it cannot be read ({why}). Make it readable, or leave it out with --prune"
            for path, why in self.unreadable.items()
        } | {upstream.folder: unfinished for upstream in self.upstreams if not upstream.finished}

    def without(self, pruned: Collection[str]) -> "Listing":
        """What was pruned while out of reach stays out for as long as it is."""
        if not (away := {path for path in pruned if not os.access(path, os.R_OK)}):
            return self
        unreadable = {path: why for path, why in self.unreadable.items() if path not in away}
        members = [member for member in self.members if member.path not in away]
        return replace(self, members=members, unreadable=unreadable)


def list_inputs(stage: Stage, config: Config, named: list[str]) -> Listing:
    """Arguments and a list win over the folder, which then only gives their ids."""
    source = None if config.input.files else config.input.model_dump(mode="json")
    if source and not all(map(os.path.isabs, named)):
        source[STARTED_IN] = os.getcwd()
    if named:
        listing = Listing(_unique(_named_member(path, stage, config) for path in named))
    elif config.input.dir:
        listing = _list_folder(config.input.dir, stage, config)
    else:
        raise UsageError("no inputs. Give --input-dir, --file-list, or files as arguments")
    upstream = survey_upstream(stage, config, named)
    return replace(listing, upstreams=(upstream,) if upstream else (), source=source)


def list_again(out: Path, plan: Plan) -> Listing:
    """What the run's folders and lists hold now. One that is gone or empty adds nothing."""
    known, listings = {member.path: member for member in plan.inputs()}, []
    for source in plan.sources:
        settings = {key: value for key, value in source.items() if key != STARTED_IN}
        config = plan.config.changed({"input": settings, "output.dir": out})
        if config.input.file_list and not os.path.isfile(config.input.file_list):
            continue  # A pipe can be read only once.
        with suppress(NoInputsError):
            named = anchored(named_paths(config.input), source.get(STARTED_IN), known)
            if named or not config.input.file_list:
                listings.append(list_inputs(plan.stage, config, named))
    upstreams = [upstream for listing in listings for upstream in listing.upstreams]
    # Inputs that were given as arguments are in no stored source.
    upstreams += upstreams_of(plan, {upstream.folder for upstream in upstreams})
    return Listing(
        _unique(known.get(m.path, m) for listing in listings for m in listing.members),
        tuple(folder for listing in listings for folder in listing.folders),
        {path: why for listing in listings for path, why in listing.unreadable.items()},
        tuple(upstreams),
        from_command=False,
    )


def same_id_error(first: PlannedInput, second: PlannedInput, remedy: str) -> UsageError:
    spelling = "" if first.id == second.id else " (spelt as Unicode's NFC and NFD)"
    return UsageError(
        f"two inputs have the video id {first.id!r}{spelling}: {first.path} and {second.path}. "
        + remedy
    )


def _unique(members: Iterable[PlannedInput]) -> list[PlannedInput]:
    by_id: dict[str, PlannedInput] = {}
    for member in members:
        if not member.path.isprintable() and any("\ud800" <= c <= "\udfff" for c in member.path):
            raise UsageError(f"{member.path!r}: the name is not UTF-8. Rename the file")
        if (first := by_id.setdefault(id_key(member.id), member)).path != member.path:
            raise same_id_error(first, member, "Rename one, or leave one out")
    return list(by_id.values())


def _list_folder(folder: Path, stage: Stage, config: Config) -> Listing:
    if not os.path.isdir(folder):
        raise NoInputsError(f"{folder} is not a folder. Check --input-dir")
    root = os.path.realpath(folder)
    others = (config.output.dir, *config.side_paths.values())
    skip = frozenset(os.path.realpath(path) for path in others if path)
    if stage.reads != "windows" and os.path.realpath(config.output.dir or "/") == root:
        raise UsageError(f"outputs in {folder} would be taken for inputs. Use another --output-dir")

    found, passed_over, unreadable = {}, [], dict[str, str]()
    for relative in sorted(walk(folder, bool(config.input.recursive), skip, unreadable)):
        path = os.path.join(root, relative)
        if path in skip or not fnmatch.fnmatchcase(relative, config.input.pattern):
            continue
        if (video_id := _video_id(path, relative, stage)) is None:
            passed_over.append(relative)
        else:
            found[relative] = PlannedInput(video_id, path)

    examples = ", ".join(passed_over[:3]) + (", ..." if len(passed_over) > 3 else "")
    if any(name.endswith("/") for name in passed_over):
        examples += "; --set input.recursive=true looks in subfolders"
    for path, why in () if found else unreadable.items():
        raise NoInputsError(f"{path} cannot be read ({why}). Check its permissions")
    if not found:
        kind = stage.reads
        wanted = "pose track" if kind == "tracks" else f"*{JSONL_SUFFIXES[kind]} or part-*.parquet"
        holds = f" It holds {examples}." if passed_over else ""
        raise NoInputsError(
            f"{folder} has no {wanted} file.{holds} "
            "`posetok run` reads tracks, and `posetok tokenize` reads *_cleaned.jsonl windows"
        )
    if passed_over:
        log.info("not inputs of `%s`, so passed over (%d): %s", stage, len(passed_over), examples)
    taken = list(found)
    if stage.reads == "tracks":
        taken, warnings = choose_tracks(taken, config.source)
        for warning in warnings:
            log.warning("warning: %s", warning)
    return Listing(_unique(found[relative] for relative in taken), (f"{root}/",), unreadable)


def _named_member(path: str, stage: Stage, config: Config) -> PlannedInput:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Give it as --input-dir")
    parent, name = os.path.split(path)
    # The file itself may be a link whose name is the video id, so only its folder is resolved.
    path = os.path.join(os.path.realpath(parent), name)
    relative = name
    if config.input.dir and config.input.recursive:
        inside = os.path.relpath(path, os.path.realpath(config.input.dir))
        relative = name if inside.startswith("../") else inside
    video_id = _video_id(path, relative, stage)
    return PlannedInput(os.path.splitext(relative)[0] if video_id is None else video_id, path)


def _video_id(path: str, relative: str, stage: Stage) -> str | None:
    folder, slash, name = relative.rpartition("/")
    if PART_NAME.fullmatch(name) and not slash:
        # Every run numbers its parts from 0, so the folder tells them apart.
        folder, slash = os.path.basename(os.path.dirname(path)), "/"
    if stage.reads != "tracks":
        stem = record_stem(name, stage.reads)
    elif name.endswith((JSONL_SUFFIXES["windows"], JSONL_SUFFIXES["tokens"])):
        stem = None
    else:
        stem = track_stem(name)
    return None if stem is None else folder + slash + stem
