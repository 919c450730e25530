import json
import re
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from posetok import encode
from posetok.cli.main import cli
from posetok.demo import DEMO_FLAGS, synthetic_motion, write_demo
from posetok.errors import DataError
from track_files import csv_text

FLAGS = DEMO_FLAGS.split()


def posetok(*words, code=0):
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return re.sub(" +", " ", result.output)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"))[0].parent


def test_without_flags_it_describes_and_writes_nothing(demo):
    before = sorted(demo.iterdir())
    assert "(360, 17, 3)" in posetok("inspect", demo / "demo_gaps.npy")
    assert "--fps" in posetok("inspect", demo / "demo_gaps.npy", "--units", "m", code=2)
    assert sorted(demo.iterdir()) == before


def test_losses_come_with_reason_and_time(demo):
    text = posetok("inspect", demo / "demo_gaps.npy", *FLAGS)
    assert "joints lost: zero 30 at 4.33-5.33 s" in text
    assert "filled 7 at 1.67-1.77, 7.67-7.80 s" in text
    assert "dropped: missing 7 at 4.27-5.33, 9.60-10.40 s" in text
    assert "joints lost: jump 1 at 6.17-6.20 s" in posetok(
        "inspect", demo / "demo_switch.npy", *FLAGS
    )


@pytest.mark.parametrize("method", ["curvature", "fit", "compact"])
def test_a_window_shows_the_tokens_that_a_run_writes(demo, tmp_path, method):
    track = demo / "demo_switch.npy"
    posetok("run", track, "--output-dir", tmp_path, "--workers", 1, "--method", method, *FLAGS)
    tokens = tmp_path / "demo_switch_tokens.jsonl"
    record = json.loads(tokens.read_text().splitlines()[3])
    for source in ([track, "--run", tmp_path], [tokens]):
        shown = posetok("inspect", *source, "--window", 24)
        assert sorted(re.findall("<[^>]*>", shown)) == sorted(record["token_str"].split())
    assert "nearest are 168, 176, 192" in posetok("inspect", tokens, "--window", 183, code=2)


@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_every_stage_has_the_same_windows_and_can_be_drawn(demo, tmp_path, file_format):
    expected = posetok("inspect", demo / "demo_gaps.npy", *FLAGS)
    source = demo
    for stage in ("clean", "window", "tokenize"):
        out, flags = tmp_path / stage, FLAGS if stage == "clean" else []
        folders = ("--input-dir", source, "--output-dir", out)
        posetok(stage, *folders, "--format", file_format, "--workers", 1, *flags)
        [file] = [*out.glob("demo_gaps_*"), *out.glob("part-*")]
        pictures = ["--plot", tmp_path / f"{stage}.png"] if file_format == "jsonl" else []
        text = posetok("inspect", file, "--video=demo_gaps", *pictures)
        for line in ("kept 38 .*", "tokens: .*"):
            assert re.search(line, expected)[0] in text
        if pictures:
            assert np.asarray(Image.open(pictures[1])).std() > 10
        else:
            assert "'demo_switch'" in posetok("inspect", file, "--video=other", code=2)
        source = out


def test_a_nested_id_finds_its_rate(demo, tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    track = shutil.copy(demo / "demo_clean.npy", tmp_path / "in/a/b.npy")
    (tmp_path / "rates.json").write_text('{"a/b": 25}')
    flags = [*FLAGS[:4], "--fps-json", tmp_path / "rates.json"]
    assert "25 fps" in posetok("inspect", track, *flags, "--video", "a/b")
    posetok("run", "--input-dir", tmp_path / "in", "--output-dir", tmp_path / "out", *flags)
    assert "video 'a/b'" in posetok("inspect", track, "--run", tmp_path / "out")


def test_a_bad_file_fails_with_its_cause_or_a_traceback(tmp_path):
    file = tmp_path / "v_cleaned.jsonl"
    file.write_text("{broken\n")
    assert f"{file}: line 1" in posetok("inspect", file, code=1)
    with pytest.raises(DataError):
        posetok("inspect", file, "--debug")
    assert "gone.npy" in posetok("inspect", tmp_path / "gone.npy", code=1)


def test_a_track_without_windows_can_still_be_plotted(tmp_path):
    np.save(tmp_path / "v.npy", synthetic_motion(5, 1))
    assert "0 kept" in posetok("inspect", tmp_path / "v.npy", *FLAGS, "--plot", tmp_path / "v.png")
    assert Image.open(tmp_path / "v.png").width > 1000
    posetok("inspect", tmp_path / "v.npy", *FLAGS, "--animate", tmp_path / "v.gif", code=1)


def test_an_animation_plays_in_real_time(tmp_path):
    np.save(tmp_path / "v.npy", synthetic_motion(24, 1))
    posetok("inspect", tmp_path / "v.npy", *FLAGS, "--animate", tmp_path / "v.gif")
    gif = Image.open(tmp_path / "v.gif")
    assert sum(gif.seek(frame) or gif.info["duration"] for frame in range(gif.n_frames)) == 800


def test_an_animation_is_upright_whatever_the_axes(tmp_path):
    poses, gifs = synthetic_motion(8, 1), []
    for name, turned in ("y", poses), ("z", poses[..., [0, 2, 1]] * np.float32([1, -1, 1])):
        record = {"window_id": 0, "token_str": encode(turned - turned[:, :1])}
        (tokens := tmp_path / f"{name}_tokens.jsonl").write_text(json.dumps(record))
        posetok("inspect", tokens, "--animate", tmp_path / f"{name}.gif")
        gifs.append(np.asarray(Image.open(tmp_path / f"{name}.gif").convert("L")) < 150)
    assert (gifs[0] & gifs[1]).sum() > 0.5 * gifs[0].sum() > 100


def test_real_captures_lose_only_their_broken_stretch(shared):
    folder = shared / "data/tracks/trc"
    for name in ("balancing", "standing"):
        text = posetok("inspect", folder / f"pose2sim_{name}.trc", "--source", "pose2sim")
        assert "dropped" not in text and "lost" not in text
    text = posetok("inspect", folder / "opencap_walk.trc", "--source", "opencap")
    assert "kept 9 at 1.07-3.47 s" in text


@pytest.mark.parametrize("third", [None, 1, "scores"])
def test_without_flags_2d_keypoints_fail_after_the_listing(tmp_path, third):
    pixels = synthetic_motion(40, seed=1) * [100, 600, 0]  # squeezed out of human proportions
    pixels[..., 2] = np.random.default_rng(0).random((40, 17)) if third == "scores" else 1
    np.save(tmp_path / "a.npy", pixels[..., : 3 if third else 2])
    text = posetok("inspect", tmp_path / "a.npy", code=1)
    assert "array: (40, 17," in text
    assert "2D keypoints" in text


def test_a_key_alone_still_gets_a_suggestion(tmp_path):
    motion = synthetic_motion(40, seed=1)
    np.savez(tmp_path / "a.npz", raw=motion, smooth=motion, fps=25)
    assert "--key" in posetok("inspect", tmp_path / "a.npz", code=1)
    assert "--up +y" in posetok("inspect", tmp_path / "a.npz", "--key", "raw")


def test_unseen_joints_are_told_and_drawn(demo, tmp_path):
    pictures = ["--plot", tmp_path / "a.png", "--animate", tmp_path / "a.gif", "--window", 296]
    text = posetok("inspect", demo / "demo_gaps.npy", *FLAGS, "--method", "motion", *pictures)
    assert "half seen 15 at 9.67-10.17 s" in text
    assert re.search("r_ankle .* unseen in 15 frames", text)
    assert np.asarray(Image.open(tmp_path / "a.png")).std() > 10


def test_a_folder_gives_a_config_that_runs_once_it_is_answered(demo, tmp_path):
    config = tmp_path / "corpus.toml"
    posetok("inspect", demo, "--output", config)
    assert "# QUESTION" in config.read_text() == posetok("inspect", demo)
    config.write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", config.read_text()))
    posetok("run", "--config", config, "--output-dir", tmp_path / "out", "--workers", 1)
    assert len(list(tmp_path.glob("out/*_tokens.jsonl"))) == 3
    assert "--overwrite" in posetok("inspect", demo, "--output", config, code=2)


def test_a_table_is_explained_under_given_flags(tmp_path):
    (path := tmp_path / "walk.csv").write_text(csv_text(synthetic_motion(40, 0)))
    result = CliRunner().invoke(cli, ["inspect", str(path), *DEMO_FLAGS.split()])
    assert result.exit_code == 0, result.output
    assert "video 'walk'" in result.output
