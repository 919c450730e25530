import imageio_ffmpeg
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posetok import DataError, PosetokError, UsageError, save_motion
from posetok.body.body import H36M17
from posetok.decoding import files
from posetok.pose.track import Tally
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings
from support import motion

POSES = motion(12, 0).copy()
POSES[:2] = POSES[6] = POSES[9, 16] = np.nan


def test_our_reader_takes_a_trc_back(tmp_path):
    (path,) = save_motion(tmp_path / "x.trc", POSES, fps=29.97)
    (track,) = read_tracks(path, "x", SourceSettings(up="+y"), tally := Tally())
    assert_allclose(track.positions, POSES, atol=1e-6)
    assert (track.fps, track.units, tally.warnings) == (29.97, "m", [])
    assert track.times is None or np.allclose(track.times, np.arange(12) / 29.97)


def test_opensim_reads_a_trc(tmp_path):
    opensim = pytest.importorskip("opensim")
    (path,) = save_motion(tmp_path / "x.trc", POSES)
    table = opensim.TimeSeriesTableVec3(str(path)).flatten()
    assert_allclose(table.getMatrix().to_numpy().reshape(POSES.shape), POSES, atol=1e-6)


def test_gaps_in_an_array(tmp_path):
    def saved(gaps):
        return {p.name: np.load(p) for p in save_motion(tmp_path / "x.npy", POSES, gaps=gaps)}

    assert_array_equal(saved(None)["x.npy"], POSES, strict=True)
    held = saved("hold")["x.npy"]
    assert_array_equal(held[:, :16], POSES[[2, 2, 2, 3, 4, 5, 5, 7, 8, 9, 10, 11], :16])
    assert_allclose(held[9, 16] - held[9, 15], POSES[8, 16] - POSES[8, 15], atol=0.03)
    lengths = {name: len(poses) for name, poses in saved("split").items()}
    assert lengths == {"x.000002.npy": 4, "x.000007.npy": 2, "x.000010.npy": 2}


def test_the_camera_follows_the_person_over_a_floor_that_stays(tmp_path):
    poses = POSES[2] + np.arange(40)[:, None, None] * np.float32([0.13, 0, 0])
    poses[30:35] = np.nan
    (path,) = save_motion(tmp_path / "a: 走.mp4", poses, fps=20)
    about, *frames = imageio_ffmpeg.read_frames(path)
    assert (about["fps"], len(frames)) == (20, 40)
    pictures = np.frombuffer(b"".join(frames), "u1").reshape(40, 480, 640, 3)
    is_limb = np.abs(pictures[..., 0].astype(np.int16) - pictures[..., 2]) > 100
    assert_array_equal(is_limb.any(axis=(1, 2)), np.isfinite(poses[:, 0, 0]))
    columns = np.flatnonzero(is_limb.any(axis=(0, 1))) / 640
    assert 0.2 < columns.min() < columns.max() < 0.8
    assert np.abs(pictures[14, -60:].astype(int) - pictures[16, -60:]).mean() > 3


def test_a_failure_of_ffmpeg_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "VIDEO_PIXELS", (641, 480))  # H.264 takes no odd width
    with pytest.raises(PosetokError, match="ffmpeg could not write"):
        save_motion(tmp_path / "x.mp4", POSES)
    assert not list(tmp_path.iterdir())


def test_video_draws_an_unseen_limb_faint(tmp_path):
    def shares(poses):
        (path,) = save_motion(tmp_path / "x.mp4", poses)
        _, first, *_ = imageio_ffmpeg.read_frames(path)
        red, _, blue = np.frombuffer(first, "u1").reshape(-1, 3).astype(int).T
        return (red - blue > 100).sum(), ((red - blue > 8) & (blue > 195)).sum()

    whole, cut = POSES[2:5], POSES[2:5].copy()
    cut[:, H36M17.limbs["r_leg"]] = np.nan
    (orange, faint), (less_orange, more_faint) = shares(whole), shares(cut)
    assert less_orange < 0.7 * orange and more_faint > faint + 300


@pytest.mark.parametrize(
    ("name", "poses", "options", "error", "message"),
    [
        ("x.fbx", POSES, {}, UsageError, "must end in"),
        ("x.bvh", POSES, {"gaps": "fill"}, UsageError, "gaps must be"),
        ("x.bvh", POSES[None], {}, DataError, r"\(T, 17, 3\) or \(T, 22, 3\)"),
        ("x.glb", POSES, {"units": "cm"}, UsageError, "is in metres"),
        ("x.csv", POSES, {}, UsageError, "has no hinges"),
        ("x.bvh", POSES, {"rotations": POSES}, DataError, "expected rotations"),
        ("x.mp4", POSES[:2], {}, DataError, "no frame has a pose"),
    ],
)
def test_refusals(tmp_path, name, poses, options, error, message):
    with pytest.raises(error, match=message):
        save_motion(tmp_path / name, poses, **options)
    assert not list(tmp_path.iterdir())
