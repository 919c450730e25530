"""A rerun takes what it leaves unsaid from the stored run, and refuses what it would not use."""

import numpy as np
import pytest

from in_process import as_json, posetok
from posetok import Tokenizer
from posetok.run.config import load_config
from posetok.run.plan import STAGES
from posetok.run.state import load_plan
from released import archive
from support import DECLARED, outputs, stamps, write_tracks

BODIES = ("h36m17", "smpl22")


def recipe(stage, settings):
    return STAGES[stage].recipe(load_config(None, settings))


@pytest.fixture
def command(tmp_path):
    tracks = write_tracks(tmp_path / "tracks", 2, 32)
    return ["run", "--input-dir", tracks, "--output-dir", tmp_path / "out"]


@pytest.mark.parametrize("stage", STAGES)
def test_the_body_is_part_of_every_recipe(stage):
    one, other = (recipe(stage, {"tokens.method": "motion", "tokens.body": b}) for b in BODIES)
    assert [each["tokens"].pop("body") for each in (one, other)] == ["h36m17", "smpl22"]
    assert one == other


def test_a_rerun_keeps_the_side_files_and_settings_that_it_does_not_repeat(command, tmp_path):
    (tmp_path / "presence").mkdir()
    for name in ("v00", "v01"):
        np.save(tmp_path / "presence" / name, np.repeat([1.0, 0.0], 16))
    (tmp_path / "fps.json").write_text('{"v00": 15, "v01": 15}')
    sides = ["--presence-dir", "presence", "--fps-json", "fps.json"]
    posetok(*command, *DECLARED, *sides, "--method", "fit", "--format", "parquet", cwd=tmp_path)
    before = stamps(out := command[-1])
    assert "nothing to do" in posetok(*command).stderr
    assert stamps(out) == before
    assert Tokenizer.load(out).tokens.method == "fit"
    posetok(*command, *DECLARED, "--overwrite")
    assert as_json("status", out)["windows"] | {"kept": 8} == as_json("status", out)["windows"]
    assert load_plan(out).config.source.presence_dir is None


def test_a_stored_setting_wins_over_a_preset_that_is_given_again(command):
    posetok(*command, "--source", "videopose3d", "--fps", 30, "--up", "+y")
    assert "nothing to do" in posetok(*command, "--source", "videopose3d").stderr
    assert "source.up: +y -> -y" in posetok(*command, "--up", "-y", expect=2).stderr


def test_overwriting_one_file_without_the_flags_keeps_the_others(command, tmp_path):
    posetok(*command, *DECLARED, "--method", "fit", "--shard-mb", "0.001")
    before = outputs(command[-1])
    posetok(*command, tmp_path / "tracks" / "v00.npy", "--overwrite")
    assert outputs(command[-1]) == before


def test_a_level_of_detail_sets_the_window_unless_that_is_given(command):
    coarse = {"tokens.method": "motion", "tokens.detail": "coarse"}
    assert load_config(None, coarse).window.frames > load_config(None, {}).window.frames
    assert load_config(None, coarse | {"window.frames": 12}).window.frames == 12
    posetok(*command, *DECLARED, "--method", "motion")
    refusal = posetok(*command, "--method", "motion", "--detail", "coarse", expect=2).stderr
    assert "tokens.detail: normal -> coarse" in refusal


def test_retry_uses_or_refuses_every_setting(command, tmp_path):
    posetok(*command, *DECLARED)
    out = command[-1]
    for setting in ("clean.smooth_frames=3", "tokens.max_cps=3", "input.pattern=v00*"):
        assert setting.partition("=")[0] in posetok("retry", out, "--set", setting, expect=2).stderr
    assert "--executor slurm" in posetok("retry", out, "--set", "slurm.mem=9G").stderr
    (tmp_path / "fps.json").write_text('{"v00": 15}')
    before = outputs(out)
    posetok("retry", out, "--set", "source.fps_json=fps.json", cwd=tmp_path)
    assert [name for name in before if outputs(out)[name] != before[name]] == ["v00_tokens.jsonl"]
    posetok("check", out)


def test_an_idle_rerun_leaves_a_released_plan_as_it_is(tmp_path):
    plans = archive.unpack("3b53962", tmp_path) / "side-files" / ".posetok" / "plan"
    before = list(plans.iterdir())
    posetok("run", "--input-dir", "tracks", "--output-dir", "side-files", cwd=tmp_path)
    assert list(plans.iterdir()) == before


def test_a_refusal_names_what_overwriting_would_reset(command):
    posetok(
        *command,
        *DECLARED,
        "--method",
        "motion",
    )
    refusal = posetok(*command, *DECLARED, "--tolerance-mm", 30, expect=2).stderr
    assert "tokens.method: motion -> curvature" in refusal.partition("also changes:")[2]
    assert "source." not in refusal
