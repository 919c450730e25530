"""Windows of tokens, and the slips that a language model makes in them."""

from functools import cache

from hypothesis import strategies as st

import posetok


@cache
def sample_tokens(method="curvature", frames=8, count=12):
    grammar = posetok.grammar(method, frames)
    return [grammar.text(ids).split() for ids in grammar.sample_windows(count)]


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
