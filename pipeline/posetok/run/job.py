"""All that a worker needs to know about the run, without the list of every input."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from posetok.codec.encoder import prepare
from posetok.run.config import Config
from posetok.run.recipe import digest
from posetok.run.stages import Stage
from posetok.run.state.files import state_path
from posetok.run.state.plan import Plan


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
    inputs_here: bool = True  # False once the output has been copied away from them
    deleted_sides: frozenset[str] = frozenset()  # side files whose videos are redone without them
    compares_readers: bool = False  # whether to read inputs to see what a corrected reader changes

    @classmethod
    def of(cls, out: Path, plan: Plan) -> "Job":
        foreign = frozenset(plan.foreign)
        recipe = digest(plan.recipe)
        return cls(
            out, plan.stage, plan.config, recipe, plan.generation, plan.jsonl_suffix, foreign
        )

    def prepare_encoder(self) -> None:
        """Compile or load the method once, for all the workers or tasks that come after."""
        if self.stage.writes == "tokens":
            prepare(self.config.tokens, state_path(self.out, "kernels"))
        if self.stage.reads == "windows":
            from posetok.store.window_scanner import prepare_scanner

            prepare_scanner()

    @cached_property
    def side_paths(self) -> frozenset[str]:
        return frozenset(map(str, self.config.side_paths.values()))
