import json
from pathlib import Path

import pytest

from posetok.errors import UsageError
from posetok.export.publish import ValidationFailed, publish


def export(folder, files, validate=lambda _: {}):
    def write(staged):
        for name, text in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_text(text)

    publish(folder / "sidecar.json", {}, write, validate)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_text()
        for path in folder.rglob("*")
    }


def refuse(_):
    raise ValidationFailed("no good")


def test_a_new_export_replaces_its_own_files_and_no_others(tmp_path):
    export(tmp_path, {"a": "1", "stale": "1", "edited": "1"})
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "edited").write_text("mine")
    export(tmp_path, {"a": "2", "sub/b": "2"})
    found = contents(tmp_path)
    assert list(json.loads(found.pop("sidecar.json"))["files"]) == ["a", "sub/b"]
    assert found == {"a": "2", "sub": False, "sub/b": "2", "notes": "mine", "edited": "mine"}


def test_failed_validation_leaves_nothing_behind(tmp_path):
    export(tmp_path, {"a": "1"})
    before = contents(tmp_path)
    for folder in tmp_path, tmp_path / "new" / "deep":
        with pytest.raises(ValidationFailed, match="no good\nNothing was written"):
            export(folder, {"a": "2"}, refuse)
        assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a", "edited"),
        ("b", "2"),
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


@pytest.mark.parametrize("failing_move", range(8))
def test_an_interrupted_swap_is_undone(tmp_path, monkeypatch, failing_move):
    export(tmp_path, {"a": "1", "b": "1"})
    before = contents(tmp_path)
    rename, moves = Path.rename, iter(range(100))

    def interrupted(source, target):
        if next(moves) == failing_move:
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path, {"a": "2", "b": "2"})
    assert contents(tmp_path) == before
