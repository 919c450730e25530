import json

import numpy as np
import pytest

import posetok
import support
from demo_motion import acted
from motion import errors_mm

RUN = acted("run", 96, seed=1)


def texts(path):
    return [json.loads(line)["token_str"] for line in path.read_text().splitlines()]


def write_windows(folder, track):
    folder.mkdir()
    rows = ({"window_id": t, "states": track[t : t + 8].tolist()} for t in range(0, len(track), 8))
    (folder / "a_cleaned.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--input-dir", folder, "--output-dir", folder.with_name("out")]


@pytest.mark.parametrize(
    ("format_", "setting"), [("jsonl", "--method=motion"), ("parquet", "--set=clean.travel=true")]
)
def test_the_stages_alone_give_the_records_of_a_run(tmp_path, walk, format_, setting):
    (source := tmp_path / "tracks").mkdir()
    np.save(source / "a.npy", 1000 * walk[..., [0, 2, 1]] * np.float32([1, -1, 1]))
    flags = ["--units=mm", "--up=+z", "--fps=25"]
    support.posetok(
        "run", "--input-dir", source, "--output-dir", tmp_path / "run", *flags, "--method=motion"
    )
    for stage in "clean", "window", "tokenize":
        own = ["--method=motion"] if stage == "tokenize" else [setting, f"--format={format_}"]
        support.posetok(
            stage, "--input-dir", source, "--output-dir", source := tmp_path / stage, *flags, *own
        )
    assert support.outputs(source) == support.outputs(tmp_path / "run")
    support.posetok("check", "--deep", source)


def test_a_lifters_track_or_a_fixed_pelvis_has_no_travel():
    declared = {"method": "motion", "units": "m", "up": "+y", "fps": 30}
    for track, source, travels in (
        (RUN, None, True),
        (RUN, "videopose3d", False),
        (RUN - RUN[:, :1], None, False),
    ):
        records = posetok.tokenize(track, **declared, source=source)
        assert ("<pelvis_no_travel>" not in records[0]["token_str"]) == travels
        assert (posetok.decode(records)[-1, -1, 0, 2] > 5) == travels


def test_window_files_keep_their_travel_and_come_back_on_their_own_body(tmp_path):
    folders = write_windows(tmp_path / "windows", RUN[..., [0, 2, 1]] * np.float32([1, -1, 1]))
    assert "--up +z" in support.posetok("tokenize", *folders, "--method=motion", expect=1).stdout
    support.posetok("tokenize", *folders, "--method=motion", "--up=+z", "--overwrite")
    restored = posetok.decode(tmp_path / "out", restore=True)
    assert errors_mm(restored.reshape(RUN.shape), RUN).max() < 50


def test_window_files_become_compact_unless_that_is_forbidden(tmp_path):
    folders = [*write_windows(tmp_path / "windows", RUN), "--method=compact"]
    refusal = support.posetok("tokenize", *folders, "--set=clean.canonical_bones=false", expect=1)
    assert "--set clean.canonical_bones=true" in refusal.stdout
    result = support.posetok("tokenize", *folders, "--set=clean.canonical_bones=true")
    assert "12 windows given the canonical" in result.stdout
    assert len(texts(tmp_path / "out" / "a_tokens.jsonl")) == 12


def test_inspect_shows_every_token_and_onnx_refuses(tmp_path):
    np.save(tmp_path / "a.npy", RUN)
    flags = [*support.DECLARED, "--method=motion", "--window=0"]
    shown = support.posetok("inspect", tmp_path / "a.npy", *flags).stdout
    first = posetok.tokenize(RUN, method="motion", units="m", up="+y", fps=30)[0]["token_str"]
    assert sorted(word for word in shown.split() if word.startswith("<")) == sorted(first.split())
    pytest.importorskip("onnx")
    result = support.posetok(
        "export", "onnx", "--method=motion", "--output-dir", tmp_path, expect=2
    )
    assert "no ONNX decoder" in result.stderr
