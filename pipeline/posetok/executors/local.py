"""Runs shards on this machine, each in a process of its own, so that a death names its shard."""

import gc
import logging
import signal
import sys
from collections import deque
from contextlib import closing
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from posetok.errors import PosetokError
from posetok.executors.progress import Progress
from posetok.run.attempts import discard_stopped_attempt
from posetok.run.job import Job
from posetok.run.plan import Shard
from posetok.run.reattempt import FORK, bring_up_to_date, cause_of_death

log = logging.getLogger(__name__)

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
    # After freeing a block this large, glibc keeps each batch's memory for the next.
    bytes(30 * 2**20)
    waiting, done = deque(shards), 0
    running: dict[Any, tuple[BaseProcess, Shard]] = {}
    with closing(Progress(sum(len(shard.members) for shard in shards))) as progress:
        try:
            while waiting or running:
                while waiting and len(running) < workers:
                    process: BaseProcess = FORK.Process(target=_work, args=(job, waiting[0]))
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
            *(shard.index, cause_of_death(process), len(shard.members)),
            next((member.path for member in shard.members), "none"),
        )
    return process.exitcode == 0


def _work(job: Job, shard: Shard) -> None:
    # Ctrl-C and SLURM's time warning reach every process; only the parent acts on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        bring_up_to_date(job, shard)
    except (OSError, PosetokError) as error:
        log.error("shard %d: %s", shard.index, error)
        sys.exit(_CANNOT_WRITE if isinstance(error, OSError) else _REPORTED)
