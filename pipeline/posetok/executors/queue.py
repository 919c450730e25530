"""SLURM's queue and the arrays that a run has submitted to it. It only ever says what is alive."""

import os
import re
import shutil
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from posetok.errors import PosetokError
from posetok.run.plan import Shard
from posetok.run.state import ShardFiles, is_in_flight, load_plan, numbered, read_sealed, state_path
from posetok.run.summary import summarize
from posetok.run.survey import Survey
from posetok.store.atomic import refresh

RECORD = "submission.json"
ACCEPTED = "accepted"  # Holds the job id, once sbatch has returned.
CANCELLED = "cancelled"
_SBATCH_TAKES_AT_MOST_S = 30
SHARD_STATES = ("done", "failed", "running", "queued", "lost", "to_do")
_INHERITED = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "SQUEUE_", "SCANCEL_", "SINFO_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# A site's defaults for these are welcome, unless the config sets them.
_SITE_DEFAULTS = ("partition", "account", "qos", "reservation", "constraint", "wckey")


class SchedulerError(PosetokError):
    """SLURM is not here, does not answer, or says no."""


@dataclass(frozen=True)
class LiveTask:
    name: str
    index: int
    job_id: str
    state: str
    reason: str
    clusters: str  # where it was looked for

    @property
    def array_id(self) -> str:
        return self.job_id.partition("_")[0]

    @property
    def queued(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD")


@contextmanager
def clean_environment(options: Iterable[str] = ()) -> Iterator[None]:
    """Without an enclosing job's variables, or any that would override our sbatch `options`."""
    welcome = {f"SBATCH_{name.upper()}" for name in set(_SITE_DEFAULTS) - set(options)}
    if not {"cluster", "clusters"} & set(options):
        welcome.add("SLURM_CLUSTERS")
    removed = {
        name: os.environ.pop(name)
        for name in list(os.environ)
        if name.startswith((*_INHERITED, "SBATCH_")) and name not in (*_KEPT, *welcome)
    }
    try:
        yield
    finally:
        os.environ.update(removed)


def require_slurm(*commands: str) -> None:
    for command in commands:
        if not shutil.which(command):
            raise SchedulerError(
                f"`{command}` is not on PATH. Run this on the cluster, or use --executor local"
            )


def _ask(program: str, clusters: str, *arguments: str) -> str:
    """`clusters` is as for sbatch's --clusters, or empty for the usual one."""
    require_slurm(program)
    command = [program, *(["-M", clusters] if clusters else []), *arguments]
    try:
        with clean_environment(["clusters"] if clusters else []):
            return subprocess.run(
                command, capture_output=True, text=True, check=True, timeout=60
            ).stdout
    except subprocess.CalledProcessError as error:
        raise SchedulerError(f"`{program}` failed: {error.stderr.strip()}") from error
    except subprocess.TimeoutExpired as error:
        raise SchedulerError(f"`{program}` did not answer within a minute") from error


def live_tasks(names: list[str], clusters: str) -> list[LiveTask]:
    """By name, since ids are reused and the name is on record before the job exists."""
    flags = ["-h", "-r", "--all", f"--name={','.join(names)}", "-o", "%j|%K|%i|%T|%r"]
    rows = _ask("squeue", clusters, *flags).splitlines()
    fields = (row.split("|", 4) for row in rows if row.count("|") >= 4)
    # submitit turns an array of one task into a plain job, whose index is "N/A".
    return [
        LiveTask(name, int(index) if index.isdecimal() else 0, job_id, state, reason, clusters)
        for name, index, job_id, state, reason in fields
    ]


def cancel_jobs(name: str, clusters: str) -> None:
    """By name, since one id is a different job on each cluster."""
    _ask("scancel", clusters, "--quiet", f"--name={name}")


def array_limit(clusters: str) -> int:
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", _site_config(clusters))
    return max(1, min(map(int, limits), default=1000))


def enforces_accounts(clusters: str) -> bool:
    return bool(re.search(r"AccountingStorageEnforce\s*= .*associations", _site_config(clusters)))


def _site_config(clusters: str) -> str:
    # scontrol takes one cluster at a time, and not "all".
    names = ["" if name == "all" else name for name in clusters.split(",")]
    return "".join(_ask("scontrol", name, "show", "config") for name in names)


def most_cpus(partition: str | None, clusters: str) -> int | None:
    """The CPUs of the largest node of a partition, or of the default one."""
    listing = _ask("sinfo", clusters, "-h", "-e", "--all", "-o", "%P %c")
    rows = (row.split() for row in listing.splitlines() if not row.startswith("CLUSTER:"))
    sizes = [
        int(row[1].rstrip("+"))
        for row in rows
        if len(row) == 2
        and (row[0].rstrip("*") in partition.split(",") if partition else row[0].endswith("*"))
    ]
    return max(sizes, default=None)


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
    paths = (state_path(out, "jobs", str(n), RECORD) for n in numbered(state_path(out, "jobs")))
    return list(filter(None, (read_sealed(path, Submission) for path in paths)))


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


def status(out: Path) -> dict[str, Any]:
    """Receipts say what is done; heartbeats and the queue say what is alive."""
    plan = load_plan(out)
    # The queue is read first, so that a task that ends meanwhile has its receipt read.
    try:
        queue, scheduler_error = Queue.look(out), None
    except SchedulerError as error:
        queue, scheduler_error = Queue(load_submissions(out), []), str(error)
    refresh(state_path(out, "receipts"))
    survey = Survey.take(out, plan, remember=True)
    submitted = {index for submission in queue.submissions for index in submission.members}

    shards, inputs, lost = Counter[str](), defaultdict[str, set[str]](set), []
    for state in survey.states:
        index = state.shard.index
        attempts = [] if state.whole else ShardFiles(out, index).attempts()
        uncommitted = all(finding.kind == "uncommitted" for finding in state.findings)
        if state.receipt and not state.receipt.failures:
            name = "done"
        elif task := queue.holder(state.shard):
            name = "queued" if task.queued else "running"
        elif any(map(is_in_flight, attempts)):
            name = "running"
        elif state.receipt:
            name = "failed"
        elif attempts or (index in submitted and not scheduler_error and uncommitted):
            name = "lost"
            log = queue.last_log(out, index)
            lost.append({"shard": index, "log": log and str(log)})
        else:
            name = "to_do"
        shards[name] += 1
        if not state.receipt and name != "to_do":
            inputs[name].update(member.id for member in state.shard.members)

    report = summarize(survey)
    report["inputs"] |= {name: len(inputs[name]) for name in ("running", "queued", "lost")}
    return report | {
        "shards": {"total": len(plan.shards)} | {name: shards[name] for name in SHARD_STATES},
        "lost": lost,
        "jobs": dict(
            Counter(
                f"{task.array_id} {task.state}" + (f" ({task.reason})" if task.queued else "")
                for task in queue.tasks
            )
        ),
        "scheduler_error": scheduler_error,
    }
