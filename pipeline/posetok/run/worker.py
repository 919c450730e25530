"""Processes one shard. Every stage, method and executor comes through here."""

import errno
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from posetok.codec.registry import Encoded, prepare
from posetok.errors import DataError, PosetokError
from posetok.pose.track import Frames, Tally, TrackId, Windows
from posetok.run import receipt
from posetok.run.commit import JsonlSink, ParquetSink, commit
from posetok.run.config import Config
from posetok.run.plan import Item, Job, PlannedInput, id_key, stamp_of
from posetok.run.receipt import Dependency, ErrorMeter, InputResult, Receipt, Standout, Video
from posetok.run.state import ShardFiles, state_path
from posetok.run.survey import ShardState
from posetok.store.blocks import Block, check_file_name
from posetok.store.jsonl import prepare_scanner

Results = dict[PlannedInput, InputResult]
Errors = dict[PlannedInput, dict[str, str]]  # of each, as in its result
Owned = tuple[str, str, Any]  # an input's id, a source's name, and frames or windows of them

_NO_MEMORY = "takes more memory than there is. Give the job more"
_SOURCE_FACT = "source_name"  # so that later stages count a video under the same name
# These are counted again for each source, as "source.NAME:COUNT".
_BY_SOURCE = ("frames.read", "frames.clean", "windows.kept", "videos.without_travel")
_WARNINGS_KEPT = 10
_BATCH_FRAMES = 2048
_HELD_BYTES = 48 * 2**20


def warm_up(job: Job) -> None:
    """Compile or load what the job needs once, for all the workers or tasks that come after."""
    if job.stage.writes == "tokens":
        prepare(job.config.tokenizer.encoder(), state_path(job.out, "kernels"))
    if job.stage.reads == "windows":
        prepare_scanner()
    if job.config.output.format == "parquet":
        import pyarrow

        pyarrow.array([0])  # Its first array imports pandas, if that is installed.


def write_shard(
    job: Job, state: ShardState, earlier: Results, errors: Errors, on_video: Callable[[], None]
) -> None:
    """`earlier` is from the last receipt. Inputs known to have an error as a whole are not read."""
    with ShardFiles(job.out, state.shard.index).new_attempt() as attempt:
        try:
            _ShardWriter(job, state, attempt, earlier).run(errors, on_video)
        except MemoryError:
            raise PosetokError(f"it {_NO_MEMORY}, or lower --workers") from None
        except OSError:
            if attempt.exists():  # An attempt that commits discards the others.
                raise


class Reading:
    """Takes one input through its stage, and notes what was read and what became of each video."""

    def __init__(self, job: Job, member: PlannedInput, error: str = "") -> None:
        self._job, self._member = job, member
        self.result = InputResult(member.id, error=error, rows=member.rows)
        self.tallies = defaultdict[str, Tally](Tally)  # of each video, and under "" of the file

    def blocks(self, on_video: Callable[[], None] = lambda: None) -> Iterator[Frames | Windows]:
        """Errors in reading are the input's; those in the caller's writing never pass through."""
        job, result = self._job, self.result
        for name, items in groupby(() if result.error else self._items(), lambda i: i.video_id):
            try:
                yield from job.stage.apply(items, job.config, self.tallies[name])
            except (DataError, MemoryError) as error:
                self.fail(TrackId(name), error)
            on_video()
        if result.error:
            result.needs, result.videos = [], {}

    def fail(self, track: TrackId, error: Exception) -> None:
        video = self.result.videos[track.name]
        video.outcome, video.error = "failed", _cause(error)

    def _items(self) -> Iterator[Item]:
        job, member, portion = self._job, self._member, self._member.portion
        try:
            stamp = stamp_of(member.path)
            file = Dependency("input", "", receipt.checksum_of(member.path, portion), stamp)
            if portion and portion.cut_from[:2] != stamp[:2]:
                raise PosetokError(f"{member.path} changed after it was cut into shards. Run again")
            self.result.needs += [file, *receipt.recorded(receipt.input_entries(job, member))]
            place = Path(member.path), member.id, job.config, self.tallies[""], member.rows
            yield from map(self._labelled, job.stage.read(*place, self._wanted, self.fail))
            if not self.result.videos and not portion:
                self._wanted(TrackId(member.id))
            if not receipt.is_same_file(file, member.path, portion):
                raise DataError("it changed while it was being read. Run again once it is complete")
        except (DataError, MemoryError, OSError) as error:
            self.result.error = _cause(error)

    def _wanted(self, track: TrackId) -> bool:
        job, member, result = self._job, self._member, self.result
        if track.name not in result.videos:
            is_out = job.config.input.excludes(track.name, track.video)
            video = Video("excluded" if is_out else "empty", job.source_name(member), track.suffix)
            result.videos[track.name] = video
            try:
                result.needs += receipt.recorded(receipt.track_entries(job, member, track))
            except (DataError, OSError) as error:
                self.fail(track, error)
        return result.videos[track.name].outcome == "empty"

    def _labelled(self, item: Item) -> Item:
        video, facts = self.result.videos[item.video_id], dict(item.facts)
        video.source = facts.pop(_SOURCE_FACT, video.source)
        if self._job.stage.writes != "tokens":
            facts[_SOURCE_FACT] = video.source
        return item if facts == item.facts else replace(item, facts=facts)


def _cause(error: Exception) -> str:
    if not isinstance(error, OSError):
        return f"reading it {_NO_MEMORY}" if isinstance(error, MemoryError) else str(error)
    if error.errno == errno.ESTALE:
        raise error  # It passes, and the executor tries again.
    advice = "Restore it, or leave it out with --prune"
    return f"{error.filename or 'it'} cannot be read ({error.strerror}). {advice}"


class _ShardWriter:
    def __init__(self, job: Job, state: ShardState, attempt: Path, earlier: Results) -> None:
        self._job, self._state, self._attempt, self._earlier = job, state, attempt, earlier
        self._is_jsonl = job.config.output.format == "jsonl"
        self._sink = (JsonlSink if self._is_jsonl else ParquetSink)(job, state.shard, attempt)
        self._results: Results = {}
        self._counts, self._meter = Counter[str](), ErrorMeter()
        self._video_paths: dict[str, str] = {}
        self._unwritten: set[str] = set()

    def run(self, errors: Errors, on_video: Callable[[], None]) -> None:
        job, sound = self._job, self._sound_blocks(errors, on_video)
        blocks: Iterator[Block] = (block for _, _, block in sound)
        if job.stage.writes == "tokens":
            blocks = _encoded(job.config, sound, self._counts, self._meter)
        for block in blocks:
            if block.video_id not in self._unwritten:
                self._sink.write(block)
        self._keep_earlier_records()
        results, counts = list(self._results.values()), dict(+self._counts)
        draft = Receipt(job.recipe, results, [], counts, self._meter.stored(), job.log)
        commit(job, self._state.shard, self._attempt, self._sink.close(), draft)

    def _sound_blocks(self, errors: Errors, on_video: Callable[[], None]) -> Iterator[Owned]:
        for member, outcome in zip(self._state.shard.members, self._state.outcomes, strict=True):
            reading, names = Reading(self._job, member, errors.get(member, {}).get("", "")), []
            result = self._results[member] = reading.result
            # An input's blocks wait until all of it has proved sound. The file has no name, so
            # only this process can ever read what it unpickles.
            with SpooledTemporaryFile(_HELD_BYTES, dir=str(self._attempt)) as spool:
                for block in reading.blocks(on_video):
                    if len(block.poses):
                        pickle.dump(block, spool, protocol=5)
                        names.append(block.video_id)
                self._settle(member, reading, set(names))
                # An input that has not changed keeps its files, and is encoded only for the counts.
                before = self._earlier.get(member)
                if before and self._is_jsonl and outcome in ("done", "empty") and not result.errors:
                    self._results[member] = before
                    self._unwritten.update(result.named("done"))
                    self._sink.keep(before.named("done"))
                spool.seek(0)
                for name in () if result.error else names:
                    video, block = result.videos[name], pickle.load(spool)
                    if not video.error:
                        yield member.id, video.source, block

    def _settle(self, member: PlannedInput, reading: Reading, with_records: set[str]) -> None:
        """Gives each video its outcome, and counts those that have not failed."""
        result, counts = reading.result, self._counts
        if result.error:
            counts[f"source.{self._job.source_name(member)}:videos.failed"] += 1
            return
        tallies = [(member.id, reading.tallies[""])]
        for name in result.named("empty"):
            try:
                self._claim(member, name)
            except DataError as error:
                reading.fail(TrackId(name), error)
                continue
            tallies.append((name, tally := reading.tallies[name]))
            video = result.videos[name]
            video.outcome = "done" if name in with_records else "empty"
            counts.update({f"source.{video.source}:{key}": tally.counts[key] for key in _BY_SOURCE})
        counts.update(f"source.{v.source}:videos.{v.outcome}" for v in result.videos.values())
        for name, tally in tallies:
            counts.update(tally.counts)
            result.warnings += (f"{name}: " * (name != member.id) + w for w in tally.warnings)
            for (video_id, loss), count in tally.losses.items():
                self._meter.add_standouts(loss, [Standout(count, video_id, member.id)])
        if more := len(result.warnings[_WARNINGS_KEPT:]):
            result.warnings[_WARNINGS_KEPT:] = [f"and {more:,} more, which `posetok inspect` shows"]

    def _claim(self, member: PlannedInput, video_id: str) -> None:
        out, suffix = self._job.out, self._job.stage.suffix
        check_file_name(video_id, suffix)
        if (
            self._is_jsonl
            and (
                f"{suffix}/" in video_id  # Another video's file, of any shard, may need that name.
                or os.path.isdir(f"{out}/{video_id}{suffix}")
                or any(os.path.isfile(out / folder) for folder in Path(video_id).parents[:-1])
            )
        ):
            raise DataError(f"{out}/{video_id}{suffix} mixes up a file and a folder. Rename one")
        if other := self._video_paths.get(key := id_key(video_id)):
            spelling = ", with its accents in another form" if other == member.path else ""
            raise DataError(f"the video id {video_id!r} is also in {other}{spelling}. Rename one")
        self._video_paths[key] = member.path

    def _keep_earlier_records(self) -> None:
        """Finished records are replaced only by a success."""
        job, owners = self._job, dict[str, InputResult]()
        for member, result in self._results.items():
            if before := self._earlier.get(member):
                had = before.named("done", "kept")
            else:  # Its receipt may be lost.
                names = (member.id, *result.videos)
                had = [name for name in names if name + job.stage.suffix not in job.foreign]
            failed = had if result.error else sorted(result.errors.keys() & had)
            owners |= {name: result for name in failed if id_key(name) not in self._video_paths}
        for name in self._sink.keep(owners):
            owners[name].videos.setdefault(name, Video("kept")).outcome = "kept"


def _encoded(
    config: Config, blocks: Iterable[Owned], counts: Counter[str], meter: ErrorMeter
) -> Iterator[Block]:
    """Encodes windows in batches that span videos, so that tiny files cost little, and counts."""
    encoder, least = config.tokenizer.encoder(), _BATCH_FRAMES / config.window.frames
    tokens, windows, done = Counter[tuple[str, str]](), Counter[tuple[str, str]](), 0
    for batch in _batches(blocks, least):
        parts = [part for _, _, part in batch]
        owners = [
            (i, p.video_id, w, source) for i, source, p in batch for w in p.window_ids.tolist()
        ]
        # A shard of less than a batch is cheap to measure whole.
        sample = config.run.error_sample if done or len(owners) >= least else 1
        encoded = encoder.encode(parts, measure=sample == 1)
        _count(counts, encoded, config.body.joints)
        if encoded.errors_mm is not None:
            _measure(counts, meter, owners, 1, encoded.errors_mm, encoded.source_errors_mm)
        elif owners[(chosen := slice(-done % sample, None, sample))]:
            errors = encoder.measure([Windows.joined(parts).rows(chosen)])
            _measure(counts, meter, owners[chosen], sample, *errors)
        sizes, done = iter(encoded.token_counts.tolist()), done + len(owners)
        for input_id, source, part in batch:
            own = sum(islice(sizes, len(part.poses)))
            counts[f"source.{source}:tokens"] += own
            tokens[part.video_id, input_id] += own
            windows[part.video_id, input_id] += len(part.poses)
        yield from config.tokenizer.token_blocks(parts, encoded)
    meter.add_standouts("tokens_per_window", [Standout(tokens[k] / windows[k], *k) for k in tokens])


def _batches(blocks: Iterable[Owned], least: float) -> Iterator[list[Owned]]:
    batch, windows = [], 0
    for owned in blocks:
        batch.append(owned)
        if (windows := windows + len(owned[2].poses)) >= least:
            yield batch
            batch, windows = [], 0
    if batch:
        yield batch


def _measure(
    counts: Counter[str], meter: ErrorMeter, owners: list[Any], weight: int, *errors: Any
) -> None:
    """`errors` are those against the clean poses, and against the source."""
    meter.add(errors[0], owners, weight, errors[1])
    sources = np.array([owner[3] for owner in owners])
    for source in np.unique(sources).tolist():
        own, name = errors[0][sources == source], f"source.{source}"
        if len(own := own[~np.isnan(own)]):
            counts[f"{name}:errors"] += weight * len(own)
            counts[f"{name}:error_um"] += weight * round(1000 * own.sum(dtype=float))
            meter.add_standouts(name, [Standout(float(own.max()), "", "")])


def _count(counts: Counter[str], encoded: Encoded, joints: Iterable[str]) -> None:
    counts.update(encoded.counts)
    counts["tokens"] += int(encoded.token_counts.sum())
    counts["clipped.coordinates"] += int(encoded.clipped.sum())
    counts["clipped.windows"] += int(np.count_nonzero(encoded.clipped))
    counts["windows.over_tolerance"] += encoded.misses
    knots = encoded.is_knot.sum(axis=2)
    for joint, total in zip(joints, knots.sum(axis=0).tolist(), strict=True):
        counts[f"knots.{joint}"] += total
    for name, values in (("knot_tier", knots), ("window_tokens", encoded.token_counts)):
        tallies = np.bincount(values.ravel())
        counts.update({f"{name}.{value}": int(tallies[value]) for value in np.flatnonzero(tallies)})
