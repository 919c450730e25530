import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from damage import sample_tokens
from posetok import decode, encode
from posetok.cli.main import cli
from posetok.codec import decoder
from posetok.store.read import read_tokens
from support import motion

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

    assert "valid: 3 (75.0%)" in posetok("decode", text, "--output", output, "--lenient")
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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output p.txt", "must end in .npy or .bvh or .trc"),
        ("--output folder", "must end in .npy"),
        ("--output p.npy --format bvh", "must end in .bvh"),
        ("--animate p.avi", "must end in .gif or .mp4"),
        ("--fps 20", "need --timeline"),
        ("--timeline --fps 0", "not a frame rate"),
    ],
)
def test_flags_that_make_no_sense(posetok, flags, message):
    assert message in posetok("decode", "-", *flags.split(), code=2)
