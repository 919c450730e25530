"""`posetok tokenize` as a drop-in for the reference script."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

from in_process import as_json, posetok
from posetok.run.launch import ArrayShare
from posetok.run.plan import Shard
from support import POSETOK, environment, outputs, rewritten, stamps, window_lines, write_windows


def tokenize(source, out, *flags, **options):
    return posetok("tokenize", "--input-dir", source, "--output-dir", out, *flags, **options)


def reference(shared, source, out, *flags):
    script = shared / "reference" / "phase5_adaptive_pchip.py"
    command = [sys.executable, "-B", script, "--input-dir", source, "--output-dir", out, *flags]
    subprocess.run(command, check=True, capture_output=True, env=environment())
    return outputs(out)


@pytest.mark.parametrize(
    ("frames", "flags"), [(8, []), (24, []), (8, ["--stride", "16", "--tau-high", "0.02"])]
)
def test_real_windows_match_the_reference(shared, tmp_path, frames, flags):
    source = tmp_path / "in"
    source.mkdir()
    for path in (shared / "data" / "windows").glob("*_cleaned.jsonl"):
        poses = np.concatenate([json.loads(line)["states"] for line in path.open()])
        starts = range(0, len(poses) - frames + 1, 8)
        rows = [{"window_id": s, "states": poses[s : s + frames].tolist()} for s in starts]
        (source / f"-é 舞.{path.name}").write_text("".join(json.dumps(r) + "\n" for r in rows))
    flags = [*flags, "--window-frames", str(frames)]
    tokenize(source, tmp_path / "ours", *flags)
    expected = reference(shared, source, tmp_path / "theirs", *flags)
    assert len(expected) == 3
    assert outputs(tmp_path / "ours") == expected


def test_what_is_dropped_is_counted_by_reason(tmp_path):
    good = json.loads(window_lines(1, 0)[0])["states"]

    def with_value(value):
        return [[[value, 0, 0], *good[0][1:]], *good[1:]]

    states = [
        good,
        with_value(2.5),
        with_value(None),
        with_value(float("nan")),
        None,
        [[None, *good[0][1:]], *good[1:]],
        with_value(float("inf")),
        with_value(1e300),
        good[:7],
        [good[0][:16], *good[1:]],
    ]
    rows = [{"window_id": 8 * i, "states": s} for i, s in enumerate(states)]
    rows.append({"window_id": 3, "states": good})
    (tmp_path / "a_cleaned.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenize(tmp_path, tmp_path / "out")
    status = as_json("status", tmp_path / "out", expect=0)
    assert status["windows"]["kept"] == 2
    assert status["windows"]["dropped"] == {
        "nan": 4,
        "infinite": 2,
        "wrong_shape": 2,
        "off_stride": 1,
    }
    assert status["clipped"] == {"coordinates": 1, "windows": 1}


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_bad_files_fail_alone_and_leave_no_record(tmp_path, format_):
    source = write_windows(tmp_path / "in", 2)
    (source / "none_cleaned.jsonl").write_text("")
    tokenize(source, tmp_path / "expected", "--format", format_)
    lines = window_lines(600, 5)
    (source / "cut_cleaned.jsonl").write_text("\n".join([*lines, lines[0][:99]]))
    (source / "long_cleaned.jsonl").write_text("\n".join(window_lines(2, 6, frames=24)))
    (source / "wide_cleaned.jsonl").write_text(lines[0], encoding="utf-16")
    (source / "half_cleaned.jsonl").write_text(lines[0].replace('id": 0', 'id": 0.5'))
    (source / "link_cleaned.jsonl").symlink_to("nowhere")

    text = tokenize(source, tmp_path / "out", "--format", format_, expect=1).stdout
    for cause in ("line 601", "--window-frames 24", "not UTF-8", "whole number", "No such file"):
        assert cause in text
    assert outputs(tmp_path / "out") == outputs(tmp_path / "expected")
    status = as_json("status", tmp_path / "out", expect=1)
    assert status["inputs"].items() >= {"total": 8, "done": 2, "empty": 1, "failed": 5}.items()
    assert status["windows"]["kept"] == 6


def test_files_as_people_save_them_give_the_same_tokens(tmp_path):
    lines = window_lines(3, 0)
    clean = "\n".join(lines) + "\n"
    saved = {
        "clean": clean,
        "bom": "\ufeff" + clean,
        "crlf": clean.replace("\n", "\r\n"),
        "cr": clean.replace("\n", "\r"),
        "blank": "\n " + " \n\n".join(lines),
        "ids": clean.replace('id": 8', 'id": 8.0').replace('id": 16', 'id": "16"'),
    }
    for name, text in saved.items():
        (tmp_path / f"{name}_cleaned.jsonl").write_bytes(text.encode())
    (tmp_path / "zip_cleaned.jsonl.gz").write_bytes(gzip.compress(clean.encode()))
    listing = "".join(f'"{path}" \r\n\r\n' for path in tmp_path.glob("*_cleaned.*"))
    (tmp_path / "list.txt").write_bytes(listing.encode("utf-8-sig"))
    tokenize("unused", tmp_path / "out", "--file-list", tmp_path / "list.txt")
    files = outputs(tmp_path / "out")
    assert len(files) == 7
    assert len({text.replace(f'"{name[:-13]}"'.encode(), b"") for name, text in files.items()}) == 1


def test_a_file_list_may_be_a_pipe(tmp_path):
    source, out = write_windows(tmp_path / "in", 2), tmp_path / "out"
    tokenize(
        "unused", out, "--file-list", "/dev/stdin", input="\n".join(map(str, source.iterdir()))
    )
    assert len(outputs(out)) == 2
    posetok("check", out, input="not the run's list\n")


def test_a_file_without_a_receipt_is_done_only_if_it_is_what_the_run_would_write(tmp_path):
    source, out = write_windows(tmp_path / "in", 3), tmp_path / "out"
    tokenize(source, tmp_path / "expected")
    expected = outputs(tmp_path / "expected")
    same, cut, other = expected
    out.mkdir()
    (out / same).write_bytes(expected[same])
    (out / cut).write_bytes(expected[cut].splitlines(keepends=True)[0])
    (out / other).write_text("theirs")
    before = stamps(out)
    for _ in range(2):
        assert "--overwrite" in tokenize(source, out, expect=1).stdout
        assert outputs(out) == expected | {other: b"theirs"}
    assert rewritten(out, before) == {cut}
    assert [f["kind"] for f in as_json("check", out, expect=1)["findings"]] == ["unverified"]
    (source / "none_cleaned.jsonl").touch()
    (out / "none_tokens.jsonl").write_text("stale")
    tokenize(source, out, "--overwrite")
    assert outputs(out) == expected
    posetok("check", out, "--deep")


@pytest.mark.parametrize(("frames", "step", "kept"), [(12, 12, 6), (4, 4, 6), (8, 4, 3)])
def test_only_overlapping_windows_are_thinned_to_the_scripts_stride(tmp_path, frames, step, kept):
    rows = [json.loads(line) for line in window_lines(6, 0, frames)]
    lines = (json.dumps(row | {"window_id": step * index}) for index, row in enumerate(rows))
    (tmp_path / "v_cleaned.jsonl").write_text("\n".join(lines))
    tokenize(tmp_path, tmp_path / "out", "--window-frames", frames)
    assert outputs(tmp_path / "out")["v_tokens.jsonl"].count(b"\n") == kept


def test_an_array_task_takes_every_nth_file(tmp_path):
    source = write_windows(tmp_path / "in", 7)
    tokenize(
        source, tmp_path / "out", env={"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "3"}
    )
    assert set(outputs(tmp_path / "out")) == {"v01_tokens.jsonl", "v04_tokens.jsonl"}


def test_array_tasks_with_files_of_their_own_lose_none(tmp_path):
    source = write_windows(tmp_path / "in", 3)
    for task, path in enumerate(source.iterdir()):
        array = {"SLURM_ARRAY_TASK_ID": str(task), "SLURM_ARRAY_TASK_COUNT": "3"}
        posetok("tokenize", path, "--output-dir", tmp_path / "out", env=array)
    assert len(outputs(tmp_path / "out")) == 3


@pytest.mark.parametrize(("tasks", "format_"), [(4, "jsonl"), (2, "parquet")])
def test_many_array_tasks_share_one_folder(tmp_path, tasks, format_):
    source = write_windows(tmp_path / "in", 15, count=1)
    flags = ["--format", format_, "--shard-mb", "0.05"]
    tokenize(source, tmp_path / "expected", *flags)
    command = [
        *POSETOK,
        "tokenize",
        "--input-dir",
        source,
        "--output-dir",
        tmp_path / "out",
        *flags,
    ]
    processes = [
        subprocess.Popen(
            command,
            env=environment(SLURM_ARRAY_TASK_ID=str(task), SLURM_ARRAY_TASK_COUNT=str(tasks)),
            stdout=subprocess.DEVNULL,
        )
        for task in range(1, tasks + 1)
    ]
    assert [process.wait() for process in processes] == [0] * tasks
    assert outputs(tmp_path / "out") == outputs(tmp_path / "expected")
    posetok("check", tmp_path / "out")


@pytest.mark.parametrize("with_bounds", [True, False])
@pytest.mark.parametrize(
    "ids", [range(4), range(1, 5), range(10, 14), range(0, 8, 2), range(3, 20, 4), [1, 2, 7, 30]]
)
def test_no_shape_of_array_loses_a_shard(monkeypatch, ids, with_bounds):
    shards, taken = [Shard.of(index, index, []) for index in range(11)], []
    variables = {"COUNT": len(ids)}
    if with_bounds:
        variables |= {"MIN": ids[0], "MAX": ids[-1], "STEP": getattr(ids, "step", 1)}
    for task in ids:
        for name, value in (variables | {"ID": task}).items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        taken += [shard.index for shard in ArrayShare.from_environment().select(shards)]
    assert set(taken) == set(range(11))
    if with_bounds and isinstance(ids, range):
        assert len(taken) == 11
