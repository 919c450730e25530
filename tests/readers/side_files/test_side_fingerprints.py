"""A stored fingerprint tells side files that changed from those that cannot be reached."""

import json
import os
import shutil
import time

import msgspec
import pytest

from posetok.errors import DataError
from posetok.pose.track import TrackId
from posetok.readers.settings import SourceSettings
from posetok.readers.side_fingerprint import SideFingerprint, side_change, side_fingerprint
from posetok.run.state.files import file_checksum

WALK, FAST, PERSON = TrackId("walk"), TrackId("walk_fast"), TrackId("walk", "_p1")


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/walk.txt").write_text("1\n1\n")
    (tmp_path / "fps.json").write_text('{"walk": 30}')
    return SourceSettings(fps_json=tmp_path / "fps.json", presence_dir=tmp_path / "scores")


def watch(track, settings):
    """A function that gives the kind of change since now."""
    encoded = msgspec.json.encode(side_fingerprint(track, settings, file_checksum))
    stored = msgspec.json.decode(encoded, type=SideFingerprint)
    return lambda now=settings, checksum=file_checksum: kind(stored, track.name, now, checksum)


def kind(*arguments):
    change = side_change(*arguments)
    return change and change.kind


def test_a_video_does_not_take_the_entry_of_one_whose_name_begins_its_own(settings):
    walk, fast, person = (watch(track, settings) for track in (WALK, FAST, PERSON))
    settings.fps_json.write_text(json.dumps({"walk": "30/1", "walk_fast": 30}))
    assert (walk(), fast(), person()) == (None, "changed", None)
    settings.fps_json.write_text(json.dumps({"walk": 25}))
    assert (walk(), fast(), person()) == ("changed", None, "changed")


def test_files_are_compared_by_content_and_read_only_once_touched(settings):
    walk, path = watch(WALK, settings), settings.presence_dir / "walk.txt"
    assert walk(checksum=pytest.fail) is None
    before = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    path.touch()
    assert walk() is None
    path.write_text("0\n0\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert walk() == "changed"


def test_what_is_gone_is_not_changed(settings, tmp_path):
    folder = settings.presence_dir
    (folder / "walk_p1.txt").write_text("1\n")
    walk, fast, person = (watch(track, settings) for track in (WALK, FAST, PERSON))
    (folder / "walk_p1.txt").unlink()
    assert (walk(), fast(), person()) == (None, None, "missing")
    (folder / "walk.txt").rename(folder / "walk.csv")
    assert walk() == "changed"
    (folder / "walk.csv").unlink()
    settings.fps_json.write_text('{"walk": 24.0}')
    assert (walk(), fast()) == ("missing", None)
    (folder / "walk.txt").symlink_to(tmp_path / "unmounted")
    assert walk() == "unreachable"
    with pytest.raises(DataError, match=r"walk\.txt cannot be read"):
        watch(WALK, settings)
    shutil.rmtree(folder)
    assert (walk(), fast()) == ("unreachable", "unreachable")


def test_side_files_may_move_with_their_settings(settings, tmp_path):
    walk = watch(WALK, settings)
    moved = SourceSettings(
        fps_json=settings.fps_json.rename(tmp_path / "rates.json"),
        presence_dir=shutil.copytree(settings.presence_dir, tmp_path / "copy"),
    )
    assert (walk(), walk(moved), walk(SourceSettings())) == ("unreachable", None, "changed")
    assert watch(WALK, SourceSettings())(moved) == "changed"


def test_requiring_presence_concerns_only_videos_without_it(settings):
    strict = settings.model_copy(update={"require_presence": True})
    assert (watch(WALK, settings)(strict), watch(FAST, settings)(strict)) == (None, "changed")


def test_the_first_releases_fingerprints_hold(settings):
    path = settings.presence_dir / "walk.txt"
    stored = f"30.0|[('.txt', 4, {path.stat().st_mtime_ns})]"

    def now(name, *warnings):
        return kind(stored, name, settings, file_checksum, warnings)

    assert (now("walk"), now("walk_p1"), now("walk_fast")) == (None, None, None)
    assert kind("None|[]|present", "run", settings, file_checksum) is None
    settings.fps_json.write_text('{"walk": 30, "walk_fast": 30}')
    assert now("walk_fast", "'walk_fast' is missing from the fps table f.json") == "changed"
    path.write_text("1\n")
    assert now("walk") == "changed"
    path.unlink()
    assert now("walk") == "missing"
    settings.fps_json.unlink()
    assert now("walk") == "unreachable"


def test_confidence_files_are_watched_too(settings, tmp_path):
    before = watch(WALK, settings)
    scored = settings.model_copy(update={"confidence_dir": tmp_path})
    (path := tmp_path / "walk.npz").write_bytes(b"1")
    walk = watch(WALK, scored)
    assert (before(scored), walk()) == ("changed", None)
    path.unlink()
    assert walk() == "missing"


def test_an_accented_id_is_found_under_either_spelling(settings):
    composed, apart = "caf\u00e9", "cafe\u0301"
    settings.fps_json.write_text(json.dumps({composed: 25}))
    (settings.presence_dir / f"{composed}.txt").write_text("1\n")
    sides = side_fingerprint(TrackId(apart), settings, file_checksum)
    assert (sides.rate, sides.files["presence"].name) == ("25.0", f"{composed}.txt")
