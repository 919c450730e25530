import numpy as np
import pytest
from click.testing import CliRunner

from posetok.cli.main import cli
from support import DECLARED


@pytest.fixture(scope="session")
def posetok():
    def said(*words, code=0):
        result = CliRunner().invoke(cli, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return said


@pytest.fixture(scope="session")
def run_of(posetok, tmp_path_factory):
    """The output folder of a run on these tracks, without smoothing."""

    def run(tracks, *flags):
        root = tmp_path_factory.mktemp("run")
        for video_id, track in tracks.items():
            (path := root / f"in/{video_id}.npy").parent.mkdir(parents=True, exist_ok=True)
            np.save(path, track)
        usual = (*DECLARED, "--workers", 1, "--set", "clean.smooth_frames=0")
        posetok("run", "--input-dir", root / "in", "--output-dir", root / "out", *usual, *flags)
        return root / "out"

    return run
