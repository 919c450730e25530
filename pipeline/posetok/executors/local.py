"""Runs shards on this machine, each in a process of its own, so that a death names its shard."""

import gc
import logging
import multiprocessing
import signal
import sys
from collections import deque
from contextlib import closing, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from posetok.errors import DataError, PosetokError
from posetok.executors.progress import Progress
from posetok.pose.track import Tally
from posetok.run.attempts import attempt_folders, discard_stopped_attempt
from posetok.run.job import Job
from posetok.run.plan import Member, Shard
from posetok.run.receipts import InputResult
from posetok.run.survey import examine
from posetok.run.worker import process_shard, read_input

log = logging.getLogger(__name__)

# Forking shares the loaded modules and compiled kernels; the parent starts no thread.
_processes = multiprocessing.get_context("fork")
_CANNOT_WRITE = 3
_REPORTED = 4


def run_shards(job: Job, shards: list[Shard], workers: int) -> None:
    """Raises if the output cannot be written. Receipts tell the rest."""
    if not shards:
        return
    job.prepare_encoder()
    if job.config.output.format == "parquet":
        import posetok.formats.parquet_writer  # noqa: F401  (once, not in every worker)
    gc.freeze()
    waiting, done = deque(shards), 0
    running: dict[Any, tuple[BaseProcess, Shard]] = {}
    with closing(Progress(sum(len(shard.members) for shard in shards))) as progress:
        try:
            while waiting or running:
                while waiting and len(running) < workers:
                    process: BaseProcess = _processes.Process(target=_work, args=(job, waiting[0]))
                    process.start()
                    running[process.sentinel] = process, waiting.popleft()
                # The timeout is for a dead worker whose own child still holds the sentinel.
                ready = wait(list(running), timeout=1)
                for sentinel, (process, shard) in list(running.items()):
                    if sentinel in ready or not process.is_alive():
                        process.join()
                        del running[sentinel]
                        done += len(shard.members) if _succeeded(job, process, shard) else 0
                        progress.show(done)
        finally:
            for process, shard in running.values():
                process.kill()
                process.join()
                discard_stopped_attempt(job.out, shard.index, process.pid)


def _succeeded(job: Job, process: BaseProcess, shard: Shard) -> bool:
    if process.exitcode == _CANNOT_WRITE:
        raise PosetokError(
            f"stopped, as {job.out} cannot be written. Check the free space, quota and "
            "permissions, then run the same command again; finished shards are kept"
        )
    if process.exitcode not in (0, _REPORTED):
        log.error(
            "the worker of shard %d died (%s). The next run of this command isolates any input "
            "that causes this. The shard's %d inputs start with %s",
            *(shard.index, _death(process), len(shard.members)),
            next((member.path for member in shard.members), "none"),
        )
    return process.exitcode == 0


def _death(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"


def _work(job: Job, shard: Shard) -> None:
    # Ctrl-C and SLURM's time warning reach every process; only the parent acts on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        state = examine(job, shard)
        if state.whole:
            return
        killed_before = state.receipt and any(r.killed_worker for r in state.receipt.inputs)
        suspect = killed_before or attempt_folders(job.out, shard.index)
        process_shard(job, shard, _find_killers(job, shard.members) if suspect else {})
    except (OSError, PosetokError) as error:
        log.error("shard %d: %s", shard.index, error)
        sys.exit(_CANNOT_WRITE if isinstance(error, OSError) else _REPORTED)


def _find_killers(job: Job, members: list[Member]) -> dict[str, str]:
    """Read the inputs in a disposable process. One that ends it twice in a row is to blame."""
    killers, position, last_death = {}, _processes.RawValue("i", 0), -1
    while position.value < len(members):
        probe = _processes.Process(target=_read_from, args=(job, members, position))
        probe.start()
        probe.join()
        if position.value == last_death:
            killers[members[last_death].id] = _death(probe)
            position.value += 1
        else:
            last_death = position.value
    return killers


def _read_from(job: Job, members: list[Member], position: Any) -> None:
    for member in members[position.value :]:
        with suppress(DataError):
            deque(read_input(job, member, Tally(), InputResult(member.id, "empty")), maxlen=0)
        position.value += 1
