"""Submits shards as a job array, and records which task has which."""

import heapq
import logging
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from posetok.executors.local import run_shards
from posetok.executors.slurm import array
from posetok.executors.slurm.scheduler import SchedulerError, array_limit
from posetok.executors.slurm.submissions import ACCEPTED, RECORD, Queue, Submission, members_digest
from posetok.run.audit.shard_state import examine
from posetok.run.job import Job
from posetok.run.state.files import STATE_FOLDER, numbered, publish_numbered, seal, state_path
from posetok.run.state.plan import Shard
from posetok.wording import counted

log = logging.getLogger(__name__)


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
            for member, result in state.receipt.failed if state.receipt else ():
                log.error("%s: %s", member.path, result.error)
        if all(state.receipt for state in states):
            log.info(array.ENDED)
        if bad := [state.shard.index for state in states if not state.whole]:
            log.error("shards %s are unfinished or have failed inputs", bad)
            sys.exit(1)


def submit(job: Job, shards: list[Shard]) -> str | None:
    """Submit the shards that no live task holds. Returns the job id, if there were any."""
    job.prepare_encoder()
    limit, parent = array_limit(array.clusters(job.config.slurm)), state_path(job.out, "jobs")
    while True:
        number = max(numbered(parent), default=0) + 1
        queue = Queue.settled(job.out)
        free = [shard for shard in shards if not queue.holder(shard)]
        if not (tasks := _pack(job, [s for s in free if examine(job, s).to_do], limit)):
            return None
        submission = _submission(job, number, tasks)
        # Of two launchers at once, one gets this number; the other then sees its job.
        if not publish_numbered(parent, number, {RECORD: seal(submission)}):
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
        (submission.folder(job.out) / ACCEPTED).write_text(job_id)
        log.info("%s in %s", counted(len(submission.members), "shard"), counted(len(tasks), "task"))
        return job_id


def preview(job: Job, shards: list[Shard]) -> str:
    """The tasks and the batch script that `submit` would send."""
    try:
        limit = array_limit(array.clusters(job.config.slurm))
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
    members = {shard.index: members_digest(shard) for task in tasks for shard in task}
    indices = [[shard.index for shard in task] for task in tasks]
    return Submission(number, name, indices, members, logs, array.clusters(job.config.slurm))


def _array(job: Job, submission: Submission) -> array.Array:
    return array.Array(job.config.slurm, submission.name, job.out / submission.log_dir)
