"""CSV as capture programs save it: headers of several rows or none, and more tables around."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok.body.body import H36M17
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers import limits
from track_files import MOTION, OTHER, as_coco, csv_text, read_all, read_one, text, trc_text

JOINTS = H36M17.joints
FLAT = MOTION.reshape(40, -1)
MM = MOTION * 1000


def lines(rows, delimiter=","):
    cells = ([("" if cell != cell else str(cell)) for cell in row] for row in rows)
    return "".join(delimiter.join(row) + "\n" for row in cells)


def over(names):
    return [cell for name in names for cell in (name, "", "")]


def vicon(motion=MM, title="Trajectories", names=JOINTS, first=1):
    header = [
        [title],
        [100],
        ["", "", *over(names)],
        ["Frame", "Sub Frame", *"XYZ" * len(names)],
        ["", "", *["mm"] * 3 * len(names)],
    ]
    frames = ([first + n, 0, *pose.ravel().tolist()] for n, pose in enumerate(motion))
    return lines([*header, *frames, []])


def captury(motion=MM):
    names = [joint + kind for joint in JOINTS for kind in ("Positions", "Angles")]
    both = np.stack([motion, np.ones_like(motion)], axis=2).reshape(len(motion), -1)
    rows = [
        ["Frames", len(motion)],
        ["", "", "", *over(names), "Knee Hip Ratio"],
        ["Frame", "Sub Frame", "Annotations", *"XYZ" * len(names)],
        ["", "", "", *(["mm"] * 3 + ["deg"] * 3) * 17, "Ratio"],
        *([n, 0, "", *row, 1, 2, 3, ""] for n, row in enumerate(both.tolist())),
        [],
        ["Camera Calibration", "Origin", "", "", "Forward"],
        ["", *"XYZXYZ"],
        ["Camera 1", *range(6)],
    ]
    return lines(rows, ";")


def motive():
    def each(cells):
        return [cell for cell in cells for _ in range(7)]

    both = np.concatenate([np.ones((40, 17, 4)), MM], axis=2).reshape(40, -1)
    rows = [
        ["Format Version", 1.23, "Export Frame Rate", 100, "Length Units", "Millimeters"],
        [],
        ["", "Type", *each(["Bone"] * 17)],
        ["", "Name", *each(JOINTS)],
        ["", "ID", *each(f"A{n}" for n in range(17))],
        ["", "", *(["Rotation"] * 4 + ["Position"] * 3) * 17],
        ["Frame", "Time (Seconds)", *"XYZWXYZ" * 17],
        *([n, n / 100, *row] for n, row in enumerate(both.tolist())),
    ]
    return lines(rows)


def read(tmp_path, content, tally=None, **declared):
    return read_one(text(tmp_path / "a.csv", content), tally, **declared)


FORCES = lines([["Devices"], [1000], ["Frame", "Sub Frame", "Fx"], *([n, 0, 1] for n in range(90))])


@pytest.mark.parametrize(
    "content",
    [
        vicon(),
        vicon().replace("\n", ",,\r\n"),
        vicon().replace(",", ";").replace(".", ","),
        vicon().replace("Trajectories\n100", "TRAJECTORIES\n100,Hz").replace("Frame,", "Field #,"),
        FORCES + "\n" + vicon(OTHER, "Model Outputs") + vicon(),
        vicon() + vicon(OTHER, "Model Outputs"),
        vicon(np.concatenate([MM, MM], axis=1), names=[*JOINTS, *(f"*{n}" for n in range(17))]),
        vicon().replace("\n", "\r\r\n"),
        motive(),
    ],
    ids=range(9),
)
def test_a_capture_programs_header_gives_names_units_and_rate(tmp_path, content):
    tally = Tally()
    track = read(tmp_path, content, tally, units=None, fps=None)
    assert (track.units, track.fps, track.times, tally.warnings) == ("mm", 100, None, [])
    assert_array_equal(track.positions, MM)


def test_vicon_counts_from_one_and_leaves_off_lost_markers(tmp_path):
    saved = MM.copy()
    saved[3, 16] = saved[4, 2] = np.nan
    expected = saved.copy()
    saved[5, 9], expected[5, 9] = 0, np.nan
    content = vicon(saved, first=11).replace(",,,\n14,", "\n14,").replace(",,,\n15,", "\n15,")
    for first_frame in (0, 1):
        track = read(tmp_path, content, units=None, first_frame=first_frame)
        assert_array_equal(track.positions, expected)
        assert_allclose(track.times * 100, np.arange(10, 50))


def test_two_subjects(tmp_path):
    names = [f"{subject}:{joint}" for subject in ("Ann", "Bo") for joint in JOINTS]
    both = np.concatenate([MM, OTHER * 1000], axis=1)
    tracks = read_all(text(tmp_path / "a.csv", vicon(both, names=names)), units=None)
    assert_array_equal(tracks["clip_ann"].positions, MM)
    assert_array_equal(tracks["clip_bo"].positions, OTHER * 1000)
    tracks = read_all(text(tmp_path / "a.trc", trc_text(both, names, "mm")), units=None)
    assert_array_equal(tracks["clip_ann"].positions, MM)
    assert_array_equal(tracks["clip_bo"].positions, OTHER * 1000)


def test_captury(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_VALUES", 1000)
    tally = Tally()
    assert_array_equal(read(tmp_path, captury(), tally, units="mm").positions, MM)
    assert not tally.warnings
    read(tmp_path, captury().replace("Frames;40", "Frames;50"), tally, units="mm")
    assert "states 50 frames" in tally.warnings[0]


@pytest.mark.parametrize("index", [None, "frame"])
def test_columns_of_two_levels_from_pandas(tmp_path, index):
    pd = pytest.importorskip("pandas")
    scored = np.concatenate([MOTION, np.full((40, 17, 1), 0.5, "f4")], axis=2).reshape(40, -1)
    columns = pd.MultiIndex.from_product([JOINTS, ["x", "y", "z", "likelihood"]])
    track = read(tmp_path, pd.DataFrame(scored, columns=columns).rename_axis(index).to_csv())
    assert_array_equal(track.positions, MOTION)
    assert (track.confidence == 0.5).all()


def test_a_row_of_units_under_a_plain_header(tmp_path):
    content = csv_text(MM).replace("\n", "\n" + ",mm" * 51 + "\n", 1)
    assert read(tmp_path, content, units=None).units == "mm"


@pytest.mark.parametrize("rest", ["\nEvents\nname,frame\nheel strike,12\n", "Total frames,40\n"])
def test_another_table_after_the_frames(tmp_path, rest):
    assert_array_equal(read(tmp_path, csv_text() + rest).positions, MOTION)


def test_more_motion_after_the_frames_is_not_lost_in_silence(tmp_path):
    with pytest.raises(DataError, match=r"line 43 \('Trial 2'\) is not a frame"):
        read(tmp_path, csv_text() + "\nTrial 2\n" + csv_text(OTHER))
    fewer = csv_text(OTHER[:, :14])[800:].partition("\n")[2]
    with pytest.raises(DataError, match="is not a frame"):
        read(tmp_path, csv_text() + "\nTrial 2\n" + fewer)


def with_columns(names, values):
    head, *rows = csv_text().splitlines()
    return lines([[head, *names], *([row, *values(n)] for n, row in enumerate(rows))])


def test_a_repeated_column_matters_only_if_it_is_used_and_differs(tmp_path):
    unused = ["note", "note", "score", "score", *["ball_x", "ball_y", "ball_z"] * 2, "frame"]
    content = with_columns(unused, lambda n: [*range(10), n])
    assert_array_equal(read(tmp_path, content).positions, MOTION)
    for name in ("frame", "l_knee_y"):
        with pytest.raises(DataError, match=f"'{name}' twice"):
            read(tmp_path, with_columns([name], lambda n: [n + 1]))


def test_a_visibility_after_each_point_is_its_own(tmp_path):
    scores = np.random.default_rng(0).random((40, 17, 1), "f4")
    names = [name for j in JOINTS for name in (f"{j}_x", f"{j}_y", f"{j}_z", "visibility")]
    rows = np.concatenate([MOTION, scores], axis=2).reshape(40, -1).tolist()
    assert_array_equal(read(tmp_path, lines([names, *rows])).confidence, scores[..., 0])


@pytest.mark.parametrize("prefix", ["", "body_"])
def test_freemocap_with_its_face_beside_the_body(tmp_path, prefix):
    points = [*(prefix + joint for joint in JOINTS), *(f"face_{n:04}" for n in range(40))]
    rows = np.concatenate([FLAT, np.ones((40, 120))], axis=1).tolist()
    content = lines([[f"{point}_{axis}" for point in points for axis in "xyz"], *rows])
    assert_array_equal(read(tmp_path, content, skeleton="mediapipe33").positions, MOTION)


def test_a_mapping_by_hand_keeps_the_prefix(tmp_path):
    content = csv_text(spelling="body_{joint}_{axis}")
    track = read(tmp_path, content, joints={joint: f"body_{joint}" for joint in JOINTS})
    assert_array_equal(track.positions, MOTION)


KEPT = np.r_[:10, 25:40]


@pytest.mark.parametrize("delimiter", [",", " ", "\t", ";"])
@pytest.mark.parametrize(
    "leading", [lambda n: [n], lambda n: [n / 30], lambda n: [n, n / 30]], ids=range(3)
)
def test_no_header(tmp_path, delimiter, leading):
    content = lines(([*leading(n), *FLAT[n].tolist()] for n in KEPT.tolist()), delimiter)
    track = read(tmp_path, content, skeleton="h36m17")
    assert_array_equal(track.positions, MOTION[KEPT])
    assert_allclose(track.times * 30, KEPT)
    with pytest.raises(DataError, match="Give --skeleton h36m17 or --skeleton coco17"):
        read(tmp_path, content)


@pytest.mark.parametrize("index", [True, False])
def test_pandas_numbers_for_columns_are_no_frame(tmp_path, index):
    saved = MOTION.copy()
    saved[0] = np.nan
    frame = pytest.importorskip("pandas").DataFrame(saved.reshape(40, -1))
    for header in (True, False):
        track = read(tmp_path, frame.to_csv(index=index, header=header), skeleton="h36m17")
        assert_array_equal(track.positions, saved)


def test_no_header_with_confidence_or_with_a_stray_column(tmp_path):
    scored = np.concatenate([as_coco(), np.full((40, 17, 1), 0.5)], axis=2).reshape(40, -1)
    assert (read(tmp_path, lines(scored.tolist()), skeleton="coco17").confidence == 0.5).all()
    with pytest.raises(DataError, match="column 1 does not rise"):
        read(tmp_path, lines([*row, 7] for row in FLAT[[0, 2, 1]].tolist()), skeleton="h36m17")


def test_a_broken_first_frame_is_not_taken_for_a_title(tmp_path):
    with pytest.raises(DataError, match="expected a header"):
        read(tmp_path, lines([FLAT[0, :30].tolist(), *FLAT[1:].tolist()]), skeleton="h36m17")


def test_qualisys_without_a_row_of_column_names(tmp_path):
    above = [["NO_OF_MARKERS", 17], ["FREQUENCY", 200], ["MARKER_NAMES", *JOINTS]]
    track = read(tmp_path, lines([*above, *FLAT.tolist()], "\t"), fps=None)
    assert track.fps == 200
    assert_array_equal(track.positions, MOTION)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (vicon()[:-300], "cut short .line 45"),
        (vicon().replace(".", ","), "decimal commas"),
        (vicon().replace("mm,mm,mm", "cm,cm,cm", 1), "several units: cm, mm"),
        (vicon(MM[:0], names=[f"m{n}" for n in range(2001)]), "over 2,000 points"),
    ],
    ids=range(4),
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content, units="mm")


NO_RATE = trc_text(fps=60).replace("\n60\t60\t", "\n0\t60\t")


@pytest.mark.parametrize(
    "content",
    [
        NO_RATE,
        NO_RATE.replace("\t60\t", "\t0.0\t"),
        NO_RATE.replace("\t60\t", "\t100\t"),
        trc_text(fps=1e9).replace("1000000000.0\t1000000000.0", "0\t60"),
        trc_text(fps=60).replace("X1\tY1\tZ1", "X0\tY0\tZ1"),
    ],
    ids=["camera rate", "times alone", "wrong camera rate", "no times", "axes from 0"],
)
def test_trc_without_a_rate_or_with_other_axes(tmp_path, content):
    track = read_one(text(tmp_path / "a.trc", content), fps=None)
    assert (track.fps, track.times) == (60, None)
    assert_array_equal(track.positions, MOTION)


LONG = [[n, j, *MOTION[n, j].tolist()] for n in range(2) for j in range(17)]
SAMPLES = {
    "vicon": vicon(MM[:3]),
    "captury": captury(MM[:3]),
    "bare": lines([n, *FLAT[n].round(2).tolist()] for n in range(3)),
    "long": lines([["frame", "joint", *"xyz"], *LONG]),
    "clock": csv_text(MOTION[:3]).replace("frame", "ts").replace("\n", "\n0 days 00:00:0", 3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLES)
def test_edited_cells_give_tracks_or_a_data_error(tmp_path, name):
    chance, refused, delimiter = random.Random(0), 0, ";" if name == "captury" else ","
    odd = ["", "x", "Y", "mm", "inf", "1e99", "-1", '"', "\n", "frame", "9" * 30, "1:2", "²", "\0"]
    for _ in range(80):
        rows = [line.split(delimiter) for line in SAMPLES[name].splitlines()]
        for _ in range(chance.choice([1, 2, 6])):
            row = chance.choice(rows)
            at = chance.randrange(min(len(row) + 1, chance.choice([3, 200])))
            row[at : at + chance.choice([0, 1, 1, 200])] = chance.sample(odd, chance.choice([0, 1]))
        try:
            read_all(
                text(tmp_path / "a.csv", lines(rows, delimiter)),
                skeleton="h36m17",
                units="relative",
            )
        except DataError:
            refused += 1
    assert 8 < refused < 80
