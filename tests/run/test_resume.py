"""Running the same command again: what is redone, what is refused, and what is left alone."""

import json
import os
import shutil

import pytest

from support import (
    DECLARED,
    as_json,
    motion,
    outputs,
    posetok,
    rewritten,
    stamps,
    window_lines,
    write_tracks,
    write_windows,
)

TWO_A_SHARD = ["--shard-mb", "0.06"]


@pytest.fixture
def source(tmp_path):
    return write_windows(tmp_path / "in", 6)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def tokenize(source, out, *flags, **options):
    return posetok(
        "tokenize", "--input-dir", source, "--output-dir", out, *TWO_A_SHARD, *flags, **options
    )


def names(*numbers):
    return {f"v{number:02}_tokens.jsonl" for number in numbers}


def test_workers_and_file_order_change_nothing(source, out, tmp_path):
    tokenize(source, out, "--format", "parquet", "--workers", 1)
    files = sorted(source.iterdir(), reverse=True)
    tokenize(source, tmp_path / "other", "--format", "parquet", "--workers", 3, *files)
    assert len(outputs(out)) == 3
    assert outputs(out) == outputs(tmp_path / "other")


def test_only_the_shards_of_added_changed_and_removed_inputs_are_redone(source, out, tmp_path):
    tokenize(source, out)
    before = stamps(out)
    os.chmod(source / "v02_cleaned.jsonl", 0o600)
    tokenize(source, out, "--workers", 1)
    assert not rewritten(out, before)

    write_windows(source, 1, first=9)
    (source / "v00_cleaned.jsonl").write_text("")
    (source / "v05_cleaned.jsonl").unlink()
    kinds = sorted(finding["kind"] for finding in as_json("check", out, expect=1)["findings"])
    assert kinds == ["changed_input", "changed_input", "new_input"]
    tokenize(source, out)
    assert rewritten(out, before) == names(1, 4, 9)
    tokenize(source, tmp_path / "fresh")
    assert outputs(out) == outputs(tmp_path / "fresh")
    posetok("check", out, "--deep")


def test_an_input_that_only_fails_again_costs_its_shard_nothing(source, out):
    broken = source / "v00_cleaned.jsonl"
    good = broken.read_text()
    broken.write_text(good[:-9])
    tokenize(source, out, expect=1)
    before = stamps(out)
    assert "line 3" in tokenize(source, out, expect=1).stdout
    assert not rewritten(out, before)
    broken.write_text(good)
    tokenize(source, out)
    assert rewritten(out, before) == names(0, 1)


def test_a_change_that_keeps_size_and_mtime_is_seen(source, out):
    tokenize(source, out)
    path = source / "v00_cleaned.jsonl"
    stat = path.stat()
    path.write_text(path.read_text().replace('"window_id": 16', '"window_id": 24'))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    tokenize(source, out)
    assert b'"window_id": 24' in outputs(out)["v00_tokens.jsonl"]


def test_a_part_goes_with_its_last_input(source, out):
    tokenize(source, out, "--format", "parquet")
    for name in ("v00", "v01"):
        (source / f"{name}_cleaned.jsonl").unlink()
    tokenize(source, out, "--format", "parquet")
    assert set(outputs(out)) == {"part-00001.parquet", "part-00002.parquet"}


def test_a_changed_rate_redoes_only_its_video(tmp_path, out):
    tracks = write_tracks(tmp_path / "tracks", 2)
    table = tracks / "fps.json"
    command = ["run", "--input-dir", tracks, "--output-dir", out, "--shard-mb", "0.001"]
    command += ["--units", "m", "--up", "y", "--fps-json", table]
    table.write_text('{"v00": 30, "v01": 30}')
    posetok(*command)
    before = stamps(out)
    table.write_text('{"v00": 30, "v01": 15, "other": 10}')
    posetok(*command)
    assert rewritten(out, before) == names(1)


def test_another_recipe_is_refused_with_a_diff(source, out):
    tokenize(source, out)
    (out / "notes.txt").write_text("mine")
    before = outputs(out)
    error = tokenize(source, out, "--tau-low", "0.01", expect=2).stderr
    assert "tokens.tau_low: 0.005 -> 0.01" in error
    assert "--overwrite" in error
    assert outputs(out) == before
    tokenize(source, out, "--format", "parquet", "--overwrite")
    assert set(outputs(out)) == {"notes.txt", *(f"part-0000{i}.parquet" for i in range(3))}


def test_parts_without_run_state_are_not_mixed_with_new_ones(source, out):
    tokenize(source, out, "--format", "parquet")
    shutil.rmtree(out / ".posetok")
    assert "--overwrite" in tokenize(source, out, "--format", "parquet", expect=2).stderr


def test_naming_a_few_files_keeps_the_rest(source, out, tmp_path):
    tokenize(source, out)
    before = outputs(out)
    (tmp_path / "few.txt").write_text(f"{source}/v01_cleaned.jsonl\n")
    tokenize(source, out, "--file-list", tmp_path / "few.txt")
    tokenize(source, out, source / "v02_cleaned.jsonl")
    assert outputs(out) == before


def test_a_line_removed_from_the_list_removes_its_records(source, out, tmp_path):
    listing = tmp_path / "list.txt"
    for numbers, expected in (([0, 1, 2], [0, 1, 2]), ([0, 2], [0, 2]), ([4], [0, 2, 4])):
        listing.write_text("".join(f"{source}/v0{n}_cleaned.jsonl\n" for n in numbers))
        tokenize(source, out, "--file-list", listing)
        assert set(outputs(out)) == names(*expected)


def test_a_vanished_input_folder_costs_no_output(source, out):
    tokenize(source, out)
    before = outputs(out)
    shutil.rmtree(source)
    tokenize(source, out, expect=2)
    assert "is gone" in posetok("retry", out, expect=2).stderr
    source.mkdir()
    posetok("retry", out, expect=2)
    assert outputs(out) == before


def test_a_run_survives_being_moved_with_its_inputs(source, out, tmp_path):
    tokenize(source, out)
    before, out = stamps(out), out.rename(tmp_path / "moved")
    posetok("check", out, "--deep")
    tokenize(source.rename(tmp_path / "moved-in"), out)
    assert not rewritten(out, before)


def test_two_files_with_one_id_are_refused_by_name(source, out, tmp_path):
    twin = tmp_path / "v00_cleaned.jsonl"
    twin.write_text(window_lines(1, 3)[0])
    error = tokenize(source, out, source / twin.name, twin, expect=2).stderr
    assert str(twin) in error
    assert str(source / twin.name) in error
    assert not out.exists()


@pytest.mark.parametrize("shard_mb", ["0.001", "32"])
def test_one_id_inside_two_files_fails_the_run(tmp_path, out, shard_mb):
    (tracks := tmp_path / "tracks").mkdir()
    for seed in range(2):
        rows = [
            {"video_id": "same", "frame": frame, "joints": joints.tolist()}
            for frame, joints in enumerate(motion(16, seed))
        ]
        (tracks / f"{seed}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["run", "--input-dir", tracks, "--shard-mb", shard_mb, *DECLARED, "--output-dir"]
    assert "'same' is also in" in posetok(*command, out, expect=1).stdout
    (tracks / "1.jsonl").unlink()
    posetok(*command, out)
    posetok(*command, tmp_path / "fresh")
    assert outputs(out) == outputs(tmp_path / "fresh")
