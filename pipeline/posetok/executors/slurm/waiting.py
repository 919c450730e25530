"""`--wait`: follow a run's jobs to the end, and resubmit what the cluster loses."""

import logging
import time
from collections import deque
from contextlib import closing
from pathlib import Path

from posetok.executors.progress import Progress
from posetok.executors.slurm import submit as slurm
from posetok.executors.slurm.scheduler import SchedulerError
from posetok.executors.slurm.submissions import CANCELLED, Queue
from posetok.run.audit.survey import Survey
from posetok.run.state.plan import Plan, load_plan
from posetok.run.state.receipts import receipt_path
from posetok.wording import counted

log = logging.getLogger(__name__)

_LONGEST_POLL_S = 15
_SILENT_SCHEDULER_POLLS = 40


def wait_for(out: Path, plan: Plan) -> Survey:
    resubmits = plan.config.slurm.max_resubmits
    try:
        while True:
            queue = _follow(out, plan)
            survey = Survey.take(out, plan := load_plan(out))
            # A failed input has a receipt; it would only fail again.
            lost = [state.shard for state in survey.states if not state.receipt]
            cancelled = any((s.folder(out) / CANCELLED).exists() for s in queue.submissions[-1:])
            if lost and not cancelled:
                _explain_loss(queue.last_log(out, lost[0].index), len(lost))
            if not lost or cancelled or not resubmits:
                return survey
            resubmits -= 1
            log.info("resubmitted as job %s", slurm.submit(survey.job, lost))
    except KeyboardInterrupt:
        log.warning("stopped waiting; the jobs keep running. `posetok cancel %s` stops them", out)
        raise


def _explain_loss(task_log: Path | None, shards: int) -> None:
    cause = "The first one's task left no log: it never started, or its node cannot see the folder"
    if task_log:
        with task_log.open(errors="replace") as file:
            tail = "".join(f"  | {line}" for line in deque(file, maxlen=8)).rstrip()
        cause = f"The first one's log is {task_log}\n{tail or '  (empty: see slurm.setup)'}"
    log.warning("the tasks ended with %s unfinished. %s", counted(shards, "shard"), cause)


def _follow(out: Path, plan: Plan) -> Queue:
    pause, silences = 1.0, 0
    with closing(Progress(sum(len(shard.members) for shard in plan.shards))) as progress:
        while True:
            time.sleep(pause)
            pause = min(pause * 1.1, _LONGEST_POLL_S)
            try:
                queue = Queue.look(out)
            except SchedulerError as error:
                if (silences := silences + 1) == _SILENT_SCHEDULER_POLLS:
                    raise
                log.warning("%s; still waiting", error)
                continue
            silences = 0
            if not queue.tasks:
                return queue
            if all(task.never_starts for task in queue.tasks):
                raise SchedulerError(
                    f"job {queue.job_ids()} cannot start ({queue.tasks[0].reason}). "
                    f"Run `posetok cancel {out}`, and ask for less time, memory or CPUs"
                )
            done = sum(len(s.members) for s in plan.shards if receipt_path(out, s.index).exists())
            queued = sum(task.queued for task in queue.tasks)
            progress.show(done, f"{len(queue.tasks) - queued} tasks running, {queued} queued")
