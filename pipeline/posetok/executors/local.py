"""Runs shards on this machine. Each worker is handed one at a time, so a death names its shard."""

import gc
import logging
import resource
import signal
from collections import deque
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Literal

from posetok.errors import PosetokError
from posetok.executors.progress import Progress
from posetok.run.job import Job
from posetok.run.state.attempts import discard_stopped_attempt
from posetok.run.state.plan import Shard
from posetok.run.worker.catch_up import FORK, bring_up_to_date, cause_of_death
from posetok.wording import counted

log = logging.getLogger(__name__)

Ending = Literal["committed", "gave up", "cannot write", "died"]


def run_shards(job: Job, shards: list[Shard], workers: int) -> None:
    """Raises if the output cannot be written. Receipts tell the rest."""
    _prepare_to_fork(job, workers)
    waiting, done = deque(shards), 0
    busy: list[_Worker] = []
    with closing(Progress(sum(len(shard.members) for shard in shards))) as progress:
        try:
            while waiting or busy:
                while waiting and len(busy) < workers:
                    busy.append(_Worker(job, waiting.popleft()))
                # The timeout is for a dead worker whose own child still holds its connection.
                ready = wait([worker.connection for worker in busy], timeout=1)
                for worker in [w for w in busy if w.connection in ready or not (ready or w.alive)]:
                    ending = worker.ending()
                    if ending == "cannot write":
                        raise PosetokError(
                            f"stopped, as {job.out} cannot be written. Check the free space, quota "
                            "and permissions, then run the command again; finished shards are kept"
                        )
                    done += len(worker.shard.members) if ending == "committed" else 0
                    progress.show(done)
                    if waiting and ending != "died":
                        worker.take(waiting.popleft())
                    else:
                        busy.remove(worker)
                        worker.stop()
        finally:
            for worker in busy:
                worker.stop()
                discard_stopped_attempt(job.out, worker.shard.index, worker.process.pid)


def _prepare_to_fork(job: Job, workers: int) -> None:
    job.prepare_encoder()
    if job.config.output.format == "parquet":
        import posetok.formats.records.parquet_writer  # noqa: F401  (once for all workers)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 3 * workers + 256):
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    # After freeing a block this large, glibc keeps each batch's memory for the next.
    bytes(30 * 2**20)
    gc.freeze()


class _Worker:
    def __init__(self, job: Job, shard: Shard) -> None:
        self.connection, theirs = FORK.Pipe()
        self.process = FORK.Process(target=_serve, args=(job, theirs, self.connection))
        self.process.start()
        theirs.close()
        self.take(shard)

    @property
    def alive(self) -> bool:
        return self.process.is_alive()

    def take(self, shard: Shard) -> None:
        self.shard = shard
        with suppress(ConnectionError):  # `ending` will find it dead.
            self.connection.send(shard)

    def ending(self) -> Ending:
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return self.connection.recv()
        self.process.join()
        members = self.shard.members
        log.error(
            "the worker of shard %d died (%s). The next run of this command isolates any input "
            "that causes this. The shard has %s, from %s",
            *(self.shard.index, cause_of_death(self.process), counted(len(members), "input")),
            members[0].path if members else "nowhere",
        )
        return "died"

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def _serve(job: Job, connection: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that the parent's death ends this worker too
    # Ctrl-C and SLURM's time warning reach every process; only the parent acts on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_attempt(job, connection.recv()))


def _attempt(job: Job, shard: Shard) -> Ending:
    try:
        bring_up_to_date(job, shard)
    except (OSError, PosetokError) as error:
        log.error("shard %d: %s", shard.index, error)
        return "cannot write" if isinstance(error, OSError) else "gave up"
    return "committed"
