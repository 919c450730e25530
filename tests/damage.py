"""Windows of tokens, and the slips that a language model makes in them."""

from functools import cache

import numpy as np
from hypothesis import strategies as st

import posetok
from posetok.codec.compact import GRID_SIZES, NO_KNOT, Directions
from posetok.codec.xyz import LEVELS, Knots


def random_knots(random, shape, fewest):
    """An (N, J, W) mask with knots at the ends first, and every count if N is W or more."""
    count, joints, frames = shape
    knot_counts = fewest + (np.arange(count)[:, None] + np.arange(joints)) % (frames + 1 - fewest)
    order = random.random(shape)
    order[..., 0], order[..., -1] = -2, -1
    return order.argsort().argsort() < knot_counts[..., None]


def xyz_windows(count, frames):
    random = np.random.default_rng(0)
    is_knot = random_knots(random, (count, 17, frames), 2)
    levels = random.integers(LEVELS, size=(is_knot.sum(), 3), dtype=np.uint8)
    levels[:, 2] = levels[:, 2] % 3 * 100  # flat stretches have slope rules of their own
    ids, offsets = Knots(is_knot, levels).token_ids()
    return [window.tolist() for window in np.split(ids, offsets[1:-1])]


def compact_windows(count, frames):
    random = np.random.default_rng(0)
    shape = (count, 17, frames)
    is_knot = random_knots(random, shape, 1)
    is_knot[:, 0] = False
    points = random.random(shape) * np.array(GRID_SIZES)[:, None]
    # Leaving out time tokens moves the knots, but keeps the window well formed.
    is_timed = random.random(shape) < random.random((*shape[:2], 1))
    is_timed[..., [0, -1]] = False
    directions = Directions(np.where(is_knot, points, NO_KNOT).astype(np.int16), is_timed)
    ids, offsets = directions.token_ids()
    return [window.tolist() for window in np.split(ids, offsets[1:-1])]


@cache
def sample_tokens(method="curvature", frames=8, count=12):
    grammar = posetok.grammar(method, frames)
    windows = {"xyz": xyz_windows, "compact": compact_windows}[grammar.name](count, frames)
    return [grammar.text(ids).split() for ids in windows]


@st.composite
def damaged(draw, method, frames=8, slips=1):
    """A window's tokens, and the same after some slips. It may still be well formed."""
    windows = sample_tokens(method, frames)
    whole = draw(st.sampled_from(windows))
    tokens = list(whole)
    random = draw(st.randoms(use_true_random=True))
    for _ in range(slips):
        at = random.randrange(len(tokens))
        near = tokens[random.randrange(max(at - 5, 0), min(at + 6, len(tokens)))]
        other = random.choice([near, random.choice(random.choice(windows))])
        tokens = random.choice(
            [
                tokens[: at + 1],
                tokens[:at] + tokens[at + random.choice([1, 4]) :] or tokens,
                [*tokens[:at], other, *tokens[at:]],
                [*tokens[:at], other, *tokens[at + 1 :]],
            ]
        )
    return whole, tokens
