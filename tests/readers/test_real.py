"""Real output of pose tools, through the commands in docs/inputs.md."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import posetok
from posetok.body.body import H36M17
from posetok.cli.main import cli
from posetok.readers.settings import SourceSettings
from posetok.readers.suggest import describe

DOCS = Path(__file__).parents[2] / "docs" / "inputs.md"
# How the row in the docs' table begins, and the files that it is for.
READ = {
    "an animation rig": "bvh/*",
    "a marker system": "c3d/*",
    "BEAT2": "smpl/amass_style_beat2.npz",
    "AIST++": "smpl/aist.pkl",
    "GVHMR": "smpl/hmr4d_results.pt",
    "GLAMR": "smpl/glamr.pkl",
    "HumanML3D": "humanml3d/*",
    "MDM": "mdm/*",
    "MotionBERT": "motionbert/*",
    "MHFormer": "mhformer/*",
    "video2bvh": "video2bvh/*",
    "Pose2Sim": "trc/pose2sim_*",
    "OpenCap": "trc/opencap_*",
    "FreeMoCap": "freemocap/*",
    "NTU": "ntu/*",
    "Vicon": "csv/vicon_*",
    "Captury": "csv/captury_*",
    "Caliscope": "csv/long_caliscope.csv",
}
REFUSED = [
    ("MHFormer", "not_3d/*", "2D keypoints"),
    ("MediaPipe", "mediapipe/*", "image-normalised.*world landmarks"),
    ("Vicon", "csv/nexus_upper_body.csv", "found no r_knee, r_ankle, l_knee, l_ankle"),
]
WHOLE = {"results": 36, "pose2sim_balancing": 6, "pose2sim_standing": 1}  # windows


@pytest.fixture
def tracks(shared):
    return shared / "data" / "tracks"


def run_documented(tracks, out, row, files, more=()):
    (flags,) = re.findall(rf"^\| {re.escape(row)}[^|]*\|[^|]*\| `(.*?)` \|", DOCS.read_text(), re.M)
    flags = [tracks / "motionbert_fps.json" if f == "fps.json" else f for f in flags.split()]
    words = ["run", *sorted(tracks.glob(files)), "--output-dir", out, "--workers", 1, *flags, *more]
    return CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)


def records(out, stem):
    return [json.loads(line) for line in (out / f"{stem}_tokens.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("row", READ)
def test_every_file_gives_upright_tokens(tracks, tmp_path, row):
    result = run_documented(tracks, tmp_path, row, READ[row])
    assert result.exit_code == 0, result.output
    assert not re.search("up axis|human proportions|bend backwards", result.output)
    paths = list(tracks.glob(READ[row]))
    assert paths
    for path in paths:
        written = records(tmp_path, path.stem)
        if path.stem in WHOLE:
            assert [r["window_id"] for r in written] == list(range(0, 8 * WHOLE[path.stem], 8))
        poses = np.asarray(posetok.decode(written[:: len(written) // 20 + 1]))
        at = dict(zip(H36M17.joints, poses.reshape(-1, 17, 3).swapaxes(0, 1), strict=True))
        x, y, z = (at["thorax"] - (at["l_ankle"] + at["r_ankle"]) / 2).mean(axis=0)
        assert y > np.hypot(x, z), path.name


@pytest.mark.parametrize(("row", "files", "reason"), REFUSED)
def test_the_rest_are_refused_for_their_reason(tracks, tmp_path, row, files, reason):
    result = run_documented(tracks, tmp_path, row, files)
    assert result.exit_code == 1
    assert re.search(reason, result.output)
    assert not list(tmp_path.glob("*_tokens.jsonl"))


def test_one_picture_is_read_and_gives_no_window(tracks, tmp_path):
    assert run_documented(tracks, tmp_path, "ROMP", "smpl/romp.npz").exit_code == 0
    assert not any(path.read_text() for path in tmp_path.glob("*_tokens.jsonl"))


def test_opencap_loses_only_the_second_in_which_its_markers_jump(tracks, tmp_path):
    off = ("max_jump", "max_joint_jump", "max_resize", "max_speed", "max_bone_error")
    unscreened = [word for key in off for word in ("--set", f"clean.{key}=0")]
    for name, more, first in (("screened", [], 32), ("unscreened", unscreened, 0)):
        run_documented(tracks, tmp_path / name, "OpenCap", "trc/opencap_*", more)
        starts = {record["window_id"] for record in records(tmp_path / name, "opencap_walk")}
        assert starts >= set(range(first, 104, 8))


@pytest.mark.parametrize("files", READ.values())
def test_the_command_that_inspect_suggests_works(tracks, tmp_path, monkeypatch, files):
    path = min(tracks.glob(files), key=lambda path: path.stat().st_size)
    *_, last = describe(path, SourceSettings())
    words = shlex.split(last.removeprefix("suggested command: posetok"), comments=True)
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(cli, [*words, "--workers", "1"]).exit_code == 0
    assert records(tmp_path / "out", path.stem)
