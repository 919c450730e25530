"""The cache of compiled code, tried on a copy of the package with two tiny kernels added."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from posetok.codec.search import jit_cache

import posetok
from posetok.codec.jit import entry

CALLEE = "from posetok.codec.search.jit import kernel\n@kernel\ndef answer(): return {}\n"
CALLER = """
from posetok.codec.search.callee import answer
from posetok.codec.search.jit import entry
@entry
def ask(out): out[0] = answer()
"""
TASK = """
import numpy, pathlib, sys
from posetok.codec.search import jit_cache
jit_cache.share_between_hosts(pathlib.Path(sys.argv[1]) if sys.argv[1:] else None)
from posetok.codec.search.caller import ask
ask(out := numpy.zeros(1, int))
print(*out, "compiled" if "numba" in sys.modules else "loaded", jit_cache._target()[1])
"""


def python(code, *arguments, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    command = [sys.executable, "-c", code, *arguments]
    environment = {name: str(value) for name, value in environment.items()}
    return subprocess.check_output(command, env=inherited | environment, text=True).strip()


@pytest.fixture
def codec(tmp_path):
    package = tmp_path / "posetok"
    shutil.copytree(Path(posetok.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    (package / "codec" / "search" / "caller.py").write_text(CALLER)
    (package / "codec" / "search" / "callee.py").write_text(CALLEE.format(1))
    return package / "codec"


def test_built_once_for_any_cpu_and_again_when_a_callee_changes(codec, tmp_path):
    assert python(TASK, PYTHONPATH=tmp_path) == "1 compiled generic"
    assert python(TASK, PYTHONPATH=tmp_path) == "1 loaded generic"
    (codec / "search" / "callee.py").write_text(CALLEE.format(22))
    assert python(TASK, PYTHONPATH=tmp_path) == "22 compiled generic"


def test_places_that_cannot_be_written_are_passed_over(codec, tmp_path):
    # A file in a folder's place stops root too, which permissions do not.
    for blocked in (codec / "__pycache__", codec / "search" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    closed = {"PYTHONPATH": tmp_path, "HOME": tmp_path / "home"}
    assert python(TASK, **closed) == "1 compiled generic"
    assert python(TASK, tmp_path / "run", **closed) == "1 compiled generic"
    assert python(TASK, tmp_path / "run", **closed) == "1 loaded generic"


def test_a_build_in_any_place_is_used_unless_it_is_damaged(codec, tmp_path):
    python(TASK, PYTHONPATH=tmp_path)
    assert python(TASK, PYTHONPATH=tmp_path, NUMBA_CACHE_DIR=tmp_path / "new") == "1 loaded generic"
    [build] = codec.glob("__pycache__/posetok-*")
    build.write_bytes(build.read_bytes()[:-9])
    assert python(TASK, PYTHONPATH=tmp_path) == "1 compiled generic"


def test_a_kernel_that_needs_numba_to_run_is_refused():
    @entry
    def allocates(out):
        out[0] = np.ones(len(out)).sum()

    with pytest.raises(TypeError, match="must not allocate"):
        allocates(np.zeros(4))
    with pytest.raises(TypeError, match="contiguous"):
        allocates(np.zeros(4)[::2])


def test_a_kernel_that_could_raise_runs_and_never_hides_it(codec, tmp_path):
    checked = CALLER.replace("out[0] = answer()", "\n assert out[0] == 0\n out[0] = answer()")
    (codec / "search" / "caller.py").write_text(checked)
    assert python(TASK, PYTHONPATH=tmp_path) == "1 compiled generic"
    with pytest.raises(subprocess.CalledProcessError, match="SIGABRT"):
        python(TASK + "ask(out)", PYTHONPATH=tmp_path)


def test_a_kernels_key_covers_what_it_imports_and_no_other_kernel():
    codec = Path(posetok.__file__).parent / "codec"
    sources = set(jit_cache.compiled_sources(codec / "compact" / "kernel.py"))
    assert {codec / "search" / "curve.py", codec / "compact" / "grid.py"} <= sources
    assert codec / "xyz" / "kernel.py" not in sources


def test_once_built_no_method_imports_numba():
    code = """
import sys
from posetok.codec.encoder import prepare
from posetok.codec.registry import METHODS
from posetok.codec.settings import TokenSettings
for method in METHODS:
    prepare(TokenSettings(method=method))
print("numba" in sys.modules)
"""
    assert python(code) == "False" or python(code) == "False"
