"""A reader is a module and a registry line. This module is one: poses as bare float32."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from posetok.cli.main import cli
from posetok.errors import DataError
from posetok.pose.track import Tally
from posetok.readers.clip import Clip
from posetok.readers.read import array_track, read_tracks
from posetok.readers.registry import READERS, Reader
from posetok.readers.settings import SourceSettings
from posetok.readers.suggest import describe
from track_files import MOTION, OTHER, npy, read_one


def read_clips(path, settings):
    poses = np.fromfile(path, np.float32).reshape(-1, 17, 3)
    yield Clip(poses.shape, [poses], units="m", up="+y", fps=30, travels=False)


def contents(path):
    return ["bare floats"]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    reader = Reader(__name__, (".toy",), ("units", "up", "fps"))
    monkeypatch.setitem(READERS, "toy", reader)
    (tmp_path / "in").mkdir()
    MOTION.tofile(tmp_path / "in/walk.toy")
    return tmp_path / "in/walk.toy"


def test_a_new_reader_is_listed_run_and_described(toy, tmp_path):
    flags = [f"--input-dir={toy.parent}", f"--output-dir={tmp_path}/out", "--workers=1"]
    assert CliRunner().invoke(cli, ["run", *flags]).exit_code == 0
    records = (tmp_path / "out/walk_tokens.jsonl").read_text().splitlines()
    assert [json.loads(line)["window_id"] for line in records] == [0, 8, 16, 24, 32]
    assert next(describe(toy, SourceSettings())) == "bare floats"
    assert not read_one(toy).travels


def test_an_array_in_memory_is_read_as_its_file_is(tmp_path):
    settings = SourceSettings(units="m", up="+y", fps=30, mirrored=True)
    track = array_track(MOTION, "clip", settings, Tally())
    assert np.array_equal(track.positions, read_one(npy(tmp_path, MOTION), mirrored=True).positions)
    with pytest.raises(DataError, match="--units mm"):
        array_track(MOTION * 1000, "clip", settings, Tally())
    with pytest.raises(DataError, match="2D keypoints"):
        array_track(MOTION[..., :2], "clip", settings, Tally())


def batch(folder):
    return npy(folder, np.stack([MOTION, MOTION * 1000, OTHER]))


DECLARED = SourceSettings(units="m", up="+y", fps=30)


def test_a_bad_clip_fails_alone(tmp_path):
    failures = {}
    tracks = read_tracks(batch(tmp_path), "a", DECLARED, Tally(), failed=failures.__setitem__)
    assert np.array_equal([track.positions for track in tracks], [MOTION, OTHER])
    assert list(failures) == [("a", "_1")]
    assert "--units mm" in str(failures["a", "_1"])
    with pytest.raises(DataError, match=r"^a_1: "):
        list(read_tracks(batch(tmp_path), "a", DECLARED, Tally()))


@pytest.mark.parametrize("how", [{"videos": ["a_2"]}, {"wanted": lambda id: id.suffix == "_2"}])
def test_videos_can_be_picked(tmp_path, how):
    (track,) = read_tracks(batch(tmp_path), "a", DECLARED, Tally(), **how)
    assert np.array_equal(track.positions, OTHER)


def test_a_picked_video_must_be_there(tmp_path):
    with pytest.raises(DataError, match=r"no video 'b'.*like 'a_0'"):
        list(read_tracks(batch(tmp_path), "a", DECLARED, Tally(), videos=["b"]))
