"""One run over files of many kinds, in which one bad clip fails alone."""

import json
import shutil

import numpy as np
import pytest

from in_process import posetok
from posetok import Tokenizer
from posetok.body.body import find_body
from posetok.errors import DataError, PosetokError, UsageError
from posetok.executors import local
from posetok.run.audit import check, open_run
from posetok.run.config import load_config
from posetok.run.launch import start
from posetok.run.plan import STAGES
from posetok.run.summary import summarize
from support import DECLARED, motion, outputs, rewritten, stamps, write_tracks

METRES = {"units": "m", "up": "+y", "fps": 30}
LAB = {"pattern": "lab/*", "name": "lab", "units": "mm", "up": "+y", "fps": 60}


@pytest.fixture
def tracks(tmp_path):
    (lab := tmp_path / "tracks" / "lab").mkdir(parents=True)
    np.save(lab / "take.npy", 1000 * motion(64, 5))
    return write_tracks(lab.parent, 2, 32)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(tracks, out):
    def run(**settings):
        given = {key.replace("__", "."): value for key, value in settings.items()}
        config = load_config(None, {"input.dir": tracks, "output.dir": out} | given)
        return summarize(start(STAGES["run"], config, local))

    return run


def tracks_of(out, **options):
    return [track for shard in open_run(out, **options).shards for track in shard.tracks]


def test_the_first_matching_table_reads_a_file_and_names_its_source(run, out):
    summary = run(sources=[LAB, {"pattern": "*.npy", **METRES}])
    assert summary["whole"]
    sources = summary["sources"]
    assert {name: each["windows"] for name, each in sources.items()} == {"*.npy": 8, "lab": 4}
    assert sum(each["tokens"] for each in sources.values()) == summary["tokens"]
    worst = max(each["error_mm"]["worst_mm"] for each in sources.values())
    assert worst == summary["error_mm"]["worst_mm"]
    assert [track.source for track in tracks_of(out)] == ["lab", "*.npy", "*.npy"]


def test_adding_or_correcting_a_source_leaves_the_others_tokens_alone(run, out):
    assert run(source=METRES)["inputs"]["failed"] == 1
    before = stamps(out)
    assert run(sources=[LAB])["whole"]
    assert run(sources=[LAB | {"fps": 30}])["sources"]["lab"]["windows"] == 8
    assert run()["sources"]["lab"]["windows"] == 8
    assert rewritten(out, before) == {"lab/take_tokens.jsonl"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"fps": 30}, "table 1: source.pattern: Field required"),
        ({"pattern": "lab/*", "unit": "m"}, "Did you mean source.units"),
        (LAB, r"v00.npy matches no \[\[sources\]\] table"),
    ],
)
def test_a_wrong_or_missing_table_is_named(run, table, message):
    with pytest.raises(UsageError, match=message):
        run(sources=[table])


def write_clips(path, **scales):
    rows = [
        {"video_id": name, "joints": (motion(16, 3) * k).tolist()} for name, k in scales.items()
    ]
    path.write_text("\n".join(map(json.dumps, rows)))


def test_one_bad_clip_fails_alone_until_it_is_excluded(run, tracks, out):
    write_clips(tracks / "many.jsonl", a=1, b=1000, c=1)
    summary = run(source=METRES, input__exclude="lab")
    (failure,) = summary["failures"]
    assert (failure["video"], summary["videos"]) == ("b", {"done": 4, "empty": 0, "failed": 1})
    assert "--video=b" in failure["reproduce"]
    with pytest.raises(PosetokError, match="--skip-failed"):
        open_run(out)
    assert [track.name for track in tracks_of(out, skip_failed=True)] == ["a", "c", "v00", "v01"]

    assert run(input__exclude=["lab", "b", "c", "v01.npy"])["whole"]
    assert set(outputs(out)) == {"a_tokens.jsonl", "v00_tokens.jsonl"}
    assert check(out, deep=True).findings == []
    assert run(input__exclude=["lab", "b"])["videos"] == {"done": 4, "empty": 0, "excluded": 1}


def test_a_clip_that_turns_bad_keeps_its_records_while_the_others_are_redone(run, tracks, out):
    write_clips(tracks / "many.jsonl", a=1, b=1)
    run(source=METRES, input__exclude="lab")
    before = outputs(out)["b_tokens.jsonl"]
    write_clips(tracks / "many.jsonl", b=1000, c=1)
    assert run()["failures"][0]["records_kept"]
    assert outputs(out)["b_tokens.jsonl"] == before
    assert {name[:3] for name in outputs(out)} == {"b_t", "c_t", "v00", "v01"}


def test_a_motion_file_that_cannot_be_read_is_a_failed_input(run, tracks):
    (tracks / "broken.c3d").write_bytes(b"not a track")
    (failure,) = run(source=METRES, input__exclude="lab")["failures"]
    assert failure["input"].endswith("broken.c3d")


def write_trc(path):
    names, poses = find_body("h36m17").joints, motion(16, 1).reshape(16, -1)
    lines = [
        "PathFileType\t4\t(X/Y/Z)\ta.trc",
        "DataRate\tCameraRate\tNumFrames\tNumMarkers\tUnits",
        "30\t30\t16\t17\tm",
        "Frame#\tTime\t" + "\t\t\t".join(names),
        "\t\t" + "\t".join(f"{axis}{n}" for n in range(1, 18) for axis in "XYZ"),
        *("\t".join(map(str, [n + 1, n / 30, *pose])) for n, pose in enumerate(poses)),
    ]
    path.write_text("\n".join(lines) + "\n")


def test_a_take_is_tokenized_once_and_its_people_share_a_video(run, tracks, out):
    write_trc(tracks / "walk_P1_0-16.trc")
    write_trc(tracks / "walk_P2_0-16.trc")
    shutil.copy(tracks / "walk_P2_0-16.trc", tracks / "walk_P2_0-16_filt_butterworth.trc")
    assert run(source={"preset": "pose2sim"}, input__exclude="*.npy")["inputs"]["done"] == 2
    shutil.copy(tracks / "walk_P1_0-16.trc", tracks / "walk_P1_0-16_filt_butterworth.trc")
    assert run()["inputs"]["total"] == 2
    assert check(out, deep=False).findings == []
    first, second = tracks_of(out)
    assert first.video == second.video


def test_a_source_whose_people_all_lie_along_one_axis_is_refused(run, tracks, out):
    def tip_over(number):
        poses = motion(32, number) - motion(32, number)[:, :1]
        np.save(tracks / f"v{number:02}.npy", poses[..., [0, 2, 1]] * np.float32([1, -1, 1]))

    write_tracks(tracks, 4, 32)
    tip_over(0)
    assert run(source=METRES, input__exclude="lab")["whole"]
    shutil.rmtree(out)
    for number in range(4):
        tip_over(number)
    with pytest.raises(DataError, match=r"Give --up \+z"):
        run(source=METRES, input__exclude="lab")
    assert not out.exists()


def test_a_run_needs_its_bodys_file_only_once(tracks, out, tmp_path):
    import tomli_w

    table = find_body("h36m17").table() | {"name": "mine"}
    (tmp_path / "mine.toml").write_text(tomli_w.dumps(table))
    command = ["run", tracks / "v00.npy", "--output-dir", out, *DECLARED, "--method", "motion"]
    posetok(*command, "--body", "mine.toml", cwd=tmp_path)
    before = outputs(out)
    (tmp_path / "mine.toml").unlink()
    (out / "v00_tokens.jsonl").unlink()
    posetok(*command, "--body", "mine.toml", cwd=tmp_path)
    posetok("check", "--deep", out)
    assert (outputs(out), Tokenizer.load(out).body.name) == (before, "mine")
    assert "tokens.body: mine" in posetok(*command, "--body", "h36m17", expect=2).stderr
