import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import posetok
from posetok.demo import synthetic_motion

TRACK = synthetic_motion(48, seed=1)
WINDOWS = (TRACK - TRACK[:, :1]).reshape(-1, 8, 17, 3)


def test_import_leaves_numpy_and_decode_leaves_the_compilers_unloaded():
    code = (
        "import sys, posetok; assert 'numpy' not in sys.modules;"
        "posetok.decode('', strict=False); assert not {'numba', 'scipy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_knots_come_back_within_half_a_level():
    texts = posetok.encode(WINDOWS, tau_low=0, tau_high=0)
    assert np.abs(posetok.decode(texts) - WINDOWS).max() <= 2 / 255 + 1e-6


def test_a_window_gives_a_string_and_windows_a_list():
    assert posetok.encode(WINDOWS[2].tolist()) == posetok.encode(WINDOWS)[2]
    assert posetok.encode(WINDOWS[:0]) == []
    assert posetok.decode([]).shape == (0, 8, 17, 3)


def test_fit_keeps_its_tolerance():
    decoded = posetok.decode(posetok.encode(WINDOWS, method="fit", tolerance_mm=15))
    assert np.linalg.norm(decoded - WINDOWS, axis=3).max() <= 0.015


@pytest.mark.parametrize("shape", [(17, 3), (8, 16, 3), (8, 17, 2), (1, 17, 3), (300, 17, 3)])
def test_a_wrong_shape_is_named(shape):
    with pytest.raises(posetok.DataError, match=f"got .?{shape[0]}"):
        posetok.encode(np.zeros(shape))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_missing_joint_is_located(value):
    windows = WINDOWS.astype(float)
    windows[4, 5, 9, 1] = value
    with pytest.raises(posetok.DataError, match="window 4, frame 5, nose"):
        posetok.encode(windows)


def test_clipping_warns():
    window = WINDOWS[0].copy()
    window[0, 3] = 900
    with pytest.warns(UserWarning, match="3 coordinates .* clipped"):
        posetok.encode(window)


@pytest.mark.parametrize("settings", [{"method": "best"}, {"tau": 1}, {"max_cps": 1}])
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(posetok.UsageError, match=f"^{next(iter(settings))}:"):
        posetok.encode(WINDOWS, **settings)


@pytest.mark.parametrize("tokens", [b"<fps_30>", [1, 2], None, {"text": "<fps_30>"}])
def test_what_is_not_text_is_refused_even_when_lenient(tokens):
    with pytest.raises(posetok.DataError, match="text"):
        posetok.decode(tokens, strict=False)


def test_the_result_acts_as_an_array(tmp_path):
    decoded = posetok.decode([*posetok.encode(WINDOWS), "oops"], strict=False)
    for derived in decoded[1:], decoded + 1, decoded.poses, decoded.mean(axis=0):
        assert type(derived) is np.ndarray
    assert np.isscalar(decoded.max())
    np.save(tmp_path / "poses.npy", decoded)
    np.testing.assert_array_equal(np.load(tmp_path / "poses.npy"), decoded)
    for twin in pickle.loads(pickle.dumps(decoded, 5)), copy.deepcopy(decoded), decoded.copy():
        np.testing.assert_array_equal(twin, decoded)
        assert twin.problems == decoded.problems and twin.valid_rate == 6 / 7


def test_a_reshaped_result_copies_and_pickles_as_an_array():
    frames = posetok.decode(posetok.encode(WINDOWS)).reshape(-1, 17, 3)
    for twin in frames.copy(), copy.deepcopy(frames), pickle.loads(pickle.dumps(frames)):
        np.testing.assert_array_equal(twin, frames)
