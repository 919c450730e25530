"""Processes one shard. Every stage, method and executor comes through here."""

import errno
import multiprocessing
import pickle
import signal
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from posetok.codec.encoder import Encoded, Encoder, prepare
from posetok.errors import DataError, PosetokError
from posetok.pose.track import Frames, Tally, TrackId, Windows
from posetok.run import dependencies
from posetok.run.commit import JsonlSink, ParquetSink, Staged, commit
from posetok.run.plan import (
    Dependency,
    InputResult,
    Job,
    PlannedInput,
    Receipt,
    Shard,
    Video,
    id_key,
    stamp_of,
)
from posetok.run.quality import ErrorMeter, Standout
from posetok.run.stages import Item
from posetok.run.state import ShardFiles, state_path
from posetok.run.survey import IN_THE_WAY, earlier_results, examine
from posetok.store.atomic import file_checksum
from posetok.store.blocks import Block, check_file_name
from posetok.store.scanner import prepare_scanner

# Forking shares the loaded modules and compiled kernels. None of our threads is alive at a fork.
FORK = multiprocessing.get_context("fork")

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


def bring_up_to_date(job: Job, shard: Shard, on_video: Callable[[], None] = lambda: None) -> None:
    """Does what another attempt at the shard must do, given how the earlier ones ended."""
    state = examine(job, shard, checksums=True, remember=True)
    if not state.to_do:
        return
    files = ShardFiles(job.out, shard.index)
    receipt, died = files.last_receipt(), bool(files.attempts())
    earlier = earlier_results(job, files, shard.members, receipt) if receipt else {}
    failed = [member for member, result in earlier.items() if result.errors and not state.faults]
    killers = _find_killers(job, shard.members if died else failed)
    # Inputs that only fail again must not cost their shard's work at every rerun and requeue.
    alike = (_errors_of(job, m, killers.get(m.id)) == earlier[m].errors for m in failed)
    if failed and not died and all(alike):
        return
    # Inputs that have not changed, and whose files are intact, keep their tokens.
    outcomes = zip(shard.members, state.outcomes, strict=True)
    standing = {member for member, outcome in outcomes if outcome in ("done", "empty")}
    standing &= earlier.keys() if job.config.output.format == "jsonl" else set()
    with files.new_attempt() as attempt:
        try:
            _ShardWriter(job, shard, attempt, earlier).run(standing, killers, on_video)
        except MemoryError:
            raise PosetokError(
                "out of memory. Give the job more, or lower --workers, and run it again"
            ) from None
        except OSError:
            if attempt.exists():  # An attempt that commits discards the others.
                raise


def cause_of_death(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"


def _find_killers(job: Job, members: list[PlannedInput]) -> dict[str, str]:
    """Read the inputs in a spare process. One that ends it twice in a row is to blame."""
    killers, position, last_death = {}, FORK.RawValue("i", 0), -1

    def read_on() -> None:
        for member in members[position.value :]:
            with suppress(PosetokError, OSError):  # It is the death of a process that is sought.
                _errors_of(job, member, None)
            position.value += 1

    while position.value < len(members):
        (probe := FORK.Process(target=read_on)).start()
        probe.join()
        if position.value == last_death:
            killers[members[last_death].id] = cause_of_death(probe)
            position.value += 1
        else:
            last_death = position.value
    return killers


def _errors_of(job: Job, member: PlannedInput, death: str | None) -> dict[str, str]:
    reading = _Reading(job, member)
    deque(reading.blocks(death, lambda: None), maxlen=0)
    return reading.result.errors


class _Reading:
    """Takes one input through its stage, and notes what was read and what became of each video."""

    def __init__(self, job: Job, member: PlannedInput) -> None:
        self._job, self._member = job, member
        self._file_error: DataError | None = None
        self.result = InputResult(member.id, rows=member.rows)
        self.tallies = defaultdict[str, Tally](Tally)  # of each video, and under "" of the file

    def blocks(self, death: str | None, on_video: Callable[[], None]) -> Iterator[Frames | Windows]:
        """Errors in reading are the input's; those in the caller's writing never pass through."""
        try:
            if death:
                raise DataError(f"reading it kills the worker ({death}); it may need more memory")
            yield from self._blocks(on_video)
            return
        except DataError as error:
            cause = str(error)
        except MemoryError:
            cause = "reading it takes more memory than there is. Give the job more, or split it"
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise  # It passes, and the executor tries again.
            cause = f"cannot be read ({error.strerror}). Restore it, or leave it out with --prune"
        self.result = InputResult(self._member.id, error=cause, rows=self._member.rows)

    def fail(self, track: TrackId, error: object) -> None:
        video = self.result.videos[track.name]
        video.outcome, video.error = "failed", str(error)

    def _blocks(self, on_video: Callable[[], None]) -> Iterator[Frames | Windows]:
        job, member, portion = self._job, self._member, self._member.portion
        stamp = stamp_of(member.path)
        file = Dependency("input", "", dependencies.checksum_of(member.path, portion), stamp)
        if portion and portion.cut_from[:2] != stamp[:2]:
            raise PosetokError(
                f"{member.path} changed after it was cut into shards. Run the command again"
            )
        self.result.needs += [file, *dependencies.recorded(dependencies.input_entries(job, member))]
        for name, items in groupby(self._items(), lambda item: item.video_id):
            try:
                yield from job.stage.apply(items, job.config, self.tallies[name])
            except DataError as error:
                if error is self._file_error:
                    raise
                self.fail(TrackId(name), error)
            on_video()
        if not self.result.videos and not portion:
            self._wanted(TrackId(member.id))
        if not dependencies.is_same_file(file, member.path, portion):
            raise DataError("it changed while it was being read. Run again once it is complete")

    def _items(self) -> Iterator[Item]:
        job, member = self._job, self._member
        place = Path(member.path), member.id, job.config, self.tallies[""], member.rows
        try:
            yield from map(self._labelled, job.stage.read(*place, self._wanted, self.fail))
        except DataError as error:
            self._file_error = error
            raise

    def _wanted(self, track: TrackId) -> bool:
        job, member, videos = self._job, self._member, self.result.videos
        if track.name not in videos:
            video = videos[track.name] = Video("empty", job.source_name(member), track.suffix)
            if job.config.input.excludes(track.name, track.video):
                video.outcome = "excluded"
            try:
                entries = dependencies.track_entries(job, member, track)
                self.result.needs += dependencies.recorded(entries)
            except DataError as error:
                self.fail(track, error)
            except OSError as error:
                self.fail(track, f"{error.filename} cannot be read ({error.strerror}). Restore it")
        return videos[track.name].outcome == "empty"

    def _labelled(self, item: Item) -> Item:
        video, facts = self.result.videos[item.video_id], dict(item.facts)
        video.source = facts.pop(_SOURCE_FACT, video.source)
        if self._job.stage.writes != "tokens":
            facts[_SOURCE_FACT] = video.source
        return item if facts == item.facts else replace(item, facts=facts)


class _ShardWriter:
    def __init__(
        self, job: Job, shard: Shard, attempt: Path, earlier: dict[PlannedInput, InputResult]
    ) -> None:
        self._job, self._shard, self._attempt, self._earlier = job, shard, attempt, earlier
        files = ShardFiles(job.out, shard.index)
        self._foreign = job.foreign and job.foreign - files.claimed_outputs()
        self._sink: JsonlSink | ParquetSink = JsonlSink(job, attempt)
        if job.config.output.format == "parquet":
            self._sink = ParquetSink(job, attempt, shard.index)
        self._counts: Counter[str] = Counter()
        self._meter = ErrorMeter()
        self._encoder = _BatchEncoder(job, self._write, self._counts, self._meter)
        self._video_paths: dict[str, str] = {}
        self._unwritten: set[str] = set()

    def run(
        self, standing: set[PlannedInput], killers: dict[str, str], on_video: Callable[[], None]
    ) -> None:
        results = []
        for member in self._shard.members:
            reading, videos = _Reading(self._job, member), []
            # An input's blocks wait until all of it has proved sound. The file has no name, so
            # only this process can ever read what it unpickles.
            with SpooledTemporaryFile(_HELD_BYTES, dir=str(self._attempt)) as spool:
                for block in reading.blocks(killers.get(member.id), on_video):
                    if len(block.poses):
                        pickle.dump(block, spool, protocol=5)
                        videos.append(block.video_id)
                self._settle(member, reading, set(videos))
                if member in standing:  # It is encoded all the same, for the shard's counts.
                    self._unwritten.update(reading.result.named("done"))
                    self._sink.keep(self._earlier[member].named("done"))
                spool.seek(0)
                for name in videos:
                    self._take(member, reading.result.videos.get(name), pickle.load(spool))
            results.append(self._earlier[member] if member in standing else reading.result)
        self._encoder.finish()
        self._keep_earlier_records(results)
        staged = self._sink.close()
        self._leave_foreign_files(staged, results)
        counts, quality = dict(+self._counts), self._meter.stored()
        receipt = Receipt(self._job.recipe, results, [], counts, quality, self._job.log)
        commit(self._job, self._shard, self._attempt, staged, receipt)

    def _settle(self, member: PlannedInput, reading: _Reading, with_records: set[str]) -> None:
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
        check_file_name(video_id, self._job.stage.suffix)
        if other := self._video_paths.get(key := id_key(video_id)):
            spelling = ", with its accents in another form" if other == member.path else ""
            raise DataError(f"the video id {video_id!r} is also in {other}{spelling}. Rename one")
        self._video_paths[key] = member.path

    def _take(self, member: PlannedInput, video: Video | None, block: Frames | Windows) -> None:
        if video is None or video.error:
            return
        if isinstance(block, Windows) and self._job.stage.writes == "tokens":
            self._encoder.add(member.id, video.source, block)
        else:
            self._write(block)

    def _write(self, block: Block) -> None:
        if block.video_id not in self._unwritten:
            self._sink.write(block)

    def _keep_earlier_records(self, results: list[InputResult]) -> None:
        """Finished records are replaced only by a success."""
        owners: dict[str, InputResult] = {}
        for member, result in zip(self._shard.members, results, strict=True):
            before = self._earlier.get(member)
            had = before.named("done", "kept") if before else [member.id, *result.videos]
            for name in had if result.errors else ():
                is_free = id_key(name) not in self._video_paths
                if is_free and name + self._job.stage.suffix not in self._foreign:
                    owners |= {name: result} if result.error or name in result.errors else {}
        for name in self._sink.keep(owners):
            owners[name].videos.setdefault(name, Video("kept")).outcome = "kept"

    def _leave_foreign_files(self, staged: Staged, results: list[InputResult]) -> None:
        """A file from before the run is taken over only if it is what we wrote, or a cut copy."""
        out = self._job.out
        for temporary, output in list(staged.items()):
            if output.name not in self._foreign or not (path := out / output.name).is_file():
                continue
            if file_checksum(path) != file_checksum(temporary, 0, path.stat().st_size):
                del staged[temporary]
                name = output.name.removesuffix(self._job.stage.suffix)
                video = next(result.videos[name] for result in results if name in result.videos)
                video.outcome = "failed"
                video.error = f"{path} {IN_THE_WAY}. Delete it, or replace it with --overwrite"


class _BatchEncoder:
    """Encodes windows in batches that span videos, so that tiny files cost little, and counts."""

    def __init__(
        self, job: Job, write: Callable[[Block], None], counts: Counter[str], meter: ErrorMeter
    ) -> None:
        self._config, self._write, self._counts, self._meter = job.config, write, counts, meter
        self._batches: list[Windows] = []
        self._owners: list[tuple[str, str, int, str]] = []  # of each waiting window
        self._encoded_windows = 0
        self._video_tokens: Counter[tuple[str, str]] = Counter()
        self._video_windows: Counter[tuple[str, str]] = Counter()

    @cached_property
    def _encoder(self) -> Encoder:
        return self._config.tokenizer.encoder()

    def add(self, input_id: str, source: str, windows: Windows) -> None:
        if len(self._owners) * self._config.window.frames >= _BATCH_FRAMES:
            self._encode(sample=self._config.run.error_sample)
        self._batches.append(windows)
        ids = windows.window_ids.tolist()
        self._owners += [(input_id, windows.video_id, id_, source) for id_ in ids]

    def finish(self) -> None:
        if self._batches:
            # A shard of one batch is cheap to measure whole.
            self._encode(sample=self._config.run.error_sample if self._encoded_windows else 1)
            tokens, windows = self._video_tokens, self._video_windows
            costs = [Standout(tokens[ids] / windows[ids], *ids) for ids in tokens]
            self._meter.add_standouts("tokens_per_window", costs)

    def _encode(self, sample: int) -> None:
        batches, owners = self._batches, self._owners
        encoded = self._encoder.encode(batches, measure=sample == 1)
        self._count(encoded)
        if encoded.errors_mm is not None:
            self._measure(owners, 1, encoded.errors_mm, encoded.source_errors_mm)
        elif owners[(chosen := slice(-self._encoded_windows % sample, None, sample))]:
            errors = self._encoder.measure([Windows.joined(batches).rows(chosen)])
            self._measure(owners[chosen], sample, *errors)
        for block in self._config.tokenizer.token_blocks(batches, encoded):
            self._write(block)
        self._encoded_windows += len(owners)
        self._batches, self._owners = [], []

    def _measure(self, owners: list[Any], weight: int, errors: Any, source_errors: Any) -> None:
        self._meter.add(errors, owners, weight, source_errors)
        sources = np.array([owner[3] for owner in owners])
        for source in np.unique(sources).tolist():
            own = errors[sources == source]
            if len(own := own[~np.isnan(own)]):
                name, total_um = f"source.{source}", round(1000 * own.sum(dtype=float))
                self._counts[f"{name}:errors"] += weight * len(own)
                self._counts[f"{name}:error_um"] += weight * total_um
                self._meter.add_standouts(name, [Standout(float(own.max()), "", "")])

    def _count(self, encoded: Encoded) -> None:
        counts, knot_counts = self._counts, encoded.is_knot.sum(axis=2)
        counts.update(encoded.counts)
        counts["tokens"] += int(encoded.token_counts.sum())
        counts["clipped.coordinates"] += int(encoded.clipped.sum())
        counts["clipped.windows"] += int(np.count_nonzero(encoded.clipped))
        counts["windows.over_tolerance"] += encoded.misses
        joints = self._config.body.joints
        for joint, knots in zip(joints, knot_counts.sum(axis=0).tolist(), strict=True):
            counts[f"knots.{joint}"] += knots
        for name, values in (("knot_tier", knot_counts), ("window_tokens", encoded.token_counts)):
            tallies = np.bincount(values.ravel())
            for value in np.flatnonzero(tallies).tolist():
                counts[f"{name}.{value}"] += int(tallies[value])
        token_counts, start = encoded.token_counts.tolist(), 0
        for batch in self._batches:
            input_id, video_id, _, source = self._owners[start]
            own = token_counts[start : (start := start + len(batch.poses))]
            counts[f"source.{source}:tokens"] += sum(own)
            self._video_tokens[video_id, input_id] += sum(own)
            self._video_windows[video_id, input_id] += len(own)
