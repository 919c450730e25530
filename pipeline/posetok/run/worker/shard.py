"""Processes one shard. Every stage, method and executor comes through here."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from posetok.errors import DataError
from posetok.pose.track import Frames, Tally, Track, Windows
from posetok.run.job import Job
from posetok.run.state.attempts import new_attempt
from posetok.run.state.plan import Member, Shard
from posetok.run.state.quality import ErrorMeter
from posetok.run.state.receipts import Fingerprint, InputResult, Receipt
from posetok.run.worker.commit import commit
from posetok.run.worker.sinks import JsonlSink, ParquetSink, check_file_name
from posetok.run.worker.spool import Spool
from posetok.run.worker.tokenizing import BatchEncoder

_WARNINGS_KEPT = 10


def process_shard(job: Job, shard: Shard, killers: dict[str, str]) -> None:
    """`killers` maps the inputs that must not be read to the way that they ended a process."""
    with new_attempt(job.out, shard.index) as attempt:
        try:
            _ShardWriter(job, shard, attempt).run(killers)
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
        parquet = job.config.output.format == "parquet"
        self._sink = (
            ParquetSink(attempt, shard.index) if parquet else JsonlSink(attempt, job.suffix)
        )
        self._encoder = BatchEncoder(job.config, self._sink.write, self._counts, self._meter)

    def run(self, killers: dict[str, str]) -> None:
        job, results = self._job, []
        for member in self._shard.members:
            if self._is_foreign(member.id):
                results.append(InputResult(member.id, "unverified", videos={member.id: ""}))
            elif death := killers.get(member.id):
                error = f"reading it kills the worker ({death}); it may need more memory"
                results.append(InputResult(member.id, "failed", error=error, killed_worker=True))
            else:
                with closing(Spool(self._attempt)) as spool:
                    results.append(self._process(member, spool))
        self._encoder.finish()
        staged = self._sink.close()
        outputs, counts = list(staged.values()), dict(+self._counts)
        receipt = Receipt(job.recipe, results, outputs, counts, self._meter.stored(), job.log)
        commit(job, self._shard, self._attempt, staged, receipt)

    def _process(self, member: Member, spool: Spool) -> InputResult:
        tally, result = Tally(), InputResult(member.id, "empty")
        try:
            for block in read_input(self._job, member, tally, result):
                spool.add(block)
            for video_id in result.videos:
                check_file_name(video_id, self._job.suffix)
                if other := self._video_paths.get(video_id):
                    raise DataError(f"the video id {video_id!r} is also in {other}. Rename one")
        except DataError as error:
            return InputResult(member.id, "failed", error=str(error))

        self._video_paths |= dict.fromkeys(result.videos, member.path)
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

    def _is_foreign(self, video_id: str) -> bool:
        name = video_id + self._job.suffix
        return name in self._job.foreign and (self._job.out / name).exists()


def read_input(
    job: Job, member: Member, tally: Tally, result: InputResult
) -> Iterator[Frames | Windows]:
    """Errors in reading are the input's; those in the caller's writing never pass through here."""
    try:
        fingerprint = Fingerprint.of(member.path)
        # Taken before the read, so that an edit during it leaves the receipt out of date.
        own_side = job.side_fingerprint(member.id)
        videos: set[str] = set()

        def met(item: Track | Frames | Windows) -> Track | Frames | Windows:
            videos.add(item.video_id)
            return item

        items = job.stage.read(Path(member.path), member.id, job.config, tally)
        yield from job.stage.apply(map(met, items), job.config, tally)
    except OSError as error:
        cause = error.strerror or error
        raise DataError(f"cannot be read ({cause}). Restore it, or leave it out") from error
    if not fingerprint.matches(member.path):
        raise DataError("it changed while it was being read. Run again once it is complete")
    result.fingerprint = fingerprint
    result.videos = {
        video: own_side if video == member.id else job.side_fingerprint(video)
        for video in sorted(videos or {member.id})
    }
