"""What a real cluster here cannot show: newer SLURMs' reasons, and NFS. The clock is simulated."""

import errno
import os
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from in_process import posetok
from posetok.executors import local, slurm
from posetok.executors.queue import ACCEPTED, RECORD, LiveTask, Queue, SchedulerError, Submission
from posetok.executors.slurm import ENDED
from posetok.run.plan import Job
from posetok.run.state import ShardFiles, load_plan, publish_numbered, seal, state_path
from posetok.run.survey import Survey
from posetok.store import output
from support import write_windows


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now += seconds
        clock.tick()

    clock = SimpleNamespace(now=0, sleep=sleep, monotonic=lambda: clock.now, tick=lambda: None)
    clock.tasks = list
    monkeypatch.setattr(slurm, "time", clock)
    monkeypatch.setattr(output, "time", clock)
    monkeypatch.setattr(Queue, "look", lambda _: SimpleNamespace(tasks=clock.tasks(), job_ids=""))
    return clock


def wait_on(clock, *reasons, seconds=3600):
    tasks = [LiveTask("name", i, "7", "PENDING", why, "") for i, why in enumerate(reasons)]
    clock.tasks = lambda: tasks if clock.now < seconds else []
    slurm.follow(Path("out"), Path("out/receipts"), 1)


@pytest.mark.parametrize(
    "reason",
    [
        "MaxMemPerLimit",
        "QOSMaxWallDurationPerJobLimit",
        "QOSMaxMemoryPerNode",
        "AssocMaxCpuPerJobLimit",
        "QOSMinGRES",
        "QOSNotAllowed",
        "Job's QOS not permitted to use this partition (gpu allows normal not high)",
        "Job's_account_not_permitted_to_use_this_partition_(gpu_allows_a_not_b)",
        "PartitionTimeLimit",
        "DependencyNeverSatisfied",
        "launch failed requeued held",
    ],
)
def test_a_reason_that_never_clears_ends_the_wait(clock, reason):
    with pytest.raises(SchedulerError, match=re.escape(f"job 7 cannot start ({reason})")):
        wait_on(clock, reason)
    assert clock.now < 5


@pytest.mark.parametrize(
    "reason",
    ["QOSMaxJobsPerUserLimit", "AssocGrpCpuLimit", "PartitionDown", "Dependency", "JobHeldUser"],
)
def test_a_reason_that_may_clear_is_shown_once(clock, caplog, reason):
    wait_on(clock, reason)
    assert caplog.text.count(f"holding tasks back: {reason}") == 1


def test_tasks_that_can_start_are_waited_for_beside_one_that_cannot(clock):
    wait_on(clock, "Priority", "MaxMemPerLimit")
    assert clock.now >= 3600


def test_an_invalid_account_counts_only_if_it_lasts_and_accounts_are_enforced(clock, monkeypatch):
    monkeypatch.setattr(slurm, "_site_config", lambda _: "AccountingStorageEnforce = none")
    wait_on(clock, "InvalidAccount")
    monkeypatch.setattr(slurm, "_site_config", lambda _: "AccountingStorageEnforce = associations")
    wait_on(clock, "InvalidAccount", seconds=clock.now + 600)
    with pytest.raises(SchedulerError, match=r"slurm\.account"):
        wait_on(clock, "InvalidAccount", seconds=clock.now + 3600)


@pytest.fixture
def out(tmp_path):
    source = write_windows(tmp_path / "in", 1)
    posetok("tokenize", "--input-dir", source, "--output-dir", tmp_path / "out")
    return tmp_path / "out"


def wait_with_a_hidden_file(out, hidden, seconds, task_log, clock, monkeypatch):
    """The run's one task has left the queue. Returns the survey, and when it was resubmitted."""
    record = seal(Submission(1, "name", [[0]], {0: ""}, ".posetok/jobs/1"))
    files = {RECORD: record, ACCEPTED: b"7", "7_0_log.out": task_log.encode()}
    publish_numbered(state_path(out, "jobs"), 1, files)
    away, submitted = hidden.rename(out.parent / "away"), []
    clock.tick = lambda: clock.now >= seconds and away.exists() and away.rename(hidden)
    monkeypatch.setattr(slurm.Arrays, "submit", lambda *_: submitted.append(clock.now))
    plan = load_plan(out)
    job = replace(Job.of(out, plan), config=plan.config.changed({"run.wait": True}))
    return slurm.run(Survey.of(job, plan), plan.shards), submitted[1:]


@pytest.mark.parametrize("name", [".posetok/receipts/00000.json", "v00_tokens.jsonl"])
def test_a_file_that_nfs_shows_a_minute_late_is_not_lost(out, name, clock, monkeypatch, caplog):
    survey, resubmitted = wait_with_a_hidden_file(out, out / name, 61, ENDED, clock, monkeypatch)
    assert (survey.whole, resubmitted) == (True, [])
    assert "unfinished" not in caplog.text


def test_a_task_that_was_cut_short_is_resubmitted_within_seconds(out, clock, monkeypatch):
    hidden = ShardFiles(out, 0).receipt
    survey, resubmitted = wait_with_a_hidden_file(out, hidden, 999, "Killed", clock, monkeypatch)
    assert (survey.whole, len(resubmitted)) == (False, 2)
    assert resubmitted[0] < 5


def failing(function, number, times):
    def fails(*args):
        if next(failures, None):
            raise OSError(number, os.strerror(number))
        return function(*args)

    failures = iter([True] * times)
    return fails


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("times", [2, 99])
def test_a_stale_handle_is_tried_again_and_never_stops_the_run(out, clock, monkeypatch, times):
    ShardFiles(out, 0).receipt.unlink()
    monkeypatch.setattr(os, "replace", failing(os.replace, errno.ESTALE, times))
    plan = load_plan(out)
    local.run_shards(Job.of(out, plan), plan.shards, 1)
    assert ShardFiles(out, 0).receipt.exists() == (times == 2)


def test_only_a_folder_may_lack_a_flush(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "fsync", failing(os.fsync, errno.EINVAL, 2))
    output.sync(tmp_path)
    with pytest.raises(OSError, match="Invalid argument"):
        output.sync(tmp_path / "file")
    monkeypatch.setattr(os, "fsync", failing(os.fsync, errno.EIO, 1))
    with pytest.raises(OSError, match="Input/output"):
        output.sync(tmp_path)
