"""The run that wrote a command's inputs, if one did."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from posetok.errors import PosetokError
from posetok.run.audit.survey import Survey
from posetok.run.config import Config
from posetok.run.stages import Stage
from posetok.run.state.plan import Plan, load_plan


class Upstream(NamedTuple):
    folder: str
    finished: bool  # and so are the runs before it
    people: dict[str, str]


def find_upstream(stage: Stage, config: Config, named: list[str]) -> tuple[Path, Plan] | None:
    start = Path(named[0]).absolute().parent if named else config.input.dir
    for folder in (start, *start.parents) if start and stage.reads != "tracks" else ():
        with suppress(PosetokError, OSError):
            plan = load_plan(folder)
            return (folder, plan) if plan.stage.writes == stage.reads else None
    return None


def survey_upstream(stage: Stage, config: Config, named: list[str]) -> Upstream | None:
    found = find_upstream(stage, config, named)
    return _surveyed(*found) if found else None


def upstreams_of(plan: Plan, known: Collection[str] = ()) -> Iterator[Upstream]:
    """The runs that wrote those of the plan's inputs that are here, but for the `known` folders."""
    if plan.stage.reads == "tracks":
        return
    config, searched, seen = plan.config, set[str](), set(known)
    for member in plan.members():
        if (parent := os.path.dirname(member.path)) in searched or not os.path.exists(member.path):
            continue
        searched.add(parent)
        found = find_upstream(plan.stage, config, [member.path])
        if found and (folder := os.path.realpath(found[0])) not in seen:
            seen.add(folder)
            yield _surveyed(*found)


def _surveyed(folder: Path, plan: Plan) -> Upstream:
    survey = Survey.take(folder, plan)
    finished = survey.finished and all(earlier.finished for earlier in upstreams_of(plan))
    return Upstream(os.path.realpath(folder), finished, survey.people)
