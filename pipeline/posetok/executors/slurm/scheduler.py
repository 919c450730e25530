"""SLURM's own commands. They only ever say what is alive, never what is done."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from posetok.errors import PosetokError

# Reasons for which SLURM accepts a job and then leaves it pending for ever.
_NEVER_STARTS = re.compile(
    r"Partition(Config|\w+Limit)|BadConstraints|\w+PerJob(Limit)?|Invalid\w+"
)
_INHERITED = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "SQUEUE_", "SCANCEL_", "SINFO_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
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

    @property
    def array_id(self) -> str:
        return self.job_id.partition("_")[0]

    @property
    def queued(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD")

    @property
    def never_starts(self) -> bool:
        return self.queued and bool(_NEVER_STARTS.fullmatch(self.reason))


@contextmanager
def clean_environment(options: Iterable[str] = ()) -> Iterator[None]:
    """Without an enclosing job's variables, or any that would override our sbatch `options`."""
    welcome = {f"SBATCH_{name.upper()}" for name in set(_SITE_DEFAULTS) - set(options)}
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


def _ask(*command: str) -> str:
    require_slurm(command[0])
    try:
        with clean_environment():
            return subprocess.run(
                command, capture_output=True, text=True, check=True, timeout=60
            ).stdout
    except subprocess.CalledProcessError as error:
        raise SchedulerError(f"`{command[0]}` failed: {error.stderr.strip()}") from error
    except subprocess.TimeoutExpired as error:
        raise SchedulerError(f"`{command[0]}` did not answer within a minute") from error


def live_tasks(names: list[str]) -> list[LiveTask]:
    """By name, since ids are reused and the name is on record before the job exists."""
    if not names:
        return []
    rows = _ask("squeue", "-h", "-r", "--all", f"--name={','.join(names)}", "-o", "%j|%K|%i|%T|%r")
    fields = (row.split("|", 4) for row in rows.splitlines() if row.count("|") >= 4)
    # submitit turns an array of one task into a plain job, whose index is "N/A".
    return [LiveTask(name, int(i) if i.isdecimal() else 0, *rest) for name, i, *rest in fields]


def cancel_tasks(tasks: list[LiveTask]) -> None:
    _ask("scancel", "--quiet", *sorted({task.array_id for task in tasks}))


def array_limit() -> int:
    limits = re.findall(
        r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", _ask("scontrol", "show", "config")
    )
    return max(1, min(map(int, limits), default=1000))


def most_cpus(partition: str | None) -> int | None:
    """The CPUs of the largest node of a partition, or of the default one."""
    rows = (row.split() for row in _ask("sinfo", "-h", "-e", "--all", "-o", "%P %c").splitlines())
    sizes = [
        int(row[1].rstrip("+"))
        for row in rows
        if len(row) == 2
        and (row[0].rstrip("*") in partition.split(",") if partition else row[0].endswith("*"))
    ]
    return max(sizes, default=None)
