"""What a run asks of the place where its work is done. executors/ holds the answers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from posetok.run.audit.survey import Survey
from posetok.run.config import Config
from posetok.run.job import Job
from posetok.run.planning.array_share import ArrayShare
from posetok.run.state.plan import Shard

# As the built-in `map`, which is one: the results in the items' order, or the first error.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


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

    def map(
        self, config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterable[Any]:
        """A `Mapper` for work on the run in `out`. An item may be done twice, and on any host."""

    def live_jobs(self, out: Path) -> str:
        """The ids of the jobs that are known to be working on `out`."""
