"""The manual's examples run as written, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "result"),
    [("README.md", "poses.npy"), ("docs/files.md", "tokens/demo_gaps_tokens.jsonl")],
)
def test_examples_run(tmp_path, page, result):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for language, code in blocks:
        if not code.startswith("make "):
            command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            subprocess.run(command, check=True, cwd=tmp_path, env=environment(PATH=path))
    assert (tmp_path / result).stat().st_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
