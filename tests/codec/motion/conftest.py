import pytest

import posetok
from demo_motion import acted
from motion import turning


@pytest.fixture(scope="session")
def walk():
    """Twelve seconds along a curve, with a gap of a second and a half after the eighth."""
    track = turning(acted("walk", 360, seed=1), 0.01)
    track[240:285] = float("nan")
    return track


@pytest.fixture(scope="session")
def records(walk):
    return posetok.tokenize(walk, method="motion", units="m", up="+y", fps=30)


@pytest.fixture(scope="session")
def texts(records):
    """The windows before the gap."""
    return [record["token_str"] for record in records if record["window_id"] < 240]
