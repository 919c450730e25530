"""`posetok status`: receipts say what is done; heartbeats and the queue say what is alive."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from posetok.executors.slurm.scheduler import SchedulerError
from posetok.executors.slurm.submissions import Queue, load_submissions
from posetok.run.audit.summary import summarize
from posetok.run.audit.survey import Survey
from posetok.run.state.attempts import attempt_folders, is_in_flight
from posetok.run.state.files import state_path
from posetok.run.state.plan import load_plan
from posetok.store.atomic import refresh

SHARD_STATES = ("done", "failed", "running", "queued", "lost", "to_do")


def status(out: Path) -> dict[str, Any]:
    plan = load_plan(out)
    # The queue is read first, so that a task that ends meanwhile has its receipt read.
    try:
        queue, scheduler_error = Queue.look(out), None
    except SchedulerError as error:
        queue, scheduler_error = Queue(load_submissions(out), []), str(error)
    refresh(state_path(out, "receipts"))
    survey = Survey.take(out, plan, remember=True)
    submitted = {index for submission in queue.submissions for index in submission.members}

    shards, inputs, lost = Counter[str](), defaultdict[str, set[str]](set), []
    for state in survey.states:
        index = state.shard.index
        attempts = [] if state.whole else attempt_folders(out, index)
        uncommitted = all(finding.kind == "uncommitted" for finding in state.findings)
        if state.receipt and not state.receipt.failed:
            name = "done"
        elif task := queue.holder(state.shard):
            name = "queued" if task.queued else "running"
        elif any(map(is_in_flight, attempts)):
            name = "running"
        elif state.receipt:
            name = "failed"
        elif attempts or (index in submitted and not scheduler_error and uncommitted):
            name = "lost"
            log = queue.last_log(out, index)
            lost.append({"shard": index, "log": log and str(log)})
        else:
            name = "to_do"
        shards[name] += 1
        if not state.receipt and name != "to_do":
            inputs[name].update(member.id for member in state.shard.members)

    report = summarize(survey)
    report["inputs"] |= {name: len(inputs[name]) for name in ("running", "queued", "lost")}
    return report | {
        "shards": {"total": len(plan.shards)} | {name: shards[name] for name in SHARD_STATES},
        "lost": lost,
        "jobs": dict(
            Counter(
                f"{task.array_id} {task.state}" + (f" ({task.reason})" if task.queued else "")
                for task in queue.tasks
            )
        ),
        "scheduler_error": scheduler_error,
    }
