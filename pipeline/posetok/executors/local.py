"""Does the work on this machine, in forked workers that are handed one item at a time."""

import errno
import gc
import logging
import math
import os
import resource
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal, TypeVar

from posetok.errors import PosetokError
from posetok.executors.queue import live_jobs
from posetok.run.config import Config
from posetok.run.launch import ArrayShare
from posetok.run.plan import Job, Shard
from posetok.run.state import ShardFiles
from posetok.run.survey import Survey
from posetok.run.worker import FORK, bring_up_to_date, cause_of_death, warm_up
from posetok.store.atomic import despite_stale
from posetok.wording import counted

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
Ending = Literal["committed", "gave up", "cannot write"]

_LOG_EVERY_S = 10


class Local:
    def prepare(self, config: Config, out: Path) -> ArrayShare | None:
        return ArrayShare.from_environment() if config.run.array_share else None

    def preview(self, job: Job, shards: list[Shard]) -> str:
        return ""

    def run(self, before: Survey, shards: list[Shard]) -> Survey:
        job = before.job
        workers = min(job.config.run.workers or usable_cpus(), len(shards))
        to_do = f"{counted(len(shards), 'shard')} of {len(before.states)}"
        log.info("%s to do, on %s", to_do, counted(workers, "worker"))
        run_shards(job, shards, workers)
        after = Survey.take(job.out, before.plan, [state.shard for state in before.states])
        return replace(after, is_partial=before.is_partial)

    def map(
        self, config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterator[Any]:
        return in_order(function, items, config.run.workers or usable_cpus())

    def live_jobs(self, out: Path) -> str:
        return live_jobs(out)  # An earlier command may have submitted some.


def run_shards(job: Job, shards: list[Shard], workers: int) -> None:
    """Raises if the output cannot be written. Receipts tell the rest."""
    warm_up(job)
    # A place for each shard, as a lock would outlive a worker that is killed.
    videos = FORK.RawArray("q", len(shards))

    def attempt(place: int) -> Ending:
        def count_video() -> None:
            videos[place] += 1

        try:
            despite_stale(lambda: bring_up_to_date(job, shards[place], count_video))
        except (OSError, PosetokError) as error:
            log.error("shard %d: %s", shards[place].index, error)
            lasting = isinstance(error, OSError) and error.errno != errno.ESTALE
            return "cannot write" if lasting else "gave up"
        return "committed"

    def tidy(place: int, pid: int | None) -> None:
        ShardFiles(job.out, shards[place].index).discard_attempt_of(pid)

    def show() -> None:
        progress.show(done, f"{counted(sum(videos), 'video')} read")

    done = 0
    endings = as_completed(attempt, range(len(shards)), workers, tidy, show)
    with closing(Progress(len(shards))) as progress, closing(endings):
        for place, ending in endings:
            if isinstance(ending, Death):
                log.error(
                    "the worker of shard %d died (%s). The next run of this command isolates any "
                    "input that causes this",
                    *(shards[place].index, ending.cause),
                )
            elif ending == "cannot write":
                raise PosetokError(
                    f"stopped, as {job.out} cannot be written. Check the free space, quota "
                    "and permissions, then run the command again; finished shards are kept"
                )
            done += ending == "committed"
            show()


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


class Progress:
    """A bar on a terminal; now and then a plain line in a log."""

    def __init__(self, total: int, unit: str = "shards") -> None:
        self._total, self._unit = total, unit
        self._logged_at = time.monotonic()
        self._logged: tuple[int, str] | None = None
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # Its thread would not survive the workers' forks.
            self._bar = tqdm(total=total, unit=f" {unit}", leave=False, dynamic_ncols=True)

    def show(self, done: int, note: str = "") -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
            self._bar.set_postfix_str(note)
        elif (done, note) != self._logged:
            due = time.monotonic() - self._logged_at >= _LOG_EVERY_S
            if due or done == self._total:
                log.info("%d of %d %s%s", done, self._total, self._unit, note and f"; {note}")
                self._logged_at, self._logged = time.monotonic(), (done, note)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@dataclass(frozen=True)
class Death:
    cause: str


@dataclass(frozen=True)
class Outcome:
    """What a call returned or raised, on its way to another process."""

    value: Any = None
    error: Exception | None = None

    @classmethod
    def of(cls, function: Callable[[Item], Any], item: Item) -> "Outcome":
        try:
            return cls(function(item))
        except Exception as error:  # noqa: BLE001  (`unwrap` raises it again)
            error.add_note(f"In the worker:\n{traceback.format_exc()}")
            return cls(error=error)

    def unwrap(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def in_order(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[Result]:
    """As `map`. A result that comes early is held in memory, so keep results small."""
    if min(workers, len(items)) < 2:
        yield from map(function, items)
        return
    early: dict[int, Outcome] = {}
    due = 0
    with closing(as_completed(partial(Outcome.of, function), items, workers)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, Death):
                raise PosetokError(
                    f"a worker died ({outcome.cause}). If memory ran out, give fewer --workers"
                )
            early[index] = outcome
            while due in early:
                yield early.pop(due).unwrap()
                due += 1


def as_completed(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int,
    on_stop: Callable[[Item, int | None], None] = lambda item, pid: None,
    on_pause: Callable[[], None] = lambda: None,
) -> Generator[tuple[int, Result | Death], None, None]:
    """Each item's index and result. Closing it kills the busy workers, and tells `on_stop`."""
    _prepare_to_fork(workers)
    waiting = deque(range(len(items)))
    busy: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                busy.append(_Worker(lambda index: function(items[index]), waiting.popleft()))
            # The timeout is for a dead worker whose own child still holds its connection.
            ready = wait([worker.connection for worker in busy], timeout=1)
            if not ready:
                on_pause()
            for worker in [w for w in busy if w.connection in ready or not (ready or w.alive)]:
                result = worker.result()
                yield worker.index, result
                if waiting and not isinstance(result, Death):
                    worker.take(waiting.popleft())
                else:
                    busy.remove(worker)
                    worker.stop()
    finally:
        for worker in busy:
            worker.stop()
            on_stop(items[worker.index], worker.process.pid)


def _prepare_to_fork(workers: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 3 * workers + 256):
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    # After freeing a block this large, glibc keeps each batch's memory for the next.
    bytes(30 * 2**20)
    gc.freeze()


class _Worker:
    def __init__(self, work: Callable[[int], Any], index: int) -> None:
        self.connection, theirs = FORK.Pipe()
        self.process = FORK.Process(target=_serve, args=(work, theirs, self.connection))
        self.process.start()
        theirs.close()
        self.take(index)

    @property
    def alive(self) -> bool:
        return self.process.is_alive()

    def take(self, index: int) -> None:
        self.index = index
        with suppress(ConnectionError):  # `result` will find it dead.
            self.connection.send(index)

    def result(self) -> Any:
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return self.connection.recv()
        self.process.join()
        return Death(cause_of_death(self.process))

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def _serve(work: Callable[[int], Any], connection: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that the parent's death ends this worker too
    # Ctrl-C and SLURM's time warning reach every process; only the parent acts on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(work(connection.recv()))
