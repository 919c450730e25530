"""The batch script, with stand-ins for SLURM's programs."""

import os
import pickle

import cloudpickle
import pytest

from posetok import Tokenizer
from posetok.executors.slurm import Arrays, Task
from posetok.run.config import SlurmSettings


@pytest.mark.parametrize("tasks", [1, 3])
def test_dry_run_shows_the_script_that_submitit_sends(tmp_path, monkeypatch, tasks):
    for program in ("sbatch", "srun"):
        (tmp_path / program).write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/sent\necho job 7\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    settings = SlurmSettings(setup=("module load x",), sbatch={"constraint": "zen4"})
    arrays = Arrays(tmp_path / "the logs", settings)
    submission = arrays.submission(1, dict.fromkeys(range(12), ""), limit=tasks)
    assert arrays.send(submission, [Task(print)] * tasks) == "7"
    try:
        shown = arrays.script(submission)
    except (ImportError, TypeError) as error:
        pytest.fail(f"submitit has changed the private function that Arrays.script calls: {error}")
    assert shown == (tmp_path / "sent").read_text()


def test_a_tokenizer_survives_the_pickler_that_submitit_uses():
    tokenizer = Tokenizer("motion", body="smpl22")
    assert pickle.loads(cloudpickle.dumps(tokenizer)) == tokenizer
