"""Processes and commits one shard. Every stage, method and executor comes through here."""

import errno
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from posetok.codec.registry import Encoded, prepare
from posetok.errors import DataError, PosetokError
from posetok.pose.track import Frames, Tally, TrackId, Windows
from posetok.run import receipt as receipts
from posetok.run import state
from posetok.run.config import Config
from posetok.run.plan import Item, Job, PlannedInput, Shard, digest, id_key, stamp_of
from posetok.run.receipt import Dependency, ErrorMeter, InputResult, Receipt, Standout, Video
from posetok.run.survey import ShardState
from posetok.store.blocks import Block, check_file_name, part_name
from posetok.store.jsonl import block_lines, prepare_scanner
from posetok.store.output import file_checksum, sync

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
# By the name that each is to have: a temporary file, and its number of records.
Staged = dict[str, tuple[str, int]]
_SYNC_THREADS = 16


def warm_up(job: Job) -> None:
    """Compile or load what the job needs once, for all the workers or tasks that come after."""
    if job.stage.writes == "tokens":
        prepare(job.config.tokenizer.encoder(), state.state_path(job.out, "kernels"))
    if job.stage.reads == "windows":
        prepare_scanner()
    if job.config.output.format == "parquet":
        import pyarrow

        pyarrow.array([0])  # Its first array imports pandas, if that is installed.


def write_shard(
    job: Job, found: ShardState, earlier: Results, errors: Errors, on_video: Callable[[], None]
) -> None:
    """`earlier` is from the last receipt. Inputs known to have an error as a whole are not read."""
    with state.ShardFiles(job.out, found.shard.index).new_attempt() as attempt:
        try:
            _ShardWriter(job, found, attempt, earlier).run(errors, on_video)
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
            file = Dependency("input", "", receipts.checksum_of(member.path, portion), stamp)
            if portion and portion.cut_from[:2] != stamp[:2]:
                raise PosetokError(f"{member.path} changed after it was cut into shards. Run again")
            self.result.needs += [file, *receipts.recorded(receipts.input_entries(job, member))]
            place = Path(member.path), member.id, job.config, self.tallies[""], member.rows
            yield from map(self._labelled, job.stage.read(*place, self._wanted, self.fail))
            if not self.result.videos and not portion:
                self._wanted(TrackId(member.id))
            if not receipts.is_same_file(file, member.path, portion):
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
                result.needs += receipts.recorded(receipts.track_entries(job, member, track))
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
    def __init__(self, job: Job, found: ShardState, attempt: Path, earlier: Results) -> None:
        self._job, self._found, self._attempt, self._earlier = job, found, attempt, earlier
        self._is_jsonl = job.config.output.format == "jsonl"
        self._sink = (JsonlSink if self._is_jsonl else ParquetSink)(job, found.shard, attempt)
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
        commit(job, self._found.shard, self._attempt, self._sink.close(), draft)

    def _sound_blocks(self, errors: Errors, on_video: Callable[[], None]) -> Iterator[Owned]:
        for member, outcome in zip(self._found.shard.members, self._found.outcomes, strict=True):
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


class JsonlSink:
    """Writes a temporary file for each video, in the attempt's folder."""

    def __init__(self, job: Job, shard: Shard, folder: Path) -> None:
        self._folder, self._out, self._suffix = folder, job.out, job.stage.suffix
        self._paths, self._records = dict[str, str](), Counter[str]()

    def write(self, block: Block) -> None:
        lines = block_lines(block, is_first=block.video_id not in self._paths)
        count = len(block.ids if isinstance(block, Frames) else block.window_ids)
        self._append(block.video_id, lines, count)

    def keep(self, videos: Collection[str]) -> set[str]:
        """Carry over these videos' earlier records. Returns those that have any."""
        for video in videos:
            if os.path.isfile(path := f"{self._out}/{video}{self._suffix}"):
                with open(path, "rb") as file:
                    while chunk := file.read(2**20):
                        self._append(video, chunk, chunk.count(b"\n"))
        return self._paths.keys() & videos

    def _append(self, video: str, lines: bytes, count: int) -> None:
        path = self._paths.setdefault(video, f"{self._folder}/{len(self._paths)}.tmp")
        with open(path, "ab") as file:
            file.write(lines)
        self._records[video] += count

    def close(self) -> Staged:
        return {v + self._suffix: (self._paths[v], self._records[v]) for v in sorted(self._paths)}


class ParquetSink:
    """Writes one temporary file for the shard."""

    def __init__(self, job: Job, shard: Shard, folder: Path) -> None:
        from posetok.store.parquet import ParquetWriter

        self._path, self._target = folder / "part.tmp", job.out / part_name(shard.index)
        self._writer = ParquetWriter(self._path)
        self.write = self._writer.write

    def keep(self, videos: Collection[str]) -> set[str]:
        if videos and self._target.is_file():
            with suppress(DataError):  # A damaged part has nothing left to keep.
                return self._writer.copy(self._target, videos)
        return set()

    def close(self) -> Staged:
        self._writer.close()
        return {self._target.name: (str(self._path), rows)} if (rows := self._writer.rows) else {}


def commit(job: Job, shard: Shard, attempt: Path, staged: Staged, receipt: Receipt) -> None:
    """The one way that output and its receipt get into place. It may be cut short at any line."""
    out, files, draft = job.out, state.ShardFiles(job.out, shard.index), attempt / state.DRAFT
    foreign, paths = job.foreign and job.foreign - files.claimed_outputs(), {}
    for name, (path, records) in staged.items():
        target, checksum = f"{out}/{name}", file_checksum(path)
        if name in foreign and not _is_start_of(target, path):
            video = name.removesuffix(job.stage.suffix)
            blocked = next(each.videos[video] for each in receipt.inputs if video in each.videos)
            blocked.outcome = "failed"
            blocked.error = f"{target} {receipts.IN_THE_WAY}. Delete it, or give --overwrite"
            continue
        with suppress(OSError):  # A file that is right already is left as it is.
            is_as_long = os.path.getsize(target) == os.path.getsize(path)
            path = target if is_as_long and file_checksum(target) == checksum else path
        stat, paths[name] = os.stat(path), path
        output = receipts.Output(name, stat.st_size, stat.st_mtime_ns, checksum, records)
        receipt.outputs.append(output)
    # The draft is on disk before any rename, so the next attempt can find whatever this one placed.
    draft.write_bytes(state.seal(receipt))
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:  # A file system serves flushes together.
        list(pool.map(sync, [*paths.values(), draft, attempt]))
    if not _still_wanted(job, shard, receipt):
        state.discard_attempts([attempt])
        raise PosetokError("its inputs or settings changed while it ran. Run the command again")

    # An overlapping attempt with the same bytes leaves the shard complete all through its commit.
    old, checksums = files.last_receipt(), {o.name: o.checksum for o in receipt.outputs}
    if old is None or {output.name: output.checksum for output in old.outputs} != checksums:
        files.withdraw()
    state.remove_outputs(out, _stale_outputs(job, shard, receipt, files.claimed_outputs()))
    folders = {out} | {(out / name).parent for name in paths if "/" in name}
    for folder in (*folders, files.receipt.parent):
        folder.mkdir(parents=True, exist_ok=True)
    for name, path in paths.items():
        os.replace(path, f"{out}/{name}")  # Onto itself, this does nothing.
    for folder in folders:
        sync(folder)

    os.replace(draft, files.receipt)
    sync(files.receipt.parent)
    files.withdrawn.unlink(missing_ok=True)
    state.discard_attempts(files.attempts())


def _is_start_of(found: str, ours: str) -> bool:
    """A file from before the run is taken over only if it is what we wrote, or a cut copy."""
    if not os.path.isfile(found):
        return True
    return file_checksum(found) == file_checksum(ours, 0, os.path.getsize(found))


def _stale_outputs(job: Job, shard: Shard, receipt: Receipt, stale: set[str]) -> set[str]:
    if job.config.output.format == "jsonl":
        # A video with no record has no file, even if --overwrite found one that has no receipt.
        videos = (name for result in receipt.inputs for name in result.named("empty", "excluded"))
        stale |= {video + job.stage.suffix for video in videos} - job.foreign
    stale -= {output.name for output in receipt.outputs}
    stale = {name for name in stale if os.path.isfile(job.out / name)}
    if stale - {part_name(shard.index), *(m.id + job.stage.suffix for m in shard.members)}:
        # A video may have moved from one file of many videos to another shard's.
        for other in state.ShardFiles.all_in(job.out):
            stale -= other.claimed_outputs() if other.index != shard.index else set()
    return stale


def _still_wanted(job: Job, shard: Shard, receipt: Receipt) -> bool:
    """An attempt on a lost node can wake up after the user has moved on."""
    if state.newest_generation(job.out) != job.generation:
        plan = state.load_plan(job.out)
        if digest(plan.recipe) != job.recipe or shard not in plan.shards[shard.index :][:1]:
            return False
    with suppress(OSError):
        return all(
            receipts.is_same_file(need, member.path, member.portion)
            for member, result in zip(shard.members, receipt.inputs, strict=True)
            for need in result.needs
            if need.kind == "input"
        )
    return False
