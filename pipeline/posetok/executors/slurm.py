"""Does the work in SLURM job arrays: submits shards, waits for them, and maps other work."""

import heapq
import logging
import pickle
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from posetok.errors import PosetokError
from posetok.executors import array, queue
from posetok.executors.array import StuckError, explain_loss, follow, look_again
from posetok.executors.local import Death, Outcome, as_completed, run_shards
from posetok.executors.queue import Queue, SchedulerError, Submission
from posetok.run.config import Config
from posetok.run.launch import Submitted
from posetok.run.plan import Job, Plan, Shard
from posetok.run.state import load_plan, names_in, numbered, publish_numbered, seal, state_path
from posetok.run.survey import ShardState, Survey, examine
from posetok.run.worker import warm_up
from posetok.store.atomic import despite_stale, refresh, replacing
from posetok.store.blocks import STATE_FOLDER
from posetok.wording import counted

log = logging.getLogger(__name__)


class Slurm:
    def prepare(self, config: Config, out: Path) -> None:
        array.preflight(config.slurm, out)

    def preview(self, job: Job, shards: list[Shard]) -> str:
        return preview(job, shards) if shards else ""

    def run(self, before: Survey, shards: list[Shard]) -> Survey | Submitted:
        job = before.job
        self.prepare(job.config, job.out)
        submitted = Submitted(job.out, submit(job, shards), Queue.look(job.out).job_ids())
        if not job.config.run.wait:
            return submitted
        log.info(
            "waiting for job %s; Ctrl-C leaves it running",
            submitted.job_id or submitted.live_job_ids,
        )
        return wait_for(job.out, before.plan)

    def map(
        self, config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterator[Any]:
        self.prepare(config, out)
        return map_on_array(config, out, function, items)

    def live_jobs(self, out: Path) -> str:
        return queue.live_jobs(out)


@dataclass
class Task(array.ArrayTask):
    job: Job
    shards: list[Shard]

    def work(self, own_log: Path) -> None:
        inside = own_log.is_relative_to(self.job.out)
        job = replace(self.job, log=str(own_log.relative_to(self.job.out) if inside else own_log))
        run_shards(job, self.shards, array.task_workers(job.config))

        states = [examine(job, shard) for shard in self.shards]
        for state in states:
            for failure in state.receipt.failures if state.receipt else ():
                log.error("%s: %s", failure.member.path, failure.message)
        if all(state.receipt for state in states):
            log.info(array.ENDED)
        if bad := [state.shard.index for state in states if not state.whole]:
            log.error("shards %s are unfinished or have failed inputs", bad)
            sys.exit(1)


def submit(job: Job, shards: list[Shard]) -> str | None:
    """Submit the shards that no live task holds. Returns the job id, if there were any."""
    warm_up(job)
    limit, parent = queue.array_limit(array.clusters(job.config.slurm)), state_path(job.out, "jobs")
    while True:
        number = max(numbered(parent), default=0) + 1
        jobs = Queue.settled(job.out)
        free = [shard for shard in shards if not jobs.holder(shard)]
        if not (tasks := _pack(job, [s for s in free if examine(job, s).to_do], limit)):
            return None
        submission = _submission(job, number, tasks)
        # Of two launchers at once, one gets this number; the other then sees its job.
        if not publish_numbered(parent, number, {queue.RECORD: seal(submission)}):
            continue
        try:
            job_id = _array(job, submission).send([Task(job, shards) for shards in tasks])
        except SchedulerError as error:
            shutil.rmtree(job.out / submission.log_dir, ignore_errors=True)
            shutil.rmtree(submission.folder(job.out), ignore_errors=True)
            if not isinstance(error, array.TooManyTasksError):
                raise
            limit = len(tasks) // 2
            continue
        (submission.folder(job.out) / queue.ACCEPTED).write_text(job_id)
        log.info("%s in %s", counted(len(submission.members), "shard"), counted(len(tasks), "task"))
        return job_id


def preview(job: Job, shards: list[Shard]) -> str:
    """The tasks and the batch script that `submit` would send."""
    try:
        limit = queue.array_limit(array.clusters(job.config.slurm))
    except SchedulerError:
        limit = sys.maxsize
    tasks = _pack(job, shards, limit)
    submission = _submission(job, max(numbered(state_path(job.out, "jobs")), default=0) + 1, tasks)
    lines = [f"task {i}: shards {' '.join(map(str, t))}" for i, t in enumerate(submission.tasks)]
    return "\n".join([*lines, "", _array(job, submission).script(len(tasks))])


def _pack(job: Job, shards: list[Shard], limit: int) -> list[list[Shard]]:
    """Largest shard first, each to the lightest task."""
    count = array.task_count(job.config.slurm, len(shards), limit)
    tasks: list[list[Shard]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(len(tasks))]
    sizes = {shard.index: 1 + sum(m.size for m in shard.members) for shard in shards}
    for shard in sorted(shards, key=lambda shard: -sizes[shard.index]):
        load, index = loads[0]
        tasks[index].append(shard)
        heapq.heapreplace(loads, (load + sizes[shard.index], index))
    return tasks


def _submission(job: Job, number: int, tasks: list[list[Shard]]) -> Submission:
    name, log_dir = array.new_name(), job.config.slurm.log_dir
    logs = str(log_dir / name) if log_dir else f"{STATE_FOLDER}/jobs/{number}"
    members = {shard.index: queue.members_digest(shard) for task in tasks for shard in task}
    indices = [[shard.index for shard in task] for task in tasks]
    return Submission(number, name, indices, members, logs, array.clusters(job.config.slurm))


def _array(job: Job, submission: Submission) -> array.Array:
    return array.Array(job.config.slurm, submission.name, job.out / submission.log_dir)


def wait_for(out: Path, plan: Plan) -> Survey:
    """Follow a run's jobs to the end, and resubmit what the cluster loses."""
    resubmits, cancel = plan.config.slurm.max_resubmits, f"posetok cancel {shlex.quote(str(out))}"

    def committed() -> int:
        # From a listing: asking for a name that is not there makes NFS remember that it is not.
        return sum(name.endswith(".json") for name in names_in(state_path(out, "receipts")))

    try:
        while True:
            follow(lambda: Queue.look(out).tasks, committed, len(plan.shards))
            jobs = Queue(queue.load_submissions(out), [])
            if any((s.folder(out) / queue.CANCELLED).exists() for s in jobs.submissions[-1:]):
                return Survey.take(out, load_plan(out))
            survey = _settled_survey(out, plan := load_plan(out), jobs)
            if not (lost := [state.shard for state in survey.states if _is_lost(state)]):
                return survey
            cause = explain_loss(jobs.last_log(out, lost[0].index))
            log.warning(
                "the tasks ended with %s unfinished. %s", counted(len(lost), "shard"), cause
            )
            if not resubmits:
                return survey
            resubmits -= 1
            log.info("resubmitted as job %s", submit(survey.job, lost))
    except StuckError as error:
        raise SchedulerError(f"{error.fact}. Run `{cancel}`, and {error.remedy}") from None
    except KeyboardInterrupt:
        log.warning("stopped waiting; the jobs keep running. `%s` stops them", cancel)
        raise


def _is_lost(state: ShardState) -> bool:
    # A failed input has a receipt; it would only fail again.
    return state.to_do and not state.receipt


def _settled_survey(out: Path, plan: Plan, jobs: Queue) -> Survey:
    survey = Survey.take(out, plan)
    submitted = {index for submission in jobs.submissions for index in submission.members}
    late = [s for s in survey.states if s.shard.index in submitted and _may_be_late(s)]
    if not late:
        return survey

    def missing() -> list[Path | None]:
        absent = (f.subject for state in late for f in state.findings if f.kind == "missing")
        for folder in {state_path(out, "receipts"), *(Path(path).parent for path in absent)}:
            refresh(folder)
        late[:] = filter(_may_be_late, [examine(survey.job, state.shard) for state in late])
        return [jobs.last_log(out, state.shard.index) for state in late]

    look_again(missing)
    return Survey.take(out, plan)


def _may_be_late(state: ShardState) -> bool:
    """Unless its inputs explain it."""
    return _is_lost(state) and not any("input" in finding.kind for finding in state.findings)


def map_on_array(
    config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[Any]:
    """Each result is a file, so a requeued task goes on where it stopped."""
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
            queue.cancel_jobs(name, array.clusters(config.slurm))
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
    count = array.task_count(config.slurm, len(to_do), queue.array_limit(clusters))
    while True:
        shares = [{index: items[index] for index in to_do[task::count]} for task in range(count)]
        try:
            job_id = jobs.send([_Task(config, results, function, share) for share in shares])
            break
        except array.TooManyTasksError:
            count //= 2
    log.info("waiting for job %s, of %s; Ctrl-C cancels it", job_id, counted(count, "task"))
    follow(
        partial(queue.live_tasks, [jobs.name], clusters),
        lambda: len(numbered(results)),
        len(items),
        unit="parts",
    )

    def missing() -> list[Path | None]:
        done = set(numbered(results))
        tasks = (place % count for place, index in enumerate(to_do) if index not in done)
        return [queue.task_log(jobs.log_dir, job_id, task, count) for task in tasks]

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
