"""The run that wrote a command's inputs, if one did."""

import os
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
    finished: bool
    people: dict[str, str]


def find_upstream(stage: Stage, config: Config, named: list[str]) -> tuple[Path, Plan] | None:
    start = Path(named[0]).absolute().parent if named else config.input.dir
    for folder in (start, *start.parents) if start and stage.reads != "tracks" else ():
        with suppress(PosetokError, OSError):
            plan = load_plan(folder)
            return (folder, plan) if plan.stage.writes == stage.reads else None
    return None


def survey_upstream(stage: Stage, config: Config, named: list[str]) -> Upstream | None:
    if not (found := find_upstream(stage, config, named)):
        return None
    survey = Survey.take(*found)
    return Upstream(os.path.realpath(found[0]), survey.finished, survey.people)
