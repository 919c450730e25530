import html
import json
import re
import shlex
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import posetok
from posed import FRAMES, posed
from posetok import timeline
from posetok.body.body import SMPL22
from posetok.cli.main import cli
from posetok.demo import DEMO_FLAGS, synthetic_motion
from posetok.run.state import ShardFiles

ODD_ID = "-a/<script>it's $(x) 走"


def invoke(*words, code=0):
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def start(tmp_path, frames, *flags, command="run"):
    if not (tmp_path / "in").exists():
        (tmp_path / "in/-a").mkdir(parents=True)
        np.save(tmp_path / f"in/{ODD_ID}.npy", synthetic_motion(frames, 1))
    out = tmp_path / f"out {command}"
    folders = ("--input-dir", tmp_path / "in", "--output-dir", out)
    invoke(command, *folders, "--workers", 1, *DEMO_FLAGS.split(), *flags)
    return out


def page(out):
    invoke("report", out)
    return (out / ".posetok/report.html").read_text(encoding="utf-8")


def test_the_figures_are_those_of_the_output(tmp_path):
    out, clean = start(tmp_path, 240), start(tmp_path, 240, command="clean")
    records, frames = (
        [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        for path in (out / f"{ODD_ID}_tokens.jsonl", clean / f"{ODD_ID}_frames.jsonl")
    )
    given = np.reshape([frame["joints"] for frame in frames], (30, 8, 17, 3))
    errors = 1000 * np.linalg.norm(posetok.decode(records) - given, axis=3)
    figures = json.loads(invoke("report", out, "--json"))
    assert figures["error_mm"]["mean_mm"] == pytest.approx(errors.mean(), abs=0.01)
    wrist = figures["joints"]["r_wrist"]
    assert wrist["error_mm"]["worst_mm"] == pytest.approx(errors[..., 16].max(), abs=0.01)
    assert figures["tokens_per_window"] == np.mean([r["token_str"].count("<") for r in records])

    worst = figures["worst_windows"][0]
    assert worst["window_id"] == 8 * errors.max(axis=(1, 2)).argmax()
    shown = invoke(*shlex.split(worst["command"])[1:])
    assert f"worst error {worst['error_mm']:.1f} mm" in shown

    text = page(out)
    assert "<script" not in text
    assert str(tmp_path) not in text
    command = html.unescape(re.search("<code>(posetok [^<]* --window [^<]*)", text)[1])
    assert invoke(*shlex.split(command.replace("$OUT", str(out)))[1:]) == shown
    assert "a sample" not in text
    invoke("check", out)
    assert "240 source frames" in page(clean)


def test_it_says_when_errors_are_sampled_or_the_run_is_unfinished(tmp_path):
    out = start(tmp_path, 6000)
    assert "Errors come from a sample" in page(out)
    assert "unfinished" not in page(out)
    ShardFiles(out, 0).receipt.unlink()
    assert "unfinished: 1 of 1 inputs" in page(out)


def test_the_second_error_is_against_the_source(tmp_path):
    out, source = start(tmp_path, 64), synthetic_motion(64, 1)
    decoded = timeline(out)
    errors = 1000 * np.linalg.norm(decoded - decoded[:, :1] - source + source[:, :1], axis=2)
    mean = json.loads(invoke("report", out, "--json"))["end_to_end_error_mm"]["mean_mm"]
    assert mean == pytest.approx(errors.mean(), abs=0.01)
    assert f"<b>{mean:.1f} mm</b>mean error from end to end" in page(out)


def test_with_travel_the_second_error_is_that_of_restoring(tmp_path):
    (tmp_path / "in").mkdir()
    beat = np.sin(np.arange(FRAMES) / 5)[:, None] * [0.5, 0, 0]
    source = 1.1 * posed(SMPL22, {"l_knee": beat, "r_knee": -beat}, np.linspace(0, 2, FRAMES))
    np.save(tmp_path / "in/v.npy", source)
    out = start(tmp_path, 0, "--method", "motion", "--body", "smpl22", "--skeleton", "smpl22")
    errors = 1000 * np.linalg.norm(timeline(out, restore=True) - source, axis=2)
    foot = json.loads(invoke("report", out, "--json"))["joints"]["l_foot"]
    assert foot["end_to_end_error_mm"]["mean_mm"] == pytest.approx(errors[:, 10].mean(), abs=0.1)
    assert "decode --restore" in page(out) and page(out).count("<animate") == 2


def test_a_bounded_method_lists_videos_in_place_of_worst_windows(tmp_path):
    (tmp_path / "in").mkdir()
    for name, gap in (("little", 8), ("much", 24), ("none", 0)):
        track = synthetic_motion(64, 1)
        track[16 : 16 + gap] = np.nan
        np.save(tmp_path / f"in/{name}.npy", track)
    out = start(tmp_path, 0, "--method", "compact")
    figures = json.loads(invoke("report", out, "--json"))
    lost = figures["most_lost"]["windows"]["missing"]
    assert [(video["video_id"], video["lost"]) for video in lost] == [("much", 3), ("little", 1)]
    assert "5 kept" in invoke(*shlex.split(lost[0]["command"])[1:])
    costs = [video["tokens_per_window"] for video in figures["costliest_videos"]]
    assert len(costs) == 3 and costs == sorted(costs, reverse=True)
    text = page(out)
    assert "Videos that lost most" in text and "Costliest" in text
    assert "Worst windows" not in text and figures["worst_windows"]


@pytest.mark.parametrize(
    "flags", [(), ("--stride", 3, "--format", "parquet", "--set", "clean.up=+z")]
)
def test_the_preview_moves_and_does_without_the_inputs(tmp_path, flags):
    def drawings():
        values = re.findall(r'<animate [^>]*values="([^"]*)"', page(out))
        return [np.reshape(re.findall(r"-?\d+", each), (-1, 16, 4)).astype(int) for each in values]

    out = start(tmp_path, 200, *flags)
    given, decoded = drawings()
    assert len(given) == 120 and np.ptp(given, axis=0).max() > 50
    assert np.abs(given - decoded).mean() < 3
    assert given[0, 9, 3] < -150  # the head is at the top
    assert not re.search(r"src=|href=|url\(", page(out))
    shutil.rmtree(tmp_path / "in")
    np.testing.assert_array_equal(drawings(), [decoded])
    assert "The input could not be read" in page(out)


def test_clipping_is_not_blamed_on_the_knots(tmp_path):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/v.npy", synthetic_motion(16, 1) + np.float32([9, 0, 0]))
    text = page(start(tmp_path, 0, "--method", "fit", "--set", "clean.center=false"))
    assert "were clipped" in text and "miss the tolerance" in text and "--max-cps" not in text


def test_without_travel_the_second_error_is_said_to_be_from_the_pelvis(tmp_path):
    out = start(tmp_path, 64, "--method", "motion", "--set", "source.travel=false")
    assert json.loads(invoke("report", out, "--json"))["carries_travel"] is False
    assert "No video has travel" in page(out) and "decode --restore" not in page(out)


def test_the_page_names_no_folder_of_the_user_and_tells_sources_apart(tmp_path):
    home = tmp_path / "secret home"
    for name in "lab", "web":
        (home / "in" / name).mkdir(parents=True)
        np.save(home / "in" / name / "good.npy", synthetic_motion(40, 1))
    (home / "in/lab/bad.npy").write_bytes(b"\x93NUMPY cut")
    (home / "rates.json").write_text('{"lab/good": 30, "lab/bad": 30}')
    tables = "".join(f'[[sources]]\npattern = "{name}/*"\n' for name in ("lab", "web"))
    (home / "c.toml").write_text(tables)
    flags = ["--config", home / "c.toml", "--fps-json", home / "rates.json", *DEMO_FLAGS.split()]
    invoke("run", "--input-dir", home / "in", "--output-dir", home / "out", *flags, code=1)
    text = page(home / "out")
    assert "…/lab/bad.npy" in text and "<td>web/*</td>" in text
    assert "secret" not in text and tmp_path.name not in text
    invoke("inspect", "--run", home / "out", "--video=lab/bad", code=1)
    invoke("inspect", "--run", home / "out", "--video=nobody", code=2)


def test_a_page_replaces_its_own_but_no_other_file(tmp_path):
    out, target = start(tmp_path, 16), tmp_path / "page.html"
    for _ in range(2):
        invoke("report", out, "--output", target)
    target.write_text("mine")
    invoke("report", out, "--output", target, code=2)
    assert target.read_text() == "mine"
    invoke("report", out, "--output", target, "--overwrite")


def test_half_a_body_is_drawn_and_counted(tmp_path):
    (tmp_path / "in").mkdir()
    track = synthetic_motion(61, 1)
    track[:, :7] = np.nan
    np.save(tmp_path / "in/v.npy", track)
    out = start(tmp_path, 0, "--method", "motion")
    figures = json.loads(invoke("report", out, "--json"))
    assert figures["joint_frames"] == {"seen": 61 * 10, "unseen": 61 * 7}
    assert figures["joints"]["l_ankle"]["error_mm"] is None
    assert page(out).count("<animate") == 2 and "nan" not in page(out).replace(": nan", "")
