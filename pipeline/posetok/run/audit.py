"""What others ask of a run: `check`, and whether its records may be decoded or exported."""

import logging
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from posetok.codec.decoder import decode_batches
from posetok.errors import DataError, PosetokError, UsageError
from posetok.pose.track import Axis, Tally
from posetok.run import state
from posetok.run.config import Config
from posetok.run.dependencies import Finding
from posetok.run.listing import list_again
from posetok.run.plan import Job, Mapper, Output, Plan
from posetok.run.planning import without_later_copies
from posetok.run.stages import Recipe, Stage
from posetok.run.survey import UPSTREAM_FAILED, Failure, RunTrack, Survey
from posetok.store.atomic import file_checksum
from posetok.store.blocks import STATE_FOLDER
from posetok.store.read import read_frames, read_tokens, read_windows
from posetok.tokenizer import Tokenizer
from posetok.wording import counted

log = logging.getLogger(__name__)

INPUTS_AWAY = "none of the run's inputs is here, so changes to them cannot be seen"
_SMALLEST_BATCH = 2**20  # bytes; less is not worth another process
_MOST_BATCHES = 1024  # On SLURM, each one's result is a file.


class RunShard(NamedTuple):
    paths: list[Path]
    tracks: list[RunTrack]  # with those that gave no window. Records of any other are stale


@dataclass(frozen=True)
class FinishedRun:
    out: Path
    stage: Stage
    config: Config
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
    if reason := _why_outdated(survey):
        raise PosetokError(f"the run in {out} cannot be used: {reason}")
    left_out = _all_failures(survey)
    for first in () if skip_failed else survey.missing:
        raise PosetokError(
            f"the run in {out} misses {first.subject}: {first.detail}. "
            "--skip-failed uses those records as they are"
        )
    if (left_out or survey.gaps) and not skip_failed:
        example = f"{left_out[0].member.path}: {left_out[0].error}" if left_out else UPSTREAM_FAILED
        raise PosetokError(
            f"in the run in {out}, {counted(len(left_out) or 1, 'input or video')} failed. "
            "Add --skip-failed to go on without them. `posetok status` lists them all; "
            f"the first is {example}"
        )
    if not survey.job.inputs_here:
        log.warning("warning: %s", INPUTS_AWAY)
    stale, shards, windows = {name for each in left_out for name in each.kept}, [], 0
    for members, receipt in survey.receipts():
        tracks = chain.from_iterable(map(survey.tracks, members, receipt.inputs))
        paths = [out.absolute() / output.name for output in receipt.outputs]
        shards.append(RunShard(paths, [track for track in tracks if track.name not in stale]))
        windows += receipt.counts.get("windows.kept", 0)
    inputs = [(Path(member.path), member.id) for member in plan.inputs()]
    config = survey.job.config
    return FinishedRun(
        out, plan.stage, config, plan.recipe, tokenizer, shards, inputs, windows, left_out
    )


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
    failures = _all_failures(survey)
    if failures:
        log.warning("warning: %s: %s failed", out, counted(len(failures), "input or video"))
    kept = (_why_kept(failure) for failure in failures if failure.kept)
    return _why_outdated(survey) or next(kept, "")


def _why_outdated(survey: Survey) -> str:
    for place, reason in survey.gaps.items():
        if reason != UPSTREAM_FAILED:
            return f"it may lack records or hold stale ones: {place}: {reason}"
    faults = [each for shard in survey.states if not shard.receipt for each in shard.findings]
    if not faults:
        return ""
    cure = _cause_and_cure(faults[0], survey.job.out)
    return f"it is unfinished, damaged or outdated in {counted(len(faults), 'place')} {cure}"


def _cause_and_cure(finding: Finding, out: Path) -> str:
    cause = f"{finding.kind.replace('_', ' ')}: {finding.subject}"
    return f"({cause}). Run `posetok retry {shlex.quote(str(out))}`"


def _why_kept(failure: Failure) -> str:
    return f"the records of {failure.kept[0]!r} date from before {failure.member.path} failed"


def _why_file_is_outdated(out: Path, plan: Plan, name: str) -> str:
    video = name.removesuffix(plan.jsonl_suffix)
    for shard in plan.shards if plan.is_output_name(name) else ():
        receipt = state.ShardFiles(out, shard.index).last_receipt()
        if not receipt or all(output.name != name for output in receipt.outputs):
            continue
        survey = Survey.take(out, plan, [shard])
        ids = {each.id for each in receipt.inputs if video == name or video in each.videos}
        inputs = [member.path for member in shard.members if member.id in ids]
        for finding in survey.states[0].inputs.changed + survey.states[0].faults:
            if finding.subject in (f"{out}/{name}", f"shard {shard.index}", *inputs):
                return f"it is damaged or outdated {_cause_and_cure(finding, out)}"
        kept = (f for f in survey.failures if f.kept and (video == name or video in f.kept))
        earlier = map(outdated, map(Path, inputs if plan.stage.reads != "tracks" else ()))
        return next(chain(map(_why_kept, kept), filter(None, earlier)), "")
    return ""


@dataclass(frozen=True)
class Audit:
    inventory: dict[str, dict[str, int]]  # kind of file: how many, and their bytes
    findings: list[Finding]
    inputs: dict[str, int]


def check(out: Path, deep: bool, mapper: Mapper = map) -> Audit:
    """A read-only audit of an output folder."""
    # Listed before the receipts are read, so that a live run's new files are all accounted for.
    files = dict(_files(out))
    try:
        plan = state.load_plan(out)
    except (state.NoRunError, state.DamagedStateError) as error:
        kind = "missing_state" if isinstance(error, state.NoRunError) else "damaged_state"
        findings = [Finding(kind, str(state.state_path(out)), str(error))]
        return Audit(_inventory(files, set(), set()), findings, {})

    survey = Survey.take(out, plan)
    survey, undecodable = _read_everything(survey, mapper) if deep else (survey, [])
    findings = [Finding("damaged_state", str(path)) for path in state.damaged_copies(out, plan)]
    findings += [finding for shard in survey.states for finding in shard.findings]
    failures = (each for each in survey.failures if not each.is_blocked)
    findings += [Finding("failed_input", each.member.path, each.message) for each in failures]
    findings += _new_inputs(survey)
    if not survey.job.inputs_here:
        findings.append(Finding("changed_input", "all", INPUTS_AWAY))
    ours: set[str] = set()
    for shard_files in state.ShardFiles.all_in(out):
        ours |= shard_files.claimed_outputs()
        for folder in shard_files.attempts():
            kind = "in_flight" if state.is_in_flight(folder) else "abandoned"
            detail = f"temporary files of shard {shard_files.index}"
            findings += [Finding(kind, str(folder), detail)] if folder.exists() else []
    findings += _strangers(survey, files.keys() - ours)
    findings += undecodable
    return Audit(_inventory(files, ours, set(plan.foreign)), findings, survey.inputs())


def _new_inputs(survey: Survey) -> list[Finding]:
    """What the run's folders and lists hold now that its plan does not."""
    plan = survey.plan
    try:
        listing = list_again(survey.job.out, plan, survey.job.config).without(plan.pruned)
    except UsageError as error:
        return [Finding("new_input", "the inputs", str(error))]
    listed, unlisted = listing.members.beside(plan)
    present = {member.path: member for member in unlisted if os.path.exists(member.path)}
    new = without_later_copies([m for m in listed if m.path not in present], [*present.values()])
    gaps = plan.gaps | listing.gaps
    return [Finding("new_input", member.path) for member in new] + [
        Finding("incomplete_inputs", path, reason) for path, reason in gaps.items()
    ]


def _files(out: Path) -> Iterator[tuple[str, int]]:
    for folder, _, names in os.walk(out):
        prefix = "" if folder == str(out) else os.path.relpath(folder, out) + "/"
        for name in names:
            with suppress(FileNotFoundError):
                yield prefix + name, os.lstat(f"{folder}/{name}").st_size


def _inventory(
    files: dict[str, int], ours: set[str], foreign: set[str]
) -> dict[str, dict[str, int]]:
    inventory: defaultdict[str, Counter[str]] = defaultdict(Counter)
    inventory["output"].update(files=0, bytes=0)
    for name, size in files.items():
        if name.startswith(f"{STATE_FOLDER}/"):
            kind = {"attempts": "temporary", "jobs": "logs"}.get(name.split("/")[1], "run state")
        else:
            kind = "output" if name in ours else "unverified" if name in foreign else "other"
        inventory[kind].update(files=1, bytes=size)
    return {kind: dict(totals) for kind, totals in inventory.items()}


def _strangers(survey: Survey, names: set[str]) -> Iterator[Finding]:
    out, inputs = survey.job.out, {member.path for member in survey.plan.members()}
    for name in sorted(names):
        path = f"{out}/{name}"
        if name.startswith(f"{STATE_FOLDER}/") or path in inputs or name.endswith(".DS_Store"):
            continue
        if name in survey.job.foreign:
            yield Finding("unverified", path, "it was there before the run, which did not write it")
        elif name.endswith(".tmp"):
            yield Finding("abandoned", path, "a temporary file, not posetok's; delete it")
        else:
            yield Finding("unaccounted", path, "no receipt names it; move or delete it")


def _read_everything(survey: Survey, mapper: Mapper) -> tuple[Survey, list[Finding]]:
    """The survey as the checksums correct it, and the intact outputs that do not decode."""
    batches = list(_batches(survey.outputs()))
    found = list(chain.from_iterable(mapper(partial(_faults, survey.job), batches)))
    damage = chain(found, *(shard.findings for shard in survey.states))
    if any(finding.kind not in ("undecodable", "uncommitted") for finding in damage):
        # Rare, so it may read it all again to tell which shards and inputs are hit.
        survey = Survey.take(survey.job.out, survey.plan, checksums=True)
    return survey, [finding for finding in found if finding.kind == "undecodable"]


def _batches(outputs: list[Output]) -> Iterator[list[Output]]:
    enough = max(_SMALLEST_BATCH, sum(output.size for output in outputs) // _MOST_BATCHES)
    start = size = 0
    for stop, output in enumerate(outputs, 1):
        size += output.size
        if size >= enough or stop == len(outputs):
            yield outputs[start:stop]
            start, size = stop, 0


def _faults(job: Job, outputs: list[Output]) -> list[Finding]:
    findings = []
    for output in outputs:
        path = job.out / output.name
        try:
            if file_checksum(path) != output.checksum:
                findings.append(Finding("altered", str(path)))
            elif (records := _decoded_records(job, path)) != output.records:
                raise DataError(f"{records} records, not {output.records}")
        except (DataError, OSError) as error:
            findings.append(Finding("undecodable", str(path), str(error)))
    return findings


def _decoded_records(job: Job, path: Path) -> int:
    config = job.config
    if job.stage.writes == "tokens":
        # One stream, since a window may continue the one before it.
        records = chain.from_iterable(read_tokens(path))
        return sum(map(len, decode_batches(records, bodies=(config.body,))))
    if job.stage.writes == "frames":
        return sum(len(block.poses) for block in read_frames(path, "", config.body))
    windows = read_windows(path, "", config.window, Tally(), config.body)
    return sum(len(block.poses) for block in windows)


def stated_up(path: Path) -> Axis | None:
    """The up axis of the records in a run's file or folder, if the runs that led to it tell."""
    with suppress(PosetokError):
        while out := state.run_holding(path):
            plan = state.load_plan(out)
            if not path.is_dir() and not plan.is_output_name(path.name):
                break
            if plan.stage.reads == "tracks":
                return plan.config.clean.up or plan.config.source.up
            if (
                not (member := next(plan.members(), None))
                or state.run_holding(Path(member.path)) == out
            ):
                break
            path = Path(member.path)
    return None


def source_files(path: Path) -> set[Path]:
    """The inputs of the run that holds this path, if one does."""
    out = state.run_holding(path)
    return (
        {Path(member.path).resolve() for member in state.load_plan(out).inputs()} if out else set()
    )
