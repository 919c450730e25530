"""A job array of any tasks: sent through submitit, and followed until they leave the queue."""

import logging
import math
import os
import re
import shlex
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from posetok.errors import UsageError
from posetok.executors.local import Progress
from posetok.executors.queue import (
    LiveTask,
    SchedulerError,
    clean_environment,
    enforces_accounts,
    most_cpus,
    require_slurm,
)
from posetok.run.config import Config, SlurmSettings
from posetok.store.atomic import despite_stale

log = logging.getLogger(__name__)

# A task's last line, after which all that it made is on the server.
ENDED = "this task has done its work"
_DEFAULT_TASKS = 64
_OUR_OPTIONS = {"array", "job-name", "output", "error", "signal", "nodes", "ntasks", "time"}
_LONGEST_POLL_S = 15
_SILENT_SCHEDULER_POLLS = 40
# Together they outlast the 60 s for which an NFS client caches a folder by default (acdirmax).
_SHORT_PAUSES_S, _LONG_PAUSES_S = (0, 1, 2), (4, 8, 16, 16, 16)

_ASK_FOR_LESS = "ask for less time, memory or CPUs"
_ANOTHER = "set another slurm.partition, slurm.account or slurm.qos"

# Reasons that stay until someone changes the job, and what to change. Limits on a user's or a
# group's total, such as QOSMaxCpuPerUserLimit and AssocGrpCpuLimit, clear as other jobs end.
# The names are those of https://slurm.schedmd.com/job_reason_codes.html.
_NEVER_CLEARS = {
    r"Partition(Config|TimeLimit)|MaxMemPerLimit|\w+Per(Job|Node)(Limit)?": _ASK_FOR_LESS,
    r"QOSMin\w+": "ask for at least what the QOS requires, or set another slurm.qos",
    r"(Account|QOS)NotAllowed|InvalidQOS": _ANOTHER,
    # Some versions give these two in words, with the partition's list after them.
    r"(Job's|uid).*(not.permitted|not.known|not.in.group).*": _ANOTHER,
    r"BadConstraints|ReservationDeleted": "ask for nodes that the partition has",
    r"DependencyNeverSatisfied": "drop the dependency, whose job has failed",
    r"JobHoldMaxRequeue|launch.failed.requeued.held": "ask the site why the job's launch fails",
}
# These also show on healthy jobs: the first on SLURM 23.11 until the backfill scheduler has seen
# the job, the second while nodes are down.
_MAY_CLEAR = {"InvalidAccount": _ANOTHER, "PartitionNodeLimit": _ANOTHER}
PATIENCE_S = 900

ORDINARY = {"None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit", "Cleaning", "Prolog"}


class TooManyTasksError(SchedulerError):
    """The site's limit on submitted jobs may let a smaller array through."""


class ArrayTask(submitit.helpers.Checkpointable):  # Only these are requeued at the time limit.
    def __call__(self) -> None:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
        self.work(submitit.JobEnvironment().paths.stdout)

    def work(self, own_log: Path) -> None:
        raise NotImplementedError


def task_workers(config: Config) -> int:
    return config.run.workers or int(os.getenv("SLURM_CPUS_PER_TASK") or config.slurm.cpus_per_task)


def task_count(settings: SlurmSettings, items: int, limit: int) -> int:
    wanted = settings.tasks or min(_DEFAULT_TASKS, math.ceil(items / settings.cpus_per_task))
    return min(wanted, limit, items)


def new_name() -> str:
    return f"posetok-{uuid.uuid4().hex[:8]}"


def clusters(settings: SlurmSettings) -> str:
    """Where sbatch will send the job, if that is not the usual cluster."""
    named = settings.sbatch.get("clusters") or settings.sbatch.get("cluster")
    return str(named or os.getenv("SLURM_CLUSTERS", ""))


def preflight(settings: SlurmSettings, out: Path) -> None:
    """Refuse what SLURM would accept and then never run, or run with no log."""
    require_slurm("sbatch", "srun", "squeue")
    logs = str(settings.log_dir or out)
    if "%" in logs or "\\" in logs or not logs.isprintable():
        raise UsageError(
            f"SLURM cannot write logs under {logs!r}, as it holds %, \\ or a control character. "
            "Use another --output-dir, or --set slurm.log_dir=FOLDER"
        )
    largest = most_cpus(settings.partition or os.getenv("SBATCH_PARTITION"), clusters(settings))
    if largest and settings.cpus_per_task > largest:
        raise UsageError(
            f"slurm.cpus_per_task is {settings.cpus_per_task}, but the partition's largest node "
            f"has {largest} CPUs, so the job would never start. Lower it"
        )


@dataclass(frozen=True)
class Array:
    settings: SlurmSettings
    name: str
    log_dir: Path

    def send(self, tasks: Sequence[ArrayTask]) -> str:
        """Returns the job id."""
        parameters = self._parameters(len(tasks))
        executor = submitit.SlurmExecutor(
            self.log_dir, self.settings.max_requeues, python=self._python()
        )
        executor.update_parameters(**parameters)
        given = [name for name, value in parameters.items() if value]
        try:
            with clean_environment([*given, *self.settings.sbatch]):
                jobs = executor.submit_array(tasks)
        except FailedJobError as error:
            if "MaxSubmitJob" in str(error) and len(tasks) > 1:
                log.info("the site's limit on submitted jobs refuses %d tasks", len(tasks))
                raise TooManyTasksError from None
            reasons = "\n".join(dict.fromkeys(str(error).strip().splitlines()))
            raise SchedulerError(f"sbatch refused the job:\n{reasons}") from None
        return str(jobs[0].job_id).partition("_")[0]

    def script(self, tasks: int) -> str:
        # submitit has no public way to show a script without sending it. Only --dry-run needs
        # this, and a test compares the result with what `send` hands to sbatch.
        from submitit.slurm.slurm import _make_sbatch_string

        command = f"{self._python()} -u -m submitit.core._submit {shlex.quote(str(self.log_dir))}"
        parameters = self._parameters(tasks)
        parameters["map_count"] = tasks if tasks > 1 else None
        return _make_sbatch_string(command, self.log_dir, **parameters)

    def _python(self) -> str:
        # Without srun, Python must replace the batch shell to get its signals. -P keeps the user's
        # own modules in the working folder from shadowing any. A node's locale may not be UTF-8.
        return f"{'' if self.settings.srun else 'exec '}{shlex.quote(sys.executable)} -X utf8 -P"

    def _parameters(self, tasks: int) -> dict[str, Any]:
        settings = self.settings
        extra = {key.replace("_", "-"): value for key, value in settings.sbatch.items()}
        if clash := extra.keys() & _OUR_OPTIONS:
            raise UsageError(f"slurm.sbatch cannot set {min(clash)}; posetok sets it from [slurm]")
        warning_s = min(60, 5 * settings.time)
        ours = {"requeue": True, "signal": f"{'' if settings.srun else 'B:'}USR2@{warning_s}"}
        default_mem = (
            None if any(key.startswith("mem") for key in extra) else f"{settings.cpus_per_task}G"
        )
        return {
            "job_name": self.name,
            "partition": settings.partition,
            "account": settings.account,
            "qos": settings.qos,
            "time": settings.time,
            "ntasks_per_node": 1,
            "cpus_per_task": settings.cpus_per_task,
            "mem": settings.mem or default_mem,
            "array_parallelism": settings.throttle or tasks,
            "setup": list(settings.setup),
            "use_srun": settings.srun,
            # Some SLURM versions do not pass this on from sbatch.
            "srun_args": [f"--cpus-per-task={settings.cpus_per_task}"],
            "stderr_to_stdout": True,
            "wckey": None,
            "additional_parameters": {k: v for k, v in (ours | extra).items() if v is not False},
        }


class StuckError(SchedulerError):
    """SLURM has accepted a job that it will never start."""

    def __init__(self, task: LiveTask, remedy: str) -> None:
        self.fact, self.remedy = f"job {task.array_id} cannot start ({task.reason})", remedy
        super().__init__(f"{self.fact}. Try again, and {remedy}")


def follow(
    look: Callable[[], list[LiveTask]], done: Callable[[], int], total: int, unit: str = "shards"
) -> None:
    """Return once `look` finds no task. `done` counts towards `total`, to show the progress."""
    first_seen: dict[str, float] = {}
    with closing(Progress(total, unit)) as progress:
        for tasks in _polls(look):
            queued = [task for task in tasks if task.queued]
            for reason in sorted({task.reason for task in queued} - first_seen.keys()):
                first_seen[reason] = time.monotonic()
                if reason not in ORDINARY:
                    log.warning("SLURM is holding tasks back: %s", reason)
            if len(queued) < len(tasks):
                first_seen = dict.fromkeys(first_seen, time.monotonic())
            else:
                _stop_if_stuck(queued, first_seen)
            why = ", ".join(sorted({task.reason for task in queued} - {"None"}))
            note = f"{len(tasks) - len(queued)} tasks running, {len(queued)} queued"
            progress.show(done(), note + (why and f" ({why})"))


def _polls(look: Callable[[], list[LiveTask]]) -> Iterator[list[LiveTask]]:
    pause, silences = 1.0, 0
    while True:
        time.sleep(pause)
        pause = min(pause * 1.1, _LONGEST_POLL_S)
        try:
            tasks = look()
        except SchedulerError as error:
            if (silences := silences + 1) == _SILENT_SCHEDULER_POLLS:
                raise
            log.warning("%s; still waiting", error)
            continue
        if not tasks:
            return
        silences = 0
        yield tasks


def _stop_if_stuck(queued: list[LiveTask], first_seen: dict[str, float]) -> None:
    tasks = {task.reason: task for task in queued}
    for reason, task in tasks.items():
        remedy = remedy_for(reason, time.monotonic() - first_seen[reason])
        # Where accounts are not enforced, none is invalid, however long SLURM says so.
        if not remedy or (reason == "InvalidAccount" and not enforces_accounts(task.clusters)):
            return
    raise StuckError(task, remedy or "")


def look_again(missing: Callable[[], list[Path | None]]) -> None:
    """Give NFS time to show what tasks wrote. `missing` looks, and gives the owing tasks' logs."""
    for pause in (*_SHORT_PAUSES_S, *_LONG_PAUSES_S):
        time.sleep(pause)
        if not (task_logs := missing()):
            return
        if pause >= _SHORT_PAUSES_S[-1] and all(map(_was_cut_short, set(task_logs))):
            return
        if pause == _SHORT_PAUSES_S[-1]:
            log.info("some results are not visible from here yet; looking again for a minute")


def explain_loss(task_log: Path | None) -> str:
    if not task_log:
        return (
            "The first one's task left no log: it never started, or its node cannot see the folder"
        )
    tail = "".join(f"  | {line}" for line in _last_lines(task_log, 8)).rstrip()
    return f"The first one's log is {task_log}\n{tail or '  (empty: see slurm.setup)'}"


def _was_cut_short(task_log: Path | None) -> bool:
    return task_log is not None and not any(ENDED in line for line in _last_lines(task_log, 20))


def _last_lines(path: Path, count: int) -> list[str]:
    def read() -> list[str]:
        with suppress(FileNotFoundError), path.open(errors="replace") as file:
            return list(deque(file, maxlen=count))
        return []

    return despite_stale(read)


def remedy_for(reason: str, lasted_s: float = 0) -> str | None:
    """What the user must do, or None if waiting may be enough."""
    for pattern, advice in _NEVER_CLEARS.items():
        if re.fullmatch(pattern, reason):
            return advice
    return _MAY_CLEAR.get(reason) if lasted_s > PATIENCE_S else None
