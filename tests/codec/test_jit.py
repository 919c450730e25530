"""The cache of compiled code, tried on two tiny modules in processes of their own."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from posetok.codec.jit import Record, array_field, entry

CALLEE = """
from posetok.codec.jit import kernel
ANSWER = {}
@kernel
def answer(): return ANSWER
"""
CALLER = """
from callee import answer
from posetok.codec.jit import entry
@entry
def ask(): return answer()
"""
TASK = """
import pathlib, sys
from posetok.codec.jit import share_between_hosts
if sys.argv[1:]:
    share_between_hosts(pathlib.Path(sys.argv[1]))
from caller import ask
print(ask(), "loaded" if ask.compiled._cache_hits else "compiled")
"""


@pytest.fixture
def ask(tmp_path):
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "caller.py").write_text(CALLER)
    (checkout / "callee.py").write_text(CALLEE.format(1))

    def ask(*arguments, cwd=checkout, **settings):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
        environment = inherited | {"HOME": str(tmp_path / "home")} | settings
        command = [sys.executable, "-B", "-c", TASK, *arguments]
        return subprocess.check_output(command, env=environment, cwd=cwd, text=True).strip()

    return ask


def test_of_an_arrays_tasks_only_one_compiles(ask, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda task: ask(tmp_path / "run", SLURM_ARRAY_TASK_ID=task), "012")
    assert sorted(answers) == ["1 compiled", "1 loaded", "1 loaded"]


def test_a_build_is_found_by_what_went_into_it(ask, tmp_path):
    assert ask(tmp_path / "run") == "1 compiled"
    other = shutil.copytree(tmp_path / "checkout", tmp_path / "other")
    (other / "callee.py").write_text("# A comment.\n" + CALLEE.format(1))
    assert ask(cwd=other) == "1 loaded"  # A build for any CPU serves this one too.
    assert ask(NUMBA_OPT="1") == "1 compiled"
    (other / "callee.py").write_text(CALLEE.format(22))
    assert ask(cwd=other) == "22 compiled"
    assert ask(tmp_path / "run", cwd=other) == "22 compiled"  # One for this CPU serves no other.


def test_a_home_that_cannot_be_written_and_a_damaged_build_are_passed_over(ask, tmp_path):
    (tmp_path / "home").touch()  # A file in a folder's place stops root too.
    assert ask(tmp_path / "run") == "1 compiled"
    for file in (tmp_path / "run").iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert ask(tmp_path / "run") == "1 compiled"
    assert ask(tmp_path / "run") == "1 loaded"


class Sums(Record):
    count: int
    values: np.ndarray = array_field("f8", 3)


class Step(NamedTuple):
    size: float
    values: np.ndarray


@entry
def _add(records, step):
    sums = records[0]
    if sums.count == 3:
        raise IndexError
    sums.values[sums.count] = step.size * step.values[0]
    sums.count += 1


def test_an_entry_takes_records_and_named_tuples_and_can_raise():
    sums = Sums.new(count=2)
    _add(sums, Step(2.0, np.array([4.0])))
    assert sums["values"].tolist() == [[0, 0, 8]]
    with pytest.raises(IndexError):
        _add(sums, Step(2.0, np.array([4.0])))
