"""Which entry of a side file is a track's, and presence files that do not fit it."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from posetok.errors import DataError, UsageError
from posetok.pose.track import Tally, TrackId
from posetok.readers.read import require_declarations
from posetok.readers.settings import SourceSettings
from posetok.readers.side_files import check_side_names, side_sources
from track_files import MOTION, OTHER, frame_rows, jsonl, npy, read_all, read_one, text, trc_text


def with_rates(tmp_path, table):
    return SourceSettings(fps_json=text(tmp_path / "fps.json", json.dumps(table)))


@pytest.mark.parametrize(
    ("table", "rate"),
    [
        ({"day2": 25}, "25.0"),
        ({"day2.mp4": 25}, "25.0"),
        ({"C:\\videos\\street\\day2.MOV": "50/2", "park/day2.mp4": 60}, "25.0"),
        ({"day2": 60, "street/day2.npy": 25}, "25.0"),
        ({"park/day2": 25, "day": 25, "day2_1": 25}, ""),
    ],
)
def test_a_rate_is_found_by_file_name(tmp_path, table, rate):
    settings = with_rates(tmp_path, table)
    assert side_sources(TrackId("street/day2", "_0"), settings) == {"fps": rate}


def test_an_accented_id_is_found_under_either_spelling(tmp_path):
    settings = with_rates(tmp_path, {"caf\u00e9": 25})
    assert side_sources(TrackId("cafe\u0301"), settings) == {"fps": "25.0"}


@pytest.mark.parametrize("name", ["street/day2.txt", "day2.txt", "day2.mp4.txt"])
def test_a_file_is_found_by_file_name(tmp_path, name):
    (tmp_path / "street").mkdir()
    path, settings = text(tmp_path / name, "1"), SourceSettings(presence_dir=tmp_path)
    assert side_sources(TrackId("street/day2"), settings) == {"presence": path}


def test_a_name_that_fits_two_is_refused(tmp_path):
    settings = with_rates(tmp_path, {"a/walk": 25, "b/walk": 30})
    check_side_names(["a/walk", "b/walk"], settings)
    with pytest.raises(DataError, match="could both be its rate"):
        side_sources(TrackId("walk"), settings)
    text(tmp_path / "walk.txt", "1")
    for shared in (with_rates(tmp_path, {"walk.mp4": 25}), SourceSettings(presence_dir=tmp_path)):
        with pytest.raises(DataError, match="meant for 'a/walk' or for 'b/walk'"):
            check_side_names(["a/walk", "b/walk", "run"], shared)
    rows = frame_rows(video_id="a/walk") + frame_rows(video_id="b/walk")
    with pytest.raises(DataError, match="meant for 'a/walk'"):
        read_all(jsonl(tmp_path / "all.jsonl", rows), presence_dir=tmp_path)


def test_a_listed_rate_corrects_the_files_own(tmp_path):
    rates = with_rates(tmp_path, {"clip": 30}).fps_json
    track = read_one(text(tmp_path / "a.trc", trc_text(fps=120)), fps=None, fps_json=rates)
    assert (track.fps, track.times, len(track)) == (30, None, 40)


@pytest.mark.parametrize("count", [0, 20, 39, 42, 80])
def test_a_presence_file_must_be_as_long_as_its_track(tmp_path, count):
    (folder := tmp_path / "seen").mkdir()
    path = npy(tmp_path, MOTION)
    npy(folder, np.ones(count))
    if abs(count - 40) <= 2:
        assert_array_equal(read_one(path, presence_dir=folder).presence[:40], np.ones(40))
    else:
        with pytest.raises(DataError, match=f"presence file .* {count} rows, and the track 40"):
            read_one(path, presence_dir=folder)


def test_a_video_without_presence_scores_fails(tmp_path):
    (folder := tmp_path / "seen").mkdir()
    with pytest.raises(DataError, match="no presence file"):
        read_one(npy(tmp_path, MOTION), presence_dir=folder)
    assert (
        read_one(npy(tmp_path, MOTION), presence_dir=folder, require_presence=False).presence
        is None
    )


def test_the_fps_table(tmp_path):
    path, table = npy(tmp_path, np.stack([MOTION, OTHER])), tmp_path / "fps.json"
    text(table, '\ufeff{"clip": "24000/1001", "clip_1": 50, "broken": 0}')
    rates = [track.fps for track in read_all(path, fps=None, fps_json=table).values()]
    assert rates == [24000 / 1001, 50]
    text(table, '{"other": 25}')
    with pytest.raises(DataError, match=r"'clip' is missing from the fps table.*'other'"):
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
