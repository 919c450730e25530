"""Output that no longer follows from its inputs is never called whole, nor sound output stale."""

import os
import shutil
import unicodedata
from dataclasses import replace

import numpy as np
import pytest

from in_process import as_json, posetok
from posetok.errors import PosetokError
from posetok.executors import local
from posetok.executors.queue import status
from posetok.readers.read import read_tracks
from posetok.readers.registry import READERS
from posetok.run import receipt
from posetok.run.audit import open_run, outdated
from posetok.run.config import load_config
from posetok.run.launch import start
from posetok.run.plan import STAGES
from posetok.store.read import read_tokens
from support import DECLARED, motion, outputs, rewritten, stamps, write_tracks


@pytest.fixture
def tracks(tmp_path):
    return write_tracks(tmp_path / "tracks", 3, 16)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(tracks, out, *flags, command="run", **options):
    return posetok(
        command, "--input-dir", tracks, "--output-dir", out, *DECLARED, *flags, **options
    )


def run_here(tracks, out):
    settings = {"source.units": "m", "source.up": "+y", "source.fps": 30}
    config = load_config(None, settings | {"input.dir": tracks, "output.dir": out})
    return start(STAGES["run"], config, local)


def test_a_presence_file_of_the_same_size_and_mtime_is_noticed(tracks, out, tmp_path):
    (folder := tmp_path / "presence").mkdir()
    for name in ("v02", "v01", "v00"):
        np.save(path := folder / f"{name}.npy", np.ones(16))
    run(tracks, out, "--presence-dir", folder)
    stat = path.stat()
    np.save(path, np.zeros(16))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    posetok("status", out, expect=1)
    run(tracks, out, "--presence-dir", folder)
    assert "v00_tokens.jsonl" not in outputs(out)


def test_a_rate_is_never_taken_from_a_video_with_a_shorter_name(tracks, out, tmp_path):
    shutil.copy(tracks / "v00.npy", tracks / "v00_fast.npy")
    (table := tmp_path / "fps.json").write_text('{"v00": 30}')
    run(tracks, out, "--fps-json", table, "--fps", 15)
    table.write_text('{"v00": 30, "v00_fast": 30}')
    run(tracks, out, "--fps-json", table, "--fps", 15)
    assert outputs(out)["v00_fast_tokens.jsonl"].count(b"\n") == 2


def test_touched_files_are_read_once_and_not_redone(tracks, out, monkeypatch):
    run(tracks, out)
    os.chmod(tracks / "v00.npy", 0o600)
    for path in (tracks / "v01.npy", out / "v02_tokens.jsonl"):
        os.utime(path, (0, 0))
    read, checksum = [], receipt.file_checksum
    monkeypatch.setattr(receipt, "file_checksum", lambda p: read.append(p) or checksum(p))
    assert [(status(out)["whole"], len(read)) for _ in range(2)] == [(True, 3), (True, 3)]
    np.save(tracks / "v01.npy", motion(16, 9))
    os.utime(tracks / "v01.npy", (0, 0))
    assert not status(out)["whole"]


@pytest.mark.parametrize(("format_", "pending"), [("jsonl", 2), ("parquet", 3)])
def test_only_the_stale_and_damaged_inputs_of_a_shard_are_pending(tracks, out, format_, pending):
    run(tracks, out, "--format", format_)
    np.save(tracks / "v01.npy", motion(16, 9))
    assert status(out)["inputs"].items() >= {"done": 2, "pending": 1}.items()
    (out / max(outputs(out))).unlink()
    assert status(out)["inputs"].items() >= {"done": 3 - pending, "pending": pending}.items()


def test_a_later_stage_is_not_whole_until_the_earlier_one_is(tracks, tmp_path):
    frames, windows, tokens = (tmp_path / name for name in ("frames", "windows", "tokens"))
    run(tracks, frames, "--shard-mb", "0.001", command="clean")
    (frames / ".posetok/receipts/00001.json").unlink()
    (frames / "v01_frames.jsonl").unlink()
    assert str(frames) in run(frames, windows, command="window", expect=1).stdout
    run(windows, tokens, command="tokenize", expect=1)
    assert [f["kind"] for f in as_json("check", tokens)["findings"]] == ["incomplete_inputs"]
    posetok("retry", frames)
    posetok("status", windows, expect=1)
    posetok("export", "jsonl", tokens, "--output-dir", tmp_path / "export", expect=1)
    posetok("retry", windows)
    posetok("retry", tokens)
    assert len(outputs(tokens)) == 3


def test_a_corrected_reader_rewrites_only_what_it_reads_differently(tracks, out, monkeypatch):
    run_here(tracks, out)
    before = stamps(out)

    def corrected(path, *args, **options):
        return read_tracks(tracks / "v00.npy" if path.stem == "v01" else path, *args, **options)

    monkeypatch.setattr("posetok.run.plan.read_tracks", corrected)
    monkeypatch.setitem(READERS, "npy", replace(READERS["npy"], version=99))
    assert str(tracks / "v01.npy") in [each["path"] for each in status(out)["to_redo"]]
    assert run_here(tracks, out).whole
    assert rewritten(out, before) == {"v01_tokens.jsonl"}


def test_both_spellings_of_an_accent_are_one_video(tracks, out):
    composed, decomposed = (unicodedata.normalize(form, "café.npy") for form in ("NFC", "NFD"))
    (tracks / "v00.npy").rename(tracks / decomposed)
    run(tracks, out)
    before = stamps(out)
    (tracks / decomposed).rename(tracks / composed)
    for _ in range(2):
        run(tracks, out)
        assert stamps(out) == before
    shutil.copy(tracks / composed, tracks / decomposed)
    assert "NFC and NFD" in run(tracks, out, expect=2).stderr


def test_a_persons_video_is_known_after_every_stage(tracks, tmp_path):
    np.save(tracks / "duet.npy", np.stack([motion(16, 1), motion(16, 2)]))
    shutil.copy(tracks / "v00.npy", tracks / "v00_1.npy")
    for command in ("clean", "window", "tokenize"):
        run(tracks, tmp_path / command, command=command)
        tracks = tmp_path / command
    videos = {
        track.name: track.video for shard in open_run(tracks).shards for track in shard.tracks
    }
    assert videos.items() >= {"duet_0": "duet", "duet_1": "duet", "v00_1": "v00_1"}.items()


@pytest.fixture
def chain(tracks, tmp_path):
    folders = [tmp_path / name for name in ("clean", "window", "tokenize")]
    for source, folder in zip([tracks, *folders], folders, strict=False):
        run(source, folder, command=folder.name)
    return folders


def test_a_changed_track_shows_two_stages_down(tracks, chain):
    np.save(tracks / "v01.npy", motion(16, 9))
    for folder in chain:
        posetok("status", chain[-1], expect=1)
        assert outdated(chain[-1])
        assert outdated(chain[-1] / "v01_tokens.jsonl")
        assert not outdated(chain[-1] / "v00_tokens.jsonl")
        with pytest.raises(PosetokError, match=r"out of date|outdated"):
            open_run(chain[-1], skip_failed=True)
        findings = as_json("check", chain[-1], expect=1)["findings"]
        assert findings[0]["kind"] in ("incomplete_inputs", "changed_input")
        posetok("retry", folder)
    posetok("check", chain[-1])


def test_an_output_lost_from_an_earlier_stage_is_missing_not_deleted(tracks, chain, out):
    frames, windows, tokens = chain
    posetok("window", *frames.glob("*.jsonl"), "--output-dir", out)
    before = [outputs(folder) for folder in (windows, tokens, out)]
    (frames / "v01_frames.jsonl").unlink()
    assert "v01_frames.jsonl: it is gone" in run(frames, windows, command="window", expect=1).stdout
    for folder in (tokens, out):
        posetok("retry", folder, expect=1)
    assert [outputs(folder) for folder in (windows, tokens, out)] == before
    (tracks / "v01.npy").unlink()
    for folder in chain:
        posetok("retry", folder, "--prune")
    assert sorted(outputs(tokens)) == ["v00_tokens.jsonl", "v02_tokens.jsonl"]


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_an_input_that_turns_unreadable_keeps_its_records(tracks, out, format_):
    def records():
        found = (r for name in outputs(out) for batch in read_tokens(out / name) for r in batch)
        return sorted((r["video_id"], r["token_str"]) for r in found)

    run(tracks, out, "--format", format_)
    before, whole = records(), (path := tracks / "v01.npy").read_bytes()
    for size in (200, 20):
        path.write_bytes(whole[:size])
        assert "earlier records are kept" in run(tracks, out, expect=1).stdout
        assert records() == before
    posetok("status", out, expect=1)
    assert "date from before" in outdated(out)
    with pytest.raises(PosetokError, match="--skip-failed"):
        open_run(out)
    rest = open_run(out, skip_failed=True)
    assert [track.name for track in rest.shards[0].tracks] == ["v00", "v02"]
    assert [failure.member.path for failure in rest.left_out] == [str(path)]
    path.write_bytes(whole)
    run(tracks, out)
    assert records() == before
    posetok("check", "--deep", out)
