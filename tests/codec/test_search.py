"""What `fit` and `compact` both promise."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from motion import acted, bench_windows, body, encode_windows, errors_mm, shaken
from posetok.codec.decoder import decode_text
from posetok.codec.registry import METHODS, TokenSettings
from twins import compact, decoder

TWINS = {"fit": lambda text: decoder.decode_window(text.split()), "compact": compact.decode_window}
both = pytest.mark.parametrize("method", TWINS)


@both
@given(
    frames=st.integers(2, 32),
    force=st.sampled_from([0, 1, 10, 100, 10_000]),
    above_floor=st.sampled_from([0.001, 2, 10, 100, 9000]),
    seed=st.integers(0, 999),
)
@example(frames=256, force=10_000, above_floor=0.001, seed=0)
@example(frames=256, force=1, above_floor=6, seed=0)
def test_every_decoded_joint_is_within_the_tolerance(method, frames, force, above_floor, seed):
    poses = shaken(2, frames, seed, force)
    tolerance = METHODS[method].floor[0] + above_floor
    settings = TokenSettings(method=method, tolerance_mm=tolerance, max_cps=frames)
    encoded = encode_windows(poses, settings)
    texts = [text.decode() for text in encoded.texts]
    decoded = decode_text(texts)
    assert errors_mm(decoded.poses, poses).max() <= tolerance
    np.testing.assert_allclose(decoded.poses[0], TWINS[method](texts[0]), rtol=0, atol=1e-6)
    np.testing.assert_allclose(encoded.errors_mm, errors_mm(decoded.poses, poses), atol=1e-4)
    assert np.array_equal(encoded.is_knot, decoded.is_knot)
    assert encoded.token_counts.tolist() == [len(text.split()) for text in texts]


@both
@pytest.mark.parametrize("max_cps", [2, 3, 20])
def test_the_cap_holds_and_the_miss_shows(method, max_cps):
    encoded = encode_windows(
        body(np.random.default_rng(0).normal(size=(2, 40, 17, 3))),
        TokenSettings(method=method, max_cps=max_cps),
    )
    assert encoded.is_knot.sum(axis=2).max() == max_cps
    assert encoded.errors_mm.max() > 24


@both
def test_output_does_not_depend_on_batches_or_threads(method):
    poses = np.concatenate([acted(8, 24), shaken(4, 24, force=500), shaken(4, 24, force=0)])
    poses = np.random.default_rng(0).permutation(poses)
    settings = TokenSettings(method=method)
    with ThreadPoolExecutor(4) as pool:
        singly = pool.map(lambda window: encode_windows(window[None], settings).texts[0], poses)
    assert list(singly) == encode_windows(poses, settings).texts
    assert encode_windows(poses[:0], settings).texts == []


@pytest.mark.parametrize(
    ("method", "digest"), [("fit", "c37cb816d948a04d"), ("compact", "575e54c8dcf444c7")]
)
def test_output_is_pinned(method, digest):
    """If the search changes on purpose, its tokens and errors must be no worse."""
    texts = []
    for frames, force, max_cps in ((8, 20, 8), (24, 10, 24), (24, 100, 4), (64, 3, 64)):
        settings = TokenSettings(method=method, max_cps=max_cps)
        texts += encode_windows(shaken(10, frames, force=force), settings).texts
    assert hashlib.sha256(b"\n".join(texts)).hexdigest()[:16] == digest


# The table in docs/methods.md: tokens a window, then mean / worst error in mm.
COLUMNS = [("mocap", 8), ("lifted", 8), ("mocap", 24), ("lifted", 24)]
DOCUMENTED = {
    ("fit", 20, 24): "199, 8.3 / 20 | 181, 7.3 / 20 | 346, 9.5 / 20 | 268, 8.9 / 20",
    ("fit", 40, 8): "179, 10.7 / 40 | 173, 8.1 / 40 | 271, 14.6 / 40 | 221, 12.8 / 75",
    ("compact", 24, 24): "37.4, 8.6 / 24 | 30.5, 7.8 / 24 | 91.9, 8.5 / 24 | 66.0, 7.5 / 24",
    ("compact", 48, 24): "26.1, 14.2 / 48 | 22.7, 12.1 / 48 | 59.0, 14.2 / 48 | 43.8, 11.7 / 48",
}


@pytest.mark.parametrize(("method", "tolerance", "max_cps"), DOCUMENTED)
def test_tokens_and_errors_on_real_motion_are_the_documented(shared, method, tolerance, max_cps):
    settings, cells = TokenSettings(method=method, tolerance_mm=tolerance, max_cps=max_cps), []
    for group, frames in COLUMNS:
        encoded = encode_windows(bench_windows(shared, group, frames), settings)
        tokens, errors = encoded.token_counts.mean(), encoded.errors_mm
        cells.append(f"{tokens:.{int(tokens < 100)}f}, {errors.mean():.1f} / {errors.max():.0f}")
    assert " | ".join(cells) == DOCUMENTED[method, tolerance, max_cps]
