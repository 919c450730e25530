import json

import numpy as np
import pytest

import posetok
import support
from demo_motion import ACTIONS, acted
from posetok.body.body import H36M17
from posetok.view.evaluate import known_poses, nearest_by_second, scores

CLIPS = [acted(action, 90, seed) for seed, action in enumerate(ACTIONS * 4)]
RANDOM = np.random.default_rng(0)
TIME = np.arange(90)[:, None, None]


@pytest.mark.parametrize(
    ("score", "spoil", "worse"),
    [
        ("foot_skating_m_s", lambda clip: clip + TIME * [0.02, 0, 0], 1),
        ("foot_skating_m_s", lambda clip: clip - clip[:, :1] * [1, 0, 1], 1),
        ("jerk_m_s3", lambda clip: clip + RANDOM.normal(0, 0.005, clip.shape), 1),
        ("diversity_mm", lambda clip: CLIPS[0], -1),
        ("frozen_share", lambda clip: clip[[0] * 90], 1),
    ],
)
def test_a_score_worsens_on_motion_spoiled_in_its_way(score, spoil, worse):
    sound, spoiled = (scores(clips, H36M17)[score] for clips in (CLIPS, list(map(spoil, CLIPS))))
    low, high = (sound, spoiled)[::worse]
    assert high > 1.5 * low


def test_drift_shows_as_time_goes_on():
    known = known_poses(CLIPS[:10], H36M17)
    drifting = [clip + TIME / 300 * RANDOM.normal(size=(17, 3)) for clip in CLIPS[10:]]
    sound, (first, second, third) = (
        nearest_by_second(c, known, H36M17) for c in (CLIPS[10:], drifting)
    )
    assert max(sound) < first < second < third


@pytest.fixture(scope="module", params=["compact", "motion"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    (folder / "tracks").mkdir()
    for number, clip in enumerate(CLIPS[:6]):
        np.save(folder / "tracks" / f"{number}.npy", clip)
    folders = ["--input-dir", folder / "tracks", "--output-dir", folder / "run"]
    support.posetok("run", *folders, *support.DECLARED, "--method", request.param)
    return folder / "run"


def test_a_run_scores_as_itself_and_faults_are_counted_by_kind(run, tmp_path):
    result = support.as_json("evaluate", run, "--real", run, expect=0)
    for side in result.values():
        side.pop("nearest_real_mm")
    assert result["generated"] == result["real"] and result["real"]["clips"] == 6

    records = map(json.loads, (run / "0_tokens.jsonl").read_text().splitlines())
    text = " ".join(record["token_str"] for record in list(records)[:11])
    lines = [f"a walk: {text}", text.rpartition(" ")[0], "", "I cannot dance."]
    (tmp_path / "samples.txt").write_text("\n".join(lines))
    (tmp_path / "samples.jsonl").write_text(
        "".join(json.dumps({"text": t}) + "\n" for t in lines if t)
    )
    for name in "samples.txt", "samples.jsonl":
        generated = support.as_json("evaluate", tmp_path / name, "--real", run)["generated"]
        assert (generated["clips"], generated["windows"]) == (3, 23)
        assert generated["valid_share"] == pytest.approx(21 / 23)
        assert set(generated["faults"]) == {
            "the window is cut short",
            "the text holds no window of pose tokens",
        }
    table = support.posetok("evaluate", tmp_path / "samples.txt", "--real", run).stdout
    assert "91.3%" in table and "1 generated window: the window is cut short" in table


def test_another_body_or_nothing_is_refused(run, tmp_path):
    grammar = posetok.grammar("motion", body="smpl22")
    (path := tmp_path / "a.txt").write_text(grammar.text(grammar.sample_windows(1)[0]))
    assert "same --body" in support.posetok("evaluate", path, "--real", run, expect=1).stderr
    (rows := tmp_path / "a.jsonl").write_text('{"text": null}')
    assert "line 1" in support.posetok("evaluate", rows, "--real", run, expect=1).stderr
    path.write_text("")
    assert "no tokens" in support.posetok("evaluate", path, "--real", run, expect=1).stderr


def test_hidden_joints_are_left_out_of_the_scores():
    halves = [np.where(np.isin(np.arange(17), (2, 3, 5, 6))[:, None], np.nan, c) for c in CLIPS]
    half, whole = scores(halves, H36M17), scores(CLIPS, H36M17)
    assert half["foot_skating_m_s"] is None
    assert 0.3 < half["diversity_mm"] / whole["diversity_mm"] < 1.5
    assert nearest_by_second(halves, known_poses(CLIPS, H36M17), H36M17)[0] < 1


def test_several_real_runs_must_agree(run, tmp_path):
    flags = ["run", run.parent / "tracks/0.npy", *support.DECLARED, "--output-dir"]
    method = posetok.Tokenizer.load(run).tokens.method
    support.posetok(*flags, tmp_path / "same", "--method", method)
    support.posetok(*flags, tmp_path / "other", "--method", "curvature")
    result = support.as_json("evaluate", run, "--real", run, tmp_path / "same", expect=0)
    assert result["real"]["clips"] == 7
    refused = support.posetok("evaluate", run, "--real", run, tmp_path / "other", expect=2)
    assert "disagree" in refused.stderr


@pytest.mark.parametrize("key", ["text", "token_str"])
@pytest.mark.parametrize("broken", [0, 1, 2])
def test_a_broken_row_is_never_passed_over(run, tmp_path, key, broken):
    record = json.loads((run / "0_tokens.jsonl").read_text().splitlines()[0])
    rows = [json.dumps({key: record["token_str"]})] * 3
    rows[broken] = rows[broken][:-20]
    (path := tmp_path / "samples.jsonl").write_text("\n".join(rows))
    assert f"line {broken + 1}" in support.posetok("evaluate", path, "--real", run, expect=1).stderr
