import struct
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mocap_files import CENTRES, MARKER_SETS, c3d_bytes, markers
from posetok.body.body import H36M17
from posetok.body.mapping import map_joints
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.c3d import read_clips
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings

PIG = markers()


def c3d(named=PIG, **how):
    labels, paths = zip(*(named.items() if isinstance(named, dict) else named), strict=True)
    return c3d_bytes(list(labels), np.stack(paths, axis=1), **how)


@pytest.fixture
def read(tmp_path):
    def read(data, tally=None, **declared):
        (tmp_path / "a.c3d").write_bytes(data)
        settings = SourceSettings(up="+z", **declared)
        tracks = list(read_tracks(tmp_path / "a.c3d", "a", settings, tally or Tally()))
        return tracks[0] if len(tracks) == 1 else tracks

    return read


def assert_near_centres(track):
    pose = dict(zip(H36M17.joints, track.positions[0], strict=True))
    for joint, centre in CENTRES.items():
        for side, x in (("l", 1), ("r", -1)):
            error = np.linalg.norm(pose[f"{side}_{joint}"] - np.multiply(centre, (x, 1, 1)))
            assert error <= (31 if joint in ("elbow", "wrist") else 5), joint
    assert pose["head_top"][2] > pose["nose"][2] > pose["thorax"][2] > 1400


@pytest.mark.parametrize("marker_set", MARKER_SETS)
@pytest.mark.parametrize("prefix", ["", "Anna:", "Skeleton_001_"])
def test_each_marker_set(read, marker_set, prefix):
    tally = Tally()
    track = read(c3d({prefix + name: path for name, path in markers(marker_set).items()}), tally)
    assert_near_centres(track)
    assert (track.video_id, track.units, track.fps) == ("a", "mm", 100)
    assert tally.warnings == ["it never has nose, head_top"] * (marker_set == "qualisys")


@pytest.mark.parametrize("processor", [84, 85, 86])
@pytest.mark.parametrize("scale", [-0.1, 0.125])
def test_each_way_of_storing_numbers(read, processor, scale):
    data = c3d(processor=processor, scale=scale, analog=6)
    assert_array_equal(read(data).positions, read(c3d()).positions)


def test_the_first_frame_sets_the_times(read):
    assert_allclose(read(c3d(first=695)).times, np.arange(694, 704) / 100)


def test_frames_past_what_the_header_can_count(read):
    ends = {"TRIAL:ACTUAL_START_FIELD": [65530, 0], "TRIAL:ACTUAL_END_FIELD": [3, 1]}
    for more in (ends, {}):
        assert_allclose(read(c3d(first=65530, more=more)).times, np.arange(65529, 65539) / 100)


@pytest.mark.parametrize("lost", [np.nan, 0])
def test_a_lost_marker_is_missing(read, lost):
    named = markers()
    named["LELB"][3] = lost
    missing = np.isnan(read(c3d(named)).positions).any(axis=2)
    assert np.argwhere(missing).tolist() == [[3, H36M17.joints.index("l_elbow")]]


def test_markers_that_were_taken_off_are_not_used(read):
    never = np.full((10, 3), np.nan)
    assert_near_centres(read(c3d(PIG | {"LKNM": never, "LFEP": never, "LFHD": never})))
    track = read(c3d(PIG | {"LANK": never}), tally := Tally())
    assert np.isnan(track.positions[:, H36M17.joints.index("l_ankle")]).all()
    assert tally.warnings == ["it never has l_ankle"]


def test_angles_are_no_markers_even_when_cut_to_four_letters(read):
    angle = np.ones((10, 3))
    cut = [("LKne", angle), *PIG.items(), ("LHip", angle), ("RKNE", angle)]
    assert_near_centres(read(c3d(cut, more={"POINT:ANGLES": ["LHip", "RKNE"]})))
    listed = {"LKJC": angle, **{f"*{n}": angle for n in range(260)}, **PIG}
    assert_near_centres(read(c3d(listed, more={"POINT:FORCES": ["LKJC"]})))


@pytest.mark.parametrize("described", [True, False])
def test_labels_cut_and_repeated(read, described):
    named = markers("helen hayes")
    more = {"POINT:DESCRIPTIONS": list(named)} if described else {}
    assert_near_centres(read(c3d([(name[:4], path) for name, path in named.items()], more=more)))


def test_each_subject_is_a_track(read):
    both = {
        f"{who}:{name}": path + x
        for who, x in (("A", 0), ("B b", 900))
        for name, path in PIG.items()
    }
    one, other = read(c3d(both | {"Box:top": PIG["LASI"]}))
    assert (one.video_id, other.video_id) == ("a_A", "a_B_b")
    assert_allclose(other.positions, one.positions + 900, atol=1e-3)


def test_units(read):
    inches = c3d({name: path / 25.4 for name, path in PIG.items()}, more={"POINT:UNITS": ["in"]})
    assert_near_centres(read(inches))
    assert read(c3d(), units="m").units == "mm"
    assert read(c3d(more={"POINT:UNITS": ["m"]}), units="mm").units == "mm"  # the header is wrong
    with pytest.raises(DataError, match="--units"):
        read(c3d(more={"POINT:UNITS": [" "]}))


def test_mirrored_axes_keep_the_hips_under_the_pelvis(read):
    flipped = c3d({name: path * (-1, 1, 1) for name, path in PIG.items()})
    assert_near_centres(read(flipped, mirrored=True))


def test_a_cut_file_is_refused(read):
    data = c3d()
    for size in (0, 1, 300, 514, 700, 1024, len(data) - 1):
        with pytest.raises(DataError, match=r"expected a C3D|ends before|states 10 frames"):
            read(data[:size])


@pytest.mark.filterwarnings("error")
def test_fuzzed_files_are_read_or_refused(read):
    rng, outcomes = np.random.default_rng(0), set()
    files = [
        c3d(processor=processor, scale=scale) for processor in (84, 85, 86) for scale in (-1, 0.125)
    ]
    for data in map(bytearray, files * 25):
        places = np.r_[0:24, 512:660, 1024:1100]
        for at in rng.choice(places, rng.integers(1, 4)):
            data[at] = rng.choice([0, 127, 128, 255, rng.integers(256)])
        try:
            outcomes.add(read(data).positions.shape[1:])
        except DataError:
            outcomes.add("refused")
    assert outcomes == {(17, 3), "refused"}


def test_a_file_from_the_c3d_library(read, tmp_path):
    library = pytest.importorskip("c3d")
    writer = library.Writer(point_rate=100.0)
    writer.set_point_labels(list(PIG))
    for pose in np.stack(list(PIG.values()), axis=1):
        writer.add_frames([(np.pad(pose, ((0, 0), (0, 2))), np.empty((0, 0)))])
    with open(tmp_path / "b.c3d", "wb") as file, warnings.catch_warnings(action="ignore"):
        writer.write(file)
    assert_array_equal(read((tmp_path / "b.c3d").read_bytes()).positions, read(c3d()).positions)


def test_real_files_agree_with_the_c3d_library(shared):
    library = pytest.importorskip("c3d")
    for path in sorted(shared.glob("data/tracks/c3d/*.c3d")):
        (clip,) = read_clips(path, SourceSettings())
        with path.open("rb") as handle, warnings.catch_warnings(action="ignore"):
            numbers, frames, _ = zip(*library.Reader(handle).read_frames(), strict=True)
        theirs = np.array(frames)
        seen = (theirs[..., 3:4] >= 0) & theirs[..., :3].any(axis=2, keepdims=True)
        ours = np.concatenate(list(clip.read()))
        assert_array_equal(ours, np.where(seen, theirs[..., :3], np.nan))
        assert clip.frames[0] + 1 == numbers[0]


def test_our_joint_centres_lie_near_those_of_plug_in_gait(shared):
    (clip,) = read_clips(shared / "data/tracks/c3d/plugin_gait.c3d", SourceSettings())
    labels, points = clip.names, np.concatenate(list(clip.read()))
    modelled = {
        side + point for side in "LR" for point in ("FEP", "FEO", "TIO", "CLO", "HUO", "RAO")
    }
    theirs = map_joints(labels).positions(points)
    ours = map_joints(["" if label in modelled else label for label in labels]).positions(points)
    errors = dict(zip(H36M17.joints, np.linalg.norm(ours - theirs, axis=2).mean(0), strict=True))
    documented = {"hip": 30, "knee": 50, "ankle": 30, "shoulder": 20, "elbow": 55, "wrist": 40}
    for joint, most in documented.items():
        assert 0 < (errors[f"l_{joint}"] + errors[f"r_{joint}"]) / 2 < most


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"TRIAL:ACTUAL_START_FIELD": [4464, 1], "TRIAL:ACTUAL_END_FIELD": [4473, 1]}, None),
        (
            {"TRIAL:ACTUAL_START_FIELD": [4464, 1], "TRIAL:ACTUAL_END_FIELD": [4473, 1]},
            (4464, 4473),
        ),
        ({"POINT:LONG_FRAMES": [70009.0]}, None),
    ],
)
def test_a_short_trial_that_starts_past_what_the_header_can_count(read, more, words):
    data = bytearray(c3d(first=70000, more=more))
    if words:
        struct.pack_into("<2H", data, 6, *words)
    assert_allclose(read(data).times, np.arange(69999, 70009) / 100)


def test_a_last_frame_that_wraps_round(read):
    data = bytearray(c3d(first=65530))
    struct.pack_into("<H", data, 8, 3)
    assert_allclose(read(data).times, np.arange(65529, 65539) / 100)


@pytest.mark.parametrize(("word", "channels"), [(0, 6), (6, 6), (600, 6), (60, 1)])
def test_the_frame_size_is_the_one_that_fills_the_file(read, word, channels):
    data = bytearray(c3d(analog=60, more={"ANALOG:USED": [channels], "ANALOG:RATE": [1000.0]}))
    struct.pack_into("<H", data, 4, word)
    assert_array_equal(read(data).positions, read(c3d()).positions)
    with pytest.raises(DataError, match="cut short"):
        read(data[:-100])


@pytest.mark.parametrize(("label", "name"), [("B:{}", "a_B"), ("{}_2", "a_2"), ("{}", "a_1")])
def test_a_second_subject_however_labelled(read, label, name):
    second = [(label.format(marker), path + 900) for marker, path in PIG.items()]
    one, other = read(c3d([*PIG.items(), *second]))
    assert (one.video_id, other.video_id) == ("a", name)
    assert_allclose(other.positions, one.positions + 900, atol=1e-3)
