"""A run's plan: its recipe, and the inputs of each shard."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from posetok.run.config import Config, Source, Tables
from posetok.run.stages import STAGES, Recipe, Stage
from posetok.store.blocks import PART_NAME

Stamp = tuple[int, int, int]
# As the built-in `map`, which is one: the results in the items' order, or the first error.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


def stamp_of(path: str) -> Stamp:
    """`cp -p` and rsync can change a file and keep its size and mtime, but not its ctime."""
    stat = os.stat(path)
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def id_key(video_id: str) -> str:
    """Equal for one video's ids: macOS spells é as e and an accent, others as one sign."""
    return unicodedata.normalize("NFC", video_id)


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value, order="sorted"))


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
    def names(self) -> tuple[str, str]:
        """What patterns are held against: its path inside the input folder, and its whole path."""
        return self.id[: self.id.rfind("/") + 1] + os.path.basename(self.path), self.path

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
        rows = [member if member.portion else (member.id, member.path) for member in members]
        return cls(index, lane, msgspec.Raw(msgspec.json.encode(rows)))

    @property
    def members(self) -> list[PlannedInput]:
        return msgspec.json.decode(self.packed, type=list[PlannedInput])


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    generation: int
    recipe: Recipe  # as the run began. Receipts hold its digest
    settings: Tables  # the last command's, with every default written in
    sources: list[Tables]  # the `input` settings of each folder and list so far
    shards: list[Shard]
    foreign: list[str]  # output files that were there before the run
    gaps: dict[str, str] = {}  # places that may have had more inputs than were found, and why
    pruned: list[str] = []  # paths that are left out for as long as they cannot be reached
    people: dict[str, str] = {}  # from the run that wrote the inputs: the video of a track

    @property
    def stage(self) -> Stage:
        return STAGES[self.recipe["stage"]]

    @property
    def config(self) -> Config:
        return Config.model_validate(self.settings)

    def is_output_name(self, name: str) -> bool:
        if self.recipe["format"] == "parquet":
            return bool(PART_NAME.fullmatch(name))
        return name.endswith(self.stage.suffix)

    def members(self) -> Iterator[PlannedInput]:
        return (member for shard in self.shards for member in shard.members)

    def inputs(self) -> Iterator[PlannedInput]:
        """The members, but a file that is split only once, and whole."""
        firsts = (m for m in self.members() if not m.portion or m.portion.start == 0)
        return (PlannedInput(member.id, member.path) for member in firsts)


@dataclass(frozen=True)
class Job:
    """All that a worker needs to know about the run, without the list of every input."""

    out: Path
    stage: Stage
    config: Config
    recipe: str  # its digest
    generation: int  # of the plan
    foreign: frozenset[str]
    prune: bool = False  # a video whose side file has vanished is redone without it
    log: str = ""
    inputs_here: bool = True  # False once the output has been copied away from them

    @classmethod
    def of(cls, out: Path, plan: Plan, prune: bool = False) -> "Job":
        recipe, foreign = digest(plan.recipe), frozenset(plan.foreign)
        return cls(out, plan.stage, plan.config, recipe, plan.generation, foreign, prune)

    def source_of(self, member: PlannedInput) -> Source:
        return self.config.source_for(*(member.names if self.config.sources else ()))

    def source_name(self, member: PlannedInput) -> str:
        """Its [[sources]] table's name or pattern, else its preset, else its kind of file."""
        if self.stage.reads != "tracks":
            return self.stage.reads
        return self.source_of(member).name or os.path.splitext(member.path)[1][1:].lower()
