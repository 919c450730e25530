"""Finds a command's inputs, and brings the stored plan and its shards up to date with them."""

import errno
import logging
import math
import os
import zlib
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import chain, compress, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from posetok.errors import DataError, PosetokError, UsageError, counted
from posetok.readers.read import track_stem
from posetok.readers.registry import choose_tracks, take_of
from posetok.run import state
from posetok.run.config import Config, InputSettings, OutputSettings, Tables, dotted
from posetok.run.plan import Plan, PlannedInput, Portion, Shard, Stage, id_key, stamp_of
from posetok.run.survey import survey_upstreams, upstream_gaps
from posetok.store.blocks import JSONL_SUFFIXES, PART_NAME, part_name, record_stem

log = logging.getLogger(__name__)

_UNREADABLE = "it cannot be read ({0.strerror}). Make it readable, or leave it out with --prune"
STARTED_IN = "started_in"  # in a stored source: where its list's relative paths start
MIB = 2**20
MAX_SHARD_INPUTS = 1000
# Enough that a part, its receipt and its task's logs come to under one file per 20 videos.
PARQUET_SHARD_INPUTS = 128
# A row group is decoded from its start, so each of its portions pays for the earlier ones too.
_MOST_PORTIONS_OF_A_GROUP = 16

# By its id, each of the plan's inputs that may have another path now, or None if it leaves.
Moves = dict[str, PlannedInput | None]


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


class Listing(msgspec.Struct, frozen=True):
    members: Members
    folders: tuple[str, ...] = ()  # those that were searched, each with a slash at its end
    unreadable: dict[str, str] = {}  # their subfolders, and why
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
    skip = frozenset(
        os.path.realpath(path) for path in (config.output.dir, *config.side_paths) if path
    )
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
        log.info("not inputs of this command, so passed over (%d): %s", len(passed_over), examples)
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


class Request(NamedTuple):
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
        changes = stored.differences(request.stage, request.config) if stored else []
        if stored and changes:
            _refuse_change(request, stored, changes)
        # --overwrite leaves the other inputs alone if it names its own and keeps the recipe.
        is_afresh = request.overwrite and bool(changes or not stored or request.listing.folders)
        # An array's tasks cannot start afresh together, so each clears its own shards later.
        erases = is_afresh and not request.array_tasks
        base = stored if stored and not erases else blank
        plan = _next_plan(request, replace(base, recipe=recipe) if changes else base, is_afresh)
        if not store or (not erases and plan == stored and not state.damaged_copies(out, plan)):
            return plan
        for files in state.ShardFiles.all_in(out) if erases else ():
            files.erase()
        if state.publish_plan(out, plan := replace(plan, generation=plan.generation + 1)):
            return plan


def stored_plan(out: Path, overwrite: bool) -> Plan | None:
    with suppress(state.DamagedStateError if overwrite else state.NoRunError, state.NoRunError):
        return state.load_plan(out)
    return None


def _refuse_change(request: Request, stored: Plan, changes: list[str]) -> None:
    out = request.out
    inside = (m.path for m in request.listing.members if m.path.startswith(f"{out}/"))
    if path := next((p for p in inside if stored.is_output_name(os.path.basename(p))), None):
        raise UsageError(
            f"{path} is an output of the `{stored.stage.name}` run in {out}, and a folder holds "
            "one run. Use a new --output-dir"
        )
    if not request.overwrite:
        lines = "".join(f"\n  {change}" for change in changes)
        said = tuple(f"{key}:" for key in (*dotted(request.config.said), "window.stride"))
        unsaid = (c for c in stored.differences(stored.stage, Config()) if not c.startswith(said))
        resets = "".join(f"\n  {c}" for c in unsaid if "unused ->" not in c and c not in changes)
        raise UsageError(
            f"{out} was made with other settings:{lines}\n"
            "Add --overwrite to redo it, or use a new --output-dir"
            + f". Both start from the defaults, which also changes:{resets}"
            * bool(resets)
        )


def _next_plan(request: Request, base: Plan, is_afresh: bool) -> Plan:
    """An input leaves only when the user asks: by input.exclude, --prune or --overwrite."""
    listing, config, pruned = request.listing, request.config, list(base.pruned)
    if request.prune:
        pruned += chain(listing.unreadable, (member.path for member in listing.members))
    away = {path for path in pruned if not os.access(path, os.R_OK)}
    listing = listing.without(away)
    only_these = is_afresh or (request.prune and listing.from_command)
    moves, new, unnamed = match(base, listing, config, only_these)
    if request.prune:
        moves |= {member.id: None for member in unnamed if not os.access(member.path, os.R_OK)}

    if gone := [id_ for id_, member in moves.items() if not member]:
        log.warning("removing the records of %s, such as %s", counted(len(gone), "input"), gone[0])
    if new and base.shards:
        log.info("adding %s, such as %s", counted(len(new), "input"), new[0].path)
    if listing.from_command and (kept := [m.path for m in unnamed if os.path.exists(m.path)]):
        others = f"{counted(len(kept), 'input')}, such as {kept[0]}"
        log.warning("keeping %s, which this command does not name; --prune removes them", others)

    # Inputs that were given as arguments are in no stored source.
    seen = chain(listing.members, () if listing.from_command else unnamed)
    upstreams = survey_upstreams(request.stage, seen)
    tracks = (t for run in upstreams for each in run.results() for t in run.tracks(*each))
    looked_at = (*listing.folders, *(f"{upstream.job.out}/" for upstream in upstreams))
    gaps = {path: why for path, why in base.gaps.items() if not f"{path}/".startswith(looked_at)}
    settings = _settings(config)
    return Plan(
        base.generation,
        base.recipe,
        # A plan that only lacks later settings is left as it is.
        base.settings if _settings(base.config) == settings else settings,
        _with_source([] if only_these else base.sources, listing.source),
        next_shards(request.stage, config, base.shards, moves, new, request.array_tasks),
        [] if is_afresh else _foreign(request, base, new),
        ({} if only_these else gaps) | listing.unreadable | upstream_gaps(upstreams),
        sorted(away),
        base.people | {track.name: track.video for track in tracks if track.name != track.video},
    )


def _settings(config: Config) -> Tables:
    # The output folder may move, and the inputs are stored as sources and members.
    apart = {"output": {"dir"}, "input": set(type(config.input).model_fields) - {"exclude"}}
    return config.self_contained().model_dump(mode="json", exclude=apart)


def _with_source(sources: list[Tables], new: Tables | None) -> list[Tables]:
    anywhere = {STARTED_IN: None}
    if new is None or new in sources:
        return sources
    return [*(old for old in sources if old | anywhere != new | anywhere), new]


def _foreign(request: Request, base: Plan, new: list[PlannedInput]) -> list[str]:
    """Output files that this run did not write. Later, any file under a member's name is ours."""
    out, suffix, is_jsonl = request.out, base.stage.suffix, base.recipe["format"] == "jsonl"
    if request.overwrite:
        return sorted(set(base.foreign) - {m.id + suffix for m in request.listing.members})
    found = set(filter(base.is_output_name, walk(out))) if new else set()
    for shard in base.shards if found else ():
        planned = (m.id + suffix for m in shard.members) if is_jsonl else [part_name(shard.index)]
        found -= {*planned, *state.ShardFiles(out, shard.index).claimed_outputs()}
    # A plan stored meanwhile may own these files; then this plan is never stored.
    if found and not is_jsonl and state.newest_generation(out) == base.generation:
        raise UsageError(
            f"{out} already holds {min(found)}, which no receipt accounts for. "
            "Add --overwrite to replace it, or use a new --output-dir"
        )
    return sorted(found | {name for name in base.foreign if (out / name).exists()})


def match(
    plan: Plan, listing: Listing, config: Config, only_these: bool = False
) -> tuple[Moves, list[PlannedInput], list[PlannedInput]]:
    """What becomes of the plan's inputs; the new ones; and those that stay though not listed."""
    listed, old = listing.members.beside(plan)
    moves: Moves = {member.id: None for member in old}
    old, new = [member for member in old if not is_left_out(member, config)], []
    by_path, by_id = {m.path: m for m in old}, {id_key(m.id): m for m in old}
    for member in listed:
        twin, namesake = by_path.get(member.path), by_id.get(id_key(member.id))
        if twin and twin is not namesake and not only_these:
            if listing.folders:
                raise UsageError(
                    f"{member.path} is in this run as {twin.id!r}, but this --input-dir makes it "
                    f"{member.id!r}. Give the earlier folder, or add --prune to drop the old ids"
                )
            moves[twin.id] = twin
        elif not namesake:
            new.append(member)
        elif only_these or _has_moved(namesake, member, listing):
            moves[namesake.id] = PlannedInput(namesake.id, member.path)
    unnamed = [] if only_these else [member for member in old if not moves[member.id]]
    if listing.folders and unnamed:
        # A filtered copy of a take hides the raw one in a listing. A run that has it keeps it.
        takes = {take_of(m.id, m.path) for m in unnamed if os.path.exists(m.path)}
        new = [member for member in new if take_of(member.id, member.path) not in takes]
    return moves | {member.id: member for member in unnamed}, new, unnamed


def _has_moved(old: PlannedInput, listed: PlannedInput, listing: Listing) -> bool:
    """Whether the run's input is now at the listed path, which gives the same id."""
    if not (is_there := os.path.exists(listed.path)) and listing.from_command:
        raise PosetokError(
            f"{listed.path} is missing, and the run has the video {old.id!r} from {old.path}. "
            "Nothing was changed. Correct the path, or add --prune to drop its records"
        )
    if is_there and os.path.exists(old.path) and not os.path.samefile(old.path, listed.path):
        raise same_id_error(old, listed, "add --prune to keep only this command's inputs")
    return is_there


def next_shards(
    stage: Stage,
    config: Config,
    old: list[Shard],
    moves: Moves,
    new: list[PlannedInput],
    array_tasks: int,
) -> list[Shard]:
    """The old shards, with the inputs that have moved or left, and then shards for the new ones."""
    split: defaultdict[PlannedInput, list[Portion]] = defaultdict(list)
    for member in (member for shard in old for member in shard.members):
        if member.portion and (whole := moves.get(member.id, member)):
            split[PlannedInput(whole.id, whole.path)].append(member.portion)
    # A file that was cut anew fills its old shards in order.
    places = {whole.id: iter(_cut(whole, split[whole], stage, config)) for whole in split}
    shards = []
    for shard in old:
        members = shard.members
        kept = [next(places[m.id], None) if m.id in places else moves.get(m.id, m) for m in members]
        staying = list(filter(None, kept))
        shards.append(shard if staying == members else Shard.of(shard.index, shard.lane, staying))

    added = [member for rest in places.values() for member in rest]
    added += (portion for member in new for portion in _cut(member, [], stage, config))
    # A JSONL file's bytes do not depend on its shard, so a plain array's task i can have every
    # n-th input. Parquet parts must be the same for any number of tasks.
    lanes = array_tasks if config.output.format == "jsonl" else 0
    for lane in range(lanes or 1):
        own = added[lane::lanes] if lanes else sorted(added, key=lambda member: member.id)
        for members in _by_size(own, config.output):
            shards.append(Shard.of(len(shards), lane if lanes else len(shards), members))
    return shards


def _by_size(members: list[PlannedInput], output: OutputSettings) -> Iterator[list[PlannedInput]]:
    sparing_files = output.format == "parquet" and output.shard_mb is None
    group: list[PlannedInput] = []
    total = 0
    for member in members:
        size, grows_on = member.size, sparing_files and len(group) < PARQUET_SHARD_INPUTS
        full = total + size > (1024 if grows_on else output.shard_mb or 32) * MIB
        if group and (full or len(group) == MAX_SHARD_INPUTS or member.portion or group[0].portion):
            yield group
            group, total = [], 0
        group.append(member)
        total += size
    if group:
        yield group


def _cut(
    member: PlannedInput, portions: list[Portion], stage: Stage, config: Config
) -> list[PlannedInput]:
    """The file in portions of about equal size: the given ones, unless it has been touched."""
    path, target = member.path, (config.output.shard_mb or 32) * MIB
    if not path.endswith(".parquet"):
        return [member]
    if os.access(path, os.R_OK) and not (portions and portions[0].cut_from == stamp_of(path)):
        portions = list(_portions(member, stage, config, target)) if member.size > target else []
    cut = [PlannedInput(member.id, path, portion) for portion in portions]
    return cut if len(cut) > 1 else [member]


def _portions(
    member: PlannedInput, stage: Stage, config: Config, target: float
) -> Iterator[Portion]:
    """Found from the footer and the ids alone. A fault is left for the file's reader to report."""
    from posetok.readers.tables.records import video_rows
    from posetok.store.parquet import group_places

    path, stamp = Path(member.path), stamp_of(member.path)
    source = config.source_for(*member.names).settings
    if stage.reads != "tracks":
        source = source.model_copy(update={"video_key": "video_id"})
    try:
        videos, (first_rows, first_bytes, end_bytes) = video_rows(path, source), group_places(path)
    except (DataError, OSError):
        return
    if not videos:
        return
    cuts = np.array([0, *(rows.stop for rows in videos)])
    edges = np.append(first_rows, cuts[-1])
    stored = np.cumsum([0, *(end_bytes - first_bytes)])
    before = np.rint(np.interp(cuts, edges, stored / stored[-1] * stamp[0])).astype(np.int64)
    # The bytes of the row groups in which each video starts and ends.
    starts = first_bytes[np.searchsorted(edges, cuts[:-1], "right") - 1]
    ends = end_bytes[np.searchsorted(edges, cuts[1:]) - 1]
    count = math.ceil(stamp[0] / max(target, np.median(ends - starts) / _MOST_PORTIONS_OF_A_GROUP))
    numbers = (before[:-1] + np.diff(before) // 2) * count // (stamp[0] + 1)
    for first, stop in pairwise([*np.unique(numbers, return_index=True)[1], len(videos)]):
        rows, size = (int(cuts[first]), int(cuts[stop])), int(before[stop] - before[first])
        yield Portion(*rows, size, int(starts[first]), int(ends[stop - 1]), stamp)
