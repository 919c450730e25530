import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import PchipInterpolator

from posetok.codec.lexicon import interpolate


@given(
    frames=st.integers(2, 256),
    density=st.sampled_from([0, 0.05, 0.5, 1]),
    levels=st.sampled_from([2, 4, 256]),  # few levels make flat stretches and turning points
    seed=st.integers(0, 999),
)
def test_equals_scipy(frames, density, levels, seed):
    rng = np.random.default_rng(seed)
    is_knot = rng.random((6, frames)) < density
    is_knot[:, [0, -1]] = True
    values = rng.integers(0, levels, (6, frames, 3)).astype(float)
    expected = [
        PchipInterpolator(np.flatnonzero(knots), curve[knots])(range(frames))
        for knots, curve in zip(is_knot, values, strict=True)
    ]
    np.testing.assert_allclose(interpolate(is_knot, values[is_knot]), expected, rtol=0, atol=1e-9)
