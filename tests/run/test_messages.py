"""What a run says when something is amiss names the cause."""

import json

import numpy as np
import pytest

from in_process import posetok
from posetok.body.body import H36M17
from support import DECLARED, motion, outputs, window_lines, write_tracks


def run(tmp_path, *flags, command="run", **options):
    folders = ["--input-dir", tmp_path / "in", "--output-dir", tmp_path / "out"]
    return posetok(command, *folders, *DECLARED, *flags, **options)


def without_head(poses):
    top = H36M17.joints.index("head_top")
    poses[1:, top] = poses[1:, H36M17.parents[top]]


def without_wrist(poses):
    poses[8:, H36M17.joints.index("l_wrist")] = np.nan


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (without_head, ["no length", "at head_top", "clean.canonical_bones"]),
        (without_wrist, ["without a value", "at l_wrist", "source.joints"]),
    ],
)
def test_a_low_yield_names_the_reason_the_joint_and_the_setting(tmp_path, spoil, words):
    write_tracks(tmp_path / "in", 1)
    assert "warning" not in run(tmp_path).stdout
    spoil(poses := motion(64, 0).copy())
    np.save(tmp_path / "in" / "v00.npy", poses)
    (warning,) = (line for line in run(tmp_path).stdout.splitlines() if "warning: only" in line)
    assert all(word in warning for word in words), warning


def test_a_low_yield_of_windows_names_presence(tmp_path):
    write_tracks(tmp_path / "in", 1)
    np.save(tmp_path / "v00.npy", np.full(64, 0.5))
    assert "window.min_presence" in run(tmp_path, "--presence-dir", tmp_path).stdout


def test_more_knots_are_not_advised_against_clipping(tmp_path):
    record = json.loads(window_lines(1, 0)[0])
    record["states"] = (np.array(record["states"]) * 4).tolist()
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "v_cleaned.jsonl").write_text(json.dumps(record) + "\n" + json.dumps(record))
    said = run(tmp_path, "--method", "fit", "--max-cps", 4, command="tokenize").stdout
    assert "--units" in said
    assert "--max-cps" not in said
    assert "1 window with a repeated or backward window_id" in said


@pytest.mark.parametrize("shard_mb", ["32", "0.001"])
def test_an_id_with_a_folder_named_like_an_output_fails_alone(tmp_path, shard_mb):
    write_tracks(write_tracks(tmp_path / "in", 1) / "v00_tokens.jsonl", 1)
    said = run(tmp_path, "--shard-mb", shard_mb, "--workers", 1, expect=1).stdout
    assert "v00_tokens.jsonl/v00_tokens.jsonl mixes up a file and a folder" in said
    assert "1 done, 0 empty, 1 failed, 0 pending" in said


def test_a_file_or_folder_in_the_way_fails_only_its_video(tmp_path):
    write_tracks(write_tracks(tmp_path / "in", 2) / "day", 1)
    (tmp_path / "out" / "v00_tokens.jsonl").mkdir(parents=True)
    (tmp_path / "out" / "day").touch()
    assert "1 done, 0 empty, 2 failed, 0 pending" in run(tmp_path, expect=1).stdout
    (tmp_path / "out" / "v00_tokens.jsonl").rmdir()
    (tmp_path / "out" / "day").unlink()
    assert "3 done" in run(tmp_path).stdout


def test_an_accented_id_needs_no_locale(tmp_path):
    (write_tracks(tmp_path / "in", 1) / "v00.npy").rename(tmp_path / "in" / "café.npy")
    run(tmp_path, env={"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert set(outputs(tmp_path / "out")) == {"café_tokens.jsonl"}


def test_running_out_of_memory_is_no_traceback(tmp_path, monkeypatch):
    from click.testing import CliRunner

    from posetok.cli.main import cli

    monkeypatch.setattr("posetok.executors.queue.status", lambda out: bytes(2**62))
    result = CliRunner().invoke(cli, ["status", str(tmp_path)])
    assert (result.exit_code, "out of memory" in result.output) == (1, True)
