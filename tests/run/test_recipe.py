"""The recipe of a released run stays the same, whatever settings are added later."""

import pytest

from posetok.run.config import load_config
from posetok.run.recipe import differences, digest, make_recipe
from posetok.run.stages import STAGES
from released import archive
from released.cases import RUNS
from support import posetok


def recipe(stage, settings):
    return make_recipe(STAGES[stage], load_config(None, settings))


@pytest.mark.parametrize(
    ("stage", "settings", "released"),
    [
        ("run", {"source.preset": "motionbert"}, "d013d47d9583fd83"),
        (
            "run",
            {"source.preset": "mdm", "tokens.method": "compact", "output.format": "parquet"},
            "f9e091f5c8898a93",
        ),
        ("clean", {"source.preset": "motionbert"}, "f9283aebf6aff719"),
        (
            "clean",
            {"source.preset": "mdm", "tokens.method": "compact", "output.format": "parquet"},
            "5102854ccfc8204f",
        ),
        ("window", {"source.preset": "motionbert"}, "6240405d0db1f1d0"),
        (
            "window",
            {"source.preset": "mdm", "tokens.method": "compact", "output.format": "parquet"},
            "d7ed3734562b8a7c",
        ),
        ("tokenize", {"source.preset": "motionbert"}, "8a5b3dce21f4cc32"),
        (
            "tokenize",
            {"source.preset": "mdm", "tokens.method": "compact", "output.format": "parquet"},
            "c9a81bc5134a88b5",
        ),
    ],
)
def test_released_settings_give_the_released_digest(stage, settings, released):
    assert digest(recipe(stage, settings)) == released


@pytest.mark.parametrize("stage", STAGES)
def test_a_later_setting_is_written_only_off_its_default(stage):
    plain = recipe(stage, {})
    assert recipe(stage, {"tokens.body": "h36m17"}) == plain
    other = recipe(stage, {"tokens.body": "smpl22"})
    assert differences(plain, other) == ["tokens.body: h36m17 -> smpl22"]


def test_a_sources_travel_counts_only_when_travel_is_kept():
    assert recipe("clean", {"source.travel": False}) == recipe("clean", {})
    kept = {"clean.travel": True}
    fixed = recipe("clean", kept | {"source.travel": False})
    assert differences(recipe("clean", kept), fixed) == ["source.travel: True -> False"]


def test_side_files_are_no_part_of_it():
    sides = {f"source.{key}": "x" for key in ("fps_json", "presence_dir", "confidence_dir")}
    assert recipe("run", sides | {"source.require_presence": True}) == recipe("run", {})


def test_a_rerun_leaves_a_released_plan_as_it_is(tmp_path):
    plans = archive.unpack(tmp_path) / "side-files" / ".posetok" / "plan"
    before = list(plans.iterdir())
    posetok(*RUNS["side-files"].split(), "--output-dir", "side-files", cwd=tmp_path)
    assert list(plans.iterdir()) == before
