"""The manual's examples run as written, and its links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support import environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CHECKOUT = ("Makefile", "pyproject.toml", "benchmarks", "configs", "examples", "pipeline", "slurm")


def examples(page):
    """Each block's kind and code. .ci/run itself runs the `make` commands that set things up."""
    blocks = re.findall(r"^```(sh slurm|sh|python)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [(kind, code) for kind, code in blocks if not re.search(r"^make test", code, re.M)]


def run_examples(page, folder, kinds=("sh", "python"), **env):
    """In order, in a folder that stands for the checkout and has what tests/manual/ lays out."""
    for name in CHECKOUT:
        (folder / name).symlink_to(ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    if (script := ROOT / "tests" / "manual" / f"{page.stem.replace('-', '_')}.py").exists():
        runpy.run_path(str(script))["prepare"](folder)
    path = os.pathsep.join([os.path.dirname(sys.executable), env.pop("PATH", os.environ["PATH"])])
    env = environment(**env, PATH=path, MAKEFLAGS="")
    for kind, code in examples(page):
        if kind in kinds:
            command = [sys.executable, "-c"] if kind == "python" else ["bash", "-ec"]
            done = subprocess.run(
                [*command, code], cwd=folder, env=env, capture_output=True, text=True, timeout=900
            )
            assert done.returncode == 0, f"{code}\n{done.stdout[-2000:]}{done.stderr[-3000:]}"


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(tmp_path, page):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_hides_from_the_tests(page):
    kinds = set(re.findall(r"^\s*```(.*)", page.read_text(), re.M))
    assert kinds <= {"", "sh", "sh slurm", "python", "text", "toml", "json", "csv"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
