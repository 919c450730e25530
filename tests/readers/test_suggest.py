"""The flags that `inspect` suggests."""

import numpy as np
import pytest

from posetok.body.body import H36M17
from posetok.readers.settings import SourceSettings
from posetok.readers.suggest import suggest
from track_files import MOTION, npy


@pytest.mark.parametrize(
    ("metres", "flags"), [(0, "--source motionbert"), (4, "--units m --up -y")]
)
def test_a_preset_that_drops_travel_is_not_guessed_for_a_walk(tmp_path, metres, flags):
    walk = MOTION - MOTION[:, :1] + np.linspace([0, 0, 0], [metres, 0, 0], len(MOTION))[:, None]
    path = npy(tmp_path, walk * [1, -1, -1])
    *_, command = suggest(path, [], SourceSettings(), H36M17)
    assert flags in command
    assert ("--source" in command) == (not metres)
