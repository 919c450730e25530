"""SLURM's queue and the arrays that a run has submitted to it. It only ever says what is alive."""

import os
import shutil
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from posetok.errors import PosetokError
from posetok.run.plan import Shard
from posetok.run.state import ShardFiles, is_in_flight, load_plan, numbered, read_sealed, state_path
from posetok.run.summary import summarize
from posetok.run.survey import Survey
from posetok.store.output import refresh

RECORD = "submission.json"
ACCEPTED = "accepted"  # Holds the job id, once sbatch has returned.
CANCELLED = "cancelled"
_SBATCH_TAKES_AT_MOST_S = 30
_INHERITED = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SUBMITIT_", "SQUEUE_", "SCANCEL_", "SINFO_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# A site's defaults for these are welcome, unless the config sets them.
_SITE_DEFAULTS = {"partition", "account", "qos", "reservation", "constraint", "wckey"}


class SchedulerError(PosetokError):
    """SLURM is not here, does not answer, or says no."""


class LiveTask(NamedTuple):
    name: str
    number: int  # in its array
    array_id: str
    state: str
    reason: str
    clusters: str  # where it was looked for

    @property
    def queued(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD")


@contextmanager
def clean_environment(options: Iterable[str] = ()) -> Iterator[None]:
    """Without an enclosing job's variables, or any that would override our sbatch `options`."""
    welcome = {*_KEPT, *(f"SBATCH_{name.upper()}" for name in _SITE_DEFAULTS - set(options))}
    if not {"cluster", "clusters"} & set(options):
        welcome.add("SLURM_CLUSTERS")
    names = [name for name in os.environ if name.startswith(_INHERITED) and name not in welcome]
    removed = {name: os.environ.pop(name) for name in names}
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


def ask(program: str, clusters: str, *arguments: str) -> str:
    """`clusters` is as for sbatch's --clusters, or empty for the usual one."""
    require_slurm(program)
    command = [program, *(["-M", clusters] if clusters else []), *arguments]
    try:
        with clean_environment(["clusters"] if clusters else []):
            return subprocess.check_output(command, stderr=subprocess.PIPE, text=True, timeout=60)
    except subprocess.CalledProcessError as error:
        raise SchedulerError(f"`{program}` failed: {error.stderr.strip()}") from error
    except subprocess.TimeoutExpired as error:
        raise SchedulerError(f"`{program}` did not answer within a minute") from error


def _live_tasks(names: list[str], clusters: str) -> list[LiveTask]:
    """By name, since ids are reused and the name is on record before the job exists."""
    flags = ["-h", "-r", "--all", f"--name={','.join(names)}", "-o", "%j|%K|%F|%T|%r"]
    rows = ask("squeue", clusters, *flags).splitlines()
    fields = (row.split("|", 4) for row in rows if row.count("|") >= 4)
    # submitit turns an array of one task into a plain job, whose number is "N/A".
    return [
        LiveTask(name, int(number) if number.isdecimal() else 0, array_id, state, reason, clusters)
        for name, number, array_id, state, reason in fields
    ]


class Submission(msgspec.Struct, frozen=True):
    number: int
    name: str
    tasks: list[list[int]]  # each task's shards
    members: dict[int, str]  # a digest of each shard's inputs at the time
    log_dir: str  # absolute, or relative to the output folder
    clusters: str = ""  # as for sbatch's --clusters


class Queue:
    """A run's submissions, and their live tasks once it has looked."""

    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, state_path(out, "jobs")
        records = (self.folder / str(number) / RECORD for number in numbered(self.folder))
        self.submissions = list(filter(None, (read_sealed(path, Submission) for path in records)))
        self.tasks: list[LiveTask] = []
        self.holders: dict[tuple[int, str], LiveTask] = {}  # by a shard's index and digest

    def look(self) -> "Queue":
        by_name = {submission.name: submission for submission in self.submissions}
        for clusters in {submission.clusters for submission in self.submissions}:
            names = [each.name for each in self.submissions if each.clusters == clusters]
            self.tasks += _live_tasks(names, clusters)
        for task in self.tasks:
            for index in (submission := by_name[task.name]).tasks[task.number]:
                self.holders[index, submission.members[index]] = task
        return self

    @classmethod
    def settled(cls, out: Path) -> "Queue":
        """Wait out the moments in which the queue cannot tell whether a task will run."""
        deadline = time.monotonic() + 90
        while True:
            is_unsure = (queue := cls(out))._is_submitting()
            # A task that is COMPLETING may be gone next, or requeued.
            is_unsure |= any(task.state == "COMPLETING" for task in queue.look().tasks)
            if not is_unsure or time.monotonic() > deadline:
                return queue
            time.sleep(1)

    def _is_submitting(self) -> bool:
        with suppress(FileNotFoundError):
            is_recent = time.time() - self.newest.stat().st_mtime < _SBATCH_TAKES_AT_MOST_S
            return is_recent and not (self.newest / ACCEPTED).exists()
        return False

    @property
    def newest(self) -> Path:
        """The last submission's folder. If there is none, it does not exist."""
        return self.folder / str(max((each.number for each in self.submissions), default=0))

    @property
    def job_ids(self) -> str:
        return ", ".join(sorted({task.array_id for task in self.tasks}))

    def last_log(self, index: int) -> Path | None:
        """Of the last task that was given this shard."""
        for last in [each for each in self.submissions if index in each.members][-1:]:
            task = next(task for task, indices in enumerate(last.tasks) if index in indices)
            refresh(folder := self.out / last.log_dir)
            with suppress(FileNotFoundError):
                job_id = (self.folder / str(last.number) / ACCEPTED).read_text()
                name = f"{job_id}_{task}_0_log.out" if last.tasks[1:] else f"{job_id}_0_log.out"
                return folder / name if (folder / name).exists() else None
        return None


def members_digest(shard: Shard) -> str:
    return xxhash.xxh3_64_hexdigest(bytes(shard.packed))


def cancel(out: Path) -> str:
    """Stop the run's jobs, wait until they have gone, and return the ids of those that lived."""
    if (queue := Queue.settled(out)).tasks:
        (queue.newest / CANCELLED).touch()
        for name, clusters in {(task.name, task.clusters) for task in queue.tasks}:
            # By name, since one id is a different job on each cluster.
            ask("scancel", clusters, "--quiet", f"--name={name}")
        if left := Queue.settled(out).job_ids:
            raise SchedulerError(f"job {left} is still in the queue. Try again, or see `squeue`")
    return queue.job_ids


def refuse_live_jobs(out: Path) -> None:
    # A task that outlives an --overwrite finds the new plan, and commits nothing.
    with suppress(SchedulerError):
        if alive := Queue(out).look().job_ids:
            raise PosetokError(f"job {alive} is working on {out}. Run `posetok cancel {out}` first")


def status(out: Path) -> dict[str, Any]:
    """Receipts say what is done; heartbeats and the queue say what is alive."""
    plan, queue, scheduler_error = load_plan(out), Queue(out), None
    try:
        queue.look()  # First, so that a task that ends meanwhile has its receipt read.
    except SchedulerError as error:
        queue, scheduler_error = Queue(out), str(error)
    refresh(state_path(out, "receipts"))
    survey = Survey.take(out, plan, remember=True)
    shards = dict.fromkeys(("done", "failed", "running", "queued", "lost", "to_do"), 0)
    given = {index for submission in queue.submissions for index in submission.members}
    pending, lost = defaultdict[str, set[str]](set), []
    for state in survey.states:
        shard = state.shard
        attempts = [] if state.whole else ShardFiles(out, shard.index).attempts()
        is_uncommitted = all(each.kind == "uncommitted" for each in state.faults + state.missing)
        if not state.faults and not state.failures:
            name = "done"
        elif task := queue.holders.get((shard.index, members_digest(shard))):
            name = "queued" if task.queued else "running"
        elif any(map(is_in_flight, attempts)):
            name = "running"
        elif not state.faults:
            name = "failed"
        elif attempts or (is_uncommitted and not scheduler_error and shard.index in given):
            name = "lost"
            log = queue.last_log(shard.index)
            lost.append({"shard": shard.index, "log": log and str(log)})
        else:
            name = "to_do"
        shards[name] += 1
        if name in ("running", "queued", "lost"):
            outcomes = zip(shard.members, state.outcomes, strict=True)
            pending[name].update(member.id for member, outcome in outcomes if outcome == "pending")

    report = summarize(survey)
    report["inputs"] |= {name: len(pending[name]) for name in ("running", "queued", "lost")}
    jobs = (f"{t.array_id} {t.state}" + f" ({t.reason})" * t.queued for t in queue.tasks)
    return report | {
        "shards": {"total": len(plan.shards)} | shards,
        "lost": lost,
        "jobs": dict(Counter(jobs)),
        "scheduler_error": scheduler_error,
    }
