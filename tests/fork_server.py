"""Runs posetok commands in forks of one process that has imported the package.

A command still has a process of its own, with its own folder, environment, streams and exit code.
It only skips Python's start and the imports, which are most of a small command's time.
"""

import atexit
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

_PRELOADED = (
    "posetok.cli.main",
    "posetok.run.launch",
    "posetok.run.audit",
    "posetok.run.summary",
    "posetok.executors.local",
    "numba",
    "pyarrow.compute",
    "pyarrow.parquet",
)
_STREAMS = ("stdin", "stdout", "stderr")


class ForkServer:
    def __init__(self, env):
        self._env, self._server = env, None
        atexit.register(self._stop)

    def run(self, args, env, timeout, cwd=".", input=""):
        """As `subprocess.run` of posetok, with its output captured as text."""
        self._server = self._server or subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._env,
            start_new_session=True,
        )
        with tempfile.TemporaryDirectory() as folder:
            stdin, stdout, stderr = (Path(folder, name) for name in _STREAMS)
            stdin.write_text(input)
            request = [args, env, os.path.abspath(cwd), folder, timeout]
            try:
                print(json.dumps(request), file=self._server.stdin, flush=True)
                code = int(self._server.stdout.readline())
            except BaseException:  # or the next command would get this one's answer
                self._stop()
                raise
            assert code != -signal.SIGALRM, f"posetok {args} timed out"
            return subprocess.CompletedProcess(args, code, stdout.read_text(), stderr.read_text())

    def _stop(self):
        if self._server:
            with self._server, suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
        self._server = None


def _serve():
    # What the command itself sets before these libraries are imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("NUMBA_CPU_NAME", "generic")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    for module in _PRELOADED:
        with suppress(ImportError):  # The command that needs it will show the error.
            importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            os._exit(_run_command(*json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _run_command(args, env, cwd, folder, timeout):
    try:
        for descriptor, name in enumerate(_STREAMS):
            with open(Path(folder, name), "a" if descriptor else "r") as file:
                os.dup2(file.fileno(), descriptor)
        sys.stdin, sys.stdout = open(0), open(1, "w")  # noqa: SIM115
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        tempfile.tempdir = None
        signal.alarm(timeout)
        sys.argv = ["posetok", *args]
        importlib.import_module("posetok.__main__")
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
            return 1
        return ending.code or 0
    except BaseException:  # noqa: BLE001  (as the interpreter does)
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


if __name__ == "__main__":
    _serve()
