"""The stored plan: the recipe, the settings, and which inputs make up each shard."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from posetok.errors import PosetokError
from posetok.formats.records.blocks import JSONL_SUFFIXES, PART_NAME
from posetok.run.config import Config
from posetok.run.recipe import Recipe
from posetok.run.stages import STAGES, Stage
from posetok.run.state.files import (
    DamagedStateError,
    numbered,
    publish_numbered,
    read_sealed,
    seal,
    state_path,
)

# Nothing else can rebuild the plan, so it is stored twice.
_COPIES = ("plan.json", "plan.copy.json")


class NoRunError(PosetokError):
    """The folder has no run state."""


class Member(msgspec.Struct, frozen=True, array_like=True, gc=False):
    id: str  # the video id that the path gives; a file of many videos has its own inside
    path: str


class Shard(msgspec.Struct, frozen=True):
    index: int
    lane: int  # in a plain array of n tasks, it belongs to task lane % n
    members: list[Member]


class Plan(msgspec.Struct, frozen=True):
    generation: int
    recipe: Recipe
    settings: dict[str, Any]
    sources: list[dict[str, Any]]  # the `input` settings of each folder and list so far
    shards: list[Shard]
    foreign: list[str]  # output files that were there before the run, and are left alone

    @property
    def stage(self) -> Stage:
        return STAGES[self.recipe["stage"]]

    @property
    def config(self) -> Config:
        return Config.model_validate(self.settings)

    @property
    def jsonl_suffix(self) -> str:
        return JSONL_SUFFIXES[self.stage.writes]

    def is_output_name(self, name: str) -> bool:
        if self.recipe["format"] == "parquet":
            return bool(PART_NAME.fullmatch(name))
        return name.endswith(self.jsonl_suffix)

    def members(self) -> Iterator[Member]:
        return (member for shard in self.shards for member in shard.members)


def newest_generation(out: Path) -> int:
    return max(numbered(state_path(out, "plan")), default=0)


def load_plan(out: Path) -> Plan:
    has_receipts = state_path(out, "receipts").exists()  # First, since a plan precedes them.
    while generation := newest_generation(out):
        for name in _COPIES:
            with suppress(FileNotFoundError, DamagedStateError):
                return read_sealed(state_path(out, "plan", str(generation), name), Plan)
        if generation == newest_generation(out):
            break
    if generation or has_receipts:
        raise DamagedStateError(
            f"the plan in {state_path(out, 'plan')} is missing or damaged, so the output cannot be "
            "trusted. Run the original command with --overwrite"
        )
    raise NoRunError(
        f"{out} has no run state ({state_path(Path())}). Give a folder that posetok wrote to; "
        "if the state was deleted, run the original command with --overwrite"
    )


def damaged_copies(out: Path, plan: Plan) -> list[Path]:
    damaged = []
    for name in _COPIES:
        path = state_path(out, "plan", str(plan.generation), name)
        try:
            read_sealed(path, msgspec.Raw)
        except (FileNotFoundError, DamagedStateError):
            damaged.append(path)
    return damaged if newest_generation(out) == plan.generation else []


def publish_plan(out: Path, plan: Plan) -> bool:
    """Store the plan, unless another process has stored one since the plan it was made from."""
    parent = state_path(out, "plan")
    if not publish_numbered(parent, plan.generation, dict.fromkeys(_COPIES, seal(plan))):
        return False
    *older, newest = numbered(parent)
    for generation in older:
        shutil.rmtree(parent / str(generation), ignore_errors=True)
    return newest == plan.generation
