"""Does the work in SLURM job arrays, sent through submitit and followed until they end."""

import logging
import math
import os
import pickle
import re
import shlex
import shutil
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from posetok.errors import PosetokError, UsageError
from posetok.executors import local, queue
from posetok.executors.queue import LiveTask, Queue, SchedulerError, Submission
from posetok.run.config import Config, SlurmSettings
from posetok.run.plan import Job, Plan, Shard
from posetok.run.state import load_plan, names_in, numbered, publish_numbered, seal, state_path
from posetok.run.survey import Survey, examine
from posetok.run.worker import warm_up
from posetok.store.atomic import despite_stale, refresh, replacing
from posetok.store.blocks import STATE_FOLDER
from posetok.wording import counted

log = logging.getLogger(__name__)

# A task's last line, after which all that it made is on the server.
ENDED = "this task has done its work"
_DEFAULT_TASKS = 64
_OUR_OPTIONS = {"array", "job-name", "output", "error", "signal", "nodes", "ntasks", "time"}
_LONGEST_POLL_S = 15
_SILENT_SCHEDULER_POLLS = 40
# Together they outlast the 60 s for which an NFS client caches a folder by default (acdirmax).
_SHORT_PAUSES_S, _LONG_PAUSES_S = (0, 1, 2), (4, 8, 16, 16, 16)

_ANOTHER = "set another slurm.partition, slurm.account or slurm.qos"
# Reasons that stay until someone changes the job, and what to change. Limits on a user's or a
# group's total, such as QOSMaxCpuPerUserLimit and AssocGrpCpuLimit, clear as other jobs end.
# The names are those of https://slurm.schedmd.com/job_reason_codes.html.
_REMEDIES = {
    r"Partition(Config|TimeLimit)|MaxMemPerLimit|\w+Per(Job|Node)(Limit)?": (
        "ask for less time, memory or CPUs"
    ),
    r"QOSMin\w+": "ask for at least what the QOS requires, or set another slurm.qos",
    r"(Account|QOS)NotAllowed|Invalid(QOS|Account)|PartitionNodeLimit": _ANOTHER,
    # Some versions give the first two in words, with the partition's list after them.
    r"(Job's|uid).*(not.permitted|not.known|not.in.group).*": _ANOTHER,
    r"BadConstraints|ReservationDeleted": "ask for nodes that the partition has",
    r"DependencyNeverSatisfied": "drop the dependency, whose job has failed",
    r"JobHoldMaxRequeue|launch.failed.requeued.held": "ask the site why the job's launch fails",
}
# These also show on healthy jobs: the first on SLURM 23.11 until the backfill scheduler has seen
# the job, the second while nodes are down.
_PATIENCE_S = {"InvalidAccount": 900, "PartitionNodeLimit": 900}
_ORDINARY = {
    "None",
    "Priority",
    "Resources",
    "BeginTime",
    "JobArrayTaskLimit",
    "Cleaning",
    "Prolog",
}


def prepare(config: Config, out: Path, overwrite: bool = False) -> None:
    """Refuse what SLURM would accept and then never run, or run with no log."""
    queue.require_slurm("sbatch", "srun", "squeue")
    settings, logs = config.slurm, str(config.slurm.log_dir or out)
    if "%" in logs or "\\" in logs or not logs.isprintable():
        raise UsageError(
            f"SLURM cannot write logs under {logs!r}, as it holds %, \\ or a control character. "
            "Use another --output-dir, or --set slurm.log_dir=FOLDER"
        )
    listing = queue.ask("sinfo", _clusters(settings), "-h", "-e", "--all", "-o", "%P %c")
    wanted = (settings.partition or os.getenv("SBATCH_PARTITION") or "*").split(",")
    rows = re.findall(r"^(\S+?)(\*?) (\d+)\+?\s*$", listing, re.MULTILINE)  # * marks the default
    sizes = [int(cpus) for name, mark, cpus in rows if name in wanted or mark in wanted]
    if sizes and settings.cpus_per_task > max(sizes):
        raise UsageError(
            f"slurm.cpus_per_task is {settings.cpus_per_task}, but the partition's largest node "
            f"has {max(sizes)} CPUs, so the job would never start. Lower it"
        )
    local.prepare(config, out, overwrite)


def preview(job: Job, shards: list[Shard]) -> list[str]:
    limit = sys.maxsize
    with suppress(SchedulerError):
        limit = _array_limit(job.config.slurm)
    array, submission, tasks = _submission(job, _next_number(job.out), shards, limit)
    lines = (f"task {i}: shards {' '.join(map(str, t))}" for i, t in enumerate(submission.tasks))
    return [*lines, "", array.script(len(tasks))]


def run(before: Survey, shards: list[Shard]) -> Survey | str:
    out, job_id = before.job.out, submit(before.job, shards)
    alive = job_id or Queue(out).look().job_ids
    if before.job.config.run.wait:
        log.info("waiting for job %s; Ctrl-C leaves it running", alive)
        return wait_for(out, before.plan)
    held = f"Nothing submitted: job {alive} already has the unfinished shards"
    hints = (
        f"  posetok {name} {shlex.quote(str(out))}"
        for name in ("status", "check", "retry", "cancel")
    )
    return "\n".join([f"Submitted job {job_id}" if job_id else held, *hints])


def submit(job: Job, shards: list[Shard]) -> str | None:
    """Submit the shards that no live task holds. Returns the job id, if there were any."""
    warm_up(job)
    limit, parent = _array_limit(job.config.slurm), state_path(job.out, "jobs")
    while True:
        number, jobs = _next_number(job.out), Queue.settled(job.out)
        if not (free := [s for s in shards if not jobs.holder(s) and examine(job, s).to_do]):
            return None
        array, submission, tasks = _submission(job, number, free, limit)
        # Of two launchers at once, one gets this number; the other then sees its job.
        if not publish_numbered(parent, number, {queue.RECORD: seal(submission)}):
            continue
        try:
            job_id = array.send([Task(partial(_do_shards, job, own)) for own in tasks])
        except SchedulerError as error:
            for folder in (array.log_dir, parent / str(number)):
                shutil.rmtree(folder, ignore_errors=True)
            limit = _fewer_tasks(error, len(tasks))
            continue
        (parent / str(number) / queue.ACCEPTED).write_text(job_id)
        log.info("%s in %s", counted(len(free), "shard"), counted(len(tasks), "task"))
        return job_id


def _next_number(out: Path) -> int:
    return max(numbered(state_path(out, "jobs")), default=0) + 1


def _submission(
    job: Job, number: int, shards: list[Shard], limit: int
) -> tuple["Array", Submission, list[list[Shard]]]:
    settings, name = job.config.slurm, _new_name()
    by_size = sorted(shards, key=lambda shard: -sum(member.size for member in shard.members))
    tasks = _dealt(by_size, settings, limit)
    logs = str(settings.log_dir / name) if settings.log_dir else f"{STATE_FOLDER}/jobs/{number}"
    members = {shard.index: queue.members_digest(shard) for shard in shards}
    indices = [[shard.index for shard in task] for task in tasks]
    submission = Submission(number, name, indices, members, logs, _clusters(settings))
    return Array(settings, name, job.out / logs), submission, tasks


def _do_shards(job: Job, shards: list[Shard]) -> None:
    path = submitit.JobEnvironment().paths.stdout
    job = replace(job, log=str(path.relative_to(job.out) if path.is_relative_to(job.out) else path))
    local.run_shards(job, shards, _workers(job.config))
    states = [examine(job, shard) for shard in shards]
    for failure in (failure for state in states for failure in state.failures):
        log.error("%s: %s", failure.member.path, failure.message)
    if not any(state.faults for state in states):
        log.info(ENDED)
    if bad := [state.shard.index for state in states if not state.whole]:
        sys.exit(f"shards {bad} are unfinished or have failed inputs")


def wait_for(out: Path, plan: Plan) -> Survey:
    """Follow a run's jobs to the end, and resubmit what the cluster loses."""
    resubmits, cancel = plan.config.slurm.max_resubmits, f"posetok cancel {shlex.quote(str(out))}"

    def committed() -> int:
        # From a listing: asking for a name that is not there makes NFS remember that it is not.
        return sum(name.endswith(".json") for name in names_in(state_path(out, "receipts")))

    try:
        while True:
            follow(lambda: Queue(out).look().tasks, committed, len(plan.shards), f"Run `{cancel}`")
            jobs, plan = Queue(out), load_plan(out)
            if (jobs.newest / queue.CANCELLED).exists():
                return Survey.take(out, plan)
            survey = _settled_survey(plan, jobs)
            # A failed input has a receipt; it would only fail again.
            if lost := [state.shard for state in survey.states if state.to_do and state.faults]:
                what, cause = counted(len(lost), "shard"), _explain_loss(jobs.last_log(lost[0]))
                log.warning("the tasks ended with %s unfinished. %s", what, cause)
            if not lost or (resubmits := resubmits - 1) < 0:
                return survey
            log.info("resubmitted as job %s", submit(survey.job, lost))
    except KeyboardInterrupt:
        log.warning("stopped waiting; the jobs keep running. `%s` stops them", cancel)
        raise


def _settled_survey(plan: Plan, jobs: Queue) -> Survey:
    survey = Survey.take(jobs.out, plan)
    late = [state for state in survey.states if state.faults and jobs.was_given(state.shard)]

    def owing() -> list[Path | None]:
        absent = (fault.subject for s in late for fault in s.faults if fault.kind == "missing")
        for folder in {state_path(jobs.out, "receipts"), *(Path(path).parent for path in absent)}:
            refresh(folder)
        states = (examine(survey.job, state.shard) for state in late)
        # A changed input explains it.
        late[:] = (s for s in states if s.to_do and s.faults and "input" not in s.faults[0].kind)
        return [jobs.last_log(state.shard) for state in late]

    if not late:
        return survey
    _look_again(owing)
    return Survey.take(jobs.out, plan)


def map_items(
    config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[Any]:
    """Each result is a file, so a requeued task goes on where it stopped."""
    prepare(config, out)
    settings, name = config.slurm, _new_name()
    array = Array(settings, name, (settings.log_dir or state_path(out, "jobs")) / name)
    (results := array.log_dir / "results").mkdir(parents=True)
    work, litter = partial(_do_items, config, results, function), array.log_dir
    try:
        for _ in range(1 + settings.max_resubmits):
            if not (owing := _map_once(array, work, items, results)):
                break
            log.warning("%s did not come back", counted(len(owing), "result"))
        else:
            litter = results
            raise PosetokError(f"the tasks ended with work undone. {_explain_loss(owing[0])}")
        for place in range(len(items)):
            yield local.unwrapped(pickle.loads(despite_stale((results / str(place)).read_bytes)))
    finally:
        with suppress(SchedulerError):  # Nobody else would collect their results.
            queue.cancel_jobs(name, _clusters(settings))
        shutil.rmtree(litter, ignore_errors=True)


def _map_once(
    array: "Array", work: Callable[[dict[int, Any]], None], items: Sequence[Any], results: Path
) -> list[Path | None]:
    """Run the items that have no result. For each that still has none, gives its task's log."""
    if not (to_do := sorted(set(range(len(items))).difference(numbered(results)))):
        return []
    limit, job_id = _array_limit(array.settings), ""
    while not job_id:
        tasks = _dealt(to_do, array.settings, limit)
        try:
            job_id = array.send([Task(partial(work, {i: items[i] for i in own})) for own in tasks])
        except SchedulerError as error:
            limit = _fewer_tasks(error, len(tasks))
    log.info("waiting for job %s, of %s; Ctrl-C cancels it", job_id, counted(len(tasks), "task"))
    look = partial(queue.live_tasks, [array.name], _clusters(array.settings))
    follow(look, lambda: len(numbered(results)), len(items), "Try again")

    def owing() -> list[Path | None]:
        done = set(numbered(results))
        late = (task for task, own in enumerate(tasks) for place in own if place not in done)
        return [queue.task_log(array.log_dir, job_id, task, len(tasks)) for task in late]

    return _look_again(owing)


def _do_items(
    config: Config, results: Path, function: Callable[[Any], Any], items: dict[int, Any]
) -> None:
    to_do = sorted(items.keys() - numbered(results))

    def store(place: int) -> None:
        result = local.attempted(function, items[to_do[place]])
        with replacing(results / str(to_do[place])) as temporary:
            temporary.write_bytes(pickle.dumps(result))

    for _, error in list(local.as_completed(store, len(to_do), _workers(config))):
        local.unwrapped(error)
    log.info(ENDED)


@dataclass
class Task(submitit.helpers.Checkpointable):  # Only these are requeued at the time limit.
    work: Callable[[], None]

    def __call__(self) -> None:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
        self.work()


@dataclass(frozen=True)
class Array:
    settings: SlurmSettings
    name: str
    log_dir: Path

    def send(self, tasks: Sequence[Task]) -> str:
        """Returns the job id."""
        settings, parameters = self.settings, self._parameters(len(tasks))
        executor = submitit.SlurmExecutor(self.log_dir, settings.max_requeues, python=self._python)
        executor.update_parameters(**parameters)
        given = [name for name, value in parameters.items() if value]
        try:
            with queue.clean_environment([*given, *settings.sbatch]):
                return str(executor.submit_array(tasks)[0].job_id).partition("_")[0]
        except FailedJobError as error:
            reasons = "\n".join(dict.fromkeys(str(error).strip().splitlines()))
            raise SchedulerError(f"sbatch refused the job:\n{reasons}") from None

    def script(self, tasks: int) -> str:
        # submitit has no public way to show a script without sending it. Only --dry-run needs
        # this, and a test compares the result with what `send` hands to sbatch.
        from submitit.slurm.slurm import _make_sbatch_string

        command = f"{self._python} -u -m submitit.core._submit {shlex.quote(str(self.log_dir))}"
        count = tasks if tasks > 1 else None
        return _make_sbatch_string(
            command, self.log_dir, map_count=count, **self._parameters(tasks)
        )

    @property
    def _python(self) -> str:
        # Without srun, Python must replace the batch shell to get its signals. -P keeps the user's
        # own modules in the working folder from shadowing any. A node's locale may not be UTF-8.
        return f"{'' if self.settings.srun else 'exec '}{shlex.quote(sys.executable)} -X utf8 -P"

    def _parameters(self, tasks: int) -> dict[str, Any]:
        settings, cpus = self.settings, self.settings.cpus_per_task
        extra = {key.replace("_", "-"): value for key, value in settings.sbatch.items()}
        if clash := extra.keys() & _OUR_OPTIONS:
            raise UsageError(f"slurm.sbatch cannot set {min(clash)}; posetok sets it from [slurm]")
        warning_s = min(60, 5 * settings.time)
        ours = {"requeue": True, "signal": f"{'' if settings.srun else 'B:'}USR2@{warning_s}"}
        has_mem = any(key.startswith("mem") for key in extra)
        same = {"partition", "account", "qos", "time", "cpus_per_task", "setup"}
        return settings.model_dump(mode="json", include=same) | {
            "job_name": self.name,
            "ntasks_per_node": 1,
            "mem": settings.mem or (None if has_mem else f"{cpus}G"),
            "array_parallelism": settings.throttle or tasks,
            "use_srun": settings.srun,
            "srun_args": [f"--cpus-per-task={cpus}"],  # Some versions do not pass it on.
            "stderr_to_stdout": True,
            "wckey": None,
            "additional_parameters": {k: v for k, v in (ours | extra).items() if v is not False},
        }


def _new_name() -> str:
    return f"posetok-{uuid.uuid4().hex[:8]}"


def _workers(config: Config) -> int:
    return config.run.workers or int(os.getenv("SLURM_CPUS_PER_TASK") or config.slurm.cpus_per_task)


def _dealt(items: list[Any], settings: SlurmSettings, limit: int) -> list[list[Any]]:
    """Each task's items, dealt like cards."""
    wanted = settings.tasks or min(_DEFAULT_TASKS, math.ceil(len(items) / settings.cpus_per_task))
    count = min(wanted, limit, len(items))
    return [items[task::count] for task in range(count)]


def _fewer_tasks(refusal: SchedulerError, tasks: int) -> int:
    """The site's limit on submitted jobs may let a smaller array through. Raises any other."""
    if "MaxSubmitJob" not in str(refusal) or tasks == 1:
        raise refusal
    log.info("the site's limit on submitted jobs refuses %d tasks", tasks)
    return tasks // 2


def _clusters(settings: SlurmSettings) -> str:
    """Where sbatch will send the job, if that is not the usual cluster."""
    named = settings.sbatch.get("clusters") or settings.sbatch.get("cluster")
    return str(named or os.getenv("SLURM_CLUSTERS", ""))


def _site_config(clusters: str) -> str:
    # scontrol takes one cluster at a time, and not "all".
    names = ["" if name == "all" else name for name in clusters.split(",")]
    return "".join(queue.ask("scontrol", name, "show", "config") for name in names)


def _array_limit(settings: SlurmSettings) -> int:
    site = _site_config(_clusters(settings))
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", site)
    return max(1, min(map(int, limits), default=1000))


def follow(
    look: Callable[[], list[LiveTask]], done: Callable[[], int], total: int, if_stuck: str
) -> None:
    """Return once `look` finds no task. `done` counts the shards or parts, to show the progress."""
    first_seen: dict[str, float] = {}
    with local.progress(total, "shards") as report:
        for tasks in _polls(look):
            now, queued = time.monotonic(), [task for task in tasks if task.queued]
            reasons = {task.reason: task for task in queued}
            for reason in sorted(reasons.keys() - first_seen.keys() - _ORDINARY):
                log.warning("SLURM is holding tasks back: %s", reason)
            running = len(tasks) - len(queued)
            # A reason's clock runs only while no task does.
            first_seen = dict.fromkeys([*first_seen, *reasons], now) | (
                {} if running else first_seen
            )
            remedies = [_remedy(task, now - first_seen[why]) for why, task in reasons.items()]
            if not running and all(remedies):
                stuck = f"job {queued[0].array_id} cannot start ({queued[0].reason})"
                raise SchedulerError(f"{stuck}. {if_stuck}, and {remedies[0]}")
            why = ", ".join(sorted(reasons.keys() - {"None"}))
            report(done(), f"{running} tasks running, {len(queued)} queued{why and f' ({why})'}")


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


def _remedy(task: LiveTask, lasted_s: float) -> str:
    """What the user must do, or "" if waiting may be enough."""
    if lasted_s < _PATIENCE_S.get(task.reason, 0):
        return ""
    # Where accounts are not enforced, none is invalid, however long SLURM says so.
    enforced = r"AccountingStorageEnforce\s*= .*associations"
    if task.reason == "InvalidAccount" and not re.search(enforced, _site_config(task.clusters)):
        return ""
    return next((cure for why, cure in _REMEDIES.items() if re.fullmatch(why, task.reason)), "")


def _look_again(owing: Callable[[], list[Path | None]]) -> list[Path | None]:
    """Give NFS time to show what tasks wrote. `owing` looks, and gives the late tasks' logs."""
    for pause in (*_SHORT_PAUSES_S, *_LONG_PAUSES_S):
        time.sleep(pause)
        logs, has_waited = owing(), pause >= _SHORT_PAUSES_S[-1]
        if not logs or (has_waited and all(p and ENDED not in _tail(p, 20) for p in set(logs))):
            break
        if pause == _SHORT_PAUSES_S[-1]:
            log.info("some results are not visible from here yet; looking again for a minute")
    return logs


def _explain_loss(path: Path | None) -> str:
    if not path:
        return "The first one has no log: it never started, or its node cannot see the folder"
    return f"The first one's log is {path}\n{_tail(path, 8) or '  (empty: see slurm.setup)'}"


def _tail(path: Path, lines: int) -> str:
    def read() -> str:
        with suppress(FileNotFoundError), path.open(errors="replace") as file:
            return "".join(f"  | {line}" for line in deque(file, maxlen=lines)).rstrip()
        return ""

    return despite_stale(read)
