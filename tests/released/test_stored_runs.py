"""What the release wrote opens whole, and the same commands still write it."""

import json
import shutil
from importlib.metadata import version

import numpy as np
import pytest

from released import archive
from released.cases import EXPORTS, HALF_FINISHED, RUNS, TOKEN_RUNS
from support import as_json, outputs, posetok, rewritten, stamps

FINISHED = [name for name in RUNS if name != HALF_FINISHED]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return archive.unpack(tmp_path)


def run(name, out=None):
    return posetok(*RUNS[name].split(), "--output-dir", out or name, "--workers", 1)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_is_whole_and_nothing_is_redone(root, name):
    before = stamps(root / name)
    assert as_json("status", name, expect=0)["whole"]
    assert as_json("check", name, "--deep")["findings"] == []
    posetok("report", name)
    run(name)
    posetok("retry", name)
    assert stamps(root / name) == before
    posetok("check", name)


@pytest.mark.parametrize("name", FINISHED)
def test_a_fresh_run_writes_the_golden_files(root, name):
    run(name, "fresh")
    assert archive.digests(root / "fresh") == archive.digests(root / name)


@pytest.mark.parametrize("name", ["compact", "staged-parquet", "side-files", "listed"])
def test_retry_restores_a_lost_file_from_any_folder(root, name, monkeypatch):
    before = archive.digests(root / name)
    (root / name / min(before)).unlink()
    monkeypatch.chdir(root / "answers")
    posetok("retry", root / name)
    assert archive.digests(root / name) == before


@pytest.mark.parametrize("finish", [run, lambda name: posetok("retry", name)], ids=["run", "retry"])
def test_a_half_finished_run_resumes(root, finish):
    out = root / HALF_FINISHED
    before, shards = stamps(out), as_json("status", out, expect=1)["shards"]
    assert before
    assert (shards["done"], shards["to_do"]) == (2, 2)
    finish(HALF_FINISHED)
    assert outputs(out) == outputs(root / "curvature")
    assert not rewritten(out, before) & before.keys()
    posetok("check", out, "--deep")


def test_a_stored_run_notices_a_changed_rate(root):
    (root / "fps.json").write_text('{"walk": 20, "walk_gaps": 29.97}')
    before = outputs(root / "side-files")
    posetok("status", "side-files", expect=1)
    run("side-files")
    changed = {name for name, data in outputs(root / "side-files").items() if data != before[name]}
    assert changed == {"walk_tokens.jsonl"}


@pytest.mark.parametrize("name", TOKEN_RUNS)
def test_tokens_decode_to_the_same_poses(root, name):
    first = min(path for path in (root / name).glob("[!.]*") if path.is_file())
    posetok("decode", first, "--output", "poses.npy")
    np.testing.assert_array_equal(np.load("poses.npy"), np.load(f"answers/{name}.npy"), strict=True)


@pytest.mark.parametrize("command", ["status", "check", "report"])
def test_json_output_keeps_its_keys(root, command):
    released = json.loads((root / f"answers/{command}.json").read_text())
    assert set(_keys(released)) <= set(_keys(as_json(command, "side-files", expect=0)))


# The export of "megatron-compact" opens the other tokenizer, which is slow to export.
@pytest.mark.parametrize("name", [name for name in EXPORTS if name != "tokenizer-compact"])
def test_an_export_replaces_the_released_one_with_the_same_data(root, name):
    if name == "tokenizer" and version("transformers").startswith("4."):
        pytest.skip("the archive's base tokenizer was saved by transformers 5")
    folder = archive.unpack(root, exports=True) / "exports" / name
    before = shutil.copytree(folder, root / "before")
    posetok("export", *EXPORTS[name].format(folder).split())
    assert _data(folder) == _data(before)


def _keys(value, prefix=""):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        yield from _keys(inner, f"{prefix}{key}.")


def _data(folder):
    """An export's files, but for sidecars and what carries a library's version."""
    files = outputs(folder)
    if tokenizer := files.get("tokenizer.json"):
        return {each["content"]: each["id"] for each in json.loads(tokenizer)["added_tokens"]}
    return {name: data for name, data in files.items() if not name.endswith((".json", ".onnx"))}
