"""Finished runs as the source of an export: their tracks, names, splits and tokens."""

import hashlib
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from posixpath import dirname
from typing import Any, NamedTuple
from unicodedata import normalize

import msgspec

from posetok.errors import DataError, PosetokError, UsageError, named
from posetok.export.vocabulary import publish
from posetok.readers.side_files import FileNames
from posetok.readers.text import text_lines
from posetok.run.audit import open_run
from posetok.run.state import run_holding
from posetok.store.blocks import JSONL_SUFFIXES, check_file_name
from posetok.store.jsonl import token_line
from posetok.store.output import Figures, Published, ValidationFailed
from posetok.store.read import read_tokens

log = logging.getLogger(__name__)

# HumanML3D and KIT-ML name the mirror image of 000123 M000123.
_MIRROR_MARK = re.compile(r"(?<![^/])M(?=\d{5,6}$)")
_NUMBER = re.compile(r"0*(\d+)(?:\.0)?")
_USUAL_LISTS = ("train", "val", "validation", "test")


class Listed(NamedTuple):
    """A track in an export. Where two runs have a video's id, its names begin with its run's."""

    name: str
    video: str
    source: str
    take: str  # the video's id in its run, by which it is split


class Record(msgspec.Struct, gc=False):
    video_id: str
    window_id: int
    token_str: str


class Shard(NamedTuple):
    paths: list[Path]
    tracks: dict[str, Listed]  # by the records' `video_id`, with those that gave no window
    unbroken_steps: list[int]  # in `window_id`, from a window to one that continues it

    def read(self) -> Iterator[tuple[Listed, list[Record]]]:
        """A track at a time. The files have passed their checksums, so no record is checked."""
        records = chain.from_iterable(batch for path in self.paths for batch in _batches(path))
        for name, own in groupby(records, attrgetter("video_id")):
            if name in self.tracks:  # Others are kept from before their input failed.
                yield self.tracks[name], list(own)


def _batches(path: Path) -> Iterator[Iterable[Record]]:
    """Reading the other columns too would double the time of a Megatron export."""
    if path.suffix == ".parquet":
        from posetok.store.parquet import open_parquet, row_batches

        with open_parquet(path) as table:
            for rows in row_batches(table, 1024, columns=Record.__struct_fields__):
                yield map(Record, *(column.to_pylist() for column in rows.columns))
    else:
        with path.open("rb") as file:
            while chunk := file.read(1 << 18):
                yield msgspec.json.Decoder(Record).decode_lines(chunk + file.readline())


class Runs:
    """Refuses runs that are unfinished, damaged or stale, and tokenizers that disagree."""

    def __init__(self, folders: Sequence[Path], skip_failed: bool = False) -> None:
        self._places = places = [folder.resolve() for folder in folders]
        if len(set(places)) < len(places):
            raise UsageError(f"{max(places, key=places.count)} is given twice. Give it once")
        self.runs = runs = [open_run(folder, skip_failed) for folder in folders]
        for run in runs[1:]:
            if found := runs[0].tokenizer.disagreements(run.tokenizer):
                raise UsageError(
                    f"the tokenizers of {runs[0].out} and {run.out} disagree in {'; '.join(found)}."
                    " Take each run alone, or tokenize them with the same settings"
                )
        if not any(run.windows for run in runs):
            raise PosetokError(f"the run in {folders[0]} gave no window, so it has nothing to take")
        # The newest grammar holds the tokens of the older ones too.
        self.newest = max(runs, key=lambda run: run.tokenizer.tokens.grammar_version)
        self.tokenizer = self.newest.tokenizer

        # What each run's names begin with, where they need it.
        self.labels = [f"{os.path.relpath(place, os.path.commonpath(places))}/" for place in places]
        self.shards, uses = list[Shard](), Counter[str]()
        for run in runs:
            uses.update({id_ for shard in run.shards for each in shard.tracks for id_ in each[:2]})
        for run, label in zip(runs, self.labels, strict=True):
            # The stride of `tokenize` only filters: 24-frame windows end to end pass a stride of 8.
            frames, stride = run.tokenizer.window.frames, run.tokenizer.window.stride
            steps = [stride or frames] + [frames] * (run.stage.reads == "windows")
            for shard in run.shards:
                self.shards.append(Shard(list(shard.paths), tracks := {}, steps))
                for name, video, source in shard.tracks:
                    lead = label if max(uses[name], uses[video]) > 1 else ""
                    tracks[name] = Listed(lead + name, lead + video, source, video)
        self.tracks = [track for shard in self.shards for track in shard.tracks.values()]
        self.names = TrackNames(self.tracks)

    def publish(
        self,
        sidecar: Path,
        about: dict[str, Any],
        choices: tuple[object, ...],
        write: Callable[[Path], tuple[int, Figures]],
        overwrite: bool,
    ) -> Published:
        """`write` gives how many windows it read, and its figures."""
        if about["export"] != "megatron" and run_holding(sidecar.parent.resolve()):
            # Its JSONL would be read as more of that run's records.
            raise UsageError(f"{sidecar.parent} is in the folder of a run. Give another folder")
        left_out = [
            {"input": each.member.id, "video_id": each.video, "error": each.message}
            for run in self.runs
            for each in run.left_out
        ]

        def checked(folder: Path) -> Figures:
            read, figures = write(folder)
            if read != (windows := sum(run.windows for run in self.runs)):
                raise ValidationFailed(f"{read} windows were read; the run has {windows}")
            failed = [str(each["video_id"] or each["input"]) for each in left_out]
            return figures | (leftovers("failed and left out", failed) if failed else {})

        first, *others = (run.recipe for run in self.runs)
        about = about | {"recipe": first, "other_recipes": others, "left_out": left_out}
        # It stays the same export as runs grow, and as they move together with it.
        places = sorted(os.path.relpath(each, sidecar.parent.resolve()) for each in self._places)
        return publish(self.tokenizer, sidecar, about, (places, choices), checked, overwrite)


def leftovers(name: str, ids: Sequence[str], hint: str = "") -> Figures:
    """Count what gave no document, and name some of it in a warning."""
    if ids:
        log.warning("warning: %s%s: %s (%s)", name, hint, len(ids), some(ids))
    return {name.replace(" ", "_"): len(ids)}


def some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(map(repr, distinct[:3])) + (" and others" if distinct[3:] else "")


def export_jsonl(runs: Runs, output_dir: Path, overwrite: bool) -> Published:
    """One token file for each video, as a JSONL run writes them."""
    windows, suffix = Counter[str](), JSONL_SUFFIXES["tokens"]

    def write(folder: Path) -> tuple[int, Figures]:
        for paths, tracks, _ in runs.shards:
            records = (each for path in paths for batch in read_tokens(path) for each in batch)
            for name, own in groupby(records, itemgetter("video_id")):
                if not (track := tracks.get(name)):
                    continue
                check_file_name(track.name, suffix)
                path = folder / (track.name + suffix)
                if track.name not in windows and path.exists():  # as where case is not told apart
                    raise ValidationFailed(f"two video ids share the file name {path.name}")
                path.parent.mkdir(parents=True, exist_ok=True)
                lines = [token_line(record | {"video_id": track.name}) for record in own]
                with path.open("ab") as file:
                    file.writelines(lines)
                windows[track.name] += len(lines)
        return windows.total(), {"videos": len(windows), "windows": windows.total()}

    sidecar = output_dir / "posetok_jsonl.json"
    return runs.publish(sidecar, {"export": "jsonl"}, (), write, overwrite)


def original_of(video: str) -> str:
    """The video that this one is the mirror image of, or else itself."""
    return _MIRROR_MARK.sub("", video)


class TrackNames:
    """Which tracks the ids in a user's file stand for."""

    def __init__(self, tracks: Iterable[Listed]) -> None:
        self._named: dict[str, list[Listed]] = defaultdict(list)
        self._numbered: dict[str, set[str]] = defaultdict(set)
        for track in tracks:
            for name in {track.name, track.video}:
                self._named[normalize("NFC", name)].append(track)
            if number := _NUMBER.fullmatch(track.video.rpartition("/")[2]):
                self._numbered[number[1]].add(track.video)
        self._files = FileNames(self._named)

    def __contains__(self, id_: object) -> bool:
        return isinstance(id_, str) and bool(self._exact(id_) or self._files.closest(id_))

    def has(self, id_: str) -> bool:
        """Whether a track or a video has just this id."""
        return normalize("NFC", id_) in self._named

    def find(self, ids: Iterable[str]) -> dict[str, list[Listed]]:
        """For each id, the track that has it, or each track of the video that has it."""
        found = {id_: self._exact(id_) for id_ in ids}
        theirs = FileNames(found)
        for id_ in [id_ for id_, tracks in found.items() if not tracks]:
            # By file name, a video goes to the ids that come closest to its own.
            names = [name for name in self._files.closest(id_) if id_ in theirs.closest(name)]
            if names[1:]:
                raise DataError(f"{id_!r} could be {names[0]!r} or {names[1]!r}. Give the whole id")
            for name in names:
                if len({dirname(rival) for rival in theirs.closest(name)}) > 1:
                    rivals = " and ".join(map(repr, theirs.closest(name)[:2]))
                    raise DataError(f"{rivals} could both be the video {name!r}. Give one that id")
                found[id_] = self._named[name]
        return found

    def _exact(self, id_: str) -> list[Listed]:
        # A spreadsheet saves 000612 as 612.
        if not self.has(id_) and (number := _NUMBER.fullmatch(id_)) and not number.start(1):
            id_ = min(padded) if len(padded := self._numbered[number[1]]) == 1 else id_
        return self._named.get(normalize("NFC", id_), [])


def is_held_out(video_id: str, fraction: float, seed: int) -> bool:
    """Depends on no other video. Splits that people have trained on depend on this formula."""
    digest = hashlib.sha256(f"{seed}:{video_id}".encode()).digest()
    return int.from_bytes(digest[:8], "big") < fraction * 2**64


class Splits:
    """By lists, each given as a FILE, a NAME=FILE or a folder of them; or else by fractions."""

    def __init__(
        self, arguments: Sequence[str], fractions: dict[str, float], seed: int, names: TrackNames
    ) -> None:
        self.lists, self.unknown_ids = dict[str, Path](), list[str]()
        self._fractions, self._seed, self._listed = fractions, seed, dict[str, str]()
        for argument in arguments:
            path, (name, equals, rest) = Path(argument), argument.partition("=")
            files = {name: Path(rest)} if equals and not path.exists() else {path.stem: path}
            files = {n: path / f"{n}.txt" for n in _USUAL_LISTS} if path.is_dir() else files
            if not (files := {split: file for split, file in files.items() if file.exists()}):
                raise UsageError(f"--splits {argument} is no file, nor a folder with a train.txt")
            for split, file in files.items():
                with named(file):
                    self._add(split, file, names)
        self.names = list(self.lists) or ["train", *filter(fractions.get, fractions)]

    def _add(self, split: str, path: Path, names: TrackNames) -> None:
        if split in self.lists or not re.fullmatch(r"\w[\w.-]*", split):
            raise UsageError(f"a split needs a plain name of its own, as in --splits train={path}")
        self.lists[split] = path
        lines = (line.strip().rstrip(",;").strip('"') for line in text_lines(path))
        for id_, tracks in names.find(line for line in lines if line[:2] not in ("", "# ")).items():
            self.unknown_ids += [] if tracks else [id_]
            for video in [track.video for track in tracks] or [id_]:
                if (other := self._listed.setdefault(original_of(video), split)) != split:
                    raise DataError(
                        f"{id_!r} is in {self.lists[other]} too, but a video, its people and its "
                        "mirror image stay in one split. Remove it from one of the lists"
                    )

    def of(self, track: Listed) -> str | None:
        if self.lists:
            return self._listed.get(original_of(track.video))
        for name, up_to in zip(self._fractions, accumulate(self._fractions.values()), strict=True):
            if is_held_out(original_of(track.take), up_to, self._seed):
                return name
        return "train"
