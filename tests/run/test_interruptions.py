"""Whatever happens, the same command again ends with the bytes of an undisturbed run."""

import errno
import itertools
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache

import psutil
import pyarrow
import pytest

from in_process import as_json, posetok
from posetok import encode
from posetok.errors import PosetokError
from posetok.executors import local
from posetok.run.audit import check
from posetok.run.config import load_config
from posetok.run.launch import start
from posetok.run.plan import STAGES
from posetok.store import parquet  # noqa: F401
from posetok.store.jsonl import prepare_scanner
from support import POSETOK, environment, motion, outputs, until, write_windows

WRITES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir"}
fork = multiprocessing.get_context("fork")


def run(source, out, format_, fault=None, at_step=0):
    """Run in a process group of its own; `fault` strikes at that change to the disk.

    Returns whether it struck, and whether the run called itself whole.
    """
    steps, whole = fork.RawValue("i", 0), fork.RawValue("b", 0)

    settings = {"input.dir": source, "output.dir": out, "output.format": format_}
    config = load_config(None, settings | {"output.shard_mb": 0.02, "run.workers": 1})

    def hook(event, args):
        writes = event in WRITES or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and threading.current_thread() is threading.main_thread():
            steps.value += 1
            if steps.value == at_step:
                fault()

    def child():
        os.setsid()
        sys.dont_write_bytecode = True
        sys.addaudithook(hook)
        try:
            whole.value = start(STAGES["tokenize"], config, local, prune=True).whole
        except (OSError, PosetokError):
            sys.exit(1)

    process = fork.Process(target=child)
    process.start()
    process.join()
    # A killed worker may outlive its parent for a moment, and would pass for a live attempt.
    until(lambda: not any(lives_in(process.pid, each) for each in psutil.process_iter()))
    return steps.value >= at_step > 0, bool(whole.value)


def lives_in(group, process):
    with suppress(ProcessLookupError, psutil.NoSuchProcess):
        return os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE


def power_cut():
    os.killpg(0, signal.SIGKILL)


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("format_", "fault"), [("jsonl", power_cut), ("parquet", power_cut), ("jsonl", disk_full)]
)
def test_a_fault_at_every_step(tmp_path, format_, fault):
    # Loaded once here, and not in each of a hundred forks.
    pyarrow.array([0])
    prepare_scanner()
    encode(motion(8, 0))

    def change(source, emptied, deleted):
        (source / f"v0{emptied}_cleaned.jsonl").write_text("")
        if deleted:
            (source / f"v0{deleted}_cleaned.jsonl").unlink()

    @cache
    def undisturbed(emptied=None, deleted=None):
        work = tmp_path / f"expected-{emptied}-{deleted}"
        source = write_windows(work / "in", 4, count=1)
        if emptied is None or deleted:
            run(source, work / "out", format_)
        if emptied is not None:
            change(source, emptied, deleted)
            run(source, work / "out", format_)
        return outputs(work / "out")

    chance = random.Random(0)
    for step in itertools.count(1):
        source, out = write_windows(tmp_path / f"in{step}", 4, count=1), tmp_path / f"out{step}"
        # A first run, then one that must replace and remove records, each cut short.
        struck, whole = run(source, out, format_, fault, step)
        assert not whole or outputs(out) == undisturbed()
        may_delete = format_ == "jsonl" or (out / ".posetok" / "plan" / "1").exists()
        changes = chance.randrange(2), chance.randrange(2, 4) if may_delete else None
        change(source, *changes)
        struck_again, whole = run(source, out, format_, fault, step)
        assert not whole or outputs(out) == undisturbed(*changes)

        assert run(source, out, format_)[1]
        assert outputs(out) == undisturbed(*changes)
        assert check(out, deep=False).findings == []
        if not struck and not struck_again:
            break
    assert step > 15


@pytest.fixture
def command(tmp_path):
    source = write_windows(tmp_path / "in", 6)
    command = ["tokenize", "--input-dir", source, "--shard-mb", "0.08", "--output-dir"]
    posetok(*command, tmp_path / "expected")
    return [*command, tmp_path / "out"]


def finishes_like_an_undisturbed_run(command):
    out = command[-1]
    posetok(*command)
    assert outputs(out) == outputs(out.with_name("expected"))
    posetok("check", "--deep", out)


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_a_real_write_failure_is_the_runs_and_not_a_videos(tmp_path, format_):
    source, out = write_windows(tmp_path / "in", 2, count=100), tmp_path / "out"
    command = ["tokenize", "--input-dir", source, "--output-dir", out, "--format", format_]

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    error = posetok(*command, expect=1, preexec_fn=limit_file_size).stderr
    assert "free space" in error
    assert "Traceback" not in error
    assert (
        as_json("status", out)["inputs"].items() >= {"pending": 2, "empty": 0, "failed": 0}.items()
    )
    posetok(*command)
    posetok("check", out, "--deep")


def test_an_input_that_kills_its_worker_is_isolated(command, saboteur):
    out = command[-1]
    for name in ("v00", "v02"):
        saboteur.kill_readers_of(f"{name}_cleaned.jsonl")
    assert (
        "shard 0: the worker died (signal 9" in posetok(*command, expect=1, env=saboteur.env).stderr
    )
    assert as_json("status", out)["shards"].items() >= {"lost": 1, "done": 1}.items()
    for _ in range(2):
        assert "kills the worker" in posetok(*command, expect=1, env=saboteur.env).stdout
        assert {name[:3] for name in outputs(out)} == {"v01", "v03", "v04", "v05"}
    finishes_like_an_undisturbed_run(command)


def held_run(command, saboteur):
    saboteur.hold_readers_of("v01_cleaned.jsonl")
    process = subprocess.Popen(
        [*POSETOK, *command, "--workers", "1"],
        env=environment(**saboteur.env),
        start_new_session=True,
    )
    until(saboteur.held)
    return process


def kinds(out):
    return {finding["kind"] for finding in as_json("check", out, expect=1)["findings"]}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_temporary_files_are_told_apart(command, saboteur, number):
    out, process = command[-1], held_run(command, saboteur)
    assert kinds(out) == {"uncommitted", "in_flight"}
    assert as_json("status", out)["shards"]["running"] == 1
    os.killpg(process.pid, number)
    assert process.wait() != 0
    until(lambda: "in_flight" not in kinds(out))  # The worker may outlast its parent a little.
    assert kinds(out) == {"uncommitted"} | ({"abandoned"} if number == signal.SIGKILL else set())
    finishes_like_an_undisturbed_run(command)


def test_two_attempts_at_one_shard_both_succeed(command, saboteur):
    process = held_run(command, saboteur)
    posetok(*command)
    saboteur.release()
    assert process.wait() == 0
    finishes_like_an_undisturbed_run(command)


def test_an_attempt_from_before_an_overwrite_commits_nothing(command, saboteur):
    out, process = command[-1], held_run(command, saboteur)
    posetok(*command, "--overwrite", "--max-cps", 2)
    after = outputs(out)
    saboteur.release()
    assert process.wait() == 1
    assert outputs(out) == after
    posetok("check", "--deep", out)
