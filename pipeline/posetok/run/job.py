"""All that a worker needs to know about the run, without the list of every input."""

from dataclasses import dataclass
from pathlib import Path

from posetok.formats.tracks.read import side_fingerprint
from posetok.run.config import Config, Stage
from posetok.run.plan import Plan
from posetok.run.recipe import INPUT_KINDS, digest


@dataclass(frozen=True)
class Job:
    out: Path
    stage: Stage
    config: Config
    recipe: str  # its digest
    generation: int  # of the plan
    suffix: str  # of its JSONL outputs
    foreign: frozenset[str]
    log: str = ""

    @classmethod
    def of(cls, out: Path, plan: Plan) -> "Job":
        foreign = frozenset(plan.foreign)
        recipe = digest(plan.recipe)
        return cls(
            out, plan.stage, plan.config, recipe, plan.generation, plan.jsonl_suffix, foreign
        )

    def side_fingerprint(self, video_id: str) -> str:
        return "" if self.stage in INPUT_KINDS else side_fingerprint(video_id, self.config.source)
