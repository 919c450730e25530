"""Finds a command's inputs, and the video id that each one's path gives."""

import errno
import logging
import os
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import compress, islice
from pathlib import Path

import msgspec
import numpy as np

from posetok.errors import UsageError
from posetok.readers.read import track_stem
from posetok.readers.registry import choose_tracks
from posetok.run.config import Config, InputSettings, Tables
from posetok.run.plan import Plan, PlannedInput, id_key
from posetok.run.stages import Stage
from posetok.store.blocks import JSONL_SUFFIXES, PART_NAME, record_stem

log = logging.getLogger(__name__)

_UNREADABLE = "it cannot be read ({0.strerror}). Make it readable, or leave it out with --prune"
STARTED_IN = "started_in"  # in a stored source: where its list's relative paths start


class NoInputsError(UsageError):
    """The folder or list is not there, or is empty."""


class Members:
    """Inputs with distinct ids. They are held compressed, since a million objects take 300 MB."""

    def __init__(self, members: Iterable[PlannedInput] = ()) -> None:
        self._packs: list[bytes] = []
        keys, rest = array("q"), iter(members)
        while pack := list(islice(rest, 1000)):
            keys.extend(hash(id_key(member.id)) for member in pack)
            try:
                self._packs.append(zlib.compress(msgspec.json.encode(pack), 1))
            except UnicodeEncodeError as error:
                raise UsageError(f"{error.object!r}: the name is not UTF-8. Rename it") from None
        if len(np.unique(keys)) < len(keys):
            by_id: dict[str, PlannedInput] = {}
            for member in self:
                if (first := by_id.setdefault(id_key(member.id), member)).path != member.path:
                    raise same_id_error(first, member, "leave one out with input.exclude")
            self._packs = Members(by_id.values())._packs

    def __iter__(self) -> Iterator[PlannedInput]:
        for pack in self._packs:
            yield from msgspec.json.decode(zlib.decompress(pack), type=list[PlannedInput])

    def beside(self, plan: Plan) -> tuple[list[PlannedInput], list[PlannedInput]]:
        """Those that the plan lacks, and the plan's inputs that are not among these."""
        ours, theirs = (np.fromiter(map(hash, each), np.int64) for each in (self, plan.inputs()))
        are_new, are_unlisted = ~np.isin(ours, theirs), ~np.isin(theirs, ours)
        return list(compress(self, are_new)), list(compress(plan.inputs(), are_unlisted))


def same_id_error(first: PlannedInput, second: PlannedInput, remedy: str) -> UsageError:
    spelling = "" if first.id == second.id else " (spelt as Unicode's NFC and NFD)"
    return UsageError(
        f"two inputs have the video id {first.id!r}{spelling}: {first.path} and {second.path}. "
        f"Rename one, or {remedy}"
    )


@dataclass(frozen=True)
class Listing:
    members: Members
    folders: tuple[str, ...] = ()  # those that were searched, each with a slash at its end
    unreadable: dict[str, str] = field(default_factory=dict)  # their subfolders, and why
    source: Tables | None = None  # how to list the command's folder or list again
    from_command: bool = True  # rather than from the run's stored sources

    def without(self, paths: Collection[str]) -> "Listing":
        unreadable = {path: why for path, why in self.unreadable.items() if path not in paths}
        members = Members(m for m in self.members if m.path not in paths) if paths else self.members
        return replace(self, members=members, unreadable=unreadable)


def named_paths(settings: InputSettings) -> list[str]:
    """The arguments, and the list's paths, which may be relative to the working folder."""
    if not (file := settings.file_list):
        return list(map(str, settings.files))
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise NoInputsError(f"{file}: {error.strerror}. Check --file-list") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{file}: not UTF-8 text. Save it as UTF-8")
    # Spreadsheets and "Copy as path" put quotes around a path.
    lines = filter(None, (line.strip().strip('"') for line in text.split("\n")))
    if not (paths := [path for path in lines if not path.startswith("# ") or os.path.exists(path)]):
        raise NoInputsError(f"{file} names no input. Write one path on each line")
    return [*map(str, settings.files), *map(os.path.expanduser, paths)]


def list_inputs(stage: Stage, config: Config, named: list[str]) -> Listing:
    """Arguments and a list win over the folder, which then only gives their ids."""
    inputs = config.input
    source = None if inputs.files else inputs.model_dump(mode="json", exclude={"exclude"})
    if source and not all(map(os.path.isabs, named)):
        source[STARTED_IN] = os.getcwd()
    if named:
        members = (_named_member(path, stage, config) for path in named)
        return Listing(Members(m for m in members if not is_left_out(m, config)), source=source)
    if not inputs.dir:
        raise UsageError("no inputs. Give --input-dir, --file-list, or files as arguments")
    return replace(_list_folder(inputs.dir, stage, config), source=source)


def list_again(out: Path, plan: Plan, config: Config) -> Listing:
    """What the run's folders and lists hold now. One that is gone or empty adds nothing."""
    listings = []
    for source in plan.sources:
        settings = {f"input.{key}": value for key, value in source.items() if key != STARTED_IN}
        own, start = config.changed(settings | {"output.dir": out}), source.get(STARTED_IN)
        if own.input.file_list and not os.path.isfile(own.input.file_list):
            continue  # A pipe can be read only once.
        with suppress(NoInputsError):
            paths = (path for path in named_paths(own.input) if start or os.path.isabs(path))
            named = [os.path.join(start or "", path) for path in paths]
            if named or not own.input.file_list:
                listings.append(list_inputs(plan.stage, own, named))
    # A file keeps the id that it has, whichever folder or list names it.
    known = {member.path: member for member in plan.inputs()} if listings[1:] else {}
    return Listing(
        Members(known.get(m.path, m) for listing in listings for m in listing.members),
        tuple(folder for listing in listings for folder in listing.folders),
        {path: why for listing in listings for path, why in listing.unreadable.items()},
        from_command=False,
    )


def is_left_out(member: PlannedInput, config: Config) -> bool:
    return bool(config.input.exclude) and config.input.excludes(member.id, *member.names)


def _list_folder(folder: Path, stage: Stage, config: Config) -> Listing:
    if not os.path.isdir(folder):
        raise NoInputsError(f"{folder} is not a folder. Check --input-dir")
    root, inputs = os.path.realpath(folder), config.input
    sides = (path for source in config.all_sources for path in source.side_paths.values())
    skip = frozenset(os.path.realpath(path) for path in (config.output.dir, *sides) if path)
    if stage.reads != "windows" and os.path.realpath(config.output.dir or "/") == root:
        raise UsageError(f"outputs in {folder} would be taken for inputs. Use another --output-dir")

    found, passed_over, unreadable = [], [], dict[str, str]()
    for relative in sorted(walk(folder, bool(inputs.recursive), skip, unreadable)):
        path = os.path.join(root, relative)
        if path in skip or not fnmatchcase(relative, inputs.pattern):
            continue
        if (video_id := _video_id(path, relative, stage)) is None:
            passed_over += [] if inputs.excludes(relative) else [relative]
        elif not inputs.excludes(video_id, relative, path):
            found.append(relative)

    examples = ", ".join(passed_over[:3]) + (", ..." if len(passed_over) > 3 else "")
    if any(name.endswith("/") for name in passed_over):
        examples += "; --set input.recursive=true looks in subfolders"
    for path, why in () if found else unreadable.items():
        raise NoInputsError(f"{path}: {why}")
    if not found:
        kind = stage.reads
        wanted = "pose track" if kind == "tracks" else f"*{JSONL_SUFFIXES[kind]} or part-*.parquet"
        raise NoInputsError(
            f"{folder} has no {wanted} file{' that is not excluded' * bool(inputs.exclude)}."
            f"{examples and f' It holds {examples}.'} `posetok run` reads tracks, and "
            "`posetok tokenize` reads *_cleaned.jsonl windows"
        )
    if passed_over:
        log.info("not inputs of `%s`, so passed over (%d): %s", stage, len(passed_over), examples)
    if stage.reads == "tracks":
        found, notes = choose_tracks(
            found, lambda name: config.source_for(name, f"{root}/{name}").settings, Path(root)
        )
        for note in notes:
            log.info("%s", note)
    paths = ((os.path.join(root, relative), relative) for relative in found)
    members = (PlannedInput(_video_id(path, name, stage) or "", path) for path, name in paths)
    return Listing(Members(members), (f"{root}/",), unreadable)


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
    if stage.reads == "tracks" and name.endswith(JSONL_SUFFIXES["windows"]):
        raise UsageError(f"{path} holds windows, not tracks. Give it to `posetok tokenize`")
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


def walk(
    folder: Path,
    recursive: bool = True,
    skip: frozenset[str] = frozenset(),
    unreadable: dict[str, str] | None = None,
) -> Iterator[str]:
    """Relative paths of the files, without hidden ones or those under `skip`.

    A folder that cannot be read is put in `unreadable`, with the reason.
    """
    unreadable = {} if unreadable is None else unreadable
    root = os.path.realpath(folder)
    stack: list[tuple[str, tuple[str, ...]]] = [("", (root,))]
    while stack:
        prefix, ancestors = stack.pop()
        try:
            entries = os.scandir(ancestors[-1])
        except OSError as error:
            # A volume's own, which only root may read.
            if os.path.basename(ancestors[-1]) != "lost+found":
                unreadable[f"{root}/{prefix}".rstrip("/")] = _UNREADABLE.format(error)
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            try:
                is_folder = entry.is_dir()
            except OSError as error:
                is_folder = False  # As an input, it fails with the reason.
                if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                    unreadable[f"{root}/{prefix}{entry.name}"] = _UNREADABLE.format(error)
            if not is_folder:
                yield prefix + entry.name
            elif not recursive:
                yield f"{prefix}{entry.name}/"
            elif (real := os.path.realpath(entry.path)) not in skip and real not in ancestors:
                stack.append((f"{prefix}{entry.name}/", (*ancestors, real)))
