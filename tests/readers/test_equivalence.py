"""One motion gives the same clean poses, whatever its container, unit and up axis."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posetok.pose.cleaning import clean_track
from posetok.pose.track import CleanSettings, Tally
from track_files import MOTION, csv_text, frame_rows, jsonl, npy, read_one, text, trc_text

# Turns about x, as between a y-up world, camera space and a z-up world.
TURNED = {"+y": MOTION, "-y": MOTION * [1, -1, -1], "+z": MOTION[..., [0, 2, 1]] * [1, -1, 1]}


def cleaned(path, **declared):
    blocks = clean_track(read_one(path, **declared), CleanSettings(), Tally())
    return np.concatenate([block.poses for block in blocks])


@pytest.mark.parametrize("up", TURNED)
@pytest.mark.parametrize(("units", "scale"), [("m", 1), ("mm", 1000)])
def test_the_same_poses(tmp_path, up, units, scale):
    expected = cleaned(npy(tmp_path, MOTION))
    assert np.isfinite(expected).all()
    saved = TURNED[up].astype(np.float64) * scale
    for path in (
        npy(tmp_path, saved),
        jsonl(tmp_path / "a.jsonl", frame_rows(saved)),
        text(tmp_path / "a.csv", csv_text(saved)),
        text(tmp_path / "a.trc", trc_text(saved, units=units)),
    ):
        assert_allclose(cleaned(path, units=units, up=up), expected, atol=1e-5)
