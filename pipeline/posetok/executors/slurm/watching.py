"""Follows tasks until they leave the queue, and tells a late result from a lost one."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from posetok.executors.progress import Progress
from posetok.executors.slurm import reasons
from posetok.executors.slurm.array import ENDED
from posetok.executors.slurm.scheduler import LiveTask, SchedulerError, enforces_accounts
from posetok.store.atomic import despite_stale

log = logging.getLogger(__name__)

_LONGEST_POLL_S = 15
_SILENT_SCHEDULER_POLLS = 40
# Together they outlast the 60 s for which an NFS client caches a folder by default (acdirmax).
_SHORT_PAUSES_S, _LONG_PAUSES_S = (0, 1, 2), (4, 8, 16, 16, 16)


class StuckError(SchedulerError):
    """SLURM has accepted a job that it will never start."""

    def __init__(self, task: LiveTask, remedy: str) -> None:
        self.fact, self.remedy = f"job {task.array_id} cannot start ({task.reason})", remedy
        super().__init__(f"{self.fact}. Try again, and {remedy}")


def follow(
    look: Callable[[], list[LiveTask]], done: Callable[[], int], total: int, unit: str = "inputs"
) -> None:
    """Return once `look` finds no task. `done` counts towards `total`, to show the progress."""
    first_seen: dict[str, float] = {}
    with closing(Progress(total, unit)) as progress:
        for tasks in _polls(look):
            queued = [task for task in tasks if task.queued]
            for reason in sorted({task.reason for task in queued} - first_seen.keys()):
                first_seen[reason] = time.monotonic()
                if reason not in reasons.ORDINARY:
                    log.warning("SLURM is holding tasks back: %s", reason)
            if len(queued) < len(tasks):
                first_seen = dict.fromkeys(first_seen, time.monotonic())
            else:
                _stop_if_stuck(queued, first_seen)
            why = ", ".join(sorted({task.reason for task in queued} - {"None"}))
            note = f"{len(tasks) - len(queued)} tasks running, {len(queued)} queued"
            progress.show(done(), note + (why and f" ({why})"))


def _polls(look: Callable[[], list[LiveTask]]) -> Iterator[list[LiveTask]]:
    pause, silences = 1.0, 0
    while True:
        time.sleep(pause)
        pause = min(pause * 1.1, _LONGEST_POLL_S)
        try:
            tasks = look()
        except SchedulerError as error:
            if (silences := silences + 1) == _SILENT_SCHEDULER_POLLS:
                raise
            log.warning("%s; still waiting", error)
            continue
        if not tasks:
            return
        silences = 0
        yield tasks


def _stop_if_stuck(queued: list[LiveTask], first_seen: dict[str, float]) -> None:
    tasks = {task.reason: task for task in queued}
    for reason, task in tasks.items():
        remedy = reasons.remedy(reason, time.monotonic() - first_seen[reason])
        # Where accounts are not enforced, none is invalid, however long SLURM says so.
        if not remedy or (reason == "InvalidAccount" and not enforces_accounts(task.clusters)):
            return
    raise StuckError(task, remedy or "")


def look_again(missing: Callable[[], list[Path | None]]) -> None:
    """Give NFS time to show what tasks wrote. `missing` looks, and gives the owing tasks' logs."""
    for pause in (*_SHORT_PAUSES_S, *_LONG_PAUSES_S):
        time.sleep(pause)
        if not (task_logs := missing()):
            return
        if pause >= _SHORT_PAUSES_S[-1] and all(map(_was_cut_short, set(task_logs))):
            return
        if pause == _SHORT_PAUSES_S[-1]:
            log.info("some results are not visible from here yet; looking again for a minute")


def explain_loss(task_log: Path | None) -> str:
    if not task_log:
        return (
            "The first one's task left no log: it never started, or its node cannot see the folder"
        )
    tail = "".join(f"  | {line}" for line in _last_lines(task_log, 8)).rstrip()
    return f"The first one's log is {task_log}\n{tail or '  (empty: see slurm.setup)'}"


def _was_cut_short(task_log: Path | None) -> bool:
    return task_log is not None and not any(ENDED in line for line in _last_lines(task_log, 20))


def _last_lines(path: Path, count: int) -> list[str]:
    def read() -> list[str]:
        with suppress(FileNotFoundError), path.open(errors="replace") as file:
            return list(deque(file, maxlen=count))
        return []

    return despite_stale(read)
