"""Run state in the format of earlier releases, as today's. No other code knows that format.

The first two releases both wrote format 1. Their files are upgraded in memory, each time that
they are read, and are replaced only when their shard is redone.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from posetok.errors import DataError, UsageError
from posetok.readers.registry import kind_of, reader_for
from posetok.readers.settings import SourceSettings, parse_rate
from posetok.readers.side_files import rate_table, side_folders, spellings
from posetok.run.config import SETTINGS
from posetok.run.dependencies import input_entries, recorded, track_entries
from posetok.run.plan import (
    Dependency,
    InputResult,
    Job,
    Output,
    Plan,
    PlannedInput,
    Receipt,
    Video,
    stamp_of,
)

# Gives the answer to a question about a file, and finds it only once while the file is the same.
Remembered = Callable[[str, str, Callable[[], str]], str]

# The first release did not note whose tracks a file held. It gave one video's people the file's
# id and a suffix; a file with more tracks than this is taken for one of many videos instead.
_MOST_PEOPLE = 32
_HEAD_BYTES = 2**14
# A jump in time that was closed up, a second subject, and presence scores that did not fit.
_WARNED_OF_MISREAD = re.compile(" jumps to |only the first of| presence scores for |scores reach")
_MISREAD_HEADS = {
    "bvh": rb"(?i)\bROOT\s+\S*(torso|chest|spine)",  # it was taken for the pelvis
    # A column of times that was passed over, or a row of units that counted as a frame.
    "csv": rb"(?i)\A[^\n]*\bpts\b|\A[^\n]*[a-z]_[xyz]\b[^\n]*\n[^\d\n]{20,}\n",
}


def upgraded_plan(body: msgspec.Raw) -> Plan:
    plan = msgspec.json.decode(body, type=Plan)
    settings = {
        table: {key: value for key, value in values.items() if f"{table}.{key}" in SETTINGS}
        for table, values in plan.settings.items()
    }
    settings["source"].setdefault("require_presence", False)
    settings["tokens"]["grammar_version"] = 1
    sources = [{"started_in": _start_of_list(source, plan)} | source for source in plan.sources]
    return msgspec.structs.replace(plan, settings=settings, sources=sources)


def _start_of_list(source: dict[str, Any], plan: Plan) -> str | None:
    """The first release did not store where a list's relative paths start, but its inputs tell."""
    if "started_in" in source or not os.path.isfile(source.get("file_list") or ""):
        return None
    by_name = {os.path.basename(member.path): member.path for member in plan.members()}
    for line in Path(source["file_list"]).read_text("utf-8-sig", "replace").splitlines():
        path = os.path.normpath(line.strip().strip('"'))
        whole = by_name.get(os.path.basename(path), "")
        if whole.endswith(f"/{path}"):
            return whole.removesuffix(f"/{path}") or "/"
        if whole and not os.path.isabs(path) and os.path.realpath(path) == whole:
            return os.getcwd()
    return None


class _OldResult(msgspec.Struct):
    id: str
    outcome: str
    fingerprint: tuple[int, int, int, str] | None = None
    videos: dict[str, dict[str, Any] | str] = {}  # with what the side files said
    empty_videos: int = 0
    error: str = ""
    killed_worker: bool = False
    warnings: list[str] = []
    reader: int = 1
    rows: tuple[int, int] | None = None
    people: dict[str, str] | None = None


class _OldReceipt(msgspec.Struct):
    recipe: str
    inputs: list[_OldResult]
    outputs: list[Output]
    counts: dict[str, int]
    quality: msgspec.Raw
    log: str = ""


def upgraded_receipt(body: msgspec.Raw) -> Receipt:
    """All that can be told without the run at hand. `with_todays_needs` does the rest."""
    old = msgspec.json.decode(body, type=_OldReceipt)
    written = {output.name.rpartition("_")[0] for output in old.outputs}
    inputs = [_result(result, written) for result in old.inputs]
    return Receipt(old.recipe, inputs, old.outputs, old.counts, old.quality, old.log, format=1)


def _result(old: _OldResult, written: set[str]) -> InputResult:
    result = InputResult(old.id, [], {}, old.error, old.killed_worker, old.warnings, old.rows)
    if old.outcome == "unverified":
        result.error = "its output was there before the run, and has not been compared yet"
        return result
    people = old.people or {}
    suffixed = all(name.startswith(f"{old.id}_") for name in old.videos)
    if old.people is None and suffixed and 1 < len(old.videos) <= _MOST_PEOPLE:
        people = dict.fromkeys(old.videos, old.id)
    # A Parquet part does not say which of the videos were the empty ones.
    empty = sorted(old.videos, key=lambda name: name in written)[: old.empty_videos]
    for name, sides in old.videos.items():
        suffix = name.removeprefix(people.get(name, name))
        result.videos[name] = Video("empty" if name in empty else "done", suffix=suffix)
        result.needs += _side_needs(name, sides)
    if old.fingerprint:
        result.needs.append(Dependency("input", "", old.fingerprint[3], old.fingerprint[:3]))
        result.needs.append(Dependency("reader", "", str(old.reader)))
    return result


def _side_needs(name: str, sides: dict[str, Any] | str) -> Iterator[Dependency]:
    if isinstance(sides, str):
        if sides:
            yield Dependency("sides", name, sides)
        return
    if sides.get("rate") is not None:
        yield Dependency("fps", name, sides["rate"])
    for kind, file in sides.get("files", {}).items():
        if file:
            yield Dependency(kind, name, file[4], tuple(file[1:4]), file[0])
        else:
            is_optional = kind == "presence" and sides.get("assumed_present")
            yield Dependency(kind, name, "optional" if is_optional else "")


def with_todays_needs(
    receipt: Receipt, job: Job, members: list[PlannedInput], remembered: Remembered
) -> None:
    """Puts today's entry in place of each old one that is spelt otherwise but still holds."""
    by_id = {member.id: member for member in members}
    for result in receipt.inputs:
        if member := by_id.get(result.id):
            needs = (_todays(need, job, member, result, remembered) for need in result.needs)
            result.needs = [need for each in needs for need in each]


def _todays(
    need: Dependency, job: Job, member: PlannedInput, result: InputResult, remembered: Remembered
) -> list[Dependency]:
    source = job.config.source
    folders = {folder.kind: folder.path for folder in side_folders(source)}
    if need.kind == "reader":
        today = list(recorded(each for each in input_entries(job, member) if each[0] == "reader"))
        if not today or today == [need]:
            return today
        with suppress(OSError):  # The input's own entry tells that it is out of reach.
            test = partial(_misread, Path(member.path), source, result.warnings)
            return [need] if remembered("misread", member.path, test) else today
        return today
    if need.kind == "sides":
        with suppress(DataError, UsageError, OSError):
            return _first_release_sides(need, job, member, result)
    if need.path and need.kind in folders:
        return [msgspec.structs.replace(need, path=str(folders[need.kind] / need.path))]
    return [need]


def _first_release_sides(
    need: Dependency, job: Job, member: PlannedInput, result: InputResult
) -> list[Dependency]:
    """It kept sizes and times as one text, and cut a track's name at each "_" to find its video."""
    source, name, parts = job.config.source, need.track, []
    names = spellings(name.rsplit("_", cuts)[0] for cuts in range(name.count("_") + 1))
    if source.fps_json:
        table = rate_table(source.fps_json)
        parts.append(
            next((str(parse_rate(table[each])) for each in names if each in table), "None")
        )
        # Its guess may have been another video's entry, which only the warning reveals.
        if name in table and any(f"{name!r} is missing from" in each for each in result.warnings):
            return [need]
    for folder in side_folders(source):
        stats = [(path.suffix, path.stat()) for path in folder.files(names)]
        parts.append(str([(suffix, stat.st_size, stat.st_mtime_ns) for suffix, stat in stats]))
        if not stats and "[('." in need.value:
            return [Dependency(folder.kind, name, "", None, str(folder.path / name))]
        parts += [] if stats or source.require_presence else ["present"]
    if "|".join(parts) != need.value:
        return [need]
    track = next(track for track in result.tracks() if track.name == name)
    return [
        Dependency(kind, name, value)
        if isinstance(value, str)
        else Dependency(kind, name, "", stamp_of(str(value)), str(value))
        for kind, _, value in track_entries(job, member, track)
    ]


def _misread(path: Path, source: SourceSettings, warnings: list[str]) -> str:
    """How a release got the file wrong, if it did. Reads as little of the file as it can."""
    if said := next(filter(_WARNED_OF_MISREAD.search, warnings), ""):
        return said
    if source.fps_json and any("using the file's own" in warning for warning in warnings):
        return "its entry in the fps table was passed over"
    kind = kind_of(path.name, source.preset)
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        file.seek(max(os.fstat(file.fileno()).st_size - 1, 0))
        may_be_cut = kind in ("csv", "trc") and file.read(1) not in b"\r\n"
    if kind in _MISREAD_HEADS and (found := re.search(_MISREAD_HEADS[kind], head)):
        return repr(found[0])
    if not may_be_cut and kind not in ("npz", "pickle", "torch", "c3d") and b"|O" not in head[:128]:
        return ""
    try:
        clip = next(reader_for(path.name, source.preset).clips(path, source), None)
    except DataError as error:
        return str(error)
    return str(clip.facts.get("form", "")) if clip else ""
