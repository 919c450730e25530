"""A job array of any tasks, sent through submitit with the [slurm] settings."""

import logging
import math
import os
import shlex
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from posetok.errors import UsageError
from posetok.executors.slurm.scheduler import (
    SchedulerError,
    clean_environment,
    most_cpus,
    require_slurm,
)
from posetok.run.config import Config
from posetok.run.settings import SlurmSettings

log = logging.getLogger(__name__)

# A task's last line, after which all that it made is on the server.
ENDED = "this task has done its work"
_DEFAULT_TASKS = 64
_OUR_OPTIONS = {"array", "job-name", "output", "error", "signal", "nodes", "ntasks", "time"}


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
