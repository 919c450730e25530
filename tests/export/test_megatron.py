import json
import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

from megatron_files import read_documents
from posetok import DataError, grammar
from posetok.codec.xyz import XyzGrammar
from posetok.export.runs import is_held_out
from posetok.export.vocabulary import TagTable
from posetok.store.read import read_tokens

# Each video's unbroken runs. The second video starts where the first would go on.
RUNS = {"-a b.c": [[0, 8, 16], [32], [48, 56]], "b": [[64, 72]], "歩く": [[0], [16, 24]]}
VIDEOS = {video: [id_ for run in runs for id_ in run] for video, runs in RUNS.items()}


@pytest.fixture(scope="module")
def out(make_run):
    return make_run(VIDEOS)


@pytest.fixture
def megatron(posetok, pose_tokenizer, tmp_path):
    def export(out, *flags, tokenizer=None, code=0):
        flags = ["--tokenizer", tokenizer or pose_tokenizer(), *flags]
        return posetok(
            "export", "megatron", out, "--output-prefix", tmp_path / "d/p.1", *flags, code=code
        )

    return export


def expected_documents(out, tokenizer_folder, runs=RUNS):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    texts = {
        (record["video_id"], record["window_id"]): record["token_str"]
        for path in out.glob("[!.]*")
        for batch in read_tokens(path)
        for record in batch
    }
    return sorted(
        tokenizer.encode(" ".join(texts[video, id_] for id_ in run) + "<eos>")
        for video in runs
        for run in runs[video]
    )


def documents(prefix):
    return sorted(read_documents(prefix))


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_a_document_is_an_unbroken_run_in_the_tokenizers_ids(
    megatron, make_run, pose_tokenizer, tmp_path, format_
):
    out = make_run(VIDEOS, "--format", format_)
    assert "documents: 6" in megatron(out, tokenizer=pose_tokenizer())
    assert documents(tmp_path / "d/p.1") == expected_documents(out, pose_tokenizer())
    assert (
        json.loads((tmp_path / "d/p.1.json").read_text())["recipe"]["tokens"]["method"]
        == "curvature"
    )


@pytest.mark.parametrize(
    ("frames", "stride", "runs"),
    [(24, 8, [[0, 24, 48], [96]]), (8, 4, [[0, 4, 8], [20]]), (8, 16, [[0, 16], [48]])],
)
def test_runs_follow_the_stride(megatron, make_run, pose_tokenizer, tmp_path, frames, stride, runs):
    out = make_run({"v": runs[0] + runs[1]}, "--stride", stride, frames=frames)
    megatron(out, tokenizer=(tokenizer := pose_tokenizer("curvature", frames)))
    assert documents(tmp_path / "d/p.1") == expected_documents(out, tokenizer, {"v": runs})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("size", "dtype"), [(65_499, np.uint16), (65_500, np.int32)])
def test_nvidias_reader(megatron, out, pose_tokenizer, tmp_path, size, dtype):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    tokenizer = AutoTokenizer.from_pretrained(pose_tokenizer())
    tokenizer.add_tokens([f"<extra{number}>" for number in range(size - len(tokenizer))])
    tokenizer.save_pretrained(tmp_path / "big")
    megatron(out, tokenizer=tmp_path / "big")

    dataset = indexed.IndexedDataset(str(tmp_path / "d/p.1"))
    assert dataset.index.dtype is dtype is indexed.DType.optimal_dtype(size)
    assert sorted(ids.tolist() for ids in dataset[:]) == expected_documents(out, pose_tokenizer())
    builder = indexed.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for ids in dataset[:]:
        builder.add_document(ids, [len(ids)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    assert (tmp_path / "theirs.idx").read_bytes() == (tmp_path / "d/p.1.idx").read_bytes()


def test_the_split_keeps_videos_whole_and_replaces_the_unsplit_files(
    megatron, out, pose_tokenizer, tmp_path
):
    megatron(out)
    megatron(out, "--val-fraction", 0.5, "--seed", 1, "--overwrite")
    for side in "train", "val":
        runs = {
            video: RUNS[video] for video in RUNS if is_held_out(video, 0.5, 1) == (side == "val")
        }
        assert documents(tmp_path / f"d/p.1_{side}") == expected_documents(
            out, pose_tokenizer(), runs
        )
    assert not (tmp_path / "d/p.1.bin").exists()


def test_the_split_follows_fraction_and_seed():
    def held_out(fraction, seed):
        return {video for video in range(5000) if is_held_out(f"v{video}", fraction, seed)}

    assert len(held_out(0.1, 0)) == pytest.approx(500, abs=60)
    assert held_out(0.1, 0) < held_out(0.2, 0)
    assert len(held_out(0.1, 0) & held_out(0.1, 1)) < 100


def test_an_empty_side_is_refused(megatron, out, tmp_path):
    assert "no video falls into p.1_val" in megatron(out, "--val-fraction", 1e-9, code=1)
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize("damaged", ["b_tokens.jsonl", ".posetok/receipts/00000.json"])
def test_a_damaged_run_is_refused(megatron, out, tmp_path, damaged):
    copy = shutil.copytree(out, tmp_path / "copy")
    (copy / damaged).write_bytes((copy / damaged).read_bytes().replace(b"1", b"2", 1))
    assert "posetok retry" in megatron(copy, code=1)
    assert not (tmp_path / "d").exists()


def test_an_unfit_tokenizer_is_refused(megatron, out, tiny_base, tmp_path):
    assert "lacks 13288" in megatron(out, tokenizer=tiny_base, code=1)
    assert "cannot be read" in megatron(out, tokenizer=tmp_path, code=1)
    tokenizer = AutoTokenizer.from_pretrained(tiny_base)
    tokenizer.add_tokens(XyzGrammar(8).vocabulary)
    tokenizer.save_pretrained(tmp_path / "plain")
    assert "other ids than" in megatron(out, tokenizer=tmp_path / "plain", code=1)
    assert not (tmp_path / "d").exists()


def test_the_end_token_can_be_named(megatron, out, pose_tokenizer, tmp_path):
    folder = shutil.copytree(pose_tokenizer(), tmp_path / "no_eos")
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "special_tokens_map.json").unlink(missing_ok=True)  # transformers 4 writes it
    assert "--eod-token" in megatron(out, tokenizer=folder, code=2)
    assert "not a token" in megatron(out, "--eod-token", "<nope>", tokenizer=folder, code=2)
    megatron(out, "--eod-token", "!", tokenizer=folder)
    assert {ids[-1] for ids in documents(tmp_path / "d/p.1")} == {0}


@pytest.mark.parametrize("end", ["data/", "data/.", "data/.."])
def test_a_folder_is_not_a_prefix(posetok, out, pose_tokenizer, tmp_path, end):
    flags = ["--tokenizer", pose_tokenizer(), "--output-prefix", f"{tmp_path}/{end}"]
    assert "start of a file name" in posetok("export", "megatron", out, *flags, code=2)
    assert not list(tmp_path.iterdir())


def test_every_tag_is_found_wherever_it_stands():
    tags = grammar("compact", 256).vocabulary
    table = TagTable(tags, np.arange(len(tags)))
    ids = np.random.default_rng(0).permutation(len(tags))
    texts = [" ".join(tags[id_] for id_ in part) for part in np.array_split(ids, 100)]
    found = map(table.look_up, texts)
    assert [each.tolist() for each in found] == [part.tolist() for part in np.array_split(ids, 100)]
    with pytest.raises(DataError, match="<nose_x_256>"):
        table.look_up("<agent> <nose_x_256> </agent>")


def test_tags_may_differ_anywhere():
    tags = [f"<finger_{finger}_knuckle_d_1234>" for finger in range(3)]
    assert TagTable(tags, np.arange(3)).look_up(" ".join(tags[::-1])).tolist() == [2, 1, 0]


def test_wrong_ids_are_found_before_anything_is_published(megatron, out, tmp_path, monkeypatch):
    look_up = TagTable.look_up
    monkeypatch.setattr(TagTable, "look_up", lambda *both: look_up(*both)[::-1])
    assert "other ids than" in megatron(out, "--workers", 1, code=1)
    assert not (tmp_path / "d").exists()
