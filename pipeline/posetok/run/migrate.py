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
import numpy as np

from posetok.errors import DataError, UsageError
from posetok.readers.registry import kind_of, open_clips
from posetok.readers.settings import SourceSettings
from posetok.run import receipt
from posetok.run.config import SETTINGS
from posetok.run.plan import Job, Plan, PlannedInput, stamp_of
from posetok.run.receipt import Dependency, InputResult, Receipt, Video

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


def _plan(body: msgspec.Raw) -> Plan:
    plan = msgspec.json.decode(body, type=Plan)
    settings = {
        table: {key: value for key, value in values.items() if f"{table}.{key}" in SETTINGS}
        for table, values in plan.settings.items()
    }
    source = settings["source"]
    source.setdefault("require_presence", False)
    if source.get("confidence_dir") and not source.get("confidence_skeleton"):
        source["confidence_skeleton"] = "track"
    settings["tokens"]["grammar_version"] = 1
    return msgspec.structs.replace(plan, settings=settings)


def _receipt(body: msgspec.Raw) -> Receipt:
    """All that can be told without the run at hand. `update_needs` does the rest."""
    old = msgspec.json.decode(body)
    written = {name.rpartition("_")[0] for name, *_ in old["outputs"]}
    old |= {"inputs": [_result(each, written) for each in old["inputs"]], "format": 1}
    return msgspec.json.decode(msgspec.json.encode(old), type=Receipt)


UPGRADES: dict[type, Callable[[msgspec.Raw], Any]] = {Plan: _plan, Receipt: _receipt}


def _result(old: dict[str, Any], written: set[str]) -> InputResult:
    same = {key: old[key] for key in ("error", "warnings", "rows") if key in old}
    result, names = InputResult(old["id"], **same), old.get("videos", {})
    if old["outcome"] == "unverified":
        result.error = "its output was there before the run, and has not been compared yet"
        return result
    people = old.get("people", {})
    suffixed = all(name.startswith(f"{result.id}_") for name in names)
    if "people" not in old and suffixed and 1 < len(names) <= _MOST_PEOPLE:
        people = dict.fromkeys(names, result.id)
    # A Parquet part does not say which of the videos were the empty ones.
    empty = set(sorted(names, key=written.__contains__)[: old.get("empty_videos", 0)])
    for name, sides in names.items():
        suffix = name.removeprefix(people.get(name, name))
        result.videos[name] = Video("empty" if name in empty else "done", suffix=suffix)
        result.needs += _side_needs(name, sides)
    if file := old.get("fingerprint"):
        result.needs.append(Dependency("input", "", file[3], file[:3]))
        result.needs.append(Dependency("reader", "", str(old.get("reader", 1))))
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


def update_needs(
    result: InputResult, job: Job, member: PlannedInput, remembered: Remembered
) -> None:
    """Puts today's entry in place of each old one that is spelt otherwise but still holds."""
    source, needs = job.config.source, []
    for need in result.needs:
        current = [need]
        # What is out of reach is left as it is, and is reported by the usual comparison.
        with suppress(DataError, UsageError, OSError):
            if need.kind == "reader":
                current = list(receipt.recorded(receipt.input_entries(job, member)))
                test = partial(_misread, Path(member.path), source, result.warnings, need.value)
                if current and current != [need] and remembered("misread", member.path, test):
                    current = [need]
            elif need.kind == "sides":
                current = list(_first_release_sides(need, job, member, result))
            elif need.path and (folder := getattr(source, f"{need.kind}_dir")):
                current = [msgspec.structs.replace(need, path=str(folder / need.path))]
        needs += current
    result.needs = needs


def _first_release_sides(
    need: Dependency, job: Job, member: PlannedInput, result: InputResult
) -> Iterator[Dependency]:
    """It kept one text, with the rate and with the presence file's size and time."""
    name, parts = need.track, need.value.split("|")
    track = next(track for track in result.tracks() if track.name == name)
    # It could note the rate of a video with a shorter name, which only the warning reveals.
    was_unlisted = any(f"{name!r} is missing from" in each for each in result.warnings)
    rate = "" if was_unlisted or parts[0] == "None" else parts[0]
    for (kind, _), value in receipt.track_entries(job, member, track).items():
        if isinstance(value, Path):
            stamp = stamp_of(str(value))
            is_same = f"{stamp[0]}, {stamp[1]})" in need.value
            yield Dependency(kind, name, "", stamp if is_same else None, str(value))
        elif kind == "fps":
            yield Dependency(kind, name, rate)
        else:
            yield Dependency(kind, name, value, None, name if "[('." in need.value else "")


def _misread(path: Path, source: SourceSettings, warnings: list[str], version: str) -> str:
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
    is_first_table = version == "1" and kind in ("csv", "trc", "json", "jsonl", "parquet")
    is_container = kind in ("npz", "pickle", "torch", "c3d") or b"|O" in head[:128]
    if not (may_be_cut or is_first_table or is_container):
        return ""
    try:
        clip = next(open_clips(path, source), None)
    except DataError as error:
        return str(error)
    if clip and is_first_table:
        # That reader passed over some frame and time columns, and took collars for shoulders.
        marks = (each for each in (clip.frames, clip.times) if each is not None and len(each) > 1)
        if any(each[0] > 1 or np.diff(each).max() > 1.5 * np.diff(each).min() for each in marks):
            return "its rows are not evenly spaced from the start"
        if re.search("(?i)collar|clavicle|leftarm", " ".join(clip.names or ())):
            return "it has collars"
    return str(clip.facts.get("form", "")) if clip else ""
