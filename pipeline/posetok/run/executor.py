"""What a run asks of the place where its work is done. executors/ holds the answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from posetok.run.audit.survey import Survey
from posetok.run.config import Config
from posetok.run.job import Job
from posetok.run.planning.array_share import ArrayShare
from posetok.run.state.plan import Shard


@dataclass(frozen=True)
class Submitted:
    out: Path
    job_id: str | None  # None if live jobs already hold every unfinished shard
    live_job_ids: str


class Executor(Protocol):
    def prepare(self, config: Config, out: Path) -> ArrayShare | None:
        """Refuse what cannot run. Returns this process's share, if it has only part of the work."""

    def preview(self, job: Job, shards: list[Shard]) -> str:
        """What `run` would submit, if anything."""

    def run(self, before: Survey, shards: list[Shard]) -> Survey | Submitted:
        """Do these shards and survey the result, or hand them over and return."""

    def live_jobs(self, out: Path) -> str:
        """The ids of the jobs that are known to be working on `out`."""
