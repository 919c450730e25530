"""Settings, presets, the fps table and presence files."""

import json
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pydantic import ValidationError

from posetok.errors import DataError, UsageError
from posetok.pose.settings import CleanSettings
from posetok.pose.track import Tally
from posetok.readers.read import require_declarations
from posetok.readers.settings import PRESETS, Preset, SourceSettings
from track_files import MOTION, OTHER, npy, read_all, read_one, text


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
        {"joints": {"tail": 1}},
        {"joints": {"nose": {"a": 0.4}}},
    ],
)
def test_impossible_settings(fields):
    with pytest.raises(ValidationError):
        SourceSettings(**fields)


def test_presets_are_valid_and_only_some_fix_a_rate():
    rates = {"mdm": 20, "humanml3d": 20, "aist": 60, "ntu": 30}
    assert set(PRESETS) == set(get_args(Preset))
    for name, tables in PRESETS.items():
        CleanSettings(**tables.get("clean", {}))
        assert SourceSettings(**tables["source"]).fps == rates.get(name)


def test_nothing_is_guessed(tmp_path):
    for field in ("units", "up", "fps"):
        settings = SourceSettings(**{"units": "m", "up": "y", "fps": 30, field: None})
        with pytest.raises(UsageError, match=f"--{field}"):
            require_declarations(settings, [Path("a.trc"), Path("b.npy")])
        with pytest.raises(DataError, match=f"--{field}"):
            read_one(npy(tmp_path, MOTION), **{field: None})
    require_declarations(SourceSettings(up="y"), [Path("a.trc")])


def test_the_fps_table(tmp_path):
    path, table = npy(tmp_path, np.stack([MOTION, OTHER])), tmp_path / "fps.json"
    text(table, '\ufeff{"clip": "24000/1001", "clip_1": 50, "broken": 0}')
    rates = [track.fps for track in read_all(path, fps=None, fps_json=table).values()]
    assert rates == [24000 / 1001, 50]
    text(table, '{"clip.mp4": 25}')
    with pytest.raises(DataError, match=r"'clip' is missing from the fps table.*'clip.mp4'"):
        read_all(path, fps=None, fps_json=table)
    tally = Tally()
    assert read_all(path, tally, fps=12, fps_json=table)["clip_0"].fps == 12
    assert "using --fps 12" in tally.warnings[0]


@pytest.mark.parametrize("content", ["", "[25]", "{}", '{"a": 25, "a": 30}', '{"a": "fast"}'])
def test_a_bad_fps_table_stops_the_run(tmp_path, content):
    settings = SourceSettings(units="m", up="y", fps_json=text(tmp_path / "fps.json", content))
    with pytest.raises(UsageError, match="--fps-json"):
        require_declarations(settings, [Path("a.npy")])


SCORES = [0.0 if 10 <= n < 14 or n == 39 else 0.875 for n in range(40)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clip.npy", None),
        ("clip.json", json.dumps([score or None for score in SCORES])),
        ("clip.txt", "\r\n".join(map(str, SCORES))),
        ("clip.csv", "score\n" + "\n".join(map(str, SCORES))),
        ("clip.csv", "Frame;Score\n" + "".join(f"{n};0,875\n" for n, s in enumerate(SCORES) if s)),
    ],
    ids=range(5),
)
def test_presence_files(tmp_path, name, content):
    folder, tally = tmp_path / "presence", Tally()
    folder.mkdir()
    npy(folder, SCORES) if content is None else text(folder / name, content)
    track = read_one(npy(tmp_path, MOTION), tally, presence_dir=folder)
    assert_array_equal(track.presence, SCORES)
    assert not tally.warnings


def test_missing_short_and_wrong_presence_files(tmp_path):
    path, folder, tally = npy(tmp_path, MOTION), tmp_path / "presence", Tally()
    folder.mkdir()
    with pytest.raises(DataError, match=r"no presence file .*clip.npy.*require_presence=false"):
        read_one(path, presence_dir=folder, require_presence=True)
    assert read_one(path, tally, presence_dir=folder).presence is None
    assert tally.counts["videos.without_presence"] == 1
    npy(folder, np.ones(20))
    assert read_one(path, tally, presence_dir=folder).presence.tolist() == [1] * 20 + [0] * 20
    assert "no presence file" in tally.warnings[0]
    assert "20 presence scores for 40 frames" in tally.warnings[1]
    npy(folder, np.ones((40, 2)))
    with pytest.raises(DataError, match=r"presence file .* one score a frame"):
        read_one(path, presence_dir=folder)
