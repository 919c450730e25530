"""What others ask of a run: `check`, and whether its records may be decoded or exported."""

import logging
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec

from posetok.errors import PosetokError, UsageError, counted
from posetok.pose.track import Axis
from posetok.run import state
from posetok.run.plan import Mapper, Plan, Recipe, Stage
from posetok.run.planning import list_again, match
from posetok.run.receipt import CHANGED, IN_THE_WAY, Finding
from posetok.run.survey import UPSTREAM_FAILED, Failure, RunTrack, Survey
from posetok.store.blocks import STATE_FOLDER
from posetok.tokenizer import Tokenizer

log = logging.getLogger(__name__)

INPUTS_AWAY = "none of the run's inputs is here, so changes to them cannot be seen"
# The kinds of file in the inventory that are not posetok's, and the finding for each.
_STRANGERS = {
    "unverified": ("unverified", "it was there before the run, which did not write it"),
    "other": ("unaccounted", "no receipt names it; move or delete it"),
}


class RunShard(NamedTuple):
    paths: list[Path]
    tracks: list[RunTrack]  # with those that gave no window. Records of any other are stale


class FinishedRun(NamedTuple):
    out: Path
    stage: Stage
    recipe: Recipe
    tokenizer: Tokenizer
    shards: list[RunShard]
    inputs: list[tuple[Path, str]]  # each with the video id that its path gives
    windows: int
    left_out: list[Failure]


def open_run(out: Path, skip_failed: bool = False) -> FinishedRun:
    """The tokens in `out`, if they follow from their inputs and each file has its checksum."""
    tokenizer, plan = state.run_tokenizer(out), state.load_plan(out)
    survey = Survey.take(out, plan, checksums=True, remember=True)
    if reason := _why_outdated(survey, survey.faults, []):
        raise PosetokError(f"the run in {out} cannot be used: {reason}")
    left_out = _all_failures(survey)
    lacking = [f"{each.member.path}: {each.message}" for each in left_out]
    lacking += [f"{each.subject}: {each.detail}" for each in survey.missing]
    if not skip_failed and (lacking := lacking or list(survey.gaps.values())):
        raise PosetokError(
            f"in the run in {out}, {counted(len(lacking), 'input or video')} failed or cannot be "
            "reached. Add --skip-failed to go on with the records that are not known to be stale. "
            f"`posetok status` lists them all; the first is {lacking[0]}"
        )
    if not survey.job.inputs_here:
        log.warning("warning: %s", INPUTS_AWAY)
    stale, shards = {name for each in left_out for name in each.kept}, []
    for members, receipt in survey.receipts():
        tracks = chain.from_iterable(map(survey.tracks, members, receipt.inputs))
        paths = [out.absolute() / output.name for output in receipt.outputs]
        shards.append(RunShard(paths, [track for track in tracks if track.name not in stale]))
    inputs = [(Path(member.path), member.id) for member in plan.inputs()]
    windows = survey.counts["windows.kept"]
    return FinishedRun(out, plan.stage, plan.recipe, tokenizer, shards, inputs, windows, left_out)


def _all_failures(survey: Survey) -> list[Failure]:
    return survey.failures + [f for each in survey.upstreams for f in _all_failures(each)]


def outdated(path: Path) -> str:
    """Why a run's folder, or one file in it, is unfinished, damaged or stale. "" if it is not."""
    if (out := state.run_holding(path)) is None:
        return ""
    plan = state.load_plan(out)
    if not path.is_dir():
        return _why_file_is_outdated(out, plan, str(path.absolute().relative_to(out)))
    survey = Survey.take(out, plan, remember=True)
    if failures := _all_failures(survey):
        log.warning("warning: %s: %s failed", out, counted(len(failures), "input or video"))
    return _why_outdated(survey, survey.faults, failures)


def _why_outdated(survey: Survey, faults: list[Finding], failures: list[Failure]) -> str:
    for place, reason in survey.gaps.items():
        if reason != UPSTREAM_FAILED:
            return f"it may lack records or hold stale ones: {place}: {reason}"
    for fault in faults:
        return (
            f"it is unfinished, damaged or outdated in {counted(len(faults), 'place')} "
            f"({fault.kind.replace('_', ' ')}: {fault.subject}). "
            f"Run `posetok retry {shlex.quote(str(survey.job.out))}`"
        )
    for failure in (failure for failure in failures if failure.kept):
        return f"the records of {failure.kept[0]!r} date from before {failure.member.path} failed"
    return ""


def _why_file_is_outdated(out: Path, plan: Plan, name: str) -> str:
    video = name.removesuffix(plan.stage.suffix)  # A Parquet part keeps its name.
    for shard in plan.shards if plan.is_output_name(name) else ():
        receipt = state.ShardFiles(out, shard.index).last_receipt()
        if not receipt or all(output.name != name for output in receipt.outputs):
            continue
        survey = replace(Survey.take(out, plan, only=[shard]), is_partial=True)
        ids = {each.id for each in receipt.inputs if video == name or video in each.videos}
        inputs = [member.path for member in shard.members if member.id in ids]
        subjects = {f"{out}/{name}", f"shard {shard.index}", *inputs}
        faults = [fault for fault in survey.faults if fault.subject in subjects]
        failures = [each for each in survey.failures if video == name or video in each.kept]
        earlier = map(outdated, map(Path, inputs if plan.stage.reads != "tracks" else ()))
        return _why_outdated(survey, faults, failures) or next(filter(None, earlier), "")
    return ""


def stated_up(path: Path) -> Axis | None:
    """The up axis of the records in a run's file or folder, if the runs that led to it tell."""
    with suppress(PosetokError):
        if out := state.run_holding(path):
            plan = state.load_plan(out)
            if not path.is_dir() and not plan.is_output_name(path.name):
                return None
            if plan.stage.reads == "tracks":
                return plan.config.clean.up or plan.config.source.up
            first = next((Path(member.path) for member in plan.members()), out)
            return None if state.run_holding(first) == out else stated_up(first)
    return None


def source_files(path: Path) -> set[Path]:
    """The inputs of the run that holds this path, if one does."""
    inputs = state.load_plan(out).inputs() if (out := state.run_holding(path)) else ()
    return {Path(member.path).resolve() for member in inputs}


class Audit(msgspec.Struct):
    whole: bool
    inventory: dict[str, dict[str, int]]  # kind of file: how many, and their bytes
    findings: list[Finding]
    inputs: dict[str, int]


def check(out: Path, deep: bool, mapper: Mapper = map) -> Audit:
    """A read-only audit of an output folder."""
    # Listed before the receipts are read, so that a live run's new files are all accounted for.
    files, findings, kinds = dict(_files(out)), list[Finding](), dict[str, str]()
    try:
        plan = state.load_plan(out)
    except (state.NoRunError, state.DamagedStateError) as error:
        kind = "missing_state" if isinstance(error, state.NoRunError) else "damaged_state"
        findings.append(Finding(kind, str(state.state_path(out)), str(error)))
        return Audit(False, _inventory(files, kinds), findings, {})

    survey = Survey.take(out, plan, mapper=mapper if deep else map, checksums=deep, decode=deep)
    findings += (Finding("damaged_state", str(path)) for path in state.damaged_copies(out, plan))
    findings += survey.faults + [Finding(CHANGED, f.subject, f.detail) for f in survey.missing]
    findings += _new_inputs(survey)
    failures = (each for each in survey.failures if IN_THE_WAY not in each.error)
    findings += (Finding("failed_input", each.member.path, each.message) for each in failures)
    if not survey.job.inputs_here:
        findings.append(Finding(CHANGED, "all", INPUTS_AWAY))
    kinds |= dict.fromkeys(plan.foreign, "unverified")
    for shard in state.ShardFiles.all_in(out):
        kinds |= dict.fromkeys(shard.claimed_outputs(), "output")
        for folder in shard.attempts():
            kind = "in_flight" if state.is_in_flight(folder) else "abandoned"
            detail = f"temporary files of shard {shard.index}"
            findings += [Finding(kind, str(folder), detail)] if folder.exists() else []
    strangers = {f"{out}/{name}": k for name in files if (k := _kind(name, kinds)) in _STRANGERS}
    for member in plan.members():  # `tokenize` may write beside its inputs.
        strangers.pop(member.path, None)
    for path in sorted(path for path in strangers if not path.endswith(".DS_Store")):
        kind, detail = _STRANGERS[strangers[path]]
        findings.append(Finding(kind, path, detail))
    return Audit(not findings, _inventory(files, kinds), findings, survey.inputs())


def _new_inputs(survey: Survey) -> list[Finding]:
    """What the run's folders and lists hold now that its plan does not."""
    plan, config = survey.plan, survey.job.config
    away = {path for path in plan.pruned if not os.access(path, os.R_OK)}
    try:
        listing = list_again(survey.job.out, plan, config).without(away)
        new = [Finding("new_input", member.path) for member in match(plan, listing, config)[1]]
    except UsageError as error:
        return [Finding("new_input", "the inputs", str(error))]
    gaps = survey.gaps | listing.unreadable
    return new + [Finding("incomplete_inputs", *gap) for gap in gaps.items()]


def _files(out: Path) -> Iterator[tuple[str, int]]:
    for folder, _, names in os.walk(out):
        prefix = "" if folder == str(out) else os.path.relpath(folder, out) + "/"
        for name in names:
            with suppress(FileNotFoundError):
                yield prefix + name, os.lstat(f"{folder}/{name}").st_size


def _kind(name: str, known: dict[str, str]) -> str:
    if name.startswith(f"{STATE_FOLDER}/"):
        return {"attempts": "temporary", "jobs": "logs"}.get(name.split("/")[1], "run state")
    return known.get(name, "other")


def _inventory(files: dict[str, int], known: dict[str, str]) -> dict[str, dict[str, int]]:
    inventory = defaultdict(Counter[str], output=Counter(files=0, bytes=0))
    for name, size in files.items():
        inventory[_kind(name, known)].update(files=1, bytes=size)
    return {kind: dict(totals) for kind, totals in inventory.items()}
