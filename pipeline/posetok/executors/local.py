"""Does the work on this machine, in forked workers that are handed one item at a time."""

import errno
import gc
import logging
import math
import multiprocessing
import os
import resource
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from posetok.errors import PosetokError, counted
from posetok.executors.queue import refuse_live_jobs
from posetok.run.config import Config
from posetok.run.plan import Job, PlannedInput, Shard
from posetok.run.state import ShardFiles
from posetok.run.survey import Survey, earlier_results, examine
from posetok.run.worker import Errors, Reading, warm_up, write_shard
from posetok.store.output import despite_stale

log = logging.getLogger(__name__)

# Forking shares the loaded modules and compiled kernels. None of our threads is alive at a fork.
FORK = multiprocessing.get_context("fork")
_LOG_EVERY_S = 10


def prepare(config: Config, out: Path, overwrite: bool = False) -> None:
    if overwrite:
        refuse_live_jobs(out)  # An earlier command may have submitted some.


def preview(job: Job, shards: list[Shard]) -> list[str]:
    return []


def run(before: Survey, shards: list[Shard]) -> Survey:
    workers = min(before.job.config.run.workers or usable_cpus(), len(shards))
    to_do = f"{counted(len(shards), 'shard')} of {len(before.states)}"
    log.info("%s to do, on %s", to_do, counted(workers, "worker"))
    run_shards(before.job, shards, workers)
    after = Survey.of(before.job, before.plan, [state.shard for state in before.states])
    return replace(after, is_partial=before.is_partial)


def map_items(
    config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[Any]:
    """A result that comes early is held in memory, so keep results small."""
    if (workers := min(config.run.workers or usable_cpus(), len(items))) < 2:
        yield from map(function, items)
        return
    early: dict[int, Any] = {}
    with closing(as_completed(lambda place: function(items[place]), len(items), workers)) as ends:
        for place in range(len(items)):
            while place not in early:
                early.update([next(ends)])
            yield unwrapped(early.pop(place))


def run_shards(job: Job, shards: list[Shard], workers: int) -> None:
    """Raises if the output cannot be written. Receipts tell the rest."""
    warm_up(job)
    # A place for each shard, as a lock would outlive a worker that is killed.
    videos, done = FORK.RawArray("q", len(shards)), 0

    def attempt(place: int) -> None:
        def count_video() -> None:
            videos[place] += 1

        despite_stale(lambda: _bring_up_to_date(job, shards[place], count_video))

    def tidy(place: int, pid: int | None) -> None:
        ShardFiles(job.out, shards[place].index).discard_attempt_of(pid)

    def show() -> None:
        report(done, f"{counted(sum(videos), 'video')} read")

    ends = as_completed(attempt, len(shards), workers, tidy, show)
    with progress(len(shards)) as report, closing(ends):
        for place, error in ends:
            if isinstance(error, OSError) and error.errno != errno.ESTALE:
                raise PosetokError(
                    f"stopped, as {job.out} cannot be written ({error}). Check the free space, "
                    "quota and permissions, then run the command again; finished shards are kept"
                )
            if error:
                is_bug = not isinstance(error, OSError | PosetokError)
                log.error("shard %d: %s", shards[place].index, error, exc_info=is_bug and error)
            done += not error
            show()


def _bring_up_to_date(job: Job, shard: Shard, on_video: Callable[[], None]) -> None:
    """Does what another attempt at the shard must do, given how the earlier ones ended."""
    if not (state := examine(job, shard, checksums=True, remember=True)).to_do:
        return
    files = ShardFiles(job.out, shard.index)
    receipt, has_died = files.last_receipt(), bool(files.attempts())
    earlier = earlier_results(job, files, shard.members, receipt) if receipt else {}
    failed = {
        m: result.errors for m, result in earlier.items() if result.errors and not state.faults
    }
    errors = _errors_of(job, shard.members if has_died else list(failed))
    # Inputs that only fail again must not cost their shard's work at every rerun and requeue.
    if has_died or state.faults or errors != failed:
        write_shard(job, state, earlier, errors, on_video)


def _errors_of(job: Job, members: list[PlannedInput], may_be_chance: bool = True) -> Errors:
    """Reads the inputs in a spare process. One that ends it twice in a row is to blame."""

    def read(place: int) -> dict[str, str]:
        reading = Reading(job, members[place])
        with suppress(PosetokError, OSError):  # Such errors are the shard's, not an input's.
            deque(reading.blocks(), maxlen=0)
        return reading.result.errors

    ends = {members[place]: end for place, end in as_completed(read, len(members), 1)}
    killers = [member for member, end in ends.items() if isinstance(end, Exception)]
    if killers and may_be_chance:
        return ends | _errors_of(job, killers, False)
    return ends | {m: {"": f"reading it kills the worker: {ends[m]}"} for m in killers}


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


@contextmanager
def progress(total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives a function of the count and a note: a bar on a terminal, or a line now and then."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Its thread would not survive the workers' forks.
    logged, logged_at = "", time.monotonic()

    def report(done: int, note: str) -> None:
        nonlocal logged, logged_at
        bar.update(done - bar.n)
        bar.set_postfix_str(note)
        line = f"{done} of {total} shards; {note}"
        is_due = time.monotonic() > logged_at + _LOG_EVERY_S
        if bar.disable and line != logged and (is_due or done == total):
            log.info("%s", line)
            logged, logged_at = line, time.monotonic()

    with tqdm(total=total, unit=" shards", leave=False, dynamic_ncols=True, disable=None) as bar:
        yield report


def attempted(function: Callable[[Any], Any], item: Any) -> Any:
    """What the call returns or raises, on its way to another process."""
    try:
        return function(item)
    except Exception as error:  # noqa: BLE001  (`unwrapped` raises it again)
        error.add_note(f"In the worker:\n{traceback.format_exc()}")
        return error


def unwrapped(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result


def as_completed(
    work: Callable[[int], Any],
    count: int,
    workers: int,
    on_stop: Callable[[int, int | None], None] = lambda place, pid: None,
    on_pause: Callable[[], None] = lambda: None,
) -> Generator[tuple[int, Any], None, None]:
    """Each place up to `count`, with its result or error. Closing it kills the busy workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 3 * workers + 256):
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    bytes(30 * 2**20)  # After freeing a block this large, glibc keeps each batch's memory.
    gc.freeze()
    waiting, busy = deque(range(count)), list[_Worker]()
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                busy.append(_Worker(work, waiting.popleft()))
            # The timeout is for a dead worker whose own child still holds its connection.
            if not (ready := wait([worker.connection for worker in busy], timeout=1)):
                on_pause()
                ready = [worker.connection for worker in busy if not worker.process.is_alive()]
            for worker in [worker for worker in busy if worker.connection in ready]:
                yield worker.place, worker.result()
                if waiting and worker.process.is_alive():
                    worker.take(waiting.popleft())
                else:
                    busy.remove(worker)
                    worker.stop()
    finally:
        for worker in busy:
            worker.stop()
            on_stop(worker.place, worker.process.pid)


class _Worker:
    def __init__(self, work: Callable[[int], Any], place: int) -> None:
        self.connection, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self._serve, args=(work, theirs))
        self.process.start()
        theirs.close()
        self.take(place)

    def take(self, place: int) -> None:
        self.place = place
        with suppress(ConnectionError):  # `result` will find it dead.
            self.connection.send(place)

    def result(self) -> Any:
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return self.connection.recv()
        self.process.join()
        code = self.process.exitcode or 0
        cause = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return PosetokError(f"the worker died ({cause}). Give it more memory, or fewer --workers")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()

    def _serve(self, work: Callable[[int], Any], connection: Connection) -> None:
        self.connection.close()  # so that the parent's death ends this worker too
        # Ctrl-C and SLURM's time warning reach every process; only the parent acts on them.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        with suppress(EOFError, ConnectionError):
            while True:
                connection.send(attempted(work, connection.recv()))
