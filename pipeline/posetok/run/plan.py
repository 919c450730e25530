"""What a run is to do: its stage, its recipe, and the inputs of each shard."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import xxhash

from posetok.errors import DataError
from posetok.pose.track import Frames, Tally, Track, TrackId, Windows
from posetok.pose.windows import stage_frames, stage_windows
from posetok.readers.read import read_tracks
from posetok.run.config import Config, Source, Tables, dotted
from posetok.store.blocks import JSONL_SUFFIXES, PART_NAME, Kind
from posetok.store.read import read_frames, read_windows

Item = Track | Frames | Windows
# Every setting that decides the output, by table.
Recipe = dict[str, Any]
Stamp = tuple[int, int, int]
# As the built-in `map`, which is one: the results in the items' order, or the first error.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Stage(NamedTuple):
    name: str
    reads: Kind | Literal["tracks"]
    writes: Kind
    settings: tuple[str, ...]  # the tables, or single `table.key`s, that decide its output
    # From what it reads to its frames or windows, short of encoding and writing them.
    apply: Callable[[Iterable[Any], Config, Tally], Iterator[Any]]

    @property
    def suffix(self) -> str:
        return JSONL_SUFFIXES[self.writes]

    def read(
        self,
        path: Path,
        video_id: str,
        config: Config,
        tally: Tally,
        rows: tuple[int, int] | None = None,
        wanted: Callable[[TrackId], bool] = lambda track: True,
        failed: Callable[[TrackId, DataError], None] | None = None,
    ) -> Iterator[Item]:
        """`failed` hears of a bad clip in a file of many, whose other clips are still read."""
        span, body = range(*rows) if rows else None, config.body
        if self.reads == "tracks":
            relative = video_id[: video_id.rfind("/") + 1] + path.name
            source = config.source_for(relative, str(path)).settings
            rotations = self.writes != "tokens" or config.tokenizer.grammar.continues
            options: dict[str, Any] = {"rotations": rotations, "failed": failed, "wanted": wanted}
            return read_tracks(path, video_id, source, tally, body, span, **options)
        blocks: Iterator[Frames | Windows]
        if self.reads == "frames":
            blocks = read_frames(path, video_id, body, span)
        else:
            blocks = read_windows(path, video_id, config.window, tally, body, span)
        return (block for block in blocks if wanted(TrackId(block.video_id)))

    def recipe(self, config: Config) -> Recipe:
        """What side files and [[sources]] say of an input is in that input's receipt instead."""
        apart = {"fps_json", "presence_dir", "confidence_dir", "require_presence"}
        body = config.body
        label = body.name if body.is_built_in else f"{body.name} ({body.digest})"
        tables = {
            "source": config.source.model_dump(mode="json", exclude=apart),
            "clean": config.clean.model_dump(mode="json"),
            "window": config.window.model_dump(mode="json"),
            "tokens": config.tokens.in_effect() | {"body": label},
        }
        wanted = self.settings
        if self.writes == "tokens" and config.tokenizer.grammar.continues:
            wanted += ("source.up", "source.travel", "clean.travel")
        recipe: Recipe = {"stage": self.name, "format": config.output.format}
        for setting, value in dotted(tables).items():
            table, _, key = setting.partition(".")
            if table in wanted or setting in wanted:
                recipe.setdefault(table, {})[key] = value
        return recipe


def _cleaned(tracks: Iterable[Track], config: Config, tally: Tally) -> Iterator[Frames]:
    return stage_frames(tracks, config.clean, tally)


def _windowed(frames: Iterable[Frames], config: Config, tally: Tally) -> Iterator[Windows]:
    return _counted(stage_windows(frames, config.window, tally), tally)


def _prepared(items: Iterable[Item], config: Config, tally: Tally) -> Iterator[Windows]:
    source, tokenizer = config.source, config.tokenizer
    windows = tokenizer.windows(items, tally, source.up or "+y", source.travel, source.checks)
    return _counted(tokenizer.encoder().prepared(windows), tally)


def _counted(batches: Iterable[Windows], tally: Tally) -> Iterator[Windows]:
    for batch in batches:
        tally.counts["windows.kept"] += len(batch.poses)
        yield batch


STAGES = {
    stage.name: stage
    for stage in (
        Stage("run", "tracks", "tokens", ("source", "clean", "window", "tokens"), _prepared),
        Stage("clean", "tracks", "frames", ("source", "clean", "tokens.body"), _cleaned),
        Stage("window", "frames", "windows", ("window", "tokens.body"), _windowed),
        Stage(
            "tokenize", "windows", "tokens", ("window.frames", "window.stride", "tokens"), _prepared
        ),
    )
}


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

    def differences(self, stage: Stage, config: Config) -> list[str]:
        """How a command's recipe differs from the run's."""
        if stage != self.stage:
            return [f"command: {self.stage.name} -> {stage.name}"]
        recipes = stage.recipe(self.config), stage.recipe(config)
        old, new = ({"output.format": each["format"], **dotted(each)} for each in recipes)
        changed = (key for key in old | new if old.get(key) != new.get(key))
        return [f"{key}: {old.get(key, 'unused')} -> {new.get(key, 'unused')}" for key in changed]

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
        settings, table = self.source_of(member)
        name = table.get("name") or table.get("pattern") or settings.preset
        return name or os.path.splitext(member.path)[1][1:].lower()
