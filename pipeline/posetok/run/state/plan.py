"""The stored plan: the recipe, the settings, and which inputs make up each shard."""

import os
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from posetok.errors import PosetokError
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
from posetok.store.blocks import JSONL_SUFFIXES, PART_NAME

# Nothing else can rebuild the plan, so it is stored twice.
_COPIES = ("plan.json", "plan.copy.json")


class NoRunError(PosetokError):
    """The folder has no run state."""


Stamp = tuple[int, int, int]


def stamp_of(path: str) -> Stamp:
    """`cp -p` and rsync can change a file and keep its size and mtime, but not its ctime."""
    stat = os.stat(path)
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def id_key(video_id: str) -> str:
    """Equal for one video's ids: macOS spells é as e and an accent, others as one sign."""
    return unicodedata.normalize("NFC", video_id)


def looks_purged(vanished: int, total: int) -> bool:
    """Too many files have vanished to take it that the user deleted them."""
    return vanished > 1 and 10 * vanished > total


class Portion(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The rows of some whole videos of a large Parquet file."""

    start: int
    stop: int
    size: int  # their share of the file's bytes
    first_byte: int  # of the row groups that they lie in
    end_byte: int
    cut_from: Stamp


class PlannedInput(msgspec.Struct, frozen=True, array_like=True, gc=False):
    id: str  # the video id that the path gives; a file of many videos has its own inside
    path: str
    portion: Portion | None = None

    @property
    def rows(self) -> tuple[int, int] | None:
        return (self.portion.start, self.portion.stop) if self.portion else None

    @property
    def size(self) -> int:
        try:
            return self.portion.size if self.portion else os.stat(self.path).st_size
        except OSError:
            return 0  # The worker fails it, with the reason.


class Shard(msgspec.Struct, frozen=True):
    index: int
    lane: int  # in a plain array of n tasks, it belongs to task lane % n
    # Left as JSON, since a million inputs would take 300 MB as objects.
    packed: msgspec.Raw = msgspec.field(name="members")

    @classmethod
    def of(cls, index: int, lane: int, members: list[PlannedInput]) -> "Shard":
        # A whole file is spelt as it always was, so that stored shards and jobs stay the same.
        rows = [member if member.portion else (member.id, member.path) for member in members]
        return cls(index, lane, msgspec.Raw(msgspec.json.encode(rows)))

    @property
    def members(self) -> list[PlannedInput]:
        return msgspec.json.decode(self.packed, type=list[PlannedInput])


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    generation: int
    recipe: Recipe
    settings: dict[str, Any]
    sources: list[dict[str, Any]]  # the `input` settings of each folder and list so far
    shards: list[Shard]
    foreign: list[str]  # output files that were there before the run, and are left alone
    gaps: dict[str, str] = {}  # places that may have had more inputs than were found, and why
    pruned: list[str] = []  # paths that are left out for as long as they cannot be reached
    people: dict[str, str] = {}  # from the run that wrote the inputs: the video of a person's track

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

    def members(self) -> Iterator[PlannedInput]:
        return (member for shard in self.shards for member in shard.members)

    def inputs(self) -> Iterator[PlannedInput]:
        """The members, but a file that is split only once, and whole."""
        for member in self.members():
            if not member.portion:
                yield member
            elif member.portion.start == 0:
                yield PlannedInput(member.id, member.path)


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
