"""The record of each array that a run has submitted, and which of its tasks are alive."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import xxhash

from posetok.executors.slurm.scheduler import LiveTask, SchedulerError, cancel_jobs, live_tasks
from posetok.run.state.files import DamagedStateError, numbered, read_sealed, state_path
from posetok.run.state.plan import Shard
from posetok.store.atomic import refresh

RECORD = "submission.json"
ACCEPTED = "accepted"  # Holds the job id, once sbatch has returned.
CANCELLED = "cancelled"
_SBATCH_TAKES_AT_MOST_S = 30


class Submission(msgspec.Struct, frozen=True):
    number: int
    name: str
    tasks: list[list[int]]  # each task's shards
    members: dict[int, str]  # a digest of each shard's inputs at the time
    log_dir: str  # absolute, or relative to the output folder
    clusters: str = ""  # as for sbatch's --clusters

    def folder(self, out: Path) -> Path:
        return state_path(out, "jobs", str(self.number))

    def log(self, out: Path, task: int) -> Path | None:
        with suppress(FileNotFoundError):
            job_id = (self.folder(out) / ACCEPTED).read_text()
            return task_log(out / self.log_dir, job_id, task, len(self.tasks))
        return None


@dataclass(frozen=True)
class Queue:
    submissions: list[Submission]
    tasks: list[LiveTask]

    @classmethod
    def look(cls, out: Path) -> "Queue":
        submissions = load_submissions(out)
        names = defaultdict(list)
        for submission in submissions:
            names[submission.clusters].append(submission.name)
        return cls(submissions, [t for where in names for t in live_tasks(names[where], where)])

    @classmethod
    def settled(cls, out: Path) -> "Queue":
        """Wait out the moments in which the queue cannot tell whether a task will run."""
        deadline = time.monotonic() + 90
        while True:
            submitting = any(_is_being_submitted(out, s) for s in load_submissions(out)[-1:])
            queue = cls.look(out)
            # A task that is COMPLETING may be gone next, or requeued.
            unsure = submitting or any(task.state == "COMPLETING" for task in queue.tasks)
            if not unsure or time.monotonic() > deadline:
                return queue
            time.sleep(1)

    def holder(self, shard: Shard) -> LiveTask | None:
        """The live task that has this shard, with the inputs that it has now."""
        return self._holders.get((shard.index, members_digest(shard))) if self.tasks else None

    @cached_property
    def _holders(self) -> dict[tuple[int, str], LiveTask]:
        by_name = {submission.name: submission for submission in self.submissions}
        return {
            (index, by_name[task.name].members[index]): task
            for task in self.tasks
            for index in by_name[task.name].tasks[task.index]
        }

    def last_log(self, out: Path, index: int) -> Path | None:
        for submission in reversed(self.submissions):
            if index in submission.members:
                task = next(i for i, indices in enumerate(submission.tasks) if index in indices)
                return submission.log(out, task)
        return None

    def job_ids(self) -> str:
        return ", ".join(sorted({task.array_id for task in self.tasks}))


def task_log(folder: Path, job_id: str, task: int, tasks: int) -> Path | None:
    refresh(folder)
    path = folder / (f"{job_id}_{task}_0_log.out" if tasks > 1 else f"{job_id}_0_log.out")
    return path if path.exists() else None


def members_digest(shard: Shard) -> str:
    return xxhash.xxh3_64_hexdigest(bytes(shard.packed))


def load_submissions(out: Path) -> list[Submission]:
    submissions = []
    for number in numbered(state_path(out, "jobs")):
        with suppress(FileNotFoundError, DamagedStateError):
            submissions.append(
                read_sealed(state_path(out, "jobs", str(number), RECORD), Submission)
            )
    return submissions


def _is_being_submitted(out: Path, submission: Submission) -> bool:
    folder = submission.folder(out)
    with suppress(FileNotFoundError):
        recent = time.time() - folder.stat().st_mtime < _SBATCH_TAKES_AT_MOST_S
        return recent and not (folder / ACCEPTED).exists()
    return False


def cancel(out: Path) -> Queue:
    """Stop the run's jobs, wait until they have gone, and return what was alive."""
    queue = Queue.settled(out)
    if queue.tasks:
        (queue.submissions[-1].folder(out) / CANCELLED).touch()
        for name, clusters in {(task.name, task.clusters) for task in queue.tasks}:
            cancel_jobs(name, clusters)
        if left := Queue.settled(out).job_ids():
            raise SchedulerError(f"job {left} is still in the queue. Try again, or see `squeue`")
    return queue


def live_jobs(out: Path) -> str:
    try:
        return Queue.look(out).job_ids()
    except SchedulerError:
        return ""  # A task that outlives an --overwrite finds the new plan, and commits nothing.
