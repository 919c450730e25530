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
import tomllib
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

from posetok.errors import PosetokError, UsageError, counted
from posetok.executors import local, queue
from posetok.executors.queue import LiveTask, Queue, SchedulerError, Submission
from posetok.run.config import Config, SlurmSettings
from posetok.run.plan import Job, Shard
from posetok.run.state import load_plan, names_in, numbered, publish_numbered, seal, state_path
from posetok.run.survey import Survey, examine
from posetok.run.worker import warm_up
from posetok.store.blocks import STATE_FOLDER
from posetok.store.output import despite_stale, refresh, replacing

log = logging.getLogger(__name__)

# A task's last line, after which all that it made is on the server.
ENDED = "this task has done its work"
_DEFAULT_TASKS = 64
_OUR_OPTIONS = {"array", "job-name", "output", "error", "signal", "nodes", "ntasks", "time"}
_LONGEST_POLL_S = 15
_SILENT_SCHEDULER_POLLS = 40
# Together they outlast the 60 s for which an NFS client caches a folder by default (acdirmax).
_SHORT_PAUSES_S, _LONG_PAUSES_S = (0, 1, 2), (4, 8, 16, 16, 16)
_REASONS = tomllib.loads(Path(__file__).with_name("reasons.toml").read_text("utf-8"))

# Shards or other work, each by its number, with a digest of what it holds.
Pieces = dict[int, str]


@dataclass
class Task(submitit.helpers.Checkpointable):  # Only these are requeued at the time limit.
    work: Callable[[], None]

    def __call__(self) -> None:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
        self.work()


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
    arrays, limit = Arrays(job.out, job.config.slurm), sys.maxsize
    with suppress(SchedulerError):
        limit = arrays.limit()
    submission = arrays.submission(arrays.next_number(), _pieces(shards), limit)
    lines = (f"task {i}: shards {' '.join(map(str, t))}" for i, t in enumerate(submission.tasks))
    return [*lines, "", arrays.script(submission)]


def run(before: Survey, shards: list[Shard]) -> Survey | str:
    job, out, where = before.job, before.job.out, shlex.quote(str(before.job.out))
    arrays, receipts = Arrays(out, job.config.slurm), state_path(out, "receipts")

    def task(indices: list[int]) -> Task:
        return Task(partial(_do_shards, job, [before.plan.shards[index] for index in indices]))

    def owing() -> Pieces:
        """Narrows `shards` to those that the tasks seem to have left undone."""
        refresh(receipts)
        planned = load_plan(out).shards  # A later command may have changed some, and taken them.
        states = (examine(job, s) for s in shards if s in planned[s.index : s.index + 1])
        # A failed input has a receipt; it would only fail again.
        lost = [state for state in states if state.to_do and state.faults]
        absent = (f.subject for state in lost for f in state.faults if f.kind == "missing")
        for folder in {Path(path).parent for path in absent}:
            refresh(folder)
        shards[:] = (state.shard for state in lost)
        return _pieces(shards)

    warm_up(job)
    job_id = arrays.submit(_pieces(shards), task)
    alive = job_id or Queue(out).look().job_ids
    if not job.config.run.wait:
        held = f"Nothing submitted: job {alive} already has the unfinished shards"
        hints = (f"\n  posetok {name} {where}" for name in ("status", "check", "retry", "cancel"))
        return (f"Submitted job {job_id}" if job_id else held) + "".join(hints)
    log.info("waiting for job %s; Ctrl-C leaves it running", alive)
    try:
        arrays.wait(receipts, len(before.plan.shards), owing, task)
    except (KeyboardInterrupt, SchedulerError):
        log.warning("stopped waiting; the jobs keep running. `posetok cancel %s` stops them", where)
        raise
    return Survey.take(out, load_plan(out))


def _pieces(shards: list[Shard]) -> Pieces:
    by_size = sorted(shards, key=lambda shard: -sum(member.size for member in shard.members))
    return {shard.index: queue.members_digest(shard) for shard in by_size}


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


def map_items(
    config: Config, out: Path, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[Any]:
    """Each result is a file, so a requeued task goes on where it stopped."""
    prepare(config, out)
    folder = (config.slurm.log_dir or state_path(out, "jobs")) / _new_name()
    arrays = Arrays(folder, config.slurm.model_copy(update={"log_dir": None}))
    (results := folder / "results").mkdir(parents=True)

    def task(places: list[int]) -> Task:
        return Task(partial(_do_items, config, results, function, {i: items[i] for i in places}))

    def owing() -> Pieces:
        return dict.fromkeys(sorted(set(range(len(items))).difference(numbered(results))), "")

    try:
        if job_id := arrays.submit(owing(), task):
            log.info("waiting for job %s; Ctrl-C cancels it", job_id)
            arrays.wait(results, len(items), owing, task)
        if undone := owing():
            folder = results  # The logs stay.
            raise PosetokError(f"{counted(len(undone), 'result')} did not come back")
        for place in range(len(items)):
            yield local.unwrapped(pickle.loads(despite_stale((results / str(place)).read_bytes)))
    finally:
        with suppress(SchedulerError):  # Nobody else would collect their results.
            queue.cancel(arrays.out)
        shutil.rmtree(folder, ignore_errors=True)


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


@dataclass(frozen=True)
class Arrays:
    """Sends numbered pieces of work to SLURM, and keeps a record of them in the state of `out`."""

    out: Path
    settings: SlurmSettings

    def submit(self, pieces: Pieces, task: Callable[[list[int]], Task]) -> str | None:
        """Submit those that no live task holds. Returns the job id, if there were any."""
        limit = self.limit()
        while True:
            number, jobs = self.next_number(), Queue.settled(self.out)
            if not (free := dict(piece for piece in pieces.items() if piece not in jobs.holders)):
                return None
            submission, folder = self.submission(number, free, limit), jobs.folder / str(number)
            # Of two launchers at once, one gets this number; the other then sees its job.
            if not publish_numbered(jobs.folder, number, {queue.RECORD: seal(submission)}):
                continue
            tasks = list(map(task, submission.tasks))
            try:
                (folder / queue.ACCEPTED).write_text(job_id := self.send(submission, tasks))
            except FailedJobError as error:
                for each in (self.out / submission.log_dir, folder):
                    shutil.rmtree(each, ignore_errors=True)
                if "MaxSubmitJob" not in str(error) or not (limit := len(tasks) // 2):
                    reasons = "\n".join(dict.fromkeys(str(error).strip().splitlines()))
                    raise SchedulerError(f"sbatch refused the job:\n{reasons}") from None
                log.info("the site's limit on submitted jobs refuses %d tasks", len(tasks))
            else:
                log.info("%s in %s", counted(len(free), "shard"), counted(len(tasks), "task"))
                return job_id

    def wait(
        self, done: Path, total: int, owing: Callable[[], Pieces], task: Callable[[list[int]], Task]
    ) -> None:
        """Follow the jobs, and resubmit what is lost. Each piece leaves a file in `done`."""
        for resubmits in range(self.settings.max_resubmits, -1, -1):
            follow(self.out, done, total)
            jobs = Queue(self.out)
            if (jobs.newest / queue.CANCELLED).exists() or not (lost := _look_again(jobs, owing)):
                return
            cause = "has no log: it never started, or its node cannot see the folder"
            if path := jobs.last_log(min(lost)):
                cause = f"has the log {path}\n{_tail(path, 8) or '  (empty: see slurm.setup)'}"
            log.warning("the tasks left %s unfinished. One %s", counted(len(lost), "shard"), cause)
            if resubmits:
                log.info("resubmitted as job %s", self.submit(lost, task))

    def limit(self) -> int:
        site = _site_config(_clusters(self.settings))
        limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", site)
        return max(1, min(map(int, limits), default=1000))

    def next_number(self) -> int:
        return max(numbered(state_path(self.out, "jobs")), default=0) + 1

    def submission(self, number: int, pieces: Pieces, limit: int) -> Submission:
        """The pieces are dealt like cards."""
        settings, name = self.settings, _new_name()
        enough = min(_DEFAULT_TASKS, math.ceil(len(pieces) / settings.cpus_per_task))
        count = min(settings.tasks or enough, limit, len(pieces))
        tasks = [list(pieces)[task::count] for task in range(count)]
        logs = str(settings.log_dir / name) if settings.log_dir else f"{STATE_FOLDER}/jobs/{number}"
        return Submission(number, name, tasks, pieces, logs, _clusters(settings))

    def send(self, submission: Submission, tasks: list[Task]) -> str:
        """Returns the job id."""
        logs, parameters = self.out / submission.log_dir, self._parameters(submission)
        executor = submitit.SlurmExecutor(logs, self.settings.max_requeues, python=self._python)
        executor.update_parameters(**parameters)
        given = [name for name, value in parameters.items() if value]
        with queue.clean_environment([*given, *self.settings.sbatch]):
            return str(executor.submit_array(tasks)[0].job_id).partition("_")[0]

    def script(self, submission: Submission) -> str:
        # submitit has no public way to show a script without sending it. Only --dry-run needs
        # this, and a test compares the result with what `send` hands to sbatch.
        from submitit.slurm.slurm import _make_sbatch_string

        logs, parameters = self.out / submission.log_dir, self._parameters(submission)
        parameters["map_count"] = len(submission.tasks) if submission.tasks[1:] else None
        command = f"{self._python} -u -m submitit.core._submit {shlex.quote(str(logs))}"
        return _make_sbatch_string(command, logs, **parameters)

    @property
    def _python(self) -> str:
        # Without srun, Python must replace the batch shell to get its signals. -P keeps the user's
        # own modules in the working folder from shadowing any. A node's locale may not be UTF-8.
        return f"{'' if self.settings.srun else 'exec '}{shlex.quote(sys.executable)} -X utf8 -P"

    def _parameters(self, submission: Submission) -> dict[str, Any]:
        settings, cpus = self.settings, self.settings.cpus_per_task
        extra = {key.replace("_", "-"): value for key, value in settings.sbatch.items()}
        if clash := extra.keys() & _OUR_OPTIONS:
            raise UsageError(f"slurm.sbatch cannot set {min(clash)}; posetok sets it from [slurm]")
        warning_s = min(60, 5 * settings.time)
        ours = {"requeue": True, "signal": f"{'' if settings.srun else 'B:'}USR2@{warning_s}"}
        has_mem = any(key.startswith("mem") for key in extra)
        same = {"partition", "account", "qos", "time", "cpus_per_task", "setup"}
        return settings.model_dump(mode="json", include=same) | {
            "job_name": submission.name,
            "ntasks_per_node": 1,
            "mem": settings.mem or (None if has_mem else f"{cpus}G"),
            "array_parallelism": settings.throttle or len(submission.tasks),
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


def _clusters(settings: SlurmSettings) -> str:
    """Where sbatch will send the job, if that is not the usual cluster."""
    named = settings.sbatch.get("clusters") or settings.sbatch.get("cluster")
    return str(named or os.getenv("SLURM_CLUSTERS", ""))


def _site_config(clusters: str) -> str:
    # scontrol takes one cluster at a time, and not "all".
    names = ["" if name == "all" else name for name in clusters.split(",")]
    return "".join(queue.ask("scontrol", name, "show", "config") for name in names)


def follow(out: Path, done: Path, total: int) -> None:
    """Return once no task is left in the queue."""
    reasons, seen = set[str](), set[str]()
    start = unchanged_since = time.monotonic()
    with local.progress(total) as report:
        while tasks := _live_tasks(out, min(1 + (time.monotonic() - start) / 10, _LONGEST_POLL_S)):
            queued = {task.reason: task for task in tasks if task.queued}
            for reason in sorted(queued.keys() - seen):
                if not re.fullmatch(_REASONS["ordinary"], reason):
                    log.warning("SLURM is holding tasks back: %s", reason)
            if (running := sum(not task.queued for task in tasks)) or queued.keys() != reasons:
                unchanged_since = time.monotonic()
            seen |= (reasons := set(queued))
            cures = [_remedy(task, time.monotonic() - unchanged_since) for task in queued.values()]
            if not running and all(cures):
                stuck = f"job {tasks[0].array_id} cannot start ({tasks[0].reason})"
                raise SchedulerError(f"{stuck}. Submit it again, and {cures[0]}")
            # From a listing: asking for a name that is not there makes NFS remember that it is not.
            count = sum(not name.endswith(".withdrawn") for name in names_in(done))
            why = "".join(f", {reason}" for reason in sorted(reasons - {"None"}))
            report(count, f"{running} tasks running, {len(tasks) - running} queued{why}")


def _live_tasks(out: Path, pause_s: float) -> list[LiveTask]:
    for _ in range(_SILENT_SCHEDULER_POLLS):
        time.sleep(pause_s)
        try:
            return Queue(out).look().tasks
        except SchedulerError as error:
            log.warning("%s; still waiting", error)
            pause_s = _LONGEST_POLL_S
    return Queue(out).look().tasks


def _remedy(task: LiveTask, lasted_s: float) -> str:
    """What the user must do, or "" if waiting may be enough."""
    if lasted_s < _REASONS["patience_s"].get(task.reason, 0):
        return ""
    # Where accounts are not enforced, none is invalid, however long SLURM says so.
    enforced = r"AccountingStorageEnforce\s*= .*associations"
    if task.reason == "InvalidAccount" and not re.search(enforced, _site_config(task.clusters)):
        return ""
    cures = (cure for why, cure in _REASONS["remedies"] if re.fullmatch(why, task.reason))
    return next(cures, "")


def _look_again(jobs: Queue, owing: Callable[[], Pieces]) -> Pieces:
    """Give NFS time to show what tasks wrote, unless their logs show that they were cut short."""
    for pause in (*_SHORT_PAUSES_S, *_LONG_PAUSES_S):
        time.sleep(pause)
        logs = set(map(jobs.last_log, lost := owing()))
        were_cut_short = all(path and ENDED not in _tail(path, 20) for path in logs)
        if not lost or (were_cut_short and pause >= _SHORT_PAUSES_S[-1]):
            break
        if pause == _SHORT_PAUSES_S[-1]:
            log.info("some results are not visible from here yet; looking again for a minute")
    return lost


def _tail(path: Path, lines: int) -> str:
    def read() -> str:
        with suppress(FileNotFoundError), path.open(errors="replace") as file:
            return "".join(f"  | {line}" for line in deque(file, maxlen=lines)).rstrip()
        return ""

    return despite_stale(read)
