"""Does the work in SLURM job arrays."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from posetok.executors.slurm import array, mapping, submit, waiting
from posetok.executors.slurm.submissions import Queue, live_jobs
from posetok.run.audit.survey import Survey
from posetok.run.config import Config
from posetok.run.executor import Submitted
from posetok.run.job import Job
from posetok.run.state.plan import Shard

log = logging.getLogger(__name__)


class Slurm:
    def prepare(self, config: Config, out: Path) -> None:
        array.preflight(config.slurm, out)

    def preview(self, job: Job, shards: list[Shard]) -> str:
        return submit.preview(job, shards) if shards else ""

    def run(self, before: Survey, shards: list[Shard]) -> Survey | Submitted:
        job = before.job
        self.prepare(job.config, job.out)
        submitted = Submitted(job.out, submit.submit(job, shards), Queue.look(job.out).job_ids())
        if not job.config.run.wait:
            return submitted
        log.info(
            "waiting for job %s; Ctrl-C leaves it running",
            submitted.job_id or submitted.live_job_ids,
        )
        return waiting.wait_for(job.out, before.plan)

    def map(
        self, config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterator[Any]:
        self.prepare(config, out)
        return mapping.map_on_array(config, out, function, items)

    def live_jobs(self, out: Path) -> str:
        return live_jobs(out)
