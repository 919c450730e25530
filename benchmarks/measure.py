"""Whole-process timing, and the synthetic corpora that the speed benchmarks run on."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

POSETOK = [sys.executable, "-m", "posetok"]
DECLARED = ["--units", "m", "--up", "+y", "--fps", "30"]

# A child starts with its parent's peak memory, so a small process in between does the measuring.
_METER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(code)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float  # of all its processes
    peak_mb: float  # of the largest process


def mean(costs: Sequence[Cost]) -> Cost:
    times = np.mean([(cost.seconds, cost.cpu_seconds) for cost in costs], axis=0)
    return Cost(times[0], times[1], max(cost.peak_mb for cost in costs))


def measure(command: Sequence[object], cores: int = 1) -> Cost:
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    os.sync()
    start = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-S", "-c", _METER, *map(str, command)],
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    seconds = time.perf_counter() - start
    if result.returncode:
        sys.exit(result.stderr)
    cpu_seconds, peak_kib = map(float, result.stdout.split())
    return Cost(seconds, cpu_seconds, peak_kib * 1024 / 1e6)


def window_states(track: NDArray[np.float32], frames: int) -> list[str]:
    windows = track[: len(track) // frames * frames].reshape(-1, frames, 17, 3)
    return [json.dumps(window.tolist()) for window in windows]


def write_windows(folder: Path, states: list[str], files: int, each: int, frames: int) -> Path:
    """Files of `each` windows, going round `states` as often as it takes."""
    folder.mkdir()
    for index in range(files):
        with open(folder / f"v{index:07}_cleaned.jsonl", "w") as file:
            for row in range(each):
                window = states[(index * each + row) % len(states)]
                file.write(f'{{"window_id": {row * frames}, "states": {window}}}\n')
    return folder
