"""`posetok check`: a read-only audit of an output folder."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from posetok.run.audit.deep import read_everything
from posetok.run.audit.findings import INPUTS_AWAY, Finding
from posetok.run.audit.sources import source_findings
from posetok.run.audit.survey import Survey
from posetok.run.executor import Mapper
from posetok.run.state.attempts import attempt_folders, is_in_flight, shards_with_attempts
from posetok.run.state.files import STATE_FOLDER, DamagedStateError, state_path
from posetok.run.state.plan import NoRunError, damaged_copies, load_plan
from posetok.run.state.receipts import claimed_outputs


@dataclass(frozen=True)
class Audit:
    inventory: dict[str, dict[str, int]]  # kind of file: how many, and their bytes
    findings: list[Finding]
    inputs: dict[str, int]


def check(out: Path, deep: bool, mapper: Mapper = map) -> Audit:
    # Listed before the receipts are read, so that a live run's new files are all accounted for.
    files = dict(_files(out))
    try:
        plan = load_plan(out)
    except (NoRunError, DamagedStateError) as error:
        kind = "missing_state" if isinstance(error, NoRunError) else "damaged_state"
        findings = [Finding(kind, str(state_path(out)), str(error))]
        return Audit(_inventory(files, set(), set()), findings, {})

    survey = Survey.take(out, plan)
    survey, undecodable = read_everything(survey, mapper) if deep else (survey, [])
    findings = [Finding("damaged_state", str(path)) for path in damaged_copies(out, plan)]
    findings += [finding for state in survey.states for finding in state.findings]
    findings += [Finding("failed_input", f.member.path, f.error) for f in survey.failures]
    findings += source_findings(survey)
    if not survey.job.inputs_here:
        findings.append(Finding("changed_input", "all", INPUTS_AWAY))
    findings += _temporary_folders(out)
    ours = owned_outputs(survey)
    findings += _strangers(survey, files.keys() - ours)
    findings += undecodable
    return Audit(_inventory(files, ours, set(plan.foreign)), findings, survey.inputs())


def owned_outputs(survey: Survey) -> set[str]:
    names = {output.name for output in survey.outputs()}
    for state in survey.states:
        if not state.receipt:
            names |= claimed_outputs(survey.job.out, state.shard.index)
    return names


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


def _temporary_folders(out: Path) -> Iterator[Finding]:
    for index in shards_with_attempts(out):
        for folder in attempt_folders(out, index):
            kind = "in_flight" if is_in_flight(folder) else "abandoned"
            if folder.exists():
                yield Finding(kind, str(folder), f"temporary files of shard {index}")


def _strangers(survey: Survey, names: set[str]) -> Iterator[Finding]:
    out, inputs = survey.job.out, {member.path for member in survey.plan.members()}
    for name in sorted(names):
        path = f"{out}/{name}"
        if name.startswith(f"{STATE_FOLDER}/") or path in inputs or name.endswith(".DS_Store"):
            continue
        if name in survey.job.foreign:
            yield Finding("unverified", path, "it has no receipt; --overwrite redoes it")
        elif name.endswith(".tmp"):
            yield Finding("abandoned", path, "a temporary file, not posetok's; delete it")
        else:
            yield Finding("unaccounted", path, "no receipt names it; move or delete it")
