import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from support import Saboteur

# As the commands do, so that they and the tests share one build of the kernels.
os.environ.setdefault("NUMBA_CPU_NAME", "generic")
# A shell starts background jobs deaf to Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data beside the checkout; tests that ask for it skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no ../shared folder")
    return folder


@pytest.fixture
def saboteur(tmp_path):
    saboteur = Saboteur(tmp_path / "saboteur")
    yield saboteur
    saboteur.release()
