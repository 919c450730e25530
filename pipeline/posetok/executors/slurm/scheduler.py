"""SLURM's own commands. They only ever say what is alive, never what is done."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from posetok.errors import PosetokError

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
