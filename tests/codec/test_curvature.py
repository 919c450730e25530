import json
import runpy

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from motion import acted, bench_windows, encode_windows, errors_mm, shaken
from posetok.codec.registry import TokenSettings
from twins.curvature import window_text
from twins.decoder import decode_window


def texts(poses, **settings):
    return [text.decode() for text in encode_windows(poses, TokenSettings(**settings)).texts]


@given(
    frames=st.integers(2, 40),
    max_cps=st.integers(2, 12),
    force=st.sampled_from([0, 5, 50, 500]),
    size=st.sampled_from([1, 3]),  # 3 goes out of range
    coarse=st.booleans(),
)
@example(frames=256, max_cps=256, force=500, size=1, coarse=False)
@example(frames=256, max_cps=100, force=50, size=1, coarse=True)
@example(frames=2, max_cps=2, force=50, size=1, coarse=False)
def test_equals_its_twin(frames, max_cps, force, size, coarse):
    poses = size * shaken(2, frames, frames, force)
    if coarse:  # makes ties
        poses = np.rint(poses * 16) / 16
    assert texts(poses, max_cps=max_cps) == [window_text(w, max_cps=max_cps) for w in poses]


def test_a_tie_takes_the_later_frame():
    poses = np.zeros((1, 24, 17, 3), np.float32)
    poses[0, ::2] = 0.25
    is_knot = encode_windows(poses, TokenSettings(max_cps=4)).is_knot
    assert np.flatnonzero(is_knot[0, 5]).tolist() == [0, 21, 22, 23]


def test_clipped_coordinates_are_counted():
    poses = acted(2, 8)
    poses[1, :3, 4, 0] = 3e38, -2.5, 2.0
    assert encode_windows(poses, TokenSettings()).clipped.tolist() == [0, 2]


def test_measured_errors_are_the_decoders():
    poses = acted(3, 24)
    decoded = np.array([decode_window(text.split()) for text in texts(poses)])
    measured = encode_windows(poses, TokenSettings(), measure=True).errors_mm
    np.testing.assert_allclose(measured, errors_mm(decoded, poses), atol=1e-3)


@pytest.fixture
def reference(shared):
    return runpy.run_path(str(next((shared / "reference").glob("*.py"))))["build_token_str"]


def test_equals_the_reference_on_its_own_input(shared, reference):
    for path in (shared / "data" / "windows").glob("*.jsonl"):
        lines = path.read_text().splitlines()
        poses = np.array([json.loads(line)["states"] for line in lines], np.float32)
        assert texts(poses) == [reference(window)[0] for window in poses]


def test_equals_the_reference_on_long_windows(shared, reference):
    poses = bench_windows(shared, "mocap", 24)
    assert texts(poses) == [reference(window)[0] for window in poses]
