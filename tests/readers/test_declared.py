"""Settings, presets, the fps table and presence files."""

import pickle
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from pydantic import ValidationError

from posetok.errors import DataError, UsageError
from posetok.pose.track import Tally
from posetok.readers.read import read_tracks, require_declarations
from posetok.readers.settings import Preset, SourceSettings, matched_source, preset_keys
from track_files import MOTION, npy, read_one, text, trc_text


def test_spellings_of_axes_and_rates():
    settings = SourceSettings(up="Y", fps="30000/1001")
    assert (settings.up, settings.fps) == ("+y", 30000 / 1001)
    assert SourceSettings.model_validate(settings.model_dump(mode="json")) == settings


@pytest.mark.parametrize(
    "fields",
    [
        *({"fps": rate} for rate in (0, -30, "nan", "30/0", "29,97", True)),
        {"up": "w"},
        {"axes": "time,joint"},
        {"joints": {"nose": {"a": 0.4}}},
    ],
)
def test_impossible_settings(fields):
    with pytest.raises(ValidationError):
        SourceSettings(**fields)


def test_presets_are_valid_and_only_some_fix_a_rate():
    rates = {"mdm": 20, "humanml3d": 20, "aist": 60, "ntu": 30}
    for name in get_args(Preset):
        assert SourceSettings(**preset_keys(name)).fps == rates.get(name)


def test_nothing_is_guessed(tmp_path):
    for field in ("units", "up", "fps"):
        settings = SourceSettings(**{"units": "m", "up": "y", "fps": 30, field: None})
        with pytest.raises(UsageError, match=f"--{field}"):
            require_declarations(settings, [npy(tmp_path, MOTION)])
        with pytest.raises(DataError, match=f"--{field}"):
            read_one(npy(tmp_path, MOTION), **{field: None})
    require_declarations(SourceSettings(up="y"), [Path("a.trc")])


def test_a_kind_that_lacks_something_does_not_stop_the_others(caplog):
    require_declarations(SourceSettings(), [Path("a.bvh"), Path("b.c3d")])
    assert "b.c3d does not state its up" in caplog.text


def test_a_sources_table_wins_over_the_file(tmp_path):
    np.savez(tmp_path / "a.npz", joints=MOTION, fps=120)
    trc = text(tmp_path / "a.trc", trc_text(units="mm", fps=120))
    common = SourceSettings(units="m", up="+y", fps=25)
    for path in (tmp_path / "a.npz", trc):
        (own,) = read_tracks(path, "a", common, Tally())
        table = matched_source(common, {"fps": 30, "units": "m"})
        (corrected,) = read_tracks(path, "a", pickle.loads(pickle.dumps(table)), tally := Tally())
        assert (own.fps, corrected.fps, corrected.times, tally.warnings) == (120, 30, None, [])


@pytest.mark.parametrize(("stated", "stamped"), [(120, 120), (None, 120), (120, 30), (None, 30)])
def test_a_corrected_rate_moves_only_the_times_that_came_from_the_wrong_one(
    tmp_path, stated, stamped
):
    frames = np.r_[:20, 50:70]
    beside = {"time": (frames / stamped).round(3)} | ({"fps": stated} if stated else {})
    np.savez(tmp_path / "a.npz", joints=MOTION, **beside)
    table = matched_source(SourceSettings(units="m", up="+y"), {"fps": 30})
    (track,) = read_tracks(tmp_path / "a.npz", "a", table, Tally())
    np.testing.assert_allclose(track.times * 30, frames)


def test_a_tables_preset_replaces_the_common_one():
    common = SourceSettings(fps=25).for_tool("mmpose")
    matched = matched_source(common, {"preset": "amass", "up": "y"})
    assert matched.model_dump(exclude_defaults=True) == {
        **{"preset": "amass", "units": "m", "up": "+y", "fps": 25}
    }
