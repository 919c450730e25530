"""The release's digests, vocabularies and public names."""

import pytest

from released import archive
from released.cases import DECLARED, GOLDEN, VOCABULARIES
from released.surface import surface
from support import posetok

PINS = archive.pins()


@pytest.mark.parametrize("flags", GOLDEN)
def test_golden_digests_of_the_demo(tmp_path, flags):
    posetok("demo", "demo", cwd=tmp_path)
    assert archive.digests(tmp_path / "demo") == PINS["demo"]
    posetok(*f"run --input-dir demo --output-dir out {DECLARED} {flags}".split(), cwd=tmp_path)
    assert archive.digests(tmp_path / "out") == PINS["golden"][flags]


@pytest.mark.parametrize("flags", VOCABULARIES)
def test_no_token_id_has_moved(flags):
    printed = posetok("export", "vocab", *flags.split()).stdout
    assert archive.digest(printed.encode()) == PINS["vocabularies"][flags]


def test_every_public_name_flag_and_setting_is_still_there():
    assert sorted(set(PINS["surface"]) - set(surface())) == []
