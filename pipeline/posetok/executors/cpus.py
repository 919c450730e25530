"""How many CPUs this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    # A site without CPU binding, or a container with a quota, shows every core of the machine.
    with suppress(KeyError, ValueError):
        limits.append(int(os.getenv("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
