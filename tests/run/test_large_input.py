"""A Parquet file of many videos is spread over shards, and gives the same records."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from in_process import as_json, posetok
from posetok.run.state import load_plan
from support import DECLARED, motion, outputs, rewritten, stamps

SMALL = ["--shard-mb", "0.02"]
WHOLE = ["--shard-mb", "32"]


def write_corpus(path, lengths):
    rows = [
        {"video_id": f"v{video}", "frame": frame, "joints": pose.tolist()}
        for video, length in enumerate(lengths)
        for frame, pose in enumerate(motion(length, video))
    ]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=50)
    return path


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus.parquet", [24, 40, 16, 64, 24, 32])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(corpus, out, *flags, command="run", **options):
    return posetok(command, corpus, "--output-dir", out, *DECLARED, *SMALL, *flags, **options)


def test_the_records_are_those_of_one_shard(corpus, out, tmp_path):
    run(corpus, out, "--workers", 2)
    run(corpus, tmp_path / "whole", *WHOLE)
    assert outputs(out) == outputs(tmp_path / "whole")
    report = as_json("status", out, expect=0)
    assert report["shards"]["done"] > 2
    assert (report["inputs"]["total"], report["inputs"]["done"]) == (1, 1)
    assert report["videos"] == {"done": 6, "empty": 0}
    posetok("check", out, "--deep")


def test_frames_and_windows_are_split_too(corpus, out, tmp_path):
    source = corpus
    for command in ("clean", "window"):
        run(source, tmp_path / f"{command}-split", "--format", "parquet", command=command)
        run(source, tmp_path / command, "--format", "parquet", *WHOLE, command=command)
        (source,) = (tmp_path / command).glob("*.parquet")
        parts = sorted((tmp_path / f"{command}-split").glob("*.parquet"))
        assert len(parts) > 1
        joined = pa.concat_tables(map(pq.read_table, parts))
        assert joined.to_pylist() == pq.read_table(source).to_pylist()
    run(source, out, command="tokenize")
    run(corpus, tmp_path / "direct")
    assert len(load_plan(out).shards) > 1
    assert outputs(out) == outputs(tmp_path / "direct")


def test_a_run_keeps_its_plan_and_redoes_only_the_lost_portion(corpus, out, tmp_path):
    run(corpus, tmp_path / "whole", *WHOLE)
    run(corpus, tmp_path / "whole")
    assert len(load_plan(tmp_path / "whole").shards) == 1

    run(corpus, out)
    before = stamps(out)
    (out / "v3_tokens.jsonl").unlink()
    os.utime(corpus, (0, 0))
    run(corpus, out)
    assert "v3_tokens.jsonl" in rewritten(out, before) < before.keys()


@pytest.mark.parametrize("lengths", [[40, 24, 64, 16, 32, 24], [16, 16], [48] * 9])
def test_a_changed_file_is_cut_anew(corpus, out, tmp_path, lengths):
    run(corpus, out)
    write_corpus(corpus, lengths)
    posetok("status", out, expect=1)
    run(corpus, out, "--workers", 1)
    run(corpus, tmp_path / "fresh", *WHOLE)
    assert outputs(out) == outputs(tmp_path / "fresh")
    posetok("check", out)


def test_the_tasks_of_an_array_share_one_file(corpus, out, tmp_path):
    counts = []
    for task in range(2):
        array = {"SLURM_ARRAY_TASK_ID": str(task), "SLURM_ARRAY_TASK_COUNT": "2"}
        command = ["run", "--input-dir", tmp_path, "--output-dir", out, *DECLARED, *SMALL]
        posetok(*command, env=array)
        counts.append(len(outputs(out)))
    assert 0 < counts[0] < counts[1] == 6
