"""Running the same command again: what is redone, what is refused, and what is left alone."""

import json
import os
import shutil

import pytest

from in_process import as_json, posetok
from support import (
    DECLARED,
    motion,
    outputs,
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
    tokenize(source, out, "--prune")
    assert rewritten(out, before) == names(9)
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
    assert rewritten(out, before) == names(0)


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
    tokenize(source, out, "--format", "parquet", "--prune")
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


def test_a_shortened_list_removes_records_only_with_prune(source, out, tmp_path):
    listing = tmp_path / "list.txt"
    for numbers in ([0, 1, 2], [0, 2]):
        listing.write_text("".join(f"{source}/v0{n}_cleaned.jsonl\n" for n in numbers))
        log = tokenize(source, out, "--file-list", listing).stderr
        assert set(outputs(out)) == names(0, 1, 2)
    assert "--prune" in log
    tokenize(source, out, "--file-list", listing, "--prune")
    assert set(outputs(out)) == names(0, 2)
    posetok("check", out)


def test_overwriting_one_file_redoes_only_its_shard(source, out):
    tokenize(source, out)
    before = stamps(out)
    tokenize(source, out, source / "v03_cleaned.jsonl", "--overwrite")
    assert (rewritten(out, before), set(outputs(out))) == (names(2, 3), set(before))


def test_overwrite_never_deletes_the_commands_inputs(tmp_path, out):
    posetok(
        "clean", "--input-dir", write_tracks(tmp_path / "in", 1), "--output-dir", out, *DECLARED
    )
    posetok("window", "--input-dir", out, "--output-dir", windows := tmp_path / "windows")
    assert "new --output-dir" in tokenize(windows, windows, "--overwrite", expect=2).stderr
    assert set(outputs(windows)) == {"v00_cleaned.jsonl"}


def test_a_file_keeps_its_id_however_it_is_named(tmp_path, out):
    nested = write_tracks(tmp_path / "tracks" / "day", 1)
    command = ["run", "--output-dir", out, *DECLARED]
    posetok(*command, "--input-dir", nested.parent)
    posetok(*command, nested / "v00.npy")
    assert "'day/v00'" in posetok(*command, "--input-dir", nested, expect=2).stderr
    assert set(outputs(out)) == {"day/v00_tokens.jsonl"}
    posetok(*command, "--input-dir", nested, "--prune")
    assert set(outputs(out)) == names(0)


def test_retry_finds_new_inputs_in_every_folder_of_the_run(source, out, tmp_path):
    tokenize(source, out)
    tokenize(write_windows(tmp_path / "more", 1, first=7), out)
    write_windows(source, 1, first=8)
    posetok("check", out, expect=1)
    posetok("retry", out)
    assert set(outputs(out)) == names(*range(6), 7, 8)


def test_a_pruned_inputs_file_is_named_if_its_receipt_is_lost(source, out):
    tokenize(source, out)
    shutil.rmtree(out / ".posetok" / "receipts")
    (source / "v00_cleaned.jsonl").unlink()
    (source / "v01_cleaned.jsonl").write_text("")
    assert "1 output file that this run did not" in tokenize(source, out, "--prune").stderr
    assert set(outputs(out)) == names(0, 2, 3, 4, 5)
    assert "v00_tokens.jsonl" in posetok("check", out, expect=1).stdout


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


def write_videos(path, *video_ids):
    rows = [{"video_id": name, "joints": motion(16, ord(name[0])).tolist()} for name in video_ids]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))


def test_a_video_may_move_from_one_file_to_another(tmp_path, out):
    tracks = tmp_path / "tracks"
    for first, second in (("a", "bc"), ("ac", "b")):
        write_videos(tracks / "0.jsonl", *first)
        write_videos(tracks / "1.jsonl", *second)
        flags = ["--shard-mb", "0.001", "--workers", 1, *DECLARED]
        posetok("run", "--input-dir", tracks, "--output-dir", out, *flags)
        assert set(outputs(out)) == {f"{name}_tokens.jsonl" for name in "abc"}


@pytest.mark.parametrize("shard_mb", ["0.001", "32"])
def test_one_id_inside_two_files_fails_the_run(tmp_path, out, shard_mb):
    tracks = tmp_path / "tracks"
    write_videos(tracks / "0.jsonl", "same")
    write_videos(tracks / "1.jsonl", "same", "other")
    command = ["run", "--input-dir", tracks, "--shard-mb", shard_mb, *DECLARED, "--output-dir"]
    assert "'same' is also in" in posetok(*command, out, expect=1).stdout
    (tracks / "1.jsonl").unlink()
    posetok(*command, out, "--prune")
    posetok(*command, tmp_path / "fresh")
    assert outputs(out) == outputs(tmp_path / "fresh")
