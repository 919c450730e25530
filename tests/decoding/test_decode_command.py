import json

import imageio_ffmpeg
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from bvh_reference import Bvh
from damage import sample_tokens
from posetok import decode, encode, timeline, tokenize
from posetok.cli.main import cli
from posetok.codec import decoder
from posetok.store.read import read_tokens
from support import DECLARED, motion, outputs

TEXTS = [" ".join(tokens) for tokens in sample_tokens()]


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_records_of_a_run(posetok, run_of, tmp_path, format_):
    (path,) = run_of({"v": motion(24, 0)}, "--format", format_).glob(f"*.{format_}")
    said = posetok("decode", path, "--output", tmp_path / "p.npy", "--animate", tmp_path / "p.gif")
    assert "3 windows of 8 frames" in said
    np.testing.assert_array_equal(np.load(tmp_path / "p.npy"), decode(next(read_tokens(path))))
    with Image.open(tmp_path / "p.gif") as gif:
        assert gif.n_frames == 24


def test_standard_input_is_written_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "FRAMES_PER_BATCH", 40)
    data = b"\xef\xbb\xbfcaf\xe9\r\n" + "\r\n".join(TEXTS).encode()
    result = CliRunner().invoke(cli, ["decode", "-", "--output", str(tmp_path / "p.npy")], data)
    assert result.exit_code == 0
    np.testing.assert_array_equal(np.load(tmp_path / "p.npy"), decode(TEXTS).poses, strict=True)


def test_strict_keeps_the_earlier_file_and_lenient_gives_the_rate(posetok, tmp_path):
    (text := tmp_path / "t.txt").write_text("\n".join([*TEXTS[:3], TEXTS[3][:2000]]))
    (output := tmp_path / "p.npy").write_text("earlier")
    said = posetok("decode", text, "--output", output, code=1)
    assert "t.txt: window 3" in said and "line 4" in said
    assert output.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2

    assert "valid: 3 (75.0%)" in posetok(
        "decode", text, "--output", output, "--lenient", "--overwrite"
    )
    assert np.isnan(np.load(output)).any(axis=(1, 2, 3)).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.txt", "no motion here", "no window of pose tokens"),
        ("v_tokens.jsonl", "", "no records"),
        ("v_cleaned.jsonl", '{"window_id": 0, "states": []}', "windows, not tokens"),
        ("t.parquet", "PAR1", "Parquet"),
    ],
)
def test_a_file_without_poses_fails_even_when_lenient(posetok, tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    assert message in posetok("decode", path, "--lenient", "--output", tmp_path / "p.npy", code=1)
    assert list(tmp_path.iterdir()) == [path]


def test_windows_at_another_rate_are_named(posetok, tmp_path):
    (text := tmp_path / "t.txt").write_text(TEXTS[0] + TEXTS[1])
    assert "fps" not in posetok("decode", text)
    text.write_text(TEXTS[0] + TEXTS[1].replace("<fps_30>", "<fps_15>"))
    assert "1 of 2 windows are at 15 fps" in posetok("decode", text)


def test_a_run_folder_gives_all_its_windows(posetok, run_of, tmp_path):
    out = run_of({"a": motion(16, 0), "b/c": motion(24, 1)})
    posetok("decode", out, "--output", tmp_path / "p.npy")
    records = [r for name in ("a", "b/c") for r in next(read_tokens(out / f"{name}_tokens.jsonl"))]
    np.testing.assert_array_equal(np.load(tmp_path / "p.npy"), decode(records))

    (out / "a_tokens.jsonl").unlink()
    assert "damaged" in posetok("decode", out, code=1)
    assert "3 windows" in posetok("decode", out, "--lenient")
    assert "Give one run's own folder" in posetok("decode", out.parent, code=1)
    assert "no token files" in posetok("decode", tmp_path, code=1)


def test_an_animation_that_hangs_downward_hints_at_the_axis(posetok, tmp_path):
    pose = motion(8, 0) - motion(8, 0)[:, :1]
    (text := tmp_path / "t.txt").write_text(encode(pose * [1, -1, -1]))
    command = ("decode", text, "--animate", tmp_path / "p.gif")
    assert "hangs downward. If the person was upright, give --up -y" in posetok(*command)
    assert "--up" not in posetok(*command, "--up", "-y")
    assert "give --up -y" in posetok(*command, "--up", "+z", "--timeline")


def test_a_users_files_are_never_replaced_unasked(posetok, run_of, tmp_path):
    out = run_of({"a": motion(16, 0), "b": motion(16, 1)})
    (capture := tmp_path / "walk.bvh").write_text("the capture")
    before = outputs(out.parent) | outputs(tmp_path)
    command = ("decode", out / "a_tokens.jsonl", "--output", capture)
    assert "--overwrite" in posetok(*command, code=2)
    assert "--overwrite" in posetok("decode", out, "--output", out.parent / "in", code=2)
    assert outputs(out.parent) | outputs(tmp_path) == before
    posetok(*command, "--overwrite")
    posetok("decode", out / "b_tokens.jsonl", "--output", capture)
    assert list(outputs(tmp_path)) == ["walk.bvh"]


@pytest.mark.parametrize("method", ["curvature", "motion"])
@pytest.mark.parametrize("name", ["samples.txt", "train.jsonl"])
def test_each_document_gets_a_file(posetok, tmp_path, method, name):
    tracks = [motion(16 + 8 * seed, seed) for seed in range(3)]
    records = [tokenize(track, method=method, units="m", up="+y", fps=30) for track in tracks]
    texts = ["".join(record["token_str"] for record in each) for each in records]
    rows = texts if name.endswith(".txt") else [json.dumps({"text": text}) for text in texts]
    (tmp_path / name).write_text("\n".join(rows))
    assert "3 files" in posetok("decode", tmp_path / name, "--output", tmp_path / "p.bvh")
    assert [len(Bvh(tmp_path / f"p/000{n}.bvh").values) for n in range(3)] == [16, 24, 32]


def test_lenient_keeps_the_good_records_of_a_file_that_is_cut_short(posetok, run_of, tmp_path):
    data = (run_of({"v": motion(32, 0)}) / "v_tokens.jsonl").read_bytes()
    (path := tmp_path / "v_tokens.jsonl").write_bytes(data[:-500])
    assert "--lenient" in posetok("decode", path, code=1)
    assert "3 windows" in posetok("decode", path, "--lenient")


def test_tokens_whose_upstream_input_changed_are_refused(posetok, tmp_path):
    (tmp_path / "0").mkdir()
    np.save(tmp_path / "0/v.npy", motion(16, 0))
    for step, stage in enumerate((["clean", *DECLARED], ["window"], ["tokenize"])):
        folders = ("--input-dir", tmp_path / str(step), "--output-dir", tmp_path / str(step + 1))
        posetok(*stage, *folders, "--workers", 1)
    np.save(tmp_path / "0/v.npy", motion(24, 1))
    for path in (tmp_path / "3", tmp_path / "3/v_tokens.jsonl"):
        assert "--lenient" in posetok("decode", path, code=1)
        assert "2 windows" in posetok("decode", path, "--lenient")


def test_a_late_start_is_left_out_of_what_is_watched(posetok, run_of, tmp_path):
    out = run_of({"v": np.concatenate([np.full((176, 17, 3), np.nan), motion(16, 0)])})
    said = posetok("decode", out, "--output", tmp_path / "p.bvh", "--animate", tmp_path / "p.mp4")
    assert "5.87 s into the video" in said and len(Bvh(tmp_path / "p.bvh").values) == 16
    assert len(list(imageio_ffmpeg.read_frames(tmp_path / "p.mp4"))) == 1 + 16
    posetok("decode", out, "--output", tmp_path / "p.bvh", "--gaps", "hold")
    assert len(Bvh(tmp_path / "p.bvh").values) == len(timeline(out)) == 192


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output p.txt", "must end in .npy or .bvh or .trc"),
        ("--output folder", "must end in .npy"),
        ("--output p.npy --format bvh", "must end in .bvh"),
        ("--animate p.avi", "must end in .gif or .mp4"),
        ("--output p.npz --units cm", "is in metres"),
        ("--output p.bvh --onto .", "writes a .glb"),
        ("--fps 20", "need --timeline"),
        ("--timeline --fps 0", "not a frame rate"),
    ],
)
def test_flags_that_make_no_sense(posetok, flags, message):
    assert message in posetok("decode", "-", *flags.split(), code=2)
