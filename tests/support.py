"""Runs posetok as a user does, and makes small corpora."""

import json
import os
import subprocess
import sys
import threading
import time
from functools import cache

import numpy as np

from fork_server import ForkServer
from posetok.demo import synthetic_motion

POSETOK = [sys.executable, "-P", "-m", "posetok"]
DECLARED = ["--units", "m", "--up", "+y", "--fps", "30"]


def environment(**extra):
    return {k: v for k, v in os.environ.items() if not k.startswith("SLURM_ARRAY")} | extra


def _read_at_start(env):
    """The variables that Python or a library reads only once, so that a fork would miss them."""
    starts = ("PYTHON", "LC_", "LANG", "TZ", "HOME", "XDG_", "NUMBA_CACHE", "NUMBA_DISABLE")
    return {name: value for name, value in env.items() if name.startswith(starts)}


_FIRST_ENVIRONMENT = environment()
_FORKS = ForkServer(_FIRST_ENVIRONMENT)


def posetok(*args, expect=0, env=None, prefix=(), fresh=False, **options):
    """Run a command, in a new interpreter if it is `fresh` or a fork could behave otherwise."""
    args, env = list(map(str, args)), environment(**(env or {}))
    if (
        fresh
        or prefix
        or options.keys() - {"cwd", "input"}
        or _read_at_start(env) != _read_at_start(_FIRST_ENVIRONMENT)
        or threading.current_thread() is not threading.main_thread()
    ):
        command = [*prefix, *POSETOK, *args]
        result = subprocess.run(
            command, capture_output=True, text=True, env=env, timeout=400, **options
        )
    else:
        result = _FORKS.run(args, env, timeout=400, **options)
    assert expect is None or result.returncode == expect, result.stdout + result.stderr
    return result


def as_json(*args, expect=None, **options):
    return json.loads(posetok(*args, "--json", expect=expect, **options).stdout)


def outputs(folder):
    """Every file but the run state, with its bytes."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(f): (folder / f).read_bytes() for f in files if f.parts[0] != ".posetok"}


def stamps(folder):
    """Tells which files a command wrote again."""
    return {name: (folder / name).stat().st_mtime_ns for name in outputs(folder)}


def rewritten(folder, before):
    return {name for name, stamp in stamps(folder).items() if before.get(name) != stamp}


@cache
def motion(frames, seed):
    return synthetic_motion(frames, seed)


def window_lines(count, seed, frames=8):
    poses = motion(count * frames, seed).reshape(count, frames, 17, 3)
    return [
        json.dumps({"window_id": index * frames, "states": (window - window[:, :1]).tolist()})
        for index, window in enumerate(poses)
    ]


def write_windows(folder, videos, count=3, frames=8, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(first, first + videos):
        lines = window_lines(count, seed, frames)
        (folder / f"v{seed:02}_cleaned.jsonl").write_text("\n".join(lines) + "\n")
    return folder


def write_tracks(folder, videos, frames=64):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(videos):
        np.save(folder / f"v{seed:02}.npy", motion(frames, seed))
    return folder


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


# Loaded into every posetok process by PYTHONPATH, to hold up or kill whoever opens an input.
_HOOK = """
import os, signal, sys, time

def hook(event, args):
    if event != "open" or not str(args[0]).endswith(("_cleaned.jsonl", ".npy")):
        return
    marker = os.path.join(os.path.dirname(__file__), os.path.basename(args[0]))
    if os.path.exists(marker + ".kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if os.path.exists(marker + ".hold"):
        os.close(os.open(f"{marker}.held.{os.getpid()}", os.O_CREAT))
        while os.path.exists(marker + ".hold"):
            time.sleep(0.05)

sys.addaudithook(hook)
"""


class Saboteur:
    def __init__(self, folder):
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_HOOK)
        paths = filter(None, [str(folder), os.getenv("PYTHONPATH")])
        self.folder, self.env = folder, {"PYTHONPATH": os.pathsep.join(paths)}

    def kill_readers_of(self, name):
        (self.folder / f"{name}.kill").touch()

    def hold_readers_of(self, name):
        (self.folder / f"{name}.hold").touch()

    def held(self):
        """The ids of the processes that have been held."""
        return [int(path.suffix[1:]) for path in self.folder.glob("*.held.*")]

    def release(self):
        for pattern in ("*.hold", "*.kill"):
            for path in self.folder.glob(pattern):
                path.unlink()
