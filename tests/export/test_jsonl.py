import json

import pyarrow.dataset
import pytest

VIDEOS = {"-a b.c": [0, 8, 32], 'say "hi"': [8], "sub/歩く": [0, 16]}


def token_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*_tokens.jsonl")}


@pytest.mark.parametrize("method", ["curvature", "fit", "compact"])
def test_a_parquet_run_gives_the_bytes_of_a_jsonl_run(posetok, make_run, tmp_path, method):
    parquet = make_run(VIDEOS, "--method", method, "--format", "parquet")
    posetok("export", "jsonl", parquet, "--output-dir", tmp_path)
    assert len(token_files(tmp_path)) == 3
    assert token_files(tmp_path) == token_files(make_run(VIDEOS, "--method", method))


@pytest.mark.parametrize("inside", ["", "copies/jsonl"])
def test_a_runs_folder_is_not_written_to(posetok, make_run, inside):
    out = make_run(VIDEOS, "--format", "parquet")
    said = posetok("export", "jsonl", out, "--output-dir", out / inside, code=2)
    assert "folder of a run" in said and not token_files(out)


@pytest.mark.parametrize("loader", ["pyarrow", "datasets"])
def test_a_parquet_run_loads_as_it_stands(make_run, tmp_path, loader):
    out = make_run(VIDEOS, "--format", "parquet")
    if loader == "pyarrow":
        rows = pyarrow.dataset.dataset(out).to_table().to_pylist()
    else:
        datasets = pytest.importorskip("datasets")
        rows = list(datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path)))
    lines = b"".join(token_files(make_run(VIDEOS)).values()).splitlines()
    assert sorted(rows, key=str) == sorted(map(json.loads, lines), key=str)
