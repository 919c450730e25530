import pytest

from posetok.demo import write_demo
from posetok.errors import UsageError


def test_a_second_demo_touches_nothing(tmp_path):
    paths = write_demo(tmp_path / "new")
    before = [path.stat().st_ctime_ns for path in paths]
    assert [path.stat().st_ctime_ns for path in write_demo(tmp_path / "new")] == before


def test_a_users_file_is_never_overwritten(tmp_path):
    mine = tmp_path / "demo_switch.npy"
    mine.write_text("mine")
    with pytest.raises(UsageError, match="demo_switch"):
        write_demo(tmp_path)
    assert list(tmp_path.iterdir()) == [mine]
    assert mine.read_text() == "mine"
