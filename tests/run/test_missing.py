"""An input that cannot be reached is missing, not gone: its records stay until --prune."""

import errno
import os
import shutil

import numpy as np
import pytest

from in_process import as_json, posetok
from posetok.errors import PosetokError
from posetok.executors import local
from posetok.run.audit import check
from posetok.run.config import load_config
from posetok.run.launch import start
from posetok.run.plan import STAGES
from posetok.run.receipt import input_entries
from posetok.run.worker import JsonlSink
from support import DECLARED, outputs, stamps, write_tracks

OPTIONAL = ["--set", "source.require_presence=false"]


@pytest.fixture
def tracks(tmp_path):
    write_tracks(tmp_path / "tracks" / "day", 1, 16)
    return write_tracks(tmp_path / "tracks", 3, 16)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(tracks, out):
    def run(*flags, **options):
        command = ["run", "--input-dir", tracks, "--output-dir", out, *DECLARED]
        return posetok(*command, *flags, **options)

    return run


@pytest.fixture
def run_here(tracks, out):
    """In this process, so that a test can stand in for the system."""
    settings = {"source.units": "m", "source.up": "+y", "source.fps": 30}
    config = load_config(None, settings | {"input.dir": tracks, "output.dir": out})
    return lambda **flags: start(STAGES["run"], config, local, **flags)


def dangle(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(path.with_name(".unmounted"))


@pytest.mark.parametrize(
    "mishap",
    [
        lambda day: (day / "v00.npy").unlink(),
        shutil.rmtree,
        dangle,
        lambda day: dangle(day / "v00.npy"),
    ],
    ids=["empty", "absent", "dangling folder", "dangling file"],
)
def test_a_subfolder_out_of_reach_keeps_its_records_until_pruned(run, tracks, out, mishap):
    run()
    before = stamps(out)
    mishap(tracks / "day")
    said = run(expect=1).stdout
    assert "day/v00.npy" in said
    assert "--prune" in said
    posetok("retry", out, expect=1)
    assert stamps(out) == before
    run("--prune")
    assert stamps(out).keys() == before.keys() - {"day/v00_tokens.jsonl"}
    assert check(out, deep=False).findings == []


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_a_missing_input_holds_its_shard_until_it_is_back(run, tracks, out, tmp_path, format_):
    run("--format", format_)
    before = outputs(out)
    (tracks / "day").rename(tmp_path / "away")
    shutil.copy(tracks / "v01.npy", tracks / "v02.npy")
    shutil.copy(tracks / "v01.npy", tracks / "v09.npy")
    run("--format", format_, expect=1)
    assert before.items() < outputs(out).items()
    (tmp_path / "away").rename(tracks / "day")
    run("--format", format_)
    assert not before.items() < outputs(out).items()


@pytest.mark.parametrize("naming", ["folder", "list", "arguments"])
def test_when_every_input_vanishes_nothing_is_removed(run, tracks, out, tmp_path, naming):
    files = sorted(tracks.glob("*.npy"))
    (tmp_path / "list.txt").write_text("\n".join(map(str, files)))
    flags = {"folder": [], "list": ["--file-list", tmp_path / "list.txt"], "arguments": files}
    run(*flags[naming])
    before = stamps(out)
    shutil.rmtree(tracks)
    assert "--prune" in run(*flags[naming], expect=1).stdout
    tracks.mkdir()
    assert "v01.npy" in posetok("retry", out, expect=1).stdout
    run("--overwrite", expect=2)
    assert stamps(out) == before


@pytest.mark.parametrize("asking", [["--prune"], ["--set", "input.exclude=v00"]])
def test_a_deleted_input_keeps_its_records_until_the_user_asks(run, tracks, out, asking):
    run()
    before = stamps(out)
    (tracks / "v00.npy").unlink()
    assert "v00.npy: it is gone" in run(expect=1).stdout
    assert stamps(out) == before
    posetok("retry", out, *asking)
    assert before.items() - stamps(out).items() == {
        ("v00_tokens.jsonl", before["v00_tokens.jsonl"])
    }
    posetok("check", out)


def test_a_mistyped_path_changes_nothing(run, tracks, out, tmp_path):
    run()
    before = stamps(out)
    said = run(tmp_path / "trakcs" / "v01.npy", expect=1).stderr
    assert "trakcs/v01.npy is missing" in said
    assert "--prune" in said
    assert stamps(out) == before
    posetok("check", out)


@pytest.mark.parametrize("line", ["tracks/v0{}.npy", "../{}/tracks/v0{{}}.npy"])
def test_retry_reads_a_relative_list_from_any_folder(tracks, out, tmp_path, line):
    line = line.format(tmp_path.name) if ".." in line else line
    (tmp_path / "list.txt").write_text(line.format(0))
    posetok("run", "--file-list", "list.txt", "--output-dir", out, *DECLARED, cwd=tmp_path)
    (tmp_path / "list.txt").write_text(f"{line.format(0)}\n{line.format(1)}")
    posetok("retry", out, cwd=tracks)
    assert set(outputs(out)) == {"v00_tokens.jsonl", "v01_tokens.jsonl"}
    posetok("check", out, cwd=out)


def refuse(monkeypatch, folder):
    """As for a user without permission, which cannot be denied to root."""

    def guarded(function):
        def call(path, *args, **options):
            if f"{path}/".startswith(f"{folder}/") and (
                function.__name__ == "scandir" or str(path) != str(folder)
            ):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
            return function(path, *args, **options)

        return call

    for name in ("scandir", "stat", "lstat"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    access = os.access
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode: not f"{path}/".startswith(f"{folder}/") and access(path, mode),
    )


def test_an_unreadable_folder_keeps_its_records(run_here, tracks, out, monkeypatch):
    run_here()
    before = stamps(out)
    refuse(monkeypatch, tracks / "day")
    survey = run_here()
    assert "Permission denied" in survey.missing[0].detail
    assert (survey.whole, stamps(out)) == (False, before)
    assert run_here(prune=True).whole
    assert run_here().whole
    assert len(outputs(out)) == 3


def test_a_folder_that_was_never_readable_is_not_passed_over(run_here, tracks, out, monkeypatch):
    with monkeypatch.context() as patch:
        refuse(patch, tracks / "day")
        assert list(run_here().gaps) == [str(tracks / "day")]
        assert [finding.kind for finding in check(out, False).findings] == ["incomplete_inputs"]
    assert run_here().whole
    assert len(outputs(out)) == 4


def test_lost_and_found_and_link_loops_are_passed_over(run_here, tracks, monkeypatch):
    (tracks / "lost+found").mkdir()
    (tracks / "loop").symlink_to("loop")
    (tracks / "day" / "up").symlink_to("..")
    refuse(monkeypatch, tracks / "lost+found")
    survey = run_here()
    assert (survey.whole, survey.inputs()["total"]) == (True, 4)


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "Input/output error")])
def test_a_read_that_fails_for_the_moment_costs_no_records(run_here, out, monkeypatch, error):
    run_here()
    before = outputs(out)
    (out / ".posetok/receipts/00000.json").unlink()

    def failing(*args, **options):
        raise error

    monkeypatch.setattr("posetok.run.plan.read_tracks", failing)
    failures = run_here().failures
    assert outputs(out) == before
    assert len(failures) == 4
    assert ("memory" if isinstance(error, MemoryError) else "Input/output") in failures[0].error


def test_a_failed_copy_of_kept_records_commits_nothing(run_here, tracks, out, monkeypatch):
    run_here()
    before, append = outputs(out), JsonlSink._append
    (tracks / "v01.npy").write_bytes(b"cut")

    def filling(sink, video, lines, count):
        append(sink, video, lines[: 9 if video == "v01" else None], count)
        if video == "v01":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(JsonlSink, "_append", filling)
    with pytest.raises(PosetokError, match="free space"):
        run_here()
    assert outputs(out) == before


def test_a_bug_that_one_input_meets_fails_it_alone_on_the_next_run(run_here, out, monkeypatch):
    def buggy(job, member):
        return {}["oops"] if member.id == "v01" else input_entries(job, member)

    monkeypatch.setattr("posetok.run.receipt.input_entries", buggy)
    assert run_here().inputs()["pending"] == 4
    (failure,) = run_here().failures
    assert (failure.member.id, "oops" in failure.error) == ("v01", True)
    assert len(outputs(out)) == 3


@pytest.fixture
def presence(tmp_path):
    (tmp_path / "presence" / "day").mkdir(parents=True)
    for name in ("v00", "v01", "v02", "day/v00"):
        np.save(tmp_path / "presence" / name, np.repeat([1.0, 0.0], 8))
    return tmp_path / "presence"


def test_an_emptied_presence_folder_redoes_nothing_until_pruned(run, tracks, out, presence):
    run("--presence-dir", presence)
    before = outputs(out)
    for path in presence.rglob("*.npy"):
        path.unlink()
    assert "presence file is gone" in run("--presence-dir", presence, expect=1).stdout
    assert outputs(out) == before
    run("--presence-dir", presence, "--prune", *OPTIONAL)
    assert as_json("status", out)["windows"]["kept"] == 8


def test_a_deleted_presence_file_redoes_its_video_once_pruned(run, out, presence):
    run("--presence-dir", presence)
    (presence / "v01.npy").unlink()
    run(*OPTIONAL, expect=1)
    run(*OPTIONAL, "--prune")
    assert as_json("status", out)["windows"]["kept"] == 5


def test_a_moved_fps_table_stops_no_reader_of_the_tokens(run, out, tmp_path):
    (table := tmp_path / "fps.json").write_text('{"v01": 30}')
    run("--fps-json", table)
    table.unlink()
    assert "fps.json" in posetok("status", out).stderr
    posetok("check", out)
    posetok("report", out, "--json")
    posetok("export", "jsonl", out, "--output-dir", tmp_path / "export")
    posetok("retry", out)


def test_status_and_check_say_why_a_changed_input_waits(run, tracks, out):
    run()
    (tracks / "v00.npy").unlink()
    np.save(tracks / "v01.npy", np.load(tracks / "v01.npy")[:8])
    assert f"to redo: {tracks / 'v01.npy'}" in posetok("status", out, expect=1).stdout
    assert "--prune" in posetok("check", out, expect=1).stdout.splitlines()[-1]
