"""Each test gets a real SLURM of its own, in its own network namespace."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import POSETOK, as_json, environment, outputs, posetok, write_windows

SCRIPT = Path(__file__).parents[3] / "slurm" / "cluster.sh"


class Cluster:
    """A cluster, and a run of six one-input shards to put on it."""

    def __init__(self, work, saboteur, settings):
        # Socket paths must be short, and munge wants every folder above them open to all.
        self.home = Path(tempfile.mkdtemp(prefix="posetok-"))
        self.home.chmod(0o755)
        self.env = saboteur.env | settings | {"DIR": str(self.home / "slurm")}
        self.prefix = [SCRIPT, "exec"]
        self.work, self.out = work, work / "the user's output"
        self.source = write_windows(work / "in", 6)
        self.local = ["tokenize", "--input-dir", self.source, "--shard-mb", "0.01"]
        self.command = [*self.local, "--output-dir", self.out, "--executor", "slurm"]
        self.command += ["--set", "slurm.cpus_per_task=2", "--set", "slurm.mem=500M"]

    def control(self, *args):
        command = [SCRIPT, *map(str, args)]
        result = subprocess.run(
            command, env=environment(**self.env), capture_output=True, text=True, cwd=self.work
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def shell(self, *args):
        return self.control("exec", *args)

    def posetok(self, *args, env=None, **options):
        return posetok(*args, env=self.env | (env or {}), prefix=self.prefix, **options)

    def submit(self, *flags, **options):
        return self.posetok(*self.command, *flags, **options)

    def start_waiting(self, *flags):
        return self.start(*self.command, "--wait", *flags)

    def start(self, *args):
        command = [*self.prefix, *POSETOK, *args]
        return subprocess.Popen(
            command, env=environment(**self.env), stderr=subprocess.PIPE, text=True
        )

    def status(self):
        return as_json("status", self.out, env=self.env, prefix=self.prefix)

    def queue(self, fields="%T", *flags):
        return self.shell("squeue", "-h", "-r", "-o", fields, *flags).split()

    def submissions(self):
        return len(os.listdir(self.out / ".posetok" / "jobs"))

    def assert_like_local(self, *flags):
        posetok(*self.local, "--output-dir", self.work / "local", *flags)
        assert outputs(self.out) == outputs(self.work / "local") != {}
        posetok("check", "--deep", self.out)


@pytest.fixture
def cluster(request, tmp_path, saboteur):
    if os.geteuid() or not shutil.which("sbatch"):
        pytest.fail("needs root, and slurmctld, slurmd, slurm-client, munge and iproute2")
    settings = getattr(request, "param", {})
    if settings.get("ACCT") and not shutil.which("slurmdbd", path="/usr/sbin:/usr/bin"):
        pytest.skip("accounting needs slurmdbd and mariadb-server")
    cluster = Cluster(tmp_path, saboteur, settings)
    cluster.control("start")
    yield cluster
    saboteur.release()
    cluster.control("stop")
    shutil.rmtree(cluster.home)
