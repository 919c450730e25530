"""Real output of pose tools, read with the flags in docs/inputs.md."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import posetok
from posetok.body.body import H36M17
from posetok.cli.main import cli
from posetok.errors import DataError
from posetok.readers.settings import SourceSettings
from posetok.readers.suggest import describe

DOCS = Path(__file__).parents[2] / "docs" / "inputs.md"
# The files, and how their row in the manual's table begins.
READ = {
    "bvh/*": "an animation rig",
    "c3d/*": "a marker system",
    "smpl/amass_style_beat2.npz": "BEAT2",
    "smpl/aist.pkl": "AIST++",
    "smpl/hmr4d_results.pt": "GVHMR",
    "smpl/glamr.pkl": "GVHMR",
    "humanml3d/*": "HumanML3D",
    "mdm/*": "MDM",
    "motionbert/*": "MotionBERT",
    "mhformer/*": "MHFormer",
    "video2bvh/*": "video2bvh",
    "trc/pose2sim_*": "Pose2Sim",
    "trc/opencap_*": "OpenCap",
    "freemocap/*": "FreeMoCap",
    "ntu/*": "NTU",
    "csv/vicon_*": "Vicon",
    "csv/captury_*": "Captury",
    "csv/long_caliscope.csv": "Caliscope",
}
WHOLE = {"results": 36, "pose2sim_balancing": 6, "pose2sim_standing": 1}  # windows


@pytest.fixture
def tracks(shared):
    return shared / "data" / "tracks"


def documented(tracks, row):
    flags = re.findall(rf"^\| {re.escape(row)}[^|]*\|[^|]*\|(.*)\|", DOCS.read_text(), re.M)[0]
    words = flags.replace("`", "").replace("fps.json", str(tracks / "motionbert_fps.json")).split()
    return {
        flag[2:].replace("-", "_"): value
        for flag, value in zip(words[::2], words[1::2], strict=True)
    }


@pytest.mark.filterwarnings("ignore:.*(windows dropped|header states)")
@pytest.mark.parametrize("files", READ)
def test_every_file_gives_upright_tokens(tracks, files):
    paths = list(tracks.glob(files))
    assert paths
    for path in paths:
        (track,) = posetok.read(path, **documented(tracks, READ[files]))
        records = posetok.tokenize(track)
        if path.stem in WHOLE:
            assert [r["window_id"] for r in records] == list(range(0, 8 * WHOLE[path.stem], 8))
        poses = np.asarray(posetok.decode(records[:: len(records) // 20 + 1]))
        at = dict(zip(H36M17.joints, poses.reshape(-1, 17, 3).swapaxes(0, 1), strict=True))
        x, y, z = (at["thorax"] - (at["l_ankle"] + at["r_ankle"]) / 2).mean(axis=0)
        assert y > np.hypot(x, z), path.name


@pytest.mark.parametrize(
    ("row", "file", "reason"),
    [
        ("MHFormer", "not_3d/keypoints_2d.npz", "2D keypoints"),
        ("MediaPipe", "mediapipe/normalised_jump.csv", "image-normalised.*world landmarks"),
        ("AMASS", "smpl/amass_style_beat2.npz", "up axis is not declared"),
    ],
)
def test_the_rest_are_refused_for_their_reason(tracks, row, file, reason):
    with pytest.raises(ValueError, match=reason):
        posetok.read(tracks / file, **documented(tracks, row))


def test_a_file_without_legs_is_read(tracks):
    with pytest.warns(UserWarning, match="never has r_knee"):
        (track,) = posetok.read(tracks / "csv/nexus_upper_body.csv", **documented(tracks, "Vicon"))
    is_seen = dict(zip(H36M17.joints, np.isfinite(track.positions).any(axis=(0, 2)), strict=True))
    assert is_seen["thorax"]
    assert not is_seen["l_ankle"]


def test_the_deepest_cause_is_named(tracks, tmp_path):
    head, *rows = (tracks / "mediapipe/normalised_jump.csv").read_text().splitlines()
    lines = [f"timestamp,{head}", *(f"{33 * n},{row}" for n, row in enumerate(rows))]
    (tmp_path / "a.csv").write_text("\n".join(lines) + "\n")
    with pytest.raises(DataError, match="image-normalised"):
        posetok.read(tmp_path / "a.csv", source="mediapipe", fps=30)


@pytest.mark.parametrize("files", READ)
def test_the_command_that_inspect_suggests_works(tracks, tmp_path, monkeypatch, files):
    path = min(tracks.glob(files), key=lambda path: path.stat().st_size)
    *_, last = describe(path, SourceSettings())
    words = shlex.split(last.removeprefix("suggested command: posetok"), comments=True)
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(cli, [*words, "--workers", "1"]).exit_code == 0
    assert (tmp_path / f"out/{path.stem}_tokens.jsonl").read_text()
