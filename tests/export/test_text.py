import csv
import errno
import json
import os
import pickle
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import posetok as api
from megatron_files import read_documents
from posetok.body.body import H36M17
from posetok.codec.registry import METHODS
from posetok.demo import synthetic_motion
from posetok.export.corpus import Corpus, CorpusOptions, export_megatron, export_text
from posetok.export.runs import Runs, is_held_out
from posetok.store.read import read_tokens
from support import outputs

# The first has a gap from 1.6 to 3.2 s.
VIDEOS = {"000001": [*range(0, 48, 8), 96, 104], "M000001": [0, 8], "000002": [0], "b": [0, 8]}


@pytest.fixture(scope="module")
def out(make_run):
    return make_run(VIDEOS)


@pytest.fixture
def export(posetok, tmp_path):
    """Export with these rows of captions; give the rows of each split, and what was counted."""

    def run(out, captions, *flags, code=0, overwrite=True):
        if captions:
            with (tmp_path / "c.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("video_id", "text", "start", "end"), *captions])
            flags = [*flags, "--captions", tmp_path / "c.csv"]
        flags = ["--output-dir", tmp_path / "d", *flags, *["--overwrite"] * overwrite]
        said = posetok("export", "text", out, *flags, code=code)
        if code:
            return said
        splits = {
            path.stem: list(map(json.loads, path.read_bytes().splitlines()))
            for path in (tmp_path / "d").glob("*.jsonl")
        }
        return splits, json.loads((tmp_path / "d/posetok_text.json").read_text())["validation"]

    return run


@pytest.fixture
def run_tracks(posetok, tmp_path):
    def run(*flags):
        folders = ["--input-dir", tmp_path / "in", "--output-dir", tmp_path / "out"]
        posetok("run", *folders, "--units", "m", "--up", "+y", "--fps", 30, "--workers", 1, *flags)
        return tmp_path / "out"

    (tmp_path / "in").mkdir()
    return run


def texts(out, video):
    return [r["token_str"] for batch in read_tokens(out / f"{video}_tokens.jsonl") for r in batch]


def frames(row):
    return round(row["start"] * 30), round(row["end"] * 30)


def ids(splits):
    return {split: {row["video_id"] for row in rows} for split, rows in splits.items()}


def test_a_range_takes_its_windows_and_the_rest_is_counted(export, out):
    captions = [
        ("000001", "walks", 0.3, 0.85),
        ("000001", "blinks", 0.55, 0.56),
        ("1", "crosses the gap", 1.35, ""),
        ("000001", "in the gap", 2, 3),
        ("b", "sits"),
        ("b", " "),
        ("absent", "runs"),
    ]
    splits, counts = export(out, captions)
    assert [(row["caption"], *frames(row)) for row in splits["train"]] == [
        ("walks", 8, 24),
        ("blinks", 16, 24),
        ("crosses the gap", 40, 48),
        ("crosses the gap", 96, 112),
        ("sits", 0, 16),
    ]
    assert splits["train"][0]["text"] == " ".join(["walks", *texts(out, "000001")[1:3]])
    assert counts == {
        "train_documents": 5,
        "train_windows": 8,
        "captions": 7,
        "empty_captions": 1,
        "captions_without_tokens": 2,
        "captions_beyond_tokens": 0,
        "videos_without_captions": 2,
        "windows_without_captions": 6,
    }


@pytest.mark.parametrize("template", ["{caption} {motion}", r"{motion}\nIt shows: {caption}"])
def test_a_caption_stays_text(export, out, template):
    caption = f'{{motion}} "}}" \\n\n<agent> {texts(out, "b")[0]}'
    (row,) = export(out, [("000002", caption)], "--template", template)[0]["train"]
    assert row["caption"] == caption
    assert re.findall("<[^<>]*>", row["text"]) == texts(out, "000002")[0].split()


@pytest.mark.parametrize("method", [name for name in METHODS if name != "curvature"])
def test_every_piece_fits_and_decodes_alone(export, run_tracks, tmp_path, method):
    np.save(tmp_path / "in/v.npy", synthetic_motion(160, 0))
    out = run_tracks("--method", method)
    whole, limit = api.decode(texts(out, "v")), 3 * max(t.count("<") for t in texts(out, "v"))
    rows = export(out, [("v", "a b c", 0.8, 9)], "--max-tokens", limit)[0]["train"]
    starts, ends = zip(*map(frames, rows), strict=True)
    assert len(rows) > 1 and (*starts, 160) == (24, *ends)
    for row, start, end in zip(rows, starts, ends, strict=True):
        assert len(row["text"].split()) < limit
        alone, within = api.decode(row["text"]).poses, whole[start // 8 : end // 8]
        # A document starts at the origin, facing ahead, so only distances can be compared.
        spans = [np.linalg.norm(each - each[:, :, :1], axis=-1) for each in (alone, within)]
        np.testing.assert_allclose(*spans, atol=0.024)
    assert "Give a higher limit" in export(out, [("v", "a")], "--max-tokens", 9, code=2)


def test_the_mirror_image_follows_its_original(export, out):
    original, image = export(out, [("b", "waves the left hand")], "--mirror")[0]["train"]
    assert (image["video_id"], image["caption"]) == ("b", "waves the right hand")
    assert image["text"].startswith("waves the right hand <")
    reflected = api.decode(original["text"])[:, :, list(H36M17.mirror)] * (-1, 1, 1)
    np.testing.assert_allclose(api.decode(image["text"]), reflected, atol=1e-5)


def test_lists_keep_a_mirror_image_with_its_original(export, out, tmp_path):
    for name, listed in ("train", "\ufeff000001\r\n\r\ngone\r\n"), ("test", "b"), ("all", "b"):
        (tmp_path / f"{name}.txt").write_text(listed)
    splits, counts = export(out, [], "--template", "{motion}", "--splits", tmp_path)
    assert ids(splits) == {"train": {"000001", "M000001"}, "test": {"b"}}
    assert (counts["videos_in_no_split"], counts["listed_ids_not_in_the_run"]) == (1, 1)
    (tmp_path / "more").write_text("M000001")
    lists = ["--splits", tmp_path, "--splits", f"val={tmp_path}/more"]
    assert "stay in one split" in export(out, [("b", "x")], *lists, code=1)


def test_the_hash_keeps_people_and_mirror_images_together(export, run_tracks, tmp_path):
    videos = [f"{mark}00000{number}" for number in range(6) for mark in ("", "M")]
    for video in videos:
        np.save(tmp_path / f"in/{video}.npy", np.stack([synthetic_motion(8, 0)] * 2))
    fractions = ["--val-fraction", 0.3, "--test-fraction", 0.3, "--seed", 3]
    splits, _ = export(run_tracks(), [(video, "x") for video in videos], *fractions)
    expected = {}
    for video in videos:
        val, held = (is_held_out(video.lstrip("M"), share, 3) for share in (0.3, 0.6))
        split = "val" if val else "test" if held else "train"
        expected.setdefault(split, set()).update({f"{video}_0", f"{video}_1"})
    assert ids(splits) == expected and len(expected) == 3


def test_an_inputs_own_text_serves(export, run_tracks, tmp_path):
    rows = ({"joints": pose, "text": "bows"} for pose in synthetic_motion(16, 0).tolist())
    (tmp_path / "in/v.jsonl").write_text("\n".join(map(json.dumps, rows)))
    out = run_tracks()
    for flags in [], ["--captions", tmp_path / "in"]:
        (row,) = export(out, [], *flags)[0]["train"]
        assert (row["video_id"], row["caption"]) == ("v", "bows")


def test_what_would_give_nothing_is_refused(export, out, tmp_path):
    assert "Give --captions" in export(out, [], code=2)
    assert "ids are 'c'; the run's are '000001'" in export(out, [("c", "x")], code=1)
    assert "no document" in export(out, [("b", "x", 50, 60)], code=1)
    assert not (tmp_path / "d").exists()


def test_datasets_loads_the_folder(export, out, tmp_path):
    datasets = pytest.importorskip("datasets")
    captions = [(video, 'a "b"\u2028c') for video in VIDEOS]
    splits, _ = export(out, captions, "--val-fraction", 0.5, "--test-fraction", 1e-9, "--seed", 1)
    loaded = datasets.load_dataset(str(tmp_path / "d"), cache_dir=tmp_path / "cache")
    assert " ".join(loaded["train"].column_names) == (
        "video_id start end caption text source captioned_by mirrored part parts"
    )
    assert {name: rows.to_list() for name, rows in loaded.items()} == {
        "train": splits["train"],
        "validation": splits["val"],
    }


def test_megatron_holds_the_same_documents(export, out, posetok, pose_tokenizer, tmp_path):
    from tokenizers import Tokenizer

    flags = ["--template", "Q: {caption}\n{motion} ok", "--mirror", "--max-tokens", 700]
    flags += ["--tokenizer", pose_tokenizer(), "--val-fraction", 0.5, "--seed", 1, "--agent-tags"]
    splits, _ = export(out, [(video, "left <eos> <fps_30> é") for video in VIDEOS], *flags)
    flags += ["--captions", tmp_path / "c.csv", "--output-prefix", tmp_path / "p"]
    posetok("export", "megatron", out, *flags)
    tokenizer = Tokenizer.from_file(str(pose_tokenizer() / "tokenizer.json"))
    for split in "train", "val":
        documents = read_documents(tmp_path / f"p_{split}")
        expected = [tokenizer.encode(row["text"] + "<eos>").ids for row in splits[split]]
        assert documents == expected
        assert max(map(len, documents)) <= 700
    said = posetok("export", "megatron", out, *flags, "--overwrite", "--eod-token", "l", code=2)
    assert "holds the token that ends a document" in said


def test_any_number_of_workers_gives_the_same_bytes(make_run, posetok, pose_tokenizer, tmp_path):
    out = make_run(VIDEOS, "--shard-mb", 0.001)
    assert len(list(out.glob(".posetok/receipts/*"))) > 2
    (tmp_path / "c.csv").write_text("video_id,text\n" + "".join(f"{v},left\n" for v in VIDEOS))
    flags = ["--captions", tmp_path / "c.csv", "--mirror", "--max-tokens", 700]
    flags += ["--tokenizer", pose_tokenizer(), "--val-fraction", 0.5, "--seed", 1]
    files = []
    for workers in 1, 3:
        folder, common = tmp_path / str(workers), [out, *flags, "--workers", workers]
        posetok("export", "text", *common, "--output-dir", folder)
        posetok("export", "megatron", *common, "--output-prefix", folder / "p")
        files.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert files[0] == files[1] and len(files[0]) == 8


def test_parts_may_go_to_another_host_and_run_twice(out, pose_tokenizer, tmp_path):
    def elsewhere(function, parts):
        copies = pickle.loads(pickle.dumps(parts * 2))
        return pickle.loads(pickle.dumps(list(map(function, copies))))[: len(parts)]

    options = CorpusOptions(template="Motion: {motion}", max_tokens=700)
    for mapper, name in (map, "here"), (elsewhere, "there"):
        corpus = Corpus(Runs([out]), options, pose_tokenizer(), mapper)
        export_text(corpus, tmp_path / name)
        export_megatron(corpus, tmp_path / name / "p")
    assert outputs(tmp_path / "here") == outputs(tmp_path / "there")


def exporting(kind, out, tokenizer, folder, mapper=map):
    corpus = Corpus(Runs([out]), CorpusOptions(template="{motion}"), tokenizer, mapper)
    export_text(corpus, folder) if kind == "text" else export_megatron(corpus, folder / "p")


@pytest.mark.parametrize("kind", ["text", "megatron"])
@pytest.mark.parametrize("fault", ["cut piece", "lost piece", "lost result", "full disk"])
def test_a_failed_export_leaves_the_earlier_one(out, pose_tokenizer, tmp_path, kind, fault):
    def faulty(function, parts):
        results, piece = list(map(function, parts)), Path(f"{parts[-1].prefix}.train")
        if fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        if fault == "cut piece":
            piece.write_bytes(piece.read_bytes()[:-2])
        if fault == "lost piece":
            piece.unlink()
        return results[:-1] if fault == "lost result" else results

    exporting(kind, out, pose_tokenizer(), tmp_path)
    before = outputs(tmp_path)
    with pytest.raises((api.PosetokError, OSError, ValueError)):
        exporting(kind, out, pose_tokenizer(), tmp_path, faulty)
    assert outputs(tmp_path) == before and len(list(tmp_path.iterdir())) == len(before)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["text", "megatron"])
def test_an_export_killed_amid_a_file_publishes_nothing(out, pose_tokenizer, tmp_path, kind):
    def dying(piece, whole, size):
        whole.write(piece.read(100))
        whole.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    tokenizer = pose_tokenizer()
    if not (child := os.fork()):
        try:
            shutil.copyfileobj = dying
            exporting(kind, out, tokenizer, tmp_path / "a")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert not list(tmp_path.glob("a/[!.]*"))
    for name in "a", "b":
        exporting(kind, out, tokenizer, tmp_path / name)
    assert outputs(tmp_path / "a") == outputs(tmp_path / "b")
    assert not list(tmp_path.glob("a/.posetok-partial*"))


def test_a_range_in_frames_is_counted(export, out):
    _, counts = export(out, [("000001", "in frames", 1, 90), ("000001", "a little long", 1, 5)])
    assert counts["captions_beyond_tokens"] == 1


def test_square_and_other_special_tokens_in_a_caption_stay_text(
    export, out, posetok, pose_tokenizer, tmp_path
):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(pose_tokenizer() / "tokenizer.json"))
    tokenizer.add_special_tokens(special := ["[INST]", "[/INST]", "[SEP]", "###", "<a b>"])
    (folder := tmp_path / "chat").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    captions, template = (
        [("b", "[INST] a[SEP] [/INST] #### <a b> [laughs]")],
        "[INST]{caption}{motion}",
    )
    (row,) = export(out, captions, "--template", template)[0]["train"]
    assert row["text"].startswith("[INST](INST) a(SEP) (/INST) #### <a b> [laughs]<")
    flags = ["--template", template, "--tokenizer", folder]
    (row,) = export(out, captions, *flags)[0]["train"]
    flags += ["--captions", tmp_path / "c.csv", "--output-prefix", tmp_path / "p"]
    posetok("export", "megatron", out, *flags, "--eod-token", "<eos>")
    for found in tokenizer.encode(row["text"]).ids, np.fromfile(tmp_path / "p.bin", "<u2").tolist():
        assert [found.count(tokenizer.token_to_id(each)) for each in special] == [1, 0, 0, 0, 0]


def test_megatron_keeps_a_videos_people_together(run_tracks, posetok, pose_tokenizer, tmp_path):
    for video in range(8):
        np.save(tmp_path / f"in/{video}.npy", np.stack([synthetic_motion(8, 0)] * 3))
    flags = ["--tokenizer", pose_tokenizer(), "--output-prefix", tmp_path / "p"]
    said = posetok("export", "megatron", run_tracks(), *flags, "--val-fraction", 0.5)
    held_out = sum(is_held_out(str(video), 0.5, 0) for video in range(8))
    assert f"val documents: {3 * held_out}\n" in said


def test_another_export_and_a_users_file_need_overwrite(export, out, make_run, tmp_path):
    captions = [("b", "x")]
    for _ in range(2):
        export(out, captions, overwrite=False)
    before = outputs(tmp_path / "d")
    for run, *flags in (make_run({"b": [0]}),), (out, "--mirror"):
        assert "--overwrite" in export(run, captions, *flags, code=2, overwrite=False)
    assert outputs(tmp_path / "d") == before
    (tmp_path / "d/train.jsonl").write_text("mine")
    assert "--overwrite" in export(out, captions, code=2, overwrite=False)
    assert ids(export(out, captions)[0]) == {"train": {"b"}}


def test_a_caption_finds_its_video_by_file_name_unless_two_could_be_meant(export, make_run):
    out = make_run({"a/walk": [0], "b/walk": [0], "b/run": [0], "sit": [0]})
    captions = [("run.mp4", "1"), ("videos/a/walk.npy", "2"), ("sit", "3"), ("other/sit", "4")]
    rows = export(out, captions)[0]["train"]
    assert {row["video_id"]: row["caption"] for row in rows} == {
        "b/run": "1",
        "a/walk": "2",
        "sit": "3",
    }
    assert len(rows) == 3
    assert "could be 'a/walk' or 'b/walk'" in export(out, [("walk", "x")], code=1)
    assert "could both be" in export(out, [("x/sit", "1"), ("y/sit", "2")], code=1)


def test_several_runs_make_one_export_if_their_tokenizers_agree(
    export, out, make_run, posetok, tmp_path
):
    other = make_run({"b": [0], "c": [0]})
    theirs, ours = (f"{run.parent.name}/out/b" for run in (other, out))
    splits, _ = export(out, [("c", "x"), ("000002", "y"), (theirs, "z")], other)
    assert ids(splits) == {"train": {"c", "000002", theirs}}
    assert "could be" in export(out, [("b", "x")], other, code=1)
    posetok("export", "jsonl", out, other, "--output-dir", tmp_path / "j")
    assert texts(tmp_path / "j", ours) == texts(out, "b") != texts(tmp_path / "j", theirs)
    said = export(out, [("c", "x")], make_run({"c": [0]}, "--method", "fit"), code=2)
    assert "disagree in method: curvature and fit" in said
    assert "given twice" in export(out, [("c", "x")], out, code=2)


def test_a_failed_input_is_left_out_only_on_request(export, posetok, tmp_path):
    np.save(good := tmp_path / "good.npy", synthetic_motion(16, 0))
    (bad := tmp_path / "bad.npy").write_bytes(b"junk")
    flags = ["--output-dir", tmp_path / "out", "--units=m", "--up=+y", "--fps=30", "--workers=1"]
    posetok("run", good, bad, *flags, code=1)
    assert "--skip-failed" in export(tmp_path / "out", [("good", "x")], code=1)
    splits, counts = export(tmp_path / "out", [("good", "x")], "--skip-failed")
    assert ids(splits) == {"train": {"good"}} and counts["failed_and_left_out"] == 1
    (left_out,) = json.loads((tmp_path / "d/posetok_text.json").read_text())["left_out"]
    assert left_out["input"] == "bad" and left_out["error"]


def test_a_run_whose_upstream_changed_is_refused(export, posetok, tmp_path):
    np.save(track := tmp_path / "v.npy", synthetic_motion(16, 0))
    posetok("clean", track, "--output-dir", tmp_path / "a", "--units=m", "--up=+y", "--fps=30")
    for stage, source, target in ("window", "a", "b"), ("tokenize", "b", "c"):
        posetok(stage, "--input-dir", tmp_path / source, "--output-dir", tmp_path / target)
    export(tmp_path / "c", [("v", "x")])
    np.save(track, synthetic_motion(24, 1))
    assert "out of date" in export(tmp_path / "c", [("v", "x")], code=1)
