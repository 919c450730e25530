import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from in_process import posetok
from posetok.errors import UsageError
from posetok.run.config import load_config, parse_assignment
from support import DECLARED, write_tracks

ROOT = Path(__file__).parents[2]


def test_flags_win_over_the_file_and_the_file_over_its_preset(tmp_path):
    file = tmp_path / "c.toml"
    text = '[input]\nfile_list = "a"\n[source]\npreset = "motionbert"\nup = "+z"\n'
    text += "[window]\nframes = 24\n"
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    config = load_config(file, {"window.frames": "16", "input.dir": "b"})
    assert (config.source.units, config.source.up, config.window.frames) == ("relative", "+z", 16)
    assert (config.input.file_list, config.input.dir) == (None, Path.cwd() / "b")


def test_set_takes_every_kind_of_value():
    given = [
        "clean.up=false",
        "slurm.account=007",
        'slurm.setup=["a b"]',
        "slurm.sbatch.gres=gpu:1",
    ]
    config = load_config(None, dict(map(parse_assignment, given)))
    assert (config.clean.up, config.slurm.account, config.slurm.setup) == (False, "007", ("a b",))
    assert config.slurm.sbatch == {"gres": "gpu:1"}


@pytest.mark.parametrize(
    ("time", "minutes"),
    [(90, 90), ("90", 90), ("2:30", 3), ("2:00:00", 120), ("1-2", 1560), ("1-0:30", 1470)],
)
def test_time_is_read_as_sbatch_reads_it(time, minutes):
    assert load_config(None, {"slurm.time": time}).slurm.time == minutes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokens.tau_lo": "1"}, "Did you mean tokens.tau_low"),
        ({"window.frames": "257"}, "window.frames = '257'"),
        ({"tokens.tau_low": "nan"}, "finite"),
        ({"slurm.partition": "a\nrm x"}, "line break"),
        ({"slurm.sbatch": {"a b": "c"}}, "slurm.sbatch"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        load_config(None, settings)


@pytest.mark.parametrize("name", ["demo", "cluster"])
def test_the_sample_configs_load_with_every_line_uncommented(name, tmp_path):
    lines = (ROOT / "configs" / f"{name}.toml").read_text().splitlines()
    text = "\n".join(line.removeprefix("# ") if " = " in line else line for line in lines)
    (tmp_path / "c.toml").write_text(text)
    assert load_config(tmp_path / "c.toml", {}).source.fps == 30


def test_an_undeclared_unit_is_a_usage_error(tmp_path):
    tracks = write_tracks(tmp_path / "in", 1)
    error = posetok("run", "--input-dir", tracks, "--output-dir", tmp_path / "out", expect=2).stderr
    assert all(flag in error for flag in ("--units", "--up", "--fps"))


def test_slurm_is_never_replaced_by_this_machine(tmp_path):
    tracks, out = write_tracks(tmp_path / "in", 3), tmp_path / "out $(x)"
    command = ["run", "--input-dir", tracks, "--output-dir", out, *DECLARED, "--executor", "slurm"]
    assert "sbatch" in posetok(*command, env={"PATH": ""}, expect=1).stderr
    flags = ["--shard-mb", "0.001", "--set", "slurm.tasks=2", "--set", "slurm.throttle=1"]
    script = posetok(*command, *flags, "--dry-run", env={"PATH": ""}).stdout
    assert "#SBATCH --array=0-1%1" in script
    assert f"'{out}/" in script
    assert "wckey" not in script
    assert not out.exists()


def test_the_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "settings.py"))["page"]()
    assert (ROOT / "docs" / "settings.md").read_text() == page, "run: python docs/settings.py"


def test_help_loads_nothing_heavy():
    code = "import sys, posetok.cli.main; print({'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
