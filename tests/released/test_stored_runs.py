"""What a release wrote opens whole, resumes, and is repaired with tokens of the same kind."""

import json
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from posetok import decode
from released import archive
from released.cases import HALF_FINISHED, RELEASES
from support import as_json, outputs, posetok, rewritten, stamps


def each(names_of):
    cases = [(commit, name) for commit, release in RELEASES.items() for name in names_of(release)]
    return pytest.mark.parametrize(("commit", "name"), cases)


@pytest.fixture
def root(tmp_path, monkeypatch, commit):
    monkeypatch.chdir(tmp_path)
    return archive.unpack(commit, tmp_path)


def run(commit, name, out=None):
    """The release's command, after the upgrade step of the changelog."""
    command = RELEASES[commit].runs[name].replace("--set output.split_inputs=true", "")
    return posetok(*command.split(), "--output-dir", out or name, "--workers", 1)


def first_file(folder):
    return min(path for path in folder.glob("[!.]*") if path.is_file())


def records(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_motion(made, stored):
    """A better search may choose other tokens, but only those that the run's model knows."""
    made, stored = records(made), records(stored)
    assert [(r["video_id"], r["window_id"], *r) for r in made] == [
        (r["video_id"], r["window_id"], *r) for r in stored
    ]
    headers = [re.findall(r"<motion[^>]*>", each[0]["token_str"]) for each in (made, stored)]
    assert headers[0] == headers[1]
    new, old = (decode(each).poses for each in (made, stored))
    np.testing.assert_allclose(new - new[:, :, :1], old - old[:, :, :1], atol=0.048)


@each(lambda release: release.finished)
def test_a_finished_run_is_whole_and_nothing_is_redone(root, commit, name):
    before = stamps(root / name)
    assert as_json("status", name, expect=0)["whole"]
    assert as_json("check", name, "--deep")["findings"] == []
    posetok("report", name)
    run(commit, name)
    posetok("retry", name)
    assert stamps(root / name) == before
    posetok("check", name)


@pytest.mark.parametrize(("commit", "name"), [("dab410c", "staged")])
def test_curvature_on_stored_windows_keeps_its_bytes(root, commit, name):
    run(commit, name, "fresh")
    assert archive.digests(root / "fresh") == archive.digests(root / name)


@pytest.mark.parametrize(
    ("commit", "name"),
    [("dab410c", name) for name in ("compact", "staged-parquet", "side-files", "listed")]
    + [("3b53962", name) for name in ("motion", "motion-smpl", "motion-bvh", "split", "staged")],
)
def test_retry_repairs_a_lost_file_from_any_folder(root, name, monkeypatch):
    lost = first_file(root / name)
    stored = Path(shutil.move(lost, root / "answers"))
    before = stamps(root / name)
    monkeypatch.chdir(root / "answers")
    posetok("retry", root / name)
    assert rewritten(root / name, before) == {lost.name}
    assert_same_motion(lost, stored)
    posetok("check", root / name, "--deep")


@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.parametrize("command", ["run", "retry"])
def test_a_half_finished_run_resumes(root, commit, command):
    out, whole = root / HALF_FINISHED, root / RELEASES[commit].whole_half
    before, shards = stamps(out), as_json("status", out, expect=1)["shards"]
    assert before
    assert (shards["done"], shards["to_do"]) == (2, 2)
    run(commit, HALF_FINISHED) if command == "run" else posetok("retry", HALF_FINISHED)
    assert outputs(out).keys() == outputs(whole).keys()
    for name in outputs(out):
        assert_same_motion(out / name, whole / name)
    assert not rewritten(out, before) & before.keys()
    posetok("check", out, "--deep")


@pytest.mark.parametrize("commit", RELEASES)
def test_a_stored_run_notices_a_changed_rate(root, commit):
    (root / "fps.json").write_text('{"walk": 20, "walk_gaps": 29.97}')
    before = stamps(root / "side-files")
    posetok("status", "side-files", expect=1)
    run(commit, "side-files")
    assert rewritten(root / "side-files", before) == {"walk_tokens.jsonl"}


@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.parametrize("stage", ["window --input-dir frames", "tokenize --input-dir windows"])
@pytest.mark.parametrize("suffix", ["", "-parquet"])
def test_stored_frames_and_windows_feed_a_new_run(root, stage, suffix):
    posetok(*f"{stage}{suffix} --output-dir fresh --workers 1".split())
    fresh, stored = (as_json("report", name)["windows"]["kept"] for name in ("fresh", "staged"))
    assert fresh >= stored > 0


@each(lambda release: release.token_runs)
def test_tokens_decode_to_the_same_poses(root, name):
    for flags, answer in (
        ([], f"answers/{name}.npy"),
        (["--restore"], f"answers/{name}-restored.npy"),
    ):
        if not flags or Path(answer).exists():
            posetok("decode", first_file(root / name), *flags, "--output", "poses.npy")
            np.testing.assert_allclose(
                np.load("poses.npy"), np.load(answer), atol=1e-6, strict=True
            )


@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.parametrize("command", ["status", "check", "report"])
def test_json_output_keeps_its_keys(root, command):
    released = json.loads((root / f"answers/{command}.json").read_text())
    released.pop("recipe", None)  # its keys are the settings, which test_pins.py follows
    assert set(_keys(released)) <= set(_keys(as_json(command, "side-files", expect=0)))


# The export of "megatron-compact" opens the other tokenizer, which is slow to export.
@each(lambda release: [name for name in release.exports if name != "tokenizer-compact"])
def test_an_export_replaces_the_released_one_and_keeps_its_data(root, commit, name):
    if name == "tokenizer" and version("transformers").startswith("4."):
        pytest.skip("the archive's base tokenizer was saved by transformers 5")
    folder = archive.unpack(commit, root, exports=True) / "exports" / name
    before = _data(folder)
    upgrade = ["--agent-tags"] if name.startswith("megatron") else []
    posetok("export", *RELEASES[commit].exports[name].format(folder).split(), *upgrade)
    after = _data(folder)
    assert before
    assert {key: after.get(key) for key in before} == before


def _keys(value, prefix=""):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        yield from _keys(inner, f"{prefix}{key}.")


def _data(folder):
    """What an export holds, in parts to which a later release may add: ids, columns or files."""
    files = outputs(folder)
    if tokenizer := files.get("tokenizer.json"):
        return {each["content"]: each["id"] for each in json.loads(tokenizer)["added_tokens"]}
    if vocabulary := files.get("pose_vocab.txt"):
        return dict(enumerate(vocabulary.splitlines()))
    if "train.jsonl" in files:
        rows = enumerate(records(folder / "train.jsonl"))
        return {(number, key): value for number, row in rows for key, value in row.items()}
    return {
        name: data
        for name, data in files.items()
        if not name.endswith((".json", ".onnx")) and not name.startswith(".")
    }
