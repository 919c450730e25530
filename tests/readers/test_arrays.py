import io
import itertools
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from posetok.cli.main import cli
from posetok.errors import DataError
from posetok.readers.read import track_stem
from posetok.readers.settings import SourceSettings
from posetok.readers.suggest import describe
from track_files import MOTION, OTHER, npy, read_all, read_one


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4", ">f8"])
@pytest.mark.parametrize("order", "CF")
def test_any_float_type_and_memory_order(tmp_path, dtype, order):
    saved = np.asarray(MOTION, dtype, order)
    track = read_one(npy(tmp_path, saved))
    assert track.positions.dtype == np.float32
    assert_array_equal(track.positions, saved.astype(np.float32))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_any_declared_axis_order(tmp_path, order):
    axes = [("person", "time", "joint", "xyz")[axis] for axis in order]
    tracks = read_all(npy(tmp_path, np.stack([MOTION, OTHER]).transpose(order)), axes=axes)
    assert list(tracks) == ["clip_0", "clip_1"]
    assert_array_equal(tracks["clip_0"].positions, MOTION)
    assert_array_equal(tracks["clip_1"].positions, OTHER)


def test_a_batch_of_one_keeps_the_id_and_flat_poses_are_read(tmp_path):
    for saved in (MOTION[None], MOTION.reshape(-1, 51), np.asfortranarray(MOTION.reshape(-1, 51))):
        assert_array_equal(read_all(npy(tmp_path, saved))["clip"].positions, MOTION)


def test_confidence_and_broken_coordinates(tmp_path):
    scores = np.random.default_rng(0).random((40, 17, 1))
    saved = np.concatenate([MOTION, scores], axis=2)
    saved[3, 5, 0], saved[4, 6, 2] = np.nan, 1e300
    track = read_one(npy(tmp_path, saved))
    assert_array_equal(track.confidence, scores[..., 0].astype(np.float32))
    assert np.argwhere(np.isnan(track.positions).all(axis=2)).tolist() == [[3, 5], [4, 6]]
    assert np.isnan(track.positions).sum() == 6


def test_lengths_cut_off_padding(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, motion=np.stack([MOTION, OTHER]), lengths=[7, 30])
    tracks = read_all(path)
    assert_array_equal(tracks["clip_0"].positions, MOTION[:7])
    assert_array_equal(tracks["clip_1"].positions, OTHER[:30])
    np.savez(path, motion=np.stack([MOTION, OTHER]), lengths=[7, 41])
    with pytest.raises(DataError, match="lengths to hold 2 numbers from 0 to 40"):
        read_all(path)


def test_frame_numbers_and_confidence_beside_the_poses(tmp_path):
    path, frames = tmp_path / "a.npz", np.arange(90, 10, -2)
    scores = np.random.default_rng(0).random((2, 40, 17), np.float32)
    np.savez(path, joints=np.stack([MOTION, OTHER]), frame_ids=frames, scores=scores)
    track = read_all(path)["clip_1"]
    assert_array_equal(track.times, frames[::-1] / 30)
    assert_array_equal(track.positions, OTHER[::-1])
    assert_array_equal(track.confidence, scores[1, ::-1])
    assert read_all(path, frame_key="")["clip_1"].times is None
    with pytest.raises(DataError, match="expected scores of shape"):
        read_all(path, time_key="scores")


def test_the_key_is_chosen_only_when_there_is_one_choice(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, flat=MOTION[..., :2], poses=MOTION, trans=MOTION[:, 0], name="walk")
    assert_array_equal(read_one(path).positions, MOTION)
    np.savez(path, truth=MOTION, guess=OTHER)
    assert_array_equal(read_one(path, key="guess").positions, OTHER)
    for key in (None, "gues"):
        with pytest.raises(DataError, match=r"truth \(40, 17, 3\), guess .* --key"):
            read_one(path, key=key)


@pytest.mark.parametrize("shape", [(40, 78), (40, 26, 3)])
def test_unknown_body_model_parameters_are_listed(tmp_path, shape):
    path = tmp_path / "a.npz"
    np.savez(path, poses=np.ones(shape), betas=np.ones(16), trans=np.ones((40, 3)))
    with pytest.raises(DataError, match=r"body-model parameters.*poses \(40, .*betas \(16,\)"):
        read_one(path, skeleton="smpl24")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 40, 17, 2), "2D keypoints"),
        ((40, 22, 3), "--skeleton smpl22"),
        ((40, 27, 3), r"\[source.joints\]"),
        ((2, 22, 3, 40), "--source mdm"),
        ((40, 251), "source.axes"),
        ((), "expected the axes"),
    ],
)
def test_wrong_shapes_name_the_fix(tmp_path, shape, message):
    with pytest.raises(DataError, match=message):
        read_all(npy(tmp_path, np.ones(shape)))


def test_a_track_without_frames_is_empty(tmp_path):
    assert read_one(npy(tmp_path, MOTION[:0])).positions.shape == (0, 17, 3)


def test_arrays_appended_to_one_file_are_not_lost_in_silence(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, MOTION)
        np.save(file, OTHER)
    with pytest.raises(DataError, match="several times"):
        read_one(tmp_path / "a.npy")


@pytest.mark.parametrize(("frames", "message"), [(10**9, "limit"), (10**6, "cut short")])
def test_a_header_is_not_trusted(tmp_path, frames, message):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (frames, 17, 3)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("poses.npy", header.getvalue())
    with pytest.raises(DataError, match=message):
        read_one(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, lambda f, a: np.save(f, {"joints": a}), np.save])
def test_float64_needs_the_track_and_at_most_one_copy_of_the_file(tmp_path, save):
    path = tmp_path / ("a.npz" if save is np.savez else "a.npy")
    save(path, np.tile(MOTION.astype(np.float64), (2500, 1, 1)))
    tracemalloc.start()
    track = read_one(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(track.positions[-40:], MOTION)
    assert peak < track.positions.nbytes + 10e6 + path.stat().st_size * (save is not np.save)


def test_stems():
    names = ["a.b.NPY", "-x y.jsonl.zst", "a.trc", "notes.txt", ".npy", "a.gz"]
    assert [track_stem(name) for name in names] == ["a.b", "-x y", "a", None, None, None]


def test_describe_suggests_flags(tmp_path):
    z_up_mm = MOTION[..., [2, 0, 1]] * 1000
    first, *_, last, _ = describe(npy(tmp_path, z_up_mm), SourceSettings())
    assert first == "array: (40, 17, 3) float32"
    assert "--skeleton h36m17 --units mm --up +z --fps" in last


def test_a_single_frame_without_a_time_axis(tmp_path):
    assert_array_equal(read_one(npy(tmp_path, MOTION[0])).positions, MOTION[:1])


@pytest.mark.parametrize(("frames", "is_said"), [(1, False), (16, True)])
def test_one_frame_shows_no_fixed_pelvis(tmp_path, frames, is_said):
    path = npy(tmp_path, (MOTION - MOTION[:, :1])[:frames])
    flags = f"--output-dir={tmp_path}/out --units=m --up=+y --fps=30 --workers=1 --method=motion"
    result = CliRunner().invoke(cli, ["run", str(path), *flags.split()])
    assert result.exit_code == 0
    assert ("pelvis fixed" in result.output) == is_said


@pytest.mark.parametrize(
    "content",
    [{"joints": [MOTION, OTHER[:20]]}, [{"joints": MOTION}, {"joints": OTHER[:20]}]],
    ids=["lists", "dicts"],
)
def test_a_list_of_people(tmp_path, content):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
    tracks = read_all(tmp_path / "a.pkl")
    assert list(tracks) == ["clip_0", "clip_1"]
    assert_array_equal(tracks["clip_1"].positions, OTHER[:20])


def test_map_coordinates_keep_their_precision(tmp_path):
    far = MOTION + np.array([5e6, 0, -4e5])
    far[0] = 0
    track = read_one(npy(tmp_path, far))
    assert np.isnan(track.positions[0]).all()
    assert np.abs(track.positions[1:] + np.array(track.facts["origin"]) - far[1:]).max() < 1e-6
    assert "origin" not in read_one(npy(tmp_path, MOTION * 1000 + 9000), units="mm").facts


def test_map_coordinates_that_float32_has_rounded_are_refused(tmp_path):
    rounded = (MOTION + np.array([5e6, 0, -4e5])).astype(np.float32)
    for array in (rounded, rounded.astype(np.float64)):
        with pytest.raises(DataError, match=r"multiple of 0\.5\. Save it as float64"):
            read_one(npy(tmp_path, array))
    assert len(read_one(npy(tmp_path, MOTION + np.float32([5e3, 0, 0])))) == 40


def test_rows_as_wide_as_an_smpl_pose_are_asked_about(tmp_path):
    np.savez(tmp_path / "a.npz", poses=np.full((9, 72), 0.01), where=np.ones((9, 3)))
    with pytest.raises(DataError, match="translation_key=NAME"):
        read_one(tmp_path / "a.npz")
    assert len(read_one(tmp_path / "a.npz", translation_key="where")) == 9


def test_a_clock_beside_the_poses_keeps_its_gap(tmp_path):
    frames = np.r_[:20, 320:340]
    np.savez(tmp_path / "a.npz", joints=MOTION, pts=frames / 30)
    assert_array_equal(np.round(read_one(tmp_path / "a.npz").times * 30), frames)
