"""Only the inputs that a release misread turn stale."""

import numpy as np
import pytest

from posetok import JOINTS
from posetok.readers.settings import SourceSettings
from posetok.run.migrate import _misread
from support import motion

SOURCE = SourceSettings(units="m", up="+y", fps=30)


def table(path, steps, below_header=()):
    header = ",".join(["step", *(f"{joint}_{axis}" for joint in JOINTS for axis in "xyz")])
    rows = np.c_[steps, motion(len(steps), 0).reshape(len(steps), -1)]
    lines = (",".join(f"{value:g}" for value in row) for row in rows)
    path.write_text("\n".join([header, *below_header, *lines, ""]))
    return path


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_plain_table_was_read_right_and_one_with_a_row_of_units_was_not(tmp_path, version):
    assert not _misread(table(tmp_path / "a.csv", range(20)), SOURCE, [], version)
    with_units = table(tmp_path / "b.csv", range(20), ["," + ",".join("m" * 51)])
    assert _misread(with_units, SOURCE, [], version)


def test_a_gap_that_the_first_reader_closed_up_is_a_misread(tmp_path):
    assert _misread(table(tmp_path / "a.csv", [*range(10), *range(50, 60)]), SOURCE, [], "1")


@pytest.mark.parametrize(("keys", "is_stale"), [(["trans"], False), (["Rh", "Th"], True)])
def test_smpl_is_stale_if_its_root_was_passed_over(tmp_path, keys, is_stale):
    root = {key: np.linspace(0, 1, 60).reshape(20, 3) for key in keys}
    np.savez(tmp_path / "a.npz", poses=np.zeros((20, 72)), **root)
    assert bool(_misread(tmp_path / "a.npz", SOURCE, [], "2")) == is_stale
