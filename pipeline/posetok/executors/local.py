"""Does the work on this machine."""

import errno
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

from posetok.errors import PosetokError
from posetok.executors.cpus import usable_cpus
from posetok.executors.pool import Death, as_completed, in_order
from posetok.executors.progress import Progress
from posetok.executors.slurm.submissions import live_jobs
from posetok.run.audit.survey import Survey
from posetok.run.config import Config
from posetok.run.job import Job
from posetok.run.planning.array_share import ArrayShare
from posetok.run.state.attempts import discard_stopped_attempt
from posetok.run.state.plan import Shard
from posetok.run.worker.catch_up import bring_up_to_date
from posetok.store.atomic import despite_stale
from posetok.wording import counted

log = logging.getLogger(__name__)

Ending = Literal["committed", "gave up", "cannot write"]


class Local:
    def prepare(self, config: Config, out: Path) -> ArrayShare | None:
        return ArrayShare.from_environment() if config.run.array_share else None

    def preview(self, job: Job, shards: list[Shard]) -> str:
        return ""

    def run(self, before: Survey, shards: list[Shard]) -> Survey:
        job = before.job
        workers = min(job.config.run.workers or usable_cpus(), len(shards))
        log.info(
            "%s of %d to do, on %s",
            counted(len(shards), "shard"),
            len(before.states),
            counted(workers, "worker"),
        )
        run_shards(job, shards, workers)
        return Survey.take(job.out, before.plan, (state.shard for state in before.states))

    def map(
        self, config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterator[Any]:
        return in_order(function, items, config.run.workers or usable_cpus())

    def live_jobs(self, out: Path) -> str:
        return live_jobs(out)  # An earlier command may have submitted some.


def run_shards(job: Job, shards: list[Shard], workers: int) -> None:
    """Raises if the output cannot be written. Receipts tell the rest."""
    job.prepare_encoder()
    if job.config.output.format == "parquet":
        import posetok.store.parquet_writer  # noqa: F401  (once for all workers)

    def tidy(shard: Shard, pid: int | None) -> None:
        discard_stopped_attempt(job.out, shard.index, pid)

    sizes, done = [len(shard.members) for shard in shards], 0
    endings = as_completed(partial(_attempt, job), shards, workers, on_stop=tidy)
    with closing(Progress(sum(sizes))) as progress, closing(endings):
        for place, ending in endings:
            if isinstance(ending, Death):
                _report_death(shards[place], ending)
            elif ending == "cannot write":
                raise PosetokError(
                    f"stopped, as {job.out} cannot be written. Check the free space, quota "
                    "and permissions, then run the command again; finished shards are kept"
                )
            done += sizes[place] if ending == "committed" else 0
            progress.show(done)


def _attempt(job: Job, shard: Shard) -> Ending:
    try:
        despite_stale(lambda: bring_up_to_date(job, shard))
    except (OSError, PosetokError) as error:
        log.error("shard %d: %s", shard.index, error)
        lasting = isinstance(error, OSError) and error.errno != errno.ESTALE
        return "cannot write" if lasting else "gave up"
    return "committed"


def _report_death(shard: Shard, death: Death) -> None:
    members = shard.members
    log.error(
        "the worker of shard %d died (%s). The next run of this command isolates any input "
        "that causes this. The shard has %s, from %s",
        *(shard.index, death.cause, counted(len(members), "input")),
        members[0].path if members else "nowhere",
    )
