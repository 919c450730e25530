"""The stages alone and together, in both formats."""

import json
import re

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import posetok as api
from in_process import as_json, posetok
from posetok.executors import local
from posetok.run.config import load_config
from posetok.run.launch import start
from posetok.run.plan import STAGES
from posetok.run.receipt import ErrorMeter
from posetok.store.jsonl import token_line
from posetok.store.read import read_tokens
from support import DECLARED, motion, outputs, write_tracks, write_windows


@pytest.fixture(scope="module")
def tracks(tmp_path_factory):
    folder = write_tracks(tmp_path_factory.mktemp("tracks"), 1, frames=700)
    gappy = motion(200, 7).copy()
    gappy[40:43] = gappy[100:130, 13] = np.nan
    (folder / "a b").mkdir()
    np.save(folder / "a b" / "-舞.1.npy", gappy)
    np.save(folder / "short.npy", motion(5, 8))
    return folder


def token_lines(out):
    paths = sorted(out / name for name in outputs(out))
    return sorted(token_line(r) for path in paths for batch in read_tokens(path) for r in batch)


@pytest.mark.parametrize(
    ("format_", "flags"),
    [("jsonl", ["--window-frames", 12]), ("parquet", ["--stride", 3, "--method", "fit"])],
)
def test_stages_one_by_one_give_the_tokens_of_run(tracks, tmp_path, format_, flags):
    posetok("run", "--input-dir", tracks, "--output-dir", tmp_path / "run", *DECLARED, *flags)
    together = outputs(tmp_path / "run")
    assert set(together) == {"v00_tokens.jsonl", "a b/-舞.1_tokens.jsonl"}

    source = tracks
    for stage in ("clean", "window", "tokenize"):
        out = tmp_path / stage
        posetok(
            stage,
            "--input-dir",
            source,
            "--output-dir",
            out,
            "--format",
            format_,
            *DECLARED,
            *flags,
        )
        posetok("check", "--deep", source := out)
    assert token_lines(source) == sorted(b"".join(together.values()).splitlines(keepends=True))


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_stages_keep_travel_and_half_seen_frames_whatever_their_method(tmp_path, format_):
    (source := tmp_path / "tracks").mkdir()
    walk = motion(45, 1) + np.arange(45, dtype=np.float32)[:, None, None] * np.float32([0.03, 0, 0])
    walk[10:30, 13] = np.nan
    np.save(source / "walk.npy", walk)
    np.save(source / "fixed.npy", motion(16, 2) - motion(16, 2)[:, :1])
    flags = ["--input-dir", source, *DECLARED, "--output-dir"]
    said = posetok("run", *flags, tmp_path / "xyz").stdout
    assert re.search(r"travel .* m in 1 video left out", said)
    assert "--method motion would keep 61" in said
    assert "unseen" in posetok("run", *flags, tmp_path / "run", "--method", "motion").stdout
    for stage, more in (("clean", DECLARED), ("window", []), ("tokenize", ["--method", "motion"])):
        flags = ["--input-dir", source, "--output-dir", source := tmp_path / stage]
        posetok(stage, *flags, "--format", format_, *more)
    assert records(source) == records(tmp_path / "run")
    status = as_json("status", source)
    assert (status["videos_without_travel"], list(status["sources"])) == (1, ["npy"])


def records(out):
    return [json.loads(line) for line in token_lines(out)]


def test_named_windows_keep_their_stride_and_their_runs_damage_shows(tracks, tmp_path):
    frames, windows = tmp_path / "frames", tmp_path / "windows"
    posetok("clean", tracks / "v00.npy", "--output-dir", frames, *DECLARED)
    posetok("window", "--input-dir", frames, "--output-dir", windows, "--stride", 4)
    path = windows / "v00_cleaned.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:9]))
    result = posetok("tokenize", path, "--output-dir", tmp_path / "tokens")
    assert "9 kept" in result.stdout
    assert "damaged" in result.stderr


def test_a_negative_axis_is_a_value_and_not_a_flag(tmp_path):
    upright = write_tracks(tmp_path / "up", 1) / "v00.npy"
    np.save(tmp_path / "v00.npy", np.load(upright) * np.float32([1, -1, -1]))
    posetok("run", upright, "--output-dir", tmp_path / "a", *DECLARED)
    posetok("run", tmp_path / "v00.npy", "--output-dir", tmp_path / "b", *DECLARED, "--up", "-y")
    assert outputs(tmp_path / "a") == outputs(tmp_path / "b")


def test_parquet_schema_is_fixed(tracks, tmp_path):
    flags = ["--format", "parquet", "--shard-mb", "0.001", *DECLARED]
    posetok("run", "--input-dir", tracks, "--output-dir", tmp_path, *flags)
    first, second = (pq.ParquetFile(path) for path in tmp_path.glob("part-*.parquet"))
    assert first.schema_arrow == second.schema_arrow
    assert first.schema_arrow.names == ["video_id", "window_id", "fps", "token_str", "cp_counts"]
    assert first.metadata.row_group(0).column(3).compression == "ZSTD"


@pytest.mark.parametrize("method", ["curvature", "fit"])
def test_receipts_hold_the_true_error(tmp_path, method):
    source, out = write_windows(tmp_path / "in", 4, count=30), tmp_path / "out"
    flags = ["--method", method, "--shard-mb", "0.6", "--max-cps", "3"]
    posetok("tokenize", "--input-dir", source, "--output-dir", out, *flags)
    truth = [json.loads(line)["states"] for p in sorted(source.iterdir()) for line in p.open()]
    records = [json.loads(line) for p in sorted(out.glob("*.jsonl")) for line in p.open()]
    errors = 1000 * np.linalg.norm(np.asarray(api.decode(records)) - truth, axis=3)

    status = as_json("status", out)
    assert status["error_mm"] == {
        "mean_mm": pytest.approx(errors.mean(), abs=1e-3),
        "p99_mm": pytest.approx(np.percentile(errors, 99), rel=0.02),
        "worst_mm": pytest.approx(errors.max(), abs=1e-3),
        "sampled": False,
    }
    if method == "fit":
        peaks = errors.max(axis=(1, 2))
        assert [r["max_error_mm"] for r in records] == pytest.approx(peaks, abs=0.011)
        assert status["windows"]["over_tolerance"] == (peaks > 20).sum() > 0


def test_a_sampled_error_says_so(tmp_path):
    source = write_windows(tmp_path / "in", 2, count=400)
    assert (
        "sample"
        in posetok("tokenize", "--input-dir", source, "--output-dir", tmp_path / "out").stdout
    )


def test_errors_add_up_across_shards():
    errors = np.random.default_rng(0).gamma(2, 5, (90, 8, 17)).astype(np.float32)
    owners = [("input", "video", index, "source") for index in range(90)]
    whole, added, parts = ErrorMeter(), ErrorMeter(), [ErrorMeter() for _ in range(3)]
    whole.add(errors, owners, 1)
    for index, part in enumerate(parts):
        part.add(errors[index::3], owners[index::3], 1)
        added.merge(msgspec.json.decode(part.stored(), type=ErrorMeter))
    assert added.summary(4) == pytest.approx(whole.summary(4))
    assert added.worst_windows == whole.worst_windows


@pytest.mark.parametrize("unseen", [np.s_[3, :, 2], np.s_[3]], ids=["joint", "window"])
def test_source_errors_count_alike_when_they_are_the_same_array(unseen):
    errors = np.random.default_rng(0).gamma(2, 5, (9, 8, 17)).astype(np.float32)
    errors[unseen] = np.nan
    owners, same, copied = [("a", "a", n, "") for n in range(9)], ErrorMeter(), ErrorMeter()
    for _ in range(2):
        same.add(errors, owners, 1, errors)
        copied.add(errors, owners, 1, errors.copy())
    assert bytes(same.stored()) == bytes(copied.stored())


def test_an_input_too_large_to_hold_gives_the_same_records(tracks, tmp_path, monkeypatch):
    settings = {"source.units": "m", "source.up": "+y", "source.fps": 30, "input.dir": tracks}
    for name in ("held", "spilled"):
        start(STAGES["clean"], load_config(None, settings | {"output.dir": tmp_path / name}), local)
        monkeypatch.setattr("posetok.run.worker._HELD_BYTES", 4000)
    assert outputs(tmp_path / "held") == outputs(tmp_path / "spilled") != {}


def test_a_joint_that_is_always_missing_is_named(tmp_path):
    track = motion(64, 0).copy()
    track[:, 9] = np.nan
    np.save(tmp_path / "a.npy", track)
    result = posetok(
        "run", tmp_path / "a.npy", "--output-dir", tmp_path / "out", *DECLARED, expect=None
    )
    assert "most often at nose" in result.stdout
