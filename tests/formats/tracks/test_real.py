"""Real output of pose tools, through the commands in docs/inputs.md."""

import json
import re
import shlex
from pathlib import Path

import pytest

from support import posetok

DOCS = Path(__file__).parents[3] / "docs" / "inputs.md"


def run_documented(shared, tmp_path, marked_by, files, more=()):
    """Run the one command in the docs that has this flag, on these files."""
    commands = re.findall(
        r"^posetok run --input-dir \S+ --output-dir \S+ (.*)$", DOCS.read_text(), re.M
    )
    (flags,) = [shlex.split(command) for command in commands if marked_by in command]
    tracks = shared / "data" / "tracks"
    flags = [str(tracks / "motionbert_fps.json") if flag == "fps.json" else flag for flag in flags]
    paths = sorted(tracks.glob(files))
    arguments = ["run", *map(str, paths), "--output-dir", str(tmp_path), "--workers", "1", *flags]
    return paths, posetok(*arguments, *more, expect=None)


@pytest.mark.parametrize(
    ("marked_by", "files", "windows"),
    [
        ("--source motionbert", "motionbert/*", None),
        ("--source mhformer", "mhformer/*", None),
        ("--units mm", "video2bvh/*", None),
        ("--source mdm", "mdm/*", [36]),
        ("--source pose2sim", "trc/pose2sim_*", [6, 1]),
        ("--source opencap", "trc/opencap_*", None),
    ],
)
def test_every_file_gives_tokens(shared, tmp_path, marked_by, files, windows):
    paths, result = run_documented(shared, tmp_path, marked_by, files)
    assert result.returncode == 0, result.stdout + result.stderr
    warnings = [line for line in (result.stdout + result.stderr).splitlines() if "warning" in line]
    assert len(warnings) == ("pose2sim" in files)
    assert all("states 50 frames, but it holds 25" in warning for warning in warnings)
    texts = [(tmp_path / f"{path.stem}_tokens.jsonl").read_text() for path in paths]
    starts = [[json.loads(line)["window_id"] for line in text.splitlines()] for text in texts]
    assert starts and all(starts)
    if windows:  # every whole window of the track
        assert starts == [list(range(0, 8 * count, 8)) for count in windows]


def test_opencap_loses_only_the_second_in_which_its_markers_jump(shared, tmp_path):
    off = ("max_jump", "max_joint_jump", "max_resize", "max_speed", "max_bone_error")
    unscreened = [word for key in off for word in ("--set", f"clean.{key}=0")]
    for name, more, first in (("screened", [], 32), ("unscreened", unscreened, 0)):
        run_documented(shared, tmp_path / name, "--source opencap", "trc/opencap_*", more)
        lines = (tmp_path / name / "opencap_walk_tokens.jsonl").read_text().splitlines()
        assert {json.loads(line)["window_id"] for line in lines} >= set(range(first, 104, 8))


def test_2d_keypoints_are_refused(shared, tmp_path):
    _, result = run_documented(shared, tmp_path, "--source mhformer", "not_3d/*")
    assert result.returncode == 1
    assert "2D keypoints" in result.stdout + result.stderr
    assert not list(tmp_path.glob("*_tokens.jsonl"))
