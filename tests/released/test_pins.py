"""The releases' digests, vocabularies and public names."""

import re
from pathlib import Path

import pytest

from released import archive
from released.cases import DECLARED, RELEASES
from released.surface import surface
from support import posetok

FIRST = archive.pins("dab410c")


@pytest.mark.parametrize("flags", FIRST["golden"])
def test_golden_digests_of_the_finished_methods(tmp_path, flags):
    posetok("demo", "demo", cwd=tmp_path)
    assert FIRST["demo"].items() <= archive.digests(tmp_path / "demo").items()
    posetok(*f"run demo/demo_clean.npy --output-dir out {DECLARED} {flags}".split(), cwd=tmp_path)
    assert archive.digests(tmp_path / "out") == {"demo_clean_tokens.jsonl": FIRST["golden"][flags]}


@pytest.mark.parametrize(
    ("commit", "flags"),
    [(commit, flags) for commit, release in RELEASES.items() for flags in release.vocabularies],
)
def test_no_token_id_has_moved(commit, flags):
    count, digest = archive.pins(commit)["vocabularies"][flags]
    printed = posetok("export", "vocab", *flags.split()).stdout.splitlines(keepends=True)
    assert archive.digest("".join(printed[:count]).encode()) == digest


@pytest.mark.parametrize("commit", RELEASES)
def test_a_public_name_is_still_there_or_has_an_upgrade_step(commit):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    gone = set(archive.pins(commit)["surface"]) - set(surface())
    gone -= {f"setting {key}" for key in re.findall(r"`(\w+\.\w+)[`=]", changelog)}
    assert sorted(gone) == []
