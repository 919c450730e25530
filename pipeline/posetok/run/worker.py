"""Processes one shard. Every stage, method and executor comes through here."""

import errno
import multiprocessing
import os
import pickle
import signal
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any

import numpy as np

from posetok.codec.encoder import Encoded, Encoder, prepare
from posetok.errors import DataError, PosetokError
from posetok.pose.track import Frames, Tally, Track, TrackId, Windows
from posetok.run.commit import JsonlSink, ParquetSink, Staged, commit, spare_unchanged
from posetok.run.dependencies import (
    input_dependency,
    input_entries,
    is_excluded,
    is_same_file,
    recorded,
    track_entries,
)
from posetok.run.plan import InputResult, Job, PlannedInput, Receipt, Shard, Video, id_key
from posetok.run.quality import ErrorMeter, Owner, Standout
from posetok.run.stages import Item
from posetok.run.state import (
    attempt_folders,
    claimed_outputs,
    last_receipt,
    new_attempt,
    state_path,
)
from posetok.run.survey import IN_THE_WAY, examine, source_name, still_true
from posetok.store.atomic import file_checksum
from posetok.store.blocks import Block, check_file_name

# Forking shares the loaded modules and compiled kernels. None of our threads is alive at a fork.
FORK = multiprocessing.get_context("fork")

_SOURCE_FACT = "source_name"  # so that later stages count a video under the same name
_BY_SOURCE = ("frames.read", "frames.clean", "windows.kept", "videos.without_travel")
_WARNINGS_KEPT = 10
_BATCH_FRAMES = 2048
_HELD_BYTES = 48 * 2**20


def warm_up(job: Job) -> None:
    """Compile or load what the job needs once, for all the workers or tasks that come after."""
    if job.stage.writes == "tokens":
        prepare(job.config.tokenizer.encoder(), state_path(job.out, "kernels"))
    if job.stage.reads == "windows":
        from posetok.store.scanner import prepare_scanner

        prepare_scanner()
    if job.config.output.format == "parquet":
        from posetok.store.parquet import prepare_writer

        prepare_writer()


def bring_up_to_date(job: Job, shard: Shard, on_video: Callable[[], None] = lambda: None) -> None:
    """Does what another attempt at the shard must do, given how the earlier ones ended."""
    state = examine(job, shard, remember=True)
    for finding in state.inputs.missing[:1]:
        raise PosetokError(f"{finding.subject}: {finding.detail}")
    if state.held and not state.whole:
        raise PosetokError(state.inputs.unseen)
    if not state.to_do:
        return
    receipt = state.receipt and last_receipt(job.out, shard.index)
    pairs = zip(shard.members, receipt.inputs, strict=False) if receipt else ()
    failed = {member: result for member, result in pairs if result.errors}
    died = bool(attempt_folders(job.out, shard.index))
    killers = _find_killers(job, shard.members if died else list(failed))
    # Inputs that only fail again must not cost their shard's work at every rerun and requeue.
    fail_alike = (
        result.killed_worker if member.id in killers else _errors_of(job, member) == result.errors
        for member, result in failed.items()
    )
    if died or not receipt or not all(fail_alike):
        process_shard(job, shard, killers, on_video)


def cause_of_death(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"


def _find_killers(job: Job, members: list[PlannedInput]) -> dict[str, str]:
    """Read the inputs in a spare process. One that ends it twice in a row is to blame."""
    killers, position, last_death = {}, FORK.RawValue("i", 0), -1
    while position.value < len(members):
        probe = FORK.Process(target=_read_from, args=(job, members, position))
        probe.start()
        probe.join()
        if position.value == last_death:
            killers[members[last_death].id] = cause_of_death(probe)
            position.value += 1
        else:
            last_death = position.value
    return killers


def _read_from(job: Job, members: list[PlannedInput], position: Any) -> None:
    for member in members[position.value :]:
        with suppress(PosetokError, OSError):  # It is the death of a process that is sought.
            _errors_of(job, member)
        position.value += 1


def _errors_of(job: Job, member: PlannedInput) -> dict[str, str]:
    reading = _Reading(job, member)
    deque(reading.blocks(lambda: None), maxlen=0)
    return reading.result.errors


def process_shard(
    job: Job, shard: Shard, killers: dict[str, str], on_video: Callable[[], None] = lambda: None
) -> None:
    """`killers` maps the inputs that must not be read to the way that they ended a process."""
    with new_attempt(job.out, shard.index) as attempt:
        try:
            _ShardWriter(job, shard, attempt).run(killers, on_video)
        except MemoryError:
            raise PosetokError(
                "out of memory. Give the job more, or lower --workers, and run it again"
            ) from None
        except OSError:
            # An attempt that commits discards the others.
            if attempt.exists():
                raise


class _Reading:
    """Takes one input through its stage, and notes what was read and what became of each video."""

    def __init__(self, job: Job, member: PlannedInput) -> None:
        self._job, self._member = job, member
        self._source_name = source_name(job, member)
        self._file_error: DataError | None = None
        self.result = InputResult(member.id, rows=member.rows)
        self.tally = Tally()  # of the file, and then of each video
        self.tallies = defaultdict[str, Tally](Tally)

    def blocks(self, on_video: Callable[[], None]) -> Iterator[Frames | Windows]:
        """Errors in reading are the input's; those in the caller's writing never pass through."""
        try:
            yield from self._blocks(on_video)
        except DataError as error:
            self.fail_file(str(error))
        except MemoryError:
            self.fail_file(
                "reading it takes more memory than there is. Give the job more, or split the file"
            )
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise  # It passes, and the executor tries again.
            cause = error.strerror or error
            self.fail_file(f"cannot be read ({cause}). Restore it, or leave it out with --prune")

    def fail_file(self, error: str) -> None:
        self.result.error, self.result.needs, self.result.videos = error, [], {}

    def fail(self, track: TrackId | str, error: object) -> None:
        video = self.result.videos[track if isinstance(track, str) else track.name]
        video.outcome, video.error = "failed", str(error)

    def _blocks(self, on_video: Callable[[], None]) -> Iterator[Frames | Windows]:
        job, member, portion = self._job, self._member, self._member.portion
        file = input_dependency(member)
        if portion and file.stamp and portion.cut_from[:2] != file.stamp[:2]:
            raise PosetokError(
                f"{member.path} changed after it was cut into shards. Run the command again"
            )
        self.result.needs += [file, *recorded(input_entries(job, member))]
        for name, items in groupby(self._items(), lambda item: item.video_id):
            try:
                if not self.result.videos[name].error:
                    yield from job.stage.apply(items, job.config, self.tallies[name])
            except DataError as error:
                if error is self._file_error:
                    raise
                self.fail(name, error)
            on_video()
        if not self.result.videos and not portion:
            self._wanted(TrackId(member.id))
        if not is_same_file(file, member.path, portion):
            raise DataError("it changed while it was being read. Run again once it is complete")

    def _items(self) -> Iterator[Item]:
        job, member = self._job, self._member
        place = Path(member.path), member.id, job.config, self.tally, member.rows
        try:
            source = job.source_of(member).settings
            yield from map(self._labelled, job.stage.read(*place, source, self._wanted, self.fail))
        except DataError as error:
            self._file_error = error
            raise

    def _wanted(self, track: TrackId) -> bool:
        videos = self.result.videos
        if track.name not in videos:
            outcome: Any = "excluded" if is_excluded(self._job, track) else "empty"
            videos[track.name] = Video(outcome, self._source_name, track.suffix)
            try:
                self.result.needs += recorded(track_entries(self._job, self._member, track))
            except DataError as error:
                self.fail(track, error)
        return videos[track.name].outcome == "empty"

    def _labelled(self, item: Item) -> Item:
        if not isinstance(item, Track):
            self.result.videos[item.video_id].source = item.facts.get(
                _SOURCE_FACT, self._source_name
            )
        facts = {key: value for key, value in item.facts.items() if key != _SOURCE_FACT}
        if self._job.stage.writes != "tokens":
            facts[_SOURCE_FACT] = self.result.videos[item.video_id].source
        return replace(item, facts=facts)


class _ShardWriter:
    def __init__(self, job: Job, shard: Shard, attempt: Path) -> None:
        self._job, self._shard, self._attempt = job, shard, attempt
        self._counts: Counter[str] = Counter()
        self._sources = defaultdict[str, Counter[str]](Counter)
        self._meter = ErrorMeter()
        self._video_paths: dict[str, str] = {}
        self._unwritten: set[str] = set()
        self._foreign = job.foreign and job.foreign - claimed_outputs(job.out, shard.index)
        is_parquet = job.config.output.format == "parquet"
        self._sink = (
            ParquetSink(job, attempt, shard.index) if is_parquet else JsonlSink(job, attempt)
        )
        self._encoder = _BatchEncoder(
            job, self._write_block, self._counts, self._sources, self._meter
        )

    def run(self, killers: dict[str, str], on_video: Callable[[], None]) -> None:
        job, results = self._job, []
        # A part holds all of the shard, but a video's own file need not change with its neighbours.
        standing = still_true(job, self._shard) if job.config.output.format == "jsonl" else {}
        for member in self._shard.members:
            reading = _Reading(job, member)
            if death := killers.get(member.id):
                reading.fail_file(f"reading it kills the worker ({death}); it may need more memory")
                reading.result.killed_worker = True
            else:
                with closing(Spool(self._attempt)) as spool:
                    for block in reading.blocks(on_video):
                        spool.add(block)
                    self._write(member, reading, spool, is_standing=member.id in standing)
            if earlier := standing.get(member.id):
                self._sink.keep(earlier.named("done"))
            results.append(earlier or reading.result)
        self._encoder.finish()
        self._keep_earlier_records(results)
        staged = self._sink.close()
        self._leave_foreign_files(staged, results)
        outputs = spare_unchanged(job.out, staged)
        sources = {name: dict(+counts) for name, counts in self._sources.items()}
        counts, quality = dict(+self._counts), self._meter.stored()
        receipt = Receipt(job.recipe, results, outputs, counts, quality, job.log, sources)
        commit(job, self._shard, self._attempt, staged, receipt)

    def _write(
        self, member: PlannedInput, reading: _Reading, spool: "Spool", is_standing: bool
    ) -> None:
        """Records that stand are encoded all the same, as a receipt counts its whole shard."""
        result, tallies = reading.result, [reading.tally]
        if result.error:
            self._sources[source_name(self._job, member)]["videos.failed"] += 1
            return
        for name in result.named("empty"):
            try:
                self._claim(member, name)
            except DataError as error:
                reading.fail(name, error)
                continue
            self._unwritten.update([name] if is_standing else [])
            tallies.append(tally := reading.tallies[name])
            prefix = "" if name == member.id else f"{name}: "
            tally.warnings = [prefix + warning for warning in tally.warnings]
            video = result.videos[name]
            video.outcome = "done" if name in spool.videos else "empty"
            self._sources[video.source].update({key: tally.counts[key] for key in _BY_SOURCE})
        for video in result.videos.values():
            self._sources[video.source][f"videos.{video.outcome}"] += 1
        for tally in tallies:
            self._counts.update(tally.counts)
            self._meter.add_losses(member.id, tally)
        warnings = [warning for tally in tallies for warning in tally.warnings]
        result.warnings = warnings[:_WARNINGS_KEPT]
        if more := warnings[_WARNINGS_KEPT:]:
            result.warnings.append(f"and {len(more):,} more, which `posetok inspect` shows")
        for block in spool:
            if (video := result.videos[block.video_id]).error:
                continue
            if isinstance(block, Windows) and self._job.stage.writes == "tokens":
                self._encoder.add(member.id, video.source, block)
            else:
                self._write_block(block)

    def _write_block(self, block: Block) -> None:
        if block.video_id not in self._unwritten:
            self._sink.write(block)

    def _claim(self, member: PlannedInput, video_id: str) -> None:
        check_file_name(video_id, self._job.suffix)
        if (other := self._video_paths.get(key := id_key(video_id))) == member.path:
            raise DataError(
                f"the video id {video_id!r} is spelt both as Unicode's NFC and NFD. Use one"
            )
        if other:
            raise DataError(f"the video id {video_id!r} is also in {other}. Rename one")
        self._sink.reserve(video_id)
        self._video_paths[key] = member.path

    def _keep_earlier_records(self, results: list[InputResult]) -> None:
        """Finished records are replaced only by a success."""
        if not (failed := [result for result in results if result.errors]):
            return
        receipt = last_receipt(self._job.out, self._shard.index)
        earlier = {each.id: each for each in receipt.inputs} if receipt else {}
        candidates: dict[str, tuple[InputResult, Video]] = {}
        for result in failed:
            videos = {name: result.videos[name] for name in result.errors if name}
            if result.error:
                before = earlier.get(result.id)
                videos = before.videos if before else {result.id: Video("failed")}
            candidates |= {name: (result, video) for name, video in videos.items()}
        if receipt and receipt.recipe != self._job.recipe:
            return
        is_ours = {
            name
            for name in candidates
            if id_key(name) not in self._video_paths
            and name + self._job.suffix not in self._foreign
        }
        if receipt:
            is_ours &= {name for each in receipt.inputs for name in each.named("done", "kept")}
        for name in self._sink.keep(is_ours):
            result, video = candidates[name]
            video.outcome, result.videos[name] = "kept", video

    def _leave_foreign_files(self, staged: Staged, results: list[InputResult]) -> None:
        """A file from before the run is taken over only if it is what we wrote, or a cut copy."""
        for temporary, output in list(staged.items()) if self._foreign else ():
            path, name = self._job.out / output.name, output.name.removesuffix(self._job.suffix)
            if output.name not in self._foreign or not path.is_file():
                continue
            if file_checksum(path) != file_checksum(temporary, 0, os.stat(path).st_size):
                del staged[temporary]
                video = next(result.videos[name] for result in results if name in result.videos)
                video.outcome = "failed"
                video.error = f"{path} {IN_THE_WAY}. Delete it, or replace it with --overwrite"


class Spool:
    """Keeps an input's blocks until all of it is read: in memory, or on disk if they are many."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: list[Frames | Windows] = []
        self._held_bytes = 0
        self._file: IO[bytes] | None = None
        self._spills = 0
        self.videos: set[str] = set()

    def add(self, block: Frames | Windows) -> None:
        if not len(block.poses):
            return
        self.videos.add(block.video_id)
        self._held.append(block)
        self._held_bytes += sum(each.nbytes for each in (block.poses, *block.channels.values()))
        if self._held_bytes > _HELD_BYTES:
            # Nameless, so only this process can ever read what it unpickles.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            pickle.dump(self._held, self._file, protocol=5)
            self._held, self._held_bytes = [], 0
            self._spills += 1

    def __iter__(self) -> Iterator[Frames | Windows]:
        if self._file:
            self._file.seek(0)
            for _ in range(self._spills):
                yield from pickle.load(self._file)
        yield from self._held

    def close(self) -> None:
        if self._file:
            self._file.close()


class _BatchEncoder:
    """Encodes windows in batches that span videos, so that tiny files cost little, and counts."""

    def __init__(
        self,
        job: Job,
        write: Callable[[Block], None],
        counts: Counter[str],
        sources: defaultdict[str, Counter[str]],
        meter: ErrorMeter,
    ) -> None:
        self._config, self._write, self._meter = job.config, write, meter
        self._counts, self._sources = counts, sources
        self._waiting: list[tuple[str, str, Windows]] = []
        self._waiting_windows = self._encoded_windows = 0
        self._video_tokens: Counter[tuple[str, str]] = Counter()
        self._video_windows: Counter[tuple[str, str]] = Counter()

    @cached_property
    def _encoder(self) -> Encoder:
        return self._config.tokenizer.encoder()

    def add(self, input_id: str, source: str, windows: Windows) -> None:
        if self._waiting_windows * self._config.window.frames >= _BATCH_FRAMES:
            self._encode(sample=self._config.run.error_sample)
        self._waiting.append((input_id, source, windows))
        self._waiting_windows += len(windows.poses)

    def finish(self) -> None:
        if not self._waiting:
            return
        # A shard of one batch is cheap to measure whole.
        self._encode(sample=self._config.run.error_sample if self._encoded_windows else 1)
        costs = [
            Standout(tokens / self._video_windows[ids], *ids)
            for ids, tokens in self._video_tokens.items()
        ]
        self._meter.add_standouts("tokens_per_window", costs)

    def _encode(self, sample: int) -> None:
        batches = [windows for *_, windows in self._waiting]
        owners: list[Owner] = [
            (input_id, windows.video_id, window_id, source)
            for input_id, source, windows in self._waiting
            for window_id in windows.window_ids.tolist()
        ]
        encoded = self._encoder.encode(batches, measure=sample == 1)
        self._count(encoded)
        if encoded.errors_mm is not None:
            self._meter.add(encoded.errors_mm, owners, 1, encoded.source_errors_mm)
        elif owners[(chosen := slice(-self._encoded_windows % sample, None, sample))]:
            errors, source_errors = self._encoder.measure([Windows.joined(batches).rows(chosen)])
            self._meter.add(errors, owners[chosen], sample, source_errors)
        for block in self._config.tokenizer.token_blocks(batches, encoded):
            self._write(block)
        self._encoded_windows += len(owners)
        self._waiting, self._waiting_windows = [], 0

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
        for input_id, source, batch in self._waiting:
            own = token_counts[start : (start := start + len(batch.poses))]
            self._sources[source]["tokens"] += sum(own)
            self._video_tokens[batch.video_id, input_id] += sum(own)
            self._video_windows[batch.video_id, input_id] += len(own)
