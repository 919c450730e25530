"""`check` finds each kind of damage, and `retry` rebuilds just that."""

import os
import shlex
import shutil

import pytest

from in_process import as_json, posetok
from posetok.errors import PosetokError
from posetok.run import state
from posetok.run.audit import open_run
from posetok.run.state import load_plan
from support import outputs, rewritten, stamps, write_windows

VICTIM = "v02_tokens.jsonl"


@pytest.fixture
def out(tmp_path):
    source, out = write_windows(tmp_path / "in", 4), tmp_path / "it's out"
    posetok("tokenize", "--input-dir", source, "--output-dir", out, "--shard-mb", "0.01")
    return out


def flip(path, keep_mtime=False):
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    if keep_mtime:
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("damage", "found", "redone"),
    [
        (lambda out: os.truncate(out / VICTIM, 0), {"zero_byte"}, {VICTIM}),
        (lambda out: os.truncate(out / VICTIM, 99), {"truncated"}, {VICTIM}),
        (lambda out: flip(out / VICTIM), {"altered"}, {VICTIM}),
        (lambda out: (out / VICTIM).unlink(), {"missing"}, {VICTIM}),
        (
            lambda out: (out / ".posetok/receipts/00002.json").unlink(),
            {"uncommitted", "unaccounted"},
            set(),
        ),
        (
            lambda out: flip(out / ".posetok/receipts/00002.json"),
            {"damaged_state", "unaccounted"},
            set(),
        ),
        (lambda out: flip(out / ".posetok/plan/1/plan.json"), {"damaged_state"}, set()),
    ],
)
def test_damage_is_found_and_repaired(out, damage, found, redone):
    good, before = outputs(out), stamps(out)
    damage(out)
    untouched = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert {f["kind"] for f in as_json("check", out, expect=1)["findings"]} == found
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == untouched
    posetok("retry", out)
    assert (outputs(out), rewritten(out, before)) == (good, redone)
    posetok("check", out, "--deep")


def test_silent_corruption_needs_deep_and_is_never_exported(out):
    good = outputs(out)
    flip(out / VICTIM, keep_mtime=True)
    posetok("check", out)
    assert "altered" in posetok("check", out, "--deep", expect=1).stdout
    with pytest.raises(PosetokError, match="damaged"):
        open_run(out)
    posetok("retry", out)
    assert outputs(out) == good


def test_a_copy_with_new_times_is_whole(out, tmp_path):
    shutil.copytree(out, tmp_path / "copy", copy_function=shutil.copy)
    assert "KiB" in posetok("check", tmp_path / "copy").stdout


def test_an_output_away_from_its_inputs_can_be_exported(out):
    shutil.rmtree(out.with_name("in"))
    assert len(open_run(out).shards) == 4
    assert "no input is here" in posetok("status", out).stdout
    (out / VICTIM).unlink()
    found = [finding["kind"] for finding in as_json("check", out, expect=1)["findings"]]
    assert found == ["missing", "changed_input"]


def test_a_stranger_is_reported_and_never_deleted(out):
    (out / "old_tokens.jsonl").write_text("{}")
    assert "unaccounted" in posetok("check", out, expect=1).stdout
    assert "1 output file that this run did not" in posetok("retry", out).stderr
    assert (out / "old_tokens.jsonl").exists()


@pytest.mark.parametrize(
    ("lost", "kind"), [(".posetok", "missing_state"), (".posetok/plan", "damaged_state")]
)
def test_lost_run_state_is_reported_with_the_way_out(out, lost, kind):
    good = outputs(out)
    shutil.rmtree(out / lost)
    assert [f["kind"] for f in as_json("check", out, expect=1)["findings"]] == [kind]
    assert "--overwrite" in posetok("retry", out, expect=1).stderr
    posetok("tokenize", "--input-dir", out.with_name("in"), "--output-dir", out, "--overwrite")
    assert outputs(out) == good
    posetok("check", out)


def test_state_from_a_later_release_is_refused(out, monkeypatch):
    plan = load_plan(out)
    with monkeypatch.context() as patch:
        patch.setattr(state, "STATE_FORMAT", 99)
        (out / ".posetok/plan/1/plan.json").write_bytes(state.seal(plan))
    assert "newer posetok" in posetok("status", out, expect=1).stderr


def test_status_gives_a_command_that_reproduces_the_failure(out):
    with (out.with_name("in") / "v01_cleaned.jsonl").open("a") as file:
        file.write("{oops\n")
    posetok("retry", out, expect=1)
    (failure,) = as_json("status", out, expect=1)["failures"]
    error = posetok(*shlex.split(failure["reproduce"])[1:], expect=1, fresh=True).stderr
    assert "line 4" in failure["error"]
    assert failure["error"] in error
