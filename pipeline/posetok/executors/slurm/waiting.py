"""`--wait`: follow a run's jobs to the end, and resubmit what the cluster loses."""

import logging
import shlex
from pathlib import Path

from posetok.executors.slurm import submit as slurm
from posetok.executors.slurm.scheduler import SchedulerError
from posetok.executors.slurm.submissions import CANCELLED, Queue, load_submissions
from posetok.executors.slurm.watching import StuckError, explain_loss, follow, look_again
from posetok.run.audit.shard_state import ShardState, examine
from posetok.run.audit.survey import Survey
from posetok.run.state.files import names_in
from posetok.run.state.plan import Plan, load_plan
from posetok.run.state.receipts import receipt_path
from posetok.store.atomic import refresh
from posetok.wording import counted

log = logging.getLogger(__name__)


def wait_for(out: Path, plan: Plan) -> Survey:
    resubmits, cancel = plan.config.slurm.max_resubmits, f"posetok cancel {shlex.quote(str(out))}"
    try:
        while True:
            _follow(out, plan)
            queue = Queue(load_submissions(out), [])
            if any((s.folder(out) / CANCELLED).exists() for s in queue.submissions[-1:]):
                return Survey.take(out, load_plan(out))
            survey = _settled_survey(out, plan := load_plan(out), queue)
            if not (lost := [state.shard for state in survey.states if _is_lost(state)]):
                return survey
            cause = explain_loss(queue.last_log(out, lost[0].index))
            log.warning(
                "the tasks ended with %s unfinished. %s", counted(len(lost), "shard"), cause
            )
            if not resubmits:
                return survey
            resubmits -= 1
            log.info("resubmitted as job %s", slurm.submit(survey.job, lost))
    except StuckError as error:
        raise SchedulerError(f"{error.fact}. Run `{cancel}`, and {error.remedy}") from None
    except KeyboardInterrupt:
        log.warning("stopped waiting; the jobs keep running. `%s` stops them", cancel)
        raise


def _is_lost(state: ShardState) -> bool:
    # A failed input has a receipt; it would only fail again.
    return state.to_do and (not state.receipt or bool(state.inputs.uncompared_bytes))


def _follow(out: Path, plan: Plan) -> None:
    sizes = {receipt_path(out, shard.index).name: len(shard.members) for shard in plan.shards}

    def done() -> int:
        # From a listing: asking for a name that is not there makes NFS remember that it is not.
        return sum(sizes.get(name, 0) for name in names_in(receipt_path(out, 0).parent))

    follow(lambda: Queue.look(out).tasks, done, sum(sizes.values()))


def _settled_survey(out: Path, plan: Plan, queue: Queue) -> Survey:
    survey = Survey.take(out, plan)
    submitted = {index for submission in queue.submissions for index in submission.members}
    late = [s for s in survey.states if s.shard.index in submitted and _may_be_late(s)]
    if not late:
        return survey

    def missing() -> list[Path | None]:
        absent = (f.subject for state in late for f in state.findings if f.kind == "missing")
        for folder in {Path(path).parent for path in (str(receipt_path(out, 0)), *absent)}:
            refresh(folder)
        late[:] = filter(_may_be_late, [examine(survey.job, state.shard) for state in late])
        return [queue.last_log(out, state.shard.index) for state in late]

    look_again(missing)
    return Survey.take(out, plan)


def _may_be_late(state: ShardState) -> bool:
    """Unless its inputs explain it."""
    return _is_lost(state) and not any("input" in finding.kind for finding in state.findings)
