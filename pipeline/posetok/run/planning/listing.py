"""Finds a command's inputs and the video id that each one's path gives."""

import fnmatch
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from posetok.errors import UsageError
from posetok.formats.records.blocks import JSONL_SUFFIXES, PART_NAME, record_stem
from posetok.formats.tracks.read import track_stem
from posetok.run.config import Config, InputSettings
from posetok.run.stages import Stage
from posetok.run.state.plan import Member, Plan

log = logging.getLogger(__name__)


class NoInputsError(UsageError):
    """The folder or list is not there, or is empty."""


@dataclass(frozen=True)
class Listing:
    members: list[Member]
    folders: tuple[str, ...]  # those that were searched, each with a slash at its end
    from_command: bool = True  # rather than from the run's stored sources

    def searched(self, path: str) -> bool:
        return path.startswith(self.folders)


def list_inputs(stage: Stage, config: Config, named: list[str]) -> Listing:
    """Arguments and a list win over the folder, which then only gives their ids."""
    if named:
        return Listing(_unique(_named_member(path, stage, config) for path in named), ())
    if not (folder := config.input.dir):
        raise UsageError("no inputs. Give --input-dir, --file-list, or files as arguments")
    return Listing(_unique(_folder_members(folder, stage, config)), (f"{folder.resolve()}/",))


def list_again(out: Path, plan: Plan) -> Listing:
    """What the run's folders and lists hold now. One that is gone or empty adds nothing."""
    known = {member.path: member for member in plan.members()}
    members: list[Member] = []
    folders: tuple[str, ...] = ()
    for source in plan.sources:
        config = plan.config.changed({"input": source, "output.dir": out})
        if config.input.file_list and not config.input.file_list.is_file():
            continue  # A pipe can be read only once.
        with suppress(NoInputsError):
            listing = list_inputs(plan.stage, config, named_paths(config.input))
            members += (known.get(member.path, member) for member in listing.members)
            folders += listing.folders
    return Listing(_unique(members), folders, from_command=False)


def named_paths(settings: InputSettings) -> list[str]:
    listed = _read_list(settings.file_list) if settings.file_list else []
    return [*map(str, settings.files), *listed]


def same_id_error(first: Member, second: Member, remedy: str) -> UsageError:
    return UsageError(
        f"two inputs have the video id {first.id!r}: {first.path} and {second.path}. {remedy}"
    )


def _unique(members: Iterable[Member]) -> list[Member]:
    by_id: dict[str, Member] = {}
    for member in members:
        if not member.path.isprintable() and any("\ud800" <= c <= "\udfff" for c in member.path):
            raise UsageError(f"{member.path!r}: the name is not UTF-8. Rename the file")
        if (first := by_id.setdefault(member.id, member)).path != member.path:
            raise same_id_error(first, member, "Rename one, or leave one out")
    return list(by_id.values())


def walk(folder: Path, recursive: bool = True, skip: frozenset[str] = frozenset()) -> Iterator[str]:
    """Relative paths of the files in a folder, without hidden ones or those under `skip`."""
    root = os.path.realpath(folder)
    stack: list[tuple[str, tuple[str, ...]]] = [("", (root,))]
    while stack:
        prefix, ancestors = stack.pop()
        for entry in os.scandir(ancestors[-1]):
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif not recursive:
                yield f"{prefix}{entry.name}/"
            elif (real := os.path.realpath(entry.path)) not in skip and real not in ancestors:
                stack.append((f"{prefix}{entry.name}/", (*ancestors, real)))


def _folder_members(folder: Path, stage: Stage, config: Config) -> list[Member]:
    if not folder.is_dir():
        raise NoInputsError(f"{folder} is not a folder. Check --input-dir")
    root = os.path.realpath(folder)
    others = (config.output.dir, *config.side_paths.values())
    skip = frozenset(os.path.realpath(path) for path in others if path)
    if (
        stage.reads != "windows"
        and config.output.dir
        and os.path.realpath(config.output.dir) == root
    ):
        raise UsageError(f"outputs in {folder} would be taken for inputs. Use another --output-dir")

    members, passed_over = [], []
    for relative in sorted(walk(folder, bool(config.input.recursive), skip)):
        path = os.path.join(root, relative)
        if path in skip or not fnmatch.fnmatchcase(relative, config.input.pattern):
            continue
        if (video_id := _video_id(path, relative, stage)) is None:
            passed_over.append(relative)
        else:
            members.append(Member(video_id, path))

    examples = ", ".join(passed_over[:3]) + (", ..." if len(passed_over) > 3 else "")
    if any(name.endswith("/") for name in passed_over):
        examples += "; --set input.recursive=true looks in subfolders"
    if not members:
        kind = stage.reads
        wanted = f"*{JSONL_SUFFIXES[kind]} or part-*.parquet" if kind != "tracks" else "pose track"
        found = f" It holds {examples}." if passed_over else ""
        raise NoInputsError(
            f"{folder} has no {wanted} file.{found} "
            "`posetok run` reads tracks, and `posetok tokenize` reads *_cleaned.jsonl windows"
        )
    if passed_over:
        log.info("not inputs of `%s`, so passed over (%d): %s", stage, len(passed_over), examples)
    return members


def _named_member(path: str, stage: Stage, config: Config) -> Member:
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
    return Member(os.path.splitext(relative)[0] if video_id is None else video_id, path)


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


def _read_list(file_list: Path) -> list[str]:
    try:
        text = file_list.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise NoInputsError(f"{file_list}: {error.strerror}. Check --file-list") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{file_list}: not UTF-8 text. Save it as UTF-8") from error
    if "\0" in text:
        raise UsageError(f"{file_list}: not UTF-8 text. Save it as UTF-8")
    lines = (line.strip() for line in text.split("\n"))
    # Spreadsheets and "Copy as path" put quotes around a path.
    paths = [line.strip('"') for line in lines if line]
    paths = [path for path in paths if not path.startswith("# ") or os.path.exists(path)]
    if not paths:
        raise NoInputsError(f"{file_list} names no input. Write one path on each line")
    return [os.path.join(os.getcwd(), os.path.expanduser(path)) for path in paths]
