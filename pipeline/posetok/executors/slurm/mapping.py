"""`map` over a job array. Each result is a file, so a requeued task goes on where it stopped."""

import logging
import pickle
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from posetok.errors import PosetokError
from posetok.executors.pool import Death, Outcome, as_completed
from posetok.executors.slurm import array
from posetok.executors.slurm.scheduler import SchedulerError, array_limit, cancel_jobs, live_tasks
from posetok.executors.slurm.submissions import task_log
from posetok.executors.slurm.watching import explain_loss, follow, look_again
from posetok.run.config import Config
from posetok.run.state.files import numbered, state_path
from posetok.store.atomic import despite_stale, replacing
from posetok.wording import counted

log = logging.getLogger(__name__)


def map_on_array(
    config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[Any]:
    name = array.new_name()
    folder = (config.slurm.log_dir or state_path(out, "jobs")) / name
    results, keep_logs = folder / "results", False
    results.mkdir(parents=True)
    try:
        owing: list[Path | None] = []
        for _ in range(1 + config.slurm.max_resubmits):
            jobs = array.Array(config.slurm, name, folder)
            if not (owing := _one_array(config, jobs, results, function, items)):
                break
            log.warning("%s did not come back", counted(len(owing), "result"))
        else:
            keep_logs = True
            raise PosetokError(f"the tasks ended with work undone. {explain_loss(owing[0])}")
        for index in range(len(items)):
            yield pickle.loads(despite_stale((results / str(index)).read_bytes)).unwrap()
    finally:
        with suppress(SchedulerError):  # Nobody else would collect their results.
            cancel_jobs(name, array.clusters(config.slurm))
        shutil.rmtree(results if keep_logs else folder, ignore_errors=True)


def _one_array(
    config: Config,
    jobs: array.Array,
    results: Path,
    function: Callable[[Any], Any],
    items: Sequence[Any],
) -> list[Path | None]:
    """Run the items that have no result. For each that still has none, gives its task's log."""
    to_do = sorted(set(range(len(items))).difference(numbered(results)))
    if not to_do:
        return []
    clusters = array.clusters(config.slurm)
    count = array.task_count(config.slurm, len(to_do), array_limit(clusters))
    while True:
        shares = [{index: items[index] for index in to_do[task::count]} for task in range(count)]
        try:
            job_id = jobs.send([_Task(config, results, function, share) for share in shares])
            break
        except array.TooManyTasksError:
            count //= 2
    log.info("waiting for job %s, of %s; Ctrl-C cancels it", job_id, counted(count, "task"))
    follow(
        partial(live_tasks, [jobs.name], clusters),
        lambda: len(numbered(results)),
        len(items),
        unit="parts",
    )

    def missing() -> list[Path | None]:
        done = set(numbered(results))
        tasks = (place % count for place, index in enumerate(to_do) if index not in done)
        return [task_log(jobs.log_dir, job_id, task, count) for task in tasks]

    look_again(missing)
    return missing()


@dataclass
class _Task(array.ArrayTask):
    config: Config
    results: Path
    function: Callable[[Any], Any]
    items: dict[int, Any]

    def work(self, own_log: Path) -> None:
        to_do = sorted(self.items.keys() - numbered(self.results))
        endings = as_completed(self._store, to_do, array.task_workers(self.config))
        if deaths := [ending.cause for _, ending in endings if isinstance(ending, Death)]:
            raise SystemExit(f"a worker died ({deaths[0]}). If memory ran out, raise slurm.mem")
        log.info(array.ENDED)

    def _store(self, index: int) -> None:
        outcome = Outcome.of(self.function, self.items[index])
        with replacing(self.results / str(index)) as temporary:
            temporary.write_bytes(pickle.dumps(outcome))
