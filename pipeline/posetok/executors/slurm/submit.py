"""Submits shards as a job array through submitit."""

import heapq
import logging
import math
import os
import shlex
import shutil
import sys
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import _make_sbatch_string

from posetok.errors import UsageError
from posetok.executors.local import run_shards
from posetok.executors.slurm.scheduler import (
    SchedulerError,
    array_limit,
    clean_environment,
    most_cpus,
    require_slurm,
)
from posetok.executors.slurm.submissions import ACCEPTED, RECORD, Queue, Submission, members_digest
from posetok.run.audit.survey import examine
from posetok.run.config import SlurmSettings
from posetok.run.job import Job
from posetok.run.planning.update import input_size
from posetok.run.state.files import STATE_FOLDER, numbered, publish_numbered, seal, state_path
from posetok.run.state.plan import Shard
from posetok.wording import counted

log = logging.getLogger(__name__)

_DEFAULT_TASKS = 64
_OUR_OPTIONS = {"array", "job-name", "output", "error", "signal", "nodes", "ntasks", "time"}


@dataclass
class Task(submitit.helpers.Checkpointable):  # Only a Checkpointable is requeued at its time limit.
    job: Job
    shards: list[Shard]

    def __call__(self) -> None:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
        own_log = submitit.JobEnvironment().paths.stdout
        inside = own_log.is_relative_to(self.job.out)
        job = replace(self.job, log=str(own_log.relative_to(self.job.out) if inside else own_log))
        cpus = int(os.getenv("SLURM_CPUS_PER_TASK") or job.config.slurm.cpus_per_task)
        run_shards(job, self.shards, job.config.run.workers or cpus)

        states = [examine(job, shard) for shard in self.shards]
        for state in states:
            results = state.receipt.inputs if state.receipt else []
            for member, result in zip(state.shard.members, results, strict=False):
                if result.error:
                    log.error("%s: %s", member.path, result.error)
        if bad := [state.shard.index for state in states if not state.whole]:
            log.error("shards %s are unfinished or have failed inputs", bad)
            sys.exit(1)


def preflight(settings: SlurmSettings, out: Path) -> None:
    """Refuse what SLURM would accept and then never run, or run with no log."""
    require_slurm("sbatch", "srun", "squeue")
    logs = str(settings.log_dir or out)
    if "%" in logs or "\\" in logs or not logs.isprintable():
        raise UsageError(
            f"SLURM cannot write logs under {logs!r}, as it holds %, \\ or a control character. "
            "Use another --output-dir, or --set slurm.log_dir=FOLDER"
        )
    largest = most_cpus(settings.partition or os.getenv("SBATCH_PARTITION"))
    if largest and settings.cpus_per_task > largest:
        raise UsageError(
            f"slurm.cpus_per_task is {settings.cpus_per_task}, but the partition's largest node "
            f"has {largest} CPUs, so the job would never start. Lower it"
        )


def submit(job: Job, shards: list[Shard]) -> str | None:
    """Submit the shards that no live task holds. Returns the job id, if there were any."""
    job.prepare_encoder()
    limit, parent = array_limit(), state_path(job.out, "jobs")
    while True:
        number = max(numbered(parent), default=0) + 1
        queue = Queue.settled(job.out)
        free = [shard for shard in shards if not queue.holder(shard)]
        if not (tasks := _pack(job, [s for s in free if not examine(job, s).whole], limit)):
            return None
        submission = _submission(job, number, tasks)
        # Of two launchers at once, one gets this number; the other then sees its job.
        if not publish_numbered(parent, number, {RECORD: seal(submission)}):
            continue
        try:
            return _sbatch(job, submission, tasks)
        except FailedJobError as error:
            shutil.rmtree(job.out / submission.log_dir, ignore_errors=True)
            shutil.rmtree(submission.folder(job.out), ignore_errors=True)
            if "MaxSubmitJob" not in str(error) or len(tasks) == 1:
                reasons = "\n".join(dict.fromkeys(str(error).strip().splitlines()))
                raise SchedulerError(f"sbatch refused the job:\n{reasons}") from None
            limit = len(tasks) // 2
            log.info(
                "the site's limit on submitted jobs refuses %d tasks; trying fewer", len(tasks)
            )


def preview(job: Job, shards: list[Shard]) -> str:
    """The tasks and the batch script that `submit` would send."""
    try:
        limit = array_limit()
    except SchedulerError:
        limit = sys.maxsize
    tasks = _pack(job, shards, limit)
    submission = _submission(job, max(numbered(state_path(job.out, "jobs")), default=0) + 1, tasks)
    parameters = _parameters(job, submission)
    parameters["map_count"] = len(tasks) if len(tasks) > 1 else None
    folder = job.out / submission.log_dir
    command = f"{_python(job)} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    script = _make_sbatch_string(command, folder, **parameters)
    lines = [f"task {i}: shards {' '.join(map(str, t))}" for i, t in enumerate(submission.tasks)]
    return "\n".join([*lines, "", script])


def _pack(job: Job, shards: list[Shard], limit: int) -> list[list[Shard]]:
    """Largest shard first, each to the lightest task."""
    settings = job.config.slurm
    wanted = settings.tasks or min(_DEFAULT_TASKS, math.ceil(len(shards) / settings.cpus_per_task))
    tasks: list[list[Shard]] = [[] for _ in range(min(wanted, limit, len(shards)))]
    loads = [(0, index) for index in range(len(tasks))]
    sizes = {shard.index: 1 + sum(map(input_size, shard.members)) for shard in shards}
    for shard in sorted(shards, key=lambda shard: -sizes[shard.index]):
        load, index = loads[0]
        tasks[index].append(shard)
        heapq.heapreplace(loads, (load + sizes[shard.index], index))
    return tasks


def _submission(job: Job, number: int, tasks: list[list[Shard]]) -> Submission:
    name, log_dir = f"posetok-{uuid.uuid4().hex[:8]}", job.config.slurm.log_dir
    logs = str(log_dir / name) if log_dir else f"{STATE_FOLDER}/jobs/{number}"
    members = {shard.index: members_digest(shard) for task in tasks for shard in task}
    indices = [[shard.index for shard in task] for task in tasks]
    return Submission(number, name, indices, members, logs)


def _sbatch(job: Job, submission: Submission, tasks: list[list[Shard]]) -> str:
    parameters = _parameters(job, submission)
    executor = submitit.SlurmExecutor(
        job.out / submission.log_dir, job.config.slurm.max_requeues, python=_python(job)
    )
    executor.update_parameters(**parameters)
    given = [name for name, value in parameters.items() if value]
    with clean_environment([*given, *job.config.slurm.sbatch]):
        jobs = executor.submit_array([Task(job, shards) for shards in tasks])
    job_id = str(jobs[0].job_id).partition("_")[0]
    (submission.folder(job.out) / ACCEPTED).write_text(job_id)
    log.info("%s in %s", counted(len(submission.members), "shard"), counted(len(tasks), "task"))
    return job_id


def _python(job: Job) -> str:
    # Without srun, Python must replace the batch shell to get its signals. -P keeps the user's
    # own modules in the working folder from shadowing any.
    return f"{'' if job.config.slurm.srun else 'exec '}{shlex.quote(sys.executable)} -P"


def _parameters(job: Job, submission: Submission) -> dict[str, Any]:
    settings = job.config.slurm
    extra = {key.replace("_", "-"): value for key, value in settings.sbatch.items()}
    if clash := extra.keys() & _OUR_OPTIONS:
        raise UsageError(f"slurm.sbatch cannot set {min(clash)}; posetok sets it from [slurm]")
    warning_s = min(60, 5 * settings.time)
    ours = {"requeue": True, "signal": f"{'' if settings.srun else 'B:'}USR2@{warning_s}"}
    default_mem = (
        None if any(key.startswith("mem") for key in extra) else f"{settings.cpus_per_task}G"
    )
    return {
        "job_name": submission.name,
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "time": settings.time,
        "ntasks_per_node": 1,
        "cpus_per_task": settings.cpus_per_task,
        "mem": settings.mem or default_mem,
        "array_parallelism": settings.throttle or len(submission.tasks),
        "setup": list(settings.setup),
        "use_srun": settings.srun,
        # Some SLURM versions do not pass this on from sbatch.
        "srun_args": [f"--cpus-per-task={settings.cpus_per_task}"],
        "stderr_to_stdout": True,
        "wckey": None,
        "additional_parameters": {k: v for k, v in (ours | extra).items() if v is not False},
    }
