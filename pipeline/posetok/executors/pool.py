"""Forked workers. Each is handed one item at a time, so a death names its item."""

import gc
import resource
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from posetok.errors import PosetokError
from posetok.run.worker.catch_up import FORK, cause_of_death

Item = TypeVar("Item")
Result = TypeVar("Result")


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
