import html
import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import posetok
from posetok.cli.main import cli
from posetok.demo import DEMO_FLAGS
from posetok.pose.synthetic import synthetic_motion
from posetok.run.state.receipts import receipt_path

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
    assert worst["command"] in html.unescape(text)
    assert "a sample" not in text
    invoke("check", out)
    assert "240 source frames" in page(clean)


def test_it_says_when_errors_are_sampled_or_the_run_is_unfinished(tmp_path):
    out = start(tmp_path, 6000)
    assert "Errors come from a sample" in page(out)
    assert "unfinished" not in page(out)
    receipt_path(out, 0).unlink()
    assert "unfinished: 1 of 1 inputs" in page(out)
