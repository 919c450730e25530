"""The processing commands as a table: what each reads, does, writes and depends on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from posetok.errors import DataError
from posetok.pose.track import Frames, Tally, Track, TrackId, Windows
from posetok.pose.windows import stage_frames, stage_windows
from posetok.readers.read import read_tracks
from posetok.run.config import Config, dotted
from posetok.store.blocks import JSONL_SUFFIXES, Kind
from posetok.store.read import read_frames, read_windows

Item = Track | Frames | Windows
# Every setting that decides the output, by table.
Recipe = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    name: str
    reads: Kind | Literal["tracks"]
    writes: Kind
    settings: tuple[str, ...]  # the tables, or single `table.key`s, that decide its output
    # From what it reads to its frames or windows, short of encoding and writing them.
    apply: Callable[[Iterable[Any], Config, Tally], Iterator[Any]] = field(compare=False)

    def __str__(self) -> str:
        return self.name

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
        tables = {
            "source": config.source.model_dump(mode="json", exclude=apart),
            "clean": config.clean.model_dump(mode="json"),
            "window": config.window.model_dump(mode="json"),
            "tokens": config.tokens.in_effect() | {"body": _body_label(config)},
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


def _body_label(config: Config) -> str:
    body = config.body
    return body.name if body.is_built_in else f"{body.name} ({body.digest})"


def differences(stored: Recipe, asked: Recipe) -> list[str]:
    if stored["stage"] != asked["stage"]:
        return [f"command: {stored['stage']} -> {asked['stage']}"]
    old, new = ({"output.format": each["format"], **dotted(each)} for each in (stored, asked))
    changed = (key for key in old | new if old.get(key) != new.get(key))
    return [f"{key}: {old.get(key, 'unused')} -> {new.get(key, 'unused')}" for key in changed]


def _cleaned(tracks: Iterable[Track], config: Config, tally: Tally) -> Iterator[Frames]:
    return stage_frames(tracks, config.clean, tally)


def _windowed(frames: Iterable[Frames], config: Config, tally: Tally) -> Iterator[Windows]:
    return _counted(stage_windows(frames, config.body, config.window, tally), tally)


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
