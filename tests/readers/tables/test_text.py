"""CSV and TRC."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.errors import DataError
from posetok.pose.track import Tally
from track_files import MOTION, csv_text, read_one, text, trc_text


@pytest.mark.parametrize(
    "spelling",
    [
        *("{joint}_{axis}", "{axis}_{joint}", "{joint}.{axis} (m)", "{joint}{axis}"),
        *("{axis}{index}", "joint_{index}_{axis}"),
    ],
)
def test_column_spellings(tmp_path, spelling):
    path = text(tmp_path / "a.csv", csv_text(spelling=spelling))
    assert_array_equal(read_one(path).positions, MOTION)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + csv_text().replace("\n", "\r\n"),
        csv_text().replace("\n", "\r"),
        csv_text().upper().replace(",", " , "),
        csv_text(delimiter="\t"),
        "sep=;\n" + csv_text(delimiter=";").replace(".", ","),
        "Session 4,,\n\n" + csv_text().replace("\n", ",,\n") + "," * 53 + "\n\n",
        csv_text().replace(",-", ",\u2212"),
        "\n".join(",".join(line.split(",")[::-1]) for line in csv_text().splitlines()),
    ],
    ids=range(8),
)
def test_csv_as_spreadsheets_save_it(tmp_path, content):
    track = read_one(text(tmp_path / "a.csv", content))
    assert_array_equal(track.positions, MOTION)
    assert track.times is None


def test_an_empty_row_without_frame_numbers_is_a_missing_frame(tmp_path):
    lines = [line.partition(",")[2] for line in csv_text().splitlines()]
    lines[4] = "," * 50
    expected = MOTION.copy()
    expected[3] = np.nan
    assert_array_equal(read_one(text(tmp_path / "a.csv", "\n".join(lines))).positions, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (csv_text().replace(".", ","), "line 2 has 10. cells and the header 52"),
        (csv_text().replace(str(MOTION[2, 1, 0].item()), "1.2 m"), "line 4, 'r_hip_x': '1.2 m'"),
        (csv_text().replace("_z", "_score"), "2D keypoints"),
        (csv_text().replace("frame", "nose_x"), "'nose_x'"),
        (csv_text().partition("\n")[2], "expected a header"),
    ],
    ids=range(5),
)
def test_bad_csv_names_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_one(text(tmp_path / "a.csv", content))


def test_utf16_is_named(tmp_path):
    for name in ("a.csv", "a.trc", "a.jsonl", "a.json"):
        (tmp_path / name).write_text(csv_text(), encoding="utf-16")
        with pytest.raises(DataError, match="UTF-8"):
            read_one(tmp_path / name)


def test_the_trc_header_gives_units_and_rate(tmp_path):
    path = text(tmp_path / "a.trc", trc_text(MOTION * 1000, units="mm", fps=60))
    track = read_one(path, units=None, fps=None)
    assert (track.units, track.fps, track.times) == ("mm", 60, None)
    assert_array_equal(track.positions, MOTION * 1000)
    tally = Tally()
    assert read_one(path, tally, units="m", fps=30).units == "mm"
    assert len(tally.warnings) == 2


@pytest.mark.parametrize(
    ("first", "start", "original", "expected"),
    [
        (0, 0, 0, 0),
        (1, 1, 0, 0),
        (11, 11, 10, 10),
        (10, 10, 10, 10),
        (11, 10, 1, 10),
        (1, 90, 1, 90),
    ],
)
def test_trc_frames_keep_their_place_in_the_video(tmp_path, first, start, original, expected):
    lines = trc_text(first=first, start=start / 30, original=original).splitlines(True)
    del lines[6 + 4]
    track = read_one(text(tmp_path / "a.trc", "".join(lines)))
    assert_allclose(track.times, (expected + np.delete(np.arange(40), 4)) / 30, rtol=1e-12)


def test_lost_trc_markers(tmp_path):
    saved = MOTION - MOTION[:, :1]
    saved[2, 3] = saved[5, 16] = np.nan
    expected = saved.copy()
    saved[7, 9], expected[7, 9] = 0, np.nan
    content = trc_text(saved).replace("\t\t\t\n", "\r\n")
    assert_array_equal(read_one(text(tmp_path / "a.trc", content)).positions, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (trc_text()[:-200], "line 46 has"),
        (trc_text(units="ft"), "Units is 'ft'"),
        (trc_text().replace("\n30\t30\t", "\n-30\t30\t"), "DataRate"),
        (csv_text(), "expected a TRC header"),
    ],
    ids=range(4),
)
def test_bad_trc_names_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_one(text(tmp_path / "a.trc", content))
