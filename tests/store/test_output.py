import json
import os
import socket
from pathlib import Path

import pytest

from posetok.errors import PosetokError, UsageError
from posetok.store.output import MARKS_FILE, Output, ValidationFailed, publish_export, writing


@pytest.fixture(params=["attributes", "no attributes"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "no attributes":
        monkeypatch.delattr(os, "setxattr", raising=False)
    return tmp_path


def write(path, text, command="decode", **options):
    with writing(path, command, **options) as temporary:
        temporary.write_text(text)


def export(folder, files, origin="a run", validate=lambda _: {}, overwrite=False):
    def fill(staged):
        for name, text in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_text(text)
        return validate(staged)

    publish_export(folder / "sidecar.json", {}, fill, origin, overwrite)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.name != MARKS_FILE)
    return {p.relative_to(folder).as_posix(): p.is_file() and p.read_text() for p in paths}


def killed_at_move(number, action):
    """Whether a process that does `action` got as far as that rename, and died there."""
    if (pid := os.fork()) == 0:
        replace, moves = Path.replace, iter(range(100))
        Path.replace = lambda *paths: os._exit(9) if next(moves) == number else replace(*paths)
        try:
            action()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 9


def test_a_command_replaces_only_what_it_wrote_itself(folder):
    write(path := folder / "x.bvh", "1")
    write(path, "2")
    with pytest.raises(UsageError, match="did not write it"):
        write(path, "3", "report")
    with pytest.raises(UsageError, match="is a source"):
        write(path, "3", sources=[path])
    kept = path.rename(folder / "kept.bvh")
    path.write_text("mine")
    for users in (path, kept):
        with pytest.raises(UsageError, match="--overwrite"):
            write(users, "3")
    assert contents(folder) == {"x.bvh": "mine", "kept.bvh": "2"}
    write(kept, "2")
    write(path, "3", overwrite=True)
    assert contents(folder) == {"x.bvh": "3", "kept.bvh": "2"}


def test_a_file_that_was_edited_in_place_is_the_users(folder):
    write(path := folder / "x.toml", "1")
    path.write_text("2")
    with pytest.raises(UsageError, match="has changed"):
        write(path, "1")


def test_a_folder_is_never_replaced(tmp_path):
    (tmp_path / "x").mkdir()
    with pytest.raises(UsageError, match="not a file"):
        write(tmp_path / "x", "1", overwrite=True)


def test_live_attempts_keep_their_temporaries_unless_rerun_on_another_host(tmp_path, monkeypatch):
    with Output(tmp_path, "decode", job="a") as first, first.file(tmp_path / "a") as temporary:
        temporary.write_text("1")
        write(tmp_path / "b", "1")
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        write(tmp_path / "c", "1")
    with pytest.raises(PosetokError, match="started again"), Output(tmp_path, "decode", job="a"):
        monkeypatch.undo()
        write(tmp_path / "a", "2")
    assert contents(tmp_path) == {"a": "2", "b": "1", "c": "1"}


def test_a_new_export_replaces_its_own_files_and_no_others(folder):
    export(folder, {"a": "1", "stale": "1", "edited": "1"})
    (folder / "notes").write_text("mine")
    (folder / "edited").write_text("mine")
    export(folder, {"a": "2", "sub/b": "2"})
    found = contents(folder)
    assert list(json.loads(found.pop("sidecar.json"))["files"]) == ["a", "sub/b"]
    assert found == {"a": "2", "sub": False, "sub/b": "2", "notes": "mine", "edited": "mine"}


def test_another_export_needs_overwrite(tmp_path):
    export(tmp_path, {"a": "1", "b": "1"})
    with pytest.raises(UsageError, match="other tokens"):
        export(tmp_path, {"a": "2"}, "another run")
    export(tmp_path, {"a": "2"}, "another run", overwrite=True)
    assert contents(tmp_path).keys() == {"a", "sidecar.json"}


def test_failed_validation_leaves_nothing_behind(tmp_path):
    def refuse(_):
        raise ValidationFailed("no good")

    export(tmp_path, {"a": "1"})
    before = contents(tmp_path)
    for folder in tmp_path, tmp_path / "new" / "deep":
        with pytest.raises(ValidationFailed, match="no good\nNothing was written"):
            export(folder, {"a": "2"}, validate=refuse)
        assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a", "edited"),
        ("b", "mine"),
        ("sidecar.json", '{"files": {}}'),
        ("sidecar.json", "notes"),
        ("sidecar.json", '{"posetok_export": 1, "files": {"../a": ""}}'),
    ],
)
def test_a_users_file_in_the_way_stops_the_export(tmp_path, name, text):
    export(tmp_path, {"a": "1"})
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=name):
        export(tmp_path, {"a": "2", "b": "2"})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("move", range(6))
def test_an_interrupted_export_is_undone(tmp_path, monkeypatch, move):
    export(tmp_path, {"a": "1", "b": "1"})
    before, replace, moves = contents(tmp_path), Path.replace, iter(range(100))

    def interrupted(source, target):
        if next(moves) == move:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path, {"a": "2", "b": "2"})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("move", range(6))
def test_a_killed_export_neither_blocks_the_rerun_nor_leaves_anything(folder, move):
    export(folder, {"a": "1", "b": "1"})
    assert killed_at_move(move, lambda: export(folder, {"a": "2", "b": "2"}))
    assert {contents(folder).get(name) for name in "ab"} != {"1", "2"}
    export(folder, {"a": "3", "b": "3"})
    assert contents(folder) | {"sidecar.json": ""} == {"a": "3", "b": "3", "sidecar.json": ""}
