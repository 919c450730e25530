"""Frame numbers and timestamps under their many names and spellings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posetok.errors import DataError
from posetok.pose.track import Tally
from track_files import MOTION, jsonl, read_one

KEPT = np.r_[:10, 25:40]
EVERY = np.arange(25)
COLUMNS = [
    *(("fnum", 1), ("Frame Counter", 1), ("video_frame", 1), ("elapsed_time", 1 / 30)),
    *(("timestamp_usec", 1e6 / 30), ("elapsed_ms", 1e3 / 30), ("Time (milliseconds)", 1e3 / 30)),
]


@pytest.fixture
def save(tmp_path):
    def save(**columns):
        lists = {name: np.asarray(values).tolist() for name, values in columns.items()}
        rows = [{"joints": MOTION[n].tolist()} | {k: v[n] for k, v in lists.items()} for n in EVERY]
        return jsonl(tmp_path / "a.jsonl", rows)

    return save


@pytest.mark.parametrize(("name", "step"), COLUMNS)
def test_gaps_show(save, name, step):
    path = save(**{name: KEPT * step})
    assert_allclose(read_one(path).times * 30, KEPT)
    path = save(**{name: EVERY * step})
    assert read_one(path).times is None


@pytest.mark.parametrize(("name", "step"), COLUMNS[3:5])
def test_beside_arrays(tmp_path, name, step):
    np.savez(tmp_path / "a.npz", joints=MOTION[KEPT], **{name: KEPT * step + 1.7e9 * 30 * step})
    assert_allclose(read_one(tmp_path / "a.npz").times * 30, KEPT)


def test_timestamps_show_the_gaps_that_a_row_counter_hides(save):
    path = save(frame=EVERY, timestamp_usec=KEPT * 33333)
    assert_allclose(read_one(path).times * 30, KEPT)
    assert read_one(path, time_key="").times is None
    assert read_one(path, fps=None).fps == 30


@pytest.mark.parametrize(
    "columns",
    [
        {"fnum": EVERY + 1},
        {"fnum": [25] * 25},
        {"video_frame": [f"{n}.jpg" for n in EVERY]},
        {"frame_time": [1 / 30] * 25},
        {"elapsed_time": np.random.default_rng(0).uniform(0.02, 0.06, 25)},
        {"elapsed_time": EVERY / 30 + np.random.default_rng(0).uniform(0, 0.005, 25)},
    ],
    ids=range(6),
)
def test_a_column_that_says_nothing_changes_nothing(save, columns):
    path = save(**columns)
    assert read_one(path, tally := Tally()).times is None
    assert not tally.warnings


def test_the_time_that_the_tracker_took_does_not_move_numbered_frames(save):
    took = np.cumsum(np.random.default_rng(0).uniform(0.1, 0.5, 25))
    track = read_one(save(frame=KEPT, elapsed_time=took), tally := Tally())
    assert_allclose(track.times * 30, KEPT)
    assert "'elapsed_time' moves by" in tally.warnings[0]


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6, 10**9])
def test_unix_time_in_any_unit(save, ticks):
    stamps = (1.7e9 + (KEPT + 0.3) / 25) * ticks
    track = read_one(save(timestamp=stamps), fps=None)
    assert track.fps == 25
    assert_allclose(track.times * 25, KEPT)
    numbered = read_one(save(timestamp=stamps, frame=KEPT + 7), fps=25)
    assert_allclose(numbered.times * 25, KEPT + 7)


@pytest.mark.parametrize(
    "spelling",
    [
        *("0 days 00:00:{:09.6f}", "0:00:{:05.2f}", "00:{:.2f}", "P0DT0H0M{:g}S"),
        *("2024-01-31T12:00:{:06.3f}Z", "2024/01/31 12:00:{:06.3f}"),
    ],
)
def test_written_out_times(save, spelling):
    track = read_one(save(time=[spelling.format(n / 25) for n in KEPT]), fps=None)
    assert_allclose(track.times * 25, KEPT)


def test_doubtful_written_times_are_named(save):
    with pytest.raises(DataError, match=r"line 1, 'time': '01/02/2024 12:00:00' is not a time"):
        read_one(save(time=[f"01/02/2024 12:00:{n:02}" for n in EVERY]))
    path = save(time=[f"14:00:{n / 25:.2f}" for n in EVERY])
    with pytest.raises(DataError, match="time of day"):
        read_one(path, fps=None)
    assert read_one(path, fps=None, time_key="time").times[0] == 14 * 3600


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("sec", lambda n: round(n / 30, 2)),
        ("sample", int),
        ("step", lambda n: 4 * n + 1),
        ("pts", lambda n: 1024 + 512 * n),
        ("timecode", lambda n: f"00:00:{(n + 20) // 25:02}:{(n + 20) % 25:02}"),
    ],
)
@pytest.mark.parametrize("counter", [{}, {"frame": EVERY}], ids=["alone", "beside a row counter"])
def test_a_jump_in_a_clock_is_a_gap(save, name, spelled, counter):
    path = save(**{name: list(map(spelled, KEPT))}, **counter)
    assert_allclose(read_one(path, tally := Tally()).times * 30, KEPT)
    assert read_one(path, tally, frame_key="").times is None
    assert read_one(save(**{name: list(map(spelled, EVERY))}), tally).times is None
    assert not tally.warnings


def test_a_long_jump_is_measured_to_the_frame(save):
    frames = np.r_[:12, 312:325]
    assert_allclose(read_one(save(sec=(frames / 30).round(2))).times * 30, frames)


@pytest.mark.parametrize("column", [{"step": EVERY % 13}, {"sec": KEPT // 3}])
def test_a_clock_that_starts_again_or_is_too_coarse_needs_a_decision(save, column):
    with pytest.raises(DataError, match=r"goes from .*source\.frame_key="):
        read_one(save(**column))


def test_counted_footsteps_and_dropped_timecodes_are_no_jumps(save):
    codes = [f"00:00:59;{n}" for n in range(20, 30)] + [f"00:01:00;{n:02}" for n in range(2, 17)]
    assert read_one(save(step=EVERY // 6, sec=EVERY // 20, timecode=codes)).times is None
