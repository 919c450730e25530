"""Processes one shard. Every stage, method and executor comes through here."""

import os
from collections import Counter
from contextlib import closing
from pathlib import Path

from posetok.errors import DataError, PosetokError
from posetok.pose.track import Tally, Windows
from posetok.run.job import Job
from posetok.run.state.attempts import new_attempt
from posetok.run.state.plan import PlannedInput, Shard, id_key
from posetok.run.state.quality import ErrorMeter
from posetok.run.state.receipts import InputResult, Receipt, last_receipt
from posetok.run.worker.commit import commit, spare_unchanged
from posetok.run.worker.reading import OutOfReachError, read_input
from posetok.run.worker.sinks import JsonlSink, ParquetSink, check_file_name
from posetok.run.worker.spool import Spool
from posetok.run.worker.tokenizing import BatchEncoder
from posetok.store.blocks import part_name

_WARNINGS_KEPT = 10
_RECORDS_REMOVED = "it fails now, so its earlier records were removed. Mend it and run again"


def process_shard(job: Job, shard: Shard, killers: dict[str, str]) -> None:
    """`killers` maps the inputs that must not be read to the way that they ended a process."""
    with new_attempt(job.out, shard.index) as attempt:
        try:
            _ShardWriter(job, shard, attempt).run(killers)
        except MemoryError:
            raise PosetokError(
                "out of memory. Give the job more, or lower --workers, and run it again"
            ) from None
        except OSError:
            # An attempt that commits discards the others.
            if attempt.exists():
                raise


class _ShardWriter:
    def __init__(self, job: Job, shard: Shard, attempt: Path) -> None:
        self._job, self._shard, self._attempt = job, shard, attempt
        self._counts: Counter[str] = Counter()
        self._meter = ErrorMeter()
        self._video_paths: dict[str, str] = {}
        earlier = last_receipt(job.out, shard.index)
        self._earlier = {result.id: result for result in earlier.inputs} if earlier else {}
        parquet = job.config.output.format == "parquet"
        self._sink = (
            ParquetSink(attempt, shard.index)
            if parquet
            else JsonlSink(attempt, job.out, job.suffix)
        )
        self._encoder = BatchEncoder(job.config, self._sink.write, self._counts, self._meter)

    def run(self, killers: dict[str, str]) -> None:
        job, results = self._job, []
        for member in self._shard.members:
            if self._is_foreign(member.id):
                result = InputResult(member.id, "unverified", videos={member.id: ""})
            elif death := killers.get(member.id):
                error = f"reading it kills the worker ({death}); it may need more memory"
                result = InputResult(member.id, "failed", error=error, killed_worker=True)
            else:
                with closing(Spool(self._attempt)) as spool:
                    result = self._process(member, spool)
            if result.outcome == "failed" and self._once_had_records(member):
                result.warnings = [_RECORDS_REMOVED]
            result.rows = member.rows
            results.append(result)
        self._encoder.finish()
        staged = self._sink.close()
        # A corrected reader must not touch the files of the inputs that it reads as before.
        corrected = any(r.reader > self._earlier.get(r.id, r).reader for r in results)
        outputs = spare_unchanged(job.out, staged) if corrected else list(staged.values())
        counts = dict(+self._counts)
        receipt = Receipt(job.recipe, results, outputs, counts, self._meter.stored(), job.log)
        commit(job, self._shard, self._attempt, staged, receipt)

    def _process(self, member: PlannedInput, spool: Spool) -> InputResult:
        tally, result = Tally(), InputResult(member.id, "empty")
        try:
            for block in read_input(self._job, member, tally, result):
                spool.add(block)
            self._claim(member, list(result.videos))
        except DataError as error:
            if isinstance(error, OutOfReachError) and self._has_records(member):
                raise PosetokError(f"{member.path}: {error}. Its records are kept") from error
            reader = self._job.stage.reader_version(member.path)
            return InputResult(member.id, "failed", error=str(error), reader=reader)

        self._counts.update(tally.counts)
        self._meter.add_losses(member.id, tally)
        foreign = {video_id for video_id in result.videos if self._is_foreign(video_id)}
        for block in spool:
            if block.video_id in foreign:
                continue
            if isinstance(block, Windows) and self._job.stage.writes == "tokens":
                self._encoder.add(member.id, block)
            else:
                self._sink.write(block)
        result.outcome = "unverified" if foreign else "done" if spool.videos else "empty"
        result.empty_videos = len(result.videos.keys() - spool.videos - foreign)
        result.warnings = tally.warnings[:_WARNINGS_KEPT]
        if more := tally.warnings[_WARNINGS_KEPT:]:
            result.warnings.append(f"and {len(more):,} more, which `posetok inspect` shows")
        return result

    def _claim(self, member: PlannedInput, video_ids: list[str]) -> None:
        own: dict[str, str] = {}
        for video_id in video_ids:
            check_file_name(video_id, self._job.suffix)
            if (key := id_key(video_id)) in own:
                raise DataError(
                    f"the video id {video_id!r} is spelt both as Unicode's NFC and NFD. Use one"
                )
            if other := self._video_paths.get(key):
                raise DataError(f"the video id {video_id!r} is also in {other}. Rename one")
            own[key] = member.path
        self._sink.reserve(video_ids)
        self._video_paths |= own

    def _has_records(self, member: PlannedInput) -> bool:
        if earlier := self._earlier.get(member.id):
            return earlier.outcome == "done"
        names = member.id + self._job.suffix, part_name(self._shard.index)
        return not self._earlier and any(os.path.exists(self._job.out / name) for name in names)

    def _once_had_records(self, member: PlannedInput) -> bool:
        if not (earlier := self._earlier.get(member.id)):
            return False
        return earlier.outcome == "done" or _RECORDS_REMOVED in earlier.warnings

    def _is_foreign(self, video_id: str) -> bool:
        name = video_id + self._job.suffix
        return name in self._job.foreign and (self._job.out / name).exists()
