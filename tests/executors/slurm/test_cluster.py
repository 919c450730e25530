"""After each mishap on a real SLURM, the output has the bytes of a local run."""

import os
import shlex
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from released import archive
from support import (
    DECLARED,
    POSETOK,
    outputs,
    posetok,
    rewritten,
    stamps,
    until,
    write_tracks,
    write_windows,
)

pytestmark = pytest.mark.slurm

HELD = "v03_cleaned.jsonl"
ONE_TASK = ["--set", "slurm.tasks=1"]
SBATCH_SCRIPT = Path(__file__).parents[3] / "slurm" / "array.sbatch"


def site(**settings):
    return pytest.mark.parametrize("cluster", [settings], indirect=True, ids=["site"])


def hold_one_shard(cluster, saboteur, *flags):
    """Start a waiting run, and return once every shard but one is done."""
    saboteur.hold_readers_of(HELD)
    waiting = cluster.start_waiting(*flags)
    until(saboteur.held)
    until(lambda: cluster.status()["shards"]["done"] == 5)
    return waiting, stamps(cluster.out)


def finish(cluster, saboteur, waiting, before):
    saboteur.release()
    log = waiting.communicate(timeout=200)[1]
    assert waiting.returncode == 0, log
    assert rewritten(cluster.out, before) == {"v03_tokens.jsonl"}
    cluster.assert_like_local()


@pytest.mark.parametrize("srun", ["true", "false"])
def test_time_limit(cluster, saboteur, srun):
    flags = [*ONE_TASK, "--set", "slurm.time=1", "--set", f"slurm.srun={srun}"]
    waiting, before = hold_one_shard(cluster, saboteur, *flags)
    until(lambda: len(saboteur.held()) > 1, 200)
    finish(cluster, saboteur, waiting, before)
    assert cluster.submissions() == 1


def test_dead_node_with_two_attempts_overlapping(cluster, saboteur):
    waiting, before = hold_one_shard(cluster, saboteur, *ONE_TASK, "--set", "slurm.srun=false")
    (node,) = cluster.queue("%N")
    cluster.control("kill-node", node[1:])
    until(lambda: len(saboteur.held()) > 1, 200)
    assert all(map(psutil.pid_exists, saboteur.held()))
    finish(cluster, saboteur, waiting, before)


@pytest.mark.parametrize(
    "cluster",
    [{}, {"EXTRA_CONF": "SlurmctldParameters=preempt_send_user_signal"}],
    indirect=True,
    ids=["plain", "with_signal"],
)
def test_preemption(cluster, saboteur):
    waiting, before = hold_one_shard(cluster, saboteur)
    cluster.shell("sbatch", "-p", "urgent", "-N3", "--exclusive", "--wrap", "sleep 1")
    until(lambda: len(saboteur.held()) > 1)
    finish(cluster, saboteur, waiting, before)
    assert cluster.submissions() == 1


@pytest.mark.parametrize("cluster", [{}, {"ACCT": "1"}], indirect=True, ids=["plain", "accounting"])
def test_clean_array(cluster):
    flags = ["--format", "parquet"]
    setup = ["--set", 'slurm.setup=["echo set-up ran"]', "--set", "slurm.partition=main"]
    result = cluster.submit(*flags, *setup, env={"SBATCH_PARTITION": "nowhere"}, cwd="/")
    assert "Submitted job" in result.stdout
    until(lambda: not cluster.queue())
    cluster.assert_like_local(*flags)
    assert "nothing to do" in cluster.submit(*flags).stderr


def test_task_killed(cluster, saboteur):
    waiting, before = hold_one_shard(cluster, saboteur)
    worker = psutil.Process(saboteur.held()[0])
    for process in (worker.parent(), worker):
        process.kill()
    finish(cluster, saboteur, waiting, before)
    assert cluster.submissions() == 2


def test_scancel_then_retry(cluster, saboteur):
    waiting, before = hold_one_shard(cluster, saboteur)
    waiting.send_signal(signal.SIGINT)
    assert "keep running" in waiting.communicate()[1]
    assert "RUNNING" in cluster.queue()
    cluster.shell("scancel", *cluster.queue("%i"))
    until(lambda: not cluster.queue())
    (lost,) = cluster.status()["lost"]
    assert "CANCELLED" in Path(lost["log"]).read_text()
    saboteur.release()
    cluster.posetok("retry", cluster.out, "--wait")
    assert rewritten(cluster.out, before) == {"v03_tokens.jsonl"}
    cluster.assert_like_local()


def test_cancel_ends_the_wait_and_nothing_is_resubmitted(cluster, saboteur):
    waiting, _ = hold_one_shard(cluster, saboteur)
    assert "cancel" in cluster.submit("--overwrite", expect=1).stderr
    assert "Cancelled job" in cluster.posetok("cancel", cluster.out).stdout
    waiting.communicate(timeout=60)
    assert (waiting.returncode, cluster.queue(), cluster.submissions()) == (1, [], 1)


def test_submitting_again_makes_no_duplicate(cluster):
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda _: cluster.submit("--set", "slurm.sbatch.hold=true"), range(3))
        assert sum("Submitted job" in result.stdout for result in results) == 1
    assert cluster.status()["shards"]["queued"] == 6
    (job,) = set(cluster.queue("%F"))
    cluster.shell("scontrol", "release", job)
    cluster.submit("--wait")
    cluster.assert_like_local()


def test_a_shard_that_changes_in_the_queue_is_submitted_again(cluster):
    cluster.submit("--set", "slurm.sbatch.hold=true")
    (cluster.source / HELD).unlink()
    assert (
        "1 shard in 1 task" in cluster.submit("--set", "slurm.sbatch.hold=true", "--prune").stderr
    )
    cluster.shell("scontrol", "release", ",".join(set(cluster.queue("%F"))))
    until(lambda: not cluster.queue())
    cluster.assert_like_local()


def test_waiting_shows_why_tasks_die_and_gives_up(cluster):
    setup = 'slurm.setup=["echo no such module", "exit 3"]'
    assert "| no such module" in cluster.submit("--wait", "--set", setup, expect=1).stderr
    assert cluster.submissions() == 3


@site(EXTRA_CONF="MaxArraySize=2")
def test_more_shards_than_the_array_limit(cluster):
    assert "6 shards in 2 tasks" in cluster.submit("--wait", "--set", "slurm.tasks=50").stderr
    cluster.assert_like_local()


@site(ACCT="1", EXTRA_CONF="AccountingStorageEnforce=limits")
def test_a_limit_on_submitted_jobs(cluster):
    cluster.shell("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=2")
    assert "in 1 task" in cluster.submit("--wait", "--set", "slurm.tasks=6").stderr
    cluster.assert_like_local()


def test_submission_from_inside_a_job(cluster):
    command = shlex.join(map(str, [*POSETOK, *cluster.command, *ONE_TASK, "--wait"]))
    cluster.shell("sbatch", "--wait", "--array=7", "--mem-per-cpu=300", "--wrap", command)
    cluster.assert_like_local()


def test_a_task_uses_all_its_cpus(cluster, saboteur):
    for path in cluster.source.iterdir():
        saboteur.hold_readers_of(path.name)
    cluster.submit("--set", "slurm.cpus_per_task=6")
    until(lambda: len(saboteur.held()) == 6)
    assert cluster.queue() == ["RUNNING"]


def test_failed_and_deadly_inputs_fail_their_task_alone(cluster, saboteur):
    (cluster.source / "v00_cleaned.jsonl").write_text("{oops")
    saboteur.kill_readers_of(HELD)
    cluster.submit("--wait", *ONE_TASK, expect=1)
    status = cluster.status()
    assert status["inputs"].items() >= {"done": 4, "failed": 2, "pending": 0}.items()
    assert all(
        failure["error"] in Path(failure["log"]).read_text() for failure in status["failures"]
    )
    assert cluster.queue("%T", "-t", "all") == ["FAILED", "FAILED"]


def test_what_would_never_run_is_refused(cluster):
    assert "never start" in cluster.submit("--set", "slurm.cpus_per_task=9", expect=2).stderr
    assert "partition" in cluster.submit("--set", "slurm.partition=nowhere", expect=1).stderr
    assert not list(cluster.out.rglob("*.pkl"))
    cluster.out = cluster.work / "100%"
    assert "slurm.log_dir" in cluster.submit("--output-dir", cluster.out, expect=2).stderr
    assert not cluster.queue("%T", "-t", "all")
    logs = f"slurm.log_dir={cluster.work}/logs"
    cluster.submit("--output-dir", cluster.out, "--set", logs, "--wait")
    cluster.assert_like_local()


@pytest.mark.parametrize("array", ["1-7:3", "2,3,9"])
def test_plain_sbatch_script(cluster, array):
    cluster.env["POSETOK"] = os.path.join(os.path.dirname(sys.executable), "posetok")
    cluster.shell("sbatch", "--wait", f"--array={array}", SBATCH_SCRIPT, *cluster.command)
    until(lambda: not cluster.queue())
    cluster.assert_like_local()


def test_plain_sbatch_script_requeues_only_the_task_that_runs_out_of_time(cluster, saboteur):
    for path in cluster.source.iterdir():
        saboteur.hold_readers_of(path.name)
    cluster.env["POSETOK"] = os.path.join(os.path.dirname(sys.executable), "posetok")
    flags = ["--parsable", "--array=0-1", SBATCH_SCRIPT, *cluster.command, "--workers", 1]
    job = cluster.shell("sbatch", *flags).strip()
    until(lambda: len(saboteur.held()) == 2)
    assert f"1:{job}" in cluster.queue("%K:%A")  # The last task has the array's own id.
    cluster.shell("scancel", "--batch", "--signal=USR2", f"{job}_1")
    until(lambda: "Restarts=1" in cluster.shell("scontrol", "show", "job", f"{job}_1"))
    assert "Restarts=0" in cluster.shell("scontrol", "show", "job", f"{job}_0")


@site(EXTRA_CONF="PartitionName=small Nodes=ALL MaxMemPerNode=100")
def test_waiting_stops_on_a_job_that_cannot_start(cluster):
    error = cluster.submit("--wait", "--set", "slurm.partition=small", expect=1).stderr
    assert "cannot start (MaxMemPerLimit)" in error
    cluster.posetok("cancel", cluster.out)
    failing = cluster.shell("sbatch", "--parsable", "--wrap", "sleep 1; false").strip()
    dependency = f"slurm.sbatch.dependency=afterok:{failing}"
    error = cluster.submit("--wait", "--set", dependency, expect=1).stderr
    assert "cannot start (DependencyNeverSatisfied)" in error


@site(ACCT="1", EXTRA_CONF="AccountingStorageEnforce=limits,qos")
def test_waiting_stops_on_a_limit_of_the_qos(cluster):
    cluster.shell("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxWall=5")
    error = cluster.submit("--wait", expect=1).stderr
    assert "cannot start (QOSMaxWallDurationPerJobLimit)" in error


@site(ACCT="1")
def test_a_job_sent_to_another_cluster_is_followed_and_cancelled_there(cluster):
    # From a login node whose own controller is not running, so only `-M lab` gets an answer.
    conf = (cluster.home / "slurm" / "slurm.conf").read_text()
    conf = conf.replace("ClusterName=lab", "ClusterName=home").replace("=16817", "=16816")
    (cluster.home / "home.conf").write_text(conf + "MessageTimeout=1\n")
    cluster.prefix = [*cluster.prefix, "env", f"SLURM_CONF={cluster.home}/home.conf"]
    there = ["--set", "slurm.sbatch.clusters=lab"]
    cluster.submit(*there, "--set", "slurm.sbatch.hold=true", env={"SLURM_CLUSTERS": "home"})
    assert cluster.status()["shards"]["queued"] == 6
    assert "Cancelled job" in cluster.posetok("cancel", cluster.out).stdout
    assert cluster.queue() == []
    cluster.submit(*there, "--wait")
    cluster.assert_like_local()


def test_a_deep_check_runs_as_an_array_and_leaves_nothing(cluster):
    write_windows(cluster.source, 6, count=220)
    posetok(*cluster.local, "--output-dir", cluster.out)
    check = ["check", cluster.out, "--deep", "--executor", "slurm", "--set", "slurm.tasks=2"]
    check += ["--set", "slurm.cpus_per_task=2"]
    assert "in 2 tasks" in cluster.posetok(*check).stderr
    assert cluster.queue("%T", "-t", "all") == ["COMPLETED"] * 2
    assert cluster.submissions() == 0

    path = cluster.out / "v04_tokens.jsonl"
    stat = path.stat()
    path.write_bytes(path.read_bytes().replace(b"_t_0>", b"_t_1>", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert f"altered: {path}" in cluster.posetok(*check, expect=1).stdout

    broken = ["--set", 'slurm.setup=["echo no such module", "exit 3"]']
    result = cluster.posetok(*check, *broken, "--set", "slurm.max_resubmits=1", expect=1)
    assert "| no such module" in result.stderr


def test_ctrl_c_cancels_the_array_of_a_deep_check(cluster):
    posetok(*cluster.local, "--output-dir", cluster.out)
    check = [
        "check",
        cluster.out,
        "--deep",
        "--executor",
        "slurm",
        "--set",
        "slurm.sbatch.hold=true",
    ]
    with cluster.start(*check) as process:
        assert any("Ctrl-C cancels it" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, cluster.queue(), cluster.submissions()) == (1, [], 0)


def test_one_large_input_fans_out_over_an_array(cluster):
    # Six videos in one file, whose row groups do not end where the videos do.
    tracks, windows = write_tracks(cluster.work / "tracks", 6), cluster.work / "windows"
    posetok("clean", "--input-dir", tracks, "--output-dir", cluster.work / "frames", *DECLARED)
    frames = ["--input-dir", cluster.work / "frames"]
    posetok("window", *frames, "--output-dir", windows, "--format", "parquet")
    shutil.rmtree(cluster.source)
    cluster.source.mkdir()
    pq.write_table(pq.read_table(windows), cluster.source / "part-00000.parquet", row_group_size=12)

    flags = ["--method", "compact"]
    assert "in 3 tasks" in cluster.submit("--wait", "--set", "slurm.tasks=3", *flags).stderr
    assert cluster.queue("%T", "-t", "all") == ["COMPLETED"] * 3
    assert len(outputs(cluster.out)) == 6
    cluster.assert_like_local(*flags, "--shard-mb", "32")


def test_exports_on_an_array_have_the_bytes_of_local_ones(cluster):
    released = archive.unpack("dab410c", cluster.work / "released", exports=True)
    write_windows(cluster.source, 6, count=220)
    posetok(*cluster.local, "--output-dir", cluster.out)
    tokenizer = ["--tokenizer", released / "exports" / "tokenizer"]
    for executor in ("local", "slurm"):
        where, folder = ["--executor", executor, "--set", "slurm.tasks=2"], cluster.work / executor
        text = ["--template", "{motion}", "--output-dir", folder / "text"]
        cluster.posetok("export", "text", cluster.out, *text, *where)
        prefix = ["--output-prefix", f"{executor}/poses"]  # relative, as a user may give it
        cluster.posetok(
            "export", "megatron", cluster.out, *tokenizer, *prefix, *where, cwd=cluster.work
        )
    assert set(cluster.queue("%T", "-t", "all")) == {"COMPLETED"}
    assert outputs(cluster.work / "slurm") == outputs(cluster.work / "local") != {}


def test_the_runbooks_examples(cluster):
    (folder := cluster.work / "checkout").mkdir()
    code = "import sys, pathlib, test_docs; page, folder = map(pathlib.Path, sys.argv[1:]); "
    code += "test_docs.run_examples(page, folder, ('sh', 'sh slurm'))"
    tests = Path(__file__).parents[2]
    command = ["env", f"PYTHONPATH={tests}", sys.executable, "-c", code]
    cluster.shell(*command, tests.parent / "docs" / "runbook.md", folder)
    assert len(outputs(folder / "tokens")) > 1
